"""The generalised scattering matrix of one antenna, over a few modes of its equivalent currents.

With the incident waves a (√W) at its ports and an incident field E, the antenna carries the dipole moments Q x, and
its ports emit the waves b:

    x = t a + C e        b = S a - tᵀ e / 4        e = Qᵀ E

The columns of Q (A·m) are the modes. They span the ports' currents and the antenna's responses to random illuminations,
to which C is fitted. The second equation is Lorentz reciprocity.
"""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from emsim.acceleration.equivalent_sources.antenna_meshes import AntennaMesh, PortSolution
from emsim.acceleration.equivalent_sources.dipoles import MU_0, Medium
from emsim.acceleration.equivalent_sources.interpolation import ClusterInterpolator
from emsim.acceleration.equivalent_sources.skeleton import select_skeleton
from emsim.acceleration.equivalent_sources.stiffness import compute_edge_midpoints_mm
from emsim.acceleration.persistent_cache import Arrays, run_cached_jobs
from emsim.core.constants import MM, Complexes, Floats
from emsim.core.files import compute_content_hash
from emsim.fdtd.solver.checkpoints import compute_digest
from emsim.scene.solution import ProgressCallback, scale_progress

_logger = logging.getLogger(__name__)

ILLUMINATION_COUNTS = (4, 8, 16, 32, 64)
_TEST_FRACTION = 0.25  # of the illuminations, which a trial fit omits and then predicts
_MAX_RANK_FRACTION = 0.7  # of the fitted illuminations, so that the least-squares problem is overdetermined
_ERROR_RATIO_LIMIT = 1.15  # the lowest rank is taken whose error is within this factor of the least
_SCATTERED_MODE_WEIGHT = 0.1  # in the skeleton, of the strongest scattered mode against a port's
_MAX_SUFFICIENT_ERROR = 0.3  # a higher rank is used if it lowers an error above this


@dataclass(frozen=True, eq=False)
class AntennaModel:
    """The arrays of the module's docstring. All but `s` have the frequencies of a `Medium` as their first axis."""

    key: str
    nodes_mm: Floats
    modes: Complexes
    port_modes: Complexes
    scattering: Complexes
    scattering_error: float
    """The relative error with which a trial fit of C predicted the illuminations that it had not seen."""
    scattering_mesh_error: float
    """The estimated relative error of C that is due to the mesh of the illuminations."""
    mesh_error: float
    """As in `PortSolution`."""
    s: Complexes
    """The isolated antenna's S, at the scene's frequencies."""
    impedances_ohm: Floats
    quality: dict[str, float]
    """The metrics of the ports' runs."""

    @property
    def nbytes(self) -> int:
        return self.modes.nbytes + self.scattering.nbytes


@dataclass(frozen=True, eq=False)
class AntennaCharacteriser:
    """Builds the model of one antenna, which holds at `min_distance_mm` or more from its box. Each fit is cached."""

    mesh: AntennaMesh
    """The mesh of the illuminations."""
    scattering_mesh_error: float
    ports: PortSolution
    medium: Medium
    min_distance_mm: float

    def build_model(self, tolerance: float, progress: ProgressCallback) -> AntennaModel:
        """Return the model with the fewest illuminations whose `scattering_error` is within `tolerance`, if any.

        The tolerance is that of a resonant antenna, and grows for a weaker scatterer. An infinite `tolerance`
        gives C = 0, from no illuminations.
        """
        names = "antenna_model", "dipoles", "skeleton"
        inputs = [self.mesh.key, self.ports.key, self.medium.frequencies_hz, self.min_distance_mm, tolerance]
        inputs += [compute_content_hash(Path(__file__).with_stem(name)) for name in names]
        for level, count in enumerate(ILLUMINATION_COUNTS if np.isfinite(tolerance) else (0,)):
            key = compute_digest([*inputs, count])
            report_progress = scale_progress(progress, 1 - 0.5**level, 0.5 ** (level + 1))
            job = partial(self._fit_model, count, tolerance, report_progress)
            arrays = run_cached_jobs({key: job}, partial(report_progress, 0))[0]
            if arrays["scattering_error"] * arrays["strength"] <= tolerance:
                break
        return AntennaModel(
            key,
            arrays["nodes_mm"],
            arrays["modes"],
            arrays["port_modes"],
            arrays["scattering"],
            float(arrays["scattering_error"]),
            self.scattering_mesh_error,
            self.ports.mesh_error,
            self.ports.s,
            np.array([port.impedance_ohm for port in self.mesh.runner.model.ports], float),
            self.ports.quality,
        )

    def _fit_model(self, illumination_count: int, tolerance: float, progress: ProgressCallback) -> Arrays:
        runner, medium, port_moments = self.mesh.runner, self.medium, self.ports.moments
        port_count = port_moments.shape[2]
        _logger.debug("Fitting an antenna's model to %d illuminations", illumination_count)
        if not illumination_count:
            identity = np.tile(np.eye(port_count), (len(port_moments), 1, 1))
            arrays = {
                "nodes_mm": runner.box.get_nodes_mm(),
                "modes": port_moments,
                "port_modes": identity,
                "scattering": 0 * identity,
            }
            return arrays | {"scattering_error": np.array(1.0), "strength": np.array(0.0)}
        responses = self.mesh.compute_moments(self.mesh.solve_illuminations(illumination_count, progress), medium)
        edges, nodes_mm = runner.sheet_edges, runner.box.get_nodes_mm()
        points_mm = compute_edge_midpoints_mm(runner.model.grid, edges)
        interpolator = ClusterInterpolator(points_mm, edges[:, 0], nodes_mm, np.abs(medium.wavenumbers).max() * MM)
        sheet_moments = np.column_stack([runner.compute_sheet_moments(index) for index in range(illumination_count)])
        incident = medium.radiate_to_nodes(
            interpolator.samples, nodes_mm, interpolator.anterpolate_values(sheet_moments)
        )
        moments, samples = np.concatenate([port_moments, responses], axis=2), self.mesh.metric_samples
        radiated = medium.radiate_moments(samples, nodes_mm, moments)
        fit = _ScatteringFit(np.linalg.qr(radiated.astype(complex), "r"), moments.mT @ incident)
        # A resonant dipole has the moment 6π E / (ωμ0 k), the largest that a small antenna can have.
        resonant_moments = (
            incident * (3 / (MU_0 * medium.frequencies_hz * abs(medium.wavenumbers) * len(nodes_mm)))[:, None, None]
        )
        resonant_norms = np.linalg.matrix_norm(medium.radiate_moments(samples, nodes_mm, resonant_moments))
        strength = np.clip(3 * (np.linalg.matrix_norm(radiated[..., port_count:]) / resonant_norms).max(), 1e-6, 1)
        rank, error = fit.choose_rank(tolerance / strength)
        mixing, scattering = fit.fit_scattering(illumination_count, rank)
        port_modes = np.eye(port_count + rank, port_count) / np.diagonal(mixing, 0, 1, 2)[:, None, :port_count]
        strengths = np.linalg.norm(scattering, axis=(0, 2))
        mode_weights = _SCATTERED_MODE_WEIGHT * strengths / strengths.max() + 1e-3
        mode_weights[:port_count] = 1
        nodes_mm, modes = select_skeleton(medium, nodes_mm, moments @ mixing, mode_weights, self.min_distance_mm)
        return {
            "nodes_mm": nodes_mm,
            "modes": modes.astype(np.complex64),
            "port_modes": port_modes,
            "scattering": scattering,
            "scattering_error": np.array(error),
            "strength": np.array(strength),
        }


@dataclass(frozen=True, eq=False)
class _ScatteringFit:
    """Fits C. The currents are those of the ports, followed by the responses to the illuminations."""

    coordinates: Complexes
    """The currents in an orthonormal basis of their radiated fields: (frequency, basis vector, current)."""
    reactions: Complexes
    """The reaction of each current with each illumination's incident field: (frequency, current, illumination)."""

    @property
    def _port_count(self) -> int:
        return int(self.reactions.shape[1] - self.reactions.shape[2])

    def fit_scattering(self, illumination_count: int, rank: int) -> tuple[Complexes, Complexes]:
        """Return the modes as combinations of the currents, and C, from the first `illumination_count` illuminations.

        The modes are the ports' currents, and the `rank` principal components of the responses that are orthogonal to
        those. All are normalised.
        """
        port_count, coordinates = self._port_count, self.coordinates
        columns = slice(port_count, port_count + illumination_count)
        ports, responses = coordinates[..., :port_count], coordinates[..., columns]
        port_parts = np.linalg.pinv(ports) @ responses
        _, singular_values, right = np.linalg.svd(responses - ports @ port_parts, full_matrices=False)
        components = right[:, :rank].conj().mT / singular_values[:, None, :rank].clip(1e-300)
        mixing = np.zeros((len(coordinates), coordinates.shape[2], port_count + rank), complex)
        mixing[:, :port_count, :port_count] = np.eye(port_count) / np.linalg.norm(ports, axis=1, keepdims=True)
        mixing[:, :port_count, port_count:], mixing[:, columns, port_count:] = -port_parts @ components, components
        incoming = mixing.mT @ self.reactions[..., :illumination_count]
        scattering = np.linalg.pinv(coordinates @ mixing) @ responses @ np.linalg.pinv(incoming, rtol=1e-3)
        return mixing, (scattering + scattering.mT) / 2

    def choose_rank(self, tolerance: float) -> tuple[int, float]:
        """Return the lowest rank that predicts unseen illuminations to `tolerance`, or nearly best, and its error."""
        fitted_count = int((1 - _TEST_FRACTION) * self.reactions.shape[2])
        expected, errors = self.coordinates[..., self._port_count + fitted_count :], {}
        max_rank = max(int(_MAX_RANK_FRACTION * fitted_count) - self._port_count, 0)
        for rank in np.unique(np.linspace(0, max_rank, 8).astype(int)).tolist():
            mixing, scattering = self.fit_scattering(fitted_count, rank)
            predicted = self.coordinates @ mixing @ scattering @ mixing.mT @ self.reactions[..., fitted_count:]
            ratios = np.linalg.matrix_norm(predicted - expected) / np.linalg.matrix_norm(expected).clip(1e-300)
            errors[rank] = float(np.sqrt(np.mean(ratios**2)))
        max_error = max(_ERROR_RATIO_LIMIT * min(errors.values()), min(tolerance, _MAX_SUFFICIENT_ERROR))
        return next(item for item in errors.items() if not item[1] > max_error)
