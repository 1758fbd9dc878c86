"""The field H0⁽²⁾(kρ) of a line source at the pixels, interpolated from a small table."""

import numpy as np
from scipy.special import hankel2

from emsim.core.compilation import compile_kernel
from emsim.core.constants import Array, Complexes, Floats

# On a square lattice the trapezoidal rule integrates a logarithm to fourth order if the singular point
# is given the value at this many pixels from it: 2√π / Γ(1/4)² (Duan and Rokhlin 2009).
SELF_DISTANCE = 0.26967630059418974


def compute_line_source_fields(
    wavenumber: complex, sources: Floats, points: Floats, pixel_size: float, dtype: type[np.complexfloating]
) -> Complexes:
    """Return H0⁽²⁾(kρ) as (source, point), where k is `wavenumber` and ρ is the distance from source to point.

    Lengths are in the unit of 1/k. ρ is at least SELF_DISTANCE·pixel_size. The table holds the values at uniform steps
    of s = √ρ, and the derivatives dH0⁽²⁾(ks²)/ds = -2ks·H1⁽²⁾(ks²).
    """
    min_corner, max_corner = points.min(axis=0), points.max(axis=0)
    min_distances = np.linalg.norm(sources - np.clip(sources, min_corner, max_corner), axis=1)
    max_distances = np.linalg.norm(np.maximum(sources - min_corner, max_corner - sources), axis=1)
    fields = np.empty((len(sources), len(points)), dtype)
    # Sources at similar distances share a table. Uniform steps in √ρ resolve the logarithmic singularity.
    distance_bins = np.floor(min_distances / (np.linalg.norm(max_corner - min_corner) + pixel_size))
    for distance_bin in np.unique(distance_bins):
        source_indices = np.flatnonzero(distance_bins == distance_bin)
        min_root, max_root = np.sqrt(
            np.maximum(
                [min_distances[source_indices].min(), max_distances[source_indices].max()], SELF_DISTANCE * pixel_size
            )
        )
        root_step = 0.04 * min(min_root, 1 / (2 * abs(wavenumber) * max_root))
        root_distances = min_root + root_step * np.arange((max_root - min_root) // root_step + 3)
        phases = wavenumber * root_distances**2
        slopes = -2 * wavenumber * root_distances * root_step * hankel2(1, phases)
        _interpolate_table(hankel2(0, phases), slopes, min_root, root_step, sources, points, source_indices, fields)
    return fields


@compile_kernel(fastmath=True)
def _interpolate_table(
    values: Array,
    slopes: Array,
    min_root: float,
    root_step: float,
    sources: Array,
    points: Array,
    source_indices: Array,
    out: Array,
) -> None:
    """Fill the rows `source_indices` of `out` by cubic Hermite interpolation in √ρ."""
    increments = values[1:] - values[:-1]
    quadratic, cubic = 3 * increments - 2 * slopes[:-1] - slopes[1:], slopes[:-1] + slopes[1:] - 2 * increments
    table_positions = np.empty(len(points))
    for source_index in source_indices:
        for i in range(len(points)):
            squared_distance = (points[i, 0] - sources[source_index, 0]) ** 2 + (
                points[i, 1] - sources[source_index, 1]
            ) ** 2
            table_positions[i] = max((np.sqrt(np.sqrt(squared_distance)) - min_root) / root_step, 0.0)
        for i in range(len(points)):
            knot = np.uintp(table_positions[i])
            fraction = table_positions[i] - knot
            out[source_index, i] = values[knot] + fraction * (
                slopes[knot] + fraction * (quadratic[knot] + fraction * cubic[knot])
            )
