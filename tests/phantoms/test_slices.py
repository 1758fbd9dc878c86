"""Synthetic 2D slices and their tumours."""

from itertools import starmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, optimize, special, stats

import emsim
from emsim import Tissue
from emsim.materials.roles import MaterialRoles
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_labels
from tests.support.slice_statistics import compute_slice_statistics, generate_synthetic_slice, load_real_slices

SEEDS = st.integers(0, 2**40)


def test_synthetic_slice_statistics_match_wisconsin_slices(reference_data):
    """Wisconsin's classes are not defined by volume, so the four are pooled."""
    real_slices = [item for density_class in (1, 2, 3, 4) for item in load_real_slices(reference_data, density_class)]
    real_figures, figures = (
        np.array(
            [
                [*np.cumsum(histogram)[:-1], length_mm]
                for histogram, length_mm in starmap(compute_slice_statistics, slices)
            ]
        )
        for slices in (real_slices, [generate_synthetic_slice(None, seed) for seed in range(2000, 2060)])
    )
    (real_low, real_high), (low, median, high) = (
        np.percentile(real_figures, (10, 90), 0),
        np.percentile(figures, (10, 50, 90), 0),
    )
    assert np.all((real_low < median) & (median < real_high))
    assert np.all(high - low > (real_high - real_low) / 2)


@given(SEEDS, st.floats(30, 110), st.floats(30, 110), st.sampled_from(["left", "right"]))
def test_given_diameters_and_centre_are_exact(seed, width_mm, length_mm, side):
    keys = {"diameters_mm": (width_mm, length_mm), "center_mm": (3, -7), "rotation_deg": 0, "side": side}
    bounds_mm = emsim.BreastSlice(seed=seed, **keys).build_anatomy(False, MaterialRoles()).tumour_bounds[:, :2]
    expected_mm = np.outer((-0.5, 0.5), (width_mm, length_mm)) + np.array((3, -7))
    assert bounds_mm == pytest.approx(expected_mm, abs=0.6 * 150 / 108)


@given(SEEDS, st.floats(0, 180), st.floats(0.8, 2))
def test_drawn_slice_stays_within_60_mm_of_its_centre(seed, rotation_deg, size_factor):
    """Rings of probes rely on this."""
    phantom = emsim.BreastSlice(seed=seed, rotation_deg=rotation_deg, size_factor=size_factor)
    volume = phantom.build_anatomy(False, MaterialRoles()).bodies[0].geometry
    points_mm = (volume.origin_mm + volume.voxel_mm * (np.argwhere(volume.material_indices) + 0.5))[:, :2]
    assert np.linalg.norm(points_mm - phantom.compute_seeded_values()["center_mm"], axis=1).max() < 60.12


def test_slice_beyond_its_image_is_refused():
    for keys in ({"diameters_mm": (160, 80)}, {"center_mm": (60, 0)}, {"center_mm": (900, 0)}, {"size_mm": 60}):
        with pytest.raises(emsim.InputError, match="does not fit in its slice"):
            emsim.BreastSlice(**keys).build_anatomy(False, MaterialRoles())


@given(SEEDS, st.integers(1, 4), st.integers(0, 12))
def test_skin_is_closed_and_encloses_tumours(seed, density_class, spicules):
    scene = emsim.load_scene("breast-slice").replace(
        phantom=emsim.BreastSlice(seed=seed, density_class=density_class),
        tumours=[{"diameter_mm": 9, "spicules": spicules, "seed": seed}] * 2,
    )
    tissue = compute_labels(expand_scene(scene))["tissue"]
    assert set(np.unique(tissue)) <= set(range(6))
    assert set(np.unique(tissue[ndimage.binary_dilation(tissue == Tissue.BACKGROUND)])) == {
        Tissue.BACKGROUND,
        Tissue.SKIN,
    }
    healthy_tissue = compute_labels(expand_scene(scene.replace(tumours=[])))["tissue"]
    assert np.array_equal(tissue != healthy_tissue, tissue == Tissue.TUMOUR)
    assert not np.isin(healthy_tissue[tissue == Tissue.TUMOUR], [Tissue.BACKGROUND, Tissue.SKIN]).any()


@given(SEEDS, st.integers(0, 20), st.floats(0.4, 1), st.sampled_from([2, 3]))
def test_tumour_centre_and_diameter_labels_match_mask(seed, spicules, ratio, dimensions):
    tumour = {"diameter_mm": 10, "spicules": spicules, "ratios": (1, ratio, 0.8)[:dimensions], "seed": seed}
    tumour["irregularity"] = 0.25 * (seed % 3) / 2
    host = emsim.Box(material="fat", min_mm=(-18,) * dimensions, max_mm=(18,) * dimensions)
    cell_count = 400 if dimensions == 2 else 90
    solver_options = (
        {"probes": {"count": 2, "radius_mm": 50}, "solver": "mom"} if dimensions == 2 else {"solver": "fdtd"}
    )
    scene = emsim.Scene(
        frequencies={"values_ghz": [1]}, objects=[host], tumours=[tumour],
        labels={"size_mm": (36,) * dimensions, "shape": (cell_count,) * dimensions}, **solver_options,
    )  # fmt: skip
    labels = compute_labels(expand_scene(scene))
    points = (np.argwhere(labels["tumour_mask"]) + 0.5) * 36 / cell_count - 18
    assert labels["tumour_center_m"][0] * 1e3 == pytest.approx(points.mean(axis=0), abs=0.05)
    assert labels["tumour_diameter_m"][0] == pytest.approx(0.01)
    assert len(points) * (36 / cell_count) ** dimensions == pytest.approx(
        np.pi * 10**dimensions / (2 * dimensions), rel=0.01
    )


@pytest.mark.slow
def test_anatomy_features_do_not_predict_tumour_label():
    """The features are the tumour-free slice and the mesh's inputs. With a tumour feature added, accuracy is high."""
    recipe, feature_rows, has_tumour, tumour_pixel_counts = emsim.load_recipe("tumour-maps"), [], [], []
    coordinates_mm = np.linspace(-70, 70, 56)
    for index in range(4000):
        expanded = expand_scene(recipe.draw(index)[0])
        background_layout = expanded.layout.remove_inclusions()
        material_index_grid = background_layout.rasterise_materials(coordinates_mm, coordinates_mm, np.zeros(1))[..., 0]
        permittivity = background_layout.compute_permittivities(1e9).real[material_index_grid]
        blocks = permittivity.reshape(7, 8, 7, 8)
        feature_rows.append([
            *np.bincount(background_layout.tissue_classes[material_index_grid].ravel(), minlength=6),
            *np.histogram(permittivity, 12, (0, 60))[0],
            *blocks.mean(axis=(1, 3)).ravel(), *blocks.std(axis=(1, 3)).ravel(),
            *background_layout.compute_content_bounds().ravel(),
            background_layout.zones[0].min_width_mm, expanded.anatomy.labels["density_class"],
        ])  # fmt: skip
        tumour_pixel_counts.append(
            np.sum(
                expanded.layout.tissue_classes[
                    expanded.layout.rasterise_materials(coordinates_mm, coordinates_mm, np.zeros(1))
                ]
                == Tissue.TUMOUR
            )
        )
        has_tumour.append(bool(expanded.tumours))

    def compute_test_accuracy(features):
        x, y = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9), 2.0 * np.array(has_tumour) - 1
        x = np.column_stack([x, np.ones(len(x))])

        def compute_loss(weights):
            margins = y[:2000] * (x[:2000] @ weights)
            return np.logaddexp(0, -margins).sum() + weights @ weights, 2 * weights - (
                special.expit(-margins) * y[:2000]
            ) @ x[:2000]

        return np.mean(
            np.sign(x[2000:] @ optimize.minimize(compute_loss, np.zeros(x.shape[1]), jac=True).x) == y[2000:]
        )

    features, has_tumour = np.array(feature_rows), np.array(has_tumour)
    assert compute_test_accuracy(features) < 0.5 + 3 * 0.5 / 2000**0.5
    assert compute_test_accuracy(np.column_stack([features, np.sign(tumour_pixel_counts)])) > 0.95
    varying_features = features[:, np.ptp(features, axis=0) > 0]
    assert (
        stats.mannwhitneyu(varying_features[has_tumour], varying_features[~has_tumour]).pvalue.min()
        > 0.01 / varying_features.shape[1]
    )
