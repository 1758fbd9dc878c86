"""The xarray interface of a dataset."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from math import prod
from typing import Any

import dask.array
import h5py
import numpy as np
import xarray

from emsim.core.constants import Integers
from emsim.core.expressions import VARIABLES_KEY, is_number
from emsim.core.parametric_values import KeyPath
from emsim.datasets.storage.columns import iterate_row_blocks
from emsim.datasets.storage.sweep_grid import find_sweep_grid
from emsim.datasets.storage.units import get_unit


def build_data_tree(file: h5py.File, columns: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
    """Return an `xarray.DataTree` of `columns`, which are the lazy arrays of a dataset by name.

    In a sweep, one dimension for each swept key replaces the dimension `sample`.
    """
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    samples, coordinates = columns["sample"][:], dict[str, Any]()
    for name, column in columns.items():
        if name == "sample":
            continue
        group, _, array_name = name.rpartition("/")
        dimensions = [dimension[0].name.lstrip("/") for dimension in file[name].dims]
        for scale in sorted(set(dimensions[1:]) - coordinates.keys()):
            coordinates[scale] = (scale, file[scale][:], _read_units(file[scale]))
        chunk_sizes = tuple(
            block.stop - block.start for block in iterate_row_blocks(len(column), column.row_bytes)
        ) or (0,)
        meta_array = np.empty((0,) * column.ndim, column.dtype)
        groups[f"/{group}"][array_name] = (
            dimensions,
            dask.array.from_array(column, (chunk_sizes, *column.shape[1:]), False, meta=meta_array),
            _read_units(file[name]),
        )
    nodes = {path: xarray.Dataset(arrays) for path, arrays in groups.items()}
    grid = find_sweep_grid(json.loads(attributes["recipe"]))
    stored_count = len(file["sample"]) + len(file["failures/failed_sample"])
    if grid and len(samples) and prod(map(len, grid.values())) == stored_count:
        reserved_names = {"sample", *coordinates, *file, *(name for arrays in groups.values() for name in arrays)}
        grid_coordinates = _create_grid_coordinates(grid, reserved_names)
        nodes = {path: _unstack_samples(node, samples, grid_coordinates) for path, node in nodes.items()}
        coordinates |= grid_coordinates
    else:
        coordinates["sample"] = samples
    nodes["/"] = nodes["/"].assign_coords(coordinates).assign_attrs(attributes)
    return xarray.DataTree.from_dict(nodes)


def _read_units(array: h5py.Dataset) -> dict[str, str]:
    return {"units": array.attrs["units"]} if "units" in array.attrs else {}


def _create_grid_coordinates(grid: Mapping[KeyPath, list[Any]], reserved_names: Collection[str]) -> dict[str, Any]:
    """Name a variable's dimension by the variable, unless that name is reserved, and any other by its parameter."""
    coordinates = {}
    for key_path, values in grid.items():
        is_variable = key_path[0] == VARIABLES_KEY and key_path[1] not in reserved_names
        name = ".".join(map(str, key_path[is_variable:])).replace("/", "_")
        if not all(is_number(value) or isinstance(value, bool) for value in values):
            values = [value if isinstance(value, str) else json.dumps(value) for value in values]
        coordinates[name] = xarray.Variable(name, values, {"units": get_unit(name)})
    return coordinates


def _unstack_samples(node: Any, samples: Integers, grid_coordinates: Mapping[str, Any]) -> Any:
    """Return `node` with the grid's dimensions in place of `sample`. A sample that has no row is NaN."""
    shape = [len(coordinate) for coordinate in grid_coordinates.values()]
    rows = np.full(prod(shape), -1)
    rows[samples] = np.arange(len(samples))
    row_grid = xarray.DataArray(rows.reshape(shape, order="F"), dims=list(grid_coordinates))
    node = node.drop_vars(["split", "group", *grid_coordinates], errors="ignore")
    if not node.data_vars:
        return node
    node = node.isel(sample=row_grid.clip(0))
    return node.where(row_grid >= 0) if rows.min() < 0 else node
