"""Tumour probability maps from a scattering matrix, by the study's U-Net and by modal-net."""

import numpy as np

from emsim.datasets.storage.reader import SPLITS, Dataset
from emsim.learn.examples import extract_features, read_target
from emsim.learn.features import Matrices
from emsim.learn.scoring import score_maps
from emsim.learn.setups import read_map_axes_mm, require_uniform_ring
from emsim.studies.results import (
    FIELD_NOISE,
    FIELD_NOISE_NOTE,
    Cell,
    Curves,
    Experiment,
    Overlays,
    StudyResults,
    StudyRun,
    Table,
)

_PAPER_SCORES = {"accuracy": 0.9995, "median_centre_error_mm": 9, "soft_dice": 0.144, "ncc": 0.337, "nrmse": 0.809}
_SCORE_NAMES = (*_PAPER_SCORES, "median_peak_error_mm")
_ARCHITECTURES = ("unet", "modal-net")
_EXPERIMENTS = {name: Experiment(name) for name in _ARCHITECTURES} | {
    "unet, with noise": Experiment("unet", FIELD_NOISE),
    "modal-net, with noise": Experiment("modal-net", FIELD_NOISE),
    "modal-net, shuffled labels": Experiment("modal-net", has_shuffled_labels=True),
}
_CONTROL_SCORE_NAMES = ("accuracy", "soft_dice")
_PLOTTED_SLICE_COUNT = 6


def analyse_datasets(datasets: dict[str, Dataset], run: StudyRun) -> StudyResults:
    (dataset,) = datasets.values()
    require_uniform_ring(dataset)
    subsets, axes_mm = {split: dataset[split] for split in SPLITS}, read_map_axes_mm(dataset)
    masks = {split: read_target(subset, "tumour_mask") for split, subset in subsets.items()}
    test_masks, test_groups = masks["test"], subsets["test"].group
    density_classes = read_target(subsets["test"], "density_class")
    width, max_epochs = run.select_by_size(tiny=(4, 2), quick=(8, None), paper=(16, None))
    plotted_rows = np.flatnonzero(test_masks.any(axis=(1, 2)))[:_PLOTTED_SLICE_COUNT]
    scores, networks, plotted_maps, class_rows = {}, {}, {}, list[list[Cell]]()
    for title, (architecture, measurement, has_shuffled_labels) in _EXPERIMENTS.items():
        if title == "unet, with noise" and (run.size, run.device) == ("paper", "cpu"):  # it would take an hour
            continue
        run.log_message(f"Training {title}")
        inputs = {split: extract_features(subsets[split], Matrices().transform, measurement) for split in SPLITS}
        training, validation = (
            (inputs[split], run.shuffle_labels(masks[split]) if has_shuffled_labels else masks[split])
            for split in ("train", "validation")
        )
        options = {"width": width} if architecture == "unet" else {}
        networks[title] = run.train_network(architecture, training, validation, max_epochs, **options)
        maps = networks[title].predict(inputs["test"])
        scores[title] = score_maps(test_masks, maps, axes_mm, test_groups, run.draw_count)
        if title not in _ARCHITECTURES:
            continue
        plotted_maps[title] = maps[plotted_rows]
        for density_class in np.unique(density_classes):
            in_class = density_classes == density_class
            class_scores = score_maps(
                test_masks[in_class], maps[in_class], axes_mm, test_groups[in_class], run.draw_count
            )
            class_rows.append([f"{title}, class {density_class}", *(class_scores[key] for key in _SCORE_NAMES)])

    error_ratio, dice_ratio = (
        scores["modal-net"][key].value / scores["unet"][key].value for key in ("median_centre_error_mm", "soft_dice")
    )
    control_titles = [title for title in scores if title not in _ARCHITECTURES]
    rows: list[list[Cell]] = [
        [
            title,
            *(scores[title][key] for key in _SCORE_NAMES),
            f"{len(network.history_)}{'' if network.has_converged_ else ', cut short'}",
        ]
        for title, network in networks.items()
    ]
    validation_losses = {
        title: (np.arange(len(network.history_)) + 1, network.history_[:, 1]) for title, network in networks.items()
    }
    tissue_maps = subsets["test"].labels["tissue"][plotted_rows]
    return StudyResults(
        [
            *(
                (f"{name}: {key}", paper_value, scores[name][key])
                for name in _ARCHITECTURES
                for key, paper_value in _PAPER_SCORES.items()
            ),
            *(
                (f"{title}: {key}", None, scores[title][key])
                for title in control_titles
                for key in _CONTROL_SCORE_NAMES
            ),
        ],
        [
            Table("Each network on the test split", ["Network", *_SCORE_NAMES, "Epochs"], rows),
            Table("By density class", ["Network", *_SCORE_NAMES], class_rows),
        ],
        [
            Overlays("The first diseased test slices", axes_mm, tissue_maps, plotted_maps),
            Curves("Validation loss", "epoch", "binary cross-entropy", validation_losses),
        ],
        [
            f"modal-net has {error_ratio:.2f} times the centre error of unet and {dice_ratio:.2f} times its soft Dice.",
            "modal-net keeps only its most probable regions. The peak error compares the networks without that step.",
            f"The first level of the U-Net has {width} channels. A run that is cut short had not converged.",
            "With shuffled labels, chance is an accuracy of 0.5, and a map that is the same for every slice.",
            FIELD_NOISE_NOTE,
        ],
    )
