"""Plots of a result's maps of tissue and of permittivity."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from emsim.core.constants import AXES, MM, Array, Floats
from emsim.materials.tissues import Tissue
from emsim.visualisation.plot_data import PlotData
from emsim.visualisation.sections import Plane, require_plane_in_range, set_window
from emsim.visualisation.style import PERMITTIVITY_COLOURS, Panel, add_colour_bar, add_legend

TISSUE_COLOURS = (
    "#eef3f7",
    "#8c5a3c",
    "#f6e3a1",
    "#f0a860",
    "#c4502e",
    "#1b1b6e",
    "#9e2f50",
    "#7fa6a0",
    "#1f8a4c",
    "#b9c7e8",
)


def list_map_panels(data: PlotData, name: str, plane: Plane | None) -> list[Panel]:
    """Return the map `name`, "tissue" or "permittivity". In 3D, sections pass through most of the tumour by default."""
    planes = [Plane(2)] if "z" not in data.label_axes_m else [plane] if plane else [Plane(2), Plane(1)]
    draw_map = _draw_tissue if name == "tissue" else _draw_permittivity
    return [Panel(partial(draw_map, data=data, plane=section_plane)) for section_plane in planes]


def _take_section(axes: Axes, data: PlotData, values: Array | None, plane: Plane) -> tuple[Floats, Floats, Array]:
    """Return the coordinates in mm and the `values` on `plane`, as `pcolormesh` takes them, and set the title."""
    axes_mm = [data.label_axes_m[name] / MM for name in AXES if name in data.label_axes_m]
    assert values is not None
    if values.ndim == 3:
        require_plane_in_range(plane, np.array([positions[[0, -1]] for positions in axes_mm]).T, "the label grid")
        positions_mm, slice_index = axes_mm[plane.normal_axis], values.shape[plane.normal_axis] // 2
        if plane.position_mm is not None:
            slice_index = int(np.abs(positions_mm - plane.position_mm).argmin())
        elif data.tissue_map is not None and (is_tumour := data.tissue_map == Tissue.TUMOUR).any():
            slice_index = int(is_tumour.sum(axis=tuple(plane.axes)).argmax())
        elif data.tissue_map is not None and not data.tissue_map.take(slice_index, plane.normal_axis).any():
            # A slab lies below z = 0, so the grid's middle may hold no tissue.
            slice_index = int(np.count_nonzero(data.tissue_map, axis=tuple(plane.axes)).argmax())
        values = values.take(slice_index, plane.normal_axis)
        axes.set_title(str(Plane(plane.normal_axis, positions_mm[slice_index])))
    return axes_mm[plane.axes[0]], axes_mm[plane.axes[1]], values.T


def _draw_permittivity(axes: Axes, data: PlotData, plane: Plane) -> None:
    section = _take_section(axes, data, data.permittivity_map, plane)
    add_colour_bar(axes, axes.pcolormesh(*section, cmap=PERMITTIVITY_COLOURS, rasterized=True), r"$\varepsilon_r'$")
    set_window(axes, plane, np.array([axes.get_xlim(), axes.get_ylim()]).T)


def _draw_tissue(axes: Axes, data: PlotData, plane: Plane) -> None:
    u_mm, v_mm, tissue_map = _take_section(axes, data, data.tissue_map, plane)
    colour_map = ListedColormap(TISSUE_COLOURS)
    axes.pcolormesh(u_mm, v_mm, tissue_map, cmap=colour_map, vmin=-0.5, vmax=len(Tissue) - 0.5, rasterized=True)
    axes.plot(*data.get_source_positions_mm()[:, plane.axes].T, "k^", markersize=3)
    legend_handles = [
        Patch(color=TISSUE_COLOURS[tissue_class], label=Tissue(tissue_class).name.capitalize())
        for tissue_class in np.unique(tissue_map)
        if tissue_class
    ]
    options = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "handlelength": 0.8}
    add_legend(axes, handles=legend_handles, handletextpad=0.4, **options)
    set_window(axes, plane, np.array([axes.get_xlim(), axes.get_ylim()]).T)
