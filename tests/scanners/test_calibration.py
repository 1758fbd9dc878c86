"""Calibration against references whose errors are known."""

import numpy as np
import pytest

import emsim
from emsim.scanners.calibration import compute_residual, fit_calibration
from emsim.scanners.differences import compare_references
from tests.support.synthetic_datasets import draw_complex_noise, write_dataset

FREQUENCY_HZ = np.linspace(1e9, 4e9, 61)
PORT_COUNT = 6


def draw_scans(rng, count):
    """Return reciprocal scans (scan, frequency, port, port) of one echo in each channel, at 1-2 ns."""
    shape = (count, 1, PORT_COUNT, PORT_COUNT)
    s = draw_complex_noise(rng, 0.01, shape) * np.exp(
        -2j * np.pi * FREQUENCY_HZ[:, None, None] * rng.uniform(1e-9, 2e-9, shape)
    )
    return s + s.swapaxes(-1, -2)


def draw_errors(rng, max_delay_s):
    """Return the factors (frequency, port, port) of an instrument with a rippled response, and its cables' delays."""
    delays_s = rng.uniform(-max_delay_s, max_delay_s, PORT_COUNT)
    gains = rng.uniform(0.5, 2, PORT_COUNT) * np.exp(
        2j * np.pi * (rng.uniform(size=PORT_COUNT) - np.outer(FREQUENCY_HZ, delays_s))
    )
    response = 3 + np.exp(-2j * np.pi * FREQUENCY_HZ * 0.4e-9)
    return response[:, None, None] * gains[:, :, None] * gains[:, None], delays_s


@pytest.mark.parametrize("seed", range(1000, 1006))
@pytest.mark.parametrize("reference_count", [1, 3])
def test_fit_predicts_a_new_scan(seed, reference_count):
    rng = np.random.default_rng(seed)
    (factors, delays_s), simulated = draw_errors(rng, 3e-9), draw_scans(rng, reference_count + 1)
    measured = factors * simulated + (reference_count > 1) * draw_scans(rng, 1)
    is_measured = np.triu(np.ones((PORT_COUNT,) * 2), 1) if seed % 2 else 1 - np.eye(PORT_COUNT)
    measured = np.where(is_measured, measured, np.nan)
    calibration = fit_calibration(simulated[1:], measured[1:], FREQUENCY_HZ)
    assert np.array_equal(np.isnan(calibration.map_scans(simulated)), np.isnan(measured))
    assert compute_residual(calibration.map_scans(simulated[:1]), measured[:1]) < 0.01
    if not seed % 2:
        assert calibration.receivers.delays_s == pytest.approx(delays_s - delays_s.mean(), abs=1e-12)


@pytest.mark.parametrize(("delay_s", "arrival"), [(-2e-9, "before"), (6e-9, "after")])
def test_report_locates_a_path_that_the_simulation_lacks(delay_s, arrival):
    simulated = draw_scans(np.random.default_rng(0), 1)[None]
    measured = simulated.copy()
    measured[..., 1, 4] += 0.01 * np.exp(-2j * np.pi * FREQUENCY_HZ * delay_s)
    result = compare_references(simulated, measured, FREQUENCY_HZ)
    assert np.unravel_index(result.residual_by_channel.argmax(), (PORT_COUNT,) * 2) == (1, 4)
    assert result.arrival_shares[arrival] > 0.9


@pytest.mark.slow
def test_command_maps_a_dataset_and_refuses_a_reference_with_a_tumour(cli, tmp_path):
    rng, axes = np.random.default_rng(0), {"frequency": FREQUENCY_HZ}
    simulated, factors = draw_scans(rng, 5)[:, None], draw_errors(rng, 1e-9)[0]
    has_tumour, files = np.arange(5) > 2, [np.array(f"Scan{index}.s6p", object) for index in range(5)]
    columns = {"s": factors * simulated, "labels/tumour_present": has_tumour, "parameters/file": files}
    write_dataset(tmp_path / "measured", columns, axes)
    write_dataset(tmp_path / "references", {"s": simulated[:3]}, axes)
    write_dataset(
        tmp_path / "cohort", {"s": simulated, "labels/tumour_present": has_tumour}, axes, splits=[0, 0, 0, 1, 2]
    )
    command = ("calibrate", "references", "measured", "--reference", "scan0", "--reference", 1, "--reference")
    assert "held-out" in cli(*command, "scan2.s6p", "--apply-to", "cohort", "-o", "mapped")
    assert (tmp_path / "mapped/calibration.html").read_text().count("<img") == 1
    with emsim.open_dataset("mapped", "test") as dataset:
        assert dataset.s[0] == pytest.approx((factors * simulated)[4], abs=2e-3) and dataset.labels["tumour_present"][0]
    cli("verify", "mapped")
    assert "already holds a dataset" in cli(*command, 2, "--apply-to", "cohort", "-o", "cohort", status=1)
    assert "reference with a tumour" in cli(*command, 3, "-o", "other", status=1)
    assert "has 3 samples, for 5 measured" in cli("calibrate", "references", "measured", "-o", "other", status=1)
