"""MRI voxel models: real Lisbon exams, and synthetic files in the Wisconsin format."""

import json
import zipfile

import numpy as np
import pytest

import emsim
from emsim import Tissue
from emsim.simulation.expansion import expand_scene
from tests.support.scenes import create_current_element, create_liquid_scene

CURVES_BY_MEDIA_TYPE = {
    1.1: ("gland-high", "gland-maximum"), 1.2: ("gland-median", "gland-high"), 1.3: ("gland-low", "gland-median"),
    2.0: ("fat-high", "gland-low"), 3.1: ("fat-median", "fat-high"), 3.2: ("fat-low", "fat-median"),
    3.3: ("fat-minimum", "fat-low"),
}  # fmt: skip


def write_wisconsin(directory, zipped=False, newline="\n"):
    """Write a hemisphere of radius 10 mm on a base. Return mtype and pval, indexed (s1, s2, s3)."""
    rng, shape = np.random.default_rng(0), (34, 60, 50)
    s1, s2, s3 = np.indices(shape) + 0.5
    radius = np.sqrt((s1 - 24) ** 2 + (s2 - 30) ** 2 + (s3 - 25) ** 2)
    interior_mask = (radius < 17) | (s1 > 27)
    media_types = np.select(
        [s1 > 31, interior_mask, (radius < 20) | (s1 > 24)], [-4, rng.choice(list(CURVES_BY_MEDIA_TYPE), shape), -2], -1
    )
    blend_fractions = np.round(rng.random(shape) * (media_types > 0), 5)
    directory.mkdir(exist_ok=True)
    info_lines = [
        "breast ID=012204",
        *(f"s{axis_number}={size}" for axis_number, size in enumerate(shape, 1)),
        "classification=2",
    ]
    (directory / "breastInfo.txt").write_text("\n".join(info_lines), newline=newline)
    for name, values, number_format in (("mtype", media_types, "%.1f"), ("pval", blend_fractions, "%1.5f")):
        text = "".join(number_format % value + newline for value in values.ravel("F"))
        if zipped:
            with zipfile.ZipFile(directory / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(f"{name}.txt", text)
        else:
            (directory / f"{name}.txt").write_bytes(text.encode())
    return media_types, blend_fractions


def expand_phantom_scene(phantom, **overrides):
    return expand_scene(
        create_liquid_scene(phantom=phantom, ports=[create_current_element((0, 0, 60), "z")], **overrides)
    )


@pytest.mark.parametrize(("zipped", "newline"), [(False, "\n"), (True, "\r\n")])
def test_wisconsin_permittivity_interpolates_media_type_curves(tmp_path, zipped, newline):
    media_types, blend_fractions = write_wisconsin(tmp_path, zipped, newline)
    expanded = expand_phantom_scene(emsim.Wisconsin(path=tmp_path))
    layout = expanded.layout
    permittivities = {name: material.compute_permittivity([6e9]) for name, material in layout.materials.items()}
    expected = np.select(
        [media_types == -1, media_types == -2, media_types == -4],
        [permittivities[name] for name in ("liquid", "skin", "muscle")],
    )
    for media_type, (lower_curve, upper_curve) in CURVES_BY_MEDIA_TYPE.items():
        expected += (media_types == media_type) * (
            blend_fractions * permittivities[upper_curve] + (1 - blend_fractions) * permittivities[lower_curve]
        )
    # The origin is halfway between the nipple (s1 = 4) and the base (s1 = 24), and z runs against s1.
    x, y, z = (np.arange(60) - 29.5) / 2, (np.arange(50) - 24.5) / 2, (np.arange(34) - 19.5) / 2
    actual = layout.mix_material_values(permittivities)[layout.rasterise_materials(x, y, z), 0]
    assert np.abs(actual[:, :, ::-1].transpose(2, 0, 1) / expected - 1).max() < 2.5e-3
    assert expanded.anatomy.labels == {"density_class": 2}
    far_coordinates_mm = np.array([500.0])
    tissue = layout.tissue_classes[
        layout.rasterise_materials(far_coordinates_mm, far_coordinates_mm, np.array([-500, -5.5, 0]))
    ]
    assert tissue.ravel().tolist() == [Tissue.MUSCLE, Tissue.SKIN, Tissue.BACKGROUND]


def test_wisconsin_model_converges_in_3d_and_2d(tmp_path):
    write_wisconsin(tmp_path)
    ring = {"count": 2, "radius_mm": 15, "center_mm": (0, 0, 4), "antenna": {"length_mm": 12}}
    result_3d = emsim.simulate(
        create_liquid_scene(phantom=emsim.Wisconsin(path=tmp_path), array=ring, accuracy="draft")
    )
    assert (
        result_3d.quality["converged"]
        and result_3d.quality["passivity"] < 1
        and result_3d.quality["reciprocity"] < 1e-3
    )
    slice_scene = emsim.load_scene("breast-slice").replace(
        phantom=emsim.Wisconsin(path=tmp_path, slice_mm=-3), tumours=[]
    )
    assert sum(emsim.info(slice_scene)["areas_mm2"].values()) == pytest.approx(np.pi * (10**2 - 2.25**2), rel=0.02)
    assert emsim.simulate(slice_scene).quality["converged"]


@pytest.mark.parametrize(
    ("file_name", "corrupt_text", "message"),
    [
        ("mtype.txt", lambda text: text[: len(text) // 2], "truncated"),
        ("pval.txt", lambda text: text + "0.5\n", "holds more"),
        ("mtype.txt", lambda text: text.replace("1.2", "1.4"), "unknown media type 1.4"),
        ("pval.txt", lambda text: text.replace(".", ","), "one number a line"),
        ("breastInfo.txt", lambda text: text.replace("s2", "width"), "gives no s2"),
    ],
)
def test_corrupt_wisconsin_file_is_named_in_error(tmp_path, file_name, corrupt_text, message):
    write_wisconsin(tmp_path)
    (tmp_path / file_name).write_text(corrupt_text((tmp_path / file_name).read_text()))
    with pytest.raises(emsim.EmsimError, match=f"{file_name}.*{message}"):
        expand_phantom_scene(emsim.Wisconsin(path=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exam", "side", "voxel_count"),
    [("03", "right", 430), ("08", "left", 3968), ("13", "right", 906), ("28", "left", 1427)],
)
def test_lisbon_tumours_match_published_side_and_volume(reference_data, exam, side, voxel_count):
    breast = emsim.LisbonBreast(path=reference_data / f"breast_lisbon/Exam_{exam}", side=side)
    expanded = expand_phantom_scene(breast)
    volume_mm3 = sum(np.pi / 6 * lesion.diameter_mm**3 for lesion in expanded.tumours)
    assert volume_mm3 == pytest.approx(voxel_count * 0.9965**2, rel=1e-3)
    assert not expand_phantom_scene(breast.replace(side={"left": "right", "right": "left"}[side])).tumours

    # Down the z axis: liquid, skin, and then unbounded tissue.
    layout, origin_mm = expanded.layout, np.zeros(1)
    tissue = layout.tissue_classes[layout.rasterise_materials(origin_mm, origin_mm, np.arange(-300.0, 100))].ravel()
    top_index = np.flatnonzero(tissue)[-1]
    assert tissue[0] == Tissue.MUSCLE and tissue[top_index] == Tissue.SKIN and tissue[:top_index].all()


def test_native_tumour_is_removed_when_scene_lists_tumours(reference_data):
    breast = emsim.LisbonBreast(path=reference_data / "breast_lisbon/Exam_13", side="right")
    absent_tumours = [{"diameter_mm": 8, "present": False}]
    expanded = expand_phantom_scene(breast, tumours=absent_tumours)
    assert not expanded.tumours
    assert (
        Tissue.TUMOUR
        not in expanded.layout.tissue_classes[expanded.layout.rasterise_materials(*[np.arange(-80.0, 80)] * 3)]
    )
    assert expand_phantom_scene(breast.replace(own_tumours="keep"), tumours=absent_tumours).tumours


def test_invalid_lisbon_input_is_rejected(reference_data, tmp_path):
    source = reference_data / "breast_lisbon/Exam_13/Label_map_simple.zip"
    assert "gland-high" not in expand_phantom_scene(emsim.LisbonBreast(path=source, side="left")).layout.materials
    (tmp_path / "cut.zip").write_bytes(source.read_bytes()[:100_000])
    with zipfile.ZipFile(source) as archive:
        (tmp_path / "cut.mha").write_bytes(archive.read(archive.namelist()[0])[:10_000_000])
    for name, message in (("cut.zip", "cannot be read"), ("cut.mha", "cannot be read"), ("none.zip", "no such file")):
        with pytest.raises(emsim.EmsimError, match=f"{name}: {message}"):
            expand_phantom_scene(emsim.LisbonBreast(path=tmp_path / name, side="left"))
    with pytest.raises(emsim.EmsimError, match="misses the breast"):
        emsim.info("lisbon-2d", settings={"phantom.path": source, "phantom.slice_mm": 60})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options", "shape"),
    [
        ("lisbon-2d", ["--count=6"], (6, 1, 5, 8, 8)),
        (
            "lisbon-3d",
            ["--count=2", "--set=accuracy=draft", "--set=array.count=2", "--set=frequencies.stop_ghz=1.3"],
            (2, 1, 101, 2, 2),
        ),
    ],
)
def test_lisbon_recipe_generates_converged_labelled_dataset(reference_data, cli, recipe, options, shape):
    cli("generate", recipe, f"--set=phantom.path={reference_data / 'breast_lisbon/Exam_13'}", *options, "-o", "out")
    with emsim.open_dataset("out") as dataset:
        assert dataset.s.shape == shape and dataset.quality["converged"][:].all()
        masks = dataset.labels["tumour_mask"][:].reshape(shape[0], -1)
        assert (
            masks.any(axis=1).tolist()
            == dataset.labels["tumour_present"][:].tolist()
            == [False, True] * (shape[0] // 2)
        )
        assert dataset.quality["reciprocity"][:].max() < 1e-3
        assert [name.endswith("detailed.zip") for name in json.loads(dataset.attributes["input_hashes"])] == [True]
