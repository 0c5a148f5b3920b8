"""Conversion between a `Mesh` and VTK's `vtkPolyData`. The coordinates are copied as they are.

This is a module of its own so that `Mesh` can be used without importing VTK.
"""

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPolyData

from shapemc.geometry.mesh import Mesh


def to_polydata(mesh: Mesh) -> vtkPolyData:
    """Return a copy of the mesh. A mesh without faces gets a vertex cell for each point, so that viewers draw it."""
    points = vtkPoints()
    points.SetData(numpy_to_vtk(np.ascontiguousarray(mesh.points, dtype=float), deep=True))
    polydata = vtkPolyData()
    polydata.SetPoints(points)
    cells = vtkCellArray()
    if len(mesh.faces):
        cells.SetData(3, numpy_to_vtk(mesh.faces.astype(np.int64).ravel(), deep=True))
        polydata.SetPolys(cells)
    else:
        cells.SetData(1, numpy_to_vtk(np.arange(len(mesh.points), dtype=np.int64), deep=True))
        polydata.SetVerts(cells)
    return polydata


def from_polydata(polydata: vtkPolyData) -> Mesh:
    """Return a copy of the points and the polygons, which must all be triangles."""
    if not polydata.GetNumberOfPoints():
        return Mesh(np.empty((0, 3)), np.empty((0, 3), np.intp))
    points = vtk_to_numpy(polydata.GetPoints().GetData())
    faces = vtk_to_numpy(polydata.GetPolys().GetConnectivityArray()).reshape(-1, 3)
    return Mesh(points.astype(float), faces.astype(np.intp))
