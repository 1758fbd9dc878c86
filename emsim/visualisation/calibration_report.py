"""The report of a calibration."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from emsim.core.constants import GHZ
from emsim.core.decibels import to_decibels
from emsim.core.outputs import Writer
from emsim.scanners.differences import CalibrationResult
from emsim.visualisation.pages import render_page


def draw_differences(result: CalibrationResult) -> Figure:
    figure, calibration = Figure((11, 6.5), layout="constrained"), result.calibration
    (gain_axes, phase_axes, port_axes), (frequency_axes, channel_axes, delay_axes) = figure.subplots(2, 3)
    for axes, values, label in (
        (gain_axes, to_decibels(calibration.response), "shared response, dB"),
        (phase_axes, np.degrees(np.unwrap(np.angle(calibration.response))), "shared response, degrees"),
        (frequency_axes, result.residual_by_frequency, "residual"),
    ):
        axes.plot(calibration.frequency_hz / GHZ, values, ".-")
        axes.set(xlabel="frequency, GHz", ylabel=label)
        axes.grid(alpha=0.3)
    frequency_axes.set_ylim(bottom=0)
    for name, ports, marker in (
        ("receiver", calibration.receivers, "o"),
        ("transmitter", calibration.transmitters, "x"),
    ):
        numbers = np.arange(len(ports.gains)) + 1
        port_axes.plot(numbers, to_decibels(ports.gains), marker, label=name)
        delay_axes.plot(numbers, 1e12 * ports.delays_s, marker)
    port_axes.set(xlabel="port", ylabel="gain, dB")
    port_axes.legend()
    delay_axes.set(xlabel="port", ylabel="delay, ps")
    edges = [np.arange(count + 1) + 0.5 for count in result.residual_by_channel.shape[::-1]]
    figure.colorbar(channel_axes.pcolormesh(*edges, result.residual_by_channel, vmin=0), label="residual")
    channel_axes.set(xlabel="transmitter", ylabel="receiver")
    for axis in (port_axes.xaxis, delay_axes.xaxis, channel_axes.xaxis, channel_axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def render_calibration_report(result: CalibrationResult, reference_names: Sequence[str]) -> Writer:
    held_out_residuals = result.held_out_residuals.tolist() or [None] * len(reference_names)
    return render_page(
        "calibration.html",
        {"differences": draw_differences(result)},
        title="Calibration",
        residuals=result.residuals,
        arrival_shares=result.arrival_shares,
        references=list(zip(reference_names, result.residual_by_reference.tolist(), held_out_residuals, strict=True)),
    )
