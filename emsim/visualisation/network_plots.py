"""Plots of S: its magnitude in dB, its matrix, the Smith chart and the input impedance."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from emsim.core.constants import GHZ, Complexes, Floats
from emsim.core.decibels import to_decibels
from emsim.core.display import format_value
from emsim.scene.port_references import SPECTRUM_KEY, compute_input_impedances
from emsim.visualisation.plot_data import PlotData
from emsim.visualisation.style import (
    FREQUENCY_LABEL,
    GUIDE_COLOUR,
    LINE_COLOURS,
    add_colour_bar,
    add_grid,
    add_legend,
    escape_text,
)

_MATCH_LEVEL_DB = -10
_MIN_LINE_POINT_COUNT = 20  # a curve of fewer frequencies has a marker at each
_SMITH_GRID_VALUES = (0.2, 0.5, 1, 2, 5)
_TEXT_HALO = (withStroke(linewidth=2.5, foreground="white"),)


def format_s_name(receiver: int, transmitter: int) -> str:
    """Return the name of an entry of S in Matplotlib's mathematics, from indices that start at 0."""
    return f"S_{{{receiver + 1}{',' * int(max(receiver, transmitter) > 8)}{transmitter + 1}}}"


def get_marker_style(point_count: int) -> dict[str, Any]:
    return {"marker": "o", "markersize": 4} if point_count < _MIN_LINE_POINT_COUNT else {}


def _get_level_label(data: PlotData) -> str:
    return "$|S|$ (dB)" if data.is_network else f"{escape_text(data.quantity[:1].upper() + data.quantity[1:])} (dB)"


def format_frequency_axes(axes: Axes, y_label: str, frequencies_ghz: Floats) -> None:
    axes.set(xlabel=FREQUENCY_LABEL, ylabel=y_label)
    if len(frequencies_ghz) == 1:
        axes.set_xticks(frequencies_ghz)
    elif len(frequencies_ghz) >= _MIN_LINE_POINT_COUNT:
        axes.set_xlim(frequencies_ghz[0], frequencies_ghz[-1])
    add_grid(axes)


def _select_entries(data: PlotData, transmitter: int, include_all: bool) -> list[tuple[int, int]]:
    """Return the (receiver, transmitter) of each curve: all of a two-port, or else up to eight of one column."""
    if include_all and data.is_network and data.s.shape[1:] == (2, 2):
        is_reciprocal = np.allclose(data.s[:, 0, 1], data.s[:, 1, 0], rtol=0.02, atol=1e-4)
        return [(0, 0), (1, 0), (1, 1)] + [(0, 1)] * (not is_reciprocal)
    receivers = np.roll(np.arange(data.s.shape[1]), -transmitter * data.is_network)
    receivers = receivers[np.isfinite(data.s[0, receivers, transmitter])]  # a measured array may omit some pairs
    return [(receiver, transmitter) for receiver in receivers[:: ceil(len(receivers) / len(LINE_COLOURS)) or 1]]


def draw_levels(axes: Axes, data: PlotData, transmitter: int, include_all: bool) -> None:
    """Plot |S| in dB against frequency, or against the receiver if there are several at only one frequency."""
    levels_db, frequencies_ghz = to_decibels(data.s), data.frequency_hz / GHZ
    if len(frequencies_ghz) == 1 and data.s.shape[1] > 1:
        axes.plot(np.arange(data.s.shape[1]) + 1, levels_db[0, :, transmitter], "o-", markersize=4)
        axes.set(xlabel="Receiver", ylabel=_get_level_label(data))
        axes.set_title(f"Transmitter {transmitter + 1}, {frequencies_ghz[0]:.4g} GHz")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        add_grid(axes)
        return
    entries = _select_entries(data, transmitter, include_all)
    for index, (receiver, source) in enumerate(entries):
        label = f"${format_s_name(receiver, source)}$" if data.is_network else f"{receiver + 1} from {source + 1}"
        line_style = "-" if index <= len(entries) // 2 else "--"  # the curves of a symmetric array coincide in pairs
        curve_db = levels_db[:, receiver, source]
        axes.plot(frequencies_ghz, curve_db, line_style, label=label, **get_marker_style(len(curve_db)))
    format_frequency_axes(axes, _get_level_label(data), frequencies_ghz)
    if len(entries) > 1:
        add_legend(axes, ncols=ceil(len(entries) / 3))
    if data.is_network and (transmitter, transmitter) in entries:
        _mark_match(axes, frequencies_ghz, levels_db[:, transmitter, transmitter], transmitter)
        if len(entries) == 1:
            axes.set_ylabel(f"$|{format_s_name(transmitter, transmitter)}|$ (dB)")


def _mark_match(axes: Axes, frequencies_ghz: Floats, reflections_db: Floats, port_index: int) -> None:
    best_index = int(reflections_db.argmin())
    best_ghz, best_db = frequencies_ghz[best_index], reflections_db[best_index]
    axes.axhline(_MATCH_LEVEL_DB, color=GUIDE_COLOUR, linewidth=0.8, linestyle=":")
    axes.plot(best_ghz, best_db, "o", color=LINE_COLOURS[0], markersize=5, clip_on=False)
    axes.set_ylim(5 * np.floor(axes.dataLim.y0 / 5 - 0.2), max(axes.dataLim.y1, 0))
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    best_text = f"{best_db:.{1 if best_db < -1 else 2}f} dB at {best_ghz:.4g} GHz".replace("-", "−")
    axes.set_title(f"{'Best ' * (len(frequencies_ghz) > 1)}${format_s_name(port_index, port_index)}$: {best_text}")


def draw_matrix(axes: Axes, data: PlotData, frequency_index: int) -> None:
    """Draw |S| in dB between all transmitters and receivers at one frequency."""
    extent = (0.5, data.s.shape[2] + 0.5, data.s.shape[1] + 0.5, 0.5)
    image = axes.imshow(to_decibels(data.s[frequency_index]), extent=extent, aspect="auto", interpolation="nearest")
    add_colour_bar(axes, image, _get_level_label(data))
    axes.set(xlabel="Transmitter", ylabel="Receiver", title=f"{data.frequency_hz[frequency_index] / GHZ:.4g} GHz")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.tick_params(direction="out", top=False, right=False)


def _compute_impedances_ohm(data: PlotData, port_index: int) -> Complexes:
    """Return the input impedance in Ω at each frequency. It is not finite for an open circuit."""
    reflections = np.diagonal(data.s, axis1=1, axis2=2).astype(complex)
    with np.errstate(divide="ignore", invalid="ignore"):
        return compute_input_impedances(reflections, data.geometry)[:, port_index]


def _describe_impedance(data: PlotData, port_index: int, frequency_index: int) -> str:
    impedance_ohm = complex(np.round(_compute_impedances_ohm(data, port_index)[frequency_index], 1))
    port_text = f"Port {port_index + 1}: " * (data.s.shape[1] > 1)
    impedance_text = format_value(impedance_ohm).replace("-", "−")
    return f"{port_text}{impedance_text} Ω at {data.frequency_hz[frequency_index] / GHZ:.4g} GHz"


def draw_impedance(axes: Axes, data: PlotData, port_index: int, frequency_index: int) -> None:
    """Plot the resistance and the reactance of one port, with a marker at `frequency_index`."""
    impedances_ohm, frequencies_ghz = _compute_impedances_ohm(data, port_index), data.frequency_hz / GHZ
    axes.axhline(0, color=GUIDE_COLOUR, linewidth=0.8)
    for values_ohm, label, line_style in (
        (impedances_ohm.real, "Resistance", "-"),
        (impedances_ohm.imag, "Reactance", "--"),
    ):
        (line,) = axes.plot(frequencies_ghz, values_ohm, line_style, label=label, **get_marker_style(len(values_ohm)))
        axes.plot(frequencies_ghz[frequency_index], values_ohm[frequency_index], "o", color=line.get_color(), ms=5)
    # An antiresonance would flatten the rest of the curves.
    magnitudes_ohm = np.abs(impedances_ohm[np.isfinite(impedances_ohm)])
    typical_ohm = np.median(magnitudes_ohm) if len(magnitudes_ohm) else 0
    limit_ohm = max(10 * data.geometry["reference_impedance_ohm"][port_index], 3 * typical_ohm)
    axes.set_ylim(*np.clip(axes.get_ylim(), -limit_ohm, limit_ohm))
    format_frequency_axes(axes, "Input impedance (Ω)", frequencies_ghz)
    axes.set_title(_describe_impedance(data, port_index, frequency_index))
    add_legend(axes)


def draw_smith_chart(axes: Axes, data: PlotData, port_indices: Sequence[int], frequency_index: int) -> None:
    """Draw the reflection of each port. The first has markers at both ends of the band and at `frequency_index`."""
    draw_smith_grid(axes)
    references_ohm = data.geometry["reference_impedance_ohm"]
    if SPECTRUM_KEY in data.geometry:
        references_ohm = np.real_if_close(data.geometry[SPECTRUM_KEY][frequency_index].round(1))
    for order, index in enumerate(port_indices):
        locus, label = data.s[:, index, index], f"${format_s_name(index, index)}$"
        axes.plot(locus.real, locus.imag, "--" if order else "-", label=label, **get_marker_style(len(locus)))
    locus = data.s[:, port_indices[0], port_indices[0]]
    for index, marker in sorted(({0: "s", len(locus) - 1: "^"} | {frequency_index: "o"}).items()):
        face_colour = LINE_COLOURS[0] if index == frequency_index else "white"
        label = f"{data.frequency_hz[index] / GHZ:.4g} GHz"
        axes.plot(locus[index].real, locus[index].imag, marker, c=LINE_COLOURS[0], mfc=face_colour, ms=6, label=label)
    handles, labels = axes.get_legend_handles_labels()
    first_index = int(len(port_indices) == 1)  # the title names a single port
    options = {"loc": "upper center", "bbox_to_anchor": (0.5, 0.01), "frameon": False, "handletextpad": 0.3}
    add_legend(axes, handles=handles[first_index:], labels=labels[first_index:], ncols=4, **options)
    reference_text = ", ".join(dict.fromkeys(f"{references_ohm[index]:.4g}" for index in port_indices))
    name = "Reflection" if len(port_indices) > 1 else f"${format_s_name(port_indices[0], port_indices[0])}$"
    axes.set_title(f"{name}, $Z_0$ = {reference_text} Ω")


def draw_smith_grid(axes: Axes) -> None:
    """Draw the circles of constant resistance r and reactance x, on which Γ = (r + jx - 1) / (r + jx + 1)."""
    boundary = Circle((0, 0), 1, fill=False, linewidth=0.8)
    axes.add_patch(boundary)
    axes.plot([-1, 1], [0, 0], color="#cccccc", linewidth=0.6, zorder=0)
    text_style: dict[str, Any] = {"fontsize": 7.5, "color": "#555555", "path_effects": _TEXT_HALO, "zorder": 1.5}
    for value in _SMITH_GRID_VALUES:
        circles = [((value / (value + 1), 0), 1 / (value + 1)), *(((1, sign / value), 1 / value) for sign in (1, -1))]
        for centre, radius in circles:
            circle = Circle(centre, radius, fill=False, color="#cccccc", linewidth=0.6, zorder=0)
            axes.add_patch(circle).set_clip_path(boundary)
            circle.set_in_layout(False)
        axes.text((value - 1) / (value + 1), -0.02, f"{value:g}", ha="center", va="top", **text_style)
        for sign, sign_text in ((1, "+"), (-1, "−")):
            point = (sign * 1j * value - 1) / (sign * 1j * value + 1)
            label = f"{sign_text}{value:g}j"
            axes.text(1.19 * point.real, 1.1 * point.imag, label, ha="center", va="center", **text_style)
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.17, 1.17), aspect="equal")
    axes.set_axis_off()
