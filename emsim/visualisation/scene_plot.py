"""Plots of a scene: cross-sections of its dielectrics, and of its metal as the solver discretises it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from emsim.core.constants import GHZ, Floats
from emsim.core.errors import InputError
from emsim.core.machine import get_core_count
from emsim.fdtd.conductors.metal_surface import find_metal_surface, get_element_bounds
from emsim.fdtd.model import Model, discretise_layout
from emsim.geometry.base import compute_midpoints, merge_bounds
from emsim.materials.debye_fit import build_debye_basis
from emsim.materials.tissues import Tissue
from emsim.mom.pixels import build_pixel_lattice
from emsim.scene.layout import Layout
from emsim.scene.ports import WavePort
from emsim.simulation.expansion import ExpandedScene, expand_scene
from emsim.simulation.scene import Scene
from emsim.visualisation import sections
from emsim.visualisation.sections import PORT_COLOUR, Plane
from emsim.visualisation.style import LINE_COLOURS, PERMITTIVITY_COLOURS, Panel, add_colour_bar, add_legend, draw_panels
from emsim.visualisation.surface_plot import draw_solids

_METAL_COLOUR, _RIM_COLOUR, _PROJECTION_COLOUR, _LOAD_COLOUR = "#eeb066", "#a85a00", "#dcae78", "#009e73"
_LESION_COLOUR = "#ff5fd2"


def draw_scene(
    scene: Scene,
    plane: Plane | None = None,
    zoom: float = 1,
    show_mesh: bool = False,
    port: int | None = None,
    view_index: int = 0,
) -> Figure:
    """Draw three cross-sections through `port` and a 3D view, or only the section on `plane`."""
    expanded = expand_scene(scene)
    if not 0 <= view_index < len(expanded.views):
        raise InputError("view", f"cannot be {view_index}", f"Choose from 0 to {len(expanded.views) - 1}.")
    layout = expanded.views[view_index]
    if port is not None and port not in range(1, len(layout.feed_port_names) + 1):
        remedy = f"Choose from 1 to {len(layout.feed_port_names)}." if layout.ports else "The scene has no port."
        raise InputError("port", f"cannot be {port}", remedy)
    if scene.solver == "mom":
        if plane and plane.normal_axis != 2:
            raise InputError("plane", "a 2D scene has only the plane xy", "Omit it.")
        return draw_panels(_list_2d_panels(expanded, zoom, show_mesh), scene.description)
    drawing = _SceneDrawing(discretise_layout(layout, get_core_count()), zoom, show_mesh)
    points_mm = [drawing.find_antenna_point(int(port or 1) - 1)] if layout.ports else []
    anatomy_point_mm = _find_anatomy_point(expanded)
    if anatomy_point_mm is not None and (expanded.tumours or expanded.nodes or not points_mm):
        points_mm.append(anatomy_point_mm)
    points_mm = points_mm or [layout.compute_content_bounds().mean(axis=0)]
    if plane:
        sections.require_plane_in_range(plane, drawing.model.grid.get_interior_bounds(), "the solver's domain")
        return draw_panels([Panel(partial(drawing.draw_section, plane=plane, point_mm=points_mm[0]))])
    points_by_plane: dict[Plane, Floats] = {}
    for point_mm, normal_axis in product(points_mm, (2, 1, 0)):
        points_by_plane.setdefault(Plane(normal_axis, round(point_mm[normal_axis], 6)), point_mm)
    panels = [Panel(partial(drawing.draw_section, plane=key, point_mm=point)) for key, point in points_by_plane.items()]
    if find_spec("pyvista"):
        panels.insert({3: 1, 6: 3}.get(len(panels), len(panels)), Panel(partial(draw_solids, layout=layout), "3d"))
    cell_text = f"{' × '.join(map(str, drawing.model.grid.shape))} cells"
    title = "; ".join(filter(None, [scene.description, cell_text * show_mesh]))
    figure = draw_panels(panels, title, column_count=4 if len(panels) > 6 else None)
    if handles := drawing.list_legend_handles():
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), fontsize=9, frameon=False)
    return figure


def _find_anatomy_point(expanded: ExpandedScene) -> Floats | None:
    """Return the centre in mm of the first tumour or node, or else of the anatomy, if there is one."""
    points_mm = [*(np.array(lesion.center_mm) for lesion in expanded.tumours), *(n.center_mm for n in expanded.nodes)]
    points_mm += [expanded.anatomy.tumour_bounds.mean(axis=0)] if expanded.anatomy else []
    return np.asarray(points_mm[0]) if points_mm else None


def _get_centre_frequency_hz(layout: Layout) -> float:
    return float(layout.frequencies_hz[[0, -1]].mean())


def _create_colour_scale(layout: Layout) -> ScalarMappable:
    """Return one scale for all sections. It is logarithmic, so that a substrate is visible beside tissue."""
    permittivities = layout.compute_permittivities(_get_centre_frequency_hz(layout)).real
    return ScalarMappable(LogNorm(1, max(float(permittivities.max()), 10), clip=True), PERMITTIVITY_COLOURS)


def _add_permittivity_bar(axes: Axes, layout: Layout) -> None:
    if np.ptp(layout.compute_permittivities(frequency_hz := _get_centre_frequency_hz(layout)).real):
        label = rf"$\varepsilon_r'$ at {frequency_hz / GHZ:.3g} GHz"
        add_colour_bar(axes, _create_colour_scale(layout), label)


def _draw_dielectrics(axes: Axes, layout: Layout, plane: Plane, window_mm: Floats) -> None:
    permittivities = layout.compute_permittivities(_get_centre_frequency_hz(layout)).real
    colours = _create_colour_scale(layout).to_rgba(permittivities)
    section = sections.rasterise_section(layout, plane, window_mm)
    axes.imshow(colours[section.T], origin="lower", extent=sections.get_extent(window_mm))
    is_lesion = np.isin(layout.tissue_classes, (Tissue.TUMOUR, Tissue.NODE))  # it may have the permittivity of gland
    sections.draw_mask_outline(axes, is_lesion[section], window_mm, _LESION_COLOUR)


def _draw_cells(axes: Axes, layout: Layout, edges_mm: Sequence[Floats], permittivities: Floats) -> None:
    axes.pcolormesh(*edges_mm, _create_colour_scale(layout).to_rgba(permittivities.T), rasterized=True)


def _draw_mesh_lines(axes: Axes, lines_mm: Sequence[Floats], window_mm: Floats) -> None:
    u_mm, v_mm = lines_mm
    line_count = max(np.ptp(lines.searchsorted(ends_mm)) for lines, ends_mm in zip(lines_mm, window_mm.T, strict=True))
    style = {"colors": "#333333", "linewidths": 0.25, "alpha": min(0.6, 30 / max(line_count, 1)), "zorder": 1.5}
    axes.vlines(u_mm, v_mm[0], v_mm[-1], **style)
    axes.hlines(v_mm, u_mm[0], u_mm[-1], **style)


def _list_2d_panels(expanded: ExpandedScene, zoom: float, show_mesh: bool) -> list[Panel]:
    """Return an overview with the probes and, if there are bodies, a closer view of them."""
    layout, plane = expanded.layout, Plane(2, 0)
    assert layout.probes
    receivers_mm, transmitters_mm = (
        layout.probes.get_receiver_positions_mm(),
        layout.probes.get_transmitter_positions_mm(),
    )
    body_bounds_mm = layout.compute_content_bounds()[:, :2] if layout.bodies else np.empty((0, 2))
    points_mm = np.concatenate([receivers_mm, transmitters_mm, body_bounds_mm])

    def draw_overview(axes: Axes) -> None:
        window_mm = sections.pad_window(np.array([points_mm.min(axis=0), points_mm.max(axis=0)]), 0.05)
        _draw_dielectrics(axes, layout, plane, window_mm)
        axes.plot(*transmitters_mm.T, "o", color=PORT_COLOUR, markerfacecolor="none", ms=5, label="Transmitters")
        axes.plot(*receivers_mm.T, ".", color="black", markersize=4, label="Receivers")
        add_legend(axes, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, borderaxespad=0)
        sections.set_window(axes, plane, window_mm)

    def draw_bodies(axes: Axes) -> None:
        point_mm = _find_anatomy_point(expanded)
        centre_mm = body_bounds_mm.mean(axis=0) if point_mm is None else point_mm[:2]
        window_mm = sections.zoom_window(sections.pad_window(body_bounds_mm, 0.05), centre_mm, zoom)
        _draw_dielectrics(axes, layout, plane, window_mm)
        if show_mesh:
            pixels = build_pixel_lattice(layout)
            values = layout.compute_permittivities(_get_centre_frequency_hz(layout))
            edges_mm = [np.append(c, c[-1] + pixels.size_mm) - pixels.size_mm / 2 for c in (pixels.x_mm, pixels.y_mm)]
            _draw_cells(axes, layout, edges_mm, (pixels.project_values(values - values[0]) + values[0]).real)
            _draw_mesh_lines(axes, edges_mm, window_mm)
            axes.set_title(f"Pixels of {pixels.size_mm:.3g} mm")
        _add_permittivity_bar(axes, layout)
        sections.set_window(axes, plane, window_mm)

    return [Panel(draw_overview), Panel(draw_bodies)][: 1 + bool(layout.bodies)]


@dataclass(frozen=True, eq=False)
class _SceneDrawing:
    """The cross-sections of a 3D scene."""

    model: Model
    zoom: float
    show_mesh: bool

    @cached_property
    def metal_bounds_mm(self) -> Floats:
        """The faces and the wire edges of the metal's surface: (element, corner, axis)."""
        return get_element_bounds(*find_metal_surface(self.model.metal.edges, self.model.grid), self.model.grid)

    def find_antenna_point(self, port_index: int) -> Floats:
        """Return the centre of a port in mm or, if it joins metal sheets, its end on the smaller one, the radiator."""
        layout, grid = self.model.layout, self.model.grid
        port = layout.ports[layout.feed_port_names[port_index][0]]
        ends_mm, plane = port.get_centre_line(), Plane(int(np.abs(port.get_direction()).argmax()))
        areas_mm2 = []
        for end_mm in grid.get_node_positions(grid.find_nearest_nodes(ends_mm)):
            is_in_plane = np.all(self.metal_bounds_mm[:, :, plane.normal_axis] == end_mm[plane.normal_axis], axis=1)
            areas_mm2.append(np.ptp(self.metal_bounds_mm[is_in_plane][:, :, plane.axes], axis=1).prod(axis=1).sum())
        if areas_mm2[0] == areas_mm2[1]:
            return np.asarray(ends_mm.mean(axis=0))
        return np.asarray(ends_mm[np.argmin([area_mm2 or np.inf for area_mm2 in areas_mm2])])

    def list_legend_handles(self) -> list[Line2D]:
        layout, has_metal = self.model.layout, len(self.metal_bounds_mm) > 0
        entries: list[tuple[object, str, str, Any]] = [
            (has_metal, "Metal", _RIM_COLOUR, "-"),
            (has_metal, "Metal off the plane", _PROJECTION_COLOUR, "-"),
            (layout.ports, "Port", PORT_COLOUR, "-"),
            (layout.loads, "Load", _LOAD_COLOUR, "-"),
            (self.show_mesh, "Absorbing layer", LINE_COLOURS[0], "--"),
        ]
        return [Line2D([], [], color=c, linestyle=s, label=label) for is_used, label, c, s in entries if is_used]

    def _get_window_mm(self, plane: Plane, point_mm: Floats) -> Floats:
        grid, layout = self.model.grid, self.model.layout
        if self.show_mesh:
            window_mm = np.array([grid.lines[axis][[0, -1]] for axis in plane.axes]).T
        else:  # unbounded bodies have nominal bounds, which lie in the domain
            bounds_mm = replace(layout, fields=None).compute_content_bounds()
            bounds_mm = merge_bounds([bounds_mm, *(body.geometry.get_bounds() for body in layout.bodies)])
            window_mm = sections.pad_window(np.clip(bounds_mm, *grid.get_interior_bounds())[:, plane.axes])
        return sections.zoom_window(window_mm, point_mm[plane.axes], self.zoom)

    def draw_section(self, axes: Axes, plane: Plane, point_mm: Floats) -> None:
        grid, layout, normal_axis = self.model.grid, self.model.layout, plane.normal_axis
        position_mm = point_mm[normal_axis] if plane.position_mm is None else plane.position_mm
        node_index = int(np.abs(grid.lines[normal_axis] - position_mm).argmin())
        mesh_plane = Plane(normal_axis, grid.lines[normal_axis][node_index])
        plane = mesh_plane if self.show_mesh else Plane(normal_axis, position_mm)
        window_mm = self._get_window_mm(plane, point_mm)
        if self.show_mesh:
            self._draw_mesh(axes, plane, node_index, window_mm)
        else:
            _draw_dielectrics(axes, layout, plane, window_mm)
        self._draw_metal(axes, mesh_plane, node_index)
        for elements, colour in ((layout.loads, _LOAD_COLOUR), (layout.ports, PORT_COLOUR)):
            for element in elements.values():
                nodes = grid.find_nearest_nodes(element.get_bounds())[:, normal_axis]
                opacity = 1 if nodes[0] <= node_index <= nodes[1] else 0.35
                path_mm = element.get_outline() if isinstance(element, WavePort) else element.get_centre_line()
                segments_mm = np.stack([path_mm[:-1], path_mm[1:]], axis=1)[:, :, plane.axes]
                sections.draw_segments(axes, segments_mm, (colour, opacity), 2)
        _add_permittivity_bar(axes, layout)
        sections.set_window(axes, plane, window_mm)
        axes.set_title(str(plane))

    def _draw_mesh(self, axes: Axes, plane: Plane, node_index: int, window_mm: Floats) -> None:
        """Draw the permittivity of the edges normal to the plane, each on the dual cell around it, and the lines."""
        model, grid, normal_axis = self.model, self.model.grid, plane.normal_axis
        frequency_hz = np.array([_get_centre_frequency_hz(model.layout)])
        basis = build_debye_basis(frequency_hz, model.fit.relaxation_times_s)[0]
        both_sides = np.clip([node_index - 1, node_index], 0, grid.shape[normal_axis] - 1)
        indices = np.ix_(*(both_sides if axis == normal_axis else range(grid.shape[axis]) for axis in range(3)))
        permittivities = (model.media.get_terms(normal_axis, *indices) @ basis).real.max(axis=normal_axis)
        lines_mm = [grid.lines[axis] for axis in plane.axes]
        edges_mm = [np.concatenate([lines[:1], compute_midpoints(lines)[:-1], lines[-1:]]) for lines in lines_mm]
        _draw_cells(axes, model.layout, edges_mm, permittivities)
        _draw_mesh_lines(axes, lines_mm, window_mm)
        low_mm, high_mm = grid.get_interior_bounds()[:, plane.axes]
        axes.add_patch(
            Rectangle(low_mm, *(high_mm - low_mm), fill=False, color=LINE_COLOURS[0], linestyle="--", zorder=3)
        )

    def _draw_metal(self, axes: Axes, plane: Plane, node_index: int) -> None:
        """Fill the metal on the mesh plane `node_index`, over the outline of the metal off that plane."""
        bounds_mm, grid = self.metal_bounds_mm, self.model.grid
        rectangles_mm, segments_mm = sections.split_metal(bounds_mm, plane)
        sections.draw_segments(axes, sections.find_projected_rims(bounds_mm, plane), _PROJECTION_COLOUR, 0.8)
        is_wire = np.count_nonzero(np.ptp(bounds_mm, axis=1), axis=1) == 1
        segments_mm = sections.split_metal(bounds_mm[is_wire], plane)[1] if len(rectangles_mm) else segments_mm
        sections.draw_segments(axes, segments_mm, _PROJECTION_COLOUR, 0.8)

        is_u_edge, is_v_edge = np.moveaxis(self.model.metal.edges, 1 + plane.normal_axis, 1)[plane.axes, node_index]
        is_face = is_u_edge[:-1, :-1] & is_u_edge[:-1, 1:] & is_v_edge[:-1, :-1] & is_v_edge[1:, :-1]
        padded_faces = np.pad(is_face, 1)

        def get_bounds_mm(mask: np.ndarray, step: tuple[int, int]) -> Floats:
            nodes = np.argwhere(mask)[:, None] + np.array([(0, 0), step])
            return np.stack([grid.lines[axis][nodes[..., i]] for i, axis in enumerate(plane.axes)], axis=-1)

        sections.fill_rectangles(axes, get_bounds_mm(is_face, (1, 1)), _METAL_COLOUR)
        for is_edge, step, other_faces in (
            (is_u_edge, (1, 0), padded_faces[1:, :-1]),
            (is_v_edge, (0, 1), padded_faces[:-1, 1:]),
        ):
            face_counts = padded_faces[1:, 1:].astype(int) + other_faces
            for face_count, width in ((1, 0.7), (0, 1.8)):  # rims, and then wires and sheets that are seen edge-on
                edges_mm = get_bounds_mm(is_edge & (face_counts == face_count), step)
                sections.draw_segments(axes, edges_mm, _RIM_COLOUR, width)
