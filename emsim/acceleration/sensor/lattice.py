"""Currents on the edges of a tensor lattice, and their transfer to another lattice.

A vector holds the current, in A, along each edge: first the x edges, then the y and z edges, each in C order. Its
reaction with a field is Σ I·v, where v is the voltage ∫ E·dl along the edge.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Array, Floats, Integers

_STENCIL_SIZE = 4


@dataclass(frozen=True, eq=False)
class Lattice:
    lines: Sequence[Floats]
    """The coordinates of the nodes along each axis, in mm."""

    def get_edge_shape(self, component: int) -> tuple[int, ...]:
        return tuple(len(lines) - (axis == component) for axis, lines in enumerate(self.lines))

    def list_edges(self) -> Integers:
        """Return the row (component, i, j, k) of each edge, in the order of a vector."""
        indices = [np.indices((1, *self.get_edge_shape(component))).reshape(4, -1).T for component in range(3)]
        return np.concatenate([rows + np.array([component, 0, 0, 0]) for component, rows in enumerate(indices)])

    def split_components(self, vectors: Array) -> list[Array]:
        """Return each component of `vectors` (..., edge) as an array (..., i, j, k)."""
        shapes = [self.get_edge_shape(component) for component in range(3)]
        parts = np.split(vectors, np.cumsum(np.prod(shapes, axis=1))[:2], axis=-1)
        return [part.reshape(*vectors.shape[:-1], *shape) for part, shape in zip(parts, shapes, strict=True)]

    def translate_lines(self, offset_mm: Floats) -> "Lattice":
        return Lattice([lines + offset for lines, offset in zip(self.lines, offset_mm, strict=True)])


class CurrentTransfer:
    """The transpose of a cubic interpolation of voltages from `target` to `source`, so it preserves reactions.

    Across an edge, voltages are interpolated like potentials. Along it, their running sum is. The interpolant of a
    gradient is therefore a gradient, and a current without divergence gains no spurious charge.
    """

    def __init__(self, source: Lattice, target: Lattice) -> None:
        self._node_weights = [
            _build_lagrange_matrix(points, nodes) for points, nodes in zip(source.lines, target.lines, strict=True)
        ]
        self._edge_weights = [
            np.diff(weights, axis=0) @ np.tri(weights.shape[1], weights.shape[1] - 1, -1)
            for weights in self._node_weights
        ]

    def transfer_components(self, components: Sequence[Floats]) -> Floats:
        """Return the vectors (..., edge) on the target, for the source's `components`, each (..., i, j, k)."""
        parts = []
        for component, values in enumerate(components):
            for axis in range(3):  # each product moves its axis to the end
                weights = (self._edge_weights if axis == component else self._node_weights)[axis]
                values = np.tensordot(values, weights, (-3, 0))
            parts.append(values.reshape(*values.shape[:-3], -1))
        return np.concatenate(parts, axis=-1)


def _build_lagrange_matrix(points: Floats, nodes: Floats) -> Floats:
    """Return the weights (point, node) of the polynomial through the nodes nearest to each point."""
    size = min(_STENCIL_SIZE, len(nodes))
    columns = np.clip(nodes.searchsorted(points) - size // 2, 0, len(nodes) - size)[:, None] + np.arange(size)
    matrix, stencils = np.zeros((len(points), len(nodes))), nodes[columns]
    for index in range(size):
        others = np.delete(stencils, index, axis=1)
        weights = np.prod((points[:, None] - others) / (stencils[:, [index]] - others), axis=1)
        matrix[np.arange(len(points)), columns[:, index]] = weights
    return matrix
