"""Faults that tests inject into worker processes, through a `sitecustomize` module."""

import os
import signal
import sys
import time
from pathlib import Path

from emsim.datasets.execution import samples

FAULT_LOG = Path("faults")
EXCITATION_LOG = Path("excitations")


def install_worker_fault(monkeypatch, directory, inject_fault, *arguments):
    """Make each new worker call `inject_fault(*arguments)` at startup. Return the path of the module that does so."""
    path = directory / "sitecustomize.py"
    path.write_text(f"import {__name__} as faults\nfaults.{inject_fault.__name__}(*{arguments!r})")
    monkeypatch.syspath_prepend(directory)
    return path


def _kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def _append_marker(path):
    with path.open("a") as file:
        file.write("x")


def fail_in_first_worker(is_crash):
    """Worker 0 fails every sample. The others wait for three faults, so that they cannot finish while it restarts."""
    solve_sample = samples.solve_sample

    def solve_or_fail(*args, **kwargs):
        if sys.argv[2] == "0":
            _append_marker(FAULT_LOG)
            if is_crash:
                _kill_process()
            raise MemoryError
        while FAULT_LOG.stat().st_size < 3:
            time.sleep(0.01)
        return solve_sample(*args, **kwargs)

    samples.solve_sample = solve_or_fail


def crash_on_first_sample():
    solve_sample = samples.solve_sample

    def solve_or_crash(recipe, index, *args, **kwargs):
        if index == 0:
            _kill_process()
        return solve_sample(recipe, index, *args, **kwargs)

    samples.solve_sample = solve_or_crash


def crash_on_second_excitation():
    """Each worker logs the first excitation that it starts, and crashes when it starts the second."""
    from emsim.fdtd.kernels.cpu_stepper import CpuStepper  # slow to import

    reset_fields, started_sources = CpuStepper.reset_state, []

    def reset_or_crash(stepper, source):
        started_sources.append(source)
        if len(started_sources) > 1:
            _kill_process()
        _append_marker(EXCITATION_LOG)
        reset_fields(stepper, source)

    CpuStepper.reset_state = reset_or_crash
