"""The solids of a STEP file (ISO 10303-21) as triangles, through Open CASCADE."""

import io
import pyexpat  # noqa: F401  # Open CASCADE brings an older libexpat, after which this import would fail
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import Floats, Integers
from emsim.core.errors import InputError
from emsim.core.extras import require_extra
from emsim.core.files import translate_read_errors
from emsim.formats.mesh_files import Part, PartFile, close_surface, require_triangle_count
from emsim.formats.text_files import read_text, require_file_size

MAX_STEP_BYTES = 2**27
MAX_PART_COUNT = 5000
_MAX_ASSEMBLY_DEPTH = 32
_MEMORY_FACTOR = 20
_SIZE_REMEDY = "Export only the parts that matter at radio frequencies."
_ANGULAR_DEFLECTION_RAD = 0.2  # gives 63 segments to a circle, which then lacks 0.17 % of its area
_RELATIVE_DEFLECTION = 1e-3  # of the diagonal of the solid's bounding box
_UNIT_NAMES_MM = {
    "micro": 1e-3,
    "milli": 1,
    "mm": 1,
    "centi": 10,
    "deci": 100,
    "kilo": 1e6,
    "met": 1e3,
    "inch": 25.4,
    "foot": 304.8,
    "mil": 0.0254,
    "thou": 0.0254,
}
"""The length of a unit by the start of its name."""


def read_step(path: Path) -> PartFile:
    """Return each solid and each loose surface, at its position in the assembly and in the declared unit."""
    with translate_read_errors(path, "STEP"):
        require_file_size(path, MAX_STEP_BYTES, _MEMORY_FACTOR, _SIZE_REMEDY)
        text = read_text(path, errors="replace").strip()
        if "ISO-10303-21;" not in text[:4096]:
            raise ValueError("it does not start with ISO-10303-21" if text else "it is empty")
        if "END-ISO-10303-21" not in text[-4096:]:
            raise ValueError("it is truncated, as it does not end with END-ISO-10303-21")
        require_extra("step", "OCP")
        try:
            parts, unit_mm = _transfer_parts(path, text)
        except Exception as error:
            if type(error).__module__.startswith("OCP"):  # its exceptions have no common base class
                raise ValueError(f"Open CASCADE reports {type(error).__name__}") from error
            raise
    if not parts:
        raise InputError(str(path), "contains no solid", "Export solid bodies, and an assembly as one file.")
    name_counts, seen_counts = Counter(part.names[0] for part in parts), Counter[str]()
    for index, part in enumerate(parts):
        if name_counts[name := part.names[0]] > 1:
            seen_counts[name] += 1
            parts[index] = replace(part, names=(f"{name}/{seen_counts[name]}", *part.names))
    return PartFile(parts, unit_mm)


def _transfer_parts(path: Path, text: str) -> tuple[list[Part], float]:
    from OCP.collections import Sequence_TCollection_AsciiString, Sequence_TDF_Label  # slow to import
    from OCP.IFSelect import IFSelect_ReturnStatus
    from OCP.Message import Message, Message_PrinterOStream
    from OCP.STEPCAFControl import STEPCAFControl_Reader
    from OCP.TCollection import TCollection_ExtendedString
    from OCP.TDocStd import TDocStd_Document
    from OCP.TopLoc import TopLoc_Location
    from OCP.XCAFDoc import XCAFDoc_DocumentTool

    Message.DefaultMessenger_s().RemovePrinters(Message_PrinterOStream.get_type_descriptor_s())
    reader, document = STEPCAFControl_Reader(), TDocStd_Document(TCollection_ExtendedString("XmlXCAF"))
    if reader.ReadStream(path.name, io.BytesIO(text.encode())) != IFSelect_ReturnStatus.IFSelect_RetDone:
        raise ValueError("its syntax is invalid")
    if reader.Reader().Model().GlobalCheck(True).HasFailed():
        raise ValueError("some of its entities are invalid or missing")
    unit_names = [Sequence_TCollection_AsciiString() for _ in range(3)]
    reader.Reader().FileUnits(*unit_names)
    unit_name = unit_names[0].First().ToCString().lower() if unit_names[0].Length() else ""
    unit_mm = next((size_mm for prefix, size_mm in _UNIT_NAMES_MM.items() if unit_name.startswith(prefix)), 1)
    XCAFDoc_DocumentTool.SetLengthUnit_s(document, 1e-3)
    reader.Transfer(document)
    XCAFDoc_DocumentTool.ShapeTool_s(document.Main()).GetFreeShapes(roots := Sequence_TDF_Label())
    parts: list[Part] = []
    triangle_count = 0
    for root in roots:
        for names, shape, is_solid in _list_bodies(root, TopLoc_Location(), (), reader.Reader().WS().TransferReader()):
            vertices, faces = _triangulate_shape(shape)
            require_triangle_count(path, triangle_count := triangle_count + len(faces))
            if len(parts) >= MAX_PART_COUNT:
                raise InputError(str(path), f"has more than {MAX_PART_COUNT:,} solids", _SIZE_REMEDY)
            if is_solid:
                vertices, faces = close_surface(f"{path}: {names[0]}", vertices, faces)
            parts.append(Part(names, vertices / unit_mm, faces, is_solid))
    return parts, unit_mm


def _get_label_name(label: Any) -> str:
    from OCP.TDataStd import TDataStd_Name

    if not label.IsAttribute(TDataStd_Name.GetID_s()):
        return ""
    label.FindAttribute(TDataStd_Name.GetID_s(), attribute := TDataStd_Name())
    return _clean_name(attribute.Get().ToExtString())


def _get_body_name(body: Any, transfer_reader: Any) -> str:
    entity = transfer_reader.EntityFromShapeResult(body, 1)
    return _clean_name(name.ToCString()) if hasattr(entity, "Name") and (name := entity.Name()) else ""


def _clean_name(name: str) -> str:
    """Return "" for a name that an exporter wrote in place of none."""
    name = "".join(filter(str.isprintable, name)).strip()
    return "" if re.fullmatch(r"NONE|SOLID|COMPOUND|SHELL|Open CASCADE STEP translator.*", name) else name


def _list_bodies(
    label: Any, location: Any, outer_names: tuple[str, ...], transfer_reader: Any
) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
    """Yield the names, the placed shape, and whether it is a solid, of each body under an assembly's `label`."""
    from OCP.collections import Sequence_TDF_Label
    from OCP.TDF import TDF_Label
    from OCP.TopAbs import TopAbs_FACE, TopAbs_SHAPE, TopAbs_SHELL, TopAbs_SOLID
    from OCP.XCAFDoc import XCAFDoc_ShapeTool as ShapeTool

    if len(outer_names) > _MAX_ASSEMBLY_DEPTH:
        raise ValueError(f"its assemblies are nested more than {_MAX_ASSEMBLY_DEPTH} deep")
    name, children = _get_label_name(label), Sequence_TDF_Label()
    if ShapeTool.IsAssembly_s(label):
        ShapeTool.GetComponents_s(label, children)
        for component in children:
            ShapeTool.GetReferredShape_s(component, referred_label := TDF_Label())
            component_location = location.Multiplied(ShapeTool.GetLocation_s(component))
            yield from _list_bodies(referred_label, component_location, (name, *outer_names), transfer_reader)
        return
    bodies = [
        (body, kind == TopAbs_SOLID)
        for kind, parent_kind in (
            (TopAbs_SOLID, TopAbs_SHAPE),
            (TopAbs_SHELL, TopAbs_SOLID),
            (TopAbs_FACE, TopAbs_SHELL),
        )
        for body in _list_subshapes(ShapeTool.GetShape_s(label), kind, parent_kind)
    ]
    for body, is_solid in bodies:
        body_name = _get_body_name(body, transfer_reader)
        names = (body_name, name) if len(bodies) > 1 else (name, body_name)
        yield tuple(filter(None, (*names, *outer_names))) or ("part",), body.Moved(location), is_solid


def _list_subshapes(shape: Any, *kinds: Any) -> Iterator[Any]:
    """Yield the subshapes of the first of `kinds` that are not part of one of the second."""
    from OCP.TopExp import TopExp_Explorer

    explorer = TopExp_Explorer(shape, *kinds)
    while explorer.More():
        yield explorer.Current()
        explorer.Next()


def _triangulate_shape(shape: Any) -> tuple[Floats, Integers]:
    """Return the vertices in mm, and triangles with outward normals."""
    from OCP.Bnd import Bnd_Box
    from OCP.BRep import BRep_Tool
    from OCP.BRepBndLib import BRepBndLib
    from OCP.BRepMesh import BRepMesh_IncrementalMesh
    from OCP.TopAbs import TopAbs_FACE, TopAbs_REVERSED
    from OCP.TopLoc import TopLoc_Location
    from OCP.TopoDS import TopoDS

    BRepBndLib.Add_s(shape, box := Bnd_Box())
    BRepMesh_IncrementalMesh(shape, _RELATIVE_DEFLECTION * box.SquareExtent() ** 0.5, False, _ANGULAR_DEFLECTION_RAD)
    vertices: list[tuple[float, float, float]] = []
    face_blocks = [np.empty((0, 3), int)]
    for face in _list_subshapes(shape, TopAbs_FACE):
        if (mesh := BRep_Tool.Triangulation_s(TopoDS.Face(face), location := TopLoc_Location())) is None:
            continue  # a face without area; any other leaves a hole, for which the solid is rejected
        triangles = np.array([mesh.Triangle(index + 1).Get() for index in range(mesh.NbTriangles())], int).reshape(
            -1, 3
        )
        face_blocks.append(triangles[:, :: -1 if face.Orientation() == TopAbs_REVERSED else 1] + len(vertices) - 1)
        transformation = location.Transformation()
        vertices += [mesh.Node(index + 1).Transformed(transformation).Coord() for index in range(mesh.NbNodes())]
    if not vertices:
        raise ValueError("a body has no face that can be triangulated")
    return np.round(vertices, 9) + 0.0, np.concatenate(face_blocks)
