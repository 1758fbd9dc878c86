"""The arrays of one result that its plots need, from a `Result`, a stored sample or a Touchstone network."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from emsim.core.constants import MM, Array, Complexes, Floats
from emsim.core.errors import EmsimError, InputError
from emsim.datasets.recipes.loading import load_scene
from emsim.datasets.storage.currents import read_currents
from emsim.datasets.storage.reader import Dataset, read_physical_scales
from emsim.scene.layout import Layout
from emsim.scene.solution import SurfaceCurrents
from emsim.simulation.expansion import expand_scene
from emsim.simulation.result import Result


@dataclass(frozen=True, eq=False)
class PlotData:
    """One view of one result. The arrays have the names and axes that they have in a `Result`."""

    title: str
    frequency_hz: Floats
    s: Complexes
    quantity: str
    geometry: Mapping[str, Floats]
    fields: Mapping[str, Array] = field(default_factory=dict)
    field_axes: Mapping[str, Floats] = field(default_factory=dict)
    currents: SurfaceCurrents | None = None
    tissue_map: Array | None = None
    permittivity_map: Array | None = None
    """The permittivity on the label grid, at the first frequency of `labels.property_maps_ghz`."""
    label_axes_m: Mapping[str, Floats] = field(default_factory=dict)
    is_converged: bool = True
    load_layout: Callable[[], Layout] | None = None

    @property
    def is_network(self) -> bool:
        """Whether `s` holds the S-parameters of ports, and not field values."""
        return "S-parameters" in self.quantity

    @cached_property
    def layout(self) -> Layout | None:
        """The bodies, for their outlines. It is None for a measurement, and if the scene's input files are missing."""
        with suppress(EmsimError, OSError):
            return self.load_layout() if self.load_layout else None
        return None

    def get_source_positions_mm(self) -> Floats:
        """Return the position of each port or 2D transmitter, or none if they are unknown."""
        positions_m = self.geometry.get("transmitter_position_m", self.geometry.get("port_position_m"))
        return np.empty((0, 3)) if positions_m is None else positions_m / MM

    @staticmethod
    def from_result(result: Result, view_index: int = 0) -> "PlotData":
        view = result.view(view_index)
        return PlotData(
            title=result.scene.description,
            is_converged=bool(result.quality["converged"]),
            frequency_hz=view.frequency_hz,
            s=view.s,
            quantity=view.quantity,
            geometry=view.geometry,
            fields=view.fields,
            field_axes=view.field_axes,
            currents=view.currents,
            tissue_map=view.labels.get("tissue"),
            permittivity_map=_get_first_map(view.labels.get("permittivity"), view.label_axes_m),
            label_axes_m=view.label_axes_m,
            load_layout=lambda: expand_scene(result.scene).views[view_index],
        )

    @staticmethod
    def from_dataset(dataset: Dataset, sample_index: int | None = None, view_index: int = 0) -> "PlotData":
        """Read the sample `sample_index`, or by default the first sample that has a tumour."""
        if not len(dataset):
            raise InputError(str(dataset.path), "has no sample to draw", "Select or generate at least one.")
        if not 0 <= view_index < (view_count := dataset.s.shape[1]):
            raise InputError("view", f"cannot be {view_index}", f"Choose from 0 to {view_count - 1}.")
        if sample_index is not None:
            row = dataset.find_row(sample_index)
        else:
            row = int(np.argmax(dataset.labels["tumour_present"][:])) if "tumour_present" in dataset.labels else 0
        sample, scales = int(dataset.sample[row]), read_physical_scales(dataset.file)
        label_axes_m = {name: scales[name] for name in "xyz" if name in scales}
        permittivity = dataset.labels.get("permittivity")
        is_single_result = len(dataset.file["sample"]) == 1
        title = dataset.recipe.get("description", "") if is_single_result else f"Sample {sample} ({dataset.split[row]})"
        return PlotData(
            title=title,
            is_converged="converged" not in dataset.quality or bool(dataset.quality["converged"][row]),
            frequency_hz=dataset.frequency,
            s=dataset.s[row, view_index],
            quantity=dataset.attributes["quantity"],
            geometry={name: column[row, view_index] for name, column in dataset.geometry.items() if name != "channels"},
            fields={name: column[row, view_index] for name, column in dataset.fields.items()},
            field_axes={name.removeprefix("field_"): scales[name] for name in scales if name.startswith("field_")},
            currents=read_currents(dataset.file),
            tissue_map=dataset.labels["tissue"][row] if "x" in scales and "tissue" in dataset.labels else None,
            permittivity_map=_get_first_map(permittivity[row] if permittivity else None, label_axes_m),
            label_axes_m=label_axes_m,
            load_layout=lambda: expand_scene(load_scene(dataset.path, sample=sample)).views[view_index],
        )

    @staticmethod
    def from_network(network: Any, title: str) -> "PlotData":
        """Read a `skrf.Network`, referred to the real part of its first frequency's port impedances."""
        from emsim.formats.touchstone import renormalise_network

        network, impedances_ohm = network.copy(), network.z0[0].real
        renormalise_network(network, impedances_ohm)
        return PlotData(title, network.f, network.s, "S-parameters", {"reference_impedance_ohm": impedances_ohm})


def _get_first_map(label: Array | None, label_axes_m: Mapping[str, Floats]) -> Array | None:
    """Return a property map at its first frequency, or None for a user's label of the same name and another shape."""
    grid_shape = tuple(map(len, label_axes_m.values()))
    return label[0] if label is not None and grid_shape and np.shape(label)[1:] == grid_shape else None
