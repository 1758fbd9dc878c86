"""Cable drift, the liquid's temperature, and errors that are drawn at each epoch."""

import numpy as np
import pytest
import torch

import emsim
from emsim.datasets.execution.samples import solve_sample
from emsim.simulation.simulator import Simulator
from tests.support.synthetic_datasets import write_dataset

FREQUENCY_HZ = np.array([1e9, 2e9, 3e9])
RECIPE = {
    "solver": "mom",
    "background": "liquid",
    "frequencies": {"values_ghz": [1]},
    "materials": {"liquid": {"permittivity": 20, "conductivity_s_m": 0.3}},
    "objects": [{"shape": "circle", "material": "fat", "center_mm": [0, 0], "radius_mm": 8}],
    "probes": {"count": 3, "radius_mm": 30},
}


def test_cable_drift_is_a_reciprocal_delay_of_the_stated_size():
    s = np.ones((400, 3, 4, 4), np.complex64)
    measured_s = emsim.Measurement(delay_ps=5).apply_drift_and_noise(s, 0, 0, FREQUENCY_HZ)
    delays_ps = -1e12 * np.angle(measured_s) / (2 * np.pi * FREQUENCY_HZ[:, None, None])
    cable_delays_ps = np.diagonal(delays_ps[:, 0], axis1=1, axis2=2) / 2
    expected_ps = (cable_delays_ps[:, :, None] + cable_delays_ps[:, None])[:, None]
    assert delays_ps == pytest.approx(np.broadcast_to(expected_ps, s.shape), abs=1e-3)
    assert cable_delays_ps.std() == pytest.approx(5, rel=0.05) and np.abs(measured_s) == pytest.approx(1)


def test_temperature_error_solves_another_liquid_and_keeps_the_clean_s():
    measurement = {"temperature_c": 2, "permittivity_per_c": -0.01, "conductivity_per_c": 0.02}
    row = solve_sample(emsim.load_recipe(RECIPE | {"measurement": measurement}), 0, Simulator(1)).row
    offset_c = float(row["parameters/measurement.temperature_offset_c"])
    liquid = {"permittivity": 20 * np.exp(-0.01 * offset_c), "conductivity_s_m": 0.3 * np.exp(0.02 * offset_c)}
    assert row["s"][0] == pytest.approx(emsim.simulate(RECIPE | {"materials": {"liquid": liquid}}).s, rel=1e-4)
    assert np.array_equal(row["s_clean"][0], emsim.simulate(RECIPE).s) and np.array_equal(row["s"], row["s_displaced"])
    assert row["s"] != pytest.approx(row["s_clean"], rel=1e-3)
    with pytest.raises(emsim.InputError, match=r"measurement\.temperature_c: .* no liquid"):
        emsim.load_recipe(RECIPE | {"background": "air", "measurement": measurement})
    with pytest.raises(emsim.InputError, match=r"measurement\.temperature_c: has no effect"):
        emsim.load_recipe(RECIPE | {"measurement": {"temperature_c": 1}})


def test_each_epoch_draws_new_errors_in_persistent_workers(tmp_path):
    s = np.ones((6, 1, 3, 8, 8), np.complex64)
    columns = {"s": 9 * s, "s_clean": 5 * s, "s_displaced": s}
    dataset = write_dataset(tmp_path / "dataset", columns, {"frequency": FREQUENCY_HZ})
    view = dataset.to_torch("s", measurement={"preset": "tsar", "noise_db": -30})
    loader = torch.utils.data.DataLoader(
        view, batch_size=6, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    errors = []
    for epoch in (0, 1, 0):
        view.set_epoch(epoch)
        errors.append(next(iter(loader))["s"].numpy() - s)
    assert np.array_equal(errors[0], errors[2]) and abs(np.corrcoef(errors[0].ravel(), errors[1].ravel())[0, 1]) < 0.1
    assert 20 * np.log10(np.std(errors[1])) == pytest.approx(-30, abs=0.5)
    subset_item = dataset[[4]].to_torch("s", measurement=emsim.Measurement(preset="tsar", noise_db=-30))[0]
    assert np.array_equal(subset_item["s"].numpy() - s[4], errors[0][4])
    with pytest.raises(emsim.InputError, match="position_mm: needs a new solve"):
        dataset.to_torch(measurement={"position_mm": 1})
