"""Tests of the search for the worst case, and of the record from which a report is repeated."""

import html
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import emsim
from emsim.exposure.conditions import Conditions
from emsim.exposure.validation import VALIDATION_CASES
from emsim.simulation.expansion import expand_scene
from emsim.workflows import sar as sar_workflow
from emsim.workflows.sar_record import build_reproduction
from emsim.workflows.sar_variants import load_variants
from tests.exposure.scenes import create_dipole_scene
from tests.support.paths import REPOSITORY_ROOT

PLACED_DIPOLE = {"design": {"kind": "dipole", "length_mm": 32, "gap_mm": 8}, "standoff_mm": 8}


@pytest.mark.slow
def test_report_of_a_worst_case_is_reproduced_in_another_directory(cli, tmp_path, monkeypatch):
    private_directory, public_directory = tmp_path / "private-name", tmp_path / "public"
    for directory in (private_directory, public_directory):
        directory.mkdir()
        for name in ("first", "second"):
            np.save(directory / f"{name}.npy", np.ones((4, 6, 4), np.uint8))
    body = {"shape": "voxels", "path": private_directory / "first.npy", "voxel_mm": 8, "materials": {1: "muscle"}}
    scene = create_dipole_scene(objects=[body], antennas=[PLACED_DIPOLE], symmetry={"x": "magnetic", "y": "electric"})
    paths = [private_directory / "second.npy"]
    result = emsim.sar(
        scene, vary={"standoff_mm": [16, 8], "objects[0].path": paths}, frequency_ghz=1, accepted_mw=15,
        body_mass_kg=0.1, standards="fcc", temperature=True, heating_duration_s=60, tissue_tolerance=0,
        report="report.html", output="report.json",
    )  # fmt: skip
    page, summary = Path("report.html").read_text(), json.loads(Path("report.json").read_text())
    assert "private-name" not in page + json.dumps(summary) and str(tmp_path) not in page + json.dumps(summary)
    variants, deciding_index = summary["worst_case"]["variants"], summary["worst_case"]["deciding_index"]
    assert [row["values"]["standoff_mm"] for row in variants] == [16, 8]
    for key in ("peak_1g_w_kg", "peak_10g_w_kg", "peak_temperature_rise_c"):
        assert summary[key] == max(row[key] for row in variants) == summary["worst_case"]["distribution"][key]["max"]
    powers_mw = [row["largest_power"]["accepted_mw"] for row in variants]
    assert summary["largest_power"]["accepted_mw"] == min(powers_mw) == powers_mw[deciding_index] < max(powers_mw)
    assert summary["verdict"] == variants[deciding_index]["verdict"] == result.verdict
    assert summary["setup"]["separation_mm"] == pytest.approx(variants[deciding_index]["values"]["standoff_mm"])
    assert page.count("<figure>") == 6

    command, scene_text = (
        html.unescape(re.sub("<.*?>", "", re.search(f'<pre id="{name}">(.*?)</pre>', page, re.S)[1]))
        for name in ("command", "scene")
    )
    shutil.rmtree(private_directory)
    monkeypatch.chdir(public_directory)
    Path("scene.toml").write_text(scene_text)
    monkeypatch.setattr("emsim.visualisation.sar_report.render_report", lambda *_: lambda path: path.write_text(page))
    cli(*shlex.split(command)[1:], status={"pass": 0, "fail": 4, "inconclusive": 5}[result.verdict])
    assert json.loads(Path("report.json").read_text()) | {"reproduction": 0} == summary | {"reproduction": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"excitation": (1, 0.5j), "frequency_ghz": (1, 1.1), "accepted_mw": 1 / 3, "standards": ("ieee", "fcc")},
        {"dwell_s": (1, 2), "sweep_duration_s": 1e-3, "duty_cycle": 0.5, "burst_duration_s": 3, "incident_mw": 2},
        {"sources": [{"port": 1, "frequency_ghz": 1, "incident_mw": 3}], "second_mesh": False, "region": "ear"},
        {"temperature": True, "heat_transfer_w_m2k": 0, "position_tolerance_mm": 0, "device_tolerance": 0.1},
        {"excitation": "each", "population": "occupational", "incident_w_m2": 2},
    ],
)
@pytest.mark.parametrize(
    "varied_values", [{"mesh.cell_mm": [4, 4.5]}, {"antennas[0].center_mm": [[0, 0, 8], [0, 0, 9]]}]
)
def test_command_gives_the_same_conditions_and_scenes(cli, monkeypatch, options, varied_values):
    def record_inputs(variants, conditions, *_):
        recorded.extend([[variant.scene for variant in variants], conditions])
        raise SystemExit(0)

    inputs, recorded = load_variants(create_dipole_scene(-12, 12), None, None, varied_values, None), []
    reproduction = build_reproduction(inputs, Conditions(**options), "cpu")
    Path("scene.toml").write_text(reproduction["scene_toml"])
    monkeypatch.setattr(sys.modules[sar_workflow.__name__], "_assess_variants", record_inputs)
    program, *arguments = shlex.split(reproduction["command"])
    if program == "emsim":
        cli(*arguments)
    else:
        with pytest.raises(SystemExit):
            exec(arguments[1])
    assert recorded[0] == [variant.scene for variant in inputs.variants]
    for name, expected in Conditions(**options):
        assert getattr(recorded[1], name) == (
            pytest.approx(expected) if name in ("excitation", "accepted_mw") else expected
        )


def test_cohort_is_crossed_with_placements():
    tables = create_dipole_scene(antennas=[PLACED_DIPOLE], symmetry={}).to_tables()
    tables["objects"][0]["max_mm"][2] = {"uniform": [0, 5]}
    variants = load_variants(tables, None, None, {"tilt_deg": [0, 20]}, 3).variants
    assert [variant.name for variant in variants[1:3]] == ["sample 0, tilt_deg=20", "sample 1, tilt_deg=0"]
    assert len({variant.values["objects.0.max_mm.2"] for variant in variants}) == 3
    for _, values, scene in variants:
        heights_mm = expand_scene(scene).hardware[0].antennas[0].sample_points_mm[:, 2] - values["objects.0.max_mm.2"]
        assert heights_mm.min() == pytest.approx(8, abs=0.1)
        assert np.ptp(heights_mm) == pytest.approx(32 * np.sin(np.radians(values["tilt_deg"])), abs=1)


def test_every_validation_case_names_a_test():
    source = "".join(path.read_text() for path in (REPOSITORY_ROOT / "tests").rglob("test_*.py"))
    assert [case.test for case in VALIDATION_CASES if f"def {case.test}(" not in source] == []
