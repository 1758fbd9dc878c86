"""Penalties on the unknowns, each as a quadratic form xᵀ L x that is rebuilt from the current image."""

from functools import reduce

import numpy as np
from scipy import sparse

from emsim.core.constants import Floats, Mask

REGULARISERS = ("total-variation", "smoothness", "tikhonov")
_SMOOTHING_FRACTION = 0.1
"""Total variation is quadratic for gradients under this fraction of the typical one."""


class Regulariser:
    """A penalty on maps (k, voxel) over the voxels of `support`, outside which the maps are zero.

    With `is_outline`, the border of `support` is a known interface, and a jump across it costs nothing.
    """

    def __init__(self, name: str, support: Mask, is_outline: bool = False) -> None:
        padded_support = np.pad(support, 1)
        self._name, self._shape = name, padded_support.shape
        identities = [sparse.eye_array(count) for count in self._shape]
        differences = []
        for axis, count in enumerate(self._shape):
            factors = [*identities[:axis], sparse.eye_array(count, k=1) - identities[axis], *identities[axis + 1 :]]
            differences.append(reduce(sparse.kron, factors))
        gradient = sparse.csr_array(sparse.vstack(differences, "csc")[:, padded_support.ravel()])
        self._gradient = sparse.csr_array(gradient * (gradient.sum(axis=1) == 0)[:, None]) if is_outline else gradient

    def compute_total_variation(self, values: Floats) -> float:
        return float(np.linalg.norm(self._gradient @ values.T, axis=1).sum())

    def build_matrix(self, values: Floats) -> sparse.csr_array:
        """Return L, up to a constant factor, for the image `values`.

        L is I for "tikhonov", and otherwise ∇ᵀ W ∇. W is I for "smoothness", and 1 / √(|∇x|² + δ²) for
        "total-variation", which is its iteratively reweighted form. |∇x| is taken over all maps, so they share edges.
        """
        if self._name == "tikhonov":
            return sparse.eye_array(values.shape[1], format="csr")
        weights = np.ones(self._gradient.shape[0])
        squares = np.square(self._gradient @ values.T).sum(axis=1).reshape(-1, *self._shape)
        if self._name == "total-variation" and squares.any():
            # Each voxel takes the mean of the differences across its faces, so that no direction is preferred.
            voxel_squares = np.mean([square + np.roll(square, 1, axis) for axis, square in enumerate(squares)], axis=0)
            typical_gradient = voxel_squares.sum() / np.sqrt(voxel_squares).sum()
            voxel_weights = 1 / np.sqrt(voxel_squares / typical_gradient**2 + _SMOOTHING_FRACTION**2)
            weights = np.ravel([voxel_weights + np.roll(voxel_weights, -1, axis) for axis in range(len(squares))])
        return sparse.csr_array(self._gradient.T @ (self._gradient * weights[:, None]))
