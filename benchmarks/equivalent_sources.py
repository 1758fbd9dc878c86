"""What tilting an antenna costs, and the errors of solving antennas apart from the body.

Arguments select measurements: tilt, exact and scanners. `cohort_costs.py` measures the time of cohorts.
"""

import argparse
import os
import tempfile
import time

import numpy as np

import emsim
from emsim.verification.cases import REPORTING_SEEDS, compute_relative_error
from emsim.verification.scanners import draw_scanner_scene, draw_separated_case, solve_apart


def measure_tilt(options):
    """A patch alone, and over a ball of tissue, aligned with the mesh and tilted. The cache is empty for each."""
    ball = {"shape": "sphere", "material": "gland-median", "center_mm": (0, 0, 90), "radius_mm": 30}
    for objects in ([], [ball])[: 1 if options.quick else 2]:
        durations_s = []
        for rotation_deg in ((0, 0, 0), (0, 0, 0), (20, 15, 30)):  # the first run loads the kernels
            scene = emsim.Scene(
                solver="fdtd",
                accuracy="draft" if options.quick else "normal",
                frequencies={"start_ghz": 2, "stop_ghz": 3, "count": 101},
                objects=objects,
                antennas=[{"design": emsim.Patch(), "rotation_deg": rotation_deg}],
            )
            with tempfile.TemporaryDirectory() as os.environ["EMSIM_CACHE_DIRECTORY"]:
                start_s = time.process_time()
                result = emsim.simulate(scene, threads=1)
                durations_s.append(time.process_time() - start_s)
        method = "apart" if result.quality["uses_equivalent_sources"] else "on one mesh"
        name = "patch over a ball" if objects else "patch"
        print(f"{name}: aligned {durations_s[1]:.1f} s, tilted {durations_s[2]:.1f} s ({method})", flush=True)


def measure_exact_errors(options):
    for seed in REPORTING_SEEDS[: options.count]:
        case = draw_separated_case(seed)
        print(f"{seed}: error {case.evaluate(accuracy=options.accuracy).error:.2%}; {case.description}", flush=True)


def measure_scanner_errors(options):
    """Against the solve on one mesh that is finer by `--refinement`. That solve's own error at 1 is given beside it."""
    for seed in REPORTING_SEEDS[: options.count]:
        scene = draw_scanner_scene(seed).replace(accuracy=options.accuracy)
        print(f"{seed}: {scene.port_count} of {scene.array.antenna.kind}, {scene.array.kind}", flush=True)
        try:
            apart = solve_apart(scene)
        except emsim.EmsimError as error:
            print(f"  {error}")
            continue
        plain, expected = (
            emsim.simulate(scene.replace(shortcuts=False, mesh={"refinement": value}))
            for value in (1, options.refinement)
        )
        is_transmission = 1 - np.eye(scene.port_count)
        for name, result in (("apart", apart), ("one mesh", plain)):
            errors = [
                compute_relative_error(*(select(item) for item in (result, expected)))
                for select in (
                    lambda item: item.s,
                    lambda item, mask=is_transmission: item.s * mask,
                    lambda item: item.s - item.references["empty"],
                    lambda item: item.s - item.references["twin"],
                )
            ]
            line = "S {:.2%}, transmission {:.2%}, body {:.2%}, tumour {:.2%}".format(*errors)
            print(f"  {name}: {line}; method_error {result.quality['method_error']:.2%}", flush=True)


MEASUREMENTS = {
    "tilt": measure_tilt,
    "exact": measure_exact_errors,
    "scanners": measure_scanner_errors,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="*", choices=list(MEASUREMENTS))
    parser.add_argument("--quick", action="store_true", help="Draft accuracy and one seed.")
    parser.add_argument("--count", type=int, default=6, help="The number of random scenes.")
    parser.add_argument("--accuracy", default="normal")
    parser.add_argument("--refinement", type=float, default=1.5)
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.count, arguments.accuracy = 1, "draft"
    for measurement in arguments.measurements or (["tilt", "exact"] if arguments.quick else MEASUREMENTS):
        with tempfile.TemporaryDirectory() as os.environ["EMSIM_CACHE_DIRECTORY"]:
            MEASUREMENTS[measurement](arguments)
