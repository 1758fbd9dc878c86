"""The parts of a layout that lie in a subgrid, and those that remain for the coarse grid."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.fdtd.grid import Grid
from emsim.fdtd.monitors.zone_monitor import HALO_CELLS
from emsim.geometry.base import has_overlap
from emsim.scene.layout import Layout

_SIDE_SIGNS = np.array([[-1], [1]])
_OUTER_CELLS = 2  # the coarse cells around a box that a subdomain must keep


def is_inside(bounds: Floats, outer_bounds: Floats) -> bool:
    return bool(np.all(outer_bounds[0] <= bounds[0]) and np.all(bounds[1] <= outer_bounds[1]))


def select_part(layout: Layout, bounds_mm: Floats) -> Layout:
    """Return the bodies, zones, ports and loads that overlap `bounds_mm`."""
    return replace(
        layout,
        bodies=tuple(body for body in layout.bodies if has_overlap(body.geometry.get_extended_bounds(), bounds_mm)),
        zones=tuple(zone for zone in layout.zones if has_overlap(zone.bounds_mm, bounds_mm)),
        ports={name: port for name, port in layout.ports.items() if has_overlap(port.get_bounds(), bounds_mm)},
        loads={name: load for name, load in layout.loads.items() if has_overlap(load.get_bounds(), bounds_mm)},
    )


def remove_parts(layout: Layout, all_bounds_mm: Sequence[Floats]) -> Layout:
    """Return the layout without the bodies, ports and loads that lie inside any of `all_bounds_mm`."""

    def is_kept(bounds_mm: Floats) -> bool:
        return not any(is_inside(bounds_mm, outer_bounds_mm) for outer_bounds_mm in all_bounds_mm)

    return replace(
        layout,
        bodies=tuple(body for body in layout.bodies if is_kept(body.geometry.get_extended_bounds())),
        ports={name: port for name, port in layout.ports.items() if is_kept(port.get_bounds())},
        loads={name: load for name, load in layout.loads.items() if is_kept(load.get_bounds())},
    )


def has_inclusion_in_box(layout: Layout, grid: Grid) -> bool:
    """Return whether an inclusion may change the medium in a box of `grid`. It then needs a full solve."""
    all_nodes = [grid.find_nearest_nodes(body.geometry.get_bounds()) for body in layout.bodies if body.is_inclusion]
    return any(
        has_overlap(nodes + HALO_CELLS * _SIDE_SIGNS, box.node_bounds) for nodes in all_nodes for box in grid.boxes
    )


def extend_to_box(grid: Grid, bounds_mm: Floats) -> Floats:
    """Return the bounds of the box that contains `bounds_mm`, with the cells around it, or else `bounds_mm` itself."""
    for box in grid.boxes:
        if is_inside(bounds_mm, box.grid.get_interior_bounds()):
            return grid.get_node_positions(box.node_bounds + _OUTER_CELLS * _SIDE_SIGNS)
    return bounds_mm


def copy_boxes(grid: Grid, subdomain_grid: Grid, node_offset: Integers, metal_bounds_mm: Sequence[Floats]) -> Grid:
    """Return `subdomain_grid` with the boxes of `grid` that lie in any of `metal_bounds_mm`, from `extend_to_box`.

    A node's index in the subdomain is its index in `grid` minus `node_offset`.
    """
    boxes = [
        replace(box, node_bounds=box.node_bounds - node_offset)
        for box in grid.boxes
        if any(is_inside(box.grid.get_interior_bounds(), bounds_mm) for bounds_mm in metal_bounds_mm)
    ]
    return replace(subdomain_grid, boxes=tuple(boxes))
