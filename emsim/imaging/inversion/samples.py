"""The inversion of a dataset's samples, on one image grid."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from emsim.core.constants import EPSILON_0, GHZ, MM, Floats, Integers, Mask
from emsim.core.errors import InputError, suggest_name
from emsim.datasets.storage.reader import Dataset
from emsim.formats.array_files import read_array
from emsim.imaging.inversion import planning
from emsim.imaging.inversion.domain import Domain, build_cube, resample_image
from emsim.imaging.inversion.methods import Task, solve_task
from emsim.imaging.inversion.regularisers import REGULARISERS as REGULARISERS
from emsim.imaging.inversion.scans import SCATTERED_2D, TOTAL_2D, Scan, read_scan
from emsim.scene.solution import ProgressCallback, ignore_progress

_logger = logging.getLogger(__name__)

INVERSION_METHODS = ("gauss-newton", "born", "contrast-source")
OUTLINE = "outline"
_MIN_ANTENNA_COUNT = 4
_MAX_VOXEL_COUNTS = {2: 256, 3: 96}  # along each axis
_MAX_FREQUENCY_COUNT = 32
_MAX_SURVEY_COUNT = 8
_MAX_RESIDUAL = 0.35
_MAX_ELECTRICAL_CLEARANCE = 40
"""If k times the antennas' distance from the centre is smaller, the image of a large dataset fills their ring."""


@dataclass(frozen=True, eq=False)
class InversionPlan:
    """The choices that all samples share."""

    method: str
    regulariser: str
    grid: Domain
    """The grid of the images. In 2D, a sample is solved on the disc that holds its own scatterer."""
    frequency_indices: Integers
    reference_hz: float
    """The frequency of the maps."""
    prior: str | Mask | None
    description: str

    @property
    def axes_m(self) -> tuple[Floats, ...]:
        return tuple(axis_mm * MM for axis_mm in self.grid.axes_mm)


@dataclass(frozen=True, eq=False)
class Reconstruction:
    permittivity: Floats
    conductivity_s_m: Floats
    peak_position_m: Floats
    relative_residual: float
    """The RMS over the frequencies of |S_image - S_measured| / |S_measured|, for the scattered field."""


def suits_inversion(dataset: Dataset) -> bool:
    """Return whether the dataset is 2D and multistatic, so that inversion is cheap and well posed."""
    is_2d = dataset.attributes["quantity"] in (SCATTERED_2D, TOTAL_2D)
    return is_2d and min(dataset.s.shape[-2:]) >= _MIN_ANTENNA_COUNT


def plan_inversion(
    dataset: Dataset,
    *,
    method: str = "gauss-newton",
    image_size_mm: float | None = None,
    voxel_mm: float | None = None,
    regulariser: str | None = None,
    frequencies_ghz: Sequence[float] | None = None,
    prior: str | Path | None = None,
) -> InversionPlan:
    """Choose what is not given, from the antennas' positions and the data of a few samples."""
    _require_options(method, regulariser, {"image_size_mm": image_size_mm, "voxel_mm": voxel_mm})
    _require_antenna_model(dataset)
    rows = np.unique(np.linspace(0, len(dataset) - 1, _MAX_SURVEY_COUNT).astype(int))
    scans = [read_scan(dataset, int(row)) for row in rows]
    given_indices = None if frequencies_ghz is None else _find_frequencies(dataset.frequency, frequencies_ghz)
    if given_indices is not None:
        scans = [scan.select_frequencies(given_indices) for scan in scans]
    center_mm, width_mm, solved_width_mm = _choose_image_region(scans, len(dataset), image_size_mm)
    scan, indices = scans[0], given_indices
    if indices is None:
        scan = scan.select_frequencies(indices := planning.choose_frequencies(scan, solved_width_mm))
    voxel_mm = voxel_mm or planning.choose_voxel_size_mm(scan, solved_width_mm)
    planning.require_resolved_background(scan, voxel_mm, str(dataset.path))
    if (voxel_count := max(width_mm, solved_width_mm) / voxel_mm) > (limit := _MAX_VOXEL_COUNTS[len(center_mm)]):
        cause = f"give {voxel_count:,.0f} voxels along each axis, and the limit is {limit}"
        raise InputError("image_size_mm and voxel_mm", cause, "Use a smaller image or larger voxels.")
    grid = build_cube(center_mm, width_mm, voxel_mm)
    reference_hz, regulariser = float(scan.frequencies_hz[[0, -1]].mean()), regulariser or REGULARISERS[0]
    description = (
        f"{method}{'' if method == 'contrast-source' else f' with the {regulariser} regulariser'}, "
        f"on {' × '.join(map(str, grid.support.shape))} voxels of {voxel_mm:g} mm, "
        f"from {', '.join(f'{value / GHZ:.4g}' for value in scan.frequencies_hz)} GHz; "
        f"the maps are at {reference_hz / GHZ:.4g} GHz"
    )
    return InversionPlan(
        method, regulariser, grid, indices, reference_hz, _read_prior(prior, dataset, grid), description
    )


def _require_options(method: str, regulariser: str | None, lengths_mm: dict[str, float | None]) -> None:
    for key, name, choices in (("method", method, INVERSION_METHODS), ("regulariser", regulariser, REGULARISERS)):
        if name is not None and name not in choices:
            raise InputError(key, f"cannot be '{name}'", suggest_name(name, choices))
    if regulariser and method == "contrast-source":
        raise InputError("regulariser", "does not apply to contrast-source", "Omit it, or use gauss-newton.")
    for key, length_mm in lengths_mm.items():
        if length_mm is not None and not 0 < length_mm < np.inf:
            raise InputError(key, f"cannot be {length_mm}", "Give a positive number.")


def _require_antenna_model(dataset: Dataset) -> None:
    is_2d = dataset.attributes["quantity"] in (SCATTERED_2D, TOTAL_2D)
    if not is_2d and not (dataset.recipe and "port_position_m" in dataset.geometry):
        cause = "has no model of its antennas, which an inversion needs"
        raise InputError(str(dataset.path), cause, "Use a radar method, or a simulated dataset with ports or probes.")
    _, view_count, _, receiver_count, transmitter_count = dataset.s.shape
    if view_count * max(receiver_count, transmitter_count) < _MIN_ANTENNA_COUNT:
        cause = f"has fewer than {_MIN_ANTENNA_COUNT} antenna positions, which is too few for an inversion"
        raise InputError(str(dataset.path), cause, "Use more antennas, or more views.")


def _find_frequencies(frequencies_hz: Floats, requested_ghz: Sequence[float]) -> Integers:
    if not 1 <= len(requested_ghz) <= _MAX_FREQUENCY_COUNT:
        raise InputError("frequencies_ghz", f"has {len(requested_ghz)} values", f"Give 1 to {_MAX_FREQUENCY_COUNT}.")
    indices = [int(np.abs(frequencies_hz / GHZ - value).argmin()) for value in requested_ghz]
    for value, nearest_ghz in zip(requested_ghz, frequencies_hz[indices] / GHZ, strict=True):
        if not abs(value - nearest_ghz) <= 0.01 * nearest_ghz:
            raise InputError(
                "frequencies_ghz", f"{value:g} is not in the dataset", f"The nearest is {nearest_ghz:.6g}."
            )
    return np.unique(indices)


def _choose_image_region(scans: Sequence[Scan], row_count: int, size_mm: float | None) -> tuple[Floats, float, float]:
    """Return the image's centre and width, and the width of the region that is solved for, in mm."""
    if scans[0].antennas_mm.shape[1] == 3:
        ports_mm = np.concatenate([scan.antennas_mm for scan in scans])
        width_mm = size_mm or float(np.ptp(ports_mm, axis=0).max())
        if not width_mm:
            raise InputError("image_size_mm", "is missing, and all ports are at one point", "Give it.")
        return (ports_mm.min(axis=0) + ports_mm.max(axis=0)) / 2, width_mm, width_mm
    center_mm, clearance_mm = planning.locate_free_disc(scans[0])
    if clearance_mm < 0.1 / abs(scans[0].wavenumbers[-1]):
        raise InputError("probes", "leave no free region to image", "Place them around the origin, or use radar.")
    solved_width_mm = width_mm = 2 * max(planning.estimate_scatterer_extent(scan).radius for scan in scans)
    if row_count > len(scans):  # a sample outside the survey may be larger
        is_near = clearance_mm * abs(scans[0].wavenumbers[0]) < _MAX_ELECTRICAL_CLEARANCE
        width_mm = min(2 * clearance_mm, width_mm * (3 if is_near else 1.5))
    return center_mm, size_mm or width_mm, solved_width_mm


def _read_prior(prior: str | Path | None, dataset: Dataset, grid: Domain) -> str | Mask | None:
    if prior is None:
        return None
    if prior == OUTLINE:
        if "tissue" not in dataset.labels:
            remedy = "Generate it with [labels] size_mm and shape, or give the path of a mask."
            raise InputError(str(dataset.path), "has no tissue map, from which the outline is taken", remedy)
        return OUTLINE
    mask = read_array(Path(prior), None)
    if mask.shape != grid.support.shape or mask.dtype.kind not in "biuf" or not np.any(mask > 0):
        remedy = f"Give an array of the image's shape, {grid.support.shape}, that is positive inside the body."
        raise InputError(str(prior), f"has the shape {mask.shape}, or marks no voxel", remedy)
    return np.asarray(mask > 0)


def _apply_prior(domain: Domain, dataset: Dataset, row: int, plan: InversionPlan) -> Domain:
    """Return the voxels of `domain` that the body fills by more than about a quarter."""
    mask, axes_mm = plan.prior, plan.grid.axes_mm
    if isinstance(mask, str):
        mask = dataset.labels["tissue"][row] != 0
        axes_mm = [dataset.file[axis][:] / MM for axis in "xyz"[: domain.support.ndim]]
    sizes = [max(round(domain.voxel_mm / (np.diff(axis[:2]).sum() or np.inf)), 1) | 1 for axis in axes_mm]
    coverage = resample_image(ndimage.uniform_filter(np.asarray(mask, np.float32), sizes), axes_mm, domain.axes_mm)
    return domain.restrict_support(coverage[domain.support] > 0.25)


def invert_sample(
    dataset: Dataset,
    row: int,
    plan: InversionPlan,
    report_progress: ProgressCallback = ignore_progress,
    thread_count: int | None = None,
) -> Reconstruction:
    """Return the maps of one sample. `thread_count` is that of a 3D solve, and defaults to the number of cores."""
    scan, domain, noise_fraction = read_scan(dataset, row), plan.grid, 0.0
    conductivity_per_loss = 2 * np.pi * plan.reference_hz * EPSILON_0
    properties = scan.background.real - 1j * scan.background_conductivity_s_m / conductivity_per_loss
    background = complex(np.interp(plan.reference_hz, scan.frequencies_hz, properties))
    scan = scan.select_frequencies(plan.frequency_indices)
    change, relative_residual = np.zeros(domain.support.shape, complex), 0.0
    has_signal = np.nan_to_num(scan.s).any(axis=(1, 2, 3))
    if has_signal.any():
        scan = scan.select_frequencies(np.flatnonzero(has_signal))
        if domain.support.ndim == 2:
            radius_mm, noise_fraction = planning.estimate_scatterer_extent(scan)
            if plan.prior is not None:
                radius_mm = planning.locate_free_disc(scan)[1]
            radius_mm = min(radius_mm, _MAX_VOXEL_COUNTS[2] * domain.voxel_mm / 2)
            domain = planning.build_disc(scan, radius_mm, domain.voxel_mm)
        if plan.prior is not None:
            domain = _apply_prior(domain, dataset, row, plan)
    if has_signal.any() and domain.support.any():
        domain = domain.crop_to_support()
        task = Task(
            scan, domain, plan.reference_hz, plan.regulariser, plan.prior is not None, noise_fraction, thread_count
        )
        values, relative_residual = solve_task(task, plan.method, report_progress)
        if plan.method == INVERSION_METHODS[0] and relative_residual > max(_MAX_RESIDUAL, 1.5 * noise_fraction):
            message = "Sample %d: the image leaves %.0f %% of the scattered field unexplained, so it may be wrong."
            _logger.warning(message, dataset.sample[row], 100 * relative_residual)
        change = resample_image(values, domain.axes_mm, plan.grid.axes_mm)
    report_progress(1.0)
    permittivity = background + change
    conductivity_s_m = np.maximum(-permittivity.imag, 0) * conductivity_per_loss
    return Reconstruction(
        np.maximum(permittivity.real, 1).astype(np.float32),
        conductivity_s_m.astype(np.float32),
        _locate_peak(np.abs(permittivity) - abs(background), plan.grid) * MM,
        relative_residual,
    )


def _locate_peak(excess: Floats, grid: Domain) -> Floats:
    """Return the centroid in mm of the region around the largest |ε|, or around the smallest if none stands out."""
    if not excess.any():
        return grid.center_mm
    if excess.max() < -0.1 * excess.min():
        excess = -excess
    excess = ndimage.gaussian_filter(excess, 1, mode="constant")
    regions, _ = ndimage.label(excess >= 0.7 * excess.max())
    return np.asarray(replace(grid, support=regions == regions.flat[excess.argmax()]).points_mm.mean(axis=0))
