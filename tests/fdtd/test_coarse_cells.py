"""Coarse cells in large regions and in weakly illuminated tissue, and the corrections that keep them accurate."""

import numpy as np
import pytest

import emsim
from emsim.core.constants import LIGHT_SPEED, MM
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales, correct_debye_terms
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import discretise_layout, fit_materials
from emsim.materials.debye_fit import build_debye_basis
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.simulation.expansion import expand_scene
from emsim.verification.current_elements import compare_z21
from emsim.verification.layered_bodies import LayeredBody


def create_port(x_mm, z_mm):
    return {"min_mm": (x_mm, -1, z_mm), "max_mm": (x_mm, 1, z_mm), "axis": "y", "floating": True}


def create_layout(objects, ports, stop_ghz=3, **keys):
    frequencies = {"start_ghz": 1, "stop_ghz": stop_ghz, "count": 3}
    scene = {"solver": "fdtd", "frequencies": frequencies, "objects": objects, "ports": ports}
    return expand_scene(emsim.Scene.model_validate(scene | keys)).layout


def create_block(material="muscle"):
    unbounded = ("-x", "+x", "-y", "+y", "-z")
    return {
        "shape": "box",
        "material": material,
        "min_mm": (-60, -60, -80),
        "max_mm": (60, 60, 0),
        "unbounded": unbounded,
    }


def get_cell_mm(layout, position_mm):
    grid = make_grid(layout)
    return grid.get_cell_sizes(grid.find_nearest_nodes(np.array(position_mm)))


def test_cells_grow_with_depth_and_distance_only_in_a_lossy_body():
    ports, near_mm, far_mm = [create_port(0, 8)], (0, 6, -3), (55, 55, -70)
    layout = create_layout([create_block()], ports)
    assert np.all(get_cell_mm(layout, far_mm) > 1.8 * get_cell_mm(layout, near_mm))
    layout = create_layout([create_block("ceramic")], ports, materials={"ceramic": {"permittivity": 20}})
    assert get_cell_mm(layout, far_mm) == pytest.approx(get_cell_mm(layout, near_mm), rel=0.15)


@pytest.mark.parametrize("observer", ["port", "metal", "fields"])
def test_cells_stay_fine_around_an_observer_deep_in_tissue(observer):
    objects, ports, keys = [create_block()], [create_port(0, 8)], {}
    fine_cell_mm = get_cell_mm(create_layout(objects, ports), (0, 6, -3))[2]
    if observer == "port":
        ports.append(create_port(50, -70))
    elif observer == "metal":
        objects.append({"shape": "wire", "start_mm": (50, -20, -70), "end_mm": (50, 20, -70), "radius_mm": 0.3})
    else:
        keys = {"fields": {"frequencies_ghz": [2]}}
    assert np.all(get_cell_mm(create_layout(objects, ports, **keys), (40, 0, -60)) < 1.1 * fine_cell_mm)


def test_large_body_has_fewer_cells_per_wavelength_than_a_small_one():
    spheres = [
        {"shape": "sphere", "material": material, "center_mm": (0, 0, 0), "radius_mm": radius_mm}
        for material, radius_mm in (("skin", 55), ("fat", 53.5))
    ]
    layout = create_layout(spheres, [create_port(0, 65), create_port(0, -65)], stop_ghz=6)
    wavelength_mm = 2 * np.pi / abs(layout.materials["skin"].compute_wavenumber(6e9)) / MM
    assert 14 < wavelength_mm / get_cell_mm(layout, (0, 0, 0))[2] < 19
    layout = create_layout([spheres[0] | {"radius_mm": 10}], [create_port(0, 20), create_port(0, -20)], stop_ghz=6)
    assert wavelength_mm / get_cell_mm(layout, (0, 0, 0))[2] > 26


@pytest.mark.parametrize("refinement", [0.35, 0.6, 1])
def test_coarsest_cells_are_accepted_at_any_refinement(refinement):
    layout = create_layout([create_block()], [create_port(0, 8)], mesh={"refinement": refinement})
    wavelength_mm = 2 * np.pi / abs(layout.materials["muscle"].compute_wavenumber(3e9)) / MM
    assert wavelength_mm / make_grid(layout).get_cell_widths(0).max() > 4


@pytest.mark.parametrize("material", ["fat", "skin", "muscle"])
def test_corrected_terms_reduce_the_mean_wavenumber_error_over_the_band(material):
    cell_mm = 0.4 / abs(BUILT_IN_MATERIALS[material].compute_wavenumber(6e9)) / MM
    lines_mm = list(cell_mm * np.arange(-8, 9))
    layout = create_layout(
        [], [create_port(0, 0)], 6, background=material, mesh={"x_mm": lines_mm, "y_mm": lines_mm, "z_mm": lines_mm}
    )
    fit, scales = fit_materials(layout), compute_permittivity_scales(layout, make_grid(layout))
    frequencies_hz, index = np.linspace(1e9, 6e9, 21), list(layout.materials).index(material)
    basis = build_debye_basis(frequencies_hz, fit.relaxation_times_s)
    directions = np.random.default_rng(0).normal(size=(400, 1, 3))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)

    def compute_wavenumbers(terms):
        return 2 * np.pi * frequencies_hz * np.sqrt(basis @ terms) * MM / LIGHT_SPEED

    def compute_error(terms):
        """Solve Yee's dispersion relation in each direction, by fixed-point iteration."""
        wavenumbers = target = compute_wavenumbers(terms)
        for _ in range(20):
            quotients = 2 / cell_mm * np.sin(wavenumbers[..., None] * directions * cell_mm / 2)
            wavenumbers = wavenumbers * target / np.sqrt(np.sum(quotients**2, axis=-1))
        return np.linalg.norm(wavenumbers.mean(axis=0) / compute_wavenumbers(fit.coefficients[index]) - 1)

    terms = correct_debye_terms(fit, scales, layout.frequencies_hz)[index]
    assert np.all(terms >= 0)
    assert compute_error(terms) < 0.6 * compute_error(fit.coefficients[index] * scales[index])


@pytest.mark.parametrize("end_mm", [(0, 0, 2.3), (1.2, 2.3, 3.4)])
def test_current_element_keeps_its_length_between_mesh_lines(end_mm):
    lines_mm = list(range(-8, 9))
    port = {"start_mm": (0, 0, 0), "end_mm": end_mm, "floating": True}
    layout = create_layout([], [port], mesh={"x_mm": lines_mm, "y_mm": lines_mm, "z_mm": lines_mm})
    edges = discretise_layout(layout).ports[0]
    assert np.bincount(edges.edges[:, 0], edges.voltage_weights, 3) / MM == pytest.approx(end_mm)


@pytest.mark.slow
def test_coarsened_muscle_matches_the_sommerfeld_integral():
    materials = [(name, BUILT_IN_MATERIALS[name]) for name in ("muscle", "air")]
    centres_mm = np.array([[0, 0, -12.0], [40, 0, -12]])
    body = LayeredBody(False, np.array([70.0]), materials, np.linspace(1e9, 2e9, 5), centres_mm, (1, 1), 1, np.zeros(3))
    scene = body.create_scene()
    scene = scene.replace(
        accuracy="draft", objects=[scene.objects[0].replace(min_mm=(-10, -20, 0), max_mm=(50, 20, 70))]
    )
    layout = expand_scene(scene).layout
    assert get_cell_mm(layout, (0, 0, 60))[2] > 2 * get_cell_mm(layout, (0, 0, 2))[2]
    assert compare_z21(scene, body.compute_exact_z21()).error < 0.03
