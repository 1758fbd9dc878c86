"""The resistive sheet in the plane of a wave port, which drives, measures and absorbs the guide's modes.

The sheet has the conductance g on each edge, in siemens, which is the mode's current over its voltage at the centre of
the band. `solver/terminations.py` removes the mismatch at the other frequencies.

Voltages are scaled by √g and currents by 1/√g, so that the sheet is a set of matched resistors, one for each vector of
an orthonormal *basis*. The first vector is driven, and all are recorded.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emsim.core.constants import ETA_0, MM, Complexes, Floats
from emsim.fdtd.sources.ports import PortEdges
from emsim.fdtd.wave_ports.cross_section import CrossSection
from emsim.fdtd.wave_ports.mode_solver import Mode, ModeProblem, ModeSolver, compute_leapfrog_wavenumbers

_BASIS_TOLERANCE = 1e-4  # relative; the error of S is of the order of its square
_MIN_MODE_FRACTION = 0.1  # of another mode's norm, which must lie outside the basis so far to extend it
_MIN_FIELD_SHARE = 1e-3  # of the mean over the edges; the ratio i / v of a weaker edge is not used
_MAX_CONDUCTANCE_RATIO = 5


@dataclass(frozen=True, eq=False)
class ModeSpectrum:
    """A port's mode at a set of frequencies."""

    propagation_constants_per_m: Complexes
    impedances_ohm: Complexes
    voltages: Complexes
    """(frequency, basis vector), of a forward wave with Σ voltages·currents = 1."""
    currents: Complexes


@dataclass(frozen=True, eq=False)
class PortSheet:
    section: CrossSection
    port_edges: PortEdges
    """The sheet as a lumped port, whose voltage is the part along the first basis vector."""
    probes: list[PortEdges]
    """Each measures the sum of the first and of one further basis vector, so that its signal is never mere noise."""
    propagating_mode_count: int
    """At the highest frequency."""
    step_s: float
    interpolator: Any
    """Maps ln f to γ² / k², the mode's equivalent voltage, and its `voltages` and `currents` in the basis."""

    def compute_spectrum(self, frequencies_hz: Floats) -> ModeSpectrum:
        """Return the mode as the stepped scheme has it, in cells of the width Δ of the one in front of the port.

        The eigenvalue γ̃ is (2/Δ)·sinh(γΔ/2). The half cell at the port multiplies the mode's admittance by
        cosh(γΔ/2), and the mean of E over a time step divides it by cos(ωΔt/2).
        """
        wavenumbers = compute_leapfrog_wavenumbers(frequencies_hz, self.step_s)
        values, width_mm = self.interpolator(np.log(frequencies_hz)), self.section.get_cell_width_mm(1)
        indices = np.sqrt(-values[:, 0])  # γ̃ / jk
        voltages, currents = np.split(values[:, 2:], 2, axis=1)
        currents = -currents / (ETA_0 * indices[:, None])
        admittances = np.sum(voltages * currents, axis=1)
        half_steps = np.arcsinh(0.5j * wavenumbers * indices * width_mm)
        factors = np.cosh(half_steps) / np.cos(np.pi * frequencies_hz * self.step_s)
        norms = np.sqrt(admittances * factors)[:, None]
        return ModeSpectrum(
            2 * half_steps / (width_mm * MM),
            values[:, 1] ** 2 / admittances,
            voltages / norms,
            currents * factors[:, None] / norms,
        )


def choose_mode_frequencies(band_hz: Floats) -> Floats:
    """Return the Chebyshev-Lobatto points in ln f at which the mode is solved. Their count is odd."""
    low, high = np.log(band_hz[[0, -1]])
    angles = np.linspace(0, np.pi, 1 if high - low < 1e-6 else 5 + 2 * round(high - low))
    return np.asarray(np.exp(low + (high - low) * (1 - np.cos(angles)) / 2))


def build_sheet(section: CrossSection, solver: ModeSolver, band_hz: Floats, step_s: float) -> PortSheet:
    from scipy.interpolate import BarycentricInterpolator  # slow to import

    frequencies_hz = choose_mode_frequencies(band_hz)
    problems, modes = solver.solve_port_mode(frequencies_hz)
    centre_problem, centre_mode = problems[len(modes) // 2], modes[len(modes) // 2]
    signal_signs = _choose_signal_conductor(section, centre_mode)
    profile = centre_mode.voltages.real * _choose_polarity(section, centre_mode, signal_signs)
    root_conductances = np.sqrt(_compute_conductances(centre_problem, centre_mode))

    driven_vector = _normalise_columns(root_conductances * profile)
    scales = [1 / (driven_vector @ (root_conductances * mode.voltages)) for mode in modes]
    modes = [Mode(m.eigenvalue, m.voltages * s, m.currents * s) for m, s in zip(modes, scales, strict=True)]
    voltages = np.array([mode.voltages * root_conductances for mode in modes])
    currents = np.array([mode.currents / root_conductances for mode in modes])
    mode_basis = _extend_basis(driven_vector[:, None], np.concatenate([voltages, currents]).T, _BASIS_TOLERANCE)
    eigenvalues, other_voltages = solver.find_leading_modes(problems[-1], modes[-1])
    basis = _extend_basis(mode_basis, root_conductances[:, None] * other_voltages, _MIN_MODE_FRACTION)
    scalars = [
        (mode.eigenvalue / problem.wavenumber**2, _compute_equivalent_voltage(problem, mode, signal_signs))
        for problem, mode in zip(problems, modes, strict=True)
    ]
    samples = np.hstack([scalars, voltages @ basis, currents @ basis])
    interpolator = (
        BarycentricInterpolator(np.log(frequencies_hz), samples, rng=0)
        if len(samples) > 1
        else lambda points: samples.repeat(len(points), axis=0)
    )

    # With Σ g·v² = 1 for the driven vector, the square of the equivalent voltage is the mode's impedance.
    impedance_ohm = float(abs(scalars[len(modes) // 2][1]) ** 2)
    lengths_mm, areas_mm2 = section.grid.get_edge_sizes(section.edges)
    weights = np.sqrt(impedance_ohm) * root_conductances * lengths_mm * MM
    port_edges = PortEdges(
        section.edges,
        weights * driven_vector,
        lengths_mm * areas_mm2 * MM**3,
        root_conductances**2 * lengths_mm / (areas_mm2 * MM),
        impedance_ohm,
    )
    probes = [replace(port_edges, voltage_weights=weights * (driven_vector + vector)) for vector in basis.T[1:]]
    propagating_count = int(np.count_nonzero(eigenvalues.real < 0))
    return PortSheet(section, port_edges, probes, propagating_count, step_s, interpolator)


def _compute_conductances(problem: ModeProblem, mode: Mode) -> Floats:
    """Return g = i / v of each edge in siemens, scaled so that the sheet has the magnitude of the mode's admittance.

    Where v is near zero, g tends to the value of a uniform sheet. It is also kept within a factor of that value.
    """
    product = mode.voltages @ mode.currents
    admittance = abs(product * problem.wavenumber / (ETA_0 * np.sqrt(mode.eigenvalue)))
    squared_voltages = np.abs(mode.voltages) ** 2
    field_shares = problem.field_weights * squared_voltages / (problem.field_weights @ squared_voltages)
    power_shares, floor = (mode.voltages * mode.currents / product).real, _MIN_FIELD_SHARE / len(field_shares)
    ratios = np.clip(
        (power_shares + floor) / (field_shares + floor), 1 / _MAX_CONDUCTANCE_RATIO, _MAX_CONDUCTANCE_RATIO
    )
    conductances = problem.field_weights * ratios
    return np.asarray(conductances * admittance / (conductances @ squared_voltages))


def _choose_signal_conductor(section: CrossSection, mode: Mode) -> Floats | None:
    """Return the `conductor_signs` of the smallest conductor among those that carry nearly the largest current."""
    magnitudes = np.abs(section.conductor_signs @ mode.currents)
    # A waveguide mode of a coaxial line has no net current. Such a mode has a wave impedance, as in a hollow guide.
    if (
        not len(magnitudes)
        or magnitudes.max() < 0.1 * np.abs(section.conductor_signs * mode.currents).sum(axis=1).max()
    ):
        return None
    return np.asarray(section.conductor_signs[np.argmax(magnitudes > 0.75 * magnitudes.max())])


def _choose_polarity(section: CrossSection, mode: Mode, signal_signs: Floats | None) -> float:
    """Return the sign that makes the signal conductor positive, or else the larger component of the mean E."""
    if signal_signs is not None:
        return float(np.sign((signal_signs @ mode.currents / (mode.voltages @ mode.currents)).real))
    mean_fields = np.bincount(section.edges[:, 0], mode.voltages.real * section.edge_sizes_mm[1], 3)
    return float(np.copysign(1, mean_fields[np.abs(mean_fields).argmax()]))


def _compute_equivalent_voltage(problem: ModeProblem, mode: Mode, signal_signs: Floats | None) -> complex:
    """Return U, with which the mode's impedance is Z = U² / Σ v·i.

    For a line with the current I on its signal conductor, U = Σ v·i / I gives the power-current impedance. Otherwise
    U² = ∫ E·E dA gives the wave impedance.
    """
    if signal_signs is None:
        return complex(np.sqrt(problem.field_weights @ mode.voltages**2))
    return complex(mode.voltages @ mode.currents / (signal_signs @ mode.currents))


def _normalise_columns(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors, axis=0)


def _extend_basis(basis: Floats, vectors: Complexes, tolerance: float) -> Floats:
    """Append real orthonormal columns to `basis`, until it spans the normalised `vectors` to within `tolerance`."""
    vectors = _normalise_columns(vectors)
    residuals = np.hstack([vectors.real, vectors.imag])
    directions, singular_values, _ = np.linalg.svd(residuals - basis @ (basis.T @ residuals), full_matrices=False)
    return np.hstack([basis, directions[:, singular_values > tolerance]])
