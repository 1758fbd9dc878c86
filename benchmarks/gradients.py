"""The cost and the accuracy of the forward model's gradient, in CPU time on one core.

2D: a Wisconsin slice of 108 × 108 pixels with 30 antennas at 1 GHz, beside deepinv. The errors are against a lattice
of three pixels along each side of a voxel, in double precision. DEEPINV_PYTHON names an interpreter that has deepinv.
3D: the cost of S with its gradient over that of S alone, and the gradient's error against central differences.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peers import run_command
from scipy.io import loadmat

import emsim
from emsim.core.constants import EPSILON_0

REFERENCE_DATA = Path(os.environ.get("EMSIM_REFERENCE_DATA", Path(__file__).parents[2] / "shared/data"))
DEEPINV_PYTHON = Path(os.environ.get("DEEPINV_PYTHON", Path(__file__).parents[1] / ".peers/bin/python"))
PIXEL_COUNT, SIZE_MM, BACKGROUND_PERMITTIVITY = 108, 150, 10
SLICE_SCENE = emsim.Scene(
    solver="mom",
    background="liquid",
    materials={"liquid": {"permittivity": BACKGROUND_PERMITTIVITY}},
    frequencies={"values_ghz": [1]},
    probes={"count": 30, "radius_mm": 120},
)


def measure_min_seconds(function, repeat_count):
    durations_s = []
    for _ in range(repeat_count):
        start_time_s = time.process_time()
        value = function()
        durations_s.append(time.process_time() - start_time_s)
    return min(durations_s), value


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def solve_with_gradient(model, maps, target):
    """Return S, and the gradient of |S - target|² with respect to both maps."""
    tensor = torch.tensor(maps, requires_grad=True)
    s = model(*tensor)
    (s - torch.tensor(target)).abs().square().sum().backward()
    return s.detach().numpy(), tensor.grad.numpy()


def run_deepinv(maps, target, repeat_count):
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        np.savez(
            input_path,
            permittivity=maps[0],
            conductivity_s_m=maps[1],
            target=target[0, 0],
            size_m=SIZE_MM / 1e3,
            background=BACKGROUND_PERMITTIVITY,
            wavenumber_per_m=SLICE_SCENE.materials["liquid"].compute_wavenumber(1e9),
            loss_factor=1 / (2 * np.pi * 1e9 * EPSILON_0),
            probes_m=SLICE_SCENE.probes.get_transmitter_positions_mm() / 1e3,
        )
        script_path = Path(__file__).with_name("deepinv_peer.py")
        run_command([DEEPINV_PYTHON, script_path, input_path, output_path, str(repeat_count)], threads=1)
        with np.load(output_path) as output:
            return float(output["seconds"]), (output["s"], output["gradient"])


def compare_slice(name, repeat_count):
    file = loadmat(REFERENCE_DATA / "wisconsin_slices" / f"{name}.mat")
    indices = ((np.arange(PIXEL_COUNT) + 0.5) * len(file["sigma"]) / PIXEL_COUNT).astype(int)
    maps = np.array([file[key][np.ix_(indices, indices)] for key in ("epsilon_r", "sigma")])
    model, fine_model = (
        emsim.ForwardModel(SLICE_SCENE.replace(mesh=mesh), maps.shape[1:], SIZE_MM / PIXEL_COUNT, threads=1)
        for mesh in ({}, {"refinement": 3})
    )
    target = model(*maps.swapaxes(1, 2))  # another breast, so that the residual is a typical one
    expected_s, expected_gradient = solve_with_gradient(fine_model, maps, target)
    results = {
        f"emsim, {np.dtype(dtype).name}": measure_min_seconds(
            partial(solve_with_gradient, model, maps.astype(dtype), target), 3 * repeat_count
        )
        for dtype in (np.float32, np.float64)
    }
    if DEEPINV_PYTHON.exists():
        results["deepinv"] = run_deepinv(maps, target, repeat_count)
    for label, (seconds, (s, gradient)) in results.items():
        gradient_error = max(map(compute_relative_error, gradient, expected_gradient))
        speedup = f", {results['deepinv'][0] / seconds:.1f} times deepinv's speed" if "deepinv" in results else ""
        print(
            f"{name}, {label}: {seconds:.3f} s{speedup}; "
            f"error of S {compute_relative_error(s, expected_s):.1e}, of the gradient {gradient_error:.1e}"
        )


def measure_3d_cost(port_count, frequency_count, voxel_count):
    scene = emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        background="liquid",
        materials={"liquid": {"permittivity": 8, "poles": [{"delta": 12, "tau_ps": 50}], "conductivity_s_m": 0.2}},
        frequencies={"start_ghz": 1, "stop_ghz": 2, "count": frequency_count},
        array={
            "antenna": {"kind": "dipole", "length_mm": 24, "radius_mm": 1, "gap_mm": 4},
            "count": port_count,
            "radius_mm": 1.5 * voxel_count + 10,
            "center_mm": (0, 0, 0),
        },
    )
    model = emsim.ForwardModel(scene, (voxel_count,) * 3, 2.5, max_permittivity=60, threads=1)
    rng, scales = np.random.default_rng(0), np.reshape([50, 1.5], (2, 1, 1, 1))
    maps = (rng.uniform(0.1, 1, (2, *model.grid_shape)) * scales).astype(np.float32)
    target = model(20, 0.5)  # also loads the kernels
    s_seconds, _ = measure_min_seconds(partial(model, *maps), 1)
    seconds, (_, gradient) = measure_min_seconds(partial(solve_with_gradient, model, maps, target), 1)
    change = np.sign(gradient) * rng.uniform(0, 0.01, maps.shape) * scales
    upper, lower = (np.linalg.norm(model(*(maps + sign * change)) - target) ** 2 for sign in (1, -1))
    print(
        f"3D, {voxel_count}³ voxels, {port_count} dipoles, {frequency_count} frequencies: S takes {s_seconds:.2f} s, "
        f"and {seconds / s_seconds:.2f} times that with its gradient, "
        f"whose error is {compute_relative_error(np.vdot(gradient, change), (upper - lower) / 2):.1e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one slice, and a small 3D grid")
    parser.add_argument("--only", choices=["2d", "3d"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.only != "3d":
        for slice_name in ["class_2_1_2"] if arguments.quick else [f"class_{number}_1_4" for number in (1, 2, 3, 4)]:
            compare_slice(slice_name, 2 if arguments.quick else 3)
    if arguments.only != "2d":
        for sizes in [(2, 101, 14)] if arguments.quick else [(4, 3, 24), (4, 101, 24), (16, 11, 24)]:
            measure_3d_cost(*sizes)
