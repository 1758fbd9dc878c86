"""Selection of the compute device, and the GPUs that are visible to this process."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Literal

from emsim.core.errors import InputError, ResourceError
from emsim.core.extras import require_extra

Device = Literal["cpu", "cuda"]

CONTEXT_BYTES = 1e9
"""The GPU memory that a process uses before it allocates any data, with cuBLAS and cuFFT loaded."""
_USABLE_MEMORY_FRACTION = 0.9


@dataclass(frozen=True)
class GpuDevice:
    name: str
    memory_bytes: int
    visible_device_id: str
    """The GPU's identifier in CUDA_VISIBLE_DEVICES."""

    @property
    def usable_bytes(self) -> float:
        return _USABLE_MEMORY_FRACTION * self.memory_bytes


def parse_device(name: str) -> Device:
    """Return the device for `name`. `auto` selects the CPU until `benchmarks/gpu.py` has passed on a real GPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError("device", f"cannot be '{name}'", "Use auto, cpu or cuda.")
    return "cuda" if name == "cuda" else "cpu"


def resolve_device(name: str) -> Device:
    """Return the device for `name`, and check that it is available on this machine."""
    if (device := parse_device(name)) == "cuda":
        list_gpus()
    return device


@cache
def list_gpus() -> tuple[GpuDevice, ...]:
    """Return the visible GPUs, or raise ResourceError if there is none. The query allocates no GPU memory."""
    require_extra("gpu", "numba_cuda", "cupy")
    from cuda.bindings import driver

    remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise ResourceError("device", "cuda finds no NVIDIA driver on this machine", remedy) from error
    if status != driver.CUresult.CUDA_SUCCESS or not (gpu_count := driver.cuDeviceGetCount()[1]):
        raise ResourceError("device", f"cuda finds no usable GPU ({status.name})", remedy)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = []
    for gpu_index in range(gpu_count):
        handle = driver.cuDeviceGet(gpu_index)[1]
        name = driver.cuDeviceGetName(128, handle)[1].partition(b"\0")[0].decode()
        device_id = visible_devices.split(",")[gpu_index].strip() if visible_devices else str(gpu_index)
        gpus.append(GpuDevice(name, driver.cuDeviceTotalMem(handle)[1], device_id))
    return tuple(gpus)


def require_gpu_memory(required_bytes: float, job_description: str) -> None:
    """Raise ResourceError unless `required_bytes` and the CUDA context fit on the smallest visible GPU."""
    gpu = min(list_gpus(), key=lambda gpu: gpu.memory_bytes)
    if (total_bytes := required_bytes + CONTEXT_BYTES) > gpu.usable_bytes:
        required_gb, available_gb = total_bytes / 1e9, gpu.memory_bytes / 1e9
        cause = f"{job_description} would need {required_gb:,.1f} GB of the {gpu.name}, which has {available_gb:.1f} GB"
        raise ResourceError("mesh", cause, 'Use --device cpu, a lower maximum frequency, or accuracy = "draft".')
