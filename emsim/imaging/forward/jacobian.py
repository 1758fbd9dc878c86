"""The Jacobian of S with respect to the real maps, for a batch of samples."""

from dataclasses import dataclass
from math import prod

import numpy as np
from scipy.sparse.linalg import LinearOperator

from emsim.core.constants import Array, Complexes, Floats
from emsim.imaging.forward.linearisation import Linearisation


@dataclass(frozen=True, eq=False)
class MapJacobian:
    """Applies the chain rule for ε = ε′ - jσ/(ωε0), the complex permittivity of the maps ε′ and σ (S/m)."""

    s: Complexes
    """(*batch, view, frequency, receiver, transmitter)"""
    linearisations: list[Linearisation]
    """One for each sample of the flattened batch."""
    map_shape: tuple[int, ...]
    loss_factors: Floats
    """1/(ωε0) in m/S, as (frequency, 1, 1) in 2D and with one more axis in 3D."""
    has_frequency_axis: bool

    def apply(self, permittivity_change: Array, conductivity_change: Array) -> Complexes:
        """Return δS for changes of the maps."""
        s_change = np.empty_like(self.s)
        for linearisation, sample_change, real_change, sample_conductivity_change in zip(
            self.linearisations,
            s_change.reshape(-1, *self.s.shape[-4:]),
            self._split_samples(permittivity_change),
            self._split_samples(conductivity_change),
            strict=True,
        ):
            sample_change[:] = linearisation.apply_to_parts(
                *np.broadcast_arrays(real_change, -self.loss_factors * sample_conductivity_change)
            )
        return s_change

    def apply_transpose(self, weights: Complexes) -> Complexes:
        """Return the derivatives of Σ weights·S, as (permittivity or conductivity, *map_shape)."""
        derivatives = np.empty((2, *self.map_shape), self.s.dtype)
        for linearisation, sample_weights, *outputs in zip(
            self.linearisations,
            weights.reshape(-1, *self.s.shape[-4:]),
            *map(self._split_samples, derivatives),
            strict=True,
        ):
            parts = linearisation.apply_transpose(sample_weights)
            parts[1] *= -self.loss_factors
            for output, part in zip(outputs, parts, strict=True):
                output[:] = part if self.has_frequency_axis else part.sum(axis=0)
        return derivatives

    def _split_samples(self, maps: Array) -> Array:
        """Return a view (sample, frequency or 1, *grid)."""
        frequency_count = len(self.loss_factors) if self.has_frequency_axis else 1
        return maps.reshape(-1, frequency_count, *self.map_shape[1 - self.loss_factors.ndim :])

    def build_operator(self) -> LinearOperator:
        """Return the complex operator from the two flattened maps, one after the other, to the flattened S."""
        return LinearOperator(
            (self.s.size, 2 * prod(self.map_shape)),
            matvec=lambda changes: self.apply(*np.asarray(changes).reshape(2, *self.map_shape)).ravel(),
            rmatvec=lambda residual: self.apply_transpose(np.asarray(residual).conj()).conj().ravel(),
            dtype=self.s.dtype,
        )
