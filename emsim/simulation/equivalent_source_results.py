"""Solves the bodies of a separated scene, and assembles its S-parameters, references and quality metrics."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from math import hypot

import numpy as np

from emsim.acceleration.equivalent_sources.body_solver import BodyResponses
from emsim.acceleration.equivalent_sources.delay_fit import interpolate_spectra
from emsim.acceleration.equivalent_sources.method import TARGET_ERRORS, BodySolution, CoupledSolver
from emsim.acceleration.equivalent_sources.scanner import Scanner, ViewSolution
from emsim.acceleration.equivalent_sources.wall import find_wall
from emsim.core.constants import MM, Complexes, Floats
from emsim.fdtd.model import fit_materials
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.scene.layout import Layout
from emsim.scene.network_quality import compute_network_quality
from emsim.scene.solution import ProgressCallback, Solution, scale_progress, stack_views
from emsim.simulation.expansion import ExpandedScene
from emsim.simulation.fdtd_driver import compute_background_key
from emsim.simulation.method_plan import SolveContext
from emsim.simulation.separation import SeparatedScene

_logger = logging.getLogger(__name__)

_MAX_ERROR_FACTOR = 4  # times the target of each error, above which their sum rejects the result
_ROUNDING_FLOOR = 2e-6  # of float32 fields, relative to the peak of a reaction or of an entry of S


def solve_separated_scene(
    expanded: ExpandedScene,
    scene: SeparatedScene,
    solver: CoupledSolver,
    context: SolveContext,
    progress: ProgressCallback,
) -> Solution | None:
    """Solve the body of `scene`. Return None if the error is too large.

    That decision, the illuminations and the run length follow from the background, and not from the inclusions.
    """
    calibration, scanner, body = expanded.scene.calibration, solver.scanner, scene.body
    has_inclusions, max_error = len(body.background_bodies) < len(body.bodies), _get_max_error(body)
    sample = background = pilot = None
    if has_inclusions and "twin" not in calibration and (outcome := solver.solve_without_background(body, progress)):
        sample, pilot = outcome
    if not sample or _estimate_error(scanner, sample.views, body) > max_error / 2:
        fraction = 0.5 if has_inclusions else 1
        background = context.background_cache.memoise(
            (
                "equivalent sources",
                compute_background_key(expanded),
                len(scanner.medium.wavenumbers),
                *(item.model.key for item in scanner.antennas),
            ),
            lambda: solver.solve_background(scale_progress(progress, 0, fraction)),
        )
        if not _estimate_error(scanner, background.views, body) <= max_error:
            return None
        pilot = background.responses
        if not has_inclusions:
            sample = background
        elif not sample:
            sample = solver.solve_sample(body, background, scale_progress(progress, 0.5, 0.5))
    assert pilot
    references = {"twin": background.views} if background else {}
    errors = sample.responses.errors
    if "empty" in calibration:
        references["empty"] = scanner.solve_empty_views()
        if (fixtures := body.remove_inclusions().remove_tissue()).bodies:
            empty = solver.solve_fixtures(fixtures, solver.wall and find_wall(fixtures, scene.antenna_bounds_mm))
            references["empty"], errors = empty.views, errors + empty.responses.errors
    quality = {
        "convergence": max(*errors, *(item.model.quality["convergence"] for item in scanner.antennas)),
        "cells": solver.body.grid.cell_count,
        "steps": sum(sample.responses.step_counts),
        "time_step_s": sample.step_s,
    }
    solution = _assemble_solution(expanded, scanner, sample.views, references, quality)
    if body.zones:
        # The sample and its twin take the same steps, so only the signal's own truncation error remains.
        signal = np.abs(solution.s - solution.references.get("twin", solution.s)).max()
        noise_floor = _ROUNDING_FLOOR * np.abs(solution.s).max() + quality["convergence"] * signal
        is_under_noise = has_inclusions and not _has_changed_reactions(sample, pilot)
        quality = {"noise_floor": float(noise_floor), "under_noise": is_under_noise, "audit_error": 0.0}
        return replace(
            solution, quality=solution.quality | quality | {"local_reach_m": np.inf, "local_spans_body": False}
        )
    return solution


def assemble_empty_solution(expanded: ExpandedScene, scanner: Scanner) -> Solution | None:
    """Return the solution of a scene that has only antennas, or None if its error is too large."""
    views = scanner.solve_empty_views()
    if not _estimate_error(scanner, views, expanded.layout) <= _get_max_error(expanded.layout):
        return None
    qualities = [item.model.quality for item in scanner.antennas]
    quality = {name: max(item[name] for item in qualities) for name in qualities[0]}
    return _assemble_solution(expanded, scanner, views, {"twin": views, "empty": views}, quality)


def _get_max_error(layout: Layout) -> float:
    return _MAX_ERROR_FACTOR * TARGET_ERRORS[layout.accuracy]


def _estimate_error(scanner: Scanner, views: Sequence[ViewSolution], layout: Layout) -> float:
    """Return the sum of the relative errors of the returning waves, of the antennas' C, and of the interpolation.

    If a fit omits the fraction τ of C, the omitted part has τ / √(1 - τ²) times the effect of the fitted part.
    """
    omitted_fraction = min(max(item.model.scattering_error for item in scanner.antennas), 0.95)
    scattering_error = (
        omitted_fraction / (1 - omitted_fraction**2) ** 0.5 * max(item.scattering_effect for item in views)
    )
    return_error = max(float(view.residuals.max()) ** 2 for view in views)
    interpolation_error = _interpolate_views(scanner, views, layout.frequencies_hz)[1]
    message = (
        "Errors of the equivalent sources: %.2g from returning waves, %.2g from scattering, %.2g from interpolation"
    )
    _logger.debug(message, return_error, scattering_error, interpolation_error)
    return float(return_error + scattering_error + interpolation_error)


def _estimate_antenna_mesh_error(scanner: Scanner, views: Sequence[ViewSolution]) -> float:
    """Return the relative error that the antennas' meshes cause. It rejects no result, since one mesh has more."""
    effect = max(view.scattering_effect for view in views)
    return max(hypot(item.model.mesh_error, item.model.scattering_mesh_error * effect) for item in scanner.antennas)


def _interpolate_views(
    scanner: Scanner, views: Sequence[ViewSolution], frequencies_hz: Floats
) -> tuple[Complexes, float]:
    """Return S as (view, frequency, receiver, transmitter), and the relative error of its interpolation."""
    changes = np.stack([view.s_change for view in views], axis=1)
    changes, error = interpolate_spectra(scanner.medium.frequencies_hz, changes, frequencies_hz)
    return changes.swapaxes(0, 1) + [scanner.get_isolated_s(view) for view in range(len(views))], error


def _has_changed_reactions(sample: BodySolution, background: BodyResponses) -> bool:
    """Return whether the inclusions change any port's reaction with the body by more than its rounding."""
    return any(
        np.abs(reactions[index][:, 0] - values[:, 0]).max() > _ROUNDING_FLOOR * np.abs(values[:, 0]).max()
        for reactions, background_reactions in zip(sample.responses.reactions, background.reactions, strict=False)
        for index, values in background_reactions.items()
    )


def _assemble_solution(
    expanded: ExpandedScene,
    scanner: Scanner,
    views: Sequence[ViewSolution],
    references: dict[str, list[ViewSolution]],
    run_quality: dict[str, float],
) -> Solution:
    layout = expanded.layout
    s, *reference_s = (
        _interpolate_views(scanner, item, layout.frequencies_hz)[0]
        for item in (views, *(references[name] for name in expanded.scene.calibration))
    )
    quality = {
        "converged": bool(run_quality["convergence"] <= ACCURACY_SETTINGS[layout.accuracy].convergence_tolerance),
        **run_quality,
        "subgrids": 0,
        "material_fit_error": float(fit_materials(layout).max_relative_errors.max()),
        "method_error": _estimate_error(scanner, views, layout) + _estimate_antenna_mesh_error(scanner, views),
    }
    solutions = [
        Solution(
            s[view],
            "port S-parameters",
            quality | compute_network_quality(s[view]),
            _describe_ports(view_layout, scanner, view),
            references={
                name: values[view] for name, values in zip(expanded.scene.calibration, reference_s, strict=True)
            },
        )
        for view, view_layout in enumerate(expanded.views)
    ]
    if len(solutions) == 1:
        return solutions[0]
    solution = stack_views(solutions)
    return replace(solution, quality=solution.quality | {"steps": run_quality["steps"]})


def _describe_ports(layout: Layout, scanner: Scanner, view: int) -> dict[str, Floats]:
    feeds = [[layout.ports[name] for name in feed] for feed in layout.feed_port_names]
    return {
        "port_position_m": np.array([np.mean([port.get_bounds() for port in feed], axis=(0, 1)) for feed in feeds])
        * MM,
        "port_axis": np.array([feed[0].get_direction() for feed in feeds]),
        "reference_impedance_ohm": np.concatenate(
            [scanner.antennas[n].model.impedances_ohm for n in scanner.views[view]]
        ),
    }
