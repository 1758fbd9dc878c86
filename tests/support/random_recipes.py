"""Seeded random recipes, and the comparison of their accelerated solves with full ones."""

import numpy as np

import emsim
from emsim.datasets.execution.samples import solve_sample
from emsim.simulation.simulator import Simulator
from tests.support.scenes import create_current_element

MAX_SIGNAL_ERROR = 0.05
MAX_SWEEP_ERROR = 2e-3


def draw_material(rng, min_permittivity, max_permittivity):
    permittivity = float(np.exp(rng.uniform(np.log(min_permittivity), np.log(max_permittivity))))
    return {"permittivity": permittivity, "conductivity_s_m": permittivity * rng.uniform(0.005, 0.03)}


def draw_inclusions(rng, dimensions, host_radius_mm):
    """Return the scene keys of drawn tumours, or else a list with one object that may cross the host's surface."""
    material = [
        "tumour",
        {"choice": ["tumour-low", "gland-median", "fat-high"]},
        "sampled-lesion",
    ][rng.integers(3)]
    radius_mm = {"uniform": [(min_radius_mm := rng.uniform(2.5, 3.5)), min_radius_mm * rng.uniform(1, 1.6)]}
    kind = rng.integers(3)
    if kind == 0:
        diameter_mm = {"uniform": [2 * limit_mm for limit_mm in radius_mm["uniform"]]}
        return {"tumours": [{"diameter_mm": diameter_mm, "material": material, "count": {"integers": [1, 2]}}]}, []
    travel_mm = host_radius_mm * rng.uniform(0.3, 1.2)
    center_mm = [{"uniform": [-travel_mm / 3, travel_mm / 3]}, {"uniform": [-travel_mm, travel_mm]}, 0][:dimensions]
    if kind == 1:
        shape = {"shape": "sphere" if dimensions == 3 else "circle", "radius_mm": radius_mm}
    else:
        angle_deg = {"uniform": [0, 180]}
        shape = {
            "shape": "ellipsoid" if dimensions == 3 else "ellipse",
            "radii_mm": [radius_mm, min_radius_mm, min_radius_mm][:dimensions],
            "rotation_deg": [0, 0, angle_deg] if dimensions == 3 else angle_deg,
        }
    return {}, [shape | {"material": material, "center_mm": center_mm}]


def draw_random_recipe(seed, dimensions):
    rng = np.random.default_rng([seed, dimensions])
    host_radius_mm, max_frequency_ghz = rng.uniform(14, 22), rng.uniform(1.5, 3.5)
    materials = {
        "liquid": draw_material(rng, 1, 25) | {"tissue": False},
        "host-fat": draw_material(rng, 3, 20),
        "sampled-lesion": {"permittivity": {"uniform": [8, 60]}, "conductivity_s_m": {"uniform": [0.1, 2]}},
    }
    ball_keys = {"shape": "sphere" if dimensions == 3 else "circle", "center_mm": [0] * dimensions}
    objects = [ball_keys | {"material": "skin", "radius_mm": host_radius_mm + 2}] * rng.integers(2)
    objects += [ball_keys | {"material": "host-fat", "radius_mm": host_radius_mm}]
    tumour_keys, inclusions = draw_inclusions(rng, dimensions, host_radius_mm)
    distance_mm = host_radius_mm + rng.uniform(5, 15)
    if dimensions == 3:
        ports = [create_current_element((side * distance_mm, rng.uniform(-8, 8), 0), "z", 4) for side in (-1, 1)]
        solver_keys = {"solver": "fdtd", "ports": ports}
    else:
        solver_keys = {"solver": "mom", "probes": {"count": 4, "radius_mm": 2 * distance_mm}}
    return emsim.Recipe(
        **solver_keys,
        **tumour_keys,
        seed=seed,
        accuracy="draft",
        background="liquid",
        frequencies={
            "start_ghz": max_frequency_ghz / 2,
            "stop_ghz": max_frequency_ghz,
            "count": 5 if dimensions == 3 else 48,
        },
        calibration=["twin"],
        materials=materials,
        objects=objects + inclusions,
    )


def compare_with_full_solves(recipe, indices, **mesh_keys):
    """For each sample, its error over the stated bound, and whether it was accelerated.

    In 3D the bound is MAX_SIGNAL_ERROR of the difference from the twin, plus the rounding of complex64.
    In 2D it is MAX_SWEEP_ERROR of S at each frequency. `mesh_keys` apply to the full solves alone.
    """
    simulator, full_recipe = Simulator(threads=1), recipe.replace(shortcuts=False, mesh=mesh_keys)
    for index in indices:
        accelerated_row, full_row = (solve_sample(variant, index, simulator).row for variant in (recipe, full_recipe))
        if "quality/noise_floor" in full_row:
            signal, expected = accelerated_row["s"] - accelerated_row["s_twin"], full_row["s"] - full_row["s_twin"]
            bound = MAX_SIGNAL_ERROR * np.linalg.norm(expected) + np.finfo(np.float32).eps * np.linalg.norm(
                full_row["s"]
            )
            yield (
                float(np.linalg.norm(signal - expected) / bound),
                bool(np.isfinite(accelerated_row["quality/local_reach_m"])),
            )
        else:
            errors = np.linalg.matrix_norm(accelerated_row["s"] - full_row["s"]) / np.linalg.matrix_norm(full_row["s"])
            yield float(errors.max() / MAX_SWEEP_ERROR), bool(accelerated_row["quality/interpolation_error"] > 0)
