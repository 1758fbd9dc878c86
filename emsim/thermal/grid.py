"""The grid of the bioheat solve, and integrals of its trilinear basis functions over the tissue."""

from itertools import product

import numpy as np

from emsim.core.constants import MM, Array, Floats, Integers
from emsim.exposure.tissue import TissueMesh
from emsim.geometry.base import compute_midpoints

_EXTENSION_DEPTH = 3  # in diffusion lengths; the insulated end changes the rise at the mesh's boundary by 2 exp(-6)
_MAX_EXTENSION_MM = 500  # for tissue without perfusion, whose diffusion length is infinite
_GROWTH_RATIO = 1.25  # of successive cells of an extension


def sum_cells_around(cell_values: Array, edge_axis: int | None = None) -> Array:
    """Return the sum over the eight cells around each node, or over the four around each edge along `edge_axis`."""
    for axis in {0, 1, 2} - {edge_axis}:
        sums = np.zeros(np.add(cell_values.shape, np.arange(3) == axis), cell_values.dtype)
        sums[slice_axis(axis, 0, -1)] = cell_values
        sums[slice_axis(axis, 1, None)] += cell_values
        cell_values = sums
    return cell_values


def slice_axis(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    """Return the index that selects `start:stop` along `axis`."""
    return (*[slice(None)] * axis, slice(start, stop))


class HeatGrid:
    """The cells of a `TissueMesh`, extended where the tissue continues through the boundary of the domain.

    An extension repeats the boundary's cells, with growing widths. The unknowns are at the nodes.
    """

    def __init__(self, mesh: TissueMesh, diffusion_lengths_mm: Floats) -> None:
        """`diffusion_lengths_mm` is √(k/B) for each material index, and 0 for all that is not tissue."""
        self.mesh = mesh
        self.lines_mm, self._padding = list(mesh.lines_mm), np.zeros((3, 2), int)
        plane_wave = mesh.layout.plane_wave
        for side, axis in np.argwhere(mesh.is_open_side):
            if plane_wave and axis != plane_wave.axis_indices[0]:  # the heating is uniform along this axis
                continue
            boundary_cells = np.arange(mesh.is_tissue.size).reshape(mesh.shape).take(-side, axis).ravel()
            length_mm = diffusion_lengths_mm[mesh.material_volumes_mm3[boundary_cells].indices].max()
            self._add_extension(side, axis, min(_EXTENSION_DEPTH * length_mm, _MAX_EXTENSION_MM))
        self.widths_m = [np.diff(lines) * MM for lines in self.lines_mm]
        self._cell_volumes_m3 = np.einsum("i,j,k->ijk", *self.widths_m, order="C")
        cut_rows = np.full(mesh.shape, -1, np.int32)
        cut_rows.flat[mesh.cut_cells.flat_indices] = np.arange(len(mesh.cut_cells.flat_indices))
        cut_rows = self.extend_cells(cut_rows)
        self.is_cut = cut_rows >= 0
        self.is_full = self.extend_cells(mesh.volumes_mm3 > 0) & ~self.is_cut
        self._cut_cells = np.nonzero(self.is_cut)
        self._cut_moments_m3 = (
            mesh.cut_cells.moments[cut_rows[self._cut_cells]] * self._cell_volumes_m3[*self._cut_cells, *[None] * 3]
        )
        self._full_volumes_m3 = self._cell_volumes_m3 * self.is_full

    def _add_extension(self, side: int, axis: int, length_mm: float) -> None:
        lines_mm = self.lines_mm[axis]
        width_mm, offsets_mm = np.diff(lines_mm)[-side], [0.0]
        while offsets_mm[-1] < length_mm:
            width_mm *= _GROWTH_RATIO
            offsets_mm.append(offsets_mm[-1] + width_mm)
        self.lines_mm[axis] = np.union1d(lines_mm, lines_mm[-side] + (2 * side - 1) * np.array(offsets_mm))
        self._padding[axis, side] = len(offsets_mm) - 1

    def extend_cells(self, mesh_values: Array) -> Array:
        """Return values on the mesh's cells, repeated into the extensions."""
        return np.pad(mesh_values, self._padding, "edge")

    def compute_tissue_means(self, material_values: Floats) -> Floats:
        """Return the mean of `material_values` over the tissue of each cell, or 0 without tissue."""
        return self.extend_cells(self._compute_densities(self.mesh.integrate_over_cells(material_values)))

    def _compute_densities(self, mesh_values: Floats) -> Floats:
        volumes_mm3 = self.mesh.volumes_mm3
        return np.asarray(np.divide(mesh_values, volumes_mm3, out=np.zeros(self.mesh.shape), where=volumes_mm3 > 0))

    def compute_power_densities(self, powers_w: Floats) -> Floats:
        """Return the density in W/m³ in the tissue of each cell, from the power in each cell of the mesh.

        In an extension it decays exponentially, at the rate between the mesh's last two planes of cells.
        """
        mesh_densities_w_m3 = self._compute_densities(powers_w) / MM**3
        densities_w_m3 = self.extend_cells(mesh_densities_w_m3)
        for axis, side in np.argwhere(self._padding):
            planes = [-1, -2] if side else [0, 1]
            centres_mm, lines_mm = compute_midpoints(self.mesh.lines_mm[axis])[planes], self.lines_mm[axis]
            outer_w_mm, inner_w_mm = (
                powers_w.take(plane, axis).sum(dtype=float) / np.diff(self.mesh.lines_mm[axis])[plane]
                for plane in planes
            )
            ratio = outer_w_mm / inner_w_mm if outer_w_mm < inner_w_mm else 1
            step_counts = (compute_midpoints(lines_mm) - centres_mm[0]) / (centres_mm[0] - centres_mm[1])
            densities_w_m3 *= (ratio ** step_counts.clip(0)).reshape(-1, *[1] * (2 - axis))
        return densities_w_m3

    def integrate_basis(self, cell_values: Floats | float, edge_axis: int | None = None) -> Floats:
        """Return ∫ f φ dV in m³ over the tissue for the basis function φ of each node, where f is `cell_values`.

        With `edge_axis`, the result is for each edge along that axis, and φ is the sum of its two nodes' functions
        within the cells that contain the edge.
        """
        moments_m3 = self._cut_moments_m3
        if edge_axis is not None:
            moments_m3 = moments_m3.sum(axis=edge_axis + 1, keepdims=True)
        integrals = sum_cells_around(cell_values * self._full_volumes_m3, edge_axis)
        integrals /= np.prod(moments_m3.shape[1:])
        cut_values = np.broadcast_to(cell_values, self.is_cut.shape)[self._cut_cells]
        for corner in np.ndindex(moments_m3.shape[1:]):
            integrals[self._offset_cut_cells(corner)] += cut_values * moments_m3[:, *corner]
        return integrals

    def _offset_cut_cells(self, corner: tuple[int, ...]) -> tuple[Integers, ...]:
        return tuple(indices + offset for indices, offset in zip(self._cut_cells, corner, strict=True))

    def average_over_cells(self, node_values: Floats) -> Floats:
        """Return the mean of the interpolated `node_values` over the tissue of each cell of the mesh."""
        means = self._reduce_corners(node_values, np.add) * self.is_full / 8
        weights = self._cut_moments_m3 / self._cut_moments_m3.sum(axis=(1, 2, 3), keepdims=True)
        means[self._cut_cells] = sum(
            node_values[self._offset_cut_cells(corner)] * weights[:, *corner] for corner in product((0, 1), repeat=3)
        )
        return self._crop_cells(means)

    def compute_cell_maxima(self, node_values: Floats) -> Floats:
        """Return the maximum of `node_values` over the corners of each cell of the mesh."""
        return self._crop_cells(self._reduce_corners(node_values, np.maximum))

    @staticmethod
    def _reduce_corners(values: Floats, operation: np.ufunc) -> Floats:
        for axis in range(3):
            values = operation(values[slice_axis(axis, 0, -1)], values[slice_axis(axis, 1, None)])
        return values

    def _crop_cells(self, cell_values: Floats) -> Floats:
        windows = zip(self._padding[:, 0], self.mesh.shape, strict=True)
        return cell_values[tuple(slice(start, start + size) for start, size in windows)]
