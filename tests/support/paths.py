"""Where the tests find the repository and its fixtures."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests/data"
