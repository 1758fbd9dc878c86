"""Figures of the layers of a circuit board and of the parts of a 3D file, in the file's own coordinates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import shapely
from matplotlib import colormaps
from matplotlib.collections import EllipseCollection, PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from shapely.plotting import patch_from_polygon

from emsim.core.constants import AXES, Floats
from emsim.formats.boards.model import CircuitBoard
from emsim.formats.mesh_files import Part
from emsim.geometry.surface import Surface
from emsim.visualisation.style import Panel, add_legend, draw_panels, escape_text

_COPPER_COLOUR, _SUBSTRATE_COLOUR = "#d9822b", "#dcebd5"
_MAX_LABEL_COUNT = 40
_MAX_LEGEND_COUNT = 12
_PIXEL_COUNT = 400
_VIEW_AXES = np.array([[1, 1, 0], [-1, 1, 2], [1, -1, 1]]) / np.sqrt([[2], [6], [3]])
"""The right, the up and the viewer's direction of the isometric view."""


def draw_circuit_board(board: CircuitBoard, title: str) -> Figure:
    """Return a figure with a panel for each copper layer, as seen from the top."""
    panels = [Panel(partial(_draw_layer, board, index)) for index in range(max(len(board.copper_layers), 1))]
    return draw_panels(panels, title, 2 if len(panels) == 4 else None)


def _draw_layer(board: CircuitBoard, index: int, axes: Any) -> None:
    def add_area(area: Any, colour: str, **style: Any) -> None:
        if area.area:
            area = shapely.orient_polygons(shapely.transform(area, lambda points: points * (1, board.y_sign)))
            axes.add_patch(patch_from_polygon(area, facecolor=colour, **style))

    add_area(board.outline, _SUBSTRATE_COLOUR, edgecolor="black", linewidth=0.5)
    for layer in board.copper_layers[index : index + 1]:
        add_area(layer.copper, _COPPER_COLOUR, linewidth=0)
        axes.set_title(escape_text(f"{layer.name}, {layer.copper.area:.5g} mm²"))  # type: ignore[union-attr]
    if holes := [
        hole
        for hole in board.holes
        if not hole.copper_range or min(hole.copper_range) <= index <= max(hole.copper_range)
    ]:
        starts, ends = np.array([(hole.start, hole.end) for hole in holes]).swapaxes(0, 1) * (1, board.y_sign)
        diameters_mm, steps = np.array([hole.diameter_mm for hole in holes]), (ends - starts) @ (1, 1j)
        colours = ["black" if hole.is_plated else "white" for hole in holes]
        sizes = diameters_mm + np.abs(steps), diameters_mm, np.angle(steps, deg=True)
        placement = {"units": "xy", "offsets": (starts + ends) / 2, "offset_transform": axes.transData}
        axes.add_collection(EllipseCollection(*sizes, facecolors=colours, linewidths=0, **placement))
    pads = [pad for pad in board.pads if pad.number == "1" and min(pad.shapes) == index]
    labels = {pad.name: pad.position for pad in pads if pad.reference[:1] != "H"}  # H is a mounting hole
    for name, (x, y) in labels.items() if len(labels) <= _MAX_LABEL_COUNT else ():
        axes.text(x, y * board.y_sign, escape_text(name), fontsize=5, ha="center", va="bottom", clip_on=True)
    axes.set(xlabel="x (mm)", ylabel="y (mm)", aspect="equal")
    axes.autoscale_view()
    axes.yaxis.set_inverted(board.y_sign < 0)


def draw_parts(parts: Sequence[Part], unit_mm: float | None, title: str) -> Figure:
    """Return a figure with an isometric view of `parts`, and sections of the solids through their centre."""
    parts = sorted(parts, key=lambda part: -np.prod(np.ptp(part.vertices, axis=0)))
    colours = colormaps["tab10" if len(parts) <= 10 else "tab20"](np.arange(len(parts)) % 20)
    solids = {i: Surface(part.vertices * (unit_mm or 1), part.faces) for i, part in enumerate(parts) if part.is_solid}
    panels = [Panel(partial(_draw_isometric_view, parts, colours))]
    if solids:
        panels += [Panel(partial(_draw_section, solids, colours, " (mm)" * bool(unit_mm), axis)) for axis in (2, 1, 0)]
    return draw_panels(panels, title, 2 if solids else 1)


def _draw_isometric_view(parts: Sequence[Part], colours: Floats, axes: Any) -> None:
    from trimesh.remesh import subdivide_to_size  # slow to import

    size = np.ptp(np.concatenate([part.vertices for part in parts]), axis=0).max()
    triangle_blocks, colour_blocks = [], []
    for part, colour in zip(parts, colours, strict=True):
        # Long triangles cannot be sorted by depth.
        vertices, faces = subdivide_to_size(part.vertices, part.faces, size / 8)[:2]
        triangles = vertices[faces] @ _VIEW_AXES.T
        normals = np.cross(*np.diff(triangles, axis=1).swapaxes(0, 1))
        lighting = np.abs(normals @ (0.3, 0.6, 0.74)) / np.maximum(np.linalg.norm(normals, axis=1), 1e-300)
        is_visible = (normals[:, 2] > 0) | (not part.is_solid)
        triangle_blocks.append(triangles[is_visible])
        colour_blocks.append(np.outer(0.5 + 0.5 * lighting[is_visible], colour[:3]))
    triangles, face_colours = np.concatenate(triangle_blocks), np.concatenate(colour_blocks)
    order = np.argsort(triangles[..., 2].mean(axis=1))
    axes.add_collection(
        PolyCollection(
            list(triangles[order, :, :2]), color=face_colours[order], antialiased=False, linewidths=0, rasterized=True
        )
    )
    axes.autoscale_view()
    axes.set_aspect("equal", "datalim")
    axes.set_axis_off()
    handles = [Patch(color=colour) for colour in colours[:_MAX_LEGEND_COUNT]]
    labels = [escape_text(part.names[0][:30]) for part in parts[:_MAX_LEGEND_COUNT]]
    add_legend(axes, handles=handles, labels=labels, loc="center right", bbox_to_anchor=(0, 0.5), fontsize=7)


def _draw_section(solids: dict[int, Surface], colours: Floats, unit_label: str, normal_axis: int, axes: Any) -> None:
    corners = np.concatenate([solid.get_bounds() for solid in solids.values()])
    centre, sizes = (corners.min(axis=0) + corners.max(axis=0)) / 2, np.ptp(corners, axis=0)
    coordinates = [centre[axis] + 0.53 * sizes[axis] * np.linspace(-1, 1, _PIXEL_COUNT) for axis in range(3)]
    coordinates[normal_axis] = centre[normal_axis : normal_axis + 1]
    part_numbers = np.zeros([len(values) for values in coordinates], np.int32)
    for index, solid in solids.items():
        solid.rasterise_materials(part_numbers, coordinates[0], coordinates[1], coordinates[2], index + 1)
    u, v = (axis for axis in range(3) if axis != normal_axis)
    axes.imshow(
        part_numbers.squeeze(normal_axis).T,
        ListedColormap(np.vstack([(1, 1, 1, 1), colours])),
        vmin=-0.5,
        vmax=len(colours) + 0.5,
        origin="lower",
        extent=(*coordinates[u][[0, -1]], *coordinates[v][[0, -1]]),
        interpolation="nearest",
    )
    axes.set(xlabel=AXES[u] + unit_label, ylabel=AXES[v] + unit_label)
    axes.set_title(f"{AXES[normal_axis]} = {round(centre[normal_axis], 6) + 0.0:.4g}")
