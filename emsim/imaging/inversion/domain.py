"""The voxels that an inversion solves for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from emsim.core.constants import Array, Floats, Mask
from emsim.geometry.volume import find_bounding_slices


@dataclass(frozen=True, eq=False)
class Domain:
    """A grid of cubic voxels, of which those in `support` are unknown. The others hold the background."""

    center_mm: Floats
    voxel_mm: float
    support: Mask

    @property
    def axes_mm(self) -> list[Floats]:
        return [
            center_mm + self.voxel_mm * (np.arange(count) - (count - 1) / 2)
            for center_mm, count in zip(self.center_mm, self.support.shape, strict=True)
        ]

    @property
    def width_mm(self) -> float:
        return self.voxel_mm * int(max(self.support.shape))

    @cached_property
    def points_mm(self) -> Floats:
        """The centres of the unknown voxels, as (voxel, axis)."""
        return np.stack(np.meshgrid(*self.axes_mm, indexing="ij"), axis=-1)[self.support]

    def restrict_support(self, is_selected: Mask) -> "Domain":
        """Return the domain with only the unknown voxels for which `is_selected` is true."""
        return replace(self, support=self.scatter_values(is_selected))

    def crop_to_support(self) -> "Domain":
        window = find_bounding_slices(self.support)
        center_mm = np.array([axis_mm[part].mean() for axis_mm, part in zip(self.axes_mm, window, strict=True)])
        return Domain(center_mm, self.voxel_mm, self.support[window])

    def scatter_values(self, values: Array) -> Array:
        """Return `values` (..., voxel) as images (..., *grid) that are zero outside the support."""
        images = np.zeros((*values.shape[:-1], *self.support.shape), values.dtype)
        images[..., self.support] = values
        return images


def build_cube(center_mm: Floats, width_mm: float, voxel_mm: float) -> Domain:
    """Return a square or cube of an even number of voxels that is at least `width_mm` wide."""
    count = 2 * int(np.ceil(width_mm / voxel_mm / 2 - 1e-6))
    return Domain(center_mm, voxel_mm, np.ones((count,) * len(center_mm), bool))


def resample_image(image: Array, source_axes: Sequence[Floats], target_axes: Sequence[Floats]) -> Array:
    """Return `image` on other uniform axes, by linear interpolation. It is zero beyond its own grid."""
    indices = [
        np.round((target - source[0]) / (np.diff(source[:2]).sum() or 1), 6)
        for source, target in zip(source_axes, target_axes, strict=True)
    ]
    return np.asarray(
        ndimage.map_coordinates(image, np.meshgrid(*indices, indexing="ij"), order=1, mode="grid-constant")
    )
