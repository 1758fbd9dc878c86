"""`info` and `export`, for a scene, a recipe or a stored dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError
from emsim.datasets.recipes.loading import Source, is_dataset_path, is_recipe, load_recipe, load_scene, read_tables
from emsim.datasets.storage.reader import Dataset, open_dataset
from emsim.datasets.storage.result_files import open_result
from emsim.datasets.storage.summary import summarise_dataset
from emsim.simulation.planning import describe_scene
from emsim.simulation.result import Result
from emsim.simulation.scene import Scene
from emsim.workflows.cad_files import describe_cad_file, is_cad_path
from emsim.workflows.export_source import export_result, export_toml

Subject = Source | Dataset


def _load_subject(subject: Subject, sample: int | None, settings: Mapping[str, Any] | None) -> Scene | Dataset:
    if isinstance(subject, Dataset):
        return subject
    if isinstance(subject, str | Path) and is_dataset_path(subject):
        return open_dataset(subject, incomplete=True)
    return load_scene(subject, settings, sample or 0)


def info(
    subject: Subject,
    *,
    sample: int | None = None,
    settings: Mapping[str, Any] | None = None,
    card: str | Path | None = None,
) -> dict[str, Any]:
    """Return a summary of a dataset, or check a scene and return a summary of its mesh, memory and volumes.

    For a CAD, board or mesh file, return its size, its parts or layers and pads, and the TOML of a scene that uses it.

    Args:
        subject: A `Scene`, `Recipe` or `Dataset`, the path of one or of a CAD file, or a catalogue name.
        sample: The index of the sample that describes a recipe. The default is 0.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`.
        card: An .html file for a dataset's card, which is a page with its class balance, quality and plots.
    """
    if is_cad_path(subject):
        if card or settings or sample is not None:
            raise InputError(str(subject), "is a CAD file, which has no card, keys or samples", "Give it alone.")
        return describe_cad_file(Path(str(subject)))
    if isinstance(subject, Result):
        with open_result(subject) as dataset:
            return {key: value for key, value in info(dataset, card=card).items() if key != "path"}
    loaded_subject = _load_subject(subject, sample, settings)
    if not isinstance(loaded_subject, Dataset):
        if card:
            raise InputError(str(card), "a card describes a dataset, and this is a scene", "Generate it first.")
        assert not isinstance(subject, Dataset)
        if is_recipe(read_tables(subject, None, settings or {})[0]):
            load_recipe(subject, settings)  # checks the measurement, and the ends of every range
        return describe_scene(loaded_subject)
    if card:
        from emsim.visualisation.dataset_card import write_dataset_card

        write_dataset_card(loaded_subject, Path(card))
    return summarise_dataset(loaded_subject)


def export(
    subject: Subject,
    output: str | Path,
    *,
    format: str | None = None,
    split: str | None = None,
    sample: int | None = None,
    frequency_ghz: float | None = None,
    voxel_mm: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Write a dataset's samples, or a scene's anatomy, for other programs. Return the paths of the files.

    Args:
        subject: A `Scene`, `Recipe` or `Dataset`, the path of one, or a catalogue name.
        output: For a dataset, a .npz, .mat, .sNp or .ts file, or with `format` a directory. For a scene, an .stl, .vti,
            .vtk, .nii, .nii.gz, .npz or .mat file, or a mesh in a .msh, .inp, .nas, .bdf or .vtu file. A .toml
            file takes the scene or recipe itself. A `Result` is written like a dataset, or to a .h5 file.
        format: For a dataset, "npz", "mat", "touchstone" or "merit". The default follows from the suffix of `output`.
        split: The one split of a dataset to write. The default is all usable samples.
        sample: The index of the one sample of a dataset or recipe to write.
        frequency_ghz: For a scene, the frequency at which to write maps of permittivity and conductivity as well.
        voxel_mm: For a scene, the voxel size. The default is the model's own, or else 1/200 of its largest extent.
        settings: For a scene, values to override, by key path.
    """
    suffix = Path(output).suffix.lower()
    if suffix == ".toml" and not (format or split or frequency_ghz or voxel_mm):
        return [export_toml(subject, Path(output), sample, settings)]
    if isinstance(subject, Result) and not (frequency_ghz or voxel_mm or settings):
        if suffix == ".h5":
            return [export_result(subject, Path(output))]
        with open_result(subject) as result_dataset:
            return export(result_dataset, output, format=format, split=split, sample=sample)
    dataset_options = {"format": format, "split": split}
    scene_options: dict[str, Any] = {"frequency_ghz": frequency_ghz, "voxel_mm": voxel_mm, "settings": settings or None}
    is_dataset = isinstance(subject, Dataset) or is_dataset_path(subject)
    for name, value in (scene_options if is_dataset else dataset_options).items():
        if value is not None:
            raise InputError(name, f"does not apply to a {'dataset' if is_dataset else 'scene'}", "Leave it out.")
    if not isinstance(subject, Dataset) and not is_dataset:
        from emsim.workflows.export_scene import export_scene

        return export_scene(subject, output, sample=sample, **scene_options)
    from emsim.workflows.export_dataset import export_dataset

    dataset = _load_subject(subject, None, None)
    assert isinstance(dataset, Dataset)
    return export_dataset(dataset, Path(output), format, split, sample)
