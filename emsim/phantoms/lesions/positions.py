"""Proposals for the random position of a tumour. The first one at which it fits is taken."""

from collections.abc import Iterator

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.geometry.base import Geometry
from emsim.geometry.solids import SpiculatedEllipsoid, compute_uniform_directions
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy
from emsim.phantoms.lesions.containment import compute_host_mask
from emsim.scene.layout import Layout

SITE_PERCENTAGES = {"upper outer": 52, "upper inner": 16, "lower outer": 14, "lower inner": 8, "central": 11}
"""The sites of breast cancers (Rummel et al. 2015)."""
_CENTRAL_RADIUS_RATIO = 0.1  # of the breast's mean width
_TIGHT_FIT_PROPOSAL_COUNT = 100  # without probes, which lie outside the tumour
_BATCH_SIZE = {2: 48, 3: 384}
_PROBE_COUNT = {2: 12, 3: 32}
_SITE_BATCH_COUNT, _FALLBACK_BATCH_COUNT = 4, 12
_GLAND_EXPONENT = 5.0  # benchmarks/cohort.py compares the resulting share of gland around tumours with patients'
_FAT_WEIGHT = 0.05


def propose_uniform_centres(rng: np.random.Generator, bounds_mm: Floats, count: int = 2000) -> Iterator[Floats]:
    for _ in range(count):
        yield rng.uniform(bounds_mm[0], bounds_mm[1], 3)


def classify_sites(points_mm: Floats, anatomy: Anatomy) -> Integers:
    """Return the index in `SITE_PERCENTAGES` of each point, (n, 3), of an anatomy that has landmarks."""
    assert anatomy.landmarks_mm is not None
    directions = anatomy.landmarks_mm[1:] - anatomy.landmarks_mm[0]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    outward_mm, headward_mm = directions @ (points_mm - anatomy.landmarks_mm[0]).T
    mean_width_mm = np.mean(np.abs(directions) @ (anatomy.tumour_bounds[1] - anatomy.tumour_bounds[0]))
    is_central = np.hypot(outward_mm, headward_mm) < _CENTRAL_RADIUS_RATIO * mean_width_mm
    return np.where(is_central, 4, (outward_mm < 0) + 2 * (headward_mm < 0))


def propose_clinical_centres(
    rng: np.random.Generator, geometry: Geometry, layout: Layout, anatomy: Anatomy
) -> Iterator[Floats]:
    """Yield centres for `geometry`, which is centred on the origin: first in a drawn site, and then anywhere.

    A batch of uniform points is yielded in a random order, with weights (g + w)^n. g is the share of gland at probes
    on the geometry's surface, w is `_FAT_WEIGHT` and n is `_GLAND_EXPONENT`. A point is omitted if a probe lies outside
    the host tissue.
    """
    dimension_count = geometry.get_dimension_count()
    min_mm, max_mm = anatomy.tumour_bounds - geometry.get_bounds()
    if np.any(min_mm > max_mm):
        return
    probe_offsets_mm = _find_surface_points(geometry, _PROBE_COUNT[dimension_count])
    if isinstance(geometry, SpiculatedEllipsoid):
        probe_offsets_mm = np.concatenate([probe_offsets_mm, geometry.get_spike_tips()])
    is_host, is_gland = compute_host_mask(layout), layout.tissue_classes == Tissue.GLAND
    cumulative_percentages = np.cumsum(list(SITE_PERCENTAGES.values()))
    site_index = cumulative_percentages.searchsorted(rng.uniform(0, cumulative_percentages[-1]))
    site_batch_count = 0 if anatomy.landmarks_mm is None else _SITE_BATCH_COUNT
    batch_size = _BATCH_SIZE[dimension_count]
    for batch_index in range(site_batch_count + _FALLBACK_BATCH_COUNT):
        points_mm = min_mm + (max_mm - min_mm) * rng.random((5 * batch_size, 3))
        if batch_index < site_batch_count:
            points_mm = points_mm[classify_sites(points_mm, anatomy) == site_index]
        points_mm = points_mm[:batch_size]
        material_indices = layout.sample_material_indices((points_mm[:, None] + probe_offsets_mm).reshape(-1, 3))
        material_indices = material_indices.reshape(len(points_mm), len(probe_offsets_mm))
        may_fit = is_host[material_indices].all(axis=1)
        weights = (is_gland[material_indices[may_fit]].mean(axis=1) + _FAT_WEIGHT) ** _GLAND_EXPONENT
        # Sorting exponential variates of these rates is weighted sampling without replacement.
        yield from points_mm[may_fit][np.argsort(rng.standard_exponential(len(weights)) / weights)]
    yield from propose_uniform_centres(rng, np.array([min_mm, max_mm]), _TIGHT_FIT_PROPOSAL_COUNT)


def _find_surface_points(geometry: Geometry, point_count: int) -> Floats:
    """Return points just outside the surface of a geometry that is star-shaped about the origin."""
    directions = compute_uniform_directions(geometry.get_dimension_count(), point_count)
    radii_mm = np.linspace(0, np.linalg.norm(np.abs(geometry.get_bounds()).max(axis=0)), 32)
    is_inside = geometry.sample_material_indices((directions[:, None] * radii_mm[:, None]).reshape(-1, 3))
    inside_counts = np.cumprod(is_inside.reshape(point_count, -1), axis=1).sum(axis=1)
    return np.asarray(directions * radii_mm[np.minimum(inside_counts, len(radii_mm) - 1), None])
