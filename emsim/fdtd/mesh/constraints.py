"""The type that the rules of mesh generation share."""

from emsim.core.constants import Floats

CellSizeConstraint = tuple[Floats, Floats | float, str]
"""Bounds in mm, the largest cell size in them (for all axes or for each), and the name of the feature."""

MIN_CELLS_PER_WAVELENGTH = 4
"""A mesh with fewer cells per wavelength in any dielectric is rejected."""

MIN_CELL_FRACTION = 1 / 200
"""The smallest cell for a detail of an outline, as a fraction of the conductor's size. A gap or strip may need less.

Rims within a quarter of a cell share a line, so this moves a rim by at most 1/800 of the conductor's size.
"""
