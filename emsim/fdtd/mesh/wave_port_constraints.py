"""The cell sizes and the mesh lines that wave ports require."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from emsim.core.constants import Floats
from emsim.fdtd.conductors.conductor import CONTACT_TOLERANCE_MM
from emsim.fdtd.grid import UNIT_STEPS
from emsim.fdtd.mesh.constraints import CellSizeConstraint
from emsim.fdtd.mesh.grading import Anchor
from emsim.fdtd.propagation import PropagationMedia
from emsim.geometry.base import has_overlap, merge_bounds
from emsim.scene.layout import Layout
from emsim.scene.parts import Accuracy
from emsim.scene.ports import WavePort

_UNIFORM_CELL_COUNT = 4  # the layer at which the mode is solved, and the reach of the corrections at a discontinuity
_CELLS_ACROSS_PORT: dict[Accuracy, float] = {"draft": 10, "normal": 24, "fine": 36}
# Along a guide, a wave crosses the cells in the direction of their largest phase error, (kΔ)² / 24 of the phase.
_CELLS_PER_WAVELENGTH: dict[Accuracy, float] = {"draft": 16, "normal": 48, "fine": 72}


def get_wave_port_constraints(layout: Layout) -> Iterator[CellSizeConstraint]:
    """Yield the automatic mesh's constraints, which resolve each mode's profile and its phase between two ports."""
    for name, port in layout.wave_ports.items():
        cell_mm = float(np.ptp(port.get_bounds(), axis=0).max()) / _CELLS_ACROSS_PORT[layout.accuracy]
        yield port.get_bounds(), np.where(UNIT_STEPS[port.normal_axis], np.inf, cell_mm), name
    for (name, port), (other_name, other_port) in combinations(layout.wave_ports.items(), 2):
        if _share_guide(layout, port, other_port):
            bounds_mm = merge_bounds([port.get_bounds(), other_port.get_bounds()])
            yield from _get_guide_constraints(layout, bounds_mm, port.normal_axis, f"{name} and {other_name}")


def _share_guide(layout: Layout, port: WavePort, other_port: WavePort) -> bool:
    """Return whether the ports are parallel, and one conductor touches both."""
    margins_mm = np.array([[-CONTACT_TOLERANCE_MM], [CONTACT_TOLERANCE_MM]])
    return port.normal_axis == other_port.normal_axis and any(
        all(
            has_overlap(body.geometry.get_extended_bounds() + margins_mm, end.get_bounds())
            for end in (port, other_port)
        )
        for body in layout.background_bodies
        if body.is_metal
    )


def _get_guide_constraints(layout: Layout, bounds_mm: Floats, axis: int, name: str) -> Iterator[CellSizeConstraint]:
    media = PropagationMedia.from_layout(layout)
    regions = [(bounds_mm, media.background)]
    regions += [(body.geometry.get_extended_bounds(), body.mixture_table) for body in media.bodies]
    for region_mm, mixtures in regions:
        if has_overlap(region_mm, bounds_mm):
            cell_mm = media.compute_min_wavelength_mm(mixtures) / _CELLS_PER_WAVELENGTH[layout.accuracy]
            yield (
                np.clip(region_mm, *bounds_mm),
                np.where(UNIT_STEPS[axis], cell_mm, np.inf),
                f"the guide between {name}",
            )


def get_uniform_guide_constraints(layout: Layout) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that put several cells between each port and the next end of a body in front of it."""
    all_bounds_mm: Sequence[Floats] = [body.geometry.get_extended_bounds() for body in layout.background_bodies]
    for name, port in layout.wave_ports.items():
        axis, bounds_mm = port.normal_axis, port.get_bounds()
        distances_mm = port.propagation_sign * np.array(
            [
                body_bounds_mm[:, axis] - bounds_mm[0, axis]
                for body_bounds_mm in all_bounds_mm
                if has_overlap(np.delete(body_bounds_mm, axis, 1), np.delete(bounds_mm, axis, 1))
            ]
        )
        if np.isfinite(distance_mm := distances_mm[distances_mm > CONTACT_TOLERANCE_MM].min(initial=np.inf)):
            bounds_mm[1, axis] += port.propagation_sign * distance_mm
            cell_sizes_mm = np.where(UNIT_STEPS[axis], distance_mm / _UNIFORM_CELL_COUNT, np.inf)
            yield np.sort(bounds_mm, axis=0), cell_sizes_mm, f"the guide in front of {name}"


def get_wave_port_anchors(layout: Layout, axis: int) -> Iterator[Anchor]:
    """Yield the plane of each port, which needs a mesh line, and the sides of its rectangle, which do not."""
    for name, port in layout.wave_ports.items():
        yield from (Anchor(position_mm, axis == port.normal_axis, name) for position_mm in port.get_bounds()[:, axis])
