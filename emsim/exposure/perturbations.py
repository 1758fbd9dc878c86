"""The perturbed layouts of an uncertainty budget. Each keeps the grid, so that its change contains no mesh error."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from emsim.core.constants import AXES, LIGHT_SPEED, MM, Floats
from emsim.exposure.tissue import TissueMesh
from emsim.fdtd.grid import UNIT_STEPS, Grid
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.propagation import PropagationMedia, get_centre_frequency_hz
from emsim.geometry.translation import translate_geometry
from emsim.materials.model import Material
from emsim.scene.layout import Layout
from emsim.scene.parts import Symmetry

_GROWTH_RATIO, _CELLS_PER_WAVELENGTH = 1.4, 8  # of the cells that extend the domain
_PEAK_RADIUS_MM = 10  # the side of a 1 g cube


def scale_tissue(layout: Layout, factor: float) -> Layout:
    """Return `layout` with both the permittivity and the conductivity of all tissue multiplied by `factor`."""

    def scale_material(material: Material) -> Material:
        return material.replace(
            permittivity_scale=factor * (material.permittivity_scale or 1),
            conductivity_scale=factor * (1 if material.conductivity_scale is None else material.conductivity_scale),
        ).prepare_for_solver()

    materials = {name: scale_material(item) if item.tissue else item for name, item in layout.materials.items()}
    return replace(layout, materials=materials)


def raise_tissue_permittivity(layout: Layout, factor: float) -> Layout:
    """Return `layout` with the real permittivity of all tissue multiplied by `factor` at the centre of the band.

    The same amount is added at every frequency, because a factor on the real part alone would not be causal.
    """

    def raise_permittivity(material: Material) -> Material:
        centre_value = complex(material.compute_permittivity(get_centre_frequency_hz(layout.frequencies_hz))).real
        increment = (factor - 1) * centre_value / (material.permittivity_scale or 1)
        if table := material.table:
            return material.replace(table=table.replace(permittivity=[item + increment for item in table.permittivity]))
        assert material.permittivity
        permittivity = material.permittivity + increment
        return material.replace(
            permittivity=permittivity, loss_tangent=material.loss_tangent * material.permittivity / permittivity
        )

    materials = {name: raise_permittivity(item) if item.tissue else item for name, item in layout.materials.items()}
    return replace(layout, materials=materials)


@dataclass(frozen=True)
class TissueShift:
    """A translation of the tissue by one cell, away from the side on which it absorbs most."""

    axis: int
    offset_mm: float
    normal_fraction: float
    """The component of the surface's unit normal along `axis`, in magnitude."""

    @staticmethod
    def from_absorption(mesh: TissueMesh, powers_w: Floats, peak_mm: Floats) -> "TissueShift | None":
        """Return the shift at the surface nearest to `peak_mm`, or None if no shift changes the exposure.

        That is so if only the background is tissue, or if a plane wave illuminates nothing but tissue.
        """
        layout, (cells, areas_mm2, *_) = mesh.layout, mesh.surface
        has_tissue, is_exposed = layout.compute_tissue_body_mask(), areas_mm2.any(axis=1)
        if not any(has_tissue) or not is_exposed.any() or (all(has_tissue) and not (layout.ports or layout.loads)):
            return None
        cells, areas_mm2 = cells[is_exposed], areas_mm2[is_exposed]
        distances_mm = np.linalg.norm(mesh.compute_cell_centres(cells) - peak_mm, axis=1)
        weights = powers_w[*cells.T] / mesh.cell_volumes_mm3[*cells.T] + np.finfo(float).tiny
        weights *= distances_mm < distances_mm.min() + _PEAK_RADIUS_MM
        normal = weights / weights.max() @ areas_mm2
        if not normal.any():  # opposite surfaces cancel
            normal = areas_mm2[weights.argmax()]
        axis = int(np.abs(normal).argmax())
        surface_cell = cells[np.argmax(weights * (areas_mm2[:, axis] * normal[axis] > 0)), axis]
        width_mm = float(np.diff(mesh.lines_mm[axis])[surface_cell])
        return TissueShift(axis, -np.sign(normal[axis]) * width_mm, float(abs(normal[axis]) / np.linalg.norm(normal)))

    @property
    def normal_distance_mm(self) -> float:
        return abs(self.offset_mm) * self.normal_fraction

    def translate_tissue(self, layout: Layout) -> Layout:
        """Return `layout` with its tissue shifted, and without a symmetry plane that the shift breaks."""
        tissue_bodies = set(compress(layout.bodies, layout.compute_tissue_body_mask()))
        bodies = tuple(
            replace(body, geometry=translate_geometry(body.geometry, self.offset_mm * UNIT_STEPS[self.axis]))
            if body in tissue_bodies
            else body
            for body in layout.bodies
        )
        walls = {AXES[axis]: wall for axis, wall in layout.symmetry.get_walls_by_axis().items() if axis != self.axis}
        return replace(layout, bodies=bodies, symmetry=Symmetry(**walls))


def extend_domain(layout: Layout, grid: Grid) -> Grid:
    """Return `grid` with each absorbing boundary moved out by a quarter of the shortest wavelength at that boundary.

    The wavelength is that at the centre of the band. The cells inside the original boundaries are unchanged.
    """
    interior_mm, frequencies_hz = grid.get_interior_bounds(), layout.frequencies_hz
    refractive_indices = PropagationMedia.from_layout(layout).compute_boundary_index_range(interior_mm)[1]
    distances_mm = LIGHT_SPEED / MM / get_centre_frequency_hz(frequencies_hz) / refractive_indices / 4
    max_widths_mm = LIGHT_SPEED / MM / frequencies_hz[-1] / refractive_indices / _CELLS_PER_WAVELENGTH
    mesh_lines = {}
    for axis, lines in enumerate(grid.lines):
        lines = lines[(interior_mm[0, axis] <= lines) & (lines <= interior_mm[1, axis])]
        offsets_mm = []
        for side, width_mm in enumerate(np.diff(lines)[[0, -1]].tolist()):
            widths_mm: list[float] = []
            while grid.absorber_cell_counts[side, axis] and sum(widths_mm) < distances_mm[side, axis]:
                widths_mm.append(width_mm := max(width_mm, min(_GROWTH_RATIO * width_mm, max_widths_mm[side, axis])))
            offsets_mm.append(np.cumsum(widths_mm))
        mesh_lines[f"{AXES[axis]}_mm"] = [*(lines[0] - offsets_mm[0][::-1]), *lines, *(lines[-1] + offsets_mm[1])]
    return make_grid(replace(layout, mesh=layout.mesh.replace(**mesh_lines)))
