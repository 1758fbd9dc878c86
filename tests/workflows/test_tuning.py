"""The search of `tune`, its history, and a user's antenna class in tunings and recipes."""

import csv
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import emsim
from emsim.workflows.match_search import MatchSearch, create_initial_points

FREQUENCIES_HZ = np.linspace(1.8e9, 3.2e9, 141)


def run_search(compute_impedance, dimension, max_run_count, frequencies_hz=FREQUENCIES_HZ):
    search = MatchSearch(frequencies_hz, np.isclose(frequencies_hz, 2.45e9), goal=0.03)

    def add_run(point):
        impedance = compute_impedance(point)
        search.add_run(point, None if impedance is None else np.atleast_2d((impedance - 50) / (impedance + 50)))

    for point in create_initial_points(np.full(dimension, 0.5)):
        add_run(point)
    for point in islice(search.iterate_points(), max_run_count - len(search.points)):
        add_run(point)
    return search.points[search.compute_costs().argmin()]


@pytest.mark.parametrize("seed", range(4))
def test_search_finds_the_match_of_a_narrow_resonator(seed):
    """With Q = 100, the match covers under 0.1 % of the range of the two parameters."""
    optimum = np.random.default_rng(seed).uniform(0.1, 0.7, 2)

    def compute_impedance(point):
        ratio = FREQUENCIES_HZ / 2.45e9 * (1 + 0.4 * (point[0] - optimum[0]))
        impedance = 50 * np.exp(3 * (point[1] - optimum[1])) / (1 + 100j * (ratio - 1 / ratio))
        return None if point.sum() > 1.5 else impedance

    assert np.all(np.abs(run_search(compute_impedance, 2, 20) - optimum) < (0.001, 0.025))


def test_search_needs_only_one_frequency():
    best_point = run_search(lambda point: 50 + 4000j * (point[0] - 0.12), 1, 8, np.array([2.45e9]))
    assert best_point == pytest.approx([0.12], abs=0.001)


def test_search_ends_at_a_limit_if_nothing_matches():
    points = []
    best_point = run_search(
        lambda point: points.append(point) or 50 + 400j * (1.5 - point[0]), 1, 60, np.array([2.45e9])
    )
    assert best_point == [1] and len(points) < 20


class StripDipole(emsim.Antenna):
    arm_mm: float = 20
    material: str = "metal"

    def board(self):
        arms = [[(-2, sign * 2), (2, sign * 2), (2, sign * self.arm_mm), (-2, sign * self.arm_mm)] for sign in (1, -1)]
        port = emsim.Port(start_mm=(0, -2, 0), end_mm=(0, 2, 0), side_mm=(4, 0, 0), impedance_ohm=72)
        return emsim.Board(layers=[emsim.Layer(material=self.material, polygons_mm=arms)], ports=[port])


COMMON_TABLES = {"solver": "fdtd", "accuracy": "draft", "frequencies": {"start_ghz": 2, "stop_ghz": 3, "count": 6}}
ARM_KEY = "antennas[0].design.arm_mm"


def get_arm_mm(scene):
    return scene.antennas[0].design.layers[0].polygons_mm[0][2][1]


@pytest.mark.slow
def test_tuned_user_design_is_stored_with_its_history(tmp_path):
    scene = emsim.Scene(**COMMON_TABLES, antennas=[emsim.PlacedAntenna(design=StripDipole(arm_mm=23))])
    output, history = tmp_path / "tuned.toml", tmp_path / "runs.csv"
    tuned = emsim.tune(scene, [ARM_KEY], 2.45, output=output, history=history, goal_db=-25, workers=1)
    # A thin dipole resonates at 0.45 to 0.48 wavelengths.
    assert 0.44 < 2 * tuned.values[ARM_KEY] / 122.4 < 0.48 and tuned.worst_db < -25 and tuned.runs <= 6
    assert emsim.load_scene(output) == tuned.scene and get_arm_mm(tuned.scene) == tuned.values[ARM_KEY]
    assert 20 * np.log10(abs(tuned.result.s[3, 0, 0])) == pytest.approx(tuned.worst_db, abs=1e-3)
    rows = list(csv.DictReader(history.read_text().splitlines()))
    assert [float(row[ARM_KEY]) for row in rows] == [run.values[ARM_KEY] for run in tuned.history]
    assert tuned.history[0].values == {ARM_KEY: 23}
    assert tuned.plot().axes[1].lines[0].get_ydata().tolist() == [run.worst_db for run in tuned.history]


@pytest.mark.parametrize(
    "create_recipe",
    [
        lambda table: emsim.Recipe(**COMMON_TABLES, antennas=[{"design": StripDipole(arm_mm=table)}]),
        lambda table: emsim.Recipe(**COMMON_TABLES, antennas=[{"design": {"kind": StripDipole, "arm_mm": table}}]),
        lambda table: emsim.Recipe(
            **COMMON_TABLES, variables={"arm": table}, antennas=[emsim.PlacedAntenna(design=StripDipole(arm_mm="arm"))]
        ),
        lambda table: emsim.load_recipe(
            emsim.Scene(**COMMON_TABLES, antennas=[{"design": StripDipole()}]), {ARM_KEY: table}
        ),
    ],
)
def test_a_field_of_a_user_design_takes_a_distribution(create_recipe, tmp_path):
    recipe = create_recipe({"uniform": [15, 25]})
    scene, parameters = recipe.draw(3)
    assert [get_arm_mm(scene)] == list(parameters.values()) and get_arm_mm(recipe.draw(4)[0]) != get_arm_mm(scene)
    recipe.to_toml(tmp_path / "recipe.toml")
    assert emsim.load_scene(tmp_path / "recipe.toml", sample=3) == scene


def test_a_constant_user_design_needs_no_class_once_it_is_stored():
    scene = emsim.Scene(**COMMON_TABLES, variables={"a": 9}, antennas=[{"design": StripDipole(arm_mm="2 * a")}])
    assert get_arm_mm(scene.replace(variables={"a": 11})) == 22
    recipe = emsim.Recipe(**COMMON_TABLES, antennas=[{"design": StripDipole(arm_mm=18)}])
    for content in (pickle.dumps(scene), scene.to_toml().encode(), recipe.scene_json.encode()):
        assert b"stripdipole" not in content.lower()
    assert get_arm_mm(emsim.load_scene(pickle.loads(pickle.dumps(scene)))) == get_arm_mm(recipe.draw(0)[0]) == 18


def test_a_stored_design_is_not_confused_with_a_changed_class(tmp_path):
    def create_recipe(factor):
        class Scaled(StripDipole):
            def board(self):
                return StripDipole(arm_mm=factor * self.arm_mm).board()

        return emsim.load_recipe(COMMON_TABLES | {"antennas": [{"design": Scaled(arm_mm={"values": [10, 20]})}]})

    recipes = [create_recipe(1), create_recipe(2)]
    assert [get_arm_mm(recipe.replace(seed=1).draw(0)[0]) for recipe in recipes] == [10, 20]
    (tmp_path / "other.toml").write_text(recipes[0].to_toml().replace("python:scaled:", "python:scaled:0"))
    with pytest.raises(emsim.InputError, match=r"antennas\[0\].design.kind: is the Python class 'scaled'"):
        emsim.load_recipe(tmp_path / "other.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary lenght_mm", "Did you mean 'length_mm'?"),
        ("--vary length_mm --vary variables.length_mm", "is varied more than once"),
        ("--vary length_mm=30:20", "length_mm: has the limits (30.0, 20.0), which are not a range"),
        ("--vary objects[0].radius_mm=1:2", "objects[0].radius_mm: unknown key"),
        ("--vary feed_mm --set ports[0].min_mm[0]=-9 --set ports[0].max_mm[0]=-9", "feed_mm: is used in no expression"),
        ("--vary length_mm --band-ghz 2450", "within 1.8 to 3.2 GHz"),
        ("--vary length_mm --port 2", "The scene has 1 driven port."),
    ],
)
def test_invalid_tuning_is_rejected_before_any_solve(cli, arguments, message):
    assert message in cli("tune", "pifa", "--band-ghz", 2.45, *arguments.split(), status=1)
    assert not Path("runs").exists()
