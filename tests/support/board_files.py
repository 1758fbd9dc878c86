"""Writers of small Gerber, drill and KiCad files, and a mutator for fuzzing their parsers."""

import re

GERBER_HEADER = "%FSLAX46Y46*%\n%MOMM*%\n"


def format_point(x_mm, y_mm):
    return f"X{round(x_mm * 1e6)}Y{round(y_mm * 1e6)}"


def format_contour(min_x, min_y, max_x, max_y):
    corners = [(max_x, min_y), (max_x, max_y), (min_x, max_y), (min_x, min_y)]
    return f"{format_point(min_x, min_y)}D02*\n" + "".join(f"{format_point(*corner)}D01*\n" for corner in corners)


def format_region(*bounds):
    return f"G36*\n{format_contour(*bounds)}G37*\n"


def format_flashes(diameter_mm, points):
    return f"%ADD20C,{diameter_mm}*%\nD20*\n" + "".join(f"{format_point(*point)}D03*\n" for point in points)


def write_gerber(path, body, header=GERBER_HEADER):
    path.write_text(f"{header}{body}M02*\n")
    return path


def write_drill_file(path, body, header="METRIC\nT1C0.3\n"):
    path.write_text(f"M48\n{header}%\nT1\n{body}M30\n")
    return path


def format_kicad_polygon(min_x, min_y, max_x, max_y):
    return f"(pts (xy {min_x} {min_y}) (xy {max_x} {min_y}) (xy {max_x} {max_y}) (xy {min_x} {max_y}))"


def format_kicad_zone(layer, *bounds):
    points = format_kicad_polygon(*bounds)
    return (
        f'(zone (layer "{layer}") (filled_areas_thickness no) (fill yes) (polygon {points}) (filled_polygon {points}))'
    )


def format_footprint(reference, value, position, *pads):
    fields = f'(property "Reference" "{reference}") (property "Value" "{value}")'
    return f'(footprint "part" (layer "F.Cu") (at {position}) {fields} {" ".join(pads)})'


def format_two_pad_part(reference, value, position):
    pads = (f'(pad "{n}" smd rect (at {x} 0) (size 1 1) (layers "F.Cu"))' for n, x in ((1, -1), (2, 1)))
    return format_footprint(reference, value, position, *pads)


def write_kicad(path, *items, size_mm=(20, 10), version=20241229, dielectric="(thickness 0.5) (epsilon_r 4)"):
    """Write a board with two copper layers, whose outline starts at the origin."""
    stackup = f"""(setup (stackup (layer "F.Cu" (type "copper") (thickness 0.035))
        (layer "dielectric 1" (type "core") {dielectric}) (layer "B.Cu" (type "copper") (thickness 0.035))))"""
    outline = f'(gr_rect (start 0 0) (end {size_mm[0]} {size_mm[1]}) (width 0.1) (layer "Edge.Cuts"))'
    layers = '(layers (0 "F.Cu" signal) (2 "B.Cu" signal) (25 "Edge.Cuts" user))'
    path.write_text("\n".join([f"(kicad_pcb (version {version})", layers, stackup, outline, *items, ")\n"]))
    return path


def mutate_text(text, rng):
    """Return `text` with a few tokens deleted, repeated, swapped or replaced by extreme values."""
    tokens = re.findall(r"[\d.]+|[A-Za-z_]+|.", text, re.DOTALL)
    extremes = ["0", "-1", "99999", "1e308", "nan", "9" * 30, ".", "()", '"', "%", "*", "\n", "\0", "é"]
    for _ in range(rng.integers(1, 4)):
        index, other_index = rng.integers(len(tokens), size=2)
        options = ["", tokens[index] * 2, tokens[other_index], extremes[other_index % len(extremes)]]
        tokens[index] = options[rng.integers(len(options))]
    return "".join(tokens)
