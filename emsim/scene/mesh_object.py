"""An object read from a CAD or mesh file."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from emsim.core.constants import LIGHT_SPEED, MM, UNITS_MM, Floats, Integers
from emsim.core.errors import InputError, suggest_name
from emsim.core.spec import FrozenDict, Number, Point3, Positive, Spec, Table
from emsim.formats.mesh_files import Part, PartFile, close_surface
from emsim.formats.part_files import STEP_SUFFIXES, SURFACE_SUFFIXES, read_parts
from emsim.geometry.base import Geometry
from emsim.geometry.pose import Pose, build_rotation_matrix
from emsim.scene.layout import Body, MixtureTable

Unit = Literal["um", "mm", "cm", "m", "in", "mil"]

# A declared unit is doubted if the model is outside both the range in mm and the range in wavelengths.
_PLAUSIBLE_SIZES_MM = 1, 2500
_PLAUSIBLE_SIZES_WAVELENGTHS = 1 / 20, 20
_MAX_LISTED_NAMES = 6


def _convert_keys_to_text(table: Any) -> Any:
    return {str(key): value for key, value in table.items()} if isinstance(table, dict) else table


class MeshObject(Spec):
    """The solids of a file, which are scaled, rotated about the file's origin, and then translated by `offset_mm`."""

    shape: Literal["mesh"] = "mesh"
    material: str | None = None
    """The name of the object's material: a built-in one, one of the scene's `materials`, or "metal".

    With `materials`, it applies to the parts that those do not name.
    """
    materials: Annotated[Table[str, str], BeforeValidator(_convert_keys_to_text)] = FrozenDict()
    """The material of each part, body or assembly of a STEP file, or of each group of a mesh, by name or number."""
    exclude: Annotated[tuple[str, ...], Field(max_length=5000)] = ()
    """The names of the parts or groups to leave out."""
    name: str | None = None
    """A name for the object in messages."""
    path: Path
    """A STEP, STL, OBJ or PLY file, or a mesh from Gmsh (.msh), Abaqus (.inp), Nastran (.nas, .bdf) or VTK."""
    unit: Unit | None = None
    """The length unit of the file. It overrides that of a STEP file, and the other formats require it."""
    group_array: str | None = None
    """The name of the integer cell data that holds a VTK file's groups, if it has several such arrays."""
    scale: Positive = 1
    """A scale factor, in addition to the conversion from `unit`."""
    rotation_deg: tuple[Number, Number, Number] = (0, 0, 0)
    """The rotation about x, then y, then z."""
    offset_mm: Point3 = (0, 0, 0)
    """The translation, which is applied last."""

    @model_validator(mode="after")
    def _check_required_keys(self) -> Self:
        if self.material is None and not self.materials:
            raise InputError("material", "is missing", "Add it, or give each part one in materials.")
        if not self.unit and self.path.suffix.lower() not in STEP_SUFFIXES:
            raise InputError("unit", "is missing", "Add it, because only a STEP file states its own.")
        return self

    def _read_file(self) -> PartFile:
        return read_parts(self.path, self.group_array)

    def _to_millimetres(self, part_file: PartFile, vertices: Floats) -> Floats:
        unit_mm = UNITS_MM[self.unit] if self.unit else part_file.unit_mm or 1
        return vertices * (unit_mm * self.scale) @ build_rotation_matrix(self.rotation_deg).T + self.offset_mm

    def require_plausible_size(self, max_frequency_hz: float) -> None:
        """Raise InputError if the unit that the file declares gives a size that is absurd for the band."""
        if self.unit or self.scale != 1:
            return
        part_file, wavelength_mm = self._read_file(), LIGHT_SPEED / max_frequency_hz / MM
        size = float(np.ptp(np.concatenate([part.vertices for part in part_file.parts]), axis=0).max())
        size_mm = size * (part_file.unit_mm or 1)
        limits_mm = np.array([_PLAUSIBLE_SIZES_MM, np.multiply(_PLAUSIBLE_SIZES_WAVELENGTHS, wavelength_mm)])
        if not limits_mm[:, 0].min() <= size_mm <= limits_mm[:, 1].max():
            likely_unit = min(("um", "mm", "m"), key=lambda unit: abs(np.log(size * UNITS_MM[unit] / wavelength_mm)))
            cause = f"is {size_mm:.3g} mm across in its declared unit, and the wavelength is {wavelength_mm:.3g} mm"
            remedy = (
                f'Its unit is probably wrong: unit = "{likely_unit}" makes it {size * UNITS_MM[likely_unit]:.4g} mm. '
                "If the size is right, set unit to the declared one."
            )
            raise InputError(str(self.path), cause, remedy)

    def _assign_materials(self, part_file: PartFile) -> dict[str, list[tuple[Part, bool]]]:
        """Return the parts of each material, each with whether `materials` names it."""
        known_names = dict.fromkeys(name.lower() for part in part_file.parts for name in part.names)
        for name in (*self.materials, *self.exclude):
            if name.lower() not in known_names:
                raise InputError(str(self.path), f"has no part '{name}'", suggest_name(name, list(known_names)[:50]))
        choices = {name.lower(): material.lower() for name, material in self.materials.items()}
        choices |= dict.fromkeys(map(str.lower, self.exclude), "")
        parts_by_material: dict[str, list[tuple[Part, bool]]] = {}
        for part in part_file.parts:
            choice = next((choices[name.lower()] for name in part.names if name.lower() in choices), None)
            if choice == "" or (choice is None and part.is_optional):
                continue
            if choice is None and self.material is None:
                remedy = "Add it to materials or to exclude, or give a material for all the other parts."
                raise InputError(str(self.path), f"has the part '{part.names[0]}', which has no material", remedy)
            parts_by_material.setdefault(choice or (self.material or "").lower(), []).append((part, bool(choice)))
        if not parts_by_material:
            raise InputError(str(self.path), "has no part that is not excluded", "Remove some names from exclude.")
        return parts_by_material

    def build_geometries(self, pose: Pose | None = None) -> list[tuple[Geometry, str]]:
        """Return the geometries and their materials, the largest first, so that none hides one that it encloses."""
        from emsim.geometry.mesh_parts import split_flat_sheets, split_surface  # imports Numba
        from emsim.geometry.surface import Surface

        part_file, geometries = self._read_file(), list[tuple[Geometry, str]]()

        def to_world(vertices: Floats) -> Floats:
            points_mm = self._to_millimetres(part_file, vertices)
            return pose.to_world(points_mm) if pose else points_mm

        for material, parts in self._assign_materials(part_file).items():
            solids = [(part.vertices, part.faces) for part, _ in parts if part.is_solid]
            if surfaces := tuple(part for part, _ in parts if not part.is_solid):
                try:
                    solids.append(close_parts(self.path, surfaces))
                except InputError:
                    vertices, faces = _concatenate_meshes([(part.vertices, part.faces) for part in surfaces])
                    is_named = all(is_named for part, is_named in parts if not part.is_solid)
                    if not (sheets := split_flat_sheets(to_world(vertices), faces) if is_named else []):
                        raise
                    geometries += [(sheet, material) for sheet in sheets]
            if solids:
                vertices, faces = _concatenate_meshes(solids)
                surface = Surface(to_world(vertices), faces)
                # As a box or a plate, a substrate gets mesh lines on its faces.
                shells = [surface] if self.path.suffix.lower() in SURFACE_SUFFIXES else split_surface(surface, material)
                geometries.append((shells[0] if len(shells) == 1 else surface, material))
        return sorted(geometries, key=lambda item: -np.prod(np.ptp(item[0].get_bounds(), axis=0)))

    def build_bodies(self, location: str, is_conductor: Callable[[str], bool]) -> Iterator[Body]:
        """Yield a body for each material. Metal follows the dielectrics that it touches, so that they cut none of it.

        Closed surfaces keep the order of their sizes, because they may enclose each other.
        """
        geometries = self.build_geometries()
        if all(part.is_solid or part.is_optional for part in self._read_file().parts):
            geometries.sort(key=lambda item: is_conductor(item[1]))
        for geometry, material in geometries:
            name = f"{location}, {material}" if len(geometries) > 1 else location
            yield Body(name, geometry, MixtureTable.from_material(material))

    def build_body(self, location: str) -> Body:
        """Return all parts as one body of `material`."""
        (geometry, material), *_ = self.replace(materials={}, material=self.material or "-").build_geometries()
        return Body(location, geometry, MixtureTable.from_material(material))


def _concatenate_meshes(meshes: list[tuple[Floats, Integers]]) -> tuple[Floats, Integers]:
    offsets = np.cumsum([0, *(len(vertices) for vertices, _ in meshes)])
    return np.concatenate([vertices for vertices, _ in meshes]), np.concatenate(
        [faces + offset for (_, faces), offset in zip(meshes, offsets, strict=False)]
    )


@lru_cache(maxsize=64)
def close_parts(path: Path, surfaces: tuple[Part, ...]) -> tuple[Floats, Integers]:
    """Return the vertices and triangles of the volume that `surfaces` enclose together, or raise InputError."""
    try:
        vertices, faces = _concatenate_meshes([(part.vertices, part.faces) for part in surfaces])
        return close_surface(path, vertices, faces, reorient=True)
    except InputError as error:
        names = ", ".join(part.names[0] for part in surfaces[:_MAX_LISTED_NAMES])
        names += " and others" * (len(surfaces) > _MAX_LISTED_NAMES)
        cause = f"has {len(surfaces)} open surface{'s' * (len(surfaces) > 1)} ({names}), which enclose no solid"
        remedy = (
            "Close or thicken them in the CAD program, or list them in exclude. "
            "A flat surface that materials names as metal is a sheet."
        )
        raise InputError(str(path), cause, remedy) from error
