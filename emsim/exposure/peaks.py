"""The peak cube average of one field, or of the worst linear combination of several fields.

Every quantity is a Hermitian form aᴴQa in the amplitudes a of the fields. For |a| = 1 its maximum is the largest
eigenvalue λ of Q, and tr(Q) / n ≤ λ ≤ tr(Q) for n fields. The trace costs as much as one field, and bounds the search.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emsim.core.constants import Complexes, Floats, Integers, Mask
from emsim.exposure.cubes import AveragingCubes, make_cubes
from emsim.exposure.summed_volume_table import build_summed_volume_table, make_mesh_axes, sum_boxes
from emsim.exposure.tissue import TissueMesh, sum_cells_around_edges, sum_edges_around_cells

_BLOCK_SIZE = 6  # cells along each axis
_MAX_RELATIVE_EXCESS = 0.15
_MAX_CUT_FRACTION = 0.05  # of a cube's face


@dataclass(frozen=True, eq=False)
class Peak:
    value: float
    position_mm: Floats
    amplitudes: Complexes
    is_at_edge: bool = False
    side_mm: float = 0
    relative_excess: float = 0
    """The relative amount by which a cube whose shape is due to a cut in the phantom exceeds `value`."""

    @property
    def upper_value(self) -> float:
        return self.value * (1 + self.relative_excess)


def compute_largest_eigenpair(form: Complexes) -> tuple[Floats, Complexes]:
    """Return the largest eigenvalue of each Hermitian `form` (..., n, n), and its unit eigenvector."""
    eigenvalues, eigenvectors = np.linalg.eigh(form)
    return eigenvalues[..., -1], eigenvectors[..., -1]


@dataclass(frozen=True, eq=False)
class Absorption:
    """Scaled edge fields. A cell's tissue absorbs `weights` times the sum of |`fields`|² over its 12 edges, in W."""

    fields: Complexes
    """(field, component, i, j, k)"""
    weights: Floats
    edge_weights: Floats
    """The sum of `weights` over the four cells around each edge."""

    @cached_property
    def squared_magnitudes(self) -> Floats:
        return np.asarray(sum(field.real**2 + field.imag**2 for field in self.fields))

    @cached_property
    def powers_w(self) -> Floats:
        """The absorbed power in each cell, summed over the fields."""
        return np.asarray(self.weights * sum_edges_around_cells(self.squared_magnitudes))

    @cached_property
    def power_table(self) -> Floats:
        return build_summed_volume_table(self.powers_w)

    def compute_total_form(self) -> Complexes:
        """Return the Hermitian form (field, field) of the total absorbed power in W."""
        flat_fields, weights = self.fields.reshape(len(self.fields), -1), self.edge_weights.ravel()
        chunks = (slice(start, start + 2**16) for start in range(0, len(weights), 2**16))
        return np.asarray(
            sum(
                (flat_fields[:, chunk].conj() * weights[chunk] @ flat_fields[:, chunk].T).astype(complex)
                for chunk in chunks
            )
        )

    def combine_fields(self, amplitudes: Complexes) -> "Absorption":
        """Return the absorption with one combined field for each column of `amplitudes`."""
        return Absorption(
            np.tensordot(amplitudes.T.astype(np.complex64), self.fields, 1), self.weights, self.edge_weights
        )


@dataclass(frozen=True, eq=False)
class IncoherentAbsorption(Absorption):
    """The absorption of fields whose powers add, because they differ in frequency or in time."""

    cell_powers_w: Floats

    @staticmethod
    def from_powers(powers_w: Floats) -> "IncoherentAbsorption":
        """Return one equivalent field, in which each cell's power in W is divided equally among its 12 edges."""
        fields = np.sqrt(sum_cells_around_edges(powers_w) / 12).astype(np.complex64)
        return IncoherentAbsorption(fields[None], np.ones(()), np.broadcast_to(np.float32(1), fields.shape), powers_w)

    @cached_property
    def powers_w(self) -> Floats:
        return self.cell_powers_w


class CubeSearch:
    """A branch-and-bound search over the averaging cubes of one mass, grouped in blocks of adjacent voxels."""

    def __init__(self, mesh: TissueMesh, mass_g: float) -> None:
        self._mesh = mesh
        cubes = make_cubes(mesh.lines_mm, mesh.masses_kg, mesh.volumes_mm3, mesh.is_tissue, mass_g / 1e3)
        self.cubes, self._mass_kg = cubes, cubes.mass_kg
        voxels = np.argwhere(cubes.centred_sides_mm)
        corners_mm = np.concatenate([cubes.compute_centred_corners(voxels), cubes.flush_corners_mm], axis=1)
        voxels = np.concatenate([voxels, cubes.flush_voxels])
        # Where the tissue continues through the boundary, a cube that crosses it would count tissue as background.
        domain_bounds_mm = np.array([lines[[0, -1]] for lines in mesh.lines_mm]).T
        extents_mm = corners_mm.copy()
        # Beside the boundary, a voxel's centred and inward cubes are clipped, so it would keep a flush cube that
        # protrudes from the body.
        flush_rows = slice(len(voxels) - len(cubes.flush_voxels), None)
        voxel_centred_corners_mm = mesh.compute_cell_centres(cubes.flush_voxels) + np.multiply.outer(
            [-0.5, 0.5], np.ptp(cubes.flush_corners_mm, axis=0)
        )
        extents_mm[:, flush_rows] = (
            np.minimum(corners_mm[0, flush_rows], voxel_centred_corners_mm[0]),
            np.maximum(corners_mm[1, flush_rows], voxel_centred_corners_mm[1]),
        )
        is_inside = ~np.any(
            mesh.is_open_side[:, None]
            & (np.array([-1, 1])[:, None, None] * (extents_mm - domain_bounds_mm[:, None]) > 1e-6),
            axis=(0, 2),
        )
        # Near a cut, flush cubes protrude from the body, which they would not do if the body continued.
        near_cut_masks = np.zeros((2, len(voxels)), bool)
        near_cut_masks[:, flush_rows] = [
            _find_cubes_near_cut(mesh, cubes, mask) for mask in (mesh.surface.may_be_cut, mesh.surface.is_cut)
        ]
        if is_inside.any():
            corners_mm = corners_mm[:, is_inside]
            voxels = voxels[is_inside]
            near_cut_masks = near_cut_masks[:, is_inside]
        block_indices = np.asarray(np.ravel_multi_index(tuple((voxels // _BLOCK_SIZE).T), mesh.shape))
        sort_order = np.argsort(block_indices, kind="stable")
        self._lows_mm, self._highs_mm = corners_mm[0, sort_order], corners_mm[1, sort_order]
        self._may_be_near_cut, self._is_near_cut = near_cut_masks[:, sort_order]
        self._block_starts = np.flatnonzero(np.diff(block_indices[sort_order], prepend=-1, append=-1))
        self._block_bounds_mm = (
            np.minimum.reduceat(self._lows_mm, self._block_starts[:-1]),
            np.maximum.reduceat(self._highs_mm, self._block_starts[:-1]),
        )
        self.is_clipped = not is_inside.any()
        """True if the domain is too small for any cube."""

    def find_peak(self, absorption: Absorption) -> Peak:
        """Return the peak SAR in W/kg.

        If it lies in a cube whose shape may be due to a cut, and exceeds the other cubes by less than
        _MAX_RELATIVE_EXCESS, the peak of the other cubes is returned with the difference as its `relative_excess`.
        """
        overall_peak, cube_index = self._search_candidates(absorption, np.ones_like(self._may_be_near_cut))
        if not self._may_be_near_cut[cube_index]:
            return overall_peak
        if not self._may_be_near_cut.all():
            interior_peak = self._search_candidates(absorption, ~self._may_be_near_cut)[0]
            if overall_peak.value < (1 + _MAX_RELATIVE_EXCESS) * interior_peak.value:
                return replace(interior_peak, relative_excess=overall_peak.value / interior_peak.value - 1)
        return replace(overall_peak, is_at_edge=overall_peak.is_at_edge or bool(self._is_near_cut[cube_index]))

    def _search_candidates(self, absorption: Absorption, is_candidate: Mask) -> tuple[Peak, int]:
        """Return the peak over the cubes in `is_candidate`, and the index of its cube."""
        table, axes = absorption.power_table, self.cubes.axes
        upper_bounds_w, candidate_blocks = sum_boxes(table, axes, *self._block_bounds_mm), []
        max_power_w, peak_index, amplitudes = -1.0, 0, np.ones(1, complex)
        lower_bound_w = 0.0
        for block_index in np.argsort(-upper_bounds_w):
            if upper_bounds_w[block_index] < lower_bound_w:
                break
            cube_indices = np.arange(self._block_starts[block_index], self._block_starts[block_index + 1])
            if not len(cube_indices := cube_indices[is_candidate[cube_indices]]):
                continue
            traces = sum_boxes(table, axes, self._lows_mm[cube_indices], self._highs_mm[cube_indices])
            lower_bound_w = max(lower_bound_w, traces.max() / len(absorption.fields))
            candidate_blocks.append((traces.max(), cube_indices, traces))
        for max_trace, cube_indices, traces in sorted(candidate_blocks, key=lambda item: -item[0]):
            if max_trace <= max_power_w:
                break
            cube_indices, powers_w = cube_indices[traces > max_power_w], traces[traces > max_power_w]
            eigenvectors = np.ones((len(cube_indices), 1), complex)
            if len(absorption.fields) > 1:
                powers_w, eigenvectors = compute_largest_eigenpair(self._compute_power_forms(absorption, cube_indices))
            if powers_w.max() > max_power_w:
                max_power_w = float(powers_w.max())
                peak_index = int(cube_indices[powers_w.argmax()])
                amplitudes = eigenvectors[powers_w.argmax()]
        low_mm, high_mm = self._lows_mm[peak_index], self._highs_mm[peak_index]
        is_at_edge = self.is_clipped or self._intersects_cut(low_mm, high_mm)
        side_mm = float(high_mm[0] - low_mm[0])
        return Peak(max_power_w / self._mass_kg, (low_mm + high_mm) / 2, amplitudes, is_at_edge, side_mm), peak_index

    def _compute_power_forms(self, absorption: Absorption, cube_indices: Integers) -> Complexes:
        """Return the Hermitian form of the absorbed power in W in each cube. Only the lower triangle is filled."""
        lows_mm, highs_mm = self._lows_mm[cube_indices], self._highs_mm[cube_indices]
        cell_slices = self._mesh.find_cell_slices(lows_mm.min(axis=0), highs_mm.max(axis=0))
        node_slices = tuple(slice(axis_slice.start, axis_slice.stop + 1) for axis_slice in cell_slices)
        axes = make_mesh_axes(
            [lines[axis_slice] for lines, axis_slice in zip(self._mesh.lines_mm, node_slices, strict=True)]
        )
        fields = absorption.fields[:, :, *node_slices]
        forms = np.zeros((len(cube_indices), len(fields), len(fields)), complex)
        for row, column in zip(*np.tril_indices(len(fields)), strict=True):
            cross_powers_w = absorption.weights[cell_slices] * sum_edges_around_cells(
                fields[row].conj() * fields[column]
            )
            real, imaginary = (
                sum_boxes(build_summed_volume_table(component.copy()), axes, lows_mm, highs_mm)
                for component in (cross_powers_w.real, cross_powers_w.imag)
            )
            forms[:, row, column] = real + 1j * imaginary
        return forms

    def _intersects_cut(self, low_mm: Floats, high_mm: Floats) -> bool:
        """Return whether the cut cells in and beside the box cover more than _MAX_CUT_FRACTION of one of its faces."""
        cells, _, is_cut, _ = self._mesh.surface
        cell_slices = self._mesh.find_cell_slices(low_mm, high_mm, padding_cell_count=1)
        start, stop = np.array([(axis_slice.start, axis_slice.stop) for axis_slice in cell_slices]).T
        cut_cell_count = np.count_nonzero(np.all((start <= cells[is_cut]) & (cells[is_cut] < stop), axis=1))
        return bool(cut_cell_count > _MAX_CUT_FRACTION * np.prod(np.sort(stop - start)[:2]))


def _find_cubes_near_cut(mesh: TissueMesh, cubes: AveragingCubes, is_cut_surface: Mask) -> Mask:
    """Return for each flush cube whether its voxel is within half the cube's side of a cut."""
    is_cut_cell = np.zeros(mesh.shape, bool)
    is_cut_cell[*mesh.surface.cells[is_cut_surface].T] = True
    centres_mm = mesh.compute_cell_centres(cubes.flush_voxels)
    half_sides_mm = np.ptp(cubes.flush_corners_mm, axis=0) / 2
    return np.asarray(
        sum_boxes(
            build_summed_volume_table(is_cut_cell), cubes.axes, centres_mm - half_sides_mm, centres_mm + half_sides_mm
        )
        > 0.5
    )
