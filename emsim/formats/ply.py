"""A PLY parser. Unlike trimesh and meshio, it accepts any mix of polygon sizes and properties."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import Array, Floats, Integers

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_CODES = {
    name: code
    for code, *names in (
        *(("b", "char", "int8"), ("B", "uchar", "uint8"), ("h", "short", "int16"), ("H", "ushort", "uint16")),
        *(("i", "int", "int32"), ("I", "uint", "uint32"), ("q", "int64"), ("Q", "uint64")),
        *(("f", "float", "float32"), ("d", "double", "float64")),
    )
    for name in names
}
_TRUNCATION_MESSAGE = "it is truncated"


@dataclass(frozen=True)
class _Property:
    name: str
    value_format: str
    length_format: str | None
    """None for a scalar. Both are `struct` formats."""


def parse_ply(content: bytes, require_count: Callable[[int], None]) -> tuple[Floats, Integers, Integers]:
    """Return the vertices, the vertex indices of all polygons in one array, and the size of each polygon.

    `require_count` validates the vertex count and the face count in the header.
    """
    header = re.match(rb"(?is)(?:\xef\xbb\xbf)?ply\s(.*?[\r\n]\s*)end_header[ \t]*(\r\n|\r|\n)", content)
    if not header:
        raise ValueError("it has no complete PLY header")
    lines = [tokens for line in header[1].decode("latin-1").lower().splitlines() if (tokens := line.split())]
    encoding = next((tokens[1] for tokens in lines if tokens[0] == "format"), "")
    elements: dict[str, tuple[int, list[_Property]]] = {}
    for keyword, *tokens in lines:
        if keyword == "element":
            elements[tokens[0]] = int(tokens[1]), (properties := [])
            require_count(int(tokens[1]))
        elif keyword == "property" and elements:
            # Text is converted to doubles below, and then parsed like binary data.
            formats = [
                _BYTE_ORDERS[encoding] + ("d" if encoding == "ascii" else _TYPE_CODES[token])
                for token in tokens[:-1]
                if token != "list"
            ]
            properties.append(_Property(tokens[-1], formats[-1], formats[0] if tokens[0] == "list" else None))
    data = content[header.end() :]
    if encoding == "ascii":
        data = np.array(data.split(), float).tobytes()

    offset, columns = 0, {}
    for element_name, (record_count, properties) in elements.items():
        value_offsets, lengths, offset = _locate_values(data, offset, record_count, properties)
        for ply_property, start_offsets, property_lengths in zip(properties, value_offsets.T, lengths.T, strict=True):
            if (element_name, ply_property.name) in (("face", "vertex_indices"), ("face", "vertex_index")):
                indices = _gather_values(data, ply_property.value_format, start_offsets, property_lengths)
                polygon_sizes = property_lengths
                columns["faces"] = indices.astype(np.int64), polygon_sizes
            elif element_name == "vertex" and ply_property.name in ("x", "y", "z"):
                columns[ply_property.name] = (
                    _gather_values(data, ply_property.value_format, start_offsets, property_lengths),
                    property_lengths,
                )
    if len(columns) < 4:
        raise ValueError("it lacks faces, or the x, y and z of its vertices")
    return np.column_stack([columns[axis][0] for axis in "xyz"]).astype(float), *columns["faces"]


def _locate_values(
    data: bytes, offset: int, record_count: int, properties: list[_Property]
) -> tuple[Integers, Integers, int]:
    """Return the byte offset and length of each value as (record, property), and the offset after the last record."""
    if record_count * len(properties) > len(data) - offset:
        raise ValueError(_TRUNCATION_MESSAGE)
    start_offsets, lengths, end_offset = _scan_records(data, offset, min(record_count, 1), properties)
    record_bytes = end_offset - offset
    if record_count and offset + record_count * record_bytes <= len(
        data
    ):  # all records may have the layout of the first
        start_offsets = start_offsets + record_bytes * np.arange(record_count)[:, None]
        lengths = lengths.repeat(record_count, axis=0)
        if all(
            np.all(
                _get_byte_view(data, ply_property.length_format)[
                    property_offsets - struct.calcsize(ply_property.length_format)
                ]
                == length
            )
            for ply_property, property_offsets, length in zip(properties, start_offsets.T, lengths[0], strict=True)
            if ply_property.length_format
        ):
            return start_offsets, lengths, offset + record_count * record_bytes
    return _scan_records(data, offset, record_count, properties)


def _scan_records(
    data: bytes, offset: int, record_count: int, properties: list[_Property]
) -> tuple[Integers, Integers, int]:
    layouts = [
        (
            ply_property.length_format and struct.Struct(ply_property.length_format),
            struct.calcsize(ply_property.value_format),
        )
        for ply_property in properties
    ]
    value_ranges = np.empty((record_count * len(properties), 2), np.int64)
    for index, (length_struct, value_bytes) in enumerate(layouts * record_count):
        length = 1
        if length_struct:
            if offset + length_struct.size > len(data):
                raise ValueError(_TRUNCATION_MESSAGE)
            length = int(length_struct.unpack_from(data, offset)[0])
            offset += length_struct.size
        if length < 0 or offset + length * value_bytes > len(data):
            raise ValueError(_TRUNCATION_MESSAGE)
        value_ranges[index] = offset, length
        offset += length * value_bytes
    start_offsets, lengths = value_ranges.T.reshape(2, record_count, len(properties))
    return start_offsets, lengths, offset


def _get_byte_view(data: bytes, value_format: str) -> Array:
    """Return an overlapping view whose element i is the value that starts at byte i of `data`."""
    return np.ndarray((max(len(data) - struct.calcsize(value_format) + 1, 0),), value_format, data, strides=(1,))


def _gather_values(data: bytes, value_format: str, start_offsets: Integers, lengths: Integers) -> Array:
    list_indices = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.asarray(
        _get_byte_view(data, value_format)[start_offsets.repeat(lengths) + list_indices * struct.calcsize(value_format)]
    )
