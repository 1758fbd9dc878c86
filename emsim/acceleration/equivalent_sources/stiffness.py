"""The discrete curl-curl operator of a Yee grid, as a sparse matrix."""

from typing import Any

import numpy as np
import scipy

from emsim.core.constants import MM, Floats, Integers
from emsim.fdtd.grid import UNIT_STEPS, Grid, get_edge_nodes


def build_stiffness_matrix(grid: Grid, faces: Integers) -> tuple[Any, Integers]:
    """Return K = Dᵀ diag(d / A) D in metres, and its edges as rows of (component, i, j, k).

    D gives the circulation of E around each of `faces`, which has the area A and a dual edge of length d. On an edge
    whose four faces are all included, K E is curl curl E times the volume of the edge's cell.
    """
    normal_axes, nodes = faces[:, 0], faces[:, 1:]
    u, v = (normal_axes + 1) % 3, (normal_axes + 2) % 3
    rows, cell_sizes_m = np.arange(len(faces)), grid.get_cell_sizes(nodes) * MM
    u_lengths_m, v_lengths_m = cell_sizes_m[rows, u], cell_sizes_m[rows, v]
    index_shape = (3, *np.add(grid.shape, 1))
    sides = ((u, nodes), (v, nodes + UNIT_STEPS[u]), (u, nodes + UNIT_STEPS[v]), (v, nodes))
    flat_edges, columns = np.unique(
        np.concatenate([np.ravel_multi_index((axes, *starts.T), index_shape) for axes, starts in sides]),
        return_inverse=True,
    )
    lengths_m = np.concatenate([u_lengths_m, v_lengths_m, -u_lengths_m, -v_lengths_m])
    circulations = scipy.sparse.csr_array((lengths_m, (np.tile(rows, 4), columns)))
    reluctances = grid.get_dual_sizes(nodes)[rows, normal_axes] * MM / (u_lengths_m * v_lengths_m)
    stiffness = circulations.T @ scipy.sparse.diags_array(reluctances) @ circulations
    return stiffness.tocsr(), np.column_stack(np.unravel_index(flat_edges, index_shape))


def compute_edge_midpoints_mm(grid: Grid, edges: Integers) -> Floats:
    return np.asarray(grid.get_node_positions(get_edge_nodes(edges)).mean(axis=0))


def compute_edge_volumes_m3(grid: Grid, edges: Integers) -> Floats:
    return np.asarray(np.prod(grid.get_edge_sizes(edges), axis=0) * MM**3)
