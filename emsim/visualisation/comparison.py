"""Plots of the S-parameters of a result or a sweep, with those of the user's Touchstone files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emsim.core.constants import GHZ, Complexes, Floats
from emsim.core.decibels import to_decibels
from emsim.core.errors import InputError
from emsim.datasets.storage.reader import Dataset
from emsim.formats.touchstone import read_touchstone, renormalise_network
from emsim.scene.port_references import convert_to_real_references
from emsim.simulation.result import Result
from emsim.visualisation.network_plots import format_frequency_axes, format_s_name
from emsim.visualisation.style import LINE_COLOURS, Panel, add_legend, draw_panels, escape_text

_MAX_SAMPLE_COUNT = 24
_MAX_PORT_COUNT = 4
_MAX_INNER_LEGEND_COUNT = 6
_MAX_INNER_LEGEND_LENGTH = 70  # a legend with more characters hides the curves


@dataclass(frozen=True)
class _Curve:
    label: str
    frequency_hz: Floats
    s: Complexes
    line_style: str = "-"


def draw_curves(subject: Result | Dataset, sample: int | None = None, networks: Sequence[Any] = ()) -> Figure:
    """Plot |S| of the first 4 ports, for a result, for one `sample` of a dataset, or for its first 24 samples.

    `networks` are Touchstone files, `skrf.Network` objects or results. They are renormalised to the subject's ports.
    """
    if isinstance(subject, Result):
        view = subject.view(0)
        curves, quantity = (
            [_Curve("emsim", view.frequency_hz, convert_to_real_references(view.s, view.geometry))],
            view.quantity,
        )
        references_ohm = view.geometry.get("reference_impedance_ohm")
    else:
        rows = range(min(len(subject), _MAX_SAMPLE_COUNT)) if sample is None else [subject.find_row(sample)]
        if not rows:
            raise InputError(str(subject.path), "has no sample to draw", "Select or generate at least one.")
        labels = zip(rows, _describe_rows(subject, rows), strict=True)
        curves = [_Curve(label, subject.frequency, _read_first_view(subject, row)) for row, label in labels]
        quantity, impedances_ohm = subject.attributes["quantity"], subject.geometry.get("reference_impedance_ohm")
        references_ohm = None if impedances_ohm is None else impedances_ohm[rows[0], 0]
    row_count, column_count = (min(count, _MAX_PORT_COUNT) for count in curves[0].s.shape[1:])
    if references_ohm is not None:
        curves += _read_networks(networks, references_ohm)
        title = f"Referred to {', '.join(dict.fromkeys(f'{value:g}' for value in references_ohm[:row_count]))} Ω"
    elif networks:
        raise InputError("the result", "contains fields of a 2D scene, not S-parameters", "Compare a 3D result.")
    else:
        title = quantity
    panels = [
        Panel(partial(_draw_entry, curves=curves, row=row, column=column))
        for row, column in product(range(row_count), range(column_count))
    ]
    figure = draw_panels(panels, title, column_count)
    # Without explicit labels, Matplotlib omits those that start with an underscore.
    options: dict[str, Any] = {"handles": figure.axes[0].get_lines(), "labels": [escape_text(c.label) for c in curves]}
    if len(curves) <= _MAX_INNER_LEGEND_COUNT and sum(len(curve.label) for curve in curves) <= _MAX_INNER_LEGEND_LENGTH:
        add_legend(figure.axes[0], **options)
    else:
        legend = figure.legend(loc="outside right center", fontsize=7, ncols=ceil(len(curves) / 18), **options)
        figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)
    return figure


def _read_first_view(dataset: Dataset, row: int) -> Complexes:
    geometry = {name: values[row, 0] for name, values in dataset.geometry.items() if name.startswith("reference_")}
    return convert_to_real_references(dataset.s[row, 0], geometry)


def _describe_rows(dataset: Dataset, rows: Sequence[int]) -> list[str]:
    """Return, for each row, the values of the scalar parameters that differ between the dataset's samples."""
    columns = {key: column[:] for key, column in dataset.parameters.items() if column.ndim == 1}
    columns = {key: values for key, values in columns.items() if len(np.unique(values)) > 1}

    def describe_value(key: str, value: Any) -> str:
        return f"{key.removeprefix('variables.')} = {np.round(value, 4) if isinstance(value, float) else value}"

    return [", ".join(describe_value(key, values[row]) for key, values in columns.items()) or "emsim" for row in rows]


def _read_networks(sources: Sequence[Any], references_ohm: Floats) -> list[_Curve]:
    file_names = [Path(source).name for source in sources if isinstance(source, str | Path)]
    curves = []
    for number, source in enumerate(sources, start=1):
        if isinstance(source, str | Path):
            network = read_touchstone(source)
            label = Path(source).name if file_names.count(Path(source).name) == 1 else str(source)
        elif isinstance(source, Result):
            network, label = source.network(), source.scene.description or f"result {number}"
        else:
            network, label = source.copy(), source.name or f"network {number}"
        if network.nports != len(references_ohm):
            cause = f"has {network.nports} ports, and the result has {len(references_ohm)}"
            raise InputError(str(source), cause, "Export the same ports.")
        renormalise_network(network, references_ohm)
        curves.append(_Curve(label, network.f, network.s, "--"))
    return curves


def _draw_entry(axes: Axes, curves: Sequence[_Curve], row: int, column: int) -> None:
    if len(curves) > len(LINE_COLOURS):
        axes.set_prop_cycle(color=list(colormaps["viridis"](np.linspace(0, 0.92, len(curves)))))
    for curve in curves:
        line_format = curve.line_style if len(curve.frequency_hz) > 1 else "o"
        axes.plot(curve.frequency_hz / GHZ, to_decibels(curve.s[:, row, column]), line_format)
    frequencies_ghz = np.unique(np.concatenate([curve.frequency_hz for curve in curves])) / GHZ
    format_frequency_axes(axes, f"$|{format_s_name(row, column)}|$ (dB)", frequencies_ghz)
