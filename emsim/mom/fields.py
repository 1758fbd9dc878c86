"""The total field Ez of each transmitter of a 2D layout, on the solver's pixels and at any other point."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, signal

from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats
from emsim.mom.green import compute_line_source_fields
from emsim.mom.pixels import build_pixel_lattice
from emsim.mom.scattering import solve_currents
from emsim.mom.settings import SETTINGS
from emsim.mom.solver import compute_pixel_contrast
from emsim.mom.system import Scatterer
from emsim.scene.layout import Layout

_MARGIN_PIXELS = 8  # around the lattice, so that neither the spline's end condition nor the direct sum is near a source
_BATCH_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class TotalField:
    """E(r) = H0⁽²⁾(k·|r - r_q|) + Σ_p H0⁽²⁾(k·|r - r_p|)·J_p, for transmitter q, in the unit of the solver's S.

    J_p = (h²/4j)·χ_p·E_p is the contrast source of pixel p. `emsim.mom.system` defines the other symbols.
    """

    x_mm: Floats
    y_mm: Floats
    currents: Complexes
    """J as (transmitter, x, y)."""
    wavenumber: complex
    transmitters_mm: Floats

    @property
    def pixel_size_mm(self) -> float:
        return float(self.x_mm[1] - self.x_mm[0])

    def evaluate_on_pixels(self) -> Complexes:
        """Return the total Ez as (transmitter, x, y), at `x_mm` × `y_mm`."""
        points = np.stack(np.meshgrid(self.x_mm, self.y_mm, indexing="ij"), axis=-1).reshape(-1, 2)
        incident = self._radiate(self.transmitters_mm, points)
        return incident.reshape(self.currents.shape) + self._convolve_currents()

    def evaluate_at_points(self, points_mm: Floats) -> Complexes:
        """Return the total Ez as (transmitter, point), for `points_mm` with the shape (point, 2)."""
        fields = self._radiate(self.transmitters_mm, points_mm)
        origin_mm = np.array([self.x_mm[0], self.y_mm[0]])
        coordinates = (points_mm - origin_mm) / self.pixel_size_mm
        inset = _MARGIN_PIXELS / 2
        is_inside = np.all((coordinates > inset) & (coordinates < np.array(self.currents.shape[1:]) - inset), axis=1)
        for field, scattered in zip(fields, self._convolve_currents(), strict=True):
            field[is_inside] += ndimage.map_coordinates(scattered, coordinates[is_inside].T, mode="nearest")
        pixels, outside = np.argwhere(self.currents.any(axis=0)), np.flatnonzero(~is_inside)
        if len(pixels) and len(outside):
            currents, sources_mm = self.currents[:, *pixels.T], origin_mm + pixels * self.pixel_size_mm
            for batch in np.array_split(outside, min(len(outside) * len(pixels) // _BATCH_VALUES + 1, len(outside))):
                fields[:, batch] += currents @ self._radiate(points_mm[batch], sources_mm).T
        return fields

    def _radiate(self, sources_mm: Floats, points_mm: Floats) -> Complexes:
        return compute_line_source_fields(self.wavenumber, sources_mm, points_mm, self.pixel_size_mm, np.complex128)

    def _convolve_currents(self) -> Complexes:
        """Return the scattered field on the pixels."""
        shape = 2 * np.array(self.currents.shape[1:]) - 1
        offsets_mm = (np.indices(shape).reshape(2, -1).T - shape // 2) * self.pixel_size_mm
        kernel = self._radiate(np.zeros((1, 2)), offsets_mm).reshape(shape)
        return np.array([signal.fftconvolve(kernel, image, "valid") for image in self.currents])


def solve_total_field(layout: Layout, frequency_hz: float) -> TotalField:
    """Return the field of each transmitter at `frequency_hz`, on the lattice that gives the layout's S."""
    assert layout.probes
    transmitters_mm = layout.probes.get_transmitter_positions_mm()
    permittivities = layout.compute_permittivities(frequency_hz)
    wavenumber = complex(2 * np.pi * frequency_hz / LIGHT_SPEED * MM * np.sqrt(complex(permittivities[0])))
    if layout.bodies or layout.zones:
        pixels = build_pixel_lattice(layout)
        size_mm, origin_mm = pixels.size_mm, np.array([pixels.x_mm[0], pixels.y_mm[0]])
        contrast = compute_pixel_contrast(permittivities, pixels, frequency_hz)
    else:
        size_mm = 2 * np.pi / abs(wavenumber) / SETTINGS[layout.accuracy].pixels_per_wavelength
        origin_mm, contrast = transmitters_mm.mean(axis=0), np.zeros((1, 1), complex)
    contrast = np.pad(contrast, _MARGIN_PIXELS)
    x_mm, y_mm = (
        start_mm + size_mm * (np.arange(count) - _MARGIN_PIXELS)
        for start_mm, count in zip(origin_mm, contrast.shape, strict=True)
    )
    currents = np.zeros((len(transmitters_mm), *contrast.shape), complex)
    if contrast.any():
        scatterer = Scatterer(contrast, x_mm, y_mm, wavenumber, transmitters_mm)
        currents[:, contrast != 0] = solve_currents(scatterer, SETTINGS[layout.accuracy].tolerance)
    return TotalField(x_mm, y_mm, currents, wavenumber, transmitters_mm)
