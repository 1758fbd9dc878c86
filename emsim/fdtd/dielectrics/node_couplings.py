"""The normal part of the permittivity tensor at an oblique interface, as one coupling of each node's six edges.

A laminate with the normal n has the inverse permittivity I / <ε> + (<1/ε> - 1/<ε>) n nᵀ. The edges hold the first part.
The second is a term of rank one at each node, so that the energy of the flux densities D is

    Σ_edges V_e D_e² / ε_e + Σ_nodes V_n (Σ_e b_e D_e)² / ε_n

V is the volume of an edge's cell or of a node's dual cell. The weights b are real and ε_n(ω) is a passive Debye medium,
so the scheme is reciprocal and passive for any geometry. `docs/theory/3d-dielectrics.md` derives b and ε_n.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emsim.core import compilation
from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import Array, Complexes, Floats, Integers, Mask
from emsim.fdtd.dielectrics import subcells
from emsim.fdtd.dielectrics.averaging import DualCells
from emsim.fdtd.dielectrics.subcells import IMAGINARY, REAL
from emsim.fdtd.grid import UNIT_STEPS, Grid

WEIGHT_COUNT = 6
_STIFFNESS_MARGIN = 1.1  # allows for the unequal weights of a node; a stiffer coupling is weakened
_MIN_STRENGTH = 2e-3  # of the lowest material's 1/ε; omitting a weaker coupling moves a surface by as much of a cell


@dataclass(frozen=True, eq=False)
class NodeCouplings:
    nodes: Integers
    weights: Floats
    """b: (node, axis, [edge below the node, edge above it])."""
    terms: Floats
    """The Debye terms of ε_n: (node, term)."""

    def get_edges(self) -> Integers:
        """Return the edges of `weights`, as (node, axis, side, [component, i, j, k])."""
        starts = self.nodes[:, None, None] - UNIT_STEPS[:, None] * np.array([[1], [0]])
        components = np.broadcast_to(np.arange(3)[:, None, None], (*starts.shape[:3], 1))
        return np.concatenate([components, starts], axis=3)

    def select_nodes(self, mask: Mask) -> "NodeCouplings":
        return NodeCouplings(self.nodes[mask], self.weights[mask], self.terms[mask])

    def exclude_nodes(self, other: "NodeCouplings") -> "NodeCouplings":
        """Return the couplings that `other` does not have, with the same node and values."""
        rows = np.concatenate(
            [np.hstack([item.nodes, item.weights.reshape(-1, WEIGHT_COUNT), item.terms]) for item in (self, other)]
        )
        _, inverse_indices, counts = np.unique(
            rows.view(f"V{rows.strides[0]}").ravel(), return_inverse=True, return_counts=True
        )
        return self.select_nodes(counts[inverse_indices[: len(self.nodes)]] == 1)

    def shift_nodes(self, offset: Integers) -> "NodeCouplings":
        return replace(self, nodes=self.nodes + offset)

    def build_weight_matrix(self, edges: Integers, grid: Grid) -> Any:
        """Return b as a sparse matrix (node, edge), for `edges` that include all with a non-zero weight."""
        from scipy import sparse  # slow to import

        has_weight = self.weights != 0
        keys, query_keys = (
            np.ravel_multi_index(tuple(rows.T), (3, *grid.shape)) for rows in (edges, self.get_edges()[has_weight])
        )
        order = keys.argsort()
        indices = np.nonzero(has_weight)[0], order[keys.searchsorted(query_keys, sorter=order)]
        return sparse.csr_array((self.weights[has_weight], indices), shape=(len(self.nodes), len(edges)))


def bound_inverse_permittivity(terms: Floats, basis: Complexes) -> float:
    """Return the largest 1/ε∞ that couplings between materials with these Debye `terms` may have along any direction.

    A coupling adds at most (1 - |ε_low / ε_high|) / ε∞_low to an edge that has 1/ε∞_high. The bound is the largest such
    sum, and depends on no geometry, so that a tumour's position cannot change the time step.
    """
    magnitudes = np.abs(terms @ basis)
    ratios, inverses = magnitudes[:, None] / magnitudes, 1 / terms[:, 0]  # (low, high)
    sums = (_STIFFNESS_MARGIN - ratios) * inverses[:, None] + inverses
    return float(np.max(sums, where=ratios <= 1, initial=0))


@compile_inline
def _integrate_half(
    cells: DualCells, node: tuple[int, int, int], axis: int, side: int, cell_widths: Array, permittivity: complex
) -> tuple[complex, float]:
    """Return the integrals in mm of θ (1/ε - 1/ε_e) and of θ (ε - ε_e)² / (ε ε_e²) along `axis`, in a dual cell.

    ε_e is the `permittivity` of the edge on one `side` of the node. θ is linear, rises by 1 across the dual cell
    towards that edge, and has the integral of half its length. The second integral is returned as a magnitude.
    """
    half_length = cell_widths[axis, node[axis] - 1 + side] / 2
    moments, slope = cells.moments[node], (2 * side - 1) * cell_widths[axis + 3, node[axis]]
    excess = half_length * (moments[0, 1] - 1 / permittivity) + slope * moments[1 + axis, 1]
    deviation = half_length * (moments[0, 0] - permittivity) + slope * moments[1 + axis, 0]
    return excess, abs(excess + deviation / permittivity**2) + 1e-12


@compile_inline
def _evaluate_edge(edge_terms: Array, edge: tuple[int, int, int], axis: int, basis: Array) -> complex:
    permittivity = 0j
    for term in range(len(basis)):
        permittivity += basis[term] * edge_terms[edge][term, axis]
    return permittivity


@compile_inline
def _get_magnitude(rows: Array, row: Any) -> float:
    return float(np.hypot(rows[row, REAL], rows[row, IMAGINARY]))


@compile_kernel(subcells, compilation)
def remove_excess_loss(
    cells: DualCells, edge_terms: Array, is_coupled: Array, cell_widths: Array, basis: Array
) -> None:
    """Reduce the loss of the coupled edges on which 1/<ε> is lossier than <1/ε>, which no passive coupling can undo.

    Removing the fraction s of the excess leaves an error ∝ (1 - s) in a normal field, and causes one ∝ s |ε_e|² in a
    tangential field. s = 1 / (1 + |ε_e|² / |ε_max|) makes the two equal where D_n² = |ε_max| E_t², which lies
    midway between the ratios of a wave in air and in the densest material.
    """
    for i, j, k, axis in np.ndindex(is_coupled.shape):
        lower, upper = (i, j, k), (i + (axis == 0), j + (axis == 1), k + (axis == 2))
        permittivity = _evaluate_edge(edge_terms, lower, axis, basis) if is_coupled[i, j, k, axis] else 0j
        if permittivity.imag == 0:
            continue
        residual = (
            _integrate_half(cells, lower, axis, 1, cell_widths, permittivity)[0]
            + _integrate_half(cells, upper, axis, 0, cell_widths, permittivity)[0]
        ) / cell_widths[axis, lower[axis]]
        if residual.imag >= 0:
            continue
        fraction = 1 / (1 + abs(permittivity) ** 2 / max(cells.max_magnitudes[lower], cells.max_magnitudes[upper]))
        target = 1 / complex((1 / permittivity).real, max((1 / permittivity).imag + fraction * residual.imag, 0.0))
        terms, loss_scale = edge_terms[i, j, k, :, axis], target.imag / permittivity.imag
        terms[0] = max(target.real - loss_scale * (permittivity.real - terms[0]), terms[0])
        terms[1:] *= loss_scale


@compile_kernel(subcells, compilation)
def compute_node_couplings(
    cells: DualCells,
    rows: Array,
    edge_terms: Array,
    is_coupled: Array,
    normals: Array,
    cell_widths: Array,
    basis: Array,
    max_inverse: float,
    out: Array,
) -> None:
    """Write the weights b and then the terms of ε_n of each of a block's nodes into `out[i, j, k]`, which is zero.

    Rows 0-2 of `cell_widths` hold the distance from each local node to the next, and rows 3-5 the width of its dual
    cell. `basis` converts Debye terms to the permittivity at mid-band. `max_inverse` is the bound Λ on the
    eigenvalues at infinite frequency, which the time step assumes.
    """
    weights, residuals, edge_inverses = np.empty((3, 2)), np.empty(2), np.empty((3, 2))
    for i, j, k in np.ndindex(out.shape[:3]):
        node, normal = (i + 1, j + 1, k + 1), normals[i, j, k]
        length = np.sqrt(normal[0] ** 2 + normal[1] ** 2 + normal[2] ** 2)
        if length == 0:
            continue
        strength, weight_sum, low_material = 0j, 0.0, cells.min_materials[node]
        for axis in range(3):
            axis_contrast, component = 1e-300, normal[axis] / length
            for side in range(2):
                step = 2 * side - 1
                neighbour = (node[0] + step * (axis == 0), node[1] + step * (axis == 1), node[2] + step * (axis == 2))
                edge = node if side else neighbour
                residuals[side], edge_inverses[axis, side] = 0, 1 / edge_terms[edge][0, axis]
                if not is_coupled[edge][axis]:
                    continue
                permittivity = _evaluate_edge(edge_terms, edge, axis, basis)
                excess, density = _integrate_half(cells, node, axis, side, cell_widths, permittivity)
                far_excess, far_density = _integrate_half(cells, neighbour, axis, 1 - side, cell_widths, permittivity)
                residual = (excess + far_excess) * density / (density + far_density) / cell_widths[axis + 3, node[axis]]
                strength += component**2 * residual
                residuals[side], axis_contrast = abs(residual), axis_contrast + abs(residual * permittivity)
                material = cells.min_materials[neighbour]
                if _get_magnitude(rows, material) < _get_magnitude(rows, low_material):
                    low_material = material
            for side in range(2):
                weights[axis, side] = component * residuals[side] / np.sqrt(axis_contrast)
                weight_sum += component * weights[axis, side]
        low_permittivity = complex(rows[low_material, REAL], rows[low_material, IMAGINARY])
        strength = complex(max(strength.real, 0.0), max(strength.imag, 0.0))  # the nearest passive value
        if not strength.real or abs(strength * low_permittivity) < _MIN_STRENGTH:
            continue
        weights /= weight_sum
        terms = out[i, j, k, WEIGHT_COUNT:]
        _fit_terms(1 / strength, rows[low_material], basis, terms)

        # The largest eigenvalue of diag(1/ε∞) + c cᵀ / ε∞_n is at most Λ if ε∞_n ≥ Σ c² / (Λ - 1/ε∞).
        min_permittivity = 0.0
        for axis, side in np.ndindex(3, 2):
            out[i, j, k, 2 * axis + side] = weights[axis, side]
            volume_ratio = cell_widths[axis + 3, node[axis]] / (cell_widths[axis, node[axis] - 1 + side] / 2)
            min_permittivity += volume_ratio * weights[axis, side] ** 2 / (max_inverse - edge_inverses[axis, side])
        terms[0] = max(terms[0], min_permittivity)


@compile_inline
def _fit_terms(permittivity: complex, material_row: Array, basis: Array, terms: Array) -> None:
    """Write `terms` with this `permittivity` at mid-band: as much as possible of the material, then ε∞ or σ."""
    scale = permittivity.real / material_row[REAL]
    if material_row[IMAGINARY] < 0:
        scale = min(scale, permittivity.imag / material_row[IMAGINARY])
    for term in range(len(terms)):
        terms[term] = scale * material_row[term]
    terms[0] += permittivity.real - scale * material_row[REAL]
    terms[1] += max((permittivity.imag - scale * material_row[IMAGINARY]) / basis[1].imag, 0.0)
