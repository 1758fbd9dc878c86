"""The reduced model of a resonant sensor, against exact algebra and against full solves."""

import numpy as np
import pytest

import emsim
from emsim.acceleration.sensor import training
from emsim.acceleration.sensor.lattice import CurrentTransfer, Lattice
from emsim.acceleration.sensor.partition import partition_layout
from emsim.acceleration.sensor.reduced_model import ReducedModel, compute_peak_error
from emsim.simulation import sensor_model_plan
from emsim.simulation.expansion import expand_scene
from emsim.simulation.simulator import Simulator
from tests.support.scenes import compute_relative_error


def compute_voltages(lattice, wavevector):
    """Return the exact edge voltages of the field (1, 2, 3)·cos(k·r)."""
    edges = lattice.list_edges()
    starts, ends = (
        np.column_stack([lattice.lines[axis][edges[:, 1 + axis] + step * (edges[:, 0] == axis)] for axis in range(3)])
        for step in (0, 1)
    )
    return (edges[:, 0] + 1) * (np.sin(ends @ wavevector) - np.sin(starts @ wavevector)) / wavevector[edges[:, 0]]


def compute_outflows(lattice, currents):
    components = lattice.split_components(currents)
    return sum(np.diff(values, axis=axis, prepend=0, append=0) for axis, values in enumerate(components))


def test_transfer_preserves_reactions_to_third_order_and_creates_no_charge():
    rng, wavevector, errors = np.random.default_rng(0), np.array([1.0, 2.0, 1.5]), []
    source = Lattice([np.sort(rng.uniform(0, 1, count)) for count in (9, 7, 8)])
    currents = rng.standard_normal(len(source.list_edges()))
    for node_count in (6, 21):
        target = Lattice([np.linspace(0, 1, node_count)] * 3)
        transfer = CurrentTransfer(source, target)
        reaction = transfer.transfer_components(source.split_components(currents)) @ compute_voltages(
            target, wavevector
        )
        errors.append(abs(reaction - currents @ compute_voltages(source, wavevector)))
    assert errors[1] < errors[0] / 4**3
    loop = source.split_components(0 * currents)
    loop[0][3, 2:4, 4], loop[1][3:5, 2, 4] = (1, -1), (-1, 1)
    assert np.abs(compute_outflows(target, transfer.transfer_components(loop))).max() < 1e-12


def create_circuit_solver(seed, pattern_count=8):
    """Return a function that gives S, the currents and G of a two-port with two resonances and a random body."""
    rng, frequencies = np.random.default_rng(seed), np.linspace(-1, 1, 21)[:, None]
    modes = np.linalg.qr(rng.standard_normal((pattern_count, pattern_count)))[0]
    impedances = 0.1 + 1j * (frequencies - np.r_[-0.3, 0.4, rng.uniform(20, 40, pattern_count - 2)])
    matrix, feeds = modes * impedances[:, None] @ modes.T, 0.5 * rng.standard_normal((pattern_count, 2))

    def solve_body(strength):
        factor = rng.standard_normal((pattern_count, 3)) / 3
        response = -strength * (0.3 + 1j) * np.broadcast_to(factor @ factor.T, matrix.shape)
        currents = np.linalg.solve(matrix - response, feeds)
        return np.eye(2) - feeds.T @ currents / 4, currents, response

    return solve_body


@pytest.mark.parametrize("seed", range(3))
def test_references_correct_strong_detuning(seed):
    solve_body = create_circuit_solver(seed)
    model = ReducedModel(*map(np.array, zip(*(solve_body(0.2) for _ in range(8)), strict=True)))
    s, currents, response = solve_body(0.2)
    base_index = model.find_nearest_reference(response)[0]
    prediction = model.predict_result(response, base_index)
    first_order = model.select_references([base_index]).predict_result(response, 0)
    assert compute_peak_error(prediction.s, s) < min(0.01, compute_peak_error(first_order.s, s) / 10)
    assert compute_relative_error(prediction.currents, currents) < 0.02
    assert np.allclose(model.predict_result(model.responses[2], 0).s, model.s[2], atol=1e-3)


def test_consistency_reveals_scaled_responses():
    solve_body = create_circuit_solver(0)
    s, currents, responses = map(np.array, zip(*(solve_body(0.2) for _ in range(3)), strict=True))
    assert ReducedModel(s, currents, responses).measure_consistency()[1] < 1e-12
    s_change, mismatch = ReducedModel(s, currents, 1.2 * responses).measure_consistency()
    assert mismatch == pytest.approx(0.2 * s_change)


def create_patch_partition(standoff_mm=5, depth_mm=16, **design):
    scene = emsim.Scene(
        solver="fdtd",
        frequencies={"values_ghz": [2, 3]},
        phantom={"kind": "slab", "size_mm": [24, 24], "depth_mm": depth_mm},
        antennas=[{"design": {"kind": "patch", "length_mm": 20, "width_mm": 20} | design, "standoff_mm": standoff_mm}],
    )
    return partition_layout(expand_scene(scene).layout)


def test_sensor_digest_ignores_only_body_and_translation():
    partition, moved = create_patch_partition(), create_patch_partition(standoff_mm=9.3, depth_mm=20)
    assert (partition.gap_mm, moved.gap_mm) == pytest.approx((5, 9.3), abs=0.3)
    assert moved.sensor_digest == partition.sensor_digest
    for design in ({"width_mm": 20.01}, {"offset_mm": 1.5}, {"substrate": "ro3010"}, {"impedance_ohm": 51}):
        assert create_patch_partition(**design).sensor_digest != partition.sensor_digest
    assert create_patch_partition(standoff_mm=0).gap_mm == 0


@pytest.mark.slow
def test_cohort_under_resonant_dipole_matches_full_solves(monkeypatch):
    # A scene that is cheap enough for a test gains nothing from the model.
    monkeypatch.setattr(training, "_MIN_SAVING", 0)
    monkeypatch.setattr(sensor_model_plan, "_MIN_COST_RATIO", 0)
    monkeypatch.setattr(sensor_model_plan, "_DRAW_COUNT", 4)
    monkeypatch.setattr(sensor_model_plan, "_MIN_BODY_COUNT", 4)
    recipe = emsim.Recipe(
        solver="fdtd",
        accuracy="draft",
        frequencies={"start_ghz": 2, "stop_ghz": 3, "count": 21},
        calibration=["twin", "empty"],
        mesh={"cell_mm": 2, "margin_mm": 10},
        objects=[
            {"shape": "sphere", "material": "fat-high", "center_mm": [0, 0, -14], "radius_mm": {"uniform": [6, 8.5]}},
            *(
                {"shape": "box", "material": "metal", "min_mm": [low, -2, 0], "max_mm": [high, 2, 0]}
                for low, high in ((-12, -2), (0, 2), (4, 14))
            ),
        ],
        ports=[{"min_mm": [-2, -2, 0], "max_mm": [0, 2, 0], "axis": "x", "impedance_ohm": 15}],
        loads=[{"min_mm": [2, -2, 0], "max_mm": [4, 2, 0], "axis": "x", "inductance_nh": 12}],
        tumours=[{"count": {"values": [0, 1]}, "diameter_mm": 8, "center_mm": [0, 0, -13]}],
    )
    simulator, scene = Simulator(threads=1), recipe.draw(21)[0]
    tumour, healthy = (
        simulator.simulate(scene.replace(tumours=tumours), draw_sample=lambda index: recipe.draw(index)[0])
        for tumours in (scene.tumours, [item.replace(present=False) for item in scene.tumours])
    )
    expected = simulator.simulate(scene.replace(shortcuts=False))
    assert tumour.quality["uses_sensor_model"] and tumour.quality.keys() == expected.quality.keys()
    assert compute_peak_error(tumour.s, expected.s) < 2 * tumour.quality["method_error"] < 0.02
    assert compute_peak_error(tumour.references["empty"], expected.references["empty"]) < 0.02
    signal, expected_signal = (result.s - result.references["twin"] for result in (tumour, expected))
    assert compute_relative_error(signal, expected_signal) < 0.05
    assert np.array_equal(healthy.s, tumour.references["twin"])
    assert all(healthy.quality[name] == tumour.quality[name] for name in ("method_error", "cells", "steps"))
    assert all(np.allclose(tumour.geometry[name], values) for name, values in expected.geometry.items())
    monkeypatch.setattr(sensor_model_plan, "MAX_SIGNAL_ERROR", 1e-3)
    rejected = simulator.simulate(scene, draw_sample=lambda index: recipe.draw(index)[0])
    assert not rejected.quality["uses_sensor_model"]
