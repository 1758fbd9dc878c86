"""The notebook of the manual runs in a real kernel, is killed, and resumes to the bits of an uninterrupted run."""

import re
import subprocess
import sys

import nbformat
import numpy as np
import psutil
import pytest

import emsim
from tests.support.paths import REPOSITORY_ROOT
from tests.support.runs import (
    get_shard_samples,
    have_processes_exited,
    list_shards,
    start_threaded_cluster,
    wait_for_exit,
    wait_until,
)

NOTEBOOK_PATH = REPOSITORY_ROOT / "docs/how-to/own-phantoms.ipynb"
RUNNER = """
import sys, nbclient, nbformat
notebook = nbclient.execute(nbformat.read(sys.argv[1], 4))
nbformat.write(notebook, "executed.ipynb")
"""


def start_notebook(directory):
    command = [sys.executable, "-c", RUNNER, NOTEBOOK_PATH]
    return psutil.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
def test_notebook_resumes_after_a_kill_and_trains_on_the_maps(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    output_directory = tmp_path / "runs/own-phantoms"
    with start_notebook(tmp_path) as runner:
        try:
            wait_until(lambda: len(get_shard_samples(list_shards(output_directory))) > 100, timeout_s=240)
        finally:
            kernels, descendants = runner.children(), runner.children(recursive=True)
            for process in (*kernels, runner):
                process.kill()
    wait_until(lambda: have_processes_exited(descendants))
    assert len(descendants) == 3 and len(get_shard_samples(list_shards(output_directory))) < 250

    wait_for_exit(start_notebook(tmp_path))
    cells = nbformat.read(tmp_path / "executed.ipynb", 4).cells
    output = "".join(item.get("text", "") for cell in cells for item in cell.get("outputs", ()))
    network_error, mean_map_error = map(float, re.search(r"permittivity: ([\d.]+), against ([\d.]+)", output).groups())
    assert network_error < 0.65 * mean_map_error

    namespace = {}
    exec(next(cell.source for cell in cells if "generator" in cell.metadata.get("tags", ())), namespace)
    with start_threaded_cluster(1) as address:
        reference = emsim.generate(namespace["build_sample"], tmp_path / "reference", count=250, scheduler=address)
    with reference, emsim.open_dataset(output_directory) as resumed:
        assert np.array_equal(resumed.s[:250], reference.s[:])
        assert np.array_equal(resumed.labels["permittivity"][:250], reference.labels["permittivity"][:])
