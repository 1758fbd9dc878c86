"""The reader of VICTRE's phantoms, on files that are written to the format's description."""

import gzip
import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

import emsim
from benchmarks.cohort import build_anatomy, get_tissue_map
from emsim import Tissue
from emsim.formats.victre import read_victre

HEADER = """ObjectType = Image
NDims = 3
BinaryData = True
CompressedData = False
Offset = -2 -14 -17
ElementSpacing = 0.2 0.2 0.2
DimSize = {} {} {}
AnatomicalOrientation = ???
ElementType = MET_UCHAR
ObjectType = Image
ElementDataFile = p_7.raw
"""


@pytest.fixture(scope="module")
def labels():
    """A half-ellipsoid with 0.6 mm of skin on muscle. Its core is half gland, and it has a mass of radius 3 mm."""
    x, y, z = np.ix_(*(0.2 * (np.arange(count) + 0.5) - offset for count, offset in ((113, 2), (142, 14), (171, 17))))
    outer, inner = ((x / (20 - depth)) ** 2 + (y / (13 - depth)) ** 2 + (z / (16 - depth)) ** 2 for depth in (0, 0.6))
    is_gland = (inner < 0.4) & (np.random.default_rng(0).random(inner.shape) < 0.5)
    conditions = [
        outer > 1,
        inner > 1,
        x + 0 * inner < 0,
        (x - 9.2) ** 2 + (y - 3.3) ** 2 + (z + 5.1) ** 2 < 9,
        is_gland,
    ]
    return np.select(conditions, [0, 2, 40, 200, 29], 1).astype(np.uint8)


def write_phantom(directory, labels, part_count=1):
    data = gzip.compress(labels.tobytes("F"), 1)
    for index, part in enumerate(np.array_split(np.frombuffer(data, np.uint8), part_count)):
        part.tofile(directory / ("p_7.raw.gz" + f".{index}" * (part_count > 1)))
    (directory / "p_7.mhd").write_text(HEADER.format(*labels.shape))
    return directory / "p_7.mhd"


def test_reduction_keeps_the_volumes_the_axes_and_the_skin(tmp_path, labels):
    anatomy = build_anatomy(emsim.VictreBreast(path=write_phantom(tmp_path, labels)))
    (tissue, volume), table = get_tissue_map(anatomy), anatomy.bodies[0].mixture_table
    assert volume.voxel_mm == pytest.approx([1, 1, 1])
    assert np.ptp(anatomy.tumour_bounds, axis=0) == pytest.approx([26, 32, 22], abs=1)
    volumes_mm3 = np.bincount(volume.material_indices.ravel(), minlength=len(table.weights) + 1)[1:] @ table.weights
    assert volumes_mm3.sum() == pytest.approx(0.008 * np.count_nonzero(labels), rel=0.01)
    assert volumes_mm3[table.materials.index("gland-median")] == pytest.approx(0.008 * np.sum(labels == 29), rel=0.03)
    assert set(np.unique(tissue[ndimage.binary_dilation(tissue == 0)])) <= {0, Tissue.SKIN, Tissue.MUSCLE}
    (mass,) = anatomy.native_lesions
    assert mass.center_mm == pytest.approx((3.3, -5.1, 0.2), abs=0.6) and mass.diameter_mm == pytest.approx(6, rel=0.05)


def test_parts_and_uncompressed_data_read_the_same_in_little_memory(tmp_path, labels):
    (tmp_path / "parts").mkdir()
    expected = read_victre(write_phantom(tmp_path, labels), 2, [[0], [1, 2, 29, 40, 200]]).sample_counts
    assert np.all(expected.sum(axis=0) == 216)
    write_phantom(tmp_path / "parts", labels, 12)
    (tmp_path / "p_7.raw.gz").unlink()
    labels.T.tofile(tmp_path / "p_7.raw")
    for path in (tmp_path / "parts", tmp_path / "parts/p_7.raw.gz.0", tmp_path / "p_7.raw"):
        tracemalloc.start()
        counts = read_victre(path, 2, [[0], [1, 2, 29, 40, 200]]).sample_counts
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.array_equal(counts, expected) and peak_bytes < labels.nbytes / 2


@pytest.mark.parametrize(
    ("shape", "label", "message"),
    [
        ((10, 10, 11), 1, "truncated in layer 11"),
        ((10, 10, 9), 1, "more than the 900 voxels"),
        ((10, 10, 10), 77, "label 77"),
        ((10, 10, 10), 0, "shows no breast"),
        ((10**6, 10**6, 10), 1, "declares more than"),
    ],
)
def test_invalid_phantom_is_refused(tmp_path, shape, label, message):
    path = write_phantom(tmp_path, np.full((10, 10, 10), label, np.uint8))
    path.write_text(HEADER.format(*shape))
    with pytest.raises(emsim.InputError, match=message):
        build_anatomy(emsim.VictreBreast(path=path))


def test_damaged_or_missing_data_is_refused(tmp_path, labels):
    path, data_path = write_phantom(tmp_path, labels), tmp_path / "p_7.raw.gz"
    data_path.write_bytes(data_path.read_bytes()[:5000])
    with pytest.raises(emsim.InputError, match=r"p_7\.raw\.gz"):
        build_anatomy(emsim.VictreBreast(path=path))
    data_path.unlink()
    with pytest.raises(emsim.InputError, match="has no data file"):
        build_anatomy(emsim.VictreBreast(path=path))
