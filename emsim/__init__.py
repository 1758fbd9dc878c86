"""Electromagnetic simulation and synthetic datasets for microwave breast and lymph-node sensing."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emsim.antennas.registry import *  # noqa: F403
    from emsim.api import *  # noqa: F403
    from emsim.phantoms.registry import *  # noqa: F403


@cache
def _read_api_imports() -> list[tuple[str, str, str]]:
    """Return (public name, module, name in that module) for each import in `emsim.api`, without running them."""
    import ast
    from importlib.resources import files

    return [
        (alias.asname or alias.name, str(node.module), alias.name)
        for node in ast.parse(files(__name__).joinpath("api.py").read_bytes()).body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]


def _import_public_name(name: str) -> Any:
    for public_name, module_name, own_name in _read_api_imports():
        if public_name == name:
            return getattr(import_module(module_name), own_name)
    for public_name, module_name, _ in _read_api_imports():
        if public_name == "*" and not name.startswith("_") and hasattr(module := import_module(module_name), name):
            return getattr(module, name)
    return getattr(import_module("emsim.api"), name)


def __getattr__(name: str) -> Any:
    # Each name is imported on first use, so that a script waits only for the modules that it needs.
    if name in ("exposure", "learn"):
        return import_module(f"emsim.{name}")
    if find_spec(f"emsim.{name}") or (name.startswith("_") and name != "__all__"):
        raise AttributeError(f"module 'emsim' has no attribute '{name}'")
    value = globals()[name] = _import_public_name(name)  # later accesses skip the search above
    return value


def __dir__() -> list[str]:
    return list(import_module("emsim.api").__all__)
