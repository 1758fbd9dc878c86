"""Peak spatial-average SAR of a voxel model, by the method of IEC/IEEE 62704-1."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.exposure.cubes import (
    AveragingCubes,
    compute_covering_maxima,
    make_cubes,
    run_parallel_ranges,
    sum_centred_cubes,
)
from emsim.exposure.summed_volume_table import build_summed_volume_table, sum_boxes

UNUSED, USED, VALID = 1, 2, 3


@dataclass(frozen=True, eq=False)
class AveragedSar:
    """The result of `average_sar`."""

    values: Floats
    """The averaged SAR of each voxel in W/kg, and 0 in the background."""
    status: Integers
    """For each voxel: 0 is background, 1 has a flush cube, 2 is inside another voxel's cube, 3 has a centred cube."""

    @property
    def peak(self) -> float:
        """The highest averaged SAR in W/kg."""
        return float(self.values.max())

    @property
    def peak_index(self) -> tuple[int, ...]:
        """The index of the voxel that has the highest averaged SAR."""
        return tuple(map(int, np.unravel_index(self.values.argmax(), self.values.shape)))


def average_sar(local_sar_w_kg: ArrayLike, density_kg_m3: ArrayLike, cell_mm: Any, mass_g: float) -> AveragedSar:
    """Return the SAR of each voxel averaged over a cube of `mass_g` of tissue, by IEC/IEEE 62704-1.

        SAR_avg = Σ f·ρ·V·SAR / Σ f·ρ·V

    The sums are over the voxels, where SAR is `local_sar_w_kg`, ρ is `density_kg_m3`, V is the volume in m³ and f is
    the fraction of V inside the cube.

    Args:
        local_sar_w_kg: The SAR of each voxel, as a 3D array.
        density_kg_m3: The density of each voxel. Voxels of density 0 are background.
        cell_mm: One voxel size, or for each axis a size or a list of widths.
        mass_g: The averaging mass, such as 1 or 10.
    """
    sar_w_kg, densities_kg_m3 = np.asarray(local_sar_w_kg), np.asarray(density_kg_m3)
    if sar_w_kg.ndim != 3 or sar_w_kg.shape != densities_kg_m3.shape or not sar_w_kg.size or np.iscomplexobj(sar_w_kg):
        cause = f"must be a real 3D array of the shape of density_kg_m3, {densities_kg_m3.shape}"
        raise InputError("local_sar_w_kg", cause, "Give one real value for each voxel.")
    is_tissue = densities_kg_m3 > 0
    sar_w_kg = np.where(is_tissue, sar_w_kg, 0.0)
    for name, values in (
        ("density_kg_m3", densities_kg_m3),
        ("local_sar_w_kg", sar_w_kg),
        ("mass_g", np.array(mass_g)),
    ):
        if not 0 <= values.min() <= values.max() < np.inf or (name == "mass_g" and not mass_g):
            remedy = "Give finite values >= 0, and mass_g > 0. Background has density 0."
            raise InputError(name, "is negative, NaN, infinite or a mass of 0", remedy)
    widths_mm = _parse_cell_widths(cell_mm, sar_w_kg.shape)
    volumes_mm3 = np.einsum("i,j,k->ijk", *widths_mm, order="C")
    masses_kg = np.ascontiguousarray(densities_kg_m3 * volumes_mm3 * 1e-9)
    lines_mm = [np.concatenate([[0], np.cumsum(axis_widths_mm)]) for axis_widths_mm in widths_mm]
    cubes = make_cubes(lines_mm, masses_kg, volumes_mm3 * is_tissue, np.ascontiguousarray(is_tissue), mass_g / 1e3)
    return _average_over_cubes(cubes, np.ascontiguousarray(sar_w_kg * masses_kg), is_tissue)


def _parse_cell_widths(cell_mm: Any, shape: tuple[int, ...]) -> list[Floats]:
    """Return the cell widths in mm along each axis of an array of `shape`."""
    cause = f"is not a valid cell size for arrays of shape {shape}"
    remedy = "Give one positive size, or for each axis a size or the width of every cell."
    try:
        axis_sizes_mm = cell_mm if np.iterable(cell_mm) else [cell_mm] * 3
        widths_mm = [
            np.broadcast_to(np.asarray(size_mm, float), cell_count)
            for size_mm, cell_count in zip(axis_sizes_mm, shape, strict=True)
        ]
    except (ValueError, TypeError) as error:
        raise InputError("cell_mm", cause, remedy) from error
    if not all(0 < axis_widths_mm.min() <= axis_widths_mm.max() < np.inf for axis_widths_mm in widths_mm):
        raise InputError("cell_mm", cause, remedy)
    return widths_mm


def _average_over_cubes(cubes: AveragingCubes, powers_w: Floats, is_tissue: Any) -> AveragedSar:
    """Return the averaged SAR for the absorbed `powers_w` of each voxel.

    A voxel takes the value of its valid centred cube, or else the maximum over the valid cubes that contain it, or else
    the maximum over its flush cubes.
    """
    table, centred_powers_w = build_summed_volume_table(powers_w), np.zeros(powers_w.shape)
    run_parallel_ranges(
        lambda start, stop: sum_centred_cubes(table, cubes.axes, cubes.centred_sides_mm, start, stop, centred_powers_w),
        len(centred_powers_w),
    )
    has_valid_cube = centred_powers_w > 0
    covering_powers_w = compute_covering_maxima(cubes.axes, cubes.centred_sides_mm, centred_powers_w)
    cube_powers_w = np.where(has_valid_cube, centred_powers_w, covering_powers_w * is_tissue)
    status = np.where(has_valid_cube, VALID, np.where(covering_powers_w > 0, USED, UNUSED) * is_tissue).astype(np.uint8)
    np.maximum.at(
        cube_powers_w,
        tuple(cubes.flush_voxels.T),
        sum_boxes(table, cubes.axes, *map(np.ascontiguousarray, cubes.flush_corners_mm)),
    )
    return AveragedSar(cube_powers_w / cubes.mass_kg, status)
