"""The outline of a synthetic breast, and its skin and chest wall as heights above the base plane z = 0."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emsim.core.constants import Floats
from emsim.geometry.solids import compute_uniform_directions
from emsim.phantoms.parametric.patient import Patient

_FILLET_MM = 8  # twice the height of the fillet between the breast and the chest
_FLARE = 0.6  # the descent of the skin outside the outline, relative to its rise inside
_NIPPLE_RADIUS_MM = 5
_COSINES, _SINES, _ = compute_uniform_directions(2, 96).T
_QUADRANT_INDICES, _SQUARED_PRODUCTS = 2 * (_COSINES > 0) + (_SINES > 0), (_COSINES * _SINES) ** 2


def compute_outline_coordinates(
    x: Floats, y: Floats, radii_mm: tuple[float, float], apex_mm: tuple[float, float], squareness: tuple[float, ...]
) -> tuple[Floats, Floats, Floats]:
    """Return u, v and ρ², where ρ is 0 at `apex_mm` and 1 on a flat-sided oval that touches x = ±a and y = ±b.

        ρ² = u² + v² - κ u² v² / (u² + v²)

    u is x - x_apex divided by the distance from the apex to that side, x = a or x = -a, and v likewise for y and b.
    κ is the `squareness` of the quadrant.
    """
    offsets_mm = x - apex_mm[0], y - apex_mm[1]
    u, v = (
        offset_mm / (radius_mm - np.sign(offset_mm) * position_mm)
        for offset_mm, radius_mm, position_mm in zip(offsets_mm, radii_mm, apex_mm, strict=True)
    )
    u_squared, v_squared = u * u, v * v
    sum_of_squares = u_squared + v_squared + 1e-12
    kappa = np.array(squareness, u.dtype).take(np.uint8(2) * (u > 0) + (v > 0))
    return u, v, sum_of_squares - kappa * u_squared * v_squared / sum_of_squares


def compute_circumradius_mm(
    radii_mm: tuple[float, float], lean: tuple[float, float], squareness: tuple[float, ...]
) -> float:
    """Return the greatest distance of the outline from its centre, to within 0.2 %. The apex is at `lean` × radii."""
    rho = np.sqrt(1 - np.take(squareness, _QUADRANT_INDICES) * _SQUARED_PRODUCTS)
    x, y = (
        radius_mm * (fraction + (directions - fraction * np.abs(directions)) / rho)
        for radius_mm, fraction, directions in zip(radii_mm, lean, (_COSINES, _SINES), strict=True)
    )
    return float(np.hypot(x, y).max())


@dataclass(frozen=True)
class BreastSurface:
    """The surfaces of a left breast, on a chest that extends `margin_mm` beyond its base. Lengths are in mm."""

    patient: Patient
    margin_mm: float

    @property
    def radii_mm(self) -> tuple[float, float]:
        return self.patient.diameters_mm[0] / 2, self.patient.diameters_mm[1] / 2

    @property
    def apex_mm(self) -> tuple[float, float]:
        return self.patient.lean[0] * self.radii_mm[0], self.patient.lean[1] * self.radii_mm[1]

    @property
    def _detail_scale(self) -> float:
        """The factor by which a miniature breast shrinks the nipple and the fillet."""
        return min(1, min(*self.patient.diameters_mm, 1.5 * self.patient.height_mm) / 70)

    def compute_profile(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return ρ² of the outline, and the exponent q of the dome ρ² + (z / H)^q = 1, which varies with direction."""
        u, v, rho_squared = compute_outline_coordinates(x, y, self.radii_mm, self.apex_mm, self.patient.squareness)
        inward, outward, downward, upward = self.patient.fullness
        weighted_sum = np.where(u > 0, outward, inward) * u**2 + np.where(v > 0, upward, downward) * v**2
        return rho_squared, (weighted_sum + 1e-3 * np.mean(self.patient.fullness)) / (u**2 + v**2 + 1e-3)

    def _compute_quadric(self, x: Floats, y: Floats) -> Floats:
        (curvature_x, curvature_y), (slope_x, slope_y) = self.patient.wall_curvatures_1_mm, self.patient.wall_slopes
        return -x * (slope_x + curvature_x * x / 2) - y * (slope_y + curvature_y * y / 2)

    @cached_property
    def _quadric_maxima_mm(self) -> tuple[float, float]:
        """The quadric's maximum over the whole chest, and over its border."""
        x, y = (np.linspace(-1, 1, 65) * (radius_mm + self.margin_mm) for radius_mm in self.radii_mm)
        heights_mm = self._compute_quadric(x[:, None], y)
        return float(heights_mm.max()), float(max(heights_mm[[0, -1]].max(), heights_mm[:, [0, -1]].max()))

    def compute_wall_heights(self, x: Floats, y: Floats) -> Floats:
        """Return the height of the muscle, a quadric that descends outwards and towards the head."""
        fat_mm = self.patient.wall_depth_ratio * float(np.sqrt(np.prod(self.patient.diameters_mm)))
        return self._compute_quadric(x, y) - self._quadric_maxima_mm[0] - fat_mm - self.patient.skin_mm

    def compute_skin_heights(self, x: Floats, y: Floats, min_height_mm: float) -> Floats:
        """Return the height of the skin: a smooth maximum of the dome and the chest, plus the nipple.

        The chest is parallel to the wall, is not below `min_height_mm`, and reaches z = 0 on its border. The base plane
        is therefore the lowest one in which the breast stands clear of the body.
        """
        fillet_mm, nipple_mm = self._detail_scale * _FILLET_MM, self._detail_scale * self.patient.nipple_mm
        outline_mm = fillet_mm / 4  # the height of the outline, below which the breast flares
        dome_height_mm = self.patient.height_mm - outline_mm - nipple_mm - fillet_mm**2 / (4 * self.patient.height_mm)
        rho_squared, exponents = self.compute_profile(x, y)
        dome_mm = dome_height_mm * np.where(rho_squared < 1, 1, -_FLARE) * np.abs(1 - rho_squared) ** (1 / exponents)
        dome_mm += outline_mm
        chest_mm = np.clip(self._compute_quadric(x, y) - self._quadric_maxima_mm[1], min_height_mm, 0) - fillet_mm / 10
        nipple_distances = np.hypot(x - self.apex_mm[0], y - self.apex_mm[1]) / (self._detail_scale * _NIPPLE_RADIUS_MM)
        heights_mm = (dome_mm + chest_mm + np.hypot(dome_mm - chest_mm, fillet_mm)) / 2
        return np.asarray(heights_mm + nipple_mm / (1 + nipple_distances**6))

    def compute_interior_heights(self, x: Floats, y: Floats, min_height_mm: float) -> Floats:
        """Return the height of the skin's inner surface: the outer one, eroded by a ball of radius `skin_mm`."""
        directions = compute_uniform_directions(3, 64)
        return np.asarray(
            np.minimum.reduce([
                self.compute_skin_heights(x + dx, y + dy, min_height_mm) - dz
                for dx, dy, dz in (self.patient.skin_mm * directions[directions[:, 2] > 0]).tolist()
            ])
        )  # fmt: skip
