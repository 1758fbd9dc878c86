"""The built-in materials, and the tissue classes."""

from enum import IntEnum

from emsim.core.spec import FrozenDict
from emsim.materials.built_in import BUILT_IN_DEFINITIONS
from emsim.materials.model import Material

METAL = "metal"


class Tissue(IntEnum):
    """The classes of a stored tissue map."""

    BACKGROUND = 0
    SKIN = 1
    FAT = 2
    TRANSITIONAL = 3
    GLAND = 4
    TUMOUR = 5
    MUSCLE = 6
    OTHER = 7
    NODE = 8
    LUNG = 9


BUILT_IN_MATERIALS = FrozenDict({name: Material.model_validate(table) for name, table in BUILT_IN_DEFINITIONS.items()})
