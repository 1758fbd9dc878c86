"""From command to answer on two boards from Gerber files: emsim at two accuracies, and openEMS on a few meshes.

openEMS gets the copper that emsim has read, and drives one port. Its time is multiplied by the number of ports, since
emsim solves them all. `--quick` runs only the cheapest setting of each program.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import shapely
from cad import create_board_scene, create_filter_scene, describe_pass_band, find_file, to_decibels
from peers import EMSIM, run_command

import emsim
from emsim.fdtd.conductors.conductor import list_conductors
from emsim.fdtd.conductors.stitching import remove_stitching_vias
from emsim.fdtd.mesh.metal_faces import find_spacings
from emsim.simulation.expansion import expand_scene


def create_patch_scene(accuracy):
    top, bottom = (
        {"material": "copper", "thickness_mm": 0.035, "path": find_file(f"inset_patch_inch/*.{suffix}")}
        for suffix in ("gtl", "gbl")
    )
    keys = {"layers": [top, {"material": "core", "thickness_mm": 1.524}, bottom], "ports": [{"position_mm": (24.9, 0)}]}
    return create_board_scene(keys, (2, 3), accuracy, 4.35)


def describe_resonance(frequencies_ghz, reflection):
    return f"{frequencies_ghz[np.abs(reflection).argmin()]:.3f} GHz, {to_decibels(reflection).min():.1f} dB"


def export_board(scene):
    """Return the board for openems_board.py. Each foil becomes a sheet on the face that its ports and vias touch."""
    layout = expand_scene(scene).layout
    conductors = list_conductors(layout.bodies)
    ports = [port.get_bounds().round(6) for port in layout.ports.values()]
    sheets, rims = [], [set(), set(), set()]
    for foil in (conductor for conductor in conductors if not conductor.radius_mm):
        faces_mm = foil.corners[:, 2].round(6)
        triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(foil.geometry.outline))
        points = np.insert(shapely.get_coordinates(triangles), 2, 0, axis=1)
        sheets.append({
            "z_mm": faces_mm[np.abs(faces_mm - ports[0][:, 2].mean()).argmin()],
            "triangles": foil.geometry.pose.to_world(points)[:, :2].reshape(-1, 4, 2)[:, :3].tolist(),
        })  # fmt: skip
    for spacing in find_spacings([conductor for conductor in conductors if not conductor.radius_mm], []):
        if spacing.axis < 2 and not spacing.is_gap:
            probe_mm = spacing.face_bounds.mean(axis=0) + 1e-3 * np.eye(3)[spacing.axis]
            is_metal_above = spacing.conductor.geometry.is_in_outline(probe_mm[None])[0]
            rims[spacing.axis].add((spacing.face_bounds[0, spacing.axis], -1 if is_metal_above else 1))
    signal_vias = [via.corners[0] for via in remove_stitching_vias(conductors) if via.radius_mm]
    bounds_mm = layout.compute_content_bounds()
    bounds_mm[:, 2] = ports[0][:, 2]
    return {
        "frequencies_hz": layout.frequencies_hz.tolist(),
        "permittivity": scene.materials["core"].permittivity,
        "loss_tangent": scene.materials["core"].loss_tangent,
        "bounds_mm": bounds_mm.tolist(),
        "sheets": sheets,
        "rims": list(map(sorted, rims)),
        "vias": [via.corners.round(6).tolist() for via in conductors if via.radius_mm],
        "via_lines_mm": [sorted({via[axis] for via in signal_vias}) for axis in (0, 1)] + [[]],
        "ports": [port.tolist() for port in ports],
    }


def compare_programs(name, accuracies, edge_cells_mm):
    create_scene, describe_response = CASES[name][:2]
    with tempfile.TemporaryDirectory() as directory:
        for accuracy in accuracies:
            emsim.export(create_scene(accuracy), Path(directory, f"{accuracy}.toml"))
            process = run_command([*EMSIM, "simulate", f"{accuracy}.toml", "-o", f"{accuracy}.h5"], directory)
            with emsim.open_dataset(Path(directory, f"{accuracy}.h5")) as dataset:
                response = describe_response(dataset.frequency / 1e9, dataset.s[0, 0, :, -1, 0])
            print(f"{name:7} emsim, {accuracy:9} {process.seconds:6.1f} s  {response}", flush=True)
        board = export_board(create_scene("draft"))
        Path(directory, "board.json").write_text(json.dumps(board))
        for edge_mm in edge_cells_mm:
            script = Path(__file__).with_name("openems_board.py")
            process = run_command(["/usr/bin/python3", script, "board.json", str(edge_mm)], directory)
            curve = next(line for line in process.output.splitlines() if line.startswith("[["))
            frequencies_hz, magnitudes = map(np.array, json.loads(curve))
            seconds = process.seconds * len(board["ports"])
            response = describe_response(frequencies_hz / 1e9, magnitudes)
            print(f"{name:7} openEMS, {edge_mm:4} mm {seconds:6.1f} s  {response}", flush=True)


CASES = {
    "patch": (create_patch_scene, describe_resonance, ("draft", "normal"), (1.2, 0.6, 0.3)),
    "filter": (create_filter_scene, describe_pass_band, ("draft",), (0.8, 0.4)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="the default is all")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    for case_name in arguments.cases or CASES:
        compare_programs(case_name, *(settings[: 1 if arguments.quick else None] for settings in CASES[case_name][2:]))
