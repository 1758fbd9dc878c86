"""Writes the datasets in this directory. Run it with emsim 0.1.0 (commit ad1c581) and that release's constraints.txt.

Beside each dataset it stores, as JSON, the SHA-256 of every array as the release's own reader returns it.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import emsim

SLICES = emsim.Recipe(
    solver="mom",
    accuracy="draft",
    frequencies={"values_ghz": [1, 1.5]},
    count=10,
    calibration=["twin"],
    phantom={"kind": "breast-slice", "density_class": {"values": [1, 3]}},
    tumours=[
        {
            "count": {"values": [0, 1, 2]},
            "diameter_mm": {"uniform": [8, 14]},
            "material": {"choice": ["tumour", "tumour-low"]},
        }
    ],
    probes={"count": 4, "radius_mm": 100},
    measurement={"noise_db": -70},
)
BALL_SETTINGS = {
    "accuracy": "draft",
    "array.count": 2,
    "frequencies.count": 5,
    "calibration": ["twin", "empty"],
    "labels.shape": [24, 24, 24],
}


def hash_arrays(dataset):
    """The shape, type and SHA-256 of each array whose first axis is the sample."""
    hashes = {}
    for name in dataset.names:
        values = dataset[name][:]
        content = json.dumps(values.tolist()).encode() if values.dtype == object else values.tobytes()
        hashes[name] = f"{values.shape} {values.dtype} {hashlib.sha256(content).hexdigest()}"
    return hashes


def write_scans(directory):
    directory.mkdir()
    rows = ["file,patient,class,age"]
    for index in range(8):
        lines = [f"{ghz} {0.1 * index:.1f} -0.{ghz} 0.05 0.0{index} 0.05 0.0{index} 0.3 0.{ghz}" for ghz in (1, 2, 3)]
        (directory / f"scan{index}.s2p").write_text("\n".join(["# GHz S RI R 50", *lines]) + "\n")
        rows.append(f"scan{index}.s2p,p{index // 2},{('healthy', 'tumour')[index % 2]},{40 + index // 2}")
    (directory / "labels.csv").write_text("\n".join(rows) + "\n")


def write_datasets(work_directory):
    write_scans(work_directory / "scans")
    datasets = {
        "slices": emsim.generate(SLICES, work_directory / "slices", workers=1),
        "ball": emsim.generate("ball-3d", work_directory / "ball", settings=BALL_SETTINGS, workers=1),
        "imported": emsim.import_measurements(work_directory / "scans", work_directory / "imported"),
    }
    for name, dataset in datasets.items():
        with dataset:
            shutil.copyfile(dataset.path, Path(__file__).with_name(f"{name}.h5"))
            Path(__file__).with_name(f"{name}.json").write_text(json.dumps(hash_arrays(dataset), indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="emsim-") as temporary_directory:
        write_datasets(Path(temporary_directory))
