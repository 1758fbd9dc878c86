"""Redraws the figures of the phantoms and their lesions."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import emsim
from emsim.simulation.expansion import expand_scene
from emsim.visualisation.surface_plot import draw_solids

FIGURE_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(FIGURE_DIRECTORY.parents[1]))
from benchmarks import cohort  # noqa: E402


def draw_breasts():
    phantoms = [
        emsim.SyntheticBreast(seed=seed, density_class=density_class)
        for seed, density_class in enumerate((1, 2, 2, 3, 3, 4))
    ]
    cohort.draw_gallery({"synthetic": list(map(cohort.build_anatomy, phantoms))}, FIGURE_DIRECTORY / "breasts.jpg")


def draw_slices(scenes, titles, file_name):
    """Draw ε′ at 1 GHz of 2D scenes in rows of six, and outline their tumours."""
    figure = Figure((12, 2.1 * len(scenes) / 6), layout="constrained")
    coordinates_mm = np.linspace(-72, 72, 400)
    for axes, scene, title in zip(figure.subplots(len(scenes) // 6, 6).flat, scenes, titles, strict=True):
        layout = expand_scene(scene).layout
        indices = layout.rasterise_materials(coordinates_mm, coordinates_mm, np.zeros(1))[..., 0].T
        permittivity = np.where(indices, layout.compute_permittivities(1e9).real[indices], np.nan)
        image = axes.pcolormesh(coordinates_mm, coordinates_mm, permittivity, vmin=0, vmax=60)
        if (tumour_mask := layout.tissue_classes[indices] == emsim.Tissue.TUMOUR).any():
            axes.contour(coordinates_mm, coordinates_mm, tumour_mask, [0.5], colors="red", linewidths=0.7)
        axes.set(aspect="equal", xticks=[], yticks=[], title=title)
    figure.colorbar(image, ax=figure.axes, label="ε′ at 1 GHz")
    figure.savefig(FIGURE_DIRECTORY / file_name, dpi=100)


def draw_density_classes():
    scene, classes = emsim.load_scene("breast-slice"), np.repeat((1, 2, 3, 4), 3).tolist()
    phantoms = [emsim.BreastSlice(seed=seed, density_class=item) for seed, item in enumerate(classes)]
    scenes = [scene.replace(phantom=phantom, tumours=[]) for phantom in phantoms]
    draw_slices(scenes, [f"class {item}" for item in classes], "slices.jpg")


def draw_lesions():
    scene = emsim.load_scene("breast-slice")
    shapes = {"oval": {"ratios": (1, 0.6)}, "irregular": {"irregularity": 0.17}, "spiculated": {"spicules": 11}}
    titles = [name for name in shapes for _ in range(2)]
    scenes = [
        scene.replace(
            phantom=emsim.BreastSlice(seed=seed, density_class=2),
            tumours=[{"diameter_mm": 18, "seed": seed, **shapes[name]}],
        )
        for seed, name in enumerate(titles)
    ]
    draw_slices(scenes, titles, "lesions.jpg")


def draw_gallery():
    scenes = {
        name: emsim.load_scene(name)
        for name in ("breast-fatty", "breast-scattered", "breast-heterogeneous", "breast-dense")
    }
    scenes["breast-fatty"] = scenes["breast-fatty"].replace(tumours=[{"diameter_mm": 18, "spicules": 20}])
    scenes |= {
        name: emsim.load_scene(name) for name in ("hemisphere", "hemisphere-sector", "slab-curved", "axilla-frustum")
    }
    for model in (0, 4, 14, 5):
        scenes[f"node model {model}"] = emsim.load_scene("lymph-node").replace(
            nodes=[{"model": model, "rotation_deg": (0, 0, 20)}]
        )
    figure = Figure((13, 9), layout="constrained")
    for subplot_index, (name, scene) in enumerate(scenes.items(), start=1):
        draw_solids(figure.add_subplot(3, 4, subplot_index, projection="3d", title=name), expand_scene(scene).layout)
    figure.savefig(FIGURE_DIRECTORY / "gallery.jpg", dpi=85)


if __name__ == "__main__":
    draw_breasts()
    draw_density_classes()
    draw_lesions()
    draw_gallery()
    ring = emsim.Ring(count=8, radius_mm=62, start_deg=22.5, antenna=emsim.Dipole(length_mm=22))
    scene = emsim.load_scene("breast-scattered").replace(array=ring, tumours=[{"diameter_mm": 14, "spicules": 14}])
    emsim.show(scene).savefig(FIGURE_DIRECTORY / "scene.jpg", dpi=75)
