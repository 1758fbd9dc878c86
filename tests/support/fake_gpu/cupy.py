"""A fake of the part of CuPy that emsim uses, backed by NumPy. Like CuPy, it never converts an array implicitly."""

from types import SimpleNamespace

import numpy as np

fft_batch_sizes = []
"""The number of systems in each transform."""


def _unwrap_arrays(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was given to the device")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap_arrays, value))
    return value.host_array if isinstance(value, ndarray) else value


def _wrap_for_device(function):
    def call_on_device(*arguments, **options):
        assert "initial" not in options
        result = function(
            *map(_unwrap_arrays, arguments), **{name: _unwrap_arrays(value) for name, value in options.items()}
        )
        return ndarray(result) if isinstance(result, np.ndarray) else result

    return call_on_device


class ndarray:
    def __init__(self, host_array):
        self.host_array = host_array
        self.shape = host_array.shape
        self.dtype = host_array.dtype
        self.nbytes = host_array.nbytes

    def __array__(self, *arguments, **options):
        raise TypeError("a device array was given to the host")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _wrap_for_device(ufunc)(*arguments, **options) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, arguments, options):
        is_supported = function in (np.concatenate, np.stack, np.diff, np.linalg.norm)
        return _wrap_for_device(function)(*arguments, **options) if is_supported else NotImplemented


for name in "add sub rsub mul rmul truediv pow le matmul iadd imul itruediv abs getitem setitem len".split():  # noqa: SIM905
    setattr(ndarray, f"__{name}__", _wrap_for_device(getattr(np.ndarray, f"__{name}__")))
for name in "astype clip conj fill max mean min ravel reshape sum swapaxes take".split():  # noqa: SIM905
    setattr(ndarray, name, _wrap_for_device(getattr(np.ndarray, name)))
arange, zeros, zeros_like, subtract = map(_wrap_for_device, (np.arange, np.zeros, np.zeros_like, np.subtract))
fft = SimpleNamespace(
    config=SimpleNamespace(get_plan_cache=lambda: SimpleNamespace(set_size=int)),
    fft2=_wrap_for_device(lambda images: fft_batch_sizes.append(len(images)) or np.fft.fft2(images)),
    ifft2=_wrap_for_device(np.fft.ifft2),
)


class Stream:
    ptr = 0

    def __init__(self, non_blocking=False):
        pass

    def use(self):
        pass

    synchronize = use


Stream.null = Stream()
cuda = SimpleNamespace(Stream=Stream)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=int)


def asarray(values):
    return values if isinstance(values, ndarray) else ndarray(np.array(values))


def asnumpy(array):
    return array.host_array.copy()
