"""Meshes to and from VTK."""

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPolyData

from shapemc.geometry.mesh import Mesh


def to_polydata(mesh: Mesh) -> vtkPolyData:
    """A copy of the mesh. One without faces gets a vertex cell for each point, so that it shows."""
    points, cells, polydata = vtkPoints(), vtkCellArray(), vtkPolyData()
    points.SetData(numpy_to_vtk(np.ascontiguousarray(mesh.points, dtype=float), deep=True))
    polydata.SetPoints(points)
    if len(mesh.faces):
        cells.SetData(3, numpy_to_vtk(mesh.faces.astype(np.int64).ravel(), deep=True))
        polydata.SetPolys(cells)
    else:
        cells.SetData(1, numpy_to_vtk(np.arange(len(mesh.points), dtype=np.int64), deep=True))
        polydata.SetVerts(cells)
    return polydata


def from_polydata(polydata: vtkPolyData) -> Mesh:
    """A copy of the points and polygons, which must be triangles."""
    if not polydata.GetNumberOfPoints():
        return Mesh(np.empty((0, 3)), np.empty((0, 3), np.intp))
    faces = vtk_to_numpy(polydata.GetPolys().GetConnectivityArray()).reshape(-1, 3)
    return Mesh(vtk_to_numpy(polydata.GetPoints().GetData()).astype(float), faces.astype(np.intp))
