"""A dataset's metadata as Croissant 1.1, the JSON-LD format of MLCommons for machine-learning datasets."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import GHZ
from emsim.core.files import compute_content_hash
from emsim.datasets.storage.publication import read_publication
from emsim.datasets.storage.reader import SPLITS, Column, Dataset, read_physical_scales
from emsim.datasets.storage.units import get_unit

_CROISSANT_TERMS = (
    "arrayShape citeAs column containedIn equivalentProperty extract field fileObject fileProperty fileSet format "
    "includes isArray isLiveDataset jsonPath key md5 parentField path recordSet references regex repeated replace "
    "samplingRate separator source subField transform"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: {"@id": f"cr:{term}", "@type": "@json"} for term in ("data", "examples")},
    **{term: {"@container": "@language"} for term in ("name", "description")},
    **{term: f"cr:{term}" for term in _CROISSANT_TERMS.split()},
}
_FILE_ID = "hdf5-file"
_SPLIT_URLS = {"train": "cr:TrainingSplit", "validation": "cr:ValidationSplit", "test": "cr:TestSplit"}


def _get_data_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "Ob":
        return "sc:Text" if dtype.kind == "O" else "sc:Boolean"
    bit_count = 8 * dtype.itemsize // (2 if dtype.kind == "c" else 1)
    return f"cr:{ {'i': 'Int', 'u': 'UInt'}.get(dtype.kind, 'Float') }{min(bit_count, 64)}"


def _describe_column(dataset: Dataset, column: Column, field_id: str) -> dict[str, Any]:
    """Croissant has no complex type, so a complex array has a last axis for the real and the imaginary part."""
    axis_names = [dimension[0].name.lstrip("/") for dimension in list(dataset.file[column.name].dims)[1:]]
    is_complex, unit = column.dtype.kind == "c", column.units
    description = f"The HDF5 array /{column.name}, in the unit '{unit}'"
    description += f", with the axes (sample, {', '.join(axis_names)})." if axis_names else "."
    description += " It is complex, and stored as pairs of the real and the imaginary part." * is_complex
    field = {"@type": "cr:Field", "@id": field_id, "name": column.name, "description": description, "unitText": unit}
    field["dataType"] = _get_data_type(column.dtype)
    shape = (*column.shape[1:], *[2] * is_complex)
    shape_keys = {"isArray": True, "arrayShape": ",".join(map(str, shape))} if shape else {}
    return field | shape_keys | {"source": {"fileObject": {"@id": _FILE_ID}, "extract": {"column": column.name}}}


def _describe_samples(dataset: Dataset) -> dict[str, Any]:
    fields: dict[str, dict[str, Any]] = {}
    for name in dataset.names:
        field_id = f"samples/{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}"
        field_id += f"-{len(fields)}" * (field_id in fields)
        fields[field_id] = _describe_column(dataset, dataset.get_column(name), field_id)
    description = f"One record for each of the {len(dataset):,} samples, which are the first axis of each array."
    record_set = {"@type": "cr:RecordSet", "@id": "samples", "name": "samples", "description": description}
    return record_set | {"key": {"@id": "samples/sample"}, "field": list(fields.values())}


def _describe_splits(dataset: Dataset) -> list[dict[str, Any]]:
    row_splits, types = dataset.split, {"name": "sc:Text", "url": ["sc:URL", "cr:Split"], "count": "sc:Integer"}
    rows = [
        {"splits/name": name, "splits/url": _SPLIT_URLS[name], "splits/count": count}
        for name in SPLITS
        if (count := int(np.count_nonzero(row_splits == name)))
    ]
    fields = [
        {"@type": "cr:Field", "@id": f"splits/{name}", "name": name, "dataType": data_type}
        for name, data_type in types.items()
    ]
    record_set = {"@type": "cr:RecordSet", "@id": "splits", "name": "splits", "dataType": "cr:Split"}
    return [record_set | {"key": {"@id": "splits/name"}, "field": fields, "data": rows}] if rows else []


def _describe_contents(dataset: Dataset) -> str:
    attributes, band_ghz = dataset.attributes, dataset.frequency[[0, -1]] / GHZ
    band_text = " to ".join(dict.fromkeys(f"{frequency_ghz:g}" for frequency_ghz in band_ghz))
    scales = ", ".join(f"/{name} ({get_unit(name)})" for name in read_physical_scales(dataset.file))
    sentences = [
        dataset.recipe.get("description", "").rstrip(". "),
        f"{len(dataset):,} {'simulated' if dataset.recipe else 'measured'} samples of {attributes['quantity']} at "
        f"{band_text} GHz, written by emsim {json.loads(attributes['versions'])['emsim']}",
        "The data is for research, not for diagnosis",
        attributes["conventions"].rstrip("."),
        f"The coordinates of the axes are the arrays {scales}",
    ]
    return f"{'. '.join(filter(None, sentences))}."


def format_licence(licence: str) -> str:
    """Return the address of an SPDX identifier, and any other text unchanged."""
    is_identifier = licence == "MIT" or re.fullmatch(r"[A-Z][A-Za-z0-9]*(-[A-Za-z0-9]+)*-\d[\w.-]*", licence)
    return f"https://spdx.org/licenses/{licence}.html" if is_identifier else licence


def build_croissant(dataset: Dataset, output_directory: Path) -> dict[str, Any]:
    """Return the metadata for a file in `output_directory`. It names no directory above that or the dataset."""
    publication, directory = read_publication(dataset), output_directory.resolve()
    content_path = dataset.path.relative_to(directory if directory in dataset.path.parents else dataset.path.parent)
    optional_keys = {
        "creator": [{"@type": "sc:Person", "name": name} for name in publication.get("authors", ())],
        "license": format_licence(publication.get("licence", "")),
        "citeAs": publication.get("citation"),
        "citation": publication.get("credits"),
        "url": publication.get("url"),
        "version": publication.get("version"),
        "datePublished": publication.get("published"),
    }
    file_object = {
        "@type": "cr:FileObject",
        "@id": _FILE_ID,
        "name": dataset.path.name,
        "contentUrl": content_path.as_posix(),
        "contentSize": f"{dataset.path.stat().st_size} B",
        "encodingFormat": "application/x-hdf5",
        "sha256": compute_content_hash(dataset.path),
    }
    return {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.1",
        "name": publication.get("title", dataset.name),
        "description": _describe_contents(dataset),
        **{key: value for key, value in optional_keys.items() if value},
        "distribution": [file_object],
        "recordSet": [_describe_samples(dataset), *_describe_splits(dataset)],
    }
