"""Heated bodies with exact temperatures, on meshes that need no field solve."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import MM, Floats
from emsim.exposure.tissue import TissueMesh
from emsim.fdtd.grid import Grid
from emsim.geometry.base import Geometry, compute_midpoints
from emsim.geometry.shapes import Sphere
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.scene.layout import Body, Layout, MixtureTable
from emsim.thermal.model import HeatModel
from emsim.verification import exact


def create_tissue(conductivity_w_mk: float, perfusion_w_m3k: float, capacity_j_m3k: float = 3.6e6) -> Material:
    return Material(
        permittivity=40, tissue=True, density_kg_m3=1000, thermal_conductivity_w_mk=conductivity_w_mk,
        heat_capacity_j_kgk=capacity_j_m3k / 1000, perfusion_w_m3k=perfusion_w_m3k,
    )  # fmt: skip


def build_tissue_mesh(bodies: Sequence[tuple[Geometry, Material]], lines_mm: Sequence[Floats]) -> TissueMesh:
    """Return the mesh of `bodies` in air. Body i has the material index i + 1. The outermost cells absorb."""
    materials = {f"material-{index}": material for index, (_, material) in enumerate(bodies)}
    layout = Layout(
        np.array([1e9]),
        {"air": BUILT_IN_MATERIALS["air"], **materials},
        "air",
        tuple(
            Body(name, geometry, MixtureTable.from_material(name))
            for name, (geometry, _) in zip(materials, bodies, strict=True)
        ),
    )
    return TissueMesh(layout, Grid(tuple(lines_mm), np.ones((2, 3), int)))


@dataclass(frozen=True)
class HeatedSphere:
    """Concentric shells with uniform sources, cooled by convection. The centre is off the mesh lines."""

    shells: tuple[exact.HeatedShell, ...]
    heat_transfer_w_m2k: float
    center_mm: tuple[float, float, float]

    @staticmethod
    def draw(seed: int, shell_count: int = 1) -> "HeatedSphere":
        """Return a sphere with a radius of 14-18 mm, and properties in the range of soft tissues."""
        rng = np.random.default_rng(seed)
        radii_m = rng.uniform(14, 18) * MM * np.linspace(0.4, 1, shell_count + 1)[1:]
        shells = tuple(
            exact.HeatedShell(radius_m, *rng.uniform([0.2, 1500, 2e3], [0.55, 10000, 2e4])) for radius_m in radii_m
        )
        heat_transfer_w_m2k, (x, y, z) = float(np.exp(rng.uniform(np.log(5), np.log(50)))), rng.uniform(-1, 1, 3)
        return HeatedSphere(shells, heat_transfer_w_m2k, (x, y, z))

    def measure_errors(self, cell_mm: float) -> tuple[float, float]:
        """Return the relative error of the peak rise, and the RMS error of the cells over the peak rise.

        The mesh is graded: its widths vary by ± 20 % around `cell_mm`.
        """
        half_count = int(np.ceil(20 / cell_mm)) + 5
        uniform_mm = np.arange(-half_count, half_count + 1) * cell_mm
        lines_mm = [uniform_mm + 1.6 * np.sin(uniform_mm / 8 + axis) for axis in range(3)]
        bodies: list[tuple[Geometry, Material]] = [
            (
                Sphere(material="tissue", center_mm=self.center_mm, radius_mm=shell.outer_radius_m / MM),
                create_tissue(shell.conductivity_w_mk, shell.perfusion_w_m3k.real),
            )
            for shell in reversed(self.shells)
        ]
        mesh = build_tissue_mesh(bodies, lines_mm)
        sources_w_m3 = np.array([0, *(shell.source_w_m3 for shell in reversed(self.shells))])
        rise = HeatModel(mesh, self.heat_transfer_w_m2k).solve_steady(mesh.integrate_over_cells(sources_w_m3) * MM**3)
        is_full = mesh.volumes_mm3 > 0.999 * mesh.cell_volumes_mm3
        x, y, z = np.ix_(
            *(compute_midpoints(lines) - c for lines, c in zip(mesh.lines_mm, self.center_mm, strict=True))
        )
        expected_c = self._compute_rises(np.sqrt(x**2 + y**2 + z**2)[is_full] * MM)
        peak_c = self._compute_rises(np.linspace(1e-6, self.shells[-1].outer_radius_m, 2000)).max()
        rms_error_c = np.sqrt(np.mean((rise.cell_rises_c[is_full] - expected_c) ** 2))
        return float(rise.peak_c / peak_c - 1), float(rms_error_c / peak_c)

    def _compute_rises(self, radii_m: Floats) -> Floats:
        return exact.compute_sphere_rise(radii_m, self.shells, self.heat_transfer_w_m2k)
