"""A stepper in which each of a set of edges is driven by its own current waveform, and is recorded."""

from dataclasses import replace

import numpy as np

from emsim.core.constants import Array, Floats, Integers
from emsim.fdtd.coefficients import make_constants
from emsim.fdtd.model import Model
from emsim.fdtd.subgrid.stepper import open_model_stepper


class EdgeDriver:
    """Drives `edges`, which must be in the order of their flat field indices. A unit signal is J = -1 A/m²."""

    def __init__(self, model: Model, edges: Integers, threads: int) -> None:
        constants, gains, _ = make_constants(replace(model, sources=[(edges, np.ones(len(edges)))], receivers=[]))
        probe_indices = constants.probe_field_indices.searchsorted(model.reduced_grid.get_field_indices(edges)[0])
        constants.signal_columns[probe_indices] = np.arange(len(edges))
        self.stepper, self._gains = open_model_stepper(model, constants, threads), gains[0]
        has_other_probes = len(probe_indices) < len(constants.probe_field_indices)
        self._probe_indices = self.stepper.to_device(probe_indices) if has_other_probes else slice(len(probe_indices))

    def reset_state(self) -> None:
        self.stepper.reset_state(self._gains)

    def advance_time_block(self, signals: Floats) -> Array:
        """Advance one step for each row of `signals` (step, edge). Return E as (step, edge), on the device."""
        return self.stepper.advance_time_block(signals)[:, self._probe_indices]
