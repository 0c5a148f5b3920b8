"""Randomly placed parts of equal size, on any mesh or point set."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.transform import Rotation

from shapemc.arrays import Floats, Ints, Seed
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh, connect_components, neighbour_graph
from shapemc.geometry.sphere_map import sphere_map

# Leopardi's partition of the sphere into cells of equal area and small diameter (ETNA 25, 2006).


def zone_sizes(count: int) -> Ints:
    """How many of `count` cells lie in each zone, from the north cap through the collars to the south cap."""
    if count <= 2:
        return np.ones(count, dtype=int)
    cap = np.arccos(1 - 2 / count)
    collars = max(1, round((np.pi - 2 * cap) / np.sqrt(4 * np.pi / count)))  # as tall as a square cell
    ideal = count * np.sin(np.linspace(cap, np.pi - cap, collars + 1) / 2) ** 2  # cells north of each border
    return np.diff(np.floor(ideal + 0.5 + 1e-9).astype(int), prepend=0, append=count)  # a half rounds up


def cells(directions: Floats, count: int) -> Ints:
    """The cell, from 0 to `count` - 1, of each of the (n, 3) unit vectors.

    Example:
        >>> cells(np.array([[0.0, 0.0, 1.0], [0.0, 0.0, -1.0]]), 10)
        array([0, 9])
    """
    sizes = zone_sizes(count)
    firsts = np.cumsum(sizes) - sizes
    x, y, z = directions.T
    zone = np.searchsorted(firsts[1:], count * (1 - z) / 2, side="right")  # area is uniform in z
    longitude = np.arctan2(y, x) / (2 * np.pi)
    return firsts[zone] + np.floor(longitude * sizes[zone]).astype(int) % sizes[zone]


def turned_cells(directions: Floats, count: int, seed: Seed = 0) -> Ints:
    """As `cells`, with the partition turned uniformly at random."""
    turn = Rotation.from_quat(np.random.default_rng(seed).standard_normal(4))
    return cells(directions @ turn.as_matrix(), count)


# Randomly placed parts of equal size, on any mesh or point set.


class Partitioner:
    """Draws partitions of one shape: Leopardi's cells on a genus-0 mesh, and balanced regions on anything else."""

    def __init__(self, points: Floats, faces: Ints | None = None) -> None:
        self.points = points
        self.sizes: Floats = np.ones(len(points))
        self.sphere: Floats | None = None
        if faces is not None and points.shape[1] == 3:
            mesh = Mesh(points, faces)
            self.sizes = mesh.point_areas + 1e-6 * (mesh.area or 1) / len(points)
            with suppress(InputError):
                self.sphere = sphere_map(mesh)
        self.graph = neighbour_graph(points, faces) if self.sphere is None else None

    def draw(self, count: int, seed: Seed) -> Ints:
        """(n,) part numbers from 0 to `count` - 1."""
        rng = np.random.default_rng(seed)
        if self.sphere is not None:
            return turned_cells(self.sphere, count, rng)
        parts = np.empty(len(self.points), dtype=np.intp)
        for part, members in enumerate(self._regions(np.arange(len(parts)), self.graph, count, rng)):
            parts[members] = part
        return parts

    def _regions(self, members: Ints, graph: sparse.csr_array, count: int, rng: np.random.Generator) -> Iterator[Ints]:
        """Cut `members`, whose graph is given, across their length, and go on with both sides."""
        if count == 1 or len(members) <= 1:
            yield members
            return
        graph = connect_components(graph, self.points[members])
        # Two far poles; the jitter varies them from draw to draw.
        jitter = rng.uniform(0.7, 1, (2, len(members)))
        from_first = dijkstra(graph, indices=np.argmax(dijkstra(graph, indices=rng.integers(len(members))) * jitter[0]))
        from_second = dijkstra(graph, indices=np.argmax(from_first * jitter[1]))
        # Along a shortest path to a pole the difference moves towards that pole's side, so each side hangs together.
        order = np.argsort(from_first - (1 - 1e-6) * from_second, kind="stable")
        share = int(rng.integers(-(-count // 3), 2 * count // 3 + 1))
        sizes = self.sizes[members[order]]
        cut = np.searchsorted(np.cumsum(sizes) - sizes / 2, sizes.sum() * share / count)
        cut = np.clip(cut, min(share, len(members) - 1), max(1, len(members) - (count - share)))
        for side, side_count in ((np.sort(order[:cut]), share), (np.sort(order[cut:]), count - share)):
            yield from self._regions(members[side], graph[side][:, side], side_count, rng)


def partition(shape: Mesh | Floats, count: int = 10, *, seed: Seed = 0) -> Ints:
    """(n,) the part, from 0 to `count` - 1, of each point of a mesh or of an (n, d) array of points.

    On a mesh the parts have about equal areas, and otherwise equal numbers of points. `seed` places them.

    Example:
        >>> parts = partition(lung, 10, seed=0)
    """
    points, faces = (shape.points, shape.faces) if isinstance(shape, Mesh) else (np.asarray(shape, dtype=float), None)
    if points.ndim != 2 or not np.isfinite(points).all():
        raise InputError(f"Points must be an (n, d) array of finite numbers; got one of shape {points.shape}.")
    if not isinstance(count, int | np.integer) or not 1 <= count <= len(points):
        raise InputError(f"Cannot make {count} parts of {len(points)} points. Ask for 1 to {len(points)}.")
    parts = Partitioner(points, faces if faces is not None and len(faces) else None).draw(count, seed)
    if len(np.unique(parts)) < count:  # the mesh is so coarse that a cell holds no point
        return Partitioner(points).draw(count, seed)
    return parts
