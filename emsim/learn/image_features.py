"""Images as the input features of a model. They use no label, and no reference scan that a patient cannot provide."""

from math import prod
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from emsim.core.constants import GHZ, MM, Array, Floats
from emsim.core.machine import get_core_count
from emsim.datasets.storage.reader import Dataset
from emsim.imaging.inversion.samples import invert_sample, plan_inversion
from emsim.imaging.parallel import map_rows
from emsim.imaging.radar.grids import MAX_VOXEL_COUNT
from emsim.imaging.radar.samples import RadarImager, RadarOptions, choose_axes

IMAGE_FEATURES = ("image", "inversion")
_MAX_BIN_COUNTS = {2: 32, 3: 16}
"""Along each axis of the features, by the number of imaged dimensions."""
_RADAR_OPTIONS = RadarOptions(is_for_training=True)


class ImageFeatures(BaseEstimator):
    """The default radar image of each sample (`kind` "image"), or its permittivity and conductivity ("inversion").

    The grid is fixed when a model is trained, and is averaged down to at most 32² or 16³ values. A radar image is
    scaled to a maximum of 1, and the logarithm of that maximum is a further feature. The `task` sets the layout.
    """

    def __init__(
        self,
        kind: str,
        task: str,
        shape: tuple[int, ...],
        voxel_mm: float,
        first_centre_mm: tuple[float, ...],
        frequencies_ghz: tuple[float, ...] = (),
    ) -> None:
        self.kind, self.task, self.shape, self.voxel_mm = kind, task, shape, voxel_mm
        self.first_centre_mm, self.frequencies_ghz = first_centre_mm, frequencies_ghz

    @classmethod
    def from_dataset(cls, dataset: Dataset, kind: str, task: str) -> Self:
        """Choose the grid that `emsim image` would use for `dataset`."""
        if kind == "inversion":
            plan = plan_inversion(dataset)
            axes_m, frequencies_ghz = plan.axes_m, tuple((dataset.frequency[plan.frequency_indices] / GHZ).tolist())
        else:
            axes_m, frequencies_ghz = choose_axes(dataset, _RADAR_OPTIONS, None, None), ()
        voxel_mm = round(max(float(np.diff(axis_m[:2]).sum()) for axis_m in axes_m) / MM, 9)
        first_centre_mm = tuple(float(axis_m[0] / MM) for axis_m in axes_m)
        return cls(kind, task, tuple(map(len, axes_m)), voxel_mm, first_centre_mm, frequencies_ghz)

    def get_feature_shape(self) -> tuple[int, ...]:
        is_valid = len(self.shape) == len(self.first_centre_mm) and prod(self.shape) <= MAX_VOXEL_COUNT
        if self.kind not in IMAGE_FEATURES or not is_valid or not self.voxel_mm > 0:
            raise ValueError("the grid of the image features is invalid")
        return self._convert_images(np.ones((1 + (self.kind == "inversion"), *self.shape), np.float32)).shape

    def extract_features(self, dataset: Dataset) -> Array:
        worker_count = get_core_count()
        if self.kind == "inversion":
            size_mm = self.shape[0] * self.voxel_mm
            plan = plan_inversion(
                dataset, image_size_mm=size_mm, voxel_mm=self.voxel_mm, frequencies_ghz=self.frequencies_ghz
            )
            worker_count = worker_count if len(self.shape) == 2 else 1

            def compute_images(row: int) -> Floats:
                maps = invert_sample(dataset, row, plan)
                return np.stack([maps.permittivity, maps.conductivity_s_m])
        else:
            grid = zip(self.first_centre_mm, self.shape, strict=True)
            axes_m = tuple((first_mm + self.voxel_mm * np.arange(count)) * MM for first_mm, count in grid)
            imager = RadarImager(dataset, _RADAR_OPTIONS, axes_m)

            def compute_images(row: int) -> Floats:
                return imager.image_row(row).intensity[None]

        rows = map_rows(lambda row, _: self._convert_images(compute_images(row)), len(dataset), worker_count)
        return np.stack(list(rows))

    def _convert_images(self, images: Floats) -> Array:
        """Convert one sample's (quantity, x, y, ...) to the input of the task's models."""
        images = images.reshape(len(images), *(count for count in images.shape[1:] if count > 1))
        for axis, count in enumerate(images.shape[1:], start=1):
            edges = np.linspace(0, count, min(count, _MAX_BIN_COUNTS[images.ndim - 1]) + 1).round().astype(int)
            sums = np.moveaxis(np.add.reduceat(images, edges[:-1], axis), axis, -1)
            images = np.moveaxis(sums / np.diff(edges).astype(np.float32), -1, axis)
        channels = np.moveaxis(images, 3, 1).reshape(-1, *images.shape[1:3]) if images.ndim == 4 else images
        levels = np.empty(0, np.float32)
        if self.kind == "image":
            maximum = max(channels.max(), np.finfo(np.float32).tiny)
            channels, levels = channels / maximum, np.log([maximum], dtype=np.float32)
        if self.task == "map":
            return np.concatenate([channels, levels[:, None, None] * np.ones_like(channels[:1])])
        if self.task == "values":
            rows = channels.swapaxes(0, 1).reshape(channels.shape[1], -1)
            return np.hstack([rows, np.tile(levels, (len(rows), 1))])
        return np.append(channels, levels)
