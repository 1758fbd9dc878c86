"""Calibrates a simulated scanner against measured references, and maps a simulated dataset onto the real scanner."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from emsim.core.errors import InputError, suggest_name
from emsim.core.files import write_atomically
from emsim.core.output_kinds import OutputKind
from emsim.core.outputs import prepare_output
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.reader import (
    DATASET_FILE,
    S_NAMES,
    STORED_SPLITS,
    Dataset,
    list_sample_arrays,
    open_dataset,
    read_physical_scales,
)
from emsim.datasets.storage.writer import (
    build_provenance,
    create_hdf5_file,
    finalise_dataset,
    initialise_file,
    write_rows,
)
from emsim.scanners.calibration import Calibration
from emsim.scanners.differences import CalibrationResult, compare_references

REPORT_FILE = "calibration.html"
MAX_REFERENCE_COUNT = 32
_REPORT = OutputKind("calibration", "the report of a calibration")
_MAX_POSITION_ERROR_FRACTION = 0.25  # of the array's extent; a port and a published phase centre differ by less

DatasetSource = str | Path | Dataset


def calibrate(
    simulated: DatasetSource,
    measured: DatasetSource,
    output: str | Path | None = None,
    *,
    references: Sequence[str | int] = (),
    apply_to: DatasetSource | None = None,
) -> CalibrationResult:
    """Fit the map from a simulated scanner to a real one, and describe what still differs.

    Args:
        simulated: A dataset or a stored result, with one sample for each reference in order, or one for all.
        measured: An imported dataset that holds the references, which are scans without a tumour.
        output: A directory for calibration.html, and for the dataset of `apply_to`.
        references: The file names or sample indices of the references in `measured`. The default is all its samples.
        apply_to: A simulated dataset of the same scanner. It is written to `output` as the real one would measure it.
    """
    if apply_to is not None and output is None:
        raise InputError("output", "is missing", "Name the directory for the mapped dataset.")
    report = None if output is None else prepare_output(Path(output, REPORT_FILE), _REPORT)
    if output and apply_to is not None and any(Path(output, name).exists() for name in (DATASET_FILE, "shards")):
        raise InputError(str(output), "already holds a dataset", "Choose another directory.")
    with ExitStack() as stack:

        def open_source(source: DatasetSource) -> Dataset:
            return source if isinstance(source, Dataset) else stack.enter_context(open_dataset(source))

        simulated, measured = open_source(simulated), open_source(measured)
        names = [*(measured.parameters["file"][:] if "file" in measured.parameters else map(str, measured.sample))]
        rows = [_find_reference(measured, names, reference) for reference in references] or list(range(len(measured)))
        _require_references(simulated, measured, rows)
        targets = [] if apply_to is None else [open_source(apply_to)]
        for dataset in (simulated, *targets):
            _require_same_scanner(dataset, measured, rows[0])
        measured_s = measured.s[rows]
        simulated_s = np.broadcast_to(simulated.s_clean[:], measured_s.shape)
        result = compare_references(simulated_s, measured_s, measured.frequency)
        if output is not None and report:
            from emsim.visualisation.calibration_report import render_calibration_report  # imports Matplotlib

            report.write(render_calibration_report(result, [names[row] for row in rows]))
            for dataset in targets:
                inputs = [item.path for item in (dataset, simulated, measured)]
                _write_mapped_dataset(dataset, result.calibration, Path(output, DATASET_FILE), inputs)
    return result


def _find_reference(measured: Dataset, names: list[str], reference: str | int) -> int:
    for row, name in enumerate(names):
        if str(reference).lower() in (name.lower(), Path(name).stem.lower()) and isinstance(reference, str):
            return row
    if str(reference).isdecimal():
        return measured.find_row(int(reference))
    raise InputError(f"reference {reference}", f"is not in {measured.path}", suggest_name(str(reference), names))


def _require_references(simulated: Dataset, measured: Dataset, rows: list[int]) -> None:
    if len(rows) > MAX_REFERENCE_COUNT:
        cause = f"gives {len(rows):,} references, and the limit is {MAX_REFERENCE_COUNT}"
        raise InputError(str(measured.path), cause, "Name the scans without a tumour with --reference.")
    if len(simulated) not in (1, len(rows)):
        cause = f"has {len(simulated):,} samples, for {len(rows)} measured references"
        raise InputError(str(simulated.path), cause, "Simulate each reference once, or name them with --reference.")
    for dataset, selection in ((simulated, list(range(len(simulated)))), (measured, rows)):
        label = dataset.labels.get("tumour_present")
        if label is not None and label.dtype.kind in "biuf" and np.any(label[selection] > 0):
            raise InputError(str(dataset.path), "has a reference with a tumour", "Calibrate with tumour-free scans.")
        if not dataset.quality["usable"][selection].all():
            cause = "has a reference that is unconverged or not passive"
            raise InputError(str(dataset.path), cause, "Simulate or measure it again, or choose another.")


def _require_same_scanner(dataset: Dataset, measured: Dataset, row: int) -> None:
    shape, expected_shape = dataset.s.shape[1:], measured.s.shape[1:]
    if shape != expected_shape or not np.allclose(dataset.frequency, measured.frequency, rtol=1e-6, atol=0):
        cause = f"has the (view, frequency, receiver, transmitter) counts {shape}, and the measurement {expected_shape}"
        cause = cause if shape != expected_shape else "has other frequencies than the measurement"
        raise InputError(str(dataset.path), cause, "Simulate the measured views, frequencies and ports.")
    if all("port_position_m" in item.geometry for item in (dataset, measured)):
        first_m, second_m = (
            (positions_m := item.geometry["port_position_m"][index].reshape(-1, 3)) - positions_m.mean(axis=0)
            for item, index in ((dataset, 0), (measured, row))
        )
        # Each is scaled to its own extent, since a port lies behind its antenna's phase centre.
        first, second = (item / max(np.ptp(item, axis=0).max(), 1e-9) for item in (first_m, second_m))
        if np.linalg.norm(first - second, axis=1).max() > _MAX_POSITION_ERROR_FRACTION:
            cause = "has its antennas in other positions or in another order than the measurement"
            raise InputError(str(dataset.path), cause, "Simulate the measured array.")


def _write_mapped_dataset(source: Dataset, calibration: Calibration, path: Path, inputs: Sequence[Path]) -> None:
    """Write `source` with each of its arrays of S mapped. It has no recipe, because none would reproduce it."""
    attributes = build_provenance({}, list(dict.fromkeys(inputs)))
    attributes |= {key: value for key, value in source.attributes.items() if key in ("quantity", "seed", "group_by")}
    columns = [source.get_column(name) for name in list_sample_arrays(source.file)]
    with write_atomically(path) as temporary_path, create_hdf5_file(temporary_path) as file:
        initialise_file(file, attributes, source.sample, read_physical_scales(source.file))
        for block in iterate_row_blocks(len(source), sum(4 * column.row_bytes + 128 for column in columns)):
            arrays = {column.name: column[block] for column in columns}
            arrays |= {name: calibration.map_scans(arrays[name]) for name in S_NAMES if name in arrays}
            rows = [{name: array[row, ...] for name, array in arrays.items()} for row in range(len(arrays["s"]))]
            write_rows(file, block.start, rows)
        finalise_dataset(file, source.group, np.array([STORED_SPLITS.index(name) for name in source.split]))
