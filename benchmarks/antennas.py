"""From command to answer on a dipole and two patches: emsim at each accuracy, and openEMS on a few meshes."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers import EMSIM, run_command

import emsim

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from tests.support.scenes import find_resonance_ghz  # noqa: E402

if __name__ == "__main__":
    for name, edges in (("dipole", (4, 2, 1, 0.5)), ("patch", (3, 2, 1)), ("patch-line-fed", (1.2, 0.8, 0.4))):
        for accuracy in ("draft", "normal", "fine"):
            with tempfile.TemporaryDirectory() as directory:
                process = run_command(
                    [*EMSIM, "simulate", name, "--set", f"accuracy={accuracy}", "-o", "out.h5"], directory
                )
                with emsim.open_dataset(Path(directory, "out.h5")) as dataset:
                    ghz = find_resonance_ghz(dataset.frequency, dataset.s[0, 0, :, 0, 0])
            print(f"{name:15} emsim, {accuracy:8} {ghz:.3f} GHz {process.seconds:6.1f} s", flush=True)
        for edge in edges:
            process = run_command(
                [
                    "/usr/bin/python3",
                    HERE / f"openems_{name.split('-')[0]}.py",
                    HERE.parent / f"antennas/{name}.toml",
                    str(edge),
                ]
            )
            curve = next(line for line in process.output.splitlines() if line.startswith("[["))
            ghz = find_resonance_ghz(*map(np.array, json.loads(curve)))
            print(f"{name:15} openEMS, {edge:3} mm {ghz:.3f} GHz {process.seconds:6.1f} s", flush=True)
