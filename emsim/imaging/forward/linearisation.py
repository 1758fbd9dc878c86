"""S and its derivatives at one pair of maps, from the fields of the antennas.

By reciprocity, the adjoint field of receiver r is the field F_r that it radiates as a transmitter. A change δt of the
complex relative permittivity t that the solver gives each voxel then changes S by

    δS_rt = Σ_n F_r[n]·F_t[n]·(P δt)[n]

where n is a sample of the solver's mesh, and the sparse matrix P projects the voxels onto those samples. The fields
and P contain all constant factors. docs/theory/gradients.md derives this for both solvers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from emsim.core.constants import Array, Complexes, Integers


@dataclass(frozen=True, eq=False)
class JacobianBlock:
    """The factors of the Jacobian at one view and one frequency. Its maps are flat."""

    receiver_fields: Complexes
    """(receiver, sample)"""
    transmitter_fields: Complexes
    """(transmitter, sample)"""
    projection: Any
    """P, a real sparse matrix (sample, voxel)."""
    component_starts: tuple[int, ...] = (0,)
    """The first sample of each component of the field."""
    real_derivative: Complexes | complex = 1
    """∂t/∂(Re ε) in each voxel, where ε is the complex permittivity of the maps."""
    imaginary_derivative: Complexes | complex = 1j
    """∂t/∂(Im ε). The 3D solver corrects ε for numerical dispersion, so this is not exactly j·∂t/∂(Re ε) there."""

    def apply(self, real_change: Array, imaginary_change: Array) -> Complexes:
        """Return δS (receiver, transmitter) for these changes of Re ε and Im ε."""
        change = self.real_derivative * real_change + self.imaginary_derivative * imaginary_change
        weights = multiply_real_matrix(self.projection, change).astype(self.transmitter_fields.dtype)
        return np.asarray(self.receiver_fields @ (self.transmitter_fields * weights).T)

    def apply_transpose(self, weights: Complexes) -> tuple[Complexes, Complexes]:
        """Return the derivatives of Σ weights·S with respect to Re ε and Im ε."""
        combined_fields = weights.T.astype(self.receiver_fields.dtype) @ self.receiver_fields
        combined_fields *= self.transmitter_fields
        derivative = multiply_real_matrix(self.projection.T, combined_fields.sum(axis=0))
        return derivative * self.real_derivative, derivative * self.imaginary_derivative

    @property
    def complex_derivative(self) -> Array | complex:
        """The Wirtinger derivative ∂t/∂ε."""
        return (self.real_derivative - 1j * self.imaginary_derivative) / 2


def multiply_real_matrix(matrix: Any, values: Array) -> Complexes:
    """Return `matrix` @ `values`, without the conversion of the real sparse `matrix` to complex numbers."""
    pairs = np.ascontiguousarray(values, np.result_type(matrix.dtype, np.complex64)).view(matrix.dtype)
    product = matrix @ pairs.reshape(len(values), -1)
    return np.asarray(product.view(np.result_type(matrix.dtype, np.complex64)).reshape(-1, *values.shape[1:]))


@dataclass(frozen=True, eq=False)
class Linearisation:
    """S and its Jacobian J with respect to the complex relative permittivity ε of each voxel at each frequency."""

    s: Complexes
    """(view, frequency, receiver, transmitter)"""
    blocks: list[list[JacobianBlock]]
    """Indexed by view and frequency."""
    grid_shape: tuple[int, ...]

    def _list_blocks(self) -> Iterator[tuple[int, int, JacobianBlock]]:
        for view, view_blocks in enumerate(self.blocks):
            yield from ((view, frequency, block) for frequency, block in enumerate(view_blocks))

    def apply_to_parts(self, real_change: Array, imaginary_change: Array) -> Complexes:
        """Return δS for these changes (frequency, *grid) of Re ε and Im ε. It is linear in complex changes too."""
        s_change = np.empty_like(self.s)
        for view, frequency, block in self._list_blocks():
            s_change[view, frequency] = block.apply(real_change[frequency].ravel(), imaginary_change[frequency].ravel())
        return s_change

    def apply_transpose(self, weights: Complexes) -> Complexes:
        """Return the derivatives of Σ weights·S, as (Re ε or Im ε, frequency, *grid)."""
        derivatives = np.zeros((2, self.s.shape[1], *self.grid_shape), self.s.dtype)
        for view, frequency, block in self._list_blocks():
            derivatives[:, frequency] += np.reshape(
                block.apply_transpose(weights[view, frequency]), (2, *self.grid_shape)
            )
        return derivatives

    def apply(self, change: Complexes) -> Complexes:
        """Return J·change, for a change (frequency, *grid) of ε."""
        return self.apply_to_parts(change.real, change.imag)

    def apply_adjoint(self, residual: Complexes) -> Complexes:
        """Return Jᴴ·residual as (frequency, *grid). That is ∂L/∂(Re ε) + j·∂L/∂(Im ε), for δL = Re(residualᴴ δS)."""
        real_derivative, imaginary_derivative = self.apply_transpose(residual.conj()).real
        return np.asarray(real_derivative + 1j * imaginary_derivative)

    def compute_rows(self, view: int, frequency: int, receivers: Integers, transmitters: Integers) -> Complexes:
        """Return ∂S/∂ε as (pair, voxel), for the pairs that the two index arrays list."""
        block = self.blocks[view][frequency]
        rows = np.empty((len(receivers), block.projection.shape[1]), self.s.dtype)
        batch_size = 2**22 // block.projection.shape[0] + 1
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            products = block.receiver_fields[receivers[batch]] * block.transmitter_fields[transmitters[batch]]
            rows[batch] = multiply_real_matrix(block.projection.T, products.T).T * block.complex_derivative
        return rows

    def compute_voxel_fields(self, view: int, frequency: int) -> tuple[Complexes, Complexes]:
        """Return the mean fields F (antenna, component, voxel) of the receivers and of the transmitters.

        They are scaled so that ∂S_rt/∂ε ≈ Σ F_r·F_t over the components, to second order in the voxel size.
        """
        block = self.blocks[view][frequency]
        components = [slice(*limits) for limits in pairwise((*block.component_starts, block.projection.shape[0]))]

        def average_component(fields: Complexes, samples: slice) -> Complexes:
            projection = block.projection[samples]
            weights = projection.sum(axis=0)
            scales = np.sqrt(block.complex_derivative / np.where(weights > 0, weights, np.inf) + 0j)
            return np.asarray(multiply_real_matrix(projection.T, fields[:, samples].T).T * scales, self.s.dtype)

        def average_fields(fields: Complexes) -> Complexes:
            return np.stack([average_component(fields, samples) for samples in components], axis=1)

        receiver_fields = average_fields(block.receiver_fields)
        is_shared = block.transmitter_fields is block.receiver_fields
        return receiver_fields, receiver_fields if is_shared else average_fields(block.transmitter_fields)
