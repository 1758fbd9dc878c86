"""Datasets whose S is a known function of their labels. No solver runs."""

import numpy as np

import emsim
from emsim.datasets.recipes.splits import assign_splits
from emsim.datasets.storage.writer import (
    build_provenance,
    create_hdf5_file,
    finalise_dataset,
    initialise_file,
    write_rows,
)

TRAIN, VALIDATION, TEST = range(3)


def draw_complex_noise(rng, standard_deviation, shape):
    return rng.normal(0, standard_deviation, (*shape, 2)) @ [1, 1j]


def write_dataset_rows(directory, rows, axes, groups, splits, recipe_tables):
    directory.mkdir(parents=True)
    with create_hdf5_file(directory / "dataset.h5") as file:
        initialise_file(
            file, build_provenance(recipe_tables, []) | {"quantity": "S-parameters"}, np.arange(len(rows)), axes
        )
        write_rows(
            file, 0, [row | {"s": row["s"].astype(np.complex64), "quality/usable": np.array(True)} for row in rows]
        )
        finalise_dataset(file, groups, splits)
    return emsim.open_dataset(directory)


def write_dataset(directory, columns, axes, *, groups=None, splits=TRAIN, recipe_tables=None):
    """Write `columns`, whose first axis is the sample. By default each sample is a group."""
    sample_count = len(columns["s"])
    rows = [{name: np.asarray(values[index]) for name, values in columns.items()} for index in range(sample_count)]
    groups = np.arange(sample_count) if groups is None else groups
    return write_dataset_rows(directory, rows, axes, groups, np.broadcast_to(splits, sample_count), recipe_tables or {})


def generate_without_solver(recipe, directory, **options):
    """Replace `emsim.generate`, since even tiny 3D runs take minutes in total. The draws and splits are the recipe's.

    S is 0.3 + 0.1 n plus noise of 0.01, where n counts the metastatic nodes, or is 1 if there is a tumour.
    """
    rng, first_scene, rows = np.random.default_rng(0), recipe.draw(0)[0], []
    frequency_hz, port_count = first_scene.frequencies.to_hz(), first_scene.port_count
    for index in range(recipe.sample_count):
        scene, parameters = recipe.draw(index)
        has_tumour = any(tumour.present for tumour in scene.tumours)
        metastatic_count = sum(node.model % 2 for node in scene.nodes)
        noise = draw_complex_noise(rng, 0.01, (1, len(frequency_hz), port_count, port_count))
        labels = {"metastatic_node_count": metastatic_count} if scene.nodes else {"tumour_present": has_tumour}
        labels["density_class"] = getattr(scene.phantom, "density_class", 0)
        row = {f"labels/{key}": np.array(value) for key, value in labels.items()}
        row |= {f"parameters/{key}": value for key, value in parameters.items()}
        rows.append(row | {"s": 0.3 + 0.1 * (has_tumour + metastatic_count) + noise})
    return write_dataset_rows(directory, rows, {"frequency": frequency_hz}, *assign_splits(recipe), recipe.to_tables())
