"""Localisation errors of radar: on the 55 measured tumours of BRIGID, and on simulated tumours anywhere in a body.

    python -m benchmarks.radar [--quick] [brigid] [2d] [3d]

The method was developed on `DEVELOPMENT_PHANTOMS` and on the simulation seeds below 1000. B10E joined B0 and B15E
after a first version had failed on it. The held-out phantoms' medians were also seen for that version.

Each phantom's antenna positions are turned by a random rotation in space, so that no method can profit from the
tumours' common position in the files' coordinates. No rotation changes their similar heights within the cup, so the
errors across and along its axis are printed separately.
"""

import argparse
import csv
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import emsim
from emsim.formats import merit

DEVELOPMENT_PHANTOMS = ("B0", "B15E", "B10E")
PUBLISHED_PERMITTIVITIES = {"B0": 8.75, "B15E": 10.25, "B10E": 8.5, "B20E": 11.75, "B30E": 12.5}
"""For beamforming, from github.com/staisooo/BRIQS-Framework. Only the plain delay-and-sum is given them."""
METHODS = ("matched-filter", "das", "dmas", "least-squares")
PLAIN_DAS = "das, published permittivity"
REPORT_SEED = 1000
LIQUID = {
    "background": "liquid",
    "materials": {"liquid": {"permittivity": 10, "conductivity_s_m": 0.1, "tissue": False}},
}
COMMON_KEYS = {"accuracy": "draft", "seed": REPORT_SEED, "tumours": [{"diameter_mm": {"uniform": [6, 14]}}]}
SLICE_KEYS = COMMON_KEYS | {"solver": "mom", "calibration": ["twin"], "probes": {"count": 16, "radius_mm": 90}}
RECIPES_2D = {
    "slices of density 1-2 in liquid": SLICE_KEYS
    | LIQUID
    | {
        "frequencies": {"start_ghz": 1, "stop_ghz": 3, "count": 11},
        "phantom": {"kind": "breast-slice", "density_class": {"values": [1, 2]}},
    },
    "slices of density 3-4 in liquid": SLICE_KEYS
    | LIQUID
    | {
        "frequencies": {"start_ghz": 1, "stop_ghz": 3, "count": 11},
        "phantom": {"kind": "breast-slice", "density_class": {"values": [3, 4]}},
    },
    "fat with skin in air": SLICE_KEYS
    | {
        "frequencies": {"start_ghz": 1, "stop_ghz": 4, "count": 16},
        "objects": [
            {"shape": "circle", "material": material, "center_mm": [-4, 2], "radius_mm": radius_mm}
            for material, radius_mm in (("skin", 50), ("fat-median", 48.5))
        ],
    },
}
RECIPES_3D = {
    "a ball of fat in liquid, 12 dipoles": COMMON_KEYS
    | LIQUID
    | {
        "solver": "fdtd",
        "calibration": ["twin", "empty"],
        "frequencies": {"start_ghz": 1, "stop_ghz": 3, "count": 21},
        "labels": {"size_mm": [72, 72, 72], "shape": [36, 36, 36]},
        "objects": [{"shape": "sphere", "material": "fat-median", "center_mm": [0, 0, 0], "radius_mm": 32}],
        "array": {
            "kind": "hemisphere",
            "count": 12,
            "angle_deg": 150,
            "radius_mm": 44,
            "antenna": {"kind": "dipole", "length_mm": 22},
        },
    }
}


def import_rotated_phantom(source, phantom, rotation, directory):
    """Return the phantom's scans with a tumour in the frame of the ground truth, and their true centres in m."""
    scan_directory = directory / "scans"
    scan_directory.mkdir(parents=True)
    for path in [*source.glob(f"{phantom}_*"), *(source / name for name in merit.METADATA_FILE_NAMES)]:
        shutil.copyfile(path, scan_directory / path.name)
    positions_m = np.loadtxt(source / merit.ANTENNAS_FILE_NAME, delimiter=",")
    np.savetxt(scan_directory / merit.ANTENNAS_FILE_NAME, rotation.apply(positions_m), "%.4f", ",")
    dataset = emsim.import_measurements(scan_directory, directory / "dataset")
    with (source / "ground_truth.csv").open() as file:
        tumours = [row for row in csv.DictReader(file) if row["phantom"] == phantom]
    file_names = dataset.parameters["file"][:].tolist()
    rows = [file_names.index(f"{phantom}_P{tumour['plug']}_p036.csv") for tumour in tumours]
    centres_m = np.array([[float(tumour[f"{axis}_mm"]) for axis in "xyz"] for tumour in tumours]) / 1000
    return dataset[rows], rotation.apply(centres_m)


def print_errors(title, offsets_by_method):
    print(title)
    for method, offsets_mm in offsets_by_method.items():
        errors_mm, lateral_mm = np.linalg.norm(offsets_mm, axis=1), np.linalg.norm(offsets_mm[:, :2], axis=1)
        print(
            f"  {method:28} median {np.median(errors_mm):4.1f} mm, {np.count_nonzero(errors_mm < 10):2} of "
            f"{len(errors_mm)} under 10 mm; across the axis {np.median(lateral_mm):4.1f} mm, "
            f"along it {np.median(np.abs(offsets_mm[:, 2])):4.1f} mm",
            flush=True,
        )


def report_brigid(directory, methods):
    source = Path(os.environ.get("EMSIM_REFERENCE_DATA", "../shared/data"), "brigid")
    rotations, offsets_mm = Rotation.random(len(PUBLISHED_PERMITTIVITIES), rng=REPORT_SEED), {}
    for (phantom, permittivity), rotation in zip(PUBLISHED_PERMITTIVITIES.items(), rotations, strict=True):
        dataset, centres_m = import_rotated_phantom(source, phantom, rotation, directory / phantom)
        options_by_name = {method: {"method": method} for method in methods}
        options_by_name[PLAIN_DAS] = {"method": "das", "background_permittivity": permittivity}
        images = {name: emsim.image(dataset, **options) for name, options in options_by_name.items()}
        offsets_mm[phantom] = {
            name: 1000 * rotation.inv().apply(arrays["peak_position_m"] - centres_m) for name, arrays in images.items()
        }
        role = "development" if phantom in DEVELOPMENT_PHANTOMS else "held out"
        estimate = np.median(images[METHODS[0]]["medium_permittivity"])
        print_errors(f"{phantom} ({role}): permittivity {estimate:.1f}, published {permittivity}", offsets_mm[phantom])
    held_out_phantoms = [phantom for phantom in offsets_mm if phantom not in DEVELOPMENT_PHANTOMS]
    for title, phantoms in (
        ("Development", DEVELOPMENT_PHANTOMS),
        ("Held out", held_out_phantoms),
        ("All", offsets_mm),
    ):
        print_errors(title, {name: np.vstack([offsets_mm[phantom][name] for phantom in phantoms]) for name in images})


def report_simulations(recipes, sample_count, directory, methods):
    for index, (title, keys) in enumerate(recipes.items()):
        print(f"{title}, minus the twin")
        with emsim.generate(emsim.Recipe(**keys, count=sample_count), directory / str(index), workers=1) as dataset:
            for method in methods:
                start_s = time.process_time()
                images = emsim.image(dataset, method=method)
                errors_mm, cost_s = (
                    1000 * images["localisation_error_m"],
                    (time.process_time() - start_s) / len(dataset),
                )
                print(
                    f"  {method:28} median {np.median(errors_mm):4.1f} mm, worst {errors_mm.max():4.1f} mm, "
                    f"SCR {np.nanmedian(images['scr_db']):4.1f} dB; {cost_s:.2f} CPU-s a sample",
                    flush=True,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=["brigid", "2d", "3d"])
    parser.add_argument("--quick", action="store_true", help="Only the default method, on fewer samples and not in 3D.")
    arguments = parser.parse_args()
    parts = arguments.parts or ["brigid", "2d", *([] if arguments.quick else ["3d"])]
    methods = METHODS[:1] if arguments.quick else METHODS
    with tempfile.TemporaryDirectory() as directory:
        if "brigid" in parts:
            report_brigid(Path(directory, "brigid"), methods)
        if "2d" in parts:
            report_simulations(RECIPES_2D, 10 if arguments.quick else 30, Path(directory, "2d"), methods)
        if "3d" in parts:
            report_simulations(RECIPES_3D, 8, Path(directory, "3d"), methods)


if __name__ == "__main__":
    main()
