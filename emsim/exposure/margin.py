"""The margin that tissue needs where it continues through the boundary of the domain."""

from dataclasses import replace
from itertools import compress

import numpy as np

from emsim.exposure.tissue import compute_tissue_densities
from emsim.fdtd.mesh.generation import compute_default_margin_mm
from emsim.fdtd.propagation import PropagationMedia
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.geometry.base import merge_bounds
from emsim.scene.layout import Layout

_MIN_MARGIN_MM = 17  # half the diagonal of a 4 cm² square, plus one cell
_CUBE_MASS_KG = 0.01
_CLEARANCE_FACTOR = 1.4  # times the cube's side, so that a few cells lie between it and the boundary


def add_averaging_margin(layout: Layout) -> Layout:
    """Return `layout` with a `mesh.margin_mm` at which unbounded tissue contains a 10 g cube, unless it sets one."""
    background_layout = layout.remove_inclusions()
    body_bounds_mm = [
        body.geometry.get_extended_bounds()
        for body in compress(background_layout.bodies, background_layout.compute_tissue_body_mask())
    ]
    if background_layout.is_tissue[0]:
        body_bounds_mm.append(np.outer([-1, 1], np.full(3, np.inf)))
    if layout.mesh.margin_mm or not np.isinf(body_bounds_mm).any():
        return layout
    bounds_mm, densities = merge_bounds(body_bounds_mm), compute_tissue_densities(background_layout)
    volume_mm3 = 1e9 * _CUBE_MASS_KG / densities[densities > 0].min()
    # A cube on a thin layer contains tissue only over the layer's thickness, so its side is larger.
    extents_mm = np.sort(bounds_mm[1] - bounds_mm[0])
    side_mm = max(
        (volume_mm3 / extents_mm[:thin_axis_count].prod()) ** (1 / (3 - thin_axis_count))
        for thin_axis_count in range(3)
    )
    open_side_counts = np.isinf(bounds_mm).sum(axis=0)
    core_extents_mm = np.ptp(np.clip(bounds_mm, *background_layout.compute_content_bounds()), axis=0)
    is_open = open_side_counts > 0
    required_mm = ((_CLEARANCE_FACTOR * side_mm - core_extents_mm[is_open]) / open_side_counts[is_open]).max()
    default_margin_mm = compute_default_margin_mm(
        PropagationMedia.from_layout(layout), ACCURACY_SETTINGS[layout.accuracy]
    )
    margin_mm = max(default_margin_mm, _MIN_MARGIN_MM, float(required_mm))
    return replace(layout, mesh=layout.mesh.replace(margin_mm=margin_mm))
