"""Measured files, stored in the layout of a generated dataset."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from emsim.core.constants import Array, Floats
from emsim.core.errors import EmsimError, InputError
from emsim.core.files import write_atomically
from emsim.datasets.storage.reader import DATASET_FILE, Dataset, open_dataset
from emsim.datasets.storage.rows import Row, is_usable
from emsim.datasets.storage.writer import (
    build_provenance,
    create_hdf5_file,
    finalise_dataset,
    initialise_file,
    write_rows,
)
from emsim.formats import fresnel, merit, um_bmid
from emsim.formats.tables.cell_values import parse_column, parse_identifiers
from emsim.formats.tables.label_table import read_file_labels
from emsim.formats.touchstone import is_marked_unconverged, read_touchstone
from emsim.scene.network_quality import compute_network_quality
from emsim.workflows import import_splits, import_um_bmid
from emsim.workflows.import_scan_set import (
    ScanSet,
    find_label_table,
    is_touchstone_file,
    list_visible_files,
    warn_of_ignored_tables,
)


def import_measurements(
    folder: str | Path,
    output: str | Path,
    *,
    labels: str | Path | None = None,
    group_by: str | None = None,
    reference_ohm: float | None = None,
    generation: int | None = None,
    antenna_radius_mm: float | None = None,
    seed: int = 0,
) -> Dataset:
    """Convert measured files to a dataset with one sample for each scan, and return it open.

    Args:
        folder: The directory that holds Touchstone files, or MERIT, UM-BMID or Institut Fresnel scans. It may also be
            one file of UM-BMID or of Institut Fresnel.
        output: The directory of the new dataset.
        labels: A CSV or .xlsx table with one row for each file. The default is the file named "labels" in `folder`.
        group_by: The table's column that identifies the person, or "file" if each scan is of a different person. By
            default it is recognised by its heading.
        reference_ohm: The impedance to which Touchstone files are renormalised. The default is the first file's.
        generation: For UM-BMID, 1, 2 or 3. By default it is read from the names of the files and their directories.
        antenna_radius_mm: For UM-BMID, the radius of the antenna's connector, in place of the metadata's `ant_rad`.
        seed: The seed of the assignment to splits.
    """
    source, dataset_path = Path(folder).resolve(), Path(output, DATASET_FILE)
    if Path(output).is_file() or dataset_path.exists() or Path(output, "shards").exists():
        raise InputError(str(output), "is a file, or already holds a dataset", "Choose another directory.")
    if reference_ohm is not None and not 0 < reference_ohm < np.inf:
        raise InputError("reference_ohm", f"cannot be {reference_ohm}", "Give a positive number.")
    directory, table_path = source if source.is_dir() else source.parent, Path(labels).resolve() if labels else None
    file_format, files = _find_scans(source, table_path)
    if file_format == "um-bmid":
        scans = import_um_bmid.read_scan_set(source, files, table_path, generation, antenna_radius_mm)
    elif generation is not None or antenna_radius_mm is not None:
        name = "generation" if generation is not None else "antenna_radius_mm"
        raise InputError(name, "applies only to UM-BMID", "Omit it.")
    else:
        if not table_path and source.is_dir():
            other_files = set(list_visible_files(source, source.iterdir())) - set(
                files if file_format == "fresnel" else ()
            )
            table_path = find_label_table(source, sorted(other_files), file_format == "merit")
        scans = _read_scan_set(directory, file_format, files, table_path, reference_ohm)
    _write_dataset(scans, dataset_path, group_by, seed, str(scans.table_path or source))
    return open_dataset(dataset_path)


def _find_scans(source: Path, table_path: Path | None) -> tuple[str, list[Path]]:
    """Return the format and the files of the scans that `source` is or holds."""
    files = list_visible_files(source, source.rglob("*")) if source.is_dir() else [source] if source.is_file() else []
    top_level_files = {file.name.lower(): file for file in files if file.parent == source}
    if top_level_files.keys() & set(merit.METADATA_FILE_NAMES):
        for name in set(merit.METADATA_FILE_NAMES) - top_level_files.keys():
            raise InputError(str(source), f"holds MERIT's files, but not {name}", "Add it.")
        non_scan_names = (*merit.METADATA_FILE_NAMES, "labels.csv")
        files = [
            file
            for name, file in top_level_files.items()
            if name.endswith(".csv") and name not in non_scan_names and file != table_path
        ]
        warn_of_ignored_tables(tables := merit.list_other_tables(top_level_files, files))
        if files := [file for file in files if file not in tables]:
            return "merit", files
    for file_format, is_scan in (
        ("touchstone", lambda file: source.is_dir() and is_touchstone_file(file)),
        ("um-bmid", import_um_bmid.is_um_bmid_file),
        (
            "fresnel",
            lambda file: file != table_path and file.stem.lower() != "labels" and fresnel.is_fresnel_file(file),
        ),
    ):
        if scan_files := list(filter(is_scan, files)):
            return file_format, scan_files
    for file in (file for file in files if file.suffix.lower() in um_bmid.PICKLE_SUFFIXES):
        raise um_bmid.create_pickle_error(file)
    if not source.is_dir():
        cause = "is not a directory, or a file of UM-BMID or of Institut Fresnel"
        raise InputError(str(source), cause, "Name the directory that holds the measured files.")
    cause = "holds no Touchstone files and no MERIT scans, and none of UM-BMID or Institut Fresnel"
    raise InputError(str(source), cause, "Check the path.")


def _read_scan_set(
    directory: Path, file_format: str, files: list[Path], table_path: Path | None, reference_ohm: float | None
) -> ScanSet:
    files, columns = read_file_labels(table_path, directory, files) if table_path else (files, {})
    person_ids = names = [file.relative_to(directory).as_posix() for file in files]
    attributes = {}
    if file_format == "merit":
        frequency_hz, rows = merit.read_scans({file.name.lower(): file for file in directory.iterdir()}, files)
        # MERIT names the scans of one phantom NAME_p000, NAME_p036 and so on, by its rotation in degrees.
        person_ids = [re.sub(r"_p\d+$", "", file.stem.lower()) for file in files]
    elif file_format == "fresnel":
        (frequency_hz, rows), attributes = (
            fresnel.read_scans(files),
            {"quantity": fresnel.QUANTITY, "background": "air"},
        )
    else:
        frequency_hz, rows = _read_networks(files, reference_ohm)
    return ScanSet(files, names, frequency_hz, rows, columns, table_path, person_ids, attributes)


def _write_dataset(scans: ScanSet, dataset_path: Path, group_by: str | None, seed: int, location: str) -> None:
    columns, names, person_ids = scans.columns, scans.names, list[object](scans.person_ids)
    attributes = {"quantity": "measured S-parameters", "group_by": import_splits.FILE_COLUMN, **scans.attributes}
    try:
        has_own_groups = "group_by" in scans.attributes and group_by in (None, scans.attributes["group_by"])
        group_column = None if has_own_groups else import_splits.select_group_column(columns, group_by)
        values = _parse_labels(columns, group_column) | {"parameters/file": np.array(names, object)}
        if group_column:
            person_ids, attributes["group_by"] = parse_identifiers(columns[group_column]).tolist(), group_column
        elif "group_by" in scans.attributes and not has_own_groups:
            person_ids, attributes["group_by"] = list(names), import_splits.FILE_COLUMN
        splits = import_splits.parse_splits(columns["split"]) if "split" in columns else None
        if splits is not None:
            import_splits.require_disjoint_splits(splits, person_ids, names)
    except EmsimError as error:
        raise error.prefix_location(location) from error

    provenance = build_provenance({}, [*scans.input_paths, *([scans.table_path] if scans.table_path else [])])
    with write_atomically(dataset_path) as temporary_path, create_hdf5_file(temporary_path) as file:
        scales = {"frequency": scans.frequency_hz}
        initialise_file(file, provenance | {"seed": seed} | attributes, np.arange(len(names)), scales)
        scan_hashes = []
        for index, row in enumerate(scans.rows):
            row["quality/usable"] = np.array(row.get("quality/usable", True) and (splits is None or splits[index] >= 0))
            scan_hashes.append(import_splits.hash_scan(row["s"]))
            write_rows(file, index, [row | {name: column[index, ...] for name, column in values.items()}])
        groups = import_splits.assign_groups(person_ids, scan_hashes)
        if splits is None:
            has_labels = bool(columns and scans.table_path and not has_own_groups)
            splits = import_splits.draw_splits(groups, file["quality/usable"][:], seed, has_labels)
        else:
            import_splits.require_disjoint_splits(splits, scan_hashes, names)
        finalise_dataset(file, groups, splits)


def _parse_labels(columns: import_splits.Columns, group_column: str | None) -> dict[str, Array]:
    """The column `group` is a label unless it defines the groups."""
    return {
        f"labels/{name}": parse_identifiers(cells) if name == group_column else parse_column(name, cells)
        for name, cells in columns.items()
        if name != "split" and not name == group_column == "group"
    }


def _read_networks(files: Sequence[Path], reference_ohm: float | None) -> tuple[Floats, Iterator[Row]]:
    """Renormalise all files to the first file's reference, or to 50 Ω if that is complex or varies with frequency."""
    first_network = read_touchstone(files[0])
    has_constant_real_reference = np.all(first_network.z0 == first_network.z0[0].real) and np.all(
        first_network.z0.real > 0
    )
    references_ohm = (
        first_network.z0[0].real
        if has_constant_real_reference and not reference_ohm
        else np.full(first_network.nports, float(reference_ohm or 50))
    )
    if np.any(np.diff(first_network.f) <= 0):
        raise InputError(str(files[0]), "has frequencies that do not increase", "Export one sweep, in order.")

    def read_row(path: Path) -> Row:
        network = read_touchstone(path)
        if network.nports != first_network.nports:
            cause = f"has {network.nports} ports, and {files[0].name} has {first_network.nports}"
            raise InputError(str(path), cause, "Import files of one kind at a time.")
        if network.f.shape != first_network.f.shape or not np.allclose(network.f, first_network.f, rtol=1e-7, atol=0):
            raise InputError(str(path), f"has other frequencies than {files[0].name}", "Import one sweep at a time.")
        s = network.s if np.all(network.z0 == references_ohm) else read_touchstone(path, references_ohm).s
        quality = {"converged": not is_marked_unconverged(network), **compute_network_quality(s)}
        row = {f"quality/{name}": np.array(value) for name, value in (quality | {"usable": is_usable(quality)}).items()}
        return row | {"s": s[None].astype(np.complex64), "geometry/reference_impedance_ohm": references_ohm[None]}

    return first_network.f, map(read_row, files)
