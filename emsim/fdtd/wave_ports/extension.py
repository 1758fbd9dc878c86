"""Makes a guide uniform up to its port, and ends it there in a magnetic wall."""

from dataclasses import dataclass, replace

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.fdtd.conductors.factors import CorrectionFactors, find_rows, get_face_corners, get_keys, get_mask_values
from emsim.fdtd.conductors.loss.discretisation import ConductorLoss, SurfaceFaces
from emsim.fdtd.conductors.metal_edges import Metal
from emsim.fdtd.dielectrics.media import EdgeMedia
from emsim.fdtd.grid import Grid
from emsim.fdtd.wave_ports.cross_section import REFERENCE_LAYER, CrossSection

# Of the mean permittivity. It admits a body that crosses a corner of the rectangle, where the mode is weak.
_MAX_PERMITTIVITY_CHANGE = 0.02


@dataclass(frozen=True, eq=False)
class GuideMedia:
    """The parts of a model that determine the modes of its guides."""

    media: EdgeMedia
    metal: Metal
    conductor_loss: ConductorLoss
    """It includes the factors on 1/μ."""
    electric_corrections: CorrectionFactors


def extend_guide(section: CrossSection, guide: GuideMedia) -> GuideMedia:
    """Copy the coefficients of the reference layer to the layers up to the port. This modifies `guide.media` in place.

    That removes the effect of what lies in the port's plane or behind it: a short, a rim, or another material.
    """
    _require_uniform_guide(section, guide)
    grid, media, loss = section.grid, guide.media, guide.conductor_loss
    reference_terms = media.get_terms(*section.shift_to_plane(section.edges, REFERENCE_LAYER).T)
    pool_indices, components, lanes = media.allocate_private_slots(section.edges)
    media.pool[pool_indices, :, components, lanes] = reference_terms
    port_nodes = np.unique(get_keys(get_face_corners(section.faces), grid))
    media.couplings = media.couplings.select_nodes(~np.isin(get_keys(media.couplings.nodes, grid), port_nodes))

    is_metal, is_zero_field = guide.metal.edges.copy(), loss.zero_field_edges.copy()
    is_metal[*section.edges.T] = is_zero_field[*section.edges.T] = False
    is_metal[*section.link_edges.T] = is_zero_field[*section.link_edges.T] = True
    conducting_edges = [
        replace(group, edges=group.edges[is_retained], fill_fractions=group.fill_fractions[is_retained])
        for group in loss.conducting_edges
        if (is_retained := find_rows(section.edges, group.edges, grid) < 0).any()
    ]

    def list_edges(plane_layer: int, cell_layer: int) -> Integers:
        transverse_edges = section.shift_to_plane(section.edges, plane_layer)
        return np.concatenate([transverse_edges, section.list_longitudinal_edges(section.nodes, cell_layer)])

    def list_faces(plane_layer: int, cell_layer: int) -> Integers:
        normal_faces = section.shift_to_plane(section.faces, plane_layer)
        return np.concatenate([normal_faces, section.list_longitudinal_faces(cell_layer)])

    electric, magnetic, surface = guide.electric_corrections, loss.magnetic_corrections, loss.surface
    reference = REFERENCE_LAYER, REFERENCE_LAYER
    for layer in range(REFERENCE_LAYER):
        faces = list_faces(layer, layer + 1)
        electric = _copy_factors(electric, list_edges(*reference), list_edges(layer, layer + 1), grid)
        magnetic = _copy_factors(magnetic, list_faces(*reference), faces, grid)
        # A face's impedance is proportional to the length of its metal edge over the width of the current on it.
        current_width_mm = section.get_dual_width_mm(layer) if layer else section.get_cell_width_mm(1) / 2
        scales = np.where(
            faces[:, 0] == section.port.normal_axis,
            section.get_dual_width_mm(REFERENCE_LAYER) / current_width_mm,
            section.get_cell_width_mm(layer + 1) / section.get_cell_width_mm(REFERENCE_LAYER),
        )
        surface = _copy_impedances(surface, list_faces(*reference), faces, scales, grid)
    loss = ConductorLoss(is_zero_field, conducting_edges, surface, magnetic)
    return GuideMedia(media, replace(guide.metal, edges=is_metal), loss, electric)


def compute_wall_factors(section: CrossSection) -> tuple[CorrectionFactors, CorrectionFactors]:
    """Return the factors on ε and on 1/μ that remove the cells behind the port.

    The edges and faces in the plane keep the part of their dual cell that lies in front of it. The stability condition
    is a sum over cells, so it still holds. The open edges also belong to cells outside the port, so they keep all.
    """
    grid, front_fraction = section.grid, section.get_cell_width_mm(1) / 2 / section.get_dual_width_mm(0)
    faces = np.concatenate([section.faces, section.list_longitudinal_faces(0)])
    return (
        CorrectionFactors.from_rows(section.edges, np.where(section.is_open, 1, front_fraction), grid),
        CorrectionFactors.from_rows(faces, front_fraction * (faces[:, 0] == section.port.normal_axis), grid),
    )


def _require_uniform_guide(section: CrossSection, guide: GuideMedia) -> None:
    is_metal = guide.metal.edges
    has_same_metal = all(
        get_mask_values(is_metal, section.shift_to_plane(section.metal_edges, layer)).all()
        and not get_mask_values(is_metal, section.shift_to_plane(section.edges, layer + 1)).any()
        and not get_mask_values(is_metal, section.list_longitudinal_edges(section.nodes, layer + 1)).any()
        for layer in range(REFERENCE_LAYER)
    )
    first_terms, reference_terms = (
        guide.media.get_terms(*section.shift_to_plane(section.edges, layer).T) for layer in (1, REFERENCE_LAYER)
    )
    changes = np.abs(first_terms - reference_terms).sum(axis=0)
    if not has_same_metal or np.any(changes > _MAX_PERMITTIVITY_CHANGE * reference_terms.sum(axis=0)):
        length_mm = sum(section.get_cell_width_mm(layer + 1) for layer in range(REFERENCE_LAYER))
        cause = f"needs a uniform guide, but the {'material' if has_same_metal else 'metal'} in its rectangle changes"
        remedy = "Start the guide at the port's plane or behind it, and move the port away from the discontinuity."
        raise InputError(section.name, f"{cause} within {length_mm:.3g} mm along {section.port.direction}", remedy)


def _copy_factors(factors: CorrectionFactors, sources: Integers, targets: Integers, grid: Grid) -> CorrectionFactors:
    copied = factors.replace_values(CorrectionFactors(targets, factors.get_values(sources, grid)), grid)
    return copied.select_rows(copied.values != 1)


def _copy_impedances(
    surface: SurfaceFaces, sources: Integers, targets: Integers, scales: Floats, grid: Grid
) -> SurfaceFaces:
    source_rows = find_rows(surface.faces, sources, grid)
    is_lossy, is_retained = source_rows >= 0, ~np.isin(get_keys(surface.faces, grid), get_keys(targets, grid))
    faces = np.concatenate([surface.faces[is_retained], targets[is_lossy]])
    coefficients = np.concatenate(
        [surface.coefficients[is_retained], surface.coefficients[source_rows[is_lossy]] * scales[is_lossy, None]]
    )
    order = get_keys(faces, grid).argsort()
    return SurfaceFaces(faces[order], surface.poles, coefficients[order])
