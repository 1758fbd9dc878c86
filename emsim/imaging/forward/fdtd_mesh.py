"""The 3D mesh of a forward model, and the projection of the voxels onto its edges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from emsim.core.constants import EPSILON_0, MM, Floats, Integers
from emsim.core.errors import InputError
from emsim.fdtd.conductors.factors import find_rows, get_keys
from emsim.fdtd.dielectrics.dispersion_correction import (
    compute_permittivity_scales,
    compute_time_step_correction,
    correct_debye_terms,
)
from emsim.fdtd.dielectrics.media import sample_media
from emsim.fdtd.grid import Grid, get_edge_nodes, list_locations
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import Model
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.subgrid.discretisation import discretise_with_subgrids
from emsim.fdtd.subgrid.planning import choose_grid
from emsim.geometry.base import compute_midpoints, has_overlap
from emsim.imaging.forward.voxel_grid import GRID_NAME, VoxelGrid, fill_grid
from emsim.materials.debye_fit import DebyeFit
from emsim.materials.model import Material
from emsim.scene.layout import Body, Layout, Zone

_DENSEST, _VACUUM = "densest voxel", "emptiest voxel"
_CELLS_PER_VOXEL = {"draft": 1, "normal": 1, "fine": 2}  # along each side, at least
_SUBGRID_CLEARANCE_CELLS = 2  # so that no edge with a voxel in its cell lies on an interface
_TRACER_LOSS_TANGENT = 1e-2
_FRACTION_TOLERANCE = 1e-3  # well above the square of that loss tangent, by which the tracer changes the averaging


def add_map_zone(layout: Layout, voxels: VoxelGrid, max_permittivity: float) -> Layout:
    """Return `layout` with a zone, so that its mesh and time step suit any permittivity up to `max_permittivity`.

    The zone asks for a mesh line on each face of the voxels. An edge then crosses no face, and the plain mean of ε over
    its cell is the right average.
    """
    materials = {_DENSEST: Material(permittivity=max_permittivity), _VACUUM: Material(permittivity=1)}
    voxel_mm, mesh = np.array(voxels.voxel_mm), layout.mesh
    # The mesh generator keeps the lines that are over half a cell apart.
    cell_mm = min(voxel_mm.max(), 1.9 * voxel_mm.min()) / _CELLS_PER_VOXEL[layout.accuracy]
    strides = ((mesh.cell_mm or cell_mm) / mesh.refinement / voxel_mm + 1e-9).astype(int).clip(1)
    zone = Zone(
        GRID_NAME,
        voxels.box.get_bounds(),
        tuple(materials),
        cell_mm * ACCURACY_SETTINGS[layout.accuracy].cells_across_tumour,
        includes_background=True,
        planes_mm=tuple(
            np.union1d(planes_mm[::stride], planes_mm[-1:])
            for planes_mm, stride in zip(voxels.planes_mm, strides, strict=True)
        ),
    )
    return replace(layout, materials={**layout.materials, **materials}, zones=(zone,))


def choose_map_grid(layout: Layout, voxels: VoxelGrid) -> Grid:
    """Return the cheapest grid if its subgrids are clear of the voxels, and otherwise the plain one."""
    grid, bounds_mm = choose_grid(layout), voxels.box.get_bounds()
    nodes = grid.find_nearest_nodes(bounds_mm) + np.outer([-1, 1], np.full(3, _SUBGRID_CLEARANCE_CELLS))
    if any(has_overlap(nodes, box.node_bounds) for box in grid.boxes):
        grid = make_grid(layout)
    is_outside = np.abs(bounds_mm.clip(*grid.get_interior_bounds()) - bounds_mm) > 1e-9
    if np.any(is_outside & (grid.absorber_cell_counts > 0)):  # a metal wall may cut the grid
        raise InputError(GRID_NAME, "extends beyond the domain that [mesh] sets", "Enlarge the domain.")
    return grid


def find_cell_ranges(grid: Grid, voxels: VoxelGrid) -> list[slice]:
    """Return, for each axis, the cells that the voxels overlap."""
    return [
        slice(
            max(lines.searchsorted(planes_mm[0] + 1e-9) - 1, 0),
            min(lines.searchsorted(planes_mm[-1] - 1e-9), len(lines) - 1),
        )
        for lines, planes_mm in zip(grid.lines, voxels.planes_mm, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class MapMesh:
    """One view. An edge has the Debye terms of the other bodies in its cell, plus a weighted sum of voxels."""

    model: Model
    """Its edges in the grid have only the terms of the other bodies."""
    projection: Any
    """(edge, voxel): each voxel's weight in the edge's ε, times the edge's `volumes_m3`."""
    volumes_m3: Floats
    """The volume of each edge's cell, times the factors that the solver applies to its ε."""
    component_starts: tuple[int, ...]
    pool_indices: Integers
    """The index of each edge's ε∞ in the flattened pool of the model's media."""
    field_indices: Integers
    dispersion_coefficient: float
    """a in the factor 1 - a·ε′ on a voxel's permittivity, which corrects the mesh's numerical dispersion."""

    def build_model(self, permittivity: Floats, conductivity_s_m: Floats) -> Model:
        """Return the model with these maps."""
        pool = self.model.media.pool.copy()
        scales = 1 - self.dispersion_coefficient * permittivity.ravel()
        for term_index, values in enumerate((permittivity, conductivity_s_m)):
            edge_values = self.projection @ (values.ravel() * scales) / self.volumes_m3
            pool.ravel()[self.pool_indices + term_index * pool[0, 0].size] += edge_values
        return replace(self.model, media=replace(self.model.media, pool=pool))


def discretise_maps(
    layout: Layout, grid: Grid, voxels: VoxelGrid, antenna_bodies: Sequence[Body], thread_count: int
) -> MapMesh:
    """Discretise `layout`, which has the zone of `add_map_zone`, with the voxels left empty."""
    scales = compute_permittivity_scales(layout, grid)
    try:
        model = discretise_with_subgrids(layout, grid, thread_count, scales, covers_scene=False)
    except InputError:
        if not grid.boxes:
            raise
        return discretise_maps(layout, make_grid(layout), voxels, antenna_bodies, thread_count)
    edges, overlaps = _find_overlaps(grid, voxels)
    fractions, other_terms = _split_edge_terms(model, edges, voxels, antenna_bodies, scales, thread_count)
    is_changed = (fractions > 0) & ~model.conductor_loss.zero_field_edges[*edges.T]
    edges, fractions, overlaps = edges[is_changed], fractions[is_changed], overlaps[is_changed]
    if not len(edges):
        raise InputError(GRID_NAME, "lies entirely in metal or in an antenna", "Check center_mm and voxel_mm.")
    for name, sheet in model.sheets.items():
        if np.any(find_rows(edges, sheet.port_edges.edges, grid) >= 0):
            cause = "lies in the grid of the maps, which would change its mode"
            raise InputError(name, cause, "Move the port or the grid.")

    media = replace(model.media, pool_indices=model.media.pool_indices.copy())
    slots, components, lanes = media.allocate_private_slots(edges)
    media.pool[slots, :, components, lanes] = other_terms[is_changed]
    # A coupling at an oblique interface would depend on the maps too.
    is_coupled = np.isin(get_keys(media.couplings.nodes, grid), get_keys(get_edge_nodes(edges), grid))
    media.couplings = media.couplings.select_nodes(~is_coupled)
    volumes_m3 = (
        np.prod(grid.get_edge_sizes(edges), axis=0) * MM**3 * model.electric_corrections.get_values(edges, grid)
    )
    volumes_m3 *= compute_time_step_correction(layout.frequencies_hz, model.step_s)
    return MapMesh(
        replace(model, media=media),
        sparse.diags_array(fractions * volumes_m3 / overlaps.sum(axis=1)) @ overlaps,
        volumes_m3,
        tuple(edges[:, 0].searchsorted(range(3)).tolist()),
        np.ravel_multi_index((slots, 0, components, lanes), media.pool.shape),
        model.reduced_grid.get_field_indices(edges)[0],
        (1 - scales[list(layout.materials).index(_DENSEST)]) / (layout.materials[_DENSEST].permittivity or 1),
    )


def _find_overlaps(grid: Grid, voxels: VoxelGrid) -> tuple[Integers, Any]:
    """Return the sorted edges whose cells overlap the voxels, and the volumes of the overlaps: (edge, voxel)."""

    def compute_axis_overlaps(axis: int, is_dual: bool) -> tuple[Integers, Any]:
        lines, planes_mm = grid.lines[axis], voxels.planes_mm[axis]
        limits_mm = np.append(lines[0], compute_midpoints(lines)) if is_dual else lines
        lengths_mm = np.minimum(limits_mm[1:, None], planes_mm[1:]) - np.maximum(limits_mm[:-1, None], planes_mm[:-1])
        lengths_mm[lengths_mm < 1e-9] = 0
        indices = np.flatnonzero(lengths_mm.any(axis=1))
        return indices, sparse.csr_array(lengths_mm[indices])

    edges, overlaps = [], []
    for component in range(3):
        ranges, factors = zip(*(compute_axis_overlaps(axis, axis != component) for axis in range(3)), strict=True)
        edges.append(list_locations(component, ranges))
        overlaps.append(reduce(lambda left, right: sparse.kron(left, right, format="csr"), factors))
    return np.concatenate(edges), sparse.vstack(overlaps, format="csr")


def _split_edge_terms(
    model: Model, edges: Integers, voxels: VoxelGrid, antenna_bodies: Sequence[Body], scales: Floats, thread_count: int
) -> tuple[Floats, Floats]:
    """Return the weight w of the maps on each edge, and the Debye terms T - w·T_background of the other bodies.

    T is the solver's average with the background in the voxels, so that maps of the background leave an antenna as it
    is. w is the fraction of the edge's cell that the maps fill, which a slightly lossy tracer material measures. Where
    an antenna's dielectric is in series with the maps, w is lowered until the edge is passive for all maps.
    """
    layout = replace(model.layout, zones=())
    barriers = replace(model.barriers, node_bounds=np.array([[1] * 3, [0] * 3]), cut_body_indices=())

    def sample_terms(material: str, fit: DebyeFit, material_scales: Floats) -> Floats:
        filled_layout = fill_grid(layout, voxels, material, antenna_bodies)
        media = sample_media(filled_layout, model.grid, fit, thread_count, material_scales, False, barriers)
        return media.get_terms(*edges.T)

    tracer_s_m = _TRACER_LOSS_TANGENT * 2 * np.pi * layout.frequencies_hz[[0, -1]].mean() * EPSILON_0
    tracer_terms = np.array([[1, tracer_s_m * (name == _DENSEST)] for name in layout.materials])
    tracer_fit = DebyeFit(np.empty(0), tracer_terms, model.fit.max_relative_errors)
    fractions = sample_terms(_DENSEST, tracer_fit, np.ones(len(scales)))[:, 1].astype(float) / tracer_s_m
    fractions[fractions < _FRACTION_TOLERANCE] = 0
    is_filled = fractions > 1 - _FRACTION_TOLERANCE

    terms = sample_terms(layout.background, model.fit, scales)
    background_index = list(layout.materials).index(layout.background)
    background_terms = correct_debye_terms(model.fit, scales, layout.frequencies_hz)[background_index]
    for term_index, min_value in enumerate(np.eye(len(background_terms))[0]):
        if (excess := background_terms[term_index] - min_value) > 0:
            fractions = fractions.clip(0, np.maximum(terms[:, term_index] - min_value, 0) / excess)
    fractions[is_filled] = 1
    return fractions, (terms - fractions[:, None] * background_terms).clip(0) * ~is_filled[:, None]
