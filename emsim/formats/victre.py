"""VICTRE's breast phantoms (Graff 2016), which are reduced while they are read because they take gigabytes."""

import gzip
import io
import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.core.machine import require_memory
from emsim.formats.array_files import MAX_VOXEL_COUNT
from emsim.formats.image_formats import read_metaimage_fields

MAX_SOURCE_VOXEL_COUNT = 2**36
_MAX_SAMPLES_PER_AXIS = 6  # in one reduced voxel, so that its counts fit in a byte
_GZIP_MAGIC = b"\x1f\x8b"
_UNKNOWN_GROUP = 255


@dataclass(frozen=True)
class ReducedPhantom:
    sample_counts: Integers
    """The number of sampled source voxels of each group of labels, indexed (group, x, y, z) along the file's axes."""
    voxel_mm: Floats


class _ConcatenatedFiles(io.RawIOBase):
    def __init__(self, files: Sequence[IO[bytes]]) -> None:
        self._files = list(files)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._files and not (data := self._files[0].read(len(buffer))):
            self._files.pop(0)
        if not self._files:
            return 0
        buffer[: len(data)] = data
        return len(data)


def list_victre_files(path: Path) -> list[Path]:
    """Return the header, and then the data file or its numbered parts. `path` is any of them, or their directory."""
    if path.is_dir():
        headers = sorted(file for file in path.iterdir() if file.suffix.lower() == ".mhd")
        if len(headers) != 1:
            raise InputError("phantom.path", f"{path} contains {len(headers)} .mhd files", "Name one of them.")
        header_path = headers[0]
    else:
        header_path = path.with_name(re.sub(r"\.raw(\.gz)?(\.\d+)?$", ".mhd", path.name, flags=re.IGNORECASE))
    names = [f"{header_path.stem}.raw", _read_header(header_path)["elementdatafile"]]
    paths_by_name = {file.name.lower(): file for file in header_path.parent.iterdir()}
    for name in (Path(name).name.lower() + suffix for name in reversed(names) for suffix in ("", ".gz")):
        if name in paths_by_name:
            return [header_path, paths_by_name[name]]
        part_paths: list[Path] = []
        while part_path := paths_by_name.get(f"{name}.{len(part_paths)}"):
            part_paths.append(part_path)
        if part_paths:
            return [header_path, *part_paths]
    cause = f"has no data file '{names[1]:.80}' beside it, with or without .gz"
    raise InputError(str(header_path), cause, "Keep the .mhd and .raw.gz files in one directory.")


def _read_header(path: Path) -> dict[str, str]:
    with translate_read_errors(path, "the .mhd header of a VICTRE phantom"), path.open("rb") as stream:
        return read_metaimage_fields(stream)


def read_victre(path: Path, voxel_mm: float, label_groups: Sequence[Sequence[int]]) -> ReducedPhantom:
    """Count each of `label_groups` in blocks of whole source voxels, whose size is nearest to `voxel_mm`.

    Each block is sampled on a regular grid of up to 6³ source voxels. One source layer is in memory at a time. The
    first group must contain label 0, which fills the blocks beyond the volume.
    """
    header_path, *data_paths = list_victre_files(path)
    fields = _read_header(header_path)
    with translate_read_errors(header_path, "the .mhd header of a VICTRE phantom"):
        shape = [int(size) for size in fields["dimsize"].split()]
        spacing_mm = np.array(fields.get("elementspacing", "").split(), float)
        if len(shape) != 3 or min(shape) < 1 or fields["elementtype"].upper() != "MET_UCHAR":
            raise ValueError("it does not describe a 3D volume of MET_UCHAR")
        if spacing_mm.shape != (3,) or not np.all((spacing_mm > 1e-6) & (spacing_mm < 1e3)):
            raise ValueError("its ElementSpacing is not three sizes in mm")
        if math.prod(shape) > MAX_SOURCE_VOXEL_COUNT:
            raise ValueError(f"it declares more than {MAX_SOURCE_VOXEL_COUNT:,} voxels")
    block_sizes = np.clip(np.rint(voxel_mm / spacing_mm), 1, shape).astype(int).tolist()
    reduced_shape = [-(-size // block_size) for size, block_size in zip(shape, block_sizes, strict=True)]
    if math.prod(reduced_shape) > MAX_VOXEL_COUNT:
        raise InputError("phantom.voxel_mm", f"would give over {MAX_VOXEL_COUNT:,} voxels", "Make it larger.")
    byte_count = 48 * math.prod(reduced_shape) + 4 * shape[0] * shape[1]
    require_memory(byte_count, "phantom.voxel_mm", "the reduced phantom", "Make it larger.")

    with translate_read_errors(data_paths[0], "the voxels of a VICTRE phantom"), ExitStack() as stack:
        files = [stack.enter_context(data_path.open("rb", buffering=0)) for data_path in data_paths]
        is_compressed = files[0].read(2) == _GZIP_MAGIC  # the header denies it; 31 is no label
        files[0].seek(0)
        stream: Any = io.BufferedReader(_ConcatenatedFiles(files))
        if is_compressed:
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        sample_counts = _count_groups(stream, shape, block_sizes, label_groups)
    return ReducedPhantom(sample_counts, spacing_mm * block_sizes)


def _list_sample_indices(size: int, block_size: int) -> Integers:
    """Return the source indices, (block, sample), along one axis. In the last block they may exceed `size`."""
    sample_count = min(block_size, _MAX_SAMPLES_PER_AXIS)
    offsets = (2 * np.arange(sample_count) + 1) * block_size // (2 * sample_count)
    return np.asarray(np.arange(0, size, block_size)[:, None] + offsets)


def _count_groups(
    stream: IO[bytes], shape: Sequence[int], block_sizes: Sequence[int], label_groups: Sequence[Sequence[int]]
) -> Integers:
    group_by_label = np.full(256, _UNKNOWN_GROUP, np.uint8)
    for group_index, labels in enumerate(label_groups):
        group_by_label[list(labels)] = group_index
    x_indices, y_indices, z_indices = map(_list_sample_indices, shape, block_sizes)
    sampled_layers = set(z_indices.ravel().tolist())
    counts = np.zeros((len(z_indices), len(label_groups), len(y_indices), len(x_indices)), np.uint8)
    layer = np.zeros((shape[1] + 1, shape[0] + 1), np.uint8)  # label 0 beyond the volume
    # With the samples of a block along the leading axes, the sums below run over contiguous arrays.
    flat_indices = (
        np.minimum(y_indices.T, shape[1])[:, None, :, None] * layer.shape[1]
        + np.minimum(x_indices.T, shape[0])[None, :, None, :]
    ).reshape(-1, len(y_indices), len(x_indices))
    for layer_index in range(shape[2]):
        if len(data := stream.read(shape[0] * shape[1])) < shape[0] * shape[1]:
            raise ValueError(f"it is truncated in layer {layer_index + 1} of {shape[2]}, or a part is missing")
        if layer_index not in sampled_layers:
            continue
        layer[:-1, :-1] = np.frombuffer(data, np.uint8).reshape(shape[1], shape[0])
        samples = layer.take(flat_indices)
        groups = group_by_label.take(samples)
        if groups.max() == _UNKNOWN_GROUP:
            raise ValueError(f"it holds the label {samples.flat[groups.argmax()]}, which VICTRE does not define")
        for group_index, group_counts in enumerate(counts[layer_index // block_sizes[2]]):
            group_counts += (groups == group_index).sum(axis=0, dtype=np.uint8)
    if stream.read(1):
        raise ValueError(f"it holds more than the {math.prod(shape):,} voxels that its header declares")
    counts[-1, 0] += np.uint8(len(flat_indices) * np.sum(z_indices[-1] >= shape[2]))
    return counts.transpose(1, 3, 2, 0)
