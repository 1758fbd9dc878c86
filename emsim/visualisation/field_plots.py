"""Plots of the near field: on a plane or along a line in 3D, and around the scatterer in 2D."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize

from emsim.core.constants import AXES, MM, Array, Floats
from emsim.core.errors import InputError
from emsim.visualisation.plot_data import PlotData
from emsim.visualisation.sections import (
    Plane,
    draw_outlines,
    draw_segments,
    find_boundary_segments,
    find_projected_rims,
    get_extent,
    require_plane_in_range,
    select_cut_elements,
    set_window,
    split_metal,
    zoom_window,
)
from emsim.visualisation.style import Panel, add_colour_bar, add_grid, add_legend

_FIELD_LABELS = {"e_v_m": "$|E|$ (V/m)", "h_a_m": "$|H|$ (A/m)", "ez": "$|E_z|$"}
_METAL_COLOUR = "#35c4f0"
_MAX_RANGE_RATIO = 1e3
_PEAK_PERCENTILE = 99.8  # the field is singular at sources and at the rims of metal


def list_near_field_panels(
    data: PlotData, source_index: int, frequency_index: int, case: str, plane: Plane | None, zoom: float
) -> list[Panel]:
    """Return a panel for each recorded field. By default the plane is the widest one, as near the source as can be."""
    axes_mm = [data.field_axes.get(f"{name}_m", np.zeros(1)) / MM for name in AXES]
    shape = np.array([len(coordinates_mm) for coordinates_mm in axes_mm])
    fields = {
        name: data.fields[name][source_index, frequency_index].reshape(*shape, -1)
        for name in _FIELD_LABELS
        if name in data.fields
    }
    if np.count_nonzero(shape > 1) < 2:
        axis = int(shape.argmax())
        return [
            Panel(partial(_draw_profile, axis=axis, positions_mm=axes_mm[axis], field=field, name=name, case=case))
            for name, field in fields.items()
        ]
    plane = plane or Plane(2 - int(shape[::-1].argmin()))
    if shape[plane.axes].min() < 2:
        cause = f"the near field was not recorded on a plane along {plane.name}"
        raise InputError("plane", cause, f"Choose {Plane(int(shape.argmin())).name}, or change fields.min_mm.")
    bounds_mm = np.array([coordinates_mm[[0, -1]] for coordinates_mm in axes_mm]).T
    require_plane_in_range(plane, bounds_mm, "the recorded near field")
    is_at_port = data.is_network and "ez" not in fields
    centre_mm = data.get_source_positions_mm()[source_index] if is_at_port else bounds_mm.mean(axis=0)
    position_mm = centre_mm[plane.normal_axis] if plane.position_mm is None else plane.position_mm
    slice_index = int(np.abs(axes_mm[plane.normal_axis] - position_mm).argmin())
    plane = Plane(plane.normal_axis, axes_mm[plane.normal_axis][slice_index])
    draw_map = partial(
        _draw_map,
        data=data,
        plane=plane,
        bounds_mm=bounds_mm[:, plane.axes],
        window_mm=zoom_window(bounds_mm[:, plane.axes], centre_mm[plane.axes], zoom),
        title=case if "ez" in fields else f"{plane}, {case}",
    )
    panels = []
    for name, field in fields.items():
        magnitudes = np.linalg.norm(field.take(slice_index, plane.normal_axis), axis=-1)
        norm = create_log_norm(magnitudes, _MAX_RANGE_RATIO)
        values = np.maximum(magnitudes, norm.vmin or 0)
        panels.append(Panel(partial(draw_map, values=values, norm=norm, label=_FIELD_LABELS[name])))
    if "ez" in fields:
        ez = fields["ez"][:, :, 0, 0]
        real_norm = CenteredNorm(halfrange=float(np.percentile(np.abs(ez), 90)))
        panels.append(Panel(partial(draw_map, values=ez.real, norm=real_norm, label="Re $E_z$")))
    return panels


def create_log_norm(magnitudes: Floats, max_ratio: float) -> LogNorm:
    """Return a logarithmic colour scale that spans the typical `magnitudes`, over a ratio from 10 to `max_ratio`."""
    low, high = np.percentile(magnitudes[magnitudes > 0], [2, _PEAK_PERCENTILE]) if magnitudes.any() else (1, 1)
    return LogNorm(float(np.clip(low, high / max_ratio, high / 10)), float(high))


def _draw_map(
    axes: Axes,
    data: PlotData,
    plane: Plane,
    bounds_mm: Floats,
    window_mm: Floats,
    title: str,
    values: Floats,
    norm: Normalize,
    label: str,
) -> None:
    is_signed = isinstance(norm, CenteredNorm)
    extent_mm = bounds_mm + np.outer([-0.5, 0.5], np.ptp(bounds_mm, axis=0) / np.subtract(values.shape, 1))
    image = axes.imshow(
        values.T,
        cmap="RdBu_r" if is_signed else "inferno",
        norm=norm,
        origin="lower",
        extent=get_extent(extent_mm),
        interpolation="bilinear",
        interpolation_stage="data",
    )
    add_colour_bar(axes, image, label, extend="both")
    outline_colour = "black" if is_signed else "white"
    if data.layout:
        draw_outlines(axes, data.layout, plane, window_mm, outline_colour)
    if data.currents:
        metal_mm = data.currents.bounds_m / MM
        rectangles_mm, segments_mm = split_metal(select_cut_elements(metal_mm, plane), plane)
        if cut_segments_mm := [*find_boundary_segments(rectangles_mm), *segments_mm]:
            draw_segments(axes, cut_segments_mm, _METAL_COLOUR, 1.3)
        else:
            draw_segments(axes, find_projected_rims(metal_mm, plane), _METAL_COLOUR, 0.7)
    if "receiver_position_m" in data.geometry:
        axes.plot(*data.geometry["receiver_position_m"].T / MM, ".", color=outline_colour, markersize=3)
    set_window(axes, plane, window_mm)
    axes.set_title(title)


def _draw_profile(axes: Axes, axis: int, positions_mm: Floats, field: Array, name: str, case: str) -> None:
    magnitudes = np.abs(field).reshape(len(positions_mm), -1)
    totals, marker = np.linalg.norm(magnitudes, axis=1), "o" * (len(positions_mm) == 1)
    axes.plot(positions_mm, totals, f"{marker}-", color="black", label="Total")
    if magnitudes.shape[1] > 1:
        for component_name, values in zip(AXES, magnitudes.T, strict=True):
            axes.plot(positions_mm, values, f"{marker}--", label=f"${name[0].upper()}_{component_name}$")
        add_legend(axes)
    axes.set(xlabel=f"${AXES[axis]}$ (mm)", ylabel=_FIELD_LABELS[name], title=case, ylim=(0, None))
    axes.margins(x=0.05 * bool(marker))
    add_grid(axes)
