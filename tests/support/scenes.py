"""Scenes and metrics that several tests use."""

from functools import partial

import numpy as np

import emsim
from emsim.fdtd.mesh.generation import make_grid
from emsim.geometry.pose import Pose
from emsim.simulation.expansion import expand_scene
from emsim.verification import exact
from emsim.verification.cases import compute_relative_error as compute_relative_error

LIQUID = emsim.Material(permittivity=10, conductivity_s_m=0.1)
# For the catalogue's ball-3d.
SMALL_BALL_SETTINGS = {"accuracy": "draft", "array.count": 2, "frequencies.count": 11, "frequencies.stop_ghz": 2}


def is_cheap_to_discretise(source):
    """Validate `source` and mesh its first sample at draft accuracy, and return whether that mesh is small."""
    scene = emsim.load_recipe(source, {"accuracy": "draft"}).draw(0)[0]
    return scene.solver == "mom" or make_grid(expand_scene(scene).layout).cell_count < 200_000


def compute_impedance_matrix(result):
    """Return Z = √R·(I - S)⁻¹·(I + S)·√R in ohms, for the reference impedances R."""
    root_impedances = np.sqrt(result.geometry["reference_impedance_ohm"])
    s, identity = result.s.astype(complex), np.eye(len(root_impedances))
    return root_impedances[:, None] * np.linalg.solve(identity - s, identity + s) * root_impedances


def create_current_element(center_mm, axis, length_mm=1.0):
    """Return a port that acts as a short current element."""
    half_vector_mm = np.eye(3)["xyz".index(axis)] * length_mm / 2
    min_mm, max_mm = np.subtract(center_mm, half_vector_mm), np.add(center_mm, half_vector_mm)
    return emsim.Port(min_mm=min_mm, max_mm=max_mm, axis=axis, impedance_ohm=500, floating=True)


def create_wire_dipole(center_mm, axis="z", **overrides):
    """Return the arms and the port of a wire dipole."""
    parts = (
        emsim.Dipole(**overrides)
        .board()
        .build_components(Pose(np.array(center_mm), np.roll(np.eye(3), "xyz".index(axis) - 1, axis=0)))
    )
    return [figure for _, figure, _ in parts.geometries], parts.ports[0]


def create_liquid_scene(**overrides):
    overrides = {"background": "liquid", "frequencies": {"start_ghz": 1, "stop_ghz": 3, "count": 5}} | overrides
    return emsim.Scene(solver="fdtd", **overrides | {"materials": {"liquid": LIQUID} | overrides.get("materials", {})})


def compute_permittivities(material_names, frequency_hz):
    materials = emsim.MATERIALS | {"liquid": LIQUID}
    return [complex(materials[name].compute_permittivity(frequency_hz)) for name in material_names]


def _attach_exact_z21(scene, material_names, compute_z21):
    """Return `scene` and the Z21 that `compute_z21(permittivities, frequency_hz, *elements)` gives for its ports."""
    lines_m = [port.get_centre_line() * 1e-3 for port in scene.ports[:2]]
    elements = [exact.CurrentElement((start + end) / 2, end - start) for start, end in lines_m]
    return scene, [
        compute_z21(compute_permittivities(material_names, frequency_hz), frequency_hz, *elements)
        for frequency_hz in scene.frequencies.to_hz()
    ]


def create_medium_case(background, axis, **overrides):
    """Return a scene with two current elements in a homogeneous medium, and their exact Z21."""
    ports = [create_current_element((0, 0, 0), "z"), create_current_element((16, 9, 12), axis)]
    scene = create_liquid_scene(background=background, ports=ports, **overrides)
    return _attach_exact_z21(scene, [background], lambda media, *rest: exact.compute_medium_z21(*media, *rest))


def create_slab_case(background, axis, material="muscle", thickness_mm=10, **overrides):
    """Return a scene with two current elements on opposite sides of an infinite slab, and their exact Z21."""
    slab = emsim.Box(
        material=material, min_mm=(0, 0, 0), max_mm=(0, 0, thickness_mm), unbounded=("-x", "+x", "-y", "+y")
    )
    ports = [create_current_element((0, 0, -8), axis), create_current_element((0, 0, thickness_mm + 7), axis)]
    scene = create_liquid_scene(background=background, objects=[slab], ports=ports, **overrides)
    return _attach_exact_z21(scene, [material, background], partial(exact.compute_slab_z21, [thickness_mm * 1e-3]))


def create_sphere_case(background, axis, layers=((10, "gland-median"), (18, "fat-median"), (20, "skin")), **overrides):
    """Return a scene with two current elements on opposite sides of a layered sphere, and their exact Z21."""
    radii_mm, names = np.array([radius_mm for radius_mm, _ in layers]), [name for _, name in layers]
    spheres = [
        emsim.Sphere(material=name, center_mm=(0, 0, 0), radius_mm=radius_mm) for radius_mm, name in layers[::-1]
    ]
    ports = [create_current_element((0, 0, z_mm), axis) for z_mm in (radii_mm[-1] + 7, -radii_mm[-1] - 9)]
    scene = create_liquid_scene(background=background, objects=spheres, ports=ports, **overrides)
    return _attach_exact_z21(scene, [*names, background], partial(exact.compute_sphere_z21, radii_mm * 1e-3))


def find_resonance_ghz(frequency_hz, s11):
    """Return the frequency of the minimum of |S11|, by parabolic interpolation between the samples."""
    power = np.abs(s11) ** 2
    min_index = int(power[1:-1].argmin()) + 1
    quadratic, linear, _ = np.polyfit(
        frequency_hz[min_index - 1 : min_index + 2] / 1e9, power[min_index - 1 : min_index + 2], 2
    )
    return -linear / (2 * quadratic)
