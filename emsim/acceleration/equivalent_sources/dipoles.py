"""The field of electric current elements in a homogeneous medium.

    E = -jωμ0 · exp(-jkR) / (4πR) · [(1 + q + q²) p - (1 + 3q + 3q²) (p·u) u]        q = 1 / (jkR)

E is in V/m, the moment p in A·m, the wavenumber k in rad/m and the distance R in m. u is the unit vector from the
element to the point. Time goes as exp(+jωt).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import ETA_0, LIGHT_SPEED, MM, Array, Complexes, Floats
from emsim.geometry.pose import Pose

MU_0 = ETA_0 / LIGHT_SPEED
_MAX_ATTENUATION_NP = 25  # a weaker field is given this attenuation, which keeps the products normal in float32
_BLOCK_VALUES = 2**16  # of a Green's matrix, so that a block stays in the CPU cache


@dataclass(frozen=True, eq=False)
class FieldSamples:
    """Components of the electric field: row i is the component along `directions[i]` at `points_mm[i]`."""

    points_mm: Floats
    directions: Floats

    @staticmethod
    def from_points(points_mm: Floats) -> "FieldSamples":
        """Return all three components, in the order (component, point) of a vector of dipole moments."""
        return FieldSamples(np.tile(points_mm, (3, 1)), np.repeat(np.eye(3), len(points_mm), axis=0))

    def __len__(self) -> int:
        return len(self.points_mm)

    def select_rows(self, rows: slice) -> "FieldSamples":
        return FieldSamples(self.points_mm[rows], self.directions[rows])

    def transform_to_local(self, pose: Pose) -> "FieldSamples":
        return FieldSamples((self.points_mm - pose.origin) @ pose.axes, self.directions @ pose.axes)

    def transform_to_world(self, pose: Pose) -> "FieldSamples":
        return FieldSamples(pose.origin + self.points_mm @ pose.axes.T, self.directions @ pose.axes.T)


@dataclass(frozen=True, eq=False)
class Medium:
    """A homogeneous medium at a set of frequencies."""

    frequencies_hz: Floats
    wavenumbers: Complexes
    """In rad/m, with a negative imaginary part in a lossy medium."""

    def radiate_moments(self, samples: FieldSamples, nodes_mm: Floats, moments: Complexes) -> Complexes:
        """Return E as (frequency, sample, column), for `moments` (frequency, component × node, column)."""
        fields = np.empty((len(moments), len(samples), moments.shape[2]), np.complex64)
        moments = moments.astype(np.complex64, copy=False)
        for frequency_index, rows, block in self.iterate_green_blocks(samples, nodes_mm):
            np.matmul(block, moments[frequency_index], out=fields[frequency_index, rows])
        return fields

    def build_green_matrix(self, samples: FieldSamples, nodes_mm: Floats, frequency_index: int) -> Complexes:
        """Return E as (sample, component × node) for unit moments, at one frequency."""
        frequencies = slice(frequency_index, frequency_index + 1)
        blocks = Medium(self.frequencies_hz[frequencies], self.wavenumbers[frequencies]).iterate_green_blocks(
            samples, nodes_mm
        )
        return np.concatenate([block.astype(complex) for _, _, block in blocks])

    def radiate_to_nodes(self, samples: FieldSamples, nodes_mm: Floats, moments: Floats) -> Complexes:
        """Return E as (frequency, component × node, column), for current elements `moments` (sample, column)."""
        fields = np.zeros((len(self.wavenumbers), nodes_mm.size, moments.shape[1]), complex)
        for frequency_index, rows, block in self.iterate_green_blocks(samples, nodes_mm):
            fields[frequency_index] += block.T @ moments[rows].astype(np.complex64)
        return fields

    def iterate_green_blocks(self, samples: FieldSamples, nodes_mm: Floats) -> Iterator[tuple[int, slice, Complexes]]:
        """Yield a frequency index, rows of `samples`, and their Green's matrix, whose buffer is then reused."""
        points_m, directions, nodes_m = (
            np.ascontiguousarray(array, np.float32)
            for array in (samples.points_mm * MM, samples.directions, nodes_mm.T * MM)
        )
        row_count = max(_BLOCK_VALUES // nodes_mm.size, 16)
        buffer = np.empty((row_count, 3, 2 * len(nodes_mm)), np.float32)
        for frequency_index, wavenumber in enumerate(self.wavenumbers):
            scale = np.float32(self.frequencies_hz[frequency_index] * MU_0 / 2)  # ωμ0 / 4π
            for start in range(0, len(samples), row_count):
                rows = slice(start, min(start + row_count, len(samples)))
                block = buffer[: rows.stop - start]
                _fill_green_block(points_m[rows], directions[rows], nodes_m, np.complex64(wavenumber), scale, block)
                yield frequency_index, rows, block.view(np.complex64).reshape(len(block), -1)


@compile_inline
def multiply_complex(a_re: Any, a_im: Any, b_re: Any, b_im: Any) -> tuple[Any, Any]:
    return a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re


@compile_inline
def compute_exponential(z_re: Any, z_im: Any) -> tuple[Any, Any]:
    """Return exp(32 z) for |z| < 1, from a Taylor polynomial, which vectorises, unlike the library's functions."""
    f = np.float32
    re, im = multiply_complex(f(1 / 24) + z_re * f(1 / 120), z_im * f(1 / 120), z_re, z_im)
    re, im = multiply_complex(f(1 / 6) + re, im, z_re, z_im)
    re, im = multiply_complex(f(1 / 2) + re, im, z_re, z_im)
    re, im = multiply_complex(f(1) + re, im, z_re, z_im)
    re, im = multiply_complex(f(1) + re, im, f(1) + re, im)
    re, im = multiply_complex(re, im, re, im)
    re, im = multiply_complex(re, im, re, im)
    re, im = multiply_complex(re, im, re, im)
    return multiply_complex(re, im, re, im)


@compile_kernel(fastmath=True)
def _fill_green_block(
    points: Array, directions: Array, nodes: Array, wavenumber: np.complex64, scale: np.float32, block: Array
) -> None:
    """Write the field along each direction for unit moments at `nodes`, as (point, component, node × [Re, Im]).

    Each loop over the nodes writes few arrays, so that the compiler vectorises it.
    """
    f, node_count = np.float32, nodes.shape[1]
    turns_per_m, loss_per_m = f(wavenumber.real / (2 * np.pi)), f(wavenumber.imag)
    inverse_re, inverse_im = f((-1j / wavenumber).real), f((-1j / wavenumber).imag)
    a_re, a_im = np.empty(node_count, f), np.empty(node_count, f)
    b_re, b_im = np.empty(node_count, f), np.empty(node_count, f)
    node_x, node_y, node_z = nodes[0].copy(), nodes[1].copy(), nodes[2].copy()
    for row in range(len(points)):
        px, py, pz = points[row, 0], points[row, 1], points[row, 2]
        dx, dy, dz = directions[row, 0], directions[row, 1], directions[row, 2]
        for node in range(node_count):
            x, y, z = px - node_x[node], py - node_y[node], pz - node_z[node]
            distance = np.sqrt(x * x + y * y + z * z)
            inverse_distance, turns = f(1) / distance, turns_per_m * distance
            re, im = compute_exponential(
                max(loss_per_m * distance, f(-_MAX_ATTENUATION_NP)) * f(1 / 32),
                (np.floor(turns + f(0.5)) - turns) * f(2 * np.pi / 32),
            )
            g_re, g_im = im * scale * inverse_distance, -re * scale * inverse_distance
            q_re, q_im = inverse_re * inverse_distance, inverse_im * inverse_distance
            near_re, near_im = multiply_complex(q_re, q_im, f(1) + q_re, q_im)
            near_re, near_im = multiply_complex(near_re, near_im, g_re, g_im)
            projection = (x * dx + y * dy + z * dz) * inverse_distance * inverse_distance
            a_re[node], a_im[node] = g_re + near_re, g_im + near_im
            b_re[node], b_im[node] = (g_re + f(3) * near_re) * projection, (g_im + f(3) * near_im) * projection
        for axis in range(3):
            values, coordinates = block[row, axis], nodes[axis]
            position, direction = points[row, axis], directions[row, axis]
            for node in range(node_count):
                offset = position - coordinates[node]
                real, imaginary = (
                    a_re[node] * direction - b_re[node] * offset,
                    a_im[node] * direction - b_im[node] * offset,
                )
                values[2 * node], values[2 * node + 1] = real, imaginary
