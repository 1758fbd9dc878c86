"""A random 3D breast on a curved chest wall, with a mass of gland that converges on the nipple."""

from dataclasses import replace
from math import ceil, sqrt
from typing import Annotated, Literal

import numpy as np
import scipy
from pydantic import Field

from emsim.core.constants import Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.core.machine import require_memory
from emsim.core.spec import Length, NonNegativeInteger, Number
from emsim.geometry.volume import Volume
from emsim.phantoms.anatomy import Anatomy, SeededValues, create_landmarks
from emsim.phantoms.breast_tissue import (
    MUSCLE_MATERIAL_INDEX,
    SKIN_MATERIAL_INDEX,
    build_breast_mixture_table,
    quantise_curve_positions,
)
from emsim.phantoms.parametric.breast_surface import BreastSurface
from emsim.phantoms.parametric.patient import (
    MAX_DRAWN_DIAMETER_MM,
    DensityClass,
    Patient,
    Side,
    SizeFactor,
    compute_limiting_factor,
    draw_patient,
)
from emsim.phantoms.parametric.texture import (
    BLEND_LEVEL_COUNT,
    assign_interior_materials,
    compute_gland_preferences,
    compute_gland_radii_squared,
)
from emsim.phantoms.voxel_phantom import VoxelPhantom
from emsim.scene.layout import Body

_MAX_MARGIN_MM = 10  # the width of chest around the base
_FLOOR_PERCENTILE = 15  # the share of the base under which the wall is deeper than the volume, in %
_MIN_MUSCLE_MM, _MIN_CHEST_FAT_MM = 2, 3
_BYTES_PER_VOXEL = 60


class SyntheticBreast(VoxelPhantom):
    """A 3D breast. z points out of the chest, and the origin is above the base's centre, at half the nipple's height.

    The base is the lowest plane in which the breast stands clear of the chest. Each of `density_class`,
    `diameters_mm`, `height_mm` and `skin_mm` defaults to a draw from `seed`.
    """

    kind: Literal["synthetic-breast"] = "synthetic-breast"
    density_class: DensityClass | None = None
    """The amount of gland, from 1 (fatty) to 4 (dense). By default the classes are drawn in the ratio 1:4:4:1."""
    seed: NonNegativeInteger = 0
    """The seed of the random patient. If it is omitted, a recipe draws one for each sample."""
    side: Side = "left"
    """The patient's side. The two breasts of one seed are similar, and roughly mirror images."""
    diameters_mm: tuple[Length, Length] | None = None
    """The diameters of the base, along x and y. By default they are drawn, with medians of 93 and 141 mm."""
    height_mm: Length | None = None
    """The distance from the base to the nipple. By default it is drawn, in proportion to the diameters."""
    skin_mm: Annotated[Number, Field(ge=0.5, le=5)] | None = None
    """The thickness of the skin. By default it is drawn from 1 to 2 mm."""
    chest: Literal["curved", "flat"] = "curved"
    """A "flat" chest is a stack of plane layers around the breast, as if pressed on a table. It needs fewer cells."""
    size_factor: SizeFactor = 1
    """The factor on the diameters and the height that are drawn."""
    max_diameter_mm: Length | None = None
    """The limit of drawn diameters, such as a scanner's opening. A larger breast is shrunk in proportion."""
    max_height_mm: Length | None = None
    """The limit of a drawn height."""

    def get_default_label_grid(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        size_mm, shape = super().get_default_label_grid()
        max_diameter_mm = 0 if self.diameters_mm else MAX_DRAWN_DIAMETER_MM * self.size_factor * max(self.scale)
        factor = max(ceil(5 * max_diameter_mm / size_mm[0]) / 5, 1)
        return tuple(factor * side_mm for side_mm in size_mm), shape

    def _draw_patient(self) -> tuple[Patient, np.random.Generator]:
        """Return the patient of `seed` with the given keys, and with its other sizes in proportion to those."""
        patient, rng = draw_patient(self.seed, self.side, self.density_class)
        (width_mm, length_mm), factor = patient.diameters_mm, self.size_factor
        if self.diameters_mm:
            factor = sqrt(self.diameters_mm[0] * self.diameters_mm[1] / (width_mm * length_mm))
        else:
            if self.height_mm:  # the base grows more slowly than the height
                factor *= min(sqrt(self.height_mm / patient.height_mm), MAX_DRAWN_DIAMETER_MM / length_mm)
            factor *= compute_limiting_factor(factor * max(width_mm, length_mm), self.max_diameter_mm)
        height_mm = factor * patient.height_mm
        if self.chest == "flat":
            patient = replace(patient, wall_curvatures_1_mm=(0, 0), wall_slopes=(0, 0))
        return replace(
            patient,
            diameters_mm=self.diameters_mm or (factor * width_mm, factor * length_mm),
            height_mm=self.height_mm or height_mm * compute_limiting_factor(height_mm, self.max_height_mm),
            skin_mm=self.skin_mm or patient.skin_mm,
        ), rng

    def load_anatomy(self) -> Anatomy:
        patient, rng = self._draw_patient()
        half_sizes_mm = np.array([*patient.diameters_mm, patient.height_mm]) / 2
        min_radius_mm = min(*half_sizes_mm[:2], patient.height_mm)
        if min_radius_mm < 6 * (self.skin_mm or 1):
            raise InputError("phantom", "is too small for its skin", "Raise diameters_mm or height_mm.")
        surface = BreastSurface(patient, min(_MAX_MARGIN_MM, float(half_sizes_mm[:2].min()) / 2.5))
        voxel_mm = min(1.0, patient.skin_mm)
        material_indices, min_mm = _build_left_breast(surface, voxel_mm, rng)

        # The side faces repeat to infinity, so they have no texture. Solvers exploit a layered exterior.
        fat_index = quantise_curve_positions(np.array(2 + patient.fat_shift), BLEND_LEVEL_COUNT)
        for face in (material_indices[0], material_indices[-1], material_indices[:, 0], material_indices[:, -1]):
            face[face > MUSCLE_MATERIAL_INDEX] = fat_index
        if self.chest == "flat":
            material_indices[[0, -1]] = material_indices[:, [0, -1]] = material_indices[0, 0].copy()

        outward_sign = 1 if self.side == "left" else -1
        origin_mm = min_mm - [0, 0, half_sizes_mm[2]]
        volume = Volume(
            np.ascontiguousarray(material_indices[::outward_sign]),
            origin_mm,
            np.full(3, voxel_mm),
            ("-x", "+x", "-y", "+y", "-z"),
        )
        nipple_mm = (outward_sign * surface.apex_mm[0], surface.apex_mm[1], patient.height_mm / 2)
        seeded_values: SeededValues = {
            "diameters_mm": patient.diameters_mm,
            "height_mm": patient.height_mm,
            "skin_mm": patient.skin_mm,
            "nipple_mm": nipple_mm,
            "gland_fraction": patient.gland_fraction,
        }
        return Anatomy(
            (Body("phantom", volume, build_breast_mixture_table(BLEND_LEVEL_COUNT, with_muscle=True)),),
            np.array([-half_sizes_mm, half_sizes_mm]),
            {"density_class": patient.density_class},
            seeded_values=seeded_values,
            landmarks_mm=create_landmarks(nipple_mm, (outward_sign, 0, 0), (0, 1, 0)),
            default_placement="clinical",
        )


def _build_left_breast(surface: BreastSurface, voxel_mm: float, rng: np.random.Generator) -> tuple[Integers, Floats]:
    """Return the material indices, and the position in mm of their lowest corner relative to the base's centre."""
    patient = surface.patient
    half_counts = [ceil((radius_mm + surface.margin_mm) / voxel_mm) for radius_mm in surface.radii_mm]

    def require_layers(layer_count: float) -> None:
        byte_count = _BYTES_PER_VOXEL * 4 * half_counts[0] * half_counts[1] * layer_count
        require_memory(byte_count, "phantom", "a breast of this size", "Check its size, which is in mm.")

    require_layers((patient.height_mm + max(surface.radii_mm)) / voxel_mm)
    x, y = np.ix_(*((np.arange(-count, count, dtype=np.float32) + 0.5) * voxel_mm for count in half_counts))
    rho_squared, exponents = surface.compute_profile(x, y)
    wall_mm = surface.compute_wall_heights(x, y)
    floor_mm = max(float(np.percentile(wall_mm[rho_squared < 1], _FLOOR_PERCENTILE)), -2 * max(surface.radii_mm))
    layer_range = -ceil((_MIN_MUSCLE_MM - floor_mm) / voxel_mm), ceil(patient.height_mm / voxel_mm) + 1
    z = (np.arange(*layer_range, dtype=np.float32) + 0.5) * voxel_mm

    min_skin_mm = min(floor_mm + _MIN_CHEST_FAT_MM + patient.skin_mm, 0)
    skin_mm = surface.compute_skin_heights(x, y, min_skin_mm)
    # No inner voxel may share a face with the background.
    interior_mm = np.minimum(
        surface.compute_interior_heights(x, y, min_skin_mm),
        scipy.ndimage.minimum_filter(skin_mm, footprint=scipy.ndimage.generate_binary_structure(2, 1)),
    ).clip(max=skin_mm - voxel_mm)
    wall_mm = np.minimum(np.maximum(wall_mm, floor_mm), interior_mm)
    material_indices = (z < skin_mm[..., None]) * np.uint16(SKIN_MATERIAL_INDEX)
    muscle_mask = z < wall_mm[..., None]
    material_indices[muscle_mask] = MUSCLE_MATERIAL_INDEX
    interior_mask = (z < interior_mm[..., None]) & ~muscle_mask
    material_indices[interior_mask] = _fill_interior(
        surface, interior_mask, (x, y, z), (exponents, wall_mm, interior_mm), voxel_mm, rng
    )
    return material_indices, voxel_mm * np.array([-half_counts[0], -half_counts[1], layer_range[0]])


def _fill_interior(
    surface: BreastSurface,
    interior_mask: Mask,
    axes_mm: tuple[Floats, Floats, Floats],
    column_maps: tuple[Floats, Floats, Floats],
    voxel_mm: float,
    rng: np.random.Generator,
) -> Integers:
    """Return the material of each interior voxel. `column_maps` are the profile's q, and the interior's limits in z."""
    patient, column_lengths = surface.patient, interior_mask.sum(axis=2)
    slope_map = np.hypot(*np.gradient(scipy.ndimage.gaussian_filter(column_maps[2], 3 / voxel_mm), voxel_mm))
    x, y, exponents, wall_mm, ceiling_mm, slope_cosines = (
        np.broadcast_to(values.astype(np.float32), column_lengths.shape).repeat(column_lengths.ravel())
        for values in (*axes_mm[:2], *column_maps, 1 / np.hypot(1, slope_map))
    )
    z = np.broadcast_to(axes_mm[2], interior_mask.shape)[interior_mask]
    heights = (z / patient.height_mm).clip(1e-6, 1)
    section_scales_squared = 1.01 - heights**exponents  # of the cross-section, relative to the base

    # The gland's axis runs from its centre at the base to the nipple.
    x_offsets_mm, y_offsets_mm = (
        positions_mm - (offset * radius_mm + (apex_mm - offset * radius_mm) * heights)
        for positions_mm, offset, radius_mm, apex_mm in zip(
            (x, y), patient.gland_offset, surface.radii_mm, surface.apex_mm, strict=True
        )
    )
    gland_radii_squared = compute_gland_radii_squared(x_offsets_mm, y_offsets_mm, surface.radii_mm)
    depths_mm = (ceiling_mm - z) * slope_cosines
    preferences = compute_gland_preferences((gland_radii_squared / section_scales_squared).clip(max=4), depths_mm)
    nipple_distances_squared = x_offsets_mm**2 + y_offsets_mm**2 + ((patient.height_mm - z) / 2.5) ** 2
    preferences += 6 / (1 + np.square(nipple_distances_squared / 16))
    preferences -= 3.5 / (1 + np.square((z - wall_mm) / 4))  # the fat behind the gland
    convergence = 0.45 + 0.55 * np.sqrt(1 - heights**2)
    positions_mm = x_offsets_mm / convergence, y_offsets_mm / convergence, z
    # The proportions hold above the base. A very flat breast has too little there, and includes some of the chest.
    is_counted = z > min(0, patient.height_mm - min(surface.radii_mm) / 2)
    return assign_interior_materials(rng, patient, interior_mask, voxel_mm, positions_mm, preferences, is_counted)
