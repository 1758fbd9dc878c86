"""Label volumes, surface files, transformations, export and download."""

import functools
import http.server
import sys
import threading
import zipfile

import numpy as np
import pytest
import pyvista
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import loadmat, savemat

import emsim
from emsim import Tissue
from emsim.geometry.pose import build_rotation_matrix
from emsim.materials.roles import MaterialRoles
from emsim.simulation.expansion import expand_scene
from tests.formats.test_image_files import write_image
from tests.phantoms.test_mri import write_wisconsin
from tests.support.scenes import create_liquid_scene

MATERIALS_BY_LABEL = {1: "skin", 2: "fat", 3: "tumour"}
TUMOUR_CENTRE_MM = np.array([5, -3, 2])


def create_sphere_labels():
    """Return a sphere of radius 14 mm with 2 mm of skin and a tumour of radius 4 mm, in 0.5 × 0.4 × 0.6 mm voxels."""
    points = np.stack(
        np.meshgrid(
            *(
                (np.arange(voxel_count) - (voxel_count - 1) / 2) * voxel_mm
                for voxel_count, voxel_mm in ((60, 0.5), (76, 0.4), (52, 0.6))
            ),
            indexing="ij",
        ),
        -1,
    )
    radius_mm = np.linalg.norm(points, axis=-1)
    return np.select(
        [np.linalg.norm(points - TUMOUR_CENTRE_MM, axis=-1) < 4, radius_mm < 12, radius_mm < 14], [3, 2, 1]
    ).astype(np.uint8)


@pytest.fixture(name="sphere_phantom", scope="module")
def create_sphere_phantom(tmp_path_factory):
    path = tmp_path_factory.mktemp("ball") / "ball.npy"
    np.save(path, create_sphere_labels())
    return emsim.LabelVolume(path=path, materials=MATERIALS_BY_LABEL, voxel_mm=(0.5, 0.4, 0.6))


def get_single_lesion(phantom):
    (lesion,) = expand_scene(create_liquid_scene(phantom=phantom)).tumours
    return lesion


@pytest.mark.parametrize("suffix", [".mha", ".nii.gz", ".nii", ".nrrd", ".mat", ".npz"])
def test_label_volume_is_equal_across_file_formats(sphere_phantom, tmp_path, suffix):
    path, labels, overrides = tmp_path / f"ball{suffix}", create_sphere_labels(), {}
    if suffix == ".mat":
        savemat(path, {"labels": labels.astype(float), "other": np.ones(3)})
        overrides = {"variable": "labels", "voxel_mm": sphere_phantom.voxel_mm}
    elif suffix == ".npz":
        np.savez(path, labels)
        overrides = {"voxel_mm": sphere_phantom.voxel_mm}
    else:  # stored as (right, posterior, superior)
        write_image(path, labels.transpose(0, 2, 1)[::-1, ::-1], np.diag([-0.5, 0.6, 0.4]))
    lesion = get_single_lesion(emsim.LabelVolume(path=path, materials=MATERIALS_BY_LABEL, **overrides))
    assert (*lesion.center_mm, lesion.diameter_mm) == pytest.approx((*TUMOUR_CENTRE_MM, 8), abs=0.05)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(emsim.EmsimError, match=r"cannot be read|truncated"):
        get_single_lesion(emsim.LabelVolume(path=path, materials=MATERIALS_BY_LABEL, **overrides))


@given(st.tuples(*[st.floats(-180, 180)] * 3), st.floats(0.7, 1.5), st.sampled_from([None, 0.7]))
def test_phantom_transformation_applies_to_native_tumour(sphere_phantom, rotation_deg, scale, resample_mm):
    lesion = get_single_lesion(
        sphere_phantom.replace(rotation_deg=rotation_deg, scale=scale, resample_mm=resample_mm, offset_mm=(1, 2, 3))
    )
    assert lesion.center_mm == pytest.approx(
        build_rotation_matrix(rotation_deg) @ TUMOUR_CENTRE_MM * scale + (1, 2, 3), abs=0.25
    )
    assert lesion.diameter_mm == pytest.approx(8 * scale, rel=0.03)


def test_cropping_truncates_or_removes_native_tumour(sphere_phantom):
    cropped_phantom = sphere_phantom.replace(crop_min_mm=(5, -20, -20))
    assert get_single_lesion(cropped_phantom).diameter_mm == pytest.approx(8 / 2 ** (1 / 3), rel=0.01)
    assert not expand_scene(create_liquid_scene(phantom=sphere_phantom.replace(crop_max_mm=(0, 20, 20)))).tumours


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"materials": {1: "skin", 2: "fat"}}, "no material is given for label 3"),
        ({"voxel_mm": None}, "voxel_mm"),
        ({"resample_mm": 4}, "holes in the skin"),
        ({"resample_mm": 0.01}, "voxels"),
        ({"crop_min_mm": (40, 0, 0)}, "leaves no voxel"),
    ],
)
def test_invalid_label_volume_is_rejected(sphere_phantom, changes, message):
    with pytest.raises(emsim.EmsimError, match=message):
        expand_scene(create_liquid_scene(phantom=sphere_phantom.replace(**changes)))


@pytest.mark.parametrize(
    ("model", "counts"),
    [("AR_001/Right", (1, 3)), ("AR_001/Left", (3, 0)), ("AR_002/Right", (0, 6)), ("AR_002/Left", (4, 0))],
)
def test_lisbon_axilla_has_expected_node_counts_and_orientation(reference_data, model, counts):
    expanded = expand_scene(
        create_liquid_scene(phantom=emsim.LisbonAxilla(path=reference_data / "axilla_lisbon" / model))
    )
    assert tuple(expanded.anatomy.labels.values()) == counts
    # The torso is unbounded towards the midline, and the axilla faces the opposite direction.
    tissue = expanded.layout.tissue_classes[
        expanded.layout.rasterise_materials(np.array([-400, 400.0]), np.zeros(1), np.zeros(1))
    ].ravel()
    assert (tissue != Tissue.BACKGROUND).tolist() == ["Left" in model, "Right" in model]


def test_axilla_raw_mat_and_unpacked_files_agree(reference_data, tmp_path):
    model_directory = reference_data / "axilla_lisbon/AR_001/Right"
    with zipfile.ZipFile(model_directory / "RAW.zip") as archive:
        archive.extractall(tmp_path)
    expected, *variants = (
        emsim.LisbonAxilla(path=path).build_anatomy(False, MaterialRoles()).bodies[0].geometry.material_indices
        for path in (model_directory / "RAW.zip", model_directory / "MAT.zip", tmp_path)
    )
    assert all(np.array_equal(expected, actual) for actual in variants)
    (tmp_path / "RAW/AR_001_R_lung.raw").write_bytes(b"\0" * 1000)
    with pytest.raises(emsim.EmsimError, match=r"lung.*truncated"):
        emsim.LisbonAxilla(path=tmp_path).build_anatomy(False, MaterialRoles())


def compute_mesh_volume(path, unit="mm", **overrides):
    mesh_object = emsim.MeshObject(path=path, unit=unit, material="fat", **overrides)
    scene = create_liquid_scene(objects=[mesh_object], frequencies={"values_ghz": [1]}, mesh={"cell_mm": 1})
    return emsim.info(scene)["volumes_mm3"]["fat"]


@pytest.mark.parametrize(("suffix", "unit", "scale"), [("stl", "mm", 1), ("obj", "m", 1e-3), ("ply", "in", 1 / 25.4)])
def test_closed_surface_volume_is_preserved(tmp_path, suffix, unit, scale):
    cavity = trimesh.creation.icosphere(2, 6)
    cavity.invert()
    hollow_sphere, torus = trimesh.creation.icosphere(3, 10) + cavity, trimesh.creation.torus(10, 4)
    for index, mesh in enumerate((hollow_sphere, torus, trimesh.creation.box((8, 10, 12)))):
        mesh.copy().apply_scale(scale).export(path := tmp_path / f"{index}.{suffix}")
        assert compute_mesh_volume(path, unit, rotation_deg=(20 * (index == 1), 0, 0)) == pytest.approx(
            mesh.volume, rel=0.01
        )


def test_invalid_surface_is_rejected(tmp_path):
    sphere = trimesh.creation.icosphere(2, 10)
    trimesh.Trimesh(sphere.vertices, sphere.faces[3:]).export(tmp_path / "open.stl")
    trimesh.Trimesh(sphere.vertices, [sphere.faces[0][::-1], *sphere.faces[1:]]).export(tmp_path / "flipped.stl")
    (tmp_path / "cut.stl").write_bytes(sphere.export(file_type="stl")[:5000])
    for name, message in (("open", "open surface"), ("flipped", "normals"), ("cut", "truncated|cannot be read")):
        with pytest.raises(emsim.EmsimError, match=message):
            compute_mesh_volume(tmp_path / f"{name}.stl")
    with pytest.raises(emsim.EmsimError, match=r"objects\[0\].unit: is missing"):
        emsim.load_scene("dipole", {"objects[0]": {"shape": "mesh", "material": "fat", "path": "a.stl"}})


def test_exported_maps_match_source_model(sphere_phantom, tmp_path):
    scene = create_liquid_scene(phantom=sphere_phantom)
    output_paths = emsim.export(scene, tmp_path / "ball.nii.gz", frequency_ghz=3)
    assert [path.name for path in output_paths] == [
        "ball.nii.gz",
        "ball-permittivity.nii.gz",
        "ball-conductivity.nii.gz",
    ]
    reloaded_phantom = emsim.LabelVolume(
        path=output_paths[0], materials={Tissue.SKIN: "skin", Tissue.FAT: "fat", Tissue.TUMOUR: "tumour"}
    )
    assert get_single_lesion(reloaded_phantom).center_mm == pytest.approx(TUMOUR_CENTRE_MM, abs=0.1)
    for name in ("ball.vti", "ball.vtk"):
        grid = pyvista.read(*emsim.export(scene, tmp_path / name, frequency_ghz=3))
        cell_index = grid.find_containing_cell(TUMOUR_CENTRE_MM + 0.1)
        assert [grid[key][cell_index] for key in ("tissue", "permittivity", "conductivity_s_m")] == pytest.approx(
            [5, 53.90, 2.452], rel=2e-4
        )
    assert np.array_equal(loadmat(*emsim.export(scene, tmp_path / "ball.mat"))["tissue"].ravel("F"), grid["tissue"])


def test_exported_surfaces_are_closed_with_expected_size(cli):
    cli("export", "hemisphere", "-o", "dome.stl")
    for name, outer_radius_mm, inner_radius_mm in (
        ("dome", 50, 0),
        ("dome-skin", 50, 48),
        ("dome-fat", 48, 40),
        ("dome-gland", 40, 0),
    ):
        mesh = trimesh.load(f"{name}.stl")
        assert mesh.is_volume and mesh.volume == pytest.approx(
            2 / 3 * np.pi * (outer_radius_mm**3 - inner_radius_mm**3), rel=0.01
        )
    cli("export", "lymph-node", "-o", "node.stl")
    assert trimesh.load("node.stl").is_volume and trimesh.load("node.stl").extents[2] == pytest.approx(18, rel=0.01)
    assert "dipole-metal.stl" in cli("export", "dipole-on-block", "-o", "dipole.stl")


def test_3d_view_renders_without_display(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("DISPLAY", raising=False)
    figure = emsim.show("lymph-node", tmp_path / "node.png")
    assert [len(axes.collections) for axes in figure.axes if axes.name == "3d"] == [1]
    assert "no display" in cli("show", "lymph-node", "--window", status=1)


def test_cross_sections_are_drawn_without_pyvista(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyvista", None)
    figure = emsim.show("lymph-node", tmp_path / "node.png")
    assert [axes.get_title()[0] for axes in figure.axes if axes.get_title()] == ["z", "y", "x"]
    cli("export", "lymph-node", "-o", "node.nii", "--voxel-mm", 1)
    assert "emsim[vtk]" in cli("export", "lymph-node", "-o", "node.stl", status=1)
    assert "emsim[vtk]" in cli("sar", "dipole-on-block", "--accepted-mw", 1, "--vtk", "sar.vtr", status=1)


@pytest.fixture(name="repository")
def serve_repository(tmp_path_factory, monkeypatch):
    """Yield the directory and URL of a Wisconsin repository that is served on loopback."""
    directory = tmp_path_factory.mktemp("repository")
    write_wisconsin(directory / "012204", zipped=True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_resumes_after_corrupt_download_and_reports_errors(repository, cli, tmp_path):
    directory, url = repository
    archive_bytes = (directory / "012204/pval.zip").read_bytes()
    (directory / "012204/pval.zip").write_bytes(archive_bytes[:1000])
    assert "could not be fetched" in cli("fetch", "012204", "--url", url, "-o", "models", status=1)
    assert sorted(path.name for path in (tmp_path / "models/012204").iterdir()) == ["breastInfo.txt", "mtype.zip"]
    (directory / "012204/pval.zip").write_bytes(archive_bytes)
    (directory / "012204/mtype.zip").unlink()
    cli("fetch", "012204", "--url", url, "-o", "models")
    assert emsim.Wisconsin(path=tmp_path / "models/012204").build_anatomy(False, MaterialRoles()).labels == {
        "density_class": 2
    }
    assert "404" in cli("fetch", "071904", "--url", url, status=1)
    assert "'012204'" in cli("fetch", "12204", "--url", url, status=1)
