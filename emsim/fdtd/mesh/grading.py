"""Graded mesh lines along one axis."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from emsim.core.constants import Floats
from emsim.core.errors import ResourceError

MAX_LINE_COUNT = 20_000
_MERGE_FRACTION = 0.25  # of the local cell size


class AxisConstraint(NamedTuple):
    """Cells between `low_mm` and `high_mm` may not exceed `max_cell_mm`. `name` identifies the feature."""

    low_mm: float
    high_mm: float
    max_cell_mm: float
    name: str


class Anchor(NamedTuple):
    """A position for a mesh line. One that is not required is dropped where it would make a thin cell."""

    position_mm: float
    is_required: bool
    name: str
    is_dielectric: bool = False


def generate_graded_lines(
    range_mm: tuple[float, float], constraints: Sequence[AxisConstraint], anchors: Sequence[Anchor], growth_ratio: float
) -> tuple[Floats, AxisConstraint]:
    """Return graded lines through `anchors` that satisfy `constraints`, and the constraint with the smallest cell.

    The target cell size at the position x, and the number of cells up to x, are

        h(x) = min (h_c + d_c(x) ln g)     N(x) = ∫ dx / h(x)

    where constraint c has the cell size h_c and the distance d_c from x, in mm. The slope ln g makes successive cells
    grow by g = `growth_ratio`. Between two anchors, the lines divide N into equal steps of at most about 1.
    """
    active_constraints = [
        constraint
        for constraint in constraints
        if constraint.high_mm >= range_mm[0] and constraint.low_mm <= range_mm[1]
    ]
    interior_anchors = [anchor for anchor in anchors if range_mm[0] < anchor.position_mm < range_mm[1]]
    merged_anchors = _merge_anchors(interior_anchors, range_mm, active_constraints, growth_ratio)
    active_constraints += [
        AxisConstraint(
            lower.position_mm,
            upper.position_mm,
            upper.position_mm - lower.position_mm,
            f"{lower.name} beside {upper.name}",
        )
        for lower, upper in pairwise(merged_anchors)
    ]
    limiting_constraint = min(active_constraints, key=lambda constraint: constraint.max_cell_mm)

    fixed_lines = np.array([range_mm[0], *(anchor.position_mm for anchor in merged_anchors), range_mm[1]])
    points_mm = _get_quadrature_points(fixed_lines, active_constraints, growth_ratio)
    cells_per_mm = 1 / _compute_cell_sizes(points_mm, active_constraints, growth_ratio)
    interval_counts = np.diff(points_mm) * (cells_per_mm[1:] + cells_per_mm[:-1]) / 2
    cumulative_counts = np.concatenate([[0], np.cumsum(interval_counts)])
    if cumulative_counts[-1] > MAX_LINE_COUNT:
        cause = (
            f"needs cells of {limiting_constraint.max_cell_mm:.3g} mm, "
            f"which gives over {MAX_LINE_COUNT:,} mesh lines along one "
            "axis and exceeds the available memory"
        )
        remedy = "Check the sizes, frequencies and materials, and their units."
        raise ResourceError(limiting_constraint.name, cause, remedy)
    lines, fixed_counts = [fixed_lines[:1]], np.interp(fixed_lines, points_mm, cumulative_counts)
    for (start_count, end_count), end_mm in zip(pairwise(fixed_counts), fixed_lines[1:], strict=True):
        cell_count = max(1, int(np.ceil(end_count - start_count - 0.02)))
        line_counts = np.linspace(start_count, end_count, cell_count + 1)[1:-1]
        lines += [np.interp(line_counts, cumulative_counts, points_mm), np.array([end_mm])]
    return np.concatenate(lines), limiting_constraint


def _compute_cell_sizes(points_mm: Floats, constraints: Sequence[AxisConstraint], growth_ratio: float) -> Floats:
    """Return the target cell size h(x) of `generate_graded_lines` at each point."""
    cell_sizes_mm = np.full(len(points_mm), np.inf)
    for low_mm, high_mm, cell_mm in {constraint[:3] for constraint in constraints}:
        distances_mm = np.maximum(0, np.maximum(low_mm - points_mm, points_mm - high_mm))
        np.minimum(cell_sizes_mm, cell_mm + np.log(growth_ratio) * distances_mm, out=cell_sizes_mm)
    return cell_sizes_mm


def _get_quadrature_points(fixed_lines: Floats, constraints: Sequence[AxisConstraint], growth_ratio: float) -> Floats:
    """Return points that sample the target cell size densely enough for the trapezoidal rule."""
    relative_offsets = np.expm1(0.1 * np.arange(150)) / np.log(growth_ratio)
    unique_constraints = {constraint[:3] for constraint in constraints if np.isfinite(constraint.max_cell_mm)}
    point_groups = [
        np.concatenate([low_mm - cell_mm * relative_offsets, high_mm + cell_mm * relative_offsets])
        for low_mm, high_mm, cell_mm in unique_constraints
    ]
    return np.unique(np.clip(np.concatenate([fixed_lines, *point_groups]), fixed_lines[0], fixed_lines[-1]))


def _merge_anchors(
    anchors: Sequence[Anchor], range_mm: tuple[float, float], constraints: Sequence[AxisConstraint], growth_ratio: float
) -> list[Anchor]:
    """Drop each anchor that nearly coincides with one of higher priority, since a thin cell limits the time step."""
    positions_mm = np.array([anchor.position_mm for anchor in anchors])
    cell_sizes_mm = _compute_cell_sizes(positions_mm, constraints, growth_ratio)
    multiplicities = [np.count_nonzero(positions_mm == position_mm) for position_mm in positions_mm]
    # A foil whose faces merge must keep the face on its substrate, so that no air layer separates the two.
    dielectric_faces_mm = [anchor.position_mm for anchor in anchors if anchor.is_dielectric]
    is_off_dielectric = ~np.isin(positions_mm.round(7), np.round(dielectric_faces_mm, 7))

    def get_merge_rank(i: int) -> tuple[bool, bool, int, float]:
        return not anchors[i].is_required, is_off_dielectric[i], -int(multiplicities[i]), abs(positions_mm[i])

    merged_anchors: list[Anchor] = []
    for i in sorted(range(len(anchors)), key=get_merge_rank):
        min_spacing_mm = cell_sizes_mm[i] * _MERGE_FRACTION * (1 if anchors[i].is_required else 2)
        fixed_lines = (*range_mm, *(anchor.position_mm for anchor in merged_anchors))
        if all(abs(positions_mm[i] - line_mm) > min_spacing_mm for line_mm in fixed_lines):
            merged_anchors.append(anchors[i])
    return sorted(merged_anchors)
