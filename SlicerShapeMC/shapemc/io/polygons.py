"""From the polygons in a file to a mesh of triangles. Damage raises ValueError."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPolyData
from vtkmodules.vtkFiltersCore import vtkTriangleFilter

from shapemc.arrays import Floats, Ints
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import from_polydata, to_polydata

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
