"""Installs two fake GPUs, which run the CPU kernel, in any process that has this directory on its path."""

import os
import sys
from types import SimpleNamespace

from cuda.bindings import driver


def _create_fake_stepper(constants, thread_count):
    import cupy

    from emsim.fdtd.kernels.cpu_stepper import CpuStepper

    class FakeGpuStepper(CpuStepper):
        to_device, to_host = staticmethod(cupy.asarray), staticmethod(cupy.asnumpy)

        def allocate_zeros(self, shape):
            return cupy.asarray(super().allocate_zeros(shape))

        def advance_time_block(self, signals):
            return cupy.asarray(super().advance_time_block(cupy.asarray(signals).host_array))

        def create_field_reader(self, field_indices):
            read_fields = super().create_field_reader(field_indices)
            return lambda: cupy.asarray(read_fields())

    if log_directory := os.environ.get("FAKE_GPU_LOG"):
        open(f"{log_directory}/{os.getpid()}-{os.environ.get('CUDA_VISIBLE_DEVICES')}", "w").close()  # noqa: PTH123
    return FakeGpuStepper(constants, thread_count)


def install_fakes(set_attribute, set_item):
    success = driver.CUresult.CUDA_SUCCESS
    fake_functions = {
        "cuInit": lambda flags: (success,),
        "cuDeviceGetCount": lambda: (success, len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(","))),
        "cuDeviceGet": lambda device_index: (success, device_index),
        "cuDeviceGetName": lambda length, handle: (success, b"Fake GPU\0 "),
        "cuDeviceTotalMem": lambda handle: (success, 3 * 10**9),
    }
    for name, fake_function in fake_functions.items():
        set_attribute(driver, name, fake_function)
    set_item(sys.modules, "emsim.fdtd.kernels.cuda_stepper", SimpleNamespace(CudaStepper=_create_fake_stepper))


if __name__ == "sitecustomize":
    install_fakes(setattr, dict.__setitem__)
