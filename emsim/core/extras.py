"""Checks for optional dependencies."""

from importlib.util import find_spec

from emsim.core.errors import ResourceError


def require_extra(extra_name: str, *module_names: str) -> None:
    """Raise ResourceError, with the install command for `extra_name`, if any of `module_names` is missing."""
    for module_name in module_names:
        if not find_spec(module_name):
            raise ResourceError(module_name, "is not installed", f"Run: pip install 'emsim[{extra_name}]'")
