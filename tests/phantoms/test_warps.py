"""Random deformations of voxel models."""

import numpy as np
import pytest
from scipy import ndimage

import emsim
from benchmarks.cohort import build_anatomy, compute_height_map, get_tissue_map
from emsim import Tissue
from emsim.datasets.recipes.splits import assign_splits
from emsim.geometry.warps import Warp

BREAST = emsim.SyntheticBreast(diameters_mm=(50, 64), height_mm=36, density_class=3)
SETUP = {"solver": "mom", "frequencies": {"values_ghz": [1]}, "probes": {"count": 2, "radius_mm": 90}}


@pytest.mark.parametrize("seed", range(3))
def test_warp_is_invertible(seed):
    warp = Warp.draw(seed, 8, np.array([[-40, -60, -30], [40, 60, 30]]))
    points_mm = np.random.default_rng(seed).uniform(-50, 50, (200, 3))
    np.testing.assert_allclose(warp.move_points(np.column_stack(warp.find_sources(*points_mm.T))), points_mm, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_warp_moves_the_breast_and_keeps_its_chest_skin_and_density(seed):
    original, warped = build_anatomy(BREAST), build_anatomy(BREAST.replace(warp_mm=3, warp_seed=seed))
    (tissue, volume), (warped_tissue, warped_volume) = get_tissue_map(original), get_tissue_map(warped)
    base_index = round(original.tumour_bounds[0, 2] - volume.origin_mm[2])
    assert np.array_equal(warped_volume.origin_mm, volume.origin_mm)
    assert np.array_equal(warped_tissue[:, :, : base_index - 1], tissue[:, :, : base_index - 1])
    assert set(np.unique(warped_tissue[ndimage.binary_dilation(warped_tissue == 0)])) == {0, Tissue.SKIN}
    shares = [
        np.mean(item[:, :, base_index:][item[:, :, base_index:] > 1] == Tissue.GLAND)
        for item in (tissue, warped_tissue)
    ]
    assert shares[1] == pytest.approx(shares[0], rel=0.1)
    nipple_mm = warped.landmarks_mm[0]
    assert 1 < np.linalg.norm(nipple_mm - original.landmarks_mm[0]) < 13
    column = tuple(warped_volume.find_voxel_indices(axis, nipple_mm[axis, None])[0] for axis in range(2))
    assert volume.origin_mm[2] + compute_height_map(warped_tissue > 0)[column] == pytest.approx(nipple_mm[2], abs=2)


def test_warp_that_is_too_large_is_refused():
    with pytest.raises(emsim.InputError, match=r"under 7\.2"):
        build_anatomy(BREAST.replace(warp_mm=10))


@pytest.mark.parametrize("is_drawn_whole", [False, True])
def test_warps_stay_in_their_patients_split(tmp_path, is_drawn_whole):
    paths = [str(tmp_path / f"{index}.npy") for index in range(5)]
    for index, path in enumerate(paths):
        np.save(path, np.ones((20 + index, 20, 20), np.uint8))
    table = {"kind": "label-volume", "materials": {1: "fat"}, "voxel_mm": 1, "slice_mm": 0, "warp_mm": 2}
    phantom = (
        {"choice": [table | {"path": path} for path in paths]}
        if is_drawn_whole
        else table | {"path": {"choice": paths}}
    )
    recipe = emsim.Recipe(**SETUP, phantom=phantom, count=40)
    phantoms = [recipe.draw(index)[0].phantom for index in range(40)]
    split_indices = assign_splits(recipe)[1]
    assert len({item.warp_seed for item in phantoms}) == 40 and len(set(split_indices)) == 3
    assert len({(item.path, split) for item, split in zip(phantoms, split_indices, strict=True)}) == 5

    one_patient = recipe.replace(phantom=table | {"path": paths[0], "slice_mm": {"uniform": [-5, 5]}})
    assert not assign_splits(one_patient)[1].any()
    with pytest.raises(emsim.InputError, match="would be empty"):
        assign_splits(one_patient.replace(split={"train": 0.5, "test": 0.5}))
