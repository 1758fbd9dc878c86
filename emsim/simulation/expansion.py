"""Expands a Scene into the Layout that a solver takes, and validates its bodies and materials."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from emsim.core.constants import Floats
from emsim.core.devices import Device
from emsim.core.errors import EmsimError, InputError, suggest_name
from emsim.geometry.shapes import Polygon, Wire
from emsim.geometry.volume import Volume
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS, METAL
from emsim.phantoms.anatomy import Anatomy, Lesion
from emsim.phantoms.lesions.nodes import PlacedNode
from emsim.scene.layout import Body, Layout, MixtureTable, create_unsampled_body_error
from emsim.scene.mesh_object import MeshObject
from emsim.scene.metal_selection import MetalSelection
from emsim.scene.ports import Port, WavePort
from emsim.scene.voxels import Voxels
from emsim.simulation.hardware import Hardware, build_hardware
from emsim.simulation.imported_files import load_imported_files
from emsim.simulation.inclusions import add_inclusions
from emsim.simulation.scene import Scene


@dataclass(frozen=True, eq=False)
class ExpandedScene:
    """A scene, with one layout for each view, its anatomy, and its placed tumours and nodes."""

    scene: Scene
    views: list[Layout]
    anatomy: Anatomy | None
    tumours: list[Lesion]
    nodes: list[PlacedNode]
    hardware: Sequence[Hardware] = ()
    """The antennas of each view."""

    @property
    def layout(self) -> Layout:
        """The layout of the first view."""
        return self.views[0]


def expand_scene(scene: Scene, device: Device = "cpu") -> ExpandedScene:
    """Expand `scene` into bodies: the phantom, the objects, the antennas, the tumours and the nodes, in that order.

    Each body overrides the earlier ones.
    """
    anatomy = scene.phantom.build_anatomy(bool(scene.tumours), scene.material_roles) if scene.phantom else None
    design_materials = load_imported_files(scene)
    object_bodies, map_materials = _expand_objects(scene)
    user_materials = {**design_materials, **scene.materials, **map_materials}
    materials = BUILT_IN_MATERIALS | {
        name.lower(): material.prepare_for_solver() for name, material in user_materials.items()
    }
    ports = {_format_location(f"ports[{index}]", port.name): port for index, port in enumerate(scene.ports)}
    loads = {_format_location(f"loads[{index}]", load.name): load for index, load in enumerate(scene.loads)}
    selection = MetalSelection(materials, scene.material_roles, scene.background, float(scene.frequencies.to_hz()[-1]))
    zoned_indices = {zone.index for zone in scene.effective_bounds.object_zones}
    inclusions = [body for index, body in enumerate(b for b in object_bodies if b.is_object) if index in zoned_indices]
    drawn_bodies = [*(anatomy.bodies if anatomy else ()), *object_bodies]

    def prepare_bodies(new_bodies: list[Body], new_ports: Mapping[str, Port | WavePort]) -> list[Body]:
        if scene.solver == "fdtd":
            new_bodies = selection.convert_bodies(new_bodies, drawn_bodies, inclusions)
        return _prepare_bodies(new_bodies, new_ports, scene.solver, scene.dimensions)

    bodies = prepare_bodies(drawn_bodies, ports)
    layout = _build_layout(scene, bodies, materials)
    views = []
    for hardware in build_hardware(scene.antennas, scene.array, layout, anatomy.reference_surface if anatomy else None):
        # Substrates precede metal, so that they cut none of it.
        hardware_bodies = sorted(prepare_bodies(hardware.bodies, hardware.ports), key=lambda body: body.is_metal)
        views.append(Hardware(hardware_bodies, ports | hardware.ports, loads | hardware.loads, hardware.antennas))
    # The inclusions are placed among the antennas of all views, so that they touch none of them.
    if views[0].bodies:
        layout = _build_layout(scene, bodies + [body for view in views for body in view.bodies], materials)
    layout = replace(
        layout,
        device=device,
        ports={name: port for view in views for name, port in view.ports.items()},
        loads={name: load for view in views for name, load in view.loads.items()},
    )
    first_lesion_index = len(layout.bodies)
    layout, tumours, nodes = add_inclusions(scene, layout, anatomy)
    if scene.solver == "fdtd" and not (layout.bodies or layout.ports):
        raise InputError("the scene", "is empty", "Add ports, objects or a phantom.")
    if scene.fields and scene.fields.sar:
        from emsim.exposure.margin import add_averaging_margin  # slow to import

        layout = add_averaging_margin(layout)
    if "empty" in scene.calibration:
        layout.require_tissue_declarations()
    base_bodies, lesion_bodies = layout.bodies[: len(bodies)], layout.bodies[first_lesion_index:]
    view_layouts = [
        replace(layout, bodies=(*base_bodies, *view.bodies, *lesion_bodies), ports=view.ports, loads=view.loads)
        for view in views
    ]
    return ExpandedScene(scene, view_layouts if len(views) > 1 else [layout], anatomy, tumours, nodes, views)


def expand_valid_scenes(scenes: Iterable[Scene], device: Device) -> Iterator[list[Layout]]:
    """Yield the views of each distinct scene. An invalid scene is skipped, because its own sample reports the error."""
    for scene in dict.fromkeys(scenes):
        with suppress(EmsimError):
            yield expand_scene(scene, device).views


def _expand_objects(scene: Scene) -> tuple[list[Body], dict[str, Material]]:
    """Return the bodies of the objects, and the materials that are generated from permittivity maps."""
    bodies, map_materials = [], dict[str, Material]()
    conductor_names = {METAL} | {
        name.lower() for name, material in {**BUILT_IN_MATERIALS, **scene.materials}.items() if material.is_conductor
    }
    for index, item in enumerate(scene.objects):
        other_parts: list[Body] = []
        location = _format_location(f"objects[{index}]", item.name)
        if isinstance(item, Voxels):
            body, generated_materials = item.build_body(location)
            map_materials |= generated_materials
        elif isinstance(item, MeshObject):
            body, *other_parts = item.build_bodies(location, conductor_names.__contains__)
        else:
            geometry = item.to_plate() if isinstance(item, Polygon) and item.span_mm else item
            body = Body(location, geometry, MixtureTable.from_material(item.material))
        for part in (body, *other_parts):  # zones count objects by `is_object`, so only one body of each has it
            mixture_table = part.mixture_table.assign_tissue_classes(scene.material_roles)
            bodies.append(replace(part, mixture_table=mixture_table, is_object=part is body))
    return bodies, map_materials


def _build_layout(scene: Scene, bodies: list[Body], materials: Mapping[str, Material]) -> Layout:
    bounds, frequencies_hz = scene.effective_bounds, scene.frequencies.to_hz()
    names_by_body: dict[str, list[str]] = {}
    for body in bodies:
        # The bodies of a phantom may share a name. Only a body can be of metal, which has no definition.
        names_by_body.setdefault(body.name, []).extend(name for name in body.mixture_table.materials if name != METAL)
    names_by_location: dict[str, Sequence[str]] = {
        "background": [scene.background],
        **names_by_body,
        "mesh.zone_materials": bounds.zone_materials or (),
        "inclusion_bounds.object_zones": [name for zone in bounds.object_zones for name in zone.materials],
        **{f"tumours[{index}]": [tumour.material] for index, tumour in enumerate(scene.tumours)},
        **{f"nodes[{index}]": node.list_possible_materials() for index, node in enumerate(scene.nodes)},
    }
    return Layout(
        frequencies_hz=frequencies_hz,
        materials=_select_used_materials(names_by_location, materials, frequencies_hz),
        background=scene.background.lower(),
        bodies=tuple(bodies),
        plane_wave=scene.plane_wave,
        symmetry=scene.symmetry,
        probes=scene.probes,
        fields=scene.fields,
        is_total_field="total" in (scene.field, scene.probes and scene.probes.field),
        accuracy=scene.accuracy,
        shortcuts=scene.shortcuts,
        calibration=scene.calibration,
        mesh=scene.mesh,
        material_roles=scene.material_roles,
        sampled_materials=frozenset(name.lower() for name in bounds.sampled_materials),
    )


def _format_location(key: str, name: str | None) -> str:
    return f"{key} ({name})" if name else key


def _prepare_bodies(
    bodies: list[Body], ports: Mapping[str, Port | WavePort], solver: str, dimensions: int
) -> list[Body]:
    """Return the validated bodies, with their material names in lower case, followed by the coaxial ports' pins."""
    prepared_bodies = []
    for body in bodies:
        names = tuple(name.lower() for name in body.mixture_table.materials)
        body = replace(body, mixture_table=replace(body.mixture_table, materials=names))
        _validate_body(body, solver, dimensions)
        prepared_bodies.append(body)
    for port_name, port in ports.items():
        if isinstance(port, Port) and port.outer_radius_mm and port.radius_mm:
            start_mm, end_mm = port.get_centre_line()
            pin = Wire(start_mm=start_mm, end_mm=end_mm, radius_mm=port.radius_mm)
            prepared_bodies.append(Body(f"{port_name} (pin)", pin, MixtureTable.from_material(METAL)))
    return prepared_bodies


def _validate_body(body: Body, solver: str, dimensions: int) -> None:
    geometry = body.geometry
    if geometry.get_dimension_count() != dimensions:
        can_be_sliced = isinstance(geometry, Volume) and not body.is_object
        remedy = "Set slice_mm to make a 3D phantom 2D." if can_be_sliced else "Change it or the solver."
        raise InputError(
            body.name, f'is {geometry.get_dimension_count()}D, but solver = "{solver}" is {dimensions}D', remedy
        )
    if METAL in body.mixture_table.materials and (solver == "mom" or len(body.mixture_table.weights) > 1):
        cause = "is metal, which only the shapes of a 3D scene can be"
        raise InputError(body.name, cause, "Give it a material with a conductivity.")
    if solver == "mom" and not np.isfinite(geometry.get_extended_bounds()).all():
        cause = "is unbounded, which only the background of a 2D scene can be"
        raise InputError(body.name, cause, "Remove its unbounded key.")
    if isinstance(geometry, Wire) and not body.is_metal:
        raise InputError(body.name, "is a wire, but not of metal", "Use a cylinder, or a conductor that is no tissue.")
    if not body.is_metal and geometry.get_feature_sizes()[:dimensions].min() <= 0:
        raise create_unsampled_body_error(body.name)


def _select_used_materials(
    names_by_location: Mapping[str, Sequence[str]], materials: Mapping[str, Material], frequencies_hz: Floats
) -> dict[str, Material]:
    """Return the named materials in sorted order. Each must be defined, and its table must cover `frequencies_hz`."""
    used_materials = {}
    for location, names in names_by_location.items():
        for name in map(str.lower, names):
            if name not in materials:
                suggestion = suggest_name(name, [*materials, METAL] if name != METAL else materials)
                raise InputError(location, f"unknown material '{name}'", f"{suggestion} Or define [materials.{name}].")
            used_materials[name] = materials[name]
    for name, material in used_materials.items():
        try:
            if material.table or material.permittivity_scale:
                material.compute_permittivity(frequencies_hz)
        except EmsimError as error:
            raise InputError(f"materials.{name}.{error.location}", error.cause, error.remedy) from error
    return dict(sorted(used_materials.items()))
