"""One breast of a University of Lisbon MRI label map (Pelicano et al. 2021, 2024)."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import scipy

from emsim.core.constants import Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.core.spec import FrozenDict, Table
from emsim.formats.image_files import read_image
from emsim.geometry.volume import Volume, find_bounding_slices
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy, create_landmarks
from emsim.phantoms.voxel_phantom import VoxelPhantom
from emsim.scene.layout import Body, MixtureTable
from emsim.scene.voxels import map_labels_to_indices

_BENIGN_LABEL, _MALIGNANT_LABEL, _SKIN_LABEL, _MUSCLE_LABEL = -4, -3, -2, -1
_COMMON_MIXTURES = {
    _BENIGN_LABEL: ({"tumour-low": 1.0}, Tissue.TUMOUR),
    _MALIGNANT_LABEL: ({"tumour": 1.0}, Tissue.TUMOUR),
    _SKIN_LABEL: ({"skin": 1.0}, Tissue.SKIN),
    _MUSCLE_LABEL: ({"muscle": 1.0}, Tissue.MUSCLE),
}
# The labels increase with MRI intensity, which decreases with water content.
_DETAILED_MAP_MIXTURES = {
    1: ({"gland-high": 1.0}, Tissue.GLAND),
    2: ({"gland-median": 1.0}, Tissue.GLAND),
    3: ({"gland-low": 1.0}, Tissue.GLAND),
    4: ({"gland-low": 0.5, "fat-high": 0.5}, Tissue.TRANSITIONAL),
    5: ({"fat-high": 1.0}, Tissue.FAT),
    6: ({"fat-median": 1.0}, Tissue.FAT),
    7: ({"fat-low": 1.0}, Tissue.FAT),
}
_SIMPLE_MAP_MIXTURES = {1: ({"fat-median": 1.0}, Tissue.FAT)}
_MARGIN_MM = 10  # the width of body retained around the base of the breast
_CHEST_DEPTH_MM = 5  # the depth retained below the chest wall, under 80 % of the breast


class LisbonBreast(VoxelPhantom):
    """One breast, with x towards the patient's left, y towards the head, and z out through the nipple.

    The origin is the centre of the breast, halfway between the nipple and the level at which the breast joins the body.
    The surrounding body extends through the absorbing boundary.
    """

    source_credits = (
        "A. C. Pelicano, M. C. T. Gonçalves, D. M. Godinho, T. Castela, M. L. Orvalho, N. A. M. Araújo, E. Porter and "
        "R. C. Conceição, Development of 3D MRI-based anatomically realistic models of breast tissues and tumours for "
        "microwave imaging diagnosis, Sensors 21:8265, 2021. https://doi.org/10.3390/s21248265",
        "A. C. Pelicano, M. C. T. Gonçalves, T. Castela, M. L. Orvalho, N. A. M. Araújo, E. Porter, R. C. Conceição "
        "and D. M. Godinho, Repository of MRI-derived models of the breast with single and multiple benign and "
        "malignant tumors for microwave imaging research, PLoS One 19(5):e0302974, 2024. "
        "https://doi.org/10.1371/journal.pone.0302974",
    )
    kind: Literal["lisbon-breast"] = "lisbon-breast"
    path: Path
    """The directory of an exam in the Lisbon collection, or its .zip or .mha file."""
    side: Literal["left", "right"]
    """The patient's side whose breast is extracted."""
    materials: Table[int, str] = FrozenDict()
    """The material of each label whose default is overridden."""

    def list_input_files(self) -> list[Path]:
        return [self._find_label_map()]

    def _find_label_map(self) -> Path:
        if not self.path.is_dir():
            return self.path
        label_map_paths = [file for file in sorted(self.path.iterdir()) if file.suffix.lower() in (".zip", ".mha")]
        label_map_paths = [file for file in label_map_paths if "simple" not in file.name.lower()] or label_map_paths
        if len(label_map_paths) != 1:
            cause = f"{self.path} contains {len(label_map_paths)} label maps"
            raise InputError("phantom.path", cause, "Name one exam's directory, or one .zip or .mha file.")
        return label_map_paths[0]

    def load_anatomy(self) -> Anatomy:
        image = read_image(self._find_label_map())
        if image.voxel_mm is None:
            raise InputError(str(self._find_label_map()), "gives no voxel size", "Add ElementSpacing to its header.")
        mixtures_by_label = _COMMON_MIXTURES | (
            _DETAILED_MAP_MIXTURES if image.values.max() > 1 else _SIMPLE_MAP_MIXTURES
        )
        for label, material in self.materials.items():
            mixtures_by_label[label] = {material: 1.0}, mixtures_by_label.get(label, (None, Tissue.OTHER))[1]
        window, breast_bounds = _locate_breast(image.values, image.voxel_mm, self.side, self._find_label_map())
        labels = _fill_chest(image.values[window[:2]])[:, :, window[2]]
        labels[(labels != 0).any(axis=2), 0] = _MUSCLE_LABEL  # the layer that extends through the -z boundary

        material_indices = np.ascontiguousarray(
            map_labels_to_indices(labels, list(mixtures_by_label), 0, str(self._find_label_map()))
        )
        breast_centre = breast_bounds.mean(axis=0)
        origin_mm = ([axis_slice.start for axis_slice in window] - breast_centre) * image.voxel_mm
        volume = Volume(material_indices, origin_mm, image.voxel_mm, ("-x", "+x", "-y", "+y", "-z"))
        mixture_table = MixtureTable.from_mixtures(
            [mixture for mixture, _ in mixtures_by_label.values()],
            [tissue_class for _, tissue_class in mixtures_by_label.values()],
        )
        body = Body(
            "phantom", volume, replace(mixture_table, benign_rows=(list(mixtures_by_label).index(_BENIGN_LABEL),))
        )
        heights = _compute_height_map(labels != 0)
        nipple_index = [*(np.argwhere(heights == heights.max()).mean(axis=0) + 0.5), heights.max()]
        outward = (1 if self.side == "left" else -1, 0, 0)
        return Anatomy(
            (body,),
            (breast_bounds - breast_centre) * image.voxel_mm,
            native_lesions=(),
            landmarks_mm=create_landmarks(origin_mm + image.voxel_mm * nipple_index, outward, (0, 1, 0)),
        )


def _compute_height_map(body_mask: Mask) -> Integers:
    """Return, for each (x, y) column, the z index above its highest tissue voxel, or 0 if it is empty."""
    return np.asarray((body_mask.shape[2] - body_mask[:, :, ::-1].argmax(axis=2)) * body_mask.any(axis=2))


def _locate_breast(labels: Integers, voxel_mm: Floats, side: str, path: Path) -> tuple[tuple[slice, ...], Integers]:
    """Return the slices that crop `labels` to one breast, and the index bounds of the part above its base.

    The midline is the minimum of the height map between the two nipples. The base is the highest level at which the
    region connected to the nipple crosses the midline or reaches the edge of the map.
    """
    heights = scipy.ndimage.median_filter(_compute_height_map(labels != 0), 3)
    middle_index = len(heights) // 2
    halves = heights[:middle_index], heights[middle_index:]
    (right_x, right_y), (left_x, left_y) = (np.argwhere(half == half.max()).mean(axis=0).astype(int) for half in halves)
    midline_profile = heights[right_x : middle_index + left_x + 1, (right_y + left_y) // 2]
    midline_index = right_x + int(np.flatnonzero(midline_profile == midline_profile.min()).mean())
    side_mask = np.zeros(heights.shape, bool)
    side_mask[(slice(midline_index + 1, -1) if side == "left" else slice(1, midline_index)), 1:-1] = True
    nipple_index = np.unravel_index((heights * side_mask).argmax(), heights.shape)

    top_index = base_index = int(heights[nipple_index])
    footprint_mask = np.zeros_like(side_mask)
    while base_index > 0:
        component_labels, _ = scipy.ndimage.label(heights >= base_index)
        if (component_mask := component_labels == component_labels[nipple_index])[~side_mask].any():
            break
        footprint_mask, base_index = component_mask, base_index - 1
    if (top_index - base_index) * voxel_mm[2] < 10:
        raise InputError(str(path), f"shows no {side} breast", "Check that it is a label map of both breasts.")

    x, y = find_bounding_slices(footprint_mask)
    margin_voxels = np.ceil(_MARGIN_MM / voxel_mm).astype(int)
    start, stop = (midline_index, len(heights)) if side == "left" else (0, midline_index)
    breast_columns = labels[
        scipy.ndimage.binary_erosion(footprint_mask, iterations=int(margin_voxels[0]))
        if footprint_mask.sum() > 2500
        else footprint_mask
    ]
    chest_index = min(base_index, int(np.percentile((breast_columns != 0).argmax(axis=1), 20)))
    window = (
        slice(max(x.start - margin_voxels[0], start), min(x.stop + margin_voxels[0], stop)),
        slice(max(y.start - margin_voxels[1], 0), y.stop + margin_voxels[1]),
        slice(max(chest_index - int(_CHEST_DEPTH_MM / voxel_mm[2]), 0), top_index + 1),
    )
    return window, np.array([[x.start, y.start, base_index], [x.stop, y.stop, top_index]])


def _fill_chest(labels: Integers) -> Integers:
    """Return `labels` with the interior of the chest, which the files label as background, set to muscle."""
    lowest_tissue_indices = (labels != 0).argmax(axis=2)[..., None]
    # A column whose lowest voxel is skin is an overhang, with the exterior beneath it.
    is_overhang = np.take_along_axis(labels, lowest_tissue_indices, 2) == _SKIN_LABEL
    chest_mask = (np.arange(labels.shape[2]) < lowest_tissue_indices) & ~is_overhang
    component_labels, _ = scipy.ndimage.label((labels == 0) & ~chest_mask)
    boundary_faces = [component_labels[:, :, -1], component_labels[[0, -1]], component_labels[:, [0, -1]]]
    exterior_labels = np.concatenate([np.unique(face) for face in boundary_faces])
    exterior_mask = np.isin(component_labels, exterior_labels) & (component_labels > 0)
    return np.where((labels == 0) & ~exterior_mask, _MUSCLE_LABEL, labels)
