"""STL, OBJ and PLY files as exporters write them."""

import struct

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.formats.mesh_files import read_closed_surface
from emsim.geometry.surface import Surface, compute_mass_properties
from tests.formats.test_touchstone import EXAMPLE_DIRECTORY

CUBE = trimesh.creation.box([10, 10, 10])
BINARY_STL, TEXT_STL = CUBE.export(file_type="stl"), CUBE.export(file_type="stl_ascii")
TWO_CUBES_OBJ = (EXAMPLE_DIRECTORY / "relative-indices.obj").read_text()
# An L-shaped prism of 3 mm³, whose caps are concave. Each cap starts at a corner from which a fan overhangs.
L_VERTICES = [(x, y, z) for z in (0, 1) for x, y in ((2, 0), (2, 1), (1, 1), (1, 2), (0, 2), (0, 0))]
L_FACES = [[0, 5, 4, 3, 2, 1], [6, 7, 8, 9, 10, 11], *([i, (i + 1) % 6, (i + 1) % 6 + 6, i + 6] for i in range(6))]


@pytest.fixture(scope="module")
def read_mesh_content(tmp_path_factory):
    def write_and_read_mesh(file_name, content):
        (path := directory / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_closed_surface(path)

    directory = tmp_path_factory.mktemp("meshes")
    return write_and_read_mesh


def build_ply(encoding, faces):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment Größe\nelement vertex 12\nproperty short flag\nproperty float x\n"
        f"property float y\nproperty float z\nelement face {len(faces)}\nproperty list uchar int vertex_indices\n"
        "property uchar red\nelement edge 0\nproperty int vertex1\nend_header\n"
    )
    records = [("hfff", (7, *vertex)) for vertex in L_VERTICES]
    records += [(f"B{len(face)}iB", (len(face), *face, 200)) for face in faces]
    if encoding == "ascii":
        return (header + "".join(" ".join(map(str, values)) + "\n" for _, values in records)).encode()
    byte_order = "<" if "little" in encoding else ">"
    return header.encode() + b"".join(
        struct.pack(byte_order + record_format, *values) for record_format, values in records
    )


@pytest.mark.parametrize(
    ("file_name", "content", "expected_mm3"),
    [
        ("a.obj", TWO_CUBES_OBJ, 1216),
        ("a.obj", "\ufeff" + TWO_CUBES_OBJ.partition("\n")[2].replace(" ", "\t").replace("\n", "\r\n"), 1216),
        ("a.obj", TWO_CUBES_OBJ.replace("\n", " # é\n  ").replace("f -7 ", "f -7/1/1 \\\n").encode("cp1252"), 1216),
        ("a.ply", (EXAMPLE_DIRECTORY / "mixed-faces.ply").read_bytes(), 1000),
        ("a.stl", BINARY_STL + b"\r\n", 1000),
        ("a.stl", b"solid" + BINARY_STL[5:] + bytes(500), 1000),
        ("a.stl", "\ufeff" + TEXT_STL.upper().replace("\n", "\r"), 1000),
        ("a.stl", TEXT_STL + "\n" + CUBE.copy().apply_translation([20, 0, 0]).export(file_type="stl_ascii"), 2000),
    ],
)
def test_surfaces_have_expected_volume(read_mesh_content, file_name, content, expected_mm3):
    assert compute_mass_properties(*read_mesh_content(file_name, content))[0] == pytest.approx(expected_mm3)


@given(st.sampled_from(["obj", "ascii", "binary_little_endian", "binary_big_endian"]), st.permutations(L_FACES))
def test_mixed_and_concave_polygons_enclose_the_solid(read_mesh_content, encoding, faces):
    if encoding == "obj":
        lines = [["v", *vertex] for vertex in L_VERTICES] + [["f", *np.add(face, 1)] for face in faces]
        surface = read_mesh_content("a.obj", "\n".join(" ".join(map(str, line)) for line in lines))
    else:
        surface = read_mesh_content("a.ply", build_ply(encoding, faces))
    points = np.random.default_rng(0).uniform(0, [2, 2, 1], (100, 3))
    assert np.array_equal(Surface(*surface).sample_material_indices(points), points[:, :2].min(axis=1) < 1)
    assert compute_mass_properties(*surface)[0] == pytest.approx(3)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.stl", (EXAMPLE_DIRECTORY / "truncated.stl").read_bytes(), "truncated"),
        ("a.stl", BINARY_STL[:-1], "truncated, with 11 of 12"),
        ("a.stl", BINARY_STL * 2, "more than the 12 triangles"),
        ("a.ply", build_ply("binary_big_endian", L_FACES)[:-3], "truncated"),
        ("a.ply", build_ply("ascii", L_FACES)[:-9], "truncated"),
        ("a.obj", TWO_CUBES_OBJ[:-4], "fewer than three"),
        ("a.obj", TWO_CUBES_OBJ + "f 0 1 2", "undefined"),
        ("a.obj", TWO_CUBES_OBJ.replace("v 27 3 3", "v nan 3 3"), "not finite"),
    ],
)
def test_damaged_surfaces_are_rejected(read_mesh_content, file_name, content, message):
    with pytest.raises(emsim.EmsimError, match=message):
        read_mesh_content(file_name, content)
