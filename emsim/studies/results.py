"""The settings that a study's analysis receives, and the tables and plots that it returns."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from emsim.core.constants import Array, Floats
from emsim.core.errors import InputError
from emsim.datasets.recipes.measurement import Measurement
from emsim.learn.metrics import Estimate
from emsim.learn.network_training import Examples, Network
from emsim.scene.solution import ProgressCallback

T = TypeVar("T")
Cell = str | float | Estimate | None
Split = tuple[Array, Array]
"""Training rows and test rows."""

_PROGRESS_INTERVAL_S = 10

ANALYSER_NOISE = Measurement(noise_db=-80, gain_db=0.02, phase_deg=0.2)
ANALYSER_NOISE_NOTE = "Noise is a floor of -80 dB and a drift of 0.02 dB and 0.2°, in training and in testing."
FIELD_NOISE = Measurement(snr_db=30)
FIELD_NOISE_NOTE = "Noise is 30 dB below each scan's RMS level, in training and in testing."


class Experiment(NamedTuple):
    """A network and the conditions of its training."""

    architecture: str
    measurement: Measurement | None = None
    has_shuffled_labels: bool = False


@dataclass(frozen=True)
class StudyRun:
    size: str
    output_directory: Path
    seed: int
    device: str
    max_epochs: int | None
    """If set, it overrides each study's limit."""
    log_message: Callable[[str], None]
    measurement_directory: Path | None = None
    """The measured scans of a study that tests on them."""

    def select_by_size(self, *, tiny: T, quick: T, paper: T) -> T:
        return {"tiny": tiny, "quick": quick, "paper": paper}[self.size]

    @property
    def draw_count(self) -> int:
        """The number of bootstrap resamplings."""
        return self.select_by_size(tiny=20, quick=2000, paper=2000)

    def train_network(
        self, architecture: str, training: Examples, validation: Examples | None, max_epochs: int | None, **options: Any
    ) -> Network:
        network = Network(architecture, options, self.max_epochs or max_epochs, self.seed, self.device)
        checkpoint_directory = self.output_directory / "checkpoints"
        return network.fit(*training, validation, checkpoint_directory, self.create_progress_logger(architecture))

    def create_progress_logger(self, title: str) -> ProgressCallback:
        """Return a callback that logs the completed fraction at most once per `_PROGRESS_INTERVAL_S`."""
        last_log_time_s = time.monotonic()

        def log_progress(fraction: float) -> None:
            nonlocal last_log_time_s
            if time.monotonic() - last_log_time_s > _PROGRESS_INTERVAL_S:
                last_log_time_s = time.monotonic()
                self.log_message(f"{title}: {fraction:.0%}")

        return log_progress

    def shuffle_labels(self, labels: Array) -> Array:
        return np.random.default_rng(self.seed).permutation(labels)

    def generate_splits(self, labels: Array, groups: Array, fold_count: int, split_count: int) -> Iterator[Split]:
        """Yield `split_count` folds of repeated stratified cross-validation. No group is on both sides of a split."""
        min_group_count = min(len(np.unique(groups[labels == label])) for label in (0, 1))
        if min_group_count < 3:
            cause = f"leaves a class with {min_group_count} groups, and cross-validation requires at least 3"
            raise InputError("count", cause, "Generate more samples.")
        fold_count = min(fold_count, min_group_count)
        for first_index in range(0, split_count, fold_count):
            seed = int(np.random.default_rng([self.seed, first_index]).integers(2**32))
            splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
            yield from list(splitter.split(labels, labels, groups))[: split_count - first_index]


class Table(NamedTuple):
    """The field names are keys in findings.json."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Curves(NamedTuple):
    title: str
    x_label: str
    y_label: str
    lines: dict[str, tuple[Array, Array]]
    is_parity: bool = False
    """True for points that should lie on y = x."""


class Bars(NamedTuple):
    title: str
    scores: dict[str, Estimate]


class Overlays(NamedTuple):
    """Probability maps drawn over the anatomy, with a row for each model."""

    title: str
    axes_mm: tuple[Floats, Floats]
    tissue: Array
    maps: dict[str, Array]


Plot = Curves | Bars | Overlays


@dataclass
class StudyResults:
    """The result of `emsim.reproduce`."""

    headline_scores: list[tuple[str, float | None, Estimate]] = field(default_factory=list)
    """The main scores, as (name, the paper's value if it has one, this run's estimate)."""
    tables: list[Table] = field(default_factory=list)
    """The tables of the report, apart from the headline scores."""
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """The notes of the report."""
    has_paper: bool = True
    """Whether the study reproduces a paper."""

    def build_summary_table(self) -> Table:
        title = "Beside the paper" if self.has_paper else "Scores"
        return Table(title, ("Figure", "Paper", "Ours (95 % interval)"), self.headline_scores)


def format_cell(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        interval = f" ({cell.low:.3g} to {cell.high:.3g})" if np.isfinite(cell.low) else ""
        return format_cell(cell.value) + interval
    if cell is None or isinstance(cell, str):
        return cell or ""
    return f"{cell:.4g}" if np.isfinite(cell) else "undefined"
