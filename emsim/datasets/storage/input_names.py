"""The names under which a stored file refers to its inputs. An absolute path could identify a user or a patient."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import Array

HEADER_SUFFIXES = (".mhd", ".nhdr")
"""The suffixes of volume headers whose data is in a second file, at a path relative to the header."""
# Only CAD files are embedded. A volume may be patient data, which must not be redistributed.
_EMBEDDED_SUFFIXES = (".stl", ".obj", ".ply", ".dxf")
_CHOICE_KEYS = ("choice", "values", "stratified")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w./)\]])/(?:[^/\s'\"]+/)+")


def is_embedded(path: str) -> bool:
    return path.lower().endswith(_EMBEDDED_SUFFIXES)


def make_absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (it drops "..", and follows no link)


def transform_paths(value: Any, transform: Callable[[str], str], key: object = "") -> Any:
    """Return a copy of the nested tables in `value`, with `transform` applied to the value of each `path` key."""
    if isinstance(value, dict):
        return {
            name: transform_paths(item, transform, key if name in _CHOICE_KEYS else name)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [transform_paths(item, transform, key) for item in value]
    return transform(str(value)) if key == "path" and isinstance(value, str | Path) else value


def list_paths(tables: Mapping[str, Any]) -> list[str]:
    """Return the distinct values of `path`, in an order that does not depend on the order of the keys."""
    paths: dict[str, str] = {}
    transform_paths(
        json.loads(json.dumps(tables, sort_keys=True, default=str)), lambda path: paths.setdefault(path, path)
    )
    return list(paths)


@dataclass(frozen=True)
class InputNames:
    names_by_path: dict[str, str]
    """The stored name of each absolute `path` of a recipe, which is a file or a directory."""
    files: dict[str, Path]
    """Each input file, by its stored name."""

    def anonymise_tables(self, tables: Mapping[str, Any]) -> dict[str, Any]:
        return dict(transform_paths(dict(tables), lambda path: self.names_by_path[make_absolute(path)]))

    def anonymise_values(self, values: Array) -> Array:
        """Return parameter values with paths replaced by stored names. A sampled table is stored as JSON text."""
        if not self.names_by_path or values.dtype != object:
            return values

        def replace_string(match: re.Match[str]) -> str:
            name = self.names_by_path.get(json.loads(match[0]))
            return json.dumps(name) if name else match[0]

        def anonymise_text(text: str) -> str:
            return (
                _JSON_STRING.sub(replace_string, text)
                if text[:2] in ('{"', "[{")
                else self.names_by_path.get(text, text)
            )

        return np.array([anonymise_text(str(item)) for item in values.ravel()], object).reshape(values.shape)

    def anonymise_row(self, row: Mapping[str, Array]) -> dict[str, Array]:
        if not self.names_by_path:
            return dict(row)
        return {
            name: self.anonymise_values(np.asarray(value, object)) if _is_text_parameter(name, value) else value
            for name, value in row.items()
        }

    def anonymise_message(self, message: str, *directories: Path) -> str:
        """Replace the input paths in `message` by stored names, and strip the directories from other absolute paths.

        A regular expression cannot find the end of a directory name that contains a space, so the known directories are
        replaced first.
        """
        inputs = self.names_by_path | {str(path): name for name, path in self.files.items()}
        known_paths = [*directories, Path.cwd(), Path(os.path.expanduser("~")), *map(Path, inputs)]  # noqa: PTH111 (it never raises)
        parents = {str(parent) for path in known_paths for parent in (path, *path.parents) if parent.name}
        replacements = {f"{parent}/": "/.../" for parent in parents - inputs.keys()} | inputs
        for path in sorted(replacements, key=len, reverse=True):
            if path in message:
                message = replacements[path].join(re.split(rf"(?<![\w./]){re.escape(path)}", message))
        return _ABSOLUTE_DIRECTORY.sub("", message)


def _is_text_parameter(name: str, value: Array) -> bool:
    return name.startswith("parameters/") and np.asarray(value).dtype.kind in "OU"


def assign_input_names(tables: Mapping[str, Any], files: Iterable[str | Path]) -> InputNames:
    """Name each `path` by its last component, and each of `files` by its position under the `path` that leads to it.

    Where names from two directories collide, those of the later one are put under "directory-2", and so on. The names
    of inputs that are laid out under their own names are therefore unchanged.
    """
    paths = dict.fromkeys(Path(make_absolute(path)) for path in list_paths(tables))
    header_directories = {path.parent for path in paths if path.suffix.lower() in HEADER_SUFFIXES}
    files_by_directory: dict[Path, list[Path]] = {path.parent: [] for path in paths}
    for file in map(Path, map(make_absolute, files)):
        directories = [path.parent for path in (file, *file.parents) if path in paths]
        directories = directories or [parent for parent in file.parents if parent in header_directories][:1]
        for directory in directories or [file.parent]:
            files_by_directory.setdefault(directory, []).append(file)
    names_by_directory = {
        directory: {file.relative_to(directory).parts[0].lower() for file in members}
        for directory, members in files_by_directory.items()
    }
    for path in paths:
        names_by_directory[path.parent].add(path.name.lower())
    prefixes: dict[Path, str] = {}
    last_suffixes: defaultdict[str, int] = defaultdict(int)
    for directory, names in names_by_directory.items():
        directory_suffix = 1 + max(last_suffixes[name] for name in names)
        last_suffixes |= dict.fromkeys(names, directory_suffix)
        prefixes[directory] = f"directory-{directory_suffix}/" if directory_suffix > 1 else ""
    return InputNames(
        {str(path): prefixes[path.parent] + path.name for path in paths},
        {
            prefixes[directory] + file.relative_to(directory).as_posix(): file
            for directory, members in files_by_directory.items()
            for file in members
        },
    )
