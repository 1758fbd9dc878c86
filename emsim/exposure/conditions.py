"""The conditions of an exposure assessment."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.core.spec import Count, Number, Positive, Spec
from emsim.exposure.standards.bursts import BurstTrain, list_burst_limits
from emsim.exposure.standards.limits import (
    STANDARD_NAMES,
    Limit,
    Population,
    Quantity,
    Region,
    Standard,
    list_steady_limits,
)
from emsim.exposure.standards.verdict import PowerReference
from emsim.exposure.temperature import DEFAULT_HEAT_TRANSFER_W_M2K

_MIN_BURST_S = 1e-12

_AS_SEQUENCE = BeforeValidator(lambda value: value if isinstance(value, list | tuple | np.ndarray) else [value])

_Duration = Annotated[Number, Field(ge=_MIN_BURST_S, le=1e9)]
_Gigahertz = Annotated[Positive, Field(le=300)]


class Transmitter(Spec):
    """One of several sources that are on at the same time."""

    port: Count
    """The port that it drives, counted from 1."""
    frequency_ghz: _Gigahertz
    """Its frequency."""
    incident_mw: Positive
    """The power that it sends to the port."""


class Conditions(Spec):
    """The source power, timing, excitation and standards for which exposure is assessed: the options of `emsim sar`."""

    frequency_ghz: Annotated[tuple[_Gigahertz, ...], _AS_SEQUENCE, Field(max_length=64)] = ()
    """One or several frequencies to assess. By default the scene's band is searched for the highest exposure."""
    incident_mw: Positive | None = None
    """The total power that is incident on the ports. Without any power, there is no verdict."""
    accepted_mw: Positive | None = None
    """The total power that the ports accept. An alternative to `incident_mw`."""
    incident_w_m2: Positive | None = None
    """The power density of a plane wave."""
    duty_cycle: Annotated[Number, Field(gt=0, le=1)] = 1
    """The fraction of the time for which the source is on."""
    burst_duration_s: _Duration | None = None
    """The longest time for which the source is on. ICNIRP and IEEE require it if `duty_cycle` is below 1."""
    dwell_s: Annotated[tuple[_Duration, ...], _AS_SEQUENCE, Field(max_length=256)] = ()
    """The ports and views transmit in turn, each for this time. Give one time for all ports, or one for each."""
    sweep_duration_s: _Duration | None = None
    """The source steps through the frequencies once in this time, with an equal time at each."""
    sources: Annotated[tuple[Transmitter, ...], _AS_SEQUENCE, Field(max_length=64)] = ()
    """Independent sources that are on together, each a dict with `port`, `frequency_ghz` and `incident_mw`."""
    population: Population = "public"
    """The population whose limits apply."""
    region: Region = "trunk"
    """The part of the body. "trunk" includes the head, and an extremity is a hand, wrist, foot or ankle."""
    standards: Annotated[tuple[Standard, ...], _AS_SEQUENCE, Field(min_length=1)] = tuple(STANDARD_NAMES)
    """The standards to check."""
    body_mass_kg: Annotated[Number, Field(ge=0.1, le=1000)] | None = None
    """The mass of the whole body. Whole-body SAR is assessed only if it is given."""
    excitation: Literal["worst", "each"] | tuple[complex, ...] = "worst"
    """How the ports are driven. "worst" is the worst combination of the ports' amplitudes and phases, and "each" is
    each port alone. A list gives the complex amplitude of each port.
    """
    second_mesh: bool = True
    """Whether to solve the further runs of the uncertainty budget, which the verdict requires."""
    tissue_tolerance: Annotated[Number, Field(ge=0, le=0.5)] = 0.05
    """The relative tolerance of the tissue's permittivity and conductivity."""
    position_tolerance_mm: Annotated[Number, Field(ge=0, le=5)] | None = None
    """The tolerance of the distance from the device to the body. The default is half a cell, and at most 0.5 mm."""
    device_tolerance: Annotated[Number, Field(ge=0, le=1)] | None = None
    """The relative misfit of the device model's SAR to a measurement, which the budget then includes."""
    temperature: bool = False
    """Whether to compute the temperature rise."""
    heat_transfer_w_m2k: Annotated[Number, Field(ge=0, le=1e6)] = DEFAULT_HEAT_TRANSFER_W_M2K
    """With `temperature`, the heat transfer coefficient of the body's surface."""
    heating_duration_s: _Duration | None = None
    """With `temperature`, the duration of the exposure for the rise over time. It does not affect the verdict."""

    @model_validator(mode="after")
    def _validate_power_and_excitation(self) -> Self:
        if [self.incident_mw, self.accepted_mw, self.incident_w_m2].count(None) < 2:
            remedy = "Give the power in one way: incident_mw, accepted_mw or incident_w_m2."
            raise InputError("incident_mw", "is given with another power", remedy)
        if isinstance(self.excitation, tuple) and not 0 < np.linalg.norm(self.excitation) < np.inf:
            raise InputError("excitation", "drives no port, or is not finite", "Give each port an amplitude.")
        return self

    @model_validator(mode="after")
    def _validate_drive_and_heating(self) -> Self:
        if self.dwell_s and isinstance(self.excitation, tuple):
            raise InputError("excitation", "drives ports together, but dwell_s drives them in turn", "Give only one.")
        for name in ("frequency_ghz", "incident_mw", "accepted_mw", "incident_w_m2", "dwell_s", "sweep_duration_s"):
            if self.sources and getattr(self, name):
                raise InputError(name, "is given with sources, which have their own frequencies and powers", "Omit it.")
        if self.sources and isinstance(self.excitation, tuple):
            raise InputError("excitation", "is given with sources, which name their own ports", "Omit it.")
        for name in sorted(self.model_fields_set & {"heat_transfer_w_m2k", "heating_duration_s"}):
            if not self.temperature:
                raise InputError(name, "has no effect without temperature", "Add --temperature, or omit it.")
        return self

    @property
    def requested_ghz(self) -> tuple[float, ...]:
        """The frequencies to assess. Without any, the scene's band is assessed."""
        return self.frequency_ghz or tuple(source.frequency_ghz for source in self.sources)

    @property
    def power_reference(self) -> PowerReference:
        return "accepted" if self.accepted_mw else "incident"

    @property
    def power_w(self) -> float | None:
        """The source power in W, or the power density of a plane wave in W/m². It is None if no power is given."""
        power_mw = self.incident_mw or self.accepted_mw or sum(source.incident_mw for source in self.sources)
        return power_mw / 1e3 if power_mw else self.incident_w_m2

    def build_burst_train(self, scan: BurstTrain | None = None) -> BurstTrain:
        """Return the source's timing. Without `burst_duration_s`, a burst is one `scan`, or else negligibly short."""
        return BurstTrain(self.duty_cycle, self.burst_duration_s or (scan.period_s if scan else _MIN_BURST_S), scan)

    def list_limits(self, frequencies_hz: Floats, scan: BurstTrain | None = None) -> list[Limit]:
        """Return the limits that apply at any of `frequencies_hz`. Whole-body limits require `body_mass_kg`."""
        candidate_limits = []
        for standard in self.standards:
            candidate_limits += list_steady_limits(standard, self.population, self.region)
            if self.duty_cycle < 1 or scan:
                train = self.build_burst_train(scan)
                candidate_limits += list_burst_limits(standard, self.population, self.region, train)
        applicable_limits = [
            limit
            for limit in candidate_limits
            if np.any((limit.low_hz <= frequencies_hz) & (frequencies_hz <= limit.high_hz))
            and (self.body_mass_kg or limit.quantity != Quantity.WHOLE_BODY)
        ]
        standard_names = dict.fromkeys(STANDARD_NAMES[limit.standard] for limit in applicable_limits if limit.is_energy)
        if standard_names and not (self.burst_duration_s or scan):
            standards_text = " and ".join(standard_names)
            cause = f"is {self.duty_cycle:g}, and the energy of each burst is also limited by {standards_text}"
            remedy = "Give the longest time for which the source is on as --burst-duration-s (burst_duration_s)."
            raise InputError("duty_cycle", cause, remedy)
        return applicable_limits

    def compute_time_factor(self, limit: Limit, scan: BurstTrain | None = None) -> float:
        """Return the factor that converts a quantity while the source is on to the unit of `limit`.

        It is t / T for a time average and t / 1000 for an energy in kJ, where T is `limit.duration_s` and t is the
        longest on-time in s within T.
        """
        on_time_s = self.build_burst_train(scan).compute_on_time_s(limit.duration_s)
        return on_time_s / (1e3 if limit.is_energy else limit.duration_s)
