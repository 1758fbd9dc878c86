"""Simulates real boards from their files and stated stack-ups, with nothing tuned, against their measurements.

It needs the reference data in EMSIM_REFERENCE_DATA. `reading` times the readers on every file there.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import emsim
from emsim.formats.touchstone import read_touchstone

DATA = Path(os.environ.get("EMSIM_REFERENCE_DATA", Path(__file__).parents[2] / "shared/data"), "cad")


def find_file(pattern):
    return next(DATA.glob(pattern))


def to_decibels(values):
    return 20 * np.log10(np.abs(values))


def create_gerber_keys(directory, stackup):
    """`stackup` has the layer's name and thickness in mm for copper, and only the thickness for the material "core"."""
    layers = [
        {"material": "copper", "thickness_mm": item[1], "path": find_file(f"{directory}/*-{item[0]}?Cu.gbr")}
        if isinstance(item, tuple)
        else {"material": "core", "thickness_mm": item}
        for item in stackup
    ]
    drills = [{"path": path} for path in sorted(DATA.glob(f"{directory}/*.drl"))]
    return {"layers": layers, "outline": {"path": find_file(f"{directory}/*Edge?Cuts.gbr")}, "drills": drills}


def create_board_scene(design_keys, band_ghz, accuracy, core_permittivity=None):
    core = {"permittivity": core_permittivity, "loss_tangent": 0.02, "tissue": False, "max_fit_error": 0.05}
    return emsim.Scene(
        solver="fdtd",
        accuracy=accuracy,
        frequencies={"start_ghz": band_ghz[0], "stop_ghz": band_ghz[1], "count": 601},
        materials={"core": core} if core_permittivity else {},
        antennas=[{"design": emsim.Pcb(**design_keys)}],
    )


def simulate_board(scene):
    """Return the frequencies in GHz, and S."""
    start_s = time.perf_counter()
    result = emsim.simulate(scene)
    quality = result.quality
    print(f"  {quality['cells']:,} cells, {quality['steps']:,} steps, {time.perf_counter() - start_s:.0f} s", end="")
    print("" if quality["converged"] else ", NOT CONVERGED", flush=True)
    return scene.frequencies.to_hz() / 1e9, result.s


def describe_pass_band(frequencies_ghz, transmission):
    """The centre is the middle of the 3 dB band."""
    decibels = to_decibels(transmission)
    low_ghz, high_ghz = frequencies_ghz[decibels > decibels.max() - 3][[0, -1]]
    return f"centre {(low_ghz + high_ghz) / 2:.3f} GHz ({low_ghz:.3f} to {high_ghz:.3f}), peak {decibels.max():.2f} dB"


def create_filter_scene(accuracy):
    """The ports lie where the round ends of the two lines begin."""
    keys = create_gerber_keys("microstrip_filter", [("F", 0.035), 0.12, ("In1", 0.035), 1.2, ("In2", 0.035)])
    keys["ports"] = [{"position_mm": (x_mm, -127.62)} for x_mm in (96.8, 141.8)]
    return create_board_scene(keys, (2, 5), accuracy, 4.18)


def run_filter(accuracy):
    frequencies_ghz, s = simulate_board(create_filter_scene(accuracy))
    print("  simulated:", describe_pass_band(frequencies_ghz, s[:, 1, 0]))
    measured = np.loadtxt(find_file("microstrip_filter/s21.s1p"), comments=("!", "#"))
    print("  measured: ", describe_pass_band(measured[:, 0] / 1e3, measured[:, 1:] @ (1, 1j)))


def run_stub(accuracy):
    """A matched load takes the place of the second port, which halves the cost.

    R4 is left open. The measured |S11| is 0.07 at 200 MHz, so the measured stub is not shorted.
    """
    keys = create_gerber_keys("microstrip_stub", [("F", 0.035), 0.12, ("In1", 0.035)])
    load = {
        "start_mm": (137, -96, -0.155),
        "end_mm": (137, -96, -0.035),
        "side_mm": (0, 0.185, 0),
        "resistance_ohm": 50,
    }
    keys |= {"ports": [{"position_mm": (100.8, -96)}], "loads": [load]}
    frequencies_ghz, s = simulate_board(create_board_scene(keys, (3, 6), accuracy, 4.18))
    measured = np.loadtxt(find_file("microstrip_stub/vna.csv"), delimiter=",", skiprows=1)
    measured = measured[measured[:, 0] >= 3000]
    for name, axis_ghz, s11 in (
        ("simulated:", frequencies_ghz, s[:, 0, 0]),
        ("measured: ", measured[:, 0] / 1e3, measured[:, 1:3] @ (1, 1j)),
    ):
        print(f"  {name} S11 peaks at {axis_ghz[np.abs(s11).argmax()]:.3f} GHz, {to_decibels(s11).max():.2f} dB")


def run_thru(accuracy):
    """The ports lie at the outer ends of the connectors' pads. The connectors themselves are not modelled."""
    ports = [{"pad": "X1.1", "position_mm": (7.3, 14)}, {"pad": "X2.1", "position_mm": (41.3, 14)}]
    keys = {"path": find_file("sma_thru/*.kicad_pcb"), "ports": ports, "bottom_layer": "In3.Cu"}
    keys |= {"crop_min_mm": (6, 11), "crop_max_mm": (42.6, 17)}  # the via fences enclose the line
    frequencies_ghz, s = simulate_board(create_board_scene(keys, (1, 10), accuracy))
    network = read_touchstone(find_file("sma_thru/*.s2p"))
    simulated_db = to_decibels(s[:, 1, 0])
    measured_db = np.interp(frequencies_ghz, network.f / 1e9, to_decibels(network.s[:, 1, 0]))
    for name, decibels in (("simulated:", simulated_db), ("measured: ", measured_db)):
        print(f"  {name} S21 at 5 and 10 GHz", np.interp((5, 10), frequencies_ghz, decibels).round(2), "dB")
    print(f"  largest difference {np.abs(simulated_db - measured_db).max():.2f} dB")


def run_uslot(accuracy):
    keys = {"path": find_file("uslot_patch/*.kicad_pcb"), "ports": [{"pad": "J1.1"}]}
    frequencies_ghz, s = simulate_board(create_board_scene(keys, (2, 3), accuracy))
    reference = np.loadtxt(find_file("uslot_patch/S11_results.txt"), skiprows=2)
    reference = reference[(reference[:, 0] >= 2) & (reference[:, 0] <= 3)]
    for name, (axis_ghz, decibels) in (
        ("simulated:", (frequencies_ghz, to_decibels(s[:, 0, 0]))),
        ("reference:", reference.T),
    ):
        band_ghz = axis_ghz[decibels <= max(-10, decibels.min())][[0, -1]].round(3)
        print(f"  {name} {decibels.min():.1f} dB at {axis_ghz[decibels.argmin()]:.3f} GHz, under -10 dB {band_ghz}")


def run_ifa(accuracy):
    """The meandered inverted-F antenna with its own ground, from the KiCad board and from the Gerber files."""
    stackup = [("F", 0.035), 0.2104, ("In1", 0.0152), 0.2196, ("In2", 0.0152), 0.2104, ("B", 0.035)]
    sources = ({"path": find_file("ifa_panel/*.kicad_pcb")}, 1), (create_gerber_keys("ifa_panel", stackup), -1)
    reflections = []
    for keys, y_sign in sources:
        keys |= {"ports": [{"pad": "J3.1"}], "crop_min_mm": (57, 39 * y_sign), "crop_max_mm": (82, 73 * y_sign)}
        frequencies_ghz, s = simulate_board(create_board_scene(keys, (2, 3), accuracy, None if "path" in keys else 4.6))
        reflections.append(s[:, 0, 0])
        print(f"  {to_decibels(s).min():.1f} dB at {frequencies_ghz[np.abs(s).argmin()]:.3f} GHz")
    print(f"  largest difference in S11 {np.abs(np.subtract(*reflections)).max():.2g}")


def run_reading(accuracy):
    """Each time is that of a whole `emsim info FILE`, including its imports and the other files of a Gerber set."""
    for pattern in ("*/*F?Cu.gbr", "*/*Top.gbr", "*/*.gtl", "*/*.kicad_pcb", "step*/*.[sS][tT]*"):
        for path in sorted(DATA.glob(pattern)):
            start_s = time.perf_counter()
            status = subprocess.run([sys.executable, "-m", "emsim", "info", path], capture_output=True).returncode
            print(f"  {time.perf_counter() - start_s:4.1f} s  {path.relative_to(DATA)}{' (refused)' * bool(status)}")


CASES = {name: globals()[f"run_{name}"] for name in ("reading", "uslot", "filter", "stub", "thru", "ifa")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="the default is all")
    parser.add_argument("--accuracy", default="normal", choices=["draft", "normal", "fine"])
    parser.add_argument("--quick", action="store_true", help="only reading, uslot and filter, at draft")
    arguments = parser.parse_args()
    for case_name in arguments.cases or list(CASES)[: 3 if arguments.quick else None]:
        print(case_name, flush=True)
        CASES[case_name]("draft" if arguments.quick else arguments.accuracy)
