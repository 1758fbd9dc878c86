"""The 2D solver beside SciPy's BiCGSTAB with FFTs, on one core and at equal error.

Both solve one linear system: a breast slice of 108 × 108 pixels, 30 antennas, 1 GHz. Errors are against its
dense solution. BiCGSTAB gets the loosest tolerance that comes within 1.5 times emsim's error, and is not
charged for its incident fields or its kernel; emsim is.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy import fft
from scipy.sparse.linalg import LinearOperator, bicgstab
from scipy.special import hankel2
from threadpoolctl import threadpool_limits

import emsim
from emsim.mom.green import SELF_DISTANCE
from emsim.mom.pixels import build_pixel_lattice
from emsim.mom.scattering import solve_scattering
from emsim.mom.solver import compute_pixel_contrast
from emsim.mom.system import Scatterer
from emsim.simulation.expansion import expand_scene

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.dense_solver import solve_dense_scattering

PIXELS, PIXEL_MM = 108, 150 / 108


def measure_min_seconds(function, repeat_count):
    durations_s = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        value = function()
        durations_s.append(time.perf_counter() - start_time)
    return min(durations_s), value


def build_slice_system(sample):
    layout = expand_scene(emsim.load_scene("tumour-maps", {"mesh.cell_mm": PIXEL_MM}, sample)).layout
    pixels, coordinates_mm = build_pixel_lattice(layout), (np.arange(PIXELS) + 0.5 - PIXELS / 2) * PIXEL_MM
    i, j = (np.abs(coordinates_mm - first).argmin() for first in (pixels.x_mm[0], pixels.y_mm[0]))
    contrast = np.zeros((PIXELS, PIXELS), complex)
    contrast[i : i + len(pixels.x_mm), j : j + len(pixels.y_mm)] = compute_pixel_contrast(
        layout.compute_permittivities(1e9), pixels, 1e9
    )
    wavenumber = layout.materials[layout.background].compute_wavenumber(1e9) * 1e-3
    return contrast, coordinates_mm, wavenumber, layout.probes.get_transmitter_positions_mm()


def create_bicgstab_solver(contrast, coordinates_mm, wavenumber, probes):
    offsets = np.abs(fft.fftfreq(2 * PIXELS, 1 / (2 * PIXELS)))
    distances = np.maximum(np.hypot(offsets[:, None], offsets), SELF_DISTANCE) * PIXEL_MM
    spectrum = fft.fft2(hankel2(0, wavenumber * distances))
    strength = contrast * PIXEL_MM**2 / 4j
    incident = np.array(
        [hankel2(0, wavenumber * np.hypot(coordinates_mm[:, None] - x, coordinates_mm - y)).ravel() for x, y in probes]
    )

    def apply_operator(field):
        source_spectrum = fft.fft2(strength * field.reshape(PIXELS, PIXELS), spectrum.shape)
        return field - fft.ifft2(spectrum * source_spectrum)[:PIXELS, :PIXELS].ravel()

    operator = LinearOperator((PIXELS**2,) * 2, apply_operator, dtype=complex)

    def solve_system(tolerance):
        fields = np.array([bicgstab(operator, field, field, rtol=tolerance)[0] for field in incident])
        return (incident * strength.ravel()) @ fields.T

    return solve_system


def compare_solvers(sample, target_errors):
    contrast, coordinates_mm, wavenumber, probes = build_slice_system(sample)
    exact = solve_dense_scattering(contrast, coordinates_mm, coordinates_mm, wavenumber, probes, probes)
    probe_indices = np.arange(len(probes))
    solve_with_bicgstab = create_bicgstab_solver(contrast, coordinates_mm, wavenumber, probes)

    def compute_error(matrix):
        return np.linalg.norm(matrix - exact) / np.linalg.norm(exact)

    for target_error in target_errors:
        with threadpool_limits(1):
            emsim_seconds, solution = measure_min_seconds(
                partial(
                    solve_scattering,
                    Scatterer(contrast, coordinates_mm, coordinates_mm, wavenumber, probes),
                    probe_indices,
                    probe_indices,
                    target_error,
                ),
                5,
            )
            tolerance = 16 * compute_error(solution.matrix)
            while compute_error(solve_with_bicgstab(tolerance)) > 1.5 * compute_error(solution.matrix):
                tolerance /= 2
            bicgstab_seconds, matrix = measure_min_seconds(partial(solve_with_bicgstab, tolerance), 2)
        print(
            f"{sample % 4 + 1:5}  {np.count_nonzero(contrast):8}  {target_error:5.0e}"
            f"  {bicgstab_seconds * 1e3:7.0f} ms {compute_error(matrix):.0e}"
            f"  {emsim_seconds * 1e3:5.1f} ms {compute_error(solution.matrix):.0e}"
            f"  {bicgstab_seconds / emsim_seconds:5.1f}×",
            flush=True,
        )
        yield bicgstab_seconds, emsim_seconds


if __name__ == "__main__":
    GOALS = (1e-3, 1e-6)  # the errors that emsim is asked for; the second is its default
    print("class  unknowns  asked  BiCGSTAB          emsim           ratio")
    totals = np.sum([list(compare_solvers(sample, GOALS)) for sample in range(8)], axis=0)
    for goal, (bicgstab_seconds, emsim_seconds) in zip(GOALS, totals, strict=True):
        print(f"Asked for {goal:.0e}, emsim is {bicgstab_seconds / emsim_seconds:.1f}× BiCGSTAB over the four classes")
