"""The runner of the manual's examples fails on each kind of wrong example."""

from pathlib import Path

import click
import pytest

import emsim
from tests.support.page_examples import run_page


@pytest.fixture
def run_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_run_page(*blocks):
        page_path = Path("page.md")
        page_path.write_text("".join(f"```{block}\n```\n\n" for block in blocks))
        return run_page(page_path)

    return write_and_run_page


def test_blocks_share_files_and_python_names(run_blocks):
    output, namespace = run_blocks(
        "csv file=inputs/table.csv\n1,2",
        "sh\ncp inputs/table.csv \\\n  copy.csv  # a comment\nemsim list",
        "sh\nfor index in 1 2; do cat copy.csv; done",
        "python\nrow_count = 3",
        "python\nprint('rows:', row_count, 'of 4')",
        "text output\nrows: 7 ...",
        "sh status=1\nemsim list\nemsim info missing.toml",
        "sh parse\npip install .\nemsim --help\nemsim -v generate a.toml --shard $INDEX/4 > log",
    )
    assert "tumour-maps" in output and "1,2\n1,2\n" in output and namespace["row_count"] == 3


@pytest.mark.parametrize(
    ("block", "error_type", "message"),
    [
        ("ini\nkind = 1", AssertionError, "not tested"),
        ("\nno language", AssertionError, "not tested"),
        ("python parse\nprint()", AssertionError, "not tested"),
        ("sh skip\nemsim list", AssertionError, "unknown block options"),
        ("sh\nemsim info missing.toml\nemsim list", AssertionError, "exited with 1"),
        ("sh status=5\nemsim list", AssertionError, "exited with 0"),
        ("sh\npip --version", AssertionError, "sh parse"),
        ("sh parse\nemsim solve dipole", click.UsageError, "No such command"),
        ("sh parse\nemsim simulate dipole --fast", click.UsageError, "No such option"),
        ("sh file=job.sh\nemsim tune dipole", click.UsageError, "vary"),
        ("toml\nsolver = 'mom'", emsim.EmsimError, "frequencies"),
        ("python\n1 / 0", ZeroDivisionError, "page.md:1"),
        ("text output\nSolved", AssertionError, "not in the output"),
    ],
)
def test_invalid_block_fails(run_blocks, block, error_type, message):
    with pytest.raises(error_type, match=message):
        run_blocks(block)
