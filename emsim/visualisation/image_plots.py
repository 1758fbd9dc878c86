"""Pictures of radar images and of reconstructed property maps."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure

from emsim.core.constants import AXES, MM, Array, Floats
from emsim.visualisation.style import PERMITTIVITY_COLOURS, Panel, add_colour_bar, add_legend, draw_panels

_MAX_PANEL_COUNT = 12
_QUANTITIES: dict[str, tuple[str, str | Colormap]] = {
    "intensity": ("Intensity / its maximum", "magma"),
    "permittivity": ("Relative permittivity", PERMITTIVITY_COLOURS),
    "conductivity_s_m": ("Conductivity (S/m)", "YlOrBr"),
}


def draw_images(images: Mapping[str, Array], tumour_centres_m: Sequence[Floats | None], title: str) -> Figure:
    """Draw evenly spaced rows of the arrays of `emsim.image`. A 3D image is cut through its peak."""
    imaged_axes = [index for index, name in enumerate(AXES) if name in images and len(images[name]) > 1]
    planes = [(0, 1), (0, 2), (1, 2)] if len(imaged_axes) == 3 else [(imaged_axes[0], imaged_axes[1])]
    views = [(name, plane) for name in _QUANTITIES if name in images for plane in planes]
    row_count = len(images["sample"])
    rows = np.linspace(0, row_count - 1, min(row_count, _MAX_PANEL_COUNT // len(views))).round().astype(int)
    panels = [
        Panel(partial(_draw_section, images, row, name, plane, tumour_centres_m[row]))
        for row in rows
        for name, plane in views
    ]
    return draw_panels(panels, title, min(len(panels), 4) if len(views) == 2 else None)


def _draw_section(
    images: Mapping[str, Array], row: int, name: str, plane: tuple[int, int], centres_m: Floats | None, axes: Axes
) -> None:
    image, peak_mm = images[name][row], images["peak_position_m"][row] / MM
    axes_mm, title = [images[axis] / MM for axis in AXES[: image.ndim]], f"Sample {images['sample'][row]}"
    image = image / (image.max() or 1) if name == "intensity" else image
    limits = (0, 1) if name == "intensity" else (image.min(), image.max())
    for normal in set(range(image.ndim)) - set(plane):
        index = np.abs(axes_mm[normal] - np.nan_to_num(peak_mm[normal])).argmin()
        image, title = image.take(index, normal), f"{title}, at {AXES[normal]} = {axes_mm[normal][index]:z.0f} mm"
    label, colours = _QUANTITIES[name]
    mesh = axes.pcolormesh(
        *(axes_mm[i] for i in plane), image.T, cmap=colours, vmin=limits[0], vmax=limits[1], rasterized=True
    )
    axes.set(xlabel=f"{AXES[plane[0]]} (mm)", ylabel=f"{AXES[plane[1]]} (mm)", title=title, aspect="equal")
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # a marker outside the image must not extend them
    axes.plot(*peak_mm[list(plane)], "+", color="#0072b2" if name == "intensity" else "black", label="Peak")
    if centres_m is not None and len(centres_m) and centres_m.shape[1] > plane[1]:
        axes.plot(*centres_m.T[list(plane)] / MM, "o", color="#00c08b", fillstyle="none", markersize=11, label="Tumour")
    if row == 0:
        add_legend(axes, loc="upper right")
    add_colour_bar(axes, mesh, label)
