"""The arrays that are stored for one result."""

from collections.abc import Mapping

import numpy as np

from emsim.core.constants import Array, Floats
from emsim.simulation.result import Result

Row = dict[str, Array]
"""One sample's arrays, by their names in a dataset."""

MAX_PASSIVITY = 1.01


def is_usable(quality: Mapping[str, float | int | bool]) -> bool:
    """Return whether a sample is converged, and passive to within the convergence error of S."""
    passivity_limit = MAX_PASSIVITY + quality.get("convergence", 0)
    return bool(quality.get("converged", True) and quality.get("passivity", 0) <= passivity_limit)


def make_row(result: Result, parameters: Mapping[str, Array]) -> Row:
    row = result.collect_arrays() | {"quality/usable": np.array(is_usable(result.quality))}
    row |= name_parameter_arrays(parameters)
    return {name: value.astype(object) if value.dtype.kind == "U" else value for name, value in row.items()}


def name_parameter_arrays(parameters: Mapping[str, Array]) -> Row:
    return {f"parameters/{name.replace('/', '_')}": value for name, value in parameters.items()}


def get_dimension_scales(result: Result) -> dict[str, Floats]:
    """Return the values of the axes that all samples share: frequency, label coordinates and field axes."""
    field_axes = {f"field_{name}": values for name, values in result.field_axes.items()}
    scales = {"frequency": result.frequency_hz, **result.label_axes_m, **field_axes}
    if (grid := result.scene.labels) and grid.property_maps_ghz:
        scales["property_frequency"] = grid.get_property_frequencies_hz()
    return scales
