"""The cell sizes that the wavelengths and the shapes of dielectrics require."""

from collections.abc import Iterator, Sequence

import numpy as np

from emsim.core.constants import Floats, Mask
from emsim.fdtd.mesh.constraints import CellSizeConstraint
from emsim.fdtd.mesh.sensitivity import Sensitivity, count_coarsest_cells
from emsim.fdtd.propagation import ECHO_ATTENUATION_NP, PropagationMedia, compute_path_length_mm
from emsim.fdtd.settings import AccuracySettings
from emsim.geometry.base import find_overlaps, has_overlap, merge_bounds
from emsim.geometry.plate import Plate
from emsim.geometry.shapes import Box
from emsim.scene.layout import Body, Layout, MixtureTable, Zone
from emsim.scene.ports import PlaneWave

# The smallest cell for a dielectric's shape, as a fraction of the smallest cell that the wavelength requires.
_MIN_DETAIL_FRACTION = 1 / 40
_SMALL_WAVELENGTHS = 3  # across a region that counts as small
# A wave that has lost this much in a bounded body is weaker than one that passes around it.
_BYPASSED_ATTENUATION_NP = 3
_RARE_FRACTION = 0.05  # of a volume's voxels
_MAX_RARE_WAVELENGTH_RATIO = 1.3
_SIDE_SIGNS = np.array([[-1], [1]])


def get_media_constraints(
    sensitivity: Sensitivity, interface_axes: dict[Body, Mask], settings: AccuracySettings
) -> list[CellSizeConstraint]:
    """Return the constraints that resolve the waves in the background and the dielectrics, and their shapes."""
    layout, media, domain_bounds = sensitivity.layout, sensitivity.media, sensitivity.domain_bounds
    core_bounds = layout.compute_content_bounds()
    constraints = list(_get_background_constraints(media, layout.plane_wave, core_bounds, domain_bounds, settings))
    if len(layout.feed_port_names) > 1:  # near fields vary on the scale of the port spacing, at any wavelength
        port_bounds = merge_bounds([port.get_bounds() for port in layout.ports.values()])
        port_span_mm = float(np.linalg.norm(np.diff(port_bounds, axis=0)))
        cell_mm = port_span_mm / settings.cells_between_ports
        constraints.append((port_bounds + _SIDE_SIGNS * settings.padding_cells * cell_mm, cell_mm, "the ports"))
    constraints += _get_wavelength_constraints(sensitivity, core_bounds, settings)
    min_detail_cell_mm = _MIN_DETAIL_FRACTION * min(float(np.min(cell_mm)) for _, cell_mm, _ in constraints)
    constraints += _get_dielectric_constraints(media.bodies, layout.zones, settings, min_detail_cell_mm, interface_axes)
    return constraints


def _compute_phase_cell_mm(
    wavenumber: complex, path_mm: float, phase_error_rad: float, cell_count_range: tuple[float, float]
) -> float:
    """Return the cell size Δ at which a wave has the phase error `phase_error_rad` after L = `path_mm`.

    Along an axis, the Yee scheme's difference quotient replaces the wavenumber k (rad/mm) by (2/Δ) sin(kΔ/2), so the
    phase error is |k| L (|k| Δ)² / 24 rad. The number of cells per wavelength is limited to `cell_count_range`.
    """
    cell_count = np.clip(2 * np.pi * np.sqrt(abs(wavenumber) * path_mm / 24 / phase_error_rad), *cell_count_range)
    return float(2 * np.pi / abs(wavenumber) / cell_count)


def _choose_cell_mm(small_cell_mm: float, large_cell_mm: float, size_mm: float, settings: AccuracySettings) -> float:
    """Return the cell size for a region of `size_mm`, between those of a small and a large region.

    A region of a few wavelengths is cheap, and its resonances and near fields are sensitive to the cell size. It has
    `small_cell_mm`, unless that divides it into more cells than `_SMALL_WAVELENGTHS` have at the highest resolution.
    """
    return max(small_cell_mm, min(large_cell_mm, size_mm / count_small_region_cells(settings)))


def count_small_region_cells(settings: AccuracySettings) -> float:
    return _SMALL_WAVELENGTHS * settings.cells_per_wavelength_range[1]


def _compute_wavelength_cell_mm(
    wavenumber: complex, size_mm: float, path_mm: float, settings: AccuracySettings
) -> float:
    """Return the cell size for a region of `size_mm`, in which a wave that matters travels at most `path_mm`."""
    small_cell_mm = _compute_phase_cell_mm(
        wavenumber,
        compute_path_length_mm(wavenumber, size_mm, attenuation_np=2),
        settings.max_phase_error_rad,
        settings.cells_per_wavelength_range,
    )
    large_cell_mm = _compute_phase_cell_mm(
        wavenumber,
        path_mm,
        settings.large_phase_error_rad,
        (settings.large_cells_per_wavelength, settings.cells_per_wavelength_range[1]),
    )
    return _choose_cell_mm(small_cell_mm, large_cell_mm, size_mm, settings)


def _compute_max_cell_mm(
    min_wavelength_mm: float, common_wavelength_mm: float, size_mm: float, settings: AccuracySettings
) -> float:
    """Return the cell size that resolves the shortest wavelengths in a region of `size_mm`.

    In a large region, rare voxels contribute little error, so the shortest wavelength of the others sets the cell.
    """
    return _choose_cell_mm(
        min_wavelength_mm / settings.min_cells_per_wavelength,
        common_wavelength_mm / settings.large_cells_per_wavelength,
        size_mm,
        settings,
    )


def _get_size_mm(bounds: Floats) -> float:
    return float(np.ptp(bounds, axis=0).max())


def _get_background_constraints(
    media: PropagationMedia,
    plane_wave: PlaneWave | None,
    core_bounds: Floats,
    domain_bounds: Floats,
    settings: AccuracySettings,
) -> Iterator[CellSizeConstraint]:
    max_cell_mm = media.compute_min_wavelength_mm(media.background) / settings.min_cells_per_wavelength
    yield domain_bounds, max_cell_mm, "background"
    if plane_wave:  # coarse cells would reflect the scattered wave back onto the scene
        is_propagation_axis = np.arange(3) == plane_wave.axis_indices[0]
        yield domain_bounds, np.where(is_propagation_axis, max_cell_mm / 3, np.inf), "plane_wave"
    wavenumber, size_mm = media.compute_background_wavenumber(media.max_frequency_hz), _get_size_mm(core_bounds)
    path_mm = compute_path_length_mm(wavenumber, size_mm, ECHO_ATTENUATION_NP)
    cell_mm = _compute_wavelength_cell_mm(wavenumber, size_mm, path_mm, settings)
    yield core_bounds + _SIDE_SIGNS * settings.padding_cells * cell_mm, cell_mm, "background"


def _get_wavelength_constraints(
    sensitivity: Sensitivity, core_bounds: Floats, settings: AccuracySettings
) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that resolve the wavelength in each dielectric body and zone."""
    layout, media = sensitivity.layout, sensitivity.media
    for body in media.bodies:
        wavelength_mm = media.compute_min_wavelength_mm(body.mixture_table)
        size_mm, extended_bounds = _get_size_mm(body.geometry.get_bounds()), body.geometry.get_extended_bounds()
        max_cell_mm = wavelength_mm / count_coarsest_cells(settings, layout.mesh.refinement)
        common_wavenumber = np.quantile(
            np.abs(media.sample_wavenumbers(body, media.max_frequency_hz)), 1 - _RARE_FRACTION
        )
        common_wavelength_mm = min(
            float(2 * np.pi / common_wavenumber),
            _MAX_RARE_WAVELENGTH_RATIO * wavelength_mm,
            max_cell_mm * settings.large_cells_per_wavelength,
        )
        cell_mm = _compute_max_cell_mm(wavelength_mm, common_wavelength_mm, size_mm, settings)
        yield from sensitivity.relax_constraint(body, extended_bounds, cell_mm, max_cell_mm, is_mean=False)
        bounds = np.clip(extended_bounds, *core_bounds) if body.focus_bounds_mm is None else body.focus_bounds_mm
        wavenumber = media.compute_mean_wavenumber(body, media.max_frequency_hz)
        path_mm = _estimate_path_mm(layout, body, wavenumber, _get_size_mm(bounds))
        cell_mm = _compute_wavelength_cell_mm(wavenumber, size_mm, path_mm, settings)
        crossing_mm = _estimate_crossing_mm(sensitivity, body, size_mm / cell_mm / count_small_region_cells(settings))
        yield from sensitivity.relax_constraint(body, bounds, cell_mm, max_cell_mm, True, crossing_mm)
    for zone in layout.zones:
        wavelength_mm = min(
            media.compute_min_wavelength_mm(MixtureTable.from_material(name)) for name in zone.materials
        )
        cell_mm = _compute_max_cell_mm(wavelength_mm, wavelength_mm, _get_size_mm(zone.bounds_mm), settings)
        # An inclusion's signal depends on the fine structure of the voxels that it replaces, far more than S does.
        if any(
            len(body.mixture_table.weights) > 1 and has_overlap(body.geometry.get_bounds(), zone.bounds_mm)
            for body in media.bodies
        ):
            cell_mm = wavelength_mm / settings.min_cells_per_wavelength
        yield zone.bounds_mm, cell_mm, zone.name


def _estimate_path_mm(layout: Layout, body: Body, wavenumber: complex, size_mm: float) -> float:
    """Return the distance that a wave travels in `body`, of `size_mm`, before it leaves or no longer matters.

    A uniform body returns the wave from its far side, which doubles the path. A mixture of tissues scatters it in all
    directions, so its path is the mean chord, which is 2/3 of a sphere's diameter.
    """
    centres_mm = np.array([port.get_bounds().mean(axis=0) for port in layout.ports.values()]).reshape(-1, 3)
    is_bounded = np.isfinite(body.geometry.get_extended_bounds()).all()
    is_bypassed = is_bounded and not body.geometry.sample_material_indices(centres_mm).any()
    path_mm = size_mm * (2 if len(body.mixture_table.weights) == 1 else 2 / 3)
    return compute_path_length_mm(wavenumber, path_mm, _BYPASSED_ATTENUATION_NP if is_bypassed else ECHO_ATTENUATION_NP)


def _estimate_crossing_mm(sensitivity: Sensitivity, body: Body, relative_size: float) -> float:
    """Return the least thickness of a large solid body, over which a wave from outside accumulates its phase error.

    It is 0 for a body that a later one may reduce to a shell. It fades to 0 as `relative_size`, which is the body's
    size over that of a small region, falls from 2 to 1. It also fades as the sources come to span the body, since a
    wave that creeps around it then carries the signal.
    """
    bounds, media = body.geometry.get_bounds(), sensitivity.media
    later_bounds = np.array([other.geometry.get_bounds() for other in media.bodies[media.bodies.index(body) + 1 :]])
    if len(later_bounds) and find_overlaps(later_bounds, bounds).any():
        return 0
    extents_mm, spanned_mm = np.ptp(bounds, axis=0), np.ptp(np.clip(sensitivity.source_hull, *bounds), axis=0)
    spanned_fraction = np.max(spanned_mm / np.maximum(extents_mm, 1e-9))
    return float(extents_mm.min() * np.clip([relative_size - 1, 2 - 2 * spanned_fraction], 0, 1).prod())


def _get_dielectric_constraints(
    dielectrics: list[Body],
    zones: Sequence[Zone],
    settings: AccuracySettings,
    min_cell_mm: float,
    interface_axes: dict[Body, Mask],
) -> Iterator[CellSizeConstraint]:
    """Yield the constraints that resolve the shape of each dielectric body, and of each zone's smallest inclusion."""
    for body in dielectrics:
        widths_mm = body.geometry.get_feature_sizes()
        if isinstance(body.geometry, Box):
            # Averaging is exact for a flat film, which can therefore lie inside a cell.
            cell_sizes_mm = np.where(interface_axes.get(body, True), widths_mm / settings.cells_across_flat, np.inf)
            yield (
                body.geometry.get_extended_bounds(),
                np.where(cell_sizes_mm < 4 * min_cell_mm, np.inf, cell_sizes_mm),
                body.name,
            )
        elif isinstance(body.geometry, Plate):
            is_normal_axis = np.arange(3) == body.geometry.pose.normal_axis
            cell_sizes_mm = widths_mm / np.where(
                is_normal_axis | body.geometry.is_rectilinear, settings.cells_across_flat, settings.cells_across_curved
            )
            yield (
                body.geometry.get_bounds(),
                np.where(cell_sizes_mm < 4 * min_cell_mm, np.inf, cell_sizes_mm),
                body.name,
            )
        else:
            cell_count = settings.cells_across_curved if body.geometry.get_boundary_planes(0) is None else 2
            yield body.geometry.get_bounds(), np.maximum(widths_mm / cell_count, min_cell_mm), body.name
    for zone in zones:
        yield zone.bounds_mm, zone.min_width_mm / settings.cells_across_tumour, zone.name
