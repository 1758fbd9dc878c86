"""One of the catalogue's patches in openEMS, with the thirds rule. Run by Debian's /usr/bin/python3.

Arguments: a scene file, and the cell at the metal's edges in mm. Prints the frequencies and |S11| as JSON.
"""

import json
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np

vars(np).update(float=float, int=int)  # openEMS 0.0.35 still uses these aliases

from CSXCAD import ContinuousStructure  # noqa: E402
from openEMS import openEMS  # noqa: E402

scene, edge = tomllib.loads(Path(sys.argv[1]).read_text()), float(sys.argv[2])
band, (port,) = scene["frequencies"], scene["ports"]
frequencies = np.linspace(band["start_ghz"], band["stop_ghz"], band["count"]) * 1e9
permittivity, height = scene["materials"]["substrate"]["permittivity"], scene["objects"][0]["max_mm"][2]
sheets = np.array([(item["min_mm"], item["max_mm"]) for item in scene["objects"][2:]], float)
coarse = min(3e11 / frequencies[-1] / permittivity**0.5 / 20, 4 * edge)
margin = 3e11 / frequencies.mean() / 4 + 8 * coarse

# The energy does not always reach the end criterion, so the run is also capped at 60 periods.
solver, structure = openEMS(EndCriteria=1e-4, MaxTime=60 / frequencies.mean()), ContinuousStructure()
solver.SetGaussExcite(frequencies.mean(), frequencies.mean() / 2)
solver.SetBoundaryCond(["PML_8"] * 4 + ["PEC", "PML_8"])
solver.SetCSX(structure)
mesh = structure.GetGrid()
mesh.SetDeltaUnit(1e-3)
for axis, name in enumerate("xy"):
    low, high = sheets[:, 0, axis], sheets[:, 1, axis]
    lines = [*(low + edge / 3), *(low - 2 * edge / 3), *(high - edge / 3), *(high + 2 * edge / 3)]
    lines += [low.min() - margin, high.max() + margin]
    if port["min_mm"][axis] == port["max_mm"][axis]:
        lines = [line for line in lines if abs(line - port["min_mm"][axis]) > 0.7 * edge] + [port["min_mm"][axis]]
    lines = np.sort(lines)
    mesh.AddLine(name, lines[np.diff(lines, prepend=-np.inf) > 0.4 * edge])
mesh.AddLine("z", [*np.linspace(0, height, max(2, round(height / edge)) + 1), height + margin])
mesh.SmoothMeshLines("all", coarse, 1.4)
for axis, name in enumerate("xyz"):  # smoothing moves lines by round-off, and a port that misses its line is lost
    mesh.SetLines(name, np.unique(mesh.GetLines(axis).round(6)))

structure.AddMaterial("substrate", epsilon=permittivity).AddBox([-999, -999, 0], [999, 999, height])
metal = structure.AddMetal("metal")
for low, high in sheets:
    metal.AddBox(low, high, priority=10)
feed = solver.AddLumpedPort(1, 50, port["min_mm"], port["max_mm"], "z", 1.0, priority=5)
with tempfile.TemporaryDirectory() as directory:
    solver.Run(directory, numThreads=2)
    feed.CalcPort(directory, frequencies)
print(json.dumps([frequencies.tolist(), np.abs(feed.uf_ref / feed.uf_inc).tolist()]))
