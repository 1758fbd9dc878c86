"""The University of Manitoba Breast Microwave Imaging Dataset (UM-BMID): its raw text scans and its MATLAB sets.

The file names, the angles and the radius correction are those of github.com/UManitoba-BMS/UM-BMID. Generation 3 follows
github.com/TysonReimer/ORR-Algorithm.
"""

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from emsim.core.constants import GHZ, Complexes, Floats
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.formats.array_files import read_array, require_array_size
from emsim.formats.text_files import read_text, require_file_size

VIEW_COUNT, RAW_FREQUENCY_COUNT = 72, 1001
PICKLE_SUFFIXES = (".pickle", ".pkl")
_STEP_DEG, _RECEIVER_OFFSET_DEG = -5, 60
_MAX_FILE_BYTES = 2**26
_SET_NAME = re.compile(r"(?:fd_data|idft_data|iczt_data|md_list|metadata(?:_df)?)(_.*|)")


class Generation(NamedTuple):
    stop_ghz: float
    start_deg: float
    radius_scale: float
    radius_offset_m: float

    def get_frequencies_hz(self, count: int) -> Floats:
        return np.linspace(1, self.stop_ghz, count) * GHZ

    def compute_positions_m(self, radius_m: float, height_m: float, port_count: int) -> Floats:
        """Return (view, port, axis), for the recorded `radius_m`. The delay within the horn becomes extra radius."""
        angles_deg = (
            self.start_deg + _STEP_DEG * np.arange(VIEW_COUNT)[:, None] + _RECEIVER_OFFSET_DEG * np.arange(port_count)
        )
        points_m = (self.radius_scale * radius_m + self.radius_offset_m) * np.exp(1j * np.radians(angles_deg))
        return np.stack([points_m.real, points_m.imag, np.full(points_m.shape, height_m)], axis=-1)


GENERATIONS = {
    1: Generation(8, -102.5, 0.97, 0.148 - 0.97 * 0.106),
    2: Generation(8, -130, 0.97, 0.148 - 0.97 * 0.106),
    3: Generation(9, -141, 1, 0.03618 + 0.0449),
}


def find_generation(path: Path) -> int | None:
    """Return the generation that the file's name states, or else the nearest of its directories."""
    for part in reversed(path.parts):
        if match := re.search(r"(?<![a-z])gen[-_ ]?(one|two|three|[123])(?![a-z0-9])", part.lower()):
            return int(match[1]) if match[1].isdigit() else ("one", "two", "three").index(match[1]) + 1
    return None


def is_transmission_file(path: Path) -> bool:
    return bool(re.search(r"(?<![a-z0-9])(s21|multi)(?![a-z0-9])", path.stem.lower()))


def is_set_file(path: Path) -> bool:
    """Return whether `path` has the name of a clean set, or of its metadata."""
    return path.suffix.lower() in (".mat", *PICKLE_SUFFIXES) and bool(_SET_NAME.fullmatch(path.stem.lower()))


def get_set_file_names(path: Path) -> tuple[str, str]:
    """Return the names of the MATLAB files of the spectra and of the metadata, for any file of the same set."""
    match = _SET_NAME.fullmatch(path.stem.lower())
    assert match
    if generation := re.fullmatch(r"(_gen_[a-z0-9]+)(_s[12]1)?", match[1]):
        return f"fd_data{generation[1]}{generation[2] or '_s11'}.mat", f"metadata{generation[1]}.mat"
    return f"fd_data{match[1]}.mat", f"md_list{match[1]}.mat"


def create_pickle_error(path: Path) -> InputError:
    remedy = f"Import the MATLAB file {path.stem}.mat in its place."
    if is_set_file(path):
        remedy = "Import the same set's {}, with {} beside it.".format(*get_set_file_names(path))
    return InputError(str(path), "is a pickle, which emsim does not read because it can run code", remedy)


def is_raw_scan(path: Path) -> bool:
    """Return whether `path` is a text file with a raw scan's name, or with as many numbers in its first row."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    if re.match(r"(mono|multi|s11|s21)_expt", path.name.lower()):
        return True
    with path.open("rb") as file:
        lines = file.read(2**17).replace(b"\0", b"").strip().splitlines()
    cells = _normalise_separators(lines[0].decode("ascii", "ignore")).split() if lines else []
    return len(cells) in (2 * VIEW_COUNT, RAW_FREQUENCY_COUNT) and all(re.fullmatch(r"[-+.\dEe]+", c) for c in cells)


def _normalise_separators(text: str) -> str:
    """A comma is a decimal mark if the text has no point."""
    return text.replace(",", " " if "." in text else ".").replace(";", " ").replace('"', " ")


def read_raw_scan(path: Path) -> Complexes:
    """Return S as (view, frequency), in clockwise order."""
    with translate_read_errors(path, "a raw UM-BMID scan"):
        require_file_size(path, _MAX_FILE_BYTES, 16, "Check that it is one scan.")
        text = _normalise_separators(read_text(path))
        table = np.loadtxt(io.StringIO(text), ndmin=2) if text.strip() else np.empty((0, 0))
    table = table.T if table.shape[0] == RAW_FREQUENCY_COUNT else table
    if table.shape != (2 * VIEW_COUNT, RAW_FREQUENCY_COUNT) or not np.all(np.abs(table) < 1e30):
        cause = f"is not a table of {RAW_FREQUENCY_COUNT} × {2 * VIEW_COUNT} finite numbers: its shape is {table.shape}"
        raise InputError(str(path), cause, "Download it again.")
    s = table[::2] + 1j * table[1::2]
    return s[::-1] if re.search(r"(?<![a-z])foc(?![a-z])", path.name.lower()) else s


def read_clean_scans(path: Path) -> Complexes:
    """Return S as (scan, view, frequency)."""
    s = read_array(path, None, working_bytes=8)
    s = s[None] if s.ndim == 2 else s
    if s.ndim != 3 or s.shape[2] != VIEW_COUNT or s.shape[1] < 2 or not len(s) or s.dtype.kind != "c":
        cause = f"holds {s.dtype} of shape {s.shape}, and not complex scans × frequencies × {VIEW_COUNT} positions"
        raise InputError(str(path), cause, "Import a file fd_data_*.mat as it was published.")
    return s.swapaxes(1, 2)


def read_clean_metadata(path: Path) -> list[dict[str, str]]:
    """Return the fields of each scan as text. A missing value is empty."""
    from scipy.io import loadmat, matlab, whosmat

    with translate_read_errors(path, "UM-BMID's metadata"), path.open("rb") as file:
        require_file_size(path, _MAX_FILE_BYTES, 64, "Check that it is the metadata.")
        try:
            for _, shape, _ in whosmat(file):
                require_array_size(path, shape, 8192)
            variables = [value for name, value in loadmat(file, simplify_cells=True).items() if name[:2] != "__"]
        except NotImplementedError as error:
            raise InputError(str(path), "is a MATLAB v7.3 file", "Save it with the option -v7.") from error
        except (matlab.MatReadError, IndexError, TypeError) as error:
            raise ValueError(str(error)) from error
    records = [record for variable in variables for record in (variable if np.ndim(variable) else [variable])]
    if len(variables) != 1 or not all(isinstance(record, dict) for record in records):
        raise InputError(str(path), "is not one list of structs", "Use the file md_list_*.mat as it was published.")
    return [{name: _format_value(value) for name, value in record.items()} for record in records]


def _format_value(value: object) -> str:
    text = " ".join(map(str, np.ravel(np.asarray(value)))).strip()
    return "" if text == "nan" else text if isinstance(value, str) else text.removesuffix(".0")
