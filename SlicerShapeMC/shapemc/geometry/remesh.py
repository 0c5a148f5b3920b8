"""Isotropic remeshing of a closed surface to an exact number of points. No step changes the topology.

1. Subdivide the surface until it has several times the requested number of points.
2. Collapse short edges, in three stages, until the requested number is left. After each stage, relax the mesh: flip
   edges toward a Delaunay triangulation, slide the points along the surface to even out the faces, and project them
   back onto the surface.
3. Preserve sharp ridges, such as the lower rim of a lung: move the nearby points onto them, and flip the edges that
   cross them.

Each operation is applied to many edges at once, which are chosen so that they share no point.
"""

from collections.abc import Callable

import numpy as np

from shapemc.arrays import TINY, Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.closest_points import barycentric_points, closest_barycentric_weights, kd_tree
from shapemc.geometry.mesh import Mesh

# All the settings below were set by trial during development.

MAX_RELAXED_POINTS = 10_000  # a finer mesh is made by subdividing a coarser one, which is far quicker
MIN_OVERSAMPLING = 3  # the surface is subdivided to at least this many times the requested points
INTERMEDIATE_STAGES = (2, 1.2)  # numbers of points, as multiples of the requested number
INTERMEDIATE_RELAXATION_ROUNDS = 2
FINAL_RELAXATION_ROUNDS = 10
RELAXATION_STEP = 0.6  # the fraction of the way that a point moves in one round; a whole step would oscillate
MIN_FLIP_GAIN = 1e-6  # smaller gains are rounding errors
SELECTION_ROUNDS = 4  # of choosing edges that share no point

# Nearest-neighbour searches compare normals as well as positions, so that a point is never matched with the opposite
# side of a thin part. A unit normal counts as this many point spacings.
PROJECTION_NORMAL_WEIGHT = 0.5
RIDGE_NORMAL_WEIGHT = 0.3
SEARCH_TOLERANCE = 0.5  # a search may return a neighbour that is this fraction farther away than the nearest

RIDGE_REGULARIZATION = 0.05  # squared point spacings; keeps a point in place where the surface is flat
RIDGE_FLIP_ROUNDS = 3
MIN_RIDGE_GAIN = 0.05  # point spacings by which a flip must bring an edge nearer to the surface
MIN_RIDGE_FLIP_COSINE = -0.6  # a flip must not make an angle above about 127° opposite the new edge


def remesh(surface: Mesh, count: int) -> Mesh:
    """Return a mesh of the closed `surface` with exactly `count` evenly spaced points."""
    if count > MAX_RELAXED_POINTS:
        return subdivide_to(remesh(surface, count_before_subdivision(surface, count)), count)

    while len(surface.points) < MIN_OVERSAMPLING * count:
        surface = _subdivide(surface)
    projector = _SurfaceProjector(surface, spacing=np.sqrt(surface.area / count))

    mesh = surface
    for multiple in INTERMEDIATE_STAGES:
        mesh = _relax(_decimate(mesh, int(multiple * count)), projector, INTERMEDIATE_RELAXATION_ROUNDS)
    mesh = _relax(_decimate(mesh, count), projector, FINAL_RELAXATION_ROUNDS)

    # A point beside a sharp ridge, or an edge across it, would leave a notch in the ridge.
    mesh = mesh.with_points(projector.project(_points_on_ridges(mesh, surface), mesh.point_normals))
    for _ in range(RIDGE_FLIP_ROUNDS):
        mesh = _flip_edges(mesh, projector.ridge_gains)
    return mesh


def count_before_subdivision(surface: Mesh, count: int) -> int:
    """Return the number of points of the mesh from which `subdivide_to` makes `count` points, for a closed surface.

    It is at most `MAX_RELAXED_POINTS`. A count that is no larger than that is returned as it is.
    """
    while count > MAX_RELAXED_POINTS:
        count = _count_before_one_subdivision(surface, count)
    return count


def subdivide_to(mesh: Mesh, count: int) -> Mesh:
    """Return exactly the same closed surface with `count` points. See `count_before_subdivision` for the mesh's size.

    Each subdivision can leave up to three points missing. They are added at the centres of the largest faces.
    """
    if count <= len(mesh.points):
        return mesh
    mesh = _subdivide(subdivide_to(mesh, _count_before_one_subdivision(mesh, count)))
    largest = np.argsort(-mesh.face_areas)[: count - len(mesh.points)]
    a, b, c = mesh.faces[largest].T
    centres = np.arange(len(mesh.points), count)
    faces = np.r_[
        np.delete(mesh.faces, largest, axis=0), np.c_[a, b, centres], np.c_[b, c, centres], np.c_[c, a, centres]
    ]
    return Mesh(np.r_[mesh.points, mesh.face_centres[largest]], faces)


def _count_before_one_subdivision(surface: Mesh, count: int) -> int:
    """Subdivision turns n points into 4n − 3χ, where χ = n − t / 2 is the Euler characteristic of a closed surface."""
    euler_characteristic = len(surface.points) - len(surface.faces) // 2
    return (count + 3 * euler_characteristic) // 4


class _SurfaceProjector:
    """Projects the points of the new mesh, which are `spacing` mm apart, onto the original surface."""

    def __init__(self, surface: Mesh, spacing: float) -> None:
        self.surface = surface
        self.normal_weight = PROJECTION_NORMAL_WEIGHT * spacing
        face_normals = unit_vectors(surface.face_vectors)
        self.tree = kd_tree(np.c_[surface.face_centres, self.normal_weight * face_normals])

    def project(self, points: Floats, normals: Floats) -> Floats:
        """Return the (n, 3) points, each moved onto a nearby face whose normal is similar to its own."""
        _, faces = self.tree.query(np.c_[points, self.normal_weight * normals], eps=SEARCH_TOLERANCE)
        corners = self.surface.corners[faces]
        return barycentric_points(closest_barycentric_weights(points, corners), corners)

    def ridge_gains(self, mesh: Mesh, quads: Ints) -> Floats:
        """Return how much nearer to the surface, in mm, each edge would be after a flip. See `_flip_edges`."""
        a, b, c, d = mesh.points[quads.T]
        normals = unit_vectors(mesh.point_normals[quads].sum(axis=1))
        midpoints = (a + b) / 2
        is_well_shaped = np.minimum(_cosines(c, a, d), _cosines(c, b, d)) > MIN_RIDGE_FLIP_COSINE
        gains = np.zeros(len(quads))
        distances = self._distances(midpoints[is_well_shaped], normals[is_well_shaped])
        gains[is_well_shaped] = distances - MIN_RIDGE_GAIN * mesh.spacing

        # Most edges lie so near to the surface that no flip can gain enough. Only the others are measured again.
        may_gain = gains > 0
        flipped_midpoints = (c + d) / 2
        gains[may_gain] -= self._distances(flipped_midpoints[may_gain], normals[may_gain])
        return gains

    def _distances(self, points: Floats, normals: Floats) -> Floats:
        return lengths(self.project(points, normals) - points)


def _subdivide(mesh: Mesh) -> Mesh:
    """Return the mesh with each face split into four at the midpoints of its edges."""
    point_count = len(mesh.points)
    keys, edge_numbers = np.unique(mesh.edge_keys(mesh.half_edges), return_inverse=True)
    edge_ends = np.stack(np.divmod(keys, point_count))
    midpoints = mesh.points[edge_ends].mean(axis=0)
    a, b, c = mesh.faces.T
    ab, bc, ca = edge_numbers.reshape(-1, 3).T + point_count
    quarters = np.array([[a, ab, ca], [b, bc, ab], [c, ca, bc], [ab, bc, ca]])  # (4 quarters, 3 corners, t)
    return Mesh(np.r_[mesh.points, midpoints], quarters.transpose(2, 0, 1).reshape(-1, 3))


def _decimate(mesh: Mesh, count: int) -> Mesh:
    """Return the mesh reduced to `count` points by edge collapses."""
    while len(mesh.points) > count:
        mesh = _collapse_short_edges(mesh, max_collapses=len(mesh.points) - count)
    return mesh


def _collapse_short_edges(mesh: Mesh, max_collapses: int) -> Mesh:
    """Return the mesh with up to `max_collapses` short edges collapsed to their midpoints."""
    candidates = _collapsible_edges(mesh)
    edges = candidates[_select_disjoint(candidates, len(mesh.points))][:max_collapses]
    while True:
        collapsed = _collapse_edges(mesh, edges)
        # Two neighbouring collapses can leave an edge with more than two faces. Then the later of them is left out.
        # A merged point has the index of its edge, so the ends of such an edge tell which collapses these are.
        non_manifold_edges = np.stack((collapsed.adjacency > 2).nonzero())
        if not non_manifold_edges.size:
            return collapsed
        edges = np.delete(edges, non_manifold_edges.max(axis=0), axis=0)


def _collapsible_edges(mesh: Mesh) -> Ints:
    """Return (e, 2) edges that can collapse without changing the topology, the shortest first.

    They are taken from the shortest third of all edges, unless none of those can collapse.
    """
    edges = mesh.edges
    edge_lengths = lengths(mesh.points.take(edges[:, 0], axis=0) - mesh.points.take(edges[:, 1], axis=0))
    by_length = edges[np.argsort(edge_lengths)]
    for candidates in (by_length[: len(edges) // 3], by_length):
        # The link condition: the only common neighbours of the two ends must be the two points opposite the edge.
        common_neighbours = mesh.adjacency[candidates[:, 0]].multiply(mesh.adjacency[candidates[:, 1]])
        is_collapsible = np.diff(common_neighbours.indptr) == 2
        if is_collapsible.any():
            return candidates[is_collapsible]
    raise InputError(f"A surface with {mesh.handles} handles needs more than {len(mesh.points)} points.")


def _collapse_edges(mesh: Mesh, edges: Ints) -> Mesh:
    """Return the mesh with the ends of each of the (e, 2) edges merged. The merged points come first, in order."""
    is_unchanged = np.ones(len(mesh.points), bool)
    is_unchanged[edges] = False
    new_indices = np.cumsum(is_unchanged) + (len(edges) - 1)
    new_indices[edges] = np.arange(len(edges))[:, None]
    points = np.r_[mesh.points[edges].mean(axis=1), mesh.points[is_unchanged]]
    corners = new_indices[mesh.faces.T]
    a, b, c = corners
    has_three_corners = (a != b) & (b != c) & (c != a)
    return Mesh(points, corners.T[has_three_corners])


def _relax(mesh: Mesh, projector: _SurfaceProjector, rounds: int) -> Mesh:
    """Return the mesh with its faces made more equal in size and more nearly equilateral."""
    for _ in range(rounds):
        mesh = _flip_edges(mesh, _delaunay_gains)
        mesh = mesh.with_points(projector.project(_tangentially_smoothed_points(mesh), mesh.point_normals))
    return mesh


def _flip_edges(mesh: Mesh, gain_function: Callable[[Mesh, Ints], Floats]) -> Mesh:
    """Return the mesh with those edges flipped for which `gain_function` is positive, the largest gains first.

    The two faces of an edge form a quadrilateral, and a flip replaces the edge by the other diagonal. The function is
    given the (e, 4) points (a, b, c, d) of these quadrilaterals, in which a–b is the edge and c–d the other diagonal.
    """
    keys = mesh.edge_keys(mesh.half_edges)
    pairs = np.argsort(keys).reshape(-1, 2).T
    half_edge = np.minimum(*pairs)
    twin = np.maximum(*pairs)
    opposite_corners = mesh.faces[:, [2, 0, 1]].ravel()  # for each half-edge
    quads = np.c_[mesh.half_edges[half_edge], opposite_corners[half_edge], opposite_corners[twin]]
    gains = gain_function(mesh, quads)

    candidates = np.flatnonzero(gains > MIN_FLIP_GAIN)
    sorted_keys = keys[half_edge]
    diagonal_keys = mesh.edge_keys(quads[candidates, 2:])
    diagonal_exists = sorted_keys.take(np.searchsorted(sorted_keys, diagonal_keys), mode="clip") == diagonal_keys
    candidates = candidates[~diagonal_exists]
    candidates = candidates[np.argsort(-gains[candidates])]
    flips = candidates[_select_disjoint(quads[candidates], len(mesh.points))]

    a, b, c, d = quads[flips].T
    faces = mesh.faces.copy()
    faces[half_edge[flips] // 3] = np.c_[a, d, c]
    faces[twin[flips] // 3] = np.c_[b, c, d]
    return Mesh(mesh.points, faces)


def _delaunay_gains(mesh: Mesh, quads: Ints) -> Floats:
    """Return gains that are positive where the two angles opposite an edge add up to more than 180°."""
    a, b, c, d = mesh.points.take(quads.T, axis=0)
    return -_cosines(a, c, b) - _cosines(a, d, b)


def _cosines(first: Floats, apex: Floats, second: Floats) -> Floats:
    """Return the cosines of the angles at `apex` between the directions to `first` and to `second`."""
    return dot_products(unit_vectors(first - apex), unit_vectors(second - apex))


def _tangentially_smoothed_points(mesh: Mesh) -> Floats:
    """Return the (n, 3) points, each moved within its tangent plane toward the centre of the faces around it."""
    weights = mesh.face_areas**2 + TINY  # large faces attract more strongly, and so they shrink
    centres = mesh.sum_at_points(weights[:, None] * mesh.face_centres) / mesh.sum_at_points(weights)[:, None]
    shifts = centres - mesh.points
    normal_shifts = dot_products(shifts, mesh.point_normals)[:, None] * mesh.point_normals
    return mesh.points + RELAXATION_STEP * (shifts - normal_shifts)


def _points_on_ridges(mesh: Mesh, surface: Mesh) -> Floats:
    """Return the (n, 3) points of `mesh`, with those that are near a sharp ridge of `surface` moved onto it.

    Each face of the surface is assigned to the nearest point. That point then minimizes its quadric error, which is
    the area-weighted sum of its squared distances to the planes of those faces. At a ridge, these planes meet.
    """
    face_normals = unit_vectors(surface.face_vectors)
    normal_weight = RIDGE_NORMAL_WEIGHT * mesh.spacing
    tree = kd_tree(np.c_[mesh.points, normal_weight * mesh.point_normals])
    _, nearest_points = tree.query(np.c_[surface.face_centres, normal_weight * face_normals], eps=SEARCH_TOLERANCE)

    # The normal equations for the shift s of a point are (Σ area · n nᵀ) s = Σ area · n · (distance to the plane).
    plane_distances = dot_products(surface.face_centres - mesh.points[nearest_points], face_normals)
    quadrics = np.zeros((len(mesh.points), 3, 3))
    np.add.at(quadrics, nearest_points, surface.face_vectors[:, :, None] * face_normals[:, None])
    right_sides = np.zeros((len(mesh.points), 3))
    np.add.at(right_sides, nearest_points, surface.face_vectors * plane_distances[:, None])
    regularization = RIDGE_REGULARIZATION * mesh.spacing**2 * np.eye(3)
    shifts = np.linalg.solve(quadrics + regularization, right_sides[..., None])[..., 0]
    return mesh.points + shifts


def _select_disjoint(groups: Ints, point_count: int) -> Bools:
    """Return an (m,) mask that selects, among (m, g) groups of point indices, groups that share no point.

    Earlier groups have priority. In each round, a group is selected if it is the earliest candidate at all its points.
    """
    selected = np.zeros(len(groups), bool)
    point_is_used = np.zeros(point_count, bool)
    candidates = np.arange(len(groups))
    for _ in range(SELECTION_ROUNDS):
        earliest_at_point = np.full(point_count, len(groups))
        np.minimum.at(earliest_at_point, groups[candidates].ravel(), np.repeat(candidates, groups.shape[1]))
        is_earliest = (earliest_at_point[groups[candidates].T] == candidates).all(axis=0)
        selected[candidates[is_earliest]] = True
        point_is_used[groups[selected]] = True
        is_blocked = point_is_used[groups[candidates].T].any(axis=0)
        candidates = candidates[~is_blocked]
    return selected
