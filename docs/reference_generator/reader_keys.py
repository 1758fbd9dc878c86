"""The keys that emsim resolves before it validates a scene, and which are therefore not fields of any spec."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from emsim.core.spec import NonNegativeInteger
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.recipes.recipe import Recipe
from emsim.materials.model import Tabulated
from emsim.phantoms.anatomy import Phantom
from emsim.phantoms.lesions.nodes import NODE_SERIES, LymphNode
from emsim.phantoms.lesions.tumours import Tumour


class RecipeKeys(BaseModel):
    measurement: Measurement | None = None
    """Noise, drift and position errors to add to each sample."""
    license: str | None = None
    """Another spelling of `licence`."""
    sizes: dict[str, dict[str, Any]] | None = None
    """For each name, the keys that `--size NAME` overrides. A recipe that has sizes uses "quick" by default."""


class PhantomKeys(BaseModel):
    preset: str | None = None
    """A name from `emsim list`. That entry's phantom and materials are copied, and the other keys override them."""


class MeasurementKeys(BaseModel):
    preset: str | None = None
    """A scanner from `emsim list`. Its errors are copied, and the other keys override them."""


class TumourKeys(BaseModel):
    count: Annotated[NonNegativeInteger, Field(le=64)] = 1
    """In a recipe, the number of copies of this tumour. Each copy draws its own values."""


class NodeKeys(BaseModel):
    pair: Annotated[NonNegativeInteger, Field(lt=NODE_SERIES["pair"].size)] | None = None
    """In a recipe, the index of a pair of standard models at two sites. It replaces `model` and `site`."""


class TissueFileKeys(BaseModel):
    path: Path | None = None
    """A CSV or Excel file of measured values. It replaces the three lists."""
    tissue: str | None = None
    """With `path`, the tissue whose rows are read from a file of several. The default is the material's name."""


READER_KEYS = {
    Recipe: RecipeKeys,
    Phantom: PhantomKeys,
    Measurement: MeasurementKeys,
    Tumour: TumourKeys,
    LymphNode: NodeKeys,
    Tabulated: TissueFileKeys,
}
"""The additional keys of each spec class and of its subclasses."""
