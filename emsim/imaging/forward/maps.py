"""Validation of the maps that a forward model takes."""

from typing import Any

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError

MIN_PERMITTIVITY, MIN_CONDUCTIVITY_S_M = 1 - 1e-2, -1e-3
"""Slightly beyond the physical limits, so that a central difference can be taken at air."""


def convert_to_array(name: str, values: Any) -> Array:
    """Return `values` as an array of real numbers."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(name, "is not a rectangular array", "Give rows of equal length.") from error
    if array.dtype.kind not in "biuf":
        raise create_type_error(name, array.dtype)
    return array


def detach_values(values: Any) -> Any:
    """Return a torch tensor as a NumPy array, and anything else unchanged."""
    return values.numpy(force=True) if hasattr(values, "detach") else values


def create_type_error(name: str, dtype: object) -> InputError:
    return InputError(name, f"has the type {dtype}", "Give real numbers, with the loss as conductivity_s_m.")


def find_common_shape(
    permittivity_shape: tuple[int, ...], conductivity_shape: tuple[int, ...], sample_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the broadcast shape of the maps. Each must end in `sample_shape`, or be a single number."""
    for name, shape in (("permittivity", permittivity_shape), ("conductivity_s_m", conductivity_shape)):
        if shape and shape[-len(sample_shape) :] != sample_shape:
            raise InputError(name, f"has the shape {shape}", f"Its last axes must have the shape {sample_shape}.")
    try:
        return np.broadcast_shapes(permittivity_shape, conductivity_shape, sample_shape)
    except ValueError as error:
        cause = f"has the shape {conductivity_shape}, and permittivity has {permittivity_shape}"
        raise InputError("conductivity_s_m", cause, "Give both maps the same batch axes.") from error


def require_physical_maps(permittivity: Array, conductivity_s_m: Array) -> None:
    """Raise InputError at the first value that is not finite or not passive."""
    for name, values, min_value, remedy in (
        ("permittivity", permittivity, MIN_PERMITTIVITY, "Give a finite relative permittivity of at least 1."),
        ("conductivity_s_m", conductivity_s_m, MIN_CONDUCTIVITY_S_M, "Give a finite value that is not negative."),
    ):
        is_valid = np.isfinite(values) & (values >= min_value * (1 - np.sign(min_value) * 1e-6))  # allows for rounding
        if not is_valid.all():
            index = np.unravel_index(is_valid.argmin(), values.shape)
            raise InputError(f"{name}[{', '.join(map(str, index))}]", f"is {values[index]:.4g}", remedy)
