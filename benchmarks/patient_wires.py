"""How far S21 between two wire dipoles beside a patient's breast is from that on a mesh that is 2.7 times finer.

The band ends at 1.5 GHz, so that the finest mesh has about 40 million cells.
"""

import argparse
from pathlib import Path

import numpy as np

import emsim
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.solver.scattering import FdtdSolver
from emsim.scene.solution import ignore_progress
from emsim.simulation.expansion import expand_scene
from emsim.verification.cases import compute_relative_error

SETTINGS = {"array.count": 2, "frequencies": {"start_ghz": 0.9, "stop_ghz": 1.5, "count": 7}}


def solve_first_column(phantom_path, refinement, results_directory):
    """Return S as (frequency, receiver) for the first antenna. It is solved only if it has not been stored."""
    result_path = results_directory / f"refinement-{refinement:g}.npy"
    if not result_path.exists():
        settings = SETTINGS | {"phantom.path": phantom_path, "mesh.refinement": refinement}
        scene = emsim.load_scene("lisbon-3d", settings, sample=0)
        with FdtdSolver(discretise_layout(expand_scene(scene, "cpu").layout), 1) as solver:
            np.save(result_path, solver.excite_source(0, ignore_progress)["s"])
    return np.load(result_path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phantom_path", help="a patient of the Lisbon collection, such as Exam_13")
    parser.add_argument("results_directory", type=Path, help="where an interrupted run resumes from")
    arguments = parser.parse_args()
    arguments.results_directory.mkdir(parents=True, exist_ok=True)
    *columns, finest = (
        solve_first_column(arguments.phantom_path, refinement, arguments.results_directory)
        for refinement in (1, 2, 2.7)
    )
    for refinement, column in zip((1, 2), columns, strict=True):
        s11_error, s21_error = (compute_relative_error(column[:, index], finest[:, index]) for index in (0, 1))
        print(f"Refinement {refinement}: S11 {s11_error:.2%}, S21 {s21_error:.2%}")


if __name__ == "__main__":
    main()
