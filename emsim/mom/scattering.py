"""The scattered field of one contrast between all probes, by the cheapest method that meets the tolerance."""

from dataclasses import dataclass

import numpy as np

from emsim.core.batching import Batcher
from emsim.core.constants import Complexes, Integers
from emsim.core.devices import Device
from emsim.mom.arrays import CPU_BACKEND, create_gpu_backend
from emsim.mom.krylov import Coupling, solve_couplings
from emsim.mom.system import Scatterer, SystemBatch
from emsim.mom.two_grid import solve_on_two_grids

_MAX_ITERATIONS = 20_000
_MAX_SINGLE_PRECISION_ITERATIONS = 25
_MAX_SINGLE_PRECISION_CONTRAST = 150  # ∫|χ| dA; a larger value needs too many iterations for complex64
_MAX_DIRECT_UNKNOWNS = 300


def solve_scattering(
    scatterer: Scatterer,
    receivers: Integers,
    transmitters: Integers,
    tolerance: float,
    device: Device = "cpu",
    batcher: Batcher | None = None,
    coarsening_factor: int = 1,
) -> Coupling:
    """Return the scattered Ez (receiver, transmitter). `receivers` and `transmitters` index `scatterer.probes`.

    A small system is solved by LU, and one with a `coarsening_factor` above 1 on two grids. Otherwise, or if that
    fails, the iteration runs in complex64 where that may meet `tolerance`, and in complex128 if it does not.
    """

    def solve_iteratively(dtype: type[np.complexfloating], max_iterations: int) -> Coupling:
        solver = _IterativeSolver(
            tuple(receivers.tolist()), tuple(transmitters.tolist()), tolerance, dtype, max_iterations, device
        )
        return batcher.submit_request(solver, scatterer) if batcher else solver([scatterer])[0]

    if (unknown_count := int(np.count_nonzero(scatterer.contrast))) <= _MAX_DIRECT_UNKNOWNS:
        system = SystemBatch([scatterer], np.complex128)
        excitations = system.compute_excitations()[0]
        matrix = system.apply_matrix(np.eye(unknown_count, dtype=complex)[None])[0]
        currents = np.linalg.solve(matrix, excitations[transmitters].T)
        relative_residual = np.abs(matrix @ currents - excitations[transmitters].T).max() / (
            np.abs(excitations).max() or 1
        )
        return Coupling(excitations[receivers] @ currents, float(relative_residual), 0)
    if coarsening_factor > 1:
        coupling = solve_on_two_grids(scatterer, receivers, transmitters, tolerance, coarsening_factor)
        if coupling.error <= tolerance:
            return coupling
    if (
        tolerance >= 1e-6
        and np.abs(scatterer.contrast).sum() * scatterer.pixel_size**2 < _MAX_SINGLE_PRECISION_CONTRAST
    ):
        coupling = solve_iteratively(np.complex64, _MAX_SINGLE_PRECISION_ITERATIONS)
        if coupling.error <= tolerance:
            return coupling
    return solve_iteratively(np.complex128, _MAX_ITERATIONS)


def solve_currents(scatterer: Scatterer, tolerance: float) -> Complexes:
    """Return the contrast sources D A⁻¹ b as (probe, pixel), on the pixels with nonzero contrast, in C order."""
    system, indices = SystemBatch([scatterer], np.complex128), np.arange(len(scatterer.probes))
    excitations = system.compute_excitations()
    if (unknown_count := excitations.shape[2]) <= _MAX_DIRECT_UNKNOWNS:
        matrix = system.apply_matrix(np.eye(unknown_count, dtype=complex)[None])[0]
        return np.asarray(np.linalg.solve(matrix, excitations[0].T).T * system.root_contrast[0])
    # Unlike S, the field is only first-order accurate in the residual.
    (coupling,) = solve_couplings(
        system.apply_matrix, excitations, indices, indices, tolerance / 100, _MAX_ITERATIONS, returns_solutions=True
    )
    return np.asarray(coupling.solutions * system.root_contrast[0])


@dataclass(frozen=True)
class _IterativeSolver:
    """The iterative solver with its parameters. Scatterers are batched together if these are equal."""

    receivers: tuple[int, ...]
    transmitters: tuple[int, ...]
    tolerance: float
    dtype: type[np.complexfloating]
    max_iterations: int
    device: Device

    def __call__(self, scatterers: list[Scatterer]) -> list[Coupling]:
        backend = create_gpu_backend() if self.device == "cuda" else CPU_BACKEND
        systems = SystemBatch(scatterers, self.dtype, backend)
        probe_indices = np.array(self.receivers), np.array(self.transmitters)
        return solve_couplings(
            systems.apply_matrix,
            systems.compute_excitations(),
            *probe_indices,
            self.tolerance,
            self.max_iterations,
            backend,
        )
