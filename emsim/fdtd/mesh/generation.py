"""Automatic mesh generation: the domain's bounds, and the cell sizes that each feature of a layout requires."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emsim.core.constants import AXES, Floats, Integers, Mask
from emsim.core.errors import InputError
from emsim.fdtd.conductors.conductor import (
    CONTACT_TOLERANCE_MM,
    Conductor,
    find_wall_positions,
    is_half_space,
    list_conductors,
)
from emsim.fdtd.conductors.cuts import Cut, find_cuts, is_sampled_exactly
from emsim.fdtd.conductors.stitching import remove_stitching_vias
from emsim.fdtd.grid import Grid
from emsim.fdtd.kernels.lanes import LANES
from emsim.fdtd.mesh.aligned_metal_constraints import (
    get_aligned_metal_constraints,
    get_gap_constraints,
    get_spacing_constraints,
)
from emsim.fdtd.mesh.constraints import MIN_CELLS_PER_WAVELENGTH, CellSizeConstraint
from emsim.fdtd.mesh.cut_constraints import get_cut_constraints, get_cut_gap_constraints
from emsim.fdtd.mesh.dielectric_constraints import count_small_region_cells, get_media_constraints
from emsim.fdtd.mesh.dielectric_gap_constraints import get_dielectric_gap_constraints
from emsim.fdtd.mesh.grading import Anchor, AxisConstraint, generate_graded_lines
from emsim.fdtd.mesh.metal_faces import find_spacings
from emsim.fdtd.mesh.oblique_metal_constraints import get_oblique_metal_constraints, get_tilted_gap_constraints
from emsim.fdtd.mesh.sensitivity import Sensitivity
from emsim.fdtd.mesh.via_anchors import get_conductor_anchors
from emsim.fdtd.mesh.wave_port_constraints import (
    get_uniform_guide_constraints,
    get_wave_port_anchors,
    get_wave_port_constraints,
)
from emsim.fdtd.mesh.wire_constraints import (
    get_lumped_element_constraints,
    get_lumped_gap_constraints,
    get_wire_constraints,
    match_media_cells,
)
from emsim.fdtd.mesh.zone_anchors import add_zone_anchors
from emsim.fdtd.propagation import PropagationMedia, get_centre_frequency_hz
from emsim.fdtd.settings import ACCURACY_SETTINGS, AccuracySettings
from emsim.geometry.base import has_overlap
from emsim.geometry.plate import Plate
from emsim.geometry.shapes import Box
from emsim.materials.model import Material
from emsim.scene.layout import Body, Layout, create_subcell_body_error
from emsim.scene.parts import Mesh
from emsim.scene.ports import LumpedElement


@dataclass(frozen=True, eq=False)
class MeshRules:
    """The domain of a layout, and the cell sizes and mesh lines that its features require."""

    domain_bounds: Floats
    absorber_cell_counts: Integers
    growth_ratio: float
    media_constraints: list[CellSizeConstraint]
    """Those of the background, the dielectrics and the zones."""
    metal_constraints: list[CellSizeConstraint]
    """Those of the conductors, ports and loads."""
    anchors: list[list[Anchor]]
    """For each axis."""
    cut_body_indices: set[int]


def make_grid(layout: Layout, rules: MeshRules | None = None) -> Grid:
    """Return the grid of `layout`, and reject a dielectric that it does not resolve. `rules` are those of `layout`."""
    rules = rules or collect_mesh_rules(layout)
    grid = grade_mesh(layout, rules)
    _require_resolved_dielectrics(layout.bodies, PropagationMedia.from_layout(layout), grid, rules.cut_body_indices)
    return grid


def collect_mesh_rules(layout: Layout, scene_rules: MeshRules | None = None) -> MeshRules:
    """Return the rules of `layout`. A part of a scene takes its domain and media constraints from `scene_rules`."""
    settings, mesh_options = ACCURACY_SETTINGS[layout.accuracy], layout.mesh
    media, all_conductors = PropagationMedia.from_layout(layout), list_conductors(layout.bodies)
    cuts = [cut for conductor in all_conductors for cut in find_cuts(layout.bodies, conductor)]
    _require_uncut_walls(cuts)
    interface_axes = _get_interface_axes(layout.bodies, layout.materials, layout.background, cuts)
    wall_positions_mm = find_wall_positions(all_conductors)
    margin_mm = mesh_options.margin_mm or compute_default_margin_mm(media, settings)
    domain_bounds = (
        scene_rules.domain_bounds
        if scene_rules
        else _compute_domain_bounds(mesh_options, layout.compute_content_bounds(), margin_mm, wall_positions_mm)
    )
    _require_inside_domain(layout.lumped_elements, domain_bounds)

    def clip_constraints(constraints: Iterable[CellSizeConstraint], refinement: float) -> list[CellSizeConstraint]:
        return [(np.clip(bounds, *domain_bounds), cell_mm / refinement, name) for bounds, cell_mm, name in constraints]

    spacings = list(find_spacings(remove_stitching_vias(all_conductors), cuts))
    metal_constraints: list[CellSizeConstraint] = []
    wire_constraints: list[CellSizeConstraint] = []
    if not mesh_options.cell_mm:
        metal_constraints += get_aligned_metal_constraints(layout.bodies, all_conductors, settings)
        metal_constraints += get_spacing_constraints(spacings, all_conductors, settings)
        metal_constraints += get_dielectric_gap_constraints(layout, all_conductors, spacings, settings)
        metal_constraints += get_oblique_metal_constraints(layout.bodies, all_conductors, settings)
        wire_constraints += get_wire_constraints(remove_stitching_vias(all_conductors), settings)
        metal_constraints += get_lumped_element_constraints(layout.lumped_elements, settings)
        metal_constraints += get_cut_constraints(cuts, settings)
        metal_constraints += get_wave_port_constraints(layout)
    gap_constraints = [
        *get_lumped_gap_constraints(layout.lumped_elements),
        *get_tilted_gap_constraints(all_conductors),
        *get_gap_constraints(spacings),
        *get_uniform_guide_constraints(layout),
        *get_cut_gap_constraints(cuts, all_conductors),
    ]
    if scene_rules:
        media_constraints, absorber_cell_counts = scene_rules.media_constraints, scene_rules.absorber_cell_counts
    else:
        sensitivity = Sensitivity(layout, media, domain_bounds)
        media_constraints = clip_constraints(
            [(domain_bounds, mesh_options.cell_mm, "mesh.cell_mm")]
            if mesh_options.cell_mm
            else get_media_constraints(sensitivity, interface_axes, settings),
            mesh_options.refinement,
        )
        absorber_cell_counts = np.isnan(wall_positions_mm).astype(int)
        absorber_cell_counts *= mesh_options.absorber_cells or _count_absorber_cells(sensitivity, settings)
    media_cell_mm = mesh_options.refinement * min(float(np.min(cell_mm)) for _, cell_mm, _ in media_constraints)
    small_size_mm = media_cell_mm * count_small_region_cells(settings)
    if all_conductors and np.ptp(layout.compute_content_bounds(), axis=0).max() > small_size_mm:
        wire_constraints = list(match_media_cells(wire_constraints, media_cell_mm))
    metal_constraints += wire_constraints
    return MeshRules(
        domain_bounds,
        absorber_cell_counts,
        # Refinement divides the cells between features too. With a fixed growth ratio the error would never converge.
        settings.growth_ratio ** (1 / max(mesh_options.refinement, 1)),
        media_constraints,
        clip_constraints(metal_constraints, mesh_options.refinement) + clip_constraints(gap_constraints, 1),
        [
            add_zone_anchors(
                list(_get_anchors(media.bodies, layout.lumped_elements, all_conductors, cuts, interface_axes, axis))
                + list(get_wave_port_anchors(layout, axis)),
                layout.zones,
                axis,
            )
            for axis in range(3)
        ],
        {cut.body_index for cut in cuts},
    )


def grade_mesh(layout: Layout, rules: MeshRules) -> Grid:
    """Return the grid that satisfies `rules`. Axes without explicit lines in [mesh] are graded automatically."""
    domain_bounds, absorber_cell_counts = rules.domain_bounds, rules.absorber_cell_counts.copy()
    lines, limiting_constraints, mirror_planes = [], [], layout.symmetry.get_walls_by_axis()
    for axis in range(3):
        if explicit_lines := layout.mesh.get_lines_mm(axis):
            interior_lines = np.array(explicit_lines)
            limiting_constraint = AxisConstraint(0, 0, np.diff(interior_lines).min(), f"mesh.{AXES[axis]}_mm")
        else:
            axis_constraints = [
                AxisConstraint(bounds[0, axis], bounds[1, axis], np.broadcast_to(cell_mm, 3)[axis], name)
                for bounds, cell_mm, name in rules.media_constraints + rules.metal_constraints
            ]
            range_mm = 0 if axis in mirror_planes else domain_bounds[0, axis], domain_bounds[1, axis]
            interior_lines, limiting_constraint = generate_graded_lines(
                range_mm, axis_constraints, rules.anchors[axis], rules.growth_ratio
            )
            if axis in mirror_planes:
                interior_lines = np.concatenate([-interior_lines[:0:-1], interior_lines])
        if axis in mirror_planes:
            absorber_cell_counts[0, axis] = _count_mirrored_absorber_cells(axis, interior_lines, absorber_cell_counts)
        lines.append(_add_absorber_lines(interior_lines, *absorber_cell_counts[:, axis]))
        limiting_constraints.append(limiting_constraint)
    limiting_feature = min(limiting_constraints, key=lambda constraint: constraint.max_cell_mm).name
    return Grid(tuple(lines), absorber_cell_counts, limiting_feature)


def _count_mirrored_absorber_cells(axis: int, lines: Floats, absorber_cell_counts: Integers) -> int:
    """Return the number of absorbing cells below a symmetry plane, and reject an axis that is not symmetric.

    Along z, the count includes padding that aligns the plane with a chunk. The kernel never updates that padding.
    """
    if not np.allclose(lines, -lines[::-1]) or len(lines) % 2 == 0 or not absorber_cell_counts[:, axis].all():
        cause = "requires absorbing boundaries at both ends, and mesh lines that are symmetric and include 0"
        remedy = f"Remove the symmetry plane, the metal wall or mesh.{AXES[axis]}_mm."
        raise InputError(f"symmetry.{AXES[axis]}", cause, remedy)
    cell_count = int(absorber_cell_counts[1, axis])
    return cell_count + (axis == 2) * (-(cell_count + len(lines) // 2) % LANES)


def _add_absorber_lines(lines: Floats, low_cell_count: int, high_cell_count: int) -> Floats:
    """Extend `lines` at each end by cells that have the width of the cell at that end."""
    low_lines = lines[0] - (lines[1] - lines[0]) * np.arange(low_cell_count, 0, -1)
    high_lines = lines[-1] + (lines[-1] - lines[-2]) * np.arange(1, high_cell_count + 1)
    return np.concatenate([low_lines, lines, high_lines])


def _require_uncut_walls(cuts: list[Cut]) -> None:
    for cut in cuts:
        if is_half_space(cut.conductor.corners) and not cut.conductor.conductivity_s_m:
            cause = f"cuts into {cut.conductor.name}, a metal wall at which the domain ends"
            remedy = "Give the metal a finite thickness, or list the wall after this object."
            raise InputError(cut.body.name, cause, remedy)


def _get_interface_axes(
    bodies: Sequence[Body], materials: Mapping[str, Material], background: str, cuts: list[Cut]
) -> dict[Body, Mask]:
    """Return the axes along which each box of background material that displaces only metal creates metal faces.

    Its other faces are not interfaces, so the distance by which it protrudes from the metal must not affect the mesh.
    """
    has_faces: dict[int, Mask] = {}
    for cut in cuts:
        has_faces[cut.body_index] = has_faces.get(cut.body_index, False) | np.array(
            [len(faces) > 0 for faces in cut.faces]
        )
    is_background = {
        index: all(materials[name] == materials[background] for name in body.mixture_table.materials)
        for index, body in enumerate(bodies)
        if not body.is_metal
    }
    contrasting_bounds = [
        (index, body.geometry.get_extended_bounds())
        for index, body in enumerate(bodies)
        if not (body.is_metal or body.is_inclusion or is_background[index])
    ]
    return {
        body: axes
        for index, axes in has_faces.items()
        if isinstance((body := bodies[index]).geometry, Box)
        and is_background[index]
        and not any(
            other_index < index and has_overlap(other_bounds, body.geometry.get_extended_bounds())
            for other_index, other_bounds in contrasting_bounds
        )
    }


def compute_default_margin_mm(media: PropagationMedia, settings: AccuracySettings) -> float:
    """Return the distance from the scene to the absorbing layer that applies without `mesh.margin_mm`."""
    wavenumber = media.compute_background_wavenumber(get_centre_frequency_hz(media.frequencies_hz))
    return settings.margin_wavelengths * 2 * np.pi / abs(wavenumber)


def _compute_domain_bounds(
    mesh_options: Mesh, core_bounds: Floats, margin_mm: float, wall_positions_mm: Floats
) -> Floats:
    """Return the bounds of the domain. Explicit lines, metal walls and [mesh] corners override the margin."""
    domain_bounds = core_bounds + np.array([[-1], [1]]) * margin_mm
    for side, corner in enumerate((mesh_options.min_mm, mesh_options.max_mm)):
        if corner:
            domain_bounds[side] = corner
    domain_bounds = np.where(np.isnan(wall_positions_mm), domain_bounds, wall_positions_mm)
    for axis in range(3):
        if explicit_lines := mesh_options.get_lines_mm(axis):
            if np.any(
                np.abs(wall_positions_mm[:, axis] - [explicit_lines[0], explicit_lines[-1]]) > CONTACT_TOLERANCE_MM
            ):
                raise InputError(
                    f"mesh.{AXES[axis]}_mm", "does not end on the metal wall", "End the lines at the wall."
                )
            domain_bounds[:, axis] = explicit_lines[0], explicit_lines[-1]
    return np.asarray(domain_bounds)


def _require_inside_domain(lumped_elements: Mapping[str, LumpedElement], domain_bounds: Floats) -> None:
    for name, element in lumped_elements.items():
        if np.any(element.get_bounds()[0] < domain_bounds[0]) or np.any(element.get_bounds()[1] > domain_bounds[1]):
            raise InputError(name, "lies outside the domain that [mesh] or a metal wall sets", "Move it inside.")


def _get_anchors(
    dielectrics: list[Body],
    lumped_elements: Mapping[str, LumpedElement],
    conductors: list[Conductor],
    cuts: list[Cut],
    interface_axes: dict[Body, Mask],
    axis: int,
) -> Iterator[Anchor]:
    """Yield the positions along `axis` of the faces of metal, cuts, ports, loads and flat dielectrics."""
    yield from get_conductor_anchors(conductors, axis)
    for cut in cuts:
        yield from (Anchor(position_mm, True, cut.body.name) for position_mm in cut.faces[axis])
    for name, element in lumped_elements.items():
        if element.aligned_axis is not None:
            yield from (Anchor(position_mm, True, name) for position_mm in element.get_bounds()[:, axis])
    for body in dielectrics:
        has_interface = body not in interface_axes or interface_axes[body][axis]
        if isinstance(geometry := body.geometry, Box | Plate) and has_interface:
            faces = (
                geometry.get_boundary_planes(axis)
                if isinstance(geometry, Box)
                else geometry.get_flat_face_coordinates(axis)
            )
            yield from (Anchor(position_mm, False, body.name, is_dielectric=True) for position_mm in faces)


def _count_absorber_cells(sensitivity: Sensitivity, settings: AccuracySettings) -> Integers:
    """Return the thickness of the absorbing layer in cells: (side, axis).

    A face with several materials needs more cells. Its layer must attenuate waves at the lowest refractive index, and
    be graded slowly enough for the highest. In N cells with cubic grading, the attenuation of cell i is proportional to
    r i³ / N⁴, where r is the ratio of the two indices. N ∝ r^(1/4) keeps that as it is in a single material.
    A material whose wave decays before it reaches the face counts less.
    """
    min_refractive_indices, max_refractive_indices = sensitivity.media.compute_boundary_index_range(
        sensitivity.domain_bounds, sensitivity.measure_boundary_distances_mm()
    )
    return np.asarray(
        np.round(settings.absorber_cells * (max_refractive_indices / min_refractive_indices) ** (1 / 4)), dtype=int
    )


def _require_resolved_dielectrics(
    bodies: Sequence[Body], media: PropagationMedia, grid: Grid, cut_indices: set[int]
) -> None:
    """Reject a dielectric that is narrower than its cells, or whose wavelength those cells do not resolve.

    The bodies in `cut_indices` cut metal, and may have any width. `discretise_metal` verifies that they take effect.
    """
    regions = [("background", grid.get_interior_bounds(), media.background, np.full(3, np.inf))]
    for index, body in enumerate(bodies):
        if not body.is_metal:
            is_exempt = is_sampled_exactly(body.geometry) or index in cut_indices
            widths_mm = np.full(3, np.inf) if is_exempt else body.geometry.get_feature_sizes()
            regions.append((body.name, body.geometry.get_bounds(), body.mixture_table, widths_mm))
    for name, bounds, mixtures, widths_mm in regions:
        min_node, max_node = np.minimum(grid.find_nearest_nodes(bounds), np.array(grid.shape) - 1)
        cell_sizes_mm = np.array(
            [
                grid.get_cell_widths(axis)[min_node[axis] : max(max_node[axis], min_node[axis] + 1)].max()
                for axis in range(3)
            ]
        )
        if np.any(widths_mm < cell_sizes_mm):
            axis = int(np.argmin(widths_mm / cell_sizes_mm))
            raise create_subcell_body_error(name, widths_mm[axis], cell_sizes_mm[axis])
        wavelength_mm = media.compute_min_wavelength_mm(mixtures)
        if (max_cell_mm := cell_sizes_mm.max()) > wavelength_mm / MIN_CELLS_PER_WAVELENGTH:
            cause = f"has a wavelength of {wavelength_mm:.3g} mm, which cells of {max_cell_mm:.3g} mm cannot resolve"
            raise InputError(name, cause, "Set smaller cells in [mesh], or use the automatic mesh.")
