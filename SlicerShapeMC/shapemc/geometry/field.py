"""Displacement fields on a grid, linear between its nodes as in Slicer and ITK."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersHybrid import vtkGridTransform

from shapemc.arrays import Floats
from shapemc.geometry.deformation import PointMap
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import gaussian_blur

LEAST_JACOBIAN = 0.05  # no tissue shrinks further, and a margin keeps the inside of each cell clear of zero


@dataclass(frozen=True, eq=False)
class DisplacementField:
    """Moves each point x to x + u(x), for `vectors` u [k, j, i, 3] in LPS mm. Past the grid u stays as at its rim.

    Example:
        >>> at_exhale = field(at_inhale)  # (n, 3) points
    """

    vectors: Floats
    grid: Grid

    @classmethod
    def from_map(cls, move: PointMap, grid: Grid) -> "DisplacementField":
        """Any map, sampled at the grid's nodes."""
        nodes = grid.points().reshape(-1, 3)
        return cls((move(nodes) - nodes).astype(np.float32).reshape(*grid.shape, 3), grid)

    def __call__(self, points: Floats) -> Floats:
        places = self.grid.indices(points).T[::-1]
        moves = [
            ndimage.map_coordinates(self.vectors[..., i], places, float, order=1, mode="nearest") for i in range(3)
        ]
        return points + np.stack(moves, axis=1)

    def inverse_points(self, targets: Floats) -> Floats:
        """The (n, 3) points that a field without folds moves onto `targets`."""
        return self.grid.to_world(_undone(self._steps(), self.grid.indices(targets)))

    def inverse(self) -> "DisplacementField":
        """For a field without folds, the opposite map on the same grid."""
        nodes = np.indices(self.grid.shape, np.float32)[::-1].reshape(3, -1).T.copy()
        vectors = (_undone(self._steps(), nodes) - nodes) @ self.grid.to_world.matrix.T.astype(np.float32)
        return DisplacementField(vectors.reshape(self.vectors.shape), self.grid)

    def jacobian(self) -> Floats:
        """[k, j, i] the factor by which volume changes at each node."""
        return _determinants(*(np.gradient(self._places(), axis=axis) for axis in (3, 2, 1)))

    def least_jacobians(self) -> Floats:
        """For each cell, the least factor at its corners. Unlike central differences, this sees every fold."""
        places = self._places()
        # On flat arrays a neighbour is a fixed offset away, which keeps the loops long.
        (_, depth, height, width), flat = places.shape, places.reshape(3, -1)
        row, layer = width, width * height
        count = flat.shape[1] - layer - row - 1
        across, down, along = (flat[:, step:] - flat[:, :-step] for step in (1, row, layer))
        least = np.full(flat.shape[1], np.inf, np.float32)
        for j, k in product((0, row), (0, layer)):
            normals = _cross(down[:, k : k + count + 1], along[:, j : j + count + 1])
            edges = across[:, j + k : j + k + count]
            for side in (normals[:, :-1], normals[:, 1:]):
                np.minimum(least[:count], np.einsum("in,in->n", edges, side), out=least[:count])
        return least.reshape(depth, height, width)[:-1, :-1, :-1]

    def without_folds(self) -> "DisplacementField":
        """The field, smoothed ever more widely around any cell that folds until none does."""
        field, width = self, 0.7
        while (folds := field.least_jacobians() < LEAST_JACOBIAN).any():
            near = gaussian_blur(np.pad(folds, ((0, 1),) * 3).astype(np.float32), 1 + width)
            vectors = np.moveaxis(field.vectors, -1, 0)
            share = np.minimum(near * np.float32(16 * (1 + width) ** 2), 1)
            field = DisplacementField(
                np.moveaxis(vectors + share * (gaussian_blur(vectors, width) - vectors), 0, -1), self.grid
            )
            width *= 1.15
        return field

    def covering(self, points: Floats) -> "DisplacementField":
        """The field on a grid that reaches the (n, 3) points too, as ITK moves nothing past a grid's rim."""
        indices = self.grid.indices(points)
        beyond = np.ceil([-indices.min(axis=0), indices.max(axis=0) + 1 - self.grid.size]).clip(0).astype(int)
        vectors = np.pad(self.vectors, [*beyond.T[::-1], (0, 0)], "edge")
        return DisplacementField(vectors, self.grid.subgrid(-1.0 * beyond[0], vectors.shape[2::-1]))

    def _steps(self) -> Floats:
        """[k, j, i, 3] the vectors in nodes along (i, j, k)."""
        to_nodes = np.linalg.inv(self.grid.to_world.matrix).T.astype(np.float32)
        return (self.vectors.reshape(-1, 3).astype(np.float32, copy=False) @ to_nodes).reshape(self.vectors.shape)

    def _places(self) -> Floats:
        """[3, k, j, i] the (i, j, k) to which each node moves."""
        places = np.moveaxis(self._steps(), -1, 0).copy()
        for place, index in zip(places, np.indices(self.grid.shape, np.float32, sparse=True)[::-1], strict=True):
            place += index
        return places


def _cross(a: Floats, b: Floats) -> Floats:
    return np.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def _determinants(a: Floats, b: Floats, c: Floats) -> Floats:
    return (a * _cross(b, c)).sum(axis=0)


def _undone(steps: Floats, targets: Floats) -> Floats:
    """The indices that `steps` move onto the (n, 3) `targets`, by VTK's damped Newton method."""
    image, move, given, found = vtkImageData(), vtkGridTransform(), vtkPoints(), vtkPoints()
    image.SetDimensions(steps.shape[2::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(steps.reshape(-1, 3)))
    move.SetDisplacementGridData(image)
    move.SetInverseTolerance(0.005)
    move.Inverse()
    given.SetData(numpy_to_vtk(np.ascontiguousarray(targets)))
    found.Allocate(len(targets))
    move.TransformPoints(given, found)
    return vtk_to_numpy(found.GetData()).copy()
