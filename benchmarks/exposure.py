"""Benchmarks SAR averaging against gprMax, and the cost of recording the tissue fields."""

import sys
import tempfile
import time

import numpy as np
from peers import GPRMAX_PYTHON, run_command

import emsim
from emsim.exposure.tissue_fields import TissueFields
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.solver.scattering import solve_model
from emsim.scene.solution import ignore_progress
from emsim.simulation.expansion import expand_scene

EMSIM_SETUP = "from emsim.exposure import average_sar as f; call = lambda s, d, g: f(s, d, 1, g).peak"
GPRMAX_SETUP = """from gprMax.sar_averaging import spatial_average_sar as f
call = lambda s, d, g: f(np.where(d > 0, d, np.nan), s, (1e-3,) * 3, g / 1e3, nthreads=2).peak_sar"""
TIMING_SCRIPT = """
import time
sar, density = np.load("sar.npy"), np.load("density.npy")
call(sar[80:120, 80:120, 80:120], density[80:120, 80:120, 80:120], {grams})
started = time.perf_counter()
print(call(sar, density, {grams}), time.perf_counter() - started)
"""


def benchmark_averaging():
    x, y, z = np.ix_(*[np.arange(214) - 106.5] * 3)
    radius_mm, is_gland = np.sqrt(x**2 + y**2 + z**2), np.sin(x / 9) * np.sin(y / 7) * np.sin(z / 11) > 0
    density = np.where(radius_mm > 104, 1109.0, np.where(is_gland, 1041, 911)) * (radius_mm < 106.5)
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/density.npy", density)
        np.save(f"{directory}/sar.npy", np.exp((x - 106) / 20) * (density > 0))
        for mass_g in (1, 10):
            (emsim_peak, emsim_s), (gprmax_peak, gprmax_s) = (
                map(
                    float,
                    run_command(
                        [python_path, "-c", f"import numpy as np\n{code}{TIMING_SCRIPT.format(grams=mass_g)}"],
                        directory,
                    ).output.split()[-2:],
                )
                for python_path, code in ((sys.executable, EMSIM_SETUP), (GPRMAX_PYTHON, GPRMAX_SETUP))
            )
            print(
                f"{np.count_nonzero(density):,} voxels, {mass_g} g:"
                f" emsim {emsim_s:.1f} s, gprMax {gprmax_s:.1f} s,"
                f" {gprmax_s / emsim_s:.1f}×; the peaks differ by {abs(emsim_peak / gprmax_peak - 1):.0e}",
                flush=True,
            )


def benchmark_field_recording(scene_name, settings):
    """Time the same mesh and step count, with the tissue fields recorded at 0, 1 and 7 frequencies."""
    scene = emsim.load_scene(scene_name, settings)
    steps, durations_s = None, []
    for frequency_count in (1, 0, 1, 7):  # the first run compiles the kernels and sets the step count
        frequencies_ghz = np.linspace(*scene.frequencies.to_hz()[[0, -1]] / 1e9, frequency_count + 2)[1:-1]
        layout = expand_scene(
            scene.replace(fields={"frequencies_ghz": frequencies_ghz, "sar": True} if frequency_count else None)
        ).layout
        start_s = time.perf_counter()
        model = discretise_layout(layout, 2)
        steps = (
            TissueFields(model, 2, ignore_progress, steps).run if frequency_count else solve_model(model, 2, steps)
        ).step_counts
        durations_s.append(time.perf_counter() - start_s)
    single_overhead_percent, band_overhead_percent = (
        100 * (duration_s / durations_s[1] - 1) for duration_s in durations_s[2:]
    )
    overheads = f"one frequency adds {single_overhead_percent:.0f} %, and seven add {band_overhead_percent:.0f} %"
    print(f"{scene_name}: {durations_s[1]:.1f} s; {overheads}", flush=True)


if __name__ == "__main__":
    benchmark_averaging()
    benchmark_field_recording("dipole-on-block", {})
    arc = {"kind": "arc", "count": 1, "standoff_mm": 8, "antenna": {"length_mm": 60}}
    benchmark_field_recording("breast-scattered", {"array": arc, "accuracy": "draft"})
