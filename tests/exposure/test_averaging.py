"""Tests of SAR averaging over the cubes of IEC/IEEE 62704-1."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.exposure import average_sar
from emsim.exposure.cubes import compute_covering_maxima
from emsim.exposure.summed_volume_table import make_mesh_axes


@pytest.mark.parametrize("mass_g", [1, 10])
@pytest.mark.parametrize("phantom_name", ["block", "hemisphere"])
def test_average_sar_matches_reference_phantoms_in_every_voxel(reference_data, phantom_name, mass_g):
    with np.load(reference_data / f"sar/sar_oracle_{phantom_name}.npz") as reference:
        result = emsim.exposure.average_sar(
            reference["local_sar_w_kg"], reference["density_kg_m3"], reference["voxel_mm"], mass_g
        )
        np.testing.assert_allclose(result.values, reference[f"avg_sar_{mass_g}g"], rtol=1e-5)
        assert np.array_equal(result.status, reference[f"status_{mass_g}g"])
        assert result.peak == result.values[result.peak_index]


def test_average_sar_matches_exponential_decay_on_graded_mesh():
    depths_mm = np.cumsum([0, *np.geomspace(0.2, 2.5, 30)])
    cell_means = -8 * np.diff(np.exp(-depths_mm / 8)) / np.diff(depths_mm)
    sar_w_kg = np.broadcast_to(cell_means, (16, 21, 30))
    result = average_sar(sar_w_kg, np.full(sar_w_kg.shape, 1000), (2, np.linspace(1, 2, 21), np.diff(depths_mm)), 10)
    side_mm = 10 ** (4 / 3)
    assert result.values[8, 11, 0] == pytest.approx(8 / side_mm * (1 - np.exp(-side_mm / 8)), rel=2e-3)


@given(st.integers(0, 10**6))
def test_average_sar_is_bounded_and_invariant_under_axis_permutation(seed):
    rng = np.random.default_rng(seed)
    density = rng.uniform(400, 1900, (9, 11, 12)) * (rng.random((9, 11, 12)) < rng.uniform(0.7, 1.2))
    sar, widths_mm = rng.random(density.shape), [rng.uniform(1.5, 3.5, cell_count) for cell_count in density.shape]
    averages = average_sar(sar, density, widths_mm, 1).values
    assert averages[density > 0].min() > 0 and averages.max() <= sar.max() and not averages[density == 0].any()
    transformed_averages = average_sar(
        sar.T[::-1], density.T[::-1], [widths_mm[2][::-1], widths_mm[1], widths_mm[0]], 1
    ).values
    np.testing.assert_allclose(transformed_averages[::-1].T, averages, rtol=1e-6)
    np.testing.assert_allclose(average_sar(0 * sar + 3, density, widths_mm, 1).values[density > 0], 3, rtol=1e-6)


@given(st.integers(0, 10**6))
def test_covering_maxima_include_only_contained_voxels(seed):
    rng, lines_mm = np.random.default_rng(seed), [np.arange(15.0)] * 3
    sides_mm, expected = np.zeros((2, 14, 14, 14))
    voxels, values = rng.integers(4, 10, (6, 3)), rng.random(sides_mm.shape)
    sides_mm[*voxels.T] = rng.choice([2.9987, 4.9993, 3.4, 5, 6.9995, 8.2], 6)
    for voxel in voxels:
        half_side_mm = sides_mm[*voxel] / 2
        overlap_fractions = [
            np.clip(half_side_mm + 0.5 - np.abs(np.arange(14) - cell_index), 0, 1) for cell_index in voxel
        ]
        expected = np.maximum(expected, values[*voxel] * (np.einsum("i,j,k->ijk", *overlap_fractions) > 0.999))
    assert np.array_equal(
        compute_covering_maxima(make_mesh_axes(lines_mm), sides_mm, values)[sides_mm == 0], expected[sides_mm == 0]
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"mass_g": 10}, "too little"),
        ({"mass_g": 0}, "mass_g"),
        ({"density_kg_m3": np.zeros((8, 8, 8))}, "too little"),
        ({"density_kg_m3": np.full((8, 8, 8), np.nan)}, "density_kg_m3"),
        ({"local_sar_w_kg": np.full((8, 8, 8), np.nan)}, "local_sar_w_kg"),
        ({"local_sar_w_kg": np.ones((8, 8))}, "shape"),
        ({"cell_mm": (2, 2)}, "cell_mm"),
        ({"cell_mm": -2}, "cell_mm"),
    ],
)
def test_average_sar_rejects_invalid_input(overrides, expected_message):
    valid_arguments = {
        "local_sar_w_kg": np.ones((8, 8, 8)),
        "density_kg_m3": np.full((8, 8, 8), 1e3),
        "cell_mm": 2,
        "mass_g": 1,
    }
    with pytest.raises(emsim.EmsimError, match=expected_message):
        average_sar(**valid_arguments | overrides)
