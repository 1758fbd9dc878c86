"""Lymph-node surfaces from the r(θ, φ) equations of the lymph-nodes study, and their dimensions.

    r1 = 1 - a sin^b θ        r2 = 1 - c exp(-((θ - θ0) / d)²)
    r = r1 where x < 0, and r1 sin²φ + r2 cos²φ where x ≥ 0

θ is the polar angle from +z and φ the azimuth from +x, in radians. The radius r is dimensionless.
"""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.core.spec import NonNegative, Number, Positive, Spec

_RING_COUNT, _SECTOR_COUNT = 40, 64
_MIN_RADIUS = 0.05
_MAX_POLE_STEP = 0.01
_SPIKE_ANGLE_RAD, _MAX_SPIKE_HEIGHT = np.radians(3), 0.15


class NodeShape(Spec):
    """The shape of a lymph node, before it is stretched to its size. The hilum is the indentation on its +x side."""

    a: NonNegative = 0.4
    """The depth of the waist. On the -x side, the radius at the polar angle θ is 1 - a (sin θ)^b."""
    b: Positive = 1
    """The exponent of the waist's profile."""
    c: NonNegative = 0.75
    """The depth of the hilum. On the +x side, the radius is 1 - c exp(-(θ - theta0_rad)² / d²)."""
    d: Positive = 0.5
    """The angular width of the hilum, in radians."""
    theta0_rad: Annotated[Number, Field(ge=0, le=2 * np.pi)] = np.pi / 2
    """The polar angle of the hilum."""

    @model_validator(mode="after")
    def _check_solid(self) -> Self:
        r1, r2 = self._compute_radial_profiles(np.linspace(0, np.pi, 361))
        for key, profile in (("a", r1), ("c", r2)):
            if profile.min() < _MIN_RADIUS:
                cause = f"gives no solid: the radius falls to {profile.min():.2g}"
                raise InputError(key, cause, f"Keep {key} at or under {1 - _MIN_RADIUS}.")
        if (pole_step := 1 - r2[[0, -1]].min()) > _MAX_POLE_STEP:
            cause = f"gives no solid: the hilum reaches a pole, where the surface gets a step of {pole_step:.0%}"
            raise InputError("d", cause, "Make d smaller, or move theta0_rad towards π/2.")
        if self.a * np.sin(_SPIKE_ANGLE_RAD) ** self.b > _MAX_SPIKE_HEIGHT:
            raise InputError("b", "gives no solid: the poles become spikes", "Raise b towards 1, or lower a.")
        return self

    def _compute_radial_profiles(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return r1 and r2 at the polar angles `theta`."""
        return 1 - self.a * np.abs(np.sin(theta)) ** self.b, 1 - self.c * np.exp(
            -(((theta - self.theta0_rad) / self.d) ** 2)
        )

    def compute_vertices(self) -> Floats:
        """Return the vertices ring by ring from +z, and then the two poles. `build_node_faces` indexes them."""
        theta = np.linspace(0, np.pi, _RING_COUNT + 1)[1:-1, None]
        phi = 2 * np.pi * np.arange(_SECTOR_COUNT) / _SECTOR_COUNT
        r1, r2 = self._compute_radial_profiles(theta)
        radius = r1 + (r2 - r1) * np.maximum(np.cos(phi), 0) ** 2
        ring_directions = np.stack(
            [np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta) + 0 * phi], axis=-1
        )
        return np.concatenate([(radius[..., None] * ring_directions).reshape(-1, 3), [[0, 0, 1], [0, 0, -1]]])


@cache
def build_node_faces() -> Integers:
    """Return the vertex indices (n, 3) of the triangles, which are the same for every `NodeShape`."""
    ring_vertex_count = (_RING_COUNT - 1) * _SECTOR_COUNT
    vertex_indices = np.vstack(
        [
            np.full(_SECTOR_COUNT, ring_vertex_count),
            np.arange(ring_vertex_count).reshape(-1, _SECTOR_COUNT),
            np.full(_SECTOR_COUNT, ring_vertex_count + 1),
        ]
    )
    next_sector_indices = np.roll(vertex_indices, -1, axis=1)
    lower_triangles = np.stack([vertex_indices[:-2], vertex_indices[1:-1], next_sector_indices[1:-1]], axis=-1)
    upper_triangles = np.stack([vertex_indices[1:-1], next_sector_indices[2:], next_sector_indices[1:-1]], axis=-1)
    return np.concatenate([lower_triangles, upper_triangles]).reshape(-1, 3)


@dataclass(frozen=True)
class NodeDimensions:
    long_mm: float
    """L, the maximum distance between two points of the surface."""
    short_mm: float
    """S, the minimum distance between two parallel planes that enclose the surface."""
    hilum_mm: float
    """The maximum depth of the meridian φ = 0 below the convex hull."""

    @property
    def has_metastatic_size(self) -> bool:
        """Whether L/S < 1.7 and S ≥ 9 mm, which is the study's criterion for a metastatic node."""
        return self.long_mm < 1.7 * self.short_mm and self.short_mm >= 9


def measure_node(vertices: Floats) -> NodeDimensions:
    """Return L, S and the hilum's depth. S is minimised over the face normals of the convex hull."""
    from scipy.spatial import ConvexHull, distance

    hull = ConvexHull(vertices)
    hull_vertices = vertices[hull.vertices]
    short_mm = -(hull_vertices @ hull.equations[:, :3].T + hull.equations[:, 3]).min(axis=0).max()
    meridian_vertices = vertices[:-2:_SECTOR_COUNT]
    hilum_mm = -(meridian_vertices @ hull.equations[:, :3].T + hull.equations[:, 3]).max(axis=1).min()
    return NodeDimensions(float(distance.pdist(hull_vertices).max()), float(short_mm), max(float(hilum_mm), 0))


def scale_node_shape(shape: NodeShape, long_mm: float, short_mm: float) -> tuple[Floats, NodeDimensions]:
    """Return the vertices, scaled along the axes so that L = `long_mm` and S = `short_mm`, and their dimensions.

    A fixed-point iteration multiplies each scale by the ratio of the requested to the measured value.
    """
    unit_vertices = shape.compute_vertices()
    unit_vertices /= np.ptp(unit_vertices, axis=0)
    length_mm, width_mm = long_mm, short_mm
    for _ in range(40):
        vertices = unit_vertices * [width_mm + 0.2 * max(length_mm - width_mm, 0), width_mm, length_mm]
        dimensions = measure_node(vertices)
        if max(abs(dimensions.long_mm / long_mm - 1), abs(dimensions.short_mm / short_mm - 1)) < 1e-4:
            return vertices, dimensions
        length_mm, width_mm = length_mm * long_mm / dimensions.long_mm, width_mm * short_mm / dimensions.short_mm
    raise InputError("short_mm", "is too close to long_mm for this shape", "Lower it, or make the shape rounder.")
