"""The scattered field on a fine lattice, with nearly all of the iteration on a coarse one.

The total field E is smooth, so the interpolation P from a coarse lattice represents it well, even where the contrast χ
has fine detail. The coarse system has the contrast Pᵀχ / m², for a coarsening factor m. Its interpolated solutions are
approximate solutions X of the fine system A X = B of `emsim.mom.system`. With the residual R_t = B_t - A X_t,

    S = B_rᵀ X_t + X_rᵀ R_t

has an error that is the product of the errors of the receivers' X_r and the transmitters' X_t. Each further cycle adds
A⁻¹ R_t ≈ R_t + D P E_c to X_t, where E_c is the coarse system's total field from the contrast sources Pᵀ D R_t. Only
the smaller set of probes needs these cycles, and S converges to that of the fine lattice.
"""

from dataclasses import replace

import numpy as np

from emsim.core.constants import Complexes, Floats, Integers, Mask
from emsim.mom.krylov import Coupling, solve_couplings
from emsim.mom.system import Scatterer, SystemBatch

_MIN_PIXEL_COUNT = 15_000  # a smaller lattice stays in cache, and its direct iteration is as fast
_MIN_PIXELS_PER_WAVELENGTH = 3.9
_MIN_PIXELS_ACROSS = 32
_STENCIL_SIZE = 6
_COARSE_TOLERANCE, _CORRECTION_TOLERANCE = 1e-5, 1e-3  # the squares of the relative errors of the coarse solutions
_MAX_COARSE_ITERATIONS = 2_000
_MAX_CYCLE_COUNT = 8
_MAX_CONTRACTION = 0.5  # of the residual in one cycle


def choose_coarsening_factor(lattice_shape: tuple[int, ...], pixels_per_wavelength: float) -> int:
    """Return the number of fine pixels along the side of a coarse one, or 1 if a coarse lattice would save nothing."""
    if np.prod(lattice_shape) < _MIN_PIXEL_COUNT:
        return 1
    return max(
        min(int(pixels_per_wavelength / _MIN_PIXELS_PER_WAVELENGTH), max(lattice_shape) // _MIN_PIXELS_ACROSS), 1
    )


def solve_on_two_grids(
    scatterer: Scatterer, receivers: Integers, transmitters: Integers, tolerance: float, factor: int
) -> Coupling:
    """Return the scattered Ez (receiver, transmitter). Its error exceeds `tolerance` if the cycles do not converge."""
    if len(receivers) < len(transmitters):
        coupling = solve_on_two_grids(scatterer, transmitters, receivers, tolerance, factor)
        return replace(coupling, matrix=coupling.matrix.T)
    grids = _GridPair(scatterer, factor)
    excitations = grids.fine.compute_excitations()[0]
    coarse_fields, iteration_count = grids.solve_coarse_fields(
        grids.coarse.compute_excitations(), receivers, transmitters, _COARSE_TOLERANCE
    )
    solutions, source_indices = grids.prolong_fields(coarse_fields[transmitters]), np.arange(len(transmitters))
    matrix, residual_norm, error = np.zeros((len(receivers), len(transmitters)), complex), np.inf, np.inf
    for cycle in range(_MAX_CYCLE_COUNT):
        residuals = excitations[transmitters] - grids.fine.apply_matrix(solutions[None])[0]
        currents = grids.restrict_currents(residuals)
        previous_matrix, matrix = matrix, (excitations @ solutions.T + coarse_fields @ currents.T)[receivers]
        previous_norm, residual_norm = residual_norm, float(np.linalg.norm(residuals))
        if cycle:
            contraction = residual_norm / previous_norm
            change = float(np.linalg.norm(matrix - previous_matrix) / np.linalg.norm(matrix))
            if not contraction <= _MAX_CONTRACTION:
                break
            error = change * contraction / (1 - contraction)  # the sum of all further changes
            if error <= tolerance:
                break
        coarse_excitations = grids.coarse.radiate_currents(currents[None]) * grids.coarse.root_contrast
        corrections, correction_iteration_count = grids.solve_coarse_fields(
            coarse_excitations, source_indices, source_indices, _CORRECTION_TOLERANCE
        )
        solutions += residuals + grids.prolong_fields(corrections)
        iteration_count += correction_iteration_count
    return Coupling(_symmetrise_shared_probes(matrix, receivers, transmitters), error, iteration_count)


def _symmetrise_shared_probes(matrix: Complexes, receivers: Integers, transmitters: Integers) -> Complexes:
    """Return `matrix` with S_pq and S_qp replaced by their mean, where it has both."""
    rows, columns = np.nonzero(receivers[:, None] == transmitters)
    block = matrix[np.ix_(rows, columns)]
    matrix[np.ix_(rows, columns)] = (block + block.T) / 2
    return matrix


class _GridPair:
    """The fine and the coarse system, and the transfers between their vectors (row, pixel)."""

    def __init__(self, scatterer: Scatterer, factor: int) -> None:
        (x, self._x_weights), (y, self._y_weights) = (
            build_interpolation(coordinates, factor) for coordinates in (scatterer.x, scatterer.y)
        )
        self._fine_mask = scatterer.contrast != 0
        contrast = self._x_weights.T @ scatterer.contrast @ self._y_weights / factor**2
        self._coarse_mask = contrast != 0
        self.fine = SystemBatch([scatterer], np.complex128)
        self.coarse = SystemBatch([replace(scatterer, contrast=contrast, x=x, y=y)], np.complex128)

    def solve_coarse_fields(
        self, excitations: Complexes, receivers: Integers, transmitters: Integers, tolerance: float
    ) -> tuple[Complexes, int]:
        """Return the total field E = D⁻¹ A⁻¹ b on the coarse pixels for each excitation b, and the iteration count."""
        (coupling,) = solve_couplings(
            self.coarse.apply_matrix,
            excitations,
            receivers,
            transmitters,
            tolerance,
            _MAX_COARSE_ITERATIONS,
            returns_solutions=True,
        )
        return coupling.solutions / self.coarse.root_contrast[0], coupling.iteration_count

    def prolong_fields(self, coarse_fields: Complexes) -> Complexes:
        """Return D P E for each row E."""
        fields = _transfer_rows(coarse_fields, self._coarse_mask, self._x_weights, self._y_weights, self._fine_mask)
        return np.asarray(fields * self.fine.root_contrast[0])

    def restrict_currents(self, vectors: Complexes) -> Complexes:
        """Return Pᵀ D u for each row u."""
        currents = vectors * self.fine.root_contrast[0]
        return _transfer_rows(currents, self._fine_mask, self._x_weights.T, self._y_weights.T, self._coarse_mask)


def _transfer_rows(
    rows: Complexes, source_mask: Mask, x_weights: Floats, y_weights: Floats, target_mask: Mask
) -> Complexes:
    """Apply the real, separable weights to the image of each row. Complex images are multiplied as pairs of reals."""
    image, results = np.zeros(source_mask.shape, complex), np.empty((len(rows), target_mask.sum()), complex)
    for row, result in zip(rows, results, strict=True):
        image[source_mask] = row
        transposed = np.ascontiguousarray((x_weights @ image.view(float)).view(complex).T)
        result[:] = (y_weights @ transposed.view(float)).view(complex).T[target_mask]
    return results


def build_interpolation(coordinates: Floats, factor: int) -> tuple[Floats, Floats]:
    """Return the coarse coordinates, and the Lagrange weights (fine, coarse) that interpolate from them."""
    first_nodes, offsets = np.divmod(np.arange(len(coordinates)), factor)
    nodes = np.arange(_STENCIL_SIZE) - (_STENCIL_SIZE // 2 - 1)
    # The fine pixels lie between the coarse ones, so that no weight is zero and the coarse contrast has no holes.
    positions = (offsets + 0.5) / factor
    weights = np.zeros((len(coordinates), first_nodes[-1] + _STENCIL_SIZE))
    np.put_along_axis(
        weights,
        first_nodes[:, None] + np.arange(_STENCIL_SIZE),
        np.vander(positions, _STENCIL_SIZE) @ np.linalg.inv(np.vander(nodes)),
        axis=1,
    )
    pixel_size = coordinates[1] - coordinates[0]
    return coordinates[0] + pixel_size * (factor * (np.arange(weights.shape[1]) + nodes[0]) - 0.5), weights
