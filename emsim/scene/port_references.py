"""The reference impedances of S, as the arrays of a result's `geometry` give them."""

from collections.abc import Mapping

import numpy as np

from emsim.core.constants import Array, Complexes

SPECTRUM_KEY = "reference_spectrum_ohm"
"""The complex reference (frequency, port). It exists only in a scene with a wave port or a complex reference."""
IS_MODE_KEY = "reference_is_mode"
"""For each port, true if S is of its mode's travelling waves, and false if it is of power waves."""


def compute_input_impedances(reflections: Complexes, geometry: Mapping[str, Array]) -> Complexes:
    """Return the impedance in Ω that each of the `reflections` (frequency, port) corresponds to.

    It is (Z* + Z·S) / (1 - S) for power waves with the reference Z, and Z·(1 + S) / (1 - S) for travelling waves.
    """
    references_ohm = geometry.get(SPECTRUM_KEY, geometry["reference_impedance_ohm"])
    matched_ohm = np.where(geometry.get(IS_MODE_KEY, False), references_ohm, references_ohm.conj())
    return np.asarray((matched_ohm + references_ohm * reflections) / (1 - reflections))


def convert_to_real_references(s: Complexes, geometry: Mapping[str, Array]) -> Complexes:
    """Return `s` (frequency, port, port) with each complex power-wave reference replaced by its real part.

    A Touchstone file needs that. Ports that are referred to their mode stay so.
    """
    if SPECTRUM_KEY not in geometry:
        return s
    references_ohm = geometry[SPECTRUM_KEY]
    # Without the reactance X, both power waves fall by jX·I / (2√R), where I = (a - b) / √R.
    factors = np.where(geometry[IS_MODE_KEY], 0, 0.5j * references_ohm.imag / references_ohm.real)
    identity = np.eye(s.shape[-1])
    changes = factors[:, :, None] * (identity - s)
    return np.asarray((s - changes) @ np.linalg.inv(identity - changes))
