"""The field of antennas above a layered wall, at the edges of a mesh and at other antennas."""

from collections.abc import Hashable
from functools import partial

import numpy as np

from emsim.acceleration.equivalent_sources import dipoles
from emsim.acceleration.equivalent_sources.dipoles import FieldSamples, Medium, compute_exponential, multiply_complex
from emsim.acceleration.equivalent_sources.wall import Wall
from emsim.acceleration.equivalent_sources.wall_tables import GreenTable, Layers
from emsim.core.compilation import compile_kernel
from emsim.core.constants import MM, Array, Complexes, Floats, Integers
from emsim.geometry.base import compute_midpoints
from emsim.geometry.pose import Pose

_GUIDED_DECAY_NP = 5  # a guided wave is negligible if its evanescent field decays by this much up to the antennas
_HEIGHT_TOLERANCE_MM = 1e-6


class WallFields:
    """Tables of a wall's Green's function, for given sources and a given mesh.

    Above the wall, the reflected field depends only on the sum of the two heights. Lower down, the whole field has a
    table for each *level*, which is a mesh line or the midpoint of a cell.
    """

    def __init__(self, wall: Wall, medium: Medium, sources_mm: Floats, lines_mm: Floats, points_mm: Floats) -> None:
        """`lines_mm` are the mesh lines along the wall's normal. Fields are needed within the bounds of `points_mm`."""
        self.wall, self._medium = wall, medium
        self.couplings: dict[Hashable, Complexes] = {}
        """The reactions between antennas by way of the wall, which their user stores."""
        sources_mm, points_mm = ((item - wall.pose.origin) @ wall.pose.axes for item in (sources_mm, points_mm))
        heights_mm = np.sort(wall.compute_heights_mm(lines_mm))
        first, last = heights_mm.searchsorted([points_mm[:, 2].min() + _HEIGHT_TOLERANCE_MM, -_HEIGHT_TOLERANCE_MM])
        heights_mm = heights_mm[max(first - 1, 0) : last + 1]
        self._levels_mm = np.sort(np.concatenate([heights_mm, compute_midpoints(heights_mm)]))
        self.min_source_height_mm = float(sources_mm[:, 2].min())
        layers = [Layers(value, wall.compute_wavenumbers(value), wall.depths_mm) for value in medium.frequencies_hz]
        self.max_lateral_wavenumber = min(
            float(np.abs(layers[-1].wavenumbers).max()),
            float(np.hypot(abs(layers[-1].wavenumbers[0]), _GUIDED_DECAY_NP / self.min_source_height_mm)),
        )
        """In rad/mm, of the waves that the sources excite in the wall."""

        def compute_table_bounds(targets_mm: Floats, max_target_height_mm: float) -> Floats:
            lateral_mm = targets_mm[:, :2]
            centre_mm = (lateral_mm.min(axis=0) + lateral_mm.max(axis=0)) / 2
            radius_mm = np.linalg.norm(lateral_mm - centre_mm, axis=1).max()
            distances_mm = np.linalg.norm(sources_mm[:, :2] - centre_mm, axis=1)
            low_mm = self.min_source_height_mm, max(distances_mm.min() - radius_mm, 0)
            high_mm = sources_mm[:, 2].max() + max_target_height_mm, distances_mm.max() + radius_mm
            return np.array([low_mm, np.add(high_mm, 1e-3 * self.min_source_height_mm)])

        targets_mm = np.concatenate([points_mm, sources_mm])
        bounds_mm = compute_table_bounds(targets_mm, targets_mm[:, 2].max())
        self._reflections = [item.build_table(item.compute_reflections, bounds_mm) for item in layers]
        bounds_mm = compute_table_bounds(points_mm, 0)
        self._transmissions = [
            item.build_table(partial(self._compute_level_profiles, item), bounds_mm, self._levels_mm[-1])
            for item in (layers if len(self._levels_mm) else ())
        ]

    def _compute_level_profiles(self, layers: Layers, lateral: Complexes) -> Complexes:
        """Return the `Profiles` of the levels. The normal E is discontinuous, so it is averaged along each edge."""
        profiles, lines_mm = layers.compute_profiles(self._levels_mm, lateral), self._levels_mm[::2]
        cuts_mm = np.union1d(lines_mm, np.clip(-layers.depths_mm, lines_mm[0], lines_mm[-1]))
        if len(cuts_mm) > 1:
            integrals = layers.compute_profiles(compute_midpoints(cuts_mm), lateral)[2] * np.diff(cuts_mm)[:, None]
            profiles[2, 1::2] = np.add.reduceat(integrals, cuts_mm.searchsorted(lines_mm[:-1]))
            profiles[2, 1::2] /= np.diff(lines_mm)[:, None]
        return profiles

    def find_levels(self, points_mm: Floats) -> Integers:
        """Return the level of each point, in world coordinates, or -1 if it lies above all levels."""
        heights_mm = self.wall.compute_heights_mm(points_mm[:, self.wall.axis])
        levels = self._levels_mm.searchsorted(heights_mm - _HEIGHT_TOLERANCE_MM)
        return np.where(levels < len(self._levels_mm), levels, -1)

    def radiate_moments(
        self, samples: FieldSamples, pose: Pose, nodes_mm: Floats, moments: Complexes, is_reflection: bool = False
    ) -> Complexes:
        """Return E as in `Medium.radiate_moments`, for `nodes_mm` and `moments` in the frame `pose`.

        With `is_reflection`, the samples must lie above the wall, and the direct field is omitted.
        """
        medium, wall_pose = self._medium, self.wall.pose
        levels = np.full(len(samples), -1) if is_reflection else self.find_levels(samples.points_mm)
        samples, rotation = samples.transform_to_local(wall_pose), wall_pose.axes.T @ pose.axes
        nodes_mm = (pose.origin - wall_pose.origin) @ wall_pose.axes + nodes_mm @ rotation.T
        moments = (rotation @ moments.reshape(len(moments), 3, -1)).reshape(moments.shape).astype(np.complex64)
        points, directions, nodes = (
            np.ascontiguousarray(array, np.float32) for array in (samples.points_mm, samples.directions, nodes_mm.T)
        )

        def add_table(table: GreenTable, table_levels: Integers, is_above: bool, index: int, rows: slice) -> None:
            turns_per_mm = np.float32(medium.wavenumbers[index].real * MM / (2 * np.pi))
            axes = np.array([table.origin_mm, 1 / table.steps_mm], np.float32)
            arguments = table_levels[rows], is_above, nodes, turns_per_mm, table.values, axes
            _add_wall_block(points[rows], directions[rows], *arguments, block.view(np.float32))

        fields = np.empty((len(moments), len(samples), np.size(moments, 2)), np.complex64)
        upper_levels = -(levels >= 0).astype(levels.dtype)
        for index, rows, block in medium.iterate_green_blocks(samples, nodes_mm):
            block[(levels[rows] >= 0) | is_reflection] = 0
            add_table(self._reflections[index], upper_levels, True, index, rows)
            if self._transmissions:
                add_table(self._transmissions[index], levels, False, index, rows)
            np.matmul(block, moments[index], out=fields[index, rows])
        return fields


@compile_kernel(dipoles, fastmath=True)
def _add_wall_block(
    points: Array,
    directions: Array,
    levels: Array,
    is_above: bool,
    nodes: Array,
    turns_per_mm: np.float32,
    table: Array,
    axes: Array,
    block: Array,
) -> None:
    """Add a `GreenTable`'s field to each row of `block` (point, component × node × [Re, Im]) that has a level.

    `axes` holds the table's origin and its inverse steps. With `is_above`, a point's height adds to the source's.
    """
    f, node_count = np.float32, nodes.shape[1]
    cosines, sines = np.empty(node_count, f), np.empty(node_count, f)
    heights, distances = np.empty(node_count, f), np.empty(node_count, f)
    g_re, g_im, values = np.empty(node_count, f), np.empty(node_count, f), np.empty(10, f)
    node_x, node_y, node_z = nodes[0].copy(), nodes[1].copy(), nodes[2].copy()
    height_count, distance_count, flat_table = table.shape[1], table.shape[2], table.reshape(-1)
    for row in range(len(points)):
        if levels[row] < 0:
            continue
        px, py, pz = points[row, 0], points[row, 1], points[row, 2] if is_above else f(0)
        dx, dy, dz = directions[row, 0], directions[row, 1], directions[row, 2]
        for node in range(node_count):
            x, y = px - node_x[node] + f(1e-12), py - node_y[node]
            distance = np.sqrt(x * x + y * y)
            cosines[node], sines[node], distances[node] = x / distance, y / distance, distance
        for node in range(node_count):
            heights[node] = height = pz + node_z[node]
            image_distance = np.sqrt(distances[node] * distances[node] + height * height)
            turns = turns_per_mm * image_distance
            re, im = compute_exponential(f(0), (np.floor(turns + f(0.5)) - turns) * f(2 * np.pi / 32))
            g_re[node], g_im[node] = re / image_distance, im / image_distance
        for node in range(node_count):
            u, v = (heights[node] - axes[0, 0]) * axes[1, 0], (distances[node] - axes[0, 1]) * axes[1, 1]
            i, j = min(max(int(u), 0), height_count - 2), min(max(int(v), 0), distance_count - 2)
            u, v = u - f(i), v - f(j)
            low = np.uint64(10 * ((levels[row] * height_count + i) * distance_count + j))
            high, stride = low + np.uint64(10 * distance_count), np.uint64(10)
            for term in range(stride):
                lower = flat_table[low + term] + v * (flat_table[low + stride + term] - flat_table[low + term])
                upper = flat_table[high + term] + v * (flat_table[high + stride + term] - flat_table[high + term])
                values[term] = lower + u * (upper - lower)
            cosine, sine = cosines[node], sines[node]
            radial, azimuthal = dx * cosine + dy * sine, dy * cosine - dx * sine
            # The responses to the radial, the azimuthal and the normal moment.
            r_re, r_im = radial * values[0] + dz * values[6], radial * values[1] + dz * values[7]
            a_re, a_im = azimuthal * values[2], azimuthal * values[3]
            z_re, z_im = radial * values[4] + dz * values[8], radial * values[5] + dz * values[9]
            r_re, r_im = multiply_complex(r_re, r_im, g_re[node], g_im[node])
            a_re, a_im = multiply_complex(a_re, a_im, g_re[node], g_im[node])
            z_re, z_im = multiply_complex(z_re, z_im, g_re[node], g_im[node])
            x_column, y_column, z_column = 2 * node, 2 * (node_count + node), 2 * (2 * node_count + node)
            block[row, x_column] += r_re * cosine - a_re * sine
            block[row, x_column + 1] += r_im * cosine - a_im * sine
            block[row, y_column] += r_re * sine + a_re * cosine
            block[row, y_column + 1] += r_im * sine + a_im * cosine
            block[row, z_column] += z_re
            block[row, z_column + 1] += z_im
