"""The scanner presets: their forecast cost, and the Manitoba horn beside its data sheet.

    python benchmarks/scanners.py [--quick] [counts] [dry-run] [horn] [--scanners NAME ...]

`counts` prints the operation counts from which a dry run scales its time, and `dry-run` the forecasts themselves.
`horn` reads EMSIM_REFERENCE_DATA. `--quick` counts one scanner, and solves the horn on a draft mesh.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import emsim
from emsim.core.constants import ETA_0
from emsim.scanners.presets import list_scanner_names
from emsim.simulation.background_cache import BackgroundCache
from emsim.simulation.expansion import expand_scene
from emsim.simulation.method_plan import SolveContext
from emsim.simulation.methods import list_plans
from emsim.simulation.update_counts import estimate_single_mesh_updates

DATA = Path(os.environ.get("EMSIM_REFERENCE_DATA", Path(__file__).parents[2] / "shared/data"))
PATIENT_COUNT = 1000


def print_counts(names, accuracy):
    """The counts are those of the first patient."""
    for name in names:
        recipe = emsim.load_recipe(name, {"accuracy": accuracy})
        if (scene := recipe.draw(0)[0]).solver == "mom":
            continue
        expanded = expand_scene(scene)
        context = SolveContext(1, None, None, BackgroundCache(), None, lambda index, r=recipe: r.draw(index)[0])
        if plans := list_plans(expanded, context):
            method, plan = plans[0]
            update_count = plan.setup_update_count + PATIENT_COUNT * plan.sample_update_count
        else:
            method, update_count = "whole domain", PATIENT_COUNT * estimate_single_mesh_updates(expanded, context)
        print(
            f"{name}, {accuracy}: {method}, {update_count:.2g} cell updates for {PATIENT_COUNT:,} patients", flush=True
        )


def print_dry_runs(names, accuracy):
    for name in names:
        print(name, flush=True)
        arguments = ["generate", name, "--dry-run", "--workers", "1", "--set", f"accuracy={accuracy}"]
        subprocess.run([sys.executable, "-m", "emsim", *arguments], check=True)


def compare_horn(accuracy):
    frequency_ghz, expected_dbi = np.loadtxt(DATA / "manitoba/gain.csv", delimiter=",", skiprows=1).T
    pattern = np.loadtxt(DATA / "manitoba/h_plane.csv", delimiter=",", skiprows=1)
    solved_ghz = np.linspace(2, 9, 57)
    result = emsim.simulate(
        "ridged-horn", settings={"accuracy": accuracy, "fields.frequencies_ghz": solved_ghz.tolist()}
    )
    intensities_w = np.sum(np.abs(result.fields["far_field_v"][0, :, :, 0]) ** 2, axis=-1) / (2 * ETA_0)  # φ = 0
    gains_dbi = 10 * np.log10(4 * np.pi * intensities_w / result.fields["accepted_w"][0][:, None])
    errors_db = np.interp(frequency_ghz, solved_ghz, gains_dbi[:, 0]) - expected_dbi
    print(f"horn, {accuracy}: gain error {errors_db.min():.2f} to {errors_db.max():.2f} dB, RMS", end=" ")
    print(f"{np.sqrt(np.mean(errors_db**2)):.2f} dB, at {len(errors_db)} frequencies")
    pattern_errors_db = [
        np.interp(abs(angle_deg), result.field_axes["theta_deg"], gains - gains[0]) - level_db
        for pattern_ghz, angle_deg, level_db in pattern[pattern[:, 2] > -10]
        for gains in [gains_dbi[np.abs(solved_ghz - pattern_ghz).argmin()]]
    ]
    print(f"H-plane pattern above -10 dB: RMS error {np.sqrt(np.mean(np.square(pattern_errors_db))):.2f} dB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=["counts", "dry-run", "horn"])
    parser.add_argument("--scanners", nargs="+", choices=list_scanner_names())
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    jobs = options.jobs or (["counts", "horn"] if options.quick else ["counts", "dry-run", "horn"])
    scanner_names = options.scanners or (["dartmouth"] if options.quick else list_scanner_names())
    if "counts" in jobs:
        print_counts(scanner_names, "draft")
    if "dry-run" in jobs:
        print_dry_runs(scanner_names, "draft")
    if "horn" in jobs:
        compare_horn("draft" if options.quick else "normal")
