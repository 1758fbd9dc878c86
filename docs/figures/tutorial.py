"""Redraws the pictures of the tutorial and of other pages, by running those pages' own examples.

It needs the reference data, whose directory may be given as the argument.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from PIL import Image

FIGURE_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(FIGURE_DIRECTORY.parents[1]))
from tests.support.page_examples import run_page  # noqa: E402

MAX_WIDTH_PIXELS = 1200
# For each page, the file that its examples write and the picture that is made from it.
PICTURE_NAMES = {
    "tutorial.md": {
        "scene.png": "tutorial-scene.jpg",
        "s-parameters.png": "tutorial-s-parameters.png",
        "sample.png": "tutorial-sample.png",
    },
    "plots.md": {"scene.png": "plots-scene.png", "result.png": "plots-result.jpg"},
    "fields.md": {"field.png": "fields-2d.jpg"},
    "how-to/tune-antenna.md": {
        "scene.png": "tune-antenna-scene.jpg",
        "tuned-history.png": "tune-antenna-history.png",
        "pifa.png": "tune-antenna-result.jpg",
    },
    "how-to/sar-limits.md": {"strip.png": "sar-limits-scene.jpg", "match.png": "sar-limits-match.png"},
}


def save_picture(source_path, picture_name):
    """Reduce the picture's width and, for a PNG, its palette, so that the file is small."""
    with Image.open(source_path) as source:
        picture = source.convert("RGB")
    picture.thumbnail((MAX_WIDTH_PIXELS, picture.height), Image.Resampling.LANCZOS)
    if picture_name.endswith(".png"):
        picture = picture.quantize(method=Image.Quantize.FASTOCTREE)
    picture.save(FIGURE_DIRECTORY / picture_name, optimize=True, quality=85)


if __name__ == "__main__":
    data_directory = Path(sys.argv[1] if sys.argv[1:] else FIGURE_DIRECTORY.parents[2] / "shared/data").resolve()
    for page_name, picture_names in PICTURE_NAMES.items():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            Path("Exam_13").symlink_to(data_directory / "breast_lisbon/Exam_13")
            print(run_page(FIGURE_DIRECTORY.parent / page_name)[0])
            for source_name, picture_name in picture_names.items():
                save_picture(source_name, picture_name)
