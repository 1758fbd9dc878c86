"""Dielectrics that cut earlier metal: flush with its faces, narrower than a cell, and at any rotation."""

from itertools import product

import numpy as np
import pytest
import trimesh

import emsim
from emsim.fdtd.conductors.metal_edges import discretise_metal
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import discretise_layout
from emsim.geometry.crossings import split_segments
from emsim.geometry.pose import build_rotation_matrix
from emsim.simulation.expansion import expand_scene
from tests.support.cut_scenes import (
    CONDUCTOR_KINDS,
    CUT_KINDS,
    MESH_KINDS,
    discretise_scene_metal,
    draw_conductor,
    draw_cut,
    draw_mesh,
    find_components,
    has_metal_path,
    is_enclosed,
    make_box,
    make_prism,
    make_scene,
    make_stl_box,
    make_uniform_lines,
)
from tests.support.scenes import create_current_element, find_resonance_ghz

SHEET = make_box("metal", (-8, -4, 0), (8, 4, 0), name="sheet")
FOIL = make_box("metal", (-8, -4, 0), (8, 4, 0.035), name="foil")
COARSE_LINES = make_uniform_lines(0.7, (0.1, 0.2, 0))


def make_cylinder(material, radius_mm, z_range_mm=(-1, 1), x_mm=0):
    start, end = ((x_mm, 0, z) for z in z_range_mm)
    return emsim.Cylinder(material=material, start_mm=start, end_mm=end, radius_mm=radius_mm)


def count_components(objects, **scene_options):
    return find_components(*discretise_scene_metal(make_scene(objects, **scene_options)))[1].max() + 1


def test_waveguide_with_flush_cavity_radiates():
    def simulate_reflection(cavity_end_mm):
        objects = [
            make_box("metal", (-13, -2, -32), (13, 12, 0)),
            make_box("air", (-11, 0, -30), (11, 10, cavity_end_mm)),
            emsim.Wire(start_mm=(0, 1, -22), end_mm=(0, 6.5, -22), radius_mm=0.4),
        ]
        port = emsim.Port(min_mm=(0, 0, -22), max_mm=(0, 1, -22), axis="y")
        frequencies = {"start_ghz": 8.5, "stop_ghz": 11, "count": 6}
        return emsim.simulate(make_scene(objects, ports=[port], frequencies=frequencies)).s[:, 0, 0]

    flush_reflection = simulate_reflection(0)
    assert np.abs(flush_reflection - simulate_reflection(2)).max() < 0.01
    assert (np.abs(flush_reflection).min(), np.abs(flush_reflection).max()) == pytest.approx((0.14, 0.51), abs=0.01)


def test_coax_with_flush_dielectric_has_the_same_metal_edges():
    def discretise_coax(overhang_mm):
        objects = [
            make_cylinder("metal", 2.6, (0, 20)),
            make_cylinder("ptfe", 2.1, (-overhang_mm, 20 + overhang_mm)),
            make_cylinder("metal", 0.65, (0, 20)),
        ]
        ports = [emsim.Port(min_mm=(0.65, 0, z), max_mm=(2.1, 0, z), axis="x") for z in (0, 20)]
        scene = make_scene(objects, ports=ports, materials={"ptfe": {"permittivity": 2.1}}, accuracy="normal")
        model = discretise_layout(expand_scene(scene).layout)
        return find_components(model.grid, model.metal), model.metal.edges.sum(axis=(1, 2, 3))

    (flush_points, components), flush_counts = discretise_coax(0)
    (expected_points, _), expected_counts = discretise_coax(1)
    assert components.max() == 1 and np.array_equal(flush_counts, expected_counts)
    assert flush_points == pytest.approx(expected_points, abs=0.01)


@pytest.mark.parametrize(("thickness_mm", "cut_range_mm"), [(0, (0.4, 1.8)), (0.035, (0.8, 0.835))])
def test_narrow_cut_equals_gap_between_two_traces(thickness_mm, cut_range_mm):
    def simulate_line(*objects):
        ground, substrate = make_box("metal", (-4, -6, 0), (34, 6, 0)), make_box("substrate", (-4, -6, 0), (34, 6, 0.8))
        ports = [emsim.Port(min_mm=(x, -0.75, 0), max_mm=(x, 0.75, 0.8), axis="z") for x in (0, 30)]
        scene_options = {"frequencies": {"values_ghz": [1, 3, 5]}, "symmetry": {"y": "magnetic"}}
        return emsim.simulate(make_scene([ground, *objects, substrate], ports=ports, **scene_options)).s

    def make_trace(start_mm, end_mm):
        return make_box("metal", (start_mm, -0.75, 0.8), (end_mm, 0.75, 0.8 + thickness_mm))

    cut = make_box("air", (15, -2, cut_range_mm[0]), (15.1, 2, cut_range_mm[1]))
    expected = simulate_line(make_trace(0, 15), make_trace(15.1, 30))
    assert simulate_line(make_trace(0, 30), cut) == pytest.approx(expected, rel=0.02)
    assert abs(expected[0, 1, 0]) < 0.15


def test_tilted_patch_trimmed_by_cuts_resonates_as_drawn():
    angles_deg = (25, 35, 10)
    rotation_matrix = build_rotation_matrix(angles_deg)

    def simulate_resonance_ghz(*parts):
        objects = [make_prism(material, size, angles_deg, rotation_matrix @ centre) for material, size, centre in parts]
        port = emsim.Port(start_mm=tuple(rotation_matrix @ (-3, 0, 0)), end_mm=tuple(rotation_matrix @ (-3, 0, 2)))
        frequencies, mesh = {"start_ghz": 5, "stop_ghz": 8, "count": 61}, {"cell_mm": 1, "margin_mm": 8}
        scene = make_scene(objects, ports=[port], frequencies=frequencies, mesh=mesh)
        s11 = emsim.simulate(scene).s[:, 0, 0]
        return find_resonance_ghz(scene.frequencies.to_hz(), ((1 + s11) / (1 - s11)).real ** -0.5)

    ground = ("metal", (34, 26, 0), (0, 0, 0))
    cuts = [("air", (3, 16, 1), (x, 0, 2)) for x in (-11.5, 11.5)]
    expected = simulate_resonance_ghz(ground, ("metal", (20, 14, 0), (0, 0, 2)))
    assert simulate_resonance_ghz(ground, ("metal", (24, 14, 0), (0, 0, 2)), *cuts) == pytest.approx(
        expected, rel=0.003
    )


@pytest.mark.slow
@pytest.mark.parametrize("conductor_kind", CONDUCTOR_KINDS)
def test_random_cut_severs_conductor_into_two_connected_pieces(conductor_kind, tmp_path):
    conductor_index = CONDUCTOR_KINDS.index(conductor_kind)
    for (cut_index, cut_kind), seed in product(enumerate(CUT_KINDS), range(2)):
        rng = np.random.default_rng([seed, conductor_index, cut_index])
        (directory := tmp_path / f"{cut_kind}-{seed}").mkdir()
        objects, direction = draw_conductor(conductor_kind, rng, directory)
        cut = draw_cut(cut_kind, rng, direction, directory)
        mesh = draw_mesh(MESH_KINDS[(seed + conductor_index + cut_index) % 3], rng)
        grid, metal = discretise_scene_metal(make_scene([*objects, cut], mesh=mesh))
        assert not has_metal_path(grid, metal, -7 * direction, 7 * direction), (cut, seed)
        assert find_components(grid, metal)[1].max() == 1, (cut, seed)


@pytest.mark.parametrize("seed", range(24))
def test_random_flush_cut_severs_but_notch_and_contact_do_not(seed, tmp_path):
    rng = np.random.default_rng(seed)
    is_rotated, centre = seed % 2, rng.uniform(-1, 1, 3)
    angles_deg, width_mm = rng.uniform(-180, 180, 3) * is_rotated, np.exp(rng.uniform(np.log(0.003), np.log(3)))
    thickness_mm, rotation_matrix = rng.choice([0.018, 0.035, 2.5]), build_rotation_matrix(angles_deg)
    kinds = ["prism", "stl"] if is_rotated else ["prism", "stl", "box"]

    def make_block(material, size, offset=(0, 0, 0), kind=None):
        kind, position = kind or rng.choice(kinds), centre + rotation_matrix @ offset
        if kind == "stl":
            return make_stl_box(material, size, angles_deg, position, tmp_path / f"{rng.integers(10**9)}.stl")
        if kind == "box":
            return make_box(material, position - np.divide(size, 2), position + np.divide(size, 2))
        return make_prism(material, size, angles_deg, position)

    bar = make_block("metal", (16, 3, thickness_mm), kind="prism" if is_rotated and thickness_mm < 1 else None)
    mesh = draw_mesh(MESH_KINDS[seed % 3], rng)
    end_points = (centre - 7 * rotation_matrix[:, 0], centre + 7 * rotation_matrix[:, 0])
    flush_cut = make_block("air", (width_mm, 3, thickness_mm))
    notch = make_block("air", (width_mm, 1.2, thickness_mm), (0, 0.9, 0))
    assert not has_metal_path(*discretise_scene_metal(make_scene([bar, flush_cut], mesh=mesh)), *end_points)
    assert has_metal_path(*discretise_scene_metal(make_scene([bar, notch], mesh=mesh)), *end_points)

    substrates = [make_block("substrate", (18, 5, 1), (0, 0, side * (thickness_mm + 1) / 2)) for side in (-1, 1)]
    layout = expand_scene(make_scene([bar, *substrates], mesh=mesh)).layout
    grid = make_grid(layout)
    expected = discretise_metal(layout.bodies[:1], grid).edges
    assert np.array_equal(discretise_metal(layout.bodies, grid).edges, expected)


@pytest.mark.parametrize("kind", CUT_KINDS)
def test_segment_intervals_lie_wholly_inside_or_outside(kind, tmp_path):
    rng = np.random.default_rng(CUT_KINDS.index(kind))
    cut = draw_cut(kind, rng, np.array([0.6, 0.64, 0.48]), tmp_path)
    geometry = expand_scene(make_scene([cut])).layout.bodies[0].geometry
    starts, ends = rng.uniform(-7, 7, (2, 300, 3))
    segment_indices, start_fractions, end_fractions = split_segments([geometry], starts, ends)
    fractions = start_fractions + np.linspace(0.01, 0.99, 50)[:, None] * (end_fractions - start_fractions)
    points = starts[segment_indices] + fractions[..., None] * (ends - starts)[segment_indices]
    is_inside = geometry.sample_material_indices(points.reshape(-1, 3)).reshape(fractions.shape) > 0
    assert np.all(is_inside == is_inside[0]) and is_inside[0].sum() > 20
    assert np.bincount(segment_indices, end_fractions - start_fractions) == pytest.approx(1)


@pytest.mark.parametrize(
    "objects",
    [
        [SHEET, make_box("substrate", (-9, -5, -1), (9, 5, 0)), make_box("substrate", (-9, -5, 0), (9, 5, 1))],
        [FOIL, make_box("substrate", (-9, -5, -1), (9, 5, 0.03))],
        [make_box("metal", (-8, -4, 0), (8, 4, 2.1)), make_box("substrate", (-9, -5, -1), (9, 5, 0.001))],
        [emsim.Wire(start_mm=(-8, 0, 0), end_mm=(8, 0, 0), radius_mm=0.2), make_box("fat", (-9, -5, -1), (9, 5, 0.1))],
        [make_prism("metal", (16, 8, 0), bend_radius_mm=20),
         make_prism("substrate", (18, 10, 1), bend_radius_mm=20).replace(span_mm=(0, 1))],
    ],
    ids=["sandwiched-sheet", "partly-sunk-foil", "overlapped-block", "partly-sunk-wire", "bent-sheet"],
)  # fmt: skip
def test_contact_or_shallow_overlap_removes_no_edge(objects):
    uncut_metal, covered_metal = (
        discretise_scene_metal(make_scene(object_list, mesh=COARSE_LINES))[1] for object_list in (objects[:1], objects)
    )
    assert np.array_equal(covered_metal.edges, uncut_metal.edges)


def test_adjacent_cuts_leave_no_membrane():
    adjacent_cuts = [make_box("air", (-1, -4, min_z_mm), (1, 4, min_z_mm + 1)) for min_z_mm in (-1, 0)]
    assert count_components([make_box("metal", (-8, -4, -1), (8, 4, 1)), *adjacent_cuts]) == 2


@pytest.mark.parametrize("mesh", [{}, COARSE_LINES], ids=["automatic", "lines"])
def test_metal_inside_a_cut_is_connected_only_if_it_reaches_the_wall(mesh):
    def count_components_with(cut, inner_metal):
        return count_components([SHEET, cut, inner_metal], mesh=mesh)

    round_hole, rectangular_hole = make_cylinder("air", 2.1), make_box("air", (-3, -2, -1), (3, 2, 1))
    assert count_components_with(round_hole, make_cylinder("metal", 2.05, (-3, 3))) == 2
    assert count_components_with(round_hole, make_cylinder("metal", 2.3, (-3, 3))) == 1
    assert count_components_with(rectangular_hole, make_box("metal", (-2.95, -1.95, 0), (2.95, 1.95, 0))) == 2
    assert count_components_with(rectangular_hole, make_box("metal", (-2.95, -1.95, 0), (3, 1.95, 0))) == 1


def test_strip_between_two_cuts_keeps_its_width():
    slots = [make_box("air", (-8, min_y_mm, 0), (8, min_y_mm + 1.9, 0.035)) for min_y_mm in (-2, 0.1)]
    points, components = find_components(*discretise_scene_metal(make_scene([FOIL, *slots])))
    assert components.max() == 2
    assert np.ptp(points[np.abs(points[:, 1]) < 1, 1]) == pytest.approx(0.2)


@pytest.mark.slow
@pytest.mark.parametrize("angles_deg", [(0, 0, 0), (20, 50, 35), (-70, 15, 110)])
def test_rotated_cavity_is_closed_until_it_is_flush(angles_deg):
    def is_cavity_closed(lid_mm):
        offset = build_rotation_matrix(angles_deg) @ (0, 0, (1.5 - lid_mm) / 2)
        objects = [
            make_prism("metal", (26, 14, 32), angles_deg),
            make_prism("air", (23, 11, 30.5 - lid_mm), angles_deg, offset),
        ]
        return is_enclosed(*discretise_scene_metal(make_scene(objects, mesh={"margin_mm": 3})), (0, 0, 0))

    assert is_cavity_closed(lid_mm=1.5) and not is_cavity_closed(lid_mm=0)


def test_cut_wire_has_the_same_corrections_as_two_wires():
    def make_wire(start_mm, end_mm):
        return emsim.Wire(start_mm=(start_mm, 0, 0), end_mm=(end_mm, 0, 0), radius_mm=0.1)

    cut_model, expected_model = (
        discretise_layout(expand_scene(make_scene(objects, mesh=make_uniform_lines(1))).layout)
        for objects in (
            [make_wire(-8, 8), make_box("air", (1, -1, -1), (4, 1, 1))],
            [make_wire(-8, 1), make_wire(4, 8)],
        )
    )
    assert np.array_equal(cut_model.metal.edges, expected_model.metal.edges)
    assert np.array_equal(cut_model.electric_corrections.locations, expected_model.electric_corrections.locations)
    assert cut_model.electric_corrections.values == pytest.approx(expected_model.electric_corrections.values)


@pytest.mark.parametrize("mesh", [{}, {"cell_mm": 0.7}, make_uniform_lines(0.7)], ids=MESH_KINDS)
@pytest.mark.parametrize(
    "cuts",
    [
        [make_box("air", (-0.05, -5, -1), (0.05, 5, 1))],
        [make_box("air", (x - 0.05, -5, -1), (x + 0.05, 5, 1)) for x in (-3.5, 3.5)],
        [make_prism("air", (0.05, 12, 1), (0, 0, 20 * side), (3.5 * side, 0, 0)) for side in (-1, 1)],
    ],
    ids=["on-plane", "on-lines", "slanting"],
)
def test_symmetric_cuts_give_symmetric_edges(cuts, mesh):
    model = discretise_layout(expand_scene(make_scene([SHEET, *cuts], mesh=mesh, symmetry={"x": "electric"})).layout)
    assert model.metal.edges[*model.reduced_grid.reflect_locations(np.argwhere(model.metal.edges), 0)[0].T].all()
    assert find_components(model.grid, model.metal)[1].max() == len(cuts)


def test_inclusion_in_metal_does_not_affect_the_mesh():
    def discretise_with_tumour(x_mm):
        tumour = emsim.Sphere(material="tumour", center_mm=(x_mm, 0, 0), radius_mm=2)
        objects = [make_box("fat", (-9, -9, -9), (9, 9, 9)), SHEET, tumour]
        mesh = {"smallest_tumour_mm": 4, "zone_min_mm": (-6, -6, -6), "zone_max_mm": (6, 6, 6)}
        return discretise_scene_metal(make_scene(objects, mesh=mesh))

    (grid, metal), (shifted_tumour_grid, _) = discretise_with_tumour(0), discretise_with_tumour(3.3)
    assert all(map(np.array_equal, grid.lines, shifted_tumour_grid.lines))
    assert not metal.touches_nodes(grid.find_nearest_nodes(np.zeros((1, 3))))[0]


@pytest.mark.parametrize(
    ("objects", "scene_options", "message"),
    [
        ([SHEET, make_box("air", (0.3, 0.4, -1), (0.5, 0.6, 1))], {"mesh": COARSE_LINES}, "crosses no edge"),
        ([SHEET, make_cylinder("air", 0.1, x_mm=0.4)], {"mesh": COARSE_LINES}, "crosses no edge"),
        ([SHEET, make_box("air", (0, -5, -1), (2e-4, 5, 1))], {}, "below the minimum"),
        ([FOIL, make_box("substrate", (-8, -4, 0), (8, 4, 1))], {}, "covered by later objects"),
        ([SHEET.replace(unbounded=("-x", "+x", "-y", "+y", "-z")), make_cylinder("air", 2)], {}, "a metal wall"),
        (
            [SHEET, make_box("air", (-3.05, -0.5, -1), (-3, 0.5, 1))],
            {"mesh": make_uniform_lines(0.25), "symmetry": {"x": "magnetic"}},
            r"the cut of objects\[1\].*not its own mirror image",
        ),
    ],
)
def test_cut_that_cannot_be_solved_is_rejected(objects, scene_options, message):
    with pytest.raises(emsim.EmsimError, match=message):
        emsim.info(make_scene(objects, **scene_options))


@pytest.mark.parametrize("kind", CUT_KINDS)
def test_exported_metal_is_severed_and_has_the_reported_volume(kind, tmp_path):
    cut = draw_cut(kind, np.random.default_rng(3), np.array([1.0, 0, 0]), tmp_path)
    scene = make_scene(
        [make_box("metal", (-8, -1.5, -1), (8, 1.5, 1)), cut], ports=[create_current_element((0, 0, 9), "z")]
    )
    emsim.export(scene, tmp_path / "parts.stl", voxel_mm=0.5)
    surface = trimesh.load(tmp_path / "parts-metal.stl")
    assert surface.body_count == 2
    assert surface.volume == pytest.approx(emsim.info(scene)["volumes_mm3"]["metal"], rel=0.005)


@pytest.mark.parametrize("thickness_mm", [0, 0.035])
def test_exported_tilted_foil_is_severed_by_flush_cut(thickness_mm, tmp_path):
    angles_deg = (20, 50, 35)
    cut = make_stl_box("air", (0.1, 3, thickness_mm or 1), angles_deg, (0, 0, 0), tmp_path / "cut.stl")
    emsim.export(make_scene([make_prism("metal", (16, 3, thickness_mm), angles_deg), cut]), tmp_path / "parts.stl")
    surface = trimesh.load(tmp_path / "parts-metal.stl")
    assert surface.body_count == 2
    assert surface.area == pytest.approx(2 * 15.9 * 3 + thickness_mm * (2 * 15.9 + 4 * 3), rel=0.001)
