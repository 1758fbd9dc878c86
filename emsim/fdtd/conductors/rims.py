"""Corrections for the singular field at the straight rims of aligned metal, from the cross-section at each rim."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from emsim.core.constants import Array, Floats, Integers, Mask
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM, list_conductors
from emsim.fdtd.conductors.cross_section import CrossSection, compute_section_factors
from emsim.fdtd.conductors.factors import get_keys, get_mask_values, get_node_edges
from emsim.fdtd.conductors.links import Links, expand_links, get_link_lengths, get_transverse_directions
from emsim.fdtd.conductors.metal_edges import Metal
from emsim.fdtd.conductors.sheets import FactorGroup
from emsim.fdtd.grid import UNIT_STEPS, Grid, get_transverse_axes
from emsim.fdtd.propagation import get_centre_frequency_hz
from emsim.geometry.base import compute_midpoints, find_overlaps
from emsim.geometry.plate import Plate
from emsim.geometry.volume import find_bounding_slices
from emsim.scene.layout import Layout

# The cross-section extends at least this many times the rim's longest link. Farther away, the mesh resolves the field.
_SECTION_RADIUS = 2.9
# Lengths and permittivities are rounded to these steps of their logarithm, so that similar rims share one solve.
_LENGTH_STEP, _PERMITTIVITY_STEP = 1 / 32, 1 / 2

SectionKey = tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...], bytes, bytes]
"""The lines along both axes, the foil spans, the metal mask and the permittivity levels of a cross-section."""


def compute_rim_factors(layout: Layout, grid: Grid, metal: Metal) -> tuple[list[FactorGroup], list[FactorGroup]]:
    """Return the factors on ε and on 1/μ of the links that leave knife edges and right angles.

    The factor on 1/μ is that on ε of the same cross-section in vacuum, since H is normal to the static E there.
    """
    background_layout = layout.remove_inclusions()
    electric_links, magnetic_links, normal_links = list[Links](), list[Links](), list[Links]()
    end_groups = list[FactorGroup]()
    for axis in range(3):
        nodes, is_open = _find_rim_nodes(grid, metal, axis)
        if not len(nodes):
            continue
        factors = _compute_link_factors(background_layout, grid, metal, axis, nodes)
        for index, (outward_axis, sign) in enumerate(get_transverse_directions(axis)):
            mask = is_open[index]
            electric_factors, magnetic_factors = factors[mask, :, index % 2, (1 + sign) // 2].T
            links = Links(axis, outward_axis, sign, nodes[mask], electric_factors)
            continues_face = ~is_open[index - 2, mask]
            for selected_links, rows in ((electric_links, continues_face), (normal_links, ~continues_face)):
                selected_links.append(replace(links, nodes=links.nodes[rows], factors=links.factors[rows]))
            magnetic_links.append(replace(links, factors=magnetic_factors))
            end_groups += _compute_end_factors(grid, metal, links, continues_face)
    normal_groups = list(_compute_normal_edge_factors(grid, metal, normal_links))
    return expand_links(electric_links)[0] + normal_groups + end_groups, expand_links(magnetic_links)[1]


def _compute_normal_edge_factors(grid: Grid, metal: Metal, normal_links: list[Links]) -> Iterator[FactorGroup]:
    """Yield the factors on ε of the edges that leave a rim normal to its sheet, including those at the corners.

    In cells much wider than the distance to the next conductor, the field fills only the share θ / 2π of such an edge's
    dual face, where θ is the angle of the metal at its node. The elastance 1/f - 1 that the factor f must add is then
    proportional to 2π / θ - 1. That is 1 on a straight rim, 3 at a convex corner and 1/3 at a concave one.
    """
    for normal_axis, sign in product(range(3), (1, -1)):
        rims = [links for links in normal_links if (links.outward_axis, links.sign) == (normal_axis, sign)]
        if not rims:
            continue
        nodes = np.concatenate([links.nodes + end * UNIT_STEPS[links.axis] for links in rims for end in (0, 1)])
        factors = np.concatenate([np.tile(links.factors, 2) for links in rims])
        rim_axes = np.concatenate([np.full(2 * len(links.nodes), links.axis) for links in rims])
        _, node_indices, counts = np.unique(get_keys(nodes, grid), return_inverse=True, return_counts=True)
        is_corner = (counts[node_indices] == 2) & (np.bincount(node_indices, rim_axes)[node_indices] == 3 - normal_axis)
        elastances = (np.bincount(node_indices, 1 / factors - 1) / counts)[node_indices]
        is_corner &= elastances > 0
        edges = get_node_edges(nodes[is_corner])[0]
        edge_counts = np.sum(get_mask_values(metal.edges, edges) & (edges[..., 0] != normal_axis), axis=0)
        quadrant_counts = edge_counts - 1
        factors[is_corner] = 1 / (1 + (4 / quadrant_counts - 1) * elastances[is_corner])
        yield normal_axis, nodes + min(sign, 0) * UNIT_STEPS[normal_axis], factors


def _compute_end_factors(grid: Grid, metal: Metal, links: Links, continues_face: Mask) -> Iterator[FactorGroup]:
    """Yield the factor on ε at each end of a rim, for the links that continue a metal face into a narrow gap.

    The link's dual face has the height h, normal to the metal. The field lines across a gap of width g are arcs of
    radius g/2 and more. If g/2 < h, most of the link's capacitance therefore extends beyond the end of the gap by only
    g / (2h) of the dual face's share q that lies there. The factor f becomes f (1 - q + q g / (2h)).
    """
    axis, outward_axis = links.axis, links.outward_axis
    widths_mm, lines = grid.get_cell_widths(axis), grid.lines[outward_axis]
    for end in (0, 1):
        next_nodes = links.nodes + (2 * end - 1) * UNIT_STEPS[axis]
        is_end = continues_face & (next_nodes[:, axis] >= 0) & (next_nodes[:, axis] < len(widths_mm))
        is_end &= ~metal.edges[axis, *next_nodes.T]
        nodes = links.nodes[is_end]
        ray_nodes = (
            nodes[:, None] + (np.arange(len(lines)) - nodes[:, [outward_axis]])[..., None] * UNIT_STEPS[outward_axis]
        )
        distances_mm = links.sign * (lines - lines[nodes[:, [outward_axis]]])
        is_opposite = metal.edges[axis, *np.moveaxis(ray_nodes, -1, 0)] & (distances_mm > 0)
        gaps_mm = distances_mm.min(axis=1, where=is_opposite, initial=np.inf)
        reaches = np.minimum(gaps_mm / 2 / grid.get_dual_sizes(nodes)[:, 3 - axis - outward_axis], 1)
        inner_mm, outer_mm = widths_mm[nodes[:, axis]], widths_mm[next_nodes[is_end, axis]]
        start_nodes = nodes + end * UNIT_STEPS[axis] + min(links.sign, 0) * UNIT_STEPS[outward_axis]
        yield outward_axis, start_nodes, links.factors[is_end] * (inner_mm + reaches * outer_mm) / (inner_mm + outer_mm)


def _find_rim_nodes(grid: Grid, metal: Metal, axis: int) -> tuple[Integers, Mask]:
    """Return the lower nodes of the rims' edges along `axis`, and whether each link is open: (direction, node)."""
    if not metal.planar_mask[axis].any():
        return np.empty((0, 3), int), np.empty((4, 0), bool)
    bounding_slices = find_bounding_slices(metal.planar_mask[axis])
    nodes = np.argwhere(metal.planar_mask[axis][bounding_slices]) + [axis_slice.start for axis_slice in bounding_slices]
    nodes = nodes[np.delete((nodes > 0) & (nodes < grid.shape), axis, axis=1).all(axis=1)]
    face_masks = []
    for outward_axis, sign in get_transverse_directions(axis):
        start_nodes = nodes + min(sign, 0) * UNIT_STEPS[outward_axis]
        face_masks.append(
            metal.edges[outward_axis, *start_nodes.T]
            & metal.edges[outward_axis, *(start_nodes + UNIT_STEPS[axis]).T]
            & metal.edges[axis, *(nodes + sign * UNIT_STEPS[outward_axis]).T]
        )
    has_face = np.array(face_masks)
    is_rim = has_face.any(axis=0) & ~(has_face[:2] & has_face[2:]).any(axis=0)
    return nodes[is_rim], ~has_face[:, is_rim]


def _compute_link_factors(layout: Layout, grid: Grid, metal: Metal, axis: int, nodes: Integers) -> Floats:
    """Return the factors on the links of each rim edge: (node, with dielectrics or in vacuum, link's axis, side)."""
    transverse_axes = list(get_transverse_axes(axis))
    foil_spans_mm = _find_foil_spans(layout, grid, nodes)[:, transverse_axes]
    permittivities = np.abs(layout.compute_permittivities(get_centre_frequency_hz(layout.frequencies_hz)))
    permittivity_levels = np.round(np.log(permittivities) / _PERMITTIVITY_STEP).astype(np.int8)
    factors, attached_indices = np.empty((len(nodes), 2, 2, 2)), _list_attached_dielectrics(layout)
    line_indices = np.unique(nodes[:, transverse_axes], axis=0, return_inverse=True)[1]
    for rows in np.split(line_indices.argsort(kind="stable"), np.bincount(line_indices).cumsum()[:-1]):
        node, cell_indices = nodes[rows[0]], nodes[rows, axis]
        unit_mm = get_link_lengths(grid, axis, node[None]).max()
        offsets = [(grid.lines[i] - grid.lines[i][node[i]]) / unit_mm for i in transverse_axes]
        windows = [_find_window(axis_offsets) for axis_offsets in offsets]
        lines = [_round_lines(axis_offsets[window]) for axis_offsets, window in zip(offsets, windows, strict=True)]
        masks = _extract_metal_masks(metal, axis, cell_indices, windows)
        material_indices = _sample_materials(layout, grid, axis, cell_indices, windows, None)
        if attached_indices != layout.dielectric_body_indices:
            attached_materials = _sample_materials(layout, grid, axis, cell_indices, windows, attached_indices)
            u, v = (2 * (node[i] - window.start) for i, window in zip(transverse_axes, windows, strict=True))
            is_apart = (material_indices == attached_materials)[:, u - 2 : u + 2, v - 2 : v + 2].all(axis=(1, 2))
            material_indices[is_apart] = attached_materials[is_apart]
        levels = permittivity_levels[material_indices]
        spans = _round_lengths(foil_spans_mm[rows] / unit_mm)
        factors_by_content: dict[bytes, list[Floats]] = {}
        for row, mask, section_levels, span in zip(rows, masks, levels, spans, strict=True):
            if (content := mask.tobytes() + section_levels.tobytes() + span.tobytes()) not in factors_by_content:
                factors_by_content[content] = [
                    _look_up_factors(lines, span, mask, relative_levels)
                    for relative_levels in (section_levels - section_levels.min(), 0 * section_levels)
                ]
            factors[row] = factors_by_content[content]
    return factors


def _list_attached_dielectrics(layout: Layout) -> list[int]:
    """Return the indices of the dielectrics, other than tissue, whose bounds touch those of a conductor.

    Any other dielectric is part of a cross-section only where it enters the cells at the rim. Farther away, the
    network's error at its surface would be charged to the rim's links, and would detune a resonator.
    """
    metal_bounds = [body.geometry.get_extended_bounds() for body in layout.bodies if body.is_metal]
    margins_mm, is_tissue = np.array([[-1], [1]]) * CONTACT_TOLERANCE_MM, layout.compute_tissue_body_mask()
    return [
        index
        for index in layout.dielectric_body_indices
        if not is_tissue[index]
        and find_overlaps(
            np.array(metal_bounds), layout.bodies[index].geometry.get_extended_bounds() + margins_mm
        ).any()
    ]


def _find_foil_spans(layout: Layout, grid: Grid, nodes: Integers) -> Floats:
    """Return the faces of a foil that is meshed as a sheet, relative to its nodes, or zeros: (node, axis, side)."""
    spans_mm = np.zeros((len(nodes), 3, 2))
    for conductor in list_conductors(layout.bodies):
        if conductor.radius_mm or not (conductor.is_aligned or isinstance(conductor.geometry, Plate)):
            continue
        min_node, max_node = grid.find_nearest_nodes(conductor.corners)
        is_collapsed = (min_node == max_node) & np.isfinite(conductor.extents)
        for axis in np.flatnonzero(is_collapsed & (conductor.extents > CONTACT_TOLERANCE_MM)):
            thickness_mm = conductor.extents[axis]
            low_mm = np.clip(conductor.corners[0, axis] - grid.lines[axis][min_node[axis]], -thickness_mm, 0)
            is_on_foil = np.all((min_node <= nodes) & (nodes <= max_node), axis=1)
            spans_mm[is_on_foil, axis] = low_mm, low_mm + thickness_mm
    return np.where(np.abs(spans_mm) > CONTACT_TOLERANCE_MM / 2, spans_mm, 0)


def _find_window(offsets: Floats) -> slice:
    """Return the lines that cover `_SECTION_RADIUS` on both sides of the offset 0, within the grid."""
    start, last = offsets.searchsorted([-_SECTION_RADIUS, _SECTION_RADIUS])
    return slice(max(start - 1, 0), min(last + 1, len(offsets)))


def _round_lengths(lengths: Floats) -> Floats:
    logarithms = np.log(np.abs(lengths), out=np.zeros(lengths.shape), where=lengths != 0)
    return np.asarray(np.sign(lengths) * np.exp(np.round(logarithms / _LENGTH_STEP) * _LENGTH_STEP))


def _round_lines(offsets: Floats) -> Floats:
    """Round the cell widths between `offsets`, and return the resulting offsets. The offset 0 is kept."""
    widths, origin = _round_lengths(np.diff(offsets)), np.abs(offsets).argmin()
    return np.concatenate([-widths[:origin][::-1].cumsum()[::-1], [0], widths[origin:].cumsum()])


def _extract_metal_masks(metal: Metal, axis: int, cell_indices: Integers, windows: list[slice]) -> Mask:
    """Return `CrossSection.metal_mask` in each of the cells along `axis`. A link is metal if its whole face is."""
    u_axis, v_axis = get_transverse_axes(axis)
    edges = metal.edges.transpose(0, 1 + axis, 1 + u_axis, 1 + v_axis)[:, :, *windows]
    is_node = edges[axis, cell_indices]
    u_sides, v_sides = (edges[i, cell_indices] & edges[i, cell_indices + 1] for i in (u_axis, v_axis))
    masks = np.zeros((len(cell_indices), 2 * is_node.shape[1] - 1, 2 * is_node.shape[2] - 1), bool)
    masks[:, ::2, ::2] = is_node
    masks[:, 1::2, ::2] = u_links = u_sides[:, :-1] & is_node[:, :-1] & is_node[:, 1:]
    masks[:, ::2, 1::2] = v_links = v_sides[..., :-1] & is_node[..., :-1] & is_node[..., 1:]
    masks[:, 1::2, 1::2] = u_links[..., :-1] & u_links[..., 1:] & v_links[:, :-1] & v_links[:, 1:]
    return masks


def _sample_materials(
    layout: Layout, grid: Grid, axis: int, cell_indices: Integers, windows: list[slice], body_indices: list[int] | None
) -> Integers:
    """Return the material index at the centre of each quarter cell: (cell along `axis`, u, v)."""
    transverse_axes = get_transverse_axes(axis)
    coordinates = {axis: compute_midpoints(grid.lines[axis])[cell_indices]}
    for i, window in zip(transverse_axes, windows, strict=True):
        lines = grid.lines[i][window]
        coordinates[i] = (lines[:-1, None] + np.diff(lines)[:, None] * [0.25, 0.75]).ravel()
    x, y, z = (np.clip(coordinates[i], *grid.get_interior_bounds()[:, i]) for i in range(3))
    return layout.rasterise_materials(x, y, z, body_indices).transpose(axis, *transverse_axes)


def _look_up_factors(lines: list[Floats], spans: Floats, mask: Mask, levels: Array) -> Floats:
    """Return the factors of a cross-section, from the solve that it shares with its reflections and rotations."""
    candidates = []
    for axes, signs in product(((0, 1), (1, 0)), product((1, -1), repeat=2)):
        axis_signs, flips = list(zip(axes, signs, strict=True)), np.s_[:: signs[0], :: signs[1]]
        u_lines, v_lines = (tuple((sign * lines[i][::sign]).tolist()) for i, sign in axis_signs)
        faces = tuple(face for i, sign in axis_signs for face in (sign * spans[i, ::sign]).tolist())
        mask_bytes, level_bytes = (array.transpose(axes)[flips].tobytes() for array in (mask, levels))
        candidates.append(((u_lines, v_lines, faces, mask_bytes, level_bytes), axes, signs))
    key, axes, signs = min(candidates)
    return np.array([_compute_cached_factors(key)[i, :: signs[i]] for i in axes])


@lru_cache(maxsize=4096)
def _compute_cached_factors(key: SectionKey) -> Floats:
    u_lines, v_lines, faces, mask_bytes, level_bytes = key
    mask = np.frombuffer(mask_bytes, bool).reshape(2 * len(u_lines) - 1, -1)
    levels = np.frombuffer(level_bytes, np.int8).reshape(len(mask) - 1, -1)
    lines = np.array(u_lines), np.array(v_lines)
    return compute_section_factors(
        CrossSection(lines, mask, np.reshape(faces, (2, 2)), np.exp(_PERMITTIVITY_STEP * levels.astype(float)))
    )
