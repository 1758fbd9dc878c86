"""What is inferred from a generator's samples, and the errors for a faulty generator. No cluster is started."""

import pickle
import threading
from functools import cache

import numpy as np
import pytest

import emsim
from emsim.datasets.execution.samples import solve_sample
from emsim.datasets.recipes.generators.sources import load_generator
from emsim.fdtd.mesh.generation import make_grid
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_labels
from emsim.simulation.simulator import Simulator

SETUP_2D = {
    "solver": "mom",
    "accuracy": "draft",
    "frequencies": {"values_ghz": [1]},
    "probes": {"count": 4, "radius_mm": 60},
}
FAT = {"permittivity": 5, "conductivity_s_m": 0.05}
HOST = emsim.Circle(material="host", center_mm=(0, 0), radius_mm=25)


def create_scene(**keys):
    return emsim.Scene(**SETUP_2D | {"materials": {"host": FAT | {"tissue_class": "fat"}}, "objects": [HOST]} | keys)


def create_null_scene(kind, index, rng):
    """Return a scene with up to two inclusions that are made of the host's material."""
    name = "rod" if kind == "rods" else "tumour"
    materials = {"host": FAT | {"tissue_class": "fat"}, name: FAT}
    centres_mm = [(sign * 11, rng.uniform(-8, 8)) for sign in (-1, 1)][: index % 3]
    if kind == "tumours":
        tumours = [emsim.Tumour(center_mm=center_mm, diameter_mm=rng.uniform(3, 9)) for center_mm in centres_mm]
        return create_scene(materials=materials, tumours=tumours)
    circles = [emsim.Circle(material=name, center_mm=item, radius_mm=rng.uniform(1.5, 4.5)) for item in centres_mm]
    return create_scene(materials=materials, objects=[HOST, *circles])


@pytest.mark.parametrize("kind", ["tumours", "tumour objects", "rods"])
def test_inclusion_of_the_hosts_material_leaves_s_bit_identical(kind):
    recipe = load_generator(lambda index, rng: create_null_scene(kind, index, rng), {"count": 300})
    rows = [solve_sample(recipe, index, Simulator(1)).row for index in (0, 1, 2, 200, 298)]
    assert len({row["s"].tobytes() for row in rows}) == 1
    assert len({repr({name: value.shape for name, value in row.items()}) for row in rows}) == 1
    if kind != "rods":
        assert [row["labels/tumour_count"] for row in rows] == [0, 1, 2, 2, 1]
    unbounded_scenes = [create_null_scene(kind, index, np.random.default_rng(0)) for index in (0, 2)]
    assert not np.array_equal(*(emsim.simulate(scene).s for scene in unbounded_scenes))


def test_sample_does_not_depend_on_the_count():
    def build_scene(index, rng):
        return create_null_scene("tumour objects", index, rng)

    small, large = (load_generator(build_scene, {"count": count, "seed": 4}) for count in (2, 5000))
    assert small.survey == large.survey and small.draw(1) == large.draw(1)


def test_generator_whose_inclusions_grow_with_the_index_is_surveyed_within_its_count():
    def build_scene(index, rng):
        return create_scene(objects=[HOST, emsim.Circle(material="tumour", center_mm=(0, 0), radius_mm=2 + index)])

    assert load_generator(build_scene, {"count": 4}).survey.inclusions.bounds_mm[1][0] < 6


def test_lesions_in_the_second_half_of_the_samples_are_found():
    recipe = load_generator(lambda index, rng: create_null_scene("tumours", int(index >= 500), rng), {"count": 1000})
    healthy, diseased = (compute_labels(expand_scene(recipe.draw(index)[0])) for index in (0, 999))
    assert healthy["tumour_center_m"].shape == diseased["tumour_center_m"].shape and not healthy["tumour_present"]


def test_lesion_that_the_survey_missed_is_an_error_of_its_sample():
    recipe = load_generator(lambda index, rng: create_null_scene("objects", int(index == 65), rng), {"count": 66})
    with pytest.raises(emsim.InputError, match="objects: has 1 lesion, but the dataset's labels allow for 0"):
        recipe.draw(65)


def create_ball_scene(rng, radius_mm=12, has_tumour=True):
    objects = [emsim.Sphere(material="fat-median", center_mm=(0, 0, 0), radius_mm=radius_mm)]
    objects += [
        emsim.Sphere(material="tumour", center_mm=rng.uniform(-3, 3, 3), radius_mm=rng.uniform(3, 4))
    ] * has_tumour
    return emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        frequencies={"start_ghz": 2, "stop_ghz": 4, "count": 3},
        materials={"tumour": {"permittivity": rng.uniform(30, 50), "conductivity_s_m": 1}} if has_tumour else {},
        objects=objects,
        ports=[emsim.Port(start_mm=(18, 0, -1), end_mm=(18, 0, 1))],
    )


def test_3d_samples_of_one_anatomy_share_a_mesh_and_a_background():
    recipe = load_generator(lambda index, rng: create_ball_scene(rng, has_tumour=index % 2), {"count": 200})
    peer_scenes = recipe.list_peer_scenes(0)
    assert recipe.background_count == 1 and len(peer_scenes) == 32 and peer_scenes == recipe.list_peer_scenes(150)
    scenes = [recipe.draw(index)[0] for index in (0, 1, 151)] + peer_scenes[-1:]
    assert len({np.concatenate(make_grid(expand_scene(scene).layout).lines).tobytes() for scene in scenes}) == 1


@pytest.mark.parametrize(
    ("get_radius_mm", "expected_count"),
    [
        (lambda index: 12 + index % 5, 5),
        (lambda index: 12 + index // 10 / 10, 20),
        (lambda index: 12 + index / 99, np.inf),
    ],
)
def test_backgrounds_are_shared_if_anatomies_recur(get_radius_mm, expected_count):
    recipe = load_generator(lambda index, rng: create_ball_scene(rng, get_radius_mm(index)), {"count": 200})
    assert recipe.background_count == expected_count and recipe.shares_backgrounds == (expected_count < np.inf)


def test_default_group_is_the_anatomy():
    def build_scene(index, rng):
        host = emsim.Circle(material="host", center_mm=rng.uniform(-1, 1, 2), radius_mm=20 + index % 4)
        return create_scene(objects=[host], tumours=[emsim.Tumour(diameter_mm=6, seed=index)])

    recipe = load_generator(build_scene, {"count": 8})
    groups = [str(recipe.draw_sample(index).parameters["group"]) for index in range(8)]
    assert groups[:4] == groups[4:] and len(set(groups)) == 4


def test_labels_get_one_type_that_holds_all_samples():
    labels = [{"size": 0, "flag": True, "name": "a"}, {"size": 2.5, "flag": None, "extra": [1, 2]}]
    recipe = load_generator([emsim.Sample(create_scene(), item) for item in labels], {})
    first, second = (recipe.draw_sample(index).labels for index in range(2))
    assert first["size"].dtype == np.float64 and first["flag"] == 1 and np.isnan(second["flag"])
    assert second["name"] == "" and np.isnan(first["extra"]).all() and second["extra"].tolist() == [1, 2]


def test_late_label_that_does_not_fit_is_an_error_and_is_not_truncated():
    recipe = load_generator(
        lambda index, _: emsim.Sample(create_scene(), {"n": 0.5 if index == 65 else 1}), {"count": 66}
    )
    with pytest.raises(emsim.InputError, match=r"labels\['n'\]: is float64, which does not fit the dataset's int64"):
        recipe.draw_sample(65)


UNSEEDED_RNG = np.random.default_rng()


@pytest.mark.parametrize(
    ("generator", "settings", "message"),
    [
        (lambda index, rng: create_scene(), {"count": None}, "count: is missing"),
        (lambda index: create_scene(), {}, r"takes 1 positional argument.* function of \(index, rng\)"),
        (lambda index, rng: emsim.Sample(create_scene(), {"a": UNSEEDED_RNG.random()}), {}, "again: the label 'a'"),
        (lambda index, rng: None, {}, "gives None in place of a sample"),
        (lambda index, rng: 1 / index, {}, r"sample 0: the generator, line \d+ of test_generators.py: raised ZeroDiv"),
        (lambda index, rng: HOST.replace(radius_mm=-1), {}, r"Circle.radius_mm: .* greater than 0 \(it is -1"),
        (lambda index, rng: create_scene(description=str(UNSEEDED_RNG.random())), {}, "called again: description was"),
        (
            lambda index, rng: create_scene(frequencies={"values_ghz": [1 + index]}),
            {},
            "sample 1: frequencies: must be",
        ),
        (lambda index, rng: create_scene(probes={"count": 4 + index, "radius_mm": 60}), {}, r"sample 1: .*\(1, 5, 5\)"),
        (lambda index, rng: emsim.Sample(create_scene(), {"a": np.ones(index + 1)}), {}, r"shape \(2,\) in sample 1"),
        (lambda index, rng: emsim.Sample(create_scene(), {"a": [[1], [1, 2]]}), {}, "not a rectangular array"),
        (lambda index, rng: emsim.Sample(create_scene(), {"a": {"b": 1}}), {}, r"labels\['a'\]: cannot be"),
        (lambda index, rng: emsim.Sample(create_scene(), {"a/b": 1}), {}, "without a slash"),
        (lambda index, rng: emsim.Sample(create_scene(), group=1.5), {}, "Sample.group: cannot be 1.5"),
        (lambda index, rng: create_scene(), {"mesh.cell_mm": 2}, "mesh: is a key of the scenes"),
        (lambda index, rng: create_scene(), {"group_by": "a"}, "group_by: does not apply"),
        ([create_scene()], {}, "has 1 samples, but count is 3"),
        ([], {"count": None}, "has 0 samples"),
        ([create_scene(), "scene.toml", 1], {}, "sample 1: the generator: gives a str"),
        (iter([create_scene()]), {"count": None}, "an iterator has no length"),
    ],
)
def test_faulty_generator_is_rejected(generator, settings, message):
    with pytest.raises(emsim.InputError, match=message):
        load_generator(generator, {"count": 3} | settings)


@cache
def get_cached_scene():
    return create_scene()


def test_workers_get_the_function_if_it_can_be_pickled_and_otherwise_its_samples():
    lock = threading.Lock()

    def build_with_lock(index, rng):
        with lock:
            return emsim.Sample(create_scene(), {"value": rng.random()})

    def build_with_cache(index, rng):
        return emsim.Sample(get_cached_scene(), {"value": rng.random()})

    for function in (build_with_lock, build_with_cache):
        recipe = load_generator(function, {"count": 100, "seed": 5})
        assert bool(recipe.remote_getter) == (function is build_with_cache)
        remote_recipe = pickle.loads(pickle.dumps(recipe.select_samples([70])))
        assert remote_recipe.draw_sample(70).labels["value"] == np.random.default_rng([5, 70]).random()
