"""Plots of the current on the metal: views along the axes, and the distribution along a straight wire."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm

from emsim.core.constants import AXES, MM, Complexes, Floats, Integers
from emsim.scene.solution import SurfaceCurrents
from emsim.visualisation.field_plots import create_log_norm
from emsim.visualisation.sections import (
    TOLERANCE_MM,
    Plane,
    compute_raster_axes,
    draw_segments,
    find_boundary_segments,
    get_extent,
    pad_window,
    require_plane_in_range,
    set_window,
    zoom_window,
)
from emsim.visualisation.style import Panel, add_colour_bar, add_grid

_MAX_RANGE_RATIO = 100
_SECOND_VIEW_FRACTION = 0.25  # of the current moment; if the first view misses more, there is a second one
_ARROW_COUNT = 22  # along the longer side
_MIN_WIRE_SEGMENT_COUNT = 4


def list_current_panels(
    currents: SurfaceCurrents, densities_a_m: Complexes, centre_mm: Floats, case: str, plane: Plane | None, zoom: float
) -> list[Panel]:
    """Return the views of `densities_a_m`, (element, axis), that show most of the current, or that on `plane`.

    If the plane has a position, the metal in front of it is removed.
    """
    bounds_mm = currents.bounds_m / MM
    is_spanned = np.ptp(bounds_mm, axis=1) > 0
    is_wire = is_spanned.sum(axis=1) == 1
    moments_a_m = np.linalg.norm(densities_a_m, axis=1) * currents.area_m2
    has_wire_panel = not plane and moments_a_m[is_wire].sum() > _SECOND_VIEW_FRACTION * moments_a_m.sum()
    if plane:
        require_plane_in_range(plane, np.array([bounds_mm.min(axis=(0, 1)), bounds_mm.max(axis=(0, 1))]), "the metal")
        planes = [plane]
    else:  # a view shows the faces that are normal to it, and the wires that are not
        first_axis = 2 - int((moments_a_m @ ~is_spanned)[::-1].argmax())
        missed_a_m = (moments_a_m * is_spanned[:, first_axis]) @ ~is_spanned
        planes = [Plane(first_axis)]
        if missed_a_m.max() > _SECOND_VIEW_FRACTION * moments_a_m.sum():
            planes.append(Plane(int(missed_a_m.argmax())))
    draw_view = partial(_draw_view, bounds_mm=bounds_mm, densities_a_m=densities_a_m, centre_mm=centre_mm, zoom=zoom)
    panels = [Panel(partial(draw_view, plane=view_plane, case=case)) for view_plane in planes]
    if has_wire_panel:
        wire_panels = _list_wire_panels(bounds_mm[is_wire], moments_a_m[is_wire], case)
        is_one_line = np.count_nonzero(np.ptp(bounds_mm, axis=(0, 1))) == 1
        return wire_panels if is_one_line and wire_panels else panels + wire_panels
    return panels


def _list_wire_panels(bounds_mm: Floats, moments_a_m: Floats, case: str) -> list[Panel]:
    """Return a panel of |I| along the straight wire that carries the highest current, unless that wire is short."""
    sizes_mm, centres_mm = np.ptp(bounds_mm, axis=1), bounds_mm.mean(axis=1)
    currents_a = moments_a_m / (sizes_mm.sum(axis=1) * MM)
    peak_index = currents_a.argmax()
    plane = Plane(int(sizes_mm[peak_index].argmax()))
    is_on_line = np.all(centres_mm[:, plane.axes] == centres_mm[peak_index, plane.axes], axis=1)
    is_on_line &= sizes_mm[:, plane.normal_axis] > 0
    if is_on_line.sum() < _MIN_WIRE_SEGMENT_COUNT:
        return []

    def draw_wire(axes: Axes) -> None:
        axes.plot(centres_mm[is_on_line, plane.normal_axis], 1e3 * currents_a[is_on_line], "o-", markersize=4)
        ends_mm = bounds_mm[is_on_line, :, plane.normal_axis]
        axes.set(xlim=(ends_mm.min(), ends_mm.max()), ylim=(0, None), title=f"Along the wire, {case}")
        axes.set(xlabel=f"${AXES[plane.normal_axis]}$ (mm)", ylabel="$|I|$ (mA)")
        add_grid(axes)

    return [Panel(draw_wire)]


class _FaceView:
    """The nearest of the faces (face, corner, 2) that are normal to the view. A larger depth is nearer."""

    def __init__(self, faces_mm: Floats, depths_mm: Floats) -> None:
        self._faces_mm, self._depths_mm = faces_mm, depths_mm
        self._lines_mm = [np.unique(faces_mm[:, :, axis]) for axis in range(2)]
        self._face_by_cell = np.full([len(lines_mm) + 1 for lines_mm in self._lines_mm], -1)
        order = np.argsort(depths_mm)
        cells = np.ravel_multi_index(self._find_cells(faces_mm[order].mean(axis=1)), self._face_by_cell.shape)
        np.maximum.at(self._face_by_cell.ravel(), cells, np.arange(len(order)))
        self._face_by_cell = np.append(order, -1)[self._face_by_cell]

    def _find_cells(self, points_mm: Floats) -> tuple[Integers, ...]:
        return tuple(lines_mm.searchsorted(points_mm[..., axis]) for axis, lines_mm in enumerate(self._lines_mm))

    def find_faces(self, points_mm: Floats) -> Integers:
        """Return the index of the visible face at each point (..., 2), or -1."""
        return np.asarray(self._face_by_cell[self._find_cells(points_mm)])

    def get_depths_mm(self, points_mm: Floats) -> Floats:
        return np.asarray(np.append(self._depths_mm, -np.inf)[self.find_faces(points_mm)])

    def list_outlines_mm(self) -> list[Floats]:
        """Return the rims of the visible metal at each depth."""
        visible_indices = np.setdiff1d(self._face_by_cell, [-1])
        faces_mm, depths_mm = self._faces_mm[visible_indices], self._depths_mm[visible_indices]
        return [side for depth in np.unique(depths_mm) for side in find_boundary_segments(faces_mm[depths_mm == depth])]

    def interpolate_values(self, values: Floats, points_mm: Floats) -> Floats:
        """Interpolate the faces' `values` bilinearly between their means at the corners. Off the metal it is NaN."""
        corner_keys = [
            np.column_stack([self._faces_mm[:, i, 0], self._faces_mm[:, j, 1], self._depths_mm])
            for i in range(2)
            for j in range(2)
        ]
        node_indices = np.unique(np.concatenate(corner_keys), axis=0, return_inverse=True)[1].ravel()
        node_values = np.bincount(node_indices, np.tile(values, 4)) / np.bincount(node_indices)
        all_face_indices = self.find_faces(points_mm)
        face_indices = all_face_indices[is_on_metal := all_face_indices >= 0]
        low_mm, high_mm = self._faces_mm[face_indices].swapaxes(0, 1)
        u, v = ((points_mm[is_on_metal] - low_mm) / (high_mm - low_mm)).T
        corner_values = node_values[node_indices].reshape(2, 2, -1)[..., face_indices]
        result = np.full(is_on_metal.shape, np.nan)
        result[is_on_metal] = np.einsum("ijn,in,jn->n", corner_values, [1 - u, u], [1 - v, v])
        return result


def _draw_view(
    axes: Axes, bounds_mm: Floats, densities_a_m: Complexes, centre_mm: Floats, zoom: float, plane: Plane, case: str
) -> None:
    """Draw |J| from the side on which it is stronger, with arrows along J at the instant of its maximum."""
    if plane.position_mm is not None:
        is_behind = bounds_mm[:, 0, plane.normal_axis] <= plane.position_mm + TOLERANCE_MM
        bounds_mm, densities_a_m = bounds_mm[is_behind], densities_a_m[is_behind]
    magnitudes_a_m = np.linalg.norm(densities_a_m, axis=1)
    shapes_mm, depths_mm = bounds_mm[:, :, plane.axes], bounds_mm[:, :, plane.normal_axis]
    areas_mm2 = np.ptp(shapes_mm, axis=1).prod(axis=1)
    is_face = areas_mm2 > 0
    norm = create_log_norm(magnitudes_a_m[is_face] if is_face.any() else magnitudes_a_m, _MAX_RANGE_RATIO)
    views = {sign: _FaceView(shapes_mm[is_face], sign * depths_mm[is_face, 0]) for sign in (1, -1)}
    face_centres_mm, face_weights = shapes_mm[is_face].mean(axis=1), (areas_mm2 * magnitudes_a_m**2)[is_face]
    front, back = (face_weights[view.find_faces(face_centres_mm)].sum() for view in views.values())
    sign = -1 if back > 1.5 * front and plane.position_mm is None else 1
    view = views[sign]
    window_mm = pad_window(np.array([shapes_mm.min(axis=(0, 1)), shapes_mm.max(axis=(0, 1))]), margin_fraction=0.04)
    window_mm = zoom_window(window_mm, centre_mm[plane.axes], zoom)
    points_mm = np.stack(np.meshgrid(*compute_raster_axes(window_mm)), axis=-1)
    image = view.interpolate_values(np.maximum(magnitudes_a_m[is_face], norm.vmin or 0), points_mm)
    extent_mm = get_extent(window_mm)
    axes.imshow(image, cmap="viridis", norm=norm, origin="lower", extent=extent_mm, interpolation="nearest")
    draw_segments(axes, view.list_outlines_mm(), "black", 0.5)
    _draw_arrows(axes, view, densities_a_m[is_face][:, plane.axes], window_mm, norm)

    # Wires, and faces that are seen edge-on, are lines. The highest current is drawn last.
    indices = np.flatnonzero(~is_face)[np.argsort(magnitudes_a_m[~is_face])]
    centres_mm, nearest_mm = shapes_mm[indices].mean(axis=1), (sign * depths_mm[indices]).max(axis=1)
    cover_mm = np.maximum(*(view.get_depths_mm(centres_mm + offset_mm) for offset_mm in (-TOLERANCE_MM, TOLERANCE_MM)))
    indices = indices[nearest_mm > cover_mm]
    colour_scale = ScalarMappable(norm, "viridis")
    colours = colour_scale.to_rgba(np.maximum(magnitudes_a_m[indices], norm.vmin or 0))
    is_line = np.ptp(shapes_mm[indices], axis=1).any(axis=1)
    axes.add_collection(LineCollection(list(shapes_mm[indices[is_line]]), colors=colours[is_line], linewidths=4))
    u_mm, v_mm = shapes_mm[indices[~is_line], 0].T
    axes.scatter(u_mm, v_mm, s=20, c=colours[~is_line], edgecolors="black", linewidths=0.4)
    add_colour_bar(axes, colour_scale, "$|J_s|$ (A/m)", extend="both")
    set_window(axes, plane, window_mm)
    side_text = f"from {'+' if sign > 0 else '−'}${AXES[plane.normal_axis]}$"
    axes.set_title(f"Current {side_text if plane.position_mm is None else f'at {plane}'}, {case}")


def _draw_arrows(axes: Axes, view: _FaceView, densities_a_m: Complexes, window_mm: Floats, norm: LogNorm) -> None:
    """Draw the direction of Re(J·exp(-jψ)), where ψ = arg(Σ J·J) / 2 maximises its mean square."""
    step_mm = np.ptp(window_mm, axis=0).max() / _ARROW_COUNT
    offsets_mm = step_mm * np.arange(-_ARROW_COUNT // 2, _ARROW_COUNT // 2 + 1)
    points_mm = window_mm.mean(axis=0) + np.stack(np.meshgrid(offsets_mm, offsets_mm), axis=-1).reshape(-1, 2)
    points_mm = points_mm[view.find_faces(points_mm) >= 0]
    phasors_a_m = densities_a_m[view.find_faces(points_mm)]
    vectors_a_m = (phasors_a_m * np.exp(-0.5j * np.angle(np.sum(phasors_a_m**2)))).real
    lengths_a_m = np.linalg.norm(vectors_a_m, axis=1, keepdims=True)
    if (is_drawn := lengths_a_m[:, 0] > (norm.vmin or 0)).any():
        arrows_mm = 0.7 * step_mm * vectors_a_m[is_drawn] / lengths_a_m[is_drawn]
        style: dict[str, Any] = {
            "angles": "xy",
            "scale_units": "xy",
            "scale": 1,
            "pivot": "middle",
            "units": "inches",
            "width": 0.009,
        }
        colours = np.where(norm(np.linalg.norm(phasors_a_m[is_drawn], axis=1)) > 0.6, "black", "white")
        axes.quiver(*points_mm[is_drawn].T, *arrows_mm.T, color=colours, headwidth=4.5, **style)
