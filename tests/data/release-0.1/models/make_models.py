"""Write models.tar.xz: a dataset, saved models of every kind, and their predictions, all by emsim 0.1.

Run it with the Python of an emsim 0.1 installation (commit ad1c581 with its constraints.txt: scikit-learn 1.9.1,
skops 0.16.0, XGBoost 3.2.0 and torch 2.13.0). The archive holds the files exactly as that release wrote them.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import sklearn

import emsim
from emsim.learn import fitting, training
from emsim.learn.classifiers import CLASSIFIERS

RECIPE = """
solver = "mom"
accuracy = "draft"
count = 72
background = "liquid"
materials.liquid.permittivity = 6
frequencies.values_ghz = [1, 1.2, 1.4, 1.6]
probes = { count = 4, radius_mm = 50 }
labels = { size_mm = [64, 64], shape = [16, 16] }
measurement.snr_db = 15
split = { train = 0.5, validation = 0.15, test = 0.35 }

[[objects]]
shape = "circle"
center_mm = [0, 0]
radius_mm = { uniform = [28, 30] }
material = { choice = ["fat-low", "fat-median", "fat-high"] }

[[tumours]]
present = { values = [false, true] }
diameter_mm = { uniform = [8, 12] }
center_mm = [{ uniform = [-12, 12] }, { uniform = [-12, 12] }]
"""
# At their default widths, these three networks would take 30 MB.
NETWORK_OPTIONS = {"unet": {"width": 2}, "modal-net": {"width": 8, "depth": 1}, "comparator": {"width": 12}}
THREE_CLASSES = {"target": "objects.0.material", "features": "statistics"}
MODELS = {
    **{name: (name, {}) for name in CLASSIFIERS},
    **{f"{name}-three-classes": (name, THREE_CLASSES) for name in CLASSIFIERS},
    **{f"lda-{features}": ("lda", {"features": features}) for features in ("fourier", "waveform")},
    **{name: (name, {"epochs": 3}) for name in ("unet", "modal-net", "abfs", "se", "cbam", "transformer")},
    **{name: (name, {"epochs": 10, "features": "statistics"}) for name in ("dnn", "lstm")},
    "cnn": ("cnn", {"epochs": 10, **THREE_CLASSES}),
    "comparator": ("comparator", {"epochs": 3}),
}


def create_network(name, _options, *arguments):
    return fitting.Network(name, NETWORK_OPTIONS.get(name), *arguments)


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(directory):
    (directory / "recipe.toml").write_text(RECIPE)
    dataset = emsim.generate(directory / "recipe.toml", directory / "generated", workers=1)
    contents = directory / "contents"
    contents.mkdir()
    shutil.copy(dataset.path, contents / "dataset.h5")
    fitting._HAS_BFLOAT16 = False  # so that maps do not depend on the CPU
    training.Network = create_network
    predictions = {}
    for directory_name, (model_name, options) in MODELS.items():
        training.train(model_name, dataset, contents / directory_name, **options)
        predictions[directory_name] = emsim.learn.load_model(contents / directory_name).predict(dataset)
        if directory_name != "lstm":  # one checkpoint is enough to test resuming
            shutil.rmtree(contents / directory_name / "checkpoints", ignore_errors=True)
    np.savez(contents / "predictions.npz", **predictions)
    with tarfile.open(Path(__file__).with_name("models.tar.xz"), "w:xz") as archive:
        for path in sorted(contents.iterdir()):
            archive.add(path, path.name, filter=clear_owner)


if __name__ == "__main__":
    assert sklearn.__version__ == "1.9.1"
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_archive(Path(temporary_directory))
