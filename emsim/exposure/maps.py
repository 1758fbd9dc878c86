"""Local SAR on the solver's cells, and the absorbed power of each tissue."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.exposure.standards.verdict import ExposureMetric
from emsim.materials.tissues import Tissue

if TYPE_CHECKING:  # they import the solver
    from emsim.exposure.tissue import TissueMesh
    from emsim.exposure.tissue_fields import TissueFields


@dataclass(frozen=True, eq=False)
class SarMap:
    """Local SAR on the solver's cells at the given power, for the case and frequency of the highest 1 g SAR."""

    lines_mm: list[Floats]
    local_w_kg: Floats
    density_kg_m3: Floats
    tissue_classes: Integers
    metric: ExposureMetric
    tissue_statistics: dict[str, dict[str, float]]
    is_open_side: Mask
    """(side, axis): True where the tissue continues through the boundary of the domain."""


def compute_cell_powers(tissue_fields: "TissueFields", metric: ExposureMetric) -> Floats:
    """Return the power in W that each cell's tissue absorbs, for the frequency and amplitudes of `metric`."""
    absorption = tissue_fields.compute_snapshot(metric.frequency_hz).absorption
    return absorption.combine_fields(np.array(metric.amplitudes)[:, None]).powers_w


def compute_sar_map(mesh: "TissueMesh", powers_w: Floats, metric: ExposureMetric) -> SarMap:
    """Return the local SAR of the cells' absorbed `powers_w`, whose peak over 1 g is `metric`.

    A cell's SAR in W/kg is the power absorbed in its tissue divided by the mass of that tissue. The tissues in a cell
    share that power in proportion to their conductivities at the frequency of `metric`.
    """
    layout = mesh.layout
    local_w_kg = np.divide(powers_w, mesh.masses_kg, out=np.zeros(mesh.shape), where=mesh.is_tissue)
    loss_factors = mesh.compute_loss_factors(metric.frequency_hz)[1]
    conductances = mesh.integrate_over_cells(loss_factors)
    squared_fields = np.divide(powers_w, conductances, out=np.zeros(mesh.shape), where=conductances > 0)
    material_powers_w = loss_factors * (mesh.material_volumes_mm3.T @ squared_fields.ravel())
    material_masses_kg = mesh.densities_kg_m3 * 1e-9 * (mesh.material_volumes_mm3.T @ np.ones(local_w_kg.size))
    part_names, tissue_statistics = np.array(layout.list_part_names()), {}
    tissue_classes, max_volumes_mm3 = np.zeros(mesh.shape, np.uint8), np.zeros(mesh.shape)
    for part_name in dict.fromkeys(part_names[material_masses_kg > 0]):
        is_in_part = part_names == part_name
        volumes_mm3 = mesh.integrate_over_cells(is_in_part & (material_masses_kg > 0))
        tissue_classes[volumes_mm3 > max_volumes_mm3] = layout.tissue_classes[is_in_part][0] or Tissue.OTHER
        max_volumes_mm3 = np.maximum(max_volumes_mm3, volumes_mm3)
        mean_w_kg = float(material_powers_w[is_in_part].sum() / material_masses_kg[is_in_part].sum())
        # A tissue that fills under a quarter of every cell has its mean SAR as its peak.
        tissue_statistics[str(part_name)] = {
            "mass_g": float(1e3 * material_masses_kg[is_in_part].sum()),
            "absorbed_w": float(material_powers_w[is_in_part].sum()),
            "mean_w_kg": mean_w_kg,
            "peak_local_w_kg": float(local_w_kg[volumes_mm3 > mesh.cell_volumes_mm3 / 4].max(initial=mean_w_kg)),
        }
    density_kg_m3 = (1e9 * mesh.masses_kg / mesh.cell_volumes_mm3).astype(np.float32)
    return SarMap(
        mesh.lines_mm,
        local_w_kg.astype(np.float32),
        density_kg_m3,
        tissue_classes * mesh.is_tissue,
        metric,
        tissue_statistics,
        mesh.is_open_side,
    )
