"""A loss that compares the S of a network's maps with the scans that the network was given."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from emsim.core.constants import MM, Array, Complexes
from emsim.core.errors import InputError
from emsim.datasets.recipes.loading import load_recipe
from emsim.datasets.storage.reader import Dataset
from emsim.imaging.forward.maps import detach_values
from emsim.imaging.forward.model import ForwardModel

_POSITION_TOLERANCE_M = 1e-5
_SCAN_AXES = (-4, -3, -2, -1)


class PhysicsLoss:
    """The mean, over a batch, of |S - s|² / |s - S_empty|². It needs no labels, and torch can differentiate it.

    S is the forward model's result for the maps, s is the scan, and S_empty is the result with the background in the
    grid. The norms cover the channels that were measured. The loss is 1 for an empty grid, and 0 for a perfect fit.

    Args:
        model: The forward model of the scanner, on the grid of the network's maps.
        per_frequency: Whether the maps have a frequency axis before those of the grid.
    """

    def __init__(self, model: ForwardModel, *, per_frequency: bool = False) -> None:
        self.model, self._per_frequency = model, per_frequency

    @classmethod
    def from_dataset(cls, dataset: Dataset, *, per_frequency: bool = False, **options: Any) -> Self:
        """Return the loss for a simulated dataset's scanner, on the grid of its label maps.

        Args:
            dataset: Samples that all have the same antenna positions.
            per_frequency: Whether the maps have a frequency axis before those of the grid.
            options: Further arguments of `ForwardModel`, such as `max_permittivity`.
        """
        axes_mm = [dataset.file[name][:] / MM for name in "xyz" if name in dataset.file]
        if not (dataset.recipe and len(dataset) and min(map(len, axes_mm), default=0) > 1):
            cause = "has no recipe, no samples or no label grid"
            raise InputError(str(dataset.path), cause, "Give PhysicsLoss a ForwardModel of your own.")
        for name, column in dataset.geometry.items():
            if name.endswith("_position_m") and np.ptp(column[:], axis=0).max() > _POSITION_TOLERANCE_M:
                cause = f"has samples that differ in geometry/{name}, so one forward model cannot represent them"
                raise InputError(str(dataset.path), cause, "Select samples with equal positions.")
        defaults: dict[str, Any] = {
            "grid_shape": [len(axis) for axis in axes_mm],
            "voxel_mm": [axis[1] - axis[0] for axis in axes_mm],
            "center_mm": [axis.mean() for axis in axes_mm],
            "remove_tissue": True,
        }
        scene = load_recipe(dataset).draw(int(dataset.sample[0]))[0]
        return cls(ForwardModel(scene, **defaults | options), per_frequency=per_frequency)

    @cached_property
    def _empty_s(self) -> Complexes:
        background = self.model.background_permittivity.reshape(-1, *[1] * len(self.model.grid_shape))
        return self.model.solve(background * np.ones(self.model.grid_shape))

    def __call__(self, permittivity: Any, conductivity_s_m: Any, s: Any, s_empty: Any = None) -> Any:
        """Return the loss, as a scalar of the maps' array type.

        Args:
            permittivity: The predicted relative permittivity, as (..., *grid).
            conductivity_s_m: The predicted conductivity, with the same axes.
            s: The scans, as (..., view, frequency, receiver, transmitter). NaN marks a channel that was not measured.
            s_empty: Scans without the body. If given, the loss compares S - S_empty with s - s_empty, which removes
                most of the model's error in the antennas' own coupling.
        """
        scattered_s = self._read_scans("s", s)
        scattered_s = scattered_s - (self._empty_s if s_empty is None else self._read_scans("s_empty", s_empty))
        is_measured = np.isfinite(scattered_s)
        scattered_s = np.where(is_measured, scattered_s, 0)
        norms = np.sqrt(np.sum(np.abs(scattered_s) ** 2, axis=_SCAN_AXES, keepdims=True))
        if not norms.all():
            raise InputError("s", "has a scan without any scattered signal", "Remove that sample from the batch.")
        predicted_s = self.model(permittivity, conductivity_s_m, per_frequency=self._per_frequency)
        if tuple(predicted_s.shape) != scattered_s.shape:
            cause = f"has the shape {scattered_s.shape}, and the maps give {tuple(predicted_s.shape)}"
            raise InputError("s", cause, "Give one scan for each pair of maps, and check per_frequency.")
        convert = getattr(predicted_s, "new_tensor", np.asarray)
        residuals = (predicted_s - convert(self._empty_s + scattered_s)) * convert(is_measured / norms)
        return (residuals.real**2 + residuals.imag**2).sum() / norms.size

    def _read_scans(self, name: str, values: Any) -> Array:
        scans = np.asarray(detach_values(values))
        if scans.shape[-4:] != self.model.s_shape:
            raise InputError(name, f"has the shape {scans.shape}", f"It must end in {self.model.s_shape}.")
        return scans
