"""Surfaces: VTP, VTK, PLY, STL and OBJ files, and VTK or pyvista objects."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringArray, vtkStringOutputWindow
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPointSet, vtkPolyData, vtkUnstructuredGrid
from vtkmodules.vtkFiltersCore import vtkTriangleFilter

from shapemc.arrays import Floats, Ints
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space, in_lps
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import from_polydata, to_polydata
from shapemc.io.files import (
    FilePath,
    atomic_write,
    check_spelling,
    checked_ending,
    existing_path,
    file_ending,
    wrong_kind,
)

# From the polygons in a file to a mesh of triangles. Damage raises ValueError.


_FARTHEST = 1e12  # mm; bytes that have shifted read as such numbers


def triangulated(points: Floats, polygons: Sequence[Ints]) -> Mesh:
    """From (n, 3) points, and tables of polygons with a column for each corner."""
    data = point_cloud(points)
    if polygons:
        sizes = np.repeat([table.shape[1] for table in polygons], [len(table) for table in polygons])
        corners = np.concatenate([table.ravel() for table in polygons])
        data.SetPolys(cell_array(np.r_[0, sizes.cumsum()], corners, len(points)))
    return triangles_of(data)


def point_cloud(points: Floats) -> vtkPolyData:
    with np.errstate(invalid="ignore"):  # damage may read as a signalling NaN
        return to_polydata(Mesh(points, np.empty((0, 3), int)))


def cell_array(offsets: NDArray[Any], corners: NDArray[Any], points: int) -> vtkCellArray:
    """Cell i has `corners[offsets[i] : offsets[i + 1]]`, each one of the `points`."""
    if len(offsets) and (offsets[0] or offsets[-1] != len(corners) or not (offsets[1:] > offsets[:-1]).all()):
        raise ValueError("The cells do not add up.")
    if not ((corners >= 0) & (corners < points)).all() or (corners % 1).any():
        raise ValueError("A corner is not a point's number.")
    cells = vtkCellArray()
    if len(offsets):
        cells.SetData(*(numpy_to_vtk(ids.astype(np.int64), deep=True) for ids in (offsets, corners)))
    return cells


def triangles_of(data: vtkPolyData) -> Mesh:
    """The points in their order, and the polygons and strips as triangles."""
    points = vtk_to_numpy(data.GetPoints().GetData()) if data.GetNumberOfPoints() else np.empty((0, 3))
    if not (np.abs(points) < _FARTHEST).all():
        raise ValueError("A point lies nowhere.")
    for cells in (data.GetPolys(), data.GetStrips(), data.GetLines()):
        low, high = cells.GetConnectivityArray().GetRange()
        if not (cells.IsValid() and low >= 0 and high < len(points)):
            raise ValueError("A cell names a point that does not exist.")
    if data.GetNumberOfStrips() or (data.GetNumberOfPolys() and data.GetPolys().IsHomogeneous() != 3):
        data = filtered(data, vtkTriangleFilter())
    return from_polydata(data)


def filtered(data: Any, algorithm: Any) -> vtkPolyData:
    algorithm.SetInputData(data)
    algorithm.Update()
    return algorithm.GetOutput()


# OBJ files. VTK's reader splits points that have several normals, and its writer has no place for a comment.


def parse_obj(content: bytes) -> Mesh:
    """The points in their order, and the faces. Damage raises ValueError or LookupError."""
    if b"\0" in content:
        raise ValueError("This is not text.")
    lines = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\\\n", b" ").splitlines()
    points: list[list[bytes]] = []
    faces = []
    for words in (line.partition(b"#")[0].split() for line in lines):
        if words[:1] == [b"v"]:
            points.append(words[1:4])
        elif words[:1] == [b"f"]:  # numbered from 1, or back from the last point so far
            numbers = (int(word.partition(b"/")[0]) for word in words[1:])
            faces.append([number + len(points) if number < 0 else number - 1 for number in numbers])
        elif words and not words[0].replace(b"_", b"").isalpha():
            raise ValueError("A line begins with no keyword.")
    mesh = triangulated(
        np.array(points, float).reshape(len(points), 3), [np.array([*run]) for _, run in groupby(faces, len)]
    )
    # Nothing states the length, but a cut leaves both an unfinished line and a hole.
    if not (content.rstrip(b" \t").endswith((b"\n", b"\r")) or b"#" in lines[-1] or (faces and mesh.is_closed)):
        raise InputError("The file seems cut short. Copy it again or, if it is whole, end it with a line break.")
    return mesh


def obj_text(mesh: Mesh, comment: str) -> str:
    points = (f"v {x!r} {y!r} {z!r}" for x, y, z in mesh.points.tolist())
    faces = (f"f {a} {b} {c}" for a, b, c in (mesh.faces + 1).tolist())
    return "\n".join([f"# {comment}", *points, *faces, ""])


# PLY files. VTK's reader crashes on damaged ones, and splits the points of textured ones.


_TYPES_PLY = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">"}
Properties = dict[str, list[np.dtype[Any]]]  # a value's type, or a list's: that of its length and that of its items


def parse_ply(content: bytes) -> Mesh:
    """The points in their order, and the faces. Damage raises ValueError or LookupError."""
    header, body = re.split(rb"end_header *(?:\r\n|\n|\r)", content, maxsplit=1)
    lines = [line.split() for line in header.decode("latin-1").splitlines() if line.strip()]
    form = {words[0]: words[1:] for words in lines}["format"][0]
    if form == "ascii":  # read as if it were binary, with doubles throughout
        body = np.array(body.split(), float).tobytes()
    elements: list[tuple[str, int, Properties]] = []
    for word, *rest in lines:
        if word == "element":
            elements.append((rest[0], int(rest[1]), {}))
        elif word == "property":
            elements[-1][2][rest[-1].replace("_index", "_indices")] = [
                _type(name, form) for name in rest[:-1] if name != "list"
            ]
    runs, start = {}, 0
    for name, count, properties in elements:
        runs[name] = list(_runs(body, start, count, properties))
        start += sum(run.nbytes for run in runs[name])
    if body[start:].strip():
        raise ValueError("There is more than the header announces.")
    points = np.concatenate([np.c_[run["x"], run["y"], run["z"]] for run in runs["vertex"]])
    faces = [run["vertex_indices"] for run in runs.get("face", ())]
    return triangulated(points, faces)


def _type(name: str, form: str) -> np.dtype[Any]:
    if form == "ascii":
        return np.dtype(float)
    if name not in _TYPES_PLY and not re.fullmatch(r"double|u?int(8|16|32|64)|float(32|64)", name):
        raise ValueError(f"There is no type {name}.")
    return np.dtype(_TYPES_PLY.get(name, name)).newbyteorder(_ORDERS[form])  # type: ignore[arg-type]


def _runs(body: bytes, start: int, count: int, properties: Properties) -> Iterator[NDArray[np.void]]:
    """An element's rows as tables. A table ends where the length of a list changes, as from triangles to quads."""
    most = count
    while count > 0:
        fields: list[Any] = []
        for name, types in properties.items():
            if len(types) == 2:
                length = int(np.frombuffer(body, types[0], 1, start + np.dtype(fields).itemsize)[0])
                fields += [(f"{name} length", types[0]), (name, types[1], (length,))]
            else:
                fields.append((name, types[0]))
        row = np.dtype(fields)
        run = np.frombuffer(body, row, max(1, min(count, most, (len(body) - start) // max(row.itemsize, 1))), start)
        for lengths in (run[name] for name, *_ in fields if name.endswith(" length")):
            run = run[: np.argmax(lengths != lengths[0]) or len(run)]
        yield run
        start, count, most = start + run.nbytes, count - len(run), 4 * len(run)


# The points, cells and space of a legacy `.vtk` file. VTK's reader crashes on some damage, and reads past the rest.


_BLOCK = re.compile(rb"(?i)\n(POINTS|VERTICES|LINES|POLYGONS|TRIANGLE_STRIPS|CELLS|CELL_TYPES) +(\d+) *(\w*) *\r?\n?")
_ARRAY = re.compile(rb"(?:OFFSETS|CONNECTIVITY) (\w+) *\r?\n")
_TYPES = {b"float": ">f4", b"double": ">f8", b"short": ">i2", b"long": ">i8", b"vtktypeint64": ">i8"}
# The corners of each type of cell, by VTK's numbers; 0 where the count is free.
_CORNERS = dict(enumerate((1, 0, 2, 0, 3, 0, 0, 4, 4, 4, 8, 8, 6, 5), 1)) | {22: 6, 24: 10, 25: 20}


class _Body:
    """What is left to read, as text or as big-endian bytes."""

    def __init__(self, rest: bytes, is_text: bool) -> None:
        self.rest, self.is_text = rest, is_text

    def find(self, pattern: re.Pattern[bytes]) -> Any:
        if found := pattern.search(self.rest):
            self.rest = self.rest[found.end() :]
        return found

    def numbers(self, count: int, kind: bytes = b"int") -> NDArray[Any]:
        """The next numbers, which a keyword or the end must follow."""
        if self.is_text:
            words = self.rest.split(maxsplit=count)
            numbers, self.rest = np.array(words[:count], float).reshape(count), b"\n" + b"".join(words[count:])
        else:
            numbers = np.frombuffer(self.rest, _TYPES.get(kind.lower(), ">i4"), count)
            self.rest = self.rest[numbers.nbytes :]
        if not re.match(rb"\s*\Z|\s+[A-Za-z_]{5,}\s", self.rest):
            raise ValueError("A block has the wrong length.")
        return numbers

    def cells(self, count: int, length: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Where each cell's corners begin and the last one's end, and the corners."""
        if _ARRAY.match(self.rest):  # since version 5
            offsets = self.numbers(count, self.find(_ARRAY)[1])
            if not (array := self.find(_ARRAY)):
                raise ValueError("The cells have no corners.")
            return offsets, self.numbers(length, array[1])
        numbers = self.numbers(length)  # each cell's size, followed by its corners
        sizes, starts = numbers.clip(0).tolist(), [0]
        for _ in range(count):
            starts.append(starts[-1] + 1 + int(sizes[starts[-1]]))
        return starts - np.arange(count + 1), np.delete(numbers, starts[:-1])


def parse_vtk(content: bytes) -> tuple[vtkPointSet, str | None]:
    """Polydata or an unstructured grid, and any space in its field data. Damage raises ValueError or LookupError."""
    form, kind, rest = re.split(rb"(?i)\n *(ASCII|BINARY)\s+DATASET +(\w+)", content, maxsplit=1)[1:]
    if kind.upper() not in (b"POLYDATA", b"UNSTRUCTURED_GRID"):
        raise InputError(f"The file holds {kind.decode()}. Save a surface as polydata, or an image as NRRD or NIfTI.")
    body = _Body(re.split(rb"POINT_DATA \d|CELL_DATA \d", rest, maxsplit=1)[0], form.upper() == b"ASCII")
    blocks: dict[bytes, Any] = {}
    while block := body.find(_BLOCK):
        name, count = block[1].upper(), int(block[2])
        if name in (b"POINTS", b"CELL_TYPES"):
            blocks[name] = body.numbers(3 * count if name == b"POINTS" else count, block[3])
        else:
            blocks[name] = body.cells(count, int(block[3]))
    if body.is_text and (b"\0" in rest or (len(blocks) < 2 and not rest.endswith(b"\n"))):
        raise ValueError("The text has a hole, or ends among its points.")
    data = point_cloud(blocks[b"POINTS"].reshape(-1, 3))

    def cells(name: bytes) -> vtkCellArray:
        offsets, corners = blocks.get(name, np.empty((2, 0)))
        return cell_array(offsets, corners, data.GetNumberOfPoints())

    space = re.search(rb"\nSPACE 1 1 string\s+\W?(LPS|RAS)", rest)
    tag = space[1].decode() if space else None
    if b"CELLS" not in blocks:
        data.SetPolys(cells(b"POLYGONS"))
        data.SetStrips(cells(b"TRIANGLE_STRIPS"))
        return data, tag
    types, sizes = blocks[b"CELL_TYPES"], np.diff(blocks[b"CELLS"][0])
    if len(types) != len(sizes) or any(_CORNERS[t] not in (0, size) for t, size in set(zip(types, sizes, strict=True))):
        raise ValueError("The cells do not match their types.")
    grid = vtkUnstructuredGrid()
    grid.SetPoints(data.GetPoints())
    grid.SetCells(numpy_to_vtk(types.astype(np.uint8), deep=True), cells(b"CELLS"))
    return grid, tag


# Surfaces: VTP, VTK, PLY, STL and OBJ files, and VTK or pyvista objects.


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
        file_ending(source) in MESH_FORMATS
        if isinstance(source, str | PathLike)
        else isinstance(source, Mesh | vtkPointSet)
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
    with error_context(source), _refusing_damage():
        mesh, values, tag = _unpacked(source) if isinstance(source, vtkPointSet) else _read_file(existing_path(source))
        if isinstance(source, vtkPointSet) and not (tag or space):
            raise InputError(
                'The mesh does not state its space. Pass space="RAS" for a Slicer node\'s, or space="LPS".'
            )
        if not len(mesh.points):
            raise InputError("The mesh has no points. Export it again.")
        return mesh.with_points(in_lps(mesh.points, tag or space or "LPS")), values


def write_mesh(mesh: Mesh, path: FilePath, point_data: Mapping[str, NDArray[Any]] | None = None) -> None:
    """Write the mesh, tagged as LPS. Only VTP and VTK files hold `point_data`."""
    kind = checked_ending(path, MESH_FORMATS)
    with atomic_write(path) as draft:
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
    if (
        file_ending(path) == ".stl"
        and not is_text
        and len(content) < 84 + 50 * int.from_bytes(content[80:84], "little")
    ):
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
    algorithm = getattr(import_module(f"vtkmodules.{_MODULES[file_ending(path)]}"), classes[file_ending(path)])()
    algorithm.SetFileName(str(path))
    return algorithm


def _succeeds(algorithm: Any, action: Any) -> bool:
    """VTK reports failure by events and an error code, never by raising."""
    failures: list[str] = []
    for reporter in (algorithm, algorithm.GetExecutive()):
        reporter.AddObserver("ErrorEvent", lambda _, event: failures.append(event))
    action()
    return not failures and not algorithm.GetErrorCode()
