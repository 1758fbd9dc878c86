"""Quantitative inversion with the default settings. It needs the reference data in EMSIM_REFERENCE_DATA.

    fresnel   the permittivities of Institut Fresnel's measured targets
    slices    the error on every Wisconsin slice at 30 dB, and beside eispy2d the time and the error on some of them
    lisbon    a 3D inversion of a Lisbon breast

Simulated data comes from a finer mesh than the inversion uses, with noise. EISPY2D_PYTHON names an interpreter that has
eispy2d. Pictures and datasets are kept in --directory, and a dataset that is already there is not solved again.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
from peers import run_command
from scipy import ndimage
from scipy.interpolate import RegularGridInterpolator
from scipy.io import loadmat

import emsim
from emsim.core.constants import EPSILON_0, GHZ, MM
from emsim.datasets.recipes.measurement import Measurement
from emsim.materials.tissues import Tissue
from emsim.workflows.image import image
from emsim.workflows.import_measurements import import_measurements

DATA_DIRECTORY = Path(os.environ.get("EMSIM_REFERENCE_DATA", "../shared/data")).resolve()
EISPY2D_PYTHON = Path(os.environ.get("EISPY2D_PYTHON", Path(__file__).parents[1] / ".peers-eispy2d/bin/python"))
FRESNEL_TARGETS = {  # the centre in mm of a disc inside the rod, and of one inside the foam
    "dielTM_dec8f.txt": {"rod": (0, 27)},
    "FoamDielIntTM.exp": {"rod": (-5, 0), "foam": (24, 0)},
    "FoamDielExtTM.exp": {"rod": (-55.5, 0), "foam": (0, 0)},
}
DEVELOPMENT_SLICES = ("1_1_2", "2_1_4", "2_3_2", "3_2_4", "3_3_2", "3_3_4", "4_1_2", "4_1_4")
PEER_SLICES = ("3_1_4", "1_2_4", "2_2_4", "3_2_2")
PEER_ITERATION_COUNT = 100
SLICE_BACKGROUND, SLICE_RING_MM, SLICE_PIXEL_COUNT = 10, 120, 40


def generate_once(recipe, directory):
    if (directory / "dataset.h5").exists():
        return emsim.open_dataset(directory)
    return emsim.generate(recipe, directory, workers=1)


def run_fresnel(directory, is_quick):
    print("Fresnel: the mean and the range of the permittivity within 10 mm of a point of each material")
    for name, centers_mm in FRESNEL_TARGETS.items():
        if not (path := directory / name).exists():
            import_measurements(DATA_DIRECTORY / "fresnel" / name, path)
        start_seconds = time.process_time()
        images = image(path, picture=directory / f"{name}.png", workers=1)
        text = f"residual {images['relative_residual'][0]:.3f}, {time.process_time() - start_seconds:.1f} s"
        for material, (x_mm, y_mm) in centers_mm.items():
            values = images["permittivity"][0][np.hypot(images["x"][:, None] / MM - x_mm, images["y"] / MM - y_mm) < 10]
            text += f"; {material} {values.mean():.2f} ({values.min():.2f}-{values.max():.2f})"
        print(f"  {name}: {text}", flush=True)


def combine_maps(permittivity, conductivity_s_m):
    return permittivity - 1j * conductivity_s_m / (2 * np.pi * GHZ * EPSILON_0)


def average_on_pixels(axes_mm, values, width_mm, method):
    """Return the mean of a slice's complex permittivity in each pixel of the grid on which errors are measured."""
    interpolate = RegularGridInterpolator(axes_mm, values, method, bounds_error=False, fill_value=SLICE_BACKGROUND)
    axis_mm = ((np.arange(6 * SLICE_PIXEL_COUNT) + 0.5) / (6 * SLICE_PIXEL_COUNT) - 0.5) * width_mm
    samples = interpolate(tuple(np.meshgrid(axis_mm, axis_mm, indexing="ij")))
    return samples.reshape(SLICE_PIXEL_COUNT, 6, SLICE_PIXEL_COUNT, 6).mean(axis=(1, 3))


def run_peer(s, width_mm, directory):
    """Return the complex permittivity from eispy2d's subspace-based optimisation, its best method, and its time."""
    paths = [str(directory / f"eispy2d-{name}.npz") for name in ("problem", "result")]
    geometry = {"radius_m": SLICE_RING_MM * MM, "width_m": width_mm * MM, "count": SLICE_PIXEL_COUNT}
    np.savez(paths[0], s=s, frequency_hz=GHZ, background=SLICE_BACKGROUND, **geometry)
    script = Path(__file__).with_name("eispy2d_inversion.py")
    run_command([str(EISPY2D_PYTHON), str(script), *paths, str(PEER_ITERATION_COUNT)], threads=1)
    result = np.load(paths[1])
    return combine_maps(result["permittivity"], result["conductivity_s_m"]), float(result["seconds"])


def compare_slice(name, directory, with_peer):
    """Print the errors and the times, and return emsim's error."""
    path = DATA_DIRECTORY / f"wisconsin_slices/class_{name}.mat"
    arrays = loadmat(path)
    voxel_mm = [arrays[key].item() / MM for key in ("dx", "dy")]
    maps = {"permittivity": "epsilon_r", "conductivity_s_m": "sigma", "voxel_mm": voxel_mm}
    scene = {
        "solver": "mom",
        "frequencies": {"values_ghz": [1]},
        "background": "liquid",
        "materials": {"liquid": {"permittivity": SLICE_BACKGROUND}},
        "probes": {"count": 30, "radius_mm": SLICE_RING_MM},
        "objects": [{"shape": "voxels", "path": str(path), **maps}],
        "mesh": {"cell_mm": 1.5},
    }
    result, count = emsim.simulate(emsim.load_scene(scene)), len(arrays["sigma"])
    result.s[...] = Measurement(snr_db=30).apply_drift_and_noise(result.s[None], seed=0, index=0)[0]
    width_mm, axes_mm = count * max(voxel_mm), [(np.arange(count) - (count - 1) / 2) * size for size in voxel_mm]
    expected = average_on_pixels(axes_mm, combine_maps(arrays["epsilon_r"], arrays["sigma"]), width_mm, "nearest")

    def compute_error(values):
        return np.linalg.norm(values - expected) / np.linalg.norm(expected)

    start_seconds = time.process_time()
    images = image(result, workers=1)
    seconds = time.process_time() - start_seconds
    values = combine_maps(images["permittivity"][0], images["conductivity_s_m"][0])
    error = compute_error(average_on_pixels([images["x"] / MM, images["y"] / MM], values, width_mm, "linear"))
    text = f"background {compute_error(SLICE_BACKGROUND):.3f}, emsim {error:.3f} in {seconds:.2f} s"
    if with_peer:
        peer_values, peer_seconds = run_peer(result.s[0], width_mm, directory)
        text += (
            f", eispy2d {compute_error(peer_values):.3f} in {peer_seconds:.1f} s: {peer_seconds / seconds:.0f} times"
        )
    print(f"  {name}: {text}", flush=True)
    return error


def run_slices(directory, is_quick):
    print("Wisconsin slices: the relative error of the complex permittivity, and the CPU time. The first is a warm-up")
    if not (has_peer := EISPY2D_PYTHON.exists()):
        print("  eispy2d is left out, because EISPY2D_PYTHON names no interpreter")
    compare_slice(DEVELOPMENT_SLICES[0], directory, False)
    names = [path.stem.removeprefix("class_") for path in sorted(DATA_DIRECTORY.glob("wisconsin_slices/*.mat"))]
    names = PEER_SLICES[:1] if is_quick else [name for name in names if name not in DEVELOPMENT_SLICES]
    errors = [compare_slice(name, directory, has_peer and name in PEER_SLICES) for name in names]
    print(f"  median {np.median(errors):.3f}, from {min(errors):.3f} to {max(errors):.3f}")


def build_lisbon_recipe(exam_directory):
    """Two rings of ten dipoles in a coupling liquid. The data has 2.5 mm cells, and the inversion 4 mm cells."""
    angles_rad = [(np.arange(10) + offset) * np.pi / 5 for offset in (0, 0.5)]
    centers_mm = [
        (4 * round(17 * np.cos(angle)), 4 * round(17 * np.sin(angle)), z_mm)
        for z_mm, ring in zip((0, 28), angles_rad, strict=True)
        for angle in ring
    ]
    dipole = {"kind": "dipole", "length_mm": 28, "radius_mm": 0.4, "gap_mm": 4}
    return {
        "solver": "fdtd",
        "background": "liquid",
        "materials": {"liquid": {"permittivity": 15, "conductivity_s_m": 0.3, "tissue": False}},
        "frequencies": {"start_ghz": 0.75, "stop_ghz": 1.5, "count": 4},
        "phantom": {"kind": "lisbon-breast", "path": str(exam_directory), "side": "left"},
        "antennas": [{"design": dipole, "center_mm": center, "rotation_deg": (90, 0, 0)} for center in centers_mm],
        "mesh": {"cell_mm": 2.5},
        "shortcuts": False,
        "calibration": ["empty"],
        "measurement": {"noise_db": -100},
        "labels": {"size_mm": [128] * 3, "shape": [64] * 3, "property_maps_ghz": [1.125]},
        "count": 1,
    }


def run_lisbon(directory, is_quick):
    dataset = generate_once(build_lisbon_recipe(DATA_DIRECTORY / "breast_lisbon/Exam_13"), directory / "lisbon")
    start_seconds, start_cpu_seconds = time.perf_counter(), time.process_time()
    images = image(dataset, directory / "lisbon.npz", method="gauss-newton")
    seconds, cpu_seconds = time.perf_counter() - start_seconds, time.process_time() - start_cpu_seconds
    print(f"Lisbon: {images['description']}")
    print(f"  {seconds:.0f} s, {cpu_seconds:.0f} CPU-seconds, residual {images['relative_residual'][0]:.3f}")
    score_lisbon(dataset, images, directory)


def score_lisbon(dataset, images, directory):
    """Compare the image with the tissue under the skin, above the lower end of the antennas."""
    from matplotlib.figure import Figure

    axes_m = [dataset.file[axis][:] for axis in "xyz"]
    points_m = np.stack(np.meshgrid(*axes_m, indexing="ij"), axis=-1)
    image_axes_m = [images[axis] for axis in "xyz"]
    actual = RegularGridInterpolator(image_axes_m, images["permittivity"][0], bounds_error=False)(points_m)
    tissue, expected = dataset.labels["tissue"][0], dataset.labels["permittivity"][0][0]
    is_scored = np.isin(tissue, (Tissue.FAT, Tissue.TRANSITIONAL, Tissue.GLAND)) & (points_m[..., 2] > -14 * MM)
    is_gland = is_scored & (tissue == Tissue.GLAND)
    is_predicted = is_scored & (actual > np.quantile(actual[is_scored], 1 - is_gland.sum() / is_scored.sum()))
    distance_mm = np.linalg.norm(points_m[is_predicted].mean(axis=0) - points_m[is_gland].mean(axis=0)) / MM
    overlap = (is_predicted & is_gland).sum() / is_gland.sum()
    print(f"  gland is {is_gland.sum() / is_scored.sum():.0%} of the tissue. The same share of highest permittivity")
    print(f"  overlaps it by {overlap:.0%}, with centroids {distance_mm:.1f} mm apart")
    for name, mask in (("gland", is_gland), ("fat", is_scored & (tissue == Tissue.FAT))):
        print(f"  mean permittivity in {name}: {actual[mask].mean():.1f}, true {expected[mask].mean():.1f}")
    blurred = ndimage.gaussian_filter(expected, 2)
    print(
        f"  correlation with the truth blurred by 4 mm: {np.corrcoef(actual[is_scored], blurred[is_scored])[0, 1]:.2f}"
    )
    figure, center = Figure((12, 7), layout="constrained"), np.argwhere(is_gland).mean(axis=0).round().astype(int)
    for plots, title, values in zip(figure.subplots(2, 3), ("True", "Image"), (expected, actual), strict=True):
        for axis, plot in enumerate(plots):
            plane_mm = [axis_m / MM for axis_m in np.delete(axes_m, axis, 0)]
            mesh = plot.pcolormesh(*plane_mm, values.take(center[axis], axis).T, vmin=0, vmax=55)
            plot.set(title=f"{title}, {'xyz'[axis]} = {axes_m[axis][center[axis]] / MM:.0f} mm", aspect=1)
    figure.colorbar(mesh, ax=figure.axes, label="Relative permittivity")
    figure.savefig(directory / "lisbon.png", dpi=80)


if __name__ == "__main__":
    jobs = {"fresnel": run_fresnel, "slices": run_slices, "lisbon": run_lisbon}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", choices=jobs)
    parser.add_argument("--quick", action="store_true", help="invert one slice, and leave out the 3D job")
    parser.add_argument("--directory", type=Path, default=Path("runs/inversion"))
    arguments = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(f"There is no reference data at {DATA_DIRECTORY}; set EMSIM_REFERENCE_DATA.")
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for job in arguments.jobs or list(jobs)[: 2 if arguments.quick else None]:
        jobs[job](arguments.directory, arguments.quick)
