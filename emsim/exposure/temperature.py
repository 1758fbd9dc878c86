"""The inputs and results of a bioheat solve. `emsim.thermal` computes them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from emsim.core.constants import GHZ, Floats

DEFAULT_HEAT_TRANSFER_W_M2K = 10.0
"""A usual coefficient for bare skin in still air, which includes radiation."""


@dataclass(frozen=True, init=False)
class Excitation:
    """The coherent amplitudes of all sources at one frequency, in √W or, for a plane wave, in √(W/m²)."""

    frequency_hz: float
    amplitudes: tuple[complex, ...]
    name: str

    def __init__(self, frequency_hz: float, amplitudes: Iterable[complex], name: str = "") -> None:
        vars(self).update(frequency_hz=float(frequency_hz), amplitudes=tuple(map(complex, amplitudes)), name=name)

    def to_dict(self) -> dict[str, Any]:
        """Return the excitation as a JSON-serialisable dict. The phases are relative to the first source."""
        phases_deg = np.angle(np.multiply(self.amplitudes, np.conj(self.amplitudes[0]) or 1), deg=True)
        return {
            "case": self.name,
            "frequency_ghz": self.frequency_hz / GHZ,
            "amplitudes": np.abs(self.amplitudes).tolist(),
            "phases_deg": phases_deg.tolist(),
        }


@dataclass(frozen=True, eq=False)
class TemperatureRise:
    """The steady-state rise in °C over the temperature without exposure."""

    peak_c: float
    position_mm: tuple[float, ...]
    peaks_by_tissue_c: dict[str, float]
    """The highest rise in the cells that contain each tissue."""
    heat_flows_w: dict[str, float]
    """The `absorbed` power, with that in tissue beyond the domain, and what `perfusion` and `convection` remove."""
    heat_transfer_w_m2k: float
    materials: dict[str, dict[str, Any]] = field(repr=False)
    """The thermal properties of each tissue material, with their source."""
    lines_mm: list[Floats] = field(repr=False)
    cell_rises_c: Floats = field(repr=False)
    """The mean rise of the tissue in each cell between `lines_mm`. It is 0 in cells without tissue."""
    excitations: tuple[Excitation, ...] = field(default=(), repr=False)
    """The excitations whose powers were added."""

    def scale_power(self, factor: float) -> Self:
        """Return the rise for `factor` times the power."""
        return replace(
            self,
            peak_c=factor * self.peak_c,
            peaks_by_tissue_c={name: factor * peak_c for name, peak_c in self.peaks_by_tissue_c.items()},
            heat_flows_w={name: factor * flow_w for name, flow_w in self.heat_flows_w.items()},
            cell_rises_c=factor * self.cell_rises_c,
            excitations=tuple(
                Excitation(item.frequency_hz, np.multiply(item.amplitudes, factor**0.5), item.name)
                for item in self.excitations
            ),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the result without its map, as a JSON-serialisable dict."""
        values = {key: value for key, value in vars(self).items() if key not in ("lines_mm", "cell_rises_c")}
        return values | {"excitations": [excitation.to_dict() for excitation in self.excitations]}


@dataclass(frozen=True, eq=False)
class TemperatureHistory:
    """The rise in °C over time, from the start of the exposure."""

    peak_c: float
    peak_time_s: float
    position_mm: tuple[float, ...]
    times_s: Floats = field(repr=False)
    """For a pattern of many cycles, the times before the last cycle are the ends of some cycles' last heated phases."""
    peaks_c: Floats = field(repr=False)
    """The highest rise in the tissue at each of `times_s`."""

    def scale_power(self, factor: float) -> Self:
        """Return the history for `factor` times the power."""
        return replace(self, peak_c=factor * self.peak_c, peaks_c=factor * self.peaks_c)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serialisable dict."""
        return vars(self) | {"times_s": self.times_s.tolist(), "peaks_c": self.peaks_c.tolist()}
