"""The commands train, predict and reproduce."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from emsim.cli.options import device_type, path_type, settings_option, workers_option

if TYPE_CHECKING:
    from emsim.learn.model import Model

_device_option = click.option(
    "--device", type=device_type, default="auto", help="Where networks run. auto is a GPU if torch finds one."
)
_epochs_option = click.option("--epochs", type=click.IntRange(1), help="The maximum number of training epochs.")
_SEED_TYPE = click.IntRange(0, 2**32 - 1)


@click.command("train")
@click.argument("model", help="The kind of model, from the list above.")
@click.argument("data", metavar="DIR", help="A dataset's directory, or its .h5 file.")
@click.option("-o", "--output", type=path_type, help="The model's directory.  [default: runs/DIR-MODEL]")
@click.option("--target", multiple=True, help="The label or parameter to learn. Regressors take several.")
@click.option("--positive-class", help="The binary class that sensitivity refers to.")
@click.option(
    "--features",
    help="For classifiers: spectra, fourier, statistics or waveform. For them, the regressors and unet: image or "
    "inversion.  [default: spectra, or the network's own]",
)
@_epochs_option
@click.option("--seed", type=_SEED_TYPE, default=0, help="The seed of the model's initialisation and training.")
@_device_option
def train_model(model: str, data: str, output: Path | None, **options: Any) -> None:
    """Train a model on a dataset, or resume its training, and score it on the test split.

    \b
    Maps:         unet, modal-net
    Regressors:   abfs, se, cbam, transformer
    Pairs:        comparator
    Classifiers:  svm, knn, lda, qda, naive-bayes, tree, forest,
                  forest-ensemble, adaboost, xgboost, dnn, lstm, cnn
    """  # fmt: skip
    from emsim import learn
    from emsim.cli.default_names import choose_default_directory
    from emsim.cli.terminal import open_progress_bar, print_summary

    output = output or choose_default_directory(data, f"-{model}")
    with open_progress_bar(model) as progress:
        trained_model = learn.train(model, data, output, progress=lambda fraction: progress(fraction, 1), **options)
    print_summary(_summarise_training(trained_model))
    click.echo(f"Wrote {output}")


def _summarise_training(model: "Model") -> dict[str, Any]:
    from emsim.learn.metrics import Estimate
    from emsim.learn.targets import TARGET_MEANINGS
    from emsim.studies.results import format_cell

    summary: dict[str, Any] = {"target": model.targets}
    is_generated = bool(model.setup.hardware)
    if is_generated and (meanings := [TARGET_MEANINGS[name] for name in model.targets if name in TARGET_MEANINGS]):
        summary["meaning"] = meanings
    if missing_count := sum(model.missing_target_counts.values()):
        split_counts = ", ".join(f"{count:,} {split}" for split, count in model.missing_target_counts.items())
        summary["left out"] = f"{missing_count:,} samples to which the target does not apply ({split_counts})"
    if model.classes is not None:
        summary["classes"] = model.classes.tolist()
    if model.positive_class is not None:
        summary["positive class"] = model.positive_class
    scores = {name: format_cell(Estimate(**score)) for name, score in model.scores.items()}
    return summary | {"test scores, with 95 % intervals": scores or "none: no test samples"}


@click.command("predict")
@click.argument("model", type=path_type, help="The directory that `emsim train` wrote.")
@click.argument("data", metavar="DIR", help="A dataset's directory, or its .h5 file.")
@click.option("-o", "--output", type=path_type, help="A .npz or .csv file.  [default: runs/DIR-by-MODEL.npz]")
@click.option("--split", help="Only this split.  [default: all usable samples]")
@_device_option
def predict_samples(model: Path, data: str, output: Path | None, **options: Any) -> None:
    """Apply the model that `emsim train` wrote to a dataset of the same set-up. It is not for diagnosis."""
    from emsim import learn
    from emsim.cli.default_names import choose_default_file
    from emsim.core.output_kinds import PREDICTIONS
    from emsim.datasets.storage.reader import open_dataset
    from emsim.learn.persistence.predictions import prepare_predictions, write_predictions

    model_directory = (model.parent if model.is_file() else model).resolve()
    output = output or choose_default_file([data, model_directory], f"-by-{model_directory.name}.npz", PREDICTIONS)
    trained_model, dataset = learn.load_model(model), open_dataset(data)
    prepared_output = prepare_predictions(output, trained_model, dataset)
    predictions = learn.predict(trained_model, dataset, **options)
    write_predictions(predictions, prepared_output)
    click.echo(f"Wrote {len(predictions['sample']):,} predictions to {output}")
    for limitation in trained_model.list_limitations(dataset, predictions["sample"]):
        click.echo(limitation, err=True)


@click.command("reproduce")
@click.argument("study", help="The name of the study.")
@click.option(
    "-o", "--output", type=path_type, help="The directory of the data and the report.  [default: runs/STUDY-SIZE]"
)
@click.option(
    "--size",
    type=click.Choice(["tiny", "quick", "paper"]),
    default="quick",
    show_default=True,
    help="The size of the study.",
)
@click.option("--count", type=int, help="The number of samples.  [default: that of the size]")
@click.option("--seed", type=_SEED_TYPE, help="The seed of the data and the models.")
@click.option("--measurements", type=path_type, metavar="DIR", help="For sim-to-real, the measured BRIGID scans.")
@settings_option
@_epochs_option
@workers_option
@click.option("--scheduler", metavar="ADDRESS", help="Generate on this running Dask scheduler.")
@click.option("--device", type=device_type, default="auto", help="Where to solve and train. auto solves on the CPU.")
def reproduce_study(study: str, output: Path | None, size: str, **options: Any) -> None:
    """Generate a study's data, train its models, and compare the scores with the paper's.

    STUDY is tumour-maps, conformal-array, lymph-nodes (or -a, -b or -c alone), metasurface, breast-density or
    sim-to-real.
    """
    from emsim.cli.default_names import choose_default_directory
    from emsim.cli.terminal import open_progress_bar, print_summary
    from emsim.workflows.reproduce import REPORT_FILE, reproduce

    output = output or choose_default_directory(study, f"-{size}")
    click.echo(f"Using the {size} size; --size chooses another.", err=True)
    results = reproduce(
        study,
        output,
        size=size,
        log_message=lambda text: click.echo(text, err=True),
        progress=lambda name: open_progress_bar(name, "samples"),
        **options,
    )
    from emsim.studies.results import format_cell

    rows = {
        name: f"{format_cell(paper_value):8}{format_cell(estimate)}"
        for name, paper_value, estimate in results.headline_scores
    }
    print_summary({"": "paper   ours (95 % interval)"} | rows)
    click.echo(f"Wrote {output / REPORT_FILE}")


COMMANDS = (train_model, predict_samples, reproduce_study)
