"""Helpers that run a study's analysis on given datasets, and read its results."""

from emsim.studies.registry import ANALYSES
from emsim.studies.results import StudyRun


def run_analysis(study, datasets, output_directory, max_epochs=None):
    return ANALYSES[study](datasets, StudyRun("tiny", output_directory, 0, "cpu", max_epochs, lambda message: None))


def get_headline_scores(results):
    return {name: estimate.value for name, _, estimate in results.headline_scores}


def get_table(results, title_prefix):
    (table,) = (table for table in results.tables if table.title.startswith(title_prefix))
    return table


def get_table_scores(results, title_prefix, column_name):
    """Return one column of estimates, as values by row name."""
    table = get_table(results, title_prefix)
    return {row[0]: row[table.columns.index(column_name)].value for row in table.rows}


def list_checkpoints(output_directory):
    """Return the checkpoint names. Each hashes all the data that its network and its scaling were fitted on."""
    names = sorted(path.name for path in (output_directory / "checkpoints").iterdir())
    assert names
    return names
