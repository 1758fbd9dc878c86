"""The choice of the boxes that get their own mesh, by operation counts. No inclusion affects it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.fdtd.grid import UNIT_STEPS, Grid, SubgridBox
from emsim.fdtd.mesh.constraints import CellSizeConstraint
from emsim.fdtd.mesh.generation import MeshRules, collect_mesh_rules, grade_mesh, make_grid
from emsim.fdtd.monitors.zone_monitor import HALO_CELLS
from emsim.fdtd.subgrid.cost import CostModel
from emsim.fdtd.subgrid.parts import is_inside, remove_parts, select_part
from emsim.geometry.base import has_overlap, merge_bounds
from emsim.scene.layout import Layout, Zone

_logger = logging.getLogger(__name__)

MIN_PLAIN_UPDATE_COUNT = 1e9  # about a second; a cheaper solve would not repay the search
MIN_SPEEDUP = 1.5
# The plain mesh's cells grow to the size Δ within the distance Δ / ln(growth ratio) of a feature, or less. A margin of
# this fraction of that distance therefore leaves the cells around a box about as small as the plain mesh's.
_MARGIN_FRACTION = 0.8
_CELL_RATIO = 0.7  # between successive trials of the coarse cells around a box
_SIZE_CLASS_RATIO = 1.5  # features whose sizes differ by less are refined together
_MAX_SIZE_CLASS_COUNT = 6
_SUBSTRATE_FRACTION = (
    0.15  # of a conductor's size; a dielectric that protrudes no further from it is part of the antenna
)
_METAL_CLEARANCE_CELLS = 3  # between a box and the coarse grid's metal, whose corrections must not reach the interface
_ABSORBER_CLEARANCE_CELLS = 2.5
# An inclusion that reaches a box needs a full solve instead of a perturbation solve. These constants price that.
_MAX_REACHING_FRACTION = 0.2  # of the samples
_PERTURBATION_COST = 0.04  # over that of a full solve, on the plain mesh
_NEAR_PERTURBATION_COST = 0.1  # the same for the extra cost of an antenna in the subdomain
_SAMPLES_PER_BACKGROUND = 100
_SIDE_SIGNS = np.array([[-1], [1]])


def choose_grid(layout: Layout, shares_background: bool = False) -> Grid:
    """Return the cheapest grid with subgrids that is found, or the plain mesh if none is `MIN_SPEEDUP` times as cheap.

    With `shares_background`, the zones stay on the coarse grid, where the perturbation solves find their field.
    """
    rules = collect_mesh_rules(layout)
    plain_grid = make_grid(layout, rules)
    if not _allows_subgrids(layout):
        return plain_grid
    planner = SubgridPlanner(layout, rules)
    plain_cost = planner.estimate_cost(plain_grid)
    if plain_cost < MIN_PLAIN_UPDATE_COUNT * layout.mesh.refinement**4:  # a convergence study keeps one method
        return plain_grid
    plans = (
        plan
        for plan in planner.generate_plans()
        if not shares_background
        or _suits_perturbations(layout, plan, plain_grid, planner.estimate_cost(plan) / plain_cost)
    )
    grid = min(plans, key=planner.estimate_cost, default=plain_grid)
    speedup = plain_cost / planner.estimate_cost(grid)
    _logger.debug("The best plan has %d subgrids, and is %.2g times as cheap as one mesh", len(grid.boxes), speedup)
    return grid if speedup >= MIN_SPEEDUP else plain_grid


def _suits_perturbations(layout: Layout, plan: Grid, plain_grid: Grid, cost_fraction: float) -> bool:
    """Return whether `plan`, whose full solve costs `cost_fraction` of the plain one, makes a dataset cheaper.

    A sample needs a full solve if its inclusion reaches a box. The fraction of such samples is that of a zone's volume
    within the smallest inclusion's radius of a box and its halo. The cost of a perturbation solve is proportional to
    the density of the zone's cells to the power 4/3.
    """
    all_nodes = np.array([box.node_bounds for box in plan.boxes]) + HALO_CELLS * _SIDE_SIGNS
    all_bounds, fraction, cell_counts = plan.get_node_positions(all_nodes.clip(0, plan.shape)), 0.0, np.ones(2)
    for zone in layout.zones:
        overlaps = (all_bounds + zone.min_width_mm / 2 * _SIDE_SIGNS).clip(*zone.bounds_mm)
        fraction = max(fraction, (np.ptp(overlaps, axis=1) / np.ptp(zone.bounds_mm, axis=0)).prod(axis=1).sum())
        cell_counts += [np.ptp(grid.find_nearest_nodes(zone.bounds_mm), axis=0).prod() for grid in (plan, plain_grid)]
    extra_sample_cost = fraction * (cost_fraction - _NEAR_PERTURBATION_COST)
    extra_sample_cost += _PERTURBATION_COST * ((cell_counts[0] / cell_counts[1]) ** (4 / 3) - 1)
    return bool(fraction <= _MAX_REACHING_FRACTION and _SAMPLES_PER_BACKGROUND * extra_sample_cost <= 1 - cost_fraction)


def _allows_subgrids(layout: Layout) -> bool:
    """Recorded fields, plane waves, symmetry and the GPU need one mesh. So does a mesh or a run that the user fixes."""
    mesh = layout.mesh
    fixed_options = mesh.cell_mm, mesh.x_mm, mesh.y_mm, mesh.z_mm, mesh.time_step_ps, mesh.steps, mesh.max_steps
    needs_one_mesh = layout.fields, layout.plane_wave, layout.symmetry.get_walls_by_axis(), layout.device != "cpu"
    return (
        layout.shortcuts
        and bool(layout.ports)
        and not layout.wave_ports
        # The charge at a floating port's free end lies in one cell, so its S has no value apart from the mesh.
        and not any(port.floating for port in layout.lumped_ports.values())
        and not any(fixed_options)
        and not any(needs_one_mesh)
    )


class SubgridPlanner:
    """Builds plans for one layout.

    A *plan* is a coarse grid with its boxes. A *cluster* is the bounds in mm of the features that one box contains.
    """

    def __init__(self, layout: Layout, rules: MeshRules) -> None:
        self._layout, self._rules = layout.remove_inclusions(), rules
        self._part_rules: dict[tuple[object, ...], MeshRules] = {}
        self._margin_cells = _MARGIN_FRACTION / np.log(rules.growth_ratio)
        # An interface crosses no conductor and no load, and all ports of a feed lie in one grid.
        self._metal_bounds = [body.geometry.get_extended_bounds() for body in self._layout.bodies if body.is_metal]
        self._metal_bounds += [load.get_bounds() for load in layout.loads.values()]
        self._metal_bounds += [
            merge_bounds([layout.ports[name].get_bounds() for name in feed]) for feed in layout.feed_port_names
        ]
        is_fixed = (rules.absorber_cell_counts == 0) | [[bool(layout.mesh.min_mm)], [bool(layout.mesh.max_mm)]]
        self._max_domain_bounds = np.where(is_fixed, rules.domain_bounds, _SIDE_SIGNS * np.finfo(float).max)
        self.estimate_cost = CostModel(layout).estimate_cost

    def generate_plans(self) -> Iterator[Grid]:
        """Yield plans that refine all features up to some size, with ever smaller coarse cells around them."""
        tried_clusters = set()
        for clusters in self._list_feature_sets():
            if (key := np.sort(clusters, axis=0).tobytes()) in tried_clusters:
                continue
            tried_clusters.add(key)
            costs, cell_scale = [np.inf], 1.0
            with suppress(InputError):  # a part that cannot be meshed alone
                while plan := self.build_plan(clusters, cell_scale):
                    yield plan
                    costs.append(self.estimate_cost(plan))
                    if len(costs) > 3 and min(costs[-2:]) >= min(costs[:-2]):
                        break
                    cell_scale *= _CELL_RATIO

    def _list_feature_sets(self) -> Iterator[list[Floats]]:
        """Yield the bounds of all features up to each class of size, without dielectrics that need no smaller cells."""
        domain_bounds = self._rules.domain_bounds
        media = [
            constraint
            for constraint in self._rules.media_constraints
            if np.all(_SIDE_SIGNS * constraint[0] < _SIDE_SIGNS * domain_bounds)
        ]
        metal = [bounds for bounds in self._metal_bounds if is_inside(bounds, domain_bounds)]
        # The antennas with their substrates come first, since a body of similar size may share their class.
        substrates = [
            bounds
            for bounds, _, _ in media
            if any(
                has_overlap(bounds, other)
                and is_inside(bounds, other + _SUBSTRATE_FRACTION * _get_size_mm(other) * _SIDE_SIGNS)
                for other in metal
            )
        ]
        if clusters := self._merge_touching(metal + substrates):
            yield clusters
        sizes_mm = np.unique([_get_size_mm(bounds) for bounds in metal + [bounds for bounds, _, _ in media]])
        is_class_end = np.append(sizes_mm[1:] > _SIZE_CLASS_RATIO * sizes_mm[:-1], True)[: len(sizes_mm)]
        for size_mm in sizes_mm[is_class_end][-_MAX_SIZE_CLASS_COUNT:]:
            small_metal = [bounds for bounds in metal if _get_size_mm(bounds) <= size_mm]
            small_media = [constraint for constraint in media if _get_size_mm(constraint[0]) <= size_mm]
            grid = self._grade_coarse_grid(self._merge_touching(small_metal + [bounds for bounds, _, _ in small_media]))
            fine_media = [
                bounds
                for bounds, cell_mm, _ in small_media
                if np.any(cell_mm < _CELL_RATIO * _get_max_cells(grid, bounds))
            ]
            if clusters := self._merge_touching(small_metal + fine_media):
                yield clusters

    def _merge_touching(self, clusters: list[Floats]) -> list[Floats]:
        """Merge the clusters that overlap, add the metal that they touch, and drop those that then leave the domain."""
        merged_clusters: list[Floats] = []
        for cluster in clusters:
            while neighbours := [
                bounds
                for bounds in merged_clusters + self._metal_bounds
                if has_overlap(bounds, cluster) and not is_inside(bounds, cluster)
            ]:
                cluster = merge_bounds([cluster, *neighbours])
            merged_clusters = [*(other for other in merged_clusters if not is_inside(other, cluster)), cluster]
        return [cluster for cluster in merged_clusters if is_inside(cluster, self._rules.domain_bounds)]

    def build_plan(self, clusters: list[Floats], cell_scale: float = 1.0) -> Grid | None:
        """Return the plan with a box around each cluster, or None if no box fits.

        The coarse cells around a box are `cell_scale` times the largest that the coarse grid would have at its cluster.
        Clusters whose boxes touch are merged, and take in the metal that their boxes come close to.
        """
        while clusters:
            unconstrained_grid = self._grade_coarse_grid(clusters)
            cells_mm = [cell_scale * float(_get_max_cells(unconstrained_grid, cluster).max()) for cluster in clusters]
            paddings_mm = np.multiply.outer(cells_mm, _SIDE_SIGNS)
            all_bounds = np.array(clusters) + self._margin_cells * paddings_mm
            outer_bounds = all_bounds + _ABSORBER_CLEARANCE_CELLS * paddings_mm
            fits = [is_inside(bounds, self._max_domain_bounds) for bounds in outer_bounds]
            if not all(fits):
                clusters = [cluster for cluster, is_fitting in zip(clusters, fits, strict=True) if is_fitting]
                continue
            constraints = [(bounds, cell, "a subgrid") for bounds, cell in zip(all_bounds, cells_mm, strict=True)]
            grid = self._grade_coarse_grid(clusters, constraints, list(outer_bounds))
            all_nodes = grid.find_nearest_nodes(all_bounds)
            if not (unions := list(self._find_conflicts(grid, clusters, all_nodes))):
                return replace(
                    grid, boxes=tuple(SubgridBox(nodes, self._grade_box(grid, nodes)) for nodes in all_nodes)
                )
            # A union that leaves the domain is dropped, and so are its members.
            others = [cluster for cluster in clusters if not any(is_inside(cluster, union) for union in unions)]
            clusters = self._merge_touching(others + unions)
        return None

    def _find_conflicts(self, grid: Grid, clusters: list[Floats], all_nodes: Integers) -> Iterator[Floats]:
        """Yield the union of each two clusters whose boxes touch, and of each cluster with other metal near its box."""
        for first, second in combinations(range(len(clusters)), 2):
            if has_overlap(all_nodes[first], all_nodes[second]):
                yield merge_bounds([clusters[first], clusters[second]])
        coarse_metal = [
            bounds for bounds in self._metal_bounds if not any(is_inside(bounds, cluster) for cluster in clusters)
        ]
        for cluster, nodes in zip(clusters, all_nodes, strict=True):
            near_bounds = grid.get_node_positions((nodes + _METAL_CLEARANCE_CELLS * _SIDE_SIGNS).clip(0, grid.shape))
            yield from (merge_bounds([cluster, bounds]) for bounds in coarse_metal if has_overlap(bounds, near_bounds))

    def _get_part_rules(self, part: Layout) -> MeshRules:
        key = part.bodies, tuple(part.lumped_elements)
        if key not in self._part_rules:
            # A part may be empty. This zone gives it the scene's content bounds, on which some rules depend.
            zone = Zone("the scene", self._layout.compute_content_bounds(), (part.background,), np.inf)
            self._part_rules[key] = collect_mesh_rules(replace(part, zones=(*part.zones, zone)), self._rules)
        return self._part_rules[key]

    def _grade_coarse_grid(
        self, clusters: list[Floats], constraints: Sequence[CellSizeConstraint] = (), all_bounds: Sequence[Floats] = ()
    ) -> Grid:
        """Return the grid of the features outside `clusters`, with `constraints`, in a domain that has `all_bounds`."""
        rules = self._get_part_rules(remove_parts(self._layout, clusters))
        domain_bounds = merge_bounds([rules.domain_bounds, *all_bounds])

        def extend_to_domain(constraints: list[CellSizeConstraint]) -> list[CellSizeConstraint]:
            return [
                (np.where(bounds == rules.domain_bounds, domain_bounds, bounds), cell_mm, name)
                for bounds, cell_mm, name in constraints
            ]

        media_constraints = [
            constraint
            for constraint in rules.media_constraints
            if not any(is_inside(constraint[0], cluster) for cluster in clusters)
        ]
        coarse_rules = replace(
            rules,
            domain_bounds=domain_bounds,
            media_constraints=[*extend_to_domain(media_constraints), *constraints],
            metal_constraints=extend_to_domain(rules.metal_constraints),
        )
        return grade_mesh(self._layout, coarse_rules)

    def _grade_box(self, grid: Grid, node_bounds: Integers) -> Grid:
        """Return the grid of the features in a box. No cell is larger than the coarse cells at its position."""
        box_bounds = grid.get_node_positions(node_bounds)
        rules = self._get_part_rules(select_part(self._layout, box_bounds))
        constraints = [constraint for constraint in rules.media_constraints if has_overlap(constraint[0], box_bounds)]
        for axis, lines in enumerate(grid.lines):
            for index in range(*node_bounds[:, axis]):
                cell_bounds = np.where(UNIT_STEPS[axis], lines[index : index + 2, None], box_bounds)
                cells_mm = np.where(UNIT_STEPS[axis], lines[index + 1] - lines[index], np.inf)
                constraints.append((cell_bounds, cells_mm, grid.limiting_feature))
        box_rules = replace(
            rules, domain_bounds=box_bounds, absorber_cell_counts=np.ones((2, 3), int), media_constraints=constraints
        )
        return grade_mesh(self._layout, box_rules)


def _get_size_mm(bounds: Floats) -> float:
    return float(np.linalg.norm(bounds[1] - bounds[0]))


def _get_max_cells(grid: Grid, bounds: Floats) -> Floats:
    """Return the width in mm, along each axis, of the widest cell that overlaps `bounds`."""
    return np.array(
        [
            np.diff(lines)[(lines[1:] >= bounds[0, axis]) & (lines[:-1] <= bounds[1, axis])].max()
            for axis, lines in enumerate(grid.lines)
        ]
    )
