"""Runs a tiny recipe through `--cluster` 30 times in a row, on the one-node Slurm of slurm_check.py.

Every run must finish, give the first run's digest, and leave no job in the queue. See slurm_check.py for requirements.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from peers import EMSIM
from slurm_check import run_command, start_slurm, wait_until

import emsim

RUN_COUNT = 30
TIMEOUT_S = 300
CLUSTER_CONFIG = 'kind = "slurm"\ninterface = "lo"\ndirectives = ["--mem-per-cpu=1500M"]\n'
RECIPE = """
solver = "mom"
accuracy = "draft"
frequencies = { values_ghz = [1] }
probes = { count = 4, radius_mm = 60 }
objects = [{ shape = "circle", material = "fat-median", center_mm = [0, 0], radius_mm = { uniform = [14, 20] } }]
count = 12
"""


def count_successful_runs(directory):
    (directory / "cluster.toml").write_text(CLUSTER_CONFIG)
    (directory / "recipe.toml").write_text(RECIPE)
    success_count, expected_digest = 0, None
    for index in range(RUN_COUNT):
        command = [*EMSIM, "generate", "recipe.toml", "--cluster", "cluster.toml", "-o", f"run-{index}"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=TIMEOUT_S)
        wait_until(lambda: not run_command("squeue", "--noheader"), "a run left its job in the queue")
        if process.returncode:
            print(f"Run {index} exited with status {process.returncode}: {process.stderr}", flush=True)
            continue
        with emsim.open_dataset(directory / f"run-{index}") as dataset:
            digest = dataset.attributes["digest"]
        expected_digest = expected_digest or digest
        success_count += digest == expected_digest
        print(
            f"Run {index} finished, with {'the same' if digest == expected_digest else 'another'} digest.", flush=True
        )
    return success_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name, ExitStack() as stack:
        Path(directory_name).chmod(0o711)  # munged requires that every user can reach its socket
        start_slurm(stack, Path(directory_name))
        success_count = count_successful_runs(Path(directory_name))
    print(f"{success_count} of {RUN_COUNT} runs succeeded.")
    sys.exit(success_count != RUN_COUNT)
