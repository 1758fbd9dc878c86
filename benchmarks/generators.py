"""The CPU time of the notebook's generator, as a ratio to that of a recipe with the same distributions.

Each run is a new process with two workers, and its time includes theirs. `--quick` makes one run of each.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from peers import run_command

NOTEBOOK_PATH = Path(__file__).parents[1] / "docs/how-to/own-phantoms.ipynb"
RECIPE = """
solver = "mom"
accuracy = "draft"
background = "liquid"
frequencies = { values_ghz = [1] }
probes = { count = 12, radius_mm = 60 }
materials.liquid.permittivity = 10
materials.gland = { permittivity = { uniform = [20, 40] }, conductivity_s_m = 0.6 }
labels = { size_mm = [84, 84], shape = [28, 28], property_maps_ghz = [1] }

[[objects]]
shape = "circle"
material = "fat-median"
center_mm = [0, 0]
radius_mm = { uniform = [32, 40] }

[[objects]]
shape = "ellipse"
material = "gland"
center_mm = [{ uniform = [-8, 8] }, { uniform = [-8, 8] }]
radii_mm = [{ uniform = [8, 18] }, { uniform = [8, 18] }]

[[tumours]]
count = [0, 1]
center_mm = [{ uniform = [-15, 15] }, { uniform = [-15, 15] }]
diameter_mm = { uniform = [8, 14] }
"""
PROGRAM = """
import os, emsim
emsim.generate({source}, "{output}", count={count}, workers=2)
print(sum(os.times()[:4]))
"""


def read_generator_source():
    cells = json.loads(NOTEBOOK_PATH.read_text())["cells"]
    return next("".join(cell["source"]) for cell in cells if "generator" in cell["metadata"].get("tags", ()))


def measure_cpu_seconds(is_generator, directory, output, sample_count):
    program = PROGRAM.format(
        source="build_sample" if is_generator else '"recipe.toml"', output=output, count=sample_count
    )
    program = read_generator_source() * is_generator + program
    return float(run_command([sys.executable, "-c", program], directory, threads=1).output.split()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "recipe.toml").write_text(RECIPE)
        measure_cpu_seconds(False, directory, "warm", 2)  # compiles the kernels
        ratios = []
        for run in range(1 if arguments.quick else 5):
            recipe_s, generator_s = (
                measure_cpu_seconds(is_generator, directory, f"run-{run}-{is_generator}", arguments.count)
                for is_generator in (False, True)
            )
            ratios.append(generator_s / recipe_s)
            print(
                f"{arguments.count:,} samples: recipe {recipe_s:.1f} CPU-s, generator {generator_s:.1f} CPU-s",
                flush=True,
            )
    print(f"The generator takes {statistics.median(ratios):.2f} times the recipe's CPU time.")
