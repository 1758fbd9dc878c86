"""Planes through a scene, and the metal and the outlines that are drawn on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.typing import ColorType

from emsim.core.constants import AXES, Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.scene.layout import Layout

PORT_COLOUR = "#d7191c"
RASTER_SIZE = 600
"""The number of samples along each side of a section."""
TOLERANCE_MM = 1e-6
_MAX_LAYER_COUNT = 4


@dataclass(frozen=True)
class Plane:
    """An axis-aligned plane. Its position may be left to the plot."""

    normal_axis: int
    position_mm: float | None = None

    @property
    def axes(self) -> list[int]:
        """The horizontal and the vertical axis."""
        return [axis for axis in range(3) if axis != self.normal_axis]

    @property
    def name(self) -> str:
        return "".join(AXES[axis] for axis in self.axes)

    def __str__(self) -> str:
        return f"{AXES[self.normal_axis]} = {round(self.position_mm or 0, 3) + 0:.4g} mm".replace("-", "−")


def parse_plane(text: str) -> Plane:
    """Read a plane such as "xz", or "y=2.5" with its position in mm."""
    if match := re.fullmatch(r"([xyz])(?:=([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?)(?:mm)?)?", _normalise(text)):
        return Plane(AXES.index(match[1]), float(match[2]) if match[2] else None)
    for normal_axis in range(3):
        if "".join(sorted(_normalise(text))) == Plane(normal_axis).name:
            return Plane(normal_axis)
    raise InputError("plane", f"cannot read '{text}'", "Write xy, xz or yz, or a position in mm such as z=1.5.")


def _normalise(text: str) -> str:
    return "".join(str(text).lower().split())


def require_plane_in_range(plane: Plane, bounds_mm: Floats, subject: str) -> None:
    low_mm, high_mm = bounds_mm[:, plane.normal_axis]
    if plane.position_mm is not None and not low_mm - TOLERANCE_MM <= plane.position_mm <= high_mm + TOLERANCE_MM:
        raise InputError("plane", f"{plane} lies outside {subject}", f"Choose from {low_mm:.4g} to {high_mm:.4g}.")


def zoom_window(window_mm: Floats, centre_mm: Floats, zoom: float) -> Floats:
    """Return the corners (2, 2) of a window `zoom` times smaller than `window_mm`, as near to `centre_mm` as fits."""
    half_size_mm = np.ptp(window_mm, axis=0) / 2 / zoom
    centre_mm = np.clip(centre_mm, window_mm[0] + half_size_mm, window_mm[1] - half_size_mm)
    return np.asarray((centre_mm if zoom > 1 else window_mm.mean(axis=0)) + np.outer([-1, 1], half_size_mm))


def pad_window(bounds_mm: Floats, margin_fraction: float = 0.08, min_aspect: float = 0.4) -> Floats:
    """Return the corners (2, 2) of a window with a margin around `bounds_mm`, whose sides differ by a limited ratio."""
    sizes_mm = np.ptp(bounds_mm, axis=0)
    max_size_mm = sizes_mm.max() or 1.0
    sizes_mm = np.maximum(sizes_mm + 2 * margin_fraction * max_size_mm, min_aspect * max_size_mm)
    return np.asarray(bounds_mm.mean(axis=0) + np.outer([-0.5, 0.5], sizes_mm))


def set_window(axes: Axes, plane: Plane, window_mm: Floats) -> None:
    u, v = plane.axes
    axes.set(aspect="equal", xlim=window_mm[:, 0], ylim=window_mm[:, 1])
    axes.set(xlabel=f"${AXES[u]}$ (mm)", ylabel=f"${AXES[v]}$ (mm)")
    axes.tick_params(which="both", direction="out", top=False, right=False)


def get_extent(window_mm: Floats) -> tuple[float, float, float, float]:
    """Return the corners (2, 2) of a window in the order that `imshow` takes."""
    (left, bottom), (right, top) = window_mm
    return left, right, bottom, top


def compute_raster_axes(window_mm: Floats) -> list[Floats]:
    """Return the centres of the pixels that cover `window_mm`, along its two axes."""
    return [low + (high - low) * (np.arange(RASTER_SIZE) + 0.5) / RASTER_SIZE for low, high in window_mm.T]


def rasterise_section(layout: Layout, plane: Plane, window_mm: Floats) -> Integers:
    """Return the material index on the raster of `window_mm`. On an interface, it is that of the later body."""
    coordinates_mm = compute_raster_axes(window_mm)
    offsets_mm = np.zeros(1) if layout.probes else np.array([-TOLERANCE_MM, TOLERANCE_MM])  # 2D bodies lie at z = 0
    coordinates_mm.insert(plane.normal_axis, (plane.position_mm or 0) + offsets_mm)
    return np.asarray(layout.rasterise_materials(*coordinates_mm).max(axis=plane.normal_axis))


def draw_outlines(axes: Axes, layout: Layout, plane: Plane, window_mm: Floats, colour: str) -> None:
    """Draw the boundaries between the dielectric parts, except the intricate ones between fat and gland."""
    names = ["fat" if name in ("transitional", "gland") else name for name in layout.list_part_names()]
    section = np.unique(names, return_inverse=True)[1][rasterise_section(layout, plane, window_mm)]
    for part_index in np.unique(section)[1:]:  # the boundary of the first part is also one of another
        draw_mask_outline(axes, section == part_index, window_mm, colour)


def draw_mask_outline(axes: Axes, mask: Mask, window_mm: Floats, colour: str) -> None:
    if mask.any() and not mask.all():
        axes.contour(*compute_raster_axes(window_mm), mask.T, [0.5], colors=colour, linewidths=0.6)


def split_metal(bounds_mm: Floats, plane: Plane) -> tuple[Floats, Floats]:
    """Project elements (element, corner, axis) on `plane`. Return the distinct rectangles, and the other shapes."""
    projections_mm = np.unique(bounds_mm[:, :, plane.axes], axis=0)
    is_rectangle = np.ptp(projections_mm, axis=1).all(axis=1)
    return projections_mm[is_rectangle], projections_mm[~is_rectangle]


def select_cut_elements(bounds_mm: Floats, plane: Plane) -> Floats:
    """Return the elements, of shape (element, corner, axis), that touch `plane`."""
    low_mm, high_mm = bounds_mm[:, :, plane.normal_axis].T - (plane.position_mm or 0)
    return np.asarray(bounds_mm[(low_mm <= TOLERANCE_MM) & (high_mm >= -TOLERANCE_MM)])


def find_boundary_segments(rectangles_mm: Floats) -> Floats:
    """Return the sides (segment, end, axis) that belong to only one of the mesh's `rectangles_mm`."""
    corners_mm = _get_corners(rectangles_mm)
    sides_mm = np.sort(np.stack([corners_mm, np.roll(corners_mm, 1, axis=1)], axis=2).reshape(-1, 2, 2), axis=1)
    sides_mm, counts = np.unique(sides_mm, axis=0, return_counts=True)
    return np.asarray(sides_mm[counts == 1])


def find_projected_rims(bounds_mm: Floats, plane: Plane) -> list[Floats]:
    """Return the rims of the metal layers parallel to `plane` or, for curved metal with many, their silhouette."""
    depths_mm = bounds_mm[:, :, plane.normal_axis]
    layer_depths_mm = np.unique(depths_mm[np.ptp(bounds_mm[:, :, plane.axes], axis=1).all(axis=1)])
    layers_mm = [bounds_mm]
    if len(layer_depths_mm) <= _MAX_LAYER_COUNT:
        layers_mm = [bounds_mm[np.all(depths_mm == depth_mm, axis=1)] for depth_mm in layer_depths_mm]
    return [side for layer_mm in layers_mm for side in find_boundary_segments(split_metal(layer_mm, plane)[0])]


def _get_corners(rectangles_mm: Floats) -> Floats:
    return np.stack([rectangles_mm[:, [0, 1, 1, 0], 0], rectangles_mm[:, [0, 0, 1, 1], 1]], axis=-1)


def fill_rectangles(axes: Axes, rectangles_mm: Floats, colour: str) -> None:
    """Fill the rectangles as one path, so that no seams appear between them."""
    if len(rectangles_mm):
        path = Path.make_compound_path_from_polys(_get_corners(rectangles_mm))
        axes.add_artist(PathPatch(path, facecolor=colour, linewidth=0))


def draw_segments(axes: Axes, segments_mm: Floats | Sequence[Floats], colour: ColorType, width: float) -> None:
    """Draw line segments (segment, end, axis). One of zero length is a dot."""
    segments_mm = np.reshape(segments_mm, (-1, 2, 2))
    is_point = ~np.ptp(segments_mm, axis=1).any(axis=1)
    # Joined into polylines, since the overlapping ends of short segments would be visible.
    lines = shapely.simplify(shapely.line_merge(shapely.MultiLineString(list(segments_mm[~is_point]))), 0)
    points_mm, line_indices = shapely.get_coordinates(shapely.get_parts(lines), return_index=True)
    points_mm = np.insert(points_mm, np.flatnonzero(np.diff(line_indices)) + 1, np.nan, axis=0)
    axes.plot(*points_mm.T, color=colour, linewidth=width, solid_joinstyle="miter")
    axes.plot(*segments_mm[is_point, 0].T, "o", color=colour, markersize=2.2 * width, markeredgewidth=0)
