"""The specs of a scene's frequencies, recorded fields, probes, symmetry and mesh overrides."""

from itertools import pairwise
from math import ceil, prod
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import AXES, GHZ, Floats
from emsim.core.errors import InputError
from emsim.core.spec import Coordinate, Count, Length, Number, Point, Point2, Point3, Positive, Spec
from emsim.geometry.shapes import check_corners

MAX_FREQUENCY_COUNT = 100_000
MAX_PROBE_COUNT = 4096
MAX_FIELD_POINT_COUNT = 10**7
MAX_STEP_COUNT = 10**8
_MAX_DEFAULT_HALF_COUNT = 200

Accuracy = Literal["draft", "normal", "fine"]
Gigahertz = Annotated[Number, Field(ge=1e-3, le=1e3)]


class Frequencies(Spec):
    """Either `values_ghz`, or `count` equally spaced values from `start_ghz` to `stop_ghz`."""

    values_ghz: Annotated[tuple[Gigahertz, ...], Field(min_length=1, max_length=MAX_FREQUENCY_COUNT)] | None = None
    """The frequencies, in strictly increasing order."""
    start_ghz: Gigahertz | None = None
    """The first frequency."""
    stop_ghz: Gigahertz | None = None
    """The last frequency."""
    count: Annotated[Count, Field(le=MAX_FREQUENCY_COUNT)] | None = None
    """The number of frequencies, including both ends."""

    @model_validator(mode="after")
    def _check_frequencies(self) -> Self:
        remedy = "Give either values_ghz, or start_ghz, stop_ghz and count."
        for name in ("start_ghz", "stop_ghz", "count"):
            if (getattr(self, name) is None) == (self.values_ghz is None):
                raise InputError(name, "is mixed with values_ghz" if self.values_ghz else "is missing", remedy)
        if self.count == 1 and self.start_ghz != self.stop_ghz:
            raise InputError("count", "is 1, but start_ghz and stop_ghz differ", remedy)
        if np.any(np.diff(self.to_hz()) <= 0):
            location = "values_ghz" if self.values_ghz else "stop_ghz"
            raise InputError(location, "the frequencies are not strictly increasing", "Sort them and remove repeats.")
        return self

    def to_hz(self) -> Floats:
        if self.start_ghz and self.stop_ghz and self.count:
            return np.linspace(self.start_ghz * GHZ, self.stop_ghz * GHZ, self.count)
        return np.array([frequency_ghz * GHZ for frequency_ghz in self.values_ghz or ()])


class Fields(Spec):
    """What to record besides S: in 3D the power balance, far field, currents and near field, and in 2D the field."""

    frequencies_ghz: Annotated[tuple[Gigahertz, ...], Field(min_length=1, max_length=64)]
    """The frequencies at which to record. They must lie in the scene's band."""
    sar: bool = False
    """Whether to add the exposure to the result's labels."""
    far_field: bool | None = None
    """Whether to compute the far field. The default is true, unless `sar` is set."""
    step_deg: Annotated[Number, Field(ge=0.5, le=30)] = 3
    """The angular step of the far field."""
    currents: bool | None = None
    """Whether to record the current on the metal. The default is true, unless `sar` is set or it takes over 250 MB."""
    min_mm: Point | None = None
    """The lowest corner of a box, plane or line in which to record the near field.

    By default a 3D scene records none, and a 2D scene records a square around the origin that holds all probes.
    """
    max_mm: Point | None = None
    """The highest corner of that box."""
    step_mm: Length = 1
    """The spacing of the near field's points."""

    @model_validator(mode="after")
    def _check_near_field_box(self) -> Self:
        if bool(self.min_mm) != bool(self.max_mm):
            raise InputError("max_mm" if self.min_mm else "min_mm", "is missing", "Give both corners of the box.")
        check_corners(self.min_mm or (), self.max_mm or ())
        if prod(self.compute_near_field_shape()) > MAX_FIELD_POINT_COUNT:
            raise InputError("step_mm", f"gives over {MAX_FIELD_POINT_COUNT:,} points", "Make it larger.")
        return self

    def check_dimensions(self, dimensions: int) -> None:
        """Raise InputError for a key that does not apply to a scene with `dimensions` axes."""
        if self.min_mm and len(self.min_mm) != dimensions:
            raise InputError("fields.min_mm", f"has {len(self.min_mm)} coordinates", f"Give {dimensions} of them.")
        for name in ("sar", "far_field", "currents"):
            if dimensions == 2 and getattr(self, name):
                raise InputError(f"fields.{name}", 'belongs to solver = "fdtd"', "Remove it, or change the solver.")

    def compute_2d_axes_mm(self, probes: "Probes") -> list[Floats]:
        """Return the x and y of a 2D scene's field.

        The default square is rounded up to 10 steps, and its step is doubled until a side has at most 400. Thus two
        samples of a dataset whose probes differ have either the same axes, or shapes that cannot be stored together.
        """
        if self.min_mm and self.max_mm:
            return list(map(np.linspace, self.min_mm, self.max_mm, self.compute_near_field_shape()))
        extent_mm = np.abs([*probes.get_transmitter_positions_mm(), *probes.get_receiver_positions_mm()]).max()
        step_mm = self.step_mm
        while (half_count := 10 * ceil(extent_mm / step_mm / 10 + 0.25)) > _MAX_DEFAULT_HALF_COUNT:
            step_mm *= 2
        return [step_mm * np.arange(-half_count, half_count + 1.0)] * 2

    @property
    def has_far_field(self) -> bool:
        return not self.sar if self.far_field is None else self.far_field

    @property
    def polar_step_count(self) -> int:
        """The number of far-field steps in θ from 0° to 180°."""
        return round(180 / self.step_deg)

    def get_frequencies_hz(self) -> Floats:
        return np.array([frequency_ghz * GHZ for frequency_ghz in self.frequencies_ghz])

    def compute_near_field_shape(self) -> list[int]:
        """Return the point count of the near-field box along each axis, or [] if there is no box."""
        ranges_mm = zip(self.min_mm or (), self.max_mm or (), strict=True)
        return [round((high_mm - low_mm) / self.step_mm) + 1 for low_mm, high_mm in ranges_mm]


ProbeList = Annotated[tuple[Point2, ...], Field(min_length=1, max_length=MAX_PROBE_COUNT)]


class Probes(Spec):
    """The line sources and receivers of a 2D scene, listed or on rings. The receivers default to the transmitters."""

    transmitters_mm: ProbeList | None = None
    """The position of each transmitter. An alternative to a ring."""
    receivers_mm: ProbeList | None = None
    """The position of each receiver."""
    count: Annotated[Count, Field(le=MAX_PROBE_COUNT)] | None = None
    """The number of equally spaced transmitters on a ring."""
    radius_mm: Length | None = None
    """The radius of the transmitters' ring."""
    center_mm: Point2 = (0, 0)
    """The centre of the rings."""
    start_deg: Number = 0
    """The rotation of the rings, anticlockwise from +x."""
    angles_deg: Annotated[tuple[Number, ...], Field(min_length=1, max_length=MAX_PROBE_COUNT)] | None = None
    """The angle of each transmitter on the ring. It replaces `count`, for unequal spacing."""
    receiver_count: Annotated[Count, Field(le=MAX_PROBE_COUNT)] | None = None
    """The number of equally spaced receivers on a ring of their own."""
    receiver_radius_mm: Length | None = None
    """The radius of the receivers' ring."""
    field: Literal["scattered", "total"] | None = None
    """The same as the scene's key `field`."""

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        remedy = "Give either transmitters_mm, or a ring by count and radius_mm."
        if self.count and self.angles_deg:
            raise InputError("angles_deg", "is mixed with count", "Give one of the two.")
        if bool(self.receiver_count) != bool(self.receiver_radius_mm) or (self.receiver_count and self.receivers_mm):
            remedy = "Give either receivers_mm, or receiver_count and receiver_radius_mm."
            raise InputError("receiver_count", "needs receiver_radius_mm, and excludes receivers_mm", remedy)
        for name in ("angles_deg" if self.angles_deg else "count", "radius_mm"):
            if (getattr(self, name) is None) == (self.transmitters_mm is None):
                cause = "is mixed with transmitters_mm" if self.transmitters_mm else "is missing"
                raise InputError(name, cause, remedy)
        if self.transmitters_mm and (self.start_deg or any(self.center_mm)):
            raise InputError("transmitters_mm", "is mixed with a ring's center_mm or start_deg", remedy)
        return self

    def get_transmitter_positions_mm(self) -> Floats:
        if self.radius_mm:
            return self._compute_ring_positions_mm(
                np.array(self.angles_deg) if self.angles_deg else compute_uniform_angles_deg(self.count or 1),
                self.radius_mm,
            )
        return np.array(self.transmitters_mm)

    def get_receiver_positions_mm(self) -> Floats:
        if self.receiver_count and self.receiver_radius_mm:
            return self._compute_ring_positions_mm(
                compute_uniform_angles_deg(self.receiver_count), self.receiver_radius_mm
            )
        return np.array(self.receivers_mm) if self.receivers_mm else self.get_transmitter_positions_mm()

    def _compute_ring_positions_mm(self, angles_deg: Floats, radius_mm: float) -> Floats:
        """Return (x, y) in mm at angles anticlockwise from +x, rounded so that collinear points stay collinear."""
        angles_rad = np.radians(self.start_deg + angles_deg)
        return np.asarray(
            np.round(radius_mm * np.column_stack([np.cos(angles_rad), np.sin(angles_rad)]), 9) + self.center_mm
        )


def compute_uniform_angles_deg(count: int) -> Floats:
    return 360 * np.arange(count) / count


SymmetryWall = Literal["electric", "magnetic"]


class Symmetry(Spec):
    """Mirror planes through the origin. E is normal to an electric one, and lies in a magnetic one."""

    x: SymmetryWall | None = None
    """The type of the mirror plane x = 0."""
    y: SymmetryWall | None = None
    """The type of the mirror plane y = 0."""
    z: SymmetryWall | None = None
    """The type of the mirror plane z = 0."""

    def get_walls_by_axis(self) -> dict[int, SymmetryWall]:
        return {axis: wall for axis, wall in enumerate((self.x, self.y, self.z)) if wall}


MeshLines = Annotated[tuple[Coordinate, ...], Field(min_length=3)]


class ZoneLimits(Spec):
    """The sizes, positions and materials that tumours and nodes may have. A key that is None sets no limit."""

    smallest_tumour_mm: Length | None = None
    """The width of the narrowest tumour that the mesh must resolve."""
    longest_node_mm: Length | None = None
    """The long axis of the longest lymph node that the mesh must allow for."""
    zone_min_mm: Point3 | None = None
    """The lowest corner of the box in which nodes, tumour objects, and tumours without a phantom can lie."""
    zone_max_mm: Point3 | None = None
    """The highest corner of that box."""
    zone_materials: tuple[str, ...] | None = None
    """The names of the materials that tumours and nodes can have."""

    @model_validator(mode="after")
    def _check_zone_corners(self) -> Self:
        if self.zone_min_mm and self.zone_max_mm:
            check_corners(self.zone_min_mm, self.zone_max_mm)
        return self


class Mesh(ZoneLimits):
    """The user's overrides of the automatic mesh, and of the limits that a recipe derives for its inclusions."""

    cell_mm: Length | None = None
    """The largest cell size, which replaces all automatic sizes. In 2D, it is the pixel size."""
    refinement: Annotated[Number, Field(ge=0.25, le=16)] = 1
    """A factor that divides every cell size."""
    margin_mm: Length | None = None
    """In 3D, the distance from the scene to the absorbing layer.

    The default is a fraction of the background's wavelength at the centre of the band, which depends on `accuracy`.
    """
    min_mm: Point3 | None = None
    """In 3D, the lowest corner of the domain, which overrides the margin.

    An object that crosses the domain's edge continues through the absorbing boundary.
    """
    max_mm: Point3 | None = None
    """In 3D, the highest corner of the domain, which overrides the margin."""
    x_mm: MeshLines | None = None
    """In 3D, every mesh line along x, in strictly increasing order. The absorbing layer is added outside them."""
    y_mm: MeshLines | None = None
    """The same along y."""
    z_mm: MeshLines | None = None
    """The same along z."""
    absorber_cells: Annotated[Count, Field(ge=4, le=64)] | None = None
    """In 3D, the thickness of the absorbing layer in cells.

    The default depends on `accuracy` and on the materials at the boundary.
    """
    time_step_ps: Positive | None = None
    """In 3D, the time step. The default follows from the stability limit, and an unstable value is refused."""
    steps: Annotated[Count, Field(le=MAX_STEP_COUNT)] | None = None
    """In 3D, a fixed number of time steps for each excitation. By default a run stops when S has converged."""
    max_steps: Count | None = None
    """In 3D, the maximum number of time steps for each excitation.

    The default allows the pulse and a further 400 periods at the centre of the band.
    """

    @model_validator(mode="after")
    def _check_domain_and_lines(self) -> Self:
        if self.min_mm and self.max_mm:
            check_corners(self.min_mm, self.max_mm)
        for axis, name in enumerate(AXES):
            if any(lower_mm >= upper_mm for lower_mm, upper_mm in pairwise(self.get_lines_mm(axis) or ())):
                raise InputError(f"{name}_mm", "is not strictly increasing", "Sort the lines and remove repeats.")
        return self

    def get_lines_mm(self, axis: int) -> tuple[float, ...] | None:
        return (self.x_mm, self.y_mm, self.z_mm)[axis]
