"""Wavefront OBJ files.

This format has its own reader here because VTK's misreads ordinary files: it splits each point that has several
normals or texture coordinates, and so changes the number and the order of the points. VTK's writer has no place for
the comment that states the coordinate system.
"""

import codecs

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPolyData

from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import to_polydata


def parse_obj(content: bytes) -> vtkPolyData:
    """Return the file's points, in their order, and its polygons. Raise ValueError if the file is damaged."""
    if b"\0" in content:
        raise ValueError("The file is not text.")
    text = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    text = text.replace(b"\\\n", b" ")  # A backslash continues a line.

    coordinates: list[list[bytes]] = []
    corners: list[int] = []
    offsets = [0]  # Polygon i has the corners from offsets[i] up to offsets[i + 1].
    for line in text.splitlines():
        words = line.partition(b"#")[0].split()
        if not words:
            continue
        keyword = words[0]
        if keyword == b"v":
            coordinates.append(words[1:4])
        elif keyword == b"f":
            if len(words) == 1:
                raise ValueError("A face has no corners.")
            for word in words[1:]:
                # A corner is "point/texture/normal". Points count from 1, or backward from the last one so far.
                number = int(word.partition(b"/")[0])
                corners.append(number + len(coordinates) if number < 0 else number - 1)
            offsets.append(len(corners))
        elif not keyword.replace(b"_", b"").isalpha():
            raise ValueError("A line does not begin with a keyword.")

    points = np.array(coordinates, float).reshape(len(coordinates), 3)
    polydata = to_polydata(Mesh(points, np.empty((0, 3), int)))
    if corners:
        polygons = vtkCellArray()
        polygons.SetData(
            numpy_to_vtk(np.array(offsets, np.int64), deep=True),
            numpy_to_vtk(np.array(corners, np.int64), deep=True),
        )
        polydata.SetPolys(polygons)
    return polydata


def format_obj(mesh: Mesh, comment: str) -> str:
    """Return the text of an OBJ file that begins with the comment and holds the coordinates exactly."""
    point_lines = (f"v {x!r} {y!r} {z!r}" for x, y, z in mesh.points.tolist())
    face_lines = (f"f {a} {b} {c}" for a, b, c in (mesh.faces + 1).tolist())
    return "\n".join([f"# {comment}", *point_lines, *face_lines, ""])
