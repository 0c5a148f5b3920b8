"""The points, cells and space of a legacy `.vtk` file. VTK's reader crashes on some damage, and reads past the rest."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPointSet, vtkUnstructuredGrid

from shapemc.errors import InputError
from shapemc.io.polygons import cell_array, point_cloud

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
