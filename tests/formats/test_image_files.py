"""MetaImage, NIfTI and NRRD volumes, and maps of complex permittivity."""

import gzip
import zlib

import metaimageio
import nibabel
import nrrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.formats.image_files import read_image
from emsim.scene.voxels import Voxels
from tests.formats.test_touchstone import EXAMPLE_DIRECTORY

LABELS = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
ALIGNED_LABELS = LABELS.transpose(0, 2, 1)[:, :, ::-1]  # from (left, posterior, superior)
STEPS_MM = np.diag([0.5, 1.0, 2.0])
METAIMAGE_HEADER = "NDims = 3\nDimSize = 2 3 4\nElementSpacing = 0.5 1 2\n{}\nElementDataFile = LOCAL\n"


def write_image(path, values, steps_mm):
    """Write a volume. `steps_mm` has a column for each axis of `values`, in (left, posterior, superior)."""
    spacing_mm = np.linalg.norm(steps_mm, axis=0)
    if path.suffix in (".mha", ".mhd"):
        metaimageio.write(path, values.T, ElementSpacing=spacing_mm, TransformMatrix=steps_mm / spacing_mm)
    elif path.suffix in (".nrrd", ".nhdr"):
        nrrd.write(str(path), values, {"space": "RAS", "space directions": steps_mm.T * [-1, -1, 1]})
    else:
        affine = nibabel.affines.from_matvec(np.diag([-1, -1, 1]) @ steps_mm)
        nibabel.Nifti1Image(values, affine, dtype=values.dtype).to_filename(path)
    return path


def assert_is_reference_image(path):
    image = read_image(path)
    assert np.array_equal(image.values, ALIGNED_LABELS) and image.voxel_mm == pytest.approx([0.5, 2, 1])


@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nii", ".nii.gz", ".nrrd", ".nhdr"])
@given(order=st.permutations(range(3)), flipped_axes=st.sets(st.integers(0, 2)), dtype=st.sampled_from("Bhif"))
def test_storage_order_does_not_change_the_volume(tmp_path_factory, suffix, order, flipped_axes, dtype):
    values = np.flip(LABELS, tuple(flipped_axes)).transpose(order).astype(dtype)
    steps_mm = (STEPS_MM * [-1 if axis in flipped_axes else 1 for axis in range(3)])[:, order]
    assert_is_reference_image(write_image(tmp_path_factory.mktemp("image") / f"a{suffix}", values, steps_mm))


@pytest.mark.parametrize("file_name", ["skewed.nii.gz", "scaled.nii.gz"])
def test_sheared_and_scaled_files_have_expected_label_volumes(file_name):
    image = read_image(EXAMPLE_DIRECTORY / file_name)
    assert np.bincount(image.values.ravel())[1:] * image.voxel_mm.prod() == pytest.approx([25_812, 300])


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ("ElementType = MET_LONG_LONG", LABELS.astype("<i8").tobytes("F")),
        ("ElementType = MET_LONG", LABELS.astype("<i4").tobytes("F")),
        ("ElementType = MET_SHORT\nBinaryDataByteOrderMSB = True", LABELS.astype(">i2").tobytes("F")),
        ("ElementType = MET_SHORT\nCompressedData = True", zlib.compress(LABELS.tobytes("F"))),
        ("ElementType = MET_SHORT\nHeaderSize = -1", b"scanner" + LABELS.tobytes("F")),
        ("ElementType = MET_SHORT\nName = Inês Gonçalves", LABELS.tobytes("F")),
    ],
)
def test_metaimage_variants_are_read(tmp_path, fields, data):
    (tmp_path / "a.MHA").write_bytes(METAIMAGE_HEADER.format(fields).encode() + data)
    assert_is_reference_image(tmp_path / "a.MHA")


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
@pytest.mark.parametrize(
    "header",
    [
        {"space": "LPS", "space directions": STEPS_MM / 1000, "space units": ["m"] * 3},
        {"space": "LPS", "space directions": STEPS_MM * 1000, "space units": ["microns"] * 3},
        {"spacings": [0.05, 0.1, 2], "units": ["cm", "cm", "mm"]},
    ],
)
def test_nrrd_units_are_applied(tmp_path, header, encoding):
    nrrd.write(str(tmp_path / "a.nrrd"), LABELS, header | {"encoding": encoding})
    assert_is_reference_image(tmp_path / "a.nrrd")


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_qform_in_metres_with_a_fourth_axis_is_read(tmp_path, image_class):
    image = image_class(LABELS[..., None], None)
    image.set_qform(np.diag([-0.5e-3, -1e-3, 2e-3, 1]), "scanner")
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "a.nii")
    assert_is_reference_image(tmp_path / "a.nii")


@pytest.mark.parametrize("file_name", ["a.nrrd", "a.mha", "a.nii"])
def test_missing_spacing_requires_voxel_mm(tmp_path, file_name):
    nrrd.write(str(tmp_path / "a.nrrd"), LABELS)
    header = METAIMAGE_HEADER.replace("ElementSpacing = 0.5 1 2\n", "").format("ElementType = MET_SHORT")
    (tmp_path / "a.mha").write_bytes(header.encode() + LABELS.tobytes("F"))
    content = nibabel.Nifti1Image(LABELS, None).to_bytes()
    (tmp_path / "a.nii").write_bytes(content[:80] + bytes(12) + content[92:])  # pixdim[1:4]
    voxels = Voxels(path=tmp_path / file_name, materials=dict.fromkeys(range(24), "fat"))
    with pytest.raises(emsim.EmsimError, match=rf"{file_name}: gives no voxel size.*objects\[0\].voxel_mm"):
        voxels.build_body("objects[0]")
    assert voxels.replace(voxel_mm=3).build_body("objects[0]")[0].geometry.voxel_mm.tolist() == [3, 3, 3]


def test_invalid_volumes_are_rejected(tmp_path):
    with pytest.raises(emsim.EmsimError, match=r"not integers, such as 0\.1"):
        read_image(write_image(tmp_path / "a.nii", LABELS + 0.1, STEPS_MM))
    with pytest.raises(emsim.EmsimError, match="sheared"):
        read_image(write_image(tmp_path / "a.nii", LABELS, STEPS_MM + 0.2 * np.eye(3, k=1)))
    content = bytearray(gzip.compress(write_image(tmp_path / "a.nii", LABELS, STEPS_MM).read_bytes(), 0))
    content[-10] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(emsim.EmsimError, match="CRC"):
        read_image(tmp_path / "a.nii.gz")
    write_image(tmp_path / "a.mhd", LABELS, STEPS_MM)
    (tmp_path / "a.raw").unlink()
    with pytest.raises(emsim.EmsimError, match=r"data file 'a\.raw'"):
        read_image(tmp_path / "a.mhd")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("map_frequency_ghz", "loss_ratio"), [(None, 1), (1, 0.5)])
def test_complex_permittivity_map_is_reproduced(tmp_path, sign, map_frequency_ghz, loss_ratio):
    real_part, loss_factor = np.random.default_rng(0).uniform(1, 50, (2, 4, 5))
    np.save(tmp_path / "map.npy", real_part + sign * 1j * loss_factor)
    voxels = Voxels(path=tmp_path / "map.npy", permittivity="map", voxel_mm=1, map_frequency_ghz=map_frequency_ghz)
    body, materials = voxels.build_body("objects[0]")
    basis_permittivities = [material.compute_permittivity(2e9) for material in materials.values()]
    actual_permittivity = (body.mixture_table.weights @ basis_permittivities)[
        body.geometry.material_indices[..., 0] - 1
    ]
    np.testing.assert_allclose(actual_permittivity, real_part - 1j * loss_factor * loss_ratio)


def test_axilla_ar_003_uses_model_specific_voxel_size(reference_data):
    directory = reference_data / "axilla_lisbon/AR_003/Left"
    directory_volume, mat_volume = (
        emsim.LisbonAxilla(path=path).load_anatomy().bodies[0].geometry for path in (directory, directory / "MAT.zip")
    )
    assert np.array_equal(
        directory_volume.material_indices, mat_volume.material_indices
    ) and directory_volume.material_indices.shape == (
        111,
        169,
        325,
    )
    assert directory_volume.voxel_mm.tolist() == mat_volume.voxel_mm.tolist() == [1, 1.0764, 1.0764]
