"""Random coronal breast slices: an oval of skin around fat, transitional tissue and gland."""

from dataclasses import replace
from math import cos, pi, radians, sin, sqrt
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from emsim.core.errors import InputError
from emsim.core.spec import Count, Length, NonNegativeInteger, Number, Point2
from emsim.geometry.volume import Volume, find_bounding_slices
from emsim.materials.roles import MaterialRoles
from emsim.phantoms.anatomy import Anatomy, Phantom, SeededValues, create_landmarks
from emsim.phantoms.breast_tissue import SKIN_MATERIAL_INDEX, build_breast_mixture_table
from emsim.phantoms.parametric.breast_surface import compute_circumradius_mm, compute_outline_coordinates
from emsim.phantoms.parametric.patient import (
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
from emsim.scene.layout import Body

_MAX_DRAWN_DIAMETER_MM, _MAX_DRAWN_SKIN_MM, _MAX_OFFSET_MM, _MAX_ROTATION_DEG = 120, 2.5, 10, 15
_HEIGHT_RANGE = 0.15, 0.55  # of the slice above the base, as a fraction of the breast's height
_WINDOW_STEP = 8  # in pixels; equal windows share their smoothing matrices


class BreastSlice(Phantom):
    """A 2D breast, with the statistics of a cross-section of a `synthetic-breast`.

    Each of `density_class`, `diameters_mm`, `center_mm`, `rotation_deg` and `skin_mm` defaults to a draw from `seed`.
    """

    kind: Literal["breast-slice"] = "breast-slice"
    density_class: DensityClass | None = None
    """The amount of gland, from 1 (fatty) to 4 (dense). By default the classes are drawn in the ratio 1:4:4:1."""
    seed: NonNegativeInteger = 0
    """The seed of the random patient. If it is omitted, a recipe draws one for each sample."""
    side: Side = "left"
    """The patient's side. The two breasts of one seed are similar, and roughly mirror images."""
    diameters_mm: tuple[Length, Length] | None = None
    """The widths along x and y, before the rotation. By default they are drawn, within a circle of 120 mm."""
    size_factor: SizeFactor = 1
    """The factor on drawn diameters. They stay within a circle of 120 mm, or 80 % of a larger `size_mm`."""
    center_mm: Point2 | None = None
    """The position of the centre. By default it is drawn within 10 mm of the origin."""
    rotation_deg: Number | None = None
    """The rotation of the outline about its centre. By default it is drawn from -15 to 15 degrees."""
    skin_mm: Length | None = None
    """The thickness of the skin. By default it is drawn from 1 to 2 mm, and is at least one pixel."""
    size_mm: Length = 150
    """The side of the square image."""
    pixels: Annotated[Count, Field(ge=16, le=4096)] = 108
    """The number of pixels along each side of the image."""

    def get_default_label_grid(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        return (self.size_mm,) * 2, (self.pixels,) * 2

    def _draw_section(self) -> tuple[Patient, tuple[float, float], float, np.random.Generator]:
        """Return the patient with the slice's sizes, its centre in mm, its rotation in degrees, and the generator."""
        patient, rng = draw_patient(self.seed, self.side, self.density_class)
        offset_quantile, bearing_quantile, rotation_quantile, height_quantile = rng.random(4).tolist()
        height = _HEIGHT_RANGE[0] + height_quantile * (_HEIGHT_RANGE[1] - _HEIGHT_RANGE[0])
        scales = [sqrt(1 - height**exponent) for exponent in patient.fullness]
        width_mm, length_mm = (
            self.size_factor * patient.diameters_mm[axis] * (scales[2 * axis] + scales[2 * axis + 1]) / 2
            for axis in range(2)
        )
        circumradius_mm = compute_circumradius_mm((width_mm / 2, length_mm / 2), patient.lean, patient.squareness)
        factor = compute_limiting_factor(2 * circumradius_mm, max(_MAX_DRAWN_DIAMETER_MM, 0.8 * self.size_mm))
        patient = replace(
            patient,
            diameters_mm=self.diameters_mm or (factor * width_mm, factor * length_mm),
            skin_mm=self.skin_mm or min(max(patient.skin_mm, self.size_mm / self.pixels), _MAX_DRAWN_SKIN_MM),
        )
        offset_mm, bearing_rad = _MAX_OFFSET_MM * sqrt(offset_quantile), 2 * pi * bearing_quantile
        center_mm = self.center_mm or (offset_mm * cos(bearing_rad), offset_mm * sin(bearing_rad))
        rotation_deg = _MAX_ROTATION_DEG * (2 * rotation_quantile - 1)
        return patient, center_mm, rotation_deg if self.rotation_deg is None else self.rotation_deg, rng

    def compute_seeded_values(self) -> SeededValues:
        patient, center_mm, rotation_deg, _ = self._draw_section()
        return {
            "diameters_mm": patient.diameters_mm,
            "center_mm": center_mm,
            "rotation_deg": rotation_deg,
            "skin_mm": patient.skin_mm,
            "gland_fraction": patient.gland_fraction,
        }

    def build_anatomy(self, has_added_tumours: bool, roles: MaterialRoles) -> Anatomy:
        patient, center_mm, rotation_deg, rng = self._draw_section()
        pixel_mm, skin_mm = self.size_mm / self.pixels, patient.skin_mm
        a, b = patient.diameters_mm[0] / 2, patient.diameters_mm[1] / 2
        if not pixel_mm <= skin_mm < min(a, b) - 2 * pixel_mm:
            cause = f"skin of {skin_mm:.3g} mm would have holes in pixels of {pixel_mm:.3g} mm, or fill the breast"
            raise InputError("phantom.skin_mm", cause, "Change skin_mm, or use more pixels.")

        cosine, sine = cos(radians(rotation_deg)), sin(radians(rotation_deg))
        outward_sign = 1 if self.side == "left" else -1
        outward, headward = (outward_sign * cosine, outward_sign * sine), (-sine, cosine)
        x, y, min_mm = self._build_window(center_mm, [a * abs(outward[i]) + b * abs(headward[i]) for i in range(2)])
        u, v = x * outward[0] + y * outward[1], x * headward[0] + y * headward[1]
        apex_mm = patient.lean[0] * a, patient.lean[1] * b
        levels = 1 - compute_outline_coordinates(u, v, (a, b), apex_mm, patient.squareness)[2]
        breast_mask, interior_mask = levels >= 0, np.zeros(levels.shape, bool)
        east, west, north, south = levels[2:, 1:-1], levels[:-2, 1:-1], levels[1:-1, 2:], levels[1:-1, :-2]
        gradients_1_mm = np.sqrt(np.square(east - west) + np.square(north - south)) / (2 * pixel_mm) + 1e-6
        depths_mm = levels[1:-1, 1:-1] / gradients_1_mm - skin_mm  # below the skin, to first order
        # No inner pixel may share an edge with the background.
        interior_mask[1:-1, 1:-1] = np.minimum.reduce([depths_mm, east, west, north, south]) >= 0
        window = find_bounding_slices(breast_mask) if interior_mask.any() else (slice(0, self.pixels + 1),) * 2
        bounds_mm = min_mm + pixel_mm * np.array([[item.start for item in window], [item.stop for item in window]])
        if not interior_mask.any() or np.abs(bounds_mm).max() > (self.size_mm + pixel_mm) / 2:
            raise InputError("phantom", "the breast does not fit in its slice", "Raise size_mm, or shrink it.")

        u_mm = u[interior_mask] - a * (patient.gland_offset[0] + patient.lean[0]) / 2
        v_mm = v[interior_mask] - b * (patient.gland_offset[1] + patient.lean[1]) / 2
        depths_mm = depths_mm[interior_mask[1:-1, 1:-1]]
        preferences = compute_gland_preferences(compute_gland_radii_squared(u_mm, v_mm, (a, b)), depths_mm)
        material_indices = breast_mask * np.uint16(SKIN_MATERIAL_INDEX)
        material_indices[interior_mask] = assign_interior_materials(
            rng, patient, interior_mask, pixel_mm, (u_mm, v_mm), preferences, slice(None)
        )
        volume = Volume(
            material_indices[window][..., None], np.append(bounds_mm[0], 0), np.array([pixel_mm, pixel_mm, 0])
        )
        nipple_mm = [center_mm[i] + apex_mm[0] * outward[i] + apex_mm[1] * headward[i] for i in range(2)]
        return Anatomy(
            (Body("phantom", volume, build_breast_mixture_table(BLEND_LEVEL_COUNT, with_muscle=False)),),
            volume.get_bounds(),
            {"density_class": patient.density_class},
            landmarks_mm=create_landmarks((*nipple_mm, 0), (*outward, 0), (*headward, 0)),
            default_placement="clinical",
        )

    def _build_window(
        self, center_mm: tuple[float, float], half_sizes_mm: list[float]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the pixel centres along x and y around `center_mm`, relative to it, and their lowest corner in mm.

        They exceed the image by a pixel at least, if the breast does.
        """
        pixel_mm, axes_mm, min_mm = self.size_mm / self.pixels, [], []
        for position_mm, half_size_mm in zip(center_mm, half_sizes_mm, strict=True):
            start, stop = (
                min(max(int((position_mm + sign * half_size_mm + self.size_mm / 2) // pixel_mm), 0), self.pixels)
                for sign in (-1, 1)
            )
            pixel_count = _WINDOW_STEP * ((stop - start + 2) // _WINDOW_STEP + 1)
            min_mm.append((start - 1) * pixel_mm - self.size_mm / 2)
            axes_mm.append(
                np.arange(pixel_count, dtype=np.float32) * pixel_mm + (min_mm[-1] + pixel_mm / 2 - position_mm)
            )
        return axes_mm[0][:, None], axes_mm[1], np.array(min_mm)
