"""The University of Lisbon MRI models of the axilla (Godinho et al. 2021)."""

import io
import re
import zipfile
from pathlib import Path
from typing import Literal

import numpy as np
import scipy

from emsim.core.constants import Array
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.core.machine import require_memory
from emsim.core.spec import Count, FrozenDict, Length, Table
from emsim.formats.array_files import MAX_VOXEL_COUNT, read_mat_variable
from emsim.formats.text_files import require_file_size
from emsim.geometry.resampling import find_occupied_faces
from emsim.geometry.volume import Volume, find_bounding_indices
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy
from emsim.phantoms.voxel_phantom import VoxelPhantom
from emsim.scene.layout import Body, MixtureTable

MaskName = Literal["skin", "adipose", "muscle", "lung", "h_aln", "m_aln"]
_MASK_MATERIALS: dict[MaskName, tuple[str, Tissue]] = {
    "skin": ("axilla-skin", Tissue.SKIN),
    "adipose": ("axilla-fat", Tissue.FAT),
    "muscle": ("axilla-muscle", Tissue.MUSCLE),
    "lung": ("axilla-lung", Tissue.LUNG),
    "h_aln": ("node-healthy", Tissue.NODE),
    "m_aln": ("node-metastatic", Tissue.NODE),
}
# Neither format stores the voxel size, and RAW does not store the grid. These are from each model's README, along the
# axial, coronal and sagittal axes.
_RAW_SHAPES = {
    "ar_001_r": (190, 298, 121),
    "ar_001_l": (190, 298, 126),
    "ar_002_r": (204, 297, 144),
    "ar_002_l": (204, 297, 105),
    "ar_003_r": (169, 325, 114),
    "ar_003_l": (169, 325, 111),
    "ar_004_r": (213, 360, 144),
    "ar_004_l": (213, 360, 154),
    "ar_005_r": (217, 443, 169),
    "ar_005_l": (217, 443, 138),
}
_VOXEL_SIZES_MM = {model: (1.0764, 1.0764, 1.0) if "003" in model else (0.9965, 0.9965, 1.0) for model in _RAW_SHAPES}
_MASK_FILE_PATTERN = re.compile(rf"(ar_\d+_[lr])_({'|'.join(_MASK_MATERIALS)})\.(raw|mat)")


class LisbonAxilla(VoxelPhantom):
    """One axilla. `path` is its RAW.zip or MAT.zip, or a directory that contains either, extracted or not.

    x points to the patient's left, y to the head and z forwards. The origin is the centre of the region in which muscle
    and lung are segmented. The truncated faces of the torso extend through the absorbing boundary.
    """

    source_credits = (
        "D. M. Godinho, J. M. Felício, T. Castela, N. A. Silva, M. L. Orvalho, C. A. Fernandes and R. C. Conceição, "
        "Med. Phys. 48:5974, 2021: the MRI-based axillary models of the University of Lisbon.",
    )
    kind: Literal["lisbon-axilla"] = "lisbon-axilla"
    path: Path
    """One side's directory in the Lisbon collection, or its RAW.zip or MAT.zip."""
    raw_shape: tuple[Count, Count, Count] | None = None
    """The axial, coronal and sagittal voxel counts. Required for RAW files of models other than AR_001 to AR_005."""
    voxel_mm: tuple[Length, Length, Length] | None = None
    """The voxel size along the same axes. Required for models other than AR_001 to AR_005."""
    materials: Table[MaskName, str] = FrozenDict()
    """The material of each part whose default is overridden. `h_aln` and `m_aln` are the healthy and the metastatic
    nodes.
    """

    def list_input_files(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        files = sorted([*self.path.glob("*"), *self.path.glob("*/*")], key=lambda file: file.as_posix().lower())
        mask_paths = [file for file in files if _MASK_FILE_PATTERN.fullmatch(file.name.lower())]
        archive_paths = [file for file in files if file.name.lower() in ("raw.zip", "mat.zip")]
        if len({file.parent for file in archive_paths}) > 1 or not (mask_paths or archive_paths):
            raise InputError(
                "phantom.path", f"{self.path} does not contain exactly one model", "Name one side's directory or zip."
            )
        return mask_paths or archive_paths[-1:]

    def _read_masks(self) -> tuple[str, dict[str, Array]]:
        """Return the name of the model, and the mask of each part."""
        masks, model_names = {}, set()
        for path in self.list_input_files():
            with translate_read_errors(path, "a Lisbon axilla model"):
                for file_name, contents in _read_mask_files(path):
                    model_name, part, file_format = _MASK_FILE_PATTERN.findall(file_name)[0]
                    model_names.add(model_name)
                    masks[part] = self._decode_mask(Path(f"{path} ({file_name})"), model_name, file_format, contents)
        missing_parts = [part for part in list(_MASK_MATERIALS)[:4] if part not in masks]
        if missing_parts or len(model_names) > 1 or len({mask.shape for mask in masks.values()}) > 1:
            cause = f"has no mask of {missing_parts[0]}" if missing_parts else "holds masks of several models"
            raise InputError(str(self.path), cause, "Name the files of one side of one patient, all of them.")
        return model_names.pop(), masks

    def _decode_mask(self, location: Path, model_name: str, file_format: str, contents: bytes) -> Array:
        if file_format == "mat":
            return np.asarray(read_mat_variable(location, io.BytesIO(contents), "matrix") != 0)
        if not (shape := self.raw_shape or _RAW_SHAPES.get(model_name)):
            raise InputError(
                "phantom.raw_shape", f"is not known for {model_name.upper()}", "Give it, or use the MAT files."
            )
        if len(contents) != np.prod(shape):
            cause = f"holds {len(contents):,} bytes, where {' × '.join(map(str, shape))} voxels need {np.prod(shape):,}"
            raise InputError(str(location), cause, "It is truncated, or raw_shape is wrong.")
        return np.asarray(np.frombuffer(contents, np.int8).reshape(shape) != 0)

    def load_anatomy(self) -> Anatomy:
        model_name, masks = self._read_masks()
        if not (file_voxel_mm := self.voxel_mm or _VOXEL_SIZES_MM.get(model_name)):
            remedy = "Give the axial, coronal and sagittal sizes from the model's README."
            raise InputError("phantom.voxel_mm", f"is not known for {model_name.upper()}", remedy)
        voxel_mm = np.roll(file_voxel_mm, 1)
        material_indices = np.zeros(masks["skin"].shape, np.uint8)
        for material_index, part in enumerate(_MASK_MATERIALS, start=1):
            material_indices[masks.get(part, False)] = material_index
        if material_indices.ndim != 3 or material_indices.max(initial=0) < 3:
            raise InputError(str(self.path), "holds no 3D masks of muscle", "Check that the files are complete.")
        material_indices = np.ascontiguousarray(material_indices.transpose(2, 0, 1)[:, :, ::-1])
        detail_bounds = find_bounding_indices(material_indices > 2)
        detail_centre = detail_bounds.mean(axis=0)
        volume = Volume(material_indices, -detail_centre * voxel_mm, voxel_mm, find_occupied_faces(material_indices))
        mixtures = [{self.materials.get(part, material): 1.0} for part, (material, _) in _MASK_MATERIALS.items()]
        body = Body(
            "phantom",
            volume,
            MixtureTable.from_mixtures(mixtures, [tissue_class for _, tissue_class in _MASK_MATERIALS.values()]),
        )
        return Anatomy((body,), volume.get_bounds())

    def count_structures(self, volume: Volume) -> dict[str, int]:
        healthy_count, metastatic_count = (
            scipy.ndimage.label(volume.material_indices == material_index, np.ones((3, 3, 3)))[1]
            for material_index in (5, 6)
        )
        return {"own_healthy_node_count": healthy_count, "own_metastatic_node_count": metastatic_count}


def _read_mask_files(path: Path) -> list[tuple[str, bytes]]:
    """Return the lower-case name and the bytes of each mask in a file or zip archive."""
    if path.suffix.lower() != ".zip":
        require_file_size(path, MAX_VOXEL_COUNT, 4, "Check that it is one mask.")
        return [(path.name.lower(), path.read_bytes())] if _MASK_FILE_PATTERN.fullmatch(path.name.lower()) else []
    with zipfile.ZipFile(path) as archive:
        members = [(Path(member.filename).name.lower(), member) for member in archive.infolist()]
        mask_members = [(name, member) for name, member in members if _MASK_FILE_PATTERN.fullmatch(name)]
        if (byte_count := sum(member.file_size for _, member in mask_members)) > MAX_VOXEL_COUNT:
            raise InputError(str(path), "unpacks to more than 512 MiB of masks", "Check that it is one model.")
        require_memory(4 * byte_count, str(path), "its masks", "Check that it is one model.")
        return [(name, archive.read(member)) for name, member in mask_members]
