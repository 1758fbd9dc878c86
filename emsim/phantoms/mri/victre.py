"""The procedural breast phantoms of the US Food and Drug Administration's VICTRE trial."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import scipy
from pydantic import Field

from emsim.core.constants import Integers
from emsim.core.errors import InputError
from emsim.core.spec import Length
from emsim.formats.victre import list_victre_files, read_victre
from emsim.geometry.volume import Volume, find_bounding_indices, find_bounding_slices
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy
from emsim.phantoms.voxel_phantom import VoxelPhantom
from emsim.scene.layout import Body, MixtureTable

_LABEL_GROUPS = (
    (0, 50),  # air, and the paddle of a mammography unit
    (2, 33),  # skin and nipple
    (40,),  # muscle
    (200,),  # mass
    (1,),  # fat
    (29, 88, 95, 125, 150, 225, 250),  # gland, ligament, lobule, duct, artery, vein and calcification
)
_SKIN_INDEX, _MUSCLE_INDEX, _TUMOUR_INDEX, _FIRST_BLEND_INDEX = 1, 2, 3, 4
_BLEND_LEVEL_COUNT = 32
_TRANSITIONAL_RANGE = 0.25, 0.75  # of the share of gland in a voxel


class VictreBreast(VoxelPhantom):
    """A VICTRE phantom, reduced to coarser voxels that mix fat and gland by volume.

    x runs across the breast, y along the body, and z from the chest to the nipple. The origin is the breast's centre.
    The lowest layer extends through the absorbing boundary.
    """

    source_credits = (
        "The anatomy is from the breast phantom generator of the VICTRE trial, by the US Food and Drug Administration "
        "(CC0). https://github.com/DIDSR/breastPhantom",
    )
    kind: Literal["victre"] = "victre"
    path: Path
    """The phantom's .mhd header or .raw.gz file, or a directory that holds one phantom."""
    voxel_mm: Annotated[Length, Field(le=5)] = 1
    """The voxel size to which it is reduced while it is read. It is rounded to a multiple of the file's."""

    def list_input_files(self) -> list[Path]:
        return list_victre_files(self.path)

    def load_anatomy(self) -> Anatomy:
        phantom = read_victre(self.path, self.voxel_mm, _LABEL_GROUPS)
        material_indices = _select_materials(phantom.sample_counts.transpose(0, 2, 3, 1))
        voxel_mm = phantom.voxel_mm[[1, 2, 0]]
        if not (material_indices >= _FIRST_BLEND_INDEX).any():
            raise InputError(str(self.path), "shows no breast", "Check that it is a VICTRE phantom.")
        material_indices = np.ascontiguousarray(material_indices[find_bounding_slices(material_indices)])
        bounds = find_bounding_indices((material_indices != 0) & (material_indices != _MUSCLE_INDEX))
        centre = bounds.mean(axis=0)
        volume = Volume(material_indices, -centre * voxel_mm, voxel_mm, ("-z",))
        body = Body("phantom", volume, _build_mixture_table())
        return Anatomy((body,), (bounds - centre) * voxel_mm, native_lesions=())


def _select_materials(sample_counts: Integers) -> Integers:
    """Return the material of each voxel's largest part, with fat and gland as one part that is blended."""
    air, skin, muscle, tumour, fat, gland = sample_counts
    soft = fat + gland  # a voxel has at most 216 samples
    largest_parts = np.argmax([skin, muscle, tumour, soft], axis=0).astype(np.uint8) + _SKIN_INDEX
    blend_levels = np.rint(_BLEND_LEVEL_COUNT * (gland / np.maximum(soft, 1))).astype(np.uint8)
    material_indices = np.where(largest_parts == _FIRST_BLEND_INDEX, _FIRST_BLEND_INDEX + blend_levels, largest_parts)
    material_indices[air > skin + muscle + tumour + soft] = 0
    # Skin that is thinner than a voxel must still enclose the breast.
    is_exposed = scipy.ndimage.binary_dilation(material_indices == 0) & (material_indices >= _TUMOUR_INDEX)
    material_indices[is_exposed & scipy.ndimage.binary_dilation(skin > 0)] = _SKIN_INDEX
    return material_indices


def _build_mixture_table() -> MixtureTable:
    shares = np.linspace(0, 1, _BLEND_LEVEL_COUNT + 1)
    blend_classes = np.take((Tissue.FAT, Tissue.TRANSITIONAL, Tissue.GLAND), np.digitize(shares, _TRANSITIONAL_RANGE))
    return MixtureTable.from_mixtures(
        [{"skin": 1.0}, {"muscle": 1.0}, {"tumour": 1.0}]
        + [{"fat-median": 1 - share, "gland-median": share} for share in shares.tolist()],
        [Tissue.SKIN, Tissue.MUSCLE, Tissue.TUMOUR, *blend_classes],
    )
