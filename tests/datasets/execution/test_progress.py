"""Progress advances while a shared background is solved, and its status text names what the run is waiting for."""

import re
import threading

import pytest
from distributed import Client, Worker

import emsim
from emsim.acceleration.cache import create_missing_files
from emsim.cli import terminal
from emsim.datasets.execution import cluster, worker
from tests.support.runs import RODS_RECIPE, start_threaded_cluster, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(name="recipe_path")
def write_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(terminal, "_PROGRESS_LINE_INTERVAL_S", 0)
    (tmp_path / "rods.toml").write_text(RODS_RECIPE)
    return tmp_path / "rods.toml"


def test_scheduler_without_workers_logs_warning_and_waits(recipe_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cluster, "_NO_WORKER_WARNING_S", 0)
    workers = []

    async def start_worker(address):
        return await Worker(address, nthreads=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", memory_limit=0)

    with (
        start_threaded_cluster(0) as address,
        Client(address, set_as_default=False) as client,
        terminal.open_progress_bar("rods", "samples") as show_progress,
    ):

        def start_worker_after_first_line(finished_count, total_count):
            show_progress(finished_count, total_count)
            workers[:] = workers or [client.sync(start_worker, address)]

        emsim.generate(
            recipe_path, tmp_path / "out", count=2, scheduler=address, progress=start_worker_after_first_line
        ).close()
        client.sync(workers[0].close)
    output = capsys.readouterr().err
    assert output.count(f"The scheduler at {address} has no workers") == 1
    assert f"rods: 0% 0/2 samples (waiting for a worker to connect to {address})" in output
    assert output.endswith("rods: 100% 2/2 samples\n")


def test_progress_advances_and_reports_shared_background_status(recipe_path, tmp_path, monkeypatch, capsys):
    solve_sample, lines, progress_shown_event = worker.solve_sample, [], threading.Event()

    def solve_with_background(*args, progress, **kwargs):
        def solve_background():
            progress(0.25)
            wait_until(lambda: any("0.25/2" in line and "waiting" in line for line in lines), 30)
            progress(0.5)
            progress_shown_event.wait(30)
            (tmp_path / "background").touch()

        create_missing_files({tmp_path / "background": solve_background}, lambda: progress(0))
        return solve_sample(*args, progress=progress, **kwargs)

    monkeypatch.setattr(worker, "solve_sample", solve_with_background)
    with start_threaded_cluster(2) as address, terminal.open_progress_bar("rods", "samples") as show_progress:

        def record_line(finished_count, total_count):
            show_progress(finished_count, total_count)
            lines.append(capsys.readouterr().err)
            if finished_count >= 0.5:
                progress_shown_event.set()

        emsim.generate(recipe_path, tmp_path / "out", count=2, scheduler=address, progress=record_line).close()
    pattern = r"([\d.]+)/2 samples \(1 worker solving a shared background, 1 worker waiting for a shared background\)"
    assert list(dict.fromkeys(re.findall(pattern, "".join(lines)))) == ["0.25", "0.50"]


def test_shard_with_unconverged_sample_exits_with_status_3(cli):
    settings = ("--set=accuracy=draft", "--set=mesh.max_steps=100", "--count=2", "--shard=0/2")
    with start_threaded_cluster(1) as address:
        assert "1 did not converge" in cli("generate", "dipole", *settings, "--scheduler", address, status=3)
