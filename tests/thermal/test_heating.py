"""Tests of the temperature rise from solved fields."""

from dataclasses import replace

import numpy as np
import pytest

import emsim
from emsim.exposure.mesh_metrics import ExposureMetrics
from emsim.exposure.tissue_fields import TissueFields
from emsim.fdtd.model import discretise_layout
from emsim.scene.parts import Fields
from emsim.scene.solution import ignore_progress
from emsim.simulation.expansion import expand_scene
from emsim.simulation.heating_assessment import find_hottest_case
from emsim.thermal.heating import Dwell, Excitation, TissueHeating
from emsim.verification import exact

pytestmark = pytest.mark.slow

FREQUENCY_HZ = 3e9


@pytest.fixture(scope="module")
def heating():
    """Two unequal current elements over a small block."""
    scene = emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        frequencies={"values_ghz": [3]},
        objects=[{"shape": "box", "material": "muscle", "min_mm": [-14, -12, -16], "max_mm": [14, 12, 0]}],
        ports=[
            {"min_mm": [x, -5, z], "max_mm": [x, 5, z], "axis": "y", "floating": True} for x, z in ((-6, 4), (5, 5))
        ],
    )
    layout = replace(expand_scene(scene).layout, fields=Fields(frequencies_ghz=(3,), sar=True))
    return TissueHeating(TissueFields(discretise_layout(layout, 1), 1, ignore_progress))


@pytest.mark.parametrize("reference", ["incident", "accepted"])
def test_search_of_phases_matches_exhaustive_search(heating, reference):
    cases = {"port 1": np.eye(2)[:, :1] + 0j, "port 2": np.eye(2)[:, 1:] + 0j, "worst": np.eye(2) + 0j}
    metrics = ExposureMetrics.evaluate_cases(heating.tissue_fields, cases, list(cases))
    rise = find_hottest_case(heating, metrics, cases, reference, 0.5)
    # Four solves give the Hermitian form of the rise in each cell, whose largest eigenvalue is that cell's maximum.
    form = heating.tissue_fields.compute_acceptance(FREQUENCY_HZ) if reference == "accepted" else np.eye(2)
    basis = np.linalg.inv(np.linalg.cholesky(form)).conj().T * 0.5**0.5
    first, second, real_sum, imaginary_sum = (
        heating.solve_steady([Excitation(FREQUENCY_HZ, basis @ weights)]).cell_rises_c
        for weights in ([1, 0], [0, 1], [1, 1], [1, 1j])
    )
    cross_terms = np.hypot(real_sum - first - second, imaginary_sum - first - second)
    expected_c = ((first + second + np.hypot(first - second, cross_terms)) / 2).max()
    assert rise.cell_rises_c.max() == pytest.approx(expected_c, rel=0.01)
    del cases["worst"]
    single_rise = find_hottest_case(heating, metrics, cases, reference, 0.5)
    assert single_rise.excitations[0].name == "port 1" or reference == "accepted"
    assert single_rise.peak_c < rise.peak_c


def test_fast_scan_settles_at_its_time_average(heating):
    first, second = Excitation(FREQUENCY_HZ, [1, 0]), Excitation(FREQUENCY_HZ, [0, 1])
    mean_rise = heating.solve_steady([first, second, second]).scale_power(1 / 4)
    fast_scan, slow_scan = (
        heating.solve_transient([Dwell(dwell_s, [first]), Dwell(2 * dwell_s, [second]), Dwell(dwell_s)])
        for dwell_s in (1e-5, 1e4)
    )
    assert fast_scan.peak_c == pytest.approx(mean_rise.peak_c, rel=3e-3)
    assert slow_scan.peak_c == pytest.approx(heating.find_hottest([second, first]).peak_c, rel=3e-3)


def test_plane_wave_on_half_space_matches_closed_form():
    """The tolerance includes the error of the field solve, which is most of the difference."""
    box = emsim.Box(material="skin", min_mm=(-5, -5, -30), max_mm=(5, 5, 0), unbounded=("-x", "+x", "-y", "+y", "-z"))
    scene = emsim.Scene(
        solver="fdtd",
        frequencies={"values_ghz": [1]},
        plane_wave={"direction": "-z", "polarisation": "x"},
        symmetry={"x": "electric", "y": "magnetic"},
        objects=[box],
    )
    result = emsim.sar(scene, incident_w_m2=90, temperature=True, heat_transfer_w_m2k=25, second_mesh=False, threads=1)
    skin = emsim.MATERIALS["skin"]
    reflection = exact.compute_stack_reflection([complex(skin.compute_permittivity(1e9))], [], 1e9)
    rises_c = exact.compute_half_space_rise(
        np.linspace(0, 0.02, 1000), -0.5 / skin.compute_wavenumber(1e9).imag, 0.372, 7466, 25
    )
    expected_c = 90 * (1 - abs(reflection) ** 2) * rises_c.max()
    assert result.facts()["peak_temperature_rise_c"] == pytest.approx(expected_c, rel=0.01)
