"""Jobs that exceed `ulimit -v` are rejected before they allocate, and no command ends in a MemoryError."""

import resource
import subprocess
import sys

import pytest

from emsim.workflows import inspection
from tests.support.runs import EMSIM_COMMAND

ADDRESS_SPACE_KIB = 3_000_000
MAX_CPU_SECONDS = 5


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("generate tumour-maps --count 100000000 --dry-run", "count: splitting the samples would need 14.0 GB"),
        ("generate tumour-maps --set mesh.cell_mm=0.005", "mesh: each sample would need"),
        ("simulate dipole --set mesh.cell_mm=0.005", "mesh.cell_mm: needs cells of 0.005 mm"),
        ("simulate breast-slice --set mesh.cell_mm=0.005", "pixels of 0.005 mm would need"),
        ("simulate breast-slice --set mesh.cell_mm=0.1", "pixels of 0.1 mm would need"),  # 6 GB: within physical memory
    ],
)
@pytest.mark.slow
def test_oversized_job_is_rejected_within_cpu_time_limit(command_line, expected_message, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = ["sh", "-c", f'ulimit -v {ADDRESS_SPACE_KIB} && exec "$@"', "sh", *EMSIM_COMMAND, *command_line.split()]
    start_seconds = get_child_cpu_seconds()
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert process.returncode == 1 and expected_message in process.stderr and "Traceback" not in process.stderr, (
        process.stderr
    )
    assert get_child_cpu_seconds() - start_seconds < MAX_CPU_SECONDS


@pytest.mark.parametrize("error", [MemoryError(), ImportError("libtorch.so: failed to map segment from shared object")])
def test_failed_allocation_is_reported_without_traceback(error, cli, monkeypatch):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setattr(inspection, "info", raise_error)
    assert "Error: out of memory" in cli("info", "dipole", status=1)
