"""Calls a user's generator, and sends it or its samples to the workers."""

import functools
import io
import json
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from emsim.core.errors import EmsimError, InputError
from emsim.datasets.recipes.generators.records import create_record, describe_changes
from emsim.datasets.recipes.generators.sample import Sample
from emsim.simulation.scene import Scene

GeneratorFunction = Callable[[int, np.random.Generator], Sample | Scene]
SampleGetter = Callable[[int], Sample]
"""Returns the sample of an index, or raises an EmsimError."""

LOCATION = "the generator"
_MAX_PICKLE_BYTES = 2**22  # it is sent with every task
_PACKAGE_DIRECTORY = Path(__file__).parents[3]


def convert_to_sample(value: object) -> Sample:
    if not isinstance(value, Sample | Scene):
        cause = f"gives {'None' if value is None else f'a {type(value).__name__}'} in place of a sample"
        raise InputError(LOCATION, cause, "Give an emsim.Sample or an emsim.Scene.")
    return value if isinstance(value, Sample) else Sample(value)


def call_generator(function: GeneratorFunction, seed: int, index: int) -> Sample:
    """Return sample `index`, whose random generator is `numpy.random.default_rng([seed, index])`."""
    try:
        value = function(index, np.random.default_rng([seed, index]))
    except MemoryError:  # another worker may succeed
        raise
    except Exception as error:
        raise _translate_error(error) from error
    return convert_to_sample(value)


def _translate_error(error: Exception) -> EmsimError:
    """Return an error that names the line of the user's code at which `error` was raised."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if _PACKAGE_DIRECTORY not in Path(frame.filename).parents and "-packages" not in frame.filename
    ]
    location = f"{LOCATION}, line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else LOCATION
    if isinstance(error, ValidationError):
        detail = error.errors()[0]
        if not isinstance(inner_error := detail.get("ctx", {}).get("error"), EmsimError):
            key_path = ".".join(map(str, (error.title, *detail["loc"])))
            return InputError(
                f"{location}: {key_path}", f"{detail['msg']} (it is {detail['input']!r:.60})", "Correct it."
            )
        error = inner_error
    if isinstance(error, EmsimError):
        return error.prefix_location(location)
    remedy = "Correct the function." if frames else "Give a function of (index, rng)."
    return InputError(location, f"raised {type(error).__name__}: {str(error).rstrip('.'):.300}", remedy)


def get_listed_sample(samples: Sequence[Sample], index: int) -> Sample:
    if index >= len(samples):
        raise InputError(LOCATION, f"has only {len(samples):,} samples", "Use a smaller count.")
    return samples[index]


@dataclass(frozen=True)
class DrawnSamples:
    """The samples of one task, which the client has drawn."""

    outcomes: Mapping[int, Sample | EmsimError]

    def __call__(self, index: int) -> Sample:
        if index not in self.outcomes:
            raise InputError(f"sample {index}", "was not sent to this worker", "Give a function that can be pickled.")
        if isinstance(outcome := self.outcomes[index], EmsimError):
            raise outcome
        return outcome

    @staticmethod
    def draw_samples(get_sample: SampleGetter, indices: Iterable[int]) -> "DrawnSamples":
        outcomes: dict[int, Sample | EmsimError] = {}
        for index in indices:
            try:
                outcomes[index] = get_sample(index)
            except EmsimError as error:
                outcomes[index] = error
        return DrawnSamples(outcomes)


@dataclass(frozen=True)
class PickledGenerator:
    """A generator that only the workers unpickle, so that the scheduler needs none of its imports."""

    payload: bytes
    first_record: str
    """The record of sample 0 on the client."""

    def __call__(self, index: int) -> Sample:
        return _load_generator(self)(index)


@functools.lru_cache(maxsize=1)
def _load_generator(generator: PickledGenerator) -> SampleGetter:
    """Unpickle and test the generator once for all tasks, so that its own caches persist."""
    try:
        get_sample: SampleGetter = pickle.loads(generator.payload)
    except Exception as error:
        remedy = "Install its modules on all machines, or give a list of its samples."
        raise InputError(LOCATION, f"cannot be loaded on a worker ({error!r:.200})", remedy) from error
    for change in describe_changes(json.loads(generator.first_record), json.loads(create_record(get_sample(0).scene))):
        remedy = "Derive everything from index and rng. hash() and the order of a set differ between processes."
        raise InputError(LOCATION, f"gives another sample 0 on a worker: {change}", remedy)
    return get_sample


def _restore_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def pickle_generator(get_sample: SampleGetter, function: GeneratorFunction) -> PickledGenerator | None:
    """Return `get_sample` pickled, or None if that fails or is large. The module of `function` is pickled by value.

    A worker that imported the module instead would miss the changes to its variables, and might not find it.
    """
    import cloudpickle  # type: ignore[import-untyped]

    while isinstance(function, functools.partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    module_names = {"__main__", getattr(module, "__name__", "")}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle refers to a cached function by its name, which a worker's main module lacks.
            if isinstance(value, functools._lru_cache_wrapper) and value.__module__ in module_names:
                return _restore_cached_function, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    is_registered = module and module.__name__ in cloudpickle.list_registry_pickle_by_value()
    needs_registration = module and not is_registered and module.__name__.partition(".")[0] != "emsim"
    stream, is_pickled = io.BytesIO(), False
    if needs_registration:
        cloudpickle.register_pickle_by_value(module)
    with suppress(Exception):  # such as for an open file or a lock
        Pickler(stream).dump(get_sample)
        is_pickled = stream.tell() <= _MAX_PICKLE_BYTES
    if needs_registration:
        cloudpickle.unregister_pickle_by_value(module)
    return PickledGenerator(stream.getvalue(), create_record(get_sample(0).scene)) if is_pickled else None
