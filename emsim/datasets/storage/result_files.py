"""A result as a dataset of one sample."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emsim.datasets.storage.input_names import assign_input_names
from emsim.datasets.storage.reader import Dataset, open_dataset
from emsim.datasets.storage.writer import build_provenance, write_samples
from emsim.simulation.result import Result


def write_result(result: Result, path: Path) -> None:
    tables, input_files = result.scene.to_tables(with_defaults=True), result.scene.list_input_files()
    provenance, input_names = build_provenance(tables, input_files), assign_input_names(tables, input_files)
    write_samples(path, 0, [(result, {})], provenance, input_names)


@contextmanager
def open_result(result: Result) -> Iterator[Dataset]:
    """Yield `result` in a temporary file, for a function that reads datasets."""
    with tempfile.TemporaryDirectory(prefix="emsim-") as directory:
        write_result(result, path := Path(directory, "result.h5"))
        with open_dataset(path) as dataset:
            yield dataset
