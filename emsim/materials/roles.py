"""The role of each material in the labels: its tissue class, and whether a lesion made of it is malignant.

A material states its role with `tissue_class` and `malignant`. Its name gives the default, and is parsed only here.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from emsim.core.errors import InputError
from emsim.core.spec import FrozenDict
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS, Tissue

# In order of precedence. Each pattern is matched at the start of a word.
_CLASS_PATTERNS = {
    Tissue.TUMOUR: "tumou?r|malignan|benign|cancer|carcinoma|lesion",
    Tissue.NODE: "node|lymph",
    Tissue.SKIN: "skin",
    Tissue.MUSCLE: "muscle",
    Tissue.LUNG: "lung",
    Tissue.TRANSITIONAL: "transition|mixed",
    Tissue.GLAND: "gland|fibro",
    Tissue.FAT: "fat|adipos",
}
_WORD_START, _WORD_END = "(?<![a-z])", "(?![a-z])"
_NEGATION_PREFIX = f"{_WORD_START}(?:non?|not|without)[^a-z]*"
_ANY_CLASS_PATTERN = f"(?:{'|'.join(_CLASS_PATTERNS.values())})"
_NEGATED_CLASS_PATTERN = (
    f"{_NEGATION_PREFIX}{_ANY_CLASS_PATTERN}[a-z]*"
    f"|{_WORD_START}{_ANY_CLASS_PATTERN}(?:[a-z]*[^a-z]+)?(?:free|less){_WORD_END}"
)
_BENIGN_PATTERN = f"benign|fibroadenoma|cysts?{_WORD_END}|{_NEGATION_PREFIX}(?:malignan|cancer)"


class MaterialRole(NamedTuple):
    tissue_class: Tissue | None = None
    """None if the material states no class and its name implies none."""
    is_malignant: bool = True
    """Applies only where the material fills a lesion."""


@lru_cache(maxsize=256)
def infer_tissue_class(material_name: str) -> Tissue | None:
    """Return the class that a name implies, such as FAT for "fat-low". Raise InputError if the name negates a class."""
    name = material_name.lower()
    if negation := re.search(_NEGATED_CLASS_PATTERN, name):
        cause = f"the name is ambiguous, because '{negation[0]}' negates a tissue class"
        remedy = (
            'Give the material a tissue_class, such as "fat", "gland" or "other". '
            'For a benign lesion, give tissue_class = "tumour" and malignant = false.'
        )
        raise InputError(f"materials.{material_name}", cause, remedy)
    return next(
        (tissue for tissue, pattern in _CLASS_PATTERNS.items() if re.search(f"{_WORD_START}({pattern})", name)), None
    )


@lru_cache(maxsize=256)
def _infer_malignancy(material_name: str) -> bool:
    """Return False if the name denotes a benign lesion."""
    return not re.search(_BENIGN_PATTERN, re.sub(f"{_NEGATION_PREFIX}benign", "", material_name.lower()))


def _resolve_role(name: str, material: Material) -> MaterialRole:
    return MaterialRole(
        Tissue[material.tissue_class.upper()]
        if material.tissue_class
        else infer_tissue_class(name) or infer_tissue_class(material.base or ""),
        _infer_malignancy(name) if material.malignant is None else material.malignant,
    )


_BUILT_IN_ROLES = FrozenDict({name: _resolve_role(name, material) for name, material in BUILT_IN_MATERIALS.items()})


@dataclass(frozen=True)
class MaterialRoles:
    """The roles of the built-in materials and of a scene's materials. It is hashable, for use in cache keys."""

    user_defined: Mapping[str, MaterialRole] = field(default_factory=FrozenDict)
    """By lower-case material name."""

    def get_role(self, material_name: str) -> MaterialRole:
        name = material_name.lower()
        return self.user_defined.get(name) or _BUILT_IN_ROLES.get(name) or MaterialRole()

    def get_tissue_class(self, material_name: str, default: Tissue = Tissue.OTHER) -> Tissue:
        """Return the material's class, or `default` if it states none and its name implies none."""
        tissue_class = self.get_role(material_name).tissue_class
        return default if tissue_class is None else tissue_class


def resolve_roles(materials: Mapping[str, Material]) -> MaterialRoles:
    """Return the roles for a scene that defines `materials`. Raise InputError for an ambiguous name."""
    return MaterialRoles(FrozenDict({name.lower(): _resolve_role(name, item) for name, item in materials.items()}))
