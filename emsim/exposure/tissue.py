"""The tissue on a solver's mesh: its mass in each cell, its surface, and its fraction of the solver's loss."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress, product
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse

from emsim.core.compilation import compile_kernel
from emsim.core.constants import Array, Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.fdtd.grid import UNIT_STEPS, Grid, get_transverse_axes
from emsim.fdtd.monitors.losses import LossMonitor
from emsim.fdtd.monitors.radiation import get_integration_box
from emsim.geometry.base import compute_midpoints, merge_bounds
from emsim.geometry.volume import Volume
from emsim.materials.tissues import Tissue
from emsim.scene.layout import Layout

_SUBCELL_COUNT = 4  # subcells per cell and axis, at curved surfaces
_MIN_FLAT_FRACTION = 0.25  # a side of the tissue's bounding box may be a cut if tissue covers this fraction
_WHOLE_BODY_FRACTION = 0.95  # of the body's mass; tissue of this mass is the whole body


def compute_tissue_densities(layout: Layout) -> Floats:
    """Return the density for each material index, which is 0 for all that is not tissue.

    Raises InputError if a material does not state whether it is tissue, or a tissue has no density.
    """
    layout.require_tissue_declarations()
    material_densities = {}
    for name, material in layout.materials.items():
        if name in layout.used_material_names and material.tissue and not material.density_kg_m3:
            raise InputError(f"materials.{name}", "is tissue, but has no density", "Give it density_kg_m3.")
        material_densities[name] = np.array([(material.density_kg_m3 or 0) * bool(material.tissue)], float)
    densities = layout.mix_material_values(material_densities)[:, 0] * ~layout.is_metal
    if not densities.any():
        raise InputError("the scene", "contains no tissue", "Add a [phantom], or a material with tissue = true.")
    return np.asarray(densities)


class TissueSurface(NamedTuple):
    cells: Integers
    """(n, 3): the indices of the outermost cells of the tissue."""
    areas_mm2: Floats
    """The outward area vector of each cell."""
    is_cut: Mask
    """True where the body is truncated: at the boundary, where it lacks skin, or at a flat side of a cropped scan."""
    may_be_cut: Mask
    """`is_cut`, and the flat sides of a shape that face no source, since a block often represents part of a body."""


class CutCells(NamedTuple):
    """The cells that contain both tissue and other materials."""

    flat_indices: Integers
    moments: Floats
    """(cell, 2, 2, 2): the mean over the cell of each corner's trilinear basis function, with 0 outside tissue."""


class TissueMesh:
    """The cells of the solver's mesh around the tissue. `material_volumes_mm3` is sparse, (cell, material index)."""

    def __init__(self, layout: Layout, grid: Grid, body_mass_kg: float | None = None) -> None:
        self.layout = layout
        self.densities_kg_m3 = compute_tissue_densities(self.layout)
        tissue_bodies = list(compress(self.layout.bodies, self.layout.compute_tissue_body_mask()))
        body_bounds_mm = [body.geometry.get_extended_bounds() for body in tissue_bodies]
        bounds_mm = merge_bounds(
            body_bounds_mm + [np.outer([-1, 1], np.full(3, np.inf))] * bool(self.densities_kg_m3[0])
        )
        enclosure_nodes = get_integration_box(grid)
        self.start_indices, stop = np.clip(grid.find_nearest_nodes(bounds_mm) + np.array([[-2], [2]]), *enclosure_nodes)
        self.lines_mm = [grid.lines[axis][self.start_indices[axis] : stop[axis] + 1] for axis in range(3)]
        self.shape = tuple(stop - self.start_indices)
        self.material_volumes_mm3, self.cut_cells = _sample_materials(layout, self.lines_mm, self.densities_kg_m3 > 0)
        self.cell_volumes_mm3 = np.einsum("i,j,k->ijk", *map(np.diff, self.lines_mm), order="C")
        self.masses_kg = self.integrate_over_cells(self.densities_kg_m3 * 1e-9)
        self.volumes_mm3 = self.integrate_over_cells(self.densities_kg_m3 > 0)
        self.is_tissue = self.volumes_mm3 > self.cell_volumes_mm3 / 2
        if not self.is_tissue.any():
            raise InputError("the tissue", "fills no cell of the mesh", "Check its size, and that nothing covers it.")
        touches_boundary = np.array([[self.is_tissue.take(side, axis).any() for axis in range(3)] for side in (0, -1)])
        self.is_open_side = touches_boundary & (grid.absorber_cell_counts > 0)
        """(side, axis): True where the tissue continues through the boundary of the domain."""
        self._is_whole_body = bool(body_mass_kg and self.masses_kg.sum() >= _WHOLE_BODY_FRACTION * body_mass_kg)
        volumes = [body.geometry for body in tissue_bodies if isinstance(body.geometry, Volume)]
        self.voxel_mm = max((float(volume.voxel_mm.max()) for volume in volumes), default=0.0)
        """The longest side of a voxel of the tissue, or 0 without voxels."""

    def integrate_over_cells(self, material_values: Array) -> Floats:
        """Return the integral of `material_values` (one for each material index) over each cell's volume in mm³."""
        return np.asarray(self.material_volumes_mm3 @ material_values.astype(np.float32), float).reshape(self.shape)

    def compute_cell_centres(self, cells: Integers) -> Floats:
        return np.stack(
            [compute_midpoints(lines)[cells[..., axis]] for axis, lines in enumerate(self.lines_mm)], axis=-1
        )

    def find_cell_slices(self, low_mm: Floats, high_mm: Floats, padding_cell_count: int = 0) -> tuple[slice, ...]:
        """Return the slices of the cells that the box overlaps, extended by `padding_cell_count` on each side."""
        return tuple(
            slice(
                max(lines.searchsorted(low_mm[axis] + 1e-9) - 1 - padding_cell_count, 0),
                min(lines.searchsorted(high_mm[axis] - 1e-9) + padding_cell_count, len(lines) - 1),
            )
            for axis, lines in enumerate(self.lines_mm)
        )

    @cached_property
    def surface(self) -> TissueSurface:
        cells = np.argwhere(self.is_tissue & ~ndimage.binary_erosion(self.is_tissue))
        padded_mask = np.pad(self.is_tissue, 1)
        widths_mm = np.column_stack([np.diff(self.lines_mm[i])[cells[:, i]] for i in range(3)])
        areas_mm2, (is_cut, is_flat_side) = np.zeros((len(cells), 3)), np.zeros((2, len(cells)), bool)
        corner_cells, plane_wave = np.array([cells.min(axis=0), cells.max(axis=0)]), self.layout.plane_wave
        port_centres_mm = [port.get_bounds().mean(axis=0) for port in self.layout.ports.values()]
        for side, axis in product((0, 1), range(3)):
            sign, face_areas_mm2 = 2 * side - 1, widths_mm.prod(axis=1) / widths_mm[:, axis]
            is_exposed = ~padded_mask[*(cells + 1 + sign * UNIT_STEPS[axis]).T]
            is_outermost = is_exposed & (cells[:, axis] == corner_cells[side, axis])
            if self.is_open_side[side, axis]:
                # A plane wave is laterally uniform, so its lateral boundaries are not cuts.
                is_cut |= is_outermost & (not plane_wave or axis == plane_wave.axis_indices[0])
                is_exposed &= ~is_outermost
            elif not self._is_whole_body:
                plane_mm = self.lines_mm[axis][corner_cells[side, axis] + side]
                is_illuminated = any(
                    sign * (centre_mm[axis] - plane_mm) > -widths_mm.min() for centre_mm in port_centres_mm
                )
                is_illuminated = (
                    (plane_wave.axis_indices[0], plane_wave.propagation_sign) == (axis, -sign)
                    if plane_wave
                    else is_illuminated
                )
                side_area_mm2 = np.prod(
                    [np.ptp(self.lines_mm[i][corner_cells[:, i] + (0, 1)]) for i in get_transverse_axes(axis)]
                )
                is_flat_side |= is_outermost & (
                    not is_illuminated and face_areas_mm2[is_outermost].sum() > _MIN_FLAT_FRACTION * side_area_mm2
                )
            areas_mm2[:, axis] += sign * face_areas_mm2 * is_exposed
        has_skin = (
            self.integrate_over_cells((self.layout.tissue_classes == Tissue.SKIN) & (self.densities_kg_m3 > 0)) > 0
        )
        if has_skin.any() and not self._is_whole_body:  # on a body with skin, a surface without skin is a cut
            component_labels = ndimage.label(self.volumes_mm3 > 0)[0]
            is_cut |= (
                areas_mm2.any(axis=1)
                & np.isin(component_labels[*cells.T], component_labels[has_skin])
                & ~ndimage.binary_dilation(has_skin, np.ones((3, 3, 3)))[*cells.T]
            )
        return TissueSurface(cells, areas_mm2, is_cut | (is_flat_side & (self.voxel_mm > 0)), is_cut | is_flat_side)

    def compute_loss_factors(self, frequency_hz: float) -> tuple[Floats, Floats]:
        """Return ε″ = σ / (ω·ε0) for each material index: of all materials, and of the tissue only.

        It is proportional to the conductivity σ in S/m at the angular frequency ω; only its ratios are used.
        """
        losses = {
            name: -material.compute_permittivity([frequency_hz]).imag
            for name, material in self.layout.materials.items()
        }
        tissue_losses = {name: loss * bool(self.layout.materials[name].tissue) for name, loss in losses.items()}
        is_dielectric = ~self.layout.is_metal
        return self.layout.mix_material_values(losses)[:, 0] * is_dielectric, self.layout.mix_material_values(
            tissue_losses
        )[:, 0] * is_dielectric

    def unpack_edges(self, losses: LossMonitor, packed_values: Sequence[Array], out: Array) -> None:
        """Fill zeroed `out` (component, i, j, k) from the values of each axis's lossy edges."""
        for axis, (values, mask, window) in enumerate(zip(packed_values, losses.masks, losses.windows, strict=True)):
            _unpack_masked_values(
                values, mask, self.start_indices - [axis_slice.start for axis_slice in window], np.asarray(out[axis])
            )


@compile_kernel()
def _unpack_masked_values(packed_values: Array, mask: Array, offsets: Array, out: Array) -> None:
    packed_index = 0
    for i, j, k in np.ndindex(mask.shape):
        if mask[i, j, k]:
            x, y, z = i - offsets[0], j - offsets[1], k - offsets[2]
            if 0 <= x < out.shape[0] and 0 <= y < out.shape[1] and 0 <= z < out.shape[2]:
                out[x, y, z] = packed_values[packed_index]
            packed_index += 1


def sum_cells_around_edges(cell_values: Floats) -> Floats:
    """Return the sum of `cell_values` over the four cells around each edge, as (component, i, j, k)."""
    padded_values = np.pad(cell_values.astype(np.float32), 1)
    edge_sums = np.zeros((3, *np.add(cell_values.shape, 1)), np.float32)
    for axis, window in _iterate_edge_slices(edge_sums.shape[1:]):
        edge_sums[axis] += padded_values[
            tuple(slice(1, None) if i == axis else axis_slice for i, axis_slice in enumerate(window))
        ]
    return edge_sums


def sum_edges_around_cells(edge_values: Floats) -> Floats:
    """Return the sum of `edge_values` over the twelve edges of each cell."""
    cell_sums = np.zeros(np.subtract(edge_values.shape[1:], 1), edge_values.dtype)
    for axis, window in _iterate_edge_slices(cell_sums.shape):
        cell_sums += edge_values[axis][window]
    return cell_sums


def _iterate_edge_slices(shape: tuple[int, ...]) -> Iterator[tuple[int, tuple[slice, ...]]]:
    """Yield the axis and the slices that select each of the twelve edges for all cells of an array of `shape`."""
    for axis, (u_offset, v_offset) in product(range(3), product((0, 1), repeat=2)):
        u, v = get_transverse_axes(axis)
        yield (
            axis,
            tuple(
                slice(start, start + size)
                for start, size in zip(u_offset * UNIT_STEPS[u] + v_offset * UNIT_STEPS[v], shape, strict=True)
            ),
        )


def _sample_materials(layout: Layout, lines_mm: list[Floats], is_tissue: Mask) -> tuple[sparse.csr_array, CutCells]:
    """Return the volumes in mm³ as a sparse (cell, material index) matrix, and the cut cells.

    `is_tissue` has one element for each material index.
    """
    solid_body_indices = [
        body_index
        for body_index, body in enumerate(layout.bodies)
        if not body.is_metal or np.ptp(body.geometry.get_extended_bounds(), axis=0).min() > 0
    ]
    x, y, z = (
        layout.subdivide_axis(axis, lines_mm[axis], _SUBCELL_COUNT, layout.dielectric_body_indices) for axis in range(3)
    )
    y_starts, z_starts = y.searchsorted(lines_mm[1]), z.searchsorted(lines_mm[2])
    plane_matrices: list[sparse.csr_array] = []
    plane_cell_count, cut_indices, moments = (len(y_starts) - 1) * (len(z_starts) - 1), [], []
    for start, stop in zip(x.searchsorted(lines_mm[0][:-1]), x.searchsorted(lines_mm[0][1:]), strict=True):
        plane_x = x[start : stop + 1]
        material_grid = layout.rasterise_materials(
            compute_midpoints(plane_x), compute_midpoints(y), compute_midpoints(z), solid_body_indices
        )
        csr_arrays = _compute_plane_volumes(material_grid, np.diff(plane_x), np.diff(y), np.diff(z), y_starts, z_starts)
        has_tissue, row_starts = is_tissue[csr_arrays[1]], csr_arrays[2][:-1]
        cells = np.flatnonzero(
            np.logical_or.reduceat(has_tissue, row_starts) & ~np.logical_and.reduceat(has_tissue, row_starts)
        )
        cut_indices.append(cells + plane_cell_count * len(plane_matrices))
        moments.append(_compute_moments(material_grid, is_tissue, cells, plane_x, y, z, y_starts, z_starts))
        plane_matrices.append(sparse.csr_array(csr_arrays, (plane_cell_count, layout.material_offsets[-1])))
    return sparse.vstack(plane_matrices, "csr"), CutCells(np.concatenate(cut_indices), np.concatenate(moments))


@compile_kernel()
def _compute_moments(
    material_grid: Array, is_tissue: Array, cells: Array, x: Array, y: Array, z: Array, y_starts: Array, z_starts: Array
) -> Array:
    """Return `CutCells.moments` of the flat indices `cells` in one x plane, whose subcells have the lines x, y, z."""
    moments = np.zeros((len(cells), 2, 2, 2))
    for row in range(len(cells)):
        j, k = divmod(cells[row], len(z_starts) - 1)
        y_low, z_low = y[y_starts[j]], z[z_starts[k]]
        dx, dy, dz = x[-1] - x[0], y[y_starts[j + 1]] - y_low, z[z_starts[k + 1]] - z_low
        for sub_i in range(len(x) - 1):
            u = ((x[sub_i] + x[sub_i + 1]) / 2 - x[0]) / dx
            for sub_j in range(y_starts[j], y_starts[j + 1]):
                v = ((y[sub_j] + y[sub_j + 1]) / 2 - y_low) / dy
                column_length, column_moment = 0.0, 0.0
                for sub_k in range(z_starts[k], z_starts[k + 1]):
                    length = is_tissue[material_grid[sub_i, sub_j, sub_k]] * (z[sub_k + 1] - z[sub_k]) / dz
                    column_length += length
                    column_moment += length * ((z[sub_k] + z[sub_k + 1]) / 2 - z_low) / dz
                area = (x[sub_i + 1] - x[sub_i]) * (y[sub_j + 1] - y[sub_j]) / (dx * dy)
                for a in range(2):
                    for b in range(2):
                        weight = area * (u if a else 1 - u) * (v if b else 1 - v)
                        moments[row, a, b, 0] += weight * (column_length - column_moment)
                        moments[row, a, b, 1] += weight * column_moment
    return moments


@compile_kernel()
def _compute_plane_volumes(
    material_grid: Array, dx: Array, dy: Array, dz: Array, y_starts: Array, z_starts: Array
) -> tuple[Array, Array, Array]:
    """Return one x plane of cells in CSR form: the volumes in mm³, their material indices and each row's start.

    `material_grid` is on subcells of the widths dx, dy and dz in mm. `y_starts` and `z_starts` give each cell's first
    subcell.
    """
    volumes_mm3, material_indices = np.empty(material_grid.size, np.float32), np.empty(material_grid.size, np.int32)
    row_starts, element_count, cell_index = np.zeros((len(y_starts) - 1) * (len(z_starts) - 1) + 1, np.int32), 0, 0
    for j in range(len(y_starts) - 1):
        for k in range(len(z_starts) - 1):
            for sub_i in range(len(dx)):
                for sub_j in range(y_starts[j], y_starts[j + 1]):
                    for sub_k in range(z_starts[k], z_starts[k + 1]):
                        element_index = row_starts[cell_index]
                        while (
                            element_index < element_count
                            and material_indices[element_index] != material_grid[sub_i, sub_j, sub_k]
                        ):
                            element_index += 1
                        if element_index == element_count:
                            material_indices[element_index] = material_grid[sub_i, sub_j, sub_k]
                            volumes_mm3[element_index] = 0
                            element_count = element_count + 1
                        volumes_mm3[element_index] += dx[sub_i] * dy[sub_j] * dz[sub_k]
            cell_index += 1
            row_starts[cell_index] = element_count
    return volumes_mm3[:element_count].copy(), material_indices[:element_count].copy(), row_starts
