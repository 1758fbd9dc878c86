"""Tumours that a scene adds to its anatomy, at given or random positions."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.core.spec import Length, NonNegative, NonNegativeInteger, Number, Point, Positive, Spec
from emsim.geometry.base import Geometry, pad_to_3d
from emsim.geometry.pose import build_rotation_matrix
from emsim.geometry.shapes import Circle, Sphere
from emsim.geometry.solids import SpiculatedEllipsoid
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy, Lesion, Placement, SphericalSurface
from emsim.phantoms.lesions.containment import is_valid_placement
from emsim.phantoms.lesions.positions import propose_clinical_centres, propose_uniform_centres
from emsim.scene.layout import Body, Layout, MixtureTable

_LOBE_WAVENUMBERS = (3.0, 3.5, 4.0, 5.0, 6.0, 7.0)  # in radians per radius
_SHRINK_FACTORS = (1, 0.85, 0.7, 0.6, 0.5)


class Tumour(Spec):
    """A tumour. Without `center_mm` or `depth_mm`, its position is drawn from those at which it fits."""

    diameter_mm: Length | None = None
    """The diameter of the sphere of equal volume or, in 2D, of the circle of equal area."""
    length_mm: Length | None = None
    """The length of the longest axis, without spicules. An alternative to `diameter_mm`."""
    ratios: (
        Annotated[tuple[Annotated[Positive, Field(ge=0.05, le=20)], ...], Field(min_length=2, max_length=3)] | None
    ) = None
    """The relative lengths of the axes along x, y and z."""
    rotation_deg: tuple[Number, Number, Number] | Number | None = None
    """The rotation about x, y and z, or one angle in 2D. By default it is random if the position is random."""
    irregularity: Annotated[NonNegative, Field(le=0.25)] = 0
    """The root-mean-square height of random lobes, relative to the core's radius. 0.15 resembles a cancer."""
    spicules: Annotated[NonNegativeInteger, Field(le=64)] = 0
    """The number of spicules, which are spikes on the core."""
    spicule_ratio: Annotated[Positive, Field(le=3)] = 0.8
    """The maximum length of a spicule, relative to the radius of the core."""
    center_mm: Point | None = None
    """The position of the centroid."""
    placement: Placement | None = None
    """The distribution of a random position. "clinical" follows patients' quadrants, mostly in or beside gland.

    The default is "clinical" in a synthetic breast or slice, and otherwise "uniform".
    """
    shrink_to_fit: bool = False
    """True shrinks a tumour that fits at no random position, down to half its size. Its label gives the final size."""
    depth_mm: Length | None = None
    """The depth of the centre below the surface of a hemisphere or slab."""
    angle_deg: Number = 0
    """With `depth_mm`, the polar angle of the centre, from z towards y."""
    azimuth_deg: Number = 0
    """The rotation of the plane of `angle_deg` about z."""
    material: str = "tumour"
    """The name of the tumour's material."""
    malignant: bool | None = None
    """Whether the tumour sets the label `cancer_present`. The default is that of its material."""
    present: bool = True
    """False omits the tumour, but keeps the mesh that the scene would have with it."""
    clearance_mm: NonNegative = 1
    """The minimum distance of a randomly placed tumour from skin, muscle, background and other tumours."""
    seed: NonNegativeInteger = 0
    """The seed of the random position, rotation and shape. If it is omitted, a recipe draws one for each sample."""

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        if (self.diameter_mm is None) == (self.length_mm is None):
            raise InputError("diameter_mm", "is missing, or mixed with length_mm", "Give one of the two.")
        if self.center_mm and self.depth_mm:
            raise InputError("depth_mm", "is mixed with center_mm", "Give one of the two.")
        if (self.angle_deg or self.azimuth_deg) and not self.depth_mm:
            raise InputError("depth_mm", "is missing", "Give it along with angle_deg or azimuth_deg.")
        if self.placement and (self.center_mm or self.depth_mm):
            raise InputError("placement", "is mixed with center_mm or depth_mm", "Give one of the two.")
        return self

    @property
    def is_round(self) -> bool:
        return not (self.ratios or self.spicules or self.irregularity)

    @property
    def min_width_mm(self) -> float:
        return compute_min_tumour_width_mm(self.diameter_mm or self.length_mm or 0, self.ratios or (1,))

    def build_geometry(self, center_mm: tuple[float, ...], padding_mm: float = 0) -> tuple[Geometry, float]:
        """Return the geometry with its centroid at `center_mm`, and its equivalent diameter in mm.

        `padding_mm` is added to each radius.
        """
        dimension_count, size_mm = len(center_mm), self.diameter_mm or self.length_mm or 0
        if self.is_round:
            shape_options = {"material": self.material, "center_mm": center_mm, "radius_mm": size_mm / 2 + padding_mm}
            return (Circle if dimension_count == 2 else Sphere).model_validate(shape_options), size_mm
        spicule_directions, spicule_lengths, rotation_deg = self._draw_shape(dimension_count)
        surface = spicule_directions, spicule_lengths, self._draw_lobes(dimension_count)
        rotation_matrix = build_rotation_matrix(rotation_deg)
        radii_mm = np.array([*(self.ratios or (1,) * dimension_count), 1][:3], float)
        if self.length_mm:
            radii_mm *= size_mm / (2 * radii_mm[:dimension_count].max())
        else:
            radii_mm *= size_mm / SpiculatedEllipsoid(center_mm, np.diag(radii_mm), *surface).diameter_mm
        ellipsoid = SpiculatedEllipsoid(center_mm, rotation_matrix * (radii_mm + padding_mm), *surface)
        return ellipsoid, ellipsoid.diameter_mm

    def draw_rotation_deg(self, dimension_count: int) -> tuple[float, float, float]:
        """Return the rotation about x, y and z. It is zero for a sphere or a circle."""
        return (0, 0, 0) if self.is_round else self._draw_shape(dimension_count)[2]

    def _draw_lobes(self, dimension_count: int) -> Floats:
        """Return the `lobes` of a `SpiculatedEllipsoid`: plane waves whose variances add up to `irregularity`²."""
        rng = np.random.default_rng([self.seed, 1 << 33])
        wavenumbers = np.array(_LOBE_WAVENUMBERS if self.irregularity else ())
        directions = rng.standard_normal((len(wavenumbers), 3)) * pad_to_3d([1] * dimension_count)
        wave_vectors = directions * (wavenumbers / np.linalg.norm(directions, axis=1))[:, None]
        amplitudes = np.full(len(wavenumbers), self.irregularity * np.sqrt(2 / len(_LOBE_WAVENUMBERS)))
        return np.column_stack([wave_vectors, rng.uniform(0, 2 * np.pi, len(wavenumbers)), amplitudes])

    def _draw_shape(self, dimension_count: int) -> tuple[Floats, Floats, tuple[float, float, float]]:
        """Return the spicules' directions, their lengths relative to the core's radius, and the rotation in degrees."""
        rng = np.random.default_rng([self.seed, 1 << 32])
        spicule_directions = rng.standard_normal((self.spicules, 3)) * pad_to_3d([1] * dimension_count)
        spicule_directions /= np.linalg.norm(spicule_directions, axis=1, keepdims=True)
        spicule_lengths = self.spicule_ratio * rng.uniform(0.5, 1, self.spicules)
        angles_deg = self.rotation_deg
        if angles_deg is None and not (self.center_mm or self.depth_mm):
            angles_deg = (rng.uniform(0, 360), np.degrees(np.arcsin(rng.uniform(-1, 1))), rng.uniform(0, 360))
        x, y, z = angles_deg if isinstance(angles_deg, tuple) else (0, 0, angles_deg or self.azimuth_deg)
        return spicule_directions, spicule_lengths, (x, y, z) if dimension_count == 3 else (0, 0, z)


def compute_min_tumour_width_mm(size_mm: float, ratios: Sequence[float]) -> float:
    """Return a lower bound on the shortest axis of a tumour whose diameter or length is `size_mm`."""
    return size_mm * min(ratios) / max(ratios)


def compute_max_tumour_radius_mm(
    size_mm: float, ratios: Sequence[float], spicule_ratio: float, irregularity: float
) -> float:
    """Return an upper bound on the distance from the centroid to the surface, for a diameter or length of `size_mm`."""
    lobe_ratio = irregularity * (2 * len(_LOBE_WAVENUMBERS)) ** 0.5
    return size_mm / 2 * max(ratios) / min(ratios) * (1 + 1.5 * max(spicule_ratio, lobe_ratio))


def place_tumours(
    tumours: Sequence[Tumour], layout: Layout, anatomy: Anatomy, dimension_count: int
) -> list[tuple[Body, Lesion]]:
    """Return the body and `Lesion` of each tumour that is present.

    Each lies wholly in soft tissue and in `anatomy.tumour_bounds`. Random positions come from rejection sampling.
    """
    placed_tumours: list[tuple[Body, Lesion]] = []
    bounds = anatomy.tumour_bounds
    for tumour_index, tumour in enumerate(tumours):
        location, placed_bodies = f"tumours[{tumour_index}]", [body for body, _ in placed_tumours]
        for key in ("center_mm", "ratios"):
            if len(getattr(tumour, key) or range(dimension_count)) != dimension_count:
                raise InputError(f"{location}.{key}", "has the wrong length", f"Give {dimension_count} numbers.")
        if not tumour.present:
            continue
        if centre_mm := tumour.center_mm or _compute_centre_from_depth(location, tumour, anatomy.reference_surface):
            if not is_valid_placement(tumour.build_geometry(centre_mm)[0], layout, placed_bodies, bounds):
                cause = "does not fit: it is partly outside fat and gland, or overlaps an antenna or a tumour"
                raise InputError(location, cause, "Move it, shrink it, or let it be placed at random.")
        else:
            tumour, centre_mm = _find_random_position(
                tumour_index, tumour, layout, anatomy, placed_bodies, dimension_count
            )
        geometry, diameter_mm = tumour.build_geometry(centre_mm)
        body = Body(location, geometry, MixtureTable.from_material(tumour.material, Tissue.TUMOUR), is_inclusion=True)
        role = layout.material_roles.get_role(tumour.material)
        is_malignant = role.is_malignant if tumour.malignant is None else tumour.malignant
        placed_tumours.append((body, Lesion(centre_mm, diameter_mm, is_malignant)))
    return placed_tumours


def _find_random_position(
    tumour_index: int, tumour: Tumour, layout: Layout, anatomy: Anatomy, placed_bodies: list[Body], dimension_count: int
) -> tuple[Tumour, tuple[float, ...]]:
    """Return the tumour, which may be shrunk, and the first proposed centre at which it has its clearance."""
    rng = np.random.default_rng([tumour.seed, tumour_index])
    size_key = "diameter_mm" if tumour.diameter_mm else "length_mm"
    size_mm = getattr(tumour, size_key)
    for factor in _SHRINK_FACTORS[: None if tumour.shrink_to_fit else 1]:
        candidate = tumour if factor == 1 else tumour.replace(**{size_key: factor * size_mm})
        centred_geometry = candidate.build_geometry((0,) * dimension_count, tumour.clearance_mm)[0]
        if (tumour.placement or anatomy.default_placement) == "clinical":
            centres_mm = propose_clinical_centres(rng, centred_geometry, layout, anatomy)
        else:
            centres_mm = propose_uniform_centres(rng, anatomy.tumour_bounds)
        for point_mm in centres_mm:
            centre_mm = tuple(point_mm[:dimension_count].tolist())
            geometry = (
                centred_geometry.translate(pad_to_3d(centre_mm))
                if isinstance(centred_geometry, SpiculatedEllipsoid)
                else candidate.build_geometry(centre_mm, tumour.clearance_mm)[0]
            )
            if is_valid_placement(geometry, layout, placed_bodies, anatomy.tumour_bounds):
                return candidate, centre_mm
    cause = f"does not fit: no position was found for its {size_mm:.3g} mm"
    remedy = "Make tumours smaller or fewer, lower clearance_mm, or set shrink_to_fit."
    raise InputError(f"tumours[{tumour_index}]", cause, remedy)


def _compute_centre_from_depth(location: str, tumour: Tumour, dome: SphericalSurface | None) -> tuple[float, ...]:
    """Return the centre in mm that `depth_mm` and the angles give, or an empty tuple without `depth_mm`."""
    if not tumour.depth_mm:
        return ()
    if not dome or (np.isinf(dome.radius_mm) and tumour.angle_deg):
        cause = "needs a hemisphere or slab to measure from, and an angle needs a curved one"
        raise InputError(f"{location}.depth_mm", cause, "Use center_mm.")
    outward_normal = build_rotation_matrix((-tumour.angle_deg, 0, tumour.azimuth_deg))[:, 2]
    apex_mm = np.array([0, 0, dome.apex_mm])
    surface_point_mm = apex_mm + dome.radius_mm * (outward_normal - [0, 0, 1]) if tumour.angle_deg else apex_mm
    return tuple((surface_point_mm - tumour.depth_mm * outward_normal).tolist())
