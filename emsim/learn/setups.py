"""The measurement set-up of a dataset. A model accepts only data with the set-up of its training data."""

from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from emsim.core.constants import GHZ, MM, Array, Floats
from emsim.core.errors import InputError
from emsim.datasets.storage.input_names import transform_paths
from emsim.datasets.storage.reader import Dataset
from emsim.imaging.setups import read_antenna_positions

_GEOMETRY_TOLERANCE = 1e-4
"""In metres for a position. It also exceeds the rounding error of a unit vector or an impedance."""
_POSITION_NAMES = ("port_position_m", "receiver_position_m", "transmitter_position_m")


def _normalise_quantity(quantity: str) -> str:
    """Map imported "measured S-parameters" and simulated "port S-parameters" to the same quantity."""
    return "S-parameters" if quantity.endswith("S-parameters") else quantity


@dataclass
class Setup:
    frequency_hz: Floats
    quantity: str
    measured_mask: Array
    """True for the finite elements of one sample's `s`."""
    geometry: dict[str, Array]
    """The minimum and maximum of each geometry array over the samples."""
    hardware: dict[str, object]
    """The recipe's background and antenna design. It is empty for a dataset without a recipe."""

    def __post_init__(self) -> None:
        # An input's directory can identify a user, and is not part of the set-up. emsim 0.1 stored absolute paths.
        self.hardware = transform_paths(self.hardware, lambda path: PurePath(path).name)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "Setup":
        geometry = {name: column[:] for name, column in dataset.geometry.items() if name != "channels"}
        recipe = dataset.recipe
        hardware = {"antenna": recipe.get("array", {}).get("antenna"), "background": recipe.get("background", "air")}
        hardware["background material"] = recipe.get("materials", {}).get(str(hardware["background"]))
        return cls(
            dataset.frequency,
            str(dataset.attributes["quantity"]),
            np.isfinite(dataset.s[0]),
            {name: np.stack([values.min(axis=0), values.max(axis=0)]) for name, values in geometry.items()},
            hardware if recipe else {},
        )

    def require_compatible_dataset(self, dataset: Dataset) -> None:
        if cause := self._describe_difference(Setup.from_dataset(dataset)):
            remedy = "Use data with the model's set-up, or train a model on this dataset."
            raise InputError(str(dataset.path), cause, remedy)

    def can_compare_positions(self, dataset: Dataset) -> bool:
        """Return whether this set-up and `dataset` both record antenna positions. Touchstone files do not."""
        return any(name in self.geometry and name in dataset.geometry for name in _POSITION_NAMES)

    def _describe_band(self) -> str:
        return f"{len(self.frequency_hz)} over {self.frequency_hz[0] / GHZ:g}-{self.frequency_hz[-1] / GHZ:g} GHz"

    def _describe_difference(self, actual: "Setup") -> str:
        expected_hz, actual_hz = self.frequency_hz, actual.frequency_hz
        if expected_hz.shape != actual_hz.shape or not np.allclose(expected_hz, actual_hz, rtol=1e-6, atol=0):
            return f"has other frequencies ({actual._describe_band()}) than the model ({self._describe_band()})"
        expected_mask, actual_mask = self.measured_mask, actual.measured_mask
        if not np.array_equal(expected_mask, actual_mask):
            return f"has other views or channels, {actual_mask.shape}, than the model, {expected_mask.shape}"
        if _normalise_quantity(self.quantity) != _normalise_quantity(actual.quantity):
            return f"contains {actual.quantity}, but the model requires {self.quantity}"
        for name in sorted(self.geometry.keys() & actual.geometry.keys()):
            (training_min, training_max), (actual_min, actual_max) = self.geometry[name], actual.geometry[name]
            # If the antennas conform to the skin, a new breast can move them slightly beyond the training range.
            tolerance = _GEOMETRY_TOLERANCE + (training_max - training_min) / 2
            if training_min.shape != actual_min.shape:
                shapes = f"shape {actual_min.shape}, expected {training_min.shape}"
                return f"has another geometry/{name} than the model: {shapes}"
            distances = np.maximum(training_min - actual_min, actual_max - training_max)
            if np.any(distances > tolerance):
                detail = f": a coordinate differs by {distances.max() / MM:.3g} mm" if name in _POSITION_NAMES else ""
                return f"has another geometry/{name} than the model{detail}"
        for name in sorted(self.hardware.keys() & actual.hardware.keys()):
            if self.hardware[name] != actual.hardware[name]:
                return f"has another {name} than the model"
        return ""


def read_map_axes_mm(dataset: Dataset) -> tuple[Floats, Floats]:
    return dataset.file["x"][:] / MM, dataset.file["y"][:] / MM


def require_uniform_ring(dataset: Dataset) -> None:
    x, y = read_map_axes_mm(dataset)
    ring_mm = read_antenna_positions(dataset)[0][0] / MM
    expected_positions_mm = np.linalg.norm(ring_mm[0]) * np.exp(2j * np.pi * np.arange(len(ring_mm)) / len(ring_mm))
    is_uniform = all(
        name in dataset.geometry
        and dataset.geometry[name].shape[1:] == (1, len(ring_mm), 2)
        and np.allclose(dataset.geometry[name][:] @ [1, 1j] / MM, expected_positions_mm, atol=0.01)
        for name in _POSITION_NAMES[1:]
    )
    if not is_uniform or x.shape != y.shape or not np.allclose([x, -x[::-1]], y):
        cause = "has no uniform 2D ring of probes that starts on +x and is centred on a square map"
        raise InputError(str(dataset.path), cause, "Use the model unet.")
