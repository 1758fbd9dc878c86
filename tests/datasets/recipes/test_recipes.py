import hashlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import emsim
from emsim.datasets.execution.samples import solve_sample
from emsim.datasets.recipes.sobol import draw_sobol_coordinate
from emsim.datasets.recipes.splits import assign_splits
from emsim.scanners.instrument import draw_standard_normals
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_labels
from emsim.simulation.simulator import Simulator

SYNTHETIC_PHANTOM = {"kind": emsim.SyntheticBreast.model_fields["kind"].default, "density_class": 2}
VARIED_ROD_MATERIALS = {"rod": {"permittivity": {"uniform": [2, 10]}}}


def create_rod_recipe(radius_mm, **keys):
    return emsim.Recipe(
        solver="mom",
        frequencies=emsim.Frequencies(values_ghz=[1]),
        probes={"count": 4, "radius_mm": 80},
        objects=[{"shape": "circle", "material": "rod", "center_mm": [0, 0], "radius_mm": radius_mm}],
        **{"materials": {"rod": emsim.MATERIALS["fat"]}} | keys,
    )


def draw_radii(recipe, count):
    return [recipe.draw(index)[0].objects[0].radius_mm for index in range(count)]


@pytest.mark.parametrize(
    ("radius", "distribution"),
    [
        ({"uniform": [5, 9]}, stats.uniform(5, 4)),
        ({"log_uniform": [1, 30]}, stats.loguniform(1, 30)),
        ({"normal": [20, 2]}, stats.norm(20, 2)),
        ({"normal": [20, 2], "within": [19, 26]}, stats.truncnorm(-0.5, 3, 20, 2)),
    ],
)
def test_draws_follow_their_distribution(radius, distribution):
    assert stats.kstest(draw_radii(create_rod_recipe(radius), 1500), distribution.cdf).pvalue > 0.01


def test_integers_cover_range_and_choices_follow_weights():
    assert set(draw_radii(create_rod_recipe({"integers": [3, 5]}), 100)) == {3, 4, 5}
    radius_counts = Counter(draw_radii(create_rod_recipe({"choice": [4, 6, 8], "weights": [3, 0, 1]}), 2000))
    assert set(radius_counts) == {4, 8} and radius_counts[4] == pytest.approx(1500, abs=60)


@given(st.integers(1, 5), st.integers(1, 5))
def test_value_lists_form_full_grid(radius_count, permittivity_count):
    recipe = create_rod_recipe(
        list(range(1, radius_count + 1)),
        materials={"rod": {"permittivity": {"values": list(range(2, permittivity_count + 2))}}},
    )
    combinations = {
        tuple(value.item() for value in recipe.draw(index)[1].values()) for index in range(recipe.sample_count)
    }
    assert len(combinations) == recipe.sample_count == radius_count * permittivity_count


def test_draw_depends_only_on_seed_index_and_key():
    distribution = {"uniform": [5, 9]}
    expected_radii = draw_radii(create_rod_recipe(distribution, count=5), 5)
    assert (
        draw_radii(create_rod_recipe(distribution, count=900, materials={"rod": {"permittivity": distribution}}), 5)
        == expected_radii
    )
    assert not set(draw_radii(create_rod_recipe(distribution, seed=1), 5)) & set(expected_radii)


def test_tumour_maps_is_balanced_and_anatomy_is_independent_of_label():
    recipe = emsim.load_recipe("tumour-maps", size="paper")
    assert recipe.sample_count == 160_000
    scenes = [recipe.draw(index)[0] for index in range(80)]
    classes = [(scene.phantom.density_class, any(tumour.present for tumour in scene.tumours)) for scene in scenes]
    assert set(Counter(classes[:8]).values()) == {1} and set(Counter(classes).values()) == {10}
    assert {scene.inclusion_bounds.smallest_tumour_mm for scene in scenes} == {4}
    healthy_recipe = emsim.load_recipe("tumour-maps", {"tumours[0].count": 0})
    assert [healthy_recipe.draw(index)[0].phantom for index in range(80)] == [scene.phantom for scene in scenes]


def test_split_fractions_match_per_class_and_are_stable_when_count_increases():
    groups, splits = assign_splits(emsim.load_recipe("tumour-maps", count=4000))
    assert len(set(groups)) == 4000
    for class_index in range(8):
        assert Counter(splits[class_index::8]) == pytest.approx({0: 400, 1: 50, 2: 50}, abs=4)
    assert np.array_equal(assign_splits(emsim.load_recipe("tumour-maps", count=100))[1], splits[:100])


def test_each_anatomy_is_in_one_split():
    recipe = emsim.load_recipe(
        "lisbon-2d", {"phantom.path": {"choice": [f"exam{exam_index}" for exam_index in range(30)]}}, count=600
    )
    groups, splits = assign_splits(recipe)
    paths = [recipe.draw(index)[0].phantom.path for index in range(600)]
    assert len(set(zip(paths, groups, splits, strict=True))) == 30 and len(set(splits)) == 3


def test_patients_among_synthetic_phantoms_stay_in_one_split():
    patients = [
        {"kind": "lisbon-breast", "path": f"exam{exam_index}", "side": side}
        for exam_index in range(3)
        for side in ("left", "right")
    ]
    recipe = emsim.load_recipe("lisbon-3d", {"phantom": {"choice": [*patients, SYNTHETIC_PHANTOM]}}, count=200)
    paths = [getattr(recipe.draw(index)[0].phantom, "path", None) for index in range(200)]
    assert len(set(zip(paths, assign_splits(recipe)[0], strict=True))) == 3 + paths.count(None) > 20


def test_draws_are_pinned():
    """If this fails, the same recipe and seed no longer give the same data."""
    recipe = emsim.load_recipe("tumour-maps", {"tumours[0].spicules": 5})
    scene, parameters = recipe.draw(4)
    assert (parameters["phantom.seed"], parameters["tumours.0.seed"], parameters["tumours.0.diameter_mm"]) == (
        234735306195750,
        133381618643804,
        4.333398099369017,
    )
    # These go through NumPy's generators.
    labels = compute_labels(expand_scene(scene))
    assert labels["tumour_center_m"][0].tolist() == pytest.approx(
        [-0.002896237605217927, -0.004874320833841764], rel=1e-9
    )
    assert hashlib.sha256(labels["tissue"].tobytes()).hexdigest()[:16] == "e55ebf8b79727735"
    assert draw_radii(create_rod_recipe({"uniform": [5, 9]}, design="sobol", materials=VARIED_ROD_MATERIALS), 40)[
        37:
    ] == [
        6.560210159048438,
        5.560210159048438,
        7.560210159048438,
    ]
    assert draw_radii(create_rod_recipe({"stratified": [1, 2, 3]}), 9) == [3.0, 1.0, 2.0, 2.0, 3.0, 1.0, 2.0, 1.0, 3.0]
    assert draw_standard_normals((2,), 1, 2, "noise").tolist() == pytest.approx(
        [-2.2528678174539856, 0.4841942511299069], rel=1e-12
    )
    assert "".join(map(str, assign_splits(recipe)[1][:30])) == "012000000000000200100001000020"


@given(st.integers(0, 2**32))
def test_sobol_points_cover_every_cell_in_every_class(seed):
    recipe = create_rod_recipe(
        {"uniform": [1, 9]},
        seed=seed,
        design="sobol",
        materials=VARIED_ROD_MATERIALS,
        accuracy={"values": ["draft", "fine"]},
    )
    for class_index in (0, 1):
        samples = [recipe.draw(index)[1] for index in range(class_index, 128, 2)]
        assert (
            len(
                {
                    (int(parameters["objects.0.radius_mm"]), int(parameters["materials.rod.permittivity"]))
                    for parameters in samples
                }
            )
            == 64
        )


def test_sobol_points_match_scipy():
    points = {
        tuple(draw_sobol_coordinate(point_index, dimension, 0) - 2**-31 for dimension in range(6))
        for point_index in range(128)
    }
    assert points == set(map(tuple, stats.qmc.Sobol(6, scramble=False).random_base2(7)))


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(0, 99))
def test_stratified_classes_are_exact_in_every_block_and_close_in_every_split(weights, seed):
    options = list(range(1, len(weights) + 1))
    recipe = create_rod_recipe(
        {"stratified": options, "weights": weights},
        seed=seed,
        count=40 * sum(weights),
        materials=VARIED_ROD_MATERIALS,
        group_by=[],
    )
    drawn_radii = np.array(
        [recipe.draw_value(index, "objects[0].radius_mm")[0] for index in range(recipe.sample_count)]
    )
    assert all(Counter(block) == dict(zip(options, weights, strict=True)) for block in drawn_radii.reshape(40, -1))
    splits = assign_splits(recipe)[1]
    for option, weight in zip(options, weights, strict=True):
        assert np.bincount(splits[drawn_radii == option]) == pytest.approx(np.array([32, 4, 4]) * weight, abs=3)


@given(st.integers(3, 60), st.integers(0, 60), st.integers(0, 2**32), st.integers(3, 12))
def test_splits_are_nonempty_and_stable_when_count_increases(count, added_count, seed, group_count):
    keys = {
        "seed": seed,
        "group_by": "objects[0].radius_mm",
        "materials": {"rod": {"permittivity": {"stratified": [3, 4]}}},
    }
    initial_assignment, extended_assignment = (
        assign_splits(create_rod_recipe(list(range(1, group_count + 1)), count=sample_count, **keys))
        for sample_count in (count, count + added_count)
    )
    assert set(initial_assignment[1]) == {0, 1, 2} and np.array_equal(
        initial_assignment[1], extended_assignment[1][:count]
    )
    assert len(set(zip(*extended_assignment, strict=True))) == len(set(extended_assignment[0]))


def test_empty_split_is_rejected():
    for keys in (
        {"count": 50, "group_by": "objects[0].radius_mm"},
        {"split": {"train": 0.8, "validation": 0.1, "test": 0.1}},
    ):
        with pytest.raises(emsim.EmsimError, match="'test' would be empty, as the samples form 2 groups"):
            assign_splits(create_rod_recipe([5, 6], **keys))
    assert assign_splits(create_rod_recipe([5, 6], split={"train": 0.9, "test": 0.1}))[1].tolist() == [0, 2]


def test_draws_are_independent_of_key_order():
    keys = {"accuracy": {"values": ["draft", "fine"]}, "materials": {"rod": {"permittivity": [3, 4, 5]}}}
    recipe, reordered_recipe = create_rod_recipe(5, **keys), create_rod_recipe(5, **dict(reversed(keys.items())))
    assert [recipe.draw(index)[0] for index in range(6)] == [reordered_recipe.draw(index)[0] for index in range(6)]


def test_python_recipe_resolves_phantom_preset():
    recipe = emsim.Recipe(solver="fdtd", frequencies={"values_ghz": [1]}, phantom={"preset": "axilla-frustum"})
    assert recipe.draw(0)[0].phantom == emsim.load_scene("axilla-frustum").phantom


def test_measurement_effects_have_stated_magnitude():
    s = np.full((50, 3, 20, 20), 0.1, np.complex64)
    for measurement in (emsim.Measurement(noise_db=-50), emsim.Measurement(snr_db=30)):
        noise = measurement.apply_drift_and_noise(s, 0, 0) - s
        assert 10 * np.log10(np.mean(np.abs(noise) ** 2)) == pytest.approx(-50, abs=0.1)
        assert stats.kstest(noise.imag.ravel(), stats.norm(0, 10**-2.5 / 2**0.5).cdf).pvalue > 0.01
        assert (
            abs(np.corrcoef(noise.real.ravel(), (measurement.apply_drift_and_noise(s, 0, 1) - s).real.ravel())[0, 1])
            < 0.02
        )
    drift = emsim.Measurement(gain_db=0.5, phase_deg=3).apply_drift_and_noise(s, 0, 0) / s
    assert np.std(20 * np.log10(np.abs(drift))) == pytest.approx(0.5 * 2**0.5, rel=0.05)
    assert np.std(np.angle(drift, deg=True)) == pytest.approx(3 * 2**0.5, rel=0.05)
    assert np.linalg.matrix_rank(drift[0, 0], tol=1e-4) == 1


def test_position_error_is_solved_and_clean_s_is_stored():
    recipe = create_rod_recipe(20, measurement={"position_mm": {"uniform": [1, 2]}})
    row, scene = solve_sample(recipe, 4, Simulator(1)).row, recipe.draw(4)[0]
    offsets_mm, positions_mm = row["parameters/measurement.offset_mm"], scene.probes.get_transmitter_positions_mm()
    assert np.array_equal(offsets_mm[:4], offsets_mm[4:]) and 0.3 < offsets_mm.std() < 4
    assert np.array_equal(row["geometry/transmitter_position_m"][0], positions_mm * 1e-3)
    assert np.array_equal(row["s_clean"][0], emsim.simulate(scene).s)
    moved_scene = scene.replace(probes={"transmitters_mm": (positions_mm + offsets_mm[:4]).tolist()})
    assert np.array_equal(row["s"][0], emsim.simulate(moved_scene).s) and not np.array_equal(row["s"], row["s_clean"])
    fdtd_scene = emsim.load_scene("ball-3d", sample=0)
    moved_scene, offsets_mm = emsim.Measurement(position_mm=1).apply_position_error(fdtd_scene, 0, 0)
    original_bounds, moved_bounds = (
        [port.get_bounds() for port in expand_scene(variant).layout.ports.values()]
        for variant in (fdtd_scene, moved_scene)
    )
    assert np.subtract(moved_bounds, original_bounds) == pytest.approx(np.broadcast_to(offsets_mm, (4, 2, 3)))
    with pytest.raises(emsim.EmsimError, match=r"measurement\.position_mm"):
        emsim.load_recipe("dipole", {"measurement.position_mm": 1})
    with pytest.raises(emsim.EmsimError, match=r"measurement\.noise: unknown key.*noise_db"):
        emsim.load_recipe("dipole", {"measurement.noise": 1})


def test_recipe_bounds_are_separate_from_mesh_overrides():
    tumours = [{"diameter_mm": {"uniform": [4, 8]}, "material": {"choice": ["tumour", "tumour-low"]}}]
    scene = create_rod_recipe(20, tumours=tumours).draw(0)[0]
    assert scene.mesh == emsim.Mesh() and scene.inclusion_bounds.smallest_tumour_mm == 4
    assert emsim.load_scene(scene) == scene
    (zone,) = expand_scene(scene.replace(mesh={"refinement": 2})).layout.zones
    assert (zone.min_width_mm, zone.materials) == (4, ("tumour", "tumour-low"))

    overrides = {"smallest_tumour_mm": 2, "zone_materials": []}
    scene = create_rod_recipe(20, tumours=tumours, mesh=overrides).draw(0)[0]
    (zone,) = expand_scene(scene).layout.zones
    assert (zone.min_width_mm, zone.materials) == (2, (scene.tumours[0].material,))
