"""Draws the user guide's figures. `python docs/figures/guide.py [NAME...]` writes NAME.png, by default for all."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Patch, Polygon, Rectangle
from scipy.constants import epsilon_0

import emsim

METAL_COLOUR, SUBSTRATE_COLOUR, PORT_COLOUR = "#e0a672", "#dfe8dc", "crimson"
TISSUE_COLOURS = {
    "background": "white",
    "skin": "#b5654a",
    "fat": "#f7e8b0",
    "transitional": "#b9d3b0",
    "gland": "#7fa9d1",
    "tumour": "#5b2a86",
    "muscle": "#d98c8c",
}


def draw_tissues():
    line_formats = {
        "tumour": "C4-",
        "muscle": "C3-",
        "gland-high": "C0--",
        "gland-median": "C0-",
        "gland-low": "C0:",
        "skin": "C5-",
        "fat-high": "C1--",
        "fat-median": "C1-",
        "fat-low": "C1:",
    }
    frequencies_hz = np.linspace(0.5e9, 20e9, 200)
    figure = Figure((9, 3.6), layout="constrained")
    permittivity_axes, conductivity_axes = figure.subplots(1, 2)
    for name, line_format in line_formats.items():
        permittivity = emsim.MATERIALS[name].compute_permittivity(frequencies_hz)
        conductivity_s_m = -2 * np.pi * frequencies_hz * epsilon_0 * permittivity.imag
        permittivity_axes.plot(frequencies_hz / 1e9, permittivity.real, line_format, label=name)
        conductivity_axes.plot(frequencies_hz / 1e9, conductivity_s_m, line_format)
    for axes, label in zip(figure.axes, ("relative permittivity", "conductivity, S/m"), strict=True):
        axes.set(xlabel="frequency, GHz", ylabel=label, xlim=(0, 20), ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def draw_dimension(axes, start, end, label, offset_points=(0, 4), **text_options):
    """Draw a double arrow from `start` to `end`, with `label` at `offset_points` from its midpoint."""
    axes.annotate("", end, start, arrowprops={"arrowstyle": "<->", "shrinkA": 0, "shrinkB": 0, "linewidth": 0.8})
    text_options = {"ha": "center", "textcoords": "offset points"} | text_options
    axes.annotate(label, np.mean([start, end], axis=0), offset_points, **text_options)


def draw_vertical_dimension(axes, x, start_y, end_y, label):
    draw_dimension(axes, (x, start_y), (x, end_y), label, (8, 0), rotation=90, va="center")


def draw_callout(axes, point, label_position, label):
    axes.annotate(label, point, label_position, ha="center", arrowprops={"arrowstyle": "-", "linewidth": 0.8})


def draw_conductors(axes, design, axis_indices):
    """Draw the wires, ports and printed pattern of `design`, projected onto the axes `axis_indices`."""
    board = design.board()
    for ring in board.layers[0].polygons_mm if board.layers else ():
        axes.add_patch(Polygon(ring, color=METAL_COLOUR, linewidth=0))
    for wire in board.wires:
        axes.plot(*np.array([wire.start_mm, wire.end_mm]).T[axis_indices], color=METAL_COLOUR, linewidth=3)
    for port in board.ports:
        axes.plot(*np.mean([port.start_mm, port.end_mm], axis=0)[axis_indices], "o", color=PORT_COLOUR, markersize=4)
    x_label, y_label = (f"{'xyz'[index]}, mm" for index in axis_indices)
    axes.set(aspect="equal", title=design.kind, xlabel=x_label, ylabel=y_label)


def draw_designs():
    figure = Figure((9, 8), layout="constrained")
    dipole_axes, monopole_axes, patch_axes, vivaldi_axes = figure.subplots(2, 2).ravel()

    draw_conductors(dipole_axes, emsim.Dipole(length_mm=58), [0, 1])
    draw_vertical_dimension(dipole_axes, 8, -29, 29, "length_mm")
    draw_callout(dipole_axes, (0, 0), (-20, 6), "gap_mm")
    draw_callout(dipole_axes, (0, 18), (-20, 24), "radius_mm")
    dipole_axes.set(xlim=(-42, 42), ylim=(-34, 34))

    monopole_axes.plot([-30, 30], [0, 0], color=METAL_COLOUR, linewidth=3)
    draw_conductors(monopole_axes, emsim.Monopole(length_mm=30), [0, 2])
    draw_vertical_dimension(monopole_axes, 8, 0, 30, "length_mm")
    draw_dimension(monopole_axes, (-30, -5), (30, -5), "ground_mm", (0, -12))
    draw_callout(monopole_axes, (0, 0.5), (-20, 7), "gap_mm")
    draw_callout(monopole_axes, (0, 19), (-20, 25), "radius_mm")
    monopole_axes.set(xlim=(-42, 42), ylim=(-22, 46))

    patch_axes.add_patch(Rectangle((-30, -26), 60, 52, color=SUBSTRATE_COLOUR))
    draw_conductors(patch_axes, emsim.Patch(feed="microstrip"), [0, 1])
    draw_dimension(patch_axes, (-20, 18), (20, 18), "width_mm")
    draw_vertical_dimension(patch_axes, 22, -16, 16, "length_mm")
    draw_dimension(patch_axes, (-30, 6), (-20, 6), "margin_mm", (-14, 6))
    draw_dimension(patch_axes, (0, -6), (0, 0), "offset_mm", (5, -3), ha="left")
    draw_callout(patch_axes, (-1.7, -21), (-19, -24), "line_width_mm")
    draw_callout(patch_axes, (2.25, -14), (15, -23), "notch_mm")
    patch_axes.set(xlim=(-42, 42), ylim=(-34, 34), title='patch, with feed = "microstrip"')

    vivaldi_axes.add_patch(Rectangle((-60, -25), 60, 50, color=SUBSTRATE_COLOUR))
    draw_conductors(vivaldi_axes, emsim.Vivaldi(), [0, 1])
    draw_dimension(vivaldi_axes, (-60, 27), (0, 27), "length_mm")
    draw_dimension(vivaldi_axes, (-42, -27), (0, -27), "taper_mm", (0, -12))
    draw_dimension(vivaldi_axes, (-63, -25), (-63, 25), "width_mm", (-8, 0), rotation=90, va="center")
    draw_vertical_dimension(vivaldi_axes, 2, -21, 21, "aperture_mm")
    draw_callout(vivaldi_axes, (-51, 6), (-42, 15), "cavity_radius_mm")
    draw_callout(vivaldi_axes, (-42, -0.4), (-38, -13), "slot_mm")
    vivaldi_axes.set(xlim=(-72, 12), ylim=(-34, 34))

    colours = {"metal": METAL_COLOUR, "substrate": SUBSTRATE_COLOUR, "port": PORT_COLOUR}
    handles = [Patch(color=colour, label=label) for label, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def draw_cross_section(axes, phantom):
    """Draw the tissue classes of `phantom` in the plane x = 0, and mark the origin."""
    with TemporaryDirectory() as directory:
        scene = emsim.Scene(solver="fdtd", frequencies={"values_ghz": [1]}, phantom=phantom)
        with np.load(emsim.export(scene, Path(directory, "maps.npz"))[0]) as maps:
            x, y, z = (
                first_mm + maps["voxel_mm"] * np.arange(count)
                for first_mm, count in zip(maps["first_center_mm"], maps["tissue"].shape, strict=True)
            )
            tissue = maps["tissue"][np.abs(x).argmin()]
    colour_map = ListedColormap(list(TISSUE_COLOURS.values()))
    axes.pcolormesh(y, z, tissue.T, cmap=colour_map, vmin=-0.5, vmax=colour_map.N - 0.5)
    axes.plot(0, 0, "k+", markersize=14, markeredgewidth=2)
    axes.set(aspect="equal", xlim=(-69, 69), ylim=(-60, 72), xlabel="y, mm", title=scene.phantom.kind)


def draw_frames():
    figure = Figure((9.5, 4.1), layout="constrained")
    breast_axes, hemisphere_axes, slab_axes = figure.subplots(1, 3, sharey=True)
    draw_cross_section(breast_axes, {"preset": "breast-heterogeneous"})
    draw_cross_section(hemisphere_axes, {"kind": "hemisphere"})
    draw_cross_section(slab_axes, {"kind": "slab", "size_mm": [80, 80], "radius_mm": 80})
    breast_axes.set_ylabel("z, mm")
    hemisphere_axes.plot([0, 0, 68 * np.sin(np.radians(40))], [68, 0, 68 * np.cos(np.radians(40))], "k--", lw=0.8)
    hemisphere_axes.add_patch(Arc((0, 0), 116, 116, theta1=50, theta2=90))
    hemisphere_axes.text(10, 60, "angle_deg")
    handles = [
        Patch(color=colour, label=name)
        for name, colour in TISSUE_COLOURS.items()
        if name not in ("background", "tumour")
    ]
    handles += breast_axes.plot([], [], "k+", markersize=10, markeredgewidth=2, label="origin")
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)
    return figure


def draw_sar():
    import pyvista  # slow to import

    with TemporaryDirectory() as directory:
        vtk_path = Path(directory, "sar.vtr")
        emsim.sar("dipole-on-block", frequency_ghz=2.45, accepted_mw=20, second_mesh=False, vtk=vtk_path)
        grid = pyvista.read(vtk_path)
    titles = {"local_sar_w_kg": "local", "sar_1g_w_kg": "over 1 g", "sar_10g_w_kg": "over 10 g"}
    max_w_kg = grid["local_sar_w_kg"].max()
    figure = Figure((9, 4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
        sar_w_kg = grid[name].reshape(np.subtract(grid.dimensions, 1), order="F")[:, np.abs(grid.y).argmin()]
        image = axes.pcolormesh(
            grid.x, grid.z, np.ma.masked_equal(sar_w_kg, 0).T, cmap="inferno", norm=LogNorm(max_w_kg / 100, max_w_kg)
        )
        axes.plot([-10, -10], [-27, 27], color=METAL_COLOUR, linewidth=3)
        axes.plot(-10, 0, "o", color=PORT_COLOUR, markersize=4)
        axes.set(aspect="equal", xlim=(-16, 30), ylim=(-37, 37), xlabel="x, mm", title=title)
    figure.axes[0].set_ylabel("z, mm")
    figure.colorbar(image, ax=figure.axes, label="SAR, W/kg", extend="min")
    return figure


FIGURES = {"tissues": draw_tissues, "designs": draw_designs, "frames": draw_frames, "sar": draw_sar}

if __name__ == "__main__":
    for figure_name in sys.argv[1:] or FIGURES:
        FIGURES[figure_name]().savefig(Path(__file__).with_name(f"{figure_name}.png"), dpi=85)
