"""Tests of the bioheat solver against exact solutions, with given heat sources and no field solve."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg

import emsim
from emsim.core.errors import InputError
from emsim.geometry.base import compute_midpoints
from emsim.geometry.volume import Volume
from emsim.thermal.model import HeatModel
from emsim.thermal.transient import Schedule, compute_modes
from emsim.verification import exact
from emsim.verification.heated_bodies import HeatedSphere, build_tissue_mesh, create_tissue

CONDUCTIVITY_W_MK, PERFUSION_W_M3K, CAPACITY_J_M3K = 0.37, 7470, 3.6e6
TISSUE = create_tissue(CONDUCTIVITY_W_MK, PERFUSION_W_M3K, CAPACITY_J_M3K)
GEL = create_tissue(0.5, 0, CAPACITY_J_M3K)
DEPTHS_M = np.linspace(0, 0.03, 3001)


def create_box(min_mm, max_mm, unbounded=()):
    return emsim.Box(material="tissue", min_mm=min_mm, max_mm=max_mm, unbounded=unbounded)


def build_half_space(decay_mm, cell_mm, heat_transfer_w_m2k, surface_mm=0.0):
    """Return the model of tissue at z > `surface_mm`, whose mesh ends 17 mm deep, and its powers for 1 W/m²."""
    box = create_box((-1, -1, surface_mm), (1, 1, 5), ("-x", "+x", "-y", "+y", "+z"))
    lateral_mm = np.arange(-3.0, 4)
    mesh = build_tissue_mesh(
        [(box, TISSUE)], [lateral_mm, lateral_mm, np.arange(-5 * cell_mm, 17 + 2 * cell_mm, cell_mm)]
    )
    mesh.layout = replace(mesh.layout, plane_wave=emsim.PlaneWave(direction="+z", polarisation="x"))
    fractions = -np.diff(np.exp(-(mesh.lines_mm[2] - surface_mm).clip(0) / decay_mm))
    return HeatModel(mesh, heat_transfer_w_m2k), np.broadcast_to(1e-6 * fractions, mesh.shape)


def compute_half_space_step(decay_mm, time_s):
    def compute_transform(rate_hz):
        perfusion_w_m3k = PERFUSION_W_M3K + CAPACITY_J_M3K * rate_hz
        return exact.compute_half_space_rise(DEPTHS_M[:1000], decay_mm / 1e3, CONDUCTIVITY_W_MK, perfusion_w_m3k, 10)

    return exact.compute_step_response(compute_transform, time_s) if time_s > 1e-9 else np.zeros(1000)


def build_block(material, heat_transfer_w_m2k, *other_bodies):
    bodies = [(create_box((0, 0, 0), (12, 8, 10)), material), *other_bodies]
    return HeatModel(build_tissue_mesh(bodies, [np.arange(-8.0, 21, 2)] * 3), heat_transfer_w_m2k)


def draw_powers(model, seed):
    return np.random.default_rng(seed).random(model.mesh.shape) ** 8 * model.mesh.volumes_mm3 * 1e-5


def test_exact_solutions_have_their_known_limits():
    assert exact.compute_half_space_rise(0, 1e-3, 0.37, 7470, 10) == pytest.approx(0.01399, rel=1e-3)
    assert exact.compute_step_response(lambda rate_hz: 1 / (2 + rate_hz), 0.3) == pytest.approx((1 - np.exp(-0.6)) / 2)
    # Without perfusion, the centre of a sphere rises by q R / (3 h) + q R² / (6 k).
    shells = [exact.HeatedShell(radius_m, 0.5, 0.1, 1e4) for radius_m in (0.01, 0.03)]
    assert exact.compute_sphere_rise([1e-5], shells, 10)[0] == pytest.approx(10 + 3, rel=1e-3)


@pytest.mark.parametrize("heat_transfer_w_m2k", [0, 10, 1000])
@pytest.mark.parametrize(("decay_mm", "cell_mm", "surface_mm"), [(1, 0.2, 0), (1, 0.2, 0.07), (10, 1, 0), (10, 1, 0.6)])
def test_half_space_matches_closed_form(decay_mm, cell_mm, surface_mm, heat_transfer_w_m2k):
    model, powers_w = build_half_space(decay_mm, cell_mm, heat_transfer_w_m2k, surface_mm)
    expected_c = exact.compute_half_space_rise(
        DEPTHS_M, decay_mm / 1e3, CONDUCTIVITY_W_MK, PERFUSION_W_M3K, heat_transfer_w_m2k
    )
    assert model.solve_steady(powers_w).peak_c == pytest.approx(expected_c.max(), rel=0.01)


@pytest.mark.parametrize("duration_s", [1, 60, 3000])
def test_step_response_matches_laplace_solution(duration_s):
    model, powers_w = build_half_space(2, 0.1, 10)
    history = model.solve_transient([(duration_s, powers_w)], duration_s)
    expected_c = [compute_half_space_step(2, time_s).max() for time_s in history.times_s]
    assert history.peaks_c == pytest.approx(expected_c, abs=0.01 * history.peak_c)
    assert history.peak_time_s == pytest.approx(duration_s)


def test_bursts_match_superposed_step_responses():
    model, powers_w = build_half_space(2, 0.1, 10)
    history = model.solve_transient([(10, powers_w), (50, None)], 300)
    for time_s, peak_c in list(zip(history.times_s, history.peaks_c, strict=True))[::3]:
        expected_c = sum(
            compute_half_space_step(2, time_s - start_s) - compute_half_space_step(2, time_s - start_s - 10)
            for start_s in range(0, 300, 60)
        )
        assert peak_c == pytest.approx(expected_c.max(), abs=0.01 * history.peak_c)
    assert history.peak_time_s == pytest.approx(250)


def test_microsecond_pulses_heat_as_their_mean_power():
    model, powers_w = build_half_space(2, 0.2, 10)
    history = model.solve_transient([(1e-6, powers_w), (9e-6, None)], 5000)
    assert history.peak_c == pytest.approx(model.solve_steady(powers_w / 10).peak_c, rel=1e-3)
    assert len(history.times_s) < 64


@pytest.mark.parametrize("cycle_count", [0.7, 2.5, 40.3])
def test_scan_matches_matrix_exponential(cycle_count):
    model = build_block(TISSUE, 10)
    first_w, second_w = draw_powers(model, 0), draw_powers(model, 1)
    phases = [(3, first_w), (0.5, None), (7, second_w), (1.5, first_w)]
    history = model.solve_transient(phases, 12 * cycle_count)
    capacities_j_k = model.network.capacities_j_k
    matrix = np.array([model.network.compute_heat_flows(row) for row in np.eye(len(capacities_j_k))])
    rates_hz, modes = linalg.eigh(matrix, np.diag(capacities_j_k))
    expected_c, start_s = np.zeros((len(history.times_s), len(rates_hz))), 0
    for duration_s, powers_w in phases * int(cycle_count + 1):
        if powers_w is not None:
            ages_s = (history.times_s[:, None] - start_s).clip(0)
            decays = np.exp(-rates_hz * (ages_s - duration_s).clip(0)) - np.exp(-rates_hz * ages_s)
            expected_c += decays / rates_hz * (model.distribute_powers(powers_w) @ modes) @ modes.T
        start_s += duration_s
    assert history.peaks_c == pytest.approx(expected_c.max(axis=1), abs=3e-3 * history.peak_c)
    assert history.times_s[-1] == pytest.approx(12 * cycle_count)


@pytest.mark.parametrize(("shell_count", "rms_order"), [(1, 2), (2, 1.5)])
def test_sphere_converges_at_second_order(shell_count, rms_order):
    """The cells in which an inner interface bends the profile have a first-order error, so the RMS order is 1.5."""
    cells_mm = [4, 2, 1]
    spheres = [HeatedSphere.draw(seed, shell_count) for seed in range(4)]
    errors = np.abs([[sphere.measure_errors(cell_mm) for cell_mm in cells_mm] for sphere in spheres]).mean(axis=0)
    assert np.all(-np.polyfit(-np.log(cells_mm), np.log(errors), 1)[0] > 0.85 * np.array([2, rms_order]))
    assert errors[-1].max() < 2e-3


def test_steady_state_conserves_heat():
    sphere = emsim.Sphere(material="tissue", center_mm=(10.3, 5, 6), radius_mm=3.4)
    model = build_block(GEL, 25, (sphere, TISSUE))
    powers_w = draw_powers(model, 2)
    flows_w = model.solve_steady(powers_w).heat_flows_w
    assert flows_w["absorbed"] == pytest.approx(powers_w.sum(), rel=1e-6)
    assert flows_w["perfusion"] + flows_w["convection"] == pytest.approx(powers_w.sum(), rel=1e-4)


def test_insulated_gel_stores_all_heat_and_has_no_steady_state():
    model = build_block(GEL, 0)
    powers_w, schedule = draw_powers(model, 3), Schedule(np.array([2.0, 5.0]), 100)
    rates_hz, modes_k_s = compute_modes(model.network, model.distribute_powers(powers_w), schedule)
    rises_c = schedule.compute_responses(rates_hz, np.array([0]), np.array([10]), np.array([1.0]))[0] @ modes_k_s
    heat_j = CAPACITY_J_M3K * 1e-9 * np.sum(model.average_over_cells(rises_c) * model.mesh.volumes_mm3)
    assert heat_j == pytest.approx(21 * powers_w.sum(), rel=1e-6)
    with pytest.raises(InputError, match="no steady state"):
        model.solve_steady(powers_w)


def measure_cooled_area_mm2(model):
    """Return the area from the rise of a body that conducts so well that it is isothermal."""
    rise = model.solve_steady(model.mesh.volumes_mm3 / model.mesh.volumes_mm3.sum())
    return 1e6 / (model.heat_transfer_w_m2k * rise.peak_c)


def test_box_is_cooled_on_its_outer_faces_only():
    cavity = emsim.Sphere(material="air", center_mm=(6, 4, 5), radius_mm=1.5), emsim.MATERIALS["air"]
    for other_bodies in ([], [cavity]):
        model = build_block(create_tissue(1000, 0), 10, *other_bodies)
        assert measure_cooled_area_mm2(model) == pytest.approx(2 * (96 + 120 + 80), rel=1e-3)


@pytest.mark.parametrize("cell_mm", [0.5, 1, 1.7])
def test_voxel_sphere_has_area_of_smooth_sphere(cell_mm):
    """The staircase has 50 % more area. The mean normal over six voxels loses about 2 % at this curvature."""
    x, y, z = np.ix_(*[compute_midpoints(np.arange(-15.0, 16))] * 3)
    volume = Volume((x**2 + y**2 + z**2 < 14**2).astype(np.uint8), np.full(3, -15.0), np.ones(3))
    mesh = build_tissue_mesh([(volume, create_tissue(1000, 0))], [np.arange(-22, 22, cell_mm)] * 3)
    assert measure_cooled_area_mm2(HeatModel(mesh)) == pytest.approx(4 * np.pi * 14**2, rel=0.03)


@pytest.mark.parametrize("seed", range(2))
def test_slivers_of_tissue_have_bounded_rises(seed):
    """A node that only a sliver touches has no weight in a norm of the powers."""
    rng = np.random.default_rng(seed)
    volume = Volume((rng.random((7, 7, 7)) < 0.4).astype(np.uint8), 10 ** rng.uniform(-6, -2, 3), np.full(3, 2.0))
    model = HeatModel(build_tissue_mesh([(volume, TISSUE)], [np.arange(-10.0, 31, 2)] * 3))
    powers_w = model.mesh.volumes_mm3 * 1e-5 * np.exp(-np.arange(model.mesh.shape[2]) / 2)
    node_powers_w = model.distribute_powers(powers_w)
    matrix = np.array([model.network.compute_heat_flows(row) for row in np.eye(len(node_powers_w))])
    scales = np.diag(matrix) ** -0.5
    expected_c = scales * np.linalg.solve(matrix * np.outer(scales, scales), node_powers_w * scales)
    assert model.solve_nodes(node_powers_w) == pytest.approx(expected_c, abs=1e-4 * expected_c.max())
    history = model.solve_transient([(6000, powers_w)], 6000)
    assert np.all(np.diff(history.peaks_c) > -2e-3 * history.peak_c)
    assert history.peak_c == pytest.approx(expected_c.max(), rel=2e-3)
