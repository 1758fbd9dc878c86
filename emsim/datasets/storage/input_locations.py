"""Locates a stored file's inputs: through the user's private index, near the file, or by content hash."""

import hmac
import json
import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash
from emsim.datasets.storage.input_names import (
    HEADER_SUFFIXES,
    InputNames,
    assign_input_names,
    list_paths,
    make_absolute,
    transform_paths,
)
from emsim.datasets.storage.reader import Dataset

MIRROR_PREFIX = ".inputs-"
_LOCATION_ID = re.compile(r"[0-9a-f]{32}")


def _get_index_directory() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state_home, "emsim/input-locations")


def record_locations(files: Mapping[str, Path]) -> dict[str, str]:
    """Create a link to each file in the user's index, and return the link IDs by stored name.

    An ID is an HMAC of the path with a secret key, so it cannot confirm a guessed path. No IDs are returned if the
    index is not writable.
    """
    location_ids = {}
    with suppress(OSError, RuntimeError):  # Path.home() raises the latter
        for name, file in files.items():
            if any(part.startswith(MIRROR_PREFIX) for part in file.parts):
                if not file.is_symlink():
                    continue  # it was extracted from a dataset, and is deleted after the run
                file = file.resolve()
            index_directory = _get_index_directory()
            index_directory.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # creating a link is atomic, so concurrent runs use the same key
                (index_directory / "key").symlink_to(secrets.token_hex())
            location_id = hmac.digest(bytes((index_directory / "key").readlink()), bytes(file), "sha256").hex()[:32]
            with suppress(FileExistsError):
                (index_directory / location_id).symlink_to(file)
            location_ids[name] = location_id
    return location_ids


def _read_locations(location_ids: Mapping[str, str]) -> dict[str, Path]:
    locations = {}
    for name, location_id in location_ids.items():
        if _LOCATION_ID.fullmatch(location_id):
            with suppress(OSError, RuntimeError):
                locations[name] = (_get_index_directory() / location_id).readlink()
    return locations


@dataclass(frozen=True)
class StoredInputs:
    """A stored file's metadata on its inputs. All keys are stored names."""

    tables: dict[str, Any]
    """The recipe, with stored names for paths."""
    hashes: dict[str, str]
    sizes: dict[str, int]
    recorded_locations: dict[str, Path]
    legacy_names: InputNames
    """The stored names for the absolute paths in a file that has no `input_locations` attribute."""


def read_stored_inputs(dataset: Dataset) -> StoredInputs:
    attributes, tables = dataset.attributes, dataset.recipe
    hashes, sizes = (json.loads(attributes[key]) for key in ("input_hashes", "input_bytes"))
    if "input_locations" in attributes:
        locations = _read_locations(json.loads(attributes["input_locations"]))
        return StoredInputs(tables, hashes, sizes, locations, InputNames({}, {}))
    names = assign_input_names(tables, hashes)
    hashes, sizes = ({name: table[str(file)] for name, file in names.files.items()} for table in (hashes, sizes))
    return StoredInputs(names.anonymise_tables(tables), hashes, sizes, names.files, names)


def _join_within_root(root: Path, name: str) -> Path:
    """Join `name` to `root`. `name` comes from an untrusted file, so its ".." components cannot escape `root`."""
    return root.joinpath(*Path(make_absolute(f"/{name}")).parts[1:])


def _locate_inputs(stored_inputs: StoredInputs, directory: Path) -> InputNames:
    """Return the expected paths of the inputs of a file in `directory`. Their contents are not verified."""
    search_directories = (directory, *directory.parents[:2], Path.cwd())
    files = {}
    for name in stored_inputs.hashes:
        candidates = [stored_inputs.recorded_locations[name]] if name in stored_inputs.recorded_locations else []
        candidates += [_join_within_root(root, name) for root in search_directories]
        files[name] = next(filter(Path.is_file, candidates), candidates[0])
    # A directory is located through a file under it.
    locations: dict[Path, Path] = {}
    for name, file in files.items():
        for ancestor, location in zip((Path(name), *Path(name).parents), (file, *file.parents), strict=False):
            if ancestor.name != location.name:
                break
            locations.setdefault(ancestor, location)
    by_path: dict[str, str] = {}
    for name in list_paths(stored_inputs.tables):
        path = str(locations.get(Path(name), ""))
        by_path[path if path and path not in by_path else str(_join_within_root(directory, name))] = name
    return InputNames(by_path, files)


def _replace_names(tables: Mapping[str, Any], names: InputNames) -> dict[str, Any]:
    paths = {name: path for path, name in names.names_by_path.items()}
    return dict(transform_paths(dict(tables), paths.__getitem__))


def locate_tables(dataset: Dataset) -> dict[str, Any]:
    """Return the stored recipe, with the stored names replaced by paths on this machine."""
    stored_inputs = read_stored_inputs(dataset)
    return _replace_names(stored_inputs.tables, _locate_inputs(stored_inputs, dataset.path.parent))


def _select_files(stored_inputs: StoredInputs, used_names: Collection[str]) -> list[str]:
    """Return the stored names of the files under `used_names`, and of the data files of their headers."""
    all_paths, used_paths = set(map(Path, list_paths(stored_inputs.tables))), set(map(Path, used_names))
    header_directories = {path.parent for path in used_paths if path.suffix.lower() in HEADER_SUFFIXES}

    def is_used(file: Path) -> bool:
        containing_paths = all_paths & {file, *file.parents}
        return bool(
            containing_paths & used_paths if containing_paths else header_directories.intersection(file.parents)
        )

    return [name for name in stored_inputs.hashes if is_used(Path(name))]


def mirror_inputs(
    dataset: Dataset, tables: Mapping[str, Any], search_directory: Path | None, root: Path
) -> dict[str, str]:
    """Mirror the inputs of `dataset` that `tables` uses under `root`, if any of them has moved or changed.

    The mirrored files have their stored names, because some readers depend on the name. The return value maps each
    affected `path` value to its mirror. Missing files are searched for by hash in `search_directory`.
    """
    stored_inputs = read_stored_inputs(dataset)
    located_names = _locate_inputs(stored_inputs, dataset.path.parent)
    used_names = {
        path: located_names.names_by_path[path] for path in list_paths(tables) if path in located_names.names_by_path
    }
    hashes = {name: stored_inputs.hashes[name] for name in _select_files(stored_inputs, used_names.values())}
    intact_names = [
        name
        for name, digest in hashes.items()
        if (file := located_names.files[name]).is_file() and compute_content_hash(file) == digest
    ]
    has_same_names = (
        assign_input_names(_replace_names(stored_inputs.tables, located_names), located_names.files.values())
        == located_names
    )
    if len(intact_names) == len(hashes) and has_same_names:
        return {}
    sources, embedded_files = {hashes[name]: located_names.files[name] for name in intact_names}, dataset.file["inputs"]
    missing_hashes = {
        name: digest for name, digest in hashes.items() if digest not in sources and digest not in embedded_files
    }
    sources |= _search_by_hash(missing_hashes, stored_inputs.sizes, search_directory)
    for name, digest in hashes.items():
        target = _join_within_root(root, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        if digest in sources:
            target.symlink_to(sources[digest].resolve())  # a killed run would leave a copy in the dataset directory
            continue
        with target.open("xb") as stream:  # "x" prevents writing through a link to a user's file
            stream.write(embedded_files[digest][:].tobytes())
    return {path: str(_join_within_root(root, name)) for path, name in used_names.items()}


def _search_by_hash(
    missing_hashes: Mapping[str, str], sizes: Mapping[str, int], directory: Path | None
) -> dict[str, Path]:
    if directory and not directory.is_dir():
        raise InputError(f"--inputs {directory}", "is not a directory", "Name the directory with the input files.")
    files_by_hash, expected_sizes = {}, {sizes[path] for path in missing_hashes}
    for file in _list_files(directory) if directory and missing_hashes else ():
        if file.stat().st_size in expected_sizes:
            files_by_hash[compute_content_hash(file)] = file
    for path, digest in missing_hashes.items():
        if digest not in files_by_hash:
            cause = f"is not under {directory}" if directory else "is not in the dataset, and is missing or has changed"
            remedy = "Pass --inputs with a directory that contains it, under any name."
            raise InputError(f"{Path(path).name} (SHA-256 {digest})", cause, remedy)
    return files_by_hash


def _list_files(directory: Path) -> Iterable[Path]:
    """Yield the files under `directory`.

    Links are followed, since shared data is often linked, but no directory is visited twice.
    """
    visited_directories = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (resolved_path := Path(parent).resolve()) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(resolved_path)
        yield from (file for name in names if (file := Path(parent, name)).is_file())
