"""Output files of predictions."""

from pathlib import Path

import numpy as np

from emsim.core.constants import Array
from emsim.core.errors import InputError
from emsim.core.output_kinds import PREDICTIONS
from emsim.core.outputs import Output, prepare_output
from emsim.datasets.recipes.command_inputs import collect_dataset_inputs
from emsim.datasets.storage.reader import Dataset
from emsim.formats.tables.spreadsheets import write_cells
from emsim.learn.model import Model
from emsim.learn.persistence.model_files import MODEL_FILE


def prepare_predictions(path: Path, model: Model, dataset: Dataset) -> Output:
    if path.suffix.lower() not in (".npz", ".csv"):
        raise InputError(str(path), "is not a .npz or .csv file", "Use the suffix .npz or .csv.")
    if path.resolve().name.lower() == MODEL_FILE:
        raise InputError(str(path), "has the name that is reserved for a saved model", "Choose another name.")
    if path.suffix.lower() == ".csv" and model.map_axes_mm:
        raise InputError(str(path), "cannot store maps", "Write a .npz file.")
    return prepare_output(path, PREDICTIONS, collect_dataset_inputs(dataset))


def write_predictions(predictions: dict[str, Array], output: Output) -> None:
    if output.file_format == "npz":
        output.write(lambda path: np.savez(path, allow_pickle=False, **predictions))
        return
    columns = {
        name if values.ndim == 1 else f"{name}_{index}": column.tolist()
        for name, values in predictions.items()
        for index, column in enumerate(values.reshape(len(values), -1).T)
    }
    output.write(lambda path: write_cells(path, [columns, *zip(*columns.values(), strict=True)]))
