"""Surfaces in VTP, legacy VTK, PLY, STL and OBJ files, and in VTK or pyvista objects.

Reading a file has three steps:

1. Read its points and cells. VTK reads VTP and STL in this process, and PLY and legacy VTK in a child process
   (see `vtk_process`). OBJ has its own reader (see `obj`).
2. Check that the points and cells make sense, and cut polygons and triangle strips into triangles.
3. Convert the points to LPS, from the coordinate system that the file states in the way that Slicer does.

Within this module, damage raises ValueError or LookupError. `read_mesh_with_data` turns those into one InputError.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringArray, vtkStringOutputWindow
from vtkmodules.vtkCommonDataModel import vtkPointSet, vtkPolyData
from vtkmodules.vtkFiltersCore import vtkTriangleFilter

from shapemc.arrays import unit_vectors
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space, in_lps
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import from_polydata, to_polydata
from shapemc.io.files import (
    FilePath,
    atomic_write,
    check_utf8_name,
    checked_ending,
    existing_path,
    file_ending,
    wrong_type_error,
)
from shapemc.io.obj import format_obj, parse_obj
from shapemc.io.ply import format_ply, measure_body, with_vertices_first
from shapemc.io.vtk_process import convert_to_vtp, has_valid_cells

PointData = dict[str, NDArray[Any]]

MESH_FORMATS = (".vtp", ".vtk", ".ply", ".stl", ".obj")
VTP_COMPRESSION_LEVEL = 2  # of zlib. For an atlas it takes a third of the time of the default, and adds 1% to the size.
MAX_MESH_BYTES = 2 * 10**9  # The limit that docs/reference/formats.md states.
MAX_COORDINATE = 1e12  # mm. No anatomy is this large, but bytes that have shifted often read as such numbers.

# Slicer states a mesh's coordinate system in a comment near the top of the file, or in a field array named SPACE.
LPS_COMMENT = "SPACE=LPS"
COMMENT_SEARCH_BYTES = 1024

COMPARED_NUMBERS = 12  # The last number of a text file is compared with this many before it, which are four points.

# A binary STL file has a free header, the number of triangles, and a record for each triangle.
STL_HEADER_BYTES = 80
STL_COUNT_BYTES = 4
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])

# VTK's classes, as "module.class". A module is imported only when it is needed, because each import takes a while.
VTK_READERS = {".vtp": "vtkIOXML.vtkXMLPolyDataReader", ".stl": "vtkIOGeometry.vtkSTLReader"}
VTK_WRITERS = {".vtp": "vtkIOXML.vtkXMLPolyDataWriter", ".vtk": "vtkIOLegacy.vtkPolyDataWriter"}

# On Windows, VTK would open a window for each of its warnings.
if vtkOutputWindow.GetInstance().GetClassName() == "vtkWin32OutputWindow":
    vtkOutputWindow.SetInstance(vtkStringOutputWindow())


def read_mesh(source: Any, space: Space | None = None) -> Mesh:
    """Read a surface or a point cloud. The points keep their order, and polygons become triangles.

    Args:
        source: The path of a VTP, VTK, PLY, STL or OBJ file, a VTK or pyvista object, or a `Mesh`.
        space: The coordinate system, "LPS" or "RAS", of a source that does not state its own.
            Without it, such a file is taken as LPS, as in Slicer, and such an object is refused.

    Returns:
        The mesh, in LPS mm. A point cloud has no faces.

    Example:
        >>> paths = shapemc.export("out", "mean.ply")
        >>> shapemc.read_mesh("mean.ply").points.shape
        (300, 3)
    """
    mesh, _ = read_mesh_with_data(source, space)
    return mesh


def read_mesh_with_data(source: Any, space: Space | None = None) -> tuple[Mesh, PointData]:
    """Return the mesh as `read_mesh` does, and its arrays of values at the points, by name.

    Only objects and VTP files give such arrays. Their values are not converted to LPS.
    """
    if isinstance(source, Mesh):
        return source, {}
    if not isinstance(source, str | PathLike | vtkPointSet):
        raise wrong_type_error(source, "a mesh", "Give a path, a Mesh, or VTK or pyvista polydata.")

    with error_context(source), _report_damage():
        if isinstance(source, vtkPointSet):
            mesh, point_data, stated_space = _unpack(source)
            if not (stated_space or space):
                raise InputError(
                    'The mesh does not state its space. Pass space="RAS" for a Slicer node\'s, or space="LPS".'
                )
        else:
            mesh, point_data, stated_space = _read_file(existing_path(source))
        if not len(mesh.points):
            raise InputError("The mesh has no points. Export it again.")
        lps_points = in_lps(mesh.points, stated_space or space or "LPS")
        return mesh.with_points(lps_points), point_data


def is_mesh(source: Any) -> bool:
    """Return whether `read_mesh` is the reader for this path or object."""
    if isinstance(source, str | PathLike):
        return file_ending(source) in MESH_FORMATS
    return isinstance(source, Mesh | vtkPointSet)


def write_mesh(mesh: Mesh, path: FilePath, point_data: Mapping[str, NDArray[Any]] | None = None) -> None:
    """Write a mesh in LPS mm, and state that in the file. Only VTP and VTK files hold `point_data`."""
    ending = checked_ending(path, MESH_FORMATS)
    # The bytes are made in memory. On a full disk, VTK's writers crash or report no error.
    if ending == ".obj":
        content = format_obj(mesh, LPS_COMMENT).encode()
    elif ending == ".ply":
        content = format_ply(mesh, LPS_COMMENT)
    elif ending == ".stl":
        content = _format_stl(mesh)
    else:
        content = _format_with_vtk(_lps_polydata(mesh, point_data or {}), ending)
    with atomic_write(path) as draft:
        draft.write_bytes(content)


def _format_with_vtk(polydata: vtkPolyData, ending: str) -> bytes:
    """Return the content of a binary VTP or legacy VTK file."""
    writer = _new_vtk_object(VTK_WRITERS[ending])
    writer.SetInputData(polydata)
    writer.WriteToOutputStringOn()
    if ending == ".vtp":
        writer.SetDataModeToBinary()
        writer.SetCompressionLevel(VTP_COMPRESSION_LEVEL)
    else:
        writer.SetFileTypeToBinary()
        writer.SetHeader(LPS_COMMENT)
    if not _runs_without_error(writer, writer.Write):
        raise OSError(f"VTK could not convert the mesh to {ending}.")
    content = writer.GetOutputStdString() if ending == ".vtk" else writer.GetOutputString()
    return content.encode() if isinstance(content, str) else content  # VTK returns text if the bytes are valid UTF-8.


def _format_stl(mesh: Mesh) -> bytes:
    """Return the content of a binary STL file. VTK's writer of this format cannot write to memory."""
    records = np.zeros(len(mesh.faces), STL_TRIANGLE)
    corners = mesh.points[mesh.faces]
    records["normal"] = unit_vectors(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]))
    records["corners"] = corners
    header = LPS_COMMENT.encode().ljust(STL_HEADER_BYTES, b"\0")
    return header + len(records).to_bytes(STL_COUNT_BYTES, "little") + records.tobytes()


@contextmanager
def _report_damage() -> Iterator[None]:
    """Turn the exceptions that damage raises into an InputError."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, OverflowError) as error:
        raise InputError("Cannot read this as a mesh: it is damaged or cut short. Copy or export it again.") from error


def _read_file(path: Path) -> tuple[Mesh, PointData, str | None]:
    """Return the mesh in the file's own coordinates, its point data, and the coordinate system that it states."""
    ending = checked_ending(path, MESH_FORMATS)
    if path.stat().st_size > MAX_MESH_BYTES:
        raise InputError(f"The file is over the limit of {MAX_MESH_BYTES / 1e9:g} GB. Decimate the mesh.")
    content = path.read_bytes()

    is_text = False  # This matters only for PLY and legacy VTK, whose text has no closing line.
    if ending == ".obj":
        polydata = parse_obj(content)
    elif ending == ".ply":
        content = with_vertices_first(content)
        body_length = measure_body(content)
        is_text = body_length.is_text
        polydata = _read_in_child_process(content + b"\n" if is_text else content, ending)
        body_length.check(polydata.GetPolys().GetNumberOfConnectivityIds())
    elif ending == ".vtk":
        is_text = _legacy_encoding(content) == "ASCII"
        # The values at points and cells are not needed, and VTK cannot read them from text if one of them is "nan".
        content = re.split(rb"POINT_DATA \d|CELL_DATA \d", content, maxsplit=1)[0]
        polydata = _read_in_child_process(content + b"\n" if is_text else content, ending)
    elif ending == ".stl":
        _check_stl_length(content)
        polydata = _read_in_this_process(path)
    else:
        polydata = _read_in_this_process(path)

    mesh, point_data, stated_space = _unpack(polydata)
    if (is_text or ending == ".obj") and _has_unfinished_last_line(content):
        # An OBJ file states no counts, so whole faces may be missing too. That leaves a hole.
        is_whole = len(mesh.faces) > 0 and mesh.is_closed
        if not is_whole and (ending == ".obj" or _last_number_seems_cut(content, polydata, mesh)):
            raise InputError("The file seems cut short. Copy it again or, if it is whole, end it with a line break.")

    comment = re.search(rb"SPACE=(LPS|RAS)", content[:COMMENT_SEARCH_BYTES])
    if comment and not stated_space:
        stated_space = comment[1].decode()
    return mesh, point_data, stated_space


def _read_in_child_process(content: bytes, ending: str) -> vtkPolyData:
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source = Path(folder) / f"mesh{ending}"
        source.write_bytes(content)
        converted = source.with_suffix(".vtp")
        if not convert_to_vtp(source, converted):
            raise ValueError("VTK reported an error or crashed.")
        return _read_in_this_process(converted)


def _read_in_this_process(path: Path) -> vtkPolyData:
    check_utf8_name(path)
    reader = _new_vtk_object(VTK_READERS[file_ending(path)])
    reader.SetFileName(str(path))
    if not _runs_without_error(reader, reader.Update):
        raise ValueError("VTK reported an error.")
    return reader.GetOutput()


def _legacy_encoding(content: bytes) -> str:
    """Return "ASCII" or "BINARY" for a legacy VTK file, and refuse one that holds no mesh, such as an image."""
    header = re.search(rb"(?i)\n *(ASCII|BINARY)\s+DATASET +(\w+)\s", content)
    if header is None:
        raise ValueError("The header does not state the type of the dataset.")
    dataset_type = header[2].decode()
    if dataset_type.upper() not in ("POLYDATA", "UNSTRUCTURED_GRID"):
        raise InputError(f"The file holds {dataset_type}. Save a surface as polydata, or an image as NRRD or NIfTI.")
    return header[1].decode().upper()


def _has_unfinished_last_line(content: bytes) -> bool:
    last_line = content[max(content.rfind(b"\n"), content.rfind(b"\r")) + 1 :]
    return bool(last_line.strip()) and b"#" not in last_line


def _last_number_seems_cut(content: bytes, polydata: vtkPolyData, mesh: Mesh) -> bool:
    """Return whether a text file that holds all its stated numbers seems to end inside the last one.

    If that is a coordinate, it then has fewer decimals than the numbers before it. If it is the last corner of a
    polygon, it then names another point, at which the polygon does not fit into the surface.
    """
    if not polydata.GetNumberOfPolys():
        numbers = content.rsplit(maxsplit=COMPARED_NUMBERS + 1)[1:]
        *usual_decimals, last_decimals = (len(number.partition(b".")[2]) for number in numbers)
        return len(set(usual_decimals)) == 1 and last_decimals < usual_decimals[0]

    corners = vtk_to_numpy(polydata.GetPolys().GetConnectivityArray())
    last_polygon = corners[vtk_to_numpy(polydata.GetPolys().GetOffsetsArray())[-2] :]
    if len(last_polygon) < 3 or last_polygon[-1] in last_polygon[:-1]:
        return True
    faces_at_corner = mesh.faces[(mesh.faces == last_polygon[-1]).any(axis=1)]
    faces_by_edge = [np.count_nonzero(faces_at_corner == neighbour) for neighbour in last_polygon[[0, -2]]]
    touches_only_at_corner = faces_by_edge == [1, 1] and np.count_nonzero(corners == last_polygon[-1]) > 1
    return bool(max(faces_by_edge) > 2 or touches_only_at_corner)


def _check_stl_length(content: bytes) -> None:
    """Refuse an STL file that was cut short, of which VTK would read the first triangles."""
    tail_bytes = 1000  # The last line of a text file is "endsolid" and the name of the solid.
    if content.lstrip().lower().startswith(b"solid") and b"endsolid" in content[-tail_bytes:].lower():
        return
    records_start = STL_HEADER_BYTES + STL_COUNT_BYTES
    triangle_count = int.from_bytes(content[STL_HEADER_BYTES:records_start], "little")
    if len(content) < records_start + STL_TRIANGLE.itemsize * triangle_count:
        raise ValueError("The file has fewer triangles than its header states.")


def _unpack(data: vtkPointSet) -> tuple[Mesh, PointData, str | None]:
    """Return a VTK object's surface, its point data, and the coordinate system that its field data states."""
    space_array = data.GetFieldData().GetAbstractArray("SPACE")
    stated_space = None
    if isinstance(space_array, vtkStringArray) and space_array.GetNumberOfValues():
        stated_space = space_array.GetValue(0)

    if not isinstance(data, vtkPolyData):
        data = _apply_filter(_new_vtk_object("vtkFiltersGeometry.vtkGeometryFilter"), data)

    point_data = {}
    for index in range(data.GetPointData().GetNumberOfArrays()):
        array = data.GetPointData().GetArray(index)  # This is None for an array of text.
        is_numeric = array is not None and not array.IsA("vtkBitArray")
        if is_numeric and array.GetNumberOfTuples() == data.GetNumberOfPoints():
            point_data[array.GetName()] = vtk_to_numpy(array).copy()
    return _triangulate(data), point_data, stated_space


def _triangulate(polydata: vtkPolyData) -> Mesh:
    """Return the points in their order, with the polygons and triangle strips as triangles."""
    if polydata.GetNumberOfPoints():
        points = vtk_to_numpy(polydata.GetPoints().GetData())
        if not (np.abs(points) < MAX_COORDINATE).all():
            raise ValueError("A coordinate is huge or not a number.")
    if not has_valid_cells(polydata):
        raise ValueError("A cell refers to a point that does not exist.")

    has_other_polygons = polydata.GetNumberOfPolys() and polydata.GetPolys().IsHomogeneous() != 3
    if has_other_polygons or polydata.GetNumberOfStrips():
        polydata = _apply_filter(vtkTriangleFilter(), polydata)
    return from_polydata(polydata)


def _lps_polydata(mesh: Mesh, point_data: Mapping[str, NDArray[Any]]) -> vtkPolyData:
    """Return the mesh as polydata with its point data, and with the field array that tells Slicer that it is LPS."""
    polydata = to_polydata(mesh)
    space_array = vtkStringArray()
    space_array.SetName("SPACE")
    space_array.InsertNextValue("LPS")
    polydata.GetFieldData().AddArray(space_array)

    for name, values in point_data.items():
        numbers = values.astype(np.uint8) if values.dtype == bool else values
        array = numpy_to_vtk(numbers, deep=True)
        array.SetName(name)
        polydata.GetPointData().AddArray(array)
    return polydata


def _new_vtk_object(qualified_name: str) -> Any:
    """Return an instance of the VTK class that is named as "module.class"."""
    module_name, class_name = qualified_name.split(".")
    module = import_module(f"vtkmodules.{module_name}")
    return getattr(module, class_name)()


def _apply_filter(algorithm: Any, data: vtkPointSet) -> vtkPolyData:
    algorithm.SetInputData(data)
    algorithm.Update()
    return algorithm.GetOutput()


def _runs_without_error(algorithm: Any, run: Any) -> bool:
    """Call `run`, and return whether the algorithm succeeded. VTK reports failure by events and an error code."""
    errors: list[str] = []
    for reporter in (algorithm, algorithm.GetExecutive()):
        reporter.AddObserver("ErrorEvent", lambda _, event: errors.append(event))
    run()
    return not errors and not algorithm.GetErrorCode()
