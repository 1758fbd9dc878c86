"""The saved models of emsim 0.1, with their dataset and predictions. The adjacent make_models.py wrote them."""

import tarfile

from tests.support.paths import DATA_DIRECTORY

ARCHIVE = DATA_DIRECTORY / "release-0.1/models/models.tar.xz"


def extract_release_models(directory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory
