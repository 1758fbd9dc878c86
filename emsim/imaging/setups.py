"""What a dataset states about its scanner: the antenna positions and the medium around the antennas."""

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import InputError
from emsim.datasets.recipes.loading import load_recipe
from emsim.datasets.storage.reader import Dataset
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS


def read_antenna_positions(dataset: Dataset, row: int = 0) -> tuple[Floats, Floats]:
    """Return the receiver and the transmitter positions in metres, each of shape (view, antenna, axis).

    Args:
        dataset: A simulated dataset, or imported scans that have antenna positions.
        row: The row whose positions are read.
    """
    geometry = dataset.geometry
    names = (
        ["port_position_m"] * 2 if "port_position_m" in geometry else ["receiver_position_m", "transmitter_position_m"]
    )
    if names[0] not in geometry:
        remedy = "Use a simulated dataset, or MERIT, UM-BMID or Institut Fresnel scans."
        raise InputError(str(dataset.path), "has no antenna positions", remedy)
    return geometry[names[0]][row], geometry[names[1]][row]


def read_background_permittivity(dataset: Dataset, row: int = 0) -> Complexes | None:
    """Return the relative permittivity around the antennas at each frequency, or None if the dataset lacks it."""
    recipe = dataset.recipe
    name = recipe.get("background", "air") if recipe else dataset.attributes.get("background")
    if name is None:
        return None
    try:
        materials = {
            key: Material.model_validate(table)
            for key, table in recipe.get("materials", {}).items()
            if key.lower() == name.lower()
        }
        if "generator" in recipe:
            raise ValueError("each sample has its own scene")
    except (ValueError, AttributeError):  # the name or the material is drawn for each sample
        scene = load_recipe(dataset).draw(int(dataset.sample[row]))[0]
        name, materials = scene.background, dict(scene.materials)
    materials = {key.lower(): material for key, material in {**BUILT_IN_MATERIALS, **materials}.items()}
    return materials[name.lower()].compute_permittivity(dataset.frequency)
