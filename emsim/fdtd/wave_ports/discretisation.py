"""The wave ports of a layout on a grid."""

from collections.abc import Iterable, Sequence

import numpy as np

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.fdtd.conductors.factors import CorrectionFactors, find_rows
from emsim.fdtd.grid import Grid, get_edge_nodes
from emsim.fdtd.sources.ports import PortEdges
from emsim.fdtd.wave_ports.cross_section import CrossSection, find_cross_section
from emsim.fdtd.wave_ports.extension import GuideMedia, compute_wall_factors, extend_guide
from emsim.fdtd.wave_ports.mode_solver import ModeSolver
from emsim.fdtd.wave_ports.sheet import PortSheet, build_sheet
from emsim.scene.layout import Layout


def extend_guides(
    layout: Layout, grid: Grid, guide: GuideMedia, lumped_edges: dict[str, PortEdges]
) -> tuple[list[CrossSection], GuideMedia]:
    """Return the cross-section of each wave port, and the media with each guide uniform up to its port."""
    if layout.plane_wave and layout.changes_terminations:
        cause = "cannot be combined with a wave port or with reactance_ohm"
        raise InputError(
            "plane_wave", cause, "Drive the port instead: by reciprocity, its gain gives what it receives."
        )
    sections = [find_cross_section(name, port, grid, guide.metal.edges) for name, port in layout.wave_ports.items()]
    occupied_edges = {name: element.edges for name, element in lumped_edges.items()}
    for section in sections:
        for name, edges in occupied_edges.items():
            if np.any(find_rows(section.edges, edges, grid) >= 0):
                raise InputError(section.name, f"overlaps {name}", "Move them apart, or make the rectangle smaller.")
        if layout.fields:
            _require_inside_power_box(section)
        occupied_edges[section.name] = section.edges
        guide = extend_guide(section, guide)
    return sections, guide


def _require_inside_power_box(section: CrossSection) -> None:
    """Reject a port that reaches the surface of the power balance, which lies one cell before the absorbing layer."""
    grid, nodes = section.grid, get_edge_nodes(section.edges).reshape(-1, 3)
    distances = np.array([nodes.min(axis=0), grid.shape - nodes.max(axis=0)])
    if np.any((grid.absorber_cell_counts > 0) & (distances <= grid.absorber_cell_counts + 1)):
        cause = "lies within two cells of the absorbing layer, so [fields] cannot balance the power"
        raise InputError(section.name, cause, "Enlarge the domain in [mesh], or remove [fields].")


def build_sheets(
    sections: Sequence[CrossSection], guide: GuideMedia, relaxation_times_s: Floats, band_hz: Floats, step_s: float
) -> dict[str, PortSheet]:
    """Solve the mode of each port, and return its sheet by the port's name."""
    return {
        section.name: build_sheet(
            section, ModeSolver(section, guide, relaxation_times_s, band_hz, step_s), band_hz, step_s
        )
        for section in sections
    }


def add_magnetic_walls(sections: Iterable[CrossSection], guide: GuideMedia) -> tuple[CorrectionFactors, ...]:
    """Return the factors on ε and on 1/μ of `guide`, with a magnetic wall behind each port."""
    electric, magnetic = guide.electric_corrections, guide.conductor_loss.magnetic_corrections
    for section in sections:
        wall_electric, wall_magnetic = compute_wall_factors(section)
        electric = electric.multiply_values(wall_electric, section.grid)
        magnetic = magnetic.multiply_values(wall_magnetic, section.grid)
    return electric, magnetic
