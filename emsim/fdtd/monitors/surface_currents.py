"""The current on the metal, from the magnetic field around its edges.

    I = ∮ H·dl        J = I / w

I is the current in A along a metal edge, and the integral runs around that edge's dual face. This is the solver's own
form of Ampère's law with E = 0, so I conserves charge exactly. The surface current density J in A/m spreads I over the
width w in m: half of each adjacent face of the metal's surface, or else the circumference of a wire. A sheet carries
the sum of the currents on its two sides.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from emsim.core.constants import ETA_0, MM, Complexes, Floats, Integers
from emsim.core.machine import require_memory
from emsim.fdtd.conductors.factors import (
    find_rows,
    get_edge_faces,
    get_face_areas,
    get_face_edges,
    is_in_grid,
    sort_unique_rows,
)
from emsim.fdtd.conductors.metal_surface import find_metal_surface, get_element_bounds
from emsim.fdtd.grid import UNIT_STEPS, Grid
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.field_monitor import FieldMonitor
from emsim.scene.parts import Fields
from emsim.scene.solution import SurfaceCurrents

CURRENT_KEY = "surface_current_a_m"
"""The name of the current density among the results of one excitation."""

_ELEMENT_BYTES, _MAX_DEFAULT_BYTES = 3 * 8, 250e6
_LATTICE_RADIUS_CELLS = np.exp(-np.euler_gamma) / np.sqrt(8)  # of a bare edge, from the square lattice's Green function
_CIRCULATION_SIGNS = np.array([1, -1, -1, 1])  # of the faces of `get_edge_faces`


@dataclass(frozen=True, eq=False)
class _Elements:
    """The faces of the metal's surface and the edges of its wires, outside the absorbing layer."""

    faces: Integers
    wire_edges: Integers
    circumferences_mm: Floats

    @staticmethod
    def from_model(model: Model) -> "_Elements":
        grid = model.grid
        faces, wire_edges = find_metal_surface(model.metal.edges, grid)
        cell_sizes_mm = np.sqrt(grid.get_edge_sizes(wire_edges)[1])
        radii_mm = np.append(_LATTICE_RADIUS_CELLS * cell_sizes_mm, 0)  # the last entry takes the index -1
        for wire in model.metal.wires:
            if wire.is_thin:
                radii_mm[find_rows(wire_edges, wire.edges, grid)] = wire.rod.radius_mm
        return _Elements(faces, wire_edges, 2 * np.pi * radii_mm[:-1])


def build_surface_currents(model: Model, densities_a_m: Complexes | None) -> SurfaceCurrents | None:
    """Add the elements' geometry to the results under `CURRENT_KEY`, stacked over the excitations."""
    if densities_a_m is None:
        return None
    grid, elements = model.grid, _Elements.from_model(model)
    wire_areas_mm2 = grid.get_edge_sizes(elements.wire_edges)[0] * elements.circumferences_mm
    return SurfaceCurrents(
        bounds_m=get_element_bounds(elements.faces, elements.wire_edges, grid) * MM,
        area_m2=np.concatenate([get_face_areas(elements.faces, grid), wire_areas_mm2]) * MM**2,
        density_a_m=densities_a_m,
    )


def register_currents(model: Model, field_spec: Fields, monitor: FieldMonitor) -> Callable[[int], Complexes] | None:
    """Register H around the metal with `monitor`, if there is metal and `field_spec` records its current.

    Return a function from a frequency index to J in A/m, as (element, axis).
    """
    if field_spec.currents is False or (field_spec.sar and not field_spec.currents):
        return None
    elements = _Elements.from_model(model)
    element_count = len(elements.faces) + len(elements.wire_edges)
    result_bytes = _ELEMENT_BYTES * element_count * len(model.sources) * len(field_spec.frequencies_ghz)
    if not element_count or (result_bytes > _MAX_DEFAULT_BYTES and not field_spec.currents):
        return None
    require_memory(2 * result_bytes, "fields.currents", "the surface currents", "Record fewer frequencies.")
    edges, edge_to_element = _build_density_matrix(elements, model.grid)
    faces, face_to_edge = _build_circulation_matrix(edges, model.grid)
    matrix = (edge_to_element @ face_to_edge / ETA_0).astype(np.float32)
    region = monitor.register_positions(faces + np.array([3, 0, 0, 0]))
    return lambda frequency_index: np.asarray(matrix @ region.read_phasors(frequency_index)).reshape(-1, 3)


def _build_density_matrix(elements: _Elements, grid: Grid) -> tuple[Integers, sparse.csr_array]:
    """Return the elements' edges, and the matrix in 1/mm from their currents to each (element, axis) of J."""
    faces, wire_edges = elements.faces, elements.wire_edges
    face_edges = get_face_edges(faces)
    half_widths_mm = get_face_areas(faces, grid) / grid.get_edge_sizes(face_edges.reshape(-1, 4))[0].reshape(4, -1) / 2
    # One term for each side of each face, and one for each wire edge.
    term_edges = np.concatenate([face_edges.reshape(-1, 4), wire_edges])
    element_indices = np.concatenate([np.tile(np.arange(len(faces)), 4), len(faces) + np.arange(len(wire_edges))])
    weights = np.repeat([0.5, 1], [4 * len(faces), len(wire_edges)])
    edges = sort_unique_rows(term_edges, grid)
    edge_indices = find_rows(edges, term_edges, grid)
    widths_mm = np.bincount(edge_indices, np.concatenate([half_widths_mm.ravel(), elements.circumferences_mm]))
    entries = weights / widths_mm[edge_indices], (3 * element_indices + term_edges[:, 0], edge_indices)
    return edges, sparse.csr_array(entries, shape=(3 * (len(faces) + len(wire_edges)), len(edges)))


def _build_circulation_matrix(edges: Integers, grid: Grid) -> tuple[Integers, sparse.csr_array]:
    """Return the faces around `edges`, and the matrix in mm from their H to ∮ H·dl. H is zero behind a metal wall."""
    edge_faces = get_edge_faces(edges)
    side_indices, edge_indices = np.nonzero(is_in_grid(edge_faces, grid))
    term_faces = edge_faces[side_indices, edge_indices]
    lengths_mm = grid.get_dual_sizes(term_faces[:, 1:])[UNIT_STEPS[term_faces[:, 0]] > 0]
    faces = sort_unique_rows(term_faces, grid)
    entries = _CIRCULATION_SIGNS[side_indices] * lengths_mm, (edge_indices, find_rows(faces, term_faces, grid))
    return faces, sparse.csr_array(entries, shape=(len(edges), len(faces)))
