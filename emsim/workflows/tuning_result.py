"""The result and the history of a tuning."""

import csv
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emsim.core.constants import Complexes
from emsim.core.display import render_html_table
from emsim.core.output_kinds import OutputKind
from emsim.simulation.result import Result
from emsim.simulation.scene import Scene

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEADING_COLUMNS = ("run", "worst_reflection_db", "error")


def _is_history(path: Path) -> bool:
    """emsim ends each line with CR LF, and quotes all text, which a spreadsheet does not when it saves the file."""
    with path.open("rb") as file:
        return file.readline(100).startswith(",".join(f'"{name}"' for name in _LEADING_COLUMNS).encode())


TUNING_HISTORY = OutputKind("tuning-history", "the history of a tuning", {"csv": _is_history})


@dataclass(frozen=True, eq=False)
class TuningRun:
    """One simulation of a tuning."""

    values: dict[str, float]
    """The value for each key of `bounds`."""
    worst_db: float
    """The highest reflection in the band. It is NaN if the run failed."""
    reflection: Complexes | None = field(repr=False)
    """The port's reflection at each frequency, in the view that is worst in the band. It is None if the run failed."""
    error: str = ""
    """The cause, if the run failed."""


def format_history(history: list[TuningRun]) -> str:
    """Return a CSV table with a row for each run."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    # A spreadsheet would read a heading that starts with a sign as a formula.
    writer.writerow([*_LEADING_COLUMNS, *(f" {key}" if key[0] in "+-" else key for key in history[0].values)])
    writer.writerows(
        [number, round(run.worst_db, 3), run.error, *run.values.values()] for number, run in enumerate(history, 1)
    )
    return text.getvalue()


@dataclass(frozen=True, eq=False)
class TuningResult:
    """The result of `emsim.tune`."""

    values: dict[str, float]
    """The best value for each key of `bounds`."""
    worst_db: float
    """The highest reflection in the band, with those values."""
    scene: Scene = field(repr=False)
    """The scene with those values."""
    runs: int
    """The number of runs."""
    result: Result = field(repr=False)
    """The simulation of `scene`."""
    history: list[TuningRun] = field(repr=False)
    """Every run, in order."""
    bounds: dict[str, tuple[float, float]] = field(repr=False)
    """The limits of each value."""
    band_ghz: tuple[float, float] = field(repr=False)
    """The ends of the band."""
    port: int = field(repr=False)
    """The port that was matched, counted from 1."""

    def summarise(self) -> dict[str, Any]:
        """Return the summary that `emsim tune` prints."""
        failed_count = sum(bool(run.error) for run in self.history)
        summary = {"best": self.values, "worst_reflection_db": self.worst_db, "runs": self.runs}
        return summary | ({"failed_runs": failed_count} if failed_count else {})

    def _repr_html_(self) -> str:
        return render_html_table(self.summarise(), "TuningResult")

    def plot(self, output: str | Path | None = None) -> "Figure":
        """Return a Matplotlib figure of the history: the reflection, its worst value in the band, and the values.

        Args:
            output: A .png, .jpg, .svg or .pdf file in which to save the figure.
        """
        from emsim.visualisation.style import prepare_figure_output, save_figure  # Matplotlib is slow to import
        from emsim.visualisation.tuning_plot import draw_tuning_history

        prepared_output = prepare_figure_output(output)
        figure = draw_tuning_history(self.history, self.result.frequency_hz, self.band_ghz, self.port)
        return save_figure(figure, prepared_output)
