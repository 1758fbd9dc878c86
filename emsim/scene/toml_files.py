"""TOML files, the catalogue, key paths, and the translation of Pydantic's validation errors."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from emsim.core.errors import EmsimError, InputError, suggest_name
from emsim.core.files import translate_read_errors
from emsim.core.output_kinds import OutputKind
from emsim.core.outputs import NO_INPUTS, Inputs, prepare_output
from emsim.core.parametric_values import DISTRIBUTION_NAMES as DISTRIBUTION_NAMES
from emsim.core.parametric_values import OPTION_KEYS, is_distribution
from emsim.core.parametric_values import KeyPath as KeyPath
from emsim.core.parametric_values import format_key_path as format_key_path
from emsim.formats.text_files import read_text, require_file_size

MAX_TOML_BYTES = 16 * 2**20
MAX_NESTING_DEPTH = 16
SCENE_FILE = OutputKind("scene", "a scene or recipe")
_CATALOGUE_DIRECTORY_NAMES = ("datasets", "antennas", "phantoms", "scanners")
_ENUMERATED_KEYS = (
    "solver",
    "accuracy",
    "shape",
    "kind",
    "axis",
    "side",
    "field",
    "own_tumours",
    "unbounded",
    "unit",
    "circuit",
    "calibration",
    "feed",
    "fires",
    "x",
    "y",
    "z",
    "direction",
    "polarisation",
    "tissue_class",
)


def list_catalogue_entries() -> dict[str, Path]:
    """Return the paths of the bundled scenes and recipes by name, in an installed package or a source checkout."""
    package_directory = Path(__file__).parents[1]
    catalogue_root = (
        package_directory / "catalogue" if (package_directory / "catalogue").is_dir() else package_directory.parent
    )
    return {
        file.stem: file
        for directory_name in _CATALOGUE_DIRECTORY_NAMES
        for file in sorted((catalogue_root / directory_name).glob("*.toml"))
    }


def read_toml(source: str | Path) -> dict[str, Any]:
    """Return the tables of a file or catalogue entry. Each `path` is resolved against the file's directory."""
    path = Path(source) if Path(source).is_file() else list_catalogue_entries().get(str(source).lower())
    if path is None:
        raise InputError(
            str(source), "is neither a file nor in the catalogue", suggest_name(str(source), list_catalogue_entries())
        )
    with translate_read_errors(path, "TOML"):
        require_file_size(path, MAX_TOML_BYTES, 1, "Store arrays in separate files.")
        text = read_text(path)
    try:
        return dict(_normalise_value(tomllib.loads(text), "", path.parent))
    except tomllib.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]  # its repr shows invisible characters, such as a no-break space
        remedy = "Numbers take a decimal point, text needs straight quotes, and a Windows path single quotes."
        raise InputError(str(source), f"is not valid TOML: {error} in {line!r:.80}", remedy) from error
    except RecursionError as error:
        raise InputError(str(source), f"is nested more than {MAX_NESTING_DEPTH} deep", "Flatten it.") from error


def _normalise_value(value: Any, key: str, base_directory: Path, depth: int = 0) -> Any:
    """Return `value` with its keys and enumerated values in lower case, and its paths absolute."""
    if depth > MAX_NESTING_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        if len({name.lower() for name in value}) < len(value):
            raise InputError(key or "the file", "has two keys that differ only in case", "Remove one.")
        # A distribution's options are normalised as values of the key that contains the distribution.
        return {
            name.lower(): _normalise_value(
                item,
                key if name.lower() in OPTION_KEYS else name.lower(),
                base_directory,
                depth + 1,
            )
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_normalise_value(item, key, base_directory, depth + 1) for item in value]
    if isinstance(value, str) and key.rsplit(".", 1)[-1] == "path":
        return str((base_directory / Path(value).expanduser()).resolve())
    return value.lower() if isinstance(value, str) and key.rsplit(".", 1)[-1] in _ENUMERATED_KEYS else value


def format_toml(tables: Mapping[str, Any], directory: Path | None = None) -> str:
    """Return `tables` as TOML. Each `path` is made relative to `directory`, or else absolute."""
    import tomli_w

    def convert_value(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: convert_value(item, key if name in OPTION_KEYS else name) for name, item in value.items()}
        if isinstance(value, list):
            return [convert_value(item, key) for item in value]
        if isinstance(value, complex):
            raise InputError(key, "has complex values, which TOML cannot hold", "Store the array in a .npz file.")
        if key == "path" and isinstance(value, str):
            return os.path.relpath(Path(value).resolve(), directory.resolve()) if directory else os.path.abspath(value)  # noqa: PTH100
        return value

    # tomli_w gives each item of a list its own line. A line of a multi-line list ends in "[" or ",", and no other does.
    text = tomli_w.dumps(convert_value(tables, ""))
    return re.sub(r"\[\n((?: +[^\n\[\]{}]+,\n){1,8}) *\]", _join_list_items, text)


def _join_list_items(match: re.Match[str]) -> str:
    return "[" + re.sub(r"\n *", " ", match[1]).strip(" ,") + "]"


def write_toml(tables: Mapping[str, Any], path: str | Path | None, inputs: Inputs = NO_INPUTS) -> str:
    """Return `tables` as TOML, and write them to `path` if it is given."""
    if path is None:
        return format_toml(tables)
    require_toml_suffix(path)
    text = format_toml(tables, Path(path).parent)
    prepare_output(path, SCENE_FILE, inputs).write(
        lambda temporary_path: temporary_path.write_text(text, encoding="utf-8")
    )
    return text


def require_toml_suffix(path: str | Path) -> None:
    if Path(path).suffix.lower() != ".toml" or Path(path).is_dir():
        raise InputError(str(path), "is not the name of a scene file", "End it in .toml.")


def parse_key_path(key: str) -> KeyPath:
    """Parse `objects[0].radius_mm`, or its other form `objects.0.radius_mm`."""
    segments = re.findall(r"[^.\[\]]+", key.strip().lower())
    return tuple(int(segment) if re.fullmatch(r"[0-9]{1,9}", segment) else segment for segment in segments)


def get_nested_value(tables: Any, key_path: KeyPath) -> Any:
    """Return the value at `key_path`, or None if there is none."""
    try:
        for segment in key_path:
            tables = None if isinstance(tables, str) else tables[_match_key(tables, segment)]
    except (LookupError, TypeError, ValueError):
        return None
    return tables


def parse_setting(text: str) -> tuple[str, Any]:
    """Parse `key=value`. A value that is not valid TOML is returned as a string."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not key or not separator:
        raise InputError(f"--set {text}", "is not of the form key=value", "For example: --set accuracy=fine")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key, value


def _match_key(container: Any, key: str | int) -> Any:
    """Return a list's index, or the key of a table that equals `key` in lower case. Python keeps the case of names."""
    if isinstance(container, list | tuple):
        return int(key)
    return key if key in container else next((name for name in container if str(name).lower() == str(key)), key)


def apply_settings(tables: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Set values by keys such as `phantom.side` or `objects[0].radius_mm`."""
    for key, value in settings.items():
        *parent_keys, last_key = re.findall(r"[^.\[\]]+", key.lower()) or [key]
        container: Any = tables
        try:
            for parent_key in parent_keys:
                parent = _match_key(container, parent_key)
                container = container[parent] if isinstance(container, list) else container.setdefault(parent, {})
            value = _normalise_value(str(value) if isinstance(value, Path) else value, last_key, Path.cwd())
            container[_match_key(container, last_key)] = value
        except (ValueError, IndexError, AttributeError, TypeError, RecursionError) as error:
            remedy = "Name a table's key with a dot and a list's item by its index from 0, as in objects[0].material."
            raise InputError(key, "is not a key path that can be set", remedy) from error


def merge_tables(tables: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if all(isinstance(item, dict) and not is_distribution(item) for item in (value, tables.get(key))):
            merge_tables(tables[key], value)
        else:
            tables[key] = value


def resolve_key_path(location: KeyPath, tables: Any) -> KeyPath:
    """Return the key path in `tables` of a Pydantic error location, without the tags of union members."""
    key_path: list[str | int] = []
    for index, key in enumerate(location):
        if isinstance(tables, Mapping) and key in (tables.get("shape"), tables.get("kind")) and key not in tables:
            continue
        if isinstance(tables, Mapping) and (key in tables or index == len(location) - 1):
            key_path.append(key)
            tables = tables.get(key)
        elif isinstance(tables, list | tuple) and isinstance(key, int):
            key_path.append(key)
            tables = tables[key] if key < len(tables) else None
    return tuple(key_path)


def validate_tables[Model: BaseModel](model: type[Model], tables: Mapping[str, Any]) -> Model:
    """Validate `tables` as `model`, and raise the first validation error as an `EmsimError`."""
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        raise _translate_validation_error(error.errors()[0], tables) from error


def _translate_validation_error(error: Any, tables: Mapping[str, Any]) -> EmsimError:
    key_path, context, input_value = resolve_key_path(error["loc"], tables), error.get("ctx", {}), error["input"]
    if isinstance(original_error := context.get("error"), EmsimError):
        return type(original_error)(
            format_key_path((*key_path, original_error.location)), original_error.cause, original_error.remedy
        )
    if error["type"].startswith("union_tag"):
        key = context["discriminator"].strip("'")
        if "tag" not in context:
            return InputError(format_key_path((*key_path, key)), "is missing", "Add it.")
        valid_values = re.findall(r"'([^']+)'", context["expected_tags"])
        return InputError(
            format_key_path((*key_path, key)),
            f"unknown {key} '{context['tag']}'",
            suggest_name(context["tag"], valid_values),
        )
    if error["type"] == "missing":
        return InputError(format_key_path(key_path), "is missing", "Add it.")
    if error["type"] == "literal_error":
        valid_values = re.findall(r"'([^']+)'", context["expected"])
        return InputError(
            format_key_path(key_path), f"cannot be {input_value!r:.60}", suggest_name(str(input_value), valid_values)
        )
    requirement = re.sub(r"^(Input |Value error, |Tuple )| after validation| or instance of \w+", "", error["msg"])
    requirement = requirement.replace("tuple", "list").replace("dictionary", "table")
    source = get_nested_value(tables, key_path)
    origin = f", from the expression {source!r:.80}" if isinstance(source, str) and source != input_value else ""
    cause = f"{requirement} (it is {input_value!r:.60}{origin})"
    return InputError(format_key_path(key_path) or "the scene", cause, "Correct the value.")
