"""The mark by which emsim recognises its output files, stored in a comment or description field of each format.

A mark contains the output's kind and a CRC-32 of the contents. Another program may preserve the field when it saves the
file, so the CRC distinguishes an edited file from an earlier output.
"""

import os
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

_MARK_BYTES = 40
_MARK_PATTERN = re.compile(rb"emsim-output ([a-z-]+) [0-9a-f]{8}")
_SEARCH_BYTES = 256
_BLOCK_BYTES = 2**20
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_GZIP_COMMENT_FLAG = 0x10


class Mark(NamedTuple):
    kind_name: str
    is_unchanged: bool


class IncompleteWriteError(Exception):
    """A library's writer returned without an error, but left a truncated file."""


def _format_mark(kind_name: str, file: BinaryIO, start: int, stop: int) -> bytes:
    """Return the mark for the bytes of `file` from `start` to `stop`."""
    checksum = 0
    file.seek(start)
    for offset in range(start, stop, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, stop - offset)), checksum)
    return f"emsim-output {kind_name} {checksum:08x}".encode().ljust(_MARK_BYTES)


@dataclass(frozen=True)
class _HeaderField:
    """A mark at a fixed offset. Its CRC covers everything after it."""

    offset: int
    insert_field: Callable[[bytes], bytes] | None = None
    """A function that inserts space for the mark, for a format whose header has none."""

    def add_mark(self, file: BinaryIO, kind_name: str) -> None:
        if self.insert_field:
            content = self.insert_field(file.read())
            file.seek(0)
            file.write(content)
        mark = _format_mark(kind_name, file, self.offset + _MARK_BYTES, file.seek(0, os.SEEK_END))
        file.seek(self.offset)
        file.write(mark)

    def read_mark(self, file: BinaryIO) -> Mark | None:
        if not (match := _MARK_PATTERN.search(header := file.read(_SEARCH_BYTES))):
            return None
        expected_mark = _format_mark(match[1].decode(), file, self.offset + _MARK_BYTES, file.seek(0, os.SEEK_END))
        return Mark(match[1].decode(), header.startswith(expected_mark, self.offset))


@dataclass(frozen=True)
class _Trailer:
    """A mark at the end. Its CRC covers everything before it."""

    format_trailer: Callable[[bytes], bytes]
    replaced_bytes: bytes = b""
    """The end of the unmarked file, which the trailer replaces."""

    def add_mark(self, file: BinaryIO, kind_name: str) -> None:
        start = file.seek(max(file.seek(0, os.SEEK_END) - len(self.replaced_bytes), 0))
        if file.read() != self.replaced_bytes:
            raise IncompleteWriteError
        trailer = self.format_trailer(_format_mark(kind_name, file, 0, start))
        file.seek(start)
        file.write(trailer)

    def read_mark(self, file: BinaryIO) -> Mark | None:
        file_bytes = file.seek(0, os.SEEK_END)
        file.seek(max(file_bytes - _SEARCH_BYTES, 0))
        if not (match := _MARK_PATTERN.search(tail := file.read())):
            return None
        start = file_bytes - len(self.format_trailer(bytes(_MARK_BYTES)))
        expected_trailer = self.format_trailer(_format_mark(match[1].decode(), file, 0, start))
        return Mark(match[1].decode(), tail.endswith(expected_trailer))


def _insert_comment_line(prefix: bytes, content: bytes) -> bytes:
    return prefix + bytes(_MARK_BYTES) + b"\n" + content


def _insert_gzip_comment(content: bytes) -> bytes:
    """RFC 1952: byte 3 holds the flags, and the optional fields follow byte 9. nibabel writes none of them."""
    assert content[3] == 0
    return content[:3] + bytes([_GZIP_COMMENT_FLAG]) + content[4:10] + bytes(_MARK_BYTES + 1) + content[10:]


def _insert_vtk_title(content: bytes) -> bytes:
    version_line, _, body = content.split(b"\n", 2)
    return b"\n".join((version_line, bytes(_MARK_BYTES), body))


def _format_png_trailer(mark: bytes) -> bytes:
    chunk = b"tEXtComment\0" + mark
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + _PNG_END


_XML_COMMENT = _Trailer(lambda mark: b"\n<!-- %s -->\n" % mark)
_VTK_XML_COMMENT = _Trailer(lambda mark: b"</VTKFile>\n<!-- %s -->\n" % mark, b"</VTKFile>\n")
_NASTRAN_COMMENT = _HeaderField(2, partial(_insert_comment_line, b"$ "))
_PLACEMENTS: dict[str, _HeaderField | _Trailer] = {
    "bdf": _NASTRAN_COMMENT,
    "html": _XML_COMMENT,
    "inp": _HeaderField(3, partial(_insert_comment_line, b"** ")),
    "jpg": _Trailer(lambda mark: b"\xff\xfe%s%s\xff\xd9" % (struct.pack(">H", len(mark) + 2), mark), b"\xff\xd9"),
    "mat": _HeaderField(116 - _MARK_BYTES),  # the end of the descriptive text
    "msh": _Trailer(lambda mark: b"$EndElements\n$Comments\n%s\n$EndComments\n" % mark, b"$EndElements\n"),
    "nas": _NASTRAN_COMMENT,
    "nii": _HeaderField(148),  # descrip
    "nii.gz": _HeaderField(10, _insert_gzip_comment),
    "npz": _Trailer(lambda mark: struct.pack("<H", len(mark)) + mark, b"\0\0"),  # the zip archive's comment
    "pdf": _Trailer(lambda mark: b"%%%s\n%%%%EOF\n" % mark, b"%%EOF\n"),
    "png": _Trailer(_format_png_trailer, _PNG_END),
    "stl": _HeaderField(0),
    "svg": _XML_COMMENT,
    "toml": _HeaderField(2, partial(_insert_comment_line, b"# ")),
    "touchstone": _HeaderField(2, partial(_insert_comment_line, b"! ")),
    "vti": _VTK_XML_COMMENT,
    "vtk": _HeaderField(len("# vtk DataFile Version 5.1\n"), _insert_vtk_title),
    "vtr": _VTK_XML_COMMENT,
    "vtu": _VTK_XML_COMMENT,
}
"""The mark's position by file format. CSV and JSON have no comments, and HDF5 files are recognised by attributes."""


def add_mark(path: Path, file_format: str, kind_name: str) -> None:
    if placement := _PLACEMENTS.get(file_format):
        with path.open("rb+") as file:
            placement.add_mark(file, kind_name)


def read_mark(path: Path, file_format: str) -> Mark | None:
    if not (placement := _PLACEMENTS.get(file_format)):
        return None
    with path.open("rb") as file:
        return placement.read_mark(file)
