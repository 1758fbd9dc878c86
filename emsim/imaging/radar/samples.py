"""The radar image of one sample of a dataset. It reads the scans, the antenna positions and the background only."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from emsim.core.constants import LIGHT_SPEED, MM, Complexes, Floats
from emsim.core.errors import InputError, suggest_name
from emsim.datasets.storage.reader import Dataset
from emsim.imaging.radar import beamformers
from emsim.imaging.radar.artefacts import SINGLE_SCAN_REMOVALS
from emsim.imaging.radar.channels import Channels
from emsim.imaging.radar.echoes import Echoes
from emsim.imaging.radar.estimation import TYPICAL_INDEX, MediumEvidence, estimate_media
from emsim.imaging.radar.grids import Axes, build_axes, compute_depths, list_points
from emsim.imaging.radar.media import Medium
from emsim.imaging.radar.peaks import locate_peak, smooth_by_uncertainty
from emsim.imaging.radar.references import ReferenceScans
from emsim.imaging.setups import read_antenna_positions, read_background_permittivity

RADAR_METHODS = ("matched-filter", *beamformers.SINGLE_MEDIUM_METHODS)
ARTEFACT_REMOVALS = ("twin", "adipose", "empty", *SINGLE_SCAN_REMOVALS, "none")
_MAX_PERMITTIVITY = 200
_SEARCH_POINT_COUNT = 4096
_MIN_ISOLATED_COHERENCE = 0.5
_ISOLATED = "none needed"
_MIN_ADAPTIVE_GROUP_SIZE, _MIN_ADAPTIVE_BANDWIDTH_HZ = 36, 4e9


@dataclass(frozen=True)
class RadarOptions:
    """None selects a default from the data. `emsim.image` describes the options."""

    method: str = RADAR_METHODS[0]
    artefact_removal: str | None = None
    reference_sample: int | None = None
    background_permittivity: float | None = None
    body_permittivity: float | None = None
    body_radius_mm: float | None = None
    is_for_training: bool = False
    """True uses no reference that a patient cannot provide, and images simulated and measured scans alike."""

    def __post_init__(self) -> None:
        if self.artefact_removal not in (None, *ARTEFACT_REMOVALS):
            remedy = suggest_name(str(self.artefact_removal), ARTEFACT_REMOVALS)
            raise InputError("artefact_removal", f"cannot be '{self.artefact_removal}'", remedy)
        for name in ("background_permittivity", "body_permittivity"):
            if (value := getattr(self, name)) is not None and not 1 <= value <= _MAX_PERMITTIVITY:
                raise InputError(name, f"cannot be {value:g}", f"Give a value from 1 to {_MAX_PERMITTIVITY}.")


class RadarImage(NamedTuple):
    intensity: Floats
    peak_position_m: Floats
    artefact_removal: str
    medium_permittivity: float
    """Of the body, or of the one medium."""
    body_radius_m: float
    """NaN for one medium."""


def read_channels(dataset: Dataset, row: int) -> Channels:
    receivers_m, transmitters_m = read_antenna_positions(dataset, row)
    is_measured = np.isfinite(dataset.s[row]).all(axis=1)
    if is_measured.shape[1:] != (receivers_m.shape[1], transmitters_m.shape[1]):
        cause = f"holds {dataset.attributes['quantity']}, which have no transmitter positions"
        raise InputError(str(dataset.path), cause, "Use a dataset whose sources are ports or 2D probes.")
    if not is_measured.any():
        raise InputError("s", "has no channel with finite values", "Leave this sample out.")
    port_axes = dataset.geometry["port_axis"][row] if "port_axis" in dataset.geometry else None
    channels = Channels.from_geometry(receivers_m, transmitters_m, is_measured, port_axes)
    if len(channels.array.positions_m) < 3:
        cause = "has fewer than 3 antenna positions, which cannot locate an echo"
        raise InputError(str(dataset.path), cause, "Use more antennas, or more views.")
    return channels


def choose_axes(dataset: Dataset, options: RadarOptions, size_mm: float | None, voxel_mm: float | None) -> Axes:
    """Return the grid of all samples. It is that of the file's first row, so it does not depend on a selection."""
    dataset = Dataset(dataset.path)
    background = read_background_permittivity(dataset)
    default_permittivity = max(TYPICAL_INDEX**2, 1 if background is None else float(background.real.mean()))
    permittivity = options.body_permittivity or options.background_permittivity or default_permittivity
    wavelength_m = LIGHT_SPEED / dataset.frequency.max() / np.sqrt(permittivity)
    return build_axes(read_channels(dataset, 0), wavelength_m, size_mm and size_mm * MM, voxel_mm and voxel_mm * MM)


class RadarImager:
    """Images the rows of one dataset on one grid. Several threads may call `image_row`."""

    def __init__(self, dataset: Dataset, options: RadarOptions, axes_m: Axes) -> None:
        self.dataset, self.options, self.axes_m = dataset, options, axes_m
        self._references, self._points_m = ReferenceScans(dataset), list_points(axes_m)
        imaged_axis_count = sum(len(axis_m) > 1 for axis_m in axes_m)
        count = round((2 * _SEARCH_POINT_COUNT) ** (1 / imaged_axis_count))
        self._search_points_m = list_points(
            tuple(np.linspace(axis_m[0], axis_m[-1], count if len(axis_m) > 1 else 1) for axis_m in axes_m)
        )

    def image_row(self, row: int) -> RadarImage:
        dataset, options = self.dataset, self.options
        channels = read_channels(dataset, row)
        has_chest_wall = not dataset.recipe and not options.is_for_training
        is_enclosed = (depths := compute_depths(channels.array, self._points_m, has_chest_wall)) > 0
        search_points_m = self._search_points_m[
            compute_depths(channels.array, self._search_points_m, has_chest_wall) > 0
        ]
        if not is_enclosed.any() or not len(search_points_m):
            remedy = "Give the size in mm of the region that the antennas surround."
            raise InputError("image_size_mm", "gives no point within the antennas", remedy)
        background = read_background_permittivity(dataset, row)
        scan = Echoes(channels, dataset.frequency, _gather_spectra(channels, dataset.s[row]))
        empty_s = self._references.read_empty_scan(row, background)
        empty_spectra = None if empty_s is None else _gather_spectra(channels, empty_s)
        permittivity = options.background_permittivity or (None if background is None else complex(background.mean()))
        removal, echoes = self._remove_artefacts(row, scan, empty_spectra, permittivity, search_points_m)
        evidence = self._collect_evidence(scan, empty_spectra, permittivity, removal, echoes)
        media = estimate_media(evidence, echoes, search_points_m)
        medium, points_m, shape = media[len(media) // 2], self._points_m[is_enclosed], [*map(len, self.axes_m)]
        if options.method in beamformers.SINGLE_MEDIUM_METHODS:
            intensity: Floats = np.zeros(shape)
            intensity[is_enclosed.reshape(shape)] = beamformers.SINGLE_MEDIUM_METHODS[options.method](
                echoes, medium, points_m
            )
        else:
            values = beamformers.compute_matched_filter(echoes, media, points_m, depths[is_enclosed])
            images = np.zeros((len(values), len(is_enclosed)))
            images[:, is_enclosed] = values
            intensity = smooth_by_uncertainty(images.reshape(-1, *shape))
        intensity = intensity.astype(np.float32)
        peak_position_m = locate_peak(intensity, self.axes_m)
        return RadarImage(intensity, peak_position_m, removal, medium.tissue_index**2, medium.body_radius_m or np.nan)

    def _collect_evidence(
        self, scan: Echoes, empty_spectra: Complexes | None, permittivity: complex | None, removal: str, echoes: Echoes
    ) -> MediumEvidence:
        options, attributes = self.options, self.dataset.attributes
        has_body = bool(options.body_permittivity or options.body_radius_mm)
        if has_body and permittivity is None:
            cause = "is required with a body's permittivity or radius, because the dataset does not state it"
            raise InputError("background_permittivity", cause, "Give that of the medium around the body.")
        body_spectra, is_homogeneous = None, options.background_permittivity is not None
        if empty_spectra is not None and attributes.get("subtracted_reference") != "adipose":
            body_spectra = scan.spectra - empty_spectra
            # Without an artefact, the scatterer lies in the background itself.
            is_homogeneous |= removal in ("twin", _ISOLATED) and bool(
                np.linalg.norm(body_spectra - echoes.spectra) <= 1e-3 * np.linalg.norm(body_spectra)
            )
        return MediumEvidence(
            background_permittivity=permittivity,
            is_homogeneous=is_homogeneous and not has_body,
            body_permittivity=options.body_permittivity,
            body_radius_m=options.body_radius_mm and options.body_radius_mm * MM,
            has_antenna_delay=attributes["quantity"] == "port S-parameters",
            total_spectra=scan.spectra,
            empty_spectra=empty_spectra,
            body_spectra=body_spectra,
        )

    def _remove_artefacts(
        self, row: int, scan: Echoes, empty_spectra: Complexes | None, permittivity: complex | None, points_m: Floats
    ) -> tuple[str, Echoes]:
        """Return the name of the removal and its result. The default is the first that the data allows."""
        options, references, name = self.options, self._references, self.options.artefact_removal

        def subtract_scan(s: Complexes) -> Echoes:
            return replace(scan, spectra=scan.spectra - _gather_spectra(scan.channels, s))

        if options.reference_sample is not None:
            echoes = subtract_scan(references.read_sample_scan(options.reference_sample))
            if name in SINGLE_SCAN_REMOVALS:
                return f"reference and {name}", SINGLE_SCAN_REMOVALS[name](echoes)
            return "reference", echoes
        if name == "none":
            return name, scan
        is_automatic = name is None and not options.is_for_training
        # A measured twin exists only for a scan with a tumour, so as a default it would reveal the label.
        has_simulated_twin = is_automatic and "s_twin" in self.dataset.names
        if (name == "twin" or has_simulated_twin) and (s := references.read_twin_scan(row)) is not None:
            return "twin", subtract_scan(s)
        if (name == "adipose" or is_automatic) and (s := references.read_adipose_scan(row)) is not None:
            return "adipose", subtract_scan(s)
        if name in (None, "adipose") and self.dataset.attributes.get("subtracted_reference") == "adipose":
            return "adipose", scan
        if name in (None, "rotation") and (partner := references.read_rotated_scan(row)):
            return "rotation", replace(subtract_scan(partner[0]), partner_angle_rad=partner[1])
        if name in ("twin", "adipose") or (name == "empty" and empty_spectra is None):
            cause = f"'{name}' needs a reference scan, which this sample lacks"
            remedy = "Name one with --reference-sample, or generate the dataset with the key calibration."
            raise InputError("artefact_removal", cause, remedy)
        echoes = scan if empty_spectra is None else replace(scan, spectra=scan.spectra - empty_spectra)
        if name == "empty":
            return name, echoes
        if name is None:
            if _is_isolated_scatterer(echoes, permittivity, points_m):
                return _ISOLATED, echoes
            if not scan.channels.is_symmetric and len(scan.frequency_hz) < 4:
                return "none" if empty_spectra is None else "empty", echoes
            name = _choose_single_scan_removal(scan)
        return name, SINGLE_SCAN_REMOVALS[name](echoes)


def _gather_spectra(channels: Channels, s: Complexes) -> Complexes:
    return channels.gather_spectra(np.nan_to_num(s))


def _choose_single_scan_removal(scan: Echoes) -> str:
    """An adaptive filter follows an irregular skin, but needs close neighbours and a pulse shorter than the body."""
    if not scan.channels.is_symmetric:
        return "svd"
    is_dense = np.diff(scan.channels.group_offsets).min() >= _MIN_ADAPTIVE_GROUP_SIZE
    is_wideband = len(scan.frequency_hz) >= 4 and np.ptp(scan.frequency_hz) >= _MIN_ADAPTIVE_BANDWIDTH_HZ
    return "adaptive" if is_dense and is_wideband else "average"


def _is_isolated_scatterer(echoes: Echoes, permittivity: complex | None, points_m: Floats) -> bool:
    """Return whether one point in the background focuses most of the energy, so that the scan has no skin echo."""
    if permittivity is None or len(echoes.channels.group_offsets) <= 2:
        return False
    echoes = beamformers.condition_spectra(echoes)
    peak = beamformers.compute_das(echoes, Medium(np.sqrt(complex(permittivity)).real), points_m).max()
    return bool(peak > _MIN_ISOLATED_COHERENCE * np.mean(np.abs(echoes.spectra)) ** 2)
