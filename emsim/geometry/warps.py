"""Smooth, invertible random deformations of the part of a voxel model that lies above its base."""

from dataclasses import dataclass, replace
from math import ceil, sqrt

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.geometry.volume import Volume

_WAVE_COUNT = 3
_WAVELENGTH_RANGE = 1.5, 3.0  # relative to the mean size of the model
_RAMP_FRACTION = 0.5  # the part of the height over which the lateral displacement rises from 0
_CHUNK_VOXEL_COUNT = 2**20


@dataclass(frozen=True, eq=False)
class Warp:
    """The map from a point of the warped model to its source, in three steps that are each invertible:

        x₁ = x + w(h) f(y, h),    y₁ = y + w(h) g(x₁, h),    h₁ = h exp(s(x₁, y₁) / H)

    h is the height above the base and H that of the model. f, g and s are sums of random plane waves, and w rises
    smoothly from 0 at the base. Points below the base stay where they are. Lengths are in mm.
    """

    base_mm: float
    height_mm: float
    amplitude_mm: float
    """The amplitude of each wave."""
    waves: Floats
    """For each of f, g and s, and each wave: two wavenumbers in 1/mm and a phase."""

    @staticmethod
    def draw(seed: int, displacement_mm: float, bounds_mm: Floats) -> "Warp":
        """Return a warp of the box `bounds_mm`, in which f, g and s have the root mean square `displacement_mm`."""
        rng, size_mm = np.random.default_rng([seed, 2000]), bounds_mm[1] - bounds_mm[0]
        wavenumbers = 2 * np.pi / (size_mm.mean() * rng.uniform(*_WAVELENGTH_RANGE, (3, _WAVE_COUNT)))
        angles_rad, phases_rad = rng.uniform(0, 2 * np.pi, (2, 3, _WAVE_COUNT))
        waves = np.stack([wavenumbers * np.cos(angles_rad), wavenumbers * np.sin(angles_rad), phases_rad], axis=-1)
        return Warp(float(bounds_mm[0, 2]), float(size_mm[2]), displacement_mm * sqrt(2 / _WAVE_COUNT), waves)

    def _sum_waves(self, step_index: int, first_mm: Floats, second_mm: Floats) -> Floats:
        waves = self.waves[step_index].tolist()
        return np.asarray(
            self.amplitude_mm * sum(np.sin(k * first_mm + q * second_mm + phase) for k, q, phase in waves)
        )

    def _compute_ramp(self, heights_mm: Floats) -> Floats:
        return np.asarray(np.sin(np.pi / 2 * np.clip(heights_mm / (_RAMP_FRACTION * self.height_mm), 0, 1)) ** 2)

    def _stretch(self, x: Floats, y: Floats, heights_mm: Floats, sign: int) -> Floats:
        stretched_mm = heights_mm * np.exp(sign * self._sum_waves(2, x, y) / self.height_mm)
        return np.where(heights_mm > 0, stretched_mm, heights_mm)

    def find_sources(self, x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the points of the source model that move to x, y and z."""
        heights_mm = z - self.base_mm
        ramp = self._compute_ramp(heights_mm)
        x = x + ramp * self._sum_waves(0, y, heights_mm)
        y = y + ramp * self._sum_waves(1, x, heights_mm)
        return x, y, self.base_mm + self._stretch(x, y, heights_mm, 1)

    def move_points(self, points_mm: Floats) -> Floats:
        """Return the warped positions of points, (n, 3), of the source model. It inverts `find_sources`."""
        x, y, z = points_mm.T
        heights_mm = self._stretch(x, y, z - self.base_mm, -1)
        ramp = self._compute_ramp(heights_mm)
        y = y - ramp * self._sum_waves(1, x, heights_mm)
        return np.column_stack([x - ramp * self._sum_waves(0, y, heights_mm), y, self.base_mm + heights_mm])


@dataclass(frozen=True, eq=False)
class WarpedGrid:
    """The voxels of a warped volume, each with the flat index of its nearest source voxel, or -1 if it has none."""

    source_indices: Integers
    origin_mm: Floats

    @staticmethod
    def build(volume: Volume, warp: Warp) -> "WarpedGrid":
        """Return a grid with the voxel size of `volume`, which grows at its bounded faces to hold any displacement."""
        shape, max_displacement_mm = volume.material_indices.shape, _WAVE_COUNT * warp.amplitude_mm
        top_mm = volume.get_bounds()[1, 2] - warp.base_mm
        margins_mm = [max_displacement_mm] * 2 + [top_mm * np.expm1(max_displacement_mm / warp.height_mm)]
        margins = np.array([
            [ceil(margins_mm[axis] / volume.voxel_mm[axis]) * (sign + name not in (*volume.unbounded, "-z"))
             for axis, name in enumerate("xyz")]
            for sign in "-+"
        ])  # fmt: skip
        origin_mm = volume.origin_mm - margins[0] * volume.voxel_mm
        x, y, z = (
            (origin_mm[axis] + volume.voxel_mm[axis] * (np.arange(count) + 0.5)).astype(np.float32)
            for axis, count in enumerate(shape + margins.sum(axis=0))
        )
        min_mm, max_mm = volume.get_extended_bounds()
        source_indices = np.empty((len(x), len(y), len(z)), np.int32)
        step = max(_CHUNK_VOXEL_COUNT // (len(y) * len(z)), 1)
        for start in range(0, len(x), step):
            chunk, is_inside = np.zeros((), np.int32), np.ones((), bool)
            for axis, sources_mm in enumerate(warp.find_sources(x[start : start + step, None, None], y[:, None], z)):
                positions = (sources_mm - float(volume.origin_mm[axis])) / float(volume.voxel_mm[axis])
                chunk = chunk * shape[axis] + positions.clip(0, shape[axis] - 1).astype(np.int32)
                is_inside = is_inside & (float(min_mm[axis]) <= sources_mm) & (sources_mm <= float(max_mm[axis]))
            source_indices[start : start + step] = np.where(is_inside, chunk, -1)
        return WarpedGrid(source_indices, origin_mm)

    def resample(self, volume: Volume, fill_value: int) -> Volume:
        """Return the warped `volume`, with `fill_value` in the voxels that have no source."""
        values = np.append(volume.material_indices, np.array(fill_value, volume.material_indices.dtype))
        return replace(volume, material_indices=values[self.source_indices], origin_mm=self.origin_mm)
