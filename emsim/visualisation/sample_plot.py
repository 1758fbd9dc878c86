"""The short figure of one stored sample: its tissue map and its S."""

from matplotlib.figure import Figure

from emsim.datasets.storage.reader import Dataset
from emsim.visualisation.plot_data import PlotData
from emsim.visualisation.result_plot import draw_result, list_available_plots

_SHORT_PLOTS = "tissue", "permittivity", "s", "matrix"


def draw_sample(dataset: Dataset, sample_index: int | None = None) -> Figure:
    """Draw the sample with the index `sample_index`, or by default the first sample that has a tumour."""
    data = PlotData.from_dataset(dataset, sample_index)
    return draw_result(data, [name for name in list_available_plots(data) if name in _SHORT_PLOTS])
