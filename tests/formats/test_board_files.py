"""Gerber, Excellon and KiCad files give the areas and positions that follow from their commands."""

import os
from contextlib import suppress
from math import pi

import numpy as np
import pytest
import shapely

from emsim.core.errors import InputError
from emsim.formats.boards.excellon import read_excellon
from emsim.formats.boards.fabrication import DrillSource, read_board_outline, read_copper, read_gerber_board
from emsim.formats.boards.gerber import MAX_BOARD_FILE_BYTES, read_gerber
from emsim.formats.boards.kicad import read_kicad
from tests.support.board_files import (
    format_contour,
    format_flashes,
    format_footprint,
    format_kicad_polygon,
    format_kicad_zone,
    format_point,
    format_region,
    format_two_pad_part,
    mutate_text,
    write_drill_file,
    write_gerber,
    write_kicad,
)

FLASH = "D10*\nX0Y0D03*\n"
RECTANGLE = "%ADD10R,2X1*%\n"
GERBER_CASES = {
    "circle with a hole": ("%ADD10C,4X2*%\n" + FLASH, 3 * pi, (-2, -2, 2, 2)),
    "a hole does not erase": (format_region(-2, -2, 2, 2) + "%ADD10C,3X2*%\n" + FLASH, 16, (-2, -2, 2, 2)),
    "obround": ("%ADD10O,2X6*%\n" + FLASH, 8 + pi, (-1, -3, 1, 3)),
    "rotated polygon": ("%ADD10P,2X4X45*%\n" + FLASH, 2, np.array([-1, -1, 1, 1]) / 2**0.5),
    "round stroke": ("%ADD10C,2*%\nD10*\nX0Y0D02*\nX5000000D01*\n", 10 + pi, (-1, -1, 6, 1)),
    "rectangular stroke": (RECTANGLE + "D10*\nX0Y0D02*\nX3000000Y4000000D01*\n", 2 + 3 + 8, (-1, -0.5, 4, 4.5)),
    "full circle": (
        "%ADD10C,1*%\nD10*\nG75*\nX3000000Y0D02*\nG03X3000000I-3000000D01*\n",
        6 * pi,
        (-3.5, -3.5, 3.5, 3.5),
    ),
    "clockwise half disc": ("G75*\nG36*\nX-2000000Y0D02*\nG02X2000000I2000000D01*\nG37*\n", 2 * pi, (-2, 0, 2, 2)),
    "single quadrant": ("G74*\nG36*\nX0Y0D02*\nX2000000D01*\nG03X0Y2000000I2000000J0D01*\nG37*\n", pi, (0, 0, 2, 2)),
    "polarity": (
        f"{format_region(0, 0, 6, 6)}%LPC*%\n{format_region(1, 1, 5, 5)}%LPD*%\n{format_region(2, 2, 4, 4)}",
        24,
        (0, 0, 6, 6),
    ),
    "cut-in": (
        f"G36*\n{format_contour(0, 0, 4, 4)}X1000000Y1000000D01*\nY3000000*\nX3000000*\nY1000000*\nX1000000*\nG37*\n",
        12,
        (0, 0, 4, 4),
    ),
    "step and repeat": (f"{RECTANGLE}%SRX3Y2I5J4*%\n{FLASH}%SR*%\n", 12, (-1, -0.5, 11, 4.5)),
    "unclosed step and repeat": (f"{RECTANGLE}%SRX2Y1I5J0*%\n{FLASH}", 4, (-1, -0.5, 6, 0.5)),
    "rotated and scaled": (f"{RECTANGLE}%LR90*%\n%LS2*%\n{FLASH}", 8, (-1, -2, 1, 2)),
    "mirrored block": (f"%ABD10*%\n{format_region(1, 0, 3, 1)}%AB*%\n%LMX*%\n{FLASH}", 2, (-3, 0, -1, 1)),
    "macro with variables": (
        "%AMBAR*\n0 a comment, with commas*\n$3=($1+01)x2*\n21,1,$3,$2,3,0,90*\n1,0,1,0,3*%\n%ADD10BAR,1X2*%\n" + FLASH,
        8 - pi / 4,
        (-1, 1, 1, 5),
    ),
    "macro outline and line": (
        "%AMM*4,1,3,0,0,2,0,0,2,0,0,0*20,1,1,3,0,5,0,0*%\n%ADD10M*%\n" + FLASH,
        4,
        (0, -0.5, 5, 2),
    ),
    "thermal": ("%AMT*7,0,0,8,4,0.01,45*%\n%ADD10T*%\n" + FLASH, 12 * pi - 0.08, (-4, -4, 4, 4)),
}


@pytest.mark.parametrize("name", GERBER_CASES)
def test_gerber_area_and_bounds_are_exact(tmp_path, name):
    body, expected_area, expected_bounds = GERBER_CASES[name]
    area = read_gerber(write_gerber(tmp_path / "a.gbr", body)).area
    assert area.area == pytest.approx(expected_area, rel=3e-3)
    assert area.bounds == pytest.approx(tuple(expected_bounds), abs=3e-3)


@pytest.mark.parametrize(
    ("header", "corner"),
    [("%FSLAX24Y24*%%MOIN*%", "5000"), ("%FSTAX24Y24*MOIN*%", "005"), ("%FSLAX23Y23*%G70*", "500")],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_gerber_number_formats_in_inches(tmp_path, header, corner, encoding):
    text = f"G04 100% copper*\r\n{header}\r\nG36*X0Y0D02*X{corner}D01*Y{corner}D01*X0D01*G37*\r\nM02*\r\n\r\n"
    (path := tmp_path / "a.GTL").write_bytes(text.encode(encoding))
    assert read_gerber(path).area.bounds == pytest.approx((0, 0, 12.7, 12.7))


def test_outline_has_cut_outs_and_ignores_open_lines(tmp_path):
    lines = f"%ADD10C,0.1*%D10*{format_contour(0, 0, 10, 8)}{format_contour(2, 2, 4, 4)}X0Y0D02*X-5000000D01*"
    outline = read_board_outline(write_gerber(tmp_path / "a.gko", lines))
    assert (outline.area, outline.bounds) == (76, (0, 0, 10, 8))
    plane = write_gerber(tmp_path / "a.gp1", "%TF.FilePolarity,Negative*%" + format_region(6, 6, 7, 7))
    assert read_copper(plane, outline).area == 75


VIAS_MM = np.array([(32.54, -15.08), (35.08, -17.62), (45.24, -12.54)])


def read_vias(directory, drill_path, pad_positions=VIAS_MM, **options):
    copper = write_gerber(directory / "top.gbr", format_region(30, -20, 50, -10) + format_flashes(1, pad_positions))
    layers = [(None, "copper", 0, copper)] * 2
    return np.array(
        [hole.start for hole in read_gerber_board(layers, None, [DrillSource(drill_path, **options)]).holes]
    )


@pytest.mark.parametrize(
    ("header", "format_value"),
    [
        ("METRIC\nT1C0.3\n", "{:.3f}".format),
        ("METRIC,TZ,000.000\nT1C0.3\n", lambda mm: round(mm * 1000)),
        ("METRIC\nT1C0.3\n", lambda mm: round(mm * 100)),
        ("M72\nT01C0.0118\n", lambda mm: f"{round(mm / 25.4 * 1e4):+07}"),
        ("INCH,LZ\nT1F00S00C0.0118\n", lambda mm: f"{round(mm / 25.4 * 1e4):+07}".rstrip("0")),
        ("INCH,TZ\nT1C0.0118\n", lambda mm: round(mm / 25.4 * 1e5)),
    ],
)
@pytest.mark.parametrize("origin_mm", [(0, 0), (30, -20), (11.1, 7.7)])
def test_hole_positions_are_independent_of_format_and_origin(tmp_path, header, format_value, origin_mm):
    body = "".join(f"X{format_value(x)}Y{format_value(y)}\n" for x, y in VIAS_MM - origin_mm)
    assert read_vias(tmp_path, write_drill_file(tmp_path / "a.txt", body, header)) == pytest.approx(VIAS_MM, abs=0.01)


def test_holes_that_fit_nowhere_need_an_offset(tmp_path):
    path = write_drill_file(tmp_path / "a.drl", "X1.0Y1.0\nX4.0Y2.0\n")
    with pytest.raises(InputError, match=r"another origin.*offset_mm"):
        read_vias(tmp_path, path, [])
    assert read_vias(tmp_path, path, [], offset_mm=(30, -20)).tolist() == [[31, -19], [34, -18]]


DRILL_BODY = "X1.Y1.\nR2X2.\nY3.G85X7.\nG00X0.Y9.\nM15\nG01X2.\nM16\nG05\n;TYPE=NON_PLATED\nT2C2.\nX9.Y9.\n"


def test_repeats_slots_and_bare_holes(tmp_path):
    (holes,) = read_excellon(write_drill_file(tmp_path / "a.drl", DRILL_BODY.lower()))
    ends = [(*hole.start, *hole.end) for hole in holes]
    assert ends == [(1, 1, 1, 1), (3, 1, 3, 1), (5, 1, 5, 1), (5, 3, 7, 3), (0, 9, 2, 9), (9, 9, 9, 9)]
    assert [(hole.diameter_mm, hole.is_plated) for hole in holes[-2:]] == [(0.3, True), (2, False)]


def format_pad(keys):
    return format_footprint("J1", "", "5 5 90", f'(pad "1" smd {keys} (layers "F.Cu"))')


KICAD_CASES = {
    "track": ('(segment (start 1 2) (end 5 2) (width 2) (layer "F.Cu") (net "RF"))', 8 + pi, (0, 1, 6, 3)),
    "arc": ('(arc (start 2 5) (mid 5 2) (end 8 5) (width 1) (layer "F.Cu"))', 3.25 * pi, (1.5, 1.5, 8.5, 5.5)),
    "arc of version 5": (
        "(gr_arc (start 5 5) (end 2 5) (angle 180) (layer F.Cu) (width 1))",
        3.25 * pi,
        (1.5, 1.5, 8.5, 5.5),
    ),
    "zone": (format_kicad_zone("F.Cu", 1, 1, 5, 3), 8, (1, 1, 5, 3)),
    "stroked zone": (
        f"(zone (layer F.Cu) (min_thickness 2) (fill yes) (filled_polygon {format_kicad_polygon(1, 1, 5, 3)}))",
        20 + pi,
        (0, 0, 6, 4),
    ),
    "rotated pad": (format_pad("rect (at 2 0 90) (size 4 1)"), 4, (4.5, 1, 5.5, 5)),
    "offset pad": (format_pad("oval (at 0 0 90) (size 4 2) (drill (offset 1 0))"), 4 + pi, (4, 2, 6, 6)),
    "rounded pad": (format_pad("roundrect (at 0 0) (size 4 4) (roundrect_rratio 0.25)"), 12 + pi, (3, 3, 7, 7)),
    "chamfered pad": (
        format_pad("roundrect (at 0 0) (size 4 4) (roundrect_rratio 0) (chamfer_ratio 0.5) (chamfer top_left)"),
        14,
        (3, 3, 7, 7),
    ),
    "trapezoid": (format_pad("trapezoid (at 0 0) (size 4 2) (rect_delta 0 1)"), 8, (2.5, 4, 7.5, 6)),
    "custom pad": (
        format_pad(
            "custom (at 0 0) (size 2 2) (options (anchor rect)) "
            f"(primitives (gr_poly {format_kicad_polygon(1, 0, 3, 3)}))"
        ),
        10,
        (4, 4, 8, 8),
    ),
    "graphic in a footprint": (
        format_footprint("AE1", "", "5 5 90", '(fp_rect (start 0 0) (end 3 1) (fill solid) (layer "F.Cu"))'),
        3,
        (5, 2, 6, 5),
    ),
    "via": ('(via (at 3 4) (size 2) (drill 1) (layers "F.Cu" "B.Cu"))', pi, (2, 3, 4, 5)),
}


@pytest.mark.parametrize("name", KICAD_CASES)
def test_kicad_area_and_bounds_are_exact(tmp_path, name):
    item, expected_area, (min_x, min_y, max_x, max_y) = KICAD_CASES[name]
    copper = read_kicad(write_kicad(tmp_path / "a.kicad_pcb", item, version=20171130)).layers[0].copper
    assert copper.area == pytest.approx(expected_area, rel=3e-3)
    assert copper.bounds == pytest.approx((min_x, -max_y, max_x, -min_y), abs=3e-3)


def test_kicad_stack_up_has_sublayers(tmp_path):
    dielectric = "(thickness 0.5 locked) (epsilon_r 3.5) (loss_tangent 0.004) addsublayer (thickness 0.1) (epsilon_r 2)"
    board = read_kicad(write_kicad(tmp_path / "a.kicad_pcb", KICAD_CASES["via"][0], dielectric=dielectric))
    properties = [(layer.thickness_mm, layer.permittivity) for layer in board.layers]
    assert properties == [(0.035, None), (0.5, 3.5), (0.1, 2), (0.035, None)]
    assert board.layers[1].loss_tangent == 0.004 and board.outline.equals(shapely.box(0, -10, 20, 0))


def test_unfilled_zone_is_refused(tmp_path):
    zone = f'(zone (layer "F.Cu") (fill (thermal_gap 0.5)) (polygon {format_kicad_polygon(1, 2, 5, 3)}))'
    with pytest.raises(InputError, match=r"zone at \(1, 2\) that is not filled"):
        read_kicad(write_kicad(tmp_path / "a.kicad_pcb", zone))


def write_samples(directory):
    """Return a file that uses many commands for each reader."""
    gerber_body = "".join(body + "%LPD*%G01*" for name, (body, *_) in GERBER_CASES.items() if "unclosed" not in name)
    items = [item for item, *_ in KICAD_CASES.values()]
    return {
        read_gerber: write_gerber(directory / "a.gbr", gerber_body),
        read_excellon: write_drill_file(directory / "a.drl", DRILL_BODY + "X0100Y-2\n"),
        read_kicad: write_kicad(directory / "a.kicad_pcb", *items, format_two_pad_part("R1", "50", "9 9")),
    }


@pytest.mark.parametrize("read", [read_gerber, read_excellon, read_kicad])
def test_empty_truncated_and_enormous_files_are_refused(tmp_path, read):
    path = write_samples(tmp_path)[read]
    content = path.read_bytes().rstrip()
    for size in np.linspace(0, len(content) - 1, 25).astype(int):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="truncated" if size else "empty"):
            read(path)
    os.truncate(path, MAX_BOARD_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than 32 MiB"):
        read(path)


def test_small_files_that_expand_enormously_are_refused(tmp_path):
    blocks = "".join(f"%ABD{n + 1}*%D{n}*{'X0Y0D03*' * 500}%AB*%" for n in range(10, 14))
    for body in (f"%SRX99999Y99999I1J1*%{FLASH}", f"%SRX400Y400I1J1*%{FLASH * 400}", blocks):
        with pytest.raises(InputError, match="more than 200,000 objects"):
            read_gerber(write_gerber(tmp_path / "a.gbr", RECTANGLE + body))
    with pytest.raises(InputError, match="more than 100,000 holes"):
        read_excellon(write_drill_file(tmp_path / "a.drl", "X1.Y1.\nR999999999X1.\n"))
    with pytest.raises(InputError, match="nested more than 32 deep"):
        read_kicad(write_kicad(tmp_path / "a.kicad_pcb", "(" * 10**5 + ")" * 10**5))
    with pytest.raises(InputError, match=r"line 3: .*not supported"):
        read_gerber(write_gerber(tmp_path / "a.gbr", f"%IFother.gbr*%{format_point(0, 0)}D02*"))


@pytest.mark.parametrize("read", [read_gerber, read_excellon, read_kicad])
def test_mutated_files_are_read_or_refused(tmp_path, read):
    """Any other exception, and any warning, fails the test. EMSIM_FUZZ_COUNT lengthens it."""
    path, rng, read_count = write_samples(tmp_path)[read], np.random.default_rng(0), 0
    text, count = path.read_text(), int(os.environ.get("EMSIM_FUZZ_COUNT", 100))
    for _ in range(count):
        path.write_text(mutate_text(text, rng))
        with suppress(InputError):
            read(path)
            read_count += 1
    assert 0 < read_count < count
