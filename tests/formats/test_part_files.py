"""STEP files and the meshes of meshio, as objects of a scene."""

import os
import subprocess
import sys
from math import pi

import meshio
import numpy as np
import pytest

import emsim
from emsim.core.errors import InputError, ResourceError
from emsim.formats.part_files import read_parts
from emsim.formats.step import MAX_STEP_BYTES
from emsim.geometry.surface import compute_mass_properties
from emsim.simulation.expansion import expand_scene

CUBE_CORNERS = np.array([(x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))], float)
CUBE_QUADS = np.array([(0, 1, 2, 3), (4, 5, 6, 7), (0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (0, 3, 7, 4)])


def create_scene(*objects, **keys):
    return emsim.Scene(solver="fdtd", frequencies={"values_ghz": [2]}, accuracy="draft", objects=objects, **keys)


def build_bodies(path, **keys):
    return expand_scene(create_scene({"shape": "mesh", "path": path, **keys})).layout.bodies


def measure_volumes(path):
    return {part.names[0]: compute_mass_properties(part.vertices, part.faces)[0] for part in read_parts(path).parts}


def write_step(path, unit="MM", size=1.0, is_open=False):
    """Write an assembly of a substrate of 20 × 10 × 2 mm and two instances of a pin on it, all scaled by `size`."""
    from OCP.BRepBuilderAPI import BRepBuilderAPI_MakeFace
    from OCP.BRepPrimAPI import BRepPrimAPI_MakeBox, BRepPrimAPI_MakeCylinder
    from OCP.gp import gp_Pln, gp_Trsf, gp_Vec
    from OCP.Interface import Interface_Static
    from OCP.STEPCAFControl import STEPCAFControl_Writer
    from OCP.TCollection import TCollection_ExtendedString
    from OCP.TDataStd import TDataStd_Name
    from OCP.TDocStd import TDocStd_Document
    from OCP.TopLoc import TopLoc_Location
    from OCP.XCAFDoc import XCAFDoc_DocumentTool

    document = TDocStd_Document(TCollection_ExtendedString("XmlXCAF"))
    tool = XCAFDoc_DocumentTool.ShapeTool_s(document.Main())
    assembly = tool.NewShape()
    parts = {
        "Pin": (BRepPrimAPI_MakeCylinder(size, 6 * size).Shape(), [(5, 5, 2), (15, 5, 2)]),
        "Substrate": (BRepPrimAPI_MakeBox(20 * size, 10 * size, 2 * size).Shape(), [(0, 0, 0)]),
    }
    if is_open:
        parts["Ground"] = BRepBuilderAPI_MakeFace(gp_Pln(), 0, 20, 0, 10).Shape(), [(0, 0, 0)]
    for name, (shape, offsets) in parts.items():
        TDataStd_Name.Set_s(label := tool.AddShape(shape, False), TCollection_ExtendedString(name))
        for offset in offsets:
            (translation := gp_Trsf()).SetTranslation(gp_Vec(*np.multiply(offset, size)))
            tool.AddComponent(assembly, label, TopLoc_Location(translation))
    tool.UpdateAssemblies()
    STEPCAFControl_Writer()  # defines the setting
    Interface_Static.SetCVal_s("write.step.unit", unit)
    (writer := STEPCAFControl_Writer()).Transfer(document)
    writer.Write(str(path))
    return path


@pytest.mark.parametrize(("unit", "unit_mm"), [("MM", 1), ("INCH", 25.4), ("M", 1000)])
def test_step_parts_keep_their_names_positions_and_size(tmp_path, unit, unit_mm):
    path = write_step(tmp_path / "a.STP", unit)
    volumes_mm3 = {name: volume * unit_mm**3 for name, volume in measure_volumes(path).items()}
    assert volumes_mm3 == pytest.approx({"Pin/1": 6 * pi, "Pin/2": 6 * pi, "Substrate": 400}, rel=3e-3)
    substrate, pins = build_bodies(path, material="fr4", materials={"pin": "copper"})
    assert substrate.mixture_table.materials == ("fr4",) and pins.is_metal
    assert pins.geometry.get_bounds() == pytest.approx(np.array([[4, 4, 2], [16, 6, 8]]), abs=0.01)
    (pin,) = build_bodies(path, material="metal", exclude=["Pin/1", "Substrate"], unit="cm")
    assert pin.geometry.get_bounds()[1] == pytest.approx(np.array([16, 6, 8]) * 10 / unit_mm, rel=1e-3)


def test_step_errors_name_the_cause(tmp_path, monkeypatch):
    path = write_step(tmp_path / "a.step", is_open=True)
    with pytest.raises(InputError, match=r"1 open surface \(Ground\)"):
        build_bodies(path, material="metal")
    with pytest.raises(InputError, match=r"no part 'pins'. Did you mean 'pin"):
        build_bodies(path, materials={"pins": "metal"})
    with pytest.raises(InputError, match="'Substrate', which has no material"):
        build_bodies(path, materials={"pin": "metal"})
    sheet = build_bodies(path, material="fr4", materials={"ground": "metal"})[-1].geometry
    assert (sheet.outline.area, sheet.thickness_mm) == (200, 0)
    for size, likely_unit in ((1e-3, "m"), (1e3, "um")):
        with pytest.raises(InputError, match=f'unit = "{likely_unit}" makes it 20 mm'):
            build_bodies(write_step(tmp_path / "b.step", size=size), material="metal")
    content = path.read_bytes()
    damaged_content = content[: len(content) // 2] + content[content.index(b"\n#", 3 * len(content) // 4) :]
    for changed_content, cause in ((b"", "empty"), (content[:5000], "truncated"), (damaged_content, "invalid")):
        path.write_bytes(changed_content)
        with pytest.raises(InputError, match=cause):
            read_parts(path)
    os.truncate(path, MAX_STEP_BYTES + 1)
    with pytest.raises(InputError, match="larger than"):
        read_parts(path)
    monkeypatch.setattr("emsim.core.extras.find_spec", lambda name: None)
    path.write_bytes(content + b"\n")
    with pytest.raises(ResourceError, match=r"emsim\[step\]"):
        read_parts(path)


def test_step_antenna_goes_into_an_array(tmp_path):
    item = {"path": write_step(tmp_path / "a.step"), "materials": {"pin": "metal", "substrate": "fr4"}}
    design = {
        "objects": [item | {"offset_mm": (-10, -5, -8)}],
        "ports": [{"start_mm": (-4, 0, -3), "end_mm": (4, 0, -3)}],
    }
    ball = {"shape": "sphere", "material": "muscle", "center_mm": (0, 0, 0), "radius_mm": 20}
    scene = create_scene(ball, array={"antenna": design, "count": 2, "standoff_mm": 5})
    pins = [body.geometry for body in expand_scene(scene).layout.bodies if body.is_metal]
    distances_mm = [np.linalg.norm(pin.vertices, axis=1).min() for pin in pins]
    assert distances_mm == pytest.approx([np.hypot(25, 4)] * 2, abs=0.02)
    assert scene.list_input_files() == [item["path"]]


@pytest.mark.parametrize("suffix", [".msh", ".inp", ".nas", ".vtu"])
def test_exported_mesh_reads_back(tmp_path, suffix):
    objects = [
        {"shape": "box", "material": "fat", "min_mm": (0, 0, 0), "max_mm": (12, 10, 8)},
        {"shape": "box", "material": "tumour", "min_mm": (2, 2, 2), "max_mm": (6, 6, 6)},
    ]
    for _ in range(2):  # the second export replaces the first
        (path,) = emsim.export(create_scene(*objects), tmp_path / f"a{suffix}", voxel_mm=2)
    names = ("fat", "tumour") if suffix in (".msh", ".inp") else ("1", "2")
    assert measure_volumes(path) == pytest.approx(dict(zip(names, (896, 64), strict=True)))
    item = {"shape": "mesh", "path": path, "unit": "mm", "materials": {names[0]: "fat", names[1]: "muscle"}}
    layout = expand_scene(create_scene(item)).layout
    assert layout.sample_material_indices(np.array([(1.0, 1, 1), (3, 3, 3), (13, 1, 1)])).tolist() == [1, 2, 0]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="cannot be read"):
        read_parts(path)


def test_cells_of_any_type_and_orientation_give_their_volume(tmp_path):
    points = np.vstack([CUBE_CORNERS, (0.5, 0.5, 4), (2, 0, 0), (2, 0, 1), (0, -6, 0)])
    cells = {"hexahedron": [4, 5, 6, 7, 0, 1, 2, 3], "pyramid": [4, 5, 6, 7, 8], "wedge": [1, 9, 2, 5, 10, 6]}
    cells["tetra"] = [0, 1, 4, 11]
    arrays = {"region": [[7], [7], [7], [9]], "quality": [[1], [2], [3], [4]]}
    meshio.write(
        path := tmp_path / "a.vtu", meshio.Mesh(points, [(k, [v]) for k, v in cells.items()], cell_data=arrays)
    )
    with pytest.raises(InputError, match="group_array to one of: region, quality"):
        read_parts(path)
    volumes = [compute_mass_properties(part.vertices, part.faces)[0] for part in read_parts(path, "region").parts]
    assert volumes == pytest.approx([2.5, 1])


def test_gmsh_surfaces_are_closed_together_and_nested(tmp_path):
    """The faces of each cube have mixed orientations, and those of the outer one lie in two groups."""
    tags = [np.repeat([3, 1, 2], [6, 2, 4])]
    mesh = meshio.Mesh(
        np.vstack([2 + 2 * CUBE_CORNERS, 10 * CUBE_CORNERS]),
        [("quad", np.vstack([CUBE_QUADS, CUBE_QUADS + 8]))],
        cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags},
        field_data={"lids": [1, 2], "walls": [2, 2], "Lesion": [3, 2]},
    )
    meshio.write(path := tmp_path / "a.msh", mesh, "gmsh22")
    outer, inner = build_bodies(path, unit="mm", material="fat", materials={"lesion": "tumour"})
    assert [np.ptp(body.geometry.get_bounds()) for body in (outer, inner)] == [10, 2]
    with pytest.raises(InputError, match=r"open surface \(walls\)"):
        build_bodies(path, unit="mm", material="fat", exclude=["lids", "lesion"])


def test_abaqus_parts_keep_their_own_nodes(tmp_path):
    def format_part(name, size):
        nodes = "".join(f"{i + 1}, {x}, {y}, {z}\n" for i, (x, y, z) in enumerate(size * CUBE_CORNERS))
        return (
            f"*Part, name={name}\n*Node\n{nodes}** cells\n*Element, type=C3D8R\n1, 1, 2, 3, 4, 5, 6, 7, 8\n*End Part\n"
        )

    text = "*Heading\n" + format_part("A", 1) + format_part("B", 2) + "*Assembly\n*Instance, name=B-1, part=B\n"
    (path := tmp_path / "a.inp").write_text(text + "*End Instance\n*End Assembly\n")
    assert measure_volumes(path) == pytest.approx({"A": 1, "B": 8})
    path.write_text(text + "5., 0., 0.\n*End Instance\n*End Assembly\n")
    with pytest.raises(InputError, match="moves or repeats instances"):
        read_parts(path)


@pytest.mark.slow
def test_xml_parser_can_be_imported_after_a_step_file(tmp_path):
    code = "import sys, pathlib, emsim.formats.step as s; s.read_step(pathlib.Path(sys.argv[1])); import plistlib"
    subprocess.run([sys.executable, "-c", code, write_step(tmp_path / "a.step")], check=True)
