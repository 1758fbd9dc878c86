"""The dielectric terms of every edge of a mesh, stored once for each distinct chunk."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.fdtd.dielectrics.barriers import Barriers
from emsim.fdtd.dielectrics.block_sampler import BlockAverages, BlockIndex, BlockSampler
from emsim.fdtd.dielectrics.chunk_deduplication import deduplicate_chunks
from emsim.fdtd.dielectrics.node_couplings import WEIGHT_COUNT, NodeCouplings, bound_inverse_permittivity
from emsim.fdtd.dielectrics.outgoing_samples import split_sample_points
from emsim.fdtd.dielectrics.subcells import BLOCK_SHAPE
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.lanes import LANES, allocate_aligned_zeros
from emsim.materials.debye_fit import DebyeFit
from emsim.scene.layout import Layout


@dataclass
class EdgeMedia:
    pool_indices: Integers
    """Each chunk's index into `pool`: (i, j, chunk)."""
    pool: Floats
    """The distinct chunks, with the terms of `DebyeFit`: (medium, term, component, lane)."""
    min_permittivity: Floats
    """For each block, a lower bound on ε∞ that is valid for any position of the inclusions."""
    couplings: NodeCouplings

    def allocate_private_slots(self, edges: Integers) -> tuple[Integers, Integers, Integers]:
        """Copy the chunks of `edges` to new rows of the pool, which can be modified without affecting other chunks.

        Returns the pool index, component and lane of each edge.
        """
        component, i, j, k = edges.T
        chunk_indices, inverse_indices = np.unique(
            np.ravel_multi_index((i, j, k // LANES), self.pool_indices.shape), return_inverse=True
        )
        first_slot = len(self.pool)
        extended_pool = allocate_aligned_zeros(first_slot + len(chunk_indices), *self.pool.shape[1:])
        self.pool = np.concatenate([self.pool, self.pool[self.pool_indices.flat[chunk_indices]]], out=extended_pool)
        self.pool_indices.flat[chunk_indices] = first_slot + np.arange(len(chunk_indices))
        return first_slot + inverse_indices, component, k % LANES

    def get_terms(self, component: int | Integers, i: Integers, j: Integers, k: Integers) -> Floats:
        """Return the Debye terms of the edges (component, i, j, k), along the last axis."""
        return self.pool[self.pool_indices[i, j, k // LANES], :, component, k % LANES]


def sample_media(
    layout: Layout,
    grid: Grid,
    fit: DebyeFit,
    thread_count: int,
    permittivity_scales: Floats,
    covers_scene: bool | Mask,
    barriers: Barriers,
) -> EdgeMedia:
    """Average the dielectrics onto the edges.

    If `covers_scene`, a body that occupies no cell is an error. It may have a value for each material index.
    """
    sampler = BlockSampler(layout, grid, fit, permittivity_scales, barriers)
    return _sample_media(sampler, grid, thread_count, covers_scene, barriers)


def sample_media_change(
    layout: Layout, grid: Grid, fit: DebyeFit, thread_count: int, permittivity_scales: Floats, barriers: Barriers
) -> tuple[EdgeMedia, EdgeMedia]:
    """Return the media of a subgrid without and with the inclusions. Unchanged blocks are averaged only once."""
    sampler = BlockSampler(layout, grid, fit, permittivity_scales, barriers, caches_background=True)
    background_media = _sample_media(sampler, grid, thread_count, False, barriers, includes_inclusions=False)
    return background_media, _sample_media(sampler, grid, thread_count, False, barriers)


def _sample_media(
    sampler: BlockSampler,
    grid: Grid,
    thread_count: int,
    covers_scene: bool | Mask,
    barriers: Barriers,
    includes_inclusions: bool = True,
) -> EdgeMedia:
    layout, term_count = sampler.layout, sampler.terms.shape[1]
    filling_bodies, is_crossed = sampler.classify_blocks()
    is_crossed[[body.is_inclusion and not includes_inclusions for body in layout.bodies]] = False
    material_indices = np.array([0, *layout.material_offsets[:-1]])[filling_bodies + 1]
    is_mixed = np.asarray(is_crossed.any(axis=0))
    mixed_blocks = [tuple(block) for block in np.argwhere(is_mixed)]
    unique_materials, inverse_indices = np.unique(material_indices, return_inverse=True)
    slots = inverse_indices.reshape(is_mixed.shape)
    slots[is_mixed] = len(unique_materials) + np.arange(len(mixed_blocks))
    averaged_blocks = np.empty((len(unique_materials) + len(mixed_blocks), *BLOCK_SHAPE, term_count, 3), np.float32)
    averaged_blocks[: len(unique_materials)] = sampler.terms[unique_materials][:, None, None, None, :, None]

    def average_block(block: BlockIndex) -> tuple[BlockAverages, BlockAverages]:
        body_indices = [filling_bodies[block]] if filling_bodies[block] >= 0 else []
        return sampler.average_block(
            block, (*body_indices, *np.flatnonzero(is_crossed[:, block[0], block[1], block[2]]))
        )

    is_sampled = np.zeros(layout.material_offsets[-1], bool)
    is_sampled[material_indices[~is_mixed]] = True
    is_sampled[[layout.material_offsets[index] for index in barriers.cut_body_indices]] = True
    min_permittivity, terms_by_block = sampler.terms[material_indices, 0], {}
    node_groups, coupling_groups = [np.empty((0, 3), int)], [np.empty((0, WEIGHT_COUNT + term_count), np.float32)]
    with ThreadPoolExecutor(thread_count) as executor:
        for block, (averages, background) in zip(mixed_blocks, executor.map(average_block, mixed_blocks), strict=True):
            averaged_blocks[slots[block]], is_coupled = averages.edge_terms, averages.couplings[..., WEIGHT_COUNT] > 0
            node_groups.append(np.argwhere(is_coupled) + np.multiply(block, BLOCK_SHAPE))
            coupling_groups.append(averages.couplings[is_coupled])
            is_sampled |= averages.has_material
            terms = terms_by_block[block] = sampler.terms[background.has_material]
            min_permittivity[block] = (
                1 / bound_inverse_permittivity(terms, sampler.basis)
                if background.couplings.any()
                else terms[:, 0].min()
            )
    layout.require_all_bodies_sampled(is_sampled | np.logical_not(covers_scene))
    is_in_mixed_block = is_mixed[*(barriers.outgoing_edges[:, 1:] // BLOCK_SHAPE).T]
    outgoing_edges, points_mm = (
        barriers.outgoing_edges[is_in_mixed_block],
        barriers.outgoing_points_mm[is_in_mixed_block],
    )
    sampled_layout = layout if includes_inclusions else layout.remove_inclusions()
    material_terms = sampled_layout.mix_material_values(sampler.terms_by_name)
    point_terms = sum(
        weights[:, None] * material_terms[sampled_layout.sample_material_indices(half_points_mm)]
        for half_points_mm, weights in zip(*split_sample_points(outgoing_edges, points_mm, grid), strict=True)
    )
    slot_indices = slots[*(outgoing_edges[:, 1:] // BLOCK_SHAPE).T], *(outgoing_edges[:, 1:] % BLOCK_SHAPE).T
    averaged_blocks[*slot_indices, :, outgoing_edges[:, 0]] = point_terms

    zone_masks = [sampler.find_overlapping_blocks(zone.bounds_mm) for zone in layout.zones]
    zone_terms = [sampler.terms_by_name[name] for zone in layout.zones for name in zone.materials]
    for block in map(tuple, np.argwhere(np.any(zone_masks, axis=0)) if zone_masks else ()):
        terms = np.vstack([terms_by_block.get(block, sampler.terms[material_indices[block]]), *zone_terms])
        min_permittivity[block] = 1 / bound_inverse_permittivity(terms, sampler.basis)
    if "empty" in layout.calibration:  # the empty reference run must have the same time step
        min_permittivity = np.minimum(min_permittivity, sampler.terms[0, 0])
    weights, terms = np.split(np.concatenate(coupling_groups), [WEIGHT_COUNT], axis=1)
    couplings = NodeCouplings(np.concatenate(node_groups), weights.reshape(-1, 3, 2), terms)
    return EdgeMedia(*_build_pool(averaged_blocks, slots, grid), min_permittivity, couplings)


def _build_pool(averaged_blocks: Floats, slots: Integers, grid: Grid) -> tuple[Integers, Floats]:
    """Return the `pool_indices` and `pool` of `EdgeMedia`, with equal chunks stored once."""
    pool_indices = np.empty((len(averaged_blocks), *BLOCK_SHAPE[:2]), np.int32)
    # Memory pages that are never written are not allocated, so the pool can have its largest possible size.
    pool = allocate_aligned_zeros(pool_indices.size, averaged_blocks.shape[4], 3, LANES)
    chunks = averaged_blocks.view(np.uint32).reshape(pool_indices.size, LANES, -1)
    unique_count = deduplicate_chunks(
        chunks, pool.view(np.uint32).reshape(pool_indices.size, -1, LANES), pool_indices.ravel()
    )
    chunk_indices = (
        pool_indices[slots]
        .transpose(0, 3, 1, 4, 2)
        .reshape(slots.shape[0] * BLOCK_SHAPE[0], slots.shape[1] * BLOCK_SHAPE[1], -1)
    )
    return chunk_indices[: grid.shape[0], : grid.shape[1]].copy(), pool[:unique_count]
