"""A layered wall as part of the antennas' background, against Sommerfeld's solution and the solve on one mesh."""

from dataclasses import replace

import numpy as np
import pytest

import emsim
from emsim.acceleration.equivalent_sources.dipoles import FieldSamples, Medium
from emsim.acceleration.equivalent_sources.wall import find_wall
from emsim.acceleration.equivalent_sources.wall_fields import WallFields
from emsim.core.constants import MM
from emsim.geometry.pose import Pose, build_rotation_matrix
from emsim.geometry.volume import Volume
from emsim.simulation.background_cache import BackgroundCache
from emsim.simulation.expansion import expand_scene
from emsim.simulation.separation import separate_scene
from emsim.verification import exact
from emsim.verification.cases import compute_relative_error
from emsim.verification.scanners import solve_apart

SIDES = "-x", "+x", "-y", "+y"


def create_layer(material, low_mm, high_mm, unbounded=SIDES):
    return emsim.Box(material=material, min_mm=(-9, -9, low_mm), max_mm=(9, 9, high_mm), unbounded=unbounded)


SCENE = emsim.Scene(
    solver="fdtd",
    accuracy="draft",
    background="bath",
    frequencies={"values_ghz": [1, 1.3, 1.6]},
    materials={"bath": {"permittivity": 20, "conductivity_s_m": 0.3, "tissue": False}},
    objects=[
        create_layer("muscle", -15, -10, (*SIDES, "-z")),
        create_layer("fat", -10, -1.5),
        create_layer("skin", -1.5, 0),
        emsim.Sphere(material="fat-high", center_mm=(2, 0, 5), radius_mm=13),
    ],
    calibration=["empty"],
    array={
        "count": 2,
        "radius_mm": 38,
        "center_mm": (0, 0, 26),
        "antenna": {"kind": "dipole", "length_mm": 24, "radius_mm": 0.5},
    },
)
ANTENNA_BOUNDS_MM = np.array([[-40, -40, 20], [40, 40, 40]])


def get_body(scene):
    return separate_scene(expand_scene(scene)).body


@pytest.mark.slow
@pytest.mark.parametrize(("permittivity", "conductivity_s_m"), [(1, 0), (25, 1)])
def test_fields_on_both_sides_of_a_guiding_slab_match_the_exact_solution(permittivity, conductivity_s_m):
    materials = {"bath": {"permittivity": permittivity, "conductivity_s_m": conductivity_s_m}}
    objects = [create_layer("skin", 0, 1.5), create_layer("guide", 1.5, 12)]
    layout = get_body(
        SCENE.replace(materials=materials | {"guide": {"permittivity": 5}}, objects=objects, calibration=())
    )
    generator, bath = np.random.default_rng(0), layout.materials["bath"]
    source_mm, moment, directions = np.array([[20, -30, -25]]), *np.split(generator.standard_normal((6, 3)), [1])
    points_mm = np.column_stack([generator.uniform(-60, 60, (5, 2)), [-30, -8, -1, 14, 17]])
    medium = Medium(layout.frequencies_hz, np.array([bath.compute_wavenumber(f) for f in layout.frequencies_hz]))
    wall_fields = WallFields(find_wall(layout, source_mm[[0, 0]]), medium, source_mm, np.arange(-40, 25, 3), points_mm)
    pose = Pose(source_mm[0], build_rotation_matrix((20, 30, 40)))
    moments = np.tile((moment @ pose.axes).T, (3, 1, 1))
    fields = wall_fields.radiate_moments(FieldSamples(points_mm, directions), pose, np.zeros((1, 3)), moments)
    frequency_hz, length_m = layout.frequencies_hz[-1], 1e-5
    stack = [complex(layout.materials[name].compute_permittivity(frequency_hz)) for name in ("skin", "guide", "bath")]
    source = exact.CurrentElement(source_mm[0] * MM, moment[0] * length_m)
    expected_ohm = [
        exact.compute_slab_z21([1.5 * MM, 10.5 * MM], stack, frequency_hz, source, receiver)
        for receiver in map(exact.CurrentElement, points_mm * MM, directions * length_m)
    ]
    np.testing.assert_allclose(-fields[-1, :, 0] * length_m**2, expected_ohm, rtol=3e-3)


@pytest.mark.parametrize("axis", range(3))
def test_voxels_form_a_wall_only_if_their_unbounded_faces_are_layered(axis):
    def find_voxel_wall(material_indices):
        faces = tuple(sign + name for name in "xyz" for sign in "+-" if (sign, name) != ("+", "xyz"[axis]))
        origin_mm = np.roll([-8.0, -6, -6], axis)
        volume = Volume(np.moveaxis(material_indices, 0, axis), origin_mm, np.full(3, 2.0), faces)
        layout = replace(body := get_body(SCENE), bodies=(replace(body.bodies[0], geometry=volume),))
        return find_wall(layout, np.roll(ANTENNA_BOUNDS_MM, axis + 1, axis=1))

    material_indices = np.zeros((8, 6, 6), np.uint8)
    material_indices[:4] = material_indices[4:, 2:4, 2:4] = 1
    wall = find_voxel_wall(material_indices)
    assert wall.axis == axis and wall.compute_heights_mm(np.array(7.0)) == 7
    assert np.linalg.det(wall.pose.axes) == 1
    assert wall.scatterer.bodies[0].geometry.material_indices.sum() == 16
    material_indices[4, 0, 3] = 1
    assert find_voxel_wall(material_indices) is None


def test_scatterer_contains_the_tumours_that_may_lie_in_the_wall():
    scene = SCENE.replace(tumours=[{"diameter_mm": 6, "center_mm": (25, 0, -5.5)}])
    wall = find_wall(get_body(scene).remove_inclusions(), ANTENNA_BOUNDS_MM)
    assert wall.scatterer.sample_material_indices(np.array([[27.9, 0, -5.5], [25, 0, -8.4]])).all()
    assert find_wall(get_body(scene), ANTENNA_BOUNDS_MM - (0, 0, 30)) is None


@pytest.mark.slow
def test_body_in_a_wall_matches_one_mesh_whatever_was_solved_before():
    cache, other_wall = BackgroundCache(), SCENE.objects[1].replace(material="fat-high")
    other = solve_apart(SCENE.replace(objects=[SCENE.objects[0], other_wall, *SCENE.objects[2:]]), cache=cache)
    solution, expected = solve_apart(SCENE, cache=cache), emsim.simulate(SCENE.replace(shortcuts=False), threads=1)
    assert solution.quality["cells"] < 0.6 * expected.quality["cells"]
    change, other_change, expected_change = (item.s - item.references["empty"] for item in (solution, other, expected))
    # One mesh at this accuracy is itself 4 % from a finer one.
    assert (
        compute_relative_error(change, expected_change) < 0.07 < compute_relative_error(other_change, expected_change)
    )
    np.testing.assert_array_equal(solve_apart(SCENE, thread_count=2).s, solution.s)
