"""`show` and `compare`: figures of a scene, a result or a stored dataset."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emsim.core.errors import InputError
from emsim.datasets.recipes.loading import Source, is_dataset_path, load_scene
from emsim.datasets.storage.reader import Dataset, open_dataset
from emsim.simulation.result import Result
from emsim.workflows.cad_files import draw_cad_file, is_cad_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from emsim.visualisation.plot_data import PlotData

_ZOOM_LIMITS = 0.01, 1e4


def show(
    subject: Source | Dataset | Result,
    output: str | Path | None = None,
    *,
    plot: str | Sequence[str] = (),
    port: int | None = None,
    frequency_ghz: float | None = None,
    plane: str | None = None,
    zoom: float = 1,
    mesh: bool = False,
    view: int = 0,
    sample: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Figure":
    """Return a Matplotlib figure of a scene's cross-sections, or of the plots for which a result has the data.

    Args:
        subject: A `Scene`, `Recipe`, `Result`, `Dataset` or `skrf.Network`, the path of one, or a catalogue name.
        output: A .png, .jpg, .svg or .pdf file in which to save the figure.
        plot: For a result, one or more of "s", "smith", "impedance", "matrix", "pattern", "pattern-map",
            "near-field", "currents", "tissue" and "permittivity".
        port: The port or 2D transmitter, counted from 1, that is excited or that the cross-sections pass through.
        frequency_ghz: For a result, the frequency of the fields and of the markers. The default is the best match.
        plane: The one plane to draw: "xy", "xz" or "yz", or a position in mm such as "z=1.5".
        zoom: The magnification of cross-sections, near fields and currents, about the port.
        mesh: For a scene, whether to draw the solver's cells and its whole domain.
        view: The position of a moving array, counted from 0.
        sample: The index of the sample of a recipe or dataset.
        settings: For a scene, values to override, by key path, such as `{"mesh.cell_mm": 2}`.
    """
    from emsim.visualisation.sections import parse_plane  # Matplotlib is slow to import
    from emsim.visualisation.style import prepare_figure_output, save_figure

    prepared_output = prepare_figure_output(output)
    parsed_plane = None if plane is None else parse_plane(plane)
    if not _ZOOM_LIMITS[0] <= zoom <= _ZOOM_LIMITS[1]:
        raise InputError("zoom", f"cannot be {zoom:g}", "Choose from {:g} to {:g}.".format(*_ZOOM_LIMITS))
    if is_cad_path(subject):
        options = {"plot": plot, "port": port, "plane": plane, "zoom": zoom != 1, "mesh": mesh, "settings": settings}
        _reject_options(options, "a CAD file", "Show the scene that `emsim info` prints for it.")
        figure = draw_cad_file(Path(str(subject)))
    elif data := _load_plot_data(subject, sample, view):
        from emsim.visualisation.result_plot import draw_result

        _reject_options({"mesh": mesh}, "a result", "Show its scene.")
        figure = draw_result(data, [plot] if isinstance(plot, str) else plot, port, frequency_ghz, parsed_plane, zoom)
    else:
        from emsim.visualisation.scene_plot import draw_scene

        assert not isinstance(subject, Dataset | Result)
        _reject_options({"plot": plot, "frequency_ghz": frequency_ghz}, "a scene", "Simulate it, and show the result.")
        figure = draw_scene(load_scene(subject, settings, sample or 0), parsed_plane, zoom, mesh, port, view)
    return save_figure(figure, prepared_output)


def _reject_options(options: Mapping[str, Any], subject_kind: str, remedy: str) -> None:
    for name, value in options.items():
        if value:
            raise InputError(name, f"does not apply to {subject_kind}", remedy)


def _load_plot_data(subject: Any, sample: int | None, view: int) -> "PlotData | None":
    """Return the arrays of a result, a sample or a network, or None if `subject` is a scene or a recipe."""
    from emsim.visualisation.plot_data import PlotData

    if isinstance(subject, Result):
        return PlotData.from_result(subject, view)
    if isinstance(subject, Dataset):
        return PlotData.from_dataset(subject, sample, view)
    if is_dataset_path(subject):
        with open_dataset(subject, incomplete=True) as dataset:
            return PlotData.from_dataset(dataset, sample, view)
    if isinstance(subject, str | Path) and re.fullmatch(r"\.(ts|s\d+p)", Path(subject).suffix.lower()):
        from emsim.formats.touchstone import read_touchstone

        return PlotData.from_network(read_touchstone(subject), Path(subject).name)
    return PlotData.from_network(subject, subject.name or "") if hasattr(subject, "z0") else None


def compare(
    result: Result | Dataset | str | Path,
    files: Sequence[Any] = (),
    *,
    output: str | Path | None = None,
    sample: int | None = None,
) -> "Figure":
    """Return a Matplotlib figure of a result's S, together with that of Touchstone files.

    Args:
        result: A `Result`, a `Dataset`, a dataset's directory, or a .h5 file that emsim wrote.
        files: Touchstone files, `skrf.Network` objects or further results, with as many ports as `result`. They are
            renormalised to its port impedances.
        output: A .png, .jpg, .svg or .pdf file in which to save the figure.
        sample: The index of the one sample of a dataset to plot.
    """
    from emsim.visualisation.comparison import draw_curves
    from emsim.visualisation.style import prepare_figure_output, save_figure

    prepared_output = prepare_figure_output(output)
    subject = result if isinstance(result, Result | Dataset) else open_dataset(result, incomplete=True)
    return save_figure(draw_curves(subject, sample, files), prepared_output)
