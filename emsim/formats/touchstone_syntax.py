"""Validation of a Touchstone file's structure, and the subset of the format that scikit-rf parses correctly.

scikit-rf counts neither frequencies nor the values of each, and mishandles triangular two-port matrices, mixed-mode
data and version 1's normalised Y, H and G. So it is given every file as single-ended S, and the caller converts.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from emsim.core.constants import Integers
from emsim.core.errors import InputError

_OPTION_PATTERNS = {"unit": "[kmg]?hz", "parameter": "[syzgh]", "format": "ri|ma|db", "reference": r"r\b.*"}
_DEFAULT_OPTIONS = {"unit": "ghz", "parameter": "s", "format": "ma", "reference": "r 50"}
_OPTION_REMEDY = "Write it as '# GHz S RI R 50'."
_KEYWORD_PATTERN = re.compile(r"^[ \t]*\[([^\]\n]*)\]", re.MULTILINE)
_COMMENT_PATTERN = re.compile("!.*")
_NON_DATA_PATTERN = re.compile("[!#].*")  # option lines after the first are ignored
_PORT_IMPEDANCE_PATTERN = re.compile("! port impedance", re.IGNORECASE)
_NOISE_VALUE_COUNT = 5


@dataclass(frozen=True)
class TouchstoneSource:
    text: str
    """The standardised file content for scikit-rf."""
    parameter: str
    """The parameter type of its matrices: s, y, z, g or h."""
    is_normalised: bool
    frequency_count: int
    mixed_mode_order: list[str]


def standardise_touchstone(path: Path, text: str) -> TouchstoneSource:
    """Validate and rewrite `text`. Titles and decimal commas are accepted, and the options may be in any order."""
    if not (option_line := re.search(r"^[ \t]*#([^!\n]*)", text, re.MULTILINE)):
        remedy = "Save it as plain text, with a line such as '# GHz S RI R 50' above the data."
        raise InputError(str(path), "has no option line, so its units and format are unknown", remedy)
    header, body = text[: option_line.start()], text[option_line.end() :]
    if "," in body:
        body = re.sub(r"^[^!.\[\n]*+(?=!|$)", lambda row: row[0].replace(",", "."), body, flags=re.MULTILINE)
    # scikit-rf parses a comment such as "! Port impedance 50 ohm" as HFSS data, unless it has two spaces.
    comments = [re.sub("(?i)^! (?=gamma|port impedance)", "!  ", line) for line in _COMMENT_PATTERN.findall(header)]
    has_port_impedances = bool(_PORT_IMPEDANCE_PATTERN.search(body))
    options = _parse_options(path, option_line[1], has_port_impedances)
    option_text = f"# {options['unit']} s {options['format']} {options['reference']}"

    mixed_mode_order: list[str] = []
    if is_version_1 := not re.search(r"(?im)^[ \t]*\[version\]", header):
        if options["parameter"] != "s" and has_port_impedances:
            cause = f"has both {options['parameter'].upper()}-parameters and port impedance comments"
            raise InputError(str(path), f"{cause}, so its normalisation is ambiguous", "Export S-parameters.")
        lines, frequency_count = [option_text, body], _count_version_1_frequencies(path, body)
    else:
        lines, frequency_count, mixed_mode_order = _standardise_version_2(path, body, option_text)
    return TouchstoneSource(
        "\n".join([*comments, *lines]), options["parameter"], is_version_1, frequency_count, mixed_mode_order
    )


def _parse_options(path: Path, line: str, has_port_impedances: bool) -> dict[str, str]:
    options: dict[str, str] = {}
    for token in re.findall(r"r(?:\s*[-+(\dj][-+()\d.eij]*)+|\S+", line.lower().replace(",", ".")):
        token = re.sub(r"^r(?=[(\d])", "r ", token)
        key = next((key for key, pattern in _OPTION_PATTERNS.items() if re.fullmatch(pattern, token)), None)
        if key is None or options.setdefault(key, token) != token:
            raise InputError(str(path), f"has '{token:.20}' in its option line", _OPTION_REMEDY)
    if options.get("reference") == "r" and has_port_impedances:  # as scikit-rf writes with write_z0=True
        del options["reference"]
    options = _DEFAULT_OPTIONS | options
    reference = re.sub(r"\s*([-+])\s*", r"\1", options["reference"][1:].replace("i", "j"))
    reference = re.sub(r"j([\d.]+)", r"\1j", reference)
    if not reference or not all(complex(value).real > 0 for value in reference.split()):
        raise InputError(str(path), "has no positive reference resistance after R in its option line", _OPTION_REMEDY)
    return options | {"reference": f"r {reference}"}


def _count_values(data: str) -> Integers:
    """Return the number of values on each non-empty data line."""
    data = _NON_DATA_PATTERN.sub("", data) if "!" in data or "#" in data else data
    byte_values = np.frombuffer(f"\n{data}\n".encode(), np.uint8)
    is_blank = byte_values <= ord(" ")
    value_ends = np.flatnonzero(is_blank[1:] > is_blank[:-1])
    value_counts = np.diff(value_ends.searchsorted(np.flatnonzero(byte_values == ord("\n"))))
    return value_counts[value_counts > 0]


def _count_version_1_frequencies(path: Path, data: str) -> int:
    """Count the records: a frequency and a pair for each matrix element, so an odd value count starts one."""
    if "[" in data and (keyword := _KEYWORD_PATTERN.search(data)):
        raise InputError(
            str(path), f"has the keyword [{keyword[1]:.40}] but no [Version]", "Start it with [Version] 2.0."
        )
    if not (suffix := re.fullmatch(r"\.[ghsyz](\d+)p", path.suffix.lower())):
        cause = "has no [Version] line, and its suffix does not give the port count"
        raise InputError(str(path), cause, "End its name in .s1p, .s2p and so on.")
    if not (value_counts := _count_values(data)).size:
        raise InputError(str(path), "contains no data", "Export it again.")
    port_count, record_starts = int(suffix[1]), np.union1d(np.flatnonzero(value_counts % 2), [0])
    record_sizes = np.add.reduceat(value_counts, record_starts)
    expected_size = 1 + 2 * port_count**2
    frequency_count = int(np.argmax(np.append(record_sizes != expected_size, True)))
    if frequency_count == len(record_sizes):
        return frequency_count
    if port_count == 2 and frequency_count and np.all(record_sizes[frequency_count:] == _NOISE_VALUE_COUNT):
        values, noise_start = _NON_DATA_PATTERN.sub("", data).split(), frequency_count * expected_size
        if float(values[noise_start]) < float(values[noise_start - expected_size]):  # noise data restarts the sweep
            return frequency_count
    actual_port_count = ((record_sizes[0] - 1) / 2) ** 0.5
    if actual_port_count >= 1 and actual_port_count.is_integer() and np.all(record_sizes == record_sizes[0]):
        cause = f"contains {actual_port_count:.0f}-port data, but its suffix declares {port_count}-port data"
        raise InputError(str(path), cause, f"End its name in .s{actual_port_count:.0f}p.")
    actual_size = record_sizes[frequency_count]
    cause = f"has {actual_size} values for frequency {frequency_count + 1}, where {expected_size} are expected"
    raise InputError(str(path), cause, "If it is truncated, export it again. Separate values with spaces.")


def _standardise_version_2(path: Path, body: str, option_text: str) -> tuple[list[str], int, list[str]]:
    """Return the lines for scikit-rf, the frequency count and the mixed-mode order."""
    body = re.sub(r"(?is)\[begin[ _]information\].*?\[end[ _]information\]", "", body)
    leading_comments, *section_parts = _KEYWORD_PATTERN.split(body)
    sections = {
        re.sub("[ _-]+", " ", key.lower()): value
        for key, value in zip(section_parts[::2], section_parts[1::2], strict=True)
    }
    data, noise_data = sections.pop("network data", ""), sections.pop("noise data", None)
    arguments = {key: _COMMENT_PATTERN.sub("", value).lower().split() for key, value in sections.items()}
    if len(arguments.get("number of ports", ())) != 1 or not data:
        remedy = "Touchstone 2 requires both. Export it again."
        raise InputError(str(path), "lacks [Network Data], or a valid [Number of Ports]", remedy)
    port_count = int(arguments["number of ports"][0])
    matrix_format = " ".join(arguments.get("matrix format", ["full"]))
    data_order = " ".join(arguments.get("two port data order", ["21_12"]))
    reference = arguments.get("reference")
    for keyword, is_valid in (
        ("Matrix Format", matrix_format in ("full", "lower", "upper")),
        ("Two-Port Data Order", data_order in ("12_21", "21_12")),
        ("Reference", reference is None or (len(reference) == port_count and min(map(float, reference)) > 0)),
    ):
        if not is_valid:
            raise InputError(str(path), f"has an invalid [{keyword}] for {port_count} ports", "Export it again.")

    record_size = 1 + (2 * port_count**2 if matrix_format == "full" else port_count * (port_count + 1))
    value_count = int(_count_values(data).sum())
    frequency_count = int(" ".join(arguments.get("number of frequencies", ())) or -(-value_count // record_size))
    if value_count != frequency_count * record_size or not value_count:
        cause = f"declares {frequency_count:,} frequencies, but has the values of {value_count / record_size:,.6g}"
        raise InputError(str(path), cause, "It is truncated or was edited. Export it again.")
    lines = [
        "[Version] 2.0",
        option_text + leading_comments,
        *(comment for value in sections.values() for comment in _COMMENT_PATTERN.findall(value)),
        f"[Number of Ports] {port_count}",
        f"[Two-Port Data Order] {data_order if matrix_format == 'full' else '12_21'}",
        f"[Matrix Format] {matrix_format}",
        f"[Reference] {' '.join(reference)}" if reference else "",
        f"[Network Data]\n{data}",
        f"[Noise Data]\n{noise_data}" if noise_data else "",
    ]
    return lines, frequency_count, arguments.get("mixed mode order", [])
