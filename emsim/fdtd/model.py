"""Discretisation and validation of a layout for the 3D solver."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from emsim.core.constants import Floats, Integers, Mask
from emsim.core.devices import require_gpu_memory
from emsim.core.errors import InputError
from emsim.core.machine import require_memory
from emsim.fdtd.conductors.factors import CorrectionFactors
from emsim.fdtd.conductors.loss.discretisation import ConductorLoss, discretise_conductor_loss
from emsim.fdtd.conductors.metal_edges import Metal, discretise_metal
from emsim.fdtd.conductors.singularities import compute_singularity_corrections
from emsim.fdtd.dielectrics.barriers import Barriers, find_barriers
from emsim.fdtd.dielectrics.dispersion_correction import compute_permittivity_scales
from emsim.fdtd.dielectrics.media import EdgeMedia, sample_media
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.lanes import LANES
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.mesh.symmetry import ReducedGrid
from emsim.fdtd.mesh.time_step import compute_stable_step_s
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.sources.feeds import combine_feed
from emsim.fdtd.sources.lumped import Shunt, make_conductor_shunts, make_load_shunt, require_separate_branches
from emsim.fdtd.sources.plane_wave import discretise_current_sheet
from emsim.fdtd.sources.ports import PortEdges, discretise_lumped_element, make_coaxial_backing
from emsim.fdtd.wave_ports.discretisation import add_magnetic_walls, build_sheets, extend_guides
from emsim.fdtd.wave_ports.extension import GuideMedia
from emsim.fdtd.wave_ports.sheet import PortSheet
from emsim.geometry.volume import Volume
from emsim.materials.debye_fit import DebyeFit, fit_debye
from emsim.materials.model import DEFAULT_MAX_FIT_ERROR
from emsim.scene.layout import Layout

_logger = logging.getLogger(__name__)

_MAX_FREQUENCY_RATIO = 1000


@dataclass(frozen=True, eq=False)
class Model:
    """A layout on a grid: its materials, metal, sources and time step."""

    layout: Layout
    grid: Grid
    reduced_grid: ReducedGrid
    fit: DebyeFit
    media: EdgeMedia
    metal: Metal
    barriers: Barriers
    conductor_loss: ConductorLoss
    ports: list[PortEdges]
    """The edges of each feed."""
    receivers: list[PortEdges]
    """The ports, followed by the probe of a plane wave or by those of the `sheets`."""
    sources: list[tuple[Integers, Floats]]
    """The edges and current density of each excitation."""
    shunts: list[Shunt]
    electric_corrections: CorrectionFactors
    """The factors on ε beside metal."""
    magnetic_corrections: CorrectionFactors
    """The factors on 1/μ beside metal."""
    step_s: float
    subgrids: tuple["Subgrid", ...] = ()
    """The boxes that have their own mesh. The other fields then describe the coarse grid, without those boxes."""
    is_subgrid: bool = False
    """If true, the grid ends in magnetic walls, and the one absorbing cell beyond each is inactive."""
    sheets: Mapping[str, PortSheet] = field(default_factory=dict)
    """The sheet of each wave port, by the port's name."""

    def list_parts(self) -> list["Model"]:
        """Return this model, followed by the model of each subgrid."""
        return [self, *(subgrid.model for subgrid in self.subgrids)]

    @property
    def cell_count(self) -> int:
        """The number of cells that the kernel stores, in all grids."""
        return sum(part.reduced_grid.cell_count for part in self.list_parts())

    @property
    def update_count(self) -> int:
        """The number of cell updates in one time step, including the subgrids' substeps."""
        fine_counts = (subgrid.substep_count * subgrid.model.cell_count for subgrid in self.subgrids)
        return self.reduced_grid.cell_count + sum(fine_counts)


@dataclass(frozen=True, eq=False)
class Subgrid:
    """A box of the coarse grid that has its own mesh and time step."""

    model: Model
    """Its ports are those of the whole scene. The ones outside the box have no edges."""
    node_bounds: Integers
    """The box's lowest and highest node in the coarse grid: (side, axis)."""
    substep_count: int
    """The number of its time steps in one step of the coarse grid."""


def discretise_layout(layout: Layout, thread_count: int = 1) -> Model:
    """Generate a grid, verify that the solve fits in memory, and discretise `layout` on that grid."""
    grid = make_grid(layout)
    require_solve_memory(layout, grid)
    return discretise_on_grid(layout, grid, thread_count, compute_permittivity_scales(layout, grid))


def require_solve_memory(layout: Layout, grid: Grid) -> None:
    """Raise ResourceError if a solve on `grid` and its subgrids does not fit in memory."""
    pole_count = len(fit_materials(layout).relaxation_times_s)
    description = f"{' × '.join(map(str, grid.shape))} cells, the finest for {grid.limiting_feature},"
    remedy = 'Check the sizes and their units, lower the highest frequency, or use accuracy = "draft".'
    require_memory(estimate_memory_bytes(layout, grid, pole_count), "mesh", description, remedy)
    if layout.device == "cuda":
        require_gpu_memory(estimate_memory_bytes(layout, grid, pole_count, field_copy_count=2), description)
    _logger.debug("Discretising %s with %d Debye poles", description, pole_count)


def discretise_on_grid(
    layout: Layout,
    grid: Grid,
    thread_count: int,
    permittivity_scales: Floats,
    covers_scene: bool | Mask = True,
    uncoupled_edges: Sequence[Integers] = (),
) -> Model:
    """Discretise `layout` on `grid`, with each material's permittivity multiplied by its `permittivity_scales`.

    If `covers_scene` is false, the grid is a subdomain, and dielectrics may lie outside it. It may have a value for
    each material index. The nodes of `uncoupled_edges` get no couplings.
    """
    fit, mirror_planes = fit_materials(layout), layout.symmetry.get_walls_by_axis()
    metal = discretise_metal(layout.bodies, grid, layout.lumped_ports.values(), mirror_planes)
    lumped_edges = {
        name: discretise_lumped_element(name, port, port.resistor_ohm, grid, metal)
        for name, port in layout.lumped_ports.items()
    }
    shunts = {name: Shunt(port.edges, port.conductivity, 1) for name, port in lumped_edges.items()}
    for name, load in layout.loads.items():
        lumped_edges[name] = discretise_lumped_element(name, load, 1, grid, metal)
        shunts[name] = make_load_shunt(load, lumped_edges[name])
    require_separate_branches(shunts)
    backing_factors = [
        group for name, port in layout.lumped_ports.items() for group in make_coaxial_backing(name, port, grid)
    ]
    backing_factors += [group for element in lumped_edges.values() for group in element.face_factors]
    pins = [pin for element in lumped_edges.values() for pin in element.pins]
    electric_corrections, magnetic_corrections = compute_singularity_corrections(
        layout, grid, metal, pins, backing_factors
    )
    barriers = find_barriers(
        metal, grid, [electric_corrections.locations, *(shunt.edges for shunt in shunts.values()), *uncoupled_edges]
    )
    media = sample_media(layout, grid, fit, thread_count, permittivity_scales, covers_scene, barriers)
    conductor_loss = discretise_conductor_loss(layout, grid, metal, magnetic_corrections)
    sections, guide = extend_guides(
        layout, grid, GuideMedia(media, metal, conductor_loss, electric_corrections), lumped_edges
    )
    metal, conductor_loss = guide.metal, guide.conductor_loss
    opaque_metal = replace(metal, edges=conductor_loss.zero_field_edges)
    step_s = compute_stable_step_s(
        grid, media.min_permittivity, opaque_metal, guide.electric_corrections, conductor_loss.magnetic_corrections
    )
    if requested_step_ps := layout.mesh.time_step_ps:
        if requested_step_ps > step_s * 1.000001e12:
            cause = f"{requested_step_ps:g} ps is above the stable limit of {step_s * 1e12:.4g} ps"
            raise InputError("mesh.time_step_ps", cause, "Lower mesh.time_step_ps, or omit it.")
        step_s = requested_step_ps * 1e-12
    _logger.debug("The time step is %.4g ps", step_s * 1e12)
    sheets = build_sheets(sections, guide, fit.relaxation_times_s, layout.frequencies_hz, step_s)
    electric_corrections, magnetic_corrections = add_magnetic_walls(sections, guide)
    shunts |= {name: Shunt(sheet.port_edges.edges, sheet.port_edges.conductivity, 1) for name, sheet in sheets.items()}
    ports = [
        sheets[feed[0]].port_edges
        if feed[0] in sheets
        else combine_feed([layout.lumped_ports[name] for name in feed], [lumped_edges[name] for name in feed])
        for feed in layout.feed_port_names
    ]
    receivers = ports + [probe for sheet in sheets.values() for probe in sheet.probes]
    sources = [(port.edges, port.current_density) for port in ports]
    if layout.plane_wave:
        probe, current_density = discretise_current_sheet(
            layout.plane_wave, layout.bodies, layout.compute_content_bounds().mean(axis=0), grid
        )
        receivers, sources = [*ports, probe], [(probe.edges, current_density)]
    metal_shunts = make_conductor_shunts(conductor_loss, step_s)
    reduced_grid = ReducedGrid(grid, mirror_planes)
    model = Model(
        layout,
        grid,
        reduced_grid,
        fit,
        media,
        metal,
        barriers,
        conductor_loss,
        ports,
        receivers,
        sources,
        [*shunts.values(), *metal_shunts],
        electric_corrections,
        magnetic_corrections,
        step_s,
        sheets=sheets,
    )
    if reduced_grid.planes:
        _require_symmetric_model(model, list(shunts.values()))
    return model


def _require_symmetric_model(model: Model, shunts: list[Shunt]) -> None:
    model.reduced_grid.require_symmetric_geometry(model.layout, model.metal)
    angular_frequency = 2 * np.pi * model.layout.frequencies_hz[-1]
    for axis in model.reduced_grid.planes:
        for port_number, (edges, current_density) in enumerate(model.sources, start=1):
            name = "the plane wave" if model.layout.plane_wave else f"port {port_number}"
            model.reduced_grid.require_symmetric_values(axis, name, edges, current_density, is_signed=True)
        if shunts:
            conductivities = np.concatenate(
                [shunt.conductivity_scales * abs(shunt.compute_admittance(angular_frequency)) for shunt in shunts]
            )
            edges = np.concatenate([shunt.edges for shunt in shunts])
            model.reduced_grid.require_symmetric_values(axis, "a port or load", edges, conductivities, is_signed=False)


def fit_materials(layout: Layout) -> DebyeFit:
    """Fit Debye poles to all materials over the band, and reject a material whose fit error is too large."""
    min_frequency_hz, max_frequency_hz = map(float, layout.frequencies_hz[[0, -1]])
    if max_frequency_hz > _MAX_FREQUENCY_RATIO * min_frequency_hz:
        cause = f"span a ratio above 1:{_MAX_FREQUENCY_RATIO}, which a single pulse cannot excite"
        raise InputError("frequencies", cause, "Raise the lowest frequency, or split the band.")
    basis_materials = frozenset(layout.fixed_materials.values())
    fit = fit_debye(
        tuple(layout.materials.values()),
        min_frequency_hz,
        max_frequency_hz,
        ACCURACY_SETTINGS[layout.accuracy].fit_tolerance / max(layout.mesh.refinement, 1) ** 2,
        basis_materials,
    )
    for (name, material), error in zip(layout.materials.items(), fit.max_relative_errors, strict=True):
        if error > (max_error := material.max_fit_error or DEFAULT_MAX_FIT_ERROR):
            cause = f"is not causal over this band: its fit error is {error:.1%}, and max_fit_error is {max_error:g}"
            remedy = "Check its values, give it poles, narrow the band, or raise its max_fit_error to accept the fit."
            raise InputError(f"materials.{name}", cause, remedy)
    return fit


def estimate_memory_bytes(layout: Layout, grid: Grid, pole_count: int, field_copy_count: int = 1) -> float:
    """Return an upper bound in bytes for the fields, absorbing layer, monitors, pole state and voxel media.

    A GPU needs `field_copy_count` = 2.
    """

    def count_cells(bounds: np.ndarray) -> float:
        return float(np.prod(np.diff(grid.find_nearest_nodes(bounds), axis=0) + 1.0))

    cell_count = float(np.prod(grid.chunk_shape, dtype=float)) * LANES
    absorber_fraction = float(np.sum(grid.absorber_cell_counts.sum(axis=0) / grid.shape))
    dispersive_cell_count = 0.0 if layout.materials[layout.background].is_constant else cell_count
    voxel_cell_count = 0.0
    for body in layout.background_bodies:
        if not body.is_metal and not all(layout.materials[name].is_constant for name in body.mixture_table.materials):
            dispersive_cell_count += count_cells(body.geometry.get_extended_bounds())
        if isinstance(body.geometry, Volume):
            voxel_cell_count += count_cells(body.geometry.get_extended_bounds())
    # The monitors' size assumes that every cell is lossy.
    monitor_bytes_per_cell = 48 * (len(layout.fields.frequencies_ghz) + 2) if layout.fields else 0
    bytes_per_cell = 4 + field_copy_count * (24 + 16 * absorber_fraction) + monitor_bytes_per_cell
    pole_term_count = pole_count * min(dispersive_cell_count, cell_count)
    voxel_term_count = (6 + 2 * pole_count) * min(voxel_cell_count, cell_count)
    subgrid_bytes = sum(estimate_memory_bytes(layout, box.grid, pole_count) for box in grid.boxes)
    return cell_count * bytes_per_cell + 12 * (pole_term_count + voxel_term_count) + subgrid_bytes
