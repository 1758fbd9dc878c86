"""The named parts of a 3D file of any supported format."""

from functools import lru_cache
from pathlib import Path

from emsim.core.errors import InputError
from emsim.core.files import compute_content_hash
from emsim.formats.element_meshes import MESHIO_FORMATS, read_element_mesh
from emsim.formats.mesh_files import Part, PartFile, read_closed_surface

STEP_SUFFIXES = (".step", ".stp")
SURFACE_SUFFIXES = (".stl", ".obj", ".ply")
PART_FILE_SUFFIXES = (*STEP_SUFFIXES, *SURFACE_SUFFIXES, *MESHIO_FORMATS)


def read_parts(path: Path, group_array: str | None = None) -> PartFile:
    """Return the parts in the file's own unit. `group_array` names the cell data that holds a mesh's groups."""
    return _read_cached_parts(path, group_array, compute_content_hash(path))


@lru_cache(maxsize=16)
def _read_cached_parts(path: Path, group_array: str | None, content_hash: str) -> PartFile:
    """`content_hash` is used only as part of the cache key."""
    if (suffix := path.suffix.lower()) in STEP_SUFFIXES:
        from emsim.formats.step import read_step

        return read_step(path)
    if suffix in MESHIO_FORMATS:
        return read_element_mesh(path, group_array)
    if suffix not in SURFACE_SUFFIXES:
        cause = "is not a STEP, STL, OBJ, PLY, Gmsh, Abaqus, Nastran or VTK file"
        raise InputError(str(path), cause, f"Export it as one of {', '.join(PART_FILE_SUFFIXES)}.")
    return PartFile([Part(("surface",), *read_closed_surface(path), is_solid=True)])
