"""The record from which an exposure assessment can be repeated. It names input files without their directories."""

import cmath
import json
import math
import platform
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash
from emsim.datasets.storage.input_names import make_absolute, transform_paths
from emsim.datasets.storage.versions import serialise_versions
from emsim.exposure.conditions import Conditions
from emsim.scene.toml_files import MAX_TOML_BYTES, format_toml
from emsim.simulation.scene import Scene
from emsim.simulation.scene_summary import describe_value
from emsim.simulation.scene_tables import convert_to_tables
from emsim.workflows.sar_variants import SarInputs

_SCENE_FILE = "scene.toml"
_OPTION_NAMES = {"standards": "standard", "sources": "source"}


def build_reproduction(inputs: SarInputs, conditions: Conditions, device: str) -> dict[str, Any]:
    """Return the scene as TOML, the command, the SHA-256 of each input file, and the software and computer."""
    try:
        with tempfile.TemporaryDirectory() as directory:  # it is empty, so no name resolves through a link
            tables = transform_paths(inputs.tables, lambda name: str(Path(directory, name)))
            scene_toml = format_toml(tables, Path(directory))
    except InputError:  # a complex array in a scene from Python
        scene_toml = None
    return {
        "scene_toml": scene_toml if len(scene_toml or "") <= MAX_TOML_BYTES else None,
        "command": _format_command(inputs, conditions),
        "input_files": {name: compute_content_hash(file) for name, file in inputs.input_names.files.items()},
        "versions": json.loads(serialise_versions("fdtd")),
        "computer": f"{platform.system()} {platform.machine()}, {device.upper()}",
    }


def _format_command(inputs: SarInputs, conditions: Conditions) -> str:
    """Return the shell command. It calls Python if `--vary` cannot express a varied value."""
    changed_values = conditions.model_dump(exclude_defaults=True)
    value_texts = {
        key: [item if isinstance(item, str) else json.dumps(item) for item in items]
        for key, items in inputs.varied_values.items()
    }
    if any(set(text) & set(",:") for texts in value_texts.values() for text in texts):
        keywords = changed_values | {
            "vary": inputs.varied_values,
            "count": inputs.sample_count,
            "report": "report.html",
        }
        return shlex.join(["python", "-c", f"import emsim; emsim.sar({_SCENE_FILE!r}, **{keywords!r})"])
    arguments = ["emsim", "sar", _SCENE_FILE]
    for name, value in changed_values.items():
        arguments += _format_option(name, value)
    for key, texts in value_texts.items():
        arguments += ["--vary", f"{key}={','.join(texts)}"]
    arguments += ["--count", str(inputs.sample_count)] * bool(inputs.sample_count)
    return shlex.join([*arguments, "--report", "report.html", "-o", "report.json"])


def _format_option(name: str, value: Any) -> Iterator[str]:
    """Yield the arguments of `emsim sar` for one field of `Conditions`."""
    option = _OPTION_NAMES.get(name, name).replace("_", "-")
    if isinstance(value, bool):
        yield f"--{option}" if value else f"--no-{option}"
        return
    if name == "excitation" and isinstance(value, tuple):
        value = ",".join(f"{abs(item):.12g}@{math.degrees(cmath.phase(item)):.12g}" for item in value)
    for item in value if isinstance(value, tuple) else [value]:
        parts = item.values() if isinstance(item, dict) else [item]
        yield from (f"--{option}", ":".join(part if isinstance(part, str) else f"{part:.15g}" for part in parts))


def describe_scene(scene: Scene, inputs: SarInputs) -> dict[str, Any]:
    """Return the description of `scene`, and the keys of its antennas and its phantom as short texts."""
    names_by_path = inputs.input_names.names_by_path
    tables = transform_paths(
        convert_to_tables(scene, with_defaults=True),
        lambda path: names_by_path.get(make_absolute(path), Path(path).name),
    )
    devices = {f"antennas[{index}]": table for index, table in enumerate(tables["antennas"])}
    devices |= {"array": tables["array"]} if scene.array else {}
    return {
        "description": scene.description,
        "view_count": scene.view_count,
        "antennas": {name: dict(_flatten_table(table)) for name, table in devices.items()},
        "phantom": dict(_flatten_table(tables["phantom"])) if scene.phantom else {},
    }


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each value that is set, by key path. A list of tables gives only its length."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            yield f"{prefix}{key}", f"{len(value)} in all"
        elif (any(value) if isinstance(value, list) else value) or (key == "standoff_mm" and value == 0):
            yield f"{prefix}{key}", describe_value(value)
