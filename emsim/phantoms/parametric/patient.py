"""The dimensions and tissue proportions of a random patient's breast, which 2D and 3D phantoms share.

Size, skin and density follow the screening populations, and shape and texture the Lisbon exams, that docs/cohorts.md
cites. benchmarks/cohort.py measures the result against those exams.
"""

from bisect import bisect_right
from dataclasses import dataclass
from math import exp, sqrt
from statistics import NormalDist
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from emsim.core.spec import Count, Number

DensityClass = Annotated[Count, Field(le=4)]
SizeFactor = Annotated[Number, Field(ge=0.2, le=2)]
Side = Literal["left", "right"]

DENSITY_CLASS_PERCENTAGES = (10, 40, 40, 10)  # BI-RADS a to d in US women (American College of Radiology)
MAX_DRAWN_DIAMETER_MM = 175
_CLASS_QUANTILES = (0, 0.1, 0.5, 0.9, 1)
_CLASS_GLAND_FRACTIONS = (0.02, 0.08, 0.2, 0.29, 0.48)  # at `_CLASS_QUANTILES`
_SIZE_DENSITY_CORRELATION = -0.35
_PAIR_SIZE_CORRELATION, _PAIR_CORRELATION = 0.97, 0.92  # between one patient's left and right
_MAX_DEVIATE = 2.3  # in standard deviations
_DEVIATE_COUNT = 32
_STANDARD_NORMAL = NormalDist()


@dataclass(frozen=True)
class Patient:
    """One breast, in the frame of a left one: x points outwards, y to the head, and z out of the chest."""

    density_class: int
    gland_fraction: float
    transitional_fraction: float
    diameters_mm: tuple[float, float]
    height_mm: float
    skin_mm: float
    lean: tuple[float, float]
    """The nipple's offset from the centre of the base, as a fraction of the base's semi-axes."""
    squareness: tuple[float, ...]
    """For each quadrant of the base: 0 for an ellipse, and more for flatter sides."""
    fullness: tuple[float, ...]
    """The profile's exponent towards -x, +x, -y and +y: 1 for a paraboloid, and 2 for an ellipsoid."""
    nipple_mm: float
    """The nipple's protrusion."""
    wall_curvatures_1_mm: tuple[float, float]
    wall_slopes: tuple[float, float]
    """The descent of the chest wall along x and y, under the centre of the base."""
    wall_depth_ratio: float
    """The least depth of the chest wall below the base, as a fraction of the base's mean diameter."""
    gland_offset: tuple[float, float]
    """The centre of the gland at the base, as a fraction of the base's semi-axes."""
    lobule_mm: float
    """The correlation length of the lobules of fat in the gland."""
    laciness: float
    """The weight of the lobules against the compact mass."""
    fat_shift: float
    gland_shift: float
    """The patient's offsets along the series of dispersion curves, in curves."""


def draw_patient(seed: int, side: Side, density_class: int | None) -> tuple[Patient, np.random.Generator]:
    """Return one breast of the patient `seed`, and the generator for its texture.

    Each quantity depends on a standard normal deviate √ρ a + √(1 - ρ) b, where a belongs to the patient and b to the
    side, so that the two sides have the correlation ρ.
    """
    rng = np.random.default_rng([seed, 1000])  # not the stream of a tumour that has the same seed
    shared_deviates, *deviates_by_side = rng.standard_normal((3, _DEVIATE_COUNT))
    side_deviates, quantile = deviates_by_side[side == "right"], rng.random()
    if side == "right":
        rng = rng.spawn(1)[0]
    if density_class:
        low, high = _CLASS_QUANTILES[density_class - 1 : density_class + 1]
        quantile = low + quantile * (high - low)
    density_class = density_class or bisect_right(_CLASS_QUANTILES, quantile)
    shared_deviates[0] = _STANDARD_NORMAL.inv_cdf(min(max(quantile, 1e-9), 1 - 1e-9))
    mixed_deviates = sqrt(_PAIR_CORRELATION) * shared_deviates + sqrt(1 - _PAIR_CORRELATION) * side_deviates
    shared_size = (
        _SIZE_DENSITY_CORRELATION * shared_deviates[0] + sqrt(1 - _SIZE_DENSITY_CORRELATION**2) * shared_deviates[1]
    )
    mixed_deviates[1] = sqrt(_PAIR_SIZE_CORRELATION) * shared_size + sqrt(1 - _PAIR_SIZE_CORRELATION) * side_deviates[1]
    density, size = mixed_deviates[:2].tolist()
    other_deviates = np.minimum(np.maximum(mixed_deviates[2:], -_MAX_DEVIATE), _MAX_DEVIATE).tolist()

    def draw_normal(mean: float, deviation: float) -> float:
        return mean + deviation * float(other_deviates.pop())

    def draw_log_normal(median: float, log_deviation: float) -> float:
        return median * exp(draw_normal(0, log_deviation))

    def draw_size(median_mm: float, growth: float, log_deviation: float, min_mm: float, max_mm: float) -> float:
        return min(max(draw_log_normal(median_mm * exp(growth * size), log_deviation), min_mm), max_mm)

    low, high = _CLASS_QUANTILES[density_class - 1 : density_class + 1]
    side_quantile = min(max(_STANDARD_NORMAL.cdf(density), low), high)
    gland_fraction = float(np.interp(side_quantile, _CLASS_QUANTILES, _CLASS_GLAND_FRACTIONS))
    patient = Patient(
        density_class=density_class,
        gland_fraction=gland_fraction,
        transitional_fraction=draw_log_normal(0.085 * (gland_fraction / 0.2) ** 0.4, 0.3),
        diameters_mm=(draw_size(93, 0.105, 0.095, 70, 130), draw_size(141, 0.08, 0.035, 100, MAX_DRAWN_DIAMETER_MM)),
        height_mm=draw_size(70, 0.13, 0.07, 45, 100),
        skin_mm=max(draw_normal(1.44, 0.25), 1),
        lean=(draw_normal(0.22, 0.2), draw_normal(0.02, 0.15)),
        squareness=tuple(draw_normal(mean, 0.18) for mean in (0.05, 0.05, 0.55, 0.3)),
        fullness=tuple(draw_log_normal(median, 0.22) for median in (1.55, 2.05, 1.65, 1.0)),
        nipple_mm=draw_log_normal(3, 0.35),
        wall_curvatures_1_mm=(draw_normal(0.012, 0.0038), draw_normal(0.004, 0.0014)),
        wall_slopes=(draw_normal(0.26, 0.1), draw_normal(0.13, 0.05)),
        wall_depth_ratio=draw_log_normal(0.1, 0.25),
        gland_offset=(draw_normal(0.1, 0.1), draw_normal(0.03, 0.12)),
        lobule_mm=draw_log_normal(1.8, 0.22),
        laciness=draw_normal(1.33, 0.25),
        fat_shift=draw_normal(0, 0.35),
        gland_shift=draw_normal(0, 0.45),
    )
    return patient, rng


def compute_limiting_factor(size_mm: float, max_size_mm: float | None) -> float:
    """Return the factor (1 + (size / max)¹⁶)^(-1/16), which brings a size under its limit and keeps sizes distinct."""
    return float((1 + min(size_mm / max_size_mm, 1e9) ** 16) ** (-1 / 16)) if max_size_mm else 1
