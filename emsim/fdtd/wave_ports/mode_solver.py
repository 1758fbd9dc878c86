"""The modes of a cross-section, on the mesh and with the coefficients of the time-stepped scheme.

With the longitudinal fields eliminated, the Yee scheme is a multiconductor transmission line. Its voltages v are E
times the length of each transverse edge, and its currents i are the transverse H times the width across that edge:

    -dv/dz = (jk·N⁻¹ + G·M⁻¹·Gᵀ / jk)·η0·i        -η0·di/dz = (jk·P⁻¹ + Cᵀ·L·C / jk)·v

G is the gradient from nodes to edges, and C the curl from edges to faces. P is the inverse permittivity of the
transverse edges with the couplings of oblique interfaces, M the permittivity of the longitudinal edges, and N and L the
inverse permeability of the transverse and longitudinal H, each with its metric. k = (2 / cΔt)·sin(ωΔt / 2) is in
rad/mm. Since C·G = 0, a mode exp(-γz) with the charges q = P⁻¹·v solves

    (N⁻¹·K + G·M⁻¹·Gᵀ)·q = γ²·P·q      K = Cᵀ·L·C·P - k²      η0·i = K·q / (jk·γ)

docs/theory/3d-wave-ports.md has the derivation.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emsim.core.constants import GHZ, LIGHT_SPEED, MM, Complexes, Floats, Integers
from emsim.core.errors import InputError
from emsim.fdtd.conductors.factors import (
    CIRCULATION_SIGNS,
    find_rows,
    get_face_areas,
    get_face_edges,
    get_face_reluctances,
)
from emsim.fdtd.conductors.loss.impedance import MU_0
from emsim.fdtd.dielectrics.dispersion_correction import compute_time_step_correction
from emsim.fdtd.dielectrics.node_couplings import WEIGHT_COUNT
from emsim.fdtd.grid import get_edge_nodes
from emsim.fdtd.wave_ports.cross_section import REFERENCE_LAYER, CrossSection, build_incidence_matrix
from emsim.fdtd.wave_ports.extension import GuideMedia
from emsim.materials.debye_fit import build_debye_basis

_CANDIDATE_COUNT = 4  # the modes among which the port's mode is chosen
_MONITORED_MODE_COUNT = 8  # in a rectangular guide of aspect ratio 2, they include TE30 and TM21
_DEGENERACY_TOLERANCE = 5e-3  # of k²·ε; a mesh splits the two TE11 modes of a circular guide by less
_RESIDUAL_TOLERANCE = 1e-6  # of k²·ε, which is the precision of the stored coefficients


def compute_leapfrog_wavenumbers(frequencies_hz: Floats, step_s: float) -> Floats:
    """Return k = (2 / cΔt)·sin(ωΔt / 2), in rad/mm."""
    return np.asarray(2 * MM * np.sin(np.pi * frequencies_hz * step_s) / (LIGHT_SPEED * step_s))


class Mode(NamedTuple):
    eigenvalue: complex
    """γ², in 1/mm²."""
    voltages: Complexes
    currents: Complexes
    """K·q / k², which unlike i is a smooth function of frequency at the cut-off."""


@dataclass(frozen=True, eq=False)
class ModeProblem:
    """The sparse matrices of the module's eigenproblem at one frequency."""

    frequency_hz: float
    wavenumber: float
    operator: Any
    elastance: Any
    """P"""
    current_operator: Any
    """K"""
    permittivities: Complexes
    """Those of the transverse edges."""
    field_weights: Floats
    """The static value of N, with which Σ N·|v|² is the integral of |E|² over the cross-section."""

    @property
    def eigenvalue_scale(self) -> float:
        """k²·max |ε|, which bounds -γ²."""
        return self.wavenumber**2 * float(np.abs(self.permittivities).max())

    def find_modes(self, count: int, initial_charges: Complexes) -> tuple[Complexes, Complexes]:
        """Return γ² and the charges (edge, mode) of the `count` fastest-varying modes, in descending order of β."""
        from scipy.sparse.linalg import LinearOperator, eigs, splu  # slow to import

        shift, edge_count = -1.05 * self.eigenvalue_scale, len(initial_charges)
        factors = splu((self.operator - shift * self.elastance).tocsc(), permc_spec="MMD_AT_PLUS_A")
        dtype = self.operator.dtype
        inverse = LinearOperator(self.operator.shape, lambda q: factors.solve(self.elastance @ q), dtype=dtype)
        # The noise gives the start vector a part in the modes of every symmetry.
        noise = 1e-3 * np.abs(initial_charges).mean() * np.random.default_rng(0).standard_normal(edge_count)
        values, charges = eigs(inverse, min(count, edge_count - 2), v0=initial_charges.real + noise, tol=1e-10)
        order = (1 / values).real.argsort()
        return shift + 1 / values[order], charges[:, order]

    def evaluate_mode(self, charges: Complexes) -> tuple[Mode, float]:
        """Return the mode with these `charges`, and its residual relative to `eigenvalue_scale`."""
        voltages, product = self.elastance @ charges, self.operator @ charges
        weighted_voltages = self.field_weights * voltages
        norm = np.vdot(weighted_voltages, voltages).real
        eigenvalue = np.vdot(weighted_voltages, product) / norm
        residual = np.sqrt(self.field_weights @ np.abs(product - eigenvalue * voltages) ** 2 / norm)
        mode = Mode(complex(eigenvalue), voltages, self.current_operator @ charges / self.wavenumber**2)
        return mode, float(residual / self.eigenvalue_scale)

    def project_field(
        self, eigenvalues: Complexes, charges: Complexes, index: int, target_voltages: Complexes
    ) -> Complexes:
        """Return the charges of the combination, of mode `index` and its degenerate modes, nearest to the target."""
        is_degenerate = np.abs(eigenvalues - eigenvalues[index]) < _DEGENERACY_TOLERANCE * self.eigenvalue_scale
        if np.count_nonzero(is_degenerate) == 1:
            return charges[:, index]
        weights, charges = np.sqrt(self.field_weights), charges[:, is_degenerate]
        voltages = weights[:, None] * (self.elastance @ charges)
        return np.asarray(charges @ np.linalg.lstsq(voltages, weights * target_voltages, 1e-6)[0])

    def compute_overlaps(self, charges: Complexes, target_voltages: Complexes) -> Floats:
        """Return the magnitude of the inner product of the target with each mode, normalised to unit length."""
        voltages = self.elastance @ charges
        norms = np.sqrt(self.field_weights @ np.abs(voltages) ** 2)
        return np.asarray(np.abs((self.field_weights * target_voltages.conj()) @ voltages) / norms)


class ModeSolver:
    """Solves the modes of `section` in its reference layer. Metal that the field penetrates counts as opaque."""

    def __init__(
        self, section: CrossSection, guide: GuideMedia, relaxation_times_s: Floats, band_hz: Floats, step_s: float
    ) -> None:
        self._section, self._guide, self._relaxation_times_s, self._step_s = section, guide, relaxation_times_s, step_s
        self._permittivity_scale = compute_time_step_correction(band_hz, step_s)
        grid, edges, edge_count = section.grid, section.edges, len(section.edges)
        self._edges = section.shift_to_plane(edges, REFERENCE_LAYER)
        face_edge_indices = find_rows(edges, get_face_edges(section.faces), grid)
        self._curl = build_incidence_matrix(face_edge_indices, CIRCULATION_SIGNS[:, None], edge_count)
        end_indices = find_rows(section.nodes, get_edge_nodes(edges), grid)
        self._gradient = build_incidence_matrix(end_indices, np.array([[-1], [1]]), len(section.nodes))
        couplings = guide.media.couplings
        edge_indices = find_rows(self._edges, couplings.get_edges(), grid).reshape(-1, WEIGHT_COUNT)
        is_in_plane = (edge_indices >= 0).any(axis=1)
        self._couplings = couplings.select_nodes(is_in_plane)
        weights = (
            self._couplings.weights.reshape(-1, WEIGHT_COUNT) / section.edge_sizes_mm[1][edge_indices[is_in_plane]]
        )
        self._coupling_weights = build_incidence_matrix(edge_indices[is_in_plane].T, weights.T, edge_count)

    def _compute_node_areas_mm2(self, nodes: Integers) -> Floats:
        dual_sizes_mm = self._section.grid.get_dual_sizes(nodes)
        return np.asarray(np.delete(dual_sizes_mm, self._section.port.normal_axis, 1).prod(axis=1))

    def build_problem(self, frequency_hz: float) -> ModeProblem:
        from scipy.sparse import diags_array  # slow to import

        section, guide, grid = self._section, self._guide, self._section.grid
        loss, (lengths_mm, widths_mm) = guide.conductor_loss, section.edge_sizes_mm
        # The trapezoidal rule gives a medium its permittivity at this frequency.
        warped_hz = np.tan(np.pi * frequency_hz * self._step_s) / (np.pi * self._step_s)
        basis = self._permittivity_scale * build_debye_basis(np.array([warped_hz]), self._relaxation_times_s)[0]
        impedances_ohm = np.append(loss.surface.compute_impedances(warped_hz), 0)

        def compute_permittivities(edges: Integers) -> Complexes:
            return np.asarray(
                guide.media.get_terms(*edges.T) @ basis * guide.electric_corrections.get_values(edges, grid)
            )

        def compute_inverse_permeabilities(faces: Integers) -> Complexes:
            factors = loss.magnetic_corrections.get_values(faces, grid)
            reluctances = get_face_reluctances(faces, grid) / (2j * np.pi * warped_hz * MU_0 * MM)
            face_impedances_ohm = impedances_ohm[find_rows(loss.surface.faces, faces, grid)]
            return np.asarray(factors / (1 + factors * reluctances * face_impedances_ohm))

        def build_diagonal(values: Complexes) -> Any:
            return diags_array(values if values.imag.any() else values.real, format="csr")

        node_areas_mm2 = self._compute_node_areas_mm2(self._couplings.nodes)
        elastance = build_diagonal(lengths_mm / widths_mm / compute_permittivities(self._edges)) + (
            self._coupling_weights.T
            @ build_diagonal(node_areas_mm2 / (self._couplings.terms @ basis))
            @ self._coupling_weights
        )
        normal_faces = section.shift_to_plane(section.faces, REFERENCE_LAYER)
        longitudinal_faces = section.list_longitudinal_faces(REFERENCE_LAYER)
        reluctances = build_diagonal(compute_inverse_permeabilities(normal_faces) / get_face_areas(normal_faces, grid))
        wavenumber = float(compute_leapfrog_wavenumbers(np.array(frequency_hz), self._step_s))
        current_operator = self._curl.T @ reluctances @ self._curl @ elastance - build_diagonal(
            np.full(len(lengths_mm), wavenumber**2 + 0j)
        )
        inductances = build_diagonal(lengths_mm / widths_mm / compute_inverse_permeabilities(longitudinal_faces))
        capacitances = self._compute_node_areas_mm2(section.nodes) * compute_permittivities(
            section.list_longitudinal_edges(section.nodes, REFERENCE_LAYER)
        )
        return ModeProblem(
            frequency_hz,
            wavenumber,
            inductances @ current_operator + self._gradient @ build_diagonal(1 / capacitances) @ self._gradient.T,
            elastance,
            current_operator,
            guide.media.get_terms(*self._edges.T) @ basis,
            widths_mm / lengths_mm * loss.magnetic_corrections.get_values(longitudinal_faces, grid),
        )

    def solve_port_mode(self, frequencies_hz: Floats) -> tuple[list[ModeProblem], list[Mode]]:
        """Choose the port's mode at the first of the ascending `frequencies_hz`, and follow it to the others."""
        problems = [self.build_problem(frequency_hz) for frequency_hz in frequencies_hz]
        charges = self._choose_mode(problems[0])
        modes = [problems[0].evaluate_mode(charges)[0]]
        self._require_guided_mode(problems[0], modes[0], charges)
        for problem in problems[1:]:
            mode, residual = problem.evaluate_mode(charges)
            if residual > _RESIDUAL_TOLERANCE:  # the profile changes with frequency, as in an inhomogeneous guide
                eigenvalues, candidates = problem.find_modes(_CANDIDATE_COUNT, charges)
                index = int(problem.compute_overlaps(candidates, modes[-1].voltages).argmax())
                charges = _remove_phase(problem.project_field(eigenvalues, candidates, index, modes[-1].voltages))
                mode = problem.evaluate_mode(charges)[0]
            modes.append(mode)
        return problems, modes

    def _choose_mode(self, problem: ModeProblem) -> Complexes:
        """Return the charges of the mode of largest mean E along `polarisation`, or else of the fundamental mode.

        A line with several conductors has a quasi-TEM mode for each but the ground. Of those, this is the one that is
        nearest to a voltage on the first conductor alone.
        """
        section, port = self._section, self._section.port
        target_voltages = section.edge_sizes_mm[0] * (section.edges[:, 0] == port.polarisation_axis) + 0j
        option_count = _CANDIDATE_COUNT if port.polarisation else max(len(section.conductor_signs), 1)
        if len(section.conductor_signs) and not port.polarisation:
            target_voltages = section.conductor_signs[0] + 0j
        eigenvalues, candidates = problem.find_modes(_CANDIDATE_COUNT, target_voltages / problem.elastance.diagonal())
        index = int(problem.compute_overlaps(candidates[:, :option_count], target_voltages).argmax())
        return _remove_phase(problem.project_field(eigenvalues, candidates, index, target_voltages))

    def _require_guided_mode(self, problem: ModeProblem, mode: Mode, charges: Complexes) -> None:
        section, squared_phase_constant = self._section, -mode.eigenvalue.real
        is_bound = squared_phase_constant > problem.wavenumber**2 * problem.permittivities.real.min()
        if not (section.is_closed or len(section.conductor_signs) or is_bound):
            cause = "has no guided mode: its rectangle neither ends on metal all round, nor contains two conductors"
            remedy = "Make it cover the whole cross-section, and check that `direction` points into the guide."
            raise InputError(section.name, cause, remedy)
        if squared_phase_constant <= 0:
            # β² = k²·ε - kc², where ε is the mean permittivity that the mode's field sees.
            permittivity = np.vdot(mode.voltages, charges).real / (problem.field_weights @ np.abs(mode.voltages) ** 2)
            ratio = np.sqrt(1 - squared_phase_constant / (problem.wavenumber**2 * permittivity))
            cause = (
                f"has a cut-off frequency of {problem.frequency_hz * ratio / GHZ:.3g} GHz, "
                f"but the band starts at {problem.frequency_hz / GHZ:.4g} GHz"
            )
            raise InputError(section.name, cause, "Raise the lowest frequency above the cut-off, or widen the guide.")

    def find_leading_modes(self, problem: ModeProblem, mode: Mode) -> tuple[Complexes, Complexes]:
        """Return γ² and the voltages (edge, mode) of the first modes, which normally include `mode`."""
        noise = np.random.default_rng(1).standard_normal(len(mode.voltages))
        eigenvalues, charges = problem.find_modes(_MONITORED_MODE_COUNT, noise / problem.elastance.diagonal())
        return eigenvalues, problem.elastance @ charges


def _remove_phase(values: Complexes) -> Complexes:
    """Return `values` times the phase factor that maximises their real part."""
    return np.asarray(values * np.exp(-0.5j * np.angle(values @ values)))
