"""The translation of any geometry."""

from dataclasses import dataclass, replace

from emsim.core.constants import Floats, Integers
from emsim.geometry.base import Geometry
from emsim.geometry.shapes import Box
from emsim.geometry.volume import Volume


def translate_geometry(geometry: Geometry, offset_mm: Floats) -> Geometry:
    """Return a 3D `geometry` moved by `offset_mm`. A box or volume keeps its type, which solvers sample exactly."""
    if isinstance(geometry, Box):
        low_mm, high_mm = (geometry.get_bounds() + offset_mm).tolist()
        return geometry.replace(min_mm=low_mm, max_mm=high_mm)
    if isinstance(geometry, Volume):
        return replace(geometry, origin_mm=geometry.origin_mm + offset_mm)
    return _TranslatedGeometry(geometry, offset_mm)


@dataclass(frozen=True, eq=False)
class _TranslatedGeometry(Geometry):
    original: Geometry
    offset_mm: Floats

    def _to_original(self, x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats, Floats]:
        return x - self.offset_mm[0], y - self.offset_mm[1], z - self.offset_mm[2]

    def get_dimension_count(self) -> int:
        return 3

    def get_bounds(self) -> Floats:
        return self.original.get_bounds() + self.offset_mm

    def get_extended_bounds(self) -> Floats:
        return self.original.get_extended_bounds() + self.offset_mm

    def get_feature_sizes(self) -> Floats:
        return self.original.get_feature_sizes()

    def get_boundary_planes(self, axis: int) -> Floats | None:
        planes_mm = self.original.get_boundary_planes(axis)
        return None if planes_mm is None else planes_mm + float(self.offset_mm[axis])

    def get_flat_face_coordinates(self, axis: int) -> Floats:
        return self.original.get_flat_face_coordinates(axis) + float(self.offset_mm[axis])

    def rasterise_materials(self, index_grid: Integers, x: Floats, y: Floats, z: Floats, material_index: int) -> None:
        self.original.rasterise_materials(index_grid, *self._to_original(x, y, z), material_index)

    def sample_material_indices(self, points: Floats) -> Integers:
        return self.original.sample_material_indices(points - self.offset_mm)

    def estimate_signed_distance(self, x: Floats, y: Floats, z: Floats) -> Floats:
        return self.original.estimate_signed_distance(*self._to_original(x, y, z))
