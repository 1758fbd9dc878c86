"""The thermal conductances between the surface of the tissue and its surroundings."""

import numpy as np
from scipy import ndimage

from emsim.core.constants import Floats, Integers, Mask
from emsim.thermal.grid import HeatGrid, sum_cells_around

_MIN_COSINE = 0.7  # between a node's normal and the mean around it; below it, the mean spans an edge or a thin part
_MAX_GAIN = 10  # of a node outside the tissue; the exact factor is singular where h·|d| = k


def compute_surface_conductances(grid: HeatGrid, conductivities_w_mk: Floats, heat_transfer_w_m2k: float) -> Floats:
    """Return the conductance in W/K from each node to the surroundings, given k for each material index.

    It is A h / (1 + h d / k). The node's area A in m² and its depth d in m under the surface are integrals over the
    surface, with the outward normal n and the node's basis function φ and position x0:

        A = |∮ φ n dS|,    A d = ∮ φ (x - x0)·n dS

    The divergence theorem turns both into integrals over the tissue. The denominator relates the temperature of the
    surface to that of the node, and makes a plane surface exact wherever it cuts the cells.
    """
    volumes_m3 = grid.integrate_basis(1.0)
    nodes = np.argwhere((volumes_m3 > 0) & _find_cooled_nodes(grid))
    area_vectors_m2, spans_m = np.zeros((2, len(nodes), 3))
    depth_integrals_m3 = 6 * volumes_m3[*nodes.T]
    for axis, widths_m in enumerate(grid.widths_m):
        edge_volumes_m3 = grid.integrate_basis(1.0, axis)
        for offset, sign in ((-1, 1), (0, -1)):
            edges = nodes + offset * (np.arange(3) == axis)
            exists = (edges[:, axis] >= 0) & (edges[:, axis] < len(widths_m))
            # At the grid's boundary both sides take the same edge, so that the boundary is insulated.
            edges[:, axis] = edges[:, axis].clip(0, len(widths_m) - 1)
            area_vectors_m2[:, axis] += sign * edge_volumes_m3[*edges.T] / widths_m[edges[:, axis]]
            depth_integrals_m3 -= exists * edge_volumes_m3[*edges.T]
            spans_m[:, axis] = np.maximum(spans_m[:, axis], widths_m[edges[:, axis]])
    areas_m2, max_depths_m = np.linalg.norm(area_vectors_m2, axis=1), np.linalg.norm(spans_m, axis=1)
    depths_m = np.divide(depth_integrals_m3, areas_m2, out=np.zeros(len(nodes)), where=areas_m2 > 0)
    if grid.mesh.voxel_mm:
        areas_m2 = _project_areas(area_vectors_m2, _find_voxel_bins(grid, nodes)).clip(0)
    else:
        # The sampling of the cut cells adds noise to the vectors, which biases their norms but not their projections.
        projections_m2 = _project_areas(area_vectors_m2, tuple(nodes.T))
        areas_m2 = np.where(projections_m2 > _MIN_COSINE * areas_m2, projections_m2, areas_m2)
        # A surface that follows the faces of the cells, as a box does, has true edges and corners.
        follows_faces = ~sum_cells_around(grid.is_cut)[*nodes.T]
        areas_m2[follows_faces] = np.abs(area_vectors_m2[follows_faces]).sum(axis=1)
    node_conductivities_w_mk = (
        grid.integrate_basis(grid.compute_tissue_means(conductivities_w_mk))[*nodes.T] / volumes_m3[*nodes.T]
    )
    biot_numbers = heat_transfer_w_m2k * depths_m.clip(-max_depths_m, max_depths_m) / node_conductivities_w_mk
    conductances_w_k = np.zeros_like(volumes_m3)
    conductances_w_k[*nodes.T] = areas_m2 * heat_transfer_w_m2k / np.maximum(1 + biot_numbers, 1 / _MAX_GAIN)
    return conductances_w_k


def _find_cooled_nodes(grid: HeatGrid) -> Mask:
    """Return the nodes in and beside the surroundings. Closed cavities and the cuts of a phantom are insulated."""
    labels = ndimage.label(~grid.is_full)[0]
    is_outer_label = np.zeros(labels.max() + 1, bool)
    for axis in range(3):
        is_outer_label[labels.take([0, -1], axis)] = True
    is_outer_label[0] = False
    mesh, is_cooled = grid.mesh, sum_cells_around(is_outer_label[labels])
    cut_cells = mesh.surface.cells[mesh.surface.is_cut]
    cut_cells = cut_cells[np.all((cut_cells > 0) & (cut_cells < np.subtract(mesh.shape, 1)), axis=1)]
    if len(cut_cells):
        is_cut_cell = np.zeros(mesh.shape, bool)
        is_cut_cell[*cut_cells.T] = True
        is_cooled &= ~sum_cells_around(grid.extend_cells(ndimage.maximum_filter(is_cut_cell, 3)))
    return np.asarray(is_cooled)


def _find_voxel_bins(grid: HeatGrid, nodes: Integers) -> tuple[Integers, ...]:
    """Return the nodes' indices in bins of two voxels. A staircase of voxels has up to √3 times the true area."""
    # Only occupied bins are numbered, so that there are never more bins than nodes along an axis.
    return tuple(
        np.unique(lines_mm // (2 * grid.mesh.voxel_mm), return_inverse=True)[1][indices]
        for lines_mm, indices in zip(grid.lines_mm, nodes.T, strict=True)
    )


def _project_areas(area_vectors_m2: Floats, bins: tuple[Integers, ...]) -> Floats:
    """Return the projection of each vector on the mean normal of the 3 × 3 × 3 bins around its own."""
    sums_m2 = np.zeros((*(indices.max(initial=0) + 1 for indices in bins), 3), np.float32)
    np.add.at(sums_m2, bins, area_vectors_m2.astype(np.float32))
    normals = ndimage.uniform_filter(sums_m2, 3, mode="constant", axes=(0, 1, 2))[bins].astype(float)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + np.finfo(float).tiny
    return np.asarray(np.sum(area_vectors_m2 * normals, axis=1))
