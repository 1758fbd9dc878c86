"""The built-in phantoms. Each line makes a class available by its `kind` in scenes, and as `emsim.ClassName`.

This module holds only imports. The `as` clause marks a name as exported for type checkers and editors.
"""

from emsim.phantoms.mri.label_volume import LabelVolume as LabelVolume
from emsim.phantoms.mri.lisbon import LisbonBreast as LisbonBreast
from emsim.phantoms.mri.lisbon_axilla import LisbonAxilla as LisbonAxilla
from emsim.phantoms.mri.victre import VictreBreast as VictreBreast
from emsim.phantoms.mri.wisconsin import Wisconsin as Wisconsin
from emsim.phantoms.parametric.frustum import AxillaFrustum as AxillaFrustum
from emsim.phantoms.parametric.layered import Hemisphere as Hemisphere
from emsim.phantoms.parametric.layered import Slab as Slab
from emsim.phantoms.parametric.slices import BreastSlice as BreastSlice
from emsim.phantoms.parametric.synthetic_breast import SyntheticBreast as SyntheticBreast
