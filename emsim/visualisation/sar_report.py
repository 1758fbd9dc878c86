"""The exposure report."""

from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from emsim.core.constants import AXES, Floats, Mask
from emsim.core.outputs import Writer
from emsim.exposure.assessment import Assessment
from emsim.exposure.maps import SarMap
from emsim.exposure.standards.limits import STANDARD_NAMES, Quantity
from emsim.exposure.temperature import TemperatureHistory, TemperatureRise
from emsim.geometry.base import compute_midpoints
from emsim.geometry.volume import find_bounding_slices
from emsim.simulation.scene import Scene
from emsim.visualisation.pages import render_page
from emsim.visualisation.scene_plot import draw_scene
from emsim.visualisation.style import FREQUENCY_LABEL, GUIDE_COLOUR, LINE_COLOURS

_DECADE_COUNT = 3
_WIDTH_INCHES = 9  # so that the text is about 8 pt on an A4 page
_PRINT_DPI = 140
_MAX_HALF_WIDTH_MM = 50  # of a map
_MAX_LEGEND_COUNT = 8
_VERDICT_STYLES = {
    "pass": ("#009e73", "o"),
    "inconclusive": ("#e69f00", "s"),
    "fail": ("#d55e00", "X"),
    None: ("k", "o"),
}


def render_report(assessment: Assessment, scene: Scene, scene_name: str) -> Writer:
    """Return the writer of the page. `scene` is the assessed one, or the deciding one of a worst case."""
    summary, history = assessment.facts(), assessment.temperature_history
    main_mesh = scene.mesh.replace(refinement=summary["setup"]["mesh"]["refinement"])
    return render_page(
        "sar.html",
        {
            "setup": draw_scene(scene.replace(description="", mesh=main_mesh), view_index=summary["setup"]["view"]),
            "slices": _draw_sar_slices(assessment.sar_map),
            "spectrum": _draw_spectrum(assessment),
            "reflection": _draw_reflections(summary["setup"]),
            "variants": _draw_variants(summary["worst_case"]) if assessment.variants else None,
            "temperature": _draw_temperature_slices(assessment.temperature) if assessment.temperature else None,
            "history": _draw_history(history, summary["peak_temperature_rise_c"]) if history else None,
        },
        dpi=_PRINT_DPI,
        title=f"Exposure: {scene.description or scene_name}",
        date=date.today().isoformat(),
        summary=summary,
        standards=STANDARD_NAMES,
        quantities={quantity.key: {"label": quantity.label, "unit": quantity.unit} for quantity in Quantity},
    )


def _draw_slices(
    lines_mm: Sequence[Floats], values: Floats, is_tissue: Mask, cell: Sequence[int], norm: Normalize, label: str
) -> Figure:
    """Draw `values` in the three planes through `cell`, at one scale. The axes are those of the normals z, y and x."""
    centre_mm = [compute_midpoints(lines)[index] for lines, index in zip(lines_mm, cell, strict=True)]
    limits_mm = [
        np.clip(lines[[span.start, span.stop]] + (-2, 2), centre - _MAX_HALF_WIDTH_MM, centre + _MAX_HALF_WIDTH_MM)
        for lines, span, centre in zip(lines_mm, find_bounding_slices(is_tissue), centre_mm, strict=True)
    ]
    x_mm, y_mm, z_mm = np.ptp(limits_mm, axis=1)
    height_inches = min((_WIDTH_INCHES - 2.7) * max(y_mm, z_mm) / (2 * x_mm + y_mm), 3.2) + 0.85
    figure = Figure((_WIDTH_INCHES, max(height_inches, 2.3)), layout="constrained")
    for normal_axis, axes in zip((2, 1, 0), figure.subplots(1, 3, width_ratios=(x_mm, x_mm, y_mm)), strict=True):
        (u, v), index = (axis for axis in range(3) if axis != normal_axis), cell[normal_axis]
        plane_values = np.ma.masked_where(~is_tissue.take(index, normal_axis), values.take(index, normal_axis))
        image = axes.pcolormesh(lines_mm[u], lines_mm[v], plane_values.T, norm=norm, cmap="inferno")
        axes.set(
            aspect="equal", xlabel=f"{AXES[u]} (mm)", ylabel=f"{AXES[v]} (mm)", xlim=limits_mm[u], ylim=limits_mm[v]
        )
        axes.set_title(f"{AXES[normal_axis]} = {round(centre_mm[normal_axis], 1) + 0:g} mm", fontsize=10)
    figure.colorbar(image, ax=figure.axes, label=label, extend="min" if isinstance(norm, LogNorm) else "neither")
    return figure


def _draw_sar_slices(sar_map: SarMap) -> Figure:
    """Draw the local SAR through the cell with the highest SAR in the peak 1 g cube, and that cube."""
    centre_mm, side_mm = np.array(sar_map.metric.position_mm), sar_map.metric.side_mm
    cube_indices = [
        np.flatnonzero((lines[1:] > coordinate_mm - side_mm / 2) & (lines[:-1] < coordinate_mm + side_mm / 2))
        for lines, coordinate_mm in zip(sar_map.lines_mm, centre_mm, strict=True)
    ]
    cube_w_kg, max_w_kg = sar_map.local_w_kg[np.ix_(*cube_indices)], float(sar_map.local_w_kg.max()) or 1.0
    cell = list(map(int, map(np.take, cube_indices, np.unravel_index(cube_w_kg.argmax(), cube_w_kg.shape))))
    norm = LogNorm(max_w_kg / 10**_DECADE_COUNT, max_w_kg)
    figure = _draw_slices(
        sar_map.lines_mm, sar_map.local_w_kg + 1e-30, sar_map.tissue_classes > 0, cell, norm, "Local SAR (W/kg)"
    )
    for normal_axis, axes in zip((2, 1, 0), figure.axes, strict=False):
        corner_mm = np.delete(centre_mm, normal_axis) - side_mm / 2
        axes.add_patch(Rectangle((corner_mm[0], corner_mm[1]), side_mm, side_mm, fill=False, color="#00b7eb", lw=1.5))
    return figure


def _draw_temperature_slices(rise: TemperatureRise) -> Figure:
    rises_c = rise.cell_rises_c
    cell = list(map(int, np.unravel_index(rises_c.argmax(), rises_c.shape)))
    return _draw_slices(rise.lines_mm, rises_c, rises_c != 0, cell, Normalize(0, rise.peak_c), "Temperature rise (°C)")


def _create_plot(**labels: Any) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH_INCHES, 2.7), layout="constrained")
    axes = figure.add_subplot(**labels)
    axes.set_prop_cycle(color=LINE_COLOURS)
    axes.grid(alpha=0.3)
    return figure, axes


def _draw_spectrum(assessment: Assessment) -> Figure | None:
    frequencies_ghz = assessment.spectrum["frequency_ghz"]
    if len(frequencies_ghz) < 2:
        return None
    figure, axes = _create_plot(xlabel=FREQUENCY_LABEL, ylabel="Value, in the legend's unit", yscale="log")
    for quantity in Quantity:
        if quantity.key in assessment.spectrum:
            label = f"{quantity.label} ({quantity.unit})"
            style = "o" if assessment.conditions.requested_ghz else ".-"
            axes.plot(frequencies_ghz, assessment.spectrum[quantity.key], style, label=label)
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    return figure


def _draw_reflections(setup: dict[str, Any]) -> Figure | None:
    if len(setup.get("band_ghz", ())) < 2:
        return None
    figure, axes = _create_plot(xlabel=FREQUENCY_LABEL, ylabel="Reflection (dB)")
    for number, port in enumerate(setup["ports"], start=1):
        label = f"|S{number}{',' * (number > 9)}{number}|"
        axes.plot(
            setup["band_ghz"], port["band_reflection_db"], ".-" if len(setup["band_ghz"]) < 30 else "-", label=label
        )
    axes.axvline(setup["frequency_ghz"], color=GUIDE_COLOUR, linestyle="--", label="highest SAR")
    axes.set_ylim(top=0)
    if len(setup["ports"]) <= _MAX_LEGEND_COUNT:
        figure.legend(loc="outside right center", fontsize="small", frameon=False)
    return figure


def _draw_variants(worst_case: dict[str, Any]) -> Figure:
    """Draw the cumulative distributions of the peak SAR over the variants."""
    figure, variants = Figure((_WIDTH_INCHES, 2.7), layout="constrained"), worst_case["variants"]
    for quantity, axes in zip((Quantity.SAR_1G, Quantity.SAR_10G), figure.subplots(1, 2, sharey=True), strict=True):
        values = np.array([variant[quantity.key] for variant in variants])
        ranks = 1 + values.argsort().argsort()
        axes.step(np.sort(values), np.sort(ranks), where="post", color=GUIDE_COLOUR, linewidth=1)
        for verdict, (colour, marker) in _VERDICT_STYLES.items():
            if (has_verdict := np.array([variant["verdict"] == verdict for variant in variants])).any():
                axes.plot(values[has_verdict], ranks[has_verdict], marker, color=colour, label=verdict or "variant")
        axes.set(xlabel=f"{quantity.label.replace('peak', 'Peak')} ({quantity.unit})", ylim=(0, len(values) * 1.1))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Variants up to this value")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _draw_history(history: TemperatureHistory, steady_rise_c: float) -> Figure:
    figure, axes = _create_plot(xlabel="Time (s)", ylabel="Highest rise (°C)")
    axes.plot(history.times_s, history.peaks_c, label="over time")
    axes.axhline(steady_rise_c, color=GUIDE_COLOUR, linestyle="--", label="steady state at the mean power")
    axes.set(xlim=(0, None), ylim=(0, None))
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    return figure
