"""The optimised CPU kernel: its correctness, determinism, stability and absorbing boundary."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.core.errors import ConvergenceError
from emsim.fdtd.coefficients import make_constants
from emsim.fdtd.kernels import cpu_stepper
from emsim.fdtd.kernels.cpu_stepper import CpuStepper
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.solver.scattering import FdtdSolver, solve_model
from emsim.fdtd.sources.pulse import Pulse
from emsim.scene.solution import ignore_progress
from emsim.simulation.expansion import expand_scene
from tests.support.plain_fdtd import run_reference_fdtd
from tests.support.scenes import compute_relative_error, create_current_element, create_liquid_scene, create_wire_dipole


def create_half_space(material, top_mm):
    """Return the half-space of `material` below z = `top_mm`."""
    return emsim.Box(
        material=material, min_mm=(0, 0, top_mm), max_mm=(0, 0, top_mm), unbounded=("-x", "+x", "-y", "+y", "-z")
    )


def build_mixed_model(center_mm=(2, 3, -2), radius_mm=4.0, background="air"):
    """Return a graded mesh with tissue that extends through the PML, a sphere, a sheet, wires and two ports."""
    arms, feed = create_wire_dipole((-5, 0, 5), length_mm=14, radius_mm=0.1)
    objects = [
        create_half_space("muscle", -4),
        emsim.Sphere(material="fat-median", center_mm=center_mm, radius_mm=radius_mm),
        emsim.Box(material="metal", min_mm=(3, -4, 6), max_mm=(8, 3, 6)),
    ]
    scene = create_liquid_scene(
        background=background, objects=objects + arms,
        ports=[feed, create_current_element((4, -2, 9), "x")], accuracy="draft",
        frequencies={"start_ghz": 0.3, "stop_ghz": 4, "count": 3}, mesh={"margin_mm": 3, "absorber_cells": 5},
    )  # fmt: skip
    return discretise_layout(expand_scene(scene).layout)


def run_cpu_kernel(model, step_count, thread_count=2):
    """Return the final fields, and the peak |E| on the probe edges in each step."""
    constants, source_gains, _ = make_constants(model)
    voltages = Pulse(model.layout.frequencies_hz, model.step_s).compute_voltages(0, step_count)
    with CpuStepper(constants, thread_count) as stepper:
        stepper.reset_state(source_gains[0])
        traces = stepper.advance_steps(voltages[:, None])
        return stepper.copy_fields()[..., : model.grid.shape[2]], np.abs(traces).max(axis=1)


def test_cpu_kernel_matches_numpy_reference():
    model = build_mixed_model()
    assert len(model.fit.relaxation_times_s) == 2 and model.grid.shape[2] % 16
    fields, _ = run_cpu_kernel(model, 500)
    expected_e, expected_h = run_reference_fdtd(
        model, 0, Pulse(model.layout.frequencies_hz, model.step_s).compute_voltages(0, 500)
    )
    assert np.abs(expected_e[2, 1:4, 1:4, 1:4]).max() > 0
    assert (
        compute_relative_error(fields[:3], expected_e) < 2e-5 and compute_relative_error(fields[3:], expected_h) < 2e-5
    )


def test_fields_are_bit_identical_for_any_thread_count_and_tile_size(monkeypatch):
    model = build_mixed_model()
    expected_fields = run_cpu_kernel(model, 300, thread_count=1)[0]
    for thread_count, tile_bytes, block_steps in ((2, 1e6, 64), (3, 2e4, 7), (7, 5e4, 300), (1, 1e9, 1)):
        monkeypatch.setattr(cpu_stepper, "_TILE_BYTES", tile_bytes)
        monkeypatch.setattr("emsim.fdtd.kernels.stepper.TIME_BLOCK_STEPS", block_steps)
        assert run_cpu_kernel(model, 300, thread_count)[0].tobytes() == expected_fields.tobytes()


@pytest.mark.slow
def test_fields_are_stable_for_100_000_steps_with_tissue_in_pml():
    """benchmarks/stability.py runs random scenes, also in liquids, for a million steps."""
    fields, peak_fields = run_cpu_kernel(build_mixed_model(), 100_000)
    assert peak_fields[-20_000:].max() < 1e-5 * peak_fields.max()
    assert np.abs(fields).max() < 1e-4 * peak_fields.max()


@pytest.mark.slow
@given(st.tuples(*[st.floats(-4, 4)] * 3), st.floats(2.5, 6), st.sampled_from(["air", "liquid", "muscle"]))
def test_time_step_is_stable_for_any_sphere_position(center_mm, radius_mm, background):
    fields, peak_fields = run_cpu_kernel(build_mixed_model(center_mm, radius_mm, background), 1500)
    assert np.abs(fields).max() < 10 * peak_fields.max()


def test_divergence_raises_error_with_position():
    model = build_mixed_model()
    with pytest.raises(ConvergenceError, match=r"the field at \(.*\) mm: grew"):
        solve_model(replace(model, step_s=2 * model.step_s))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("background", "cell_mm", "objects"),
    [("air", 4, []), ("liquid", 1.5, []), ("muscle", 0.7, []), ("liquid", 1, [create_half_space("muscle", -4)])],
)
def test_pml_reflection_is_below_minus_60_db(background, cell_mm, objects):
    """Receivers four cells from a face and from a corner are compared with those in a much larger domain."""

    def simulate_transmission(half_width_cells, absorber_cells):
        lines_mm = np.arange(-half_width_cells, half_width_cells + 1) * cell_mm
        ports = [
            create_current_element(np.array(position) * cell_mm, "z", cell_mm)
            for position in ((0, 0, 0.5), (12, 0, 0.5), (12, 12, 11.5))
        ]
        mesh = {"x_mm": lines_mm, "y_mm": lines_mm, "z_mm": lines_mm, "steps": 1000, "absorber_cells": absorber_cells}
        scene = create_liquid_scene(background=background, objects=objects, ports=ports, mesh=mesh)
        with FdtdSolver(discretise_layout(expand_scene(scene).layout), 2) as solver:
            return solver.excite_source(0, ignore_progress, 1000)["s"][:, 1:]

    assert np.abs(simulate_transmission(16, None) / simulate_transmission(32, 20) - 1).max() < 1e-3
