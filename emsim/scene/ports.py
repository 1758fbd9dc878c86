"""Ports, lumped loads and the plane wave."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from emsim.core.constants import AXES, Floats
from emsim.core.errors import InputError, suggest_name
from emsim.core.spec import Length, NonNegative, Number, Point3, Positive, Spec
from emsim.geometry.base import Axis, Face
from emsim.geometry.pose import Pose, find_aligned_axis
from emsim.geometry.shapes import check_corners

Impedance = Annotated[Number, Field(ge=1e-6, le=1e12)]
Reactance = Annotated[Number, Field(ge=-1e12, le=1e12)]


def _split_complex_impedance(data: Any) -> Any:
    """Move the imaginary part of a complex `impedance_ohm`, which Python can give, to `reactance_ohm`."""
    if isinstance(data, dict) and isinstance(impedance_ohm := data.get("impedance_ohm"), complex | np.complexfloating):
        return data | {"impedance_ohm": float(impedance_ohm.real), "reactance_ohm": float(impedance_ohm.imag)}
    return data


class LumpedElement(Spec):
    """The geometry of a port or load.

    It is either an axis-aligned line, sheet or box whose voltage is along `axis`, or a line in any direction from
    `start_mm` to `end_mm`.
    """

    min_mm: Point3 | None = None
    """The lowest corner of an axis-aligned line, sheet or box. It requires `max_mm` and `axis`."""
    max_mm: Point3 | None = None
    """The highest corner."""
    axis: Axis | None = None
    """The direction of the voltage across the gap, with `min_mm` and `max_mm`."""
    start_mm: Point3 | None = None
    """One end of a line in any direction. It and `end_mm` replace `min_mm`, `max_mm` and `axis`."""
    end_mm: Point3 | None = None
    """The other end of the line."""
    side_mm: Point3 | None = None
    """The vector from one side to the other, which widens the line to a sheet."""
    radius_mm: Length | None = None
    """The radius of the line. By default it is that of a wire that the line continues, or a tenth of its length."""
    floating: bool = False
    """True for an elementary dipole, which need not touch metal."""
    name: str | None = None
    """A name for the element in messages."""

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        remedy = "Give either min_mm, max_mm and axis, or start_mm and end_mm."
        box_keys, line_keys = ("min_mm", "max_mm", "axis"), ("start_mm", "end_mm")
        required_keys, forbidden_keys = (
            (line_keys, box_keys) if self.start_mm or self.end_mm else (box_keys, ("side_mm", "radius_mm"))
        )
        for key in (*required_keys, *forbidden_keys):
            if (getattr(self, key) is None) == (key in required_keys):
                raise InputError(
                    key, "is missing" if key in required_keys else f"is mixed with {required_keys[0]}", remedy
                )
        check_corners(self.min_mm or (), self.max_mm or ())
        if not self.length_mm and self.axis:
            raise InputError("axis", f"the gap has no length along {self.axis}", "Set it to the axis of the voltage.")
        if not self.length_mm:
            raise InputError("end_mm", "equals start_mm", "Move the ends apart.")
        if self.side_mm and self.radius_mm:
            raise InputError("radius_mm", "is mixed with side_mm", "Give one of the two.")
        return self

    def get_centre_line(self) -> Floats:
        """Return the two endpoints (2, 3) of the centre line, in mm."""
        if not self.axis:
            return np.array([self.start_mm, self.end_mm])
        corners = self.get_bounds()
        return np.where(np.arange(3) == AXES.index(self.axis), corners, corners.mean(axis=0))

    @property
    def length_mm(self) -> float:
        return float(np.linalg.norm(np.diff(self.get_centre_line(), axis=0)))

    @property
    def width_mm(self) -> float:
        """The width of a sheet, or the sum of the two widths of a box. It is 0 for a line."""
        if self.axis:
            return float(np.ptp(self.get_bounds(), axis=0) @ (self.get_direction() == 0))
        return float(np.linalg.norm(self.side_mm or 0))

    @property
    def default_radius_mm(self) -> float:
        """The radius of a line that has no `radius_mm`, is not floating, and does not continue a wire."""
        return self.length_mm / 10

    def get_direction(self) -> Floats:
        return np.asarray(np.diff(self.get_centre_line(), axis=0)[0] / self.length_mm)

    @property
    def aligned_axis(self) -> int | None:
        """The index of the axis along which it runs, or None unless its whole geometry is axis-aligned."""
        return (
            None
            if self.side_mm and find_aligned_axis(np.array(self.side_mm)) is None
            else find_aligned_axis(self.get_direction())
        )

    def get_bounds(self) -> Floats:
        if self.axis:
            return np.array([self.min_mm, self.max_mm])
        return np.asarray(
            np.sort(self.get_centre_line(), axis=0) + np.outer([-0.5, 0.5], np.abs(self.side_mm or (0, 0, 0)))
        )

    def transform_to_world(self, pose: Pose) -> Self:
        """Return a copy in world coordinates, given the `pose` of its local coordinates."""
        local_endpoints = self.get_centre_line()
        side_vector = (
            np.ptp(self.get_bounds(), axis=0) * (self.get_direction() == 0)
            if self.axis
            else np.array(self.side_mm or 0)
        )
        if np.count_nonzero(side_vector) > 1 and self.axis:
            raise InputError(self.name or "a port or load", "is a box, which cannot be placed", "Make it a sheet.")
        start_mm, end_mm, left_edge_mm, right_edge_mm = pose.to_world(
            np.concatenate([local_endpoints, local_endpoints[0] + np.outer([-0.5, 0.5], side_vector)])
        )
        side_mm = tuple(right_edge_mm - left_edge_mm) if side_vector.any() else None
        return self.replace(min_mm=None, max_mm=None, axis=None, start_mm=start_mm, end_mm=end_mm, side_mm=side_mm)


class Port(LumpedElement):
    """A source with an internal resistance, across the gap between two conductors."""

    impedance_ohm: Impedance = 50
    """The internal resistance, which is also the reference impedance of the S-parameters."""
    reactance_ohm: Reactance | None = None
    """The imaginary part of that impedance, such as a chip's input has. S is then that of power waves.

    On the first port of a `feed`, it applies to the divider's input.
    """
    outer_radius_mm: Length | None = None
    """The outer radius of a coaxial aperture in the metal at `start_mm`. Its pin extends to `end_mm`."""
    feed: str | None = None
    """Ports with the same `feed` are joined by an ideal power divider, and count as one port."""
    weight: Number = 1
    """The port's relative amplitude in the wave of its `feed`."""
    feed_impedance_ohm: Impedance | None = None
    """On the first port of a `feed`, the reference impedance at the divider's input. The default is `impedance_ohm`."""

    _split_impedance = model_validator(mode="before")(_split_complex_impedance)

    @model_validator(mode="after")
    def _check_port(self) -> Self:
        if self.outer_radius_mm and not 0 < (self.radius_mm or 0) < self.outer_radius_mm:
            raise InputError("radius_mm", "is missing, or not under outer_radius_mm", "Give the pin's radius.")
        if not self.weight or (self.weight != 1 and not self.feed):
            raise InputError("weight", "is 0, or is given without feed", "Name the feed, or remove the weight.")
        if self.feed_impedance_ohm and not self.feed:
            raise InputError("feed_impedance_ohm", "is given without feed", "Name the feed, or set impedance_ohm.")
        return self

    @property
    def reference_impedance_ohm(self) -> complex:
        """The reference of S. That of a feed is the one of its first port."""
        return complex(self.feed_impedance_ohm or self.impedance_ohm, self.reactance_ohm or 0)

    @property
    def changes_termination(self) -> bool:
        """Whether its reference is not a resistor, so that the solver converts the results after all excitations."""
        return self.reactance_ohm is not None

    @property
    def resistor_ohm(self) -> float:
        """The resistance during the solve. Of all resistors, the magnitude of a reference is best matched to it."""
        return self.impedance_ohm if self.feed else abs(self.reference_impedance_ohm)

    @property
    def conductor_spacing_mm(self) -> float:
        """The distance between the two conductors."""
        return self.outer_radius_mm - (self.radius_mm or 0) if self.outer_radius_mm else self.length_mm

    @property
    def aligned_axis(self) -> int | None:
        return None if self.outer_radius_mm else super().aligned_axis

    def get_bounds(self) -> Floats:
        if not self.outer_radius_mm:
            return super().get_bounds()
        half_extents_mm = self.outer_radius_mm * np.sqrt(np.maximum(0, 1 - self.get_direction() ** 2))
        return np.asarray(self.get_centre_line()[0] + np.outer([-1, 1], half_extents_mm))


class WavePort(Spec):
    """The cross-section of a waveguide or a transmission line, which ends there in a source matched to its mode."""

    kind: Literal["wave"] = "wave"
    min_mm: Point3
    """The lowest corner of a rectangle that covers the cross-section, and is normal to `direction`."""
    max_mm: Point3
    """The highest corner."""
    direction: Face
    """The direction in which the incident wave travels."""
    impedance_ohm: Impedance | None = None
    """The impedance that terminates the guide, and to which S is referred. By default it is that of the mode."""
    reactance_ohm: Reactance | None = None
    """The imaginary part of `impedance_ohm`. S is then that of power waves."""
    polarisation: Axis | None = None
    """Selects the mode whose mean electric field is along this axis. The default is the fundamental mode."""
    name: str | None = None
    """A name for the port in messages."""

    _split_impedance = model_validator(mode="before")(_split_complex_impedance)

    @model_validator(mode="after")
    def _check_port(self) -> Self:
        check_corners(self.min_mm, self.max_mm)
        if np.any((np.ptp(self.get_bounds(), axis=0) < 1e-9) != (np.arange(3) == self.normal_axis)):
            cause = f"is {self.direction}, but min_mm and max_mm do not form a rectangle normal to it"
            raise InputError("direction", cause, f"Give both corners the same {self.direction[1]}, and no other.")
        if self.polarisation == self.direction[1]:
            raise InputError("polarisation", "lies along the direction", "Choose a perpendicular axis.")
        if self.reactance_ohm is not None and not self.impedance_ohm:
            raise InputError("impedance_ohm", "is missing", "Give the real part that belongs to reactance_ohm.")
        return self

    @property
    def feed(self) -> None:
        """A wave port is never part of a feed."""

    @property
    def reference_impedance_ohm(self) -> complex | None:
        """The reference of S, or None for the mode."""
        return complex(self.impedance_ohm, self.reactance_ohm or 0) if self.impedance_ohm else None

    @property
    def changes_termination(self) -> bool:
        return True

    @property
    def normal_axis(self) -> int:
        return AXES.index(self.direction[1])

    @property
    def propagation_sign(self) -> int:
        return 1 if self.direction[0] == "+" else -1

    @property
    def polarisation_axis(self) -> int:
        """The axis that selects among degenerate modes: `polarisation`, the shorter side, or the later of two equal."""
        if self.polarisation:
            return AXES.index(self.polarisation)
        sides_mm = np.ptp(self.get_bounds(), axis=0).round(6)
        return min((axis for axis in (2, 1, 0) if axis != self.normal_axis), key=lambda axis: sides_mm[axis])

    def get_bounds(self) -> Floats:
        return np.array([self.min_mm, self.max_mm], float)

    def get_direction(self) -> Floats:
        return np.asarray(np.eye(3)[self.normal_axis] * self.propagation_sign + 0.0)

    def get_centre_line(self) -> Floats:
        """Return the two endpoints (2, 3) of the rectangle's centre line along `polarisation_axis`, in mm."""
        corners = self.get_bounds()
        return np.where(np.arange(3) == self.polarisation_axis, corners, corners.mean(axis=0))

    def get_outline(self) -> Floats:
        """Return the closed path (5, 3) through the rectangle's corners, in mm."""
        sides = np.insert([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]], self.normal_axis, 0, axis=1)
        return np.asarray(self.get_bounds()[sides, np.arange(3)])

    def transform_to_world(self, pose: Pose) -> Self:
        """Return a copy in world coordinates, given the `pose` of its local coordinates."""
        world_axes = [find_aligned_axis(column) for column in pose.axes.T]
        if pose.bend_radius_mm or None in world_axes:
            cause = "is bent or oblique, but a wave port's rectangle must follow the coordinate axes"
            remedy = "Rotate the antenna by multiples of 90°, or use a design with a lumped port."
            raise InputError(self.name or "a wave port", cause, remedy)
        axis_names = [AXES[axis or 0] for axis in world_axes]
        min_mm, max_mm = np.sort(pose.to_world(self.get_bounds()), axis=0).tolist()
        sign = "+" if (pose.axes @ self.get_direction()).sum() > 0 else "-"
        polarisation = self.polarisation and axis_names[AXES.index(self.polarisation)]
        return self.replace(
            min_mm=min_mm, max_mm=max_mm, direction=sign + axis_names[self.normal_axis], polarisation=polarisation
        )


def _select_port_class(value: Any) -> Any:
    """Validate a table as the class that its `kind` selects. A lumped port needs no `kind`."""
    if isinstance(value, Port | WavePort):
        return value
    kind = value.get("kind", "lumped") if isinstance(value, dict) else "lumped"
    if kind == "wave":
        return WavePort.model_validate(value)
    if kind != "lumped":
        raise InputError("kind", f"unknown kind '{kind}'", suggest_name(str(kind), ("lumped", "wave")))
    return Port.model_validate(
        {key: value[key] for key in value if key != "kind"} if isinstance(value, dict) else value
    )


AnyPort = Annotated[Port | WavePort, BeforeValidator(_select_port_class)]


class Load(LumpedElement):
    """A series or parallel circuit of any of a resistor, an inductor and a capacitor."""

    resistance_ohm: NonNegative | None = None
    """The resistance. By default the circuit has no resistor."""
    inductance_nh: Positive | None = None
    """The inductance. By default the circuit has no inductor."""
    capacitance_pf: Positive | None = None
    """The capacitance. By default the circuit has no capacitor."""
    circuit: Literal["series", "parallel"] = "series"
    """How the components are connected."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if not (self.resistance_ohm or self.inductance_nh or self.capacitance_pf):
            raise InputError("resistance_ohm", "is missing or 0", "Give it, inductance_nh or capacitance_pf.")
        if self.circuit == "parallel" and self.resistance_ohm == 0:
            raise InputError(
                "resistance_ohm", "is 0, which shorts the parallel circuit", "Leave it out, or draw the short as metal."
            )
        return self


class PlaneWave(Spec):
    """An incident wave of 1 W/m², whose amplitude and phase are referred to the origin."""

    direction: Face = "-z"
    """The direction of propagation."""
    polarisation: Axis = "x"
    """The axis of the electric field, which must be normal to `direction`."""

    @model_validator(mode="after")
    def _check_polarisation(self) -> Self:
        if self.polarisation == self.direction[1]:
            raise InputError("polarisation", "lies along the direction", "Choose a perpendicular axis.")
        return self

    @property
    def axis_indices(self) -> tuple[int, int, int]:
        """The indices of the axes of propagation, of E and of H."""
        propagation_axis, electric_axis = AXES.index(self.direction[1]), AXES.index(self.polarisation)
        return propagation_axis, electric_axis, 3 - propagation_axis - electric_axis

    @property
    def propagation_sign(self) -> int:
        return 1 if self.direction[0] == "+" else -1
