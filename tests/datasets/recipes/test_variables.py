"""Drawn variables. The reference is the recipe that has the same distributions at the keys themselves."""

import numpy as np
import pytest

import emsim
from emsim.datasets.recipes.splits import assign_splits

COMMON_TABLES = {
    "solver": "mom",
    "accuracy": "draft",
    "frequencies": {"values_ghz": [1]},
    "probes": {"count": 3, "radius_mm": 60},
}


def create_disc(material, radius_mm, center_mm=(0, 0)):
    return {"shape": "circle", "material": material, "center_mm": list(center_mm), "radius_mm": radius_mm}


def create_recipe(**tables):
    return emsim.load_recipe(COMMON_TABLES | {"count": 30} | tables)


def create_breast_recipe(radius_mm, diameter_mm, x_mm, scale, **tables):
    return create_recipe(
        objects=[create_disc("fat", radius_mm)],
        materials={"lesion": {"base": "tumour", "permittivity_scale": scale}},
        tumours=[{"diameter_mm": diameter_mm, "center_mm": [x_mm, 0], "material": "lesion", "present": [True, False]}],
        **tables,
    )


def test_variables_give_the_bounds_and_groups_of_direct_distributions():
    variables = {"r": [15, 20, 25], "d": {"uniform": [2, 4]}, "u": {"uniform": [0, 1]}, "error": {"choice": [-10, 10]}}
    recipe = create_breast_recipe("2 * r", "2 * d", "5 - 10 * u", "1 + error / 100", variables=variables)
    direct_recipe = create_breast_recipe(
        [30, 40, 50], {"uniform": [4, 8]}, {"uniform": [-5, 5]}, {"choice": [0.9, 1.1]}
    )
    assert recipe.envelope == direct_recipe.envelope
    assert recipe.shares_backgrounds and recipe.background_count == direct_recipe.background_count == 3
    assert {peer.objects for peer in recipe.list_peer_scenes(1)} == {recipe.draw(1)[0].objects}
    radii_mm = [recipe.draw(index)[0].objects[0].radius_mm for index in range(30)]
    assert len(set(zip(radii_mm, *assign_splits(recipe), strict=True))) == 3
    for scene, parameters in map(recipe.draw, range(6)):
        tumour = scene.tumours[0]
        assert scene.objects[0].radius_mm == 2 * parameters["variables.r"]
        assert 2 * parameters["variables.d"] == pytest.approx(
            tumour.diameter_mm if tumour.present else np.nan, nan_ok=True
        )


def test_zone_contains_every_draw_of_a_polar_position():
    centre_mm = ["distance * cos(radians(angle))", "distance * sin(radians(angle))"]
    recipe = create_recipe(
        variables={"distance": {"uniform": [2, 10]}, "angle": {"uniform": [10, 350]}, "size": {"uniform": [2, 3]}},
        objects=[create_disc("fat", 30), create_disc("tumour", "size", centre_mm)],
    )
    (zone,) = recipe.draw(0)[0].inclusion_bounds.object_zones
    assert zone.min_mm[:2] == pytest.approx((-13, -13), abs=1e-4) and zone.smallest_mm == 4
    assert zone.max_mm[:2] == pytest.approx((10 * np.cos(np.radians(10)) + 3, 13), abs=1e-4)


def test_the_faces_of_a_moving_box_move_together():
    box = {"shape": "box", "material": "tumour", "min_mm": ["x - 2", -3], "max_mm": ["x + 2", 3]}
    recipe = create_recipe(variables={"x": {"uniform": [0, 4]}}, objects=[create_disc("fat", 30), box])
    (zone,) = recipe.draw(0)[0].inclusion_bounds.object_zones
    assert (zone.min_mm[0], zone.max_mm[0], zone.smallest_mm) == (-2, 6, 4)


def test_a_variable_of_the_anatomy_and_the_tumour_is_part_of_the_background():
    recipe = create_breast_recipe("r", "r / 5", 0, 1, variables={"r": {"uniform": [20, 30]}})
    assert not recipe.shares_backgrounds


def test_the_keys_of_a_recipe_take_expressions():
    recipe = create_recipe(
        variables={"n": 3, "patient": {"integers": [1, "n"]}, "lesions": [0, 2]},
        count="4 * n",
        split={"train": "2 / n", "test": "1 / n"},
        group_by="patient",
        objects=[create_disc("fat", "30 + patient")],
        tumours=[{"count": "lesions", "diameter_mm": {"uniform": ["n", "2 * n"]}}],
        measurement={"snr_db": "10 * patient"},
    )
    assert recipe.sample_count == 12 and len(set(assign_splits(recipe)[0])) == 3
    scene, parameters = recipe.draw(1)
    assert [tumour.present for tumour in scene.tumours] == [True, True]
    assert recipe.draw_measurement(1)[0].snr_db == 10 * parameters["variables.patient"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"objects": [create_disc("fat", "r - 2")]}, r"objects\[0\].radius_mm: should be greater than 0"),
        (
            {"objects": [create_disc("fat", {"uniform": [1, "r"]})]},
            r"radius_mm.uniform\[1\]: is part of a distribution",
        ),
        ({"objects": [create_disc("fat", "1 + sqrt(r - 2)")]}, "is undefined for r = 1"),
        ({"frequencies": {"values_ghz": ["r"]}}, r"frequencies.values_ghz\[0\]: must be the same"),
        ({"objects": [create_disc("fat", [1, "r"])]}, r"radius_mm\[1\]: is an option of a list"),
        ({"count": "round(r)"}, "count: depends on a drawn variable"),
        ({"variables": {"r": {"choice": [1, [2]]}}}, "variables.r: has an option that is not a number"),
    ],
)
def test_invalid_use_of_a_drawn_variable_names_the_key(tables, message):
    with pytest.raises(emsim.InputError, match=message):
        create_recipe(**{"variables": {"r": {"uniform": [1, 9]}}} | tables)
