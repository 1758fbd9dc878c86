"""What shared backgrounds and interpolated sweeps save, and how well `--dry-run` estimates a run.

Arguments: any of mri, nodes-a, nodes-b, skin, sweep and slices. The first needs EMSIM_REFERENCE_DATA.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from peers import EMSIM, format_toml

import emsim
from emsim.datasets.execution.generation import ExecutionOptions, plan_generation
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.solver.scattering import FdtdSolver
from emsim.scene.solution import ignore_progress
from emsim.simulation.expansion import expand_scene

EXAM = Path(os.environ.get("EMSIM_REFERENCE_DATA", Path(__file__).parents[2] / "shared/data"), "breast_lisbon/Exam_13")
OFFSET_DISTRIBUTION = {"uniform": [-4, 4]}
JOBS = {
    "mri": ("lisbon-3d", None, {"phantom.path": str(EXAM), "array.count": 4, "tumours[0].count": 1, "count": 100}),
    "nodes-a": ("lymph-nodes-a", "paper", {"calibration": ["twin", "empty"]}),
    "nodes-b": (
        "lymph-nodes-b",
        "paper",
        {"array.count": 1, "array.start_deg": 45, "phantom.plane": 4, "accuracy": "draft"},
    ),
    "skin": (
        "octagram-curved",
        None,
        {
            "symmetry": {},
            "accuracy": "draft",
            "count": 70,
            "tumours": [{"diameter_mm": 6, "center_mm": [OFFSET_DISTRIBUTION, OFFSET_DISTRIBUTION, -5.4]}],
        },
    ),
    "slices": ("tumour-maps", None, {"count": 2000}),
}


def measure_generation(recipe, size, settings, directory):
    """The whole command's seconds, and its peaks of memory and disk."""
    options = [part for key, value in settings.items() for part in ("--set", f"{key}={format_toml(value)}")]
    start_time, peak_memory_bytes, peak_disk_bytes = time.perf_counter(), 0, 0
    process = psutil.Popen(
        [*EMSIM, "generate", recipe, "-o", directory, *options, *["--size", size] * bool(size)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None:
        with suppress(OSError, psutil.Error):
            peak_memory_bytes = max(
                peak_memory_bytes,
                sum(member_process.memory_info().rss for member_process in (process, *process.children(True))),
            )
            peak_disk_bytes = max(peak_disk_bytes, sum(file.stat().st_size for file in Path(directory).rglob("*")))
        time.sleep(0.5)
    return time.perf_counter() - start_time, peak_memory_bytes, peak_disk_bytes


def benchmark_job(name):
    source, size, settings = JOBS[name]
    settings = ({} if name == "slices" else {"calibration": ["twin"]}) | settings
    recipe = emsim.load_recipe(source, settings, size)
    forecast = plan_generation(recipe, ExecutionOptions())["forecast"]
    with tempfile.TemporaryDirectory() as directory:
        seconds, peak_memory_bytes, peak_disk_bytes = measure_generation(source, size, settings, directory)
        dataset_bytes = Path(directory, "dataset.h5").stat().st_size
        ratios = (
            forecast["seconds"] / seconds,
            *(
                1e9 * forecast[key] / measured_bytes
                for key, measured_bytes in (
                    ("memory_gb", peak_memory_bytes),
                    ("dataset_gb", dataset_bytes),
                    ("disk_while_running_gb", max(peak_disk_bytes, dataset_bytes)),
                )
            ),
        )
        line = "Forecast over measured: time {:.2f}, memory {:.2f}, dataset {:.2f}, disk {:.2f}".format(*ratios)
        print(f"{name}: {seconds:.0f} s. {line}", flush=True)
        if name != "slices":
            with emsim.open_dataset(directory) as dataset:
                compare_with_full_solves(recipe, dataset, seconds, check_count=3 if name == "mri" else 1)


def compare_with_full_solves(recipe, dataset, seconds, check_count):
    """Against full solves of the last samples, which the audit never draws."""
    count, view_count, _, _, port_count = dataset.s.shape
    errors, full_solve_seconds = [], []
    for index in range(count - check_count, count):
        view, port = index % view_count, index % port_count
        layout = expand_scene(recipe.draw(index)[0]).views[view]
        steps = (
            count_background_steps(layout, port)
            if view_count * port_count > 1
            else int(dataset.quality["steps"][index])
        )
        start_time = time.perf_counter()
        with FdtdSolver(discretise_layout(layout, 2), 2) as solver:
            setup_end_time = time.perf_counter()
            s = solver.excite_source(port, ignore_progress, steps)["s"]
        full_solve_seconds.append(setup_end_time - start_time + port_count * (time.perf_counter() - setup_end_time))
        background_s = dataset.s_twin[index][view, ..., port]
        errors.append(np.linalg.norm(dataset.s[index][view, ..., port] - s) / np.linalg.norm(s - background_s))
    projected_seconds = count * view_count * np.mean(full_solve_seconds)
    print(
        f"  {count} samples, {view_count} views, {port_count} ports, {dataset.quality['cells'][0]:,} cells:",
        f"in full {projected_seconds:,.0f} s, {projected_seconds / seconds:.0f}×.",
        f"Audit {dataset.quality['audit_error'][0]:.1%}",
        f"at a reach of {1e3 * dataset.quality['local_reach_m'][0]:.0f} mm"
        f"{', over the body' * bool(dataset.quality['local_spans_body'][0])}; unseen",
        ", ".join(f"{error:.1%}" for error in errors),
        flush=True,
    )


def count_background_steps(layout, port):
    with FdtdSolver(discretise_layout(layout.remove_inclusions(), 2), 2) as solver:
        return int(solver.excite_source(port, ignore_progress)["steps"])


def benchmark_sweep():
    angles = [72 * pair + 9 * second for pair in range(5) for second in range(2)]
    scene = emsim.Scene(
        solver="mom",
        frequencies={"start_ghz": 1, "stop_ghz": 9, "count": 1601},
        phantom={"kind": "breast-slice", "density_class": 4, "seed": 1, "diameters_mm": [100, 85], "center_mm": [0, 0]},
        probes={"angles_deg": angles, "radius_mm": 300, "receiver_count": 80, "receiver_radius_mm": 70},
        accuracy="draft",
    )
    interpolated_result = emsim.simulate(scene)
    frequency_indices = np.sort(np.random.default_rng(0).integers(0, 160, 10) + 160 * np.arange(10))
    subset_scene = scene.replace(frequencies={"values_ghz": interpolated_result.frequency_hz[frequency_indices] / 1e9})
    direct = emsim.simulate(subset_scene.replace(mesh={"cell_mm": 1e3 * interpolated_result.quality["pixel_m"]}))
    converged = emsim.simulate(subset_scene.replace(accuracy="normal"))
    projected_seconds = direct.solver_seconds * 1601 / len(frequency_indices)
    max_errors = [
        (
            np.linalg.norm(interpolated_result.s[frequency_indices] - reference_result.s, axis=(1, 2))
            / np.linalg.norm(reference_result.s, axis=(1, 2))
        ).max()
        for reference_result in (direct, converged)
    ]
    print(
        f"sweep: {interpolated_result.quality['solved_frequencies']} solves",
        f"in {interpolated_result.solver_seconds:.0f} s;",
        f"each frequency {projected_seconds:,.0f} s,",
        f"{projected_seconds / interpolated_result.solver_seconds:.0f}×.",
        f"Worst error {max_errors[0]:.1e}, and {max_errors[1]:.1%} against a finer lattice",
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or (*JOBS, "sweep"):
        benchmark_sweep() if name == "sweep" else benchmark_job(name)
