"""The parts of radar, against direct evaluations of their definitions."""

from itertools import combinations

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from emsim.core.constants import LIGHT_SPEED
from emsim.core.errors import InputError
from emsim.imaging.radar import beamformers
from emsim.imaging.radar.artefacts import SINGLE_SCAN_REMOVALS
from emsim.imaging.radar.channels import Channels
from emsim.imaging.radar.echoes import Echoes
from emsim.imaging.radar.grids import build_axes, list_points
from emsim.imaging.radar.media import Medium
from emsim.imaging.radar.peaks import locate_peak, smooth_by_uncertainty
from emsim.imaging.scores import score_image

FREQUENCY_HZ = np.linspace(2e9, 8e9, 61)


def create_ring(count, radius_m, height_m=0.0):
    angles_rad = 2 * np.pi * np.arange(count) / count
    return np.column_stack([radius_m * np.cos(angles_rad), radius_m * np.sin(angles_rad), np.full(count, height_m)])


def create_multistatic_channels(positions_m):
    return Channels.from_geometry(positions_m[None], positions_m[None], np.ones((1, *2 * [len(positions_m)]), bool))


def compute_echo(paths_m):
    return np.exp(-2j * np.pi * np.multiply.outer(paths_m, FREQUENCY_HZ) / LIGHT_SPEED)


def test_das_and_dmas_equal_their_definitions():
    rng, channels = np.random.default_rng(0), create_multistatic_channels(create_ring(5, 0.07))
    spectra, points_m = rng.normal(size=(len(channels), 61, 2)) @ [1, 1j], rng.uniform(-0.04, 0.04, (50, 3))
    spectra /= np.sqrt(np.mean(np.abs(spectra) ** 2))
    paths_m = 3 * cdist(points_m, channels.array.positions_m)[:, channels.pairs].sum(axis=2)
    b = np.mean(spectra * compute_echo(paths_m).conj(), axis=2).T
    pair_mean = np.mean([first * second for first, second in combinations(b, 2)], axis=0)
    for method, expected in (("das", np.abs(b.mean(axis=0)) ** 2), ("dmas", np.abs(pair_mean) ** 2)):
        image = beamformers.SINGLE_MEDIUM_METHODS[method](Echoes(channels, FREQUENCY_HZ, spectra), Medium(3), points_m)
        np.testing.assert_allclose(image, expected, atol=0.04 * expected.max())


def test_least_squares_operator_passes_the_dot_product_test():
    rng, channels = np.random.default_rng(1), create_multistatic_channels(create_ring(6, 0.07))
    spectra, reflectivities = rng.normal(size=(len(channels), 61, 2)) @ [1, 1j], rng.normal(size=(40, 2)) @ [1, 1j]
    points_m, medium = rng.uniform(-0.04, 0.04, (40, 3)), Medium(3)
    table = beamformers.build_table(Echoes(channels, FREQUENCY_HZ, spectra, 0.6), [medium], points_m, False)
    (rays,) = table.iterate_rays(medium, points_m, True)
    back_projection = table.sum_echoes(rays, 0, table.transform_spectra(spectra))[0]
    product = np.vdot(table.synthesise_spectra(rays, 0, reflectivities), spectra)
    assert product == pytest.approx(np.vdot(reflectivities, back_projection), rel=1e-4)


@pytest.mark.parametrize(("outer_index", "inner_index"), [(1, 3), (3.2, 2.2)])
def test_two_medium_path_is_the_fastest_over_the_visible_surface(outer_index, inner_index):
    rng, array = np.random.default_rng(2), create_multistatic_channels(create_ring(4, 0.09)).array
    points_m, centre_m = rng.uniform(-0.02, 0.02, (20, 3)), np.array([0.004, -0.003, 0.002])
    normals = rng.normal(size=(40_000, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    surface_m = centre_m + 0.05 * normals
    paths_m = Medium(outer_index, 0, inner_index, 0.05, centre_m).trace_rays(array, points_m)[0]
    for antenna_m, antenna_paths_m in zip(array.positions_m, paths_m.T, strict=True):
        entries_m = surface_m[np.sum((antenna_m - surface_m) * normals, axis=1) > 0]
        totals_m = outer_index * cdist([antenna_m], entries_m) + inner_index * cdist(points_m, entries_m)
        tolerance_m = LIGHT_SPEED / FREQUENCY_HZ[-1] / 120  # 3° of phase
        np.testing.assert_allclose(antenna_paths_m, totals_m.min(axis=1), atol=tolerance_m)


def test_symmetry_of_an_array_is_found_in_any_frame():
    rotation, shift_m = Rotation.random(rng=3), np.array([0.1, -0.02, 0.03])
    positions_m = np.vstack([create_ring(8, 0.069, 0.012), create_ring(8, 0.057, 0.0407)])
    channels = create_multistatic_channels(rotation.apply(positions_m) + shift_m)
    np.testing.assert_allclose(channels.array.axis, rotation.apply([0, 0, 1]), atol=1e-9)
    np.testing.assert_allclose(channels.array.centre_m, shift_m, atol=2e-4)
    assert len(channels.group_offsets) - 1 == 3 * 5  # the pairs of rings, and the azimuths from 0° to 180°
    assert channels.find_rotated_channels()[0] == pytest.approx(np.pi / 4)


@pytest.mark.parametrize("name", SINGLE_SCAN_REMOVALS)
def test_removal_reveals_a_tumour_under_a_skin_echo_that_is_30_db_stronger(name):
    positions_m, tumour_m = create_ring(36, 0.1)[:, None], np.array([0.012, -0.02, 0])
    channels = Channels.from_geometry(positions_m, positions_m, np.ones((36, 1, 1), bool))
    tumour_paths_m = 2 * 2 * np.linalg.norm(channels.array.positions_m - tumour_m, axis=1)
    scan = Echoes(channels, FREQUENCY_HZ, 30 * compute_echo(np.full(36, 0.2)) + compute_echo(tumour_paths_m))
    axes_m = build_axes(channels, 0.02, 0.12, 0.003)
    assert len(axes_m[2]) == 1

    def compute_error_m(echoes):
        points_m = list_points(axes_m)
        images = beamformers.compute_matched_filter(echoes, [Medium(2)], points_m, np.ones(len(points_m)))
        return np.linalg.norm(points_m[images[0].argmax()] - tumour_m)

    assert compute_error_m(SINGLE_SCAN_REMOVALS[name](scan)) < 0.004 < 0.01 < compute_error_m(scan)


@pytest.mark.parametrize("name", ["average", "rotation"])
def test_removal_that_needs_symmetry_refuses_an_irregular_array(name):
    channels = create_multistatic_channels(np.random.default_rng(4).normal(0, 0.05, (9, 3)))
    with pytest.raises(InputError, match=f"'{name}' needs"):
        SINGLE_SCAN_REMOVALS[name](Echoes(channels, FREQUENCY_HZ, np.ones((len(channels), 61), complex)))


def test_smoothing_keeps_two_resolved_peaks_and_centres_a_rippled_ridge():
    axes_m = (np.arange(60.0), np.arange(60.0))
    x, y = np.meshgrid(*axes_m, indexing="ij")
    peaks = np.exp(-((x - 15.3) ** 2 + (y - 20) ** 2) / 18) + 0.98 * np.exp(-((x - 40) ** 2 + (y - 20) ** 2) / 18)
    smoothed = smooth_by_uncertainty(peaks[None])
    np.testing.assert_allclose(locate_peak(smoothed, axes_m), (15.3, 20), atol=0.05)
    assert smoothed[40, 20] > 0.9 * smoothed.max()
    ridge = np.exp(-((x - 30) ** 2) / 8 - ((y - 30) / 18) ** 8) * (1 + 0.03 * (y == 20))
    assert locate_peak(ridge, axes_m)[1] == pytest.approx(20, abs=0.5)
    assert locate_peak(smooth_by_uncertainty(ridge[None]), axes_m)[1] == pytest.approx(30, abs=1)


def test_scores_follow_their_definitions():
    axes_m, intensity = (np.arange(40) * 1e-3,) * 2, np.ones((40, 40))
    intensity[12, 10], intensity[30, 30] = 100, 10
    tumours = np.array([[0.01, 0.01]]), np.array([0.004])
    scores = score_image(tumours, axes_m, np.array([0.013, 0.014]), intensity)
    assert scores == pytest.approx({"localisation_error_m": 0.005, "scr_db": 10, "smr_db": 20}, rel=2e-3)
