"""A scene's anatomy as files for CST, COMSOL, Gmsh, ParaView, 3D Slicer, MATLAB or NumPy."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, Array
from emsim.core.errors import InputError
from emsim.core.extras import require_extra
from emsim.core.machine import require_memory
from emsim.core.output_kinds import ANATOMY
from emsim.core.outputs import Writer, prepare_output, write_outputs
from emsim.datasets.recipes.command_inputs import collect_scene_inputs
from emsim.datasets.recipes.loading import Source, load_scene
from emsim.formats.element_meshes import write_element_mesh
from emsim.formats.image_files import WORLD_TO_LPS
from emsim.formats.image_formats import RAS_TO_LPS
from emsim.geometry.volume import Volume
from emsim.materials.tissues import METAL
from emsim.scene.layout import Layout
from emsim.simulation.expansion import expand_scene

_MESH_SUFFIXES = (".msh", ".inp", ".nas", ".bdf", ".vtu")
_SUFFIXES = (".stl", ".vtk", ".vti", ".nii", ".nii.gz", ".npz", ".mat", *_MESH_SUFFIXES)
_DEFAULT_MESH_VOXEL_COUNT = 500_000
_BYTES_PER_HEXAHEDRON = 1000
_HEXAHEDRON_CORNERS = np.array([(x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))])


def export_scene(
    scene: Source,
    output: str | Path,
    *,
    frequency_ghz: float | None = None,
    voxel_mm: float | None = None,
    sample: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Write the tissue map, with permittivity and conductivity if a frequency is given; or surfaces or a mesh.

    An STL or NIfTI file holds one surface or map, so the others are written beside `output`. Returns all the files.
    Lengths are in mm.
    """
    from emsim.visualisation import sampling

    path = Path(output)
    suffix = next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        raise InputError(str(path), "is not a kind of file that emsim exports", f"End it in {', '.join(_SUFFIXES)}.")
    for name, value in (("frequency_ghz", frequency_ghz), ("voxel_mm", voxel_mm)):
        if value is not None and not 0 < value < np.inf:
            raise InputError(name, f"cannot be {value}", "Give a positive number.")
    if suffix in (".stl", *_MESH_SUFFIXES) and frequency_ghz:
        cause = f"{'STL' if suffix == '.stl' else 'a mesh'} cannot hold permittivity"
        raise InputError(str(path), cause, "Export the maps to .vti, .nii or .mat.")
    if suffix in _MESH_SUFFIXES:
        require_extra("mesh", "meshio")
    if suffix in (".stl", ".vtk", ".vti"):
        require_extra("vtk", "pyvista")
    loaded_scene = load_scene(scene, settings, sample or 0)
    main_output = prepare_output(path, ANATOMY, collect_scene_inputs(scene, loaded_scene, settings))
    layout = expand_scene(loaded_scene).layout
    if not layout.bodies:
        raise InputError("the scene", "holds nothing to export", "Add a phantom or an object.")
    bounds_mm = sampling.compute_bounds(layout.bodies, layout.compute_content_bounds())
    default_voxel_mm = _get_default_voxel_mm(layout, bounds_mm)
    if suffix in _MESH_SUFFIXES:
        default_voxel_mm = max(default_voxel_mm, np.cbrt(np.ptp(bounds_mm, axis=0).prod() / _DEFAULT_MESH_VOXEL_COUNT))
    sampled_layout = sampling.rasterise_layout(layout, voxel_mm or default_voxel_mm)

    if suffix in _MESH_SUFFIXES:
        part_writers = _list_mesh_writers(sampled_layout, suffix)
    elif suffix == ".stl":
        part_writers = _list_surface_writers(sampled_layout)
    else:
        part_writers = _list_map_writers(
            sampled_layout.compute_maps(frequency_ghz and frequency_ghz * GHZ), sampled_layout, suffix
        )
    stem, typed_suffix, writers = path.name[: -len(suffix)], path.name[-len(suffix) :], {}
    for part_name, write in part_writers:
        part_path = path.with_name(f"{stem}-" + re.sub(r"[^\w-]", "_", part_name) + typed_suffix)
        writers[prepare_output(part_path, ANATOMY, main_output.inputs) if part_name else main_output] = write
    write_outputs(writers)
    return [written_output.path for written_output in writers]


def _get_default_voxel_mm(layout: Layout, bounds: Array) -> float:
    """Return a voxel model's native voxel size, or else 1/200 of the largest extent."""
    sizes = [body.geometry.voxel_mm[:2].min() for body in layout.bodies if isinstance(body.geometry, Volume)]
    return float(min(sizes, default=np.ptp(bounds, axis=0).max() / 200))


def _list_surface_writers(sampled: Any) -> Iterator[tuple[str, Writer]]:
    from emsim.visualisation.sampling import build_body_surface, build_mask_surface, build_part_surfaces

    layout = sampled.layout
    if len(layout.bodies) == 1 and len(layout.bodies[0].mixture_table.weights) == 1:
        yield "", build_body_surface(layout.bodies[0]).save
        return
    parts = dict(build_part_surfaces(sampled))
    yield (
        "",
        (
            build_mask_surface(sampled, sampled.material_indices > 0)
            if sampled.material_indices.any()
            else parts["metal"]
        ).save,
    )
    yield from ((name, surface.save) for name, surface in parts.items())


def _list_mesh_writers(sampled: Any, suffix: str) -> Iterator[tuple[str, Writer]]:
    """Yield the writer of a mesh with a group of hexahedra for each part, and one of triangles for the metal."""
    layout, material_indices = sampled.layout, sampled.material_indices
    byte_count = _BYTES_PER_HEXAHEDRON * int(np.count_nonzero(material_indices))
    require_memory(byte_count, "voxel_mm", "the mesh", "Increase voxel_mm.")
    voxels, node_shape = np.argwhere(material_indices), np.add(material_indices.shape, 1)
    corners = np.ravel_multi_index(tuple(np.moveaxis(voxels[:, None] + _HEXAHEDRON_CORNERS, 2, 0)), node_shape)
    nodes, cells = np.unique(corners, return_inverse=True)
    points = sampled.origin_mm + sampled.voxel_mm * np.column_stack(np.unravel_index(nodes, node_shape))
    part_names, groups = np.array([re.sub(r"[^\w-]", "_", name) for name in layout.list_part_names()]), {}
    for name in dict.fromkeys(part_names[1:]):
        if (is_in_part := (part_names == name)[material_indices[*voxels.T]]).any():
            groups[str(name)] = "hexahedron", cells[is_in_part]
    if layout.is_metal.any():
        require_extra("vtk", "pyvista")
        from emsim.visualisation.sampling import build_metal_surfaces

        first_surface, *other_surfaces = build_metal_surfaces(layout)
        surface = first_surface.append_polydata(*other_surfaces).triangulate()
        groups[METAL] = "triangle", surface.regular_faces + len(points)
        points = np.concatenate([points, surface.points])
    yield "", partial(write_element_mesh, points=points, groups=groups, suffix=suffix)


def _list_map_writers(maps: dict[str, Array], sampled: Any, suffix: str) -> Iterator[tuple[str, Writer]]:
    spacing, first_centre = (sampled.voxel_mm,) * 3, sampled.origin_mm + sampled.voxel_mm / 2
    if suffix.startswith(".nii"):
        import nibabel.affines

        world_to_ras = RAS_TO_LPS.T @ WORLD_TO_LPS
        affine = nibabel.affines.from_matvec(world_to_ras * sampled.voxel_mm, world_to_ras @ first_centre)
        for name, values in maps.items():
            image = nibabel.Nifti1Image(values, affine, dtype=values.dtype)
            image.set_qform(affine, "scanner")
            image.set_sform(affine, "scanner")
            image.header.set_xyzt_units("mm")
            yield "" if name == "tissue" else name.split("_")[0], image.to_filename
    elif suffix.startswith(".vt"):
        import pyvista

        grid = pyvista.ImageData(
            dimensions=np.add(sampled.material_indices.shape, 1), spacing=spacing, origin=sampled.origin_mm
        )
        grid.cell_data.update({name: values.ravel("F") for name, values in maps.items()})
        yield "", grid.save
    else:
        from scipy.io import savemat

        arrays: dict[str, Any] = maps | {"voxel_mm": sampled.voxel_mm, "first_center_mm": first_centre}
        if suffix == ".mat":
            yield "", partial(savemat, mdict=arrays, do_compression=True)
        else:
            yield "", partial(np.savez_compressed, **arrays)
