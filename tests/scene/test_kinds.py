"""The registries of antenna designs and phantoms."""

from types import ModuleType
from typing import Literal

import pytest

import emsim
from emsim.antennas.designs import DESIGN_CLASSES
from emsim.phantoms.kinds import PHANTOM_CLASSES
from emsim.scene.kinds import collect_kinds


class DesignWithoutKind(emsim.Antenna):
    pass


class DesignWithInheritedKind(emsim.Dipole):
    pass


class DesignWithUpperCaseKind(emsim.Antenna):
    kind: Literal["Horn"] = "Horn"


def test_registered_classes_are_exported_under_unique_names():
    for spec_class in (*DESIGN_CLASSES.values(), *PHANTOM_CLASSES.values()):
        assert getattr(emsim, spec_class.__name__) is spec_class
        assert emsim.__all__.count(spec_class.__name__) == 1


@pytest.mark.parametrize(
    ("spec_class", "message"),
    [
        (DesignWithoutKind, "needs a field `kind"),
        (DesignWithInheritedKind, "needs a field `kind"),
        (DesignWithUpperCaseKind, "needs a field `kind"),
        (emsim.Slab, "is not a subclass of Antenna"),
    ],
)
def test_invalid_registry_entry_is_rejected_by_name(spec_class, message):
    registry = ModuleType("registry")
    registry.Dipole, registry.Horn = emsim.Dipole, spec_class
    with pytest.raises(TypeError, match=f"registry.Horn {message}"):
        collect_kinds(registry, emsim.Antenna)
