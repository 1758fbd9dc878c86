"""Label maps from medical image files, aligned with the patient's axes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from emsim.core.constants import Array, Floats
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.formats import image_formats
from emsim.formats.array_files import open_zip_member

IMAGE_SUFFIXES = (".mha", ".mhd", ".nii", ".nii.gz", ".nrrd", ".nhdr")
WORLD_TO_LPS = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])  # ITK's axes are left, posterior and superior
_MAX_SHEAR = 0.01  # the cosine between two axes; it is ignored, and moves a voxel 100 mm away by 1 mm
_ROUNDING_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Image:
    """Values indexed along the patient's left, superior and anterior directions: a right-handed frame."""

    values: Array
    voxel_mm: Floats | None
    """None if the file gives no voxel size in a known unit."""


def list_image_files(path: Path) -> list[Path]:
    """Return `path` and, if it is a detached header, the data file that it names."""
    if path.suffix.lower() not in (".mhd", ".nhdr") or not path.is_file():
        return [path]
    with translate_read_errors(path, "an image header"), path.open(encoding="utf-8", errors="surrogateescape") as file:
        header = file.read(image_formats.MAX_HEADER_BYTES)
    data_file_match = re.search(r"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", header, re.MULTILINE)
    return (
        [path, path.parent / data_file_match[1]]
        if data_file_match and (path.parent / data_file_match[1]).is_file()
        else [path]
    )


def read_image(path: Path) -> Image:
    """Read a MetaImage, NIfTI or NRRD label map, zipped or not, and reorient it to the nearest patient axes."""
    with translate_read_errors(path, "a MetaImage, NIfTI or NRRD volume"), np.errstate(all="ignore"):
        if path.suffix.lower() == ".zip":
            with open_zip_member(path, IMAGE_SUFFIXES) as (member_name, stream):
                raw_image = _read_raw_image(path, member_name.lower(), stream)
        else:
            with path.open("rb") as stream:
                raw_image = _read_raw_image(path, path.name.lower(), stream)
        return _align_axes(path, raw_image, _round_labels(path, raw_image))


def _read_raw_image(path: Path, file_name: str, stream: IO[bytes]) -> image_formats.RawImage:
    if file_name.endswith((".nii", ".nii.gz")):
        return image_formats.read_nifti(path, stream, file_name.endswith(".gz"))
    if file_name.endswith((".nrrd", ".nhdr")):
        return image_formats.read_nrrd(path, stream)
    return image_formats.read_metaimage(path, stream)


def _round_labels(path: Path, raw_image: image_formats.RawImage) -> Array:
    """Return the values as integers. A scale factor quantises by up to half a step, so label 1 may read 0.996."""
    with np.errstate(invalid="ignore"):
        labels: Array = raw_image.values.astype(np.int16)
        if np.array_equal(labels, raw_image.values):
            return labels
        labels = np.empty_like(labels, np.int32)
        tolerance = min(raw_image.quantisation_step / 2, 0.25) + _ROUNDING_TOLERANCE
        for label_slice, value_slice in zip(labels.T, raw_image.values.T, strict=True):
            label_slice[...] = np.rint(value_slice)
            if (non_integer_values := value_slice[~(np.abs(label_slice - value_slice) <= tolerance)]).size:
                cause = f"contains values that are not integers, such as {non_integer_values[0]:g}"
                raise InputError(str(path), cause, "Give a label map, resampled by nearest neighbour.")
    return labels


def _align_axes(path: Path, raw_image: image_formats.RawImage, labels: Array) -> Image:
    axis_lengths = np.linalg.norm(raw_image.directions, axis=0)
    if not np.all((axis_lengths > 0) & np.isfinite(axis_lengths)):
        raise ValueError("its orientation matrix has a zero or non-finite axis")
    directions = WORLD_TO_LPS.T @ raw_image.directions / axis_lengths
    if (shear := np.abs(directions.T @ directions - np.eye(3)).max()) > _MAX_SHEAR:
        cause = f"has axes that are sheared by {shear:.2g}, and the limit is {_MAX_SHEAR}"
        raise InputError(str(path), cause, "Resample it onto a rectangular grid.")
    axis_order = np.abs(directions).argmax(axis=1)
    if len(set(axis_order)) < 3:
        raise InputError(str(path), "is too oblique to the patient's axes", "Resample it along them.")
    reversed_axes = tuple(np.flatnonzero(directions[range(3), axis_order] < 0).tolist())
    has_voxel_size = np.all((raw_image.voxel_mm > 0) & np.isfinite(raw_image.voxel_mm))
    return Image(
        np.flip(labels.transpose(axis_order), reversed_axes), raw_image.voxel_mm[axis_order] if has_voxel_size else None
    )
