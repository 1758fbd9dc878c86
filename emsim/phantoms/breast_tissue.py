"""Breast tissue as an interpolation between the eight Wisconsin dispersion curves (Zastrow et al. 2008).

Curve 0 is the fat with the lowest water content, and curve 7 the gland with the highest. At the curve position k + p,
in interval k with 0 ≤ p ≤ 1, the complex relative permittivity at each frequency f is

    ε(f) = (1 - p) ε_k(f) + p ε_(k+1)(f)

This differs from an interpolation of the Cole-Cole parameters.
"""

from functools import cache

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.materials.built_in import BREAST_CURVE_NAMES
from emsim.materials.tissues import Tissue
from emsim.scene.layout import MixtureTable

SKIN_MATERIAL_INDEX, MUSCLE_MATERIAL_INDEX = 1, 2
_FIRST_BLEND_INDEX = 3
_INTERVAL_TISSUE_CLASSES = [Tissue.FAT] * 3 + [Tissue.TRANSITIONAL] + [Tissue.GLAND] * 3


@cache
def build_breast_mixture_table(level_count: int, with_muscle: bool) -> MixtureTable:
    """Return the mixtures: skin, muscle, and then `level_count` + 1 blends for each of the seven intervals."""
    mixtures = [{"skin": 1.0}, {"muscle" if with_muscle else "skin": 1.0}]
    tissue_classes = [Tissue.SKIN, Tissue.MUSCLE]
    for interval_index, tissue_class in enumerate(_INTERVAL_TISSUE_CLASSES):
        lower_curve, upper_curve = BREAST_CURVE_NAMES[interval_index : interval_index + 2]
        mixtures += [
            {lower_curve: 1 - level / level_count, upper_curve: level / level_count} for level in range(level_count + 1)
        ]
        tissue_classes += [tissue_class] * (level_count + 1)
    return MixtureTable.from_mixtures(mixtures, tissue_classes)


def compute_blend_indices(interval_indices: Integers, blend_fractions: Floats, level_count: int) -> Integers:
    """Return the material indices of the blends nearest to `blend_fractions` in the given intervals."""
    return (
        _FIRST_BLEND_INDEX
        + interval_indices.astype(np.uint16) * (level_count + 1)
        + np.rint(blend_fractions * level_count)
    ).astype(np.uint16)


def quantise_curve_positions(curve_positions: Floats, level_count: int) -> Integers:
    """Return the material indices of the blends nearest to `curve_positions`, which are from 0 to 7."""
    interval_indices = np.minimum(curve_positions.astype(np.uint16), len(_INTERVAL_TISSUE_CLASSES) - 1)
    return compute_blend_indices(interval_indices, curve_positions - interval_indices, level_count)
