"""The interior of a synthetic breast, in 2D or 3D: a mass of gland, with strands between lobules of fat."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, sqrt

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.phantoms.breast_tissue import quantise_curve_positions
from emsim.phantoms.parametric.patient import Patient

BLEND_LEVEL_COUNT = 32
_KNOT_SPACING, _KERNEL_RADIUS = 1.5, 3  # in correlation lengths
_LOBULE_PITCH = 0.6  # the spacing of the lobules' grid, in correlation lengths
_CORE_RADIUS_MM = 13  # beyond it, lobules grow and become radial
_DUCT_ELONGATION = 4  # of structures towards the nipple
_LUMP_MM, _GRAIN_MM = 8.0, 0.75  # correlation lengths
_STRAND_MM = 1.0  # the distance from a wall at which its score is halved
_MIN_CORRELATION_LENGTH = 0.6  # in voxels; below it, white noise is as good
_MAX_QUANTILE_SAMPLE_COUNT = 50_000


@lru_cache(maxsize=512)
def _build_smoothing_matrix(point_count: int, correlation_length: float) -> Floats:
    """Return the Gaussian weights, (point, knot), that turn white noise on coarse knots into unit-variance noise."""
    knots = np.arange(-_KERNEL_RADIUS / 2, point_count / correlation_length + _KERNEL_RADIUS, _KNOT_SPACING)
    distances = np.arange(point_count)[:, None] / correlation_length - knots
    weights = np.exp(-(distances**2) / 2) * (np.abs(distances) < 2 * _KERNEL_RADIUS)  # no subnormal numbers
    return np.asarray(weights / np.linalg.norm(weights, axis=1, keepdims=True), np.float32)


def generate_random_fields(
    rng: np.random.Generator, count: int, shape: Sequence[int], correlation_lengths: Sequence[float]
) -> Floats:
    """Return `count` Gaussian random fields of unit variance, with the axes (field, *shape).

    The autocorrelation along an axis is exp(-d² / (4 l²)) at a distance of d points, for its correlation length l.
    """
    matrices = [_build_smoothing_matrix(*pair) for pair in zip(shape, correlation_lengths, strict=True)]
    fields: Floats = rng.standard_normal((*(matrix.shape[1] for matrix in matrices), count), np.float32)
    for matrix in matrices:  # each product smooths the first axis, and moves it to the end
        fields = fields.reshape(matrix.shape[1], -1).T @ matrix.T
    return fields.reshape(count, *shape)


def _compute_wall_distances(rng: np.random.Generator, patient: Patient, positions_mm: Sequence[Floats]) -> Floats:
    """Return the approximate distance in mm from each position to the nearest wall between lobules.

    A lobule is a region in which one of three random fields is the largest. The fields are the projections of a random
    vector (f, g) on three directions 120° apart, and the distance is proportional to the lead of the largest over the
    second. They are sampled at the radius r / m, where m = (1 + (r / R)²)^(1/4) and R = `_CORE_RADIUS_MM`.
    """
    x, y, *z = positions_mm
    pitch_mm = _LOBULE_PITCH * patient.lobule_mm
    pitches_mm = pitch_mm * np.sqrt(np.sqrt(1 + (x * x + y * y) / _CORE_RADIUS_MM**2))
    coordinates = np.array([x / pitches_mm, y / pitches_mm, *(item / (pitch_mm * _DUCT_ELONGATION) for item in z)])
    coordinates -= coordinates.min(axis=1, keepdims=True)
    shape = [8 * ceil((maximum + 2) / 8) for maximum in coordinates.max(axis=1).tolist()]
    f, g = _interpolate_fields(generate_random_fields(rng, 2, shape, [1 / _LOBULE_PITCH] * len(shape)), coordinates)
    g = np.abs(g)
    first_lead = sqrt(3) * f - g  # of the field along f over the larger of the other two, which differ by 2 |g|
    lead = np.maximum(first_lead, np.minimum(-first_lead, 2 * g))
    return np.asarray(lead * pitches_mm / (sqrt(2) * _LOBULE_PITCH))


def _interpolate_fields(fields: Floats, coordinates: Floats) -> list[Floats]:
    """Return the multilinear interpolant of each field at `coordinates`, (axis, point), which are inside its grid.

    It is several times faster than `scipy.ndimage.map_coordinates`, which works in double precision.
    """
    corners = np.floor(coordinates)
    fractions = coordinates - corners
    strides = [stride // fields.itemsize for stride in fields.strides[1:]]
    indices = sum(stride * corner for stride, corner in zip(strides, corners.astype(np.intp), strict=True))

    def interpolate(values: Floats, axis: int) -> Floats:
        if axis == len(strides):
            return np.asarray(values.take(indices))
        lower, upper = interpolate(values, axis + 1), interpolate(values[strides[axis] :], axis + 1)
        return np.asarray(lower + fractions[axis] * (upper - lower))

    return [interpolate(field.ravel(), 0) for field in fields]


def assign_interior_materials(
    rng: np.random.Generator,
    patient: Patient,
    interior_mask: Mask,
    voxel_mm: float,
    positions_mm: Sequence[Floats],
    preferences: Floats,
    is_counted: Mask | slice,
) -> Integers:
    """Return the material index of each voxel of `interior_mask`. The other arrays have one value for each of those.

    The voxels with the highest scores become gland or transitional tissue, in the patient's
    proportions among those that `is_counted` selects. A score is the sum of `preferences`, which places the mass, of a
    term that peaks on the walls between lobules, and of noise. `positions_mm` are relative to the axis of the gland.
    """
    elongations = (1, 1, _DUCT_ELONGATION / 2)[: interior_mask.ndim]

    def sample_fields(count: int, length_mm: float) -> Floats:
        if length_mm < _MIN_CORRELATION_LENGTH * voxel_mm:
            return rng.standard_normal((count, len(preferences)), np.float32)
        lengths = [length_mm * elongation / voxel_mm for elongation in elongations]
        fields = generate_random_fields(rng, count, interior_mask.shape, lengths)
        return np.asarray(fields.reshape(count, -1).compress(interior_mask.ravel(), axis=1))

    (lumps, water_contents), (grain,) = sample_fields(2, _LUMP_MM), sample_fields(1, _GRAIN_MM)
    wall_scores = 2.4 / (1 + np.square(_compute_wall_distances(rng, patient, positions_mm) / _STRAND_MM))
    speck_scores = 2.6 * np.maximum(grain - 1.9, 0) + 1.2 * np.minimum(grain + 1, 0)  # vessels in fat, and fat in gland
    mass_scores = preferences + 0.5 * lumps
    scores = mass_scores + 0.2 * grain + patient.laciness * wall_scores + speck_scores
    is_fat = scores < _find_threshold(scores[is_counted], patient.gland_fraction + patient.transitional_fraction)
    # Transitional tissue is then mostly the outer strands, and not a halo around the mass.
    scores += 0.6 * mass_scores + 0.15 * grain - np.float32(100) * is_fat
    excess = scores - _find_threshold(scores[is_counted], patient.gland_fraction)

    # Curves 1 to 3 are the quartiles of fat, and 4 to 6 those of gland. A position fixes both ε′ and σ.
    variations = 0.2 * water_contents + 0.3 * grain
    fat_positions = (1.8 + patient.fat_shift + variations + 0.3 * wall_scores).clip(0.5, 2.999)
    gland_positions = (4.6 + patient.gland_shift + variations + 0.25 * np.minimum(excess, 2)).clip(4, 6.5)
    curve_positions = np.where(excess < 0, 3.05 + 0.8 / (1 + np.square(1.5 * excess)), gland_positions)
    return quantise_curve_positions(np.where(is_fat, fat_positions, curve_positions), BLEND_LEVEL_COUNT)


def _find_threshold(scores: Floats, fraction: float) -> float:
    """Return the score that `fraction` of `scores` reach."""
    samples = scores[:: 1 + len(scores) // _MAX_QUANTILE_SAMPLE_COUNT]
    rank = int((1 - fraction) * len(samples))
    return float(np.partition(samples, rank)[rank])


def compute_gland_radii_squared(x_mm: Floats, y_mm: Floats, radii_mm: tuple[float, float]) -> Floats:
    """Return the squared normalised distance from the gland's axis. The gland is more elongated than the breast."""
    return np.asarray(np.square(x_mm / (0.9 * radii_mm[0])) + np.square(y_mm / (1.1 * radii_mm[1])))


def compute_gland_preferences(gland_radii_squared: Floats, depths_mm: Floats) -> Floats:
    """Return a score with a plateau in the mass, a slow decline along the strands, and a drop under the skin.

    The squared radii are 0 on the gland's axis and about 1 on the skin, and `depths_mm` are below the skin.
    """
    mass_scores = 1.5 / (1 + np.square(gland_radii_squared / 0.22))
    return np.asarray(mass_scores - 0.9 * gland_radii_squared - 3 / (1 + np.square(depths_mm / 3)))
