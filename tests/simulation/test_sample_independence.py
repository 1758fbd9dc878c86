"""A sample's numerics are independent of its labels and material names, and accelerated solves match full ones."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score

import emsim
from emsim.acceleration import shared_background as shared
from emsim.datasets.execution.samples import solve_sample
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.monitors import zone_monitor as zone
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_labels
from emsim.simulation.simulator import Simulator
from tests.support.random_recipes import compare_with_full_solves, draw_random_recipe
from tests.support.scenes import compute_relative_error, create_current_element

SOLVER_KEYS_BY_DIMENSIONS = {
    2: {"solver": "mom", "probes": {"count": 4, "radius_mm": 60}},
    3: {
        "solver": "fdtd",
        "ports": [create_current_element((-22, 0, 0), "z", 4), create_current_element((22, 3, 0), "z", 4)],
    },
}
FAT, GLAND = {"permittivity": 5, "conductivity_s_m": 0.1}, {"permittivity": 40, "conductivity_s_m": 1}


def create_ball(dimensions, material, radius_mm, center_mm=(0, 0, 0)):
    shape = "sphere" if dimensions == 3 else "circle"
    return {"shape": shape, "material": material, "radius_mm": radius_mm, "center_mm": list(center_mm[:dimensions])}


def create_recipe(dimensions, **keys):
    band = {"start_ghz": 1, "stop_ghz": 2, "count": 3}
    return emsim.Recipe(**SOLVER_KEYS_BY_DIMENSIONS[dimensions] | {"accuracy": "draft", "frequencies": band} | keys)


def solve_rows(recipe, count):
    simulator = Simulator(threads=1)
    return [solve_sample(recipe, index, simulator).row for index in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(("dimensions", "seed"), [(2, 0), (2, 2), (3, 1), (3, 5), (3, 9)])
def test_accelerated_solves_of_random_recipes_are_within_their_stated_error(dimensions, seed):
    errors, is_accelerated = zip(
        *compare_with_full_solves(draw_random_recipe(seed, dimensions), [100, 101]), strict=True
    )
    assert all(is_accelerated) and 0 < max(errors) < 1


@pytest.mark.slow
@pytest.mark.parametrize(("dimensions", "shortcuts"), [(2, True), (3, True), (3, False)])
def test_zero_contrast_tumour_gives_bitwise_equal_s(dimensions, shortcuts):
    recipe = create_recipe(
        dimensions,
        shortcuts=shortcuts,
        materials={"fat": FAT, "tumour": FAT},
        objects=[create_ball(dimensions, "skin", 16), create_ball(dimensions, "fat", 14)],
        tumours=[{"count": [0, 1], "diameter_mm": {"uniform": [8, 12]}, "clearance_mm": 0}],
    )
    healthy_row, *later_rows = solve_rows(recipe, 4)
    assert later_rows[0]["labels/tumour_present"] and all(
        np.array_equal(row["s"], healthy_row["s"]) for row in later_rows
    )


def test_random_forest_scores_at_chance_on_zero_contrast_tumour():
    def score_forest(tumour):
        recipe = create_recipe(
            2,
            materials={"fat": FAT, "tumour": tumour},
            objects=[create_ball(2, "fat", {"choice": [20, 22]})],
            tumours=[{"count": [0, 1], "diameter_mm": {"uniform": [8, 12]}}],
        )
        rows = solve_rows(recipe, 60)
        features = [row["s"].ravel().view(np.float32) for row in rows]
        labels = [bool(row["labels/tumour_present"]) for row in rows]
        return cross_val_score(RandomForestClassifier(20, random_state=0), features, labels, cv=3).mean()

    # Two standard deviations of a fair coin over 60 samples are 0.13.
    assert score_forest(FAT) < 0.63 and score_forest(GLAND) > 0.9


def test_low_contrast_2d_tumour_signal_is_linear_in_contrast():
    def compute_signal(contrast):
        recipe = create_recipe(
            2,
            accuracy="fine",
            calibration=["twin"],
            materials={"fat": FAT, "tumour": FAT | {"permittivity": 5 + contrast}},
            objects=[create_ball(2, "skin", 16), create_ball(2, "fat", 14)],
            tumours=[{"diameter_mm": 9, "center_mm": [6.1, 3.3]}],
        )
        (row,) = solve_rows(recipe, 1)
        return (row["s"] - row["s_twin"]) / contrast

    assert compute_relative_error(compute_signal(0.002), compute_signal(0.02)) < 0.01


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("names", [("gland", "tumour"), ("node-a", "node-b"), ("first", "second")])
def test_two_names_for_one_material_give_equal_samples(dimensions, names):
    recipe = create_recipe(
        dimensions,
        materials={"fat": FAT, **dict.fromkeys(names, GLAND)},
        objects=[create_ball(dimensions, "fat", 16), create_ball(dimensions, {"values": names}, 5, (3, 2, 0))],
    )
    first_row, second_row = solve_rows(recipe, 2)
    assert np.array_equal(first_row["s"], second_row["s"]) and first_row.keys() == second_row.keys()
    if "tumour" in names:
        assert [row["labels/tumour_present"] for row in (first_row, second_row)] == [False, True]


def test_renamed_materials_give_bitwise_equal_s():
    def solve_with_names(host, inclusion):
        recipe = create_recipe(
            3,
            materials={host: emsim.MATERIALS["fat-median"], inclusion: emsim.MATERIALS["tumour"]},
            objects=[create_ball(3, host, 16), create_ball(3, inclusion, 4, ({"uniform": [-8, 8]}, 0, 0))],
        )
        return solve_rows(recipe, 1)[0]["s"]

    assert np.array_equal(solve_with_names("my-fat", "my-tumour"), solve_with_names("z", "a"))


HOST_SPHERE = create_ball(3, "fat-median", 16)
DISPERSIVE_MATERIAL = {
    "permittivity": 7,
    "conductivity_s_m": 0.8,
    "poles": [{"delta": {"uniform": [30, 60]}, "tau_ps": [8, 30]}],
}
GLAND_SPHERE = create_ball(3, "gland-low", 5, (0, 8, 0))
TUMOUR_BOX = {"shape": "box", "material": "tumour", "min_mm": [{"uniform": [-9, -3]}, 0, 0], "max_mm": [2, 5, [4, 6]]}
TUMOUR_ELLIPSOID = {"shape": "ellipsoid", "material": "tumour", "center_mm": [0, 0, 0], "radii_mm": [9, 3, 3]}


@pytest.mark.parametrize(
    "keys",
    [
        {"objects": [HOST_SPHERE, create_ball(3, {"values": ["gland-low", "tumour-high"]}, 4)]},
        {"objects": [HOST_SPHERE, create_ball(3, "tumour", 4, (0, {"uniform": [0, 50]}, 0))]},
        {"objects": [HOST_SPHERE, create_ball(3, "lesion", 4)], "materials": {"lesion": DISPERSIVE_MATERIAL}},
        {"objects": [HOST_SPHERE], "tumours": [{"diameter_mm": 8}], "materials": {"tumour": DISPERSIVE_MATERIAL}},
        {"objects": [HOST_SPHERE, TUMOUR_BOX]},
        {
            "objects": [
                HOST_SPHERE,
                TUMOUR_ELLIPSOID | {"rotation_deg": [0, {"uniform": [0, 180]}, {"uniform": [0, 180]}]},
            ]
        },
        {"objects": [HOST_SPHERE, {"values": [TUMOUR_ELLIPSOID, create_ball(3, "gland-low", 5)]}]},
        {"objects": {"values": [[HOST_SPHERE], [HOST_SPHERE, TUMOUR_ELLIPSOID]]}},
        {"objects": {"values": [[HOST_SPHERE, GLAND_SPHERE], [HOST_SPHERE, TUMOUR_ELLIPSOID, GLAND_SPHERE]]}},
        {"objects": [HOST_SPHERE, TUMOUR_BOX | {"material": "blood"}]},
        {"objects": [create_ball(3, "tumour", {"uniform": [3, 6]})], "background": "fat-median"},
    ],
)
def test_mesh_time_step_fit_and_label_shapes_are_equal_for_all_draws(keys):
    recipe, descriptions = create_recipe(3, **keys), set()
    for index in range(4):
        expanded = expand_scene(recipe.draw(index)[0])
        twin = discretise_layout(expanded.layout.remove_inclusions())
        shapes = tuple((name, label.shape) for name, label in compute_labels(expanded).items())
        arrays = (*twin.grid.lines, twin.fit.relaxation_times_s, twin.media.pool[twin.media.pool_indices])
        descriptions.add((*(array.tobytes() for array in arrays), twin.step_s, shapes))
        assert discretise_layout(expanded.layout).step_s == twin.step_s
    assert len(descriptions) == 1


def test_inclusion_outside_other_bodies_matches_full_solve():
    objects = [create_ball(3, "fat-median", 8), create_ball(3, "tumour", 4, (0, {"values": [0, 40]}, 0))]
    recipe = create_recipe(3, background="fat-high", calibration=["twin"], objects=objects)
    errors, is_accelerated = zip(*compare_with_full_solves(recipe, [0, 1]), strict=True)
    assert all(is_accelerated) and 0 < min(errors) <= max(errors) < 1


def test_tumour_adjacent_to_metal_wall_matches_full_solve():
    wall = {"shape": "box", "material": "metal", "min_mm": [-20, -20, -9], "max_mm": [20, 20, -8]}
    recipe = create_recipe(
        3,
        background="fat-high",
        calibration=["twin"],
        objects=[wall | {"unbounded": ["-x", "+x", "-y", "+y", "-z"]}],
        tumours=[{"diameter_mm": 8, "center_mm": [{"uniform": [-2, 2]}, 0, -3.9]}],
    )
    ((error, is_accelerated),) = compare_with_full_solves(recipe, [0])
    assert is_accelerated and error < 1


def test_inclusion_outside_field_recording_is_solved_in_full(monkeypatch):
    """The audit covers only the large object, and the field recording is truncated before the small one."""

    def list_near_blocks(layout, grid):
        blocks = zone.find_zone_blocks(layout, grid)
        return blocks[blocks[:, 1] * zone.BLOCK_CELLS < grid.lines[1].searchsorted(20)]

    monkeypatch.setattr(shared, "find_zone_blocks", list_near_blocks)
    options = [create_ball(3, "tumour", 5), create_ball(3, "tumour", 4, (0, 50, 0))]
    recipe = create_recipe(3, background="fat-high", calibration=["twin"], objects=[{"values": options}])
    (_, is_near_accelerated), (far_error, is_far_accelerated) = compare_with_full_solves(recipe, [0, 1])
    assert is_near_accelerated and not is_far_accelerated and far_error == 0


def test_inclusion_that_can_cut_metal_is_solved_in_full():
    wire = {"shape": "wire", "start_mm": [0, 0, -12], "end_mm": [0, 0, 12], "radius_mm": 0.3}
    objects = [HOST_SPHERE, wire, create_ball(3, "tumour", 4, ({"values": [0, 9]}, 0, 0))]
    assert np.isinf(solve_rows(create_recipe(3, objects=objects), 1)[0]["quality/local_reach_m"])


@pytest.mark.parametrize("dimensions", [2, 3])
def test_twin_omits_object_of_tumour_tissue(dimensions):
    host, tumour = create_ball(dimensions, "fat-median", 16), create_ball(dimensions, "tumour", 5)
    keys = {"calibration": ["twin"], "mesh": {"cell_mm": 3}}
    with_tumour, without_tumour = (
        emsim.simulate(create_recipe(dimensions, objects=objects, **keys).draw(0)[0], threads=1)
        for objects in ([host, tumour], [host])
    )
    signal = with_tumour.s - with_tumour.references["twin"]
    assert np.abs(signal).max() > 0 and compute_relative_error(with_tumour.references["twin"], without_tumour.s) < 1e-3


def test_result_exceeding_memory_is_rejected_before_solving():
    scene = create_recipe(2, objects=[create_ball(2, "muscle", 20)]).draw(0)[0]
    scene = scene.replace(
        frequencies={"start_ghz": 1, "stop_ghz": 2, "count": 100_000}, probes={"count": 4096, "radius_mm": 60}
    )
    for command in (emsim.info, emsim.simulate, lambda scene: emsim.generate(scene, "unused")):
        with pytest.raises(emsim.EmsimError, match=r"4,096 × 4,096 .* takes 13,421\.8 GB"):
            command(scene)
    smaller_scene = scene.replace(probes={"count": 16, "radius_mm": 60})
    assert emsim.info(smaller_scene)["memory_gb"] > 100_000 * 16**2 * 16 / 1e9 + 0.3
