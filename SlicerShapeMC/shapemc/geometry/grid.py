"""Regular grids: the voxels of a 3D image (`Grid`), and point sets that lie on a regular grid (`Lattice`).

A voxel has the indices (i, j, k), as in ITK. A NumPy array on a grid is indexed in the opposite order, [k, j, i].
"""

from dataclasses import dataclass, replace

import numpy as np

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.affine import Affine

# When a point set counts as a lattice. All three were set by trial during development.
SAME_COORDINATE_TOLERANCE = 1e-3  # of the largest gap between coordinates; smaller gaps are rounding errors
MAX_NODE_DISTANCE = 0.01  # spacings between a point and its node, along any axis
MIN_FILLED_FRACTION = 0.02  # of the nodes in the bounding box; scattered points with rounded coordinates fill far less


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """The size and position of a 3D image, without its values.

    Args:
        size: The number of voxels along (i, j, k).
        to_world: The map from the indices (i, j, k) to the centre of that voxel in LPS mm.

    Example:
        >>> grid = shapemc.Grid((100, 100, 40), shapemc.Affine(np.diag([1.0, 1.0, 2.5]), np.zeros(3)))
        >>> grid
        Grid(100 × 100 × 40 voxels of 1 × 1 × 2.5 mm)
        >>> grid.shape
        (40, 100, 100)
        >>> grid.indices(np.array([[10.0, 20, 50]]))
        array([[10., 20., 20.]])
    """

    size: tuple[int, ...]
    to_world: Affine

    @classmethod
    def around(cls, points: Floats, spacing: float, margin: float, axes: Floats | None = None) -> "Grid":
        """Return a grid of cubic voxels that is centred on the points and contains them.

        Args:
            points: (n, 3) points in LPS mm.
            spacing: The size of a voxel in mm.
            margin: The least distance in mm by which the grid extends beyond the points.
            axes: A (3, 3) matrix whose orthonormal columns are the directions of i, j and k. By default x, y and z.
        """
        if axes is None:
            axes = np.eye(3)
        coordinates = (points @ axes).T.copy()  # contiguous rows make the minimum and maximum faster
        low = coordinates.min(axis=1)
        high = coordinates.max(axis=1)
        size = np.ceil((high - low + 2 * margin) / spacing).astype(int) + 1
        origin = (low + high - (size - 1) * spacing) / 2
        return cls(tuple(size.tolist()), Affine(axes * spacing, axes @ origin))

    def __repr__(self) -> str:
        size = " × ".join(str(count) for count in self.size)
        spacing = " × ".join(f"{length:.3g}" for length in self.spacing)
        return f"Grid({size} voxels of {spacing} mm)"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array on this grid: the number of voxels along (k, j, i)."""
        return self.size[::-1]

    @property
    def spacing(self) -> Floats:
        """The (3,) size of a voxel along (i, j, k) in mm."""
        return lengths(self.to_world.matrix.T)

    @property
    def voxel_volume(self) -> float:
        """The volume of one voxel in mm³."""
        return abs(float(np.linalg.det(self.to_world.matrix)))

    def indices(self, points: Floats) -> Floats:
        """Return the continuous indices (i, j, k) of (..., 3) points in LPS mm."""
        return self.to_world.inverse()(points)

    def points(self) -> Floats:
        """Return the [k, j, i, 3] centres of all voxels in LPS mm."""
        indices = np.indices(self.shape, dtype=float)[::-1]
        return self.to_world(np.moveaxis(indices, 0, -1))

    def corners(self) -> Floats:
        """Return the (8, 3) centres of the corner voxels in LPS mm."""
        unit_cube = np.indices((2, 2, 2)).reshape(3, -1).T
        return self.to_world(unit_cube * (np.array(self.size) - 1.0))

    def border_distances(self, points: Floats) -> Floats:
        """Return the distances in mm from the (n, 3) points to the six outer faces of the grid.

        The result has the shape (n, 2, 3), for the low and the high face along each of i, j and k. A distance is
        negative if the point lies beyond that face.
        """
        indices = self.indices(points)
        to_low_faces = indices + 0.5
        to_high_faces = np.array(self.size) - 0.5 - indices
        return np.stack([to_low_faces, to_high_faces], axis=1) * self.spacing

    def subgrid(self, start: Floats, size: tuple[int, ...], step: Floats | float = 1.0) -> "Grid":
        """Return a grid with the same directions, which may also extend beyond this one.

        Args:
            start: The continuous index (i, j, k), on this grid, of the first voxel of the new grid.
            size: The number of voxels of the new grid along (i, j, k).
            step: The spacing of the new grid, in voxels of this grid.
        """
        return replace(self, size=size, to_world=Affine(self.to_world.matrix * step, self.to_world(start)))

    def moved(self, motion: Affine) -> "Grid":
        """Return the grid after a rotation, a reflection or a translation.

        Args:
            motion: A map of LPS mm that keeps distances.
        """
        return Grid(self.size, self.to_world.then(motion))

    def clamp(self, points: Floats) -> Floats:
        """Return the (n, 3) points in LPS mm, with those outside the grid moved onto its border."""
        return self.to_world(self.indices(points).clip(-0.5, np.array(self.size) - 0.5))


@dataclass(frozen=True, eq=False, repr=False)
class BoundedGrid(Grid):
    """The grid of a scan that shows only a convex part of it, such as a round field of view.

    Attributes:
        planes: The (m, 4) outward unit normal n and the offset d, in LPS mm, of each plane n · x = d around that part.
    """

    planes: Floats

    def depths_in_view(self, points: Floats) -> Floats:
        """Return the distances in mm from the (n, 3) points to the nearest plane. They are negative outside."""
        return (self.planes[:, 3] - points @ self.planes[:, :3].T).min(axis=1)

    def border_distances(self, points: Floats) -> Floats:
        """Return the distances of `Grid.border_distances`, or that to the nearest plane where it is smaller."""
        return np.minimum(super().border_distances(points), self.depths_in_view(points)[:, None, None])

    def moved(self, motion: Affine) -> "BoundedGrid":
        """Return the grid and its planes after a map that keeps distances."""
        normals = self.planes[:, :3] @ motion.matrix.T
        planes = np.column_stack([normals, self.planes[:, 3] + normals @ motion.offset])
        return BoundedGrid(self.size, self.to_world.then(motion), planes)

    def clamp(self, points: Floats) -> Floats:
        """Return the (n, 3) points in LPS mm, each moved onto the grid and onto the plane that it lies most beyond."""
        points = super().clamp(points)
        heights = points @ self.planes[:, :3].T - self.planes[:, 3]
        return points - heights.max(axis=1, keepdims=True).clip(0) * self.planes[heights.argmax(axis=1), :3]


@dataclass(frozen=True, eq=False)
class Lattice:
    """Points in d dimensions at origin + spacing · indices, such as the pixels of an image or of a part of it.

    Attributes:
        origin: The (d,) position of index 0.
        spacing: The (d,) distances between neighbouring nodes.
        indices: The (n, d) integer indices of the points. They begin at 0 and need not fill their bounding box.
    """

    origin: Floats
    spacing: Floats
    indices: Ints

    @classmethod
    def from_positions(cls, positions: Floats) -> "Lattice | None":
        """Return the axis-aligned lattice on which all the (n, d) positions lie, or None if there is none."""
        origin = positions.min(axis=0)
        extent = np.ptp(positions, axis=0)
        spacing = np.ones(len(origin))
        for axis in np.flatnonzero(extent):
            gaps = np.diff(np.unique(positions[:, axis]))
            smallest_gap = gaps[gaps > SAME_COORDINATE_TOLERANCE * gaps.max()].min()
            # Dividing the whole extent gives a more accurate spacing than a single gap does.
            spacing[axis] = extent[axis] / round(extent[axis] / smallest_gap)
        indices = (positions - origin) / spacing
        if np.abs(indices - indices.round()).max() > MAX_NODE_DISTANCE:
            return None
        node_count = np.prod(extent / spacing + 1)
        if len(positions) < MIN_FILLED_FRACTION * node_count:
            return None
        return cls(origin, spacing, indices.round().astype(np.intp))

    @property
    def size(self) -> Ints:
        """The (d,) number of nodes along each axis of the bounding box."""
        return self.indices.max(axis=0) + 1

    def bounding_grid(self, margin: int) -> tuple[Grid, Ints]:
        """Return the bounding grid of a 3D lattice, `margin` nodes wider, and the (n,) flat indices of the points."""
        size = tuple((self.size + 2 * margin).tolist())
        grid = Grid(size, Affine(np.diag(self.spacing), self.origin - margin * self.spacing))
        i, j, k = (self.indices + margin).T
        return grid, np.ravel_multi_index((k, j, i), grid.shape)
