"""Error classes, --debug and --verbose."""

import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

import emsim
from emsim.cli import main


@pytest.mark.parametrize("arguments", [("--debug", "info", "bad.toml"), ("info", "bad.toml", "--debug")])
def test_debug_raises_the_error_with_its_cause(cli, tmp_path, arguments):
    (tmp_path / "bad.toml").write_text("solver = ")
    assert "Traceback" not in cli("info", "bad.toml", status=1)
    with pytest.raises(emsim.InputError) as raised:
        cli(*arguments)
    assert isinstance(raised.value.__cause__, tomllib.TOMLDecodeError)


def test_an_error_keeps_its_class_inside_a_recipe(tmp_path):
    settings = {"probes.count": 4096, "frequencies": {"start_ghz": 1, "stop_ghz": 2, "count": 100_000}}
    with pytest.raises(emsim.ResourceError, match=r"^sample 0: the result"):
        emsim.generate("tumour-maps", tmp_path, settings=settings)


def test_only_verbose_logs_the_stages(cli):
    arguments = "simulate", "breast-slice", "--set", "accuracy=draft", "-o", "result.h5"
    assert "emsim.simulation" not in CliRunner().invoke(main, arguments).stderr
    assert "emsim.simulation" in CliRunner().invoke(main, [*arguments, "-v"]).stderr


def test_command_definitions_import_no_slow_module():
    script = "import sys, emsim.cli; print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "click" in module_names and not {"numpy", "pydantic", "logging", "zipfile"} & set(module_names)
