"""The CPU time and the memory of 3D solves and cohorts on one thread, beside version 0.1.0.

    python benchmarks/cohort_costs.py RELEASE_PYTHON [JOB ...] [--quick]

A time is either that of whole commands, with their peak resident memory, or is scaled by `solve_costs.py` from a few
timed steps, with the solver's own estimate of its arrays. A scaled time assumes that every audit passes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).resolve().parents[1]
CASE_DIRECTORY = ROOT_DIRECTORY / "tests/data/cost"
DATA_DIRECTORY = Path(os.environ.get("EMSIM_REFERENCE_DATA", "../shared/data")).resolve()
TANK_SAMPLE_COUNT = 10_000
SAMPLES_PROGRAM = """
import sys, time
from emsim import load_recipe
from emsim.simulation.simulator import Simulator

recipe, simulator = load_recipe(sys.argv[1]), Simulator(1)
for index in range(int(sys.argv[2])):
    result = simulator.simulate(recipe.draw(index)[0], draw_sample=lambda other: recipe.draw(other)[0])
    print(result.quality["method_error"], time.process_time(), flush=True)
"""


@dataclass
class Cost:
    seconds: float
    peak_bytes: float
    note: str
    run_updates: float = 0


def run_python(python, *arguments):
    """Return the standard output and the cost of one process, which runs in the scratch directory."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "EMSIM_CACHE_DIRECTORY": str(Path.cwd() / "cache")}
    environment["PYTHONPATH"] = str(ROOT_DIRECTORY) if python == sys.executable else ""
    command = [python, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=errors)
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-2000:]}")
    return output, Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, "whole command")


def estimate_cost(python, source, **options):
    job = json.dumps({"source": str(source), **options})
    values = json.loads(run_python(python, ROOT_DIRECTORY / "benchmarks/solve_costs.py", job)[0])
    return Cost(values["seconds"], values["bytes"], f"scaled; {values['method']}", values.get("run_updates", 0))


estimate_release_cohort = cache(estimate_cost)


def simulate_scene(python, source, *options):
    Path("result.h5").unlink(missing_ok=True)
    return run_python(python, "-m", "emsim", "simulate", source, *options, "--threads", 1, "-o", "result.h5")[1]


def compare_estimates(source, release, **options):
    return [estimate_cost(python, source, **options) for python in (release, sys.executable)]


@cache
def measure_ringing_factor(release):
    """Return the length of the release's run of a 2 × 2 metasurface, over the length that the scaling assumes."""
    code = (
        "import emsim; scene = emsim.load_recipe('metasurface', size='quick').draw(0)[0];"
        "quality = emsim.simulate(scene, threads=1).quality; print(quality['cells'] * quality['steps'])"
    )
    assumed_updates = estimate_cost(release, "metasurface", size="quick", scope="solve").run_updates
    return float(run_python(release, "-c", code)[0]) / assumed_updates


def compare_sensor(release, **options):
    return compare_estimates("metasurface", release, ringing_factor=measure_ringing_factor(release), **options)


def compare_short_wire(release):
    path = CASE_DIRECTORY / "short-wire.toml"
    return estimate_cost(release, path, scope="solve"), simulate_scene(sys.executable, path)


def compare_tank(release):
    """Generate the first sample, which solves the antenna, and scale the time of the second to the whole count."""
    path = CASE_DIRECTORY / "tank.toml"
    output, cost = run_python(sys.executable, "-c", SAMPLES_PROGRAM, path, 2)
    errors, times_s = zip(*(map(float, line.split()) for line in output.splitlines()), strict=True)
    seconds = times_s[0] + (times_s[1] - times_s[0]) * (TANK_SAMPLE_COUNT - 1)
    note = f"scaled from 2 whole samples, with method errors up to {max(errors):.1%}"
    return estimate_release_cohort(release, path), Cost(seconds, cost.peak_bytes, note)


def compare_flat_chest(name, release):
    """The release's chest is always flat."""
    path = CASE_DIRECTORY / f"{name}.toml"
    return estimate_release_cohort(release, path), estimate_cost(
        sys.executable, path, settings={"phantom.chest": "flat"}
    )


def compare_vivaldi(release):
    path = CASE_DIRECTORY / "rotating-vivaldi.toml"
    return estimate_release_cohort(release, path), estimate_cost(sys.executable, path)


def compare_copper(_):
    return [simulate_scene(sys.executable, CASE_DIRECTORY / f"{name}.toml") for name in ("line-port", "copper-stl")]


PATIENT = {"phantom.path": str(DATA_DIRECTORY / "breast_lisbon/Exam_13")}
JOBS = {
    "patient": ("One solve of lisbon-3d", 3, partial(compare_estimates, "lisbon-3d", scope="solve", settings=PATIENT)),
    "fatty": (
        "One solve of a fatty body of 110 mm, up to 6 GHz",
        5,
        partial(compare_estimates, CASE_DIRECTORY / "fatty-body.toml", scope="solve"),
    ),
    "sensor": ("One more body under a 2 × 2 metasurface", 10, partial(compare_sensor, size="quick", scope="sample")),
    "conformal": ("conformal-array at paper size", 10, partial(compare_estimates, "conformal-array", size="paper")),
    "nodes": ("lymph-nodes-b at paper size", 15, partial(compare_estimates, "lymph-nodes-b", size="paper")),
    "metasurface": ("metasurface at paper size", 30, partial(compare_sensor, size="paper")),
    "tank": ("tank, 10,000 samples", 1000, compare_tank),
    "tank-flat": ("tank, with a flat chest", 1000, partial(compare_flat_chest, "tank")),
    "vivaldi": ("rotating-vivaldi, 10,000 samples", 300, compare_vivaldi),
    "vivaldi-flat": ("rotating-vivaldi, with a flat chest", 300, partial(compare_flat_chest, "rotating-vivaldi")),
    "wire": ("short-wire", 10, compare_short_wire),
    "copper": ("copper-stl, beside this version's patch of boxes", 1 / 1.5, compare_copper),
}
"""By name: the title, the target ratio, and the function that returns the earlier and the present cost."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="the Python interpreter that has version 0.1.0")
    parser.add_argument("jobs", nargs="*", choices=list(JOBS), help="the default is all jobs")
    parser.add_argument("--quick", action="store_true", help="run only wire and copper")
    arguments = parser.parse_args()
    release_python = str(arguments.release.absolute())
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for python in (release_python, sys.executable):
            simulate_scene(python, "dipole", "--set", "accuracy=draft")  # compiles the kernels
        for name in arguments.jobs or (["wire", "copper"] if arguments.quick else JOBS):
            title, target_ratio, compare_costs = JOBS[name]
            before, after = compare_costs(release_python)
            print(f"{title}: {before.seconds / after.seconds:,.1f}× cheaper (target {target_ratio:,.4g}×)")
            for label, cost in (("before", before), ("now", after)):
                print(f"  {label:6} {cost.seconds:15,.1f} s {cost.peak_bytes / 1e9:6.2f} GB  ({cost.note})", flush=True)
