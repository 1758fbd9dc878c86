"""The files of a dataset directory: shards, failures, mesh checks and logs, and their merge into dataset.h5.

Any number of runs may use one directory concurrently, without locks. Each shard is created by an atomic rename, and is
deleted only after dataset.h5 contains its samples.
"""

import errno
import hashlib
import io
import json
import logging
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError, StorageError
from emsim.core.files import write_atomically
from emsim.core.io_errors import list_directory, path_exists, retry_transient_errors
from emsim.datasets.storage.checksums import create_digest_error, require_valid_digest, verify_row_checksums
from emsim.datasets.storage.duplicates import merge_duplicate_groups
from emsim.datasets.storage.input_names import InputNames
from emsim.datasets.storage.merging import ShardRange, merge_shards, read_file
from emsim.datasets.storage.mesh_errors import MESH_ERROR_ATTRIBUTE, MeshCheck, MeshCheckPlan
from emsim.datasets.storage.reader import DATASET_FILE, StructureError, open_dataset
from emsim.datasets.storage.rows import Row
from emsim.datasets.storage.versions import list_provenance_changes
from emsim.datasets.storage.writer import create_hdf5_file, finalise_dataset, initialise_file, write_rows

_SHARD_NAME = re.compile(r"(\d{9})-(\d{9})-([0-9a-f]{16})\.h5")
_FAILURE_NAME = re.compile(r"(\d{9})\.failed")
_MESH_CHECK_NAME = re.compile(r"mesh-check-(\d{9})-([0-9a-f]{16})\.json")
_TEMPORARY_NAME = re.compile(r"\.part-[0-9a-f]{8}-(.+)")
_LOG_NAME = re.compile(r"emsim-worker-[0-9a-f]{8}\.log")
_MANIFEST_FILE = "made-by.json"

_logger = logging.getLogger(__name__)


def compute_shard_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _find_files(directory: Path, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
    return [(path, match) for path in list_directory(directory) if (match := pattern.fullmatch(path.name))]


def split_into_ranges(indices: Integers) -> list[range]:
    """Split ascending `indices` into ranges of consecutive values."""
    segments = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [range(int(segment[0]), int(segment[-1]) + 1) for segment in segments if segment.size]


def find_missing_ranges(shard_ranges: Iterable[ShardRange], requested_range: range) -> list[range]:
    """Return the ranges within `requested_range` that none of `shard_ranges` covers."""
    missing_ranges, next_sample = [], requested_range.start
    for shard_range in sorted(shard_ranges, key=lambda shard_range: shard_range.samples.start):
        missing_ranges.append(range(next_sample, min(shard_range.samples.start, requested_range.stop)))
        next_sample = max(next_sample, shard_range.samples.stop)
    return [
        missing_range for missing_range in (*missing_ranges, range(next_sample, requested_range.stop)) if missing_range
    ]


def _intersect_ranges(first_range: range, second_range: range) -> range:
    return range(max(first_range.start, second_range.start), min(first_range.stop, second_range.stop))


def _remove_overlaps(shard_ranges: Iterable[ShardRange], sample_count: int) -> Iterator[ShardRange]:
    """Yield disjoint ranges below `sample_count`. Concurrent runs may have solved a sample more than once."""
    next_sample = 0
    for shard_range in sorted(
        shard_ranges, key=lambda shard_range: (shard_range.samples.start, -shard_range.samples.stop)
    ):
        if samples := _intersect_ranges(shard_range.samples, range(next_sample, sample_count)):
            yield ShardRange(samples, shard_range.path)
            next_sample = samples.stop


class ShardStore:
    """A dataset directory, and the provenance `attributes` that all of its samples must have."""

    def __init__(self, path: Path, attributes: Mapping[str, Any]) -> None:
        self.path, self.attributes = path, attributes
        self.dataset_path, self.shard_directory = path / DATASET_FILE, path / "shards"
        # This directory is deleted recursively, so its name must differ from any that a user would choose.
        self.checkpoint_directory = (
            self.shard_directory / "checkpoints" / f"emsim-{json.loads(attributes['versions']).get('solver')}"
        )
        self.background_directory = self.checkpoint_directory / "backgrounds"
        self._verified_names: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardStore, (self.path, self.attributes)

    def get_log_path(self, log_id: str) -> Path:
        """Return the path of a worker's log. `log_id` has 8 hexadecimal digits."""
        return self.shard_directory / f"emsim-worker-{log_id}.log"

    def _delete_logs(self) -> None:
        for path, _ in _find_files(self.shard_directory, _LOG_NAME):
            path.unlink(missing_ok=True)

    def require_same_provenance(self, stored_attributes: Mapping[str, Any]) -> None:
        if differences := list_provenance_changes(stored_attributes, self.attributes):
            cause = f"contains samples with a different provenance: {'; '.join(differences[:5])}"
            raise InputError(str(self.path), cause, "Use another output directory, or delete this one.")

    @retry_transient_errors
    def create_manifest(self) -> None:
        """Create the shard directory with a manifest of the provenance, or check the existing manifest.

        The directory is created by a rename, which fails if another run has already created it.
        """
        if not path_exists(self.shard_directory / _MANIFEST_FILE):
            temporary_path = self.path / f".claim-{uuid.uuid4().hex}"
            temporary_path.mkdir(parents=True)
            try:
                with write_atomically(temporary_path / _MANIFEST_FILE) as file:
                    file.write_text(json.dumps(self.attributes))
                temporary_path.rename(self.shard_directory)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EBUSY):  # it exists
                    raise
            finally:
                shutil.rmtree(temporary_path, ignore_errors=True)
        if self.shard_directory.is_file():
            remedy = "Move it, or use another output directory."
            raise StorageError(str(self.shard_directory), "is a file, but must be the directory of the shards", remedy)
        # The manifest only detects a mismatch early. Each shard also stores its provenance.
        if manifest := self._read_manifest():
            self.require_same_provenance(manifest)

    def _read_manifest(self) -> dict[str, Any] | None:
        """Return the manifest, or None if it is missing or emsim did not write it."""
        with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
            manifest = json.loads(read_file(self.shard_directory / _MANIFEST_FILE))
            if isinstance(manifest, dict) and manifest.keys() >= {"recipe", "versions", "input_hashes"}:
                return manifest
        return None

    def remove_unused_directory(self) -> None:
        """Remove the manifest and the shard directory if there is no shard, failure, mesh check or checkpoint.

        The logs are removed too, unless a dataset exists.
        """
        with suppress(OSError):
            patterns = (_SHARD_NAME, _FAILURE_NAME, _MESH_CHECK_NAME, _TEMPORARY_NAME)
            if not path_exists(self.checkpoint_directory) and not any(
                _find_files(self.shard_directory, pattern) for pattern in patterns
            ):
                if not path_exists(self.dataset_path):
                    self._delete_logs()
                if self._read_manifest():
                    (self.shard_directory / _MANIFEST_FILE).unlink(missing_ok=True)
                self.shard_directory.rmdir()

    def write_shard(self, first_sample: int, rows: Sequence[Row], quantity: str, scales: Mapping[str, Floats]) -> None:
        """Write `rows` as a shard. Its name includes its hash, so corruption is detected before HDF5 parses it."""
        content = io.BytesIO()
        with h5py.File(content, "w") as file:
            initialise_file(
                file, {**self.attributes, "quantity": quantity}, first_sample + np.arange(len(rows)), scales
            )
            write_rows(file, 0, rows)
        name = f"{first_sample:09d}-{first_sample + len(rows):09d}-{compute_shard_digest(content.getvalue())}.h5"
        self._write_file(name, content.getvalue())

    def write_failure(self, sample: int, cause: str) -> None:
        self._write_file(f"{sample:09d}.failed", cause.encode(errors="replace"))

    def write_mesh_check(self, check: MeshCheck) -> None:
        content = json.dumps({"attributes": self.attributes, "check": check}).encode()
        self._write_file(f"mesh-check-{check['sample']:09d}-{compute_shard_digest(content)}.json", content)

    @retry_transient_errors
    def read_mesh_checks(self) -> dict[int, MeshCheck]:
        """Return the intact checks by sample index. One that succeeded replaces one that failed."""
        checks = []
        # Files are read first, because a concurrent run deletes one only after merging it.
        for path, match in sorted(_find_files(self.shard_directory, _MESH_CHECK_NAME), key=lambda item: item[0]):
            with suppress(FileNotFoundError):
                if compute_shard_digest(content := read_file(path)) == match[2]:
                    self.require_same_provenance((stored := json.loads(content))["attributes"])
                    checks.append(stored["check"])
        checks += self._read_mesh_error().get("checks", [])
        return {check["sample"]: check for check in sorted(checks, key=lambda check: "cause" not in check)}

    def _read_mesh_error(self) -> dict[str, Any]:
        if not path_exists(self.dataset_path):
            return {}
        with open_dataset(self.dataset_path, incomplete=True) as dataset:
            try:
                with dataset.check_structure():
                    return dataset.mesh_error
            except StructureError as error:
                raise create_digest_error(self.dataset_path) from error

    @retry_transient_errors
    def _write_file(self, name: str, content: bytes) -> None:
        # Another run deletes the temporary file if dataset.h5 already contains these samples.
        with suppress(FileNotFoundError), write_atomically(self.shard_directory / name) as temporary_path:
            temporary_path.write_bytes(content)

    @retry_transient_errors
    def read_failures(self) -> dict[int, str]:
        """Return the recorded causes by sample index, including those of samples that were solved later."""
        causes = {}
        if path_exists(self.dataset_path):
            with open_dataset(self.dataset_path, incomplete=True) as dataset:
                causes = dataset.failures
        for file, match in _find_files(self.shard_directory, _FAILURE_NAME):
            with suppress(FileNotFoundError):
                causes[int(match[1])] = read_file(file).decode(errors="replace")
        return causes

    @retry_transient_errors
    def delete_failures(self) -> None:
        for file, _ in _find_files(self.shard_directory, _FAILURE_NAME):
            file.unlink(missing_ok=True)

    @retry_transient_errors
    def read_stored_count(self) -> int:
        """Return the count with which dataset.h5 was generated, or 0 if it does not exist."""
        if not path_exists(self.dataset_path):
            return 0
        with open_dataset(self.dataset_path, incomplete=True) as dataset:
            try:
                with dataset.check_structure():
                    self.require_same_provenance(dataset.attributes)
            except StructureError as error:
                raise create_digest_error(self.dataset_path) from error
            return len(dataset) + len(dataset.failures)

    def _list_shards(self) -> Iterator[tuple[ShardRange, str]]:
        for path, match in _find_files(self.shard_directory, _SHARD_NAME):
            yield ShardRange(range(int(match[1]), int(match[2])), path), match[3]

    @retry_transient_errors
    def list_stored_ranges(self, verified_range: range) -> list[ShardRange]:
        """Return the stored sample ranges.

        Hashes are verified within `verified_range`, and corrupt shards are deleted.
        """
        shard_ranges = []
        # Shards are listed first, because a concurrent run deletes a shard only after merging it.
        for shard_range, digest in self._list_shards():
            with suppress(FileNotFoundError):
                if (
                    _intersect_ranges(shard_range.samples, verified_range)
                    and shard_range.path.name not in self._verified_names
                ):
                    if compute_shard_digest(content := read_file(shard_range.path)) != digest:
                        _logger.debug("Deleting shard %s, which does not match its hash", shard_range.path.name)
                        shard_range.path.unlink()
                        continue
                    with h5py.File(io.BytesIO(content)) as shard:
                        self.require_same_provenance(shard.attrs)
                    self._verified_names.add(shard_range.path.name)
                shard_ranges.append(shard_range)
        if self.read_stored_count():
            with open_dataset(self.dataset_path, incomplete=True) as dataset:
                if verified_range:
                    require_valid_digest(dataset)
                samples = dataset.sample
                is_valid = np.ones(len(samples), bool)
                rows = range(*np.searchsorted(samples, [verified_range.start, verified_range.stop]))
                is_valid[rows.start : rows.stop] = verify_row_checksums(dataset, rows)
                shard_ranges += [
                    ShardRange(sample_range, self.dataset_path) for sample_range in split_into_ranges(samples[is_valid])
                ]
        return shard_ranges

    def find_pending_ranges(self, shard_ranges: Iterable[ShardRange], requested_range: range) -> list[range]:
        """Return the ranges within `requested_range` that are neither in `shard_ranges` nor recorded as failed."""
        failed_ranges = [
            ShardRange(sample_range, self.shard_directory)
            for sample_range in split_into_ranges(np.array(sorted(self.read_failures()), int))
        ]
        return find_missing_ranges([*shard_ranges, *failed_ranges], requested_range)

    @retry_transient_errors
    def finish_dataset(
        self, groups: Integers, splits: Integers, inputs: InputNames | None, plan: MeshCheckPlan | None = None
    ) -> bool:
        """Write dataset.h5 and delete the merged files.

        Return False, without writing, if samples or the mesh checks of `plan` are missing.
        """
        requested_range = range(len(groups))
        if self.find_pending_ranges(self.list_stored_ranges(range(0)), requested_range):
            return False
        if not (checks := self.read_mesh_checks()).keys() >= set(plan.samples if plan else ()):
            return False
        mesh_error = plan.build_record(checks) if plan else {}
        while True:
            shard_ranges = list(_remove_overlaps(self.list_stored_ranges(requested_range), len(requested_range)))
            if self.find_pending_ranges(shard_ranges, requested_range):
                return False
            failures = self.read_failures()
            failures = {
                sample: failures[sample]
                for missing_range in find_missing_ranges(shard_ranges, requested_range)
                for sample in missing_range
            }
            if not shard_ranges:
                self.delete_failures()
                cause = f"every sample failed, such as sample {min(failures)}: {failures[min(failures)].rstrip('.')}"
                raise InputError(str(self.path), cause, "Nothing was stored.")
            try:
                if not self._is_merged(shard_ranges, len(requested_range), mesh_error):
                    _logger.debug("Merging %d sample ranges into %s", len(shard_ranges), DATASET_FILE)
                    self._write_dataset(shard_ranges, failures, groups, splits, inputs, mesh_error)
                self._delete_merged_files()
                return True
            except FileNotFoundError as error:
                # A concurrent run merged first, and deleted a shard or this run's temporary file.
                if not path_exists(self.dataset_path) or (inputs and error.filename in map(str, inputs.files.values())):
                    raise

    def _is_merged(self, shard_ranges: Sequence[ShardRange], sample_count: int, mesh_error: Mapping[str, Any]) -> bool:
        if (stored_count := self.read_stored_count()) != sample_count:
            return stored_count > sample_count
        with open_dataset(self.dataset_path, incomplete=True) as dataset:
            if mesh_error.get("checks") and mesh_error != dataset.mesh_error:
                return False
            if len(dataset) < sum(len(shard_range.samples) for shard_range in shard_ranges):
                return False
            return all(shard_range.path == self.dataset_path for shard_range in shard_ranges) or bool(
                verify_row_checksums(dataset, range(len(dataset))).all()
            )

    def _write_dataset(
        self,
        shard_ranges: Sequence[ShardRange],
        failures: Mapping[int, str],
        groups: Integers,
        splits: Integers,
        inputs: InputNames | None,
        mesh_error: Mapping[str, Any],
    ) -> None:
        with write_atomically(self.dataset_path) as temporary_path:
            with create_hdf5_file(temporary_path) as file:
                merge_shards(file, shard_ranges, self.attributes)
                file.attrs[MESH_ERROR_ATTRIBUTE] = json.dumps(mesh_error)
                is_solved = np.ones(len(groups), bool)
                is_solved[list(failures)] = False
                finalise_dataset(
                    file, *merge_duplicate_groups(file, groups[is_solved], splits[is_solved]), failures, inputs
                )
            # A run that writes a larger dataset after this check deletes this temporary file before any shard.
            if self.read_stored_count() > len(groups) or self._contains_any_sample(failures):
                temporary_path.unlink()

    def _contains_any_sample(self, failures: Mapping[int, str]) -> bool:
        """Return whether dataset.h5 contains a valid row for any sample in `failures`."""
        if not failures or not path_exists(self.dataset_path):
            return False
        with open_dataset(self.dataset_path, incomplete=True) as dataset:
            rows = np.flatnonzero(np.isin(dataset.sample, list(failures)))
            return any(verify_row_checksums(dataset, row_range).any() for row_range in split_into_ranges(rows))

    def _read_stored_samples(self) -> Integers:
        if not path_exists(self.dataset_path):
            return np.zeros(0, int)
        with open_dataset(self.dataset_path, incomplete=True) as dataset:
            return dataset.sample

    def _delete_merged_files(self) -> None:
        """Delete the files that dataset.h5 supersedes.

        The temporary datasets of other runs are deleted first, so that none can replace dataset.h5 with a smaller one.
        """
        stored_samples = self._read_stored_samples()
        for temporary_path, match in _find_files(self.dataset_path.resolve().parent, _TEMPORARY_NAME):
            if match[1] == DATASET_FILE:
                temporary_path.unlink(missing_ok=True)
        sample_count = self.read_stored_count()
        merged_ranges = [
            ShardRange(sample_range, self.dataset_path)
            for sample_range in split_into_ranges(np.intersect1d(stored_samples, self._read_stored_samples(), True))
        ]
        for shard_range, _ in list(self._list_shards()):
            if not find_missing_ranges(merged_ranges, shard_range.samples):
                shard_range.path.unlink(missing_ok=True)
        for file, match in _find_files(self.shard_directory, _FAILURE_NAME):
            if int(match[1]) < sample_count:
                file.unlink(missing_ok=True)
        checked_samples = [check["sample"] for check in self._read_mesh_error().get("checks", [])]
        for file, match in _find_files(self.shard_directory, _MESH_CHECK_NAME):
            if int(match[1]) in checked_samples:
                file.unlink(missing_ok=True)
        for file, match in _find_files(self.shard_directory, _TEMPORARY_NAME):
            target_match = _SHARD_NAME.fullmatch(match[1]) or _FAILURE_NAME.fullmatch(match[1])
            target_match = target_match or _MESH_CHECK_NAME.fullmatch(match[1])
            if target_match and int(target_match[1]) < sample_count:
                file.unlink(missing_ok=True)
        if not any(self._list_shards()):
            shutil.rmtree(self.checkpoint_directory, ignore_errors=True)
            with suppress(OSError):  # it is missing, or contains a user's files
                self.checkpoint_directory.parent.rmdir()
            if len(stored_samples) == sample_count:  # otherwise the logs contain the tracebacks of the failed samples
                self._delete_logs()
        self.remove_unused_directory()
