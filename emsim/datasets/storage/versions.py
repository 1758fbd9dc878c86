"""The software versions that are stored with samples, and the differences between the provenance of two files."""

import json
import platform
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from emsim.datasets.storage.publication import PUBLICATION_KEYS

NUMERICS_VERSIONS = {"mom": 2, "fdtd": 5}
"""Increment a solver's version with any change to its results. The test of the pinned results enforces this."""

_IRRELEVANT_KEYS = ("count", "description", *PUBLICATION_KEYS)
_NUMERICAL_PACKAGES = ("numpy", "scipy", "numba")


@cache
def _read_package_versions() -> dict[str, str]:
    return {name: version(name) for name in ("emsim", *_NUMERICAL_PACKAGES, "h5py")} | {
        "python": platform.python_version()
    }


def serialise_versions(solver: str | None) -> str:
    """Return the JSON text of the `versions` attribute. It includes the numerics version of `solver`, if given."""
    return json.dumps(_read_package_versions() | ({"solver": NUMERICS_VERSIONS[solver]} if solver else {}))


def _parse_numerical_versions(stored_versions: str) -> dict[str, Any]:
    parsed_versions = json.loads(stored_versions)
    return {f"the {name} version": parsed_versions.get(name) for name in ("solver", *_NUMERICAL_PACKAGES)}


def list_version_changes(stored: str, expected: str) -> list[str]:
    """Describe each difference between two `versions` attributes that can affect results."""
    return list(_describe_differences(_parse_numerical_versions(stored), _parse_numerical_versions(expected), ""))


def list_provenance_changes(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Describe each difference between the attributes of two files that can affect a sample."""
    differences = list(_describe_differences(_extract_sample_inputs(stored), _extract_sample_inputs(expected), ""))
    return differences + list_version_changes(stored["versions"], expected["versions"])


def _extract_sample_inputs(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe keys and input hashes that determine the samples."""
    recipe = json.loads(attributes["recipe"])
    relevant_tables = {key: value for key, value in recipe.items() if key not in _IRRELEVANT_KEYS}
    return relevant_tables | {"input": json.loads(attributes["input_hashes"])}


def _describe_differences(stored: Any, expected: Any, key_path: str) -> Iterator[str]:
    if isinstance(stored, list) and isinstance(expected, list) and len(stored) == len(expected):
        for index, pair in enumerate(zip(stored, expected, strict=True)):
            yield from _describe_differences(*pair, f"{key_path}[{index}]")
    elif isinstance(stored, dict) and isinstance(expected, dict):
        for key in stored | expected:
            yield from _describe_differences(stored.get(key), expected.get(key), f"{key_path}.{key}".lstrip("."))
    elif stored != expected:
        yield f"{key_path} was {json.dumps(stored):.70} and is now {json.dumps(expected):.70}"
