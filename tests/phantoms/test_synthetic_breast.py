"""The synthetic breast against patients' statistics, its keys, and the lesions in it."""

import numpy as np
import pytest
from scipy import ndimage, stats

import emsim
from benchmarks.cohort import (
    build_anatomy,
    compute_height_map,
    compute_percentiles,
    get_tissue_map,
    measure_added_tumours,
    measure_breast,
)
from emsim import Tissue
from emsim.phantoms.lesions.positions import SITE_PERCENTAGES
from emsim.phantoms.parametric.patient import draw_patient
from emsim.simulation.expansion import expand_scene
from tests.support.scenes import create_liquid_scene

# The 10th and 90th percentiles of the Lisbon exams (Pelicano et al.), as benchmarks/cohort.py measures them.
PATIENT_RANGES = {
    "Volume, cm³": (254, 612),
    "The same down to the muscle": (460, 998),
    "Height, mm": (56, 80),
    "Base, left to right, mm": (80, 111),
    "Base, head to foot, mm": (128, 149),
    "Elongation": (1.27, 1.72),
    "Lean off the base's centre, mm": (4, 23),
    "Its outward part, mm": (-3, 18),
    "Gland, % of inner tissue": (13, 27),
    "Transitional, %": (5, 13),
    "Gland surface per gland volume, 1/mm": (0.46, 1.08),
    "The same with transitional": (0.53, 1.11),
    "Wall curvature across, 1/m": (6, 13),
    "Wall curvature along, 1/m": (2.2, 4.7),
    "Wall's outward slope, degrees": (8, 20),
    "Its centre's depth, mm": (16, 35),
    "Gland within 2 mm of it, %": (42, 89),
}
SMALL_SIZES = {"diameters_mm": (44, 60), "height_mm": 30}


@pytest.mark.slow
def test_default_breasts_and_tumours_match_patients():
    rows = []
    for seed in range(2000, 2020):
        phantom = emsim.SyntheticBreast(seed=seed, side=("left", "right")[seed % 2])
        expanded = expand_scene(create_liquid_scene(phantom=phantom, tumours=[{"diameter_mm": 12, "seed": seed}]))
        rows.append(measure_breast(expanded.anatomy, phantom.side) | measure_added_tumours(expanded)[0])
    percentiles = compute_percentiles(rows)
    for name, (patient_low, patient_high) in PATIENT_RANGES.items():
        low, median, high = percentiles[name]
        assert patient_low < median < patient_high and high - low > (patient_high - patient_low) / 2, name
    assert percentiles["Skin, mm"][1] == pytest.approx(1.44, abs=0.25)  # Shi et al. 2013
    assert percentiles["Largest connected part of both, %"][0] > 90


def test_sides_are_correlated_and_large_breasts_are_less_dense():
    left, right = ([draw_patient(seed, side, None)[0] for seed in range(600)] for side in ("left", "right"))
    volumes, shares = (
        np.array([[compute_figure(patient) for patient in side] for side in (left, right)])
        for compute_figure in (
            lambda item: np.prod(item.diameters_mm) * item.height_mm,
            lambda item: item.gland_fraction,
        )
    )
    assert np.corrcoef(volumes)[0, 1] == pytest.approx(0.96, abs=0.02)
    assert np.corrcoef(shares)[0, 1] == pytest.approx(0.92, abs=0.04)
    assert -0.65 < stats.spearmanr(volumes[0], shares[0]).statistic < -0.2
    classes = [patient.density_class for patient in left]
    assert classes == [patient.density_class for patient in right]
    assert stats.chisquare(np.bincount(classes)[1:], [60, 240, 240, 60]).pvalue > 0.01


@pytest.mark.parametrize("seed", range(4))
def test_given_keys_are_honoured(seed):
    rng = np.random.default_rng(seed)
    diameters_mm, height_mm, skin_mm = rng.uniform(45, 80, 2), rng.uniform(25, 50), rng.uniform(0.8, 3)
    side = ("left", "right")[seed % 2]
    anatomy = build_anatomy(
        emsim.SyntheticBreast(
            seed=seed, side=side, diameters_mm=tuple(diameters_mm), height_mm=height_mm, skin_mm=skin_mm
        )
    )
    tissue, volume = get_tissue_map(anatomy)
    heights_mm = volume.origin_mm[2] + volume.voxel_mm[2] * compute_height_map(tissue > 0) + height_mm / 2
    assert heights_mm.max() == pytest.approx(height_mm, abs=0.7)
    assert max(heights_mm[[0, -1]].max(), heights_mm[:, [0, -1]].max()) == pytest.approx(0, abs=1.01)
    points_mm = volume.origin_mm[:2] + volume.voxel_mm[0] * (np.argwhere(heights_mm > 5.5) + 0.5)
    assert np.all(np.abs(points_mm) <= diameters_mm / 2)
    assert np.ptp(np.argwhere(heights_mm > 2.5), axis=0) * volume.voxel_mm[0] == pytest.approx(diameters_mm, abs=3)
    nipple_index = [volume.find_voxel_indices(axis, anatomy.landmarks_mm[:1, axis])[0] for axis in range(2)]
    assert heights_mm[*nipple_index] > height_mm - 1.5
    assert measure_breast(anatomy, side)["Skin, mm"] == pytest.approx(skin_mm, rel=0.15)


def test_gland_reaches_the_nipple():
    for density_class in (1, 4):
        anatomy = build_anatomy(emsim.SyntheticBreast(seed=3, density_class=density_class, size_factor=0.6))
        tissue, volume = get_tissue_map(anatomy)
        components, _ = ndimage.label(np.isin(tissue, [Tissue.GLAND, Tissue.TRANSITIONAL]), np.ones((3, 3, 3)))
        point_mm = anatomy.landmarks_mm[0] - (0, 0, 4)
        index = tuple(volume.find_voxel_indices(axis, point_mm[axis, None])[0] for axis in range(3))
        assert components[index] == 1 + np.bincount(components.ravel())[1:].argmax()


def test_limits_bound_the_drawn_sizes_and_yield_to_given_ones():
    limits = {"max_diameter_mm": 50, "max_height_mm": 22}
    values = [emsim.SyntheticBreast(seed=seed, **limits).compute_seeded_values() for seed in range(3)]
    assert all(45 < max(item["diameters_mm"]) <= 50 and item["height_mm"] <= 22 for item in values)
    given = emsim.SyntheticBreast(**SMALL_SIZES, **limits).compute_seeded_values()
    assert (given["diameters_mm"], given["height_mm"]) == ((44, 60), 30)


def test_flat_chest_has_one_layered_exterior():
    indices = build_anatomy(emsim.SyntheticBreast(chest="flat", **SMALL_SIZES)).bodies[0].geometry.material_indices
    columns = np.concatenate([indices[0], indices[-1], indices[:, 0], indices[:, -1]])
    assert len(np.unique(columns, axis=0)) == len(np.unique(indices[:, :, 0])) == 1


def test_tissue_properties_vary_between_and_within_patients():
    """Lazebnik's medians of ε′ at 3 GHz are 4.7 for fat and 47 for gland."""
    scene, medians = emsim.load_scene("breast-slice").replace(tumours=[]), []
    for seed in range(40):
        layout = expand_scene(scene.replace(phantom=emsim.BreastSlice(seed=seed, density_class=3))).layout
        indices = layout.bodies[0].geometry.material_indices
        values = [
            layout.compute_permittivities(3e9)[indices[layout.tissue_classes[indices] == item]]
            for item in (Tissue.FAT, Tissue.GLAND)
        ]
        assert all(item.real.std() > 0.03 * item.real.mean() for item in values)
        assert all(stats.spearmanr(item.real, -item.imag).statistic > 0.99 for item in values)
        medians.append([np.median(item.real) for item in values])
    assert np.median(medians, axis=0) == pytest.approx([4.7, 47], rel=0.1)
    assert np.all(np.std(medians, axis=0) > 0.06 * np.mean(medians, axis=0))


def test_clinical_placement_follows_the_quadrants_on_both_sides():
    scene, counts = emsim.load_scene("breast-slice"), np.zeros(4)
    for seed in range(240):
        phantom = emsim.BreastSlice(seed=seed, side=("left", "right")[seed % 2], rotation_deg=0)
        expanded = expand_scene(scene.replace(phantom=phantom, tumours=[{"diameter_mm": 8, "seed": seed}]))
        x, y = expanded.tumours[0].center_mm - expanded.anatomy.landmarks_mm[0, :2]
        counts[int((x < 0) == (phantom.side == "left")) + 2 * int(y < 0)] += 1
    expected = np.array(list(SITE_PERCENTAGES.values())[:4]) + SITE_PERCENTAGES["central"] / 4
    assert stats.chisquare(counts, 240 * expected / expected.sum()).pvalue > 0.01


def test_large_tumour_is_refused_or_shrunk():
    scene = emsim.load_scene("breast-slice", {"phantom.diameters_mm": [40, 50]})
    with pytest.raises(emsim.InputError, match="shrink_to_fit"):
        expand_scene(scene.replace(tumours=[{"diameter_mm": 45}]))
    (tumour,) = expand_scene(scene.replace(tumours=[{"diameter_mm": 45, "shrink_to_fit": True}])).tumours
    assert 22 < tumour.diameter_mm < 36
