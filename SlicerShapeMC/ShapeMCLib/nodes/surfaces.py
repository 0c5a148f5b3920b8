"""Conversions between meshes and Slicer's model and markups nodes."""

from typing import Any

import numpy as np
import slicer
from numpy.typing import NDArray
from scipy import sparse
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from shapemc import InputError, Mesh
from shapemc.interop import Floats, Ints, from_ras_polydata, lps_to_ras, ras_to_lps, to_ras_polydata
from ShapeMCLib.nodes.scene import Node, add_node, require_kind
from ShapeMCLib.nodes.transforms import transform_points

# The appearance of a new model node, chosen by eye.
SURFACE_COLOUR = (0.91, 0.62, 0.58)  # RGB, a tissue pink
POINT_SIZE = 5  # pixels, for a shape without faces
OUTLINE_THICKNESS = 2  # pixels, in the slice views

MM3_PER_LITRE = 1e6
SQUARED_LENGTH_FLOOR = 1e-30  # prevents a division by zero at a point that belongs to no face


def node_to_mesh(node: Node) -> Mesh:
    """Return a model or markups node as a mesh in LPS world coordinates.

    Markups give a mesh without faces, in which a control point that has not been placed is NaN.
    """
    if isinstance(node, slicer.vtkMRMLMarkupsNode):
        no_faces = np.empty((0, 3), np.intp)
        return Mesh(_control_points(node), no_faces)

    require_kind(node, "Model", "a model or a point list")
    if node.GetMesh() is None:
        raise InputError("The model is empty. Load it again, or leave it out.")
    mesh = from_ras_polydata(node.GetMesh())
    return mesh.with_points(transform_points(mesh.points, node.GetParentTransformNode()))


def _control_points(markups: Node) -> Floats:
    points = np.full((markups.GetNumberOfControlPoints(), 3), np.nan)
    for index in range(len(points)):
        if markups.GetNthControlPointPositionStatus(index) == markups.PositionDefined:
            points[index] = markups.GetNthControlPointPositionWorld(index)
    return ras_to_lps(points)


def add_surface(mesh: Mesh, name: str, folder: int = 0, *, visible: bool = True, role: str = "") -> Node:
    """Add a mesh in LPS mm to the scene as a smoothly shaded model node, and return the node."""
    node = add_node("Model", name, folder, role=role)
    node.SetAndObservePolyData(to_ras_polydata(mesh, with_normals=True))
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    display.SetColor(SURFACE_COLOUR)
    display.SetPointSize(POINT_SIZE)
    display.SetSliceIntersectionThickness(OUTLINE_THICKNESS)
    display.SetVisibility(visible)
    return node


def add_point_list(points: Floats, labels: list[str], name: str, folder: int = 0) -> Node:
    """Add (n, 3) LPS points to the scene as a point list. A point that is NaN is listed, but not placed."""
    node = add_node("MarkupsFiducial", name, folder)
    node.CreateDefaultDisplayNodes()
    was_modifying = node.StartModify()
    for point, label in zip(lps_to_ras(points), labels, strict=True):
        index = node.AddControlPoint(np.nan_to_num(point).tolist(), label)
        if np.isnan(point).any():
            node.UnsetNthControlPointPosition(index)
    node.EndModify(was_modifying)
    return node


def point_values(node: Node, array_name: str) -> NDArray[Any] | None:
    """Return a writable view of a model node's point array, or None if the node has no such array."""
    if not node.IsA("vtkMRMLModelNode"):
        return None
    array = node.GetMesh().GetPointData().GetArray(array_name)
    return None if array is None else vtk_to_numpy(array)


def set_point_values(node: Node, array_name: str, values: NDArray[Any]) -> None:
    """Store a copy of (points, ...) values as a point array of a model node. It replaces any array of that name."""
    array = numpy_to_vtk(values, deep=True)
    array.SetName(array_name)
    node.GetMesh().GetPointData().AddArray(array)
    node.GetMesh().Modified()


def is_renumbered(node: Node, faces: Ints | None) -> bool:
    """Return whether a model node has as many faces as these (t, 3) faces, but with other numbers for their points.

    Slicer renumbers the points when it reads a format such as STL, which the user may choose when saving a scene.
    """
    polydata = node.GetPolyData()
    if faces is None or polydata is None:
        return False
    corners = vtk_to_numpy(polydata.GetPolys().GetConnectivityArray())
    if corners.size != faces.size:
        return False
    # The corners of each face are sorted, because those of a mirrored shape are in reverse order.
    return not np.array_equal(np.sort(corners.reshape(-1, 3), axis=1), np.sort(faces, axis=1))


class SurfaceUpdater:
    """Moves the points of a model node quickly enough to follow a slider or a drag.

    The points and normals are overwritten in place. They are computed on float32 arrays with one row for each
    coordinate, which is about three times as fast as `Mesh.point_normals` and `Mesh.volume`.

    `mesh` is the shape that the node shows. It replaces the node's surface if that was renumbered.
    """

    def __init__(self, node: Node, mesh: Mesh) -> None:
        self.node = node
        if is_renumbered(node, mesh.faces):
            node.SetAndObservePolyData(to_ras_polydata(mesh, with_normals=True))
        self._corner_indices = np.ascontiguousarray(mesh.faces.T, np.intp)  # (3 corners, faces)

        # The (points, faces) incidence matrix sums a value over the faces around each point.
        point_indices = mesh.faces.ravel()
        face_indices = np.arange(mesh.faces.size) // 3
        ones = np.ones(mesh.faces.size, np.float32)
        shape = (len(mesh.points), len(mesh.faces))
        self._incidence = sparse.csr_array((ones, (point_indices, face_indices)), shape=shape)

    def move(self, points: Floats) -> float:
        """Move the node to (n, 2 or 3) LPS points. Return the enclosed volume in litres, or NaN without faces.

        The caller must then call `Modified` on the node's polydata, so that the views are drawn only once.
        """
        polydata = self.node.GetPolyData()
        if polydata is None or polydata.GetNumberOfPoints() != len(points):
            raise InputError(
                f"The surface of {self.node.GetName()} was changed by another module. "
                "Open the model again, or start a new edit."
            )

        coordinates = np.zeros((3, len(points)), np.float32)
        coordinates[: points.shape[1]] = points.T
        coordinates[:2] *= -1  # from LPS to RAS
        vtk_to_numpy(polydata.GetPoints().GetData())[:] = coordinates.T
        polydata.GetPoints().Modified()
        if not self._corner_indices.size:
            return np.nan

        outward = self._summed_face_vectors(coordinates)
        normals = polydata.GetPointData().GetNormals()
        if normals is not None:
            lengths = np.sqrt(np.einsum("dp,dp->p", outward, outward) + SQUARED_LENGTH_FLOOR)
            vtk_to_numpy(normals)[:] = (outward / lengths).T
            normals.Modified()

        # By the divergence theorem, the volume is a third of the integral of x · n over the surface.
        # The sum below counts each face at three corners, and with twice its area, so the divisor is 3 × 3 × 2.
        volume = abs(float((coordinates * outward).sum())) / 18
        return volume / MM3_PER_LITRE

    def _summed_face_vectors(self, coordinates: Floats) -> Floats:
        """Return (3, n): for each point, the sum of the cross products of two edges of each face around it."""
        first_corner, u, v = (coordinates.take(indices, axis=1) for indices in self._corner_indices)
        u -= first_corner
        v -= first_corner
        x = self._incidence @ (u[1] * v[2] - u[2] * v[1])
        y = self._incidence @ (u[2] * v[0] - u[0] * v[2])
        z = self._incidence @ (u[0] * v[1] - u[1] * v[0])
        return np.stack([x, y, z])
