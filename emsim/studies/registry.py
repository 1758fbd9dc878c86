"""The recipes and the analysis of each study, by name."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from emsim.core.errors import InputError, suggest_name
from emsim.datasets.recipes.loading import load_recipe
from emsim.datasets.recipes.recipe import Recipe
from emsim.datasets.storage.reader import Dataset
from emsim.scene.toml_files import list_catalogue_entries
from emsim.studies import breast_density, conformal_array, lymph_nodes, metasurface, tumour_maps
from emsim.studies.results import StudyResults, StudyRun
from emsim.studies.sim_to_real import analysis as sim_to_real
from emsim.studies.sim_to_real.measured_scans import list_scan_files

_LYMPH_NODE_SCENARIOS = ("lymph-nodes-a", "lymph-nodes-b", "lymph-nodes-c")
ANALYSES: dict[str, Callable[[dict[str, Dataset], StudyRun], StudyResults]] = {
    "tumour-maps": tumour_maps.analyse_datasets,
    "conformal-array": conformal_array.analyse_datasets,
    **dict.fromkeys(("lymph-nodes", *_LYMPH_NODE_SCENARIOS), lymph_nodes.analyse_datasets),
    "metasurface": metasurface.analyse_datasets,
    "breast-density": breast_density.analyse_datasets,
    sim_to_real.STUDY_NAME: sim_to_real.analyse_datasets,
}


def require_measurements(study: str, directory: Path | None) -> None:
    """Raise InputError unless `directory` holds the measured scans that `study` needs, or is None if it needs none."""
    if study != sim_to_real.STUDY_NAME:
        if directory:
            raise InputError("measurements", f"are not used by {study}", "Remove --measurements.")
    elif directory:
        list_scan_files(directory)
    else:
        raise InputError("measurements", "are missing", "Name the directory of the BRIGID scans with --measurements.")


def load_study_recipes(
    study: str, size: str, settings: Mapping[str, Any], count: int | None, seed: int | None
) -> dict[str, Recipe]:
    if study not in ANALYSES:
        raise InputError("study", f"cannot be '{study}'", suggest_name(study, ANALYSES))
    names = _LYMPH_NODE_SCENARIOS if study == "lymph-nodes" else (study,)
    # Load by path, because a dataset of the same name in the working directory would shadow the recipe.
    recipes = {
        name: load_recipe(list_catalogue_entries()[name], settings, size, count=count, seed=seed) for name in names
    }
    if study == sim_to_real.STUDY_NAME:
        return sim_to_real.derive_recipes(recipes[study])
    return recipes | (conformal_array.derive_test_recipes(recipes[study]) if study == "conformal-array" else {})
