"""The kinds of output, and how a file without a mark is recognised as one by its structure.

CSV, JSON and HDF5 files have no mark, and neither has any file that emsim 0.1 wrote.
"""

import json
import re
import struct
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

Recogniser = Callable[[Path], bool]
"""A predicate on a file. It may raise its parser's exceptions if the file has another format."""

_MAX_SEARCH_BYTES = 2**26
_ANATOMY_NAMES = {"tissue", "voxel_mm", "first_center_mm"}, r"permittivity|conductivity_s_m"
_SAMPLE_NAMES = (
    {"s", "sample", "quantity", "conventions", "recipe"},
    r"(labels|parameters|quality|geometry|fields)(/.+)?|s_(clean|twin|empty)|split|group|frequency|[xyz]|field_\w+",
)
_PREDICTION_NAMES = {"sample", "prediction"}, r"[xy]_mm"
_FIGURE_SIZES = {(1320, 572), (1320, 1100), *((572 * n, 528) for n in range(1, 5))}
_FIGURE_SIZES |= {(440 + 385 * n, 165 + 330 * n) for n in range(1, 5)}
"""Width and height in pixels of every figure that emsim 0.1 saved, at 110 dpi."""


@dataclass(frozen=True)
class OutputKind:
    name: str
    """The name in the mark, of at most 18 characters."""
    description: str
    recognisers: Mapping[str, Recogniser] = field(default_factory=dict, compare=False)
    """The recogniser for each file format."""


def _create_text_recogniser(*patterns: bytes) -> Recogniser:
    def has_all_patterns(path: Path) -> bool:
        with path.open("rb") as file:
            content = file.read(_MAX_SEARCH_BYTES)
        return all(re.search(pattern, content) for pattern in patterns)

    return has_all_patterns


def _list_npz_arrays(path: Path) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}


def _list_mat_variables(path: Path) -> set[str]:
    """Return the variable names if SciPy wrote the file. The set is empty for one that MATLAB has saved again."""
    from scipy.io.matlab import MatReadError, whosmat

    with path.open("rb") as file, suppress(MatReadError):
        if file.read(64).startswith(b"MATLAB 5.0 MAT-file Platform: "):
            return {name for name, _, _ in whosmat(file)}
    return set()


def _has_only_arrays(
    list_names: Callable[[Path], set[str]], required_names: set[str], optional_pattern: str, path: Path
) -> bool:
    array_names = list_names(path)
    return array_names >= required_names and all(
        re.fullmatch(optional_pattern, name) for name in array_names - required_names
    )


def _create_array_recognisers(required_names: set[str], optional_pattern: str) -> dict[str, Recogniser]:
    list_functions = {"npz": _list_npz_arrays, "mat": _list_mat_variables}
    return {
        file_format: partial(_has_only_arrays, list_names, required_names, optional_pattern)
        for file_format, list_names in list_functions.items()
    }


def _is_simulation(path: Path) -> bool:
    """A generated dataset's recipe has a `design`, even with one sample, and an imported dataset's is empty."""
    import h5py

    with path.open("rb") as stream, h5py.File(stream) as file:
        recipe = json.loads(file.attrs["recipe"])
        return "format_version" in file.attrs and "solver" in recipe and "design" not in recipe and len(file["s"]) == 1


def _is_figure(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(256)
    has_resolution = b"pHYs" + struct.pack(">II", 4331, 4331) in header  # pixels per metre
    return has_resolution and b"Software\0Matplotlib" in header and struct.unpack(">II", header[16:24]) in _FIGURE_SIZES


_TOUCHSTONE = {"touchstone": _create_text_recogniser(rb"\A! emsim, exp\(\+jwt\), ")}
_PROPERTY_MAPS = dict.fromkeys(
    ("vti", "vtk"),
    _create_text_recogniser(rb"[Vv][Tt][Kk]", rb'tissue[" ]', rb'permittivity[" ]', rb'conductivity_s_m[" ]'),
)
_SAR_MAPS = dict.fromkeys(("vtr", "vtk"), _create_text_recogniser(rb'local_sar_w_kg[" ]', rb'density_kg_m3[" ]'))
_PREDICTION_HEADINGS = rb"\A(sample|sample_0,sample_1),(prediction|prediction_0(,prediction_\d+)*)\r\n"

ANATOMY = OutputKind(
    "anatomy", "an export of a scene's anatomy", _create_array_recognisers(*_ANATOMY_NAMES) | _PROPERTY_MAPS
)
CARD = OutputKind(
    "card",
    "a card",
    {
        "html": _create_text_recogniser(
            rb" data for research, not for diagnosis\. ", b"<h2>Provenance</h2>", b"<th>Digest<td>"
        )
    },
)
CROISSANT = OutputKind(
    "croissant",
    "Croissant metadata",
    {"json": _create_text_recogniser(rb'\A\{\n  "@context": ', rb" GHz, written by emsim ", rb'"@id": "hdf5-file"')},
)
FIGURE = OutputKind("figure", "a figure", {"png": _is_figure})
IMAGES = OutputKind("images", "a file of images")
PREDICTIONS = OutputKind(
    "predictions",
    "a file of predictions",
    _create_array_recognisers(*_PREDICTION_NAMES) | {"csv": _create_text_recogniser(_PREDICTION_HEADINGS)},
)
SAMPLES = OutputKind(
    "samples", "an export of a dataset's samples", _create_array_recognisers(*_SAMPLE_NAMES) | _TOUCHSTONE
)
EXPOSURE = OutputKind(
    "exposure",
    "an exposure assessment",
    _SAR_MAPS
    | {
        "html": _create_text_recogniser(
            rb"\A<!doctype html>", b"<title>Exposure: ", b"<h2>Limits</h2>", b"<h2>Peaks</h2>"
        ),
        "json": _create_text_recogniser(rb'\A\{\n  "verdict": ', rb'\n  "values_are_for": ', rb'\n  "standards": '),
    },
)
SIMULATION = OutputKind("simulation", "the result of one simulation", _TOUCHSTONE | {"h5": _is_simulation})
STUDY = OutputKind(
    "study",
    "a study's report",
    {
        "html": _create_text_recogniser(
            rb"\A<!doctype html>", rb"This is research software, trained on synthetic data, and not"
        ),
        "json": _create_text_recogniser(rb'\A\{"study": "[\w-]+", "size": "\w+", "tables": \['),
    },
)
TUNED_SCENE = OutputKind("tuned-scene", "a tuned scene")
