"""Writes the HDF5 layout that shards, single results and datasets share."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from emsim.core.constants import Array, Floats, Integers
from emsim.core.errors import EmsimError, StorageError
from emsim.core.files import compute_content_hash, write_atomically
from emsim.core.io_errors import TRANSIENT_OR_MISSING_ERRNOS, attach_path, retry_transient_errors
from emsim.datasets.storage.checksums import compute_file_digest, compute_row_checksums
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.currents import write_currents
from emsim.datasets.storage.input_locations import record_locations
from emsim.datasets.storage.input_names import InputNames, assign_input_names, is_embedded
from emsim.datasets.storage.output_stream import OutputStream
from emsim.datasets.storage.reader import FORMAT_VERSION, GROUPS, S_NAMES, STORED_SPLITS
from emsim.datasets.storage.rows import Row, get_dimension_scales, make_row
from emsim.datasets.storage.units import DIMENSIONLESS, get_unit
from emsim.datasets.storage.versions import serialise_versions
from emsim.materials.tissues import Tissue
from emsim.simulation.labels import PROPERTY_MAP_NAMES, collect_seeded_values
from emsim.simulation.result import Result

CONVENTIONS = "Time goes as exp(+jωt). Phasors are peak values. Arrays are SI unless their name gives a unit."

_MAP_DIMENSIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("labels/tissue", "labels/tumour_mask"), ()),
    **{f"labels/{name}": ("property_frequency",) for name in PROPERTY_MAP_NAMES},
}
"""The axes of each map that precede x, y and z."""
_MIN_COMPRESSED_SIZE = 256  # for fewer values, the index entry of a row's chunk outweighs the saving
_FIELD_AXES = ("view", "transmitter", "field_frequency")
_DIMENSIONS = {
    **dict.fromkeys(S_NAMES, ("view", "frequency", "receiver", "transmitter")),
    "labels/tumour_center_m": ("tumour", "axis"),
    "labels/tumour_diameter_m": ("tumour",),
    "labels/node_center_m": ("node", "axis"),
    **{f"labels/node_{name}": ("node",) for name in ("metastatic", "parent", "long_axis_m", "short_axis_m", "hilum_m")},
    "geometry/transmitter_position_m": ("view", "transmitter", "axis"),
    "geometry/receiver_position_m": ("view", "receiver", "axis"),
    "geometry/port_position_m": ("view", "transmitter", "axis"),
    "geometry/port_axis": ("view", "transmitter", "axis"),
    "geometry/reference_impedance_ohm": ("view", "transmitter"),
    "geometry/reference_spectrum_ohm": ("view", "frequency", "transmitter"),
    "geometry/reference_is_mode": ("view", "transmitter"),
    "geometry/mode_impedance_ohm": ("view", "frequency", "wave_port"),
    "geometry/propagation_constant_per_m": ("view", "frequency", "wave_port"),
    "geometry/channels": ("channel", "channel_end"),
    "parameters/measurement.offset_mm": ("moved", "axis"),
    "fields/far_field_v": (*_FIELD_AXES, "field_theta_deg", "field_phi_deg", "polarisation"),
    **dict.fromkeys(("fields/e_v_m", "fields/h_a_m"), (*_FIELD_AXES, "field_x_m", "field_y_m", "field_z_m", "axis")),
    "fields/ez": (*_FIELD_AXES, "field_x_m", "field_y_m"),
    "parameters/tumour_rotation_deg": ("tumour",),
}

RowSchema = dict[str, tuple[tuple[int, ...], str]]
"""The row shape and dtype of each array, by name."""


class InconsistentRunError(StorageError):
    """Samples would differ in their code, inputs or shapes. A retry cannot fix that, so the run stops."""


@retry_transient_errors
def build_provenance(tables: Mapping[str, Any], inputs: Sequence[Path]) -> dict[str, Any]:
    """Return the attributes that record how a file was generated. They contain no absolute path."""
    names = assign_input_names(tables, inputs)
    return {
        "format_version": FORMAT_VERSION,
        "recipe": json.dumps(names.anonymise_tables(tables)),
        "seed": tables.get("seed", 0),
        "versions": serialise_versions(tables.get("solver")),
        "input_hashes": json.dumps({name: compute_content_hash(path) for name, path in names.files.items()}),
        "input_bytes": json.dumps({name: path.stat().st_size for name, path in names.files.items()}),
        "input_locations": json.dumps(record_locations(names.files) if tables else {}),
        "conventions": CONVENTIONS,
        "tissue_classes": json.dumps({tissue.name.lower(): tissue.value for tissue in Tissue}),
    }


def get_row_schema(row: Row) -> RowSchema:
    return {name: (value.shape, value.dtype.str) for name, value in row.items()}


def require_same_schema(expected: RowSchema, actual: RowSchema) -> None:
    for name in expected | actual if expected != actual else ():
        if expected.get(name) != actual.get(name):
            raise create_schema_error(name)


def create_schema_error(name: str) -> EmsimError:
    remedy = "Keep the numbers of ports and probes, the label grid and the kind of phantom the same for all."
    return InconsistentRunError(name, "does not have the same shape and dtype in all samples", remedy)


def initialise_file(
    file: h5py.File, attributes: Mapping[str, Any], samples: Integers, scales: Mapping[str, Floats]
) -> None:
    """Write the attributes, the groups and the dimension scales of an empty file."""
    file.attrs.update(attributes)
    for name in (*GROUPS, "inputs"):
        file.create_group(name)
    for name, values in {"sample": samples, **scales}.items():
        _create_scale(file, name, values)


def _create_scale(file: h5py.File, name: str, values: Array) -> h5py.Dataset:
    scale = file.create_dataset(name, data=values)
    scale.make_scale(name.rpartition("/")[2])
    scale.attrs["units"] = get_unit(name)
    return scale


def _name_dimensions(file: h5py.File, name: str, row_shape: tuple[int, ...]) -> list[str]:
    """Return a distinct scale name for each axis of a row. An axis without a known meaning is named by its size."""
    default_names = _FIELD_AXES if name.startswith(("fields/", "labels/sar_")) else ()
    known_names: Sequence[str] = _DIMENSIONS.get(name, default_names)
    if name in _MAP_DIMENSIONS:  # a user's label may have the name of a map
        known_names = [*_MAP_DIMENSIONS[name], *(axis for axis in "xyz" if axis in file)]
        if row_shape != tuple(len(file.get(scale_name, ())) for scale_name in known_names):
            known_names = ()
    scale_names: list[str] = []
    for axis, size in enumerate(row_shape):
        if axis < len(known_names) and len(file.get(known_names[axis], range(size))) == size:
            scale_names.append(known_names[axis])
        else:
            scale_names.append(f"item_{size}" + f"_{axis}" * (f"item_{size}" in scale_names))
    return scale_names


def create_sample_array(file: h5py.File, name: str, row_shape: tuple[int, ...], dtype: Any) -> h5py.Dataset:
    """Create a per-sample array with its unit, and attach the dimension scales that xarray requires."""
    shape = (len(file["sample"]), *row_shape)
    is_map = name.startswith(("labels/", "parameters/")) and len(row_shape) > 1 and dtype.kind != "O"
    is_compressed = is_map and (name in _MAP_DIMENSIONS or prod(row_shape) >= _MIN_COMPRESSED_SIZE)
    options = {"chunks": (1, *row_shape), "compression": "gzip", "compression_opts": 1} if is_compressed else {}
    array = file.create_dataset(name, shape, h5py.string_dtype() if dtype.kind == "O" else dtype, **options)
    array.attrs["units"] = get_unit(name)
    scale_names = ("sample", *_name_dimensions(file, name, row_shape))
    for dimension, scale_name, size in zip(array.dims, scale_names, shape, strict=True):
        dimension.attach_scale(
            file[scale_name] if scale_name in file else _create_scale(file, scale_name, np.arange(size))
        )
    return array


def write_rows(file: h5py.File, start_row: int, rows: Sequence[Row]) -> None:
    """Write `rows`, which share one schema, and their checksums, starting at `start_row`."""
    row_slice = slice(start_row, start_row + len(rows))
    arrays = {name: np.array([row[name] for row in rows], value.dtype) for name, value in rows[0].items()}
    arrays = {
        name: _convert_to_strings(values) if values.dtype == object else values for name, values in arrays.items()
    }
    arrays["checksum"] = compute_row_checksums(arrays | {"sample": file["sample"][row_slice]})
    for name, values in arrays.items():
        (file[name] if name in file else create_sample_array(file, name, values.shape[1:], values.dtype))[row_slice] = (
            values
        )


def _convert_to_strings(values: Array) -> Array:
    """Convert each element to str. NumPy does not unwrap 0-d arrays when it builds an object array."""
    return np.array([str(item) for item in values.ravel()], object).reshape(values.shape)


def finalise_dataset(
    file: h5py.File,
    groups: Integers,
    splits: Integers,
    failures: Mapping[int, str] | None = None,
    inputs: InputNames | None = None,
) -> None:
    """Write the groups, splits, failures and embedded inputs, and then the digest of the whole file."""
    create_sample_array(file, "group", (), np.dtype(np.int64))[...] = groups
    split_names = np.array(STORED_SPLITS, object)
    split_array = create_sample_array(file, "split", (), np.dtype(object))
    for block in iterate_row_blocks(len(splits), 256):
        split_array[block] = split_names[np.where(file["quality/usable"][block], splits[block], -1)]
    failures = dict(sorted((failures or {}).items()))
    failed_samples = _create_scale(file, "failures/failed_sample", np.array(list(failures), np.int64))
    causes = file.create_dataset("failures/cause", data=np.array(list(failures.values()), h5py.string_dtype()))
    causes.dims[0].attach_scale(failed_samples)
    causes.attrs["units"] = DIMENSIONLESS
    file.attrs["complete"] = int(not failures)
    hashes = json.loads(file.attrs["input_hashes"])
    for name, path in inputs.files.items() if inputs else ():
        if is_embedded(name) and hashes[name] not in file["inputs"]:
            with attach_path(path):
                content = retry_transient_errors(path.read_bytes, TRANSIENT_OR_MISSING_ERRNOS)()
            require_unchanged_input(path, hashes[name], hashlib.sha256(content).hexdigest())
            embed_input(file, hashes[name], content)
    file.attrs["digest"] = compute_file_digest(file)


def embed_input(file: h5py.File, digest: str, content: bytes) -> None:
    array = file["inputs"].create_dataset(digest, data=np.frombuffer(content, np.uint8), compression="gzip")
    array.make_scale()
    array.attrs["units"] = DIMENSIONLESS


def require_unchanged_input(path: Path, expected_digest: str, digest: str) -> None:
    if digest != expected_digest:
        remedy = "Restore it, and run the same command again."
        raise InconsistentRunError(str(path), "was changed during the run", remedy)


@contextmanager
def create_hdf5_file(path: Path) -> Iterator[h5py.File]:
    """Create an HDF5 file without file locks. A write error, such as a full disk, is raised when the file is closed."""
    with OutputStream(path) as stream:
        try:
            with h5py.File(stream, "w") as file:
                yield file
        finally:
            stream.flush()
            if stream.error:
                raise stream.error


@retry_transient_errors
def write_samples(
    path: Path,
    first_sample: int,
    samples: Sequence[tuple[Result, Mapping[str, Array]]],
    attributes: Mapping[str, Any],
    inputs: InputNames | None = None,
) -> None:
    """Write results with their sampled parameters, as one group whose sample indices start at `first_sample`."""
    result, zeros = samples[0][0], np.zeros(len(samples), int)
    with write_atomically(path) as temporary_path, create_hdf5_file(temporary_path) as file:
        initialise_file(
            file,
            {**attributes, "quantity": result.quantity},
            first_sample + np.arange(len(samples)),
            get_dimension_scales(result),
        )
        write_rows(
            file, 0, [make_row(item, {**collect_seeded_values(item.scene), **values}) for item, values in samples]
        )
        write_currents(file, result.currents if len(samples) == 1 else None)
        finalise_dataset(file, zeros, zeros, inputs=inputs)
