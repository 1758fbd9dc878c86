"""Inverts a slice by eispy2d's subspace-based optimisation. benchmarks/inversion.py runs it in another environment.

Arguments: the .npz file of the problem, the .npz file for the result, and the number of iterations.
eispy2d 1.0.17 is adapted in three ways: it gets line sources, a Green's function with the singular term in the right
cell, and `np.trapz`.
"""

import sys
import time

import numpy as np
from scipy.special import hankel2, jv

np.trapz = np.trapezoid  # noqa: NPY201

from eispy2d.core import configuration, inputdata  # noqa: E402
from eispy2d.discretization.richmond import Richmond  # noqa: E402
from eispy2d.solvers.forward import fftproduct, mom_cg_fft  # noqa: E402
from eispy2d.solvers.inverse import som  # noqa: E402
from eispy2d.utils.stopcriteria import StopCriteria  # noqa: E402

SUBSPACE_SIZE = 10


def compute_line_source_fields(_, resolution, setup):
    x, y = configuration.get_coordinates_ddomain(configuration=setup, resolution=resolution)
    source_x, source_y = configuration.get_coordinates_sdomain(setup.Ro, setup.NS)
    return hankel2(0, setup.kb * np.hypot(x.reshape(-1, 1) - source_x, y.reshape(-1, 1) - source_y))


def compute_green_function(grid):
    """Richmond's integrals of the Green's function over discs that have the cells' area."""
    count, wavenumber = grid.elements[0], grid.configuration.kb
    cell_m = grid.configuration.Lx / count
    offsets_m, argument = np.arange(1 - count, count) * cell_m, wavenumber * cell_m / np.sqrt(np.pi)
    distances_m = np.maximum(np.hypot(offsets_m[:, None], offsets_m), cell_m)
    values = jv(1, argument) * hankel2(0, wavenumber * distances_m)
    values[count - 1, count - 1] = hankel2(1, argument) - 2j / (np.pi * argument)
    return -0.5j * np.pi * argument * values


def invert_slice(problem, iteration_count):
    setup = configuration.Configuration(
        name="ring",
        number_measurements=len(problem["s"]),
        number_sources=len(problem["s"]),
        observation_radius=float(problem["radius_m"]),
        frequency=float(problem["frequency_hz"]),
        background_permittivity=float(problem["background"]),
        image_size=[float(problem["width_m"])] * 2,
        wavelength_unit=False,
    )
    shape, stop = (int(problem["count"]),) * 2, StopCriteria(max_iterations=iteration_count)
    data = inputdata.InputData("slice", setup, shape, scattered_field=problem["s"].astype(complex), indicators=[])
    solver = som.SubspaceBasedOptimizationMethod(stop, cutoff_index=SUBSPACE_SIZE)
    return solver.solve(data, Richmond(setup, shape, state=False), print_info=False)


if __name__ == "__main__":
    mom_cg_fft.MoM_CG_FFT.incident_field, fftproduct.green = compute_line_source_fields, compute_green_function
    problem_path, result_path, iteration_count = sys.argv[1:]
    problem = dict(np.load(problem_path))
    invert_slice(problem, 2)  # compiles its kernels
    start_seconds = time.process_time()
    result = invert_slice(problem, int(iteration_count))
    seconds = time.process_time() - start_seconds
    np.savez(
        result_path, permittivity=result.rel_permittivity.T, conductivity_s_m=result.conductivity.T, seconds=seconds
    )
