"""Rasterisation of the blocks of a mesh into subcells, and their averaging."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from emsim.core.constants import Array, Floats, Integers, Mask
from emsim.fdtd.dielectrics.averaging import average_dual_cells, average_edges, mark_rows
from emsim.fdtd.dielectrics.barriers import Barriers
from emsim.fdtd.dielectrics.coverage import compute_coverage, compute_visible_fractions, paint_coverage
from emsim.fdtd.dielectrics.dispersion_correction import correct_debye_terms
from emsim.fdtd.dielectrics.node_couplings import (
    WEIGHT_COUNT,
    bound_inverse_permittivity,
    compute_node_couplings,
    remove_excess_loss,
)
from emsim.fdtd.dielectrics.normals import add_surface_normals, add_voxel_normals
from emsim.fdtd.dielectrics.subcells import (
    BLOCK_SHAPE,
    IMAGINARY,
    INVERSE_IMAGINARY,
    INVERSE_REAL,
    NODE_SHAPE,
    REAL,
    Subcells,
    build_material_rows,
)
from emsim.fdtd.grid import Grid
from emsim.geometry.base import compute_midpoints
from emsim.geometry.volume import Volume
from emsim.materials.debye_fit import DebyeFit, build_debye_basis
from emsim.scene.layout import Layout

_SUBCELLS_PER_HALF_CELL = 2  # along each axis, at curved surfaces
_ROUNDING_TOLERANCE = 1e-6  # the relative change of a mean of equal materials in float32

BlockIndex = tuple[int, ...]


class BlockAverages(NamedTuple):
    edge_terms: Floats
    """(i, j, k, term, component)."""
    couplings: Floats
    """Each node's weights and terms, as `compute_node_couplings` writes them."""
    has_material: Mask
    """Whether each material index occurs in the block."""


class _AxisSubdivision(NamedTuple):
    centres: Floats
    widths: Floats
    half_cell_starts: Integers
    nodes: Integers
    """The local node of each subcell."""


@dataclass(frozen=True, eq=False)
class _Raster:
    subcells: Subcells
    subcell_nodes: Integers
    has_material: Mask
    surfaces: list[tuple[Floats, Floats]]
    """The coverage of each curved body, and the `contrasts` that `add_surface_normals` takes."""


class BlockSampler:
    def __init__(
        self,
        layout: Layout,
        grid: Grid,
        fit: DebyeFit,
        permittivity_scales: Floats,
        barriers: Barriers,
        caches_background: bool = False,
    ) -> None:
        """With `caches_background`, each block's averages without the inclusions are computed only once."""
        self.layout = layout
        self._get_subdivision = cache(self._subdivide_axis)
        self._average_background = cache(self._average_bodies) if caches_background else self._average_bodies
        corrected_terms = correct_debye_terms(fit, permittivity_scales, layout.frequencies_hz)
        self.terms_by_name = dict(zip(layout.materials, corrected_terms, strict=True))
        self.terms = layout.mix_material_values(self.terms_by_name)
        self.basis = build_debye_basis(layout.frequencies_hz[[0, -1]].mean(keepdims=True), fit.relaxation_times_s)[0]
        self._band_edge_basis = build_debye_basis(layout.frequencies_hz[[0, -1]], fit.relaxation_times_s).sum(axis=0)
        self._is_curved = [body.geometry.get_boundary_planes(0) is None for body in layout.bodies]
        is_voxel = [False, *(isinstance(body.geometry, Volume) for body in layout.bodies)]
        is_voxel_material = np.repeat(is_voxel, [len(mixtures.weights) for mixtures in layout.mixture_tables])
        self._magnitudes = np.abs(self.terms @ self.basis)
        self._material_rows = build_material_rows(self.terms, self.terms @ self.basis, is_voxel_material)
        # The absorbing layer repeats the boundary's materials, since it is matched only to media uniform in depth.
        self._interior_bounds = grid.get_interior_bounds() + np.array([[1e-9], [-1e-9]])
        self._half_cell_boundaries = [
            list(_generate_half_cell_boundaries(lines, block_size))
            for lines, block_size in zip(grid.lines, BLOCK_SHAPE, strict=True)
        ]
        block_ranges = [
            np.clip([boundaries[[0, -1]] for boundaries in block_boundaries], *self._interior_bounds[:, axis])
            for axis, block_boundaries in enumerate(self._half_cell_boundaries)
        ]
        self.block_min_mm, self.block_max_mm = (
            np.ix_(*(axis_ranges[:, side] for axis_ranges in block_ranges)) for side in (0, 1)
        )
        self._is_free_node = barriers.mark_free_nodes(tuple(np.multiply(list(map(len, block_ranges)), BLOCK_SHAPE) + 2))

    def find_overlapping_blocks(self, bounds: Floats) -> Mask:
        x, y, z = (
            (self.block_max_mm[axis] >= bounds[0, axis]) & (self.block_min_mm[axis] <= bounds[1, axis])
            for axis in range(3)
        )
        return np.asarray(x & y & z)

    def classify_blocks(self) -> tuple[Integers, Mask]:
        """Return, for each block, the last body that fills it (or -1), and the mask of later bodies that cross it."""
        block_centres = [(low + high) / 2 for low, high in zip(self.block_min_mm, self.block_max_mm, strict=True)]
        block_radii = (
            np.sqrt(sum((high - low) ** 2 for low, high in zip(self.block_min_mm, self.block_max_mm, strict=True))) / 2
        )
        filling_bodies = np.full(block_radii.shape, -1)
        is_crossed = np.zeros((len(self.layout.bodies), *block_radii.shape), bool)
        for body_index in self.layout.dielectric_body_indices:
            body = self.layout.bodies[body_index]
            depth = body.geometry.estimate_signed_distance(*block_centres)
            is_crossed[body_index] = self.find_overlapping_blocks(body.geometry.get_extended_bounds()) & (
                depth >= -block_radii
            )
            if not body.is_inclusion:
                filling_bodies[depth > block_radii] = body_index
                is_crossed[: body_index + 1, depth > block_radii] = False
        return filling_bodies, is_crossed

    def average_block(self, block: BlockIndex, body_indices: tuple[int, ...]) -> tuple[BlockAverages, BlockAverages]:
        """Return the block's averages with and without the inclusions among `body_indices`.

        Inclusions change the block's subdivision, which would change the average at every other surface in it. They are
        therefore averaged only onto the edges and nodes whose medium they change.
        """
        background_indices = tuple(index for index in body_indices if not self.layout.bodies[index].is_inclusion)
        background = self._average_background(block, background_indices)
        if background_indices == body_indices:
            return background, background
        raster = self._rasterise_block(block, body_indices, body_indices)
        permittivity, background_permittivity = (
            (subcells.rows[:, : len(self.basis)] @ self._band_edge_basis).astype(np.complex64)[subcells.row_indices]
            for subcells in (raster.subcells, self._rasterise_block(block, background_indices, body_indices).subcells)
        )
        is_changed = np.abs(permittivity - background_permittivity) > _ROUNDING_TOLERANCE * np.abs(permittivity)
        if not is_changed.any():
            return background._replace(has_material=raster.has_material), background
        is_changed_edge, is_changed_node = _mark_dependents(is_changed, raster.subcells.half_cell_starts)
        averages = self._average_raster(block, raster)
        edge_terms = np.where(is_changed_edge[..., None, :], averages.edge_terms, background.edge_terms)
        couplings = np.where(is_changed_node[..., None], averages.couplings, background.couplings)
        return BlockAverages(edge_terms, couplings, raster.has_material), background

    def _average_bodies(self, block: BlockIndex, body_indices: tuple[int, ...]) -> BlockAverages:
        return self._average_raster(block, self._rasterise_block(block, body_indices, body_indices))

    def _average_raster(self, block: BlockIndex, raster: _Raster) -> BlockAverages:
        subcells, cells = raster.subcells, average_dual_cells(raster.subcells)
        cell_widths = np.ones((6, max(NODE_SHAPE)))
        for axis, node_count in enumerate(NODE_SHAPE):
            boundaries = self._half_cell_boundaries[axis][block[axis]]
            cell_widths[axis, : node_count - 1] = np.diff(boundaries[1::2])
            cell_widths[axis + 3, :node_count] = np.diff(boundaries[::2])
        normals, has_oblique_surface = np.zeros((*BLOCK_SHAPE, 3)), cells.has_oblique_voxels
        if has_oblique_surface.any():
            add_voxel_normals(np.abs(cells.moments[..., 0, 0]), cells.has_voxels, cell_widths, normals)
        for coverage, contrasts in raster.surfaces:
            add_surface_normals(
                coverage, subcells.widths, raster.subcell_nodes, contrasts, normals, has_oblique_surface
            )
        starts = np.multiply(block, BLOCK_SHAPE)
        is_free = self._is_free_node[tuple(map(slice, starts, starts + NODE_SHAPE))]
        is_coupled = _combine_ends(has_oblique_surface, np.logical_or) & _combine_ends(is_free, np.logical_and)
        edge_terms = np.zeros((*is_coupled.shape[:3], len(self.basis), 3), np.float32)
        for axis in range(3):
            average_edges(subcells, cells.uniform_rows, is_coupled, axis, edge_terms)
        couplings = np.zeros((*BLOCK_SHAPE, WEIGHT_COUNT + len(self.basis)), np.float32)
        if is_coupled.any():
            remove_excess_loss(cells, edge_terms, is_coupled, cell_widths, self.basis)
            max_inverse = bound_inverse_permittivity(self.terms[raster.has_material], self.basis)
            compute_node_couplings(
                cells, subcells.rows, edge_terms, is_coupled, normals, cell_widths, self.basis, max_inverse, couplings
            )
        return BlockAverages(edge_terms[1:, 1:, 1:], couplings, raster.has_material)

    def _rasterise_block(
        self, block: BlockIndex, body_indices: tuple[int, ...], subdividing_indices: tuple[int, ...]
    ) -> _Raster:
        """Draw `body_indices` on the subcells that `subdividing_indices` require."""
        axes = [self._get_subdivision(axis, block[axis], subdividing_indices) for axis in range(3)]
        centres, shape = [axis.centres for axis in axes], tuple(len(axis.centres) for axis in axes)
        widths, subcell_nodes = np.zeros((3, max(shape)), np.float32), np.zeros((3, max(shape)), int)
        for axis, subdivision in enumerate(axes):
            widths[axis, : shape[axis]], subcell_nodes[axis, : shape[axis]] = subdivision.widths, subdivision.nodes
        row_indices, is_divided, coverages = np.zeros(shape, np.int32), np.zeros(shape, bool), {}
        for body_index in body_indices:
            geometry, material_index = self.layout.bodies[body_index].geometry, self.layout.material_offsets[body_index]
            if self._is_curved[body_index]:
                coverage = coverages[body_index] = compute_coverage(geometry, centres, widths)
                paint_coverage(coverage.ravel(), material_index, row_indices.ravel(), is_divided.ravel())
            else:
                geometry.rasterise_materials(row_indices, centres[0], centres[1], centres[2], material_index)
        divided = np.flatnonzero(is_divided)
        materials, fractions = self._find_mixtures(coverages, row_indices.flat[divided], divided)
        mixed_rows = np.matmul(fractions.T[:, None], self._material_rows.take(materials.T, axis=0))[:, 0]
        lowest_indices = np.where(fractions > 0, self._magnitudes[materials], np.inf).argmin(axis=0)
        min_materials = np.concatenate([np.arange(len(self.terms)), materials[lowest_indices, np.arange(len(divided))]])
        row_indices.flat[divided] = len(self.terms) + np.arange(len(divided))
        has_row = np.zeros(len(min_materials), bool)
        has_row[materials[fractions > 0]] = True
        mark_rows(row_indices.ravel(), has_row)
        nodes = np.ravel_multi_index(tuple(map(np.take, subcell_nodes, np.unravel_index(divided, shape))), NODE_SHAPE)
        surfaces = [
            (coverage, np.bincount(nodes, contrasts, math.prod(NODE_SHAPE)).reshape(NODE_SHAPE))
            for coverage, contrasts in zip(
                coverages.values(), _compute_contrasts(mixed_rows) * (fractions[1:] > 0), strict=True
            )
            if contrasts.any()
        ]
        rows, half_cell_starts = (
            np.concatenate([self._material_rows, mixed_rows]),
            np.array([axis.half_cell_starts for axis in axes]),
        )
        subcells = Subcells(row_indices, rows, min_materials, widths, half_cell_starts)
        return _Raster(subcells, subcell_nodes, has_row[: len(self.terms)], surfaces)

    def _find_mixtures(
        self, coverages: dict[int, Floats], base_materials: Integers, subcells: Integers
    ) -> tuple[Integers, Floats]:
        """Return the material indices and fractions (layer, subcell) of the divided `subcells`.

        Layer 0 is the material that fills a subcell, and the others are the curved bodies of `coverages`.
        """
        if not len(subcells):
            return np.empty((1 + len(coverages), 0), int), np.empty((1 + len(coverages), 0), np.float32)
        body_materials = np.take(self.layout.material_offsets, list(coverages))[:, None] + 0 * base_materials
        # The base hides the earlier bodies, whose material indices are lower than its own.
        fractions = compute_visible_fractions(list(coverages.values()), subcells) * (body_materials > base_materials)
        fractions = np.vstack([1 - fractions.sum(axis=0), fractions])
        return np.vstack([base_materials, body_materials]), fractions * (fractions > _ROUNDING_TOLERANCE)

    def _subdivide_axis(self, axis: int, block_index: int, body_indices: tuple[int, ...]) -> _AxisSubdivision:
        half_cell_boundaries = self._half_cell_boundaries[axis][block_index]
        boundaries = self.layout.subdivide_axis(axis, half_cell_boundaries, _SUBCELLS_PER_HALF_CELL, body_indices)
        half_cell_starts = boundaries.searchsorted(half_cell_boundaries) + 1
        centres = compute_midpoints(boundaries := np.pad(boundaries, 1, "edge"))
        nodes = np.clip(half_cell_boundaries[::2].searchsorted(centres) - 1, 0, NODE_SHAPE[axis] - 1)
        return _AxisSubdivision(
            np.clip(centres, *self._interior_bounds[:, axis]),
            np.diff(boundaries),
            np.pad(half_cell_starts, (0, 2 * (max(BLOCK_SHAPE) - BLOCK_SHAPE[axis]))),
            nodes,
        )


def _compute_contrasts(mixed_rows: Floats) -> Floats:
    """Return the contrast times the area, in cell faces, of the surface in each divided subcell.

    <ε><1/ε> - 1 is c (1 - c) times the contrast for the coverage c, and c (1 - c) has the mean 1/6.
    """
    permittivity = mixed_rows[:, REAL] + 1j * mixed_rows[:, IMAGINARY]
    inverse = mixed_rows[:, INVERSE_REAL] + 1j * mixed_rows[:, INVERSE_IMAGINARY]
    return np.asarray(6 / (2 * _SUBCELLS_PER_HALF_CELL) ** 2 * np.abs(permittivity * inverse - 1))


def _combine_ends(node_mask: Mask, operation: np.ufunc) -> Mask:
    """Apply `operation` to the two ends of the edges from all but the last local nodes: (i, j, k, component)."""
    upper_ends = (node_mask[1:, :-1, :-1], node_mask[:-1, 1:, :-1], node_mask[:-1, :-1, 1:])
    return np.asarray(operation(node_mask[:-1, :-1, :-1, None], np.stack(upper_ends, axis=-1)))


def _mark_dependents(subcell_mask: Mask, half_cell_starts: Integers) -> tuple[Mask, Mask]:
    """Return the masks of a block's edges and nodes whose averages depend on a subcell in `subcell_mask`."""
    for axis, node_count in enumerate(NODE_SHAPE):
        subcell_mask = np.logical_or.reduceat(subcell_mask, half_cell_starts[axis, : 2 * node_count : 2], axis)
    node_mask = np.lib.stride_tricks.sliding_window_view(subcell_mask, (3, 3, 3)).any(axis=(3, 4, 5))
    return _combine_ends(subcell_mask, np.logical_or)[1:, 1:, 1:], np.asarray(node_mask)


def _generate_half_cell_boundaries(lines: Floats, block_size: int) -> Iterator[Array]:
    """Yield the boundaries of the half-cells of each block's local nodes along an axis."""
    first_width, last_width = lines[1] - lines[0], lines[-1] - lines[-2]
    padded_lines = np.concatenate(
        [lines[0] - first_width * np.array([2, 1]), lines, lines[-1] + last_width * np.arange(1, block_size + 2)]
    )
    boundaries = np.interp(np.arange(2 * len(padded_lines) - 1) / 2, np.arange(len(padded_lines)), padded_lines)
    for start in range(0, len(lines) - 1, block_size):
        yield boundaries[2 * start + 1 : 2 * (start + block_size) + 6]
