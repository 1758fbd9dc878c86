"""UM-BMID's scans, with their metadata as labels and the antenna positions of their generation."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from emsim.core.constants import MM, Complexes, Floats
from emsim.core.errors import InputError
from emsim.datasets.storage.rows import Row
from emsim.formats import um_bmid
from emsim.formats.tables.cell_values import is_missing, parse_column
from emsim.formats.tables.label_table import normalise_heading, read_file_labels
from emsim.formats.tables.spreadsheets import read_cells
from emsim.workflows.import_scan_set import ScanSet, find_label_table, list_visible_files, warn_of_ignored_tables

_CM = 10 * MM
_DEFAULT_RADIUS_MM = 210
_REFERENCE_COLUMNS = {"empty": "emp_ref_id", "adipose": "adi_ref_id", "twin": "fib_ref_id"}
_SUBTRACTED_REFERENCES = {"emp": "empty", "adi": "adipose"}

_logger = logging.getLogger(__name__)


class _Source(NamedTuple):
    input_paths: list[Path]
    names: list[str]
    records: list[dict[str, str]]
    frequency_count: int
    has_transmission: bool
    read_scan: Callable[[int], dict[bool, Complexes]]
    """It returns S (view, frequency) of one scan, by whether it is the transmission."""
    table_path: Path | None = None
    subtracted_reference: str | None = None


def is_um_bmid_file(path: Path) -> bool:
    return um_bmid.is_set_file(path) or um_bmid.is_raw_scan(path)


def read_scan_set(
    path: Path, files: Sequence[Path], labels: Path | None, generation: int | None, antenna_radius_mm: float | None
) -> ScanSet:
    """Read the raw scans among `files` or, if there are none, the one clean set. `path` is their directory or file."""
    if generation not in (None, *um_bmid.GENERATIONS):
        raise InputError("generation", f"cannot be {generation}", "Choose 1, 2 or 3.")
    if antenna_radius_mm is not None and not 10 <= antenna_radius_mm <= 2000:
        raise InputError("antenna_radius_mm", f"cannot be {antenna_radius_mm}", "Give a radius from 10 to 2000 mm.")
    raw_files = [file for file in files if not um_bmid.is_set_file(file)]
    source = _open_raw_scans(path, raw_files, labels) if raw_files else _open_clean_set(path, files, labels)
    headings = dict.fromkeys(heading for record in source.records for heading in record)
    columns = {heading: [record.get(heading, "") for record in source.records] for heading in headings}
    rig = um_bmid.GENERATIONS[generation or _infer_generation(source, columns)]
    scan_count, port_count = len(source.names), 1 + source.has_transmission

    def read_numbers(heading: str) -> Floats:
        cells = columns.get(heading, [""] * scan_count)
        values = parse_column(heading, [cell or "nan" for cell in cells])
        if values.dtype == object:
            raise InputError(f"column '{heading}'", "is not numeric", "Correct the metadata.")
        return values.astype(float)

    radii_m = (
        read_numbers("ant_rad") * _CM if antenna_radius_mm is None else np.full(scan_count, antenna_radius_mm * MM)
    )
    if not np.all(is_known := radii_m > 0):
        radii_m[~is_known] = radius_m = np.median(radii_m[is_known]) if is_known.any() else _DEFAULT_RADIUS_MM * MM
        message = "%d scans do not state ant_rad, which is assumed to be %.0f mm. --antenna-radius-mm sets it."
        _logger.warning(message, np.count_nonzero(~is_known), radius_m / MM)
    heights_m, values = np.nan_to_num(read_numbers("ant_z")) * _CM, {}
    if columns.keys() & {"tum_rad", "tum_diam"}:
        diameters_m = np.fmax(2 * read_numbers("tum_rad"), read_numbers("tum_diam"))[:, None] * _CM
        centres_m = np.column_stack([read_numbers(f"tum_{axis}") for axis in "xyz"])[:, None] * _CM
        is_present = diameters_m > 0
        values["labels/tumour_present"] = is_present[:, 0]
        values["labels/tumour_diameter_m"] = np.where(is_present, diameters_m, np.nan)
        values["labels/tumour_center_m"] = np.where(is_present[..., None], centres_m, np.nan)
    sample_by_id = {scan_id: sample for sample, scan_id in enumerate(read_numbers("id").tolist())}
    for kind, heading in _REFERENCE_COLUMNS.items():
        if heading in columns and not (source.subtracted_reference and kind != "twin"):
            samples = [sample_by_id.get(scan_id, -1) for scan_id in read_numbers(heading).tolist()]
            values[f"parameters/{kind}_reference_sample"] = np.array(samples)

    def generate_rows() -> Iterator[Row]:
        for index in range(scan_count):
            shape = um_bmid.VIEW_COUNT, source.frequency_count, port_count, port_count
            s = np.full(shape, complex(np.nan, np.nan), np.complex64)
            for is_transmission, spectra in source.read_scan(index).items():
                s[:, :, int(is_transmission), 0] = spectra
            positions_m = rig.compute_positions_m(radii_m[index], heights_m[index], port_count)
            yield {"s": s, "geometry/port_position_m": positions_m} | {
                name: column[index, ...] for name, column in values.items()
            }

    phantoms = columns.get("phant_id", [""] * scan_count)
    person_ids = [
        name if is_missing(phantom) else phantom.lower() for name, phantom in zip(source.names, phantoms, strict=True)
    ]
    attributes = {"background": "air"} | ({"group_by": "phant_id"} if "phant_id" in columns else {})
    attributes |= {"subtracted_reference": source.subtracted_reference} if source.subtracted_reference else {}
    columns = {heading: cells for heading, cells in columns.items() if f"labels/{heading}" not in values}
    frequency_hz = rig.get_frequencies_hz(source.frequency_count)
    return ScanSet(
        source.input_paths,
        source.names,
        frequency_hz,
        generate_rows(),
        columns,
        source.table_path,
        person_ids,
        attributes,
    )


def _infer_generation(source: _Source, columns: dict[str, list[str]]) -> int:
    generations = {um_bmid.find_generation(path) for path in source.input_paths} - {None}
    if len(generations) > 1:
        raise InputError("the files", "belong to several generations of UM-BMID", "Import one generation at a time.")
    if generation := (generations.pop() if generations else 3 if "tum_diam" in columns else None):
        return generation
    if not source.has_transmission:  # generation 1 has no S21
        _logger.warning(
            "The files do not state their generation of UM-BMID, which sets the band and the first angle. "
            "Generation 2 is assumed, and --generation sets another."
        )
    return 2


def _open_raw_scans(source: Path, files: Sequence[Path], labels: Path | None) -> _Source:
    """The files of S11 and S21 form one scan if they have the same directory and experiment number."""
    scans: dict[tuple[Path, object], dict[bool, Path]] = {}
    for file in files:
        is_transmission = um_bmid.is_transmission_file(file)
        scan = scans.setdefault((file.parent, _get_experiment_number(file) or file.name), {})
        (scans.setdefault((file.parent, file.name), {}) if is_transmission in scan else scan)[is_transmission] = file
    scan_by_file = {scan[min(scan)]: scan for scan in scans.values()}
    if len({tuple(sorted(scan)) for scan in scans.values()}) > 1:
        file = min(scan_by_file, key=lambda file: len(scan_by_file[file]))
        raise InputError(str(file), "lacks the S11 or S21 that other scans have", "Add its second file, or move it.")
    scan_files, columns = list(scan_by_file), dict[str, list[str]]()
    directory = source if source.is_dir() else source.parent
    top_level_files = list_visible_files(source, source.iterdir()) if source.is_dir() else []
    table_path = labels or find_label_table(directory, top_level_files, can_hold_other_csv=True)
    if table_path:
        scan_files, columns = read_file_labels(table_path, directory, scan_files)
    sessions = {session: _read_session_metadata(session) for session in {file.parent for file in files}}
    metadata_paths = [path for path, _ in sessions.values() if path]
    warn_of_ignored_tables(
        [
            file
            for file in top_level_files
            if file.suffix.lower() == ".csv" and file not in (table_path, *metadata_paths)
        ]
    )
    records = []
    for index, file in enumerate(scan_files):
        path, record_by_number = sessions[file.parent]
        if path and _get_experiment_number(file) not in record_by_number:
            raise InputError(str(path), f"has no row for {file.name}", "Add one with its n_expt, or move that file.")
        record = record_by_number.get(_get_experiment_number(file), {})
        records.append(record | {heading: cells[index] for heading, cells in columns.items()})
    return _Source(
        [*files, *sorted(metadata_paths)],
        [file.relative_to(directory).as_posix() for file in scan_files],
        records,
        um_bmid.RAW_FREQUENCY_COUNT,
        any(map(um_bmid.is_transmission_file, files)),
        lambda index: {kind: um_bmid.read_raw_scan(file) for kind, file in scan_by_file[scan_files[index]].items()},
        table_path,
    )


def _get_experiment_number(path: Path) -> str:
    match = re.search(r"expt[-_ ]?0*(\d+)", path.name.lower())
    return match[1] if match else ""


def _read_session_metadata(directory: Path) -> tuple[Path | None, dict[str, dict[str, str]]]:
    """Return the table SESSION-metadata.csv, and its rows by experiment number."""
    paths = [
        file
        for file in list_visible_files(directory, directory.iterdir())
        if file.name.lower().endswith("metadata.csv")
    ]
    if not paths:
        return None, {}
    header, *rows = read_cells(paths[0]) or [[]]
    if len(paths) > 1 or "n_expt" not in (headings := list(map(normalise_heading, header))):
        cause = "is one of several metadata tables" if len(paths) > 1 else "has no column n_expt in its first row"
        raise InputError(str(paths[0]), cause, "Keep each session's scans and its one table in their own directory.")
    records = [{heading: cell for heading, cell in zip(headings, row, strict=False) if heading} for row in rows]
    return paths[0], {record.get("n_expt", "").lstrip("0").removesuffix(".0"): record for record in records}


def _open_clean_set(directory: Path, files: Sequence[Path], labels: Path | None) -> _Source:
    if labels:
        raise InputError("labels", "does not apply to a clean set, which has its own metadata", "Omit it.")
    matlab_files = [file for file in files if file.suffix.lower() == ".mat"]
    if not matlab_files:
        raise um_bmid.create_pickle_error(min(files, key=lambda file: not file.name.lower().startswith("fd_")))
    spectra_files = [file for file in matlab_files if file.name.lower().startswith("fd_")] or matlab_files[:1]
    if len(sets := {(file.parent, re.sub("s[12]1", "", file.name.lower())) for file in spectra_files}) > 1:
        names = " and ".join(file.relative_to(directory).as_posix() for file in spectra_files[:4])
        raise InputError(str(directory), f"holds {len(sets)} sets, with {names}", "Import one of these files.")
    arrays, input_paths, records = dict[bool, Complexes](), [], list[dict[str, str]]()
    for file in spectra_files:
        spectra_path, metadata_path = (_find_sibling(file, name) for name in um_bmid.get_set_file_names(file))
        s, previous_ids = um_bmid.read_clean_scans(spectra_path), [record.get("id") for record in records]
        records = um_bmid.read_clean_metadata(metadata_path)
        if len(records) != len(s):
            cause = f"describes {len(records):,} scans, and {spectra_path.name} has {len(s):,}"
            raise InputError(str(metadata_path), cause, "Use the two files of one set.")
        if any(
            other.shape != s.shape or previous_ids != [record.get("id") for record in records]
            for other in arrays.values()
        ):
            raise InputError(str(spectra_path), "has other scans than the file of S11", "Import one of the two files.")
        arrays[um_bmid.is_transmission_file(spectra_path)] = s
        input_paths += [spectra_path, metadata_path]
    return _Source(
        list(dict.fromkeys(input_paths)),
        [f"{input_paths[0].name}[{index}]" for index in range(len(records))],
        [{normalise_heading(name): cell for name, cell in record.items()} for record in records],
        s.shape[2],
        True in arrays,
        lambda index: {kind: array[index] for kind, array in arrays.items()},
        subtracted_reference=_SUBTRACTED_REFERENCES.get(input_paths[0].stem.lower().rpartition("_")[2]),
    )


def _find_sibling(path: Path, name: str) -> Path:
    """Return the file in the directory of `path` that is called `name`, in any letter case."""
    siblings = {file.name.lower(): file for file in path.parent.iterdir()}
    if name in siblings:
        return siblings[name]
    for suffix in um_bmid.PICKLE_SUFFIXES:
        if pickle_path := siblings.get(name.removesuffix(".mat") + suffix):
            raise um_bmid.create_pickle_error(pickle_path)
    raise InputError(str(path), f"needs {name}, which is not beside it", "Download that file of the same set.")
