"""The array back end, CPU or GPU, of the iteration's long vectors. The small matrices are always NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import fft

from emsim.core.constants import Array, Complexes


@dataclass(frozen=True)
class ArrayBackend:
    module: Any
    """NumPy or CuPy."""
    to_host: Callable[[Any], Array]
    convolve: Callable[[Any, Any, int], Any]
    """convolve(images, spectra, row_count) convolves zero-padded images, and may overwrite them.

    The kernel `spectra` include the transform's 1/N. Only the first `row_count` rows are nonzero in the input, and
    valid in the output.
    """
    batch_bytes: float
    """The total size of the padded images that are transformed at once."""


_compute_unscaled_ifft = partial(fft.ifft, norm="forward")


def _transform_in_place(transform: Callable[..., Complexes], array: Complexes, axis: int) -> None:
    result = transform(array, axis=axis, overwrite_x=True)
    if not np.may_share_memory(result, array):  # overwrite_x does not guarantee an in-place transform
        array[...] = result


def _convolve_images(images: Complexes, spectra: Complexes, row_count: int) -> Complexes:
    """Convolve by pruned FFTs, which skip the rows that contain only padding."""
    _transform_in_place(fft.fft, images[..., :row_count, :], axis=-1)
    _transform_in_place(fft.fft, images, axis=-2)
    images *= spectra
    _transform_in_place(_compute_unscaled_ifft, images, axis=-2)
    _transform_in_place(_compute_unscaled_ifft, images[..., :row_count, :], axis=-1)
    return images


CPU_BACKEND = ArrayBackend(np, np.asarray, _convolve_images, 700_000)  # a batch stays in cache for its four transforms


def create_gpu_backend() -> ArrayBackend:
    import cupy

    cupy.fft.config.get_plan_cache().set_size(4)  # each plan holds a work area, and batches differ in shape

    def convolve_images(images: Any, spectra: Any, row_count: int) -> Any:
        image_spectra = cupy.fft.fft2(images)
        image_spectra *= spectra
        return cupy.fft.ifft2(image_spectra, norm="forward")

    return ArrayBackend(cupy, cupy.asnumpy, convolve_images, 2**28)
