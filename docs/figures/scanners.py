"""Draws the antennas of each 3D scanner preset around its first patient."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import emsim
from emsim.simulation.expansion import expand_scene
from emsim.simulation.hardware import locate_tissue

NAMES = ("manitoba", "brigid", "dartmouth", "mammowave", "maria", "tsar")

if __name__ == "__main__":
    figure = Figure((15, 4.6), layout="constrained")
    for name, column in zip(NAMES, figure.subplots(2, len(NAMES), height_ratios=(3, 2)).T, strict=True):
        expanded = expand_scene(emsim.load_scene(name, sample=0))
        antennas = {antenna.pose: antenna for view in expanded.hardware for antenna in view.antennas}.values()
        all_points_mm, first_points_mm = (
            np.concatenate([antenna.sample_points_mm for antenna in group])
            for group in (antennas, expanded.hardware[0].antennas)
        )
        extent_mm, tissue = 1.1 * np.abs(all_points_mm).max(), locate_tissue(expanded.layout, None)
        grid_mm = np.meshgrid(*[np.linspace(-extent_mm, extent_mm, 200)] * 2)
        for axes, plane in zip(column, ([0, 1], [1, 2]), strict=True):
            points_mm = np.zeros((*grid_mm[0].shape, 3))
            points_mm[..., plane] = np.stack(grid_mm, axis=-1)
            is_tissue = tissue.contains_points(points_mm.reshape(-1, 3)).reshape(grid_mm[0].shape)
            axes.contourf(*grid_mm, is_tissue, [0.5, 1.5], colors="wheat")
            axes.plot(*all_points_mm[:: len(all_points_mm) // 20_000 + 1, plane].T, ",", color="0.55")
            axes.plot(*first_points_mm[:, plane].T, ",", color="#b03a3a")
            axes.set(aspect="equal", xlabel=f"{'xyz'[plane[0]]}, mm", ylabel=f"{'xyz'[plane[1]]}, mm")
        column[0].set_title(name)
        column[1].set_ylim(-0.45 * extent_mm, 0.9 * extent_mm)
    figure.savefig(Path(__file__).with_name("scanners.png"), dpi=85)
