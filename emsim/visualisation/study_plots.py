"""The plots of a study's report."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from emsim.materials.tissues import Tissue
from emsim.studies.results import Bars, Curves, Overlays, Plot

_TISSUE_GREYS = {
    Tissue.SKIN: "0.3",
    Tissue.FAT: "0.9",
    Tissue.TRANSITIONAL: "0.75",
    Tissue.GLAND: "0.55",
    Tissue.TUMOUR: "0.55",
}


def draw_plot(plot: Plot) -> Figure:
    figure = (
        _draw_curves(plot)
        if isinstance(plot, Curves)
        else _draw_bars(plot)
        if isinstance(plot, Bars)
        else _draw_overlays(plot)
    )
    figure.suptitle(plot.title)
    return figure


def _draw_curves(plot: Curves) -> Figure:
    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel=plot.x_label, ylabel=plot.y_label)
    for name, points in plot.lines.items():
        is_sweep = len(points[0]) > 50  # markers on so many points would hide the other lines
        axes.plot(*points, "o" if plot.is_parity else "-" if is_sweep else ".-", label=name)
        if plot.is_parity:
            axes.axline((points[0].mean(),) * 2, slope=1, color="0.4", linestyle="--", label="exact")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize="small")
    return figure


def _draw_bars(plot: Bars) -> Figure:
    figure = Figure((8, 1.1 + 0.28 * len(plot.scores)), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 1.01), xlabel="score, with its 95 % interval; the dashed line is chance")
    values, lower_bounds, upper_bounds = np.array(list(plot.scores.values())).T
    axes.barh(list(plot.scores), values, color="#9bbbd8")
    axes.hlines(range(len(values)), lower_bounds, upper_bounds, color="black")
    axes.axvline(0.5, color="0.4", linestyle="--")
    axes.invert_yaxis()
    return figure


def _draw_overlays(plot: Overlays) -> Figure:
    column_count = max(1, len(plot.tissue))
    figure = Figure((2 * column_count + 1, 2 * len(plot.maps) + 0.8), layout="constrained")
    panels = figure.subplots(len(plot.maps), column_count, squeeze=False, sharex=True, sharey=True)
    tissue_colour_map = ListedColormap([_TISSUE_GREYS.get(tissue_class, "1") for tissue_class in Tissue])
    for row_axes, (name, predicted_maps) in zip(panels, plot.maps.items(), strict=True):
        row_axes[0].set_ylabel(f"{name}\ny, mm")
        for axes, tissue_map, predicted_map in zip(row_axes, plot.tissue, predicted_maps, strict=False):
            axes.pcolormesh(*plot.axes_mm, tissue_map.T, cmap=tissue_colour_map, vmin=-0.5, vmax=len(Tissue) - 0.5)
            normalised_map = predicted_map.T / max(predicted_map.max(), 1e-30)
            axes.pcolormesh(*plot.axes_mm, normalised_map, cmap="autumn_r", alpha=0.85 * normalised_map, vmin=0, vmax=1)
            axes.contour(*plot.axes_mm, tissue_map.T == Tissue.TUMOUR, [0.5], colors="blue", linewidths=1)
            axes.set_aspect("equal")
            axes.set_title(f"peak {predicted_map.max():.2g}", fontsize="small")
    figure.supxlabel("x, mm. Tumours are outlined in blue, and each map is red at its own peak.", fontsize="medium")
    return figure
