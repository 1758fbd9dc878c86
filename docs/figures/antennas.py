"""Draws the three studies' antennas beside their S11, and prints the values that their pages quote."""

import sys
from pathlib import Path

import numpy as np
import shapely.plotting
from matplotlib.figure import Figure

import emsim
from emsim.geometry.pose import Pose

STAGE_KEY, DRAFT_SETTINGS = "antennas[0].design.stage", {"accuracy": "draft"}
PAGES = {
    "octagram": (
        (8.3, 13.3),
        [("octagram-flat", {STAGE_KEY: stage} | DRAFT_SETTINGS, f"stage {stage}, draft") for stage in (1, 2, 3, 4)]
        + [("octagram-curved", {}, "curved")],
    ),
    "xets": ((2, 6), [("xets-air", {}, "air"), ("xets-fat", {}, "fat")]),
    "metasurface": (
        (1.479, 1.481),
        [("metasurface-cell", {}, "one cell"), ("metasurface-array", DRAFT_SETTINGS, "8 × 8, draft")],
    ),
}


def draw_board(axes, scene, title):
    parts = scene.antennas[0].design.board().build_components(Pose())
    for (_, plate, _), colour in zip(parts.geometries[1::-1], ("#dfe8dc", "#c87533"), strict=True):
        shapely.plotting.plot_polygon(plate.outline, axes, add_points=False, facecolor=colour, linewidth=0)
    axes.plot(
        *np.array([port.get_centre_line().mean(axis=0)[:2] for port in parts.ports]).T, ".", color="navy", markersize=4
    )
    axes.set(aspect="equal", title=title.split(",")[0], xlabel="mm")
    axes.grid(False)


def draw_page(name, band_ghz, runs):
    board_count = min(len(runs), 4)
    figure = Figure((9, 6.2), layout="constrained")
    top_figure, bottom_figure = figure.subfigures(2, 1)
    board_axes, curve_axes = list(top_figure.subplots(1, board_count)), bottom_figure.subplots()
    curve_axes.axvspan(
        *band_ghz, color="tab:green", alpha=0.8 if np.ptp(band_ghz) < 0.1 else 0.12, label="the study's band"
    )
    curve_axes.axhline(-10, color="grey", linewidth=0.8)
    for source, settings, label in runs:
        scene = emsim.load_scene(source, settings)
        if board_axes:
            draw_board(board_axes.pop(0), scene, label)
        result = emsim.simulate(scene)
        frequencies_ghz, s11_db = result.frequency_hz / 1e9, 20 * np.log10(np.abs(result.s[:, 0, 0]))
        curve_axes.plot(frequencies_ghz, s11_db, label=label)
        in_band_db = np.interp(np.linspace(*band_ghz, 200), frequencies_ghz, s11_db)
        impedance_ohm = np.interp(np.mean(band_ghz), frequencies_ghz, result.input_impedance_ohm()[:, 0])
        print(
            f"{name}, {label}: {in_band_db.min():.1f} to {in_band_db.max():.1f} dB in the band,",
            f"{impedance_ohm:.0f} Ω at its centre;",
            f"minimum {s11_db.min():.1f} dB at {frequencies_ghz[s11_db.argmin()]:.3f} GHz;",
            f"matched over {np.round(result.matched_bands_ghz(), 3).tolist()}; converged {result.quality['converged']}",
            flush=True,
        )
    curve_axes.set(xlabel="frequency, GHz", ylabel="|S11|, dB")
    curve_axes.legend(fontsize="small")
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=80)


if __name__ == "__main__":
    for name in sys.argv[1:] or PAGES:
        draw_page(name, *PAGES[name])
