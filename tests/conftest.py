import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from emsim.cli import main

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # a GPU is used only if the caller selects one
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no core waits for one at the end."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """Keeps the index of input locations and the cached solutions out of the user's home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("EMSIM_CACHE_DIRECTORY", str(tmp_path_factory.mktemp("solutions")))
        yield


@pytest.fixture(scope="session")
def reference_data():
    directory = Path(os.environ.get("EMSIM_REFERENCE_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        skip_or_fail = pytest.fail if os.environ.get("EMSIM_REQUIRE_REFERENCE_DATA") else pytest.skip
        skip_or_fail(f"no reference data at {directory}; set EMSIM_REFERENCE_DATA")
    return directory.resolve()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty directory, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout if status == 0 else result.output

    return run_command
