"""The workflow of a study: data generation, analysis and the report."""

import json
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emsim.core.machine import get_core_count
from emsim.core.output_kinds import STUDY
from emsim.core.outputs import prepare_output, write_outputs
from emsim.datasets.execution.generation import ProgressCallback, generate
from emsim.learn import require_libraries
from emsim.visualisation.pages import render_page

if TYPE_CHECKING:
    from emsim.studies.results import StudyResults

REPORT_FILE = "report.html"


def reproduce(
    study: str,
    output: str | Path,
    *,
    size: str = "quick",
    measurements: str | Path | None = None,
    count: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
    log_message: Callable[[str], None] = lambda text: None,
    progress: Callable[[str], AbstractContextManager[ProgressCallback | None]] = lambda name: nullcontext(),
) -> "StudyResults":
    """Generate a study's data, train its models, and compare the scores with the paper's.

    Repeating the call resumes both generation and training. It requires the extra `learn`.

    Args:
        study: "tumour-maps", "conformal-array", "lymph-nodes", "metasurface", "breast-density" or "sim-to-real".
            "lymph-nodes-a", "lymph-nodes-b" and "lymph-nodes-c" each select one part of that study.
        output: The directory for the datasets, the models, report.html and findings.json.
        size: "tiny", "quick" or "paper".
        measurements: For "sim-to-real", the directory of the measured BRIGID scans.
        count: The number of samples, which overrides that of `size`.
        seed: The seed of the data and the models.
        settings: Values to override in the study's recipes, by key path.
        epochs: The maximum number of training epochs of each network.
        workers: The number of local worker processes. The default follows from the cores and the memory.
        scheduler: The address of a running Dask scheduler on which to generate the data.
        device: Where to solve and train: "cpu", "cuda" or "auto". "auto" solves on the CPU.
        log_message: A function that is called with each status message of the analysis.
        progress: A function that takes a dataset's name and returns a context manager. That yields None, or a progress
            function as for `generate`.
    """
    require_libraries()
    from emsim.learn.network_training import resolve_torch_device
    from emsim.studies.registry import ANALYSES, load_study_recipes, require_measurements
    from emsim.studies.results import StudyRun, format_cell
    from emsim.visualisation.study_plots import draw_plot

    output_directory, start_time_s, torch_device = Path(output), time.perf_counter(), resolve_torch_device(device)
    recipes, datasets = load_study_recipes(study, size, settings or {}, count, seed), {}
    require_measurements(study, measurement_directory := Path(measurements) if measurements else None)
    report_output, json_output = (
        prepare_output(output_directory / name, STUDY) for name in (REPORT_FILE, "findings.json")
    )
    for name, recipe in recipes.items():
        with progress(name) as report_progress:
            datasets[name] = generate(
                recipe,
                output_directory / name,
                workers=workers,
                scheduler=scheduler,
                device=device,
                progress=report_progress,
            )
    generation_end_time_s = time.perf_counter()
    run = StudyRun(size, output_directory, seed or 0, torch_device, epochs, log_message, measurement_directory)
    results = ANALYSES[study](datasets, run)
    tables = [results.build_summary_table(), *results.tables]
    write_report = render_page(
        "study.html",
        {plot.title: draw_plot(plot) for plot in results.plots},
        title=f"{study}, at the {size} size",
        size=size,
        has_paper=results.has_paper,
        tables=[table._asdict() | {"rows": [list(map(format_cell, row)) for row in table.rows]} for table in tables],
        notes=results.notes,
        datasets={
            name: {
                "sample_count": len(dataset),
                "excluded_count": dataset.count_excluded_samples(),
                "recipe": dataset.recipe,
            }
            for name, dataset in datasets.items()
        },
        changes=dict(settings or {}) | {key: value for key, value in (("count", count), ("epochs", epochs)) if value},
        seconds=(generation_end_time_s - start_time_s, time.perf_counter() - generation_end_time_s),
        machine=f"{get_core_count()} {platform.machine()} cores, with networks on the device '{torch_device}'",
    )
    # The second pass turns NaN, which is not valid JSON, into null.
    json_tables = json.loads(
        json.dumps([table._asdict() for table in tables], default=float), parse_constant=lambda _: None
    )
    json_text = json.dumps({"study": study, "size": size, "tables": json_tables})
    write_outputs({report_output: write_report, json_output: lambda path: path.write_text(json_text, encoding="utf-8")})
    for dataset in datasets.values():
        dataset.close()
    return results
