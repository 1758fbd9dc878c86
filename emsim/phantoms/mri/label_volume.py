"""Any segmented volume, with a table from label to material."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from emsim.core.errors import InputError
from emsim.core.spec import Table
from emsim.geometry.volume import Volume, find_bounding_indices
from emsim.materials.roles import MaterialRoles
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy
from emsim.phantoms.voxel_phantom import VoxelPhantom
from emsim.scene.voxels import Voxels, VoxelSize


class LabelVolume(VoxelPhantom):
    """A segmented volume, with its origin at the centre of the array.

    Label 0 is empty unless `materials` lists it. The tissue class of a label is that of its material.
    """

    kind: Literal["label-volume"] = "label-volume"
    path: Path
    """A MetaImage, NIfTI, NRRD, MATLAB or NumPy file with a 3D array of integer labels."""
    materials: Annotated[Table[int, str], Field(min_length=1)]
    """The name of the material of each label."""
    variable: str | None = None
    """The name of the array, in a file that holds several."""
    voxel_mm: VoxelSize | None = None
    """The voxel size, as one number or one for each axis. The default is that in a MetaImage, NIfTI or NRRD header."""

    def list_input_files(self) -> list[Path]:
        return [self.path]

    def load_anatomy(self) -> Anatomy:
        voxels = Voxels(path=self.path, labels=self.variable, materials=self.materials, voxel_mm=self.voxel_mm)
        body, _ = voxels.build_body("phantom")
        volume = body.geometry
        assert isinstance(volume, Volume)
        if volume.get_dimension_count() != 3 or not volume.material_indices.any():
            raise InputError(str(self.path), "is not a 3D volume, or is empty", 'For 2D, use shape = "pixels".')
        bounding_indices = find_bounding_indices(volume.material_indices)
        return Anatomy((body,), volume.origin_mm + bounding_indices * volume.voxel_mm)

    def assign_tissue_classes(self, anatomy: Anatomy, roles: MaterialRoles) -> Anatomy:
        (body,) = anatomy.bodies
        body = replace(body, mixture_table=body.mixture_table.assign_tissue_classes(roles))
        return replace(
            anatomy, bodies=(body,), native_lesions=() if Tissue.TUMOUR in body.mixture_table.tissue_classes else None
        )
