"""The fit of an image to a 2D scan, by the method of moments."""

import numpy as np
from scipy import linalg, ndimage

from emsim.core.constants import GHZ, Complexes, Floats, Integers
from emsim.imaging.forward.model import ForwardModel
from emsim.imaging.inversion.domain import Domain
from emsim.imaging.inversion.fits import Fit, Problem
from emsim.imaging.inversion.scans import Scan
from emsim.mom.green import compute_line_source_fields
from emsim.mom.pixels import MIN_PIXELS_PER_WAVELENGTH
from emsim.simulation.scene import Scene

_PIXELS_PER_WAVELENGTH = 5
_MAX_PIXELS_ACROSS = 96
_REFINEMENT_RATIO = 1.3
_MAX_SOLVED_ANTENNA_COUNT = 40
"""A larger set of antennas is reduced to those whose fields span the others'."""
_RANK_TOLERANCE = 1e-3
_MAX_SAMPLE_COUNT = 600


class Problem2D(Problem):
    """All measured pairs have the same weight, as suits white noise."""

    def __init__(self, scan: Scan, domain: Domain) -> None:
        self._models = [
            _FrequencyModel(scan.select_frequencies(np.array([index])), domain) for index in range(len(scan.s))
        ]
        self.domain = domain
        min_wavelength_mm = MIN_PIXELS_PER_WAVELENGTH * min(domain.width_mm / _MAX_PIXELS_ACROSS, domain.voxel_mm)
        self.max_magnitude = float(2 * np.pi / scan.vacuum_wavenumbers[-1] / min_wavelength_mm) ** 2
        voxel_count = len(domain.points_mm)
        self.background_fits = [
            model.fit_permittivity(np.full(voxel_count, value))
            for model, value in zip(self._models, scan.background, strict=True)
        ]

    def fit_permittivity(self, permittivity: Complexes, frequency_indices: range) -> list[Fit]:
        return [self._models[index].fit_permittivity(permittivity[index]) for index in frequency_indices]


class _FrequencyModel:
    """The forward model at the scan's only frequency. Its lattice is refined as the image's permittivity rises."""

    def __init__(self, scan: Scan, domain: Domain) -> None:
        self._scan, self._domain, self._background = scan, domain, scan.background[0]
        self._s = np.nan_to_num(scan.s[0])
        self._weights = np.isfinite(scan.s[0]) / np.linalg.norm(self._s)
        self._receivers, self._receiver_interpolation = _select_antennas(scan.receivers_mm, scan.wavenumbers[0], domain)
        self._transmitters, self._transmitter_interpolation = _select_antennas(
            scan.transmitters_mm, scan.wavenumbers[0], domain
        )
        self._models: dict[float, ForwardModel] = {}

    def _get_model(self, image: Complexes) -> ForwardModel:
        domain, wavelength_mm = self._domain, 2 * np.pi / self._scan.vacuum_wavenumbers[0]
        magnitudes = np.abs(image)
        required_mm = wavelength_mm / max(
            _PIXELS_PER_WAVELENGTH * np.sqrt(ndimage.uniform_filter(magnitudes, 3).max()),
            1.01 * MIN_PIXELS_PER_WAVELENGTH * np.sqrt(magnitudes.max()),
        )
        level = np.ceil(np.log(domain.voxel_mm / required_mm) / np.log(_REFINEMENT_RATIO))
        pixel_mm = max(domain.voxel_mm / _REFINEMENT_RATIO**level, domain.width_mm / _MAX_PIXELS_ACROSS)
        pixel_mm = float(min(pixel_mm, domain.voxel_mm))
        if pixel_mm not in self._models:
            conductivity_s_m = self._scan.background_conductivity_s_m[0]
            scene = Scene.model_validate(
                {
                    "solver": "mom",
                    "frequencies": {"values_ghz": (self._scan.frequencies_hz / GHZ).tolist()},
                    "background": "medium",
                    "materials": {
                        "medium": {"permittivity": self._background.real, "conductivity_s_m": conductivity_s_m}
                    },
                    "probes": {
                        "receivers_mm": self._scan.receivers_mm[self._receivers].tolist(),
                        "transmitters_mm": self._scan.transmitters_mm[self._transmitters].tolist(),
                    },
                    "mesh": {"cell_mm": pixel_mm},
                }
            )
            self._models[pixel_mm] = ForwardModel(
                scene, image.shape, domain.voxel_mm, center_mm=domain.center_mm.tolist(), threads=1
            )
        return self._models[pixel_mm]

    def fit_permittivity(self, permittivity: Complexes) -> Fit:
        image = (self._background + self._domain.scatter_values(permittivity - self._background)).astype(np.complex64)
        linearisation = self._get_model(image).linearise(image)
        s = self._receiver_interpolation @ linearisation.s[0] @ self._transmitter_interpolation.T
        receiver_fields, transmitter_fields = (
            fields.compress(self._domain.support.ravel(), axis=-1)[None]
            for fields in linearisation.compute_voxel_fields(0, 0)
        )
        return Fit(
            self._weights * (s - self._s),
            self._weights,
            receiver_fields,
            transmitter_fields,
            self._receiver_interpolation,
            self._transmitter_interpolation,
        )


def _select_antennas(positions_mm: Floats, wavenumber: complex, domain: Domain) -> tuple[Integers, Complexes]:
    """Return the indices of the antennas to solve for, and the matrix that gives every antenna's field from theirs.

    This is an interpolative decomposition, by pivoted QR, of the incident fields at a sample of the voxels. The total
    fields are linear in the incident ones, so that they obey the same relation.
    """
    if len(positions_mm) <= _MAX_SOLVED_ANTENNA_COUNT:
        return np.arange(len(positions_mm)), np.eye(len(positions_mm), dtype=complex)
    # A solution of the wave equation is determined by its values in a layer along the border.
    points_mm = domain.points_mm[~ndimage.binary_erosion(domain.support, iterations=3)[domain.support]]
    points_mm = points_mm[:: -(-len(points_mm) // _MAX_SAMPLE_COUNT)]
    fields = compute_line_source_fields(wavenumber, positions_mm, points_mm, domain.voxel_mm, np.complex128)
    norms = np.linalg.norm(fields, axis=1) + np.finfo(float).tiny
    triangle, order = linalg.qr(fields.T / norms, mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(np.diagonal(triangle)) > _RANK_TOLERANCE)
    interpolation = linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank])[:, np.argsort(order)].T
    return order[:rank], interpolation * norms[:, None] / norms[order[:rank]]
