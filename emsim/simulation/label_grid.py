"""The spec of the grid on which a scene's label maps are stored."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from emsim.core.constants import GHZ, Floats
from emsim.core.errors import InputError
from emsim.core.spec import Count, Lengths, Point, Spec
from emsim.scene.parts import Gigahertz

_MAX_CELLS_PER_AXIS = 1024


def _wrap_scalar(value: Any) -> Any:
    return (value,) if isinstance(value, int | float) else value


class LabelGrid(Spec):
    """The maps that are stored as labels, and their grid, which is independent of the solver's mesh."""

    size_mm: Lengths | None = None
    """The size of the grid along each axis. Give it together with `shape`, or neither for the default grid."""
    shape: tuple[Annotated[Count, Field(le=_MAX_CELLS_PER_AXIS)], ...] | None = None
    """The number of cells along each axis."""
    center_mm: Point | None = None
    """The position of the grid's centre. The default is the origin."""
    property_maps_ghz: Annotated[tuple[Gigahertz, ...], BeforeValidator(_wrap_scalar), Field(max_length=64)] = ()
    """The frequencies at which to store maps of permittivity and conductivity. They need not lie in the band."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.size_mm is None) != (self.shape is None) or (self.center_mm and not self.size_mm):
            remedy = "Give size_mm and shape, or omit them and center_mm for the default grid."
            raise InputError("shape" if self.size_mm else "size_mm", "is missing", remedy)
        if len(set(self.property_maps_ghz)) < len(self.property_maps_ghz):
            raise InputError("property_maps_ghz", "lists a frequency twice", "Remove the repeat.")
        return self

    def get_property_frequencies_hz(self) -> Floats:
        return np.array([frequency_ghz * GHZ for frequency_ghz in self.property_maps_ghz])

    def require_axis_count(self, axis_count: int) -> None:
        if any(
            values is not None and len(values) != axis_count for values in (self.size_mm, self.shape, self.center_mm)
        ):
            raise InputError("labels", "has lists of the wrong length", f"Give {axis_count} numbers each.")


def merge_label_grids(grids: Sequence[LabelGrid]) -> LabelGrid:
    """Return a grid that covers all of `grids`, which have sizes, with cells as small as the smallest of theirs."""
    if len(set(grids)) == 1:
        return grids[0]
    sizes_mm, shapes = (np.array([getattr(grid, key) for grid in grids]) for key in ("size_mm", "shape"))
    centres_mm = np.array([grid.center_mm or (0,) * sizes_mm.shape[1] for grid in grids])
    size_mm = (sizes_mm + 2 * np.abs(centres_mm)).max(axis=0)
    shape = np.minimum(np.round(size_mm * (shapes / sizes_mm).max(axis=0)), _MAX_CELLS_PER_AXIS).astype(int)
    return grids[0].replace(size_mm=size_mm.tolist(), shape=shape.tolist(), center_mm=None)
