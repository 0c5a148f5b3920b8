"""Triangle meshes: their measures, their topology, and the graph of neighbouring points.

In array shapes, n is the number of points, t the number of faces and e the number of edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from shapemc.arrays import TINY, Bools, Floats, Ints, dot_products, lengths, unit_vectors

# In a point set without faces, each point is linked to this many nearest points for each dimension, up to three
# dimensions. Set by trial during development.
NEIGHBOURS_PER_DIMENSION = 4


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """A surface made of triangles.

    Measures such as `area` and `point_normals` are computed once and then stored, so do not change the arrays in
    place. Use `with_points` instead.

    Args:
        points: (n, 3) positions in LPS mm.
        faces: (t, 3) indices into `points`. The corners of a face run anticlockwise when seen from outside.

    Example:
        >>> points = np.array([[0.0, 0, 0], [6, 0, 0], [0, 6, 0], [0, 0, 6]])
        >>> faces = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
        >>> mesh = shapemc.Mesh(points, faces)
        >>> mesh
        Mesh(4 points, 4 faces)
        >>> mesh.volume
        36.0
        >>> mesh.save("tetrahedron.vtp")
    """

    points: Floats
    faces: Ints

    def __repr__(self) -> str:
        return f"Mesh({len(self.points)} points, {len(self.faces)} faces)"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the mesh to a file, in LPS mm.

        Args:
            path: The file to write. Its ending chooses the format: a mesh format such as `.vtp`, `.ply` or `.stl`,
                or a point format such as `.csv`, which holds the points without the faces.
        """
        from shapemc.io.shapes import save_shape

        save_shape(path, self)

    # Derived meshes

    def with_points(self, points: Floats) -> "Mesh":
        """Return a mesh with the same faces and other (n, 3) points."""
        return Mesh(points, self.faces)

    def reversed(self) -> "Mesh":
        """Return the mesh with the orientation of every face reversed."""
        return Mesh(self.points, self.faces[:, ::-1])

    def submesh(self, selected: Bools) -> "Mesh":
        """Return the faces marked in `selected` (t,) and the points that they use, both in their original order."""
        faces = self.faces[selected]
        is_used = np.zeros(len(self.points), bool)
        is_used[faces] = True
        new_indices = np.cumsum(is_used) - 1
        return Mesh(self.points[is_used], new_indices[faces])

    # Measures

    @cached_property
    def corners(self) -> Floats:
        """The (t, 3 corners, 3 coordinates) positions of the corners of each face."""
        return self.points.take(self.faces, axis=0)

    @cached_property
    def face_centres(self) -> Floats:
        """The (t, 3) centroids of the faces."""
        return self.points.take(self.faces.T, axis=0).mean(axis=0)

    @cached_property
    def face_vectors(self) -> Floats:
        """The (t, 3) area vectors: outward normals whose lengths are the areas of the faces, in mm²."""
        a, b, c = self.points.take(self.faces.T, axis=0)  # three contiguous arrays, unlike those of `corners`
        return np.cross(b - a, c - a) / 2

    @cached_property
    def face_areas(self) -> Floats:
        """The (t,) areas of the faces in mm²."""
        return lengths(self.face_vectors)

    @cached_property
    def point_areas(self) -> Floats:
        """The (n,) area that belongs to each point in mm², which is a third of the area of the faces around it."""
        return self.sum_at_points(self.face_areas) / 3

    @cached_property
    def point_normals(self) -> Floats:
        """The (n, 3) outward unit normals, as area-weighted means of the normals of the faces around each point."""
        return unit_vectors(self.sum_at_points(self.face_vectors))

    @property
    def area(self) -> float:
        """The surface area in mm²."""
        return float(self.face_areas.sum())

    @property
    def spacing(self) -> float:
        """The typical distance between neighbouring points in mm: the square root of the area per point."""
        return float(np.sqrt(self.area / len(self.points)))

    @property
    def volume(self) -> float:
        """The enclosed volume in mm³. It is negative if the faces point inward."""
        # Each face is the base of a tetrahedron whose apex is the first corner of the first face.
        first_corners = self.points.take(self.faces[:, 0], axis=0)
        offsets_from_apex = first_corners - first_corners[:1]
        return float(dot_products(offsets_from_apex, self.face_vectors).sum() / 3)

    def sum_at_points(self, face_values: Floats) -> Floats:
        """Return, for each point, the sum of the (t, ...) `face_values` over the faces around it."""
        corner_count = self.faces.size
        ones = np.ones(corner_count, face_values.dtype)
        column_starts = np.arange(0, corner_count + 1, 3)
        shape = (len(self.points), len(self.faces))
        incidence = sparse.csc_array((ones, self.faces.ravel(), column_starts), shape=shape)
        return incidence @ face_values

    # Topology

    @cached_property
    def half_edges(self) -> Ints:
        """The (3t, 2) directed edges. Row 3f + i runs from corner i of face f to the next corner of that face."""
        return self.faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """The symmetric (n, n) matrix that counts how many faces share the edge between two points."""
        starts, ends = self.half_edges.T
        point_count = len(self.points)
        directed = sparse.csr_array((np.ones(len(starts)), (starts, ends)), shape=(point_count, point_count))
        return directed + directed.T

    @cached_property
    def edges(self) -> Ints:
        """The (e, 2) undirected edges, each with its lower index first."""
        neighbour_counts = np.diff(self.adjacency.indptr)
        starts = np.repeat(np.arange(len(self.points)), neighbour_counts)
        ends = self.adjacency.indices
        return np.c_[starts, ends].compress(starts <= ends, axis=0)

    def edge_keys(self, edges: Ints) -> Ints:
        """Return one number for each of the (e, 2) `edges` that identifies it, whatever its direction.

        The key is the lower index times the number of points, plus the higher index.
        """
        lower = np.minimum(*edges.T).astype(np.int64)
        higher = np.maximum(*edges.T)
        return lower * len(self.points) + higher

    @cached_property
    def pieces(self) -> Ints:
        """The (n,) connected component of each point, numbered from 0."""
        # In this graph the faces are nodes too, after the points. It is much quicker to make than `adjacency`.
        point_count = len(self.points)
        row_starts = np.r_[np.zeros(point_count, int), np.arange(0, self.faces.size + 1, 3)]
        node_count = point_count + len(self.faces)
        links = (np.ones(self.faces.size), self.faces.ravel(), row_starts)
        _, components = connected_components(sparse.csr_array(links, shape=(node_count, node_count)), directed=False)
        return components[:point_count]

    @property
    def is_closed(self) -> bool:
        """Whether every edge belongs to exactly two faces."""
        return len(self.faces) > 0 and bool((self.adjacency.data == 2).all())

    @property
    def handles(self) -> int:
        """The genus of a closed mesh, summed over its connected components."""
        # A component of genus g has the Euler characteristic 2 − 2g.
        edge_count = 3 * len(self.faces) // 2  # Each edge belongs to two faces.
        euler_characteristic = len(self.points) - edge_count + len(self.faces)
        component_count = int(self.pieces.max()) + 1
        return component_count - euler_characteristic // 2

    @property
    def is_sphere(self) -> bool:
        """Whether the mesh is one closed connected component of genus 0."""
        # A closed mesh has e = 3t / 2, so Euler's formula n − e + t = 2 becomes t = 2n − 4.
        return self.is_closed and self.pieces.max() == 0 and len(self.faces) == 2 * len(self.points) - 4


def join_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """Return one mesh that holds the points and faces of all the meshes, in their order."""
    point_counts = [len(mesh.points) for mesh in meshes]
    first_indices = np.cumsum([0, *point_counts[:-1]])
    faces = [mesh.faces + first_index for mesh, first_index in zip(meshes, first_indices, strict=True)]
    return Mesh(np.concatenate([mesh.points for mesh in meshes]), np.concatenate(faces))


def neighbour_graph(points: Floats, faces: Ints | None = None) -> sparse.csr_array:
    """Return a connected graph on the (n, d) points, as a symmetric (n, n) matrix of edge lengths.

    The edges are those of `faces`. Without faces, each point is linked to its nearest points.
    """
    if faces is not None:
        starts, ends = Mesh(points, faces).edges.T
    else:
        dimensions = min(points.shape[1], 3)
        count = min(len(points), 1 + NEIGHBOURS_PER_DIMENSION * dimensions)  # the nearest point is the point itself
        _, nearest = KDTree(points).query(points, range(1, count + 1))
        starts = np.repeat(np.arange(len(points)), count)
        ends = nearest.ravel()
    return connect_components(_edge_length_graph(points, starts, ends), points)


def connect_components(graph: sparse.csr_array, points: Floats) -> sparse.csr_array:
    """Return the symmetric (n, n) `graph` on the (n, d) points, with short edges added until it is connected."""
    while True:
        component_count, components = connected_components(graph, connection="strong")
        if component_count == 1:
            return graph
        # Each odd-numbered component gets its shortest edge to an even-numbered one, which halves their number.
        odd_points = np.flatnonzero(components % 2 == 1)
        even_points = np.flatnonzero(components % 2 == 0)
        distances, nearest = KDTree(points[even_points]).query(points[odd_points])
        by_distance = np.argsort(distances)
        _, first_of_component = np.unique(components[odd_points[by_distance]], return_index=True)
        shortest = by_distance[first_of_component]
        graph = graph + _edge_length_graph(points, odd_points[shortest], even_points[nearest[shortest]])


def _edge_length_graph(points: Floats, starts: Ints, ends: Ints) -> sparse.csr_array:
    """Return the symmetric (n, n) matrix with the lengths of the edges from `starts` to `ends`."""
    edge_lengths = lengths(points[starts] - points[ends]) + TINY  # a length of zero would mean that there is no edge
    directed = sparse.csr_array((edge_lengths, (starts, ends)), shape=(len(points), len(points)))
    return directed.maximum(directed.T)
