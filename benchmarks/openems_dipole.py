"""The catalogue's wire dipole in openEMS. Run by Debian's /usr/bin/python3.

Arguments: a scene file, and the cell at the gap and tips in mm. Prints the frequencies and |S11| as JSON. openEMS
has no thin wire, so the cells across the wire are those in which a mesh line acts as having its radius.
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

scene, fine = tomllib.loads(Path(sys.argv[1]).read_text()), float(sys.argv[2])
band, arm = scene["frequencies"], scene["objects"][0]
frequencies = np.linspace(band["start_ghz"], band["stop_ghz"], band["count"]) * 1e9
gap, tip, across = arm["start_mm"][2], arm["end_mm"][2], arm["radius_mm"] / 0.2
coarse = 3e11 / frequencies[-1] / 20
margin = 3e11 / frequencies.mean() / 4 + 8 * coarse

solver, structure = openEMS(EndCriteria=1e-4, MaxTime=60 / frequencies.mean()), ContinuousStructure()
solver.SetGaussExcite(frequencies.mean(), frequencies.mean() / 2)
solver.SetBoundaryCond(["PML_8"] * 6)
solver.SetCSX(structure)
mesh = structure.GetGrid()
mesh.SetDeltaUnit(1e-3)
for name in "xy":
    mesh.AddLine(name, [-margin, -across, 0, across, margin])
half = np.array([gap, gap + fine, tip - fine, tip, tip + fine, tip + margin])
mesh.AddLine("z", [*-half, *half])
mesh.SmoothMeshLines("all", coarse, 1.4)
for axis, name in enumerate("xyz"):
    mesh.SetLines(name, np.unique(mesh.GetLines(axis).round(6)))

metal = structure.AddMetal("metal")
for sign in (-1, 1):
    metal.AddBox([0, 0, sign * gap], [0, 0, sign * tip], priority=10)
feed = solver.AddLumpedPort(1, 50, [0, 0, -gap], [0, 0, gap], "z", 1.0, priority=5)
with tempfile.TemporaryDirectory() as directory:
    solver.Run(directory, numThreads=2)
    feed.CalcPort(directory, frequencies)
print(json.dumps([frequencies.tolist(), np.abs(feed.uf_ref / feed.uf_inc).tolist()]))
