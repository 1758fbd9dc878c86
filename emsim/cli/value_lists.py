"""The parsers of options that hold several numbers or values."""

import re
from typing import Any

from emsim.core.errors import InputError


def parse_numbers(option: str, text: str, allowed_counts: tuple[int, ...], syntax: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(":")]
    except ValueError:
        numbers = []
    if len(numbers) not in allowed_counts:
        raise InputError(option, f"cannot read '{text}'", f"Write it as {syntax}.")
    return numbers


def parse_sweep_values(text: str) -> tuple[str, list[Any]]:
    from emsim.scene.toml_files import parse_setting

    key, _, values = text.partition("=")
    syntax = "KEY=A,B,C or KEY=FIRST:LAST:COUNT"
    if ":" not in values:
        if not all(part.strip() for part in values.split(",")):
            raise InputError("--vary", f"cannot read '{text}'", f"Write it as {syntax}.")
        items = [parse_setting(f"value={part}")[1] for part in values.split(",")]
        return key, [float(item) if re.fullmatch(r"[-+]?(\d{1,15}\.?|\d*\.\d+)", str(item)) else item for item in items]
    first, last, count = parse_numbers("--vary", values, (3,), syntax)
    if not 2 <= count <= 10_000 or count % 1:
        raise InputError("--vary", f"cannot take {count:g} values", "Give a whole count from 2 to 10,000.")
    return key, [round(first + (last - first) * n / (count - 1), 12) for n in range(int(count))]
