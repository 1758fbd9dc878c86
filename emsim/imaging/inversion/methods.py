"""The inversion of one scan on a given domain, by each method."""

import logging
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.imaging.inversion.contrast_source import invert_contrast_sources
from emsim.imaging.inversion.cylinder_search import Cylinder, search_cylinders
from emsim.imaging.inversion.domain import Domain
from emsim.imaging.inversion.fits import BornProblem, Fit
from emsim.imaging.inversion.gauss_newton import HOP, REFINEMENT, SEARCH, GaussNewton, Iterate
from emsim.imaging.inversion.problem_2d import Problem2D
from emsim.imaging.inversion.problem_3d import Problem3D
from emsim.imaging.inversion.regularisers import Regulariser
from emsim.imaging.inversion.scans import Scan
from emsim.imaging.inversion.unknowns import Unknowns, build_unknowns
from emsim.scene.solution import ProgressCallback, scale_progress

_logger = logging.getLogger(__name__)

_EMPTY_IMAGE_RANK = 0.15
"""A cylinder that leaves a smaller relative residual is tried before the empty image."""
_MAX_ALTERNATIVE_RANK = 0.3
"""A cylinder that leaves a larger relative residual is tried only while no solution fits to the noise."""
_MIN_RESTART_GAIN = 0.2
"""A later initial image must lower the logarithmic cost by this much, so that it does not win by fitting errors."""
_MIN_RESTART_DISTANCE = 0.6
"""An initial image that is relatively closer to a solution would converge to it again."""
_CYLINDER_FREQUENCY_COUNT = 2
_MAX_HOP_RATIO = 1.4


@dataclass(frozen=True)
class Task:
    scan: Scan
    domain: Domain
    reference_hz: float
    """The frequency at which the result is given."""
    regulariser: str
    is_outline: bool
    """Whether the domain's support is the body's outline."""
    noise_fraction: float = 0
    """In 2D, the estimated relative noise at the lowest frequency."""
    thread_count: int | None = None


def solve_task(task: Task, method: str, report_progress: ProgressCallback) -> tuple[Complexes, float]:
    """Return ε - ε_background on the domain's grid at the reference frequency, and the result's relative residual."""
    scan, is_2d = task.scan, task.domain.support.ndim == 2
    problem = Problem2D(scan, task.domain) if is_2d else Problem3D(scan, task.domain, task.thread_count)
    domain = problem.domain
    # In 3D, one run gives all frequencies only if the maps have no relaxation.
    unknowns = build_unknowns(scan, task.reference_hz, problem.max_magnitude, has_relaxation=is_2d)
    frequency_count = len(scan.frequencies_hz)
    if not all(fit.misfit for fit in problem.background_fits):
        return np.zeros(domain.support.shape, complex), 0.0
    regulariser = Regulariser(task.regulariser, domain.support, task.is_outline)
    if method == "gauss-newton":
        iterate = _hop_frequencies(task, GaussNewton(problem, unknowns, regulariser), unknowns, report_progress)
    else:
        if method == "born":
            solver = GaussNewton(BornProblem(problem, scan.background), unknowns, regulariser)
            values = solver.minimise_cost(solver.background, frequency_count, SEARCH, report_progress).values
        else:
            values = invert_contrast_sources(scan, domain, problem.background_fits, unknowns, report_progress)
        # The full model gives the residual, so that it is comparable between the methods.
        iterate = Iterate(
            values, problem.fit_permittivity(unknowns.compute_permittivity(values), range(frequency_count))
        )
    return domain.scatter_values(unknowns.compute_reference_change(iterate.values)), iterate.compute_residual()


def _hop_frequencies(task: Task, solver: GaussNewton, unknowns: Unknowns, report_progress: ProgressCallback) -> Iterate:
    """Solve the lowest frequency, where the phases are the least ambiguous, and then add the others one by one."""
    frequency_count = len(task.scan.frequencies_hz)
    progress = [
        scale_progress(report_progress, index / (frequency_count + 1), 1 / (frequency_count + 1))
        for index in range(frequency_count + 1)
    ]
    if task.domain.support.ndim == 2:
        iterate = _search_initial_images(task, solver, unknowns)
        counts = _list_hop_counts(task.scan.frequencies_hz)
    else:  # a solve gives every frequency, so that one hop is the cheapest
        iterate = solver.minimise_cost(solver.background, 1, HOP, progress[0])
        counts = [frequency_count]
    for count in counts:
        iterate = solver.minimise_cost(iterate, count, HOP if count < frequency_count else SEARCH, progress[count - 1])
    return solver.minimise_cost(iterate, frequency_count, REFINEMENT, progress[-1])


def _list_hop_counts(frequencies_hz: Floats) -> list[int]:
    """Return the number of frequencies in use after each hop. A hop adds at least one."""
    counts = [1]
    while (count := counts[-1]) < len(frequencies_hz):
        counts.append(max(int(np.sum(frequencies_hz <= _MAX_HOP_RATIO * frequencies_hz[count - 1])), count + 1))
    return counts[1:]


def _search_initial_images(task: Task, solver: GaussNewton, unknowns: Unknowns) -> Iterate:
    """Return the best solution at the lowest frequency, from the empty image and from the best-fitting cylinders.

    From the empty image, a scatterer that delays the wave by over half a period ends in a local minimum.
    """
    cylinders = _find_cylinders(task, solver.background.fits[0], unknowns)
    _logger.debug("The best cylinders are %s", cylinders)
    # The rank of the best cylinder is the relative residual that it leaves beyond the noise.
    initials = [(_EMPTY_IMAGE_RANK, solver.background)]
    for index, cylinder in enumerate(cylinders):
        depths_mm = cylinder.radius_mm - np.linalg.norm(task.domain.points_mm - cylinder.center_mm, axis=1)
        coverage = np.clip(depths_mm / task.domain.voxel_mm + 0.5, task.is_outline, 1)
        excess = max(cylinder.relative_residual**2 - task.noise_fraction**2, 0) ** 0.5
        rank = max(excess, _MAX_ALTERNATIVE_RANK) if index else excess
        initials.append((rank, Iterate(unknowns.compute_values(cylinder.permittivity) * coverage, [])))
    best, best_cost, is_at_noise = solver.background, np.inf, False
    for rank, initial in sorted(initials, key=lambda item: item[0]):
        if is_at_noise and (rank >= _MAX_ALTERNATIVE_RANK or initial is solver.background):
            break
        if np.linalg.norm(initial.values - best.values) < _MIN_RESTART_DISTANCE * np.linalg.norm(best.values):
            continue
        iterate = solver.minimise_cost(initial, 1, SEARCH)
        cost = solver.compute_cost(iterate, 1)
        _logger.debug(
            "An initial image led to a relative residual of %.3g, cost %.3g", iterate.compute_residual(), cost
        )
        if cost < best_cost - _MIN_RESTART_GAIN:
            best, best_cost = iterate, cost
        is_at_noise = best.compute_residual() < 1.1 * task.noise_fraction + 0.01
    return best


def _find_cylinders(task: Task, fit: Fit, unknowns: Unknowns) -> list[Cylinder]:
    """Search about the centroid of the currents that back-propagation gives."""
    intensity = np.sum(np.abs(fit.back_propagate(fit.residual)) ** 2, axis=(0, 1, 2), dtype=float)
    weights = (intensity / np.sum(np.abs(fit.receiver_fields) ** 2, axis=(0, 1, 2), dtype=float)) ** 2
    weights = np.maximum(weights / weights.max() - 0.25, 0)
    scan = task.scan.select_frequencies(np.arange(len(task.scan.s))[:_CYLINDER_FREQUENCY_COUNT])
    max_permittivity = float((unknowns.upper - unknowns.lower)[0, 0] + 1)
    center_mm = weights @ task.domain.points_mm / weights.sum()
    return search_cylinders(scan, center_mm, task.domain.width_mm / 2, max_permittivity)
