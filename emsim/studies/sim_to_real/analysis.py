"""The sim-to-real study. The measured tumours are used only for the scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import GHZ, Complexes, Floats, Integers
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.reader import Dataset
from emsim.learn.metrics import bootstrap
from emsim.scanners.calibration import compute_residual, fit_calibration
from emsim.studies.results import Curves, StudyResults, StudyRun, Table
from emsim.studies.sim_to_real.localiser import (
    SHARPNESSES,
    RingMatches,
    predict_positions_mm,
    simulate_tumours,
    subtract_orbit_means,
)
from emsim.studies.sim_to_real.measured_scans import MeasuredScans, read_measured_scans, resample_spectra
from emsim.studies.sim_to_real.ring_fields import RingFields
from emsim.studies.sim_to_real.scores import KERNEL_NAMES, compute_errors_mm, score_measured_scans

STUDY_NAME = "sim-to-real"
# An echo from the phantom travels up to 240 mm at a third of the speed of light. The whole scan also has earlier and
# later arrivals, and the simulated frequencies resolve a span of 4 ns.
_ECHO_DELAYS_S, _SCAN_DELAYS_S = (0, 2.6e-9), (-0.5e-9, 3.3e-9)
_VALIDATION_COUNT_PER_PHANTOM = 40


def derive_recipes(recipe: Recipe) -> dict[str, Recipe]:
    """Return the recipe with the antennas along the meridian, and with them along the ring."""
    array = recipe.to_tables()["array"] | {"roll_deg": 90}
    return {STUDY_NAME: recipe, f"{STUDY_NAME}-along-ring": recipe.replace(array=array, symmetry={"x": "electric"})}


@dataclass(frozen=True, eq=False)
class _Polarisation:
    """The simulated phantoms of one polarisation, and its calibration."""

    dataset: Dataset
    response: Complexes
    residuals: Floats
    """For each tumour-free scan and ring, the least residual of any phantom."""


def _calibrate_polarisation(dataset: Dataset, scans: MeasuredScans, channel_rings: Integers) -> _Polarisation:
    """Fit the response to each ring of each tumour-free scan with each phantom, and keep the best fit.

    The ports' own errors are not fitted, because an antenna's contact with the skin changes with the phantom.
    """
    frequency_hz, ring_count = dataset.frequency, channel_rings.max() + 1
    references = resample_spectra(scans.s[scans.plugs == 0], scans.frequency_hz, frequency_hz, _SCAN_DELAYS_S)
    residuals = np.zeros((len(dataset), len(references), ring_count))
    responses = np.zeros((*residuals.shape, len(frequency_hz)), complex)
    for row in range(len(dataset)):
        fields = RingFields.from_dataset(dataset, row)
        s = fields.compute_tumour_free_s(*fields.locate_antennas(scans.positions_mm), scans.channels)
        for index, ring in np.ndindex(residuals.shape[1:]):
            simulated, measured = (item[None, :, channel_rings == ring, None] for item in (s, references[index]))
            calibration = fit_calibration(simulated, measured, frequency_hz, with_ports=False)
            residuals[row, index, ring] = compute_residual(calibration.map_scans(simulated), measured)
            responses[row, index, ring] = calibration.response
    # A ring of few channels fits well by chance, so only the largest rings are candidates.
    is_candidate = (counts := np.bincount(channel_rings)) == counts.max()
    best_index = np.where(is_candidate, residuals, np.inf).argmin()
    return _Polarisation(dataset, responses.reshape(-1, len(frequency_hz))[best_index], residuals.min(axis=0))


def _estimate_drift_levels(tumour_free_changes: Complexes, orbits: Sequence[Integers]) -> Floats:
    """Return the RMS (frequency, channel) of each orbit in the tumour-free scans, as the median over the scans."""
    levels = np.zeros(tumour_free_changes.shape[1:], np.float32)
    for orbit in orbits:
        powers = np.mean(np.abs(tumour_free_changes[..., orbit]) ** 2, axis=-1, keepdims=True)
        levels[:, orbit] = np.sqrt(np.median(powers, axis=0))
    return np.maximum(levels, np.finfo(np.float32).eps * levels.max() + np.finfo(np.float32).tiny)


def _draw_complex_normals(rng: np.random.Generator, shape: tuple[int, ...]) -> Complexes:
    return np.asarray((rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2))


def analyse_datasets(datasets: dict[str, Dataset], run: StudyRun) -> StudyResults:
    assert run.measurement_directory
    scans, rng = read_measured_scans(run.measurement_directory), np.random.default_rng(run.seed)
    first_fields = RingFields.from_dataset(datasets[STUDY_NAME], 0)
    channel_rings = first_fields.locate_antennas(scans.positions_mm)[0][scans.channels[:, 0]]
    polarisations = [_calibrate_polarisation(dataset, scans, channel_rings) for dataset in datasets.values()]
    changes = resample_spectra(scans.recover_changes(), scans.frequency_hz, first_fields.frequency_hz, _ECHO_DELAYS_S)
    changes = subtract_orbit_means(changes, scans.orbits)
    drift_levels = _estimate_drift_levels(changes[scans.plugs == 0], scans.orbits)
    measured_features = changes / drift_levels
    simulated_phantoms = [(item, row) for item in polarisations for row in range(len(item.dataset))]

    def simulate_features(polarisation: _Polarisation, row: int, draw_count: int) -> tuple[Floats, Complexes]:
        fields = RingFields.from_dataset(polarisation.dataset, row)
        centres_mm, signals = simulate_tumours(fields, scans.positions_mm, scans.channels, draw_count, rng)
        scales = (polarisation.response[:, None] / drift_levels).astype(np.complex64)
        return centres_mm, subtract_orbit_means(signals, scans.orbits) * scales

    validation_parts = [
        simulate_features(*item, run.select_by_size(tiny=8, quick=40, paper=40)) for item in simulated_phantoms
    ]
    validation_mm, clean_features = (np.concatenate(arrays) for arrays in zip(*validation_parts, strict=True))
    rows = rng.permutation(len(validation_mm))[: _VALIDATION_COUNT_PER_PHANTOM * len(simulated_phantoms)]
    validation_mm, clean_features = validation_mm[rows], clean_features[rows]
    # Each channel gets a random factor that leaves the residual of a typical tumour-free scan, and then the drift.
    residual = min(float(np.median(np.min([item.residuals for item in polarisations], axis=(0, 2)))), 0.99)
    factors = np.sqrt(1 - residual**2) + residual * _draw_complex_normals(rng, (len(rows), 1, len(scans.channels)))
    drift = _draw_complex_normals(rng, clean_features.shape)
    queries = np.concatenate([measured_features, clean_features * factors + drift]).astype(np.complex64)
    queries, blocks = subtract_orbit_means(queries, scans.orbits), []
    for index, item in enumerate(simulated_phantoms):
        run.log_message(f"Simulating tumours in phantom {index + 1} of {len(simulated_phantoms)}")
        centres_mm, features = simulate_features(*item, run.select_by_size(tiny=20, quick=500, paper=2000))
        blocks.append(RingMatches.compare_features(queries, features, centres_mm, channel_rings))
    matches = RingMatches.join_tumours(blocks)
    validation_matches = matches.select_scans(slice(len(changes), None))
    sharpnesses, simulated_errors_mm = zip(
        *(_choose_sharpness(validation_matches, validation_mm, has_free_gains) for has_free_gains in KERNEL_NAMES),
        strict=True,
    )
    ring_heights_mm = first_fields.positions_mm[:, 2]
    results = score_measured_scans(
        scans,
        matches.select_scans(slice(len(changes))),
        sharpnesses,
        measured_features,
        ring_heights_mm,
        run.draw_count,
    )
    simulated_score = bootstrap(np.median, simulated_errors_mm[0], draws=run.draw_count)
    results.headline_scores.append(("Median error on simulated tumours, mm: the model", None, simulated_score))
    results.tables.append(_tabulate_calibration(scans, polarisations, ring_heights_mm))
    results.plots.append(
        Curves(
            "The calibrated response",
            "frequency, GHz",
            "phase, degrees",
            {
                name: (item.dataset.frequency / GHZ, np.degrees(np.unwrap(np.angle(item.response))))
                for name, item in zip(("along the meridian", "along the ring"), polarisations, strict=True)
            },
        )
    )
    results.notes.append(
        f"The model is a kernel regression on {len(matches.centres_mm):,} simulated tumours in "
        f"{len(simulated_phantoms)} phantoms. Simulated validation scans chose its sharpness, {sharpnesses[0]}. The "
        f"calibration and the drift come from the {np.count_nonzero(scans.plugs == 0)} scans without a tumour."
    )
    return results


def _choose_sharpness(matches: RingMatches, true_mm: Floats, has_free_gains: bool) -> tuple[float, Floats]:
    """Return the sharpness with the least mean error on simulated scans, and its errors in mm."""
    similarities = matches.compute_similarities(has_free_gains)
    errors_mm = {
        sharpness: compute_errors_mm(predict_positions_mm(similarities, matches.centres_mm, sharpness), true_mm)
        for sharpness in SHARPNESSES
    }
    return min(errors_mm.items(), key=lambda item: item[1].mean())


def _tabulate_calibration(scans: MeasuredScans, polarisations: Sequence[_Polarisation], heights_mm: Floats) -> Table:
    residuals = np.min([item.residuals for item in polarisations], axis=0)
    rows = [[str(name), *row] for name, row in zip(scans.phantoms[scans.plugs == 0], residuals, strict=True)]
    columns = [f"Ring at z = {height_mm:.0f} mm" for height_mm in heights_mm]
    return Table("Residual of the tumour-free scans after calibration", ("Phantom", *columns), rows)
