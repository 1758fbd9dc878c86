"""Describes what still differs between simulated and measured references after a calibration."""

from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Complexes, Floats, Mask
from emsim.scanners.calibration import Calibration, compute_channel_weights, compute_residual, fit_calibration

_MIN_FREQUENCY_COUNT = 8  # for arrival times
_ARRIVAL_LEVEL = 1e-2  # of a simulated channel's peak power, above which its signal is present


@dataclass(frozen=True, eq=False)
class CalibrationResult:
    """The result of `emsim.calibrate`.

    A residual is the norm of the mapped simulation less the measurement, relative to that of the measurement. Each
    channel is first divided by its RMS level.
    """

    calibration: Calibration
    """The map from simulated to measured scans."""
    residuals: dict[str, float]
    """The residual with no correction, with the shared response, with the ports' errors too, and with all terms."""
    residual_by_frequency: Floats
    """The residual at each frequency."""
    residual_by_channel: Floats
    """The residual with the axes (receiver, transmitter). It is NaN for a channel that was not measured."""
    residual_by_reference: Floats
    """The residual of each reference."""
    held_out_residuals: Floats
    """The residual of each reference after a fit to the others. It is empty for a single reference."""
    arrival_shares: dict[str, float]
    """The shares of the residual's energy that arrive before, with and after the simulated signal of their channel."""


def compare_references(simulated: Complexes, measured: Complexes, frequency_hz: Floats) -> CalibrationResult:
    """Calibrate with references that have the axes (reference, view, frequency, receiver, transmitter)."""

    def join_views(s: Complexes) -> Complexes:
        return s.reshape(-1, *s.shape[2:])

    def fit_references(rows: Mask | slice, **options: bool) -> Calibration:
        return fit_calibration(join_views(simulated[rows]), join_views(measured[rows]), frequency_hz, **options)

    stages = {
        "shared response": fit_references(slice(None), with_ports=False, with_leakage=False),
        "and port errors": fit_references(slice(None), with_leakage=False),
        "all terms": (calibration := fit_references(slice(None))),
    }
    source = join_views(simulated)
    predicted = calibration.map_scans(source)
    target = np.where(np.isfinite(predicted), join_views(measured), np.nan)
    residuals = {"no correction": float(compute_residual(source, target))}
    residuals |= {name: float(compute_residual(item.map_scans(source), target)) for name, item in stages.items()}
    rows = np.arange(len(measured))
    held_out_residuals = [
        compute_residual(fit_references(rows != row).map_scans(simulated[row]), measured[row])
        for row in (rows if len(rows) > 1 else ())
    ]
    return CalibrationResult(
        calibration,
        residuals,
        compute_residual(predicted, target, (0, 2, 3)),
        compute_residual(predicted, target, (0, 1)),
        np.array([compute_residual(calibration.map_scans(simulated[row]), measured[row]) for row in rows]),
        np.array(held_out_residuals),
        _compute_arrival_shares(calibration.scale_scans(source), target - predicted, target, frequency_hz),
    )


def _compute_arrival_shares(
    signals: Complexes, errors: Complexes, measured: Complexes, frequency_hz: Floats
) -> dict[str, float]:
    """Return the shares by a Hann-windowed inverse FFT, or {} unless there are enough equally spaced frequencies.

    The transform is periodic in time, so each channel's period is centred on the peak of its signal.
    """
    count, steps_hz = len(frequency_hz), np.diff(frequency_hz)
    if count < _MIN_FREQUENCY_COUNT or not np.allclose(steps_hz, steps_hz[0], rtol=1e-3):
        return {}
    window = np.hanning(count + 2)[1:-1, None, None] * compute_channel_weights(measured)
    signal_powers, error_powers = (
        np.abs(np.fft.ifft(window * np.nan_to_num(item), axis=1)) ** 2 for item in (signals, errors)
    )
    indices = (signal_powers.argmax(axis=1, keepdims=True) + np.arange(count)[:, None, None] - count // 2) % count
    signal_powers, error_powers = (np.take_along_axis(item, indices, 1) for item in (signal_powers, error_powers))
    is_present = signal_powers >= _ARRIVAL_LEVEL * signal_powers.max(axis=1, keepdims=True)
    has_started = np.logical_or.accumulate(is_present, axis=1)
    has_ended = ~np.logical_or.accumulate(is_present[:, ::-1], axis=1)[:, ::-1]
    masks = {"before": ~has_started, "with": has_started & ~has_ended, "after": has_ended}
    return {name: float(error_powers[mask].sum() / (error_powers.sum() or 1)) for name, mask in masks.items()}
