"""The data of one inversion, and what is known of the instrument that measured it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import hankel2

from emsim.core.constants import EPSILON_0, LIGHT_SPEED, MM, Complexes, Floats, Integers
from emsim.datasets.recipes.loading import load_recipe
from emsim.datasets.storage.reader import Dataset
from emsim.imaging.setups import read_antenna_positions, read_background_permittivity
from emsim.simulation.scene import Scene

SCATTERED_2D, TOTAL_2D = "scattered Ez", "total Ez"


@dataclass(frozen=True, eq=False)
class Scan:
    """S between antennas in a homogeneous background."""

    frequencies_hz: Floats
    s: Complexes
    """(frequency, view, receiver, transmitter), with NaN for a missing pair. In 2D it is the scattered field."""
    receivers_mm: Floats
    """(antenna, axis), like `transmitters_mm`. In 3D they are the ports of all views."""
    transmitters_mm: Floats
    background: Complexes
    """The background's relative permittivity at each frequency."""
    scene: Scene | None = None
    """In 3D, the scene that describes the antennas."""
    s_empty: Complexes | None = None
    """In 3D, S without tissue, if it is known."""

    @property
    def antennas_mm(self) -> Floats:
        return np.concatenate([self.receivers_mm, self.transmitters_mm])

    @property
    def background_conductivity_s_m(self) -> Floats:
        return np.asarray(np.abs(self.background.imag) * 2 * np.pi * self.frequencies_hz * EPSILON_0)

    @property
    def has_dispersive_background(self) -> bool:
        properties = np.array([self.background.real, self.background_conductivity_s_m])
        return not np.allclose(properties, properties[:, :1], rtol=1e-9, atol=0)

    @property
    def vacuum_wavenumbers(self) -> Floats:
        """In rad/mm."""
        return 2 * np.pi * self.frequencies_hz / LIGHT_SPEED * MM

    @property
    def wavenumbers(self) -> Complexes:
        """Those of the background, in rad/mm."""
        return np.asarray(self.vacuum_wavenumbers * np.sqrt(self.background))

    def select_frequencies(self, indices: Integers) -> "Scan":
        s_empty = None if self.s_empty is None else self.s_empty[indices]
        frequencies_hz, background = self.frequencies_hz[indices], self.background[indices]
        return replace(self, frequencies_hz=frequencies_hz, s=self.s[indices], background=background, s_empty=s_empty)


def read_scan(dataset: Dataset, row: int) -> Scan:
    """Return one sample of a simulated dataset, or of imported 2D scans."""
    background = read_background_permittivity(dataset, row)
    assert background is not None
    s = np.swapaxes(dataset.s[row], 0, 1).astype(complex)
    receivers_mm, transmitters_mm = (
        positions_m.reshape(-1, positions_m.shape[-1]) / MM for positions_m in read_antenna_positions(dataset, row)
    )
    scan = Scan(dataset.frequency, s, receivers_mm, transmitters_mm, np.asarray(background, complex))
    if receivers_mm.shape[1] == 3:
        s_empty = np.swapaxes(dataset.s_empty[row], 0, 1) if "s_empty" in dataset.names else None
        return replace(scan, scene=load_recipe(dataset).draw(int(dataset.sample[row]))[0], s_empty=s_empty)
    if dataset.attributes["quantity"] != TOTAL_2D:
        return scan
    distances_mm = np.linalg.norm(receivers_mm[:, None] - transmitters_mm, axis=-1)
    return replace(scan, s=s - hankel2(0, scan.wavenumbers[:, None, None, None] * distances_mm))
