"""Computes the ground-truth labels of a scene from the layout that is solved."""

import numpy as np

from emsim.core.constants import EPSILON_0, MM, Array, Floats, Integers
from emsim.core.errors import EmsimError, InputError
from emsim.core.machine import require_memory
from emsim.geometry.base import compute_midpoints, merge_bounds
from emsim.geometry.volume import Volume
from emsim.materials.tissues import Tissue
from emsim.phantoms.lesions.nodes import build_node_labels
from emsim.scene.layout import Layout
from emsim.simulation.expansion import ExpandedScene
from emsim.simulation.inclusions import list_tumour_bodies
from emsim.simulation.label_grid import LabelGrid
from emsim.simulation.scene import Scene

NATIVE_TUMOUR_SLOT_COUNT = 8
PROPERTY_MAP_NAMES = ("permittivity", "conductivity_s_m")
_GRID_SIZE_STEP_MM = 40
_OBJECT_GRID_STEP_MM, _OBJECT_GRID_CELL_COUNT = 10, 64
_MAX_CELLS_PER_AXIS = {2: 1024, 3: 320}


def select_label_grid(expanded: ExpandedScene) -> LabelGrid | None:
    """Return the scene's `labels`. Without a size, its grid is the default one, widened and refined for any tumour."""
    scene, anatomy, zones = expanded.scene, expanded.anatomy, expanded.layout.zones
    grid = scene.labels or LabelGrid()
    if grid.size_mm or not (scene.labels or scene.phantom):
        return scene.labels
    boxes = [zone.bounds_mm for zone in zones]
    if scene.phantom and anatomy:
        default_size_mm, default_shape = map(np.array, scene.phantom.get_default_label_grid())
        boxes += [anatomy.tumour_bounds] * (anatomy.native_lesions is not None)
    elif volume := _find_enclosing_volume(expanded):
        axes, bounds_mm = slice(scene.dimensions), volume.get_bounds()
        return grid.replace(
            size_mm=np.ptp(bounds_mm, axis=0)[axes].tolist(),
            shape=volume.material_indices.shape[axes],
            center_mm=bounds_mm.mean(axis=0)[axes].tolist(),
        )
    else:
        default_size_mm, default_shape = _compute_object_grid(expanded)
    required_size_mm = 2 * np.abs(boxes or np.zeros((1, 2, 3))).max(axis=(0, 1))[: len(default_size_mm)]
    size_mm = np.where(
        required_size_mm > default_size_mm + 1e-6,
        _GRID_SIZE_STEP_MM * np.ceil(required_size_mm / _GRID_SIZE_STEP_MM),
        default_size_mm,
    )
    # A sphere that is 1.8 cells wide always contains a cell centre, because 1.8 > √3.
    cell_size_mm = np.minimum(
        default_size_mm / default_shape, min((zone.min_width_mm for zone in zones), default=np.inf) / 1.8
    )
    cell_counts = np.minimum(np.ceil(size_mm / cell_size_mm - 1e-6), _MAX_CELLS_PER_AXIS[len(default_size_mm)]).astype(
        int
    )
    return grid.replace(size_mm=size_mm.tolist(), shape=cell_counts.tolist())


def _list_object_boxes(layout: Layout) -> list[Floats]:
    """Return the bounds in mm of the dielectric objects and of the zones, which no draw of an inclusion changes."""
    boxes = [body.geometry.get_bounds() for body in layout.background_bodies if body.is_object and not body.is_metal]
    return boxes + [zone.bounds_mm for zone in layout.zones]


def _find_enclosing_volume(expanded: ExpandedScene) -> Volume | None:
    """Return the first object if it is an array of voxels that contains all other objects and the zones."""
    layout, axis_count = expanded.layout, expanded.scene.dimensions
    volume = layout.bodies[0].geometry if expanded.scene.objects else None
    if not isinstance(volume, Volume) or max(volume.material_indices.shape) > _MAX_CELLS_PER_AXIS[axis_count]:
        return None
    content_bounds_mm = merge_bounds(_list_object_boxes(layout))
    return volume if np.allclose(content_bounds_mm[:, :axis_count], volume.get_bounds()[:, :axis_count]) else None


def _compute_object_grid(expanded: ExpandedScene) -> tuple[Floats, Integers]:
    """Return the size in mm and the shape of a square or cube about the origin that contains the objects."""
    axis_count = expanded.scene.dimensions
    if not (boxes := _list_object_boxes(expanded.layout)):
        raise InputError("labels.size_mm", "is missing, and no object sets a default", "Give size_mm and shape.")
    side_mm = _OBJECT_GRID_STEP_MM * np.ceil(2 * np.abs(boxes)[..., :axis_count].max() / _OBJECT_GRID_STEP_MM)
    return np.full(axis_count, side_mm), np.full(axis_count, _OBJECT_GRID_CELL_COUNT)


def compute_label_axes(expanded: ExpandedScene) -> list[Floats]:
    """Return the cell centres of the label maps along each axis in mm, or [] if the scene has no maps."""
    if not (grid := select_label_grid(expanded)):
        return []
    assert grid.size_mm and grid.shape
    return [
        compute_midpoints(np.linspace(-size_mm / 2, size_mm / 2, cell_count + 1))
        + (grid.center_mm[axis] if grid.center_mm else 0)
        for axis, (size_mm, cell_count) in enumerate(zip(grid.size_mm, grid.shape, strict=True))
    ]


def _count_tumour_slots(expanded: ExpandedScene) -> int:
    """Return the maximum tumour count of any sample of the scene's recipe."""
    scene, anatomy = expanded.scene, expanded.anatomy
    zone_count = sum(
        Tissue.TUMOUR in map(scene.material_roles.get_tissue_class, zone.materials)
        for zone in expanded.layout.zones
        if zone.is_object
    )
    fixed_count = len(list_tumour_bodies(expanded.layout.background_bodies, anatomy))
    native_count = NATIVE_TUMOUR_SLOT_COUNT * bool(anatomy and anatomy.native_lesions is not None)
    return len(scene.tumours) + max(zone_count + fixed_count + native_count, scene.effective_bounds.tumour_slot_count)


def compute_labels(expanded: ExpandedScene) -> dict[str, Array]:
    """Return the labels by name, in SI units. Each has the same shape in all samples of a recipe."""
    scene, anatomy, tumours = expanded.scene, expanded.anatomy, expanded.tumours
    labels = {name: np.array(value) for name, value in (anatomy.labels if anatomy else {}).items()}
    slot_count = _count_tumour_slots(expanded)
    if slot_count or anatomy:
        labels["tumour_present"], labels["tumour_count"] = np.array(bool(tumours)), np.array(len(tumours))
        labels["cancer_present"] = np.array(any(tumour.malignant for tumour in tumours))
    if slot_count:
        centers_mm, diameters_mm = np.full((slot_count, scene.dimensions), np.nan), np.full(slot_count, np.nan)
        for slot_index, tumour in enumerate(tumours[:slot_count]):
            centers_mm[slot_index], diameters_mm[slot_index] = tumour.center_mm, tumour.diameter_mm
        labels |= {"tumour_center_m": centers_mm * MM, "tumour_diameter_m": diameters_mm * MM}
    if scene.nodes:
        labels |= build_node_labels(expanded.nodes, len(scene.nodes))
    if axes_mm := compute_label_axes(expanded):
        layout = expanded.layout
        material_indices = layout.rasterise_materials(
            axes_mm[0], axes_mm[1], axes_mm[2] if scene.dimensions == 3 else np.zeros(1)
        )
        material_indices = material_indices.reshape([len(axis) for axis in axes_mm])
        for body, material_index in zip(layout.bodies, layout.material_offsets, strict=False):
            if not body.is_inclusion or body.mixture_table.tissue_classes[0] not in (Tissue.TUMOUR, Tissue.NODE):
                continue
            bounds_mm = body.geometry.get_bounds()
            is_truncated = any(
                bounds_mm[0, axis] < 2 * centres_mm[0] - centres_mm[1 % len(centres_mm)]
                or bounds_mm[1, axis] > 2 * centres_mm[-1] - centres_mm[-2 % len(centres_mm)]
                for axis, centres_mm in enumerate(axes_mm)
            )
            if is_truncated or not (material_indices == material_index).any():
                raise InputError(
                    body.name, "would be cut off or missing in the label map", "Give [labels] a finer or wider grid."
                )
        labels["tissue"] = layout.tissue_classes[material_indices]
        labels["tumour_mask"] = labels["tissue"] == Tissue.TUMOUR
        if scene.labels and scene.labels.property_maps_ghz:
            labels |= _compute_property_maps(layout, material_indices, scene.labels.get_property_frequencies_hz())
    return labels


def _compute_property_maps(layout: Layout, material_indices: Integers, frequencies_hz: Floats) -> dict[str, Array]:
    """Return ε′ and σ = 2π f ε0 ε″ in S/m as float32, with the axes (frequency, ...) of `material_indices`.

    ε′ - jε″ is the material's complex relative permittivity at the frequency f, so σ includes the dielectric loss.
    """
    location = "labels.property_maps_ghz"
    map_bytes = 2 * np.dtype(np.float32).itemsize * len(frequencies_hz) * material_indices.size
    require_memory(map_bytes, location, "the property maps", "Use fewer frequencies, or a coarser grid.")
    permittivities_by_name = {}
    for name in layout.used_material_names:
        try:
            permittivities_by_name[name] = layout.materials[name].compute_permittivity(frequencies_hz)
        except EmsimError as error:
            cause = f"lies outside the table of materials.{name}, which {error.cause}"
            raise InputError(location, cause, "Choose frequencies that the table covers.") from error
    permittivities = layout.mix_material_values(permittivities_by_name).T
    conductivities_s_m = 2 * np.pi * frequencies_hz[:, None] * EPSILON_0 * np.abs(permittivities.imag)
    return {
        name: np.take(values.astype(np.float32), material_indices, axis=1)
        for name, values in zip(PROPERTY_MAP_NAMES, (permittivities.real, conductivities_s_m), strict=True)
    }


def collect_seeded_values(scene: Scene, has_phantom_values: bool = True) -> dict[str, Array]:
    """Return the values that the scene's seeds determine, by their names among a dataset's parameters.

    The tumours' rotations are in the order of their labels. Their positions are labels already.
    """
    phantom_values = scene.phantom.compute_seeded_values() if scene.phantom and has_phantom_values else {}
    values = {f"phantom.{key}": np.array(value, float) for key, value in phantom_values.items()}
    if scene.tumours:
        rotations_deg = np.full((len(scene.tumours), 3), np.nan)
        for slot_index, tumour in enumerate(tumour for tumour in scene.tumours if tumour.present):
            rotations_deg[slot_index] = tumour.draw_rotation_deg(scene.dimensions)
        values["tumour_rotation_deg"] = rotations_deg if scene.dimensions == 3 else rotations_deg[:, 2]
    return values
