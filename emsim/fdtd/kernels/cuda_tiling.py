"""Decomposition of a mesh into the tiles that CUDA thread blocks take from a work queue."""

import math
from itertools import pairwise, product

import numpy as np

from emsim.core.constants import Integers

_MAX_TILE_WIDTH = 32  # quads
_MIN_TILE_PLANES, _MAX_TILE_PLANES = 2, 32
_TILES_PER_BLOCK = 1.5  # target tile count for each block, in the remaining planes of a step


def compute_tiling(shape: tuple[int, int, int], thread_count: int, max_block_count: int) -> tuple[Integers, int, int]:
    """Return `table`, `width` and `halo_width` of `cuda_kernel.Tiles` for a mesh of `shape` (planes, rows, quads).

    A block has `thread_count` threads, and `max_block_count` blocks can be resident at once.
    """
    nx, ny, quad_count = shape
    halo_width = int(quad_count > _MAX_TILE_WIDTH)
    quads_per_tile = math.ceil(quad_count / math.ceil(quad_count / _MAX_TILE_WIDTH))
    rows_per_tile = thread_count // (quads_per_tile + halo_width) - 1
    corners = list(
        product(range(-1, ny - 1, rows_per_tile), range(-halo_width, quad_count - halo_width, quads_per_tile))
    )
    # Later tiles have fewer planes, to balance the load at the end of a step.
    plane_boundaries = [0]
    while (remaining_planes := nx - plane_boundaries[-1]) > 0:
        target_planes = math.ceil(remaining_planes * len(corners) / (_TILES_PER_BLOCK * max_block_count))
        plane_boundaries.append(
            plane_boundaries[-1] + min(max(target_planes, _MIN_TILE_PLANES), _MAX_TILE_PLANES, remaining_planes)
        )
    table = np.array(
        [(*plane_range, *corner) for plane_range in pairwise(plane_boundaries) for corner in corners], np.int32
    )
    return table, quads_per_tile + halo_width, halo_width
