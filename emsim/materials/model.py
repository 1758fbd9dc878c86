"""A material's complex permittivity. Time goes as exp(+jωt), so loss is a negative imaginary part."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, field_validator, model_validator

from emsim.core.constants import EPSILON_0, GHZ, LIGHT_SPEED, Complexes, Floats
from emsim.core.errors import InputError, suggest_name
from emsim.core.spec import NonNegative, Number, Positive, Spec
from emsim.materials.built_in import BUILT_IN_DEFINITIONS
from emsim.materials.overrides import inherit_definition
from emsim.materials.thermal_data import THERMAL_RECORDS

# The coarsest accuracy setting fits to 2 %, and a fit stops within 1.25 times the minimum achievable error.
DEFAULT_MAX_FIT_ERROR = 0.03
SCALE_KEYS = ("permittivity_scale", "conductivity_scale")

Permittivity = Annotated[Number, Field(ge=1, le=1e6)]
Conductivity = Annotated[Number, Field(ge=0, le=1e9)]
TissueClassName = Literal["skin", "fat", "transitional", "gland", "tumour", "muscle", "other", "node", "lung"]

type MaterialName = str
"""Marks a phantom's key that names a material, such as `skin_material`, so that a recipe recognises its draws."""


class Pole(Spec):
    """One relaxation term, delta / (1 + (jωτ)^(1 - alpha)), with τ = tau_ps: Debye at alpha = 0, else Cole-Cole."""

    delta: Annotated[Number, Field(ge=0, le=1e12)]
    """The strength Δε of the relaxation."""
    tau_ps: Positive
    """The relaxation time τ."""
    alpha: Annotated[Number, Field(ge=0, lt=1)] = 0
    """The broadening exponent."""


class Tabulated(Spec):
    """Measured values, interpolated linearly and never extrapolated."""

    frequencies_ghz: Annotated[tuple[Positive, ...], Field(min_length=2)]
    """The frequencies, in strictly increasing order. They must cover the scene's band."""
    permittivity: tuple[Permittivity, ...]
    """The real part of the relative permittivity at each frequency."""
    conductivity_s_m: tuple[Conductivity, ...]
    """The total conductivity in S/m at each frequency."""

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        for name in ("permittivity", "conductivity_s_m"):
            if len(getattr(self, name)) != len(self.frequencies_ghz):
                raise InputError(name, "differs in length from frequencies_ghz", "Give one value for each frequency.")
        if any(lower_ghz >= upper_ghz for lower_ghz, upper_ghz in pairwise(self.frequencies_ghz)):
            raise InputError("frequencies_ghz", "is not strictly increasing", "Sort the rows and remove repeats.")
        return self

    def covers_frequencies(self, frequency_hz: ArrayLike) -> bool:
        frequency_ghz = np.round(np.asarray(frequency_hz) / GHZ, 12)
        return bool(self.frequencies_ghz[0] <= frequency_ghz.min() and frequency_ghz.max() <= self.frequencies_ghz[-1])


class Material(Spec):
    """A linear, isotropic, non-magnetic material.

    ε = permittivity · (1 - j loss_tangent) + Σ poles + conductivity / (jωε0), or else `table`. Its real part is
    then multiplied by `permittivity_scale`, and its imaginary part by `conductivity_scale`.
    """

    base: Annotated[str | None, Field(exclude=True)] = None
    """The material that supplies the omitted keys: a built-in one, or another one of the scene."""
    permittivity_scale: Annotated[Positive, Field(le=1e3)] | None = None
    """A factor on the real part of the permittivity, at every frequency."""
    conductivity_scale: Annotated[NonNegative, Field(le=1e6)] | None = None
    """A factor on the total conductivity, which includes the dielectric loss, at every frequency."""
    permittivity: Permittivity | None = None
    """The relative permittivity. With `poles`, it is the high-frequency limit. Give either this or `table`."""
    conductivity_s_m: Conductivity = 0
    """The static conductivity in S/m. In 3D, a good conductor that is no tissue is solved as lossy metal."""
    loss_tangent: NonNegative = 0
    """A loss tangent that is the same at all frequencies."""
    poles: tuple[Pole, ...] = ()
    """The Debye or Cole-Cole relaxation terms."""
    table: Tabulated | None = None
    """Measured values, which replace the formula."""
    tissue: bool | None = None
    """Whether an exposure assessment counts the material as tissue. It requires this key for each lossy material."""
    tissue_class: TissueClassName | None = None
    """The class in the stored labels. The default follows from the material's name, or else from its base's."""
    malignant: bool | None = None
    """Whether a lesion of this material is cancer. The default is true, unless the name denotes a benign lesion."""
    density_kg_m3: Positive | None = None
    """The mass density, which an exposure assessment requires for tissue."""
    thermal_conductivity_w_mk: Annotated[Number, Field(ge=1e-3, le=1e4)] | None = None
    """The thermal conductivity in W/(m K). A temperature rise requires the three thermal properties of each tissue."""
    heat_capacity_j_kgk: Annotated[Number, Field(ge=1, le=1e5)] | None = None
    """The specific heat capacity in J/(kg K)."""
    perfusion_w_m3k: Annotated[Number, Field(ge=0, le=1e8)] | None = None
    """The heat that blood removes per volume and kelvin of rise, in W/(m³ K). It is 0 for a gel or a liquid."""
    thermal_base: str | None = None
    """The built-in tissue that supplies the omitted thermal properties."""
    max_fit_error: Annotated[Number, Field(gt=0, le=0.5)] | None = None
    """The maximum relative error of ε in the 3D solver's causal fit. The default is 0.03."""

    @model_validator(mode="wrap")
    @classmethod
    def _inherit_from_base(cls, data: Any, handler: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("base"), str):
            return handler(data)
        if (name := data["base"].lower()) not in BUILT_IN_DEFINITIONS:
            raise InputError("base", f"unknown material '{name}'", suggest_name(name, BUILT_IN_DEFINITIONS))
        material = handler(inherit_definition(data | {"base": name}, name, BUILT_IN_DEFINITIONS[name]))
        material.model_fields_set.intersection_update(data)  # so that a copy with another base inherits anew
        return material

    @field_validator("thermal_base")
    @classmethod
    def _check_thermal_base(cls, name: str | None) -> str | None:
        if name is not None and name.lower() not in THERMAL_RECORDS:
            raise InputError("", f"unknown tissue '{name}'", suggest_name(name.lower(), THERMAL_RECORDS))
        return name and name.lower()

    @model_validator(mode="after")
    def _check_single_model(self) -> Self:
        if self.table is None and self.permittivity is None:
            raise InputError("permittivity", "is missing", "Give it, or a table of measured values.")
        if self.table and (self.permittivity or self.conductivity_s_m or self.loss_tangent or self.poles):
            raise InputError("table", "is mixed with a formula", "Give only the table, or only the other keys.")
        return self

    @property
    def is_conductor(self) -> bool:
        """Whether a body of this material is lossy metal in every 3D scene. A poorer conductor may be so too."""
        return self.conductivity_s_m * self._get_scales()[1] >= 1e4

    @property
    def is_constant(self) -> bool:
        """Whether permittivity and conductivity are the same at every frequency."""
        return not (self.table or self.poles or self.loss_tangent) and self._get_scales() == (1, 1)

    def _get_scales(self) -> tuple[float, float]:
        return self.permittivity_scale or 1, 1 if self.conductivity_scale is None else self.conductivity_scale

    def prepare_for_solver(self) -> Self:
        """Return the material without its base and its role, which must not affect a solver.

        Without dispersion, the scales are multiplied into the constants, so that a scaled conductor is still metal.
        """
        unused_keys = {"base", "tissue_class", "malignant", *SCALE_KEYS}
        if all(getattr(self, key) is None for key in unused_keys):
            return self
        table, (permittivity_scale, conductivity_scale) = self.model_dump(exclude=unused_keys), self._get_scales()
        if self.permittivity and not self.poles and self.permittivity * permittivity_scale >= 1:
            table["permittivity"] *= permittivity_scale
            table["conductivity_s_m"] *= conductivity_scale
            table["loss_tangent"] *= conductivity_scale / permittivity_scale
        elif self._get_scales() != (1, 1):
            table |= dict(zip(SCALE_KEYS, self._get_scales(), strict=True))
        return self.model_validate(table)

    def compute_permittivity(self, frequency_hz: ArrayLike) -> Complexes:
        """Return the complex relative permittivity ε, including conduction, by the equation of the class.

        ω = 2π `frequency_hz` is in rad/s, the conductivity in S/m, and ε0 in F/m. Loss is a negative imaginary part.

        Args:
            frequency_hz: One frequency, or an array of them.
        """
        permittivity = self._evaluate_model(np.asarray(frequency_hz, dtype=float))
        permittivity_scale, conductivity_scale = self._get_scales()
        if permittivity_scale == conductivity_scale == 1:
            return permittivity
        if (min_permittivity := permittivity_scale * permittivity.real.min()) < 1:
            cause = f"gives a relative permittivity of {min_permittivity:.3g}, which is below 1"
            raise InputError("permittivity_scale", cause, "Use a larger factor.")
        return np.asarray(permittivity_scale * permittivity.real + 1j * conductivity_scale * permittivity.imag)

    def _evaluate_model(self, frequencies_hz: Floats) -> Complexes:
        j_omega = 2j * np.pi * frequencies_hz
        if table := self.table:
            if not table.covers_frequencies(frequencies_hz):
                band_text = f"{table.frequencies_ghz[0]:g}-{table.frequencies_ghz[-1]:g} GHz"
                raise InputError("table", f"covers only {band_text}", "Extend it, or narrow the frequencies.")
            real_permittivity = np.interp(frequencies_hz / GHZ, table.frequencies_ghz, table.permittivity)
            conductivity_s_m = np.interp(frequencies_hz / GHZ, table.frequencies_ghz, table.conductivity_s_m)
            return np.asarray(real_permittivity + conductivity_s_m / (j_omega * EPSILON_0))
        assert self.permittivity is not None
        permittivity = self.permittivity * (1 - 1j * self.loss_tangent) + self.conductivity_s_m / (j_omega * EPSILON_0)
        for pole in self.poles:
            permittivity = permittivity + pole.delta / (1 + (j_omega * pole.tau_ps * 1e-12) ** (1 - pole.alpha))
        return np.asarray(permittivity)

    def compute_wavenumber(self, frequency_hz: float) -> complex:
        """Return k = ω √ε / c in rad/m, where c is the speed of light. Im k ≤ 0, so exp(-jkr) decays with r.

        Args:
            frequency_hz: One frequency.
        """
        refractive_index = complex(np.sqrt(self.compute_permittivity(frequency_hz)))
        return 2 * np.pi * frequency_hz / LIGHT_SPEED * refractive_index
