"""Choosing the slice that a user should paint next.

A painted slice observes the surface along its normals wherever the plane crosses it. For a Gaussian posterior, the
variance that such observations would remove does not depend on their values, so it is known before they are made.
Evenly spaced planes across each axis are compared, and the one that removes the most variance is chosen. In the design
of experiments this is called A-optimality. The constants were set by trial during development.
"""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, Ints, unit_vectors
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.parallel import one_blas_thread

PLANES_PER_AXIS = 15
DIRECTIONS = 80  # the leading directions of the posterior's covariance, which hold nearly all of its variance
OBSERVATION_NOISE = 0.02  # radii of the shape; the error of each point of a slice, with the detail that the model lacks
PLANE_NAMES = ("sagittal", "coronal", "axial")  # across the axes L, P and S


@dataclass(frozen=True, eq=False, repr=False)
class NextSlice:
    """The slice that would help a fit most if it were painted next. `Fit.next_slice` returns it.

    Attributes:
        plane: "axial", "coronal" or "sagittal", whichever is nearest to the slice.
        point: (3,) a point of the slice in the middle of the structure, in LPS mm.
        normal: (3,) the slice's unit normal in LPS.
        axis: which of the axes (i, j, k) of the painted scan or the `reference` crosses it, from 0. None without one.
        index: the number of the slice along that axis, from 0. None without a scan.
        gain: the share of the surface's variance that painting the slice is expected to remove.

    Example:
        >>> clicks = shapemc.load("out").instance([1.0])[::25]
        >>> print(shapemc.fit("out", clicks).next_slice)
        Paint the ... slice at ... mm next.
    """

    plane: str
    point: Floats
    normal: Floats
    axis: int | None
    index: int | None
    gain: float

    def __repr__(self) -> str:
        return f"NextSlice({self.plane}, {self._position()})"

    def __str__(self) -> str:
        number = "" if self.axis is None else f" ({'ijk'[self.axis]} = {self.index})"
        return f"Paint the {self.plane} slice{number} at {self._position()} next."

    def _position(self) -> str:
        """Return the coordinate across the plane in RAS, as Slicer shows it above a slice view."""
        axis = PLANE_NAMES.index(self.plane)
        coordinate = self.point[axis] if axis == 2 else -self.point[axis]
        return f"{'RAS'[axis]} = {coordinate:.1f} mm"


@one_blas_thread()
def best_next_slice(mesh: Mesh, factor: Floats, grid: Grid | None) -> NextSlice | None:
    """Return the best slice across one of the grid's axes, or None if the mesh lies in none of its slices.

    Args:
        mesh: the fitted surface.
        factor: (m, points) the matrix W for which Wᵀ W is the covariance of the surface along its normals.
        grid: the grid whose slices can be painted. Without it, any plane across the axes L, P and S can be.
    """
    variances, directions = np.linalg.eigh(factor @ factor.T)
    leading = (directions[:, -DIRECTIONS:].T @ factor).T  # (points, directions), with orthogonal columns
    noise = OBSERVATION_NOISE * np.sqrt(mesh.points.var(axis=0).sum())
    coordinates = mesh.points if grid is None else grid.indices(mesh.points)
    axes = np.eye(3) if grid is None else np.linalg.inv(grid.to_world.matrix)

    candidates = []
    for axis in range(3):
        heights = coordinates[:, axis]
        levels = np.linspace(heights.min(), heights.max(), PLANES_PER_AXIS + 2)[1:-1]
        if grid is not None:
            levels = np.intersect1d(levels.round(), np.arange(grid.size[axis]))
        for level in levels:
            ends, weights = _crossing_weights(mesh, heights - level)
            if not len(ends):
                continue
            design = np.einsum("ne,ned->nd", weights, leading[ends]) / noise
            remaining = np.diag(np.linalg.inv(np.eye(design.shape[1]) + design.T @ design))
            gain = variances[-DIRECTIONS:] @ (1 - remaining) / variances.sum()
            point = np.einsum("ne,ned->d", weights, mesh.points[ends]) / len(ends)
            normal = unit_vectors(axes[axis])
            plane = PLANE_NAMES[int(np.abs(normal).argmax())]
            grid_axis, index = (None, None) if grid is None else (axis, int(level))
            candidates.append(NextSlice(plane, point, normal, grid_axis, index, float(gain)))
    return max(candidates, key=lambda candidate: candidate.gain, default=None)


def _crossing_weights(mesh: Mesh, heights: Floats) -> tuple[Ints, Floats]:
    """Return the (n, 2) ends of the edges on which the (points,) heights pass zero, and their (n, 2) weights there."""
    ends = mesh.faces[:, :2]
    ends = ends[(heights[ends[:, 0]] > 0) != (heights[ends[:, 1]] > 0)]
    distances = np.abs(heights[ends])
    return ends, distances[:, ::-1] / distances.sum(axis=1, keepdims=True)
