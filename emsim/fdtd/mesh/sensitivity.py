"""Where a lossy body affects the result so little that its cells may be coarser than its wavelength requires.

By reciprocity, an error in the cell at x changes S_pq in proportion to h²·w(x), where h is the cell size and w is
|E_p·E_q| relative to its peak in the body. The cell count ∫ dx / h is least for a given ∫ h²·w dx if h ∝ w^(-1/3). This
module estimates w from above along each axis, from the geometry alone. It reads zones and never inclusions, so that
the mesh does not depend on where a tumour is. docs/theory/3d-mesh.md has the derivation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emsim.core.constants import LIGHT_SPEED, MM, Floats, Integers
from emsim.fdtd.mesh.constraints import MIN_CELLS_PER_WAVELENGTH, CellSizeConstraint
from emsim.fdtd.propagation import PropagationMedia, list_source_boxes
from emsim.fdtd.settings import AccuracySettings
from emsim.geometry.base import compute_midpoints, has_overlap, merge_bounds
from emsim.geometry.volume import Volume
from emsim.scene.layout import Body, Layout

_SIDE_SIGNS = np.array([[-1], [1]])
_SLAB_COUNT = 32  # along each axis of the domain
_PROFILE_POINT_COUNT = 257
_ROUNDING_MARGIN = 1.05  # a graded cell may be slightly larger than its constraint
_LEVEL_RATIO = 1.05  # between the cell sizes of successive constraints
# Lower frequencies penetrate deeper. At 0.4 of the highest frequency, even the coarsest cell resolves the wavelength.
_FREQUENCY_FRACTIONS = np.array([1, 0.75, 0.55, 0.4])


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The weight w of the bodies of one layout."""

    layout: Layout
    media: PropagationMedia
    domain_bounds: Floats

    def relax_constraint(
        self, body: Body, bounds: Floats, cell_mm: float, max_cell_mm: float, is_mean: bool, crossing_mm: float = 0
    ) -> Iterator[CellSizeConstraint]:
        """Yield nested constraints in `bounds`, whose cells grow from `cell_mm` as w^(-1/3), up to `max_cell_mm`.

        With `is_mean` the constraint is for the body's mean wavenumber, and otherwise for its largest. A wave that
        reaches the body from outside matters to the constraint only after it has travelled `crossing_mm` in it.
        """
        bounds = np.clip(bounds, *self.domain_bounds)
        profiles = [self._compute_cell_factors(body, bounds, axis, is_mean, crossing_mm) for axis in range(3)]
        factor, previous_bounds = 1.0, np.full((2, 3), np.nan)
        while factor * cell_mm < max_cell_mm and not np.array_equal(previous_bounds, bounds):
            level_bounds = np.transpose([_find_interval(*profile, factor * _LEVEL_RATIO) for profile in profiles])
            if not np.array_equal(level_bounds, previous_bounds):
                yield level_bounds, factor * cell_mm, body.name
            factor, previous_bounds = factor * _LEVEL_RATIO, level_bounds
        if not np.array_equal(previous_bounds, bounds):
            yield bounds, max(cell_mm, max_cell_mm), body.name

    def measure_boundary_distances_mm(self) -> dict[Body, Floats]:
        """Return for each body the distance (side, axis) from the last structure to each face of the domain."""
        return {
            body: np.maximum(_SIDE_SIGNS * (self.domain_bounds - bounds), 0)
            for body, bounds in self._structure_bounds.items()
        }

    def _compute_cell_factors(
        self, body: Body, bounds: Floats, axis: int, is_mean: bool, crossing_mm: float
    ) -> tuple[Floats, Floats]:
        """Return positions in mm across `bounds` along `axis`, and the factor on the cell size at each.

        At the distance d from the sources' bounding box, with the body's attenuation α in Np/mm,

            w = max(exp(-2αd), exp(D - √(D² + 4A²) - αc) / (1 + 4d²/s²))

        The first term is a wave that the body guides. The second is one that spreads and returns, on a path of
        √(s² + 4d²) instead of the direct path s. The direct path loses D nepers, and every path over the distance d
        loses at least A. c is `crossing_mm`.

        Beyond the last structure, by d', the medium does not vary along the axis. By Snell's law, only a wave that has
        travelled inside the body then has the body's wavenumber along it, so w ≤ exp(-2αd').
        """
        positions_mm = np.linspace(bounds[0, axis], bounds[1, axis], _PROFILE_POINT_COUNT)
        frequencies_hz = self._frequencies_hz
        wavenumbers = np.array([self._get_wavenumber(body, frequency_hz, is_mean) for frequency_hz in frequencies_hz])
        decay_rates = 2 * np.abs(wavenumbers.imag)[:, None]
        source_range_mm = np.clip(self.source_hull[:, axis], *bounds[:, axis])
        distances_mm = _measure_distances_mm(positions_mm, source_range_mm)
        path_mm = self._measure_direct_path_mm(body) + 2 * np.pi / abs(wavenumbers[0])
        log_weights = -np.log1p((2 * distances_mm / path_mm) ** 2) - self._compute_excess_losses_np(
            axis, positions_mm, source_range_mm
        )
        log_weights = np.maximum(log_weights - decay_rates * crossing_mm / 2, -decay_rates * distances_mm)
        structure_range_mm = np.clip(self._structure_bounds[body][:, axis], *bounds[:, axis])
        log_weights = np.minimum(log_weights, -decay_rates * _measure_distances_mm(positions_mm, structure_range_mm))
        log_factors = np.log(np.abs(wavenumbers[0] / wavenumbers))[:, None] - log_weights / 3
        return positions_mm, np.exp(log_factors.min(axis=0).clip(0, 10))

    def _get_wavenumber(self, body: Body, frequency_hz: float, is_mean: bool) -> complex:
        if is_mean:
            return self.media.compute_mean_wavenumber(body, frequency_hz)
        return complex(max(self.media.compute_wavenumbers(body.mixture_table, frequency_hz), key=abs))

    @cached_property
    def _frequencies_hz(self) -> Floats:
        """Descending frequencies in the band."""
        low_hz, high_hz = self.layout.frequencies_hz[[0, -1]]
        return np.unique(np.maximum(high_hz * _FREQUENCY_FRACTIONS, low_hz))[::-1]

    @cached_property
    def _source_boxes(self) -> Floats:
        return np.clip(list_source_boxes(self.layout), *self.domain_bounds)

    @cached_property
    def source_hull(self) -> Floats:
        return merge_bounds(list(self._source_boxes))

    def _measure_direct_path_mm(self, body: Body) -> float:
        """Return the longest path between two sources by way of the nearest part of `body`."""
        low_mm, high_mm = body.geometry.get_extended_bounds()
        gaps_mm = np.maximum(low_mm - self._source_boxes[:, 1], self._source_boxes[:, 0] - high_mm).clip(0)
        span_mm = np.linalg.norm(np.ptp(self.source_hull, axis=0))
        return float(np.hypot(span_mm, 2 * np.linalg.norm(gaps_mm, axis=1).max()))

    @cached_property
    def _structure_bounds(self) -> dict[Body, Floats]:
        """For each body, the bounds of all dielectrics' finite parts, and of the sources within a wavelength of it."""
        boxes = [
            body.geometry.get_bounds() if body.focus_bounds_mm is None else body.focus_bounds_mm
            for body in self.media.bodies
        ]
        bounds_by_body = {}
        for body in self.media.bodies:
            padding_mm = _SIDE_SIGNS * self.media.compute_min_wavelength_mm(body.mixture_table)
            near_boxes = [box for box in self._source_boxes if _is_occupied(body, box + padding_mm)]
            bounds_by_body[body] = merge_bounds(boxes + near_boxes)
        return bounds_by_body

    def _compute_excess_losses_np(self, axis: int, positions_mm: Floats, source_range_mm: Floats) -> Floats:
        """Return √(D² + 4A²) - D as (frequency, position), where A integrates the least α of each slab."""
        edges_mm = self._slab_edges_mm[axis]
        slab_rates = np.moveaxis(self._attenuations_np_mm[:, self._lattice_materials], 1 + axis, 1).min(axis=(2, 3))
        # An interface lies anywhere between two samples, so a slab takes the least attenuation of its neighbours too.
        padded_rates = np.pad(slab_rates, ((0, 0), (1, 1)), mode="edge")
        slab_rates = np.minimum(np.minimum(padded_rates[:, :-2], slab_rates), padded_rates[:, 2:])
        totals_np = np.pad(np.cumsum(slab_rates * np.diff(edges_mm), axis=1), ((0, 0), (1, 0)))
        nearest_mm = np.clip(positions_mm, *source_range_mm)
        losses_np = np.abs(
            [np.interp(positions_mm, edges_mm, total) - np.interp(nearest_mm, edges_mm, total) for total in totals_np]
        )
        return np.asarray(np.hypot(self._direct_losses_np, 2 * losses_np) - self._direct_losses_np)

    @cached_property
    def _direct_losses_np(self) -> Floats:
        """The loss across the sources' bounding box in the lossiest medium that holds a port: (frequency, 1)."""
        centres_mm = np.array([port.get_bounds().mean(axis=0) for port in self.layout.ports.values()]).reshape(-1, 3)
        material_indices = [0, *self._background_layout.sample_material_indices(centres_mm)]
        span_mm = np.linalg.norm(np.ptp(self.source_hull, axis=0))
        return np.asarray(self._attenuations_np_mm[:, material_indices].max(axis=1, keepdims=True) * span_mm)

    @cached_property
    def _background_layout(self) -> Layout:
        return self.layout.remove_inclusions()

    @cached_property
    def _lattice_materials(self) -> Integers:
        x, y, z = map(compute_midpoints, self._slab_edges_mm)
        return self._background_layout.rasterise_materials(x, y, z)

    @cached_property
    def _slab_edges_mm(self) -> list[Floats]:
        return [np.linspace(low_mm, high_mm, _SLAB_COUNT + 1) for low_mm, high_mm in self.domain_bounds.T]

    @cached_property
    def _attenuations_np_mm(self) -> Floats:
        """(frequency, material index)"""
        frequencies_hz, layout = self._frequencies_hz, self._background_layout
        indices = np.sqrt([layout.compute_permittivities(frequency_hz) for frequency_hz in frequencies_hz])
        return np.asarray(np.abs(indices.imag) * 2 * np.pi * frequencies_hz[:, None] * MM / LIGHT_SPEED)


def count_coarsest_cells(settings: AccuracySettings, refinement: float) -> float:
    """Return the cells per wavelength where w is negligible, before `refinement` multiplies them."""
    lowest_count = _ROUNDING_MARGIN * MIN_CELLS_PER_WAVELENGTH / refinement
    return float(max(settings.min_cells_per_wavelength * _FREQUENCY_FRACTIONS[-1], lowest_count))


def _is_occupied(body: Body, bounds: Floats) -> bool:
    """Return whether `body` may lie in `bounds`."""
    geometry = body.geometry
    if not has_overlap(geometry.get_extended_bounds(), bounds):
        return False
    if not isinstance(geometry, Volume):
        return True
    index_ranges = (geometry.find_voxel_indices(axis, bounds[:, axis]) for axis in range(3))
    return bool(geometry.material_indices[*(slice(low, high + 1) for low, high in index_ranges)].any())


def _measure_distances_mm(positions_mm: Floats, range_mm: Floats) -> Floats:
    return np.asarray(np.abs(positions_mm - np.clip(positions_mm, *range_mm)))


def _find_interval(positions_mm: Floats, factors: Floats, max_factor: float) -> Floats:
    """Return the least interval of `positions_mm` outside which `factors` exceed `max_factor` times their least."""
    indices = np.flatnonzero(factors <= max_factor * factors.min())
    return positions_mm[[max(indices[0] - 1, 0), min(indices[-1] + 1, len(positions_mm) - 1)]]
