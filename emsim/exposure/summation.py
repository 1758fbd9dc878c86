"""The peaks of a pattern whose emissions add in power: antennas in turn, a sweep, or independent sources."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from emsim.core.constants import ETA_0, Complexes, Floats
from emsim.exposure.drive import Drive, Emission, Pattern
from emsim.exposure.mesh_metrics import ExposureMetrics
from emsim.exposure.peaks import CubeSearch, IncoherentAbsorption, Peak
from emsim.exposure.squares import SurfacePatches, find_absorbed_density_peak, find_incident_density_peak
from emsim.exposure.standards.limits import (
    AVERAGING_MASSES_G,
    INCIDENT_COUNTERPARTS,
    LIMIT_RANGES_HZ,
    SQUARE_SIDES_MM,
    TRANSITION_HZ,
    Quantity,
)
from emsim.exposure.standards.verdict import POWER_REFERENCES, PowerReference
from emsim.exposure.tissue import TissueMesh
from emsim.exposure.tissue_fields import TissueFields
from emsim.fdtd.grid import Grid
from emsim.geometry.base import merge_bounds
from emsim.scene.layout import Layout

_MAX_COMMON_CELL_MM = 1.5  # a seventh of the side of a 1 g cube
_MIN_WEIGHT = 1e-9

SumKey = tuple[int, PowerReference, tuple[float, float]]
"""The index of a pattern, the power reference, and the lowest and highest of the added frequencies in Hz."""


def iterate_weights(
    emission: Emission, nodes_hz: Floats, low_hz: float, high_hz: float
) -> Iterator[tuple[float, float]]:
    """Yield each of `nodes_hz` with its fraction of the mean power, for `emission` from `low_hz` to `high_hz`.

    An emitted frequency between two nodes is divided between them linearly.
    """
    positions = np.interp(emission.select_frequencies(low_hz, high_hz), nodes_hz, np.arange(len(nodes_hz)))
    fractions, indices = np.modf(positions)
    weights = np.bincount(np.r_[indices, indices + 1].astype(int), np.r_[1 - fractions, fractions], len(nodes_hz) + 1)
    for index in np.flatnonzero(weights > _MIN_WEIGHT):
        yield float(nodes_hz[index]), float(weights[index]) * emission.share / len(emission.frequencies_hz)


@dataclass(eq=False)
class _Sum:
    powers_w: Floats
    """The absorbed power in each cell."""
    incident_w_m2: Floats | float = 0
    """The incident power density on each surface patch."""
    peak_sums: dict[Quantity, float] = field(default_factory=lambda: defaultdict(float))
    """The sum of the emissions' own peaks, which bounds the peak of their sum."""


@dataclass(frozen=True, eq=False)
class SummedPeaks:
    """The peaks of each pattern, for a mean power of 1 W."""

    patterns: list[Pattern]
    peaks: dict[SumKey, dict[Quantity, Peak]]


class PatternSums:
    """Adds the absorbed power of each pattern's emissions over one view, or over all views of a scan."""

    def __init__(self, drive: Drive, tissue_fields: TissueFields, views: Sequence[Layout]) -> None:
        """`tissue_fields` are those of the first of the `views` to add."""
        self._drive, self.mesh = drive, tissue_fields.mesh
        self._patches: SurfacePatches | None = None
        self._cube_searches: Mapping[Quantity, CubeSearch] = tissue_fields.cube_searches
        if len(views) > 1:
            grid = _build_common_grid(tissue_fields.model.grid, views)
            self.mesh = TissueMesh(tissue_fields.model.layout, grid, drive.conditions.body_mass_kg)
            self._cube_searches = {key: CubeSearch(self.mesh, mass_g) for key, mass_g in AVERAGING_MASSES_G.items()}
        self._patterns: list[Pattern] = []
        self._sums: dict[SumKey, _Sum] = defaultdict(lambda: _Sum(np.zeros(self.mesh.shape, np.float32)))

    def add_view(self, tissue_fields: TissueFields, metrics: ExposureMetrics) -> None:
        self._patterns = self._drive.list_patterns(metrics.frequencies_hz)
        terms: dict[float, dict[tuple[str, PowerReference], list[tuple[SumKey, float]]]] = defaultdict(dict)
        for (pattern_index, pattern), reference in product(enumerate(self._patterns), POWER_REFERENCES):
            ranges_hz = filter(None, dict.fromkeys(pattern.find_range_hz(*item) for item in LIMIT_RANGES_HZ))
            for range_hz, emission in product(ranges_hz, pattern.emissions):
                for frequency_hz, weight in iterate_weights(emission, metrics.frequencies_hz, *range_hz):
                    key = pattern_index, reference, range_hz
                    terms[frequency_hz].setdefault((emission.case, reference), []).append((key, weight))
        for frequency_hz, case_terms in terms.items():
            snapshot = tissue_fields.compute_snapshot(frequency_hz)
            for (case, reference), weighted_keys in case_terms.items():
                peaks = metrics.get_peaks(case, reference, frequency_hz)
                amplitudes = peaks[Quantity.SAR_1G].amplitudes
                incident_w_m2: Floats | float = 0
                powers_w: Floats = snapshot.absorption.combine_fields(amplitudes[:, None]).powers_w
                if self.mesh is not tissue_fields.mesh:
                    powers_w = _resample_powers(powers_w, tissue_fields.mesh, self.mesh)
                elif snapshot.skin_fields is not None:
                    self._patches = tissue_fields.surface_patches
                    incident_w_m2 = _compute_flux_densities(np.tensordot(amplitudes, snapshot.skin_fields, 1))
                for key, weight in weighted_keys:
                    total = self._sums[key]
                    total.powers_w += weight * powers_w
                    total.incident_w_m2 = total.incident_w_m2 + weight * incident_w_m2
                    for quantity, peak in peaks.items():
                        total.peak_sums[quantity] += weight * peak.value

    def find_peaks(self) -> SummedPeaks:
        return SummedPeaks(self._patterns, {key: self._find_sum_peaks(key) for key in self._sums})

    def get_total_powers_w(self, pattern_index: int, reference: PowerReference) -> Floats:
        """Return the power in each cell of `mesh` from all the frequencies of a pattern."""
        range_hz = self._patterns[pattern_index].find_range_hz(0, np.inf)
        assert range_hz
        return self._sums[pattern_index, reference, range_hz].powers_w

    def _find_sum_peaks(self, key: SumKey) -> dict[Quantity, Peak]:
        """Return the peaks of the summed maps. Where no map gives a quantity, the sum of the emissions' peaks does.

        That sum is exact for the total power. It is also used for the worst combination of several ports, which
        differs from one position to the next.
        """
        (pattern_index, _, (low_hz, _)), total = key, self._sums[key]
        absorption = IncoherentAbsorption.from_powers(total.powers_w)
        peaks = {quantity: search.find_peak(absorption) for quantity, search in self._cube_searches.items()}
        for incident, absorbed in INCIDENT_COUNTERPARTS.items() if low_hz >= TRANSITION_HZ else ():
            peaks[absorbed] = find_absorbed_density_peak(self.mesh, absorption, SQUARE_SIDES_MM[absorbed])
            if self._patches:
                incident_peak = _find_incident_peak(
                    self.mesh, self._patches, total.incident_w_m2, SQUARE_SIDES_MM[incident]
                )
                peaks[incident] = max(incident_peak, peaks[absorbed], key=lambda peak: peak.value)
        is_combined = any(self._drive.cases[item.case].shape[1] > 1 for item in self._patterns[pattern_index].emissions)
        return peaks | {
            quantity: replace(
                peaks.get(quantity, peaks[Quantity.SAR_10G]), value=value, is_at_edge=False, relative_excess=0
            )
            for quantity, value in total.peak_sums.items()
            if is_combined or quantity not in peaks
        }


def _compute_flux_densities(fields: Complexes) -> Floats:
    """Return |Re(E × H*)| / 2 in W/m², from `fields` (point, E and η0·H) in V/m."""
    return np.asarray(np.linalg.norm(np.cross(fields[:, :3], fields[:, 3:].conj()).real, axis=1) / (2 * ETA_0))


def _find_incident_peak(
    mesh: TissueMesh, patches: SurfacePatches, densities_w_m2: Floats | float, side_mm: float
) -> Peak:
    """Return the peak mean of `densities_w_m2`, as that of a plane wave on each patch with this power density."""
    fields = np.zeros((1, len(patches.points_mm), 6), complex)
    fields[0, :, 0] = fields[0, :, 4] = np.sqrt(2 * ETA_0 * densities_w_m2)
    return find_incident_density_peak(mesh, patches, fields, side_mm)


def _build_common_grid(first_grid: Grid, views: Sequence[Layout]) -> Grid:
    """Return the first view's grid, extended by the antennas' travel and with no cell over _MAX_COMMON_CELL_MM."""
    view_bounds_mm, interior_mm = [view.compute_content_bounds() for view in views], first_grid.get_interior_bounds()
    bounds_mm = interior_mm + merge_bounds(view_bounds_mm) - view_bounds_mm[0]
    absorber_cell_counts, common_lines = np.minimum(first_grid.absorber_cell_counts, 1), []
    bounds_mm += np.array([[-1], [1]]) * absorber_cell_counts * _MAX_COMMON_CELL_MM
    for axis, lines in enumerate(first_grid.lines):
        lines = np.union1d(lines[(interior_mm[0, axis] <= lines) & (lines <= interior_mm[1, axis])], bounds_mm[:, axis])
        line_indices = np.r_[0, np.cumsum(np.ceil(np.diff(lines) / _MAX_COMMON_CELL_MM))]
        common_lines.append(np.interp(np.arange(line_indices[-1] + 1), line_indices, lines))
    return Grid(tuple(common_lines), absorber_cell_counts)


def _resample_powers(powers_w: Floats, source_mesh: TissueMesh, target_mesh: TissueMesh) -> Floats:
    """Return the power in each cell of `target_mesh`: its mass times the mean SAR of the cells that it overlaps."""
    values = np.array([powers_w, source_mesh.masses_kg], np.float32)
    for source_lines, target_lines in zip(source_mesh.lines_mm, target_mesh.lines_mm, strict=True):
        fractions_below = np.clip((target_lines - source_lines[:-1, None]) / np.diff(source_lines)[:, None], 0, 1)
        values = np.tensordot(values, np.diff(fractions_below).astype(np.float32), (1, 0))
    return np.asarray(target_mesh.masses_kg * values[0] / np.where(values[1] > 0, values[1], np.inf))
