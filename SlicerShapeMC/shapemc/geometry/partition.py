"""Random partitions of a shape into parts of equal size.

A closed mesh of genus 0 is partitioned as in section 2.3 of the patch-based paper (see docs/methods/README.md):

1. Map the mesh onto the unit sphere, nearly preserving area (`sphere_map`).
2. Divide the sphere into cells of equal area and small diameter (Leopardi, ETNA 25, 2006), rotated at random.

Any other mesh or point set is partitioned by recursive bisection of its neighbour graph. Each bisection sorts the
points by the difference of their geodesic distances to two points that are far apart, and cuts that order.
"""

import math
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

# All the settings below were set by trial during development.
POINT_AREA_FLOOR = 1e-6  # of the mean area per point; added to each, so that no point has zero weight
MIN_POLE_JITTER = 0.7  # distances are multiplied by random factors from this to 1, so that the poles vary
TIE_BREAK = 1e-6  # the relative difference between the weights of the distances to the two poles
ROUNDING_TOLERANCE = 1e-9  # cells; makes an exact half round up, in spite of floating-point error


def partition(shape: Mesh | Floats, count: int = 10, *, seed: Seed = 0) -> Ints:
    """Return the (n,) part, from 0 to `count` - 1, of each point of a mesh or of an (n, d) array of points.

    On a mesh the parts have about equal areas, and in a point set they have equal numbers of points. No part is empty.
    `seed` decides where the parts lie.
    """
    points = shape.points if isinstance(shape, Mesh) else np.asarray(shape, dtype=float)
    faces = shape.faces if isinstance(shape, Mesh) and len(shape.faces) else None
    if points.ndim != 2 or not np.isfinite(points).all():
        raise InputError(f"Points must be an (n, d) array of finite numbers. These have the shape {points.shape}.")
    if not isinstance(count, int | np.integer) or not 1 <= count <= len(points):
        raise InputError(f"Cannot make {count} parts of {len(points)} points. Ask for 1 to {len(points)}.")
    parts = Partitioner(points, faces).draw(count, seed)
    if len(np.unique(parts)) < count:  # the mesh is so coarse that a cell of the sphere contains no point
        return Partitioner(points).draw(count, seed)
    return parts


class Partitioner:
    """Draws many random partitions of one shape, whose sphere map or neighbour graph is computed only once.

    Attributes:
        points: The (n, d) points of the shape.
        weights: The (n,) size of each point: its area on a 3D mesh, and otherwise 1.
        sphere: The (n, 3) map onto the unit sphere, or None if the shape has none.
        graph: The (n, n) neighbour graph, or None if the sphere map is used.
    """

    def __init__(self, points: Floats, faces: Ints | None = None) -> None:
        self.points = points
        self.weights: Floats = np.ones(len(points))
        self.sphere: Floats | None = None
        if faces is not None and points.shape[1] == 3:
            mesh = Mesh(points, faces)
            self.weights = mesh.point_areas + POINT_AREA_FLOOR * (mesh.area or 1) / len(points)
            with suppress(InputError):  # raised if the mesh is not a topological sphere
                self.sphere = sphere_map(mesh)
        self.graph = neighbour_graph(points, faces) if self.sphere is None else None

    def draw(self, count: int, seed: Seed) -> Ints:
        """Return the (n,) part of each point, from 0 to `count` - 1."""
        rng = np.random.default_rng(seed)
        if self.sphere is not None:
            return randomly_rotated_cells(self.sphere, count, rng)
        parts = np.empty(len(self.points), dtype=np.intp)
        all_points = np.arange(len(self.points))
        for part, members in enumerate(self._bisect(all_points, self.graph, count, rng)):
            parts[members] = part
        return parts

    def _bisect(self, members: Ints, graph: sparse.csr_array, count: int, rng: np.random.Generator) -> Iterator[Ints]:
        """Yield the point indices of `count` parts of the (m,) points `members`, whose (m, m) graph is given."""
        if count == 1 or len(members) <= 1:
            yield members
            return
        graph = connect_components(graph, self.points[members])
        order = _order_between_poles(graph, rng)

        # The first side gets between one third and two thirds of the parts, and the same fraction of the weight.
        first_count = int(rng.integers(math.ceil(count / 3), 2 * count // 3 + 1))
        second_count = count - first_count
        weights = self.weights[members[order]]
        cut = np.searchsorted(np.cumsum(weights) - weights / 2, weights.sum() * first_count / count)

        # Each side needs at least one point for each of its parts.
        min_cut = min(first_count, len(members) - 1)
        max_cut = max(1, len(members) - second_count)
        cut = np.clip(cut, min_cut, max_cut)

        first_side = np.sort(order[:cut])
        second_side = np.sort(order[cut:])
        yield from self._bisect(members[first_side], graph[first_side][:, first_side], first_count, rng)
        yield from self._bisect(members[second_side], graph[second_side][:, second_side], second_count, rng)


def _order_between_poles(graph: sparse.csr_array, rng: np.random.Generator) -> Ints:
    """Return the points of a connected graph in order from one pole to another. The poles are random and far apart.

    Wherever this order is cut, both sides are connected. The reason is that along a shortest path to a pole, the
    difference of the two distances changes only in favour of that pole.
    """
    point_count = graph.shape[0]
    jitter = rng.uniform(MIN_POLE_JITTER, 1, (2, point_count))
    from_random_point = dijkstra(graph, indices=rng.integers(point_count))
    from_first_pole = dijkstra(graph, indices=np.argmax(from_random_point * jitter[0]))
    from_second_pole = dijkstra(graph, indices=np.argmax(from_first_pole * jitter[1]))
    return np.argsort(from_first_pole - (1 - TIE_BREAK) * from_second_pole, kind="stable")


def randomly_rotated_cells(directions: Floats, count: int, seed: Seed = 0) -> Ints:
    """Return the cells of `equal_area_cells` after a uniformly random rotation of the sphere."""
    rotation = Rotation.from_quat(np.random.default_rng(seed).standard_normal(4))
    return equal_area_cells(directions @ rotation.as_matrix(), count)


def equal_area_cells(directions: Floats, count: int) -> Ints:
    """Return the (n,) cell, from 0 to `count` - 1, of each of the (n, 3) unit vectors in Leopardi's partition.

    The sphere is cut into zones of latitude, and each zone is cut into cells of equal longitude.
    """
    cells_per_zone = zone_sizes(count)
    first_cells = np.cumsum(cells_per_zone) - cells_per_zone
    x, y, z = directions.T
    area_to_the_north = count * (1 - z) / 2  # in cells; the area of a spherical cap is proportional to its height
    zone = np.searchsorted(first_cells[1:], area_to_the_north, side="right")
    longitude = np.arctan2(y, x) / (2 * np.pi)  # in revolutions
    cell_in_zone = np.floor(longitude * cells_per_zone[zone]).astype(int) % cells_per_zone[zone]
    return first_cells[zone] + cell_in_zone


def zone_sizes(count: int) -> Ints:
    """Return how many of the `count` cells lie in each zone: the north cap, the collars, and the south cap."""
    if count <= 2:
        return np.ones(count, dtype=int)
    cap_angle = np.arccos(1 - 2 / count)  # each polar cap is one cell
    ideal_collar_angle = np.sqrt(4 * np.pi / count)  # the side of a square with the area of one cell
    collar_count = max(1, round((np.pi - 2 * cap_angle) / ideal_collar_angle))
    border_angles = np.linspace(cap_angle, np.pi - cap_angle, collar_count + 1)
    ideal_cells_to_the_north = count * np.sin(border_angles / 2) ** 2
    cells_to_the_north = np.floor(ideal_cells_to_the_north + 0.5 + ROUNDING_TOLERANCE).astype(int)
    return np.diff(cells_to_the_north, prepend=0, append=count)
