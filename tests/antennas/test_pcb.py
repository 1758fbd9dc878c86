"""A board from KiCad or Gerber files is a design like any other."""

import numpy as np
import pytest
import shapely

import emsim
from emsim.antennas.pcb_components import parse_component_value
from emsim.core.errors import InputError
from emsim.fdtd.conductors.cross_section import solve_network
from emsim.fdtd.conductors.wire_statics.vias import compute_via_factors
from emsim.fdtd.conductors.wires import Rod, trace_wire
from emsim.fdtd.grid import Grid, get_edge_nodes
from emsim.fdtd.mesh.generation import make_grid
from emsim.geometry.simplification import simplify_outline
from emsim.simulation.expansion import expand_scene
from tests.support.board_files import (
    format_contour,
    format_flashes,
    format_footprint,
    format_kicad_zone,
    format_region,
    format_two_pad_part,
    write_drill_file,
    write_gerber,
    write_kicad,
)

GROUND = format_kicad_zone("B.Cu", 0, 0, 20, 10)


def format_connector(reference, position):
    return format_footprint(reference, "SMA", position, '(pad "1" smd rect (at 0 0) (size 1 1) (layers "F.Cu"))')


def format_via(x, y):
    return f'(via (at {x} {y}) (size 0.6) (drill 0.3) (layers "F.Cu" "B.Cu"))'


def create_scene(design, frequencies_ghz=(1, 2), **keys):
    frequencies = {"values_ghz": frequencies_ghz}
    return emsim.Scene(solver="fdtd", accuracy="draft", frequencies=frequencies, antennas=[{"design": design}], **keys)


@pytest.fixture
def line_path(tmp_path):
    """A 50 Ω microstrip from J1 to J2, with the resistor R1 in its middle."""
    lines = [format_kicad_zone("F.Cu", *bounds) for bounds in ((2, 2.5, 9.5, 3.5), (10.5, 2.5, 18, 3.5))]
    connectors = format_connector("J1", "2.5 3"), format_connector("J2", "17.5 3")
    return write_kicad(
        tmp_path / "line.kicad_pcb", GROUND, *lines, *connectors, format_two_pad_part("R1", "100R", "10 3")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("components", "expected_s11"), [({}, 0.5), ({"r1": "0R"}, 0)])
def test_series_resistor_in_a_line_gives_the_circuit_answer(line_path, components, expected_s11):
    design = emsim.Pcb(path=line_path, ports=[{"pad": "J1.1"}, {"pad": "j2.1"}], components=components)
    s = np.abs(emsim.simulate(create_scene(design, mesh={"margin_mm": 5})).s[0])
    assert s[:, 0] == pytest.approx([expected_s11, 1 - expected_s11], abs=0.03)


def test_gerber_and_kicad_files_give_the_same_board(tmp_path):
    vias = [(12.5, 3), (15, 8)]
    items = GROUND, format_kicad_zone("F.Cu", 2, 2.5, 13, 3.5), *(format_via(*via) for via in vias)
    kicad = {"path": write_kicad(tmp_path / "a.kicad_pcb", *items), "substrate": "fr4"}
    lands = format_flashes(0.6, [(x, -y) for x, y in vias])
    copper = {"material": "copper", "thickness_mm": 0.035}
    gerber = {
        "layers": [
            copper | {"path": write_gerber(tmp_path / "a.GTL", format_region(2, -3.5, 13, -2.5) + lands)},
            {"material": "fr4", "thickness_mm": 0.5},
            copper | {"path": write_gerber(tmp_path / "a.GBL", format_region(0, -10, 20, 0))},
        ],
        "outline": {"path": write_gerber(tmp_path / "a.gko", "%ADD10C,0.1*%D10*" + format_contour(0, -10, 20, 0))},
        "drills": [{"path": write_drill_file(tmp_path / "a.drl", "X12.5Y7.\nX15.Y2.\n")}],
    }
    components = []
    for keys, y_sign in ((kicad, 1), (gerber, -1)):
        design = emsim.Pcb(**keys, ports=[{"position_mm": (3, 3.2 * y_sign)}])
        layout = expand_scene(create_scene(design)).layout
        components.append(([body.geometry.get_bounds().tolist() for body in layout.bodies], layout.ports))
    assert components[0] == components[1]
    assert layout.ports["antennas[0]"].get_bounds().tolist() == [[-7, 1.5, -0.535], [-7, 2.5, -0.035]]
    assert len(layout.bodies) == 5 and len(design.list_input_files()) == 4  # the second via's land is removed

    gerber["layers"][1]["path"] = gerber["outline"]["path"]
    board = emsim.Board(layers=gerber["layers"], ports=[{"start_mm": (3, -3, -0.535), "end_mm": (3, -3, -0.035)}])
    areas_mm2 = [layer.create_outline(None, None).area for layer in board.layers]
    assert areas_mm2 == pytest.approx([11 + 0.09 * np.pi, 200, 200], rel=1e-3)


def test_crop_and_origin_use_the_coordinates_of_the_file(line_path):
    keys = {"path": line_path, "crop_min_mm": (0, 6), "crop_max_mm": (8, 0), "origin_mm": (2.5, 3)}
    board = emsim.Pcb(**keys, ports=[{"pad": "J1.1"}]).board()
    assert board.layers[1].create_outline(None, None).bounds == (-2.5, -3, 5.5, 3) and not board.loads
    assert board.ports[0].start_mm == (0, 0, -0.535) and board.materials["laminate-4-0_02"].permittivity == 4
    for port, message in (
        ({"pad": "J2.1"}, "is cut off"),
        ({"pad": "J1.2"}, "no pad 'J1.2'.*J1.1"),
        ({"position_mm": (4, 5)}, r"\(4, 5\) is not on the copper of F.Cu"),
    ):
        with pytest.raises(InputError, match=rf"ports\[0\].*{message}"):
            emsim.Pcb(**keys, ports=[port]).board()


def test_through_hole_pad_is_a_coaxial_port(tmp_path):
    ring = '(gr_circle (center 10 5) (end 13 5) (width 2) (layer "B.Cu"))'
    pin = format_footprint("J1", "", "10 5", '(pad "1" thru_hole circle (at 0 0) (size 2 2) (drill 1) (layers "*.Cu"))')
    path = write_kicad(tmp_path / "a.kicad_pcb", ring, pin, format_kicad_zone("F.Cu", 5, 2, 12, 8))
    board = emsim.Pcb(path=path, ports=[{"pad": "J1.1"}]).board()
    (port,) = board.ports
    assert (port.start_mm, port.end_mm, port.radius_mm) == ((0, 0, -0.535), (0, 0, -0.035), 0.5) and not board.wires
    assert port.outer_radius_mm == pytest.approx(2, abs=0.01)


@pytest.mark.slow
def test_coplanar_port_drives_both_gaps_at_its_own_impedance(tmp_path):
    """Each gap of the short line has a resistor of 50 Ω, so the line's impedance is 25 Ω."""
    strips = [format_kicad_zone("F.Cu", 0, low, 4, high) for low, high in ((0, 2), (2.5, 3.5), (4, 6))]
    path = write_kicad(tmp_path / "a.kicad_pcb", *strips, format_connector("J1", "1 3"), size_mm=(4, 6))
    loads = [{"start_mm": (3, y, -0.035), "end_mm": (3, y + 0.5, -0.035), "resistance_ohm": 50} for y in (2, 3.5)]
    result = emsim.simulate(
        create_scene(emsim.Pcb(path=path, ports=[{"pad": "J1.1"}], loads=loads), mesh={"margin_mm": 5})
    )
    assert result.geometry["reference_impedance_ohm"].tolist() == [50]
    assert result.input_impedance_ohm()[0, 0].real == pytest.approx(25, rel=0.03)


def test_stitching_vias_do_not_set_the_mesh(tmp_path):
    items = GROUND, format_kicad_zone("F.Cu", 0, 5, 20, 10), format_kicad_zone("F.Cu", 2, 2.5, 18, 3.5)
    lattice = np.mgrid[0.8:19.5:0.75, 5.8:9.5:0.75].reshape(2, -1).T
    vias = [format_via(*point) for point in lattice + np.random.default_rng(0).uniform(-0.15, 0.15, lattice.shape)]
    shapes = []
    for via_items in ([], vias):
        design = emsim.Pcb(
            path=write_kicad(tmp_path / "a.kicad_pcb", *items, *via_items), ports=[{"position_mm": (3, 3)}]
        )
        shapes.append(make_grid(expand_scene(create_scene(design)).layout).shape)
    assert len(design.board().wires) == 125 and shapes[0] == shapes[1]


def test_array_of_boards_faces_the_tissue(line_path):
    array = {"antenna": {"kind": "pcb", "path": line_path, "ports": [{"pad": "J1.1"}]}, "count": 4, "standoff_mm": 3}
    ball = {"shape": "sphere", "material": "muscle", "center_mm": (0, 0, 0), "radius_mm": 20}
    scene = emsim.Scene(solver="fdtd", frequencies={"values_ghz": [2]}, objects=[ball], array=array)
    layout = expand_scene(scene).layout
    assert (scene.port_count, len(layout.loads), scene.list_input_files()) == (4, 4, [line_path])
    distances_mm = [np.linalg.norm(load.get_centre_line().mean(axis=0)) for load in layout.loads.values()]
    assert distances_mm == pytest.approx([np.hypot(23, 2)] * 4, abs=0.15)


@pytest.mark.parametrize(
    ("reference", "text", "expected"),
    [
        ("R1", "4R7", {"resistance_ohm": 4.7}),
        ("R1", "49,9", {"resistance_ohm": 49.9}),
        ("R1", "R_1k5_0402", {"resistance_ohm": 1500}),
        ("R1", "0402 1M 1%", {"resistance_ohm": 1e6}),
        ("R1", "2.2nH", {"inductance_nh": 2.2}),
        ("C1", "1p5", {"capacitance_pf": 1.5}),
        ("C1", "0.1 µF/16V", {"capacitance_pf": 1e5}),
        ("C1", "0R", {"resistance_ohm": 0}),
        ("L1", "3N3", {"inductance_nh": 3.3}),
        ("C1", "1pF DNP", {}),
        ("C1", "10", None),
        ("L1", "L_Small", None),
    ],
)
def test_component_values(reference, text, expected):
    assert parse_component_value(reference, text) == expected


@pytest.mark.parametrize("seed", range(10))
def test_simplification_stays_within_its_tolerance(seed):
    rng = np.random.default_rng(seed)
    corners, radii_mm = rng.uniform(0, 10, (12, 2)), rng.choice([0.03, 0.1, 0.5], 12)
    boxes = shapely.box(*corners.T, *(corners + rng.uniform(0.2, 3, (12, 2))).T)
    outline = shapely.union_all(shapely.buffer(boxes, radii_mm))
    simplified = simplify_outline(outline, 0.05)
    assert simplified.is_valid and shapely.get_num_coordinates(simplified) < shapely.get_num_coordinates(outline)
    assert outline.buffer(0.056).covers(simplified) and simplified.buffer(0.056).covers(outline)
    assert shapely.get_num_coordinates(simplify_outline(boxes[0].buffer(0.1), 0.05)) == 5


@pytest.mark.parametrize(("radius_mm", "cell_mm"), [(0.1, 1), (0.15, 0.4), (0.3, 0.25)])
def test_via_factor_gives_the_inductance_of_a_coaxial_line(radius_mm, cell_mm):
    """A wire of the radius a in a square tube of the side w has L = μ ln(1.0787 w / 2a) / 2π per length."""
    grid, count = Grid((cell_mm * np.arange(-20.0, 21),) * 3, np.zeros((2, 3), int)), 41
    rod = Rod(np.array([(0, 0, 0), (0, 0, 3 * cell_mm)]), radius_mm)
    via = trace_wire(grid, rod, grid.trace_path(*rod.ends))
    nodes = np.unique(get_edge_nodes(via.edges).reshape(-1, 3), axis=0)
    factor = compute_via_factors(via, nodes, grid)[1].values[0]
    is_via = np.zeros((count, count), bool)
    is_via[*nodes[:, :2].T] = True
    links = tuple(np.where(np.diff(is_via, axis=axis), factor, 1.0) for axis in (0, 1))
    is_border = np.pad(np.zeros((count - 2,) * 2, bool), 1, constant_values=True)
    potentials = solve_network(links, is_via | is_border, 1.0 * is_via)
    energy = sum(np.sum(links[axis] * np.diff(potentials, axis=axis) ** 2) for axis in (0, 1))
    assert 2 * np.pi / energy == pytest.approx(np.log(1.0787 * 20 * cell_mm / radius_mm), rel=0.005)


def test_oblique_corner_refines_only_its_neighbourhood(tmp_path):
    branch = '(segment (start 5 3) (end 6 4) (width 0.2) (layer "F.Cu"))'
    path = write_kicad(tmp_path / "a.kicad_pcb", GROUND, format_kicad_zone("F.Cu", 1, 2.9, 19, 3.1), branch)
    scene = create_scene(emsim.Pcb(path=path, ports=[{"position_mm": (2, 3)}], origin_mm=(0, 0)))
    lines_mm = make_grid(expand_scene(scene.replace(accuracy="normal")).layout).lines[0]
    corner_cell_mm, distant_cell_mm = np.diff(lines_mm)[lines_mm.searchsorted([5.5, 12]) - 1]
    assert corner_cell_mm < 0.1 and distant_cell_mm > 0.5


@pytest.mark.slow
def test_sweep_of_a_component_on_an_imported_board(line_path, tmp_path):
    """A series resistor R between two 50 Ω ports gives S11 = R / (R + 100 Ω)."""
    design = {"kind": "pcb", "path": line_path, "ports": [{"pad": "J1.1"}, {"pad": "J2.1"}], "components": {"R1": "1"}}
    varied_values = {"antennas[0].design.components.R1": ["50R", "300R"]}
    with emsim.sweep(create_scene(design), varied_values, tmp_path / "sweep", workers=1) as dataset:
        assert np.abs(dataset.s[:, 0, 0, 0, 0]) == pytest.approx([1 / 3, 3 / 4], abs=0.04)
