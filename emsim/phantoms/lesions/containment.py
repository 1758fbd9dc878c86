"""The test of whether a tumour or node lies wholly in soft tissue."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from emsim.core.constants import Floats, Mask
from emsim.geometry.base import Geometry, has_overlap
from emsim.geometry.volume import Volume
from emsim.materials.tissues import Tissue
from emsim.scene.layout import Body, Layout

_IS_SOFT_TISSUE = np.isin(list(Tissue), (Tissue.FAT, Tissue.TRANSITIONAL, Tissue.GLAND))


@lru_cache(maxsize=1)
def compute_host_mask(layout: Layout) -> Mask:
    """Return, for each material index, whether a lesion may lie in it. An extra last element is False.

    The hosts are fat, transitional tissue and gland, unless a body sets `is_host`. If that gives none, they are the
    materials without a tissue class that differ from the background and do not set `tissue = false`.
    """
    is_host = _IS_SOFT_TISSUE[layout.tissue_classes]
    is_host[0] = (
        not layout.dielectric_body_indices or _IS_SOFT_TISSUE[layout.material_roles.get_tissue_class(layout.background)]
    )
    for body, (start, stop) in zip(layout.bodies, pairwise(layout.material_offsets), strict=True):
        if body.is_host is not None:
            is_host[start:stop] = body.is_host
    if not is_host.any():
        tissue_fractions = layout.mix_material_values(
            {name: np.array([material.tissue is not False], float) for name, material in layout.materials.items()}
        )
        permittivity = layout.compute_permittivities(layout.frequencies_hz[0])
        is_host = (
            (layout.tissue_classes == Tissue.OTHER)
            & (tissue_fractions[:, 0] > 0)
            & ~np.isclose(permittivity, permittivity[0])
        )
    return np.append(is_host, False)


def _may_touch_metal(metal_body: Body, geometry: Geometry) -> bool:
    """Return whether `metal_body`, whose bounds overlap those of `geometry`, may touch it.

    A tilted plate fills little of its bounds, so a body that has sample points is tested at those points.
    """
    sample_points = getattr(metal_body.geometry, "sample_points", None)
    return not sample_points or bool(geometry.sample_material_indices(sample_points()).any())


def is_valid_placement(
    geometry: Geometry, layout: Layout, placed_bodies: Sequence[Body], bounds: Floats | None = None
) -> bool:
    """Return whether `geometry` lies in host tissue and `bounds`, clear of metal, ports, loads and `placed_bodies`."""
    min_mm, max_mm = geometry.get_bounds()
    if bounds is not None and (np.any(min_mm < bounds[0]) or np.any(max_mm > bounds[1])):
        return False
    bounding_box = np.array([min_mm, max_mm])
    if any(
        has_overlap(bounding_box, element.get_bounds()) for element in (*layout.ports.values(), *layout.loads.values())
    ):
        return False
    if any(
        body.is_metal
        and has_overlap(bounding_box, body.geometry.get_extended_bounds())
        and _may_touch_metal(body, geometry)
        for body in layout.bodies
    ):
        return False
    is_host, dimension_count = compute_host_mask(layout), geometry.get_dimension_count()
    # A coarse grid rejects most positions. The fine points are half a voxel apart, so that they miss no skin.
    voxel_sizes_mm = [body.geometry.voxel_mm[0] for body in layout.bodies if isinstance(body.geometry, Volume)]
    fine_interval_count = int(np.clip(2 * (max_mm - min_mm).max() / min(voxel_sizes_mm, default=0.5), 16, 80))
    coarse_axes, fine_axes = (
        [np.linspace(min_mm[axis], max_mm[axis], count + 1 if axis < dimension_count else 1) for axis in range(3)]
        for count in (4, fine_interval_count)
    )
    medium_grids = [[axis_mm[::3] for axis_mm in fine_axes]] if dimension_count == 3 else []
    for x, y, z in (coarse_axes, *medium_grids, fine_axes):
        material_index_grid = layout.rasterise_materials(x, y, z)
        for placed_body in placed_bodies:
            placed_body.geometry.rasterise_materials(material_index_grid, x, y, z, len(is_host) - 1)
        # The geometry is the expensive test, so it is evaluated only at the points that it must not contain.
        i, j, k = np.nonzero(~is_host[material_index_grid])
        if len(i) and geometry.sample_material_indices(np.column_stack([x[i], y[j], z[k]])).any():
            return False
    return True
