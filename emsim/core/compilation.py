"""Numba compilation, cached on disk."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compile_cached(
    jit: Callable[..., Any], *inlined_modules: ModuleType, **options: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function with `jit` and caches the result on disk.

    Numba invalidates its cache only when the function's own file changes, so the sources of `inlined_modules` are
    hashed into the cached function's name.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        if inlined_modules:
            sources = b"".join(Path(inspect.getfile(module)).read_bytes() for module in inlined_modules)
            function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:12]
        try:
            return jit(cache=True, **options)(function)
        except RuntimeError:  # neither the package directory nor the user's cache directory is writable
            return jit(**options)(function)

    return compile_function


def compile_kernel(*inlined_modules: ModuleType, **options: Any) -> Callable[[Function], Function]:
    """Return a decorator that compiles a cached CPU kernel, which releases the GIL."""
    return compile_cached(numba.njit, *inlined_modules, nogil=True, error_model="numpy", **options)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper into each kernel that calls it, without reference counting."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy", _nrt=False)(function))
