"""`emsim.sar`: an exposure assessment, and its report, JSON and VTK files."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.devices import Device, resolve_device
from emsim.core.errors import InputError
from emsim.core.extras import require_extra
from emsim.core.machine import get_core_count
from emsim.core.output_kinds import EXPOSURE
from emsim.core.outputs import Writer, prepare_output, write_outputs
from emsim.datasets.recipes.loading import Source, add_error_context
from emsim.exposure.assessment import Assessment
from emsim.exposure.conditions import Conditions
from emsim.exposure.maps import SarMap
from emsim.exposure.worst_case import merge_assessments
from emsim.scene.solution import ProgressCallback, ignore_progress, scale_progress
from emsim.scene.toml_files import validate_tables
from emsim.workflows.sar_record import build_reproduction, describe_scene
from emsim.workflows.sar_variants import SceneVariant, load_variants

_PADDING_MM = 25  # exceeds the side of a 10 g cube


def sar(
    scene: Source,
    *,
    report: str | Path | None = None,
    output: str | Path | None = None,
    vtk: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    sample: int | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    count: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
    **conditions: Any,
) -> Assessment:
    """Assess the exposure of a 3D scene against the limits of the FCC, ICNIRP and IEEE.

    Args:
        scene: A `Scene`, a `Recipe`, a TOML file or a catalogue name.
        report: An .html file for a self-contained report.
        output: A .json file for the whole assessment.
        vtk: A .vtr or .vtk file for the maps of local, 1 g and 10 g SAR. It requires the extra `vtk`.
        settings: Values to override, by key path, such as `{"mesh.cell_mm": 2}`.
        sample: The index of the sample to assess, if `scene` is a recipe.
        vary: The values of each key over which the worst case is sought, such as `{"standoff_mm": [0, 2]}`. A key is a
            variable, a key path, or a placement key for all antennas.
        count: The number of samples of a recipe over which the worst case is sought.
        threads: The number of threads of the 3D solver. The default is the number of cores.
        device: Where to solve: "cpu", "cuda", or "auto", which is the CPU.
        progress: A function that is called with the completed fraction of the work.
        conditions: The source power, timing, excitation and standards, as keyword arguments.
    """
    validated_conditions = validate_tables(
        Conditions, {key: value for key, value in conditions.items() if value is not None}
    )
    for path, suffixes in ((report, (".html", ".htm")), (output, (".json",)), (vtk, (".vtr", ".vtk"))):
        if path is not None and Path(path).suffix.lower() not in suffixes:
            raise InputError(str(path), "has an unsupported suffix", f"End it in {' or '.join(suffixes)}.")
    outputs = {path: prepare_output(path, EXPOSURE) for path in (report, output, vtk) if path is not None}
    if vtk:
        require_extra("vtk", "pyvista")
    selected_device = resolve_device(device)
    inputs = load_variants(scene, settings, sample, vary or {}, count)
    reproduction = build_reproduction(inputs, validated_conditions, selected_device)
    with add_error_context(scene):
        assessment = _assess_variants(
            inputs.variants, validated_conditions, threads or get_core_count(), progress, selected_device
        )
    loaded_scene = inputs.variants[assessment.deciding_index].scene
    setup = describe_scene(loaded_scene, inputs) | assessment.setup
    assessment = replace(assessment, setup=setup, reproduction=reproduction)
    writers: dict[str | Path, Writer] = {}
    if output:
        writers[output] = lambda path: path.write_text(json.dumps(assessment.facts(), indent=2))
    if vtk:
        writers[vtk] = lambda path: _write_vtk(assessment.sar_map, path)
    if report:
        from emsim.visualisation.sar_report import render_report  # imports Matplotlib

        writers[report] = render_report(
            assessment, loaded_scene, Path(scene).stem if isinstance(scene, str | Path) else "scene"
        )
    write_outputs({outputs[path]: writer for path, writer in writers.items()})
    return assessment


def _assess_variants(
    variants: list[SceneVariant], conditions: Conditions, thread_count: int, progress: ProgressCallback, device: Device
) -> Assessment:
    """Return the assessment of a single scene, or the worst of several. All are checked before any is solved."""
    from emsim.simulation.exposure_assessment import assess_exposure, plan_exposure  # imports the solver

    if not variants[0].name:
        return assess_exposure(variants[0].scene, conditions, thread_count, progress, device)
    for name, _, scene in variants:
        with add_error_context(name):
            plan_exposure(scene, conditions, device)

    def assess_variant(index: int) -> tuple[str, dict[str, Any], Assessment]:
        (name, values, scene), fraction = variants[index], 1 / len(variants)
        with add_error_context(name):
            variant_progress = scale_progress(progress, index * fraction, fraction)
            return name, values, assess_exposure(scene, conditions, thread_count, variant_progress, device)

    return merge_assessments(map(assess_variant, range(len(variants))))


def _write_vtk(sar_map: SarMap, path: Path) -> None:
    """Write the local, 1 g and 10 g SAR, the density and the tissue classes as a rectilinear grid."""
    import pyvista  # slow to import

    from emsim.exposure import average_sar

    arrays = {
        "local_sar_w_kg": sar_map.local_w_kg,
        "density_kg_m3": sar_map.density_kg_m3,
        "tissue": sar_map.tissue_classes,
    }
    widths_mm = [np.diff(lines) for lines in sar_map.lines_mm]
    # Tissue that continues through the boundary is repeated beyond it, so that the boundary is not a surface.
    padding = sar_map.is_open_side.T * np.ceil(
        [_PADDING_MM / axis_widths_mm[[0, -1]] for axis_widths_mm in widths_mm]
    ).astype(int)
    widths_mm = [
        np.pad(axis_widths_mm, axis_padding, "edge")
        for axis_widths_mm, axis_padding in zip(widths_mm, padding, strict=True)
    ]
    local_w_kg, density_kg_m3 = (
        np.pad(cell_values, padding, "edge")
        for cell_values in (sar_map.local_w_kg, sar_map.density_kg_m3 * (sar_map.tissue_classes > 0))
    )
    window = tuple(
        slice(start, start + size) for start, size in zip(padding[:, 0], sar_map.tissue_classes.shape, strict=True)
    )
    for mass_g in (1, 10):
        arrays[f"sar_{mass_g}g_w_kg"] = (
            average_sar(local_w_kg, density_kg_m3, widths_mm, mass_g).values[window].astype("float32")
        )
    grid = pyvista.RectilinearGrid(*sar_map.lines_mm)
    grid.cell_data.update({name: values.ravel("F") for name, values in arrays.items()})
    grid.save(path)
