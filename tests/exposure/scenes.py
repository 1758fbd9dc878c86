"""A very small exposure scene, and options that make an assessment cheaper."""

import emsim

NUMERICAL_BUDGET = {"tissue_tolerance": 0, "position_tolerance_mm": 0}
"""Omits three of the budget's runs, for tests that do not concern them."""
NUMERICAL_BUDGET_OPTIONS = ("--tissue-tolerance", 0, "--position-tolerance-mm", 0)


def create_dipole_scene(*positions_mm, **changes):
    """Return short dipoles along y at each x of `positions_mm`, 8 mm above a block of muscle."""
    design = {"kind": "dipole", "length_mm": 32, "gap_mm": 8}
    tables = {
        "solver": "fdtd",
        "accuracy": "draft",
        "frequencies": {"start_ghz": 0.8, "stop_ghz": 1.2, "count": 5},
        "symmetry": {"y": "electric"},
        "mesh": {"cell_mm": 4.8, "margin_mm": 12, "absorber_cells": 4},
        "objects": [{"shape": "box", "material": "muscle", "min_mm": [-32, -24, -24], "max_mm": [32, 24, 0]}],
        "antennas": [{"design": design, "center_mm": [x_mm, 0, 8]} for x_mm in positions_mm],
    }
    return emsim.Scene(**tables | changes)
