"""The plot of a tuning's history."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from emsim.core.constants import GHZ, Complexes, Floats
from emsim.core.decibels import to_decibels
from emsim.visualisation.style import (
    FREQUENCY_LABEL,
    GUIDE_COLOUR,
    LINE_COLOURS,
    Panel,
    add_grid,
    add_legend,
    draw_panels,
    escape_text,
)

_UNITS = {"mm": "mm", "deg": "°", "ohm": "Ω", "pf": "pF", "nh": "nH", "ghz": "GHz", "s_m": "S/m"}
_MIN_LEVEL_DB = -50


class Run(Protocol):
    @property
    def values(self) -> dict[str, float]: ...
    @property
    def worst_db(self) -> float: ...
    @property
    def reflection(self) -> Complexes | None: ...


def draw_tuning_history(
    runs: Sequence[Run], frequencies_hz: Floats, band_ghz: tuple[float, float], port: int
) -> Figure:
    """Plot each run's reflection, its worst value in the band, and the varied values, with a panel for each unit."""
    best_index, keys_by_label = int(np.nanargmin([run.worst_db for run in runs])), defaultdict(list)
    for key in runs[0].values:
        unit = re.search(rf"_({'|'.join(_UNITS)})\b", key)
        keys_by_label[f"Value ({_UNITS[unit[1]]})" if unit else "Value"].append(key)
    name = f"$|S_{{{port}{',' * (port > 9)}{port}}}|$"
    panels = [
        partial(_draw_reflections, runs, best_index, frequencies_hz / GHZ, band_ghz, name),
        partial(_draw_progress, runs, band_ghz, name),
        *(partial(_draw_values, runs, best_index, keys, label) for label, keys in keys_by_label.items()),
    ]
    return draw_panels([Panel(draw) for draw in panels])


def _draw_reflections(
    runs: Sequence[Run], best_index: int, frequencies_ghz: Floats, band_ghz: tuple[float, float], name: str, axes: Axes
) -> None:
    curves = {index: to_decibels(run.reflection) for index, run in enumerate(runs) if run.reflection is not None}
    marker, first_index = "o" if len(frequencies_ghz) == 1 else "", min(curves)
    for order, index in enumerate(sorted(curves.keys() - {first_index, best_index})):
        label = None if order else "Other runs"
        axes.plot(frequencies_ghz, curves[index], marker=marker, color="#cccccc", linewidth=0.7, label=label)
    if first_index != best_index:
        label = f"Start (run {first_index + 1})"
        axes.plot(frequencies_ghz, curves[first_index], "--", marker=marker, color=LINE_COLOURS[1], label=label)
    label = f"Best (run {best_index + 1})"
    axes.plot(frequencies_ghz, curves[best_index], marker=marker, color=LINE_COLOURS[0], linewidth=2, label=label)
    if band_ghz[0] == band_ghz[1]:
        axes.axvline(band_ghz[0], color=LINE_COLOURS[2], linewidth=0.8, zorder=1, label="Target")
    else:
        axes.axvspan(*band_ghz, color=LINE_COLOURS[2], alpha=0.15, linewidth=0, label="Target band")
    axes.axhline(-10, color=GUIDE_COLOUR, linewidth=0.8, linestyle=":")
    axes.margins(x=0)
    axes.set(xlabel=FREQUENCY_LABEL, ylabel=f"{name} (dB)", ylim=(max(axes.get_ylim()[0], _MIN_LEVEL_DB), 0))
    add_grid(axes)
    add_legend(axes)


def _draw_progress(runs: Sequence[Run], band_ghz: tuple[float, float], name: str, axes: Axes) -> None:
    worst_db, numbers = np.array([run.worst_db for run in runs]), np.arange(len(runs)) + 1
    axes.plot(numbers, worst_db, "o", color=GUIDE_COLOUR, markersize=4, label="Each run")
    axes.step(numbers, np.fmin.accumulate(worst_db), where="post", color=LINE_COLOURS[0], label="Best so far")
    if (has_failed := np.isnan(worst_db)).any():
        axes.plot(numbers[has_failed], np.zeros(has_failed.sum()), "x", color=LINE_COLOURS[1], label="Failed")
    axes.axhline(-10, color=GUIDE_COLOUR, linewidth=0.8, linestyle=":")
    low_ghz, high_ghz = band_ghz
    label = f"{name} at {low_ghz:g} GHz" if low_ghz == high_ghz else f"Worst {name}, {low_ghz:g}–{high_ghz:g} GHz"
    _label_run_axes(axes, f"{label} (dB)")
    add_legend(axes, loc="lower left")


def _draw_values(runs: Sequence[Run], best_index: int, keys: list[str], label: str, axes: Axes) -> None:
    lines = [
        axes.plot(np.arange(len(runs)) + 1, [run.values[key] for run in runs], "o-", markersize=3, linewidth=1)[0]
        for key in keys
    ]
    axes.axvline(best_index + 1, color=GUIDE_COLOUR, linewidth=0.8, linestyle=":")
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + (high - low) * (0.04 + 0.08 * len(keys)))  # room for the legend
    _label_run_axes(axes, label)
    labels = [escape_text(f"{key} = {runs[best_index].values[key]:g}") for key in keys]
    add_legend(axes, handles=lines, labels=labels, loc="upper right")


def _label_run_axes(axes: Axes, label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Run", ylabel=label)
    add_grid(axes)
