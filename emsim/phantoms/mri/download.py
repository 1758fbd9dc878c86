"""The download of Wisconsin phantoms. Nothing else in emsim uses the network."""

import logging
import zipfile
from collections.abc import Callable
from pathlib import Path

from emsim.core.errors import EmsimError, InputError, ResourceError, suggest_name
from emsim.core.files import translate_read_errors, write_atomically
from emsim.core.io_errors import DISK_FULL_ERRNOS
from emsim.phantoms.mri.wisconsin import read_info

logger = logging.getLogger(__name__)

WISCONSIN_URL = "https://uwcem.ece.wisc.edu/MRIdatabase"
WISCONSIN_IDS = ("071904", "012804", "012204", "070604PA1", "010204", "080304", "070604PA2", "062204", "012304")
_FILE_NAMES = ("breastInfo.txt", "mtype.zip", "pval.zip")


def fetch(
    phantom_id: str,
    output: str | Path,
    url: str = WISCONSIN_URL,
    progress: Callable[[float, float], None] = lambda completed_count, total_count: None,
) -> Path:
    """Download a Wisconsin breast phantom to `output`/`phantom_id`, and return that directory. Existing files are kept.

    Args:
        phantom_id: The phantom's ID, such as "012204".
        output: The parent directory of the phantom's directory.
        url: The address of the repository, or of a mirror.
        progress: A function that is called with the completed and the total number of files.
    """
    from pooch.downloaders import choose_downloader  # slow to import

    if (phantom_id := phantom_id.upper()) not in WISCONSIN_IDS:
        raise InputError(phantom_id, "is not a Wisconsin phantom", suggest_name(phantom_id, WISCONSIN_IDS))
    phantom_directory = Path(output, phantom_id)
    for completed_count, file_name in enumerate(_FILE_NAMES):
        progress(completed_count, len(_FILE_NAMES))
        if (phantom_directory / file_name).exists():
            continue
        file_url = f"{url.rstrip('/')}/{phantom_id}/{file_name}"
        logger.debug("Downloading %s", file_url)
        with write_atomically(phantom_directory / file_name) as temporary_path:
            try:
                choose_downloader(file_url)(file_url, str(temporary_path), None)
                _verify_download(temporary_path)
            except (OSError, ValueError) as error:
                if isinstance(error, OSError) and (error.filename or error.errno in DISK_FULL_ERRNOS):
                    raise  # a local error
                cause = error.cause if isinstance(error, EmsimError) else str(error)[:200]
                remedy = f"Run the command again, or download the file into {phantom_directory} yourself."
                raise ResourceError(file_url, f"could not be fetched ({cause})", remedy) from error
    progress(len(_FILE_NAMES), len(_FILE_NAMES))
    return phantom_directory


def _verify_download(path: Path) -> None:
    """Check that a file parses, or that its zip checksums match. The repository publishes no hashes."""
    if path.suffix == ".txt":
        read_info(path)
        return
    with translate_read_errors(path, "a zip"), zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise ValueError("its checksum is wrong")
