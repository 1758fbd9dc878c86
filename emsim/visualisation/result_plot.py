"""The figure of one result: chooses its plots, port and frequency from what it holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from emsim.core.constants import GHZ
from emsim.core.errors import InputError, suggest_name
from emsim.visualisation.network_plots import draw_impedance, draw_levels, draw_matrix, draw_smith_chart
from emsim.visualisation.plot_data import PlotData
from emsim.visualisation.sections import Plane
from emsim.visualisation.style import Panel, draw_panels
from emsim.visualisation.tissue_plot import list_map_panels

_NETWORK_REMEDY = "Only the S-parameters of ports have one."
_PATTERN_REMEDY = "Solve a 3D scene with [fields], and leave fields.far_field on."
_REMEDIES = {
    "tissue": "Give the scene a phantom or [labels].",
    "permittivity": "Set labels.property_maps_ghz.",
    "s": "",
    "matrix": "It needs several transmitters and receivers.",
    "smith": _NETWORK_REMEDY,
    "impedance": _NETWORK_REMEDY,
    "pattern": _PATTERN_REMEDY,
    "pattern-map": _PATTERN_REMEDY,
    "near-field": "Solve it with [fields], and in 3D with fields.min_mm and fields.max_mm.",
    "currents": "Run `emsim simulate` on a 3D scene with metal, [fields] and one view.",
}
"""The names of the plots, in their default order, and the remedy if a result lacks the data for one."""
_FIELD_PLOTS = frozenset({"pattern", "pattern-map", "near-field", "currents"})
_MAX_SMITH_PORT_COUNT = 4
_FREQUENCY_TOLERANCE = 5e-3  # relative, so that a frequency may be given as it is printed


def list_available_plots(data: PlotData) -> list[str]:
    has_reflections = (
        data.is_network
        and "reference_impedance_ohm" in data.geometry
        and np.isfinite(np.diagonal(data.s, axis1=1, axis2=2)).all()
    )
    is_available = {
        "tissue": data.tissue_map is not None,
        "permittivity": data.permittivity_map is not None,
        "s": True,
        "matrix": min(data.s.shape[1:]) > 1,
        "smith": has_reflections,
        "impedance": has_reflections,
        "pattern": "far_field_v" in data.fields,
        "pattern-map": "far_field_v" in data.fields,
        "near-field": "e_v_m" in data.fields or "ez" in data.fields,
        "currents": data.currents is not None,
    }
    return [name for name in _REMEDIES if is_available[name]]


def _select_plots(data: PlotData, requested_names: Sequence[str]) -> list[str]:
    available_names = list_available_plots(data)
    names = list(dict.fromkeys(part.strip().lower() for name in requested_names for part in str(name).split(",")))
    for name in names:
        if name not in _REMEDIES:
            raise InputError("plot", f"there is no plot '{name}'", suggest_name(name, _REMEDIES))
        if name not in available_names:
            raise InputError("plot", f"the result holds no data for '{name}'", _REMEDIES[name])
    omitted_names = {"pattern-map"}
    if data.s.shape[1:] == (2, 2):
        omitted_names.add("matrix")
    if data.tissue_map is not None and not data.tissue_map.any():
        omitted_names.add("tissue")
    return names or [name for name in available_names if name not in omitted_names]


def _select_transmitter(data: PlotData, port: int | None) -> int:
    if port is None:
        return int(np.isfinite(data.s[0]).any(axis=0).argmax())  # a measured array may omit some pairs
    if port not in range(1, data.s.shape[2] + 1):
        raise InputError("port", f"cannot be {port}", f"Choose from 1 to {data.s.shape[2]}.")
    return int(port) - 1


def _select_frequency(data: PlotData, port_index: int, frequency_ghz: float | None) -> int:
    """Return the index of the frequency of S that is marked: by default that of the best match, or else the middle."""
    if frequency_ghz is None:
        reflections = np.abs(data.s[:, min(port_index, data.s.shape[1] - 1), port_index])
        return int(reflections.argmin()) if data.is_network and np.isfinite(reflections).all() else len(data.s) // 2
    low_ghz, high_ghz = data.frequency_hz[[0, -1]] / GHZ
    if not low_ghz * (1 - _FREQUENCY_TOLERANCE) <= frequency_ghz <= high_ghz * (1 + _FREQUENCY_TOLERANCE):
        cause = f"{frequency_ghz:g} lies outside the result's band"
        raise InputError("frequency_ghz", cause, f"Choose from {low_ghz:g} to {high_ghz:g}.")
    return int(np.abs(data.frequency_hz / GHZ - frequency_ghz).argmin())


def _select_field_frequency(data: PlotData, marked_index: int, frequency_ghz: float | None) -> int:
    recorded_ghz = data.field_axes["frequency"] / GHZ
    index = int(np.abs(recorded_ghz - (frequency_ghz or data.frequency_hz[marked_index] / GHZ)).argmin())
    if frequency_ghz and abs(recorded_ghz[index] / frequency_ghz - 1) > _FREQUENCY_TOLERANCE:
        remedy = f"Choose from {', '.join(f'{value:g}' for value in recorded_ghz)}, or change fields.frequencies_ghz."
        raise InputError("frequency_ghz", f"no field was recorded at {frequency_ghz:g} GHz", remedy)
    return index


def draw_result(
    data: PlotData,
    plots: Sequence[str] = (),
    port: int | None = None,
    frequency_ghz: float | None = None,
    plane: Plane | None = None,
    zoom: float = 1,
) -> Figure:
    """Draw the named `plots`, or by default those for which `data` has the arrays."""
    names, port_index = _select_plots(data, plots), _select_transmitter(data, port)
    frequency_index, port_count = _select_frequency(data, port_index, frequency_ghz), data.s.shape[2]
    smith_ports = range(port_count) if port is None and port_count <= _MAX_SMITH_PORT_COUNT else [port_index]
    network_plots = {
        "s": partial(draw_levels, data=data, transmitter=port_index, include_all=port is None),
        "matrix": partial(draw_matrix, data=data, frequency_index=frequency_index),
        "smith": partial(draw_smith_chart, data=data, port_indices=smith_ports, frequency_index=frequency_index),
        "impedance": partial(draw_impedance, data=data, port_index=port_index, frequency_index=frequency_index),
    }
    panels: list[Panel] = []
    for name in names:
        if name in _FIELD_PLOTS:
            field_index = _select_field_frequency(data, frequency_index, frequency_ghz)
            panels += _list_field_panels(name, data, port_index, field_index, plane, zoom)
        else:
            panels += [Panel(network_plots[name])] if name in network_plots else list_map_panels(data, name, plane)
    title = data.title if len(panels) > 1 else ""  # a single plot is for a document, which has its own caption
    return draw_panels(panels, title if data.is_converged else f"{title} (not converged)".lstrip())


def _list_field_panels(
    name: str, data: PlotData, port_index: int, frequency_index: int, plane: Plane | None, zoom: float
) -> list[Panel]:
    from emsim.visualisation import current_plots, field_plots, pattern_plots  # slow to import

    case = f"{data.field_axes['frequency'][frequency_index] / GHZ:.4g} GHz"
    if data.s.shape[2] > 1:
        case += f", {'port' if data.is_network else 'transmitter'} {port_index + 1}"
    if name == "near-field":
        return field_plots.list_near_field_panels(data, port_index, frequency_index, case, plane, zoom)
    if name == "currents":
        assert data.currents
        densities_a_m = data.currents.density_a_m[port_index, frequency_index]
        centre_mm = data.get_source_positions_mm()[port_index]
        return current_plots.list_current_panels(data.currents, densities_a_m, centre_mm, case, plane, zoom)
    options: dict[str, Any] = {"data": data, "port_index": port_index, "frequency_index": frequency_index, "case": case}
    if name == "pattern-map":
        return [Panel(partial(pattern_plots.draw_pattern_map, **options))]
    planes = [plane] if plane else [Plane(1), Plane(0), Plane(2)]
    return [Panel(partial(pattern_plots.draw_pattern_cut, plane=cut, **options), "polar") for cut in planes]
