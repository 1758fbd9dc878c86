"""The output of a solver, and progress callbacks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from emsim.core.constants import Array, Complexes, Floats

ProgressCallback = Callable[[float], None]
"""A function that is called with the completed fraction of the work."""


def ignore_progress(fraction: float) -> None:
    """The `ProgressCallback` for callers that display no progress."""


def scale_progress(report_progress: ProgressCallback, start_fraction: float, span_fraction: float) -> ProgressCallback:
    """Return a callback that maps 0 to `start_fraction`, and 1 to `start_fraction` + `span_fraction`."""
    return lambda fraction: report_progress(start_fraction + span_fraction * fraction)


@dataclass(frozen=True, eq=False)
class SurfaceCurrents:
    """The current on the metal of a 3D scene. An element is a rectangle of its surface, or a segment of a wire."""

    bounds_m: Floats
    """The lowest and the highest corner of each element, with the axes (element, corner, axis)."""
    area_m2: Floats
    """The surface area of each element. That of a wire's segment is its length times its circumference."""
    density_a_m: Complexes
    """The surface current density for 1 W incident, with the axes (transmitter, field frequency, element, axis)."""

    def __repr__(self) -> str:
        return f"SurfaceCurrents(density_a_m={self.density_a_m.shape})"


@dataclass(frozen=True)
class Solution:
    s: Complexes
    """The S-parameters, indexed (frequency, receiver, transmitter)."""
    quantity: str
    quality: dict[str, float | int | bool]
    geometry: dict[str, Floats]
    fields: dict[str, Array] = field(default_factory=dict)
    """Each array is indexed (transmitter, field frequency, ...)."""
    field_axes: dict[str, Floats] = field(default_factory=dict)
    references: dict[str, Complexes] = field(default_factory=dict)
    """The S-parameters of the tumour-free "twin" and of the "empty" scene, if they are requested."""
    exposure: dict[str, Floats] = field(default_factory=dict)
    """With `fields.sar`, each exposure quantity for 1 W incident, by its JSON key: (transmitter, field frequency)."""
    currents: SurfaceCurrents | None = None


def stack_views(views: list[Solution]) -> Solution:
    """Stack the arrays along a new first axis. Each quality metric is the worst of all views, and "steps" is summed."""
    reducers = {"converged": all, "under_noise": all, "steps": sum, "time_step_s": min}
    return replace(
        views[0],
        s=np.array([view.s for view in views]),
        quality={name: reducers.get(name, max)([view.quality[name] for view in views]) for name in views[0].quality},  # type: ignore[operator]
        geometry={name: np.array([view.geometry[name] for view in views]) for name in views[0].geometry},
        references={name: np.array([view.references[name] for view in views]) for name in views[0].references},
        fields={name: np.array([view.fields[name] for view in views]) for name in views[0].fields},
        exposure={name: np.array([view.exposure[name] for view in views]) for name in views[0].exposure},
        currents=None,  # each view has other elements
    )
