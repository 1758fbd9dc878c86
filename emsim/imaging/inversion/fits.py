"""The weighted residual of an image at one frequency, with its Jacobian."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.imaging.inversion.domain import Domain


@dataclass(frozen=True, eq=False)
class Fit:
    """r = w (S - S_measured), and J δε = w P_r (Σ F_r δε F_t) P_tᵀ, where the sum is over components and voxels.

    w are the weights of the antenna pairs, and F the total fields of the antennas that were solved for. The matrices P
    (antenna, solved antenna) interpolate from those to all antennas.
    """

    residual: Complexes
    """(view, receiver, transmitter), like `weights`."""
    weights: Floats
    receiver_fields: Complexes
    """(view, solved antenna, component, voxel), like `transmitter_fields`."""
    transmitter_fields: Complexes
    receiver_interpolation: Complexes
    transmitter_interpolation: Complexes

    @cached_property
    def misfit(self) -> float:
        return float(np.sum(np.abs(self.residual) ** 2))

    def apply_jacobian(self, change: Complexes) -> Complexes:
        """Return J δε, for the change of each voxel's complex permittivity."""
        return self.radiate_currents(self.transmitter_fields * change.astype(np.complex64))

    def apply_adjoint(self, residual: Complexes) -> Complexes:
        """Return Jᴴ `residual`."""
        products = self._combine_receiver_fields(residual)
        products *= self.transmitter_fields
        return np.asarray(products.sum(axis=(0, 1, 2)).conj())

    def radiate_currents(self, currents: Complexes) -> Complexes:
        """Return the weighted S of contrast sources, which have the axes of `transmitter_fields`."""
        s = _flatten_components(self.receiver_fields) @ _flatten_components(currents).mT
        return np.asarray(self.weights * (self.receiver_interpolation @ s @ self.transmitter_interpolation.T))

    def back_propagate(self, residual: Complexes) -> Complexes:
        """Apply the adjoint of `radiate_currents`."""
        return self._combine_receiver_fields(residual).conj()

    def _combine_receiver_fields(self, residual: Complexes) -> Complexes:
        factors = self.receiver_interpolation.T @ (self.weights * residual.conj()) @ self.transmitter_interpolation
        products = factors.mT.astype(np.complex64) @ _flatten_components(self.receiver_fields)
        return np.asarray(products.reshape(self.transmitter_fields.shape))

    def estimate_sensitivity(self) -> Floats:
        """Return the diagonal of Jᴴ J, without its cross terms between components or between solved antennas."""
        powers = (
            np.abs(self.receiver_interpolation.T) ** 2 @ self.weights**2 @ np.abs(self.transmitter_interpolation) ** 2
        )
        receiver_powers = powers.mT @ _flatten_components(np.abs(self.receiver_fields) ** 2)
        products = receiver_powers.reshape(self.transmitter_fields.shape) * np.abs(self.transmitter_fields) ** 2
        return np.asarray(products.sum(axis=(0, 1, 2)))


def _flatten_components(fields: Complexes) -> Complexes:
    return fields.reshape(*fields.shape[:2], -1)


class Problem(ABC):
    """Scattered fields, and the model that predicts them. Their weighted norm is 1 at each frequency."""

    background_fits: Sequence[Fit]
    """The fit of the background alone, at each frequency."""
    domain: Domain
    max_magnitude: float
    """The largest |ε| that the model resolves at the highest frequency."""

    @abstractmethod
    def fit_permittivity(self, permittivity: Complexes, frequency_indices: range) -> list[Fit]:
        """Return the fits of `permittivity` (frequency, voxel) from the first of `frequency_indices`.

        The list continues beyond the last index if that costs nothing.
        """


class BornProblem(Problem):
    """The first Born approximation of `problem`: S is linear in ε, with the fields of the background."""

    def __init__(self, problem: Problem, background: Complexes) -> None:
        self.background_fits, self._background = problem.background_fits, background

    def fit_permittivity(self, permittivity: Complexes, frequency_indices: range) -> list[Fit]:
        changes = permittivity - self._background[:, None]
        fits = [(self.background_fits[index], changes[index]) for index in frequency_indices]
        return [replace(fit, residual=fit.residual + fit.apply_jacobian(change)) for fit, change in fits]
