"""How far S, and a tumour's signal, are from those on a finer mesh, for two antennas beside a patient's breast."""

import sys

import numpy as np

import emsim
from emsim.simulation.simulator import Simulator

if __name__ == "__main__":
    settings, simulator, results = {"phantom.path": sys.argv[1], "array.count": 2}, Simulator(), {}
    for name, change in (("finer", {"mesh.refinement": 1.4}), ("normal", {}), ("draft", {"accuracy": "draft"})):
        healthy, diseased = (simulator.simulate(emsim.load_scene("lisbon-3d", settings | change, n)).s for n in (0, 1))
        results[name] = healthy[:, 0, 0], healthy[:, 1, 0], diseased - healthy
        errors = [
            np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results[name], results["finer"], strict=True)
        ]
        if name != "finer":
            print("{}: S11 {:.1%}, S21 {:.1%}, the tumour's signal {:.1%}".format(name, *errors), flush=True)
