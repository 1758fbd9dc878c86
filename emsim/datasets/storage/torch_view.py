"""The PyTorch interface of a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from emsim.core.constants import Complexes, Floats, Integers
from emsim.core.errors import InputError
from emsim.scanners.instrument import SOLVED_KEYS, Instrument
from emsim.scene.toml_files import validate_tables


@dataclass(frozen=True, eq=False)
class Resampling:
    """Draws the noise and drift of each sample from the seed, the sample's index and the epoch."""

    instrument: Instrument
    seed: int
    samples: Integers
    frequency_hz: Floats

    @classmethod
    def create(cls, measurement: Any, seed: int, samples: Integers, frequency_hz: Floats) -> Self:
        table = dict(measurement) if isinstance(measurement, Mapping | Instrument) else measurement
        instrument = validate_tables(Instrument, table)
        for key in SOLVED_KEYS:
            if getattr(instrument, key):
                cause = "needs a new solve, so it cannot be drawn at each epoch"
                raise InputError(f"measurement.{key}", cause, "Give it in the recipe, whose draws are kept.")
        return cls(instrument, seed, samples, frequency_hz)

    def apply_errors(self, s: Complexes, rows: Sequence[int], epoch: int) -> Complexes:
        return np.stack(
            [
                self.instrument.apply_drift_and_noise(scan, self.seed, int(self.samples[row]), self.frequency_hz, epoch)
                for scan, row in zip(s, rows, strict=True)
            ]
        )


class TorchView(torch.utils.data.Dataset):  # type: ignore[misc]
    """Each item is a dict of tensors by array name. Text values remain strings."""

    def __init__(self, columns: Mapping[str, Any], length: int, resampling: Resampling | None = None) -> None:
        """Indexing a value of `columns` with a list of rows must return a NumPy array."""
        self._columns, self._length, self._resampling = columns, length, resampling
        # In shared memory, the epoch also reaches the persistent workers of a DataLoader.
        self._epoch = torch.zeros((), dtype=torch.int64)
        if resampling:
            self._epoch.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Select the draw of the noise and drift. Call it before each pass over the data."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the items of one batch. DataLoader calls this method once per batch."""
        batches = [column[list(indices)] for column in self._columns.values()]
        if self._resampling:
            s_index = list(self._columns).index("s")
            batches[s_index] = self._resampling.apply_errors(batches[s_index], indices, int(self._epoch))
        items = [batch.tolist() if batch.dtype.kind == "O" else torch.from_numpy(batch).unbind() for batch in batches]
        return [dict(zip(self._columns, item, strict=True)) for item in zip(*items, strict=True)]
