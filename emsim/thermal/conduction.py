"""The thermal conductances of the grid's edges."""

import numpy as np

from emsim.core.constants import Floats
from emsim.thermal.grid import HeatGrid, slice_axis


def compute_edge_conductances(grid: HeatGrid, conductivities_w_mk: Floats) -> list[Floats]:
    """Return the conductances in W/K of the edges along each axis, given k for each material index.

    An edge of length l along the axis a has the conductance ∫ k_a φ dV / l², with φ as in `HeatGrid.integrate_basis`.
    A cell with several tissues is a laminate with the unit normal n, and k_a is the diagonal of its tensor:

        k_a = (1 - n_a²) ⟨k⟩ + n_a² / ⟨1/k⟩

    where ⟨·⟩ is the mean over the cell's tissue. n_a² follows from the differences of ⟨k⟩ to the adjacent cells.
    """
    resistivities = np.divide(
        1, conductivities_w_mk, out=np.zeros_like(conductivities_w_mk), where=conductivities_w_mk > 0
    )
    means, mean_resistivities = map(grid.compute_tissue_means, (conductivities_w_mk, resistivities))
    has_tissue = means > 0
    squared_gradients = np.full((3, *means.shape), 1e-20, np.float32)  # without a gradient, n_a² is 1/3
    for axis, widths_m in enumerate(grid.widths_m):
        lower, upper = slice_axis(axis, 0, -1), slice_axis(axis, 1, None)
        distances_m = ((widths_m[1:] + widths_m[:-1]) / 2).reshape(-1, *[1] * (2 - axis))
        # Each side is squared separately, because the two differences cancel at a layer that is thinner than a cell.
        face_values = ((means[upper] - means[lower]) / distances_m) ** 2 * (has_tissue[upper] & has_tissue[lower])
        squared_gradients[axis][lower] += face_values
        squared_gradients[axis][upper] += face_values
    harmonic_means = np.divide(1, mean_resistivities, out=np.zeros_like(means), where=has_tissue)
    reductions = (means - harmonic_means) / squared_gradients.sum(axis=0)
    return [
        grid.integrate_basis(means - reductions * squared_gradients[axis], axis)
        / widths_m.reshape(-1, *[1] * (2 - axis)) ** 2
        for axis, widths_m in enumerate(grid.widths_m)
    ]
