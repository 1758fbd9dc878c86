"""Wavenumbers and travel times in a layout. Inclusions are ignored, so that they affect neither mesh nor run time."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats
from emsim.geometry.volume import Volume
from emsim.materials.model import Material
from emsim.scene.layout import Body, Layout, MixtureTable

ECHO_ATTENUATION_NP = 6  # in each direction, which is over 100 dB for the round trip


@dataclass(frozen=True, eq=False)
class PropagationMedia:
    """The band and the dielectrics that determine a scene's wavelengths."""

    frequencies_hz: Floats
    materials: Mapping[str, Material]
    background: MixtureTable
    bodies: list[Body]
    """The bodies that are neither metal nor inclusions."""

    @staticmethod
    def from_layout(layout: Layout) -> "PropagationMedia":
        bodies = [body for body in layout.background_bodies if not body.is_metal]
        return PropagationMedia(layout.frequencies_hz, layout.materials, layout.mixture_tables[0], bodies)

    @property
    def max_frequency_hz(self) -> float:
        return float(self.frequencies_hz[-1])

    def compute_wavenumbers(self, mixtures: MixtureTable, frequency_hz: float) -> Complexes:
        """Return k = √(Σ w_m k_m²) for each mixture, in rad/mm, where material m has weight w_m and wavenumber k_m."""
        squares = np.array([self.materials[name].compute_wavenumber(frequency_hz) ** 2 for name in mixtures.materials])
        return np.asarray(np.sqrt(mixtures.weights @ squares) * MM)

    def compute_background_wavenumber(self, frequency_hz: float) -> complex:
        """Return the background's wavenumber in rad/mm."""
        return complex(self.compute_wavenumbers(self.background, frequency_hz)[0])

    def compute_mean_wavenumber(self, body: Body, frequency_hz: float) -> complex:
        """Return the mean in rad/mm of `sample_wavenumbers`."""
        return complex(self.sample_wavenumbers(body, frequency_hz).mean())

    def sample_wavenumbers(self, body: Body, frequency_hz: float) -> Complexes:
        """Return the wavenumbers in rad/mm of a body's mixtures or, for a volume, of a subsample of its voxels."""
        wavenumbers = self.compute_wavenumbers(body.mixture_table, frequency_hz)
        if isinstance(body.geometry, Volume):
            voxels = body.geometry.material_indices
            if body.focus_bounds_mm is not None:
                index_ranges = [
                    body.geometry.find_voxel_indices(axis, body.focus_bounds_mm[:, axis]) for axis in range(3)
                ]
                voxels = voxels[tuple(slice(low, high + 1) for low, high in index_ranges)]
            subsample = voxels[tuple(slice(None, None, 1 + size // 48) for size in voxels.shape)]
            wavenumbers = wavenumbers[subsample[subsample > 0] - 1] if subsample.any() else wavenumbers
        return wavenumbers

    def compute_min_wavelength_mm(self, mixtures: MixtureTable) -> float:
        """Return the shortest wavelength 2π / |k| among `mixtures`, at the highest frequency."""
        return float(2 * np.pi / np.abs(self.compute_wavenumbers(mixtures, self.max_frequency_hz)).max())

    def compute_boundary_index_range(
        self, interior: Floats, decay_paths_mm: Mapping[Body, Floats] | None = None
    ) -> Floats:
        """Return the range of the refractive indices at each face of the box `interior`: (min or max, side, axis).

        `decay_paths_mm` gives the distance d (side, axis) that a body's own wave travels to each face. In the maximum,
        the body's excess over the background's index is then weighted by its round-trip attenuation exp(-2αd).
        """
        frequency_hz = get_centre_frequency_hz(self.frequencies_hz)
        background_index = compute_refractive_index(self.compute_background_wavenumber(frequency_hz), frequency_hz)
        index_range = np.full((2, 2, 3), background_index)
        for body in self.bodies:
            bounds = body.geometry.get_extended_bounds()
            is_at_face = np.array([bounds[0] <= interior[0], bounds[1] >= interior[1]])
            if is_at_face.any():
                wavenumbers = self.compute_wavenumbers(body.mixture_table, frequency_hz)
                indices = np.array([compute_refractive_index(wavenumber, frequency_hz) for wavenumber in wavenumbers])
                paths_mm = decay_paths_mm[body][is_at_face, None] if decay_paths_mm else 0
                excess_indices = (indices - background_index) * np.exp(-2 * np.abs(wavenumbers.imag) * paths_mm)
                index_range[0, is_at_face] = np.minimum(index_range[0, is_at_face], indices.min())
                index_range[1, is_at_face] = np.maximum(
                    index_range[1, is_at_face], background_index + excess_indices.max(axis=-1)
                )
        return index_range


def list_source_boxes(layout: Layout) -> list[Floats]:
    """Return the bounds in mm of all that emits, guides or observes a field: ports, loads, metal and zones.

    Recorded fields, a plane wave and a layout without ports make the whole scene such a box.
    """
    boxes = [element.get_bounds() for element in layout.lumped_elements.values()]
    boxes += [body.geometry.get_extended_bounds() for body in layout.background_bodies if body.is_metal]
    boxes += [zone.bounds_mm for zone in layout.zones]
    if layout.fields or layout.plane_wave or not layout.ports:
        boxes.append(layout.compute_content_bounds())
    return boxes


def get_centre_frequency_hz(frequencies_hz: Floats) -> float:
    return float(frequencies_hz[[0, -1]].mean())


def compute_path_length_mm(wavenumber: complex, size_mm: float, attenuation_np: float) -> float:
    """Return the distance in mm at which a wave has lost `attenuation_np` nepers, but at most `size_mm`."""
    return min(size_mm, attenuation_np / max(abs(wavenumber.imag), 1e-30))


def estimate_round_trip_time_s(layout: Layout) -> float:
    """Return the time for a wave to travel from any port to the far side of the scene and back.

        t = 2 (Re k₀ · L₀ + max Re(k_b - k₀) · L_b) / ω

    At the centre frequency ω (rad/s), k₀ is the wavenumber of the background and k_b that of body b, in rad/mm. L₀ is
    the largest distance from a port and L_b the body's size, in mm. Both end where the wave has become negligible.
    """
    media, frequency_hz = PropagationMedia.from_layout(layout), get_centre_frequency_hz(layout.frequencies_hz)
    source_bounds = [port.get_bounds() for port in layout.ports.values()] + [layout.compute_content_bounds()] * bool(
        layout.plane_wave
    )
    corners_mm = np.concatenate(source_bounds)
    background_wavenumber = media.compute_background_wavenumber(frequency_hz)
    max_distance_mm = np.linalg.norm(corners_mm[:, None] - corners_mm, axis=2).max()
    for body in layout.background_bodies:
        offsets_mm = np.abs(corners_mm[:, None] - body.geometry.get_bounds()).max(axis=1)
        max_distance_mm = max(max_distance_mm, np.linalg.norm(offsets_mm, axis=1).max())
    excess_phase_rad = 0.0
    for body in media.bodies:
        wavenumber = media.compute_mean_wavenumber(body, frequency_hz)
        length_mm = compute_path_length_mm(
            wavenumber, float(np.diff(body.geometry.get_bounds(), axis=0).max()), ECHO_ATTENUATION_NP
        )
        excess_phase_rad = max(excess_phase_rad, (wavenumber.real - background_wavenumber.real) * length_mm)
    length_mm = compute_path_length_mm(background_wavenumber, float(max_distance_mm), ECHO_ATTENUATION_NP)
    return 2 * (background_wavenumber.real * length_mm + excess_phase_rad) / (2 * np.pi * frequency_hz)


def compute_refractive_index(wavenumber: complex, frequency_hz: float) -> float:
    """Return n = |k| c / ω for the `wavenumber` k in rad/mm."""
    return abs(wavenumber) / MM * LIGHT_SPEED / (2 * np.pi * frequency_hz)
