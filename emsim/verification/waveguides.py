"""Random guides between two wave ports, with a dielectric plug whose two-port is known exactly.

A plug that fills the cross-section of a homogeneous guide converts no modes, so it is a section of line.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from emsim.core.constants import AXES, GHZ, MM, Complexes, Floats
from emsim.simulation.scene import Scene
from emsim.simulation.simulator import Simulator
from emsim.verification import exact
from emsim.verification.cases import Case, Outcome

GuideKind = Literal["rectangular", "circular", "coaxial"]
GUIDE_KINDS: tuple[GuideKind, ...] = ("rectangular", "coaxial", "circular")

_TE11_ROOT = 1.8411837813406595  # the first zero of J1'


@dataclass(frozen=True)
class Guide:
    """A guide from the origin to `length_mm` along `axis`, with a port at each end."""

    kind: GuideKind
    width_mm: float
    """The broad side, or the inner diameter of the wall."""
    height_mm: float
    """The narrow side, or the diameter of the inner conductor."""
    length_mm: float
    band_ghz: tuple[float, float]
    axis: int = 2
    is_reversed: bool = False
    """Whether port 1 is at the upper end."""
    filling_permittivity: float = 1
    plug_span_mm: tuple[float, float] | None = None
    plug_permittivity: float = 1
    plug_conductivity_s_m: float = 0
    wall_overhang_mm: float = 0
    """The length by which the wall extends behind the ports."""
    bore_overhang_mm: float = 0
    """The same for the filling. If it is smaller, the guide is shorted behind the ports."""

    def _to_world(self, u_mm: float, v_mm: float, w_mm: float) -> list[float]:
        return [float(value) for value in np.roll([w_mm, u_mm, v_mm], self.axis)]

    def _create_prism(self, material: str, span_mm: Any, width_mm: float, height_mm: float) -> dict[str, Any]:
        if self.kind == "rectangular":
            corners = [self._to_world(sign * width_mm / 2, sign * height_mm / 2, span_mm[sign > 0]) for sign in (-1, 1)]
            return {"shape": "box", "material": material, "min_mm": corners[0], "max_mm": corners[1]}
        ends = {"start_mm": self._to_world(0, 0, span_mm[0]), "end_mm": self._to_world(0, 0, span_mm[1])}
        return {"shape": "cylinder", "material": material, "radius_mm": width_mm / 2, **ends}

    def create_scene(self, frequency_count: int = 11) -> Scene:
        width_mm, wall_mm = self.width_mm, self.width_mm / 8
        height_mm = self.height_mm if self.kind == "rectangular" else width_mm
        wall_span_mm, bore_span_mm = (
            (-overhang_mm, self.length_mm + overhang_mm)
            for overhang_mm in (self.wall_overhang_mm, self.bore_overhang_mm)
        )
        objects = [
            self._create_prism("metal", wall_span_mm, width_mm + 2 * wall_mm, height_mm + 2 * wall_mm),
            self._create_prism("filling", bore_span_mm, width_mm, height_mm),
        ]
        if self.plug_span_mm:
            objects.append(self._create_prism("plug", self.plug_span_mm, width_mm, height_mm))
        if self.kind == "coaxial":
            objects.append(self._create_prism("metal", wall_span_mm, self.height_mm, self.height_mm))
        ports = [
            {
                "kind": "wave",
                "min_mm": self._to_world(-width_mm / 2, -height_mm / 2, position_mm),
                "max_mm": self._to_world(width_mm / 2, height_mm / 2, position_mm),
                "direction": sign + AXES[self.axis],
            }
            for position_mm, sign in ((0, "+"), (self.length_mm, "-"))
        ]
        return Scene.model_validate(
            {
                "solver": "fdtd",
                "frequencies": {"values_ghz": np.linspace(*self.band_ghz, frequency_count)},
                "materials": {
                    "filling": {"permittivity": self.filling_permittivity},
                    "plug": {"permittivity": self.plug_permittivity, "conductivity_s_m": self.plug_conductivity_s_m},
                },
                "objects": objects,
                "ports": ports[:: -1 if self.is_reversed else 1],
                "mesh": {"margin_mm": wall_mm, "absorber_cells": 4},  # no field leaves the guide
            }
        )

    def compute_mode(self, permittivities: Any, frequencies_hz: Floats) -> tuple[Complexes, Complexes]:
        """Return γ = √(kc² - k²) in 1/m, and the wave impedance jωμ0 / γ or the line's impedance, in ohms."""
        cutoff = {"rectangular": np.pi, "circular": 2 * _TE11_ROOT, "coaxial": 0}[self.kind] / (self.width_mm * MM)
        constants = 1j * np.sqrt(exact.compute_wavenumber(permittivities, frequencies_hz) ** 2 - cutoff**2 + 0j)
        scale = np.log(self.width_mm / self.height_mm) / (2 * np.pi) if self.kind == "coaxial" else 1
        return constants, scale * 2j * np.pi * frequencies_hz * exact.MU0 / constants

    def compute_s(self, frequencies_hz: Floats) -> Complexes:
        """Return S (frequency, port, port), from the reflection Γ at the plug's face and its transmission factor T.

        At the plug's faces, S11 = Γ·(1 - T²) / (1 - Γ²·T²) and S21 = T·(1 - Γ²) / (1 - Γ²·T²).
        """
        start_mm, end_mm = self.plug_span_mm or (0, 0)
        loss = self.plug_conductivity_s_m / (2 * np.pi * frequencies_hz * exact.EPS0)
        constants, impedances_ohm = self.compute_mode(self.filling_permittivity, frequencies_hz)
        plug_constants, plug_impedances_ohm = self.compute_mode(self.plug_permittivity - 1j * loss, frequencies_hz)
        reflection = (plug_impedances_ohm - impedances_ohm) / (plug_impedances_ohm + impedances_ohm)
        transmission = np.exp(-plug_constants * (end_mm - start_mm) * MM)
        s11, s21 = reflection * (1 - transmission**2), transmission * (1 - reflection**2)
        s = np.array([[s11, s21], [s21, s11]]) / (1 - (reflection * transmission) ** 2)
        lengths_m = MM * np.array([start_mm, self.length_mm - end_mm])[:: -1 if self.is_reversed else 1]
        delays = np.exp(-constants * lengths_m[:, None])
        return np.asarray(np.moveaxis(s * delays * delays[:, None], -1, 0))


def draw_guide(seed: int) -> Guide:
    """Return a guide of 0.5 to 1.5 wavelengths at the top of its single-mode band, with a plug of ε = 1.5 to 10."""
    generator, kind = np.random.default_rng(seed), GUIDE_KINDS[seed % len(GUIDE_KINDS)]
    width_mm = generator.uniform(3, 8) if kind == "coaxial" else generator.uniform(10, 60)
    height_mm = width_mm * generator.uniform(0.25, 0.5)
    permittivity = float(generator.choice([1, generator.uniform(1.5, 3)]))
    unit_ghz = exact.C / np.sqrt(permittivity) / (width_mm * MM) / GHZ  # the wavelength equals the width
    low, high = {"rectangular": (0.625, 0.95), "circular": (0.68, 0.76), "coaxial": (0.02, 0.2)}[kind]
    length_mm = generator.uniform(0.5, 1.5) * width_mm / high
    start_mm, thickness_mm = length_mm * generator.uniform((0.2, 0.1), (0.5, 0.3))
    plug_permittivity = generator.uniform(1.5, 10)
    loss_tangent = generator.choice([0, generator.uniform(0, 0.3)])
    wall_overhang_mm = float(generator.choice([0, width_mm / 4]))
    return Guide(
        kind,
        width_mm,
        height_mm,
        length_mm,
        (low * unit_ghz, high * unit_ghz),
        int(generator.integers(3)),
        bool(generator.integers(2)),
        permittivity,
        (start_mm, start_mm + thickness_mm),
        plug_permittivity,
        2 * np.pi * high * unit_ghz * GHZ * exact.EPS0 * plug_permittivity * loss_tangent,
        wall_overhang_mm,
        wall_overhang_mm * float(generator.choice([0, 0.5, 1])),
    )


def compare_two_port(scene: Scene, guide: Guide) -> Outcome:
    """Return the largest error of S. Without a plug, it is the largest reflection."""
    result = Simulator(threads=1).simulate(scene)
    errors = np.abs(result.s - guide.compute_s(result.frequency_hz))
    error = errors.max() if guide.plug_span_mm else errors[:, [0, 1], [0, 1]].max()
    cell_steps = int(result.quality["cells"] * result.quality["steps"])
    return Outcome(float(error), result.s, cell_steps, bool(result.quality["converged"]))


def draw_plug_case(seed: int) -> Case:
    guide = draw_guide(seed)
    description = f"{guide.kind} guide of width {guide.width_mm:.3g} mm, with a plug of ε={guide.plug_permittivity:.3g}"
    return Case(guide.create_scene(), description, partial(compare_two_port, guide=guide))


def draw_empty_guide_case(seed: int) -> Case:
    guide = replace(draw_guide(seed), plug_span_mm=None)
    description = f"empty {guide.kind} guide of width {guide.width_mm:.3g} mm"
    return Case(guide.create_scene(), description, partial(compare_two_port, guide=guide))
