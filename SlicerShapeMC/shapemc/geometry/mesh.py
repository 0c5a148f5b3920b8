"""Which points of a mesh or a point set are neighbours, as one connected graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors

# A triangle mesh and its measures.


@dataclass(frozen=True, eq=False)
class Mesh:
    """`points` (n, 3) in LPS mm, and `faces` (t, 3) that run anticlockwise seen from outside."""

    points: Floats
    faces: Ints

    def with_points(self, points: Floats) -> "Mesh":
        """The same triangles on other points."""
        return Mesh(points, self.faces)

    def reversed(self) -> "Mesh":
        """The mesh facing the other way."""
        return Mesh(self.points, self.faces[:, ::-1])

    def submesh(self, kept: Bools) -> "Mesh":
        """The faces marked in `kept` (t,), with just their points, in the same order."""
        used = np.zeros(len(self.points), bool)
        used[self.faces[kept]] = True
        return Mesh(self.points[used], (np.cumsum(used) - 1)[self.faces[kept]])

    @cached_property
    def corners(self) -> Floats:
        """(t, 3 corners, 3) positions."""
        return self.points.take(self.faces, axis=0)

    @cached_property
    def face_centres(self) -> Floats:
        return np.einsum("tcd->td", self.corners) / 3

    @cached_property
    def face_vectors(self) -> Floats:
        """(t, 3) outward normals, each as long as its face's area."""
        a, b, c = self.corners.transpose(1, 0, 2)
        return np.cross(b - a, c - a) / 2

    @cached_property
    def face_areas(self) -> Floats:
        return lengths(self.face_vectors)

    @cached_property
    def point_areas(self) -> Floats:
        """(n,) a third of the faces around each point."""
        return self.sum_at_points(self.face_areas) / 3

    @cached_property
    def point_normals(self) -> Floats:
        """(n, 3) outward unit normals."""
        return unit_vectors(self.sum_at_points(self.face_vectors))

    @property
    def area(self) -> float:
        return float(self.face_areas.sum())

    @property
    def spacing(self) -> float:
        """The usual distance between neighbouring points."""
        return float(np.sqrt(self.area / len(self.points)))

    @property
    def volume(self) -> float:
        """Enclosed mm³; negative if the faces point inward."""
        return float(dot_products(self.corners[:, 0] - self.corners[:1, 0], self.face_vectors).sum() / 3)

    @cached_property
    def half_edges(self) -> Ints:
        """(3t, 2) directed edges; row 3f + i runs from corner i of face f to the next corner."""
        return self.faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """Symmetric (n, n): how many faces share each edge."""
        start, end = self.half_edges.T
        directed = sparse.csr_array((np.ones(len(start)), (start, end)), shape=(len(self.points),) * 2)
        return directed + directed.T

    @cached_property
    def edges(self) -> Ints:
        """(e, 2) each edge once, lower index first."""
        start, end = np.repeat(np.arange(len(self.points)), np.diff(self.adjacency.indptr)), self.adjacency.indices
        return np.c_[start, end].compress(start <= end, axis=0)

    @cached_property
    def pieces(self) -> Ints:
        """(n,) the connected piece of each point, numbered from 0."""
        return connected_components(self.adjacency, directed=False)[1]

    @property
    def is_closed(self) -> bool:
        """Whether every edge has exactly two faces."""
        return len(self.faces) > 0 and bool((self.adjacency.data == 2).all())

    @property
    def handles(self) -> int:
        """The genus of a closed mesh, summed over its pieces."""
        euler = len(self.points) - len(self.edges) + len(self.faces)
        return int(self.pieces.max()) + 1 - euler // 2

    @property
    def is_sphere(self) -> bool:
        """Whether this is one closed piece of genus 0."""
        return self.is_closed and self.pieces.max() == 0 and len(self.faces) == 2 * len(self.points) - 4

    def edge_keys(self, ends: Ints) -> Ints:
        """One number for each (n, 2) edge, the same in both directions."""
        return np.minimum(*ends.T).astype(np.int64) * len(self.points) + np.maximum(*ends.T)

    def sum_at_points(self, face_values: Floats) -> Floats:
        """For each point, the sum of (t, ...) values over the faces around it."""
        size = self.faces.size
        entries = np.ones(size, face_values.dtype), self.faces.ravel(), np.arange(0, size + 1, 3)
        return sparse.csc_array(entries, shape=(len(self.points), len(self.faces))) @ face_values


def join_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """One mesh that holds the given ones in order."""
    starts = np.cumsum([0, *(len(mesh.points) for mesh in meshes[:-1])])
    faces = [mesh.faces + start for mesh, start in zip(meshes, starts, strict=True)]
    return Mesh(np.concatenate([mesh.points for mesh in meshes]), np.concatenate(faces))


# Which points of a mesh or a point set are neighbours, as one connected graph.


def neighbour_graph(points: Floats, faces: Ints | None = None) -> sparse.csr_array:
    """Symmetric (n, n) lengths: of the edges of `faces`, or else of links to each point's nearest points."""
    if faces is not None:
        return bridged(_links(points, *Mesh(points, faces).edges.T), points)
    count = min(len(points), 1 + 4 * min(points.shape[1], 3))
    nearest = KDTree(points).query(points, range(1, count + 1))[1]
    return bridged(_links(points, np.repeat(np.arange(len(points)), count), nearest.ravel()), points)


def bridged(graph: sparse.csr_array, points: Floats) -> sparse.csr_array:
    """`graph` with short links added between its pieces until it is connected."""
    while True:
        count, pieces = connected_components(graph, connection="strong")
        if count == 1:
            return graph
        # Every other piece links to the nearest point of the rest, which halves their number.
        inside, outside = np.flatnonzero(pieces % 2 == 1), np.flatnonzero(pieces % 2 == 0)
        gaps, nearest = KDTree(points[outside]).query(points[inside])
        order = np.argsort(gaps)
        best = order[np.unique(pieces[inside[order]], return_index=True)[1]]
        graph = graph + _links(points, inside[best], outside[nearest[best]])


def _links(points: Floats, start: Ints, end: Ints) -> sparse.csr_array:
    spans = lengths(points[start] - points[end]) + 1e-30  # a stored zero would be no link
    directed = sparse.csr_array((spans, (start, end)), shape=(len(points),) * 2)
    return directed.maximum(directed.T)
