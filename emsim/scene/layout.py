"""The Layout: a scene with its phantom and array expanded into bodies. It is the only input of a solver."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from emsim.core.constants import Array, Complexes, Floats, Integers, Mask
from emsim.core.devices import Device
from emsim.core.errors import EmsimError, InputError
from emsim.geometry.base import Geometry, merge_bounds
from emsim.materials.model import Material
from emsim.materials.roles import MaterialRoles
from emsim.materials.tissues import METAL, Tissue
from emsim.scene.parts import Accuracy, Fields, Mesh, Probes, Symmetry
from emsim.scene.ports import Load, LumpedElement, PlaneWave, Port, WavePort


@dataclass(frozen=True, eq=False)
class MixtureTable:
    """The materials that fill a geometry.

    Row i is the mixture of `materials` with the volume fractions `weights[i]`, and has the class `tissue_classes[i]`.
    """

    materials: tuple[str, ...]
    weights: Floats
    tissue_classes: Integers
    benign_rows: tuple[int, ...] = ()
    """The rows of tumour tissue that the source of an anatomy labels as benign."""
    is_property_map: bool = False
    """True if `materials` are generated from the range of a permittivity map, and not defined by the user."""

    def compute_malignant_mask(self, roles: MaterialRoles) -> Mask:
        """Return a mask of the tumour mixtures that neither their source nor their materials mark as benign."""
        has_benign_material = self.weights @ [not roles.get_role(name).is_malignant for name in self.materials] > 0.5
        is_labelled_benign = np.isin(np.arange(len(self.tissue_classes)), self.benign_rows)
        return np.asarray((self.tissue_classes == Tissue.TUMOUR) & ~has_benign_material & ~is_labelled_benign)

    def assign_tissue_classes(self, roles: MaterialRoles) -> "MixtureTable":
        """Return a copy in which each mixture has the tissue class of its main material."""
        material_classes = np.array([roles.get_tissue_class(name) for name in self.materials], np.uint8)
        return replace(self, tissue_classes=material_classes[self.weights.argmax(axis=1)])

    @staticmethod
    def from_mixtures(mixtures: Sequence[Mapping[str, float]], tissue_classes: Sequence[int]) -> "MixtureTable":
        """Return a table with one row for each mixture, which maps material names to volume fractions."""
        names = tuple(dict.fromkeys(name for mixture in mixtures for name in mixture))
        weights = np.array([[mixture.get(name, 0.0) for name in names] for mixture in mixtures])
        return MixtureTable(names, weights, np.array(tissue_classes, np.uint8))

    @staticmethod
    def from_material(material: str, tissue_class: Tissue = Tissue.OTHER) -> "MixtureTable":
        """Return a table with one row, of one material."""
        return MixtureTable.from_mixtures([{material.lower(): 1.0}], [tissue_class])


@dataclass(frozen=True, eq=False)
class Body:
    """A geometry and the materials that fill it."""

    name: str
    """Its location in the scene, for messages."""
    geometry: Geometry
    mixture_table: MixtureTable
    is_inclusion: bool = False
    """True if it must not shape the mesh, as for a tumour. A `Zone` represents it in mesh generation."""
    focus_bounds_mm: Floats | None = None
    """The bounds in mm of the part that needs full resolution, such as the breast on a chest. None means all of it."""
    conductivity_s_m: float | None = None
    """Set for metal that is not a perfect conductor."""
    is_host: bool | None = None
    """Whether tumours and nodes may lie in it. If None, its tissue class decides."""
    is_object: bool = False
    """True for an item of the scene's `objects`."""

    @property
    def is_metal(self) -> bool:
        return self.mixture_table.materials == (METAL,)


@dataclass(frozen=True, eq=False)
class Zone:
    """A box in mm that may contain inclusions of `materials`, each at least `min_width_mm` wide."""

    name: str
    bounds_mm: Floats
    materials: tuple[str, ...]
    min_width_mm: float
    includes_background: bool = False
    """True if the inclusions may also lie outside all other bodies."""
    is_object: bool = False
    """True for the zone of one object, which may overlap metal and ports."""
    planes_mm: tuple[Floats, ...] = ()
    """For a zone of voxels, the positions along each axis at which the 3D mesh should have a line."""


@dataclass(frozen=True, eq=False)
class Layout:
    """The bodies in order, each overriding the earlier ones, with the sources and the solver's settings.

    A material index is a row of all mixture tables concatenated. Index 0 is the background.
    """

    frequencies_hz: Floats
    materials: Mapping[str, Material]
    background: str
    bodies: tuple[Body, ...]
    zones: tuple[Zone, ...] = ()
    ports: Mapping[str, Port | WavePort] = field(default_factory=dict)
    loads: Mapping[str, Load] = field(default_factory=dict)
    plane_wave: PlaneWave | None = None
    symmetry: Symmetry = field(default_factory=Symmetry)
    probes: Probes | None = None
    fields: Fields | None = None
    is_total_field: bool = False
    calibration: tuple[str, ...] = ()
    accuracy: Accuracy = "normal"
    mesh: Mesh = field(default_factory=Mesh)
    device: Device = "cpu"
    material_roles: MaterialRoles = field(default_factory=MaterialRoles)
    sampled_materials: frozenset[str] = frozenset()
    """The materials with drawn values that only inclusions use."""
    shortcuts: bool = False
    """Whether a solver may use a cheaper method than its reference method."""

    @cached_property
    def mixture_tables(self) -> list[MixtureTable]:
        return [
            MixtureTable.from_material(self.background, Tissue.BACKGROUND),
            *(body.mixture_table for body in self.bodies),
        ]

    @cached_property
    def material_offsets(self) -> list[int]:
        """The first material index of each body, followed by the total number of indices."""
        return [
            int(stop_index)
            for stop_index in np.cumsum([len(mixture_table.weights) for mixture_table in self.mixture_tables])
        ]

    @cached_property
    def tissue_classes(self) -> Integers:
        """The tissue class of each material index."""
        return np.concatenate([mixture_table.tissue_classes for mixture_table in self.mixture_tables])

    @cached_property
    def is_tissue(self) -> Mask:
        """For each material index, whether it is tissue: by its materials' `tissue` key, or else by its class."""
        declarations = {
            name: np.array([material.tissue is True, material.tissue is False], float)
            for name, material in self.materials.items()
        }
        is_declared_tissue, is_declared_non_tissue = np.array([[0], [0.5]]) < self.mix_material_values(declarations).T
        has_tissue_class = (self.tissue_classes != Tissue.BACKGROUND) & (self.tissue_classes != Tissue.OTHER)
        return np.asarray(~self.is_metal & (is_declared_tissue | (~is_declared_non_tissue & has_tissue_class)))

    @cached_property
    def may_be_tissue(self) -> Mask:
        """For each material index, False for metal and where `tissue = false`. Material names have no effect."""
        non_tissue_flags = {
            name: np.array([material.tissue is False], float) for name, material in self.materials.items()
        }
        return np.asarray(~self.is_metal & (self.mix_material_values(non_tissue_flags)[:, 0] <= 0.5))

    @cached_property
    def fixed_materials(self) -> dict[str, Material]:
        """The materials that determine the mesh, the time step and the fit: all but `sampled_materials`."""
        return {name: material for name, material in self.materials.items() if name not in self.sampled_materials}

    @cached_property
    def is_metal(self) -> Mask:
        """For each material index, whether it belongs to a metal body."""
        return np.repeat([False, *(body.is_metal for body in self.bodies)], np.diff([0, *self.material_offsets]))

    @cached_property
    def used_material_names(self) -> set[str]:
        """The names of the materials of the background and the bodies, except metal."""
        return {name for mixture_table in self.mixture_tables for name in mixture_table.materials} - {METAL}

    def require_tissue_declarations(self) -> None:
        """Raise InputError for a material that could be tissue and has no `tissue` key."""
        for name in sorted(self.used_material_names):
            material = self.materials[name]
            is_lossy = material.compute_permittivity(self.frequencies_hz).imag.any()
            has_class = self.material_roles.get_tissue_class(name) != Tissue.OTHER
            if material.tissue is None and (is_lossy or material.density_kg_m3 or has_class):
                for body in self.bodies:
                    if body.mixture_table.is_property_map and name in body.mixture_table.materials:
                        cause = "is a map of permittivity, which does not say what is tissue"
                        raise InputError(body.name, cause, "Give it labels and materials.")
                raise InputError(
                    f"materials.{name}", "does not say whether it is tissue", "Give it tissue = true or false."
                )

    def compute_tissue_body_mask(self) -> list[bool]:
        """Return, for each body, whether it contains tissue."""
        return [bool(self.is_tissue[start:stop].any()) for start, stop in pairwise(self.material_offsets)]

    def list_possible_tissue_bodies(self) -> list[Body]:
        """Return the bodies with a material index for which `may_be_tissue` is true."""
        index_ranges = zip(self.bodies, pairwise(self.material_offsets), strict=True)
        return [body for body, (start, stop) in index_ranges if self.may_be_tissue[start:stop].any()]

    def list_part_names(self) -> list[str]:
        """Return a name for each material index: its tissue class, or its material if the class is OTHER."""
        names = []
        for mixture_table in self.mixture_tables:
            fallback_name = mixture_table.materials[0] if len(mixture_table.weights) == 1 else "other"
            names += [
                fallback_name if tissue_class == Tissue.OTHER else Tissue(tissue_class).name.lower()
                for tissue_class in mixture_table.tissue_classes
            ]
        return names

    @cached_property
    def dielectric_body_indices(self) -> list[int]:
        """The indices of the bodies that are not metal."""
        return [index for index, body in enumerate(self.bodies) if not body.is_metal]

    @cached_property
    def background_bodies(self) -> list[Body]:
        """The bodies that are not inclusions. They determine the mesh."""
        return [body for body in self.bodies if not body.is_inclusion]

    @cached_property
    def lumped_ports(self) -> dict[str, Port]:
        return {name: port for name, port in self.ports.items() if isinstance(port, Port)}

    @cached_property
    def wave_ports(self) -> dict[str, WavePort]:
        return {name: port for name, port in self.ports.items() if isinstance(port, WavePort)}

    @property
    def changes_terminations(self) -> bool:
        """Whether a port's reference is a mode or is complex. All excitations then contribute to each column of S."""
        return any(port.changes_termination for port in self.ports.values())

    @cached_property
    def lumped_elements(self) -> dict[str, LumpedElement]:
        """The lumped ports and the loads, by name."""
        return {**self.lumped_ports, **self.loads}

    @cached_property
    def feed_port_names(self) -> list[list[str]]:
        """For each row of S, the names of the ports that it combines."""
        ports_by_feed: dict[tuple[bool, str], list[str]] = {}
        for name, port in self.ports.items():
            ports_by_feed.setdefault((bool(port.feed), port.feed or name), []).append(name)
        return list(ports_by_feed.values())

    def compute_content_bounds(self) -> Floats:
        """Return the bounds in mm of the background bodies, zones, ports, loads and recorded near field."""
        boxes = [body.geometry.get_bounds() for body in self.background_bodies] + [
            zone.bounds_mm for zone in self.zones
        ]
        if self.fields and self.fields.min_mm and not self.probes:  # the 2D solver needs no domain around it
            boxes.append(np.array([self.fields.min_mm, self.fields.max_mm]))
        return merge_bounds(boxes + [element.get_bounds() for element in (*self.ports.values(), *self.loads.values())])

    def remove_inclusions(self) -> "Layout":
        """Return the layout without its inclusions. This twin has the same mesh and time step."""
        return replace(self, bodies=tuple(self.background_bodies))

    def remove_tissue(self) -> "Layout":
        """Return the layout without the bodies that contain tissue."""
        return replace(
            self,
            bodies=tuple(
                body
                for body, has_tissue in zip(self.bodies, self.compute_tissue_body_mask(), strict=True)
                if not has_tissue
            ),
        )

    def mix_material_values(self, values: Mapping[str, Array]) -> Array:
        """Return, for each material index, the weighted sum of its materials' vectors. Metal takes the background's."""
        values_with_metal = {**values, METAL: values[self.background]}
        rows = [
            mixture_table.weights @ np.array([values_with_metal[name] for name in mixture_table.materials])
            for mixture_table in self.mixture_tables
        ]
        return np.concatenate(rows)

    def compute_permittivities(self, frequency_hz: float) -> Complexes:
        """Return the complex relative permittivity of each material index."""
        values = {name: material.compute_permittivity([frequency_hz]) for name, material in self.materials.items()}
        return self.mix_material_values(values)[:, 0]

    def rasterise_materials(
        self, x: Floats, y: Floats, z: Floats, body_indices: Iterable[int] | None = None
    ) -> Integers:
        """Return the material index at each point of the grid of increasing coordinates x, y, z in mm.

        Only the bodies of `body_indices` are drawn. The default is all bodies that are not metal.
        """
        material_indices = np.zeros((len(x), len(y), len(z)), np.int32)
        for body_index in self.dielectric_body_indices if body_indices is None else body_indices:
            self.bodies[body_index].geometry.rasterise_materials(
                material_indices, x, y, z, self.material_offsets[body_index]
            )
        return material_indices

    def sample_material_indices(self, points_mm: Floats) -> Integers:
        """Return the material index at each of `points_mm`, of shape (n, 3). Metal bodies are ignored."""
        material_indices = np.zeros(len(points_mm), np.int32)
        for body_index in self.dielectric_body_indices:
            local_indices = self.bodies[body_index].geometry.sample_material_indices(points_mm)
            material_indices = np.where(
                local_indices > 0, local_indices + self.material_offsets[body_index] - 1, material_indices
            )
        return material_indices

    def subdivide_axis(
        self,
        axis: int,
        edges_mm: Floats,
        subdivision_count: int,
        body_indices: Iterable[int],
        include_inclusion_faces: bool = False,
    ) -> Floats:
        """Return `edges_mm` with cuts at every flat face, and `subdivision_count` parts per interval of a curved body.

        A cut at a flat face of a curved inclusion changes how other surfaces are sampled, so it is made only if
        `include_inclusion_faces` is true.
        """
        cuts_mm = [edges_mm]
        for body_index in body_indices:
            geometry = self.bodies[body_index].geometry
            planes_mm = geometry.get_boundary_planes(axis)
            if planes_mm is None:
                low_mm, high_mm = geometry.get_bounds()[:, axis]
                first_edge = max(int(edges_mm.searchsorted(low_mm)) - 1, 0)
                last_edge = int(edges_mm.searchsorted(high_mm))
                spanned_edges_mm = edges_mm[first_edge : last_edge + 1]
                planes_mm = (
                    spanned_edges_mm[:-1, None]
                    + np.diff(spanned_edges_mm)[:, None] * (np.arange(1, subdivision_count) / subdivision_count)
                ).ravel()
                if include_inclusion_faces or not self.bodies[body_index].is_inclusion:
                    planes_mm = np.concatenate([planes_mm, geometry.get_flat_face_coordinates(axis)])
            cuts_mm.append(planes_mm[(edges_mm[0] < planes_mm) & (planes_mm < edges_mm[-1])])
        return np.unique(np.concatenate(cuts_mm))

    def require_all_bodies_sampled(self, is_sampled: Mask) -> None:
        """Raise InputError for a dielectric body that has no material index for which `is_sampled` is true."""
        for body_index in self.dielectric_body_indices:
            if not is_sampled[self.material_offsets[body_index] : self.material_offsets[body_index + 1]].any():
                raise create_unsampled_body_error(self.bodies[body_index].name)


def create_unsampled_body_error(name: str) -> EmsimError:
    """Return the error for a body that occupies no cell."""
    cause = "would be lost: it has no volume, lies outside the mesh, or is covered by later objects"
    return InputError(name, cause, "Check its size, and list it after the objects that it lies in.")


def create_subcell_body_error(name: str, size_mm: float, cell_mm: float) -> EmsimError:
    """Return the error for a body that is smaller than its cells."""
    cause = f"would be lost: it is {size_mm:.3g} mm across, in cells of {cell_mm:.3g} mm"
    return InputError(name, cause, "Check its size and unit, or set a finer mesh.cell_mm.")
