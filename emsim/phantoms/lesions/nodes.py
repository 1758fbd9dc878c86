"""Lymph nodes in a scene, and the standard set of 80."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import MM, Array, Floats
from emsim.core.errors import EmsimError, InputError
from emsim.core.spec import Count, Length, NonNegativeInteger, Number, Point3, Spec
from emsim.geometry.pose import build_rotation_matrix
from emsim.materials.tissues import Tissue
from emsim.phantoms.anatomy import Anatomy
from emsim.phantoms.lesions.containment import is_valid_placement
from emsim.phantoms.lesions.node_shapes import NodeDimensions, NodeShape, build_node_faces, scale_node_shape
from emsim.scene.layout import Body, Layout, MixtureTable
from emsim.scene.series import Series

PARENT_COUNT, MODEL_COUNT = 28, 80
_MAX_NODE_LENGTH_MM, MIN_NODE_WIDTH_MM = 26.0, 3.0
NODE_MATERIALS = ("node-healthy", "node-metastatic")
Angles = tuple[Number, Number, Number]


def _compute_quasirandom_value(index: int, step: float) -> float:
    """Return term `index` of the low-discrepancy sequence (1/2 + `index` `step`) mod 1.

    It is uniform on [0, 1) for an irrational `step`. The square roots of different primes give uncorrelated sequences.
    """
    return (0.5 + index * step) % 1


def create_parent_shape(parent_index: int) -> NodeShape:
    """Return one of the 28 parent shapes: a kidney with a hilum if `parent_index` is even, and else nearly round.

    The study does not publish its parent shapes.
    """
    a, b, c, d, hilum_quantile = (
        _compute_quasirandom_value(parent_index // 2, prime**0.5) for prime in (2, 3, 5, 7, 11)
    )
    if parent_index % 2:
        return NodeShape(
            a=0.12 * a, b=0.8 + 0.2 * b, c=0.15 * c, d=0.4 + 0.3 * d, theta0_rad=1.4 + 0.35 * hilum_quantile
        )
    return NodeShape(
        a=0.25 + 0.2 * a, b=0.8 + 0.2 * b, c=0.5 + 0.3 * c, d=0.4 + 0.2 * d, theta0_rad=1.4 + 0.35 * hilum_quantile
    )


def compute_standard_model(model_index: int) -> tuple[int, float, float, Angles]:
    """Return the parent index, L in mm, S in mm and the rotation of a standard model. Odd models are metastatic.

    The sizes follow the ranges and means of the study.
    """
    class_member_index, is_metastatic = divmod(model_index, 2)
    size_quantile = class_member_index * 17 % 40 / 39
    independent_quantile = _compute_quasirandom_value(class_member_index, 13**0.5)  # S is only partly correlated with L
    if is_metastatic:
        long_mm = 11.3 + 8.68 * size_quantile**1.5
        short_mm = np.clip(
            10.02 + 11 * (0.55 * size_quantile + 0.45 * independent_quantile) ** 3.4, long_mm / 1.59, long_mm / 1.125
        )
    else:
        long_mm = 5.02 + 20.96 * size_quantile**1.32
        short_mm = np.clip(
            3 + 9.5 * (0.25 * size_quantile + 0.75 * independent_quantile) ** 2.6,
            max(long_mm / 6.6, 3.02),
            min(long_mm / 1.6, 9.98),
        )
    x, y, z = (_compute_quasirandom_value(model_index, prime**0.5) for prime in (17, 19, 23))
    rotation_deg = 360 * x, float(np.degrees(np.arcsin(2 * y - 1))), 360 * z
    return 2 * (class_member_index % (PARENT_COUNT // 2)) + is_metastatic, long_mm, float(short_mm), rotation_deg


def get_pair_family(pair_index: int) -> int:
    """Return the pair's family index. A family has one healthy and one metastatic parent, which no other uses."""
    return pair_index % (PARENT_COUNT // 2)


def list_pair_members(pair_index: int) -> list[dict[str, int]]:
    """Return the `model` and `site` of two nodes.

    The 40 pairs use each model once. 13 pairs are healthy, 14 are mixed and 13 are metastatic.
    """
    family_index, family_member_index = get_pair_family(pair_index), pair_index // (PARENT_COUNT // 2)
    healthy_models = range(2 * family_index, MODEL_COUNT, PARENT_COUNT)
    same_class_pairs = [(healthy_models[0], healthy_models[1]), (healthy_models[0] + 1, healthy_models[1] + 1)]
    mixed_class_pairs = [(model, model + 1) for model in healthy_models]
    models = (
        [*same_class_pairs, mixed_class_pairs[2]][(family_member_index + family_index) % 3]
        if len(healthy_models) == 3
        else (same_class_pairs, mixed_class_pairs)[family_index % 2][family_member_index]
    )
    sites = ((1, 2), (2, 3), (3, 1), (2, 1), (3, 2), (1, 3))[family_index % 6]
    return [{"model": model, "site": site} for model, site in zip(models, sites, strict=True)]


# Nodes of one parent shape are too similar to lie in different splits, so the parent is the family.
NODE_SERIES = {
    "model": Series(MODEL_COUNT, get_family=lambda model: compute_standard_model(model)[0]),
    "pair": Series(MODEL_COUNT // 2, get_family=get_pair_family, list_members=list_pair_members),
}


class LymphNode(Spec):
    """A lymph node: either the standard `model`, or `long_mm` and `short_mm` with an optional `shape`."""

    model: Annotated[NonNegativeInteger, Field(lt=MODEL_COUNT)] | None = None
    """The index of a standard model. The even ones are healthy, and the odd ones metastatic."""
    shape: NodeShape | None = None
    """The shape of a node without `model`. The default resembles a kidney."""
    long_mm: Length | None = None
    """The long axis, which is the node's greatest diameter."""
    short_mm: Length | None = None
    """The short axis, which is the least distance between two parallel planes that enclose the node."""
    rotation_deg: Angles | None = None
    """The rotation about x, then y, then z."""
    center_mm: Point3 | None = None
    """The position of the centroid."""
    site: Count | None = None
    """One of the phantom's node sites, counted from 1. An alternative to `center_mm`."""
    material: str | None = None
    """The name of the node's material.

    By default it is "node-metastatic" if the short axis is at least 9 mm and the long axis is less than 1.7 times as
    long, and otherwise "node-healthy".
    """
    present: bool = True
    """False omits the node, but keeps the mesh that the scene would have with it."""

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        remedy = "Give either model, or long_mm and short_mm."
        if self.model is not None and (self.shape or self.long_mm or self.short_mm):
            raise InputError("model", "is mixed with a size or shape", remedy)
        if self.model is None and not (self.long_mm and self.short_mm):
            raise InputError("model", "is missing", remedy)
        if self.center_mm and self.site:
            raise InputError("site", "is mixed with center_mm", "Give one of the two.")
        return self

    def list_possible_materials(self) -> tuple[str, ...]:
        """Return every material that the node can have."""
        return (self.material.lower(),) if self.material else NODE_MATERIALS


@dataclass(frozen=True)
class PlacedNode:
    body: Body
    center_mm: Floats
    dimensions: NodeDimensions
    parent_index: int

    @property
    def is_metastatic(self) -> bool:
        """The class of its material if that is in `NODE_MATERIALS`, and otherwise the size criterion's result."""
        (material,) = self.body.mixture_table.materials
        return material == NODE_MATERIALS[1] if material in NODE_MATERIALS else self.dimensions.has_metastatic_size


@lru_cache(maxsize=2 * MODEL_COUNT)
def build_node_surface(node: LymphNode) -> tuple[Floats, NodeDimensions, int]:
    """Return the vertices relative to the centroid, the dimensions, and the parent index (-1 without `model`)."""
    from emsim.geometry.surface import compute_mass_properties  # imports Numba

    if node.model is None:
        shape = node.shape or NodeShape()
        parent_index = -1
        long_mm = node.long_mm
        short_mm = node.short_mm
        rotation_deg = (0.0, 0.0, 0.0)
    else:
        parent_index, long_mm, short_mm, rotation_deg = compute_standard_model(node.model)
        shape = create_parent_shape(parent_index)
    assert long_mm and short_mm
    vertices, dimensions = scale_node_shape(shape, long_mm, short_mm)
    return (
        (vertices - compute_mass_properties(vertices, build_node_faces())[1])
        @ build_rotation_matrix(node.rotation_deg or rotation_deg).T,
        dimensions,
        parent_index,
    )


def compute_max_node_radius_mm(long_mm: float) -> float:
    """Return an upper bound on the distance from centroid to surface, for L = `long_mm` or any standard model."""
    return 0.55 * max(_MAX_NODE_LENGTH_MM, long_mm)


def place_nodes(nodes: Sequence[LymphNode], layout: Layout, anatomy: Anatomy | None) -> list[PlacedNode]:
    """Return the nodes that are present. Raise `InputError` for one that is not wholly in soft tissue."""
    from emsim.geometry.surface import Surface

    sites_mm = anatomy.node_sites_mm if anatomy else ()
    placed_nodes: list[PlacedNode] = []
    for node_index, node in enumerate(nodes):
        location = f"nodes[{node_index}]"
        if node.site and node.site > len(sites_mm):
            raise InputError(f"{location}.site", f"the phantom has {len(sites_mm)} node sites", "Use center_mm.")
        centre_mm = np.array(sites_mm[node.site - 1] if node.site else node.center_mm or (0, 0, 0), float)
        if not node.present:
            continue
        try:
            vertices, dimensions, parent_index = build_node_surface(node.replace(center_mm=None, site=None))
        except EmsimError as error:
            raise type(error)(f"{location}.{error.location}", error.cause, error.remedy) from error
        geometry = Surface(vertices + centre_mm, build_node_faces())
        if not is_valid_placement(geometry, layout, [placed_node.body for placed_node in placed_nodes]):
            raise InputError(
                location, "does not fit: it overlaps skin, muscle, background, an antenna or another node", "Move it."
            )
        mixture_table = MixtureTable.from_material(
            node.material or NODE_MATERIALS[dimensions.has_metastatic_size], Tissue.NODE
        )
        placed_nodes.append(
            PlacedNode(Body(location, geometry, mixture_table, is_inclusion=True), centre_mm, dimensions, parent_index)
        )
    return placed_nodes


def build_node_labels(placed_nodes: Sequence[PlacedNode], slot_count: int) -> dict[str, Array]:
    """Return the nodes' labels in SI units, with each per-node array padded to `slot_count` rows."""

    def pad_column(values: list[Array | float], fill_value: float, item_shape: tuple[int, ...] = ()) -> Array:
        return np.array(values + [np.full(item_shape, fill_value)] * (slot_count - len(values)))

    metastatic_flags = [node.is_metastatic for node in placed_nodes]
    return {
        "node_count": np.array(len(placed_nodes)),
        "metastatic_node_count": np.array(sum(metastatic_flags)),
        "node_metastatic": pad_column(list(metastatic_flags), False),
        "node_parent": pad_column([node.parent_index for node in placed_nodes], -1),
        "node_center_m": pad_column([node.center_mm * MM for node in placed_nodes], np.nan, (3,)),
        "node_long_axis_m": pad_column([node.dimensions.long_mm * MM for node in placed_nodes], np.nan),
        "node_short_axis_m": pad_column([node.dimensions.short_mm * MM for node in placed_nodes], np.nan),
        "node_hilum_m": pad_column([node.dimensions.hilum_mm * MM for node in placed_nodes], np.nan),
    }
