"""Surfaces: VTP, VTK, PLY, STL and OBJ files, and VTK or pyvista objects."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringArray, vtkStringOutputWindow
from vtkmodules.vtkCommonDataModel import vtkPointSet, vtkPolyData

from shapemc.errors import InputError, blaming
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import to_polydata
from shapemc.geometry.spaces import Space, in_lps
from shapemc.io.files import FilePath, check_spelling, checked_ending, ending, existing, replacing, wrong_kind
from shapemc.io.legacy_vtk import parse_vtk
from shapemc.io.obj import obj_text, parse_obj
from shapemc.io.ply import parse_ply
from shapemc.io.polygons import filtered, triangles_of

PointData = dict[str, NDArray[Any]]
MAX_MESH_BYTES = 2 * 10**9
MESH_FORMATS = (".vtp", ".vtk", ".ply", ".stl", ".obj")
_PARSERS = {".ply": parse_ply, ".obj": parse_obj}
# By name, since each of VTK's modules takes a while to import.
_MODULES = {".vtp": "vtkIOXML", ".vtk": "vtkIOLegacy", ".ply": "vtkIOPLY", ".stl": "vtkIOGeometry"}
_READERS = {".vtp": "vtkXMLPolyDataReader", ".stl": "vtkSTLReader"}
_WRITERS = {".vtp": "vtkXMLPolyDataWriter", ".vtk": "vtkPolyDataWriter", ".ply": "vtkPLYWriter", ".stl": "vtkSTLWriter"}
_TAG = "SPACE=LPS"

if vtkOutputWindow.GetInstance().GetClassName() == "vtkWin32OutputWindow":  # it opens a window for each complaint
    vtkOutputWindow.SetInstance(vtkStringOutputWindow())


def is_mesh(source: Any) -> bool:
    """Whether `read_mesh` is the reader for this path or object."""
    return (
        ending(source) in MESH_FORMATS if isinstance(source, str | PathLike) else isinstance(source, Mesh | vtkPointSet)
    )


def read_mesh(source: Any, space: Space | None = None) -> Mesh:
    """The points, in their order and in LPS, and any polygons as triangles.

    A space tag decides. Without one `space` does; failing that a file is LPS, as in Slicer, and an object is refused.
    """
    return read_mesh_with_data(source, space)[0]


def read_mesh_with_data(source: Any, space: Space | None = None) -> tuple[Mesh, PointData]:
    """The mesh, and the arrays of values at its points, as they are. Of the files only VTP gives any."""
    if isinstance(source, Mesh):
        return source, {}
    if not isinstance(source, str | PathLike | vtkPointSet):
        raise wrong_kind(source, "a mesh", "Give a path, a Mesh, or VTK or pyvista polydata.")
    with blaming(source), _refusing_damage():
        mesh, values, tag = _unpacked(source) if isinstance(source, vtkPointSet) else _read_file(existing(source))
        if isinstance(source, vtkPointSet) and not (tag or space):
            raise InputError(
                'The mesh does not state its space. Pass space="RAS" for a Slicer node\'s, or space="LPS".'
            )
        if not len(mesh.points):
            raise InputError("The mesh has no points. Export it again.")
        return mesh.at(in_lps(mesh.points, tag or space or "LPS")), values


def write_mesh(mesh: Mesh, path: FilePath, point_data: Mapping[str, NDArray[Any]] | None = None) -> None:
    """Write the mesh, tagged as LPS. Only VTP and VTK files hold `point_data`."""
    kind = checked_ending(path, MESH_FORMATS)
    with replacing(path) as draft:
        if kind == ".obj":
            draft.write_bytes(obj_text(mesh, _TAG).encode())
            return
        writer = _opened(draft, _WRITERS)
        writer.SetInputData(tagged_polydata(mesh, point_data))
        if kind == ".vtp":
            writer.SetDataModeToBinary()
        else:
            writer.SetFileTypeToBinary()
            (writer.AddComment if kind == ".ply" else writer.SetHeader)(_TAG)
        if not _succeeds(writer, writer.Write):
            raise OSError(f"Cannot write {path}. Is the disk full?")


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


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, OverflowError) as error:
        raise InputError("Cannot read this as a mesh: it is damaged or cut short. Copy or export it again.") from error


def _read_file(path: Path) -> tuple[Mesh, PointData, str | None]:
    kind = checked_ending(path, MESH_FORMATS)
    if path.stat().st_size > MAX_MESH_BYTES:
        raise InputError(f"The file is over the limit of {MAX_MESH_BYTES / 1e9:g} GB. Decimate the mesh.")
    content = path.read_bytes()
    found = re.search(rb"SPACE=(LPS|RAS)", content[:1024])
    comment = found[1].decode() if found else None
    if kind in _PARSERS:
        return _PARSERS[kind](content), {}, comment
    data, stated = parse_vtk(content) if kind == ".vtk" else (_read_by_vtk(path, content), None)
    mesh, values, tag = _unpacked(data)
    return mesh, values, tag or stated or comment


def _read_by_vtk(path: Path, content: bytes) -> vtkPointSet:
    is_text = content.lstrip().lower().startswith(b"solid") and b"endsolid" in content[-1000:].lower()
    if ending(path) == ".stl" and not is_text and len(content) < 84 + 50 * int.from_bytes(content[80:84], "little"):
        raise ValueError("There are fewer triangles than the header announces.")
    reader = _opened(path, _READERS)
    if not _succeeds(reader, reader.Update):
        raise ValueError("VTK found no mesh.")
    return reader.GetOutput()


def _unpacked(data: vtkPointSet) -> tuple[Mesh, PointData, str | None]:
    space = data.GetFieldData().GetAbstractArray("SPACE")
    tag = space.GetValue(0) if isinstance(space, vtkStringArray) and space.GetNumberOfValues() else None
    if not isinstance(data, vtkPolyData):
        data = filtered(data, import_module("vtkmodules.vtkFiltersGeometry").vtkGeometryFilter())
    arrays = map(data.GetPointData().GetArray, range(data.GetPointData().GetNumberOfArrays()))
    whole = [array for array in arrays if array is not None and array.GetNumberOfTuples() == data.GetNumberOfPoints()]
    values = {array.GetName(): vtk_to_numpy(array).copy() for array in whole if not array.IsA("vtkBitArray")}
    return triangles_of(data), values, tag


def _opened(path: Path, classes: Mapping[str, str]) -> Any:
    """VTK's reader or writer for the file."""
    check_spelling(path)
    algorithm = getattr(import_module(f"vtkmodules.{_MODULES[ending(path)]}"), classes[ending(path)])()
    algorithm.SetFileName(str(path))
    return algorithm


def _succeeds(algorithm: Any, action: Any) -> bool:
    """VTK reports failure by events and an error code, never by raising."""
    failures: list[str] = []
    for reporter in (algorithm, algorithm.GetExecutive()):
        reporter.AddObserver("ErrorEvent", lambda _, event: failures.append(event))
    action()
    return not failures and not algorithm.GetErrorCode()
