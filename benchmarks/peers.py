"""Runs the peers, which are separate programs and no dependency of emsim."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

GPRMAX_PYTHON = os.environ.get("GPRMAX_PYTHON", str(Path(__file__).parents[1] / ".peers/bin/python"))
EMSIM = [sys.executable, "-m", "emsim"]


@dataclass
class ProcessResult:
    output: str
    seconds: float
    peak_bytes: int


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={format_toml(item)}" for key, item in value.items()) + "}"
    return f"[{','.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def run_command(command, working_directory=None, threads=2, allowed_statuses=(0,)):
    start_time = time.perf_counter()
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    try:
        process = subprocess.Popen(
            command, cwd=working_directory, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not installed; `make peers` installs the peers.")
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in allowed_statuses:
        sys.exit(f"{command[0]} failed:\n{output[-2000:]}")
    return ProcessResult(output, time.perf_counter() - start_time, usage.ru_maxrss * 1024)
