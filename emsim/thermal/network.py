"""A network of thermal conductances, and the solution of its linear system."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from emsim.core.compilation import compile_kernel
from emsim.core.constants import Array, Floats, Integers
from emsim.core.errors import ConvergenceError

_RELAXATION = 0.98  # the fraction of the dropped fill-in that goes to the diagonal; below 1, every pivot is positive
_MAX_ITERATION_COUNT = 5000


@dataclass(frozen=True, eq=False)
class HeatNetwork:
    """The system C dT/dt + K T = P, for the rises T in K and the powers P in W at the nodes.

    K is a symmetric M-matrix, so a rise is never negative. Its rows sum to `sinks_w_k`, so heat is conserved.
    """

    neighbours: Integers
    """(node, axis): the preceding node along each axis, which has a lower index."""
    conductances_w_k: Floats
    """(node, axis): the conductance to that node. It is 0 if there is none."""
    sinks_w_k: Floats
    """The conductance from each node to the blood and the surroundings."""
    capacities_j_k: Floats
    """The diagonal of C."""

    @cached_property
    def _forward_sums_w_k(self) -> Floats:
        """The sum of each node's conductances to the nodes that follow it."""
        return np.bincount(self.neighbours.ravel(), self.conductances_w_k.ravel(), len(self.sinks_w_k)).astype(float)

    def compute_heat_flows(self, rises_k: Floats, rate_hz: float = 0) -> Floats:
        """Return (K + s C) T in W, where s is `rate_hz`."""
        return _multiply_matrix(
            self.neighbours, self.conductances_w_k, self.sinks_w_k, self.capacities_j_k, rate_hz, rises_k
        )

    def solve_rises(self, powers_w: Floats, tolerance: float, rate_hz: float = 0, scale_k: float = 0) -> Floats:
        """Solve (K + s C) T = P for s = `rate_hz`, to `tolerance` times the larger of max |T| and `scale_k`.

        The method is conjugate gradients with a modified incomplete Cholesky factorisation (Gustafsson, 1978), which
        is insensitive to the thin cells of a graded mesh. It stops on the largest preconditioned residual, which
        estimates the error in K at each node. SciPy's `cg` stops on the 2-norm of the residual in W, which leaves the
        nodes in slivers of tissue arbitrarily wrong.
        """
        matrix_arrays = self.neighbours, self.conductances_w_k
        inverse_pivots = _factorise_matrix(
            *matrix_arrays, self._forward_sums_w_k, self.sinks_w_k + rate_hz * self.capacities_j_k
        )
        rises_k, directions_k, residuals_w = np.zeros_like(powers_w), np.zeros_like(powers_w), powers_w.copy()
        previous_product = np.inf
        for _ in range(_MAX_ITERATION_COUNT):
            errors_k = _apply_inverse(*matrix_arrays, inverse_pivots, residuals_w)
            if abs(errors_k[blas.idamax(errors_k)]) <= tolerance * max(abs(rises_k[blas.idamax(rises_k)]), scale_k):
                return rises_k
            product = float(residuals_w @ errors_k)
            directions_k = blas.daxpy(directions_k, errors_k, a=product / previous_product)  # in place, as below
            flows_w = self.compute_heat_flows(directions_k, rate_hz)
            step, previous_product = product / (directions_k @ flows_w), product
            rises_k, residuals_w = blas.daxpy(directions_k, rises_k, a=step), blas.daxpy(flows_w, residuals_w, a=-step)
        cause = f"did not converge in {_MAX_ITERATION_COUNT} iterations"
        raise ConvergenceError("the temperature rise", cause, "Check the tissues' thermal properties.")

    @cached_property
    def has_insulated_part(self) -> bool:
        """Whether a connected part of the network has no sink, and thus no steady state."""
        if self.sinks_w_k.all():
            return False
        nodes, axes = np.nonzero(self.conductances_w_k)
        graph = sparse.coo_array(
            (np.ones(len(nodes)), (nodes, self.neighbours[nodes, axes])), (len(self.sinks_w_k),) * 2
        )
        return not np.bincount(sparse.csgraph.connected_components(graph, directed=False)[1], self.sinks_w_k).all()


@compile_kernel()
def _multiply_matrix(
    neighbours: Array, conductances: Array, sinks: Array, capacities: Array, rate: float, rises: Array
) -> Array:
    flows = np.zeros(len(rises))
    for node in range(len(rises)):
        total = (sinks[node] + rate * capacities[node]) * rises[node]
        for axis in range(3):
            flow = conductances[node, axis] * (rises[node] - rises[neighbours[node, axis]])
            flows[neighbours[node, axis]] -= flow
            total += flow
        flows[node] = total
    return flows


@compile_kernel()
def _factorise_matrix(neighbours: Array, conductances: Array, forward_sums: Array, sinks: Array) -> Array:
    """Return 1 / D for the approximation (D + L) D⁻¹ (D + Lᵀ) of the matrix, whose strictly lower triangle is L."""
    inverse_pivots = np.zeros(len(sinks))
    for node in range(len(sinks)):
        pivot = sinks[node] + forward_sums[node]
        for axis in range(3):
            neighbour, conductance = neighbours[node, axis], conductances[node, axis]
            row_sum = conductance + _RELAXATION * (forward_sums[neighbour] - conductance)
            pivot += conductance * (1 - row_sum * inverse_pivots[neighbour])
        inverse_pivots[node] = 1 / pivot
    return inverse_pivots


@compile_kernel()
def _apply_inverse(neighbours: Array, conductances: Array, inverse_pivots: Array, residuals: Array) -> Array:
    """Return (D + Lᵀ)⁻¹ D (D + L)⁻¹ `residuals`."""
    rises = np.zeros(len(residuals))
    for node in range(len(rises)):
        total = residuals[node]
        for axis in range(3):
            total += conductances[node, axis] * rises[neighbours[node, axis]]
        rises[node] = total * inverse_pivots[node]
    for node in range(len(rises) - 1, -1, -1):
        rise = rises[node]
        for axis in range(3):
            neighbour = neighbours[node, axis]
            rises[neighbour] += conductances[node, axis] * inverse_pivots[neighbour] * rise
    return rises
