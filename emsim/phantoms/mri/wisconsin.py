"""The University of Wisconsin (UWCEM) numerical breast phantoms (Zastrow et al. 2008)."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.formats.array_files import MAX_VOXEL_COUNT, open_zip_member, require_array_size
from emsim.formats.text_files import read_text, require_file_size
from emsim.geometry.volume import Volume, find_bounding_indices
from emsim.phantoms.anatomy import Anatomy
from emsim.phantoms.breast_tissue import (
    MUSCLE_MATERIAL_INDEX,
    SKIN_MATERIAL_INDEX,
    build_breast_mixture_table,
    compute_blend_indices,
)
from emsim.phantoms.voxel_phantom import VoxelPhantom
from emsim.scene.layout import Body

_VOXEL_MM = 0.5
_BLEND_LEVEL_COUNT = 1000
_BATCH_SIZE = 2**20
_MAX_INFO_BYTES = 2**20
_MAX_LINE_LENGTH = 64
_UNBLENDED_MATERIAL_INDICES = {-1.0: 0, -2.0: SKIN_MATERIAL_INDEX, -4.0: MUSCLE_MATERIAL_INDEX}
_INTERVAL_MEDIA_TYPES = (3.3, 3.2, 3.1, 2.0, 1.3, 1.2, 1.1)  # the media type of each curve interval


class Wisconsin(VoxelPhantom):
    """A Wisconsin phantom. `path` is a directory with breastInfo.txt, mtype and pval, zipped or not.

    x runs along s2, y along s3, and z against s1, from the chest to the nipple. The origin is the centre of the breast.
    The base of skin, fat and muscle extends through the absorbing boundary.
    """

    source_credits = (
        "The anatomy is from the numerical breast phantom repository of the University of Wisconsin-Madison (UWCEM). "
        "E. Zastrow, S. K. Davis, M. Lazebnik, F. Kelcz, B. D. Van Veen and S. C. Hagness, Development of anatomically "
        "realistic numerical breast phantoms with accurate dielectric properties for modeling microwave interactions "
        "with the human breast, IEEE Trans. Biomed. Eng. 55(12):2792-2800, 2008. "
        "https://doi.org/10.1109/TBME.2008.2002130",
    )
    kind: Literal["wisconsin"] = "wisconsin"
    path: Path
    """The phantom's directory, as `emsim fetch` writes it."""

    def list_input_files(self) -> list[Path]:
        return [
            self._find_file("breastinfo.txt"),
            self._find_file("mtype.txt", "mtype.zip"),
            self._find_file("pval.txt", "pval.zip"),
        ]

    def _find_file(self, *names: str) -> Path:
        paths_by_name = {file.name.lower(): file for file in self.path.glob("*")}
        for name in names:
            if name in paths_by_name:
                return paths_by_name[name]
        remedy = "Name the directory that contains breastInfo.txt, mtype and pval."
        raise InputError("phantom.path", f"{self.path} has no {' or '.join(names)}", remedy)

    def load_anatomy(self) -> Anatomy:
        info_file, type_file, blend_file = self.list_input_files()
        info = read_info(info_file)
        shape = info["s3"], info["s2"], info["s1"]
        voxel_count = shape[0] * shape[1] * shape[2]
        if not 0 < voxel_count <= MAX_VOXEL_COUNT:
            raise InputError(str(info_file), f"gives {voxel_count:,} voxels", f"A model has 1 to {MAX_VOXEL_COUNT:,}.")
        require_array_size(info_file, shape, 2)
        material_indices = np.empty(voxel_count, np.uint16)
        batches = zip(
            _read_value_batches(type_file, voxel_count), _read_value_batches(blend_file, voxel_count), strict=True
        )
        for batch_index, (media_types, blend_fractions) in enumerate(batches):
            material_indices[batch_index * _BATCH_SIZE :][: len(media_types)] = _compute_material_indices(
                media_types, blend_fractions, type_file, blend_file
            )
        material_indices = np.ascontiguousarray(material_indices.reshape(shape).transpose(1, 0, 2)[:, :, ::-1])

        body_mask = material_indices != 0
        boundary_layer_indices = np.flatnonzero(
            body_mask[[0, -1]].any(axis=(0, 1)) | body_mask[:, [0, -1]].any(axis=(0, 1))
        )
        base_index = int(boundary_layer_indices[-1]) + 1 if len(boundary_layer_indices) else 0
        if not body_mask[:, :, base_index:].any():
            raise InputError(str(type_file), "shows no breast", "Check s1, s2 and s3 in breastInfo.txt.")
        breast_bounds = find_bounding_indices(body_mask[:, :, base_index:]) + np.array([0, 0, base_index])
        breast_centre = breast_bounds.mean(axis=0)
        volume = Volume(
            material_indices, -breast_centre * _VOXEL_MM, np.full(3, _VOXEL_MM), ("-x", "+x", "-y", "+y", "-z")
        )
        return Anatomy(
            (Body("phantom", volume, build_breast_mixture_table(_BLEND_LEVEL_COUNT, with_muscle=True)),),
            (breast_bounds - breast_centre) * _VOXEL_MM,
            {"density_class": info["classification"]},
        )


def read_info(path: Path) -> dict[str, int]:
    """Return s1, s2, s3 and the classification from breastInfo.txt."""
    with translate_read_errors(path, "text"):
        require_file_size(path, _MAX_INFO_BYTES, 1, "Check that it is breastInfo.txt.")
        text = read_text(path).lower()
    info = {}
    for key in ("s1", "s2", "s3", "classification"):
        if not (match := re.search(rf"\b{key}\s*[=:]\s*(\d{{1,9}})\b", text)):
            raise InputError(str(path), f"gives no {key}", f"Add a line such as {key}=2.")
        info[key] = int(match[1])
    return info


def _read_value_batches(path: Path, value_count: int) -> Iterator[Floats]:
    """Yield batches of the `value_count` numbers of a file that has one on each line."""
    with translate_read_errors(path, "one number a line"), ExitStack() as stack:
        is_zipped = path.suffix.lower() == ".zip"
        binary_stream = stack.enter_context(open_zip_member(path, (".txt",)))[1] if is_zipped else path.open("rb")
        text_stream = stack.enter_context(io.TextIOWrapper(binary_stream, encoding="utf-8-sig"))
        # The limits on line length and count stop a decompression bomb, and allow a blank line after each number.
        lines = islice(iter(partial(text_stream.readline, _MAX_LINE_LENGTH), ""), 2 * value_count + 1000)
        for start in range(0, value_count, _BATCH_SIZE):
            expected_count, is_last = min(_BATCH_SIZE, value_count - start), start + _BATCH_SIZE >= value_count
            with warnings.catch_warnings(action="ignore"):  # loadtxt warns about blank lines
                batch = np.loadtxt(lines, np.float32, max_rows=expected_count + is_last, ndmin=1)
            if batch.shape != (expected_count,):
                actual_count_text = "more" if batch.size > expected_count else f"{start + batch.size:,}"
                cause = f"should hold s1·s2·s3 = {value_count:,} numbers, one a line, but holds {actual_count_text}"
                raise InputError(str(path), cause, "It is truncated or of another phantom: download it again.")
            yield batch


def _compute_material_indices(
    media_types: Floats, blend_fractions: Floats, type_file: Path, blend_file: Path
) -> np.ndarray:
    """Return the material index of each voxel, from its mtype and pval values."""
    if not (blend_fractions.min() >= 0 and blend_fractions.max() <= 1):
        raise InputError(str(blend_file), "holds values outside 0 to 1", "Check that it is the pval file.")
    material_indices = np.full(len(media_types), -1, np.int32)
    for media_type, material_index in _UNBLENDED_MATERIAL_INDICES.items():
        material_indices[media_types == media_type] = material_index
    for interval_index, media_type in enumerate(_INTERVAL_MEDIA_TYPES):
        type_mask = media_types == np.float32(media_type)
        material_indices[type_mask] = compute_blend_indices(
            np.array(interval_index), blend_fractions[type_mask], _BLEND_LEVEL_COUNT
        )
    if material_indices.min() < 0:
        cause = f"holds the unknown media type {media_types[material_indices.argmin()]:g}"
        raise InputError(str(type_file), cause, "Check that it is the mtype file.")
    return material_indices
