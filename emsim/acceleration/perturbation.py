"""The change of S that inclusions cause, from a subdomain around them and the background's recorded field.

The scattered field obeys Maxwell's equations of the whole scene, with the source current density -jω Δε E_background.
It is solved on the scene's mesh lines around the inclusions, with coarser cells beyond. Lorentz reciprocity then gives

    ΔS_pq = -2 √(R_p R_q) · jω ∫ Δε · E_p(background) · E_q(total) dV

where R is a port's reference impedance (Ω), ω the angular frequency (rad/s), Δε the change of complex permittivity
(F/m), and E_p the field per source volt at port p (1/m). Waves that leave the subdomain and return are neglected.

At oblique interfaces the node couplings change too, and add the field w(D) to the edges for the flux density D. The
source then has the further term jω ε w(D_background), which the recorded scattered field includes as w itself, and the
integrand the further term -ε_background · E_p · w(D_q).
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from emsim.acceleration.edge_sources import EdgeDriver
from emsim.acceleration.media_change import create_coupling_change, find_media_change
from emsim.core.constants import EPSILON_0, MM, Complexes, Floats, Integers
from emsim.core.errors import EmsimError
from emsim.fdtd.conductors.conductor import is_half_space
from emsim.fdtd.dielectrics.barriers import Barriers, get_boundary_barriers
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.stepper import TIME_BLOCK_STEPS
from emsim.fdtd.model import Model, fit_materials
from emsim.fdtd.monitors.spectra import choose_sampling_steps
from emsim.fdtd.monitors.zone_monitor import FieldRecording, estimate_snapshot_count
from emsim.fdtd.propagation import PropagationMedia
from emsim.fdtd.sources.pulse import Pulse
from emsim.fdtd.subgrid.discretisation import discretise_with_subgrids
from emsim.fdtd.subgrid.parts import copy_boxes, extend_to_box, has_inclusion_in_box
from emsim.geometry.base import has_overlap, merge_bounds
from emsim.materials.debye_fit import build_debye_basis
from emsim.scene.layout import Layout
from emsim.scene.solution import ProgressCallback

_CELL_GROWTH_RATIO = 1.35
_CELLS_PER_WAVELENGTH = 10, 6  # coarse cells, which carry only a correction: near, and spanning a body
_SOURCE_EDGE_COST = 4  # cost of driving and recording one edge, in cell updates
_ABSORBER_CELLS = 5
_FINE_MARGIN_CELLS = 3  # the scene's cells that are kept around the changed edges, where the scattered field is steep
_KERNEL_HALF_WIDTH = 4  # samples on either side of the resampling kernel's centre
_DECAY_THRESHOLD = 1e-5  # fraction of the energy under which a signal counts as decayed
_TYPICAL_DURATION_FRACTIONS = 0.65, 0.9  # of the background's duration: near, and spanning a body
_BATCH_VALUES = 2**17
_EDGES_PER_CELL = 2.3  # of a rounded body's bounding box, with those that averaging changes
_SIDE_SIGNS = np.array([[-1], [1]])


class OutsideRecordError(EmsimError):
    """An inclusion changes edges at which the background field was not recorded, so it needs a full solve."""


@dataclass(frozen=True, eq=False)
class SubdomainPadding:
    """The distance by which a subdomain extends beyond the changed edges."""

    distance_mm: float
    spans_body: bool = False
    """Whether the subdomain also encloses all tissue, whose surface can focus the wave back onto the inclusion."""


@dataclass(frozen=True, eq=False)
class Background:
    """The mesh and the recorded fields of a run without inclusions."""

    grid: Grid
    barriers: Barriers
    step_s: float
    impedances_ohm: Floats
    recordings: Sequence[FieldRecording]


def solve_perturbation(
    layout: Layout,
    background: Background,
    padding: SubdomainPadding,
    source_indices: Sequence[int],
    threads: int,
    progress: ProgressCallback,
) -> Complexes:
    """Return ΔS with the axes (frequency, receiver, source). The module docstring gives the equation."""
    grid, fit = background.grid, fit_materials(layout)
    if has_inclusion_in_box(layout, grid):
        raise OutsideRecordError("an inclusion", "reaches a subgrid", "Solve it in full, with shortcuts = false.")
    scales = compute_permittivity_scales(layout, grid)
    edges, background_terms, terms, is_stepped, couplings = find_media_change(
        layout, grid, background.barriers, scales, threads
    )
    if missing_count := np.count_nonzero(background.recordings[0].find_block_indices(edges) < 0):
        cause = f"changes {missing_count} edges at which the background's field was not recorded"
        raise OutsideRecordError("an inclusion", cause, "Solve it in full, with shortcuts = false.")
    if not len(edges):
        return np.zeros((len(layout.frequencies_hz), len(background.recordings), len(source_indices)), complex)
    model, node_offset = _build_subdomain_model(layout, grid, edges[is_stepped], padding, scales, threads)
    # The stepped edges come first, in the order of their flat field indices.
    order = np.flatnonzero(is_stepped)[
        np.argsort(model.reduced_grid.get_field_indices(edges[is_stepped] - (0, *node_offset))[0])
    ]
    stepped_count, order = len(order), np.concatenate([order, np.flatnonzero(~is_stepped)])
    edges, background_terms, terms = edges[order], background_terms[order], terms[order]
    stepped_edges = edges[:stepped_count] - (0, *node_offset)
    terms[:stepped_count] *= model.electric_corrections.get_values(stepped_edges, model.grid)[:, None]
    interval_s = choose_sampling_steps(layout.frequencies_hz, background.step_s)[1] * background.step_s
    snapshot_counts = [recording.snapshot_count for recording in background.recordings]
    fft_length = scipy.fft.next_fast_len(2 * max(snapshot_counts) + 2 * _KERNEL_HALF_WIDTH, real=True)
    fft_frequencies_hz = np.maximum(scipy.fft.rfftfreq(fft_length, interval_s), 1.0)
    basis = build_debye_basis(fft_frequencies_hz, fit.relaxation_times_s).astype(np.complex64)
    admittivity_basis = (2j * np.pi * fft_frequencies_hz[:, None] * EPSILON_0 * basis).astype(np.complex64)
    compute_coupled_fields = create_coupling_change(couplings, edges, grid, basis)
    sample_terms = background_terms + terms
    edge_volumes_m3 = (np.prod(grid.get_edge_sizes(edges), axis=0) * MM**3).astype(np.float32)
    # Edges are processed in batches, so that the intermediate spectra stay in the CPU cache.
    batch_size = max(_BATCH_VALUES // fft_length, 16)
    stepped_batches, first_order_batches = (
        [slice(start, min(start + batch_size, stop)) for start in range(first, stop, batch_size)]
        for first, stop in ((0, stepped_count), (stepped_count, len(edges)))
    )
    incident_spectra = np.empty((len(fft_frequencies_hz), len(snapshot_counts), len(edges)), np.complex64)
    for port_index, recording in enumerate(background.recordings):
        edge_fields = recording.read_fields(edges)
        for batch in stepped_batches + first_order_batches:
            incident_spectra[:, port_index, batch] = scipy.fft.rfft(
                edge_fields[:, batch], fft_length, axis=0, workers=threads
            )
        del edge_fields

    scatterer = _ScatteredFieldSolver(model, stepped_edges, interval_s, threads)

    def evaluate_terms(term_basis: Complexes, edge_terms: Floats) -> Complexes:
        return np.asarray(term_basis @ edge_terms.T.astype(np.complex64))

    def compute_coupled_spectra(field_spectra: Complexes, edge_terms: Floats) -> Complexes:
        flux_spectra = evaluate_terms(basis, edge_terms) * field_spectra
        flux_spectra[0] = 0  # conduction integrates the field; `_convert_to_causal` restores the constant
        return compute_coupled_fields(flux_spectra)

    def compute_currents(
        field_spectra: Complexes, coupled_spectra: Complexes, edge_terms: Floats, batch: slice
    ) -> Complexes:
        currents = evaluate_terms(admittivity_basis, edge_terms[batch]) * coupled_spectra[:, batch]
        return np.asarray(currents - evaluate_terms(admittivity_basis, terms[batch]) * field_spectra[:, batch])

    def compute_reaction(source: int) -> Complexes:
        currents = np.empty((snapshot_counts[source], stepped_count), np.float32)
        coupled_spectra = compute_coupled_spectra(incident_spectra[:, source], background_terms)
        for batch in stepped_batches:
            current_spectra = compute_currents(incident_spectra[:, source], coupled_spectra, sample_terms, batch)
            currents[:, batch] = _convert_to_causal(current_spectra, fft_length, threads)[: len(currents)]
        scattered = scatterer.solve_fields(currents, fft_length)
        total_spectra = incident_spectra[:, source] - coupled_spectra
        for batch in stepped_batches:
            total_spectra[:, batch] += scipy.fft.rfft(scattered[:, batch], fft_length, axis=0, workers=threads)
        coupled_spectra = compute_coupled_spectra(total_spectra, sample_terms)
        reaction_spectra = np.zeros(incident_spectra.shape[:2], complex)
        for batch in stepped_batches + first_order_batches:
            moments = compute_currents(total_spectra, coupled_spectra, background_terms, batch) * edge_volumes_m3[batch]
            reaction_spectra += (incident_spectra[..., batch] @ moments[..., None])[..., 0]
        return reaction_spectra

    reactions = np.empty((len(fft_frequencies_hz), len(snapshot_counts), len(source_indices)), complex)
    with scatterer.stepper:
        for column, source in enumerate(source_indices):
            reactions[..., column] = compute_reaction(source)
            progress((column + 1) / len(source_indices))
    # A product of spectra is a convolution in time, whose transform can be evaluated at any frequency.
    omega, pulse = 2 * np.pi * layout.frequencies_hz[:, None], Pulse(layout.frequencies_hz, background.step_s)
    spectra = np.tensordot(
        np.exp(-1j * omega * interval_s * np.arange(fft_length)), _convert_to_causal(reactions, fft_length, 1), 1
    )
    source_spectrum = pulse.compute_spectrum(layout.frequencies_hz) * background.step_s / interval_s
    sqrt_impedances = np.sqrt(background.impedances_ohm)
    return np.asarray(
        2
        * spectra
        * np.outer(sqrt_impedances, sqrt_impedances[list(source_indices)])
        / source_spectrum[:, None, None] ** 2
    )


def _convert_to_causal(spectra: Complexes, fft_length: int, threads: int) -> Floats:
    """Return the signals of `spectra` (frequency, ...), with the constant that makes them start at zero."""
    signals = scipy.fft.irfft(spectra, fft_length, axis=0, workers=threads)
    return np.asarray(signals - signals[0])


def estimate_perturbation_seconds(
    layout: Layout, grid: Grid, padding: SubdomainPadding, duration_s: float, source_count: int, threads: int
) -> float:
    """Estimate the run time of `solve_perturbation` by timing its set-up and one block of steps."""
    start_time = time.perf_counter()
    model, edges = _build_trial_model(layout, grid, padding, threads)
    if not model:
        return 0.0
    with _ScatteredFieldSolver(model, edges, duration_s, threads).stepper as stepper:
        stepper.reset_state(np.zeros(1))
        stepper.advance_steps(zero_currents := np.zeros((TIME_BLOCK_STEPS, len(edges)), np.float32))  # warm-up
        setup_end_time = time.perf_counter()
        stepper.advance_steps(zero_currents)
        step_seconds = (time.perf_counter() - setup_end_time) / TIME_BLOCK_STEPS
    return (
        setup_end_time
        - start_time
        + step_seconds * source_count * _TYPICAL_DURATION_FRACTIONS[padding.spans_body] * duration_s / model.step_s
    )


def estimate_cost_fraction(layout: Layout, grid: Grid, step_s: float, padding: SubdomainPadding, threads: int) -> float:
    """Return the cost of a perturbation solve over that of a full solve, from machine-independent operation counts."""
    model, edges = _build_trial_model(layout, grid, padding, threads)
    if not model:
        return 0.0
    return (model.update_count + _SOURCE_EDGE_COST * len(edges)) / grid.cell_count * step_s / model.step_s


def _build_trial_model(
    layout: Layout, grid: Grid, padding: SubdomainPadding, threads: int
) -> tuple[Model | None, Integers]:
    """Return the subdomain model, or None if no edge changes, and the changed edges in its node indices."""
    change = find_media_change(
        layout, grid, get_boundary_barriers(grid), scales := compute_permittivity_scales(layout, grid), threads
    )
    edges = change.edges[change.is_stepped]
    if not len(edges):
        return None, edges
    model, node_offset = _build_subdomain_model(layout, grid, edges, padding, scales, threads)
    return model, edges - (0, *node_offset)


def estimate_perturbation_bytes(layout: Layout, grid: Grid, widths_mm: Sequence[float]) -> float:
    """Estimate the peak memory of `solve_perturbation`: each port's spectra, the currents and the scattered field."""
    cell_mm = min(
        float(
            np.prod(np.ptp(zone.bounds_mm, axis=0) / np.ptp(grid.find_nearest_nodes(zone.bounds_mm), axis=0).clip(1))
            ** (1 / 3)
        )
        for zone in layout.zones
    )
    edge_count = _EDGES_PER_CELL * sum((width / cell_mm + 2) ** 3 for width in widths_mm)
    return edge_count * (
        estimate_snapshot_count(layout) * (8 * len(layout.feed_port_names) + 50) + 16 * TIME_BLOCK_STEPS
    )


def _build_subdomain_model(
    layout: Layout, grid: Grid, edges: Integers, padding: SubdomainPadding, scales: Floats, threads: int
) -> tuple[Model, Integers]:
    """Return the subdomain model, and the offset to subtract from the scene's node indices.

    Metal within a third of the padding keeps the scene's cells.
    """
    changed_nodes = np.array([edges[:, 1:].min(axis=0), edges[:, 1:].max(axis=0) + 1])
    fine_bounds = grid.get_node_positions((changed_nodes + _SIDE_SIGNS * _FINE_MARGIN_CELLS).clip(0, grid.shape))
    metal_bounds = {
        ("body", n): body.geometry.get_extended_bounds()
        for n, body in enumerate(layout.bodies)
        if body.is_metal and not is_half_space(body.geometry.get_extended_bounds())
    }
    metal_bounds |= {("gap", n): element.get_bounds() for n, element in enumerate(layout.lumped_elements.values())}
    metal_bounds = {key: extend_to_box(grid, bounds) for key, bounds in metal_bounds.items()}
    boxes, included_keys = [fine_bounds + _SIDE_SIGNS * padding.distance_mm / 3], set()
    while nearby_keys := [
        key
        for key, box in metal_bounds.items()
        if key not in included_keys and any(has_overlap(box, included_box) for included_box in boxes)
    ]:
        included_keys |= set(nearby_keys)
        boxes += [metal_bounds[key] + _SIDE_SIGNS * 1.0 for key in nearby_keys]
    first_node, last_node = np.clip(
        grid.find_nearest_nodes(np.clip(merge_bounds([fine_bounds, *boxes[1:]]), *grid.get_interior_bounds()))
        + _SIDE_SIGNS * bool(included_keys),
        grid.absorber_cell_counts[0],
        grid.shape - grid.absorber_cell_counts[1],
    )
    media = PropagationMedia.from_layout(layout)
    mixture_tables = [media.background, *(body.mixture_table for body in media.bodies)]
    max_cell_mm = min(map(media.compute_min_wavelength_mm, mixture_tables)) / _CELLS_PER_WAVELENGTH[padding.spans_body]
    spanned_bounds = [
        body.geometry.get_extended_bounds() for body in layout.list_possible_tissue_bodies() if padding.spans_body
    ]
    tissue_bounds = merge_bounds([fine_bounds, *spanned_bounds]) + _SIDE_SIGNS * max_cell_mm * padding.spans_body
    lines, absorber, node_offset = [], np.full((2, 3), _ABSORBER_CELLS), np.zeros(3, int)
    for axis, scene_lines in enumerate(grid.lines):
        fine_lines, sides = scene_lines[first_node[axis] : last_node[axis] + 1], []
        for side, (end, inner) in enumerate((fine_lines[:2], fine_lines[:-3:-1])):
            available_mm = abs(grid.get_interior_bounds()[side, axis] - end)
            required_mm = max(padding.distance_mm, (2 * side - 1) * (tissue_bounds[side, axis] - end))
            absorber[side, axis] *= bool(grid.absorber_cell_counts[side, axis] or available_mm > required_mm)
            widths_mm = grade_outer_cells(abs(end - inner), max_cell_mm, min(required_mm, available_mm))
            widths_mm = np.append(
                widths_mm, [widths_mm[-1] if len(widths_mm) else abs(end - inner)] * absorber[side, axis]
            )
            sides.append(end + (2 * side - 1) * np.cumsum(widths_mm))
        lines.append(np.concatenate([sides[0][::-1], fine_lines, sides[1]]))
        node_offset[axis] = first_node[axis] - len(sides[0])
    subdomain_grid = copy_boxes(
        grid, Grid(tuple(lines), absorber), node_offset, [metal_bounds[key] for key in included_keys]
    )
    bodies = [
        body
        for n, body in enumerate(layout.bodies)
        if not body.is_metal
        or ("body", n) in included_keys
        or (
            is_half_space(body.geometry.get_extended_bounds())
            and has_overlap(body.geometry.get_extended_bounds(), subdomain_grid.get_interior_bounds())
        )
    ]
    names = {name for n, name in enumerate(layout.lumped_elements) if ("gap", n) in included_keys}
    ports = {name: port for name, port in layout.ports.items() if name in names}
    loads = {name: load for name, load in layout.loads.items() if name in names}
    subdomain_layout = replace(
        layout,
        bodies=tuple(bodies),
        ports=ports,
        loads=loads,
        calibration=(),
        mesh=layout.mesh.replace(time_step_ps=None),
    )
    return discretise_with_subgrids(subdomain_layout, subdomain_grid, threads, scales, False, layout), node_offset


def grade_outer_cells(cell_mm: float, max_cell_mm: float, padding_mm: float) -> Floats:
    """Return geometrically growing cell widths (mm) whose sum is `padding_mm`."""
    widths_mm = np.minimum(
        cell_mm * _CELL_GROWTH_RATIO ** np.minimum(np.arange(1, padding_mm / cell_mm + 2), 40),
        max(max_cell_mm, cell_mm),
    )
    widths_mm = widths_mm[: np.count_nonzero(np.cumsum(widths_mm) - widths_mm / 2 <= padding_mm)]
    return np.asarray(widths_mm * padding_mm / (widths_mm.sum() or 1))


class _ScatteredFieldSolver:
    """Drives each changed edge with its own current waveform, and records its scattered field."""

    def __init__(self, model: Model, edges: Integers, interval_s: float, threads: int) -> None:
        self._driver, self._snapshots_per_step = EdgeDriver(model, edges, threads), model.step_s / interval_s
        self.stepper = self._driver.stepper

    def solve_fields(self, currents: Floats, fft_length: int) -> Floats:
        """Return the scattered field for `currents` (snapshot, edge), over at most 0.75 `fft_length` snapshots."""
        stepper, to_device = self.stepper, self.stepper.to_device
        self._driver.reset_state()
        energy = np.cumsum(np.einsum("te,te->t", currents, currents, dtype=float))
        start, end = energy.searchsorted(energy[-1] * np.array([_DECAY_THRESHOLD / 10, 1 - _DECAY_THRESHOLD]))
        currents, fields, step_count, peak_energy = (
            to_device(currents),
            stepper.allocate_zeros((fft_length, currents.shape[1])),
            0,
            0.0,
        )
        while True:
            times = (
                start - 1 + self._snapshots_per_step * (step_count + np.arange(1, TIME_BLOCK_STEPS + 1))
            )  # in snapshots
            snapshot_indices = np.arange(
                max(int(times[0]) - _KERNEL_HALF_WIDTH, 0), min(int(times[-1]) + _KERNEL_HALF_WIDTH + 1, fft_length)
            )
            window = slice(snapshot_indices[0], snapshot_indices[-1] + 1)
            weights = _compute_resampling_weights(
                times[:, None] - self._snapshots_per_step / 2 - snapshot_indices[snapshot_indices < len(currents)]
            )
            traces = self._driver.advance_time_block(to_device(weights) @ currents[window])
            fields[window] += (
                to_device(
                    np.float32(self._snapshots_per_step)
                    * _compute_resampling_weights(times - snapshot_indices[:, None])
                )
                @ traces
            )
            step_count, current_energy = step_count + TIME_BLOCK_STEPS, float(np.square(traces[::8]).sum(dtype=float))
            peak_energy = max(peak_energy, current_energy)
            if (times[-1] > end and current_energy <= 10 * _DECAY_THRESHOLD * peak_energy) or times[
                -1
            ] > 0.75 * fft_length:
                return stepper.to_host(fields[: window.stop])


def _compute_resampling_weights(offsets: Floats) -> Floats:
    """Return sinc(x) I₀(β √(1 - (x/N)²)) / I₀(β): a Kaiser window with β = 7, for offsets x within N samples."""
    window = scipy.special.i0(7 * np.sqrt(np.maximum(1 - (offsets / _KERNEL_HALF_WIDTH) ** 2, 0))) * (
        np.abs(offsets) < _KERNEL_HALF_WIDTH
    )
    return np.asarray(np.sinc(offsets) * window / scipy.special.i0(7), np.float32)
