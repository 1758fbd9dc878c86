"""A dataset's samples as NPZ, MAT, Touchstone or MERIT's CSV, and its metadata as Croissant."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.errors import InputError, suggest_name
from emsim.core.io_errors import attach_path
from emsim.core.machine import require_memory
from emsim.core.output_kinds import CROISSANT, SAMPLES
from emsim.core.outputs import prepare_output
from emsim.datasets.recipes.command_inputs import collect_dataset_inputs
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.croissant import build_croissant
from emsim.datasets.storage.input_locations import read_stored_inputs
from emsim.datasets.storage.reader import Column, Dataset, open_dataset, read_physical_scales
from emsim.formats import merit
from emsim.formats.tables.spreadsheets import write_cells
from emsim.formats.touchstone import write_touchstone
from emsim.scene.port_references import convert_to_real_references

LABEL_TABLE = "labels.csv"
CROISSANT_FILE = "croissant.json"
_FORMATS = ("npz", "mat", "touchstone", "merit", "croissant")
_MAX_MAT_BYTES = 2**31
_MAX_LABEL_SIZE = 64


def export_dataset(
    dataset: Dataset, output: Path, file_format: str | None, split: str | None, sample: int | None
) -> list[Path]:
    """Write the selected samples, and return the files. Without `sample` or `split`, all usable ones are written."""
    suffix = output.suffix.lower()[1:]
    is_network = bool(re.fullmatch(r"ts|s\d+p", suffix))
    default_format = "touchstone" if is_network else "croissant" if suffix in ("json", "jsonld") else suffix
    file_format = file_format.lower() if file_format else default_format
    if file_format not in _FORMATS:
        remedy = f"End it in .npz, .mat, .sNp or .json, or give --format. {suggest_name(file_format, _FORMATS)}"
        raise InputError(str(output), "is not a kind of file that a dataset is exported to", remedy)
    if file_format == "croissant":
        if split or sample is not None:
            raise InputError("split" if split else "sample", "does not apply to Croissant metadata", "Leave it out.")
        return [_export_croissant(dataset, output if suffix in ("json", "jsonld") else output / CROISSANT_FILE)]
    selection = dataset[dataset.indices(split)] if split else dataset
    selection = (
        selection[[selection.find_row(sample)]] if sample is not None else selection if split else selection.usable()
    )
    if not len(selection):
        raise InputError(str(dataset.path), "has no usable sample to export", "Name one with --sample.")
    if file_format in ("npz", "mat") or (file_format == "touchstone" and is_network):
        write = {"npz": _write_npz, "mat": _write_mat, "touchstone": _write_one_network}[file_format]
        prepare_output(output, SAMPLES, collect_dataset_inputs(dataset), file_format).write(
            lambda path: write(selection, path)
        )
        return [output]
    return _write_directory(
        output, lambda directory: (_write_merit if file_format == "merit" else _write_networks)(selection, directory)
    )


def _export_croissant(dataset: Dataset, path: Path) -> Path:
    output = prepare_output(path, CROISSANT, collect_dataset_inputs(dataset), "json")
    with open_dataset(dataset, incomplete=True) as whole_dataset:
        text = json.dumps(build_croissant(whole_dataset, path.parent), indent=2, ensure_ascii=False)
    output.write(lambda temporary_path: temporary_path.write_text(f"{text}\n", "utf-8"))
    return path


def _collect_shared_arrays(dataset: Dataset) -> dict[str, Any]:
    attributes = {name: dataset.attributes[name] for name in ("quantity", "conventions")}
    return read_physical_scales(dataset.file) | attributes | {"recipe": json.dumps(read_stored_inputs(dataset).tables)}


def _write_npz(dataset: Dataset, path: Path) -> None:
    """Write in blocks of rows, so that the dataset can exceed memory. Text is stored without pickle."""
    arrays = _collect_shared_arrays(dataset) | {name: dataset.get_column(name) for name in dataset.names}
    names = read_stored_inputs(dataset).legacy_names
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if not isinstance(array, Column) or array.dtype == object:
                    values = names.anonymise_values(np.asarray(array))
                    np.save(member, values.astype(str) if values.dtype == object else values)
                    continue
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for block in iterate_row_blocks(len(array), array.row_bytes):
                    member.write(array[block].tobytes())


def _write_mat(dataset: Dataset, path: Path) -> None:
    """Write HDF5 groups as structs, with names converted to valid MATLAB identifiers."""
    from scipy.io import savemat

    columns = [dataset.get_column(name) for name in dataset.names]
    size_bytes, remedy = len(dataset) * sum(column.row_bytes for column in columns), "MATLAB's h5read opens dataset.h5."
    if size_bytes >= _MAX_MAT_BYTES:
        raise InputError(str(dataset.path), f"holds {size_bytes / 1e9:.1f} GB, and a MAT file at most 2 GiB", remedy)
    require_memory(2 * size_bytes, str(dataset.path), "a MAT file", remedy)
    variables, names = _collect_shared_arrays(dataset), read_stored_inputs(dataset).legacy_names
    for column in columns:
        group, _, name = column.name.rpartition("/")
        struct = variables.setdefault(group, {}) if group else variables
        name = re.sub(r"^(?![A-Za-z])", "x", re.sub(r"[^A-Za-z0-9]", "_", name))[:58]
        struct[f"{name}_{len(struct)}" if name in struct else name] = names.anonymise_values(column[:])
    with path.open("wb") as file:
        savemat(file, variables, long_field_names=True, oned_as="column")


def _write_directory(output_directory: Path, write_files: Callable[[Path], None]) -> list[Path]:
    """Write all files or none. The directory must be empty, because an import would read other files as samples."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(str(output_directory), "already holds files", "Name a new or empty directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        attach_path(output_directory),
        tempfile.TemporaryDirectory(prefix=".part-", dir=output_directory) as temporary_directory,
    ):
        write_files(Path(temporary_directory))
        return [Path(shutil.move(file, output_directory)) for file in sorted(Path(temporary_directory).iterdir())]


def _list_file_stems(dataset: Dataset) -> list[str]:
    return [f"sample_{sample_index:06d}" for sample_index in dataset.sample]


def _write_merit(dataset: Dataset, directory: Path) -> None:
    names = [f"{stem}.csv" for stem in _list_file_stems(dataset)]
    _write_merit_scans(dataset, directory, names)
    _write_labels(dataset, directory, names, np.arange(len(dataset)))


def _write_networks(dataset: Dataset, directory: Path) -> None:
    _, view_count, _, _, port_count = dataset.s.shape
    names = []
    for row, stem in enumerate(_list_file_stems(dataset)):
        for view in range(view_count):
            names.append(stem + f"_view_{view:03d}" * (view_count > 1) + f".s{port_count}p")
            _write_network(dataset, row, view, directory / names[-1])
    _write_labels(dataset, directory, names, np.arange(len(dataset)).repeat(view_count))


def _write_one_network(dataset: Dataset, path: Path) -> None:
    sample_count, view_count, _, _, port_count = dataset.s.shape
    if sample_count * view_count > 1:
        cause = f"has {sample_count * view_count:,} networks, and a Touchstone file holds one"
        raise InputError(str(dataset.path), cause, "Choose a --sample, or give a directory and --format touchstone.")
    _write_network(dataset, 0, 0, path)
    if path.suffix not in (".ts", f".s{port_count}p"):
        raise InputError(
            str(dataset.path), f"has {port_count} port{'s' * (port_count > 1)}", f"End the name in .s{port_count}p."
        )


def _write_network(dataset: Dataset, row: int, view: int, path: Path) -> None:
    if "reference_impedance_ohm" not in dataset.geometry or "S-parameters" not in dataset.attributes["quantity"]:
        cause = f"holds {dataset.attributes['quantity']}, and Touchstone is for ports of known impedance"
        raise InputError(str(dataset.path), cause, "Export it as .npz, .mat or --format merit.")
    geometry = {name: values[row, view] for name, values in dataset.geometry.items() if name.startswith("reference_")}
    s, impedances = convert_to_real_references(dataset.s[row, view], geometry), geometry["reference_impedance_ohm"]
    write_touchstone(path, dataset.frequency, s, impedances, dataset.quality["usable"][row])


def _write_labels(dataset: Dataset, directory: Path, file_names: list[str], rows: Any) -> None:
    """Write one row per file, with every label of at most _MAX_LABEL_SIZE values."""
    table = {"file": file_names, "split": dataset.split[rows].tolist(), "group": dataset.group[rows].tolist()}
    for name, column in dataset.labels.items():
        if np.prod(column.shape[1:]) <= _MAX_LABEL_SIZE:
            values = column[rows]
            for index in np.ndindex(values.shape[1:]):
                table["_".join([name, *map(str, index)])] = values[:, *index].tolist()
    write_cells(directory / LABEL_TABLE, [table, *zip(*table.values(), strict=True)])


def _write_merit_scans(dataset: Dataset, directory: Path, names: list[str]) -> None:
    """Write MERIT's files. Each position of a moving antenna is listed as a separate antenna."""
    geometry = dataset.geometry
    keys = ["port_position_m"] if "port_position_m" in geometry else ["transmitter_position_m", "receiver_position_m"]
    if keys[0] not in geometry:
        raise InputError(str(dataset.path), "holds no antenna positions, which MERIT needs", "Choose another format.")
    if any(np.any(positions_m != geometry[key][0]) for key in keys for positions_m in geometry[key]):
        cause = "has antennas that move between samples, and MERIT takes one set"
        raise InputError(str(dataset.path), cause, "Export one --sample at a time.")
    transmitter_positions_m, receiver_positions_m = geometry[keys[0]][0], geometry[keys[-1]][0]
    view_count, _, receiver_count, transmitter_count = dataset.s.shape[1:]
    if "channels" in geometry:
        transmitter_indices, receiver_indices = geometry["channels"][0].T
        view_indices = np.zeros_like(transmitter_indices)
    else:
        view_indices, transmitter_indices, receiver_indices = np.indices(
            (view_count, transmitter_count, receiver_count)
        ).reshape(3, -1)
    positions_m = transmitter_positions_m.reshape(view_count * transmitter_count, -1)
    is_shared = np.array_equal(transmitter_positions_m, receiver_positions_m)
    channels = np.column_stack(
        [
            view_indices * transmitter_count + transmitter_indices,
            view_indices * receiver_count + receiver_indices + len(positions_m) * (not is_shared),
        ]
    )
    if not is_shared:
        positions_m = np.concatenate([positions_m, receiver_positions_m.reshape(view_count * receiver_count, -1)])
    np.savetxt(directory / merit.FREQUENCIES_FILE_NAME, dataset.frequency, "%.15g")
    np.savetxt(
        directory / merit.ANTENNAS_FILE_NAME, np.pad(positions_m, ((0, 0), (0, 3 - positions_m.shape[1]))), "%.15g", ","
    )
    np.savetxt(directory / merit.CHANNELS_FILE_NAME, channels + 1, "%d", ",")
    for name, s in zip(names, dataset.s, strict=True):
        np.savetxt(
            directory / name,
            s[view_indices, :, receiver_indices, transmitter_indices].T,
            ["%.9g%+.9gi"] * len(channels),
            ",",
        )
