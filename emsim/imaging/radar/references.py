"""The other scans of a dataset that can be subtracted from a sample's scan."""

import re
from collections import defaultdict
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import hankel2

from emsim.core.constants import LIGHT_SPEED, Complexes
from emsim.datasets.storage.reader import Dataset
from emsim.imaging.setups import read_antenna_positions


class ReferenceScans:
    """Each method returns S (view, frequency, receiver, transmitter) for a row of `dataset`, or None if it has none.

    A reference may lie in any row of the file, also where `dataset` is a selection of them.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.whole_dataset = dataset, Dataset(dataset.path)
        self._whole_rows = np.searchsorted(self.whole_dataset.sample, dataset.sample)

    def _read_linked_scan(self, row: int, kind: str) -> Complexes | None:
        """An imported sample names its references by their sample indices, with -1 for none."""
        name = f"parameters/{kind}_reference_sample"
        if name not in self.dataset.names or (sample := int(self.dataset[name][row])) < 0:
            return None
        return self.read_sample_scan(sample)

    def read_sample_scan(self, sample: int) -> Complexes:
        return np.asarray(self.whole_dataset.s[self.whole_dataset.find_row(sample)])

    def read_twin_scan(self, row: int) -> Complexes | None:
        return self.dataset.s_twin[row] if "s_twin" in self.dataset.names else self._read_linked_scan(row, "twin")

    def read_adipose_scan(self, row: int) -> Complexes | None:
        return self._read_linked_scan(row, "adipose")

    def read_empty_scan(self, row: int, background_permittivity: Complexes | None) -> Complexes | None:
        dataset, attributes = self.dataset, self.dataset.attributes
        if "s_empty" in dataset.names:
            return np.asarray(dataset.s_empty[row])
        if attributes["quantity"] == "scattered Ez" or "subtracted_reference" in attributes:
            return np.zeros(dataset.s.shape[1:], np.complex64)
        if attributes["quantity"] == "total Ez" and background_permittivity is not None:
            wavenumbers = 2 * np.pi * dataset.frequency * np.sqrt(background_permittivity) / LIGHT_SPEED
            distances_m = np.array([cdist(*view) for view in zip(*read_antenna_positions(dataset, row), strict=True)])
            return np.asarray(hankel2(0, wavenumbers[:, None, None] * distances_m[:, None]))
        return self._read_linked_scan(row, "empty")

    def read_rotated_scan(self, row: int) -> tuple[Complexes, float] | None:
        """Also return the rotation of the body from the row's scan to the other, in radians."""
        if not (partner := self._partners.get(int(self._whole_rows[row]))):
            return None
        return self.whole_dataset.s[partner[0]], np.radians(partner[1])

    @cached_property
    def _partners(self) -> dict[int, tuple[int, int]]:
        """The row and the relative angle in degrees of the nearest rotation, for each file named NAME_pDEGREES."""
        if self.dataset.recipe or "parameters/file" not in self.dataset.names:
            return {}
        scans_by_name: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for row, file_name in enumerate(self.whole_dataset["parameters/file"][:]):
            if match := re.fullmatch(r"(.*)_p(\d{1,3})\.csv", file_name.lower()):
                scans_by_name[match[1]].append((row, int(match[2])))
        partners = {}
        for scans in scans_by_name.values():
            for row, angle_deg in scans:
                others = [(other_row, (other_deg - angle_deg + 180) % 360 - 180) for other_row, other_deg in scans]
                if others := [other for other in others if other[1]]:
                    partners[row] = min(others, key=lambda other: abs(other[1]))
        return partners
