"""The model of a layout on a coarse grid and its subgrids."""

import logging
from dataclasses import replace
from itertools import product

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.fdtd.conductors.factors import CorrectionFactors
from emsim.fdtd.dielectrics.barriers import Barriers
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.dielectrics.media import sample_media
from emsim.fdtd.grid import Grid, get_transverse_axes, list_locations
from emsim.fdtd.model import Model, Subgrid, discretise_layout, discretise_on_grid, require_solve_memory
from emsim.fdtd.sources.ports import PortEdges
from emsim.fdtd.subgrid.cost import choose_time_step
from emsim.fdtd.subgrid.parts import is_inside, remove_parts, select_part
from emsim.fdtd.subgrid.planning import choose_grid
from emsim.scene.layout import Layout

_logger = logging.getLogger(__name__)

_SLIVER_FRACTION = 1e-3  # of a coarse cell; it separates the two sides of a box's face when their media are sampled


def discretise_cheapest(layout: Layout, thread_count: int = 1, shares_background: bool = False) -> Model:
    """Discretise `layout` on the grid that `choose_grid` returns. Without subgrids, this is `discretise_layout`."""
    grid = choose_grid(layout, shares_background)
    require_solve_memory(layout, grid)
    try:
        return discretise_with_subgrids(layout, grid, thread_count, compute_permittivity_scales(layout, grid))
    except InputError as error:
        if not grid.boxes:
            raise
        _logger.debug("The subgrids cannot represent the scene, so it takes one mesh: %s", error)
    return discretise_layout(layout, thread_count)


def discretise_with_subgrids(
    layout: Layout,
    grid: Grid,
    thread_count: int,
    scales: Floats,
    covers_scene: bool = True,
    meshed_layout: Layout | None = None,
) -> Model:
    """Discretise `layout` on `grid` as `discretise_on_grid` does, and on each of its subgrids.

    `meshed_layout` is the layout that the subgrids were chosen for, if `layout` is only a part of it.
    """
    if not grid.boxes:
        return discretise_on_grid(layout, grid, thread_count, scales, covers_scene)
    all_bounds_mm = [box.grid.get_interior_bounds() for box in grid.boxes]
    covered_edges = [
        list_locations(0, [np.arange(low, high + (axis > 0)) for axis, (low, high) in enumerate(box.node_bounds.T)])
        for box in grid.boxes
    ]
    coarse_model = discretise_on_grid(
        remove_parts(layout, all_bounds_mm), grid, thread_count, scales, covers_scene, covered_edges
    )
    fine_models = []
    for box, bounds_mm in zip(grid.boxes, all_bounds_mm, strict=True):
        coarse_model = _remove_box(coarse_model, box.node_bounds, thread_count, scales)
        part = select_part(layout, bounds_mm)
        part = replace(part, mesh=part.mesh.replace(time_step_ps=None))
        is_enclosed = [False, *(is_inside(body.geometry.get_extended_bounds(), bounds_mm) for body in part.bodies)]
        is_required = np.repeat(is_enclosed, np.diff([0, *part.material_offsets])) & covers_scene
        fine_scales = compute_permittivity_scales(meshed_layout or layout, box.grid)
        fine_models.append(discretise_on_grid(part, box.grid, thread_count, fine_scales, is_required))
    step_s, substep_counts = choose_time_step(
        layout, grid, [model.step_s for model in (coarse_model, *fine_models)], bool(layout.mesh.time_step_ps)
    )
    _logger.debug("The coarse step is %.4g ps, and the subgrids take %s substeps", step_s * 1e12, substep_counts)
    parts, names = (coarse_model, *fine_models), [feed[0] for feed in layout.feed_port_names]
    ports_by_part = [
        dict(zip((feed[0] for feed in part.layout.feed_port_names), part.ports, strict=True)) for part in parts
    ]
    absent_ports = {
        name: PortEdges(np.empty((0, 4), int), np.empty(0), np.empty(0), np.empty(0), port.impedance_ohm)
        for ports_by_name in ports_by_part
        for name, port in ports_by_name.items()
    }

    def assign_ports(model: Model, ports_by_name: dict[str, PortEdges], part_step_s: float) -> Model:
        """Give the part every feed of the scene. Those of the other parts have no edges."""
        ports = [ports_by_name.get(name, absent_ports[name]) for name in names]
        sources = [(port.edges, port.current_density) for port in ports]
        return replace(model, ports=ports, receivers=ports, sources=sources, step_s=part_step_s)

    subgrids = tuple(
        Subgrid(replace(assign_ports(model, ports, step_s / count), is_subgrid=True), box.node_bounds, count)
        for model, ports, count, box in zip(fine_models, ports_by_part[1:], substep_counts, grid.boxes, strict=True)
    )
    return replace(assign_ports(coarse_model, ports_by_part[0], step_s), layout=layout, subgrids=subgrids)


def _remove_box(model: Model, node_bounds: Integers, thread_count: int, permittivity_scales: Floats) -> Model:
    """End the coarse grid in a magnetic wall at the box. This modifies `model.media` in place.

    An edge on the box keeps the permittivity of the part of its dual cell that lies outside. A face on the box keeps
    the part of its dual edge that lies outside, as a factor on 1/μ, and the faces inside have the factor 0.
    """
    grid = model.grid
    ranges = [np.arange(low, high + 1) for low, high in node_bounds.T]
    outer_fractions, split_lines = [], []
    for axis, (low, high) in enumerate(node_bounds.T):
        lines, widths_mm = grid.lines[axis], grid.get_cell_widths(axis)
        outer_fractions.append(np.zeros(high - low + 1))
        outer_fractions[axis][[0, -1]] = widths_mm[[low - 1, high]] / 2 / grid.get_dual_widths(axis)[[low, high]]
        inner_lines = lines[[low, high]] + _SLIVER_FRACTION * widths_mm[[low, high - 1]] * (1, -1)
        split_lines.append(np.sort(np.concatenate([lines[low - 1 : high + 2], inner_lines])))
    # In the split grid, node 1 has the outer half of the low face's dual cells, and node 2 has the inner half.
    split_grid, barriers = Grid(tuple(split_lines), np.zeros((2, 3), int)), Barriers(np.array([[1] * 3, [0] * 3]))
    split_media = sample_media(model.layout, split_grid, model.fit, thread_count, permittivity_scales, False, barriers)
    edge_groups, term_groups, face_groups, factor_groups = [], [], [], []
    for component in range(3):
        across = get_transverse_axes(component)
        edges = list_locations(
            component, [nodes[:-1] if axis == component else nodes for axis, nodes in enumerate(ranges)]
        )
        edges = edges[np.any(edges[:, None, 1:] == node_bounds, axis=1)[:, across].any(axis=1)]
        local_nodes, terms = edges[:, 1:] - node_bounds[0], np.zeros((len(edges), model.media.pool.shape[1]))
        for sides in list(product((False, True), repeat=2))[1:]:
            split_nodes, weights = local_nodes + 2, np.ones(len(edges))
            for axis, is_outer in zip(across, sides, strict=True):
                fractions = outer_fractions[axis][local_nodes[:, axis]]
                weights = weights * (fractions if is_outer else 1 - fractions)
                split_nodes[:, axis] += is_outer * (fractions > 0) * np.where(local_nodes[:, axis], 1, -1)
            terms += weights[:, None] * split_media.get_terms(component, *split_nodes.T)
        edge_groups.append(edges)
        term_groups.append(terms)

        faces = list_locations(
            component, [nodes if axis == component else nodes[:-1] for axis, nodes in enumerate(ranges)]
        )
        factors = outer_fractions[component][faces[:, 1 + component] - node_bounds[0, component]]
        is_beside_box = np.any(faces[:, None, 1:] == node_bounds - [[0], [1]], axis=1)[:, across].any(axis=1)
        face_groups.append(faces[is_beside_box | (factors > 0)])
        factor_groups.append(factors[is_beside_box | (factors > 0)])
    pool_indices, components, lanes = model.media.allocate_private_slots(np.concatenate(edge_groups))
    model.media.pool[pool_indices, :, components, lanes] = np.concatenate(term_groups)
    walls = CorrectionFactors.from_rows(np.concatenate(face_groups), np.concatenate(factor_groups), grid)
    return replace(model, magnetic_corrections=model.magnetic_corrections.replace_values(walls, grid))
