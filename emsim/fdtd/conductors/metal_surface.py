"""The surface of the discretised metal, as faces and wire edges."""

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.fdtd.grid import UNIT_STEPS, Grid, get_transverse_axes


def find_metal_surface(is_metal: Mask, grid: Grid) -> tuple[Integers, Integers]:
    """Return the exposed metal faces and the metal edges that bound no metal face, outside the absorbing layer.

    `is_metal` is the mask of edges, (component, i, j, k). A face is metal if its four edges are. It is exposed unless
    both of its cells are enclosed by metal faces or lie outside the grid. Both results are sorted rows of
    (component, i, j, k). The masks are False on the last mesh line of an axis that they span, so they can be rolled.
    """
    is_face = np.empty_like(is_metal)
    for axis in range(3):
        u, v = get_transverse_axes(axis)
        is_face[axis] = is_metal[u] & np.roll(is_metal[u], -1, v) & is_metal[v] & np.roll(is_metal[v], -1, u)
    is_solid = np.logical_and.reduce([is_face[axis] & np.roll(is_face[axis], -1, axis) for axis in range(3)])
    is_solid[-1] = is_solid[:, -1] = is_solid[:, :, -1] = True
    is_exposed, is_wire = is_face.copy(), is_metal.copy()
    for axis in range(3):
        u, v = get_transverse_axes(axis)
        is_exposed[axis] &= ~(is_solid & np.roll(is_solid, 1, axis))
        is_wire[axis] &= ~(is_face[u] | np.roll(is_face[u], 1, v) | is_face[v] | np.roll(is_face[v], 1, u))
    low_node, high_node = grid.absorber_cell_counts[0], grid.shape - grid.absorber_cell_counts[1]

    def select_interior(locations: Integers, steps: Integers) -> Integers:
        nodes = locations[:, 1:]
        return locations[np.all((nodes >= low_node) & (nodes + steps[locations[:, 0]] <= high_node), axis=1)]

    return select_interior(np.argwhere(is_exposed), 1 - UNIT_STEPS), select_interior(np.argwhere(is_wire), UNIT_STEPS)


def get_element_bounds(faces: Integers, edges: Integers, grid: Grid) -> Floats:
    """Return the lowest and highest corner in mm of each of `faces` and then of `edges`: (element, corner, axis)."""
    nodes = np.concatenate([faces[:, 1:], edges[:, 1:]])
    steps = np.concatenate([1 - UNIT_STEPS[faces[:, 0]], UNIT_STEPS[edges[:, 0]]])
    return grid.get_node_positions(np.stack([nodes, nodes + steps], axis=1))
