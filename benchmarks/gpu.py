"""Checks the GPU against the CPU, and then times it beside gprMax. Arguments: any of check, stepping and slices.

The exit status is 1 if the devices disagree.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from fdtd_stepping import build_sphere_scene, time_emsim, time_gprmax
from peers import EMSIM, format_toml, run_command

import emsim
from emsim.core.devices import list_gpus
from emsim.workflows.verify import ROUNDING_TOLERANCE

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import scenes

ANTENNAS = ("dipole", "patch", "patch-line-fed", "monopole", "xets-air", "metasurface-cell", "octagram-curved")
FIELDS = {"frequencies_ghz": [2.45], "min_mm": [-15, -25, -35], "max_mm": [25, 25, 35], "step_mm": 2}
STEPS = 4096


def list_validation_scenes():
    for case in (scenes.create_medium_case, scenes.create_slab_case, scenes.create_sphere_case):
        for background in ("liquid", "muscle" if case is scenes.create_medium_case else "air"):
            for axis in "xz":
                yield f"{case.__name__}, {background}, {axis}", case(background, axis)[0]
    for name in (*ANTENNAS, "breast-slice"):
        yield name, emsim.load_scene(name)
    yield "dipole-on-block, with fields", emsim.load_scene("dipole-on-block", {"fields": FIELDS})


def compute_relative_difference(expected, actual):
    return float(np.nanmax(np.abs(expected - actual)) / (np.nanmax(np.abs(expected)) or 1))


def compare_devices(device):
    """Yield each case's name, the relative difference between the devices, and its tolerance."""
    for name, scene in list_validation_scenes():
        cpu, gpu = (emsim.simulate(scene, device=device_name) for device_name in ("cpu", device))
        # Rounding can change the step at which a run stops. The convergence estimates then add to the tolerance.
        has_different_stop = any(cpu.quality.get(key) != gpu.quality.get(key) for key in ("steps", "iterations"))
        tolerance = ROUNDING_TOLERANCE + has_different_stop * (cpu.quality["convergence"] + gpu.quality["convergence"])
        yield (
            name,
            max(
                [
                    compute_relative_difference(cpu.s, gpu.s),
                    *(compute_relative_difference(cpu.fields[key], gpu.fields[key]) for key in cpu.fields),
                ]
            ),
            tolerance,
        )
    cpu, gpu = (
        emsim.sar("dipole-on-block", accepted_mw=1, device=device_name).facts() for device_name in ("cpu", device)
    )
    for key in ("peak_1g_w_kg", "peak_10g_w_kg", "absorbed_w"):
        yield f"SAR: {key}", compute_relative_difference(cpu[key], gpu[key]), ROUNDING_TOLERANCE
    for name, count in (("tumour-maps", 200), ("ball-3d", 8)):
        with tempfile.TemporaryDirectory() as directory:
            emsim.generate(name, directory, count=count, device=device).close()
            yield (
                f"a dataset of {name}",
                emsim.verify(directory, device="cpu")["largest_difference"],
                ROUNDING_TOLERANCE,
            )


def check_devices(device="cuda"):
    failure_count = 0
    for name, difference, tolerance in compare_devices(device):
        failure_count += not difference <= tolerance
        print(f"{name:36} {difference:8.1e}  {'agrees' if difference <= tolerance else 'DIFFERS'}", flush=True)
    if failure_count:
        sys.exit(f"The devices disagree in {failure_count} cases.")


def time_stepping(device="cuda", sizes=(128, 256, 384), step_count=STEPS):
    with tempfile.TemporaryDirectory() as directory:  # fills the cache of compiled kernels
        time_emsim(72, 1, directory, device)
    print("cells  billion cells/s: emsim, gprMax, ratio   whole run, s: emsim, gprMax, ratio")
    for n in sizes:
        with tempfile.TemporaryDirectory() as directory:
            emsim_seconds = time_emsim(n, step_count, directory, device)[0]
            gprmax_seconds, setup_seconds, _ = time_gprmax(n, step_count, directory, device)
            tables = build_sphere_scene(n).model_dump(mode="json", exclude_none=True)
            tables["mesh"]["steps"] = step_count
            Path(directory, "scene.toml").write_text(
                "\n".join(f"{key}={format_toml(value)}" for key, value in tables.items())
            )
            command_result = run_command(
                [*EMSIM, "simulate", "scene.toml", "--device", device], directory, allowed_statuses=(0, 3)
            )
        rates = [n**3 * step_count / seconds / 1e9 for seconds in (emsim_seconds, gprmax_seconds)]
        gprmax_total_seconds = 2 * (gprmax_seconds + setup_seconds)  # gprMax needs a run for each port
        print(
            f"{n}³ {rates[0]:23.2f} {rates[1]:7.2f} {gprmax_seconds / emsim_seconds:6.1f}×"
            f" {command_result.seconds:20.1f} {gprmax_total_seconds:7.1f}"
            f" {gprmax_total_seconds / command_result.seconds:6.1f}×",
            flush=True,
        )


def time_slices(device="cuda", count=160_000):
    with tempfile.TemporaryDirectory() as directory:
        process = run_command([*EMSIM, "generate", "tumour-maps", "--count", str(count), "--device", device], directory)
    print(f"{count:,} slices took {process.seconds:.0f} s.")


if __name__ == "__main__":
    try:
        print(", ".join(gpu.name for gpu in list_gpus()))
    except emsim.EmsimError as error:
        sys.exit(str(error))
    parts = {"check": check_devices, "stepping": time_stepping, "slices": time_slices}
    for name in sys.argv[1:] or parts:
        parts[name]()
