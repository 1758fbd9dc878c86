"""Random scanners and bodies, for the method that solves antennas apart from the body."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from emsim.core.constants import GHZ, LIGHT_SPEED, MM, Complexes
from emsim.core.errors import ConvergenceError
from emsim.scene.solution import Solution, ignore_progress
from emsim.simulation.background_cache import BackgroundCache
from emsim.simulation.equivalent_source_plan import EquivalentSourcePlan
from emsim.simulation.expansion import expand_scene
from emsim.simulation.method_plan import SolveContext
from emsim.simulation.scene import Scene
from emsim.simulation.separation import is_separable, separate_scene
from emsim.verification import exact
from emsim.verification.cases import Case, Outcome, compute_relative_error
from emsim.verification.current_elements import SOURCE_IMPEDANCE_OHM, create_element_port
from emsim.verification.layered_bodies import draw_layered_body

_ELEMENT_VECTOR_M = np.array([0, 0, 2 * MM])
_EXTRA_CLEARANCE_RANGE_MM = 8, 16


def solve_apart(scene: Scene, thread_count: int = 1, cache: BackgroundCache | None = None) -> Solution:
    """Solve `scene` by equivalent sources, even if a solve on one mesh would be cheaper."""
    expanded, context = expand_scene(scene), SolveContext(thread_count, None, None, cache or BackgroundCache())
    plan = EquivalentSourcePlan(expanded, separate_scene(expanded), context) if is_separable(expanded) else None
    if not (plan and plan.has_clearance and (solution := plan.solve_scene(ignore_progress))):
        raise ConvergenceError("the scene", "cannot be solved by equivalent sources", "Move its antennas apart.")
    return solution


def _compare_z21(scene: Scene, expected_ohm: Complexes) -> Outcome:
    solution = solve_apart(scene)
    z21_ohm, quality = solution.s[:, 1, 0] * SOURCE_IMPEDANCE_OHM / 2, solution.quality
    cell_steps = int(quality["cells"] * quality["steps"])
    return Outcome(compute_relative_error(z21_ohm, expected_ohm), z21_ohm, cell_steps, bool(quality["converged"]))


def draw_separated_case(seed: int) -> Case:
    """Return a layered sphere, or for every third seed a slab, between two tilted current elements, with exact Z21."""
    body, generator = draw_layered_body(seed, is_sphere=seed % 3 != 2), np.random.default_rng([seed, 2])
    outward = body.element_centers_mm * (1 if body.is_sphere else (0, 0, 1))
    outward = outward / np.linalg.norm(outward, axis=1, keepdims=True)
    centers_mm = body.element_centers_mm + outward * generator.uniform(*_EXTRA_CLEARANCE_RANGE_MM, (2, 1))
    rotations = Rotation.concatenate(
        [
            Rotation.from_rotvec(0.3 * generator.standard_normal(3))
            * Rotation.align_vectors(np.eye(3)[axis], (0, 0, 1))[0]
            for axis in body.element_axes
        ]
    )
    elements = list(map(exact.CurrentElement, centers_mm * MM, rotations.apply(_ELEMENT_VECTOR_M)))
    design = {"ports": [create_element_port(exact.CurrentElement(np.zeros(3), _ELEMENT_VECTOR_M))]}
    antennas = [
        {"design": design, "center_mm": center_mm + body.shift_mm, "rotation_deg": angles_deg}
        for center_mm, angles_deg in zip(
            centers_mm, rotations.as_euler("xyz", True, suppress_warnings=True), strict=True
        )
    ]
    scene = replace(body, mirror_plane_count=0).create_scene().replace(ports=(), antennas=antennas)
    return Case(scene, body.describe(), partial(_compare_z21, expected_ohm=body.compute_exact_z21(elements)))


def draw_scanner_scene(seed: int) -> Scene:
    """Return dipoles, monopoles or patches around a body with a tumour, in air or in a liquid.

    The antennas are aligned with the axes, so that the reference solve on one mesh is affordable.
    """
    generator = np.random.default_rng([seed, 3])
    permittivity, loss_tangent = (1, 0) if seed % 3 == 0 else generator.uniform((3, 0), (30, 0.6))
    centre_ghz = generator.uniform(2, 3) * min(1, (8 / permittivity) ** 0.5)
    wavelength_mm = LIGHT_SPEED / (centre_ghz * GHZ * MM * permittivity**0.5)
    radii_mm = generator.uniform(12, 17, 3)
    size_mm = wavelength_mm * generator.uniform(0.4, 0.5)
    patch_mm = size_mm * (permittivity / max(permittivity, 4)) ** 0.5
    wire = {"radius_mm": size_mm / 60, "gap_mm": size_mm / 15}
    designs: list[dict[str, Any]] = [
        {"kind": "dipole", "length_mm": size_mm} | wire,
        {"kind": "monopole", "length_mm": size_mm / 2, "ground_mm": size_mm / 2} | wire,
        {
            "kind": "patch", "length_mm": patch_mm, "width_mm": patch_mm, "margin_mm": patch_mm / 6,
            "offset_mm": patch_mm / 3, "thickness_mm": patch_mm / 8, "substrate": "board",
        },
    ]  # fmt: skip
    radius_mm = radii_mm.max() + 3 + generator.uniform(0.7, 1.1) * size_mm
    layout: dict[str, Any] = {"kind": "ring", "count": int(generator.choice([2, 4]))}
    if generator.random() < 0.3:
        layout = {"kind": "rotating", "transmitter_deg": [0, 90], "receiver_deg": [90], "relative": True}
    center_mm = generator.uniform(-3, 3, 3)
    objects: list[dict[str, Any]] = [
        {"shape": "ellipsoid", "material": "skin", "center_mm": center_mm, "radii_mm": radii_mm},
        {"shape": "ellipsoid", "material": "fat-median", "center_mm": center_mm, "radii_mm": radii_mm - 1.5},
    ]
    if generator.random() < 0.3:  # a chest wall
        top_mm, unbounded = -max(radii_mm[2], size_mm) - 4, ("-x", "+x", "-y", "+y", "-z")
        corners_mm = {"min_mm": (-9, -9, top_mm - 5), "max_mm": (9, 9, top_mm)}
        objects.insert(0, {"shape": "box", "material": "fat-high", "unbounded": unbounded} | corners_mm)
    conductivity_s_m = loss_tangent * permittivity * centre_ghz / 17.98  # ωε0 = f / 17.98 GHz in S/m
    return Scene.model_validate(
        {
            "solver": "fdtd",
            "frequencies": {"start_ghz": 0.75 * centre_ghz, "stop_ghz": 1.25 * centre_ghz, "count": 41},
            "background": "medium",
            "materials": {
                "medium": {"permittivity": permittivity, "conductivity_s_m": conductivity_s_m, "tissue": False},
                "board": {"permittivity": max(permittivity, 4), "conductivity_s_m": 0.02, "tissue": False},
            },
            "objects": objects,
            "tumours": [{"diameter_mm": 8, "center_mm": center_mm + generator.uniform(-3, 3, 3)}],
            "calibration": ["twin", "empty"],
            "array": layout
            | {"radius_mm": radius_mm, "center_mm": (0, 0, 0), "antenna": designs[generator.integers(3)]},
        }
    )
