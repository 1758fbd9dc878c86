"""The authors, licence and citation of a dataset, and the credits that its anatomy's sources ask for."""

import datetime
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from emsim.core.spec import Spec
from emsim.datasets.storage.generated import GENERATOR_KEY, SCENE_PARAMETER
from emsim.datasets.storage.reader import Dataset
from emsim.phantoms.kinds import PHANTOM_CLASSES


def _wrap_string(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


def _convert_number(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, Field(min_length=1, max_length=10_000)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_wrap_string), Field(max_length=1000)]


class Publication(Spec):
    """The keys of a recipe that describe its dataset to others. They affect no sample."""

    title: Text | None = None
    """The dataset's name. The default is the name of its directory."""
    authors: Texts | None = None
    """The name of each author."""
    licence: Text | None = None
    """An SPDX identifier, such as "CC-BY-4.0", or the address or name of the licence."""
    citation: Text | None = None
    """How to cite the dataset, as text or BibTeX."""
    credits: Texts | None = None
    """Credits for your own sources. Those of the built-in MRI models are added automatically."""
    url: Annotated[Text, Field(pattern=r"^https?://\S+$")] | None = None
    """The address of the dataset's page, or its DOI as an address."""
    version: Annotated[Text, BeforeValidator(_convert_number)] | None = None
    """The dataset's version, such as "1.0.0"."""
    published: datetime.date | None = None
    """The date of publication."""


PUBLICATION_KEYS = tuple(Publication.model_fields)


def _list_phantom_kinds(dataset: Dataset) -> set[str]:
    """Return a superset of the kinds of phantom that the samples have. A kind may be an option of a distribution."""
    recipe = dataset.recipe
    if GENERATOR_KEY not in recipe:
        return set(re.findall(r"'([\w-]+)'", repr(recipe.get("phantom")).lower()))
    pattern = re.compile(r'"kind":"([\w-]+)"')
    return {kind for record in dataset.parameters[SCENE_PARAMETER] for kind in pattern.findall(record)}


def read_publication(dataset: Dataset) -> dict[str, Any]:
    """Return the publication keys of the stored recipe. `credits` includes those of the phantoms' sources."""
    recipe, kinds = dataset.recipe, _list_phantom_kinds(dataset)
    source_credits = [text for kind, item in PHANTOM_CLASSES.items() if kind in kinds for text in item.source_credits]
    publication = {key: recipe[key] for key in PUBLICATION_KEYS if key in recipe}
    all_credits = [*publication.get("credits", ()), *source_credits]
    return publication | ({"credits": all_credits} if all_credits else {})
