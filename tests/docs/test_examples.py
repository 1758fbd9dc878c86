"""The examples on each page of the manual run. `tests.support.page_examples` describes the kinds of block."""

import json
import re
import tomllib
from pathlib import Path

import pytest

import emsim
from tests.support.page_examples import parse_blocks, run_page
from tests.support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = {"README": REPOSITORY_ROOT / "README.md"} | {
    path.relative_to(DOCS_DIRECTORY).with_suffix("").as_posix(): path
    for path in sorted(DOCS_DIRECTORY.rglob("*.md"))
    if not path.is_relative_to(DOCS_DIRECTORY / "reference")
}
SLOW_CALL = re.compile(r"emsim[ .](generate|simulate|sar|sweep|tune|verify|show|train|learn|reproduce|PhysicsLoss)\b")


def check_tutorial(output):
    accuracy_lower_bound = float(re.search(r"^ +accuracy +[\d.]+ \(([\d.]+)", output, re.MULTILINE)[1])
    assert accuracy_lower_bound > 0.75
    with emsim.open_dataset("slices") as dataset:
        assert dataset.labels["tumour_present"][1]  # the page describes the picture of this sample


def check_training_set(output):
    assert "test accuracy:" in output
    with emsim.open_dataset("data") as dataset:
        assert dataset.s.shape == (8, 1, 21, 3, 3) and dataset.labels["tumour_present"][:].sum() == 4
        assert "csv" not in json.dumps(dataset.recipe)


def check_sar_limits(output):
    assert re.findall(r"^verdict +(\w+)", output, re.MULTILINE) == ["pass", "pass"]
    assert tomllib.loads(Path("tuned.toml").read_text())["antennas"][0]["design"]["loads"][0]["inductance_nh"] != 3
    with emsim.open_dataset("tuned.h5") as tuned:
        assert abs(tuned.s[0][0, 20:26]).max() < 0.316  # -10 dB over the band
    assert Path("match.png").exists()
    assert all("W/kg" in Path(name).read_text() for name in ("sar.html", "patient.html"))


def check_tune_antenna(output):
    scene_text = Path("pifa.toml").read_text()
    assert scene_text == (REPOSITORY_ROOT / "antennas/pifa.toml").read_text() and len(scene_text.splitlines()) < 30
    assert int(re.search(r"^runs +(\d+)", output, re.MULTILINE)[1]) <= 20
    with emsim.open_dataset("pifa.h5") as result:
        assert abs(result.s[0][0, result.frequency == 2.45e9]).max() < 0.1  # -20 dB


def check_reproduce_paper(output):
    assert re.search(r"bit_identical +True", output)
    assert Path("study/report.html").exists() and Path("study/findings.json").exists()
    # The page states that `generate` and `reproduce` can share a dataset directory.
    emsim.generate("tumour-maps", "study/tumour-maps", size="tiny").close()
    emsim.generate("tumour-maps", "other", size="tiny", settings={"probes.radius_mm": 121}, workers=1).close()
    with pytest.raises(emsim.EmsimError, match=r"sample 0: .* differs"):
        emsim.verify("regenerated", against="other")


# Each is called in the page's working directory, with the output of all its blocks.
RESULT_CHECKS = {
    "tutorial": check_tutorial,
    "how-to/training-set": check_training_set,
    "how-to/sar-limits": check_sar_limits,
    "how-to/tune-antenna": check_tune_antenna,
    "how-to/reproduce-paper": check_reproduce_paper,
}


def create_page_parameters():
    """A page is slow if it solves, draws or trains, or if it meshes a phantom."""
    for name, path in PAGES.items():
        if blocks := parse_blocks(path):
            is_slow = any(
                SLOW_CALL.search(block.code)
                if block.is_executed
                else block.language == "toml" and "phantom" in block.code
                for block in blocks
            )
            yield pytest.param(name, id=name, marks=[pytest.mark.slow] if is_slow else [])


def link_patient_models(page_path, request):
    """Link each model of the Lisbon breast collection that a tested block names into the working directory."""
    blocks = [block for block in parse_blocks(page_path) if block.is_executed or block.language == "toml"]
    for model_name in {name for block in blocks for name in re.findall(r"\bExam_\d+", block.code)}:
        Path(model_name).symlink_to(request.getfixturevalue("reference_data") / "breast_lisbon" / model_name)


@pytest.mark.parametrize("page_name", list(create_page_parameters()))
def test_examples_run(page_name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    link_patient_models(PAGES[page_name], request)
    output, _ = run_page(PAGES[page_name])
    if page_name in RESULT_CHECKS:
        RESULT_CHECKS[page_name](output)


def test_each_result_check_has_a_page():
    assert RESULT_CHECKS.keys() <= PAGES.keys()
