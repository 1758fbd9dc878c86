"""The errors of an instrument that act on S alone, and so need no new solve: noise, gain drift and cable drift."""

import hashlib
from math import prod
from typing import Annotated, Any

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import InputError
from emsim.core.spec import NonNegative, NonNegativeInteger, Number, Spec
from emsim.scanners.presets import merge_instrument

Decibels = Annotated[Number, Field(ge=-300, le=300)]
SOLVED_KEYS = ("position_mm", "temperature_c")
"""The keys with which a sample is solved a second time."""
_PS = 1e-12


def draw_standard_normals(shape: tuple[int, ...], seed: int, index: int, key: str) -> Floats:
    """Return standard normal variates from a hash of the arguments, independent of any library's generator.

    This is the Box-Muller transform, z = √(-2 ln u) cos(2πv), where u and v are uniform in (0, 1).
    """
    random_bytes = hashlib.shake_128(f"{seed}/{index}/{key}".encode()).digest(16 * prod(shape))
    u, v = ((np.frombuffer(random_bytes, "<u8") >> 12) + 0.5).reshape(2, *shape) / 2**52
    return np.asarray(np.sqrt(-2 * np.log(u)) * np.cos(2 * np.pi * v))


class Instrument(Spec):
    """The errors of an instrument. It applies those that act on S, and `Measurement` those that need a solve."""

    noise_db: Decibels | None = None
    """The RMS of complex white noise, relative to |S| = 1."""
    snr_db: Decibels | None = None
    """The ratio of the RMS of the sample's S to the RMS of additional noise."""
    gain_db: Annotated[NonNegative, Field(le=20)] = 0
    """The standard deviation of each transmitter's and each receiver's gain, drawn for each view."""
    phase_deg: Annotated[NonNegative, Field(le=360)] = 0
    """The standard deviation of each transmitter's and each receiver's phase, drawn for each view."""
    delay_ps: Annotated[NonNegative, Field(le=1e4)] = 0
    """The standard deviation of each cable's one-way delay, drawn for each view. A reflection is delayed twice."""
    position_mm: Annotated[NonNegative, Field(le=100)] = 0
    """The standard deviation of the position along each axis: of each probe in 2D, and of the whole array in 3D."""
    temperature_c: Annotated[NonNegative, Field(le=20)] = 0
    """The standard deviation of the temperature of the `background`. It requires one of the next two keys."""
    permittivity_per_c: Annotated[Number, Field(ge=-0.2, le=0.2)] = 0
    """The relative change of the background's permittivity for each °C."""
    conductivity_per_c: Annotated[Number, Field(ge=-0.2, le=0.2)] = 0
    """The relative change of the background's total conductivity for each °C."""
    seed: NonNegativeInteger | None = None
    """The seed of all these errors. The default is the recipe's."""

    @model_validator(mode="wrap")
    @classmethod
    def _merge_preset(cls, data: Any, handler: Any) -> Any:
        return handler(merge_instrument(data) if isinstance(data, dict) and "preset" in data else data)

    @model_validator(mode="after")
    def _check_temperature(self) -> "Instrument":
        if self.temperature_c and not (self.permittivity_per_c or self.conductivity_per_c):
            cause = "has no effect without a temperature coefficient"
            raise InputError("temperature_c", cause, "Give permittivity_per_c or conductivity_per_c.")
        return self

    def apply_drift_and_noise(
        self, s: Complexes, seed: int, index: int, frequency_hz: Floats | None = None, epoch: int = 0
    ) -> Complexes:
        """Return `s` with drift and then noise.

        S' = g_r g_t S + n. Each receiver and transmitter has the gain g = 10^(gain_db · a / 20) exp(j · phase_deg · b)
        exp(-j2πf · delay_ps · c), with the phase in degrees and standard normal a, b and c. If S is square, receiver i
        and transmitter i share a cable, and so c. The noise n is circular Gaussian, with the power 10^(noise_db / 10) +
        mean(|S|²) / 10^(snr_db / 10). An entry that is NaN stays so.

        Args:
            s: One sample, with the axes (view, frequency, receiver, transmitter).
            seed: The seed, unless the instrument has its own.
            index: The sample's index.
            frequency_hz: The frequencies of `s`, which `delay_ps` requires.
            epoch: Each value gives other errors. A dataset stores those of epoch 0.
        """
        view_count, _, receiver_count, transmitter_count = s.shape
        measured_s, seed = s.astype(complex), seed if self.seed is None else self.seed
        suffix = f"/{epoch}" if epoch else ""
        if self.delay_ps and frequency_hz is None:
            raise InputError("delay_ps", "needs the frequencies of s", "Give frequency_hz.")
        for key, shape in (
            ("receivers", (view_count, 1, receiver_count, 1)),
            ("transmitters", (view_count, 1, 1, transmitter_count)),
        ):
            gain_variates, phase_variates = draw_standard_normals((2, *shape), seed, index, key + suffix)
            gains = 10 ** (self.gain_db * gain_variates / 20) * np.exp(1j * np.radians(self.phase_deg * phase_variates))
            if self.delay_ps and frequency_hz is not None:
                cable_key = "cables" if receiver_count == transmitter_count else f"cables of {key}"
                delays_s = self.delay_ps * _PS * draw_standard_normals(shape, seed, index, cable_key + suffix)
                gains = gains * np.exp(-2j * np.pi * frequency_hz[:, None, None] * delays_s)
            measured_s *= gains
        noise_power = 0.0 if self.noise_db is None else 10 ** (self.noise_db / 10)
        if self.snr_db is not None:
            noise_power += np.nanmean(np.abs(s) ** 2, dtype=float) / 10 ** (self.snr_db / 10)
        if noise_power:
            real, imaginary = draw_standard_normals((2, *s.shape), seed, index, "noise" + suffix)
            measured_s += np.sqrt(noise_power / 2) * (real + 1j * imaginary)
        return measured_s.astype(np.complex64)
