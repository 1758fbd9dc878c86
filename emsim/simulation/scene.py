"""The Scene: everything that one simulation needs, as immutable data."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from emsim.antennas.arrays import AnyArray
from emsim.antennas.placement import PlacedAntenna
from emsim.core.display import render_html_table
from emsim.core.errors import InputError
from emsim.core.spec import FrozenDict, Number, Spec, Table
from emsim.formats.image_files import list_image_files
from emsim.geometry.shapes import Box, Circle, Cylinder, Ellipse, Ellipsoid, Polygon, Sphere, Wire
from emsim.materials.model import Material
from emsim.materials.roles import MaterialRoles, resolve_roles
from emsim.materials.tissues import METAL
from emsim.phantoms.kinds import AnyPhantom
from emsim.phantoms.lesions.nodes import NODE_SERIES, LymphNode
from emsim.phantoms.lesions.tumours import Tumour
from emsim.scene.inclusion_bounds import InclusionBounds
from emsim.scene.mesh_object import MeshObject
from emsim.scene.parts import Accuracy, Fields, Frequencies, Mesh, Probes, Symmetry
from emsim.scene.ports import AnyPort, Load, PlaneWave
from emsim.scene.series import Series
from emsim.scene.toml_files import write_toml
from emsim.scene.voxels import Voxels
from emsim.simulation.cohorts import Cohort
from emsim.simulation.label_grid import LabelGrid
from emsim.simulation.scene_references import resolve_references
from emsim.simulation.scene_summary import format_repr, summarise_tables
from emsim.simulation.scene_tables import (
    Sources,
    convert_to_tables,
    evaluate_tables,
    require_used_names,
    restore_sources,
)

AnyObject = Annotated[
    Box | Sphere | Ellipsoid | Cylinder | Wire | Circle | Ellipse | Polygon | Voxels | MeshObject,
    Field(discriminator="shape"),
]
SERIES_BY_LIST: Mapping[str, Mapping[str, Series]] = {"nodes": NODE_SERIES}
"""For each list of a scene, the keys of its items that index a standard series."""


class Scene(Spec):
    """Everything that one simulation needs: the geometry, the materials, the sources and the frequencies."""

    solver: Literal["fdtd", "mom"]
    """The solver: "fdtd" is the 3D finite-difference time-domain method, and "mom" the 2D method of moments."""
    frequencies: Frequencies
    """The frequencies at which S is computed."""
    description: str = ""
    """Free text, which has no effect on the result."""
    variables: Annotated[Table[str, Number], Field(exclude=True)] = FrozenDict()
    """Numbers by name. A string at any key that expects a number is an arithmetic expression of them."""
    scanner: Annotated[str | None, Field(exclude=True)] = None
    """A scanner from `emsim list`. It gives the solver, frequencies, background and antennas that the scene omits."""
    cohort: Annotated[Cohort | Literal["screening", "diagnostic"] | None, Field(exclude=True)] = None
    """In a recipe, a population of patients. It gives the phantom, the tumours and their materials."""
    background: str = "air"
    """The name of the material that fills all other space, and extends to infinity."""
    accuracy: Accuracy = "normal"
    """The preset for the mesh density and the solver's tolerances."""
    materials: Table[str, Material] = FrozenDict()
    """Materials by name. One with the name of a built-in material overrides it."""
    phantom: AnyPhantom | None = None
    """A model of a part of the body. It is placed first."""
    objects: Annotated[tuple[AnyObject, ...], Field(max_length=5000)] = ()
    """Shapes, which are placed in order after the phantom. Each replaces what it overlaps."""
    tumours: Annotated[tuple[Tumour, ...], Field(max_length=64)] = ()
    """Tumours to add to the phantom or the objects."""
    nodes: Annotated[tuple[LymphNode, ...], Field(max_length=64)] = ()
    """Lymph nodes to add, in 3D."""
    ports: Annotated[tuple[AnyPort, ...], Field(max_length=256)] = ()
    """Lumped and wave ports, in 3D. They are numbered in order, before those of `antennas` and then of `array`."""
    loads: Annotated[tuple[Load, ...], Field(max_length=5000)] = ()
    """Lumped RLC elements, in 3D."""
    antennas: Annotated[tuple[PlacedAntenna, ...], Field(max_length=256)] = ()
    """Antennas that are placed one by one, in 3D."""
    array: AnyArray | None = None
    """Copies of one antenna around a centre, in 3D. Its `kind` defaults to "ring"."""
    plane_wave: PlaneWave | None = None
    """An incident plane wave, in 3D. It is then the only source."""
    symmetry: Symmetry = Field(default_factory=Symmetry)
    """Mirror planes, in 3D. Each halves the cost."""
    probes: Probes | None = None
    """The transmitters and receivers, which a 2D scene requires."""
    field: Literal["scattered", "total"] | None = None
    """In 2D, whether `s` is the scattered field (the default) or the total field."""
    fields: Fields | None = None
    """The near field to record, and in 3D the far field, the surface currents and the powers."""
    calibration: Annotated[tuple[Literal["twin", "empty"], ...], Field(max_length=2)] = ()
    """The reference scenes to solve on the same mesh: "twin" omits the inclusions, and "empty" all tissue."""
    shortcuts: bool = True
    """If false, every sample and every 2D frequency is solved in full."""
    mesh: Mesh = Field(default_factory=Mesh)
    """Overrides of the automatic mesh."""
    labels: LabelGrid | None = None
    """The grid of the stored tissue map and tumour mask, and the frequencies of the property maps.

    The default grid is the phantom's own, enlarged to hold any tumour.
    """
    inclusion_bounds: InclusionBounds | None = None
    """Set by `Recipe.draw`, so that a sample has the same mesh and labels when it is solved by itself."""

    is_root: ClassVar[bool] = True

    @model_validator(mode="wrap")
    @classmethod
    def _evaluate_tables(cls, data: Any, handler: Any) -> Any:
        if not isinstance(data, dict):
            return handler(data)
        tables, sources = evaluate_tables(resolve_references(data), cls)
        scene = handler(tables)
        vars(scene)["_sources"] = sources  # not a private attribute, which would be part of the scene's equality
        return scene

    def _get_sources(self) -> Sources:
        return dict(vars(self).get("_sources", {}))

    def __repr__(self) -> str:
        return format_repr("Scene", self._summarise())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return render_html_table(self._summarise(), "Scene")

    def _summarise(self) -> dict[str, Any]:
        return summarise_tables(self.to_tables(with_classes=True))

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some fields replaced. Its expressions are evaluated again.

        Args:
            changes: The new value of each field. `variables` need name only the variables that change.
        """
        if isinstance(variables := changes.get("variables"), Mapping):
            changes["variables"] = self.variables | {str(name).lower(): value for name, value in variables.items()}
        scene = self.model_validate(restore_sources(self, self._get_sources(), changes))
        if new_names := sorted(scene.variables.keys() - self.variables.keys()):
            require_used_names(new_names, scene._get_sources())
        return scene

    def to_tables(self, *, with_defaults: bool = False, with_classes: bool = False) -> dict[str, Any]:
        """Return the scene as the tables of a TOML file, with its variables and expressions.

        Args:
            with_defaults: Whether to include the keys that were not given.
            with_classes: Whether a subclass of `Antenna` gives its class as `kind`, and its fields, or else its board.
        """
        tables = convert_to_tables(self, self._get_sources(), with_defaults=with_defaults, with_classes=with_classes)
        return {key: value for key, value in tables.items() if key != "variables" or value}

    def to_toml(self, path: str | Path | None = None) -> str:
        """Return the scene as TOML, from which `load_scene` reads an equal scene.

        Args:
            path: A .toml file to write. The paths of input files are then relative to it.
        """
        return write_toml(self.to_tables(), path)

    @cached_property
    def material_roles(self) -> MaterialRoles:
        return resolve_roles(self.materials)

    @cached_property
    def effective_bounds(self) -> InclusionBounds:
        """The `inclusion_bounds`, with the user's overrides from [mesh]."""
        return (self.inclusion_bounds or InclusionBounds()).apply_overrides(self.mesh)

    @property
    def dimensions(self) -> int:
        """2 or 3, according to the solver."""
        return 3 if self.solver == "fdtd" else 2

    @property
    def port_count(self) -> int:
        """The number of ports, including those of antennas. Ports with the same `feed` count as one."""
        feed_count = len({port.feed or index for index, port in enumerate(self.ports)})
        feed_count += sum(antenna.design.board().feed_count for antenna in self.antennas)
        return feed_count + (
            len(self.array.list_positions()[0]) * self.array.antenna.board().feed_count if self.array else 0
        )

    @property
    def view_count(self) -> int:
        """The number of positions of a moving array, or else 1."""
        return len(self.array.list_positions()) if self.array else 1

    @property
    def can_share_background(self) -> bool:
        """Whether perturbation solves apply. Fields, plane waves, symmetry and step limits need the whole domain.

        So do wave ports and complex references, whose S is a combination of all excitations.
        """
        full_domain_settings = (
            self.fields,
            self.plane_wave,
            self.symmetry.get_walls_by_axis(),
            self.mesh.steps,
            self.mesh.max_steps,
        )
        designs = [antenna.design for antenna in self.antennas] + ([self.array.antenna] if self.array else [])
        ports = chain(self.ports, *(design.board().ports for design in designs))
        return self.shortcuts and not any(full_domain_settings) and not any(port.changes_termination for port in ports)

    def require_solvable(self) -> None:
        """Raise InputError for a 3D scene without a source, which can only be drawn, described and exported."""
        if self.solver == "fdtd" and not (self.ports or self.antennas or self.array or self.plane_wave):
            raise InputError(
                "ports", "the scene has no port", "Add [[ports]], [[antennas]], an [array] or a [plane_wave]."
            )

    def list_input_files(self) -> list[Path]:
        """Return every file that the scene's objects, antennas and phantom read."""
        files = [path for item in self.objects if (path := getattr(item, "path", None))]
        designs = [antenna.design for antenna in self.antennas] + ([self.array.antenna] if self.array else [])
        files += [path for design in designs for path in design.list_input_files()]
        files += self.phantom.list_input_files() if self.phantom else []
        return [component_file for file in files for component_file in list_image_files(file)]

    @model_validator(mode="after")
    def _check_solver_keys(self) -> Self:
        if self.solver == "fdtd":
            invalid_keys, other_solver = [name for name in ("probes", "field") if getattr(self, name)], "mom"
        else:
            fdtd_keys = ("ports", "loads", "antennas", "array", "plane_wave", "nodes")
            invalid_keys, other_solver = [name for name in fdtd_keys if getattr(self, name)], "fdtd"
            invalid_keys += ["symmetry"] * bool(self.symmetry.get_walls_by_axis())
            common_mesh_keys = [
                "cell_mm",
                "smallest_tumour_mm",
                "refinement",
                "zone_min_mm",
                "zone_max_mm",
                "zone_materials",
            ]
            invalid_keys += [f"mesh.{name}" for name, value in self.mesh if value and name not in common_mesh_keys]
        if invalid_keys:
            raise InputError(
                invalid_keys[0], f'belongs to solver = "{other_solver}"', "Remove it, or change the solver."
            )
        if self.solver == "mom" and not self.probes:
            raise InputError("probes", "is missing", "Add [probes] with transmitters_mm, or count and radius_mm.")
        if self.probes and self.field and self.probes.field not in (None, self.field):
            raise InputError("field", "differs from probes.field", "Give only one.")
        if self.fields:
            self.fields.check_dimensions(self.dimensions)
            min_hz, max_hz = self.frequencies.to_hz()[[0, -1]]
            if (
                not min_hz * (1 - 1e-9)
                <= self.fields.get_frequencies_hz().min()
                <= self.fields.get_frequencies_hz().max()
                <= max_hz * (1 + 1e-9)
            ):
                raise InputError("fields.frequencies_ghz", "lie outside the scene's band", "Widen frequencies.")
        if self.labels:
            self.labels.require_axis_count(self.dimensions)
        return self

    @model_validator(mode="after")
    def _check_material_names(self) -> Self:
        names = [name.lower() for name in self.materials]
        for name in self.materials:
            if name.lower() == METAL or names.count(name.lower()) > 1:
                raise InputError(
                    f"materials.{name}",
                    "this name is reserved or defined twice",
                    "Choose another name. Names are case-insensitive.",
                )
        return self

    @model_validator(mode="after")
    def _resolve_derived_values(self) -> Self:
        """Evaluate the cached properties, so that their errors are reported when the scene is read."""
        _ = self.material_roles, self.effective_bounds
        return self
