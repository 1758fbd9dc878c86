"""Fits the errors that map a simulated scanner onto a real one, from scans of the same references in both."""

from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import InputError

_SWEEP_COUNT = 30
_DELAY_OVERSAMPLING = 8  # of the resolution 1 / bandwidth
_MAX_DELAY_COUNT = 8192
_MIN_REFERENCE_CHANGE = 1e-2  # relative, below which the references are repeats of one object
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class PortErrors:
    """The factor gain · exp(-j2π (f - f0) delay) of each receiver or transmitter, where f0 is the mean frequency."""

    gains: Complexes
    delays_s: Floats

    def compute_factors(self, frequency_hz: Floats) -> Complexes:
        """Return the factors with the axes (frequency, port)."""
        return np.asarray(
            self.gains * np.exp(-2j * np.pi * np.outer(frequency_hz - frequency_hz.mean(), self.delays_s))
        )


@dataclass(frozen=True, eq=False)
class Calibration:
    """The map S' = c(f) r_i(f) t_j(f) S_ij + d_ij(f) from a simulated scan to a measured one.

    c is the response that all channels share, r and t are each port's gain, phase and delay, and d is the leakage.
    """

    frequency_hz: Floats
    """The frequencies at which it applies."""
    response: Complexes
    """c, at each frequency."""
    receivers: PortErrors
    """The `gains` and `delays_s` of r."""
    transmitters: PortErrors
    """The `gains` and `delays_s` of t."""
    leakage: Complexes
    """d, with the axes (frequency, receiver, transmitter). It is NaN for a channel that was not measured."""

    def scale_scans(self, s: Complexes) -> Complexes:
        """Return c r t S, which maps a difference of simulated scans, such as a tumour's signal.

        Args:
            s: Simulated data whose last axes are (frequency, receiver, transmitter).
        """
        receivers, transmitters = (
            item.compute_factors(self.frequency_hz) for item in (self.receivers, self.transmitters)
        )
        return np.asarray(s * (self.response[:, None, None] * receivers[:, :, None] * transmitters[:, None]))

    def map_scans(self, s: Complexes) -> Complexes:
        """Return simulated scans as the real scanner would measure them. Unmeasured channels are NaN.

        Args:
            s: Simulated data whose last axes are (frequency, receiver, transmitter).
        """
        return np.asarray(self.scale_scans(s) + self.leakage, np.complex64)


def compute_channel_weights(measured: Complexes) -> Floats:
    """Return 1 / RMS of each channel of each scan, or 0 if it is unmeasured, so that weak channels count too.

    `measured` has the axes (scan, frequency, receiver, transmitter).
    """
    levels = np.sqrt(np.mean(np.abs(measured) ** 2, axis=1, keepdims=True, dtype=float))
    return np.divide(1, levels, out=np.zeros(levels.shape), where=levels > 0)


def compute_residual(predicted: Complexes, measured: Complexes, axis: int | tuple[int, ...] | None = None) -> Floats:
    """Return the weighted norm of the difference over `axis`, relative to that of `measured`."""
    weights = compute_channel_weights(measured)
    error, total = (np.nansum(np.abs(weights * item) ** 2, axis) for item in (predicted - measured, measured))
    return np.asarray(np.sqrt(np.divide(error, total, out=np.full(np.shape(total), np.nan), where=total > 0)))


def fit_calibration(
    simulated: Complexes,
    measured: Complexes,
    frequency_hz: Floats,
    *,
    with_ports: bool = True,
    with_leakage: bool = True,
) -> Calibration:
    """Return the weighted least-squares fit to scans with the axes (scan, frequency, receiver, transmitter).

    Unmeasured channels are NaN. The leakage is fitted if the simulated scans differ from each other. The factors then
    follow from the differences between the scans, which the leakage does not affect.
    """
    simulated = np.where(np.isfinite(measured).all(axis=1, keepdims=True), simulated.astype(complex), np.nan)
    measured = np.where(np.isfinite(simulated), measured.astype(complex), np.nan)
    if not (is_measured := np.isfinite(measured).all(axis=(0, 1))).any():
        raise InputError("the references", "have no channel that all of them measure", "Check the measured scans.")
    variation = compute_residual(simulated.mean(axis=0, keepdims=True), simulated)
    has_leakage = with_leakage and variation > _MIN_REFERENCE_CHANGE
    source, target = (item - has_leakage * item.mean(axis=0) for item in (simulated, measured))
    weights = compute_channel_weights(target) ** 2
    # Since the factors are the same for all scans, the fit needs only these two sums over them.
    correlations, powers = (np.nansum(weights * source.conj() * item, axis=0) for item in (target, source))
    response, receivers, transmitters = _fit_factors(correlations, powers.real, frequency_hz, with_ports)
    leakage = np.where(is_measured, np.zeros(measured.shape[1:], complex), np.nan)
    calibration = Calibration(frequency_hz, response, receivers, transmitters, leakage)
    if has_leakage:
        leakage += np.mean(measured - calibration.scale_scans(simulated), axis=0)
    return calibration


def _fit_factors(
    correlations: Complexes, powers: Floats, frequency_hz: Floats, with_ports: bool
) -> tuple[Complexes, PortErrors, PortErrors]:
    """Minimise Σ |g|² powers - 2 Re(g* correlations) over g = c r t, by updating r, t and c in turn."""
    ports = [PortErrors(np.ones(count, complex), np.zeros(count)) for count in correlations.shape[1:]]
    response: Complexes = np.ones(len(frequency_hz), complex)
    for sweep_index in range(_SWEEP_COUNT if with_ports else 1):
        for side in (0, 1) if with_ports else ():
            others = np.expand_dims(response[:, None] * ports[1 - side].compute_factors(frequency_hz), 1 + side)
            port_correlations: Complexes = others.conj() * correlations
            if not sweep_index and not side:  # cables of very different lengths would cancel in the sum
                port_correlations = _align_channels(port_correlations, powers, frequency_hz)
            port_powers = np.sum(np.abs(others) ** 2 * powers, axis=(0, 2 - side))
            ports[side] = _fit_ports(port_correlations.sum(axis=2 - side), port_powers, frequency_hz)
        factors = ports[0].compute_factors(frequency_hz)[:, :, None] * ports[1].compute_factors(frequency_hz)[:, None]
        response = np.sum(factors.conj() * correlations, (1, 2)) / (
            np.sum(np.abs(factors) ** 2 * powers, (1, 2)) + _TINY
        )
    for side, is_used in enumerate((powers.any(axis=(0, 2)), powers.any(axis=(0, 1)))):
        # The response takes the ports' mean gain and delay.
        gains, delays_s = ports[side].gains, ports[side].delays_s
        mean_gain = np.sqrt(np.mean(np.abs(gains[is_used]) ** 2)) * np.exp(1j * np.angle(gains[is_used].sum())) + _TINY
        mean = PortErrors(np.array([mean_gain]), np.array([delays_s[is_used].mean()]))
        response = response * mean.compute_factors(frequency_hz)[:, 0]
        ports[side] = PortErrors(
            np.where(is_used, gains / mean_gain, 1), np.where(is_used, delays_s - mean.delays_s, 0)
        )
    return response, ports[0], ports[1]


def _align_channels(correlations: Complexes, powers: Floats, frequency_hz: Floats) -> Complexes:
    """Return `correlations` of only the transmitter that reaches the most receivers, as a start for the receivers."""
    is_start = np.arange(powers.shape[2]) == powers.any(axis=0).sum(axis=0).argmax()
    is_reached = powers[:, :, is_start].any(axis=(0, 2))
    return np.asarray(correlations * (is_start | ~is_reached[:, None]))


def _fit_ports(correlations: Complexes, powers: Floats, frequency_hz: Floats) -> PortErrors:
    """Return the gain and delay that fit each column of `correlations` (frequency, port), of the total `powers`."""
    offsets_hz, delays_s = frequency_hz - frequency_hz.mean(), np.zeros(correlations.shape[1])
    if len(frequency_hz) > 1:
        step_s = 1 / (_DELAY_OVERSAMPLING * np.ptp(frequency_hz))
        half_count = min(_DELAY_OVERSAMPLING * (len(frequency_hz) - 1), _MAX_DELAY_COUNT) // 2
        candidates_s = step_s * np.arange(-half_count, half_count + 1)
        delays_s = candidates_s[
            np.abs(np.exp(2j * np.pi * np.outer(candidates_s, offsets_hz)) @ correlations).argmax(0)
        ]
        # The vertex of a parabola through three points refines the peak.
        before, peak, after = (
            np.abs(np.sum(np.exp(2j * np.pi * np.outer(offsets_hz, delays_s + shift_s)) * correlations, axis=0))
            for shift_s in (-step_s, 0, step_s)
        )
        delays_s = delays_s + step_s * np.clip((after - before) / (2 * (2 * peak - before - after) + _TINY), -1, 1)
    peaks = np.sum(np.exp(2j * np.pi * np.outer(offsets_hz, delays_s)) * correlations, axis=0)
    return PortErrors(np.where(powers > 0, peaks / (powers + _TINY), 1), np.where(powers > 0, delays_s, 0))
