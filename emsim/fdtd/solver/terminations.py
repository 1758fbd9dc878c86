"""Changes the ports' terminations after the solve, from resistors to a guide's mode or to a complex impedance.

Excitation q leaves the incident waves A[p, q] and the outgoing waves B[p, q] at the ports p, as their references define
them. The scene is linear, so the combination C = A⁻¹ of the excitations has a wave incident on one port only, as if all
the others were matched. Then S = B·C, and the fields combine with the same weights.
"""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emsim.core.constants import GHZ, Array, Complexes, Floats
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.field_results import FieldRecorder
from emsim.fdtd.monitors.field_sketch import SketchRecord
from emsim.fdtd.solver.port_response import ExcitationSource, PortResponse
from emsim.scene.port_references import IS_MODE_KEY, SPECTRUM_KEY

_logger = logging.getLogger(__name__)

# Above these fractions of the incident power in higher modes, a warning is logged. An open line always has some.
_MAX_CLOSED_POWER, _MAX_OPEN_POWER = 1e-3, 1e-2


class PortWaves(NamedTuple):
    """The ports' waves after the change of terminations. Each array is (frequency, port, driven port)."""

    s: Complexes
    weights: Complexes
    """C, whose second axis is the excitation."""
    outgoing_powers: Floats
    """The power that leaves through each port, over the incident power. It is |S|², except for a lossy mode."""
    higher_mode_powers: Floats
    """The power that passes each port in other modes than its own, over the incident power."""
    sheet_powers: Floats
    """(frequency, driven port): the part of the sheets' dissipation that only their profiles' mismatch causes."""
    power_scales: Floats
    """(frequency, port): the power of an incident wave of amplitude 1, which is below 1 W for a lossy mode."""


def compute_reference_impedances(model: Model, frequencies_hz: Floats) -> tuple[Complexes, Complexes]:
    """Return the impedance that the waves of the solve refer to, and that of the result, as (frequency, port)."""
    layout, solved_ohm, references_ohm = model.layout, [], []
    for (name, *_), port_edges in zip(layout.feed_port_names, model.ports, strict=True):
        sheet, reference_ohm = model.sheets.get(name), layout.ports[name].reference_impedance_ohm
        resistances_ohm = np.full(len(frequencies_hz), port_edges.impedance_ohm + 0j)
        solved_ohm.append(sheet.compute_spectrum(frequencies_hz).impedances_ohm if sheet else resistances_ohm)
        references_ohm.append(solved_ohm[-1] if reference_ohm is None else 0 * resistances_ohm + reference_ohm)
    return np.array(solved_ohm).T, np.array(references_ohm).T


def compute_error_gain(model: Model) -> float:
    """Return a bound on the factor by which the change of terminations amplifies an error of a passive S.

    It is the largest standing-wave ratio (1 + |Γ|) / (1 - |Γ|) between a port's resistor and its reference.
    """
    if not model.layout.changes_terminations:
        return 1.0
    references_ohm = compute_reference_impedances(model, model.layout.frequencies_hz)[1]
    resistances_ohm = np.array([port.impedance_ohm for port in model.ports])
    reflection = np.abs((references_ohm - resistances_ohm) / (references_ohm + resistances_ohm)).max()
    return float((1 + reflection) / (1 - reflection))


def compute_port_waves(model: Model, frequencies_hz: Floats, solved_s: Complexes) -> PortWaves:
    """Convert `solved_s` (frequency, receiver, excitation), which refers to the resistors and includes the probes.

    On a sheet with the recorded voltages u and the driven basis vector e, the current into the guide is i = 2δ·e - u,
    where δ is 1 if the port is driven. The modes are biorthogonal, so a mode with the profiles v_m and i_m has
    a + b = i_m·u and a - b = v_m·i. A lumped port has v_m = i_m = 1. With the impedance Z of those waves, the voltage
    V = √Z·(a + b) and the current I = (a - b) / √Z give the power waves for a reference Z_r (Kurokawa's definition):

        a_r = (V + Z_r·I) / (2·√Re Z_r)      b_r = (V - Z_r*·I) / (2·√Re Z_r)
    """
    layout, port_count = model.layout, len(model.ports)
    identity, probe_start = np.eye(port_count), port_count
    sums = solved_s[:, :port_count] + identity
    differences, power_factors = 2 * identity - sums, np.ones(sums.shape[:2], complex)
    resistor_voltages, remainders = sums.copy(), {}
    for index, (name, *_) in enumerate(layout.feed_port_names):
        if sheet := model.sheets.get(name):
            driven_voltages, mode = sums[:, [index]], sheet.compute_spectrum(frequencies_hz)
            probe_voltages = solved_s[:, probe_start : probe_start + len(sheet.probes)] - driven_voltages
            voltages = np.concatenate([driven_voltages, probe_voltages], axis=1)
            currents = -voltages
            currents[:, 0] += 2 * identity[index]
            probe_start += len(sheet.probes)
            sums[:, index] = np.einsum("fb,fbq->fq", mode.currents, voltages)
            differences[:, index] = np.einsum("fb,fbq->fq", mode.voltages, currents)
            remainders[index] = (
                voltages - mode.voltages[:, :, None] * sums[:, [index]],
                currents - mode.currents[:, :, None] * differences[:, [index]],
            )
            power_factors[:, index] = np.sum(mode.voltages * mode.currents.conj(), axis=1)

    solved_ohm, references_ohm = (values[:, :, None] for values in compute_reference_impedances(model, frequencies_hz))
    is_mode = _find_mode_references(model)[:, None]
    voltages, currents = sums * np.sqrt(solved_ohm), differences / np.sqrt(solved_ohm)
    norms = 2 * np.sqrt(references_ohm.real)
    incident = np.where(is_mode, (sums + differences) / 2, (voltages + references_ohm * currents) / norms)
    outgoing = np.where(is_mode, (sums - differences) / 2, (voltages - references_ohm.conj() * currents) / norms)
    weights = np.linalg.inv(incident)
    s, power_factors = outgoing @ weights, np.where(is_mode[:, 0], power_factors, 1)
    power_scales = power_factors.real
    net_powers = (power_factors[:, :, None] * (identity + s) * (identity - s).conj()).real / power_scales[:, None]
    higher_mode_powers = np.zeros(s.shape)
    for index, (voltages, currents) in remainders.items():
        higher_mode_powers[:, index] = np.abs(np.sum((voltages @ weights) * (currents @ weights).conj(), axis=1).real)
    resistor_powers = ((resistor_voltages @ weights) * ((2 * identity - resistor_voltages) @ weights).conj()).real
    sheet_powers = np.sum(resistor_powers / power_scales[:, None] - net_powers, axis=1)
    return PortWaves(s, weights, identity - net_powers, higher_mode_powers, sheet_powers, power_scales)


def _find_mode_references(model: Model) -> Array:
    """Return, for each port, whether S is referred to its mode."""
    layout = model.layout
    return np.array([layout.ports[name].reference_impedance_ohm is None for name, *_ in layout.feed_port_names])


@dataclass(frozen=True, eq=False)
class _Superposition:
    """The responses of all excitations, from which the waves follow at any frequency of the band."""

    model: Model
    responses: list[PortResponse]

    def compute_waves(self, frequencies_hz: Floats) -> PortWaves:
        solved_s = np.stack([response.compute_s(frequencies_hz) for response in self.responses], axis=-1)
        return compute_port_waves(self.model, frequencies_hz, solved_s)

    def compute_field_weights(self, frequencies_hz: Floats) -> Complexes:
        """Return the weights (frequency, excitation, port) of the fields' Fourier sums, for 1 W incident."""
        waves = self.compute_waves(frequencies_hz)
        gains = np.array([response.source.compute_field_gains(frequencies_hz) for response in self.responses]).T
        return np.asarray(waves.weights * gains[:, :, None] / np.sqrt(waves.power_scales[:, None]))


class _NormalisedSource(ExcitationSource):
    def compute_field_gains(self, frequencies_hz: Floats) -> Complexes:
        return np.ones(len(frequencies_hz), complex)


@dataclass(frozen=True, eq=False, kw_only=True)
class _CombinedResponse(PortResponse):
    superposition: _Superposition

    def compute_s(self, frequencies_hz: Floats) -> Complexes:
        """Return the column of S, scaled so that |S|² is the power that leaves. That differs only for lossy modes."""
        waves, index = self.superposition.compute_waves(frequencies_hz), self.source.index
        powers = waves.outgoing_powers[:, :, index]
        return np.asarray(np.sqrt(powers.clip(0)) * np.exp(1j * np.angle(waves.s[:, :, index])))


@dataclass(frozen=True, eq=False, kw_only=True)
class _CombinedRecord(SketchRecord):
    superposition: _Superposition
    records: Sequence[SketchRecord]
    port_index: int

    def compute_spectrum(self, frequencies_hz: Floats) -> Complexes:
        weights = self.superposition.compute_field_weights(frequencies_hz)[:, :, self.port_index]
        spectra = [record.compute_spectrum(frequencies_hz) for record in self.records]
        return np.asarray(np.einsum("fq,qfr->fr", weights, spectra))


class Terminations:
    """Stores each excitation's fields, and combines the results when all excitations have run."""

    def __init__(
        self, model: Model, create_extractor: Callable[[FieldRecorder], Callable[[PortResponse], None]] | None
    ) -> None:
        self._model, self._create_outer_extractor = model, create_extractor
        self._superposition = _Superposition(model, [])
        self._sums: list[Floats] = []
        self._sketch_records: list[list[SketchRecord]] = []
        self.quality: dict[str, float | int | bool] = {}

    def create_extractor(self, recorder: FieldRecorder) -> Callable[[PortResponse], None]:
        """An `ExtractorFactory` that defers the one given to the constructor until the fields are combined."""
        self._recorder, monitor = recorder, recorder.monitor
        self._extract_fields = self._create_outer_extractor(recorder) if self._create_outer_extractor else None

        def store_run(response: PortResponse) -> None:
            with tempfile.TemporaryFile() as file:  # the fields of a large array can exceed the memory
                self._sums.append(np.memmap(file, np.float32, "w+", shape=monitor.sums.shape))
            self._sums[-1][:] = monitor.sums
            self._sketch_records.append([sketch.record for sketch in monitor.sketches])
            self._superposition.responses.append(response)

        return store_run

    def combine_columns(self, columns: Sequence[dict[str, Array]]) -> list[dict[str, Array]]:
        """Return the results for each driven port, from those of all excitations. This also sets `quality`."""
        model, frequencies_hz = self._model, self._model.layout.frequencies_hz
        solved_s, changes = (np.stack([column[key] for column in columns], axis=-1) for key in ("s", "shorter"))
        waves = compute_port_waves(model, frequencies_hz, solved_s)
        changes = np.array([compute_port_waves(model, frequencies_hz, solved_s + change).s for change in changes])
        self._report_higher_modes(waves.higher_mode_powers)
        error = max(column["error"] for column in columns) * compute_error_gain(model)
        return [
            column
            | {"s": waves.s[..., index], "shorter": (changes - waves.s)[..., index], "error": np.array(error)}
            | (self._combine_fields(index) if self._sums else {})
            for index, column in enumerate(columns)
        ]

    def _combine_fields(self, port_index: int) -> dict[str, Array]:
        recorder, superposition = self._recorder, self._superposition
        frequencies_hz, solved = recorder.axes["frequency"], superposition.responses[port_index]
        weights = superposition.compute_field_weights(frequencies_hz)[:, :, port_index]
        recorder.monitor.combine_runs(self._sums, weights)
        for sketch, *records in zip(recorder.monitor.sketches, *self._sketch_records, strict=True):
            port_record = records[port_index]
            sketch.record = _CombinedRecord(
                port_record.record,
                port_record.truncation,
                superposition=superposition,
                records=records,
                port_index=port_index,
            )
        source = _NormalisedSource(self._model, port_index, solved.source.pulse)
        response = _CombinedResponse(source, solved.voltages, solved.truncation, superposition=superposition)
        if self._extract_fields:
            self._extract_fields(response)
        waves = superposition.compute_waves(frequencies_hz)
        powers_w = waves.outgoing_powers[:, :, port_index]
        return recorder.collect_power_results(powers_w, port_index, waves.sheet_powers[:, port_index])

    def _report_higher_modes(self, powers: Floats) -> None:
        layout, sheets = self._model.layout, self._model.sheets
        if not sheets:
            return
        self.quality = {
            "higher_mode_power": float(powers.sum(axis=1).max()),
            "propagating_modes": max(sheet.propagating_mode_count for sheet in sheets.values()),
        }
        for (name, *_), port_powers in zip(layout.feed_port_names, powers.max(axis=2).T, strict=True):
            is_closed = name in sheets and sheets[name].section.is_closed
            if port_powers.max() > (_MAX_CLOSED_POWER if is_closed else _MAX_OPEN_POWER):
                _logger.warning(
                    "%s carries %.2g %% of the incident power in higher modes at %.4g GHz, which S omits. %s",
                    name,
                    100 * port_powers.max(),
                    layout.frequencies_hz[port_powers.argmax()] / GHZ,
                    f"It has {count} propagating modes."
                    if (count := sheets[name].propagating_mode_count) > 1
                    else "Move the port away from the discontinuity.",
                )

    def describe_ports(self) -> dict[str, Array]:
        """Return the arrays of a solution's `geometry` that describe the references and the modes."""
        model, frequencies_hz = self._model, self._model.layout.frequencies_hz
        centre_hz = np.array([frequencies_hz[[0, -1]].mean()])
        modes = [sheet.compute_spectrum(frequencies_hz) for sheet in model.sheets.values()]
        arrays = {
            "reference_impedance_ohm": compute_reference_impedances(model, centre_hz)[1][0].real,
            SPECTRUM_KEY: compute_reference_impedances(model, frequencies_hz)[1],
            IS_MODE_KEY: _find_mode_references(model),
        }
        if modes:
            arrays["mode_impedance_ohm"] = np.array([mode.impedances_ohm for mode in modes]).T
            arrays["propagation_constant_per_m"] = np.array([mode.propagation_constants_per_m for mode in modes]).T
        return arrays
