"""Tiny recipes that between them use every mechanism of both solvers, and their stored results.

`python -m tests.support.pinned_results` stores the results. It refuses a changed one until that solver's entry in
NUMERICS_VERSIONS has been raised, so that no dataset mixes samples of two versions.
"""

import sys

import numpy as np

import emsim
from emsim.datasets.execution.samples import solve_sample
from emsim.datasets.storage.versions import NUMERICS_VERSIONS
from emsim.simulation.simulator import Simulator
from emsim.workflows.verify import ROUNDING_TOLERANCE
from tests.support.paths import DATA_DIRECTORY

ARCHIVE_PATH = DATA_DIRECTORY / "pinned-results.npz"
SAMPLE_INDEX = 1
DRAFT = {"accuracy": "draft", "frequencies.count": 5}
FDTD = {"solver": "fdtd", "accuracy": "draft", "frequencies": {"start_ghz": 2, "stop_ghz": 3, "count": 3}}
MOM = {"solver": "mom", "accuracy": "draft", "probes": {"count": 4, "radius_mm": 50}}
UNBOUNDED = ["-x", "+x", "-y", "+y", "-z"]

RECIPE_FACTORIES = {
    "2d-slice-with-tumours": lambda: emsim.load_recipe(
        "tumour-maps", {"probes.count": 6, "tumours[0].count": 2, "tumours[0].spicules": 5, "calibration": ["twin"]}
    ),
    "2d-interpolated-sweep": lambda: emsim.Recipe(
        **MOM,
        frequencies={"start_ghz": 1, "stop_ghz": 3, "count": 48},
        objects=[emsim.Ellipse(material="fat-high", center_mm=(2, 1), radii_mm=(16, 11), rotation_deg=25)],
        measurement={"noise_db": -60, "gain_db": 0.2, "phase_deg": 1},
    ),
    "2d-direct-solve": lambda: emsim.Recipe(
        **MOM,
        frequencies={"values_ghz": [1]},
        field="total",
        mesh={"cell_mm": 2},
        objects=[emsim.Polygon(material="muscle", points_mm=[(0, 0), (14, 2), (5, 12)])],
        measurement={"position_mm": 1},
    ).replace(probes={"transmitters_mm": [(40, 0)], "receivers_mm": [(0, 40), (-40, 0)]}),
    "wire-dipole-far-field": lambda: emsim.load_recipe(
        "dipole", DRAFT | {"fields": {"frequencies_ghz": [2.4], "step_deg": 30}}
    ),
    "lossy-patch": lambda: emsim.load_recipe(
        "patch", DRAFT | {"objects[2].material": "copper", "materials.substrate.loss_tangent": 0.02}
    ),
    "tilted-board": lambda: emsim.Recipe(
        **FDTD,
        mesh={"refinement": 0.6},
        antennas=[{"design": {"kind": "patch", "length_mm": 30, "width_mm": 30}, "rotation_deg": [0, 20, 0]}],
    ),
    "plane-wave-sar": lambda: emsim.Recipe(
        **FDTD,
        phantom={"kind": "slab", "size_mm": [30, 30], "unbounded": UNBOUNDED},
        mesh={"cell_mm": 3},
        plane_wave={"direction": "-z", "polarisation": "x"},
        fields={"frequencies_ghz": [2.5], "sar": True},
    ),
    "symmetry-and-load": lambda: emsim.Recipe(
        **FDTD,
        symmetry={"x": "magnetic"},
        objects=[
            emsim.Wire(start_mm=(0, 0, start), end_mm=(0, 0, end), radius_mm=0.3)
            for start, end in ((-20, -1), (1, 10), (12, 20))
        ],
        ports=[emsim.Port(min_mm=(0, 0, -1), max_mm=(0, 0, 1), axis="z")],
        loads=[emsim.Load(min_mm=(0, 0, 10), max_mm=(0, 0, 12), axis="z", inductance_nh=10, resistance_ohm=5)],
    ),
    "coax-with-flush-cut": lambda: emsim.Recipe(
        **FDTD,
        mesh={"steps": 3000},
        objects=[
            emsim.Cylinder(material=material, start_mm=(0, 0, 0), end_mm=(0, 0, 12), radius_mm=radius_mm)
            for material, radius_mm in (("metal", 5.2), ("duroid-5880", 4.2), ("metal", 1.3))
        ],
        ports=[emsim.Port(min_mm=(1.3, 0, z), max_mm=(4.2, 0, z), axis="x") for z in (0, 12)],
    ),
    "shared-background": lambda: emsim.load_recipe(
        "ball-3d", DRAFT | {"array.count": 2, "frequencies.stop_ghz": 2, "calibration": ["twin", "empty"]}
    ),
    "voxel-breast": lambda: emsim.load_recipe("metasurface", {"tumours[0].count": 1, "calibration": ["twin"]}, "tiny"),
    "lymph-node-scan": lambda: emsim.load_recipe("lymph-nodes-a", {"array.count": 2, "shortcuts": False}, "tiny"),
    "dipole-sar": lambda: emsim.load_recipe(
        "dipole-on-block", DRAFT | {"fields": {"frequencies_ghz": [2.5], "sar": True}}
    ),
}


def solve_pinned_recipe(name):
    """Return the recipe's solver, and the floating-point arrays of one sample with the signal of its inclusions."""
    recipe = RECIPE_FACTORIES[name]()
    solved_sample = solve_sample(recipe, SAMPLE_INDEX, Simulator(threads=1))
    arrays = {
        key: values
        for key, values in solved_sample.row.items()
        if values.dtype.kind in "fc" and not key.startswith("quality/")
    }
    if "s_twin" in arrays:
        # Scaled so that the tolerance is 1 % of the signal, whose rounding is that of S.
        arrays["signal"] = np.append(arrays["s"] - arrays["s_twin"], 100 * np.abs(arrays["s"] - arrays["s_twin"]).max())
    return solved_sample.result.scene.solver, arrays


def load_pinned_arrays(name):
    with np.load(ARCHIVE_PATH) as archive:
        return {key.partition(":")[2]: archive[key] for key in archive if key.partition(":")[0] == name}


def list_changed_arrays(arrays, expected_arrays):
    """Return the keys of the arrays that differ by more than rounding."""

    def is_unchanged(key):
        if key not in arrays or key not in expected_arrays or arrays[key].shape != expected_arrays[key].shape:
            return False
        # A value in decibels is already relative, and may lie near 0.
        scale = 10 if key.endswith("_dbi") else np.abs(np.nan_to_num(expected_arrays[key])).max()
        return np.allclose(arrays[key], expected_arrays[key], 0, ROUNDING_TOLERANCE * scale, equal_nan=True)

    return [key for key in sorted(arrays.keys() | expected_arrays.keys()) if not is_unchanged(key)]


def store_pinned_results():
    stored_versions = load_pinned_arrays("versions") if ARCHIVE_PATH.exists() else {}
    archive = {f"versions:{solver}": version for solver, version in NUMERICS_VERSIONS.items()}
    for name in RECIPE_FACTORIES:
        solver, arrays = solve_pinned_recipe(name)
        if stored_versions.get(solver) == NUMERICS_VERSIONS[solver] and (stored_arrays := load_pinned_arrays(name)):
            if changed_keys := list_changed_arrays(arrays, stored_arrays):
                sys.exit(f"{name}: {', '.join(changed_keys)} changed. Raise NUMERICS_VERSIONS['{solver}'] first.")
            arrays = stored_arrays
        archive |= {f"{name}:{key}": values for key, values in arrays.items()}
    np.savez_compressed(ARCHIVE_PATH, **archive)


if __name__ == "__main__":
    store_pinned_results()
