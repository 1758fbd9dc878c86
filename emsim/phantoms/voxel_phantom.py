"""The base class of voxel phantoms: cached loading, transformation, slicing, and the patient's tumours."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
import scipy
from pydantic import BeforeValidator, Field

from emsim.core.constants import Floats, Mask
from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash
from emsim.core.machine import require_memory
from emsim.core.spec import Coordinate, Length, NonNegative, NonNegativeInteger, Number, Point3
from emsim.formats.array_files import MAX_VOXEL_COUNT
from emsim.formats.image_files import list_image_files
from emsim.geometry.base import Faces
from emsim.geometry.pose import build_rotation_matrix
from emsim.geometry.resampling import (
    FACES,
    compute_resampled_shape,
    crop_volume,
    find_occupied_faces,
    resample_volume,
    rotate_bounds,
)
from emsim.geometry.volume import Volume, find_bounding_indices, find_bounding_slices
from emsim.geometry.warps import Warp, WarpedGrid
from emsim.materials.roles import MaterialRoles
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy, Lesion, Phantom, SeededValues
from emsim.scene.layout import Body

logger = logging.getLogger(__name__)

_MAX_SKIN_HOLE_FRACTION = 0.1
_MAX_WARP_RATIO = 0.2  # of the smallest side of the model
_WARP_BYTES_PER_VOXEL = 32


def _broadcast_scale(scale: Any) -> Any:
    return (scale,) * 3 if isinstance(scale, int | float) else scale


ScaleFactor = Annotated[Number, Field(ge=0.01, le=100)]


class VoxelPhantom(Phantom):
    """A voxel model that is warped, cropped, scaled, rotated, resampled, translated and sliced, in that order."""

    own_tumours: Literal["keep", "remove"] | None = None
    """Whether to keep the patient's tumours. By default they are removed if the scene lists `tumours`."""
    warp_mm: Annotated[NonNegative, Field(le=20)] = 0
    """The root-mean-square displacement, along each axis, of a smooth random deformation. The chest does not move."""
    warp_seed: NonNegativeInteger = 0
    """The seed of the deformation. If it is omitted, a recipe draws one for each sample."""
    crop_min_mm: Point3 | None = None
    """The lowest corner of the box that is kept."""
    crop_max_mm: Point3 | None = None
    """The highest corner of the box that is kept."""
    unbounded: Faces | None = None
    """The faces that extend through the absorbing boundary. By default, those at which the body is truncated."""
    scale: Annotated[tuple[ScaleFactor, ScaleFactor, ScaleFactor], BeforeValidator(_broadcast_scale)] = (1, 1, 1)
    """The scale factor, as one number or one for each axis."""
    rotation_deg: tuple[Number, Number, Number] = (0, 0, 0)
    """The rotation about x, then y, then z."""
    resample_mm: Length | None = None
    """The voxel size to which the model is resampled."""
    offset_mm: Point3 = (0, 0, 0)
    """The translation, which follows the cropping, scaling, rotation and resampling."""
    slice_mm: Coordinate | None = None
    """The z coordinate of a cross-section, which makes the phantom 2D."""

    @abstractmethod
    def load_anatomy(self) -> Anatomy:
        """Return the untransformed model, as one body whose geometry is a `Volume`."""

    def assign_tissue_classes(self, anatomy: Anatomy, roles: MaterialRoles) -> Anatomy:
        """Return the loaded `anatomy` with the classes of the scene's materials. By default it keeps its source's."""
        return anatomy

    def count_structures(self, volume: Volume) -> dict[str, int]:
        """Return labels that count structures in `volume`, the transformed or sliced model."""
        return {}

    def get_default_label_grid(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        if self.slice_mm is None:
            return (200, 200, 160), (100, 100, 80)
        return (200, 200), (200, 200)

    def compute_seeded_values(self) -> SeededValues:
        if "seed" not in type(self).model_fields:
            return {}
        return _load_cached_anatomy(_remove_transforms(self), _hash_input_files(self)).seeded_values

    def build_anatomy(self, has_added_tumours: bool, roles: MaterialRoles) -> Anatomy:
        content_hashes = _hash_input_files(self)
        anatomy_3d = _transform_anatomy(self.replace(slice_mm=None), has_added_tumours, roles, content_hashes)
        return (
            anatomy_3d if self.slice_mm is None else _add_labels(self, _slice_anatomy(anatomy_3d, self.slice_mm), roles)
        )


def _hash_input_files(phantom: VoxelPhantom) -> tuple[str, ...]:
    return tuple(compute_content_hash(path) for file in phantom.list_input_files() for path in list_image_files(file))


def _remove_transforms(phantom: VoxelPhantom) -> VoxelPhantom:
    return phantom.replace(**{name: field.default for name, field in VoxelPhantom.model_fields.items()})


@lru_cache(maxsize=8)
def _load_cached_anatomy(phantom: VoxelPhantom, content_hashes: tuple[str, ...]) -> Anatomy:
    """`content_hashes`, those of the input files, is used only as part of the cache key."""
    logger.debug("Loading the phantom %r", phantom)
    return phantom.load_anatomy()


@lru_cache(maxsize=8)
def _transform_anatomy(
    phantom: VoxelPhantom, has_added_tumours: bool, roles: MaterialRoles, content_hashes: tuple[str, ...]
) -> Anatomy:
    """Return the 3D anatomy after tumour removal and all transformations. `content_hashes` is a cache key."""
    anatomy = phantom.assign_tissue_classes(_load_cached_anatomy(_remove_transforms(phantom), content_hashes), roles)
    body, volume = _get_body_and_volume(anatomy)
    tumour_policy = phantom.own_tumours or ("remove" if has_added_tumours else "keep")
    if anatomy.native_lesions is not None and tumour_policy == "remove":
        anatomy, volume = replace(anatomy, native_lesions=None), _remove_tumours(body, volume)
    if phantom.warp_mm:
        anatomy, volume = _warp_anatomy(phantom, anatomy, volume)
    volume, tumour_bounds = _apply_crop(phantom, volume, anatomy.tumour_bounds)
    scale = np.array(phantom.scale)
    volume = replace(volume, origin_mm=volume.origin_mm * scale, voxel_mm=volume.voxel_mm * scale)
    tumour_bounds = tumour_bounds * scale
    rotation_matrix = build_rotation_matrix(phantom.rotation_deg)
    if anatomy.landmarks_mm is not None:
        anatomy = replace(anatomy, landmarks_mm=(anatomy.landmarks_mm * scale) @ rotation_matrix.T + phantom.offset_mm)
    if phantom.resample_mm or any(phantom.rotation_deg):
        volume = _resample_body(
            replace(body, geometry=volume), rotation_matrix, phantom.resample_mm or float(volume.voxel_mm.min())
        )
        tumour_bounds = np.clip(rotate_bounds(tumour_bounds, rotation_matrix), *volume.get_bounds())
    volume = replace(volume, origin_mm=volume.origin_mm + phantom.offset_mm)
    tumour_bounds = tumour_bounds + phantom.offset_mm
    return _add_labels(
        phantom,
        replace(
            anatomy,
            bodies=(replace(body, geometry=volume, focus_bounds_mm=tumour_bounds),),
            tumour_bounds=tumour_bounds,
        ),
        roles,
    )


def _get_body_and_volume(anatomy: Anatomy) -> tuple[Body, Volume]:
    (body,) = anatomy.bodies
    assert isinstance(body.geometry, Volume)
    return body, body.geometry


def _apply_crop(phantom: VoxelPhantom, volume: Volume, tumour_bounds: Floats) -> tuple[Volume, Floats]:
    default_faces = volume.unbounded
    if phantom.crop_min_mm or phantom.crop_max_mm:
        full_bounds = volume.get_bounds()
        volume = crop_volume(
            volume, np.array([phantom.crop_min_mm or full_bounds[0], phantom.crop_max_mm or full_bounds[1]])
        )
        if not volume.material_indices.any():
            extent_text = " to ".join(str(corner.round().tolist()) for corner in full_bounds)
            raise InputError("phantom.crop_min_mm", "leaves no voxel", f"The model extends from {extent_text} mm.")
        default_faces = find_occupied_faces(volume.material_indices) if default_faces else ()
    unbounded_faces = default_faces if phantom.unbounded is None else phantom.unbounded
    return replace(volume, unbounded=unbounded_faces), np.clip(tumour_bounds, *volume.get_bounds())


def _select_tissue_classes(body: Body, *tissue_classes: Tissue) -> Mask:
    """Return, for each voxel value, whether its class is among `tissue_classes`. The value 0 is empty."""
    return np.concatenate([[False], np.isin(body.mixture_table.tissue_classes, tissue_classes)])


def _remove_tumours(body: Body, volume: Volume) -> Volume:
    """Give each tumour voxel the material of the nearest voxel that is not tumour, skin, muscle or empty."""
    tumour_mask = _select_tissue_classes(body, Tissue.TUMOUR)[volume.material_indices]
    if not tumour_mask.any():
        return volume
    window = tuple(
        slice(max(axis_slice.start - 3, 0), axis_slice.stop + 3) for axis_slice in find_bounding_slices(tumour_mask)
    )
    replacement_mask = _select_tissue_classes(body, *(set(Tissue) - {Tissue.TUMOUR, Tissue.SKIN, Tissue.MUSCLE}))[
        volume.material_indices[window]
    ]
    if not replacement_mask.any():
        raise InputError("phantom.own_tumours", "has no soft tissue nearby to replace them", 'Set it to "keep".')
    nearest_indices = scipy.ndimage.distance_transform_edt(
        ~replacement_mask, return_distances=False, return_indices=True
    )
    material_indices = volume.material_indices.copy()
    material_indices[window] = np.where(
        tumour_mask[window], material_indices[window][tuple(nearest_indices)], material_indices[window]
    )
    return replace(volume, material_indices=material_indices)


def _warp_anatomy(phantom: VoxelPhantom, anatomy: Anatomy, volume: Volume) -> tuple[Anatomy, Volume]:
    """Return the anatomy with warped bounds and landmarks, and the warped `volume`."""
    bounds_mm = anatomy.tumour_bounds
    if phantom.warp_mm > (max_warp_mm := _MAX_WARP_RATIO * np.ptp(bounds_mm, axis=0).min()):
        raise InputError("phantom.warp_mm", "is too large for this model", f"Set it to under {max_warp_mm:.3g}.")
    byte_count = _WARP_BYTES_PER_VOXEL * volume.material_indices.size
    require_memory(byte_count, "phantom.warp_mm", "warping the model", "Use a model with fewer voxels.")
    warp = Warp.draw(phantom.warp_seed, phantom.warp_mm, bounds_mm)
    grid = WarpedGrid.build(volume, warp)
    warped_volume, _ = _resample_with_closed_skin(replace(anatomy.bodies[0], geometry=volume), grid.resample)

    start, stop = np.rint((bounds_mm - volume.origin_mm) / volume.voxel_mm).astype(int).clip(min=0)
    focus_window, focus_mask = tuple(map(slice, start, stop)), np.zeros(volume.material_indices.shape, np.uint8)
    focus_mask[focus_window] = volume.material_indices[focus_window] != 0
    focus_indices = find_bounding_indices(
        grid.resample(replace(volume, material_indices=focus_mask), 0).material_indices
    )
    window = find_bounding_slices(warped_volume.material_indices)
    return replace(
        anatomy,
        tumour_bounds=grid.origin_mm + focus_indices * volume.voxel_mm,
        landmarks_mm=None
        if anatomy.landmarks_mm is None
        else anatomy.landmarks_mm + warp.move_points(anatomy.landmarks_mm[:1]) - anatomy.landmarks_mm[:1],
    ), replace(
        warped_volume,
        material_indices=warped_volume.material_indices[window].copy(),
        origin_mm=grid.origin_mm + volume.voxel_mm * [axis_slice.start for axis_slice in window],
    )


def _resample_with_closed_skin(body: Body, resample: Callable[[Volume, int], Volume]) -> tuple[Volume, float]:
    """Return the resampled volume with the holes in its skin filled, and their size relative to the skin's.

    `resample` takes a volume, and the value of the voxels that lie outside it.
    """
    volume = body.geometry
    assert isinstance(volume, Volume)
    resampled_volume, is_skin = resample(volume, 0), _select_tissue_classes(body, Tissue.SKIN)
    material_indices = resampled_volume.material_indices
    if not is_skin[volume.material_indices].any():
        return resampled_volume, 0
    is_inner = _select_tissue_classes(body, *(set(Tissue) - {Tissue.SKIN}))
    exposed_mask = is_inner[volume.material_indices] & scipy.ndimage.binary_dilation(volume.material_indices == 0)
    # Truncated faces, and tissue that has no skin in the source model, are not holes.
    exempt_mask = resample(replace(volume, material_indices=exposed_mask.astype(np.uint8)), 1).material_indices
    hole_mask = is_inner[material_indices] & scipy.ndimage.binary_dilation(material_indices == 0)
    hole_mask &= scipy.ndimage.maximum_filter(exempt_mask, 3) == 0
    hole_fraction = hole_mask.sum() / max(is_skin[material_indices].sum(), 1)
    material_indices[hole_mask] = is_skin.argmax()
    return resampled_volume, float(hole_fraction)


def _resample_body(body: Body, rotation_matrix: Floats, voxel_mm: float) -> Volume:
    """Rotate and resample the body's volume, and fill the holes that this leaves in the skin.

    Raise `InputError` if voxels over twice the source's size leave holes in over `_MAX_SKIN_HOLE_FRACTION` of the skin.
    """
    volume = body.geometry
    assert isinstance(volume, Volume)
    if compute_resampled_shape(volume, rotation_matrix, voxel_mm).prod() > MAX_VOXEL_COUNT:
        raise InputError(
            "phantom.resample_mm", f"would give over {MAX_VOXEL_COUNT:,} voxels", "Make it larger, or crop."
        )
    resampled_volume, hole_fraction = _resample_with_closed_skin(
        body, lambda source, fill_value: resample_volume(source, rotation_matrix, voxel_mm, fill_value)
    )
    if hole_fraction > _MAX_SKIN_HOLE_FRACTION and voxel_mm > 2 * volume.voxel_mm.max():
        cause = f"voxels of {voxel_mm:.3g} mm would leave holes in the skin"
        raise InputError("phantom.resample_mm", cause, "Set it to less than the skin's thickness.")
    if not resampled_volume.material_indices.any():
        raise InputError("phantom.resample_mm", f"{voxel_mm:.3g} mm leaves no voxel of tissue", "Make it smaller.")
    # A face is unbounded if its normal has a component along the rotated normal of an unbounded source face.
    unbounded_normals = [
        rotation_matrix[:, FACES.index(face) // 2] * (1 if face[0] == "+" else -1) for face in volume.unbounded
    ]
    face_normals = {
        face: np.eye(3)[face_index // 2] * (1 if face[0] == "+" else -1) for face_index, face in enumerate(FACES)
    }
    unbounded_faces = tuple(
        face
        for face in find_occupied_faces(resampled_volume.material_indices)
        if any(face_normals[face] @ normal > 0.1 for normal in unbounded_normals)
    )
    return replace(resampled_volume, unbounded=unbounded_faces)


def _slice_anatomy(anatomy: Anatomy, height_mm: float) -> Anatomy:
    """Return the 2D anatomy of the voxel layer at z = `height_mm`."""
    body, volume = _get_body_and_volume(anatomy)
    layer = volume.material_indices[:, :, volume.find_voxel_indices(2, np.array([height_mm]))]
    min_z_mm, max_z_mm = anatomy.tumour_bounds[:, 2]
    if not min_z_mm <= height_mm <= max_z_mm or not layer.any():
        cause = (
            f"{height_mm:g} mm misses the breast or model, which extends from z = {min_z_mm:.0f} to {max_z_mm:.0f} mm"
        )
        raise InputError("phantom.slice_mm", cause, "Choose a height in that range.")
    window = find_bounding_slices(layer)
    xy_mask = np.array([1, 1, 0])
    origin_mm = volume.origin_mm + volume.voxel_mm * [axis_slice.start for axis_slice in window]
    landmarks_mm = None if anatomy.landmarks_mm is None else anatomy.landmarks_mm * xy_mask
    if landmarks_mm is not None and abs(np.linalg.det(np.diff(landmarks_mm[:, :2], axis=0))) < 1e-9:
        landmarks_mm = None  # a slice along the nipple's axis has no quadrants
    slice_volume = Volume(layer[window], origin_mm * xy_mask, volume.voxel_mm * xy_mask)
    return replace(
        anatomy,
        bodies=(replace(body, geometry=slice_volume, focus_bounds_mm=None),),
        tumour_bounds=slice_volume.get_bounds(),
        landmarks_mm=landmarks_mm,
    )


def _add_labels(phantom: VoxelPhantom, anatomy: Anatomy, roles: MaterialRoles) -> Anatomy:
    """Add the phantom's count labels, and a `Lesion` for each 26-connected component of tumour tissue."""
    body, volume = _get_body_and_volume(anatomy)
    anatomy = replace(anatomy, labels={**anatomy.labels, **phantom.count_structures(volume)})
    if anatomy.native_lesions is None:
        return anatomy
    component_labels, _ = scipy.ndimage.label(
        _select_tissue_classes(body, Tissue.TUMOUR)[volume.material_indices], np.ones((3, 3, 3))
    )
    dimension_count, lesions = volume.get_dimension_count(), []
    for component_label, window in enumerate(scipy.ndimage.find_objects(component_labels), start=1):
        window_start = [axis_slice.start for axis_slice in window]
        voxel_indices = np.argwhere(component_labels[window] == component_label) + window_start
        centre_mm = volume.origin_mm + (voxel_indices.mean(axis=0) + 0.5) * volume.voxel_mm
        lesion_size = len(voxel_indices) * np.prod(volume.voxel_mm[:dimension_count])
        is_malignant = bool(
            body.mixture_table.compute_malignant_mask(roles)[volume.material_indices[*voxel_indices.T] - 1].any()
        )
        lesions.append(Lesion.from_size(tuple(centre_mm[:dimension_count].tolist()), float(lesion_size), is_malignant))
    return replace(anatomy, native_lesions=tuple(sorted(lesions, key=lambda lesion: -lesion.diameter_mm)))
