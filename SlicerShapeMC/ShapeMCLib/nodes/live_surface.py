"""Moving a model node's points at the pace of a dragged slider."""

import numpy as np
from scipy import sparse
from vtkmodules.util.numpy_support import vtk_to_numpy

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from ShapeMCLib.nodes.scene import Node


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
