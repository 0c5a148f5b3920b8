"""Surfaces: VTP, VTK, PLY, STL and OBJ files, and VTK or pyvista objects."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkStringArray
from vtkmodules.vtkCommonDataModel import vtkPointSet, vtkPolyData
from vtkmodules.vtkFiltersCore import vtkTriangleFilter
from vtkmodules.vtkFiltersGeometry import vtkGeometryFilter
from vtkmodules.vtkIOGeometry import vtkOBJReader, vtkSTLReader, vtkSTLWriter
from vtkmodules.vtkIOLegacy import vtkDataSetReader, vtkPolyDataWriter
from vtkmodules.vtkIOPLY import vtkPLYReader, vtkPLYWriter
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader, vtkXMLPolyDataWriter

from shapemc.errors import InputError, blaming
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import from_polydata, to_polydata
from shapemc.geometry.spaces import Space, in_lps
from shapemc.io.files import FilePath, checked_ending, ending, existing, replacing
from shapemc.io.mesh_lengths import is_whole

MAX_MESH_BYTES = 2 * 10**9
MESH_FORMATS: dict[str, Any] = {
    ".vtp": vtkXMLPolyDataReader,
    ".vtk": vtkDataSetReader,
    ".ply": vtkPLYReader,
    ".stl": vtkSTLReader,
    ".obj": vtkOBJReader,
}
_TAG = "SPACE=LPS"
_DAMAGED = "Cannot read this as a mesh: it is damaged or cut short. Copy or export it again."


def is_mesh(source: Any) -> bool:
    """Whether `read_mesh` is the reader for this path or object."""
    return (
        ending(source) in MESH_FORMATS if isinstance(source, str | PathLike) else isinstance(source, Mesh | vtkPointSet)
    )


def read_mesh(source: Any, space: Space | None = None) -> Mesh:
    """The points, in their order and in LPS, and any polygons as triangles.

    A space tag decides. Without one `space` does; failing that a file is LPS, as in Slicer, and an object is refused.
    """
    if isinstance(source, Mesh):
        return source
    if isinstance(source, str | PathLike):
        with blaming(source):
            data, tag = _read_file(existing(source))
            return _mesh(data, tag or space or "LPS")
    if not isinstance(source, vtkPointSet):
        raise InputError(f"A {type(source).__name__} is not a mesh. Give a path, a Mesh, or VTK or pyvista polydata.")
    stated = _field_tag(source) or space
    if stated is None:
        raise InputError('The mesh does not state its space. Pass space="RAS" for a Slicer node\'s, or space="LPS".')
    return _mesh(source, stated)


def write_mesh(mesh: Mesh, path: FilePath, point_data: Mapping[str, NDArray[Any]] | None = None) -> None:
    """Write the mesh, tagged as LPS. Only VTP and VTK files hold `point_data`."""
    kind, data = checked_ending(path, MESH_FORMATS), tagged_polydata(mesh, point_data)
    with replacing(path) as draft:
        if kind == ".obj":  # VTK's writer has no place for the tag
            points = (f"v {x!r} {y!r} {z!r}" for x, y, z in mesh.points.tolist())
            faces = (f"f {a} {b} {c}" for a, b, c in (mesh.faces + 1).tolist())
            draft.write_text("\n".join([f"# {_TAG}", *points, *faces, ""]), encoding="ascii")
            return
        writer = _writer(kind)
        writer.SetInputData(data)
        writer.SetFileName(str(draft))
        if not _succeeds(writer, writer.Write):
            raise OSError(f"Cannot write {path}. Is the disk full, or the folder read-only?")


def tagged_polydata(mesh: Mesh, point_data: Mapping[str, NDArray[Any]] | None = None) -> vtkPolyData:
    """The mesh as VTK polydata that states its space as Slicer does."""
    data, space = to_polydata(mesh), vtkStringArray()
    space.SetName("SPACE")
    space.InsertNextValue("LPS")
    data.GetFieldData().AddArray(space)
    for name, values in (point_data or {}).items():
        array = numpy_to_vtk(values.astype(np.uint8) if values.dtype == bool else values, deep=True)
        array.SetName(name)
        data.GetPointData().AddArray(array)
    return data


def _writer(kind: str) -> Any:
    if kind == ".vtp":
        return vtkXMLPolyDataWriter(data_mode=vtkXMLPolyDataWriter.Binary)
    writer: Any = {".vtk": vtkPolyDataWriter, ".ply": vtkPLYWriter, ".stl": vtkSTLWriter}[kind]()
    writer.SetFileTypeToBinary()
    (writer.AddComment if kind == ".ply" else writer.SetHeader)(_TAG)
    return writer


def _read_file(path: Path) -> tuple[vtkPointSet, str | None]:
    if path.stat().st_size > MAX_MESH_BYTES:
        raise InputError(f"The file is over the limit of {MAX_MESH_BYTES / 1e9:g} GB. Decimate the mesh.")
    reader = MESH_FORMATS[checked_ending(path, MESH_FORMATS)]()
    reader.SetFileName(str(path))
    if not (is_whole(path) and _succeeds(reader, reader.Update) and isinstance(reader.GetOutput(), vtkPointSet)):
        raise InputError(_DAMAGED)
    with path.open("rb") as file:
        tag = re.search(rb"SPACE=(LPS|RAS)", file.read(1024))
    return reader.GetOutput(), _field_tag(reader.GetOutput()) or (tag[1].decode() if tag else None)


def _succeeds(algorithm: Any, action: Any) -> bool:
    """VTK reports failure by events and an error code, never by raising."""
    failures: list[str] = []
    for reporter in (algorithm, algorithm.GetExecutive()):
        reporter.AddObserver("ErrorEvent", lambda _, event: failures.append(event))
    action()
    return not failures and not algorithm.GetErrorCode()


def _field_tag(data: vtkPointSet) -> str | None:
    array = data.GetFieldData().GetAbstractArray("SPACE")
    return array.GetValue(0) if isinstance(array, vtkStringArray) and array.GetNumberOfValues() else None


def _mesh(data: vtkPointSet, space: str) -> Mesh:
    if not isinstance(data, vtkPolyData):
        data = _filtered(data, vtkGeometryFilter())
    if not data.GetNumberOfPoints():
        raise InputError("The mesh has no points. Export it again.")
    if not (
        data.GetPolys().IsValid() and data.GetPolys().GetConnectivityArray().GetRange()[1] < data.GetNumberOfPoints()
    ):
        raise InputError(_DAMAGED)
    mesh = from_polydata(
        _filtered(data, vtkTriangleFilter()) if data.GetNumberOfPolys() + data.GetNumberOfStrips() else data
    )
    if not np.isfinite(mesh.points).all() or (mesh.faces < 0).any():
        raise InputError(_DAMAGED)
    return mesh.at(in_lps(mesh.points, space))


def _filtered(data: vtkPointSet, algorithm: Any) -> vtkPolyData:
    algorithm.SetInputData(data)
    algorithm.Update()
    return algorithm.GetOutput()
