"""Random exposure scenes with a passive resonator beside the tissue, and a brute-force reference for their SAR."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
from scipy.optimize import brentq

import emsim
from emsim.core.constants import EPSILON_0, GHZ, LIGHT_SPEED, MM
from emsim.exposure.margin import add_averaging_margin
from emsim.exposure.tissue_fields import TissueFields
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.solver.excitation import Excitation
from emsim.scene.parts import Fields
from emsim.scene.solution import ignore_progress
from emsim.simulation.expansion import expand_scene
from emsim.verification.resonators import draw_cavity_scene

REFERENCE_FREQUENCY_COUNT = 128
MIN_LENGTH_RATIO, MIN_PERIOD_COUNT = 3, 250
POWER_EXCESS_FACTOR = 1.01  # times the power at which the reference reaches the limit
MESH_REFINEMENT = 1.2  # of the main mesh of `emsim sar`


def build_wires(points_mm, radius_mm):
    """Return wires along a path of (y, z) points in the plane x = 0, and along its mirror image in y = 0."""
    return [
        emsim.Wire(start_mm=(0, sign * start[0], start[1]), end_mm=(0, sign * end[0], end[1]), radius_mm=radius_mm)
        for start, end in pairwise(points_mm)
        for sign in (1, -1)
    ]


def build_tag(rng, height_mm, frequency_hz):
    """Return a short dipole with an inductor in each arm. The outer sections have a capacitance of about 0.12 pF."""
    radius_mm, inductance_nh = rng.uniform(0.2, 0.3), 1e9 / ((2 * np.pi * frequency_hz) ** 2 * 0.12e-12)
    wires = [
        emsim.Wire(start_mm=(0, -4, height_mm), end_mm=(0, 4, height_mm), radius_mm=radius_mm),
        *build_wires([(6, height_mm), (12, height_mm)], radius_mm),
    ]
    loads = [
        emsim.Load(min_mm=(0, y, height_mm), max_mm=(0, y + 2, height_mm), axis="y", inductance_nh=inductance_nh)
        for y in (-6, 4)
    ]
    return {"objects": wires, "loads": loads}


def build_loop(rng, height_mm, frequency_hz):
    """Return a loop of 12 by 8 mm and about 24 nH, closed by a capacitor."""
    radius_mm, top_mm = rng.uniform(0.2, 0.3), height_mm + 8
    gap_z, solid_z = rng.permutation([height_mm, top_mm]).tolist()
    wires = [
        emsim.Wire(start_mm=(0, -6, solid_z), end_mm=(0, 6, solid_z), radius_mm=radius_mm),
        *build_wires([(2, gap_z), (6, gap_z), (6, solid_z)], radius_mm),
    ]
    capacitance_pf = 1e12 / ((2 * np.pi * frequency_hz) ** 2 * 24e-9)
    load = emsim.Load(
        min_mm=(0, -2, gap_z), max_mm=(0, 2, gap_z), axis="y", circuit="series", capacitance_pf=capacitance_pf,
        resistance_ohm=rng.uniform(0.5, 5),
    )  # fmt: skip
    return {"objects": wires, "loads": [load]}


def build_ceramic(rng, height_mm, frequency_hz):
    """Return a dielectric cube of side a, whose lowest mode is at a wavelength of about 1.2·a·√ε."""
    side_mm = float(rng.choice([12, 16]))
    permittivity = (LIGHT_SPEED / frequency_hz / (1.2 * side_mm * MM)) ** 2
    conductivity_s_m = rng.uniform(0.002, 0.015) * 2 * np.pi * frequency_hz * EPSILON_0 * permittivity
    corners = {
        "min_mm": (-side_mm / 2, -side_mm / 2, height_mm),
        "max_mm": (side_mm / 2, side_mm / 2, height_mm + side_mm),
    }
    return {
        "objects": [emsim.Box(material="ceramic", **corners)],
        "materials": {"ceramic": {"permittivity": permittivity, "conductivity_s_m": conductivity_s_m, "tissue": False}},
    }


def sample_resonator_scene(seed):
    rng = np.random.default_rng(seed)
    build_resonator = (build_tag, build_loop, build_ceramic)[seed % 3]
    resonance_ghz, height_mm = rng.uniform(2.1, 2.8), float(rng.choice([2, 4]))
    tables = build_resonator(rng, height_mm, resonance_ghz * GHZ)
    material = str(rng.choice(["muscle", "fat", "skin", "breast-gland"]))
    is_unbounded = rng.random() < 0.15
    sides = ("-x", "+x", "-y", "+y", "-z") * is_unbounded
    depth_mm = 8 if is_unbounded else 24
    half_width_mm = 8 if is_unbounded else 14
    tissue = emsim.Box(
        material=material, min_mm=(-half_width_mm, -half_width_mm, -depth_mm), max_mm=(half_width_mm, half_width_mm, 0),
        unbounded=sides,
    )  # fmt: skip
    objects = [tissue, *tables.pop("objects")]
    if rng.random() < 0.3:
        tables["plane_wave"] = {"direction": "-z", "polarisation": "y"}
    else:
        source_z = 2.0 * rng.integers(12, 20)
        objects += build_wires([(2, source_z), (2.0 * rng.integers(9, 16), source_z)], 0.3)
        tables["ports"] = [emsim.Port(min_mm=(0, -2, source_z), max_mm=(0, 2, source_z), axis="y")]
    return emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        description=f"{build_resonator.__name__.removeprefix('build_')} {height_mm:g} mm from {material}",
        frequencies={
            "start_ghz": resonance_ghz * rng.uniform(0.78, 0.9),
            "stop_ghz": resonance_ghz * rng.uniform(1.08, 1.2),
            "count": 5,
        },
        symmetry={"x": "magnetic", "y": "electric"},
        mesh={"cell_mm": 2.45, "margin_mm": None if is_unbounded else 8, "absorber_cells": 4},
        objects=objects,
        **tables,
    )


def solve_reference(scene, step_count, extra_hz):
    """Return the peaks for 1 W at many frequencies, each from a direct Fourier sum over a long run on the main mesh."""
    layout = add_averaging_margin(expand_scene(scene).layout)
    frequencies_hz = np.append(np.linspace(*layout.frequencies_hz[[0, -1]], REFERENCE_FREQUENCY_COUNT), extra_hz)
    fields = Fields.model_construct(
        frequencies_ghz=tuple(frequencies_hz / GHZ), sar=True
    )  # skips the limit on the count
    model = discretise_layout(replace(layout, fields=fields, mesh=layout.mesh.replace(refinement=MESH_REFINEMENT)))
    step_count = max(step_count, int(MIN_PERIOD_COUNT / (frequencies_hz.mean() * model.step_s)))
    tissue_fields = TissueFields(model, 1, ignore_progress, (step_count,))
    peaks = [
        tissue_fields.find_peaks(tissue_fields.compute_snapshot(hz), np.ones((1, 1), complex))
        for hz in tissue_fields.frequencies_hz
    ]
    return peaks, tissue_fields.run.quality


def compare_with_reference(seed):
    """Return the FCC and ICNIRP local verdicts at a power for which the reference is 1 % over the limit."""
    scene = sample_resonator_scene(seed)
    assessment = emsim.sar(
        scene, standards=("fcc", "icnirp"), threads=1, device="cpu", tissue_tolerance=0, position_tolerance_mm=0
    )
    mesh_statistics = next(row for row in assessment.mesh_statistics if row["run"] == "main mesh")
    peaks_hz = [check.metric.frequency_hz for check in assessment.checks]
    peaks, quality = solve_reference(scene, MIN_LENGTH_RATIO * mesh_statistics["steps"], peaks_hz)
    assert quality["cells"] == mesh_statistics["cells"]
    checks = []
    for check in assessment.checks:
        spectrum = np.array([frequency_peaks[check.limit.quantity].upper_value for frequency_peaks in peaks])
        checks.append(
            {
                "verdict": replace(check, power_w=POWER_EXCESS_FACTOR * check.limit.value / spectrum.max()).verdict,
                "value": check.metric.value,
                "reference_value": max(frequency_peaks[check.limit.quantity].value for frequency_peaks in peaks),
                "peak_to_median": float(spectrum.max() / np.median(spectrum)),
                "doubts": list(check.metric.inconclusive_reasons),
            }
        )
    return {
        "seed": seed,
        "description": scene.description,
        "steps": mesh_statistics["steps"],
        "reference_steps": quality["steps"],
        "checks": checks,
    }


def solve_response(scene):
    """Return the first port's response, which gives S at any frequency, and the results of its excitation."""
    responses = []
    run_until_converged = Excitation.run_until_converged

    def record_response(excitation, report_step):
        estimate = run_until_converged(excitation, report_step)
        responses.append(estimate.response)
        return estimate

    with mock.patch.object(Excitation, "run_until_converged", record_response):
        result = emsim.simulate(scene, threads=1)
    return responses[0], result


def compare_cavity_impedances(seed, quality_factor):
    """Compare S11 of a lossless cavity, across a resonance of `quality_factor`, with that of a well-coupled port.

    The cavity's admittance Y does not depend on the port's resistance R, and S11 = (1 - R·Y) / (1 + R·Y). Near a pole
    of Y = jB, where 1 / B = a·(f_0 - f), the loaded Q is a·f_0 / (2R). The reference has a Q of 300 or so.
    """
    reference_ohm = 500.0
    scene = draw_cavity_scene(seed, reference_ohm)
    response, result = solve_response(scene.replace(accuracy="fine"))

    def compute_reactances_ohm(frequencies_hz):
        s11 = response.compute_s(np.atleast_1d(frequencies_hz))[:, 0]
        return (reference_ohm * (1 + s11) / (1 - s11)).imag

    band_hz = np.linspace(*result.frequency_hz[[0, -1]], 20_001)
    index = np.flatnonzero(np.diff(np.sign(compute_reactances_ohm(band_hz))) > 0)[0]
    resonance_hz = brentq(lambda hz: compute_reactances_ohm(hz)[0], *band_hz[index : index + 2], xtol=1e-3)
    offsets_hz = resonance_hz / quality_factor * np.linspace(-2, 2, 17)
    reactances_ohm = compute_reactances_ohm(resonance_hz + offsets_hz)
    impedance_ohm = float(reactances_ohm[10])  # at half the bandwidth from the resonance
    frequencies_hz = np.array([band_hz[0], *(resonance_hz + offsets_hz), band_hz[-1]])
    weak_scene = draw_cavity_scene(seed, impedance_ohm).replace(frequencies={"values_ghz": frequencies_hz / GHZ})
    weak_result = emsim.simulate(weak_scene, threads=1)
    expected = (1j * reactances_ohm - impedance_ohm) / (1j * reactances_ohm + impedance_ohm)
    quality = weak_result.quality
    return {
        "error": float(np.abs(weak_result.s[1:-1, 0, 0] - expected).max()),
        "estimated_error": quality["convergence"],
        "converged": quality["converged"],
        "impedance_ohm": impedance_ohm,
        "periods": quality["steps"] * quality["time_step_s"] * resonance_hz,
    }
