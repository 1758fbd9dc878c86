"""Subgrids against the same scene on one mesh, their stability, and the choice of their boxes."""

import numpy as np
import pytest

import emsim
from emsim.acceleration import audit
from emsim.core.constants import LIGHT_SPEED
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels import cpu_stepper
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.solver.scattering import solve_model
from emsim.fdtd.subgrid import discretisation, planning, stepper
from emsim.fdtd.subgrid.planning import choose_grid
from emsim.simulation.expansion import expand_scene
from emsim.simulation.simulator import Simulator
from emsim.verification.cases import compute_relative_error
from emsim.verification.subgrids import discretise_with_box, draw_subgrid_cavity, measure_subgrid_levels

BOX_MM = np.array([[-6] * 3, [6] * 3])


def create_layout(objects=(), port_x_mm=(-10, 10), cell_mm=2, half_width_mm=12, **mesh):
    """Return two current elements of 2 mm along z, on a uniform mesh."""
    lines_mm = tuple(range(-half_width_mm, half_width_mm + 1, cell_mm))
    scene = emsim.Scene(
        solver="fdtd",
        frequencies={"start_ghz": 2, "stop_ghz": 4, "count": 3},
        objects=objects,
        ports=[
            {"min_mm": (x, 0, 0), "max_mm": (x, 0, 2), "axis": "z", "floating": True, "impedance_ohm": 1000}
            for x in port_x_mm
        ],
        mesh={"x_mm": lines_mm, "y_mm": lines_mm, "z_mm": lines_mm, "absorber_cells": 6} | mesh,
    )
    return expand_scene(scene).layout


def solve_with_box(layout, cell_counts):
    grid = make_grid(layout)
    return solve_model(discretise_with_box(layout, grid, grid.find_nearest_nodes(BOX_MM), np.array(cell_counts)))


def set_substep_count(monkeypatch, substep_count):
    monkeypatch.setattr(
        discretisation, "choose_time_step", lambda layout, grid, steps_s, _: (steps_s[0], [substep_count])
    )


@pytest.mark.parametrize("top_mm", [-6, 0.7], ids=["on a face of the box", "across the box"])
def test_subgrid_with_the_coarse_cells_reproduces_one_mesh(monkeypatch, top_mm):
    set_substep_count(monkeypatch, 1)
    slab = {"shape": "box", "material": "fat", "min_mm": (-9, -9, -9), "max_mm": (9, 9, top_mm)}
    layout = create_layout([slab], steps=600)
    expected = solve_model(discretise_layout(layout)).s
    np.testing.assert_allclose(solve_with_box(layout, (6, 6, 6)).s[:, 1, 0], expected[:, 1, 0], rtol=2e-4)


def test_error_of_the_substeps_is_of_second_order(monkeypatch):
    set_substep_count(monkeypatch, 3)
    errors = []
    for cell_mm in (2, 1):  # the first port is in the subgrid, and the second in the coarse grid
        layout = create_layout(port_x_mm=(-2, 10), cell_mm=cell_mm, steps=800 // cell_mm)
        actual, expected = solve_with_box(layout, [12 // cell_mm] * 3).s, solve_model(discretise_layout(layout)).s
        errors.append(abs(actual[-1, 1, 0] / expected[-1, 1, 0] - 1))
        np.testing.assert_allclose(actual[:, 1, 0], actual[:, 0, 1], rtol=1e-4)
    assert errors[0] < 0.005
    assert np.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("cell_counts", [(12, 12, 12), (7, 17, 10)], ids=["nested", "not nested"])
def test_mutual_impedance_through_a_subgrid_is_that_of_hertzian_dipoles(cell_counts):
    layout = create_layout(port_x_mm=(-14, 14), half_width_mm=20)
    s = solve_with_box(layout, cell_counts).s
    actual = 1000 * np.linalg.solve(np.eye(2) - s, np.eye(2) + s)[:, 1, 0]
    phases = 2 * np.pi * layout.frequencies_hz / LIGHT_SPEED * 28e-3
    far_field = 1j * 376.73 * phases * (2 / 28) ** 2 / (4 * np.pi) * np.exp(-1j * phases)
    np.testing.assert_allclose(actual, far_field * (1 + 1 / (1j * phases) - 1 / phases**2), rtol=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_field_does_not_grow(seed):
    levels = measure_subgrid_levels(draw_subgrid_cavity(seed), 3000)
    assert 0 < levels[-3:].max() < 1.1 * levels[:3].max()


def create_array_scene(**options):
    """Return two dipoles with narrow gaps beside a ball of fat."""
    dipole = {"kind": "dipole", "length_mm": 14, "gap_mm": 0.3, "radius_mm": 0.1}
    return emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        frequencies={"start_ghz": 4, "stop_ghz": 8, "count": 5},
        objects=[{"shape": "sphere", "material": "fat", "center_mm": (0, 0, 0), "radius_mm": 11}],
        antennas=[{"design": dipole, "center_mm": (0, 0, z_mm)} for z_mm in (-13, 13)],
        **options,
    )


@pytest.fixture
def no_cost_threshold(monkeypatch):
    monkeypatch.setattr(planning, "MIN_PLAIN_UPDATE_COUNT", 0)


@pytest.mark.slow
@pytest.mark.usefixtures("no_cost_threshold")
def test_chosen_subgrids_agree_with_one_mesh():
    scene = create_array_scene()
    actual, expected = emsim.simulate(scene), emsim.simulate(scene.replace(shortcuts=False))
    assert (actual.quality["subgrids"], expected.quality["subgrids"]) == (2, 0)
    assert actual.quality["steps"] < expected.quality["steps"] / 4
    assert np.all(np.abs(actual.s - expected.s).max(axis=0) < 0.05 * np.abs(expected.s).max(axis=0))
    assert actual.quality["reciprocity"] < 1e-3
    assert actual.quality["passivity"] <= 1


@pytest.mark.usefixtures("no_cost_threshold")
def test_results_are_identical_for_any_thread_count_and_after_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr(stepper, "_MIN_THREADED_CELL_COUNT", 0)
    monkeypatch.setattr(cpu_stepper, "_TILE_BYTES", 100_000)
    model = discretisation.discretise_cheapest(expand_scene(create_array_scene()).layout)
    expected = solve_model(model, 1, checkpoint_directory=tmp_path).s
    min(tmp_path.iterdir()).unlink()
    np.testing.assert_array_equal(solve_model(model, 4, checkpoint_directory=tmp_path).s, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("no_cost_threshold")
def test_signal_of_a_small_tumour_in_a_subgrid_agrees_with_one_mesh():
    scene = emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        background="fat",
        frequencies={"start_ghz": 3, "stop_ghz": 6, "count": 3},
        objects=[{"shape": "sphere", "material": "tumour", "center_mm": (1, 2, 0), "radius_mm": 0.4}],
        antennas=[{"design": {"kind": "dipole", "length_mm": 16, "gap_mm": 4}, "center_mm": (0, 0, 14)}],
        calibration=["twin"],
        mesh={"smallest_tumour_mm": 0.4},
    )
    results = [emsim.simulate(scene.replace(shortcuts=shortcuts)) for shortcuts in (True, False)]
    assert results[0].quality["subgrids"] > 0
    assert compute_relative_error(*(result.s - result.references["twin"] for result in results)) < 0.05


def list_lines(grid: Grid):
    return [lines.tolist() for part in grid.list_grids() for lines in part.lines]


@pytest.mark.usefixtures("no_cost_threshold")
def test_boxes_do_not_depend_on_the_inclusions(monkeypatch):
    layout = expand_scene(create_array_scene(tumours=[{"diameter_mm": 6, "center_mm": (0, 1, 2)}])).layout
    monkeypatch.setattr(planning, "MIN_SPEEDUP", 0)
    grid = choose_grid(layout)
    assert grid.boxes
    assert list_lines(grid) == list_lines(choose_grid(layout.remove_inclusions()))


@pytest.mark.usefixtures("no_cost_threshold")
@pytest.mark.parametrize(
    "options",
    [
        {"fields": {"frequencies_ghz": [5]}},
        {"symmetry": {"x": "magnetic"}},
        {"mesh": {"cell_mm": 1}},
        {"ports": [{"start_mm": (0, 0, -2), "end_mm": (0, 0, 2), "floating": True}]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_scene_that_needs_one_mesh_gets_no_subgrid(options):
    assert not choose_grid(expand_scene(create_array_scene(**options)).layout).boxes


@pytest.mark.usefixtures("no_cost_threshold")
def test_no_interface_crosses_metal():
    scene = create_array_scene()
    wire = {"shape": "box", "material": "metal", "min_mm": (3, 0, 13), "max_mm": (30, 2, 13), "unbounded": ["+x"]}
    layout = expand_scene(scene.replace(objects=[*scene.objects, wire])).layout
    planner = planning.SubgridPlanner(layout, planning.collect_mesh_rules(layout))
    boxes = [box for grid in planner.generate_plans() for box in grid.boxes]
    assert boxes
    assert all(box.grid.get_interior_bounds()[1, 2] < 13 for box in boxes)


@pytest.mark.slow
@pytest.mark.usefixtures("no_cost_threshold")
def test_perturbation_solves_share_a_background_that_has_subgrids(monkeypatch):
    monkeypatch.setattr(planning, "_suits_perturbations", lambda layout, plan, *_: len(plan.boxes) == 2)
    monkeypatch.setattr(audit, "_PADDING_WAVELENGTHS", (0.9,))  # so that the subdomain contains a subgrid
    dipole = {"kind": "dipole", "length_mm": 10, "gap_mm": 0.2, "radius_mm": 0.1}
    recipe = emsim.Recipe(
        solver="fdtd",
        accuracy="draft",
        calibration=["twin"],
        frequencies={"start_ghz": 4, "stop_ghz": 8, "count": 5},
        objects=[{"shape": "box", "material": "fat", "min_mm": (-7, -7, -14), "max_mm": (7, 7, 14)}],
        antennas=[{"design": dipole, "center_mm": (0, 0, z_mm)} for z_mm in (-15, 15)],
        tumours=[{"diameter_mm": 5, "material": "gland-low", "center_mm": [0, 0, {"values": [0, 3, 10]}]}],
    )
    simulator = Simulator()
    for index, is_perturbation in ((1, True), (2, False)):  # the last tumour reaches a box
        scene = recipe.draw(index)[0]
        result = simulator.simulate(scene, peers=lambda: recipe.list_peer_scenes(0))
        assert result.quality["subgrids"] == 2
        assert np.isfinite(result.quality["local_reach_m"]) == is_perturbation
        model = discretisation.discretise_cheapest(expand_scene(scene).layout, shares_background=True)
        expected = solve_model(model, step_counts=[result.quality["steps"] // 2] * 2).s - result.references["twin"]
        assert compute_relative_error(result.s - result.references["twin"], expected) < 0.05
