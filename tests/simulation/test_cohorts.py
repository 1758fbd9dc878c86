"""A recipe's `cohort`."""

import numpy as np
import pytest
from scipy import stats

import emsim
from emsim.fdtd.model import discretise_layout
from emsim.simulation.expansion import expand_scene

SETUP_2D = {"solver": "mom", "frequencies": {"values_ghz": [1]}, "probes": {"count": 2, "radius_mm": 120}}


def draw_values(recipe, key, count=2000):
    return np.array([recipe.draw_value(index, key)[0] for index in range(count)])


@pytest.mark.parametrize(("kind", "cancer_count", "median_mm"), [("screening", 10, 14), ("diagnostic", 70, 22)])
def test_default_populations(kind, cancer_count, median_mm):
    recipe = emsim.Recipe(**SETUP_2D, cohort=kind)
    assert draw_values(recipe, "tumours[0].count").sum() == cancer_count
    assert np.median(draw_values(recipe, "tumours[0].diameter_mm")) == pytest.approx(median_mm, rel=0.07)
    class_counts = np.bincount(draw_values(recipe, "phantom.density_class"))[1:]
    assert stats.chisquare(class_counts, [200, 800, 800, 200]).pvalue > 0.01


def test_log_normal_matches_scipy():
    recipe = emsim.Recipe(**SETUP_2D, phantom={"kind": "breast-slice", "skin_mm": {"log_normal": [2, 0.1]}})
    assert stats.kstest(draw_values(recipe, "phantom.skin_mm"), stats.lognorm(0.1, scale=2).cdf).pvalue > 0.01


def test_settings_change_the_mix_and_the_dataset_has_its_labels(tmp_path):
    settings = {"cohort.cancer_prevalence": 0.5, "cohort.benign_prevalence": 0.25, "cohort.size_factor": 0.7}
    tables = SETUP_2D | {"accuracy": "draft", "cohort": {"kind": "diagnostic", "density_weights": [0, 0, 1, 0]}}
    with emsim.generate(emsim.load_recipe(tables, settings, count=8), tmp_path / "data", workers=1) as dataset:
        assert (dataset.labels["cancer_present"][:].sum(), dataset.labels["tumour_count"][:].sum()) == (4, 6)
        assert set(dataset.labels["density_class"][:]) == {3}
        assert dataset.parameters["phantom.diameters_mm"][:].max() < 0.7 * 175
    scene = emsim.load_scene(tmp_path / "data", sample=1)
    material = scene.materials["cancer-lesion"]
    assert material.permittivity_scale == material.conductivity_scale != 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cohort": "screen"}, "cohort.kind"),
        ({"cohort": {"kind": "screening", "prevalence": 0.5}}, "cohort.prevalence: unknown key"),
        ({"cohort": {"kind": "screening", "density_weights": [0] * 4}}, "all zero"),
        ({"cohort": {"choice": ["screening", "diagnostic"]}}, "one cohort"),
        ({"cohort": "screening", "tumours": [{"diameter_mm": 5}]}, "mixed with cohort"),
        ({"cohort": {"kind": "screening", "size_factor": 2}, "phantom": {"kind": "hemisphere"}}, "synthetic phantom"),
    ],
)
def test_invalid_cohort_is_refused(keys, message):
    with pytest.raises(emsim.InputError, match=message):
        emsim.load_recipe(SETUP_2D | keys)


def test_every_lesion_fits_in_a_slice():
    """A failure would remove small breasts from the samples with a cancer, and so tie the anatomy to the label."""
    cohort = {"kind": "diagnostic", "cancer_prevalence": 1, "benign_prevalence": 1, "cancer_diameter_mm": 35}
    recipe = emsim.Recipe(**SETUP_2D, cohort=cohort)
    for index in range(30):
        assert [tumour.malignant for tumour in expand_scene(recipe.draw(index)[0]).tumours] == [True, False]


def test_anatomy_and_mesh_do_not_depend_on_the_label():
    """The same patient has no lesion, a cancer or a benign lesion."""
    setup = {"solver": "fdtd", "accuracy": "draft", "frequencies": {"values_ghz": [0.5]}}
    results = []
    for cancer_count, benign_count in ((0, 0), (1, 0), (0, 1)):
        cohort = {"kind": "screening", "size_factor": 0.5}
        cohort |= {"cancer_prevalence": cancer_count, "benign_prevalence": benign_count}
        expanded = expand_scene(emsim.Recipe(**setup, cohort=cohort).draw(3)[0])
        assert [tumour.malignant for tumour in expanded.tumours] == [True] * cancer_count + [False] * benign_count
        model = discretise_layout(expanded.layout)
        results.append([expanded.anatomy.bodies[0].geometry.material_indices, *model.grid.lines, model.step_s])
    assert all(np.array_equal(*pair) for result in results[1:] for pair in zip(result, results[0], strict=True))
