"""The TM volume integral equation on a pixel lattice, in complex-symmetric form.

With the contrast χ = k0² (ε - ε_background) in 1/mm², the pixel size h in mm, the background wavenumber k in rad/mm and
the distance ρ between pixels in mm, the total field Ez satisfies

    E = E_incident + (h²/4j) Σ H0⁽²⁾(kρ) χ E

Let H be the matrix of H0⁽²⁾(kρ), D = √(χ h²/4j) and u = D E. Then A u = b, with the symmetric matrix A = I - D H D and
b = D E_incident. The scattered field at probe p from probe q is b_pᵀ A⁻¹ b_q.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

from emsim.core.constants import Complexes, Floats, Integers
from emsim.geometry.volume import find_bounding_slices
from emsim.mom.arrays import CPU_BACKEND, ArrayBackend
from emsim.mom.green import compute_line_source_fields


@dataclass(frozen=True, eq=False)
class Scatterer:
    """A contrast on the lattice x × y, and the probes around it. Lengths are in the unit of 1 / wavenumber."""

    contrast: Complexes
    x: Floats
    y: Floats
    wavenumber: complex
    probes: Floats

    @property
    def pixel_size(self) -> float:
        return float(self.x[1] - self.x[0])


class _PixelSet(NamedTuple):
    """A set of pixels, with centres at (x[i], y[j])."""

    x: Floats
    y: Floats
    i: Integers
    j: Integers


def _merge_pixel_sets(pixel_sets: Sequence[_PixelSet]) -> tuple[Floats, list[Integers]]:
    """Return the union of the sets' pixel centres, and each set's indices into that union."""
    x, y = (np.unique(np.concatenate([pixels[axis] for pixels in pixel_sets])) for axis in range(2))
    lattice_indices = [
        x.searchsorted(indices.x)[indices.i] * len(y) + y.searchsorted(indices.y)[indices.j] for indices in pixel_sets
    ]
    is_used = np.bincount(np.concatenate(lattice_indices)) > 0
    (i, j), union_indices = np.divmod(np.flatnonzero(is_used), len(y)), np.cumsum(is_used) - 1
    return np.column_stack([x[i], y[j]]), [union_indices[indices] for indices in lattice_indices]


def compute_padded_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the FFTs. The kernel is even, so a circular convolution of length 2n - 2 is sufficient."""
    return tuple(fft.next_fast_len(max(2 * pixel_count - 2, pixel_count + 1), real=True) for pixel_count in shape)


def compute_kernel_spectrum(wavenumber: complex, pixel_size: float, shape: tuple[int, ...]) -> Complexes:
    """Return the 2D FFT, including 1/N, of H0⁽²⁾(kρ) wrapped around the padded lattice."""
    offsets = np.indices(shape).reshape(2, -1).T * pixel_size
    quadrant = compute_line_source_fields(wavenumber, np.zeros((1, 2)), offsets, pixel_size, np.complex128)
    wrapped_indices = [
        np.minimum(np.minimum(np.arange(padded_count), padded_count - np.arange(padded_count)), pixel_count - 1)
        for padded_count, pixel_count in zip(compute_padded_shape(shape), shape, strict=True)
    ]
    return np.asarray(fft.fft2(quadrant.reshape(shape)[np.ix_(*wrapped_indices)], norm="forward"))


class SystemBatch:
    """A = I - D H D for each scatterer, on the pixels with nonzero contrast. Vectors are (system, row, pixel).

    Smaller systems are padded with pixels of zero contrast, which all map to one index in the FFT padding.
    """

    def __init__(
        self, scatterers: Sequence[Scatterer], dtype: type[np.complexfloating], backend: ArrayBackend = CPU_BACKEND
    ):
        self._scatterers, self._dtype, self._backend = scatterers, dtype, backend
        windows = [find_bounding_slices(scatterer.contrast != 0) for scatterer in scatterers]
        contrasts = [scatterer.contrast[window] for scatterer, window in zip(scatterers, windows, strict=True)]
        nx, ny = np.max([contrast.shape for contrast in contrasts], axis=0).tolist()
        self._image_row_count, self._padded_shape = nx, compute_padded_shape((nx, ny))
        shape = len(scatterers), max(map(np.count_nonzero, contrasts))
        root_contrast, image_indices = np.zeros(shape, dtype), np.full(shape, self._padded_shape[1] - 1)
        self._pixel_sets: list[_PixelSet] = []
        groups: dict[tuple[complex, np.float32, bytes], list[int]] = {}
        for system_index, (scatterer, window, contrast) in enumerate(zip(scatterers, windows, contrasts, strict=True)):
            i, j = np.nonzero(contrast)
            self._pixel_sets.append(_PixelSet(scatterer.x[window[0]], scatterer.y[window[1]], i, j))
            root_contrast[system_index, : len(i)] = np.sqrt(
                (contrast[i, j] * (scatterer.pixel_size**2 / 4j)).astype(dtype)
            )
            image_indices[system_index, : len(i)] = i * self._padded_shape[1] + j
            groups.setdefault(
                (scatterer.wavenumber, np.float32(scatterer.pixel_size), scatterer.probes.tobytes()), []
            ).append(system_index)
        self._groups = list(groups.values())
        """Groups of the indices of systems that have the same kernel and incident fields."""
        first_scatterers = [scatterers[group[0]] for group in self._groups]
        spectra = np.array(
            [compute_kernel_spectrum(item.wavenumber, item.pixel_size, (nx, ny)) for item in first_scatterers], dtype
        )
        group_indices = np.empty(len(scatterers), int)
        for group_index, group in enumerate(self._groups):
            group_indices[group] = group_index
        self.root_contrast, self._image_indices, group_indices = (
            backend.module.asarray(values)[:, None] for values in (root_contrast, image_indices, group_indices)
        )
        self._spectra = backend.module.asarray(spectra)[group_indices]
        self._flat_index_cache: dict[int, Any] = {}

    def compute_excitations(self) -> Any:
        """Return b for each probe, as (system, probe, pixel)."""
        array_module = self._backend.module
        if len(self._scatterers) == 1:  # its fields need no reordering, which would copy them twice
            (scatterer,), ((x, y, i, j),) = self._scatterers, self._pixel_sets
            fields = array_module.asarray(self._compute_incident_fields(scatterer, np.column_stack([x[i], y[j]])))[None]
            fields *= self.root_contrast
            return fields
        columns = np.zeros(self.root_contrast.shape[::2], int)
        group_fields = list[Complexes]()
        for group in self._groups:
            points, union_indices = _merge_pixel_sets([self._pixel_sets[system_index] for system_index in group])
            column_offset, scatterer = sum(block.shape[1] for block in group_fields), self._scatterers[group[0]]
            for system_index, indices in zip(group, union_indices, strict=True):
                columns[system_index, : len(indices)] = column_offset + indices
            group_fields.append(self._compute_incident_fields(scatterer, points))
        fields = np.concatenate([array_module.asarray(block) for block in group_fields], axis=1)
        return fields.take(array_module.asarray(columns), axis=1).swapaxes(0, 1) * self.root_contrast

    def _compute_incident_fields(self, scatterer: Scatterer, points: Floats) -> Complexes:
        return compute_line_source_fields(
            scatterer.wavenumber, scatterer.probes, points, scatterer.pixel_size, self._dtype
        )

    def _get_flat_indices(self, row_count: int) -> Any:
        """Return the flat index into the padded images of each element of `row_count` rows per system."""
        if row_count not in self._flat_index_cache:
            image_indices = self._backend.module.arange(len(self._image_indices) * row_count).reshape(-1, row_count, 1)
            self._flat_index_cache[row_count] = (
                image_indices * (self._padded_shape[0] * self._padded_shape[1]) + self._image_indices
            )
        return self._flat_index_cache[row_count]

    def apply_matrix(self, vectors: Any) -> Any:
        """Return A times each row of `vectors`."""
        product = self.radiate_currents(vectors * self.root_contrast)
        product *= self.root_contrast
        return self._backend.module.subtract(vectors, product, out=product)

    def radiate_currents(self, currents: Any) -> Any:
        """Replace each row of `currents` with H times that row, and return the array."""
        array_module = self._backend.module
        batch_size = max(1, int(self._backend.batch_bytes // self._spectra.nbytes))
        for start in range(0, currents.shape[1], batch_size):
            rows = currents[:, start : start + batch_size]
            images = array_module.zeros(rows.shape[:2] + self._padded_shape, self._dtype)
            flat_indices = self._get_flat_indices(rows.shape[1])
            images.ravel()[flat_indices] = rows
            rows[...] = self._backend.convolve(images, self._spectra, self._image_row_count).ravel().take(flat_indices)
        return currents
