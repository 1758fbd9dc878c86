"""The mesh lines that a zone of voxels prefers."""

from collections.abc import Sequence

import numpy as np

from emsim.fdtd.mesh.grading import Anchor
from emsim.scene.layout import Zone


def add_zone_anchors(anchors: list[Anchor], zones: Sequence[Zone], axis: int) -> list[Anchor]:
    """Return `anchors` with the zones' planes along `axis`, but without those that could displace one of `anchors`."""
    all_anchors = list(anchors)
    for zone in (zone for zone in zones if zone.planes_mm):
        planes_mm = zone.planes_mm[axis]
        offsets_mm = np.abs(planes_mm[:, None] - [anchor.position_mm for anchor in anchors])
        is_free = offsets_mm.min(axis=1, initial=np.inf) > (planes_mm[1] - planes_mm[0]) / 4
        all_anchors += [Anchor(float(position_mm), False, zone.name) for position_mm in planes_mm[is_free]]
    return all_anchors
