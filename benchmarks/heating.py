"""Measures the errors of the temperature rise, and its share of the time of a SAR run on a patient's breast."""

import argparse
import os
import time
from pathlib import Path

import numpy as np

import emsim
from emsim.verification import exact
from emsim.verification.heated_bodies import HeatedSphere

PATIENT_PATH = Path(os.environ.get("EMSIM_REFERENCE_DATA", "../shared/data")) / "breast_lisbon/Exam_13"
DEPTHS_M = np.linspace(0, 0.05, 5001)


def measure_sphere_convergence(seeds, cells_mm):
    for shell_count in (1, 2):
        spheres = [HeatedSphere.draw(seed, shell_count) for seed in seeds]
        errors = np.abs([[sphere.measure_errors(cell_mm) for cell_mm in cells_mm] for sphere in spheres]).mean(axis=0)
        for name, column in zip(("peak", "RMS"), errors.T, strict=True):
            print(
                f"{shell_count} shell(s), mean {name} error at {cells_mm} mm: {np.round(100 * column, 3)} %;"
                f" orders {np.round(-np.diff(np.log2(column)), 1)}",
                flush=True,
            )


def measure_half_space(name, frequency_ghz, duration_s=60):
    """Compare a whole assessment, which includes the error of the field solve, with the exact solutions."""
    scene = emsim.Scene(
        solver="fdtd",
        frequencies={"values_ghz": [frequency_ghz]},
        plane_wave={"direction": "-z", "polarisation": "x"},
        symmetry={"x": "electric", "y": "magnetic"},
        objects=[
            emsim.Box(material=name, min_mm=(-5, -5, -20), max_mm=(5, 5, 0), unbounded=("-x", "+x", "-y", "+y", "-z"))
        ],
    )
    result = emsim.sar(scene, incident_w_m2=1, temperature=True, heating_duration_s=duration_s, second_mesh=False)
    material = emsim.MATERIALS[name]
    refractive_index = np.sqrt(material.compute_permittivity(frequency_ghz * 1e9))
    transmittance = 1 - abs((1 - refractive_index) / (1 + refractive_index)) ** 2
    decay_m = -0.5 / material.compute_wavenumber(frequency_ghz * 1e9).imag

    def compute_rises(rate_hz):
        perfusion_w_m3k = material.perfusion_w_m3k + material.density_kg_m3 * material.heat_capacity_j_kgk * rate_hz
        return transmittance * exact.compute_half_space_rise(
            DEPTHS_M, decay_m, material.thermal_conductivity_w_mk, perfusion_w_m3k, 10
        )

    steady_error = result.temperature.peak_c / compute_rises(0).max() - 1
    step_error = result.temperature_history.peak_c / exact.compute_step_response(compute_rises, duration_s).max() - 1
    print(
        f"{name}, {frequency_ghz} GHz: steady {steady_error:+.2%}, after {duration_s} s {step_error:+.2%}", flush=True
    )


def measure_time_ratio(accuracy, **conditions):
    """One antenna at one frequency is the cheapest SAR run, so the share of the temperature is largest."""
    scene = emsim.Scene(
        solver="fdtd",
        accuracy=accuracy,
        frequencies={"values_ghz": [2.45]},
        phantom={"kind": "lisbon-breast", "side": "left", "path": str(PATIENT_PATH)},
        array={"kind": "arc", "count": 1, "standoff_mm": 8, "antenna": {"kind": "dipole", "length_mm": 54}},
    )
    durations_s = []
    for temperature in (True, False, True):  # the first run compiles the kernels and fills the caches
        start_s = time.perf_counter()
        emsim.sar(scene, temperature=temperature, **conditions)
        durations_s.append(time.perf_counter() - start_s)
    _, sar_s, total_s = durations_s
    print(f"A patient, {accuracy}, {conditions}: {sar_s:.1f} s; temperature adds {total_s / sar_s - 1:.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    is_quick = parser.parse_args().quick
    measure_sphere_convergence(range(1000, 1010), [4, 2, 1] if is_quick else [4, 2, 1, 0.5])
    for case in [("skin", 2.45), ("muscle", 0.9), ("fat", 5.8), ("skin", 10)][: 2 if is_quick else None]:
        measure_half_space(*case)
    measure_time_ratio("draft", second_mesh=False)
    if not is_quick:
        measure_time_ratio("normal")
