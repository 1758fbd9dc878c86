"""The fields in the tissue on one mesh, for every source and frequency, and the exposure peaks derived from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import InputError
from emsim.exposure.cubes import require_mass
from emsim.exposure.interpolation import FieldInterpolator
from emsim.exposure.peaks import Absorption, CubeSearch, Peak, compute_largest_eigenpair
from emsim.exposure.squares import SurfacePatches, find_absorbed_density_peak, find_incident_density_peak
from emsim.exposure.standards.limits import (
    AVERAGING_MASSES_G,
    INCIDENT_COUNTERPARTS,
    SQUARE_SIDES_MM,
    TRANSITION_HZ,
    Quantity,
)
from emsim.exposure.tissue import TissueMesh, sum_cells_around_edges
from emsim.fdtd.model import Model, discretise_layout
from emsim.fdtd.monitors.field_monitor import FieldMonitor, MonitoredRegion
from emsim.fdtd.monitors.field_results import MIN_RESOLVED_POWER, FieldRecorder
from emsim.fdtd.solver.port_response import PortResponse
from emsim.fdtd.solver.scattering import FdtdSolution, solve_model
from emsim.geometry.base import compute_midpoints
from emsim.scene.parts import Fields
from emsim.scene.solution import ProgressCallback


@dataclass(frozen=True, eq=False)
class FieldSnapshot:
    """The fields of every source at one frequency."""

    frequency_hz: float
    absorption: Absorption
    skin_fields: Complexes | None
    """(source, point, E and η0·H): the incident fields, from a run without the body."""
    residual: float
    """The relative residual of the fields' interpolation; 0 at a recorded frequency."""


class TissueFields:
    """Solves `model` and stores its fields in the tissue.

    Amplitudes are those of the waves incident on the ports, in √W, or of a plane wave, in √(W/m²). With `covers_band`,
    the fields converge at all frequencies between the recorded ones, and can be interpolated there.
    """

    def __init__(
        self,
        model: Model,
        thread_count: int,
        progress: ProgressCallback,
        steps: tuple[int, ...] | None = None,
        covers_band: bool = False,
        body_mass_kg: float | None = None,
    ) -> None:
        assert model.layout.fields
        self.model, self.mesh = model, TissueMesh(model.layout, model.grid, body_mass_kg)
        self.frequencies_hz, self._thread_count = model.layout.fields.get_frequencies_hz().round(), thread_count
        self.covers_band = covers_band
        self._require_cubes()
        self._edge_shape = (3, *np.add(self.mesh.shape, 1))
        self._tissue_interpolator = FieldInterpolator(self.frequencies_hz, len(model.sources), self._edge_shape)
        self._skin_interpolator: FieldInterpolator | None = None
        self.run = solve_model(model, thread_count, steps, progress, create_extractor=self._create_tissue_extractor)
        self.is_converged = bool(self.run.quality["converged"])

    def _require_cubes(self) -> None:
        mass_g, tissue_kg = max(AVERAGING_MASSES_G.values()), float(self.mesh.masses_kg.sum())
        if self.mesh.is_open_side.any() and (
            tissue_kg < mass_g / 1e3 or self.cube_searches[Quantity.SAR_10G].is_clipped
        ):
            cause = f"leaves {1e3 * tissue_kg:.3g} g of the unbounded tissue in the domain, with no cube of {mass_g} g"
            raise InputError("mesh", cause, "Increase mesh.margin_mm, or move the domain's given bounds outwards.")
        require_mass(tissue_kg, mass_g / 1e3)

    def _create_tissue_extractor(self, recorder: FieldRecorder) -> Callable[[PortResponse], None]:
        losses = self._losses = recorder.losses
        factors, _, edge_weights, _ = self._compute_weights(float(self.frequencies_hz.mean()))
        weights = factors * np.sqrt(edge_weights)
        window = [
            slice(start, start + size) for start, size in zip(self.mesh.start_indices, weights.shape[1:], strict=True)
        ]
        indices = [recorder.monitor.locate_window(axis, window, weights[axis] > 0)[0] for axis in range(3)]
        if not weights.any():
            raise InputError("the tissue", "is lossless, so it absorbs no power", "Give it conductivity_s_m.")
        sketch = recorder.monitor.add_convergence_criterion(indices, weights[weights > 0], self.covers_band)

        def store_fields(response: PortResponse) -> None:
            for index, fields in enumerate(self._tissue_interpolator.fields[:, response.source.index]):
                self.mesh.unpack_edges(losses, [monitor.read_phasors(index) for monitor in losses.regions], fields)
            self._tissue_interpolator.add_run(response, sketch.record)

        return store_fields

    def _compute_weights(self, frequency_hz: float) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the factors from E to the `fields` of an `Absorption`, and its `weights` and `edge_weights`.

        An edge's loss is divided among the four cells around it, in proportion to their integrals of conductivity.
        The last array is `edge_weights` for all materials, including those that are not tissue.
        """
        total_conductances, tissue_conductances = map(
            self.mesh.integrate_over_cells, self.mesh.compute_loss_factors(frequency_hz)
        )
        edge_conductances, factors = sum_cells_around_edges(total_conductances), np.zeros(self._edge_shape, np.float32)
        self.mesh.unpack_edges(self._losses, self._losses.compute_weights(frequency_hz), factors)
        factors = np.divide(
            factors, np.sqrt(edge_conductances), out=np.zeros_like(edge_conductances), where=edge_conductances > 0
        )
        return (
            factors,
            tissue_conductances.astype(np.float32),
            sum_cells_around_edges(tissue_conductances),
            edge_conductances,
        )

    def compute_snapshot(self, frequency_hz: float) -> FieldSnapshot:
        (fields, residual), skin_fields = self._tissue_interpolator.interpolate_fields(frequency_hz), None
        if self._skin_interpolator and frequency_hz >= TRANSITION_HZ:
            skin_fields, skin_residual = self._skin_interpolator.interpolate_fields(frequency_hz)
            residual = max(residual, skin_residual)
        factors, weights, edge_weights, edge_conductances = self._compute_weights(frequency_hz)
        scaled_fields = fields * factors
        self._add_coupling_losses(fields, scaled_fields, edge_conductances, frequency_hz)
        return FieldSnapshot(frequency_hz, Absorption(scaled_fields, weights, edge_weights), skin_fields, residual)

    def _add_coupling_losses(
        self, fields: Complexes, scaled_fields: Complexes, edge_conductances: Floats, frequency_hz: float
    ) -> None:
        """Raise the magnitudes of `scaled_fields` to include the loss of the couplings at oblique interfaces.

        A coupling's loss goes to its edges, in proportion to their parts in its field. The total is exact for each
        source, and the phases between the sources are those of the edges.
        """
        edges = self._losses.coupled_edges - (0, *self.mesh.start_indices)
        is_inside = np.all((edges >= 0) & (edges < self._edge_shape), axis=(1, 2))
        flat_edges = np.ravel_multi_index(tuple(np.moveaxis(edges[is_inside], -1, 0)), self._edge_shape)
        weights = self._losses.compute_coupling_weights(frequency_hz)[is_inside]
        unique_edges, inverse_indices = np.unique(flat_edges, return_inverse=True)
        for source_fields, source_scaled_fields in zip(fields, scaled_fields, strict=True):
            parts = weights * source_fields.take(flat_edges)
            fractions = np.abs(parts) / (np.abs(parts).sum(axis=1, keepdims=True) + np.finfo(float).tiny)
            added_w = np.bincount(
                inverse_indices.ravel(), (fractions * np.abs(parts.sum(axis=1, keepdims=True)) ** 2).ravel()
            )
            edge_w = np.abs(source_scaled_fields.take(unique_edges)).astype(float) ** 2 * edge_conductances.take(
                unique_edges
            )
            source_scaled_fields.flat[unique_edges] *= np.sqrt(1 + added_w / np.where(edge_w > 0, edge_w, np.inf))

    def iterate_sketch_powers(self, low_hz: float, high_hz: float) -> Iterator[tuple[Floats, Floats]]:
        """Yield dense frequencies and the power (frequency, row) in each run's sketch, for 1 W incident or accepted."""
        for interpolator in filter(
            None, [self._tissue_interpolator, self._skin_interpolator if low_hz >= TRANSITION_HZ else None]
        ):
            for source_index, response in enumerate(self._tissue_interpolator.responses):
                band_hz = interpolator.sample_band(source_index, low_hz, high_hz)
                powers = np.abs(interpolator.compute_sketch(source_index, band_hz)) ** 2
                yield band_hz, powers
                if not self.model.layout.plane_wave:
                    accepted_fractions = 1 - np.sum(np.abs(response.compute_s(band_hz)) ** 2, axis=1, keepdims=True)
                    yield band_hz, powers / accepted_fractions.clip(MIN_RESOLVED_POWER)

    def compute_acceptance(self, frequency_hz: float) -> Complexes:
        """Return I - SᴴS, the Hermitian form of the power in W that all ports accept together."""
        if self.model.layout.plane_wave:
            return np.ones((1, 1), complex)
        s = np.concatenate(
            [response.compute_s(np.array([frequency_hz])) for response in self._tissue_interpolator.responses]
        )
        return np.asarray(np.eye(len(s)) - s.conj() @ s.T)

    @cached_property
    def _net_powers_w(self) -> Floats:
        """(source, recorded frequency): the incident power minus the power that leaves through all ports."""
        return np.asarray(self.run.fields["accepted_w"] - self.run.fields["coupled_w"])

    def compute_imbalance(self, frequency_hz: float, amplitudes: Complexes) -> float:
        """Return the power balance error as a fraction of the net power, at the adjacent recorded frequencies."""
        recorded_hz, weights = self.frequencies_hz, np.abs(amplitudes) ** 2 / np.sum(np.abs(amplitudes) ** 2)
        adjacent_indices = [recorded_hz.searchsorted(frequency_hz, "right") - 1, recorded_hz.searchsorted(frequency_hz)]
        min_power_w = 0 if self.model.layout.plane_wave else MIN_RESOLVED_POWER
        errors_w = np.abs((self.run.fields["power_balance"] - 1) * self.run.fields["accepted_w"])
        return float((weights @ errors_w / (weights @ self._net_powers_w).clip(min_power_w))[adjacent_indices].max())

    def estimate_outgoing_fractions(self, frequency_hz: float) -> Floats:
        """Return for each source the fraction of the net power that leaves the domain."""
        fractions = np.abs(self.run.fields["outgoing_w"]) / self._net_powers_w.clip(MIN_RESOLVED_POWER)
        return np.array([np.interp(frequency_hz, self.frequencies_hz, row) for row in fractions])

    def find_peaks(self, snapshot: FieldSnapshot, mixing_matrix: Complexes) -> dict[Quantity, Peak]:
        """Return each quantity's maximum over all unit-norm combinations of the columns of `mixing_matrix`."""
        absorption = snapshot.absorption.combine_fields(mixing_matrix)
        peaks = {quantity: search.find_peak(absorption) for quantity, search in self.cube_searches.items()}
        power_w, amplitudes = compute_largest_eigenpair(absorption.compute_total_form())
        peaks[Quantity.ABSORBED] = Peak(float(power_w), peaks[Quantity.SAR_10G].position_mm, amplitudes)
        if snapshot.frequency_hz >= TRANSITION_HZ:
            peaks |= {
                quantity: find_absorbed_density_peak(self.mesh, absorption, SQUARE_SIDES_MM[quantity])
                for quantity in INCIDENT_COUNTERPARTS.values()
            }
            if self.model.layout.plane_wave:
                peaks |= {quantity: replace(peaks[Quantity.ABSORBED], value=1.0) for quantity in INCIDENT_COUNTERPARTS}
            elif snapshot.skin_fields is not None:
                fields = np.tensordot(mixing_matrix.T, snapshot.skin_fields, 1)
                for quantity, absorbed_quantity in INCIDENT_COUNTERPARTS.items():
                    # An antenna matched to tissue radiates little in air, so the absorbed density is a lower bound.
                    candidate_peaks = (
                        find_incident_density_peak(self.mesh, self.surface_patches, fields, SQUARE_SIDES_MM[quantity]),
                        peaks[absorbed_quantity],
                    )
                    peaks[quantity] = max(candidate_peaks, key=lambda peak: peak.value)
        return {
            quantity: replace(peak, amplitudes=mixing_matrix[:, : len(peak.amplitudes)] @ peak.amplitudes)
            for quantity, peak in peaks.items()
        }

    @cached_property
    def cube_searches(self) -> dict[Quantity, CubeSearch]:
        return {quantity: CubeSearch(self.mesh, mass_g) for quantity, mass_g in AVERAGING_MASSES_G.items()}

    @cached_property
    def surface_patches(self) -> SurfacePatches:
        return SurfacePatches.from_mesh(
            self.mesh, self.model.grid.get_node_positions(np.argwhere(self.model.metal.edges.any(axis=0)))
        )

    def solve_without_body(self, progress: ProgressCallback) -> None:
        """Solve the model without its tissue. The incident power density is defined at the position of the skin."""
        layout, points_mm = self.model.layout, self.surface_patches.points_mm
        if layout.plane_wave or not len(points_mm) or self.mesh.densities_kg_m3[0]:
            return
        assert layout.fields
        field_region = Fields(
            frequencies_ghz=layout.fields.frequencies_ghz, far_field=False, currents=False,
            min_mm=tuple(points_mm.min(axis=0)), max_mm=tuple(points_mm.max(axis=0)), step_mm=1e4,
        )  # fmt: skip
        mesh = layout.mesh.replace(steps=None, time_step_ps=None)
        model = discretise_layout(
            replace(layout.remove_tissue(), zones=(), fields=field_region, mesh=mesh), self._thread_count
        )
        skin_fields = self._skin_interpolator = FieldInterpolator(
            self.frequencies_hz, len(model.sources), (len(points_mm), 6)
        )

        def create_skin_extractor(recorder: FieldRecorder) -> Callable[[PortResponse], None]:
            monitors = [
                _create_point_monitor(recorder.monitor, model.grid.lines, component, points_mm)
                for component in range(6)
            ]
            indices = np.column_stack([monitor.field_indices[: len(points_mm)] for monitor in monitors]).ravel()
            sketch = recorder.monitor.add_convergence_criterion([indices], covers_band=self.covers_band)

            def store_fields(response: PortResponse) -> None:
                for index, fields in enumerate(skin_fields.fields[:, response.source.index]):
                    fields[:] = np.column_stack([monitor.read_phasors(index) for monitor in monitors])
                skin_fields.add_run(response, sketch.record)

            return store_fields

        run = solve_model(model, self._thread_count, report_progress=progress, create_extractor=create_skin_extractor)
        self.is_converged &= bool(run.quality["converged"])


def _create_point_monitor(
    monitor: FieldMonitor, lines_mm: Sequence[Floats], component: int, points_mm: Floats
) -> MonitoredRegion:
    """Return a monitor of `component` at `points_mm`, interpolated trilinearly on the Yee grid."""
    fractional_indices = []
    for axis, lines in enumerate(lines_mm):
        coordinates_mm = compute_midpoints(lines) if (axis == component % 3) == (component < 3) else lines[:-1]
        fractional_indices.append(
            np.minimum(
                np.interp(points_mm[:, axis], coordinates_mm, np.arange(len(coordinates_mm))),
                len(coordinates_mm) - 1.001,
            )
        )
    fractions, lower_indices = np.modf(np.column_stack(fractional_indices))
    corners = np.array(list(product((0, 1), repeat=3)))[:, None]
    weights = np.where(corners, fractions, 1 - fractions).prod(axis=-1)
    corner_monitor = monitor.register_positions(
        np.insert((lower_indices.astype(int) + corners).reshape(-1, 3), 0, component, axis=1)
    )
    return MonitoredRegion(
        corner_monitor.field_indices,
        lambda index: np.sum(corner_monitor.read_phasors(index).reshape(8, -1) * weights, axis=0),
    )


def solve_with_exposure(
    model: Model, thread_count: int, progress: ProgressCallback, steps: tuple[int, ...] | None = None
) -> FdtdSolution:
    """Solve `model`, and return a run whose `exposure` holds each source's peaks for 1 W incident."""
    tissue_fields, unit_excitations = TissueFields(model, thread_count, progress, steps), np.eye(len(model.sources))
    peak_values: dict[str, Floats] = {}
    for frequency_index, frequency_hz in enumerate(tissue_fields.frequencies_hz):
        snapshot = tissue_fields.compute_snapshot(frequency_hz)
        for source_index, amplitudes in enumerate(unit_excitations):
            for quantity, peak in tissue_fields.find_peaks(snapshot, amplitudes[:, None] + 0j).items():
                nan_values = np.full((len(unit_excitations), len(tissue_fields.frequencies_hz)), np.nan)
                peak_values.setdefault(quantity.key, nan_values)[source_index, frequency_index] = peak.value
    return replace(tissue_fields.run, exposure=peak_values)
