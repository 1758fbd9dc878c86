"""What the inclusions of a scene may be in the other samples of its recipe."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from emsim.core.spec import Length, NonNegativeInteger, Point3, Spec
from emsim.geometry.shapes import check_corners
from emsim.scene.parts import ZoneLimits


class ObjectZone(Spec):
    """The region, minimum width and materials that one object can have. They shape the mesh instead of the object."""

    index: NonNegativeInteger | None = None
    """The object's index in `objects`. It is unset if this sample lacks the object."""
    min_mm: Point3
    """The lowest corner of the region that the object can occupy."""
    max_mm: Point3
    """The highest corner of that region."""
    smallest_mm: Length
    """The minimum width of the object."""
    materials: Annotated[tuple[str, ...], Field(min_length=1)]
    """The names of the materials that the object can have."""

    @model_validator(mode="after")
    def _check_corners(self) -> Self:
        check_corners(self.min_mm, self.max_mm)
        return self


class InclusionBounds(ZoneLimits):
    """Bounds over all samples of a recipe. The mesh, the material fit and the label shapes follow these, not a draw."""

    object_zones: tuple[ObjectZone, ...] = ()
    """The zone of each object that the recipe treats as an inclusion."""
    sampled_materials: tuple[str, ...] = ()
    """The materials with drawn values that only inclusions use. The zones list their extremes instead."""
    tumour_slot_count: Annotated[NonNegativeInteger, Field(le=10_000)] = 0
    """The minimum number of label rows for the tumours in the phantom and the objects."""

    def apply_overrides(self, overrides: ZoneLimits) -> Self:
        """Return a copy in which each limit that `overrides` sets replaces the recipe's."""
        changes = {key: value for key in ZoneLimits.model_fields if (value := getattr(overrides, key)) is not None}
        return self.replace(**changes) if changes else self
