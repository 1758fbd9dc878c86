"""The dataset card: one self-contained HTML page that can be distributed with the data."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emsim.core.constants import GHZ, Array
from emsim.core.decibels import to_decibels
from emsim.core.errors import InputError
from emsim.core.output_kinds import CARD
from emsim.core.outputs import prepare_output
from emsim.datasets.storage.generated import GENERATOR_KEY
from emsim.datasets.storage.input_locations import read_stored_inputs
from emsim.datasets.storage.publication import read_publication
from emsim.datasets.storage.reader import STORED_SPLITS, Column, Dataset
from emsim.datasets.storage.summary import count_classes, summarise_dataset
from emsim.visualisation.pages import render_page
from emsim.visualisation.sample_plot import draw_sample

_MAX_COLUMN_COUNT = 4
_MAX_PANEL_COUNT = 16
_MAX_READ_BYTES = 2**26
_SPLIT_COLOURS = dict(zip(STORED_SPLITS, ("#3b6ea5", "#e0a030", "#4f9d69", "#3b6ea5", "#b03a3a"), strict=True))


def write_dataset_card(dataset: Dataset, path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(str(path), "is not an HTML file name, as a dataset card needs", "End it in .html.")
    output = prepare_output(path, CARD)
    inputs, summary = read_stored_inputs(dataset), summarise_dataset(dataset)
    summary["failures"] = {
        sample: inputs.legacy_names.anonymise_message(cause, dataset.path)
        for sample, cause in summary["failures"].items()
    }
    publication, description = read_publication(dataset), dataset.recipe.get("description")
    class_sample_counts = count_classes(dataset)
    recipe_tables = {key: value for key, value in inputs.tables.items() if key != GENERATOR_KEY}
    figures = {
        "classes": _draw_class_counts(class_sample_counts),
        "quality": _draw_histograms(dataset.quality),
        "parameters": _draw_histograms(
            {name: column for name, column in dataset.parameters.items() if not name.endswith("seed")}
        ),
        "levels": _draw_signal_levels(dataset),
        "sample": draw_sample(dataset),
    }
    write_page = render_page(
        "card.html",
        figures,
        title=publication.get("title") or description or dataset.name,
        description=description if "title" in publication else None,
        publication=publication,
        arrays=[dataset.get_column(name) for name in dataset.names],
        is_generated=GENERATOR_KEY in dataset.recipe,
        summary=summary,
        attributes=dataset.attributes,
        classes=class_sample_counts,
        inputs=inputs.hashes,
        recipe=json.dumps(recipe_tables, indent=2, ensure_ascii=False) if inputs.tables else "",
    )
    output.write(write_page)


def _create_panels(titles: list[str]) -> tuple[Figure, list[Axes]]:
    titles = titles[:_MAX_PANEL_COUNT]
    column_count = min(len(titles), _MAX_COLUMN_COUNT)
    row_count = -(-len(titles) // column_count)
    figure = Figure((3 * column_count + 0.2, 2.4 * row_count + 0.3), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title[-38:], fontsize="medium", parse_math=False)
        axes.locator_params(axis="y", integer=True)
    figure.supylabel("samples", fontsize="medium")
    return figure, panels


def _draw_class_counts(class_sample_counts: Mapping[str, Mapping[str, Mapping[str, int]]]) -> Figure | None:
    if not class_sample_counts:
        return None
    figure, panels = _create_panels(list(class_sample_counts))
    for axes, counts_by_class in zip(panels, class_sample_counts.values(), strict=False):
        bar_positions, bar_bottoms = np.arange(len(counts_by_class)), np.zeros(len(counts_by_class))
        for split in next(iter(counts_by_class.values())):
            heights = [split_counts[split] for split_counts in counts_by_class.values()]
            axes.bar(bar_positions, heights, bottom=bar_bottoms, color=_SPLIT_COLOURS[split], label=split or "usable")
            bar_bottoms += heights
        tick_labels = [name[:16] for name in counts_by_class]
        axes.set_xticks(bar_positions, tick_labels, parse_math=False, rotation=90 * (len("".join(tick_labels)) > 24))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize="small")
    return figure


def _draw_histograms(columns: Mapping[str, Column]) -> Figure | None:
    """Draw a histogram of each scalar numeric column that varies. Return None if there is none."""
    varying_columns: dict[str, Array] = {}
    for name, column in columns.items():
        if column.ndim == 1 and column.dtype.kind in "iuf":
            values = column[:]
            values = values[np.isfinite(values)]
            if values.size and np.ptp(values) > 1e-9 * np.abs(values).max():
                varying_columns[name] = values
    if not varying_columns:
        return None
    figure, panels = _create_panels(list(varying_columns))
    for axes, values in zip(panels, varying_columns.values(), strict=False):
        minimum, maximum = values.min(), values.max()
        if values.dtype.kind != "f" and maximum - minimum < 40:
            axes.hist(values, np.arange(minimum - 0.5, maximum + 1).tolist(), rwidth=0.8, color=_SPLIT_COLOURS["train"])
            axes.locator_params(axis="x", integer=True)
        elif 0 < 100 * minimum < maximum:
            axes.hist(values, np.geomspace(minimum, maximum, 25).tolist(), color=_SPLIT_COLOURS["train"])
            axes.set_xscale("log")
        else:
            axes.hist(values, 24, color=_SPLIT_COLOURS["train"])
            axes.locator_params(axis="x", nbins=4)
            axes.ticklabel_format(axis="x", scilimits=(-2, 4))
    return figure


def _draw_signal_levels(dataset: Dataset) -> Figure:
    """Draw the distribution of |S| at each frequency, over at most 200 samples spaced evenly through the dataset."""
    sample_count = min(len(dataset), 200, max(1, _MAX_READ_BYTES // dataset.s.row_bytes))
    s = dataset.s[np.linspace(0, len(dataset) - 1, sample_count).astype(int)]
    levels_db = to_decibels(np.moveaxis(s, 2, 0)).reshape(s.shape[2], -1)
    figure = Figure((7, 3), layout="constrained")
    axes = figure.add_subplot()
    if len(levels_db) == 1:
        axes.hist(levels_db[np.isfinite(levels_db)], 60, color=_SPLIT_COLOURS["train"])
        axes.set(xlabel=f"|S| at {dataset.frequency[0] / GHZ:g} GHz, dB", ylabel="entries")
    else:
        low_db, median_db, high_db = np.nanpercentile(levels_db, (5, 50, 95), axis=1)
        axes.fill_between(
            dataset.frequency / GHZ, low_db, high_db, color=_SPLIT_COLOURS["train"], alpha=0.25, label="5-95 %"
        )
        axes.plot(dataset.frequency / GHZ, median_db, color=_SPLIT_COLOURS["train"], label="median")
        axes.set(xlabel="frequency, GHz", ylabel="|S|, dB")
        axes.legend(fontsize="small")
    axes.set_title(f"all entries of {sample_count} sample{'s' * (sample_count > 1)}", fontsize="medium")
    return figure
