"""Displacement fields on a regular grid: applying them, inverting them, and finding and removing their folds.

Between the nodes of the grid a field is interpolated trilinearly, as in Slicer and ITK. A field folds where the
determinant of its Jacobian matrix is zero or negative, and there it has no inverse.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersHybrid import vtkGridTransform

from shapemc.arrays import Floats, cross_by_component
from shapemc.geometry.deformation import PointMap
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import gaussian_blur

# All the settings below were set by trial during development.

# A cell counts as folded if the Jacobian determinant at one of its corners is below this value. No tissue is
# compressed so much, and the margin above zero keeps the determinant positive inside the cell too.
MIN_JACOBIAN = 0.05

UNFOLDING_INITIAL_SIGMA = 0.7  # nodes; the Gaussian that smooths a fold in the first round
UNFOLDING_SIGMA_GROWTH = 1.15  # the factor by which that Gaussian widens in each further round
UNFOLDING_GAIN = 16  # times σ², this raises the blurred mask of one folded cell to a weight of the order of 1
INVERSION_TOLERANCE = 0.005  # nodes


@dataclass(frozen=True, eq=False, repr=False)
class DisplacementField:
    """The map x -> x + u(x), with u given at the nodes of a grid. Call it on (n, 3) points in LPS mm to move them.

    Outside the grid, u keeps the value that it has at the grid's border.

    Args:
        vectors: The displacements u in LPS mm, as an array indexed [k, j, i, component].
        grid: The grid on whose nodes the vectors are given.

    Example:
        >>> grid = shapemc.Grid((4, 4, 4), shapemc.Affine(10 * np.eye(3), np.zeros(3)))
        >>> vectors = np.zeros((4, 4, 4, 3))
        >>> vectors[..., 2] = 5  # every point moves 5 mm toward the head
        >>> field = shapemc.motion.DisplacementField(vectors, grid)
        >>> field
        DisplacementField(4 × 4 × 4 nodes, displacements up to 5.0 mm)
        >>> field(np.array([[10.0, 10, 10]]))
        array([[10., 10., 15.]])
    """

    vectors: Floats
    grid: Grid

    @classmethod
    def from_map(cls, point_map: PointMap, grid: Grid) -> "DisplacementField":
        """Return the field that agrees with `point_map` at the nodes of the grid."""
        nodes = grid.points().reshape(-1, 3)
        vectors = (point_map(nodes) - nodes).astype(np.float32)
        return cls(vectors.reshape(*grid.shape, 3), grid)

    def __repr__(self) -> str:
        size = " × ".join(str(count) for count in self.grid.size)
        largest = np.linalg.norm(self.vectors, axis=-1).max()
        return f"DisplacementField({size} nodes, displacements up to {largest:.1f} mm)"

    def __call__(self, points: Floats) -> Floats:
        array_indices = self.grid.indices(points).T[::-1]
        components = [
            ndimage.map_coordinates(self.vectors[..., axis], array_indices, output=float, order=1, mode="nearest")
            for axis in range(3)
        ]
        return points + np.stack(components, axis=1)

    def inverse_points(self, targets: Floats) -> Floats:
        """Return the (n, 3) points that the field moves onto `targets`. The field must have no folds."""
        indices = _invert(self._index_displacements(), self.grid.indices(targets))
        return self.grid.to_world(indices)

    def inverse(self) -> "DisplacementField":
        """Return the inverse map as a field on the same grid. The field must have no folds."""
        node_indices = np.indices(self.grid.shape, np.float32)[::-1].reshape(3, -1).T.copy()
        index_displacements = _invert(self._index_displacements(), node_indices) - node_indices
        vectors = index_displacements @ self.grid.to_world.matrix.T.astype(np.float32)
        return DisplacementField(vectors.reshape(self.vectors.shape), self.grid)

    def jacobian(self) -> Floats:
        """Return the [k, j, i] Jacobian determinant at each node, which is the factor by which volume changes there."""
        moved = self._moved_indices()
        along_i, along_j, along_k = (np.gradient(moved, axis=axis) for axis in (3, 2, 1))
        return (along_i * cross_by_component(along_j, along_k)).sum(axis=0)

    def min_cell_jacobians(self) -> Floats:
        """Return the smallest Jacobian determinant at the eight corners of each cell of the grid.

        The result is indexed [k, j, i], and is one shorter than the grid along each axis. It shows folds within a
        single cell, which the central differences of `jacobian` can miss.
        """
        # The determinant at a corner is the triple product of the three deformed cell edges that meet there.
        # In a flattened array each neighbour of a node is a fixed offset away, so that all cells are computed in a few
        # long array operations. The entries that wrap around the end of a row or slice are cut off at the end.
        depth, height, width = self.grid.shape
        row_stride = width
        slice_stride = width * height
        nodes = self._moved_indices().reshape(3, -1)
        edges_i, edges_j, edges_k = (nodes[:, step:] - nodes[:, :-step] for step in (1, row_stride, slice_stride))
        count = nodes.shape[1] - slice_stride - row_stride - 1
        minima = np.full(nodes.shape[1], np.inf, np.float32)
        for j, k in product((0, row_stride), (0, slice_stride)):
            # Take one of the four cell edges along i, and the corners at its two ends.
            edges = edges_i[:, j + k : j + k + count]
            normals = cross_by_component(edges_j[:, k : k + count + 1], edges_k[:, j : j + count + 1])
            for corner_normals in (normals[:, :-1], normals[:, 1:]):
                determinants = np.einsum("in,in->n", edges, corner_normals)
                np.minimum(minima[:count], determinants, out=minima[:count])
        return minima.reshape(depth, height, width)[:-1, :-1, :-1]

    def without_folds(self) -> "DisplacementField":
        """Return the field with its folds smoothed away. Far from any fold it is unchanged.

        Around the folded cells the field is blended with a smoothed copy of itself. This is repeated with wider and
        wider Gaussians until no cell is folded.
        """
        field = self
        sigma = UNFOLDING_INITIAL_SIGMA
        while True:
            folded_cells = field.min_cell_jacobians() < MIN_JACOBIAN
            if not folded_cells.any():
                return field
            folded_nodes = np.pad(folded_cells, (0, 1)).astype(np.float32)
            mask_sigma = 1 + sigma
            gain = np.float32(UNFOLDING_GAIN * mask_sigma**2)
            weights = np.minimum(gaussian_blur(folded_nodes, mask_sigma) * gain, 1)
            components = np.moveaxis(field.vectors, -1, 0)
            blended = components + weights * (gaussian_blur(components, sigma) - components)
            field = DisplacementField(np.moveaxis(blended, 0, -1), self.grid)
            sigma *= UNFOLDING_SIGMA_GROWTH

    def covering(self, points: Floats) -> "DisplacementField":
        """Return the same map on a grid that is extended to contain the (n, 3) points.

        ITK does not move points outside a field's grid, so a field must be extended before it is saved for such points.
        """
        indices = self.grid.indices(points)
        nodes_before = np.ceil(-indices.min(axis=0)).clip(0).astype(int)
        nodes_after = np.ceil(indices.max(axis=0) + 1 - self.grid.size).clip(0).astype(int)
        padding = np.c_[nodes_before, nodes_after][::-1]  # in the array's order k, j, i
        vectors = np.pad(self.vectors, [*padding, (0, 0)], "edge")
        grid = self.grid.subgrid(start=-1.0 * nodes_before, size=vectors.shape[2::-1])
        return DisplacementField(vectors, grid)

    def _index_displacements(self) -> Floats:
        """Return the [k, j, i, 3] displacements measured in nodes along (i, j, k)."""
        mm_to_index = np.linalg.inv(self.grid.to_world.matrix).T.astype(np.float32)
        vectors = self.vectors.reshape(-1, 3).astype(np.float32, copy=False)
        return (vectors @ mm_to_index).reshape(self.vectors.shape)

    def _moved_indices(self) -> Floats:
        """Return the [3, k, j, i] continuous indices (i, j, k) to which each node moves."""
        moved = np.moveaxis(self._index_displacements(), -1, 0).copy()
        node_indices = np.indices(self.grid.shape, np.float32, sparse=True)[::-1]
        for axis in range(3):
            moved[axis] += node_indices[axis]
        return moved


def _invert(index_displacements: Floats, targets: Floats) -> Floats:
    """Return the (n, 3) indices that the displacements move onto the indices `targets`, by VTK's Newton method."""
    image = vtkImageData()
    image.SetDimensions(index_displacements.shape[2::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(index_displacements.reshape(-1, 3)))

    transform = vtkGridTransform()
    transform.SetDisplacementGridData(image)
    transform.SetInverseTolerance(INVERSION_TOLERANCE)
    transform.Inverse()

    target_points = vtkPoints()
    target_points.SetData(numpy_to_vtk(np.ascontiguousarray(targets)))
    source_points = vtkPoints()
    source_points.Allocate(len(targets))
    transform.TransformPoints(target_points, source_points)
    return vtk_to_numpy(source_points.GetData()).copy()
