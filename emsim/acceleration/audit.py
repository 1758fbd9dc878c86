"""Selects the samples that are checked against full solves, and the subdomain padding that their errors require."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from emsim.acceleration.perturbation import SubdomainPadding, estimate_cost_fraction
from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats
from emsim.core.errors import EmsimError
from emsim.fdtd.grid import Grid
from emsim.geometry.base import has_overlap, merge_bounds
from emsim.geometry.solids import compute_uniform_directions
from emsim.scene.layout import Layout

_PADDING_WAVELENGTHS = (0.1, 0.25, 0.6)  # fractions of the longest wavelength in the tissue, at mid-band
MAX_SIGNAL_ERROR = 0.05
"""The largest relative error of an inclusion's change of S that the audit of any method accepts."""
_TARGET_ERROR = 0.03  # under that bound, as a margin for samples that are harder than the audited ones
_ERROR_RATIO_LIMIT = 1.2  # a padding is acceptable if its error is within this factor of the smallest error
_MAX_AUDIT_COUNT = 3
_MAX_COST_FRACTION = 0.4  # max. cost of a subdomain that spans the body, as a fraction of a full solve


def choose_audit_count(view_count: int, port_count: int) -> int:
    return min(max(view_count * port_count // 3, 1), _MAX_AUDIT_COUNT)


def list_paddings(background: Layout) -> list[SubdomainPadding]:
    """Return the candidate paddings, in increasing order of cost."""
    centre_hz = float(background.frequencies_hz[[0, -1]].mean())
    permittivities = np.abs(background.compute_permittivities(centre_hz))
    is_host = background.may_be_tissue.copy()
    is_host[0] &= not background.dielectric_body_indices or any(
        zone.includes_background and not zone.is_object for zone in background.zones
    )
    min_permittivity = permittivities[is_host].min(initial=permittivities.max())
    paddings = [
        SubdomainPadding(float(fraction * LIGHT_SPEED / centre_hz / MM / np.sqrt(min_permittivity)))
        for fraction in _PADDING_WAVELENGTHS
    ]
    return paddings + [SubdomainPadding(paddings[-1].distance_mm, spans_body=True)] * bool(
        background.list_possible_tissue_bodies()
    )


def can_change_metal(background: Layout) -> bool:
    """Whether a sampled object can overlap metal or a port. A perturbation solve models dielectric changes only."""
    metal_bounds = [body.geometry.get_extended_bounds() for body in background.bodies if body.is_metal] + [
        element.get_bounds() for element in background.lumped_elements.values()
    ]
    return any(
        has_overlap(zone.bounds_mm, bounds) for zone in background.zones if zone.is_object for bounds in metal_bounds
    )


def is_within_cost_limit(padding: SubdomainPadding, layout: Layout, grid: Grid, step_s: float, threads: int) -> bool:
    return not padding.spans_body or estimate_cost_fraction(layout, grid, step_s, padding, threads) < _MAX_COST_FRACTION


def compute_relative_error(actual: Complexes, expected: Complexes) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def select_padding(
    paddings: Sequence[SubdomainPadding], compute_error: Callable[[SubdomainPadding], float]
) -> tuple[int, float]:
    """Return the index and error of the first padding that meets the target, or else of the first acceptable one.

    The index is -1 if every error exceeds the bound.
    """
    errors: list[float] = []
    for padding in paddings:
        try:
            errors.append(compute_error(padding))
        except EmsimError:  # the subdomain mesh cannot represent the nearby metal
            break
        if errors[-1] <= _TARGET_ERROR:
            return len(errors) - 1, errors[-1]
    max_error = min(_ERROR_RATIO_LIMIT * min(errors, default=0), MAX_SIGNAL_ERROR)
    return next(((index, error) for index, error in enumerate(errors) if error <= max_error), (-1, 0.0))


def select_worst_case_samples(
    samples: Iterable[list[Layout]], count: int, fixed_view_index: int | None = None
) -> list[tuple[int, int, Layout]]:
    """Return (view index, source index, layout) for the `count` samples with the largest estimated error.

    An inclusion of size d (mm) at a distance r (mm) from the nearest port scores d² |Γ_i| (0.1 + |Γ_s| + d²/r²). Γ_i is
    its reflection coefficient against its host, and Γ_s is that of the host against the surrounding media.
    """
    scored_cases = []
    for views in samples:
        layout = views[0]
        if not (indices := [index for index, body in enumerate(layout.bodies) if body.is_inclusion]):
            continue
        boxes = [layout.bodies[index].geometry.get_bounds() for index in indices]
        background, score, centre_hz = layout.remove_inclusions(), 0.0, float(layout.frequencies_hz[[0, -1]].mean())
        port_centres_mm = np.array(
            [[view.ports[feed[0]].get_bounds().mean(axis=0) for feed in view.feed_port_names] for view in views]
        )
        for index, box in zip(indices, boxes, strict=True):
            centre_mm, size_mm = box.mean(axis=0), float(np.ptp(box, axis=0).prod() ** (1 / 3))
            points = centre_mm + size_mm * np.concatenate(
                [padding * compute_uniform_directions(3, 60) for padding in (0.3, 0.6, 0.9, 1.4)]
            )
            host_permittivities, *surrounding_permittivities = np.split(
                background.compute_permittivities(centre_hz)[background.sample_material_indices(points)], 4
            )
            inclusion_permittivity = layout.compute_permittivities(centre_hz)[layout.material_offsets[index]]
            # The neglected wave is scattered by the inclusion and reflected by the surrounding media.
            reflection = _compute_reflection(
                np.concatenate(surrounding_permittivities), complex(host_permittivities.mean())
            )
            proximity = (size_mm / float(_compute_distances_mm(port_centres_mm, centre_mm).min())) ** 2
            score += (
                size_mm**2
                * _compute_reflection(host_permittivities, inclusion_permittivity)
                * (0.1 + reflection + proximity)
            )
        distances = _compute_distances_mm(port_centres_mm, merge_bounds(boxes).mean(axis=0))
        view, source_index = np.unravel_index(distances.argmin(), distances.shape)
        view_index = int(view) if fixed_view_index is None else fixed_view_index
        scored_cases.append((score, view_index, int(source_index), views[view_index]))
    return [case[1:] for case in sorted(scored_cases, key=lambda case: -case[0])[:count]]


def _compute_reflection(permittivities: Complexes, reference_permittivity: complex) -> float:
    """Return the mean |Γ| = |n1 - n2| / |n1 + n2| at normal incidence, where n = √ε."""
    return float(
        np.mean(
            np.abs(
                (np.sqrt(permittivities) - np.sqrt(reference_permittivity))
                / (np.sqrt(permittivities) + np.sqrt(reference_permittivity))
            )
        )
    )


def _compute_distances_mm(port_centres_mm: Floats, point_mm: Floats) -> Floats:
    return np.asarray(np.linalg.norm(port_centres_mm - point_mm, axis=-1) + 1e-3)
