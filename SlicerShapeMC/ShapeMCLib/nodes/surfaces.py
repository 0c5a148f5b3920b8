"""Model and markups nodes as meshes and points, and back."""

from typing import Any

import numpy as np
import slicer
from numpy.typing import NDArray
from scipy import sparse
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import to_polydata
from shapemc.io.meshes import read_mesh
from ShapeMCLib.nodes.scene import Node, add_node, require
from ShapeMCLib.nodes.transforms import moved

TISSUE = (0.91, 0.62, 0.58)


def node_to_mesh(node: Node) -> Mesh:
    """A model, or the control points of markups as a mesh without faces, where it is shown."""
    if isinstance(node, slicer.vtkMRMLMarkupsNode):
        return Mesh(_control_points(node), np.empty((0, 3), np.intp))
    data = require(node, "Model", "a model or a point list").GetMesh()
    if data is None:
        raise InputError("The model is empty. Load it again, or leave it out.")
    bare = data.NewInstance()
    bare.CopyStructure(data)  # a node is in RAS, whatever tag its file has left on it
    mesh = read_mesh(bare, "RAS")
    return mesh.with_points(moved(mesh.points, node.GetParentTransformNode()))


def ras_polydata(mesh: Mesh) -> Any:
    return to_polydata(mesh.with_points(RAS_TO_LPS(mesh.points)))


def shaded_polydata(mesh: Mesh) -> Any:
    data = ras_polydata(mesh)
    if len(mesh.faces):
        data.GetPointData().SetNormals(_array("Normals", RAS_TO_LPS(mesh.point_normals).astype(np.float32)))
    return data


def add_surface(mesh: Mesh, name: str, folder: int = 0, *, visible: bool = True, role: str = "") -> Node:
    """A smoothly shaded model node."""
    node = add_node("Model", name, folder, role=role)
    node.SetAndObservePolyData(shaded_polydata(mesh))
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    display.SetColor(TISSUE)
    display.SetPointSize(5)
    display.SetSliceIntersectionThickness(2)
    display.SetVisibility(visible)
    return node


def point_values(node: Node, name: str) -> NDArray[Any] | None:
    array = node.GetMesh().GetPointData().GetArray(name) if node.IsA("vtkMRMLModelNode") else None
    return None if array is None else vtk_to_numpy(array)


def set_point_values(node: Node, name: str, values: NDArray[Any]) -> None:
    node.GetMesh().GetPointData().AddArray(_array(name, values))
    node.GetMesh().Modified()


def add_points(points: Floats, labels: list[str], name: str, folder: int = 0) -> Node:
    """A point list. A point that is NaN is listed, but not placed."""
    node = add_node("MarkupsFiducial", name, folder)
    node.CreateDefaultDisplayNodes()
    blocked = node.StartModify()
    for point, label in zip(RAS_TO_LPS(points), labels, strict=True):
        index = node.AddControlPoint(np.nan_to_num(point).tolist(), label)
        if np.isnan(point).any():
            node.UnsetNthControlPointPosition(index)
    node.EndModify(blocked)
    return node


def _control_points(node: Node) -> Floats:
    points = np.full((node.GetNumberOfControlPoints(), 3), np.nan)
    for index in range(len(points)):
        if node.GetNthControlPointPositionStatus(index) == node.PositionDefined:
            points[index] = node.GetNthControlPointPositionWorld(index)
    return RAS_TO_LPS(points)


def _array(name: str, values: NDArray[Any]) -> Any:
    array = numpy_to_vtk(values, deep=True)
    array.SetName(name)
    return array


class LiveSurface:
    """Writes points and normals in place. It works on rows of x, y and z, which is thrice as fast as `Mesh`'s way."""

    def __init__(self, node: Node, mesh: Mesh) -> None:
        faces = mesh.faces
        self.node, self._corners = node, np.ascontiguousarray(faces.T, np.intp)
        entries = np.ones(faces.size, np.float32), (faces.ravel(), np.arange(faces.size) // 3)
        self._around = sparse.csr_array(entries, shape=(len(mesh.points), len(faces)))

    def move(self, points: Floats) -> float:
        """Move to (n, 2 or 3) LPS points, and return the enclosed mm³. The caller marks the polydata as modified."""
        data = self.node.GetPolyData()
        if data is None or data.GetNumberOfPoints() != len(points):
            raise InputError(
                f"The surface of {self.node.GetName()} was changed by another module. Open or start it anew."
            )
        rows = np.zeros((3, len(points)), np.float32)
        rows[: points.shape[1]] = points.T
        rows[:2] *= -1  # to RAS
        vtk_to_numpy(data.GetPoints().GetData())[:] = rows.T
        data.GetPoints().Modified()
        if not self._corners.size:
            return np.nan
        a, u, v = (rows.take(corner, axis=1) for corner in self._corners)
        u -= a
        v -= a
        outward = np.stack([self._around @ (u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2]) for i in range(3)])
        if (normals := data.GetPointData().GetNormals()) is not None:
            vtk_to_numpy(normals)[:] = (outward / np.sqrt(np.einsum("dp,dp->p", outward, outward) + 1e-30)).T
            normals.Modified()
        return abs(float((rows * outward).sum())) / 18  # ∮ x·n / 3, where each face counts twice at three corners
