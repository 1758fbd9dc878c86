"""The fit of an image to a 3D scan, by FDTD solves of the scene's own antennas."""

import numpy as np

from emsim.core.constants import GHZ, LIGHT_SPEED, MM, Complexes, Floats, Mask
from emsim.core.errors import InputError
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.geometry.shapes import Wire
from emsim.imaging.forward.linearisation import Linearisation
from emsim.imaging.forward.model import ForwardModel
from emsim.imaging.inversion.domain import Domain
from emsim.imaging.inversion.fits import Fit, Problem
from emsim.imaging.inversion.scans import Scan
from emsim.scene.layout import Body, Layout
from emsim.simulation.expansion import expand_scene

_MESH_PERMITTIVITY = 50
"""The mesh is designed for gland."""
_MAX_VOXEL_ERROR = 0.25
_SCATTERED_ERROR, _DIRECT_ERROR = 0.1, 0.03
"""The assumed relative errors of a draft mesh: in the field that the body scatters, and in S without the body."""


def compute_max_cell_mm(frequency_hz: float) -> float:
    """Return the largest cell of a draft mesh in gland."""
    wavelength_mm = LIGHT_SPEED / MM / frequency_hz / _MESH_PERMITTIVITY**0.5
    return float(wavelength_mm / ACCURACY_SETTINGS["draft"].min_cells_per_wavelength)


class Problem3D(Problem):
    """The model predicts the change of S from the empty scanner, which cancels most of the antennas' mesh error."""

    def __init__(self, scan: Scan, domain: Domain, thread_count: int | None) -> None:
        assert scan.scene
        frequencies = {"values_ghz": (scan.frequencies_hz / GHZ).tolist()}
        layout = expand_scene(scan.scene).layout.remove_tissue()
        replaced_bodies = _list_replaced_bodies(layout, scan, domain)
        # The measured empty scanner still holds those bodies, and so is no reference for the maps.
        measured_empty = None if replaced_bodies else scan.s_empty
        # The thin-wire model needs no cells of its own, so that the voxels can be the cells.
        hardware = [body.geometry for body in layout.bodies if body not in replaced_bodies]
        has_only_wires = all(isinstance(geometry, Wire) for geometry in hardware) and not layout.wave_ports
        cell_count = np.ceil(domain.voxel_mm / compute_max_cell_mm(scan.frequencies_hz[-1]))
        mesh = {"cell_mm": domain.voxel_mm / cell_count} if has_only_wires else {}
        scene = scan.scene.replace(frequencies=frequencies, accuracy="draft", mesh=mesh, fields=None, labels=None)
        self.max_magnitude = 3 * _MESH_PERMITTIVITY
        self._model = ForwardModel(
            scene,
            domain.support.shape,
            domain.voxel_mm,
            center_mm=domain.center_mm.tolist(),
            max_permittivity=_MESH_PERMITTIVITY,
            remove_tissue=True,
            threads=thread_count,
        )
        self.domain, self._background = domain, scan.background[:, None]
        empty = self._linearise(np.broadcast_to(self._background, (len(scan.s), len(domain.points_mm))))
        self.domain = domain.restrict_support(~_find_antenna_voxels(empty)[domain.support.ravel()])
        s_empty = np.swapaxes(empty.s, 0, 1)
        scattered = scan.s - (s_empty if measured_empty is None else measured_empty)
        self._weights = _compute_weights(scattered, _DIRECT_ERROR * np.abs(s_empty) * (measured_empty is None))
        self._s = s_empty + np.nan_to_num(scattered)
        self.background_fits = self._build_fits(empty)

    def _linearise(self, permittivity: Complexes) -> Linearisation:
        images = self.domain.scatter_values(permittivity - self._background) + self._background[..., None, None]
        # Rounding at a bound must neither give gain nor make the conductivity differ between frequencies.
        images = np.maximum(images.real, 1) + 1j * np.where(images.imag < -1e-6, images.imag, 0)
        return self._model.linearise(images.astype(np.complex64))

    def _build_fits(self, linearisation: Linearisation) -> list[Fit]:
        fits, identity = [], np.eye(self._s.shape[-1], dtype=complex)
        for index, (s, weights) in enumerate(zip(self._s, self._weights, strict=True)):
            fields = np.array([linearisation.compute_voxel_fields(view, index)[0] for view in range(len(s))])
            fields = fields.compress(self.domain.support.ravel(), axis=-1)
            fits.append(Fit(weights * (linearisation.s[:, index] - s), weights, fields, fields, identity, identity))
        return fits

    def fit_permittivity(self, permittivity: Complexes, frequency_indices: range) -> list[Fit]:
        return self._build_fits(self._linearise(permittivity))[frequency_indices.start :]


def _list_replaced_bodies(layout: Layout, scan: Scan, domain: Domain) -> list[Body]:
    """Return the dielectric objects that are not tissue and lie in the domain, such as a plastic phantom."""
    bodies = []
    for body in layout.bodies:
        if not body.is_object or body.is_metal:
            continue
        if body.geometry.sample_material_indices(scan.receivers_mm).all():
            cause = "surrounds the antennas, and an inversion needs them in the background"
            raise InputError(body.name, cause, "Make its material the scene's background.")
        if np.abs(body.geometry.get_bounds() - domain.center_mm).max() <= domain.width_mm / 2:
            bodies.append(body)
    return bodies


def _find_antenna_voxels(empty: Linearisation) -> Mask:
    """Return the voxels that touch an antenna, where the field varies too much for its mean to give the Jacobian."""
    is_antenna, ports = np.zeros(np.prod(empty.grid_shape), bool), np.arange(empty.s.shape[-1])
    for view in range(len(empty.s)):
        fields = empty.compute_voxel_fields(view, 0)[0]
        powers = np.sum(np.abs(fields) ** 2, axis=1)
        errors = np.abs(empty.compute_rows(view, 0, ports, ports) - np.sum(fields**2, axis=1))
        is_antenna |= np.any(errors > _MAX_VOXEL_ERROR * (powers + 10 * np.median(powers.max(axis=0))), axis=0)
    return is_antenna


def _compute_weights(scattered: Complexes, direct_errors: Floats) -> Floats:
    """Return the inverse of each pair's expected error, scaled so that the weighted data has the norm 1.

    The error has three parts: the noise, which the violation of reciprocity measures; the mesh error of the scattered
    field; and `direct_errors`. Without weights, the reflections would outweigh every path through the body.
    """
    axes, powers = (1, 2, 3), np.abs(scattered) ** 2
    asymmetry = np.nansum(np.abs(scattered - scattered.mT) ** 2, axes, keepdims=True)
    noise_powers = asymmetry / 2 / np.isfinite(scattered).sum(axes, keepdims=True)
    mesh_powers = _SCATTERED_ERROR**2 * (powers + np.nanmedian(powers, axes, keepdims=True))
    weights = np.nan_to_num((noise_powers + mesh_powers + direct_errors**2 + 1e-30) ** -0.5)
    return np.asarray(weights / np.sqrt(np.nansum(weights**2 * powers, axes, keepdims=True) + 1e-30))
