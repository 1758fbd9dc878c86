"""Measures the shape, texture and tumours of real and synthetic breasts in the same way, and draws them side by side.

The real breasts are the Lisbon exams in EMSIM_REFERENCE_DATA. Seeds under 2000 were used to develop the generator, so
the report starts at seed 2000.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
from scipy import ndimage, stats

import emsim
from emsim import Tissue
from emsim.geometry.base import compute_midpoints
from emsim.materials.roles import MaterialRoles
from emsim.simulation.expansion import expand_scene

DATA_DIRECTORY = Path(os.environ.get("EMSIM_REFERENCE_DATA", Path(__file__).parents[2] / "shared/data"))
FIRST_REPORT_SEED = 2000
SIDES = ("left", "right")
GALLERY_COLUMN_COUNT = 8
MIN_TUMOUR_VOXELS = 20
PIXEL_MM = 150 / 108
INNER_CLASSES = (Tissue.FAT, Tissue.TRANSITIONAL, Tissue.GLAND, Tissue.TUMOUR)


def get_tissue_map(anatomy):
    """Return the tissue class of each voxel of a voxel phantom, and its volume."""
    (body,) = anatomy.bodies
    classes = np.concatenate([[Tissue.BACKGROUND], body.mixture_table.tissue_classes]).astype(np.uint8)
    return classes[body.geometry.material_indices], body.geometry


def compute_height_map(mask):
    """Return the z index above the highest voxel of each column, or 0 for an empty column."""
    return (mask.shape[2] - mask[:, :, ::-1].argmax(axis=2)) * mask.any(axis=2)


def find_base(heights):
    """Return the lowest z index at which the breast does not reach a side of the volume, and its footprint there."""
    apex_index, footprint = np.unravel_index(heights.argmax(), heights.shape), None
    for level in range(heights.max(), 0, -1):
        components, _ = ndimage.label(heights >= level)
        component = components == components[apex_index]
        if component[[0, -1]].any() or component[:, [0, -1]].any():
            break
        footprint = component
    return level, footprint


def measure_surface(mask):
    """Return the area of the boundary of `mask` in voxel faces or, in 2D, its length in pixel edges.

    In the mean over all directions, a staircase exceeds the boundary that it samples by 3/2 in 3D, and by 4/π in 2D.
    """
    face_count = sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in range(mask.ndim))
    return face_count / (3 / 2 if mask.ndim == 3 else 4 / np.pi)


def measure_texture(tissue, voxel_mm):
    """Return the shares and the specific surfaces of the gland, in a 2D or 3D map of tissue classes."""
    gland, transitional = tissue == Tissue.GLAND, tissue == Tissue.TRANSITIONAL
    inner_count, non_fat = np.isin(tissue, INNER_CLASSES).sum(), gland | transitional
    component_sizes = np.bincount(ndimage.label(non_fat, np.ones((3,) * tissue.ndim))[0].ravel(), minlength=2)[1:]
    return {
        "Gland, % of inner tissue": 100 * gland.sum() / inner_count,
        "Transitional, %": 100 * transitional.sum() / inner_count,
        "Gland surface per gland volume, 1/mm": measure_surface(gland) / max(gland.sum(), 1) / voxel_mm,
        "The same with transitional": measure_surface(non_fat) / max(non_fat.sum(), 1) / voxel_mm,
        "Largest connected part of both, %": 100 * component_sizes.max() / max(non_fat.sum(), 1),
    }


def measure_breast(anatomy, side):
    """Return the figures of the part of a breast above its base plane, and those of its chest wall."""
    tissue, volume = get_tissue_map(anatomy)
    voxel_mm, voxel_cm3 = float(volume.voxel_mm.mean()), volume.voxel_mm.prod() / 1e3
    outward_sign = 1 if side == "left" else -1
    heights = compute_height_map(tissue != Tissue.BACKGROUND)
    base_index, footprint = find_base(ndimage.median_filter(heights, 3))
    breast = (tissue * footprint[..., None])[:, :, base_index:]
    section = np.argwhere(breast[:, :, round(5 / voxel_mm)])
    widths_mm = (np.ptp(section, axis=0) + 1) * voxel_mm
    lean_mm = (np.argwhere(heights == heights.max()).mean(axis=0) - section.mean(axis=0)) * voxel_mm

    wall_heights = compute_height_map(tissue == Tissue.MUSCLE)
    has_wall = footprint & (wall_heights > 1)
    x, y = ((np.argwhere(has_wall) - section.mean(axis=0)) * voxel_mm).T
    wall_terms = np.column_stack([x**2 / 2, y**2 / 2, x, y, x * y, np.ones_like(x)])
    wall_fit = np.linalg.lstsq(wall_terms, wall_heights[has_wall] * voxel_mm)[0]

    surface_mm2 = measure_surface(breast != Tissue.BACKGROUND) * voxel_mm**2
    is_breast = (tissue[footprint] != Tissue.BACKGROUND) & (tissue[footprint] != Tissue.MUSCLE)
    return {
        "Volume, cm³": np.count_nonzero(breast) * voxel_cm3,
        "The same down to the muscle": is_breast.sum() * voxel_cm3,
        "Height, mm": (heights.max() - base_index) * voxel_mm,
        "Base, left to right, mm": widths_mm[0],
        "Base, head to foot, mm": widths_mm[1],
        "Elongation": widths_mm.max() / widths_mm.min(),
        "Lean off the base's centre, mm": np.hypot(*lean_mm),
        "Its outward part, mm": outward_sign * lean_mm[0],
        **measure_texture(breast, voxel_mm),
        "Skin, mm": np.sum(breast == Tissue.SKIN) * voxel_cm3 * 1e3 / surface_mm2,
        "Wall curvature across, 1/m": -1e3 * wall_fit[0],
        "Wall curvature along, 1/m": -1e3 * wall_fit[1],
        "Wall's outward slope, degrees": -outward_sign * np.degrees(np.arctan(wall_fit[2])),
    }


def measure_tumour(tissue, tumour_mask, voxel_mm):
    """Return the figures of the tumour `tumour_mask` in a 3D map of tissue classes."""
    indices = np.argwhere(tumour_mask)
    window = tuple(slice(max(low - 4, 0), high + 5) for low, high in zip(indices.min(0), indices.max(0), strict=True))
    distances_mm = ndimage.distance_transform_edt(~tumour_mask[window], voxel_mm)
    shell = tissue[window][(distances_mm > 0) & (distances_mm <= 2.01)]
    is_body = tissue != Tissue.BACKGROUND
    surface_indices = np.argwhere(ndimage.maximum_filter(is_body, 3) & ~is_body)
    axis_lengths = np.sqrt(np.linalg.eigvalsh(np.cov(indices.T)) + 1 / 12)
    return {
        "Tumour diameter by volume, mm": voxel_mm * (6 / np.pi * len(indices)) ** (1 / 3),
        "Its longest over its shortest axis": axis_lengths.max() / axis_lengths.min(),
        "Its centre's depth, mm": voxel_mm * np.linalg.norm(surface_indices - indices.mean(axis=0), axis=1).min(),
        "Gland within 2 mm of it, %": 100 * np.mean(shell == Tissue.GLAND),
    }


def measure_native_tumours(anatomy):
    tissue, volume = get_tissue_map(anatomy)
    components, count = ndimage.label(tissue == Tissue.TUMOUR, np.ones((3, 3, 3)))
    masks = [components == label for label in range(1, count + 1)]
    return [measure_tumour(tissue, mask, volume.voxel_mm.mean()) for mask in masks if mask.sum() >= MIN_TUMOUR_VOXELS]


def measure_added_tumours(expanded):
    tissue, volume = get_tissue_map(expanded.anatomy)
    axes_mm = [compute_midpoints(volume.get_boundary_planes(axis)) for axis in range(3)]
    return [
        measure_tumour(tissue, body.geometry.rasterise_mask(*axes_mm), volume.voxel_mm.mean())
        for body in expanded.layout.bodies
        if body.is_inclusion
    ]


def measure_slice(tissue, pixel_mm):
    widths_mm = (np.ptp(np.argwhere(tissue), axis=0) + 1) * pixel_mm
    return {
        "Slice: left to right, mm": widths_mm[0],
        "Slice: head to foot, mm": widths_mm[1],
        "Slice: elongation": widths_mm.max() / widths_mm.min(),
    } | {f"Slice: {name[0].lower()}{name[1:]}": value for name, value in measure_texture(tissue, pixel_mm).items()}


def cut_coronal_section(anatomy):
    """Return the material indices at a third of the breast's height, which is the middle of the synthetic slices'."""
    volume = anatomy.bodies[0].geometry
    return volume.material_indices[:, :, volume.find_voxel_indices(2, anatomy.tumour_bounds[:1, 2] / 3)[0]]


def measure_real_slice(anatomy):
    """Measure the coronal section on the pixels of a default `breast-slice`."""
    (body,) = anatomy.bodies
    tissue = np.append(Tissue.BACKGROUND, body.mixture_table.tissue_classes)[cut_coronal_section(anatomy)]
    return measure_slice(ndimage.zoom(tissue, body.geometry.voxel_mm[0] / PIXEL_MM, order=0), PIXEL_MM)


def measure_synthetic_slice(seed):
    return measure_slice(get_tissue_map(build_anatomy(emsim.BreastSlice(seed=seed)))[0][..., 0], PIXEL_MM)


def build_anatomy(phantom):
    return phantom.build_anatomy(False, MaterialRoles())


def load_real_breasts(exam_count=None):
    """Return the side and the anatomy of both breasts of each exam."""
    exams = sorted((DATA_DIRECTORY / "breast_lisbon").iterdir())[:exam_count]
    return [(side, build_anatomy(emsim.LisbonBreast(path=exam, side=side))) for exam in exams for side in SIDES]


def compute_percentiles(rows):
    """Return the 10th, 50th and 90th percentile of each figure."""
    return {name: np.percentile([row[name] for row in rows], (10, 50, 90)) for name in rows[0]}


def print_comparison(real_rows, synthetic_rows):
    """A figure matches if the synthetic median is within the real 10th to 90th percentile, with half that spread."""
    synthetic_percentiles = compute_percentiles(synthetic_rows)
    for name, real in compute_percentiles(real_rows).items():
        synthetic = synthetic_percentiles[name]
        is_match = real[0] <= synthetic[1] <= real[2] and np.ptp(synthetic) >= np.ptp(real) / 2
        digit_count = 0 if real[2] > 10 else 1 if real[2] > 2.5 else 2
        cells = [" / ".join(f"{value:.{digit_count}f}" for value in values) for values in (real, synthetic)]
        print(f"| {name} | {' | '.join(cells)} | {'yes' if is_match else 'no'} |")


def print_correlations(name, rows):
    """`rows` alternate between the left and the right breast of one patient."""
    volumes, shares = (np.array([row[key] for row in rows]) for key in ("Volume, cm³", "Gland, % of inner tissue"))
    volume_r, share_r = (stats.pearsonr(values[::2], values[1::2]).statistic for values in (volumes, shares))
    rank_r = stats.spearmanr(volumes, shares).statistic
    print(f"{name}: left and right {volume_r:.2f} in volume and {share_r:.2f} in gland; gland and volume {rank_r:.2f}")


def draw_gallery(rows, path):
    """Draw ε′ at 1 GHz in three cross-sections of each breast. `rows` maps a title to a list of anatomies."""
    from matplotlib.figure import Figure

    views, column_count = ("axial", "sagittal", "coronal"), max(map(len, rows.values()))
    figure = Figure((2.1 * column_count, 5.4 * len(rows)), layout="constrained")
    all_axes = figure.subplots(3 * len(rows), column_count, height_ratios=np.repeat([140, 140, 180], len(rows)))
    for row_index, (title, anatomies) in enumerate(rows.items()):
        for column_index, anatomy in enumerate(anatomies):
            volume, table = anatomy.bodies[0].geometry, anatomy.bodies[0].mixture_table
            curves = [emsim.MATERIALS[name].compute_permittivity([1e9])[0].real for name in table.materials]
            permittivities, indices = np.append(np.nan, table.weights @ curves), volume.material_indices
            x, y = (volume.find_voxel_indices(axis, anatomy.landmarks_mm[:1, axis])[0] for axis in range(2))
            for view_index, section in enumerate((indices[:, y], indices[x], cut_coronal_section(anatomy))):
                axes = all_axes[view_index * len(rows) + row_index, column_index]
                width_mm, height_mm = np.multiply(section.shape, volume.voxel_mm[0])
                bottom_mm = -height_mm / 2 if view_index == 2 else 0
                extent = (-width_mm / 2, width_mm / 2, bottom_mm, bottom_mm + height_mm)
                axes.imshow(permittivities[section].T, origin="lower", vmin=0, vmax=60, extent=extent)
                axes.set(xlim=(-90, 90), ylim=(-90, 90) if view_index == 2 else (0, 140), xticks=[], yticks=[])
                if not column_index:
                    axes.set_ylabel(f"{title}, {views[view_index]}")
    figure.savefig(path, dpi=100)


def print_build_times(count):
    for phantom_class, seed_count in ((emsim.SyntheticBreast, count), (emsim.BreastSlice, 20 * count)):
        times_s = []
        for seed in range(2 * FIRST_REPORT_SEED, 2 * FIRST_REPORT_SEED + seed_count):
            start_time_s = time.perf_counter()
            build_anatomy(phantom_class(seed=seed))
            times_s.append(time.perf_counter() - start_time_s)
        print(
            f"{phantom_class.__name__}: median {1e3 * np.median(times_s):.3g} ms, longest {1e3 * max(times_s):.3g} ms"
        )


def compare_cohorts(real_breasts, seeds, gallery_path):
    """Print the figures of `real_breasts` beside those of both breasts of the synthetic patients `seeds`."""
    lesion_recipe = emsim.Recipe(
        solver="fdtd",
        frequencies={"values_ghz": [1]},
        cohort={"kind": "screening", "cancer_prevalence": 1, "benign_prevalence": 1},
        seed=seeds[0],
    )
    rows, tumour_rows, shown_anatomies = [], [], []
    for seed in seeds:
        for side_index, side in enumerate(SIDES):
            scene = lesion_recipe.draw(2 * seed + side_index)[0]
            expanded = expand_scene(scene.replace(phantom=emsim.SyntheticBreast(seed=seed, side=side)))
            rows.append(measure_breast(expanded.anatomy, side))
            tumour_rows += measure_added_tumours(expanded) if side_index else []
            shown_anatomies += [expanded.anatomy] * (not side_index and len(shown_anatomies) < GALLERY_COLUMN_COUNT)
    real_rows = [measure_breast(anatomy, side) for side, anatomy in real_breasts]
    real_anatomies = [anatomy for _, anatomy in real_breasts]
    print("| 10th / 50th / 90th percentile | Lisbon | Synthetic | Match |\n|---|---|---|---|")
    print_comparison(real_rows, rows)
    print_comparison([row for anatomy in real_anatomies for row in measure_native_tumours(anatomy)], tumour_rows)
    slice_seeds = range(seeds[0], seeds[0] + 10 * len(seeds))
    print_comparison(list(map(measure_real_slice, real_anatomies)), list(map(measure_synthetic_slice, slice_seeds)))
    print_correlations("Lisbon", real_rows)
    print_correlations("Synthetic", rows)
    if gallery_path:
        shown_real = real_anatomies[::2][-GALLERY_COLUMN_COUNT:]
        draw_gallery({"Lisbon": shown_real, "synthetic": shown_anatomies}, gallery_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use 4 exams and 10 patients, not 18 and 40")
    parser.add_argument("--gallery", type=Path, help="a picture file for the real and synthetic cross-sections")
    arguments = parser.parse_args()
    report_seeds = range(FIRST_REPORT_SEED, FIRST_REPORT_SEED + (10 if arguments.quick else 40))
    compare_cohorts(load_real_breasts(4 if arguments.quick else None), report_seeds, arguments.gallery)
    print_build_times(len(report_seeds))
