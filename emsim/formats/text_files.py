"""Size limits and decoding for users' input files."""

import json
from pathlib import Path

from emsim.core.errors import InputError
from emsim.core.machine import require_memory


def require_file_size(path: Path, max_bytes: int, memory_factor: float, remedy: str) -> None:
    """Reject a file over `max_bytes`, or one whose parser needs too much memory at `memory_factor` times its size."""
    if (byte_count := path.stat().st_size) > max_bytes:
        limit_text = f"{max_bytes >> 30} GiB" if max_bytes >= 2**30 else f"{max_bytes >> 20} MiB"
        raise InputError(str(path), f"is larger than {limit_text}", remedy)
    require_memory(memory_factor * byte_count, str(path), "reading it", remedy)


def read_text(path: Path, errors: str = "strict") -> str:
    """Decode UTF-8, or the UTF-16 that Windows saves as "Unicode". Every line ends in a line feed."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        remedy = 'Save it as UTF-8. For a table, that is the type "CSV UTF-8" or .xlsx.'
        raise InputError(str(path), "is not UTF-8 text", remedy) from error
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
