"""The 3D view. PyVista extracts the surfaces; Matplotlib draws them, since it needs no display and no OpenGL."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from mpl_toolkits.mplot3d.art3d import Line3DCollection, Poly3DCollection

from emsim.core.errors import ResourceError
from emsim.core.extras import require_extra
from emsim.geometry.base import merge_bounds
from emsim.geometry.plate import Plate
from emsim.geometry.shapes import Box
from emsim.materials.tissues import METAL, Tissue
from emsim.scene.layout import Layout
from emsim.visualisation.sampling import (
    build_body_surface,
    build_mask_surface,
    build_metal_surfaces,
    compute_bounds,
    rasterise_layout,
)
from emsim.visualisation.sections import PORT_COLOUR
from emsim.visualisation.tissue_plot import TISSUE_COLOURS

_PART_COLOURS = {tissue.name.lower(): TISSUE_COLOURS[tissue] for tissue in Tissue} | {METAL: "#f2a444"}
_PART_OPACITIES = {"skin": 0.1, "muscle": 0.3, "lung": 0.3, "gland": 0.8, "tumour": 1.0, "node": 1.0, METAL: 1.0}
_MAX_SUBDIVIDED_TRIANGLE_COUNT, _MAX_RIM_SEGMENT_COUNT = 500, 3000
_LIGHT_DIRECTION = np.array([0.3, -0.5, 0.8])


def _iterate_visible_surfaces(layout: Layout, voxel_count: int) -> Iterator[tuple[Any, str, float]]:
    """Yield each surface with its colour and opacity. Fat is omitted if there is skin or gland to show the shape."""
    plate_bodies = [body for body in layout.bodies if isinstance(body.geometry, Plate)]
    bulk_body_indices = [
        i
        for i in layout.dielectric_body_indices
        if not layout.bodies[i].is_inclusion and layout.bodies[i] not in plate_bodies
    ]
    bulk_bodies = [layout.bodies[index] for index in bulk_body_indices]
    if all(isinstance(b.geometry, Box) and layout.background not in b.mixture_table.materials for b in bulk_bodies):
        import pyvista

        for body in bulk_bodies:  # exactly, because a substrate may be thinner than a voxel
            box = pyvista.Box(compute_bounds([body], layout.compute_content_bounds()).T.ravel())
            yield box, TISSUE_COLOURS[body.mixture_table.tissue_classes[0]], 0.25
    else:
        voxel_grid = rasterise_layout(
            layout,
            float(np.ptp(compute_bounds(layout.bodies, layout.compute_content_bounds()), axis=0).max()) / voxel_count,
            bulk_body_indices,
        )
        part_names = np.array(layout.list_part_names())
        present_names = set(part_names[np.unique(voxel_grid.material_indices)]) - {"background"}
        hidden_names = {"fat", "transitional"} if present_names & {"skin", "gland"} else set()
        has_inclusions = any(body.is_inclusion for body in layout.bodies)
        for name in sorted(present_names - hidden_names):
            # Skin may be thinner than these voxels, so it is drawn as the outer surface of all bodies.
            mask = (
                voxel_grid.material_indices > 0 if name == "skin" else (part_names == name)[voxel_grid.material_indices]
            )
            may_hide_others = name == "gland" and (has_inclusions or mask.mean() > 0.15)
            opacity = 0.3 if may_hide_others else _PART_OPACITIES.get(name, 0.25)
            yield (
                build_mask_surface(voxel_grid, mask).smooth_taubin(n_iter=12),
                _PART_COLOURS.get(name, _PART_COLOURS["other"]),
                opacity,
            )
    for body in layout.bodies:
        if not body.is_metal and (body.is_inclusion or body in plate_bodies):
            colour = _PART_COLOURS[Tissue(body.mixture_table.tissue_classes[0]).name.lower()]
            yield build_body_surface(body, voxel_count=30), colour, 1.0 if body.is_inclusion else 0.15
    yield from ((surface, _PART_COLOURS[METAL], 1.0) for surface in build_metal_surfaces(layout, voxel_count=30))


def _add_faces(axes: Any, surfaces: list[tuple[Any, str, float]]) -> None:
    """Add the surfaces as one collection, so that all their faces are sorted by depth together."""
    polygons, colours = [], []
    for surface, colour, opacity in surfaces:
        corners = np.asarray(surface.points)[surface.regular_faces]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        brightness = 0.5 + 0.5 * np.abs(normals @ _LIGHT_DIRECTION) / (np.linalg.norm(normals, axis=1) + 1e-30)
        polygons += list(corners)
        if opacity == 1:  # higher parts are lighter, which tells parallel sheets apart
            brightness *= np.interp(corners[..., 2].mean(axis=1), axes.get_zlim(), [0.55, 1.2]).clip(max=1)
        colours.append(np.column_stack([brightness[:, None] * to_rgb(colour), np.full(len(brightness), opacity)]))
    if polygons:
        facecolors = np.concatenate(colours)
        axes.add_collection3d(Poly3DCollection(polygons, facecolors=facecolors, antialiased=False, linewidths=0))


def _draw_metal(axes: Any, surfaces: list[Any]) -> None:
    """Draw the metal with its rims."""
    rims = [
        surface.clean().extract_feature_edges(non_manifold_edges=False, manifold_edges=False) for surface in surfaces
    ]
    segments = [segment for rim in rims if rim.n_cells for segment in rim.points[rim.lines.reshape(-1, 3)[:, 1:]]]
    if sum(surface.n_cells for surface in surfaces) < _MAX_SUBDIVIDED_TRIANGLE_COUNT:  # large ones sort wrongly
        surfaces = [surface.subdivide_adaptive(max_edge_len=surface.length / 12) for surface in surfaces]
    _add_faces(axes, [(surface, _PART_COLOURS[METAL], 1.0) for surface in surfaces])
    if 0 < len(segments) <= _MAX_RIM_SEGMENT_COUNT:
        axes.add_collection3d(Line3DCollection(segments, colors="#8a4a00", linewidths=0.5), autolim=False)


def draw_solids(axes: Any, layout: Layout) -> None:
    """Draw the translucent dielectrics, and then the metal and the ports over them."""
    layout, axes.computed_zorder = replace(layout, fields=None), False
    core_bounds_mm = layout.compute_content_bounds()
    bounds_mm = (
        merge_bounds([core_bounds_mm, compute_bounds(layout.bodies, core_bounds_mm)])
        if layout.bodies
        else core_bounds_mm
    )
    half_extents_mm = np.maximum(np.ptp(bounds_mm, axis=0), 0.3 * np.ptp(bounds_mm, axis=0).max()) / 2
    x, y, z = bounds_mm.mean(axis=0)[:, None] + half_extents_mm[:, None] * [-1, 1]
    axes.set(xlim=x, ylim=y, zlim=z, xlabel="$x$ (mm)", ylabel="$y$ (mm)", zlabel="$z$ (mm)")
    for axis in (axes.xaxis, axes.yaxis, axes.zaxis):
        axis.set_pane_color("white")
        axis.set_tick_params(pad=0)
    axes.grid(False)
    axes.set_box_aspect(half_extents_mm, zoom=0.85)
    axes.locator_params(nbins=4)
    surfaces = list(_iterate_visible_surfaces(layout, voxel_count=64))
    _add_faces(axes, [item for item in surfaces if item[1] != _PART_COLOURS[METAL]])
    _draw_metal(axes, [surface for surface, colour, _ in surfaces if colour == _PART_COLOURS[METAL]])
    for port in layout.ports.values():
        axes.plot(*port.get_centre_line().T, ".-", color=PORT_COLOUR, markersize=2, zorder=10)


def open_window(layout: Layout) -> None:
    """Show `layout` in an interactive PyVista window."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        raise ResourceError("--window", "there is no display", "Omit --window to save an image, or use `emsim export`.")
    require_extra("vtk", "pyvista")
    import pyvista

    plotter = pyvista.Plotter()
    for surface, colour, opacity in _iterate_visible_surfaces(layout, voxel_count=200):
        plotter.add_mesh(surface, color=colour, opacity=opacity, smooth_shading=True)
    plotter.show_grid(xtitle="x, mm", ytitle="y, mm", ztitle="z, mm")
    plotter.show()
