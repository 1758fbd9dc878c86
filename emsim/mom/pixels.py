"""The pixel lattice of the 2D solver, and the projection of the contrast onto it."""

from dataclasses import dataclass

import numpy as np

from emsim.core.compilation import compile_kernel
from emsim.core.constants import MM, Array, Complexes, Floats, Integers
from emsim.core.devices import require_gpu_memory
from emsim.core.errors import InputError
from emsim.core.machine import require_memory
from emsim.geometry.base import compute_midpoints
from emsim.geometry.shapes import Box
from emsim.geometry.volume import Volume
from emsim.mom.settings import SETTINGS
from emsim.scene.layout import Layout, create_subcell_body_error
from emsim.scene.parts import Probes

_SUBPIXEL_COUNT = 8  # along each side of a pixel, around curved outlines
_MIN_PIXEL_FRACTION = 1 / 200  # of the scene's size; a smaller object does not reduce the pixel size further
MIN_PIXELS_PER_WAVELENGTH = 3
_STENCIL_RADIUS = 2  # half-width of the cubic interpolation stencil, in pixels


@dataclass(frozen=True, eq=False)
class _Layer:
    """Part of the scene, rasterised on subpixels."""

    material_indices: Integers
    stencils: list[tuple[Integers, Floats]]
    """For each axis and subpixel, the index of the first of four pixels, and the four weights."""
    background_indices: Integers | None = None
    """For an inclusion, the material indices without it. The layer then adds only the difference."""


@dataclass(frozen=True, eq=False)
class PixelLattice:
    """A square lattice with centres at `x_mm` × `y_mm`.

    The first layer is the scene without inclusions, so that an inclusion changes nothing but its own contrast.
    """

    size_mm: float
    x_mm: Floats
    y_mm: Floats
    layers: list[_Layer]

    def project_values(self, values: Complexes) -> Complexes:
        """Return the pixel values χ_p = (1/h²) ∫ χ(r)·L_p(r) dA, where `values` is χ for each material index.

        h is the pixel size in mm, and L_p is the bicubic Lagrange interpolation function of pixel p. Unlike the mean
        over a pixel, this makes h²·Σ χ_p·E_p the integral of χ times a smooth field E over the exact outline.
        """
        pixel_values = np.zeros((len(self.x_mm), len(self.y_mm)), complex)
        for layer in self.layers:
            material_indices, value_table = layer.material_indices, values
            if layer.background_indices is not None:
                value_table = (values[material_indices] - values[layer.background_indices]).ravel()
                material_indices = np.arange(material_indices.size, dtype=material_indices.dtype).reshape(
                    material_indices.shape
                )
            _project_subpixels(material_indices, value_table, *layer.stencils[0], *layer.stencils[1], pixel_values)
        return pixel_values


def compute_min_wavelength_mm(layout: Layout, frequency_hz: float) -> float:
    """Return the shortest wavelength in the materials that determine the mesh, so that it depends on no label."""
    wavenumbers = (abs(material.compute_wavenumber(frequency_hz)) for material in layout.fixed_materials.values())
    return float(2 * np.pi / max(wavenumbers) / MM)


def choose_pixel_size_mm(layout: Layout) -> float:
    """Return mesh.cell_mm, or else the largest pixel size that resolves the wavelength, the objects and the tumours."""
    settings = SETTINGS[layout.accuracy]
    wavelength_mm = compute_min_wavelength_mm(layout, float(layout.frequencies_hz[-1]))
    if size_mm := layout.mesh.cell_mm:
        if size_mm > wavelength_mm / MIN_PIXELS_PER_WAVELENGTH:
            cause = f"is too coarse to resolve the shortest wavelength, {wavelength_mm:.3g} mm"
            raise InputError("mesh.cell_mm", cause, "Reduce it, or omit it.")
        return size_mm
    size_limits_mm = [zone.min_width_mm / settings.pixels_across_tumour for zone in layout.zones]
    size_limits_mm += [
        min(body.geometry.get_feature_sizes()[:2]) / settings.pixels_across_object for body in layout.background_bodies
    ]
    scene_size_mm = float(np.diff(layout.compute_content_bounds(), axis=0).max())
    size_limit_mm = max(
        min(*size_limits_mm, scene_size_mm / settings.pixels_across_scene), _MIN_PIXEL_FRACTION * scene_size_mm
    )
    return float(min(wavelength_mm / settings.pixels_per_wavelength, size_limit_mm))


def estimate_memory_bytes(probes: Probes | None, pixel_count: float) -> float:
    """Return an upper bound on the memory in bytes: the subpixels, and about a dozen vectors for each probe."""
    assert probes
    probe_count = len(
        np.unique(np.concatenate([probes.get_transmitter_positions_mm(), probes.get_receiver_positions_mm()]), axis=0)
    )
    return pixel_count * (5 * _SUBPIXEL_COUNT**2 + 16 * (20 + 2 * probe_count + 8 * min(probe_count, 100)))


def compute_lattice_extent(layout: Layout) -> tuple[float, Floats, Floats]:
    """Return the pixel size in mm and, along x and y, the index of the first pixel and the pixel count."""
    size_mm = choose_pixel_size_mm(layout) / layout.mesh.refinement
    lower_bound, upper_bound = layout.compute_content_bounds()[:, :2] / size_mm
    first_indices = np.floor(lower_bound) - _STENCIL_RADIUS
    return size_mm, first_indices, np.ceil(upper_bound) + _STENCIL_RADIUS - first_indices


def build_pixel_lattice(layout: Layout, subset_layout: Layout | None = None) -> PixelLattice:
    """Return the lattice of `layout`, with the bodies of `subset_layout` rasterised on it; by default, all bodies."""
    size_mm, first_indices, pixel_counts = compute_lattice_extent(layout)
    description = f"{' × '.join(f'{pixel_count:.0f}' for pixel_count in pixel_counts)} pixels of {size_mm:.3g} mm"
    remedy = 'Check the sizes and their units, lower the top frequency, or use accuracy = "draft".'
    require_memory(
        required_bytes := estimate_memory_bytes(layout.probes, float(np.prod(pixel_counts))),
        "mesh",
        description,
        remedy,
    )
    if layout.device == "cuda":
        require_gpu_memory(required_bytes, description)
    for body in layout.bodies:
        if (
            not isinstance(body.geometry, Box | Volume)
            and (width_mm := min(body.geometry.get_feature_sizes()[:2])) < size_mm / 2
        ):
            raise create_subcell_body_error(body.name, width_mm, size_mm)

    x, y = ((first_indices[axis] + np.arange(pixel_counts[axis]) + 0.5) * size_mm for axis in range(2))
    is_included = [body in (subset_layout or layout).bodies for body in layout.bodies]

    def create_layer(
        edges: list[Floats], subdividing_bodies: list[int], body_indices: list[int], is_inclusion: bool
    ) -> _Layer:
        boundaries = [
            layout.subdivide_axis(axis, coordinates, _SUBPIXEL_COUNT, subdividing_bodies, include_inclusion_faces=True)
            for axis, coordinates in enumerate(edges)
        ]
        stencils = [
            _compute_stencils((axis_boundaries - coordinates[0]) / size_mm, len(coordinates))
            for axis_boundaries, coordinates in zip(boundaries, (x, y), strict=True)
        ]
        points = compute_midpoints(boundaries[0]), compute_midpoints(boundaries[1]), np.zeros(1)
        background_indices = (
            layout.rasterise_materials(*points, sorted(body_indices[:-1]))[..., 0] if is_inclusion else None
        )
        return _Layer(layout.rasterise_materials(*points, sorted(body_indices))[..., 0], stencils, background_indices)

    background_bodies = [body_index for body_index, body in enumerate(layout.bodies) if not body.is_inclusion]
    body_indices = [body_index for body_index in background_bodies if is_included[body_index]]
    layers = [create_layer([x[1:-1], y[1:-1]], background_bodies, body_indices, is_inclusion=False)]
    for body_index, body in enumerate(layout.bodies):
        if body.is_inclusion and is_included[body_index]:
            body_indices = [*body_indices, body_index]
            index_ranges = [
                coordinates.searchsorted(body.geometry.get_bounds()[:, axis]) for axis, coordinates in enumerate((x, y))
            ]
            edges = [
                coordinates[max(start - 1, 1) : min(stop + 1, len(coordinates) - 1)]
                for coordinates, (start, stop) in zip((x, y), index_ranges, strict=True)
            ]
            layers.append(create_layer(edges, layout.dielectric_body_indices, body_indices, is_inclusion=True))
    if not subset_layout:
        histograms = [
            np.bincount(layer.material_indices.ravel(), minlength=layout.material_offsets[-1]) for layer in layers
        ]
        layout.require_all_bodies_sampled(np.asarray(np.any(histograms, axis=0)))
    return PixelLattice(size_mm, x, y, layers)


# Row p holds the coefficient of t^(p+1) in the integrals of the Lagrange cubics on the nodes -1, 0, 1, 2.
_CUBIC_INTEGRALS = np.linalg.inv(np.vander([-1, 0, 1, 2], increasing=True)) / np.arange(1, 5)[:, None]


def _compute_stencils(boundaries: Floats, pixel_count: int) -> tuple[Integers, Floats]:
    """Return each subpixel's first stencil pixel, and the integrals of the four Lagrange cubics over the subpixel.

    `boundaries` are in pixels from the centre of pixel 0.
    """
    node = np.clip(compute_midpoints(boundaries).astype(np.intp), 1, pixel_count - 3)
    lower_powers, upper_powers = (
        np.vander(limits - node, 5, increasing=True)[:, 1:] for limits in (boundaries[:-1], boundaries[1:])
    )
    return node - 1, (upper_powers - lower_powers) @ _CUBIC_INTEGRALS


def compute_projection_weights(centres_mm: Floats, planes_mm: Floats) -> Floats:
    """Return the weights (pixel, interval) with which `project_values` takes a constant between adjacent planes."""
    boundaries_mm = np.union1d(planes_mm, centres_mm.clip(planes_mm[0], planes_mm[-1]))
    starts, integrals = _compute_stencils((boundaries_mm - centres_mm[0]) / np.diff(centres_mm[:2]), len(centres_mm))
    intervals = planes_mm.searchsorted(boundaries_mm[1:]) - 1
    weights = np.zeros((len(centres_mm), len(planes_mm) - 1))
    np.add.at(weights, (starts[:, None] + np.arange(4), intervals[:, None]), integrals)
    return weights


@compile_kernel(fastmath=True)
def _project_subpixels(
    material_indices: Array,
    values: Array,
    x_starts: Array,
    x_weights: Array,
    y_starts: Array,
    y_weights: Array,
    out: Array,
) -> None:
    """Add each subpixel's value to its 4 × 4 pixels of `out`, with separable weights."""
    row = np.empty(out.shape[1], out.dtype)
    for x_subpixel in range(material_indices.shape[0]):
        row[:] = 0
        for y_subpixel in range(material_indices.shape[1]):
            value = values[material_indices[x_subpixel, y_subpixel]]
            if value != 0:
                for k in range(4):
                    row[y_starts[y_subpixel] + k] += y_weights[y_subpixel, k] * value
        for k in range(4):
            for j in range(len(row)):
                out[x_starts[x_subpixel] + k, j] += x_weights[x_subpixel, k] * row[j]
