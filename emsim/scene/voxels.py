"""Objects given voxel by voxel, or in 2D pixel by pixel."""

from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from emsim.core.constants import EPSILON_0, GHZ, Array, Integers
from emsim.core.errors import InputError
from emsim.core.spec import Length, Point, Positive, Spec, Table
from emsim.formats.array_files import read_array
from emsim.formats.image_files import IMAGE_SUFFIXES, read_image
from emsim.geometry.base import Faces, pad_to_3d
from emsim.geometry.volume import Volume
from emsim.materials.model import Material
from emsim.materials.tissues import Tissue
from emsim.scene.layout import Body, MixtureTable


def _convert_to_tuples(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    return tuple(map(_convert_to_tuples, values)) if isinstance(values, list | tuple) else values


def _wrap_scalar(size: Any) -> Any:
    return (size,) if isinstance(size, int | float) else size


_MAP_WORKING_BYTES = 128  # for each voxel: both maps, and the sort and inverse of np.unique

VoxelSize = Annotated[tuple[Length, ...], BeforeValidator(_wrap_scalar)]
ArraySource = Annotated[str | tuple[Any, ...], BeforeValidator(_convert_to_tuples)]
"""The name of a variable in the file, or inline values."""


def map_labels_to_indices(labels: Array, known_labels: list[int], empty_label: int | None, location: str) -> Integers:
    """Return an array in which `known_labels[n]` becomes n + 1 and `empty_label` becomes 0. Reject any other label."""
    material_indices: Array = np.zeros_like(labels, np.uint8 if len(known_labels) < 256 else np.int32)
    for index, label in enumerate(known_labels):
        material_indices[labels == label] = index + 1
    if (unknown_labels := labels[(material_indices == 0) & (labels != empty_label)]).size:
        label_text = ", ".join(f"{label:g}" for label in np.unique(unknown_labels)[:8])
        raise InputError(location, f"no material is given for label {label_text}", "Add it to the table of materials.")
    return material_indices


class Voxels(Spec):
    """Labels with a table of `materials`, or maps of `permittivity` and `conductivity_s_m`.

    Arrays are indexed (x, y) or (x, y, z). Label 0 is empty unless the table names it.
    """

    shape: Literal["voxels", "pixels"] = "voxels"
    name: str | None = None
    """A name for the object in messages."""
    path: Path | None = None
    """A .npy, .npz or .mat file that holds the arrays. Labels may also be in a MetaImage, NIfTI or NRRD file."""
    labels: ArraySource | None = None
    """The integer labels: the name of a variable in the file, or the array itself."""
    materials: Table[int, str] | None = None
    """The name of the material of each label."""
    permittivity: ArraySource | None = None
    """The relative permittivity, which may be complex: the name of a variable in the file, or the array itself."""
    conductivity_s_m: ArraySource | None = None
    """The conductivity in S/m: the name of a variable in the file, or the array itself."""
    map_frequency_ghz: Positive | None = None
    """The frequency at which a complex permittivity's loss is converted to a conductivity.

    Without it, the complex permittivity is the same at every frequency.
    """
    voxel_mm: VoxelSize | None = None
    """The voxel size, as one number or one for each axis. It is required unless the file's header gives it."""
    center_mm: Point | None = None
    """The position of the array's centre. The default is the origin."""
    unbounded: Faces = ()
    """The faces that extend through the absorbing boundary."""

    @model_validator(mode="after")
    def _check_material_source(self) -> Self:
        has_maps = self.permittivity is not None or self.conductivity_s_m is not None
        if has_maps == bool(self.materials) or (has_maps and self.permittivity is None):
            remedy = "Give either a table from label to material, or a map of permittivity."
            raise InputError("materials", "is missing, or mixed with property maps", remedy)
        return self

    def build_body(self, location: str) -> tuple[Body, dict[str, Material]]:
        """Return the body, and the materials that are generated for its property maps."""
        voxel_mm = self.voxel_mm
        generated_materials: dict[str, Material] = {}
        if self.materials:
            if self.path and self.path.name.lower().endswith((*IMAGE_SUFFIXES, ".zip")):
                image = read_image(self.path)
                if voxel_mm is None and image.voxel_mm is None:
                    raise InputError(str(self.path), "gives no voxel size in a known unit", f"Set {location}.voxel_mm.")
                labels, voxel_mm = image.values, voxel_mm or tuple(np.asarray(image.voxel_mm))
            else:
                labels = self._read_array("labels", location)
            material_indices = map_labels_to_indices(labels, list(self.materials), 0, location)
            material_names = self.materials.values()
            mixture_table = MixtureTable.from_mixtures(
                [{name: 1.0} for name in material_names], [Tissue.OTHER] * len(material_names)
            )
        else:
            material_indices, mixture_table, generated_materials = self._convert_property_maps(location)
        for key, values in (("voxel_mm", voxel_mm), ("center_mm", self.center_mm or (0,))):
            if len(values or ()) not in (1, material_indices.ndim):
                raise InputError(
                    f"{location}.{key}", "is missing or the wrong length", f"Give {material_indices.ndim} numbers."
                )
        voxel_size_mm = pad_to_3d(np.broadcast_to(np.array(voxel_mm), material_indices.ndim).tolist())
        material_indices = np.atleast_3d(material_indices)
        origin_mm = pad_to_3d(self.center_mm or (0, 0)) - voxel_size_mm * material_indices.shape / 2
        volume = Volume(material_indices, origin_mm, voxel_size_mm, self.unbounded)
        return Body(location, volume, mixture_table), generated_materials

    def _read_array(self, key: str, location: str) -> Array:
        source = getattr(self, key)
        if isinstance(source, tuple):
            try:
                array = np.array(source, complex)
            except (ValueError, TypeError):
                array = np.empty(0)
        elif self.path:
            array = read_array(self.path, source, 0 if key == "labels" else _MAP_WORKING_BYTES)
        else:
            raise InputError(f"{location}.path", "is missing", f"Name the file that holds the {key}.")
        if array.ndim not in (2, 3) or not array.size or not np.isfinite(array).all():
            raise InputError(f"{location}.{key}", "is not a 2D or 3D array of finite numbers", "Check its rows.")
        if not np.iscomplexobj(array) or not array.imag.any():
            return array.real
        if key != "permittivity":
            raise InputError(f"{location}.{key}", "holds complex numbers", "Only permittivity may be complex.")
        return array

    def _read_maps(self, location: str) -> tuple[Array, Array, str]:
        """Return the real permittivity ε′, the loss, and the `Material` key of the loss.

        For a complex permittivity ε′ ∓ jε″, the loss is σ = 2π f ε0 ε″ in S/m at f = `map_frequency_ghz`, or else tan δ
        = ε″ / ε′.
        """
        values = self._read_array("permittivity", location)
        permittivity = values.real.astype(float)
        if permittivity.min() < 1:
            raise InputError(location, "has a permittivity under 1", "Give the relative permittivity.")
        if not np.iscomplexobj(values):
            is_lossless = self.conductivity_s_m is None
            conductivity = (
                np.zeros_like(permittivity) if is_lossless else self._read_array("conductivity_s_m", location)
            )
            if conductivity.shape != permittivity.shape:
                raise InputError(location, "its two maps differ in shape", "Give them on one grid.")
            if conductivity.min() < 0:
                raise InputError(location, "has a negative conductivity", "Check the maps.")
            return permittivity, conductivity, "conductivity_s_m"
        if self.conductivity_s_m is not None:
            raise InputError(location, "has both a complex permittivity and conductivity_s_m", "Give the loss once.")
        if values.imag.min() < 0 < values.imag.max():
            raise InputError(
                f"{location}.permittivity", "has imaginary parts of both signs", "Use one sign convention."
            )
        loss_factor = np.abs(values.imag).astype(float)
        if self.map_frequency_ghz is None:
            return permittivity, loss_factor / permittivity, "loss_tangent"
        return permittivity, 2 * np.pi * self.map_frequency_ghz * GHZ * EPSILON_0 * loss_factor, "conductivity_s_m"

    def _convert_property_maps(self, location: str) -> tuple[Integers, MixtureTable, dict[str, Material]]:
        """Represent each voxel as a bilinear mixture of four materials, at the extremes of permittivity and loss.

        The weights are (1 - u)(1 - v), (1 - u) v, u (1 - v) and u v, where u and v are the voxel's permittivity and
        loss, each normalised to its range. Return the material indices, the mixtures and the four materials.
        """
        permittivity, loss, loss_key = self._read_maps(location)
        unique_values, material_indices = np.unique(permittivity + 1j * loss, return_inverse=True)
        (eps_low, eps_high), (loss_low, loss_high) = (
            (component.min(), component.max()) for component in (unique_values.real, unique_values.imag)
        )
        u = (unique_values.real - eps_low) / ((eps_high - eps_low) or 1)
        v = (unique_values.imag - loss_low) / ((loss_high - loss_low) or 1)
        corners = product((eps_low, eps_high), (loss_low, loss_high))
        generated_materials = {
            f"{location} corner {index}": Material.model_validate({"permittivity": eps, loss_key: corner_loss})
            for index, (eps, corner_loss) in enumerate(corners)
        }
        weights = np.column_stack([(1 - u) * (1 - v), (1 - u) * v, u * (1 - v), u * v])
        mixture_table = MixtureTable(
            tuple(generated_materials),
            weights,
            np.full(len(unique_values), Tissue.OTHER, np.uint8),
            is_property_map=True,
        )
        return (material_indices.reshape(permittivity.shape) + 1).astype(np.int32), mixture_table, generated_materials
