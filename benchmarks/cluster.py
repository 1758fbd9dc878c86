"""Measures the speed-up of two workers, the overhead for a million trivial samples, and shuffled reading.

Run it on an idle machine. `--quick` is only a smoke test.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from peers import EMSIM, run_command

import emsim

# Without a scatterer the 2D solver returns immediately. All other stages process each sample as usual.
TRIVIAL_RECIPE = """
solver = "mom"
background = "liquid"
frequencies = { values_ghz = [1] }
materials.liquid.permittivity = { uniform = [5, 20] }
probes = { transmitters_mm = [[100, 0]], receivers_mm = [[-100, 0]], field = "total" }
"""


def measure_scaling(directory, sample_count):
    elapsed_s = {}
    run_command([*EMSIM, "generate", "tumour-maps", "--count", "4", "-o", "warm"], directory)  # compiles the kernels
    for worker_count in (1, 2):
        options = ["--count", str(sample_count), "--workers", str(worker_count), "-o", f"maps-{worker_count}"]
        elapsed_s[worker_count] = run_command([*EMSIM, "generate", "tumour-maps", *options], directory).seconds
        print(f"{sample_count:,} slices with --workers {worker_count}: {elapsed_s[worker_count]:.1f} s", flush=True)
    print(f"Two workers against one: {elapsed_s[1] / elapsed_s[2]:.2f}×")


def measure_overhead(directory, sample_count):
    """Measure the time per sample, and the memory and CPU time of the client process, which includes the scheduler."""
    (directory / "trivial.toml").write_text(TRIVIAL_RECIPE)
    command = [*EMSIM, "generate", "trivial.toml", "--count", str(sample_count), "--workers", "2", "-o", "trivial"]
    start_time_s, memory_trace, solve_cpu_time_s = time.perf_counter(), [], 0
    client = psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while client.poll() is None:
        if has_workers := bool(client.children()):
            solve_cpu_time_s, solve_end_time_s = sum(client.cpu_times()[:2]), time.perf_counter()
        memory_trace.append((has_workers, client.memory_info().rss / 1e6))
        time.sleep(0.1)
    elapsed_s, merge_time_s = time.perf_counter() - start_time_s, time.perf_counter() - solve_end_time_s
    assert client.returncode == 0 and len(emsim.open_dataset(directory / "trivial")) == sample_count
    solve_memory_mb = [memory_mb for has_workers, memory_mb in memory_trace if has_workers]
    memory_summary = ", ".join(
        f"{solve_memory_mb[int(fraction * (len(solve_memory_mb) - 1))]:.0f}" for fraction in (0.1, 0.5, 1)
    )
    print(f"{sample_count:,} trivial samples on 2 workers: {elapsed_s:.1f} s")
    print(f"  all of it, for each sample and worker: {2e3 * elapsed_s / sample_count:.2f} ms")
    print(f"  client and scheduler at 10 %, 50 % and 100 % of the solving: {memory_summary} MB")
    print(f"  their peak, joining included: {max(memory_mb for _, memory_mb in memory_trace):.0f} MB")
    print(f"  their processor time while solving: {solve_cpu_time_s:.1f} s; joining: {merge_time_s:.1f} s", flush=True)


def measure_read_rate(path):
    """Measure shuffled reading in one process, from the page cache, in batches of 64."""
    dataset = emsim.open_dataset(path, "train")
    s, masks = dataset.s, dataset.labels["tumour_mask"]
    batches = np.array_split(np.random.default_rng(0).permutation(len(dataset)), len(dataset) // 64)
    loader = torch.utils.data.DataLoader(dataset.to_torch("s", "labels/tumour_mask"), 64, shuffle=True)
    torch.set_num_threads(1)
    epoch_readers = {
        "NumPy, s": lambda: sum(len(s[rows]) for rows in batches),
        "NumPy, s and mask": lambda: sum(min(len(s[rows]), len(masks[rows])) for rows in batches),
        "DataLoader, s and mask": lambda: sum(len(batch["s"]) for batch in loader),
    }
    for name, read_epoch in epoch_readers.items():
        start_time_s = time.perf_counter()
        slice_count = sum(read_epoch() for _ in range(3))
        print(f"Shuffled reading, {name}: {slice_count / (time.perf_counter() - start_time_s):,.0f} slices a second")


def measure_merge_time(directory, sample_count):
    """Measure the merge, which runs in a single process, by extending a dataset by one sample."""
    options = ["--count", str(sample_count + 1), "-o", "maps-2"]
    elapsed_s = run_command([*EMSIM, "generate", "tumour-maps", *options], directory).seconds
    print(f"Checking and joining {sample_count:,} slices: {elapsed_s:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    slice_count, trivial_count = (400, 20_000) if parser.parse_args().quick else (4000, 1_000_000)
    with tempfile.TemporaryDirectory() as directory_name:
        measure_scaling(Path(directory_name), slice_count)
        measure_read_rate(Path(directory_name, "maps-2"))
        measure_merge_time(Path(directory_name), slice_count)
        measure_overhead(Path(directory_name), trivial_count)
