"""The appearance that all plots share. It is applied to each figure, and leaves Matplotlib's global settings alone."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullLocator
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from emsim.core.errors import InputError
from emsim.core.output_kinds import FIGURE
from emsim.core.outputs import Output, prepare_output

LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
"""Okabe and Ito's palette for readers with a colour vision deficiency, with grey for its yellow."""
PERMITTIVITY_COLOURS = LinearSegmentedColormap.from_list("permittivity", ["white", "#cfe6dc", "#6fb1c9", "#1f3f8f"])
GUIDE_COLOUR = "#808080"
FREQUENCY_LABEL = "Frequency (GHz)"
PANEL_SIZE_INCHES = (4.2, 3.5)
_FILE_DPI, _NOTEBOOK_DPI = 200, 100
_MAX_COLUMN_COUNT = 3


class NotebookFigure(Figure):
    """A figure that a notebook displays although pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=_NOTEBOOK_DPI)
        return buffer.getvalue()


@dataclass(frozen=True)
class Panel:
    """One plot of a figure: a function that draws on an Axes of the Matplotlib `projection`."""

    draw: Callable[[Any], object]
    projection: str | None = None


def draw_panels(panels: Sequence[Panel], title: str = "", column_count: int | None = None) -> Figure:
    """Return a figure with `panels` in rows. By default the rows are equally long, with at most three panels."""
    row_count = ceil(len(panels) / (column_count or _MAX_COLUMN_COUNT))
    column_count = column_count or ceil(len(panels) / row_count)
    width_inches, height_inches = PANEL_SIZE_INCHES
    figure = NotebookFigure((width_inches * column_count, height_inches * row_count + 0.25 * bool(title)))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.08)
    # In subfigures, the margins that one panel needs do not shrink the others.
    subfigures = figure.subfigures(row_count, column_count, squeeze=False).ravel()
    for subfigure, panel in zip(subfigures, panels, strict=False):
        axes = subfigure.add_subplot(projection=panel.projection)
        axes.set_prop_cycle(color=LINE_COLOURS)
        axes.tick_params(labelsize=9)
        if not panel.projection:
            axes.tick_params(which="both", direction="in", top=True, right=True, pad=5)
        panel.draw(axes)
        axes.title.set_fontsize(10)
    if title:
        figure.suptitle(escape_text(title), fontsize=11, wrap=True)
    return figure


def escape_text(text: str) -> str:
    """Return a user's text in a form that Matplotlib does not parse as mathematics."""
    return text.replace("$", r"\$")


def add_grid(axes: Axes) -> None:
    axes.grid(color="#dddddd", linewidth=0.6)
    axes.set_axisbelow(True)


def add_legend(axes: Axes, **options: Any) -> None:
    defaults = {"fontsize": 8, "framealpha": 0.9, "edgecolor": "#cccccc", "handlelength": 1.6, "columnspacing": 1.0}
    axes.legend(**(defaults | options))


def add_colour_bar(axes: Axes, image: ScalarMappable, label: str, **options: Any) -> Colorbar:
    """Add a colour bar that is as high as `axes` and has a fixed width, whatever their aspect ratio."""
    inches_from_right = axes.figure.dpi_scale_trans + ScaledTranslation(1, 0, axes.transAxes)  # type: ignore[arg-type]
    transform = blended_transform_factory(inches_from_right, axes.transAxes)
    bar_axes = axes.inset_axes((0.08, 0, 0.12, 1), transform=transform)
    colour_bar = axes.figure.colorbar(image, cax=bar_axes, label=label, **options)
    if isinstance(norm := image.norm, LogNorm) and norm.vmin and norm.vmax:
        multiples = (1, 2, 5) if norm.vmax < 200 * norm.vmin else (1,)
        colour_bar.locator, colour_bar.formatter = LogLocator(subs=multiples, numticks=20), FormatStrFormatter("%g")
        bar_axes.yaxis.set_minor_locator(NullLocator())
    bar_axes.tick_params(labelsize=9)
    return colour_bar


def prepare_figure_output(path: str | Path | None) -> Output | None:
    """Check, before any work, that a figure may be written to `path`."""
    if path and Path(path).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise InputError(str(path), "is not the name of an image file", "End it in .png, .jpg, .svg or .pdf.")
    return prepare_output(path, FIGURE) if path else None


def save_figure(figure: Figure, output: Output | None) -> Figure:
    """Write `figure` to `output`, if there is one, and return it."""
    if output:
        with rc_context({"pdf.fonttype": 42}):  # TrueType, because publishers reject the default Type 3 fonts
            output.write(lambda path: figure.savefig(path, dpi=_FILE_DPI))
    return figure
