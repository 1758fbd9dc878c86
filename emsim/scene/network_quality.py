"""Passivity and reciprocity metrics of a scattering matrix S, with the axes (frequency, receiver, transmitter)."""

import numpy as np

from emsim.core.constants import Complexes


def compute_reciprocity_error(s: Complexes, reciprocal_block: Complexes | None = None) -> float:
    """Return max |B - Bᵀ| / max |S| over all frequencies, or 0 if B is empty or S is zero.

    B is `reciprocal_block`: the entries of S between the probes that both transmit and receive, in the same order
    on both axes. By default it is all of S.
    """
    block = s if reciprocal_block is None else reciprocal_block
    return float(np.abs(block - block.swapaxes(1, 2)).max(initial=0) / (np.abs(s).max() or 1))


def compute_network_quality(s: Complexes) -> dict[str, float]:
    """Return the quality metrics of a square S. "passivity" is its largest singular value, at most 1 if passive."""
    return {"passivity": float(np.linalg.matrix_norm(s, ord=2).max()), "reciprocity": compute_reciprocity_error(s)}
