"""A circuit board in openEMS, with the thirds rule and perfectly conducting sheets. Run by Debian's /usr/bin/python3.

Arguments: the JSON file that cad_speed.py writes, and the cell at the metal's edges in mm. Only the first port is
driven. Prints the frequencies and the magnitude of the wave that leaves the last port, as JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

vars(np).update(float=float, int=int)  # openEMS 0.0.35 still uses these aliases

from CSXCAD import ContinuousStructure  # noqa: E402
from openEMS import openEMS  # noqa: E402
from openEMS.physical_constants import EPS0  # noqa: E402

board, edge_mm = json.loads(Path(sys.argv[1]).read_text()), float(sys.argv[2])
frequencies_hz, bounds_mm = np.array(board["frequencies_hz"]), np.array(board["bounds_mm"])
centre_hz, permittivity = frequencies_hz.mean(), board["permittivity"]
coarse_mm = min(3e11 / frequencies_hz[-1] / permittivity**0.5 / 20, 4 * edge_mm)
air_cell_mm = 3e11 / frequencies_hz[-1] / 20
margin_mm = 3e11 / centre_hz / 6  # about emsim's, at draft accuracy

solver, structure = openEMS(EndCriteria=1e-4, MaxTime=60 / centre_hz), ContinuousStructure()
solver.SetGaussExcite(centre_hz, centre_hz / 2)
solver.SetBoundaryCond(["PML_8"] * 6)
solver.SetCSX(structure)
mesh = structure.GetGrid()
mesh.SetDeltaUnit(1e-3)
for axis, name in enumerate("xyz"):
    fixed_mm = [point[axis] for port in board["ports"] for point in port if port[0][axis] == port[1][axis]]
    if axis == 2:
        fixed_mm = [sheet["z_mm"] for sheet in board["sheets"]]
    thirds_mm = [rim + sign * edge_mm * offset for rim, sign in board["rims"][axis] for offset in (-1 / 3, 2 / 3)]
    lines_mm = sorted(set(fixed_mm))
    for line_mm in (*thirds_mm, *board["via_lines_mm"][axis], *bounds_mm[:, axis]):
        if np.abs(np.subtract(lines_mm, line_mm)).min(initial=np.inf) > 0.4 * edge_mm:
            lines_mm.append(line_mm)
    mesh.AddLine(name, lines_mm)
    mesh.SmoothMeshLines(name, edge_mm if axis == 2 else coarse_mm, 1.4)
    mesh.AddLine(name, bounds_mm[:, axis] + (-margin_mm, margin_mm))
    mesh.SmoothMeshLines(name, air_cell_mm, 1.4)
    lines_mm = np.unique(mesh.GetLines(axis).round(6))  # a sheet or port that misses its line by round-off is lost
    offsets_mm = air_cell_mm * np.arange(1, 9)
    mesh.SetLines(name, np.sort([*lines_mm, *(lines_mm[0] - offsets_mm), *(lines_mm[-1] + offsets_mm)]))

conductivity_s_m = float(2 * np.pi * centre_hz * EPS0 * permittivity * board["loss_tangent"])
structure.AddMaterial("substrate", epsilon=permittivity, kappa=conductivity_s_m).AddBox(*bounds_mm)
metal = structure.AddMetal("metal")
for sheet in board["sheets"]:
    for triangle in sheet["triangles"]:
        metal.AddPolygon(np.transpose(triangle), "z", sheet["z_mm"], priority=10)
for via in board["vias"]:
    metal.AddCurve(np.transpose(via), priority=10)
ports = [
    solver.AddLumpedPort(number, 50, *corners, "z", float(number == 1), priority=5)
    for number, corners in enumerate(board["ports"], 1)
]
with tempfile.TemporaryDirectory() as directory:
    solver.Run(directory, numThreads=2)
    for port in ports:
        port.CalcPort(directory, frequencies_hz)
print(json.dumps([frequencies_hz.tolist(), np.abs(ports[-1].uf_ref / ports[0].uf_inc).tolist()]))
