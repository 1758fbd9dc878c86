"""The base class of phantoms, and the anatomy that each one builds."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import pi
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from emsim.core.constants import Floats
from emsim.core.spec import Spec
from emsim.materials.roles import MaterialRoles
from emsim.scene.layout import Body

SeededValues = Mapping[str, float | tuple[float, ...]]
"""The dimensions and proportions of a random anatomy, by names that end in their units."""
Placement = Literal["uniform", "clinical"]


def create_landmarks(
    nipple_mm: Sequence[float] | Floats, outward: Sequence[float], headward: Sequence[float]
) -> Floats:
    """Return `Anatomy.landmarks_mm` from the nipple's position and two unit vectors."""
    return np.asarray(np.add([(0, 0, 0), outward, headward], nipple_mm), float)


@dataclass(frozen=True)
class Lesion:
    """The position, size and class of a simulated tumour."""

    center_mm: tuple[float, ...]
    diameter_mm: float
    """The diameter of the sphere of equal volume or, in 2D, of the circle of equal area."""
    malignant: bool

    @staticmethod
    def from_size(center_mm: tuple[float, ...], size: float, malignant: bool) -> "Lesion":
        """Create a lesion from `size`, its volume in mm³ or, in 2D, its area in mm².

        In n = 2 or 3 dimensions, size = π dⁿ / (2 n) for the equivalent diameter d.
        """
        return Lesion(center_mm, float((2 * len(center_mm) * size / pi) ** (1 / len(center_mm))), malignant)


@dataclass(frozen=True)
class SphericalSurface:
    """A spherical surface with its apex on the z axis, at z = `apex_mm`. An infinite radius gives a plane."""

    apex_mm: float
    radius_mm: float


@dataclass(frozen=True, eq=False)
class Anatomy:
    bodies: tuple[Body, ...]
    """Later bodies replace earlier ones where they overlap."""
    tumour_bounds: Floats
    """The lower and upper corners, in mm, of the box in which tumours may be placed."""
    labels: Mapping[str, int | float] = field(default_factory=dict)
    """Scalar labels that are stored with each sample."""
    native_lesions: tuple[Lesion, ...] | None = None
    """The patient's tumours, largest first. None if the phantom cannot have any, or they were removed."""
    reference_surface: SphericalSurface | None = None
    """The surface from which depths and angles are measured."""
    node_sites_mm: tuple[Floats, ...] = ()
    """The positions at which a lymph node's `site` places it."""
    seeded_values: SeededValues = field(default_factory=dict)
    """The values that were drawn from the seed of a voxel model."""
    landmarks_mm: Floats | None = None
    """Three points that define a breast's quadrants: the nipple, one outwards of it, and one towards the head."""
    default_placement: Placement = "uniform"
    """The distribution of the positions of tumours that do not state one."""


class Phantom(Spec):
    """The base class of phantoms. A subclass declares a `kind` and its parameters as fields.

    If it has a `seed` field, a recipe draws a different seed for each sample.
    """

    source_credits: ClassVar[tuple[str, ...]] = ()
    """The citations that the source of the anatomy asks for. A dataset's card and metadata list them."""

    @abstractmethod
    def build_anatomy(self, has_added_tumours: bool, roles: MaterialRoles) -> Anatomy:
        """Return the phantom's bodies and labels.

        `has_added_tumours` is True if the scene lists tumours, even if none is present in this sample. `roles` gives
        the tissue classes of the scene's materials.
        """

    @abstractmethod
    def get_default_label_grid(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """Return the default size in mm, and the shape, of the stored label maps, which are centred on the origin.

        They must be the same for every seed and patient.
        """

    def compute_seeded_values(self) -> SeededValues:
        """Return each value that `seed` may determine. A dataset stores them as `parameters/phantom.KEY`."""
        return {}

    def list_input_files(self) -> list[Path]:
        """Return the files that the phantom reads."""
        return []
