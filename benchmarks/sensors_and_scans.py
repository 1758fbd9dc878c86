"""CPU time of three jobs beside an earlier release: a resonant sensor's cohort, a 2D scan, and the merge of shards.

    python benchmarks/sensors_and_scans.py RELEASE_EXECUTABLE [--quick] [--jobs merge scan sensor metasurface]

Each time is the user and system time of a whole command, with one thread. `metasurface` is the 8 × 8 study at paper
size. It takes hours, runs only on request, and scales the time of a few samples to all 504.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from emsim.datasets.storage.reader import list_sample_arrays, read_physical_scales
from emsim.datasets.storage.shard_store import ShardStore, compute_shard_digest

CURRENT = [sys.executable, "-m", "emsim"]
ROWS_PER_SHARD, SOLVED_ROW_COUNT = 400, 20
STUDY_SAMPLE_COUNT = 504


def measure_cpu_seconds(program, *arguments, directory):
    """Run a command in `directory`, which also holds its cache of solutions."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "EMSIM_CACHE_DIRECTORY": str(directory / "cache")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1]) if program is CURRENT else ""
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [*program, *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{process.stderr[-2000:]}")
    stop = resource.getrusage(resource.RUSAGE_CHILDREN)
    return stop.ru_utime + stop.ru_stime - start.ru_utime - start.ru_stime


def generate_dataset(program, directory, name, recipe, size, count, *options):
    arguments = "generate", recipe, "--size", size, "--count", count, "-o", name, "--workers", 1, *options
    return measure_cpu_seconds(program, *arguments, directory=directory)


def read_s(path):
    with h5py.File(path / "dataset.h5") as file:
        return file["s"][:]


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def print_ratio(title, release_s, current_s, note=""):
    print(f"{title}: release {release_s:.1f} s, now {current_s:.1f} s, {release_s / current_s:.1f}× cheaper. {note}")


def replicate_shards(path, sample_count, is_release):
    """Replace the shards of a few solved samples with `sample_count` distinct copies, under the same provenance."""
    rows = []
    for shard_path in sorted(path.glob("shards/*.h5")):
        with h5py.File(shard_path) as file:
            attributes, scales = dict(file.attrs), read_physical_scales(file)
            arrays = {name: file[name][:] for name in list_sample_arrays(file)}
        rows += [{name: values[row, ...] for name, values in arrays.items()} for row in range(len(arrays["s"]))]
        shard_path.unlink()
    for start in range(0, sample_count, ROWS_PER_SHARD):
        copies = [rows[index % len(rows)] for index in range(start, start + ROWS_PER_SHARD)]
        copies = [row | {"s": row["s"] + np.float32(1e-4 * index)} for index, row in enumerate(copies, start)]
        ShardStore(path, attributes).write_shard(start, copies, attributes["quantity"], scales)
    if is_release:  # it takes every top-level array with a unit for a dimension scale
        for shard_path in sorted(path.glob("shards/*.h5")):
            with h5py.File(shard_path, "r+") as file:
                for name in file.keys() - scales.keys():
                    file[name].attrs.pop("units", None)
            digest = compute_shard_digest(shard_path.read_bytes())
            shard_path.rename(shard_path.with_stem(f"{shard_path.stem.rpartition('-')[0]}-{digest}"))


def measure_merge(release, directory, is_quick):
    sample_count, seconds = 8_000 if is_quick else 160_000, []
    for name, program in (("merge-release", release), ("merge-current", CURRENT)):
        arguments = program, directory, name, "tumour-maps", "paper", sample_count
        generate_dataset(*arguments, "--shard", f"0/{sample_count // SOLVED_ROW_COUNT}")
        replicate_shards(directory / name, sample_count, program is release)
        seconds.append(generate_dataset(*arguments))
        (directory / name / "dataset.h5").unlink()
    print_ratio(f"Verifying and merging {sample_count:,} slices", *seconds)


def measure_scan(release, directory, is_quick):
    options = ["--set", "split={train=1}", *(["--set", "frequencies.count=3"] * is_quick)]
    seconds = [
        generate_dataset(program, directory, name, "breast-density", "paper", 1, *options)
        for name, program in (("scan-release", release), ("scan-current", CURRENT))
    ]
    difference = compute_relative_error(read_s(directory / "scan-current"), read_s(directory / "scan-release"))
    print_ratio("One breast-density scan over 1-9 GHz", *seconds, f"S differs by {difference:.1g}.")


def measure_cohort(release, directory, size, counts, *options):
    """Return the release's time for a sample, and the present set-up time and time for each further sample."""
    options = "--set", "split={train=1}", *options
    release_s = generate_dataset(release, directory, f"{size}-release", "metasurface", size, 2, *options) / 2
    # Each run has its own cache, so both pay for the set-up.
    (small_directory := directory / f"{size}-small").mkdir()
    small_s = generate_dataset(CURRENT, small_directory, "data", "metasurface", size, counts[0], *options)
    large_s = generate_dataset(CURRENT, directory, f"{size}-current", "metasurface", size, counts[1], *options)
    sample_s = (large_s - small_s) / (counts[1] - counts[0])
    with h5py.File(directory / f"{size}-current/dataset.h5") as file:
        uses_model, errors = file["quality/uses_sensor_model"][:], file["quality/method_error"][:]
    print(f"{uses_model.sum()} of {counts[1]} samples use the sensor's model, with errors up to {errors.max():.1%}.")
    return release_s, small_s - counts[0] * sample_s, sample_s


def measure_sensor(release, directory, is_quick):
    release_s, setup_s, sample_s = measure_cohort(release, directory, "quick", (2, 6 if is_quick else 22))
    print_ratio("One more sample under a 2 × 2 metasurface", release_s, sample_s, f"The set-up takes {setup_s:.0f} s.")


def measure_metasurface(release, directory, is_quick):
    options = ["--set", "accuracy=draft"] * is_quick
    release_s, setup_s, sample_s = measure_cohort(release, directory, "paper", (2, 8), *options)
    title = f"The metasurface study, scaled to {STUDY_SAMPLE_COUNT} samples"
    print_ratio(title, STUDY_SAMPLE_COUNT * release_s, setup_s + STUDY_SAMPLE_COUNT * sample_s)


JOBS = {"merge": measure_merge, "scan": measure_scan, "sensor": measure_sensor, "metasurface": measure_metasurface}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="the emsim executable of the release")
    parser.add_argument("--quick", action="store_true", help="use smaller jobs, and by default only merge and scan")
    parser.add_argument("--jobs", nargs="+", choices=JOBS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for job in options.jobs or list(JOBS)[: 2 if options.quick else 3]:
            JOBS[job]([str(options.release.absolute())], Path(temporary_directory), options.quick)
