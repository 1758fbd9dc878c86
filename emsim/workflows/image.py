"""`image`: radar images or property maps of a dataset's samples."""

import logging
from collections.abc import Callable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emsim.core.constants import AXES, MM, Array, Floats
from emsim.core.errors import EmsimError, InputError, suggest_name
from emsim.core.machine import get_core_count, require_memory
from emsim.core.output_kinds import IMAGES
from emsim.core.outputs import Inputs, Output, prepare_output
from emsim.datasets.recipes.command_inputs import collect_dataset_inputs
from emsim.datasets.storage.reader import Dataset, open_dataset
from emsim.datasets.storage.result_files import open_result
from emsim.scene.solution import ProgressCallback
from emsim.simulation.result import Result

_logger = logging.getLogger(__name__)


class _Plan(NamedTuple):
    axes_m: tuple[Floats, ...]
    description: str
    worker_count: int
    image_row: Callable[[int, ProgressCallback], Mapping[str, Any]]


def _ignore_counts(completed_count: float, total_count: float) -> None:
    pass


def image(
    data: Dataset | Result | str | Path,
    output: str | Path | None = None,
    *,
    method: str | None = None,
    image_size_mm: float | None = None,
    voxel_mm: float | None = None,
    artefact_removal: str | None = None,
    reference_sample: int | None = None,
    background_permittivity: float | None = None,
    body_permittivity: float | None = None,
    body_radius_mm: float | None = None,
    regulariser: str | None = None,
    frequencies_ghz: Sequence[float] | None = None,
    prior: str | Path | None = None,
    split: str | None = None,
    sample: int | Sequence[int] | None = None,
    picture: str | Path | None = None,
    workers: int | None = None,
    progress: Callable[[float, float], None] = _ignore_counts,
) -> dict[str, Array]:
    """Image each sample in the frame of its own antenna positions, and return the arrays of the output file by name.

    They are `x`, `y` and in 3D `z` in metres, `sample`, `peak_position_m`, and the images with the axes (sample, x, y,
    z): `intensity` for radar, and `permittivity` and `conductivity_s_m` for an inversion.

    Args:
        data: A `Dataset`, its path, or a `Result`.
        output: A .npz file in which to save the arrays.
        method: For radar, "matched-filter", "das", "dmas" or "least-squares". For an inversion, "gauss-newton", "born"
            or "contrast-source". The default suits the data.
        image_size_mm: The side of the imaged square or cube.
        voxel_mm: The side of a voxel.
        artefact_removal: For radar, "twin", "adipose", "empty", "rotation", "average", "svd", "adaptive" or "none".
        reference_sample: For radar, the index of a sample whose scan is subtracted from every scan.
        background_permittivity: For radar, the relative permittivity of the one medium or, with one of the next two
            options, of the medium around the body. By default the media are estimated from each scan.
        body_permittivity: For radar, the relative permittivity of a round body.
        body_radius_mm: For radar, the radius of that body.
        regulariser: For an inversion, "total-variation", "smoothness" or "tikhonov".
        frequencies_ghz: For an inversion, the frequencies of the dataset to use.
        prior: For an inversion, "outline", or the path of a mask of the body on the image's grid.
        split: The one split to image. The default is all usable samples.
        sample: The index or indices of the samples to image.
        picture: A .png, .jpg, .svg or .pdf file in which to save a picture of up to 12 samples.
        workers: The number of threads. The default is the number of cores.
        progress: A function that is called with the completed and the total number of samples.
    """
    options: dict[str, Any] = {name: value for name, value in locals().items() if name != "data"}
    if isinstance(data, Result):
        with open_result(data) as dataset:
            return image(dataset, **options)
    for name in ("image_size_mm", "voxel_mm", "body_radius_mm", "workers"):
        if options[name] is not None and not 0 < options[name] <= 1e4:
            raise InputError(name, f"cannot be {options[name]}", "Give a positive number of at most 10,000.")
    dataset = _select_samples(data if isinstance(data, Dataset) else open_dataset(data, incomplete=True), split, sample)
    prepared_output, prepared_picture = _prepare_outputs(dataset, output, picture, prior)
    radar_options = {name: options[name] for name in _RADAR_OPTIONS if options[name] is not None}
    inversion_options = {name: options[name] for name in _INVERSION_OPTIONS if options[name] is not None}
    method, is_radar = _choose_method(dataset, method, radar_options, inversion_options)
    plan = (_plan_radar if is_radar else _plan_inversion)(
        dataset, method, image_size_mm, voxel_mm, workers, radar_options if is_radar else inversion_options
    )
    byte_count = len(dataset) * prod(map(len, plan.axes_m)) * (4 if is_radar else 8)
    remedy = "Select samples with --split or --sample, or raise --voxel-mm."
    require_memory(byte_count, str(dataset.path), f"the images of {len(dataset):,} samples", remedy)
    _logger.info("%s", method)
    images, tumour_centres_m = _compute_images(dataset, plan, progress)
    images |= {"method": np.array(method), "description": np.array(plan.description)}
    if prepared_output:
        prepared_output.write(lambda path: np.savez(path, allow_pickle=False, **images))
    if prepared_picture:
        from emsim.visualisation.image_plots import draw_images
        from emsim.visualisation.style import save_figure

        save_figure(draw_images(images, tumour_centres_m, f"{dataset.name}: {method}"), prepared_picture)
    return images


_RADAR_OPTIONS = (
    "artefact_removal",
    "reference_sample",
    "background_permittivity",
    "body_permittivity",
    "body_radius_mm",
)
_INVERSION_OPTIONS = ("regulariser", "frequencies_ghz", "prior")


def _select_samples(dataset: Dataset, split: str | None, sample: int | Sequence[int] | None) -> Dataset:
    dataset = dataset[dataset.indices(split)] if split else dataset
    if sample is not None:
        dataset = dataset[[dataset.find_row(index) for index in np.unique(sample).tolist()]]
    elif not split and (excluded_count := dataset.count_excluded_samples()):
        _logger.warning("%s samples are left out, as they are unconverged or not passive.", f"{excluded_count:,}")
        dataset = dataset.usable()
    if not len(dataset):
        raise InputError(str(dataset.path), "has no such samples", "See `emsim info`.")
    return dataset


def _prepare_outputs(
    dataset: Dataset, output: str | Path | None, picture: str | Path | None, prior: str | Path | None
) -> tuple[Output | None, Output | None]:
    if output and Path(output).suffix.lower() != ".npz":
        raise InputError(str(output), "is not a .npz file", "Use the suffix .npz, and --picture for a figure.")
    inputs = collect_dataset_inputs(dataset)
    inputs = Inputs([*inputs.paths, *([Path(prior)] if prior else [])], inputs.named_hashes)
    prepared_output = prepare_output(output, IMAGES, inputs) if output else None
    if not picture:
        return prepared_output, None
    from emsim.visualisation.style import prepare_figure_output

    return prepared_output, prepare_figure_output(picture)


def _choose_method(
    dataset: Dataset, method: str | None, radar_options: Mapping[str, Any], inversion_options: Mapping[str, Any]
) -> tuple[str, bool]:
    """Return the method, and whether it is radar. A twin isolates the tumour's echo, which only radar makes use of."""
    from emsim.imaging.inversion.samples import INVERSION_METHODS, suits_inversion
    from emsim.imaging.radar.samples import RADAR_METHODS

    if method is None:
        is_inversion = not radar_options and "s_twin" not in dataset.names and suits_inversion(dataset)
        method = (INVERSION_METHODS if is_inversion or inversion_options else RADAR_METHODS)[0]
    if method not in (methods := (*RADAR_METHODS, *INVERSION_METHODS)):
        raise InputError("method", f"cannot be '{method}'", suggest_name(method, methods))
    for name in inversion_options if method in RADAR_METHODS else radar_options:
        if name != "background_permittivity":
            raise InputError(name, f"does not apply to the method {method}", "Omit it, or choose another method.")
        _logger.warning("%s takes the background from the dataset, and does not use background_permittivity.", method)
    return method, method in RADAR_METHODS


def _plan_radar(
    dataset: Dataset, method: str, size_mm: float | None, voxel_mm: float | None, workers: int | None, options: Any
) -> _Plan:
    from emsim.imaging.radar.samples import RadarImager, RadarOptions, choose_axes

    radar_options = RadarOptions(method, **options)
    axes_m = choose_axes(dataset, radar_options, size_mm, voxel_mm)
    imager, step_mm = (
        RadarImager(dataset, radar_options, axes_m),
        max(np.diff(axis_m[:2]).sum() for axis_m in axes_m) / MM,
    )
    description = f"{method} radar, on {' × '.join(str(len(axis_m)) for axis_m in axes_m)} voxels of {step_mm:.3g} mm"
    return _Plan(axes_m, description, workers or get_core_count(), lambda row, _: imager.image_row(row)._asdict())


def _plan_inversion(
    dataset: Dataset, method: str, size_mm: float | None, voxel_mm: float | None, workers: int | None, options: Any
) -> _Plan:
    from emsim.imaging.inversion.samples import invert_sample, plan_inversion

    plan = plan_inversion(dataset, method=method, image_size_mm=size_mm, voxel_mm=voxel_mm, **options)
    # A 3D solve uses the threads itself, and needs too much memory for several to run at once.
    worker_count = 1 if len(plan.axes_m) == 3 else workers or get_core_count()
    return _Plan(
        plan.axes_m,
        plan.description,
        worker_count,
        lambda row, report_progress: vars(invert_sample(dataset, row, plan, report_progress, workers)),
    )


def _compute_images(
    dataset: Dataset, plan: _Plan, progress: Callable[[float, float], None]
) -> tuple[dict[str, Array], list[Floats | None]]:
    """Return the arrays of the output file, and the tumour centres of each row."""
    from emsim.imaging.parallel import map_rows
    from emsim.imaging.scores import read_tumours, score_image

    def image_and_score_row(row: int, report_progress: ProgressCallback) -> tuple[Mapping[str, Any], Floats | None]:
        try:
            values = plan.image_row(row, report_progress)
        except EmsimError as error:
            raise error.prefix_location(f"sample {dataset.sample[row]}") from error
        if (tumours := read_tumours(dataset, row)) is None:
            return values, None
        scores = score_image(tumours, plan.axes_m, values["peak_position_m"], values.get("intensity"))
        return {**values, **scores}, tumours[0]

    images: dict[str, Array] = dict(zip(AXES, plan.axes_m, strict=False)) | {"sample": dataset.sample}
    row_count, tumour_centres_m = len(dataset), []
    progress(0, row_count)
    results = map_rows(image_and_score_row, row_count, plan.worker_count, lambda count: progress(count, row_count))
    for row, (values, centres_m) in enumerate(results):
        for name, value in values.items():
            if name not in images:
                dtype = "U32" if isinstance(value, str) else np.asarray(value).dtype
                images[name] = np.empty((row_count, *np.shape(value)), dtype)
            images[name][row] = value
        tumour_centres_m.append(centres_m)
    return images, tumour_centres_m


def summarise_images(images: Mapping[str, Array]) -> dict[str, Any]:
    """Return what was chosen for the images of `image`, and the medians of their estimates and scores."""
    summary: dict[str, Any] = {"method": str(images["description"])}
    if "artefact_removal" in images:
        names, counts = np.unique(images["artefact_removal"], return_counts=True)
        shares = [f"{name} for {count:,}" for name, count in zip(names, counts, strict=True)]
        summary["artefact removal"] = str(names[0]) if len(names) == 1 else ", ".join(shares)
    for name, title, scale, unit in (
        ("medium_permittivity", "permittivity of the medium", 1, ""),
        ("body_radius_m", "radius of the body", 1 / MM, " mm"),
        ("relative_residual", "residual of S", 100, " %"),
        ("localisation_error_m", "localisation error", 1 / MM, " mm"),
        ("scr_db", "signal-to-clutter ratio", 1, " dB"),
        ("smr_db", "signal-to-mean ratio", 1, " dB"),
    ):
        if name in images and (values := scale * images[name][np.isfinite(images[name])]).size:
            spread = f" (the median of {len(values):,}, from {values.min():.3g} to {values.max():.3g})"
            summary[title] = f"{np.median(values):.3g}{unit}{spread if np.ptp(values) else ''}"
    if len(images["sample"]) == 1:
        summary["peak"] = f"{', '.join(f'{value:z.1f}' for value in images['peak_position_m'][0] / MM)} mm"
    return summary
