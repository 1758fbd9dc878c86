"""MetaImage, NIfTI and NRRD. Each reader checks the header's size first, and decompresses no more than it declares."""

import bz2
import gzip
import io
import math
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from emsim.core.constants import Array, Floats
from emsim.core.errors import InputError
from emsim.formats.array_files import require_array_size

MAX_HEADER_BYTES = 2**22
RAS_TO_LPS = np.diag([-1.0, -1, 1])
_CHUNK_BYTES = 2**20
_UNITS_MM = {"": 1.0, "unknown": 1.0} | {
    spelling: factor
    for factor, symbols, prefix in (
        (1e3, ["m"], ""),
        (10.0, ["cm"], "centi"),
        (1.0, ["mm"], "milli"),
        (1e-3, ["um", "micron", "microns"], "micro"),
    )
    for spelling in (*symbols, *(prefix + name for name in ("meter", "meters", "metre", "metres")))
}
_NRRD_SPACES = {
    **dict.fromkeys(("right-anterior-superior", "ras"), RAS_TO_LPS),
    **dict.fromkeys(("left-anterior-superior", "las"), np.diag([1.0, -1, 1])),
}
# metaimageio gives ITK's 64-bit types the names that ITK itself uses for 32-bit ones.
_METAIMAGE_TYPES = {
    "MET_LONG": "MET_INT",
    "MET_ULONG": "MET_UINT",
    "MET_LONG_LONG": "MET_LONG",
    "MET_ULONG_LONG": "MET_ULONG",
}
_METAIMAGE_KEYS = (
    *("dimsize", "elementspacing", "elementsize", "transformmatrix", "orientation", "rotation"),
    *("binarydatabyteordermsb", "elementbyteordermsb"),
)


@dataclass(frozen=True)
class RawImage:
    values: Array
    """Indexed as in the file's header, with the fastest axis first."""
    directions: Floats
    """A column for each axis, of any length, in the patient's left, posterior and superior coordinates."""
    voxel_mm: Floats
    """NaN or 0 where the file gives no size in a known unit."""
    quantisation_step: float = 0
    """The scale factor of stored integers."""


def _get_volume_shape(path: Path, axis_sizes: Any, channel_count: int = 1) -> tuple[int, ...]:
    shape = tuple(map(int, axis_sizes))
    if len(shape) < 3 or min(shape) < 1 or math.prod(shape[3:]) * channel_count != 1:
        raise InputError(str(path), "is not a 3D volume of single values", "Give a label map.")
    return shape[:3]


def _read_chunks(stream: Any) -> Iterator[bytes]:
    return iter(partial(stream.read, _CHUNK_BYTES), b"")


def _decompress_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with a zlib or gzip header
    for chunk in _read_chunks(stream):
        while output := decompressor.decompress(chunk, _CHUNK_BYTES):
            yield output
            chunk = decompressor.unconsumed_tail
    if not decompressor.eof:
        raise ValueError("it is truncated")


def _copy_data(chunks: Iterator[bytes], target: IO[bytes], byte_count: int) -> None:
    """Copy `byte_count` bytes. Reading continues to the stream's checksum, unless the stream is far longer."""
    copied_count = 0
    for chunk in chunks:
        target.write(chunk[: max(byte_count - copied_count, 0)])
        if (copied_count := copied_count + len(chunk)) > byte_count + _CHUNK_BYTES:
            raise ValueError(f"it contains more data than the {byte_count:,} bytes that its header declares")
    if copied_count < byte_count:
        raise ValueError(f"it is truncated, with {copied_count:,} of {byte_count:,} bytes of data")


def _read_header_lines(stream: IO[bytes]) -> Iterator[bytes]:
    remaining_bytes = MAX_HEADER_BYTES
    while line := stream.readline(remaining_bytes):
        if not (remaining_bytes := remaining_bytes - len(line)):
            raise ValueError(f"its header is longer than {MAX_HEADER_BYTES >> 20} MiB")
        yield line


def _open_data_file(path: Path, file_name: str) -> IO[bytes]:
    if not (data_path := path.parent / file_name).is_file():
        remedy = "Keep the header beside its one data file, or save the volume as a single file."
        raise InputError(str(path), f"names the data file '{file_name:.80}', which does not exist", remedy)
    return data_path.open("rb")


def _skip_bytes(stream: Any, skip_count: int, data_bytes: int) -> None:
    """Advance by `skip_count` bytes. In both MetaImage and NRRD, -1 means that the data ends the file."""
    start = stream.tell()
    stream.seek(max(stream.seek(0, os.SEEK_END) - data_bytes, start) if skip_count == -1 else start + skip_count)


def read_metaimage_fields(stream: IO[bytes]) -> dict[str, str]:
    """Return the fields of a MetaImage header by lower-case key, and leave `stream` at the header's end."""
    fields = {}
    for line in _read_header_lines(stream):
        key, _, value = os.fsdecode(line).partition("=")
        fields[key := key.strip().lower()] = value.strip()
        if key == "elementdatafile":
            break
    if not fields.keys() >= {"dimsize", "elementtype", "elementdatafile"}:
        raise ValueError("its header lacks DimSize, ElementType or ElementDataFile")
    return fields


def read_metaimage(path: Path, stream: IO[bytes]) -> RawImage:
    """Read a MetaImage volume.

    metaimageio receives a normalised copy, because it has no size limits, and computes a wrong data offset after a
    non-ASCII header.
    """
    import metaimageio

    fields = read_metaimage_fields(stream)
    element_type = _METAIMAGE_TYPES.get(fields["elementtype"], fields["elementtype"])
    if element_type not in metaimageio.reader.TYPES or fields.get("binarydata", "").lower() == "false":
        raise ValueError(f"it is not binary data of a scalar type, but {fields['elementtype']:.30}")
    shape = _get_volume_shape(path, fields["dimsize"].split(), int(fields.get("elementnumberofchannels", 1)))
    item_bytes = np.dtype(metaimageio.reader.TYPES[element_type]).itemsize
    require_array_size(path, shape, item_bytes)

    with ExitStack() as stack:
        if fields["elementdatafile"].upper() != "LOCAL":
            stream = stack.enter_context(_open_data_file(path, fields["elementdatafile"]))
        if skip_count := int(fields.get("headersize", 0)):
            _skip_bytes(stream, skip_count, math.prod(shape) * item_bytes)
        chunks = (
            _decompress_chunks(stream) if fields.get("compresseddata", "").lower() == "true" else _read_chunks(stream)
        )
        header = "".join(f"{key} = {fields[key]}\n" for key in _METAIMAGE_KEYS if key in fields)
        copy_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "volume.mha")
        with copy_path.open("wb") as file:
            file.write(f"{header}ElementType = {element_type}\nElementDataFile = LOCAL\n".encode("ascii"))
            _copy_data(chunks, file, math.prod(shape) * item_bytes)
        is_big_endian = any(value.lower() == "true" for key, value in fields.items() if key.endswith("byteordermsb"))
        values, metadata = metaimageio.read(copy_path, memmap=os.name == "posix" and not is_big_endian)
    directions = _get_first_field(metadata, ("TransformMatrix", "Orientation", "Rotation"), np.eye(3))
    voxel_mm = _get_first_field(metadata, ("ElementSpacing", "ElementSize"), np.zeros(3))[:3]
    return RawImage(np.asarray(values).T.reshape(shape), directions * np.where(voxel_mm < 0, -1, 1), np.abs(voxel_mm))


def _get_first_field(fields: Mapping[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((fields[key] for key in keys if key in fields), default)


def read_nifti(path: Path, stream: IO[bytes], is_compressed: bool) -> RawImage:
    """Read a NIfTI-1 or NIfTI-2 volume. The geometry is the sform if that is set, and otherwise the qform."""
    import nibabel
    from nibabel.spatialimages import HeaderDataError

    source: Any = gzip.GzipFile(fileobj=stream) if is_compressed else stream
    header_block = source.read(nibabel.Nifti2Header.sizeof_hdr)
    header_classes = (nibabel.Nifti1Header, nibabel.Nifti2Header)
    if not (
        header_class := next(
            (candidate_class for candidate_class in header_classes if candidate_class.may_contain_header(header_block)),
            None,
        )
    ):
        raise ValueError("it has no NIfTI header")
    # nibabel's header check would replace a missing spacing with 1.
    header = header_class(header_block[: header_class.sizeof_hdr], check=False)
    try:
        shape, dtype = _get_volume_shape(path, header.get_data_shape()), header.get_data_dtype()
        slope, intercept = header.get_slope_inter()
        unit_mm = _UNITS_MM[header.get_xyzt_units()[0]]
        spacing = np.abs(header["pixdim"][1:4]).astype(float)
        if header["sform_code"]:
            directions = RAS_TO_LPS @ header.get_sform()[:3, :3]
            axis_lengths = np.linalg.norm(directions, axis=0)
            spacing = np.where(np.isclose(spacing, axis_lengths, rtol=1e-4, atol=0), spacing, axis_lengths)
        elif header["qform_code"]:
            header["pixdim"][:4] = -1 if header["pixdim"][0] < 0 else 1, 1, 1, 1
            directions = RAS_TO_LPS @ header.get_qform()[:3, :3]
        else:
            directions = np.eye(3)
    except (KeyError, HeaderDataError) as error:
        raise ValueError(f"its header is invalid: {error}") from error
    if dtype.kind not in "iuf":
        raise InputError(str(path), "is not a 3D volume of single values", "Give a label map.")
    is_scaled = slope is not None and (slope, intercept) != (1, 0)
    require_array_size(path, shape, dtype.itemsize + 8 * is_scaled)
    if not 0 <= (data_offset := float(header["vox_offset"])) <= 16 * MAX_HEADER_BYTES:
        raise ValueError(f"its data offset is {data_offset:g}")
    source.seek(max(int(data_offset), header_class.single_vox_offset))
    _copy_data(_read_chunks(source), data := io.BytesIO(), math.prod(shape) * dtype.itemsize)
    values = np.frombuffer(data.getbuffer(), dtype).reshape(shape, order="F")
    if not is_scaled:
        return RawImage(values, directions, spacing * unit_mm)
    return RawImage(values * slope + intercept, directions, spacing * unit_mm, abs(slope) * (dtype.kind != "f"))


def read_nrrd(path: Path, stream: IO[bytes]) -> RawImage:
    """Read an NRRD volume. The data is decompressed here, because pynrrd does not limit the decompressed size."""
    import nrrd

    try:
        header = nrrd.read_header(_read_header_lines(stream))
        shape = _get_volume_shape(path, header["sizes"])
        data_header = {
            "type": header["type"],
            "dimension": 3,
            "encoding": "raw",
            "endian": header.get("endian", "little"),
        }
        item_bytes = nrrd.read_data(data_header | {"sizes": np.ones(3, int)}, io.BytesIO(bytes(8))).itemsize
        require_array_size(path, shape, 2 * item_bytes)
        data_bytes, encoding, data = math.prod(shape) * item_bytes, header["encoding"].lower(), io.BytesIO()
        with ExitStack() as stack:
            if data_file_name := _get_first_field(header, ("data file", "datafile"), None):
                stream = stack.enter_context(_open_data_file(path, data_file_name))
            for _ in zip(range(_get_first_field(header, ("line skip", "lineskip"), 0)), _read_header_lines(stream)):  # noqa: B905
                pass
            decompress: Any = {"gzip": gzip.open, "gz": gzip.open, "bzip2": bz2.open, "bz2": bz2.open}.get(encoding)
            source = stack.enter_context(decompress(stream)) if decompress else stream
            if (skip_count := _get_first_field(header, ("byte skip", "byteskip"), 0)) > 16 * MAX_HEADER_BYTES:
                raise ValueError(f"its byte skip is {skip_count:,}")
            if skip_count and not (decompress and skip_count == -1):
                _skip_bytes(source, skip_count, data_bytes)
            if decompress or encoding == "raw":
                _copy_data(_read_chunks(source), data, data_bytes)
            else:  # text
                require_array_size(path, shape, 64)
                data.write(source.read(32 * math.prod(shape)))
                data_header["encoding"] = encoding
        data.seek(0)
        values = nrrd.read_data(data_header | {"sizes": np.array(shape)}, data)
    except (KeyError, StopIteration) as error:
        raise ValueError("its header lacks a valid type, sizes or encoding") from error
    except nrrd.NRRDError as error:
        raise ValueError(f"{str(error)!r:.120}") from error
    has_space = "space directions" in header
    step_vectors = header["space directions"][:3].T if has_space else np.diag(header.get("spacings", np.zeros(3))[:3])
    units = header.get("space units" if has_space else "units", [""])[:3]
    unit_scales_mm = np.array([_UNITS_MM.get(unit.strip('"').lower(), np.nan) for unit in units])
    directions = _NRRD_SPACES.get(header.get("space", "").lower(), np.eye(3)) @ step_vectors
    has_directions = np.isfinite(step_vectors).all() and step_vectors.any(axis=0).all()
    voxel_mm = np.linalg.norm(step_vectors * unit_scales_mm[:, None], axis=0)
    return RawImage(values, directions if has_directions else np.eye(3), voxel_mm)
