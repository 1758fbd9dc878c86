"""The total field of a 2D scene on the grid that its [fields] table defines."""

from dataclasses import replace

import numpy as np

from emsim.core.constants import MM
from emsim.scene.layout import Layout
from emsim.scene.solution import Solution


def add_near_field(solution: Solution, layout: Layout) -> Solution:
    """Return `solution` with the field "ez", as (transmitter, field frequency, x, y), if `layout` records fields."""
    if not (layout.fields and layout.probes):
        return solution
    from emsim.mom.fields import solve_total_field  # slow to import

    frequencies_hz, (x_mm, y_mm) = layout.fields.get_frequencies_hz(), layout.fields.compute_2d_axes_mm(layout.probes)
    points_mm = np.stack(np.meshgrid(x_mm, y_mm, indexing="ij"), axis=-1).reshape(-1, 2)
    fields = [
        solve_total_field(layout, frequency_hz).evaluate_at_points(points_mm).astype(np.complex64)
        for frequency_hz in frequencies_hz
    ]
    return replace(
        solution,
        fields={"ez": np.stack(fields, axis=1).reshape(-1, len(frequencies_hz), len(x_mm), len(y_mm))},
        field_axes={"frequency": frequencies_hz, "x_m": x_mm * MM, "y_m": y_mm * MM},
    )
