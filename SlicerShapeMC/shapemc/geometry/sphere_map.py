"""Spherical parameterization: a one-to-one map of a genus-0 mesh onto the unit sphere that nearly preserves area.

The map minimizes the unconstrained spherical energy of Friedel, Schröder and Desbrun (2007), from coarse to fine:

1. Simplify the mesh, in levels of edge collapses, until only a tetrahedron is left.
2. Map that tetrahedron onto a regular tetrahedron on the sphere.
3. Undo the collapses of one level. Each removed point is put back at a position where it flips no face.
4. Lower the energy by L-BFGS steps, which are shortened wherever they would flip a face.
5. Repeat steps 3 and 4 until the mesh is complete again.

No step ever flips a face, so the final map is one-to-one.

In step 4, vectors are stored by component, with the shape (3, ...), so that the arithmetic runs along contiguous rows.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, cross_by_component, dot_products, lengths, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import orient_faces

# All the numerical settings below were set by trial during development.

# The target area of a face is mixed with the areas near it, so that a degenerate face gets some room on the sphere.
OWN_AREA_WEIGHT = 0.9
NEARBY_AREA_WEIGHT = 0.1
MEAN_AREA_WEIGHT = 1e-4

# Simplification
FLAT_EDGE_BEND = 0.05  # added to the squared difference of the normals, so that flat edges are ordered by length
COLLAPSE_COST_FLOOR = 1e-9  # of the mean cost; added so that edges of zero length do not tie
MAX_COST_JITTER = 1.2  # costs are multiplied by random factors from 1 to this, which breaks ties
MAX_RELATIVE_COST = 2  # times the median cost; a point that costs more is left for a later level
INDEPENDENT_SET_ROUNDS = 4
INHERITED_AREA_WEIGHT = 0.2  # of a face's earlier target area, when the area of a removed point is shared out

# Putting points back
MIN_INSERTION_HALVINGS = 3
MAX_INSERTION_HALVINGS = 60

# The energy
ANGLE_WEIGHT = 0.01  # of the Dirichlet energy, relative to the area term
BARRIER_WEIGHT = 0.1  # of the term that prevents flips, relative to the area term
SLIVER_REGULARIZATION = 0.1  # of a face's mean squared side; added to each, as a sliver's angles are not worth keeping
SQUARED_SIDE_FLOOR = 1e-9  # of the mean squared side of all faces; added for faces that are a single point
MIN_SQUARED_CENTRE_DISTANCE = 1e-12  # in squared radii of the sphere

# Its minimization
STEPS_PER_LEVEL = 30
LBFGS_MEMORY = 6  # steps
MAX_LINE_SEARCH_TRIALS = 8
STEP_REDUCTION = 3  # a step that is too long is divided by this
MIN_DETERMINANT_RATIO = 0.2  # in one step, the determinant of a face may shrink to this fraction of its value
MAX_STEP_REDUCTIONS = 30  # for faces that would shrink more

NEXT_CORNER = [1, 2, 0]
PREVIOUS_CORNER = [2, 0, 1]
TETRAHEDRON_CORNERS = np.array([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])

NOT_A_SPHERE_MESSAGE = (
    "Only a closed surface in one piece, without handles, can be mapped onto a sphere. "
    "Close this mesh's holes and keep one piece; `partition` takes any mesh as it is."
)


@dataclass(frozen=True, eq=False)
class CoarseMesh:
    """One level of the simplified mesh.

    Attributes:
        mesh: The mesh at this level. Its points are a subset of the original points.
        target_areas: The (t,) area of the original surface, in mm², that each face represents.
    """

    mesh: Mesh
    target_areas: Floats


def sphere_map(mesh: Mesh) -> Floats:
    """Return the (n, 3) positions of the mesh's points on the unit sphere.

    The faces cover the sphere exactly once, and each has about the same fraction of the area as on the mesh. They run
    anticlockwise on the sphere, whichever way they run on the mesh. If the mesh has faces of both orientations, this
    holds for those that are oriented like its first face.
    """
    mesh = _checked_mesh(mesh)

    level = CoarseMesh(mesh, _target_areas(mesh))
    history = []
    while len(level.mesh.points) > len(TETRAHEDRON_CORNERS):
        merge_targets = _choose_collapses(level.mesh)
        history.append((level, merge_targets))
        level = _collapse(level, merge_targets)

    points = unit_vectors(TETRAHEDRON_CORNERS)
    points *= np.sign(np.linalg.det(points[level.mesh.faces[0]]))  # makes the faces run anticlockwise

    for level, merge_targets in reversed(history):
        points = _reinsert_points(points, level.mesh, merge_targets)
        energy = SphereEnergy(level.mesh, level.target_areas)
        points = _minimize(energy, np.ascontiguousarray(points.T)).T
    return np.ascontiguousarray(points)


def _checked_mesh(mesh: Mesh) -> Mesh:
    """Return the mesh with consistently oriented faces. Raise `InputError` if it is not a topological sphere."""
    if not mesh.is_sphere or len(mesh.points) < len(TETRAHEDRON_CORNERS):
        raise InputError(NOT_A_SPHERE_MESSAGE)
    if not 0 < mesh.area < np.inf:
        raise InputError(f"The mesh's area is {mesh.area}. Its points must be finite and not all in one line.")
    mesh, sheet_count = orient_faces(Mesh(mesh.points.astype(float), mesh.faces.astype(np.intp)))
    if sheet_count != 1:  # several sheets that touch at single points can have the Euler characteristic of a sphere
        raise InputError(NOT_A_SPHERE_MESSAGE)
    return mesh


def _target_areas(mesh: Mesh) -> Floats:
    """Return the (t,) areas in mm² to which the areas of the faces on the sphere should be proportional."""
    mean_face_area_at_points = mesh.point_areas / np.bincount(mesh.faces.ravel()) * 3
    nearby = mean_face_area_at_points[mesh.faces].mean(axis=1)
    return OWN_AREA_WEIGHT * mesh.face_areas + NEARBY_AREA_WEIGHT * nearby + MEAN_AREA_WEIGHT * nearby.mean()


# Step 1: simplification


def _choose_collapses(mesh: Mesh) -> Ints:
    """Return the (n,) merge targets of one level: the neighbour that each point merges into, or the point itself.

    No two removed points share an edge, and the mesh that remains is again a triangulated sphere.
    """
    point_count = len(mesh.points)
    starts, ends = mesh.half_edges.T
    merge_targets, costs = _cheapest_collapses(mesh)
    costs[costs > MAX_RELATIVE_COST * np.median(costs)] = np.inf
    is_removed = _independent_set(costs, starts, ends)

    # A collapse connects the merge target to the other neighbours of the removed point. Two collapses must not create
    # the same new edge, so only the one that removes the point with the lower index takes place.
    moved_edges = np.flatnonzero(is_removed[starts] & (merge_targets[starts] != ends))
    moved_edges = moved_edges[np.argsort(starts[moved_edges], kind="stable")]
    removed_points = starts[moved_edges]
    new_starts = merge_targets[removed_points]
    new_ends = ends[moved_edges]
    is_new = mesh.adjacency[new_starts, new_ends] == 0
    new_keys = mesh.edge_keys(np.c_[new_starts, new_ends])[is_new]
    _, first_occurrences = np.unique(new_keys, return_index=True)
    is_removed[np.delete(removed_points[is_new], first_occurrences)] = False

    max_removed = point_count - len(TETRAHEDRON_CORNERS)
    is_removed[np.flatnonzero(is_removed)[max_removed:]] = False
    return np.where(is_removed, merge_targets, np.arange(point_count))


def _cheapest_collapses(mesh: Mesh) -> tuple[Ints, Floats]:
    """Return the (n,) neighbour into which each point merges at the lowest cost, and that (n,) cost.

    The cost is infinite for a point that cannot be removed.
    """
    starts, ends = mesh.half_edges.T
    valences = np.bincount(starts)

    # The link condition: an edge may collapse if its ends have exactly two common neighbours. The entries of the
    # adjacency matrix are 2, so each common neighbour adds 4 to its square.
    common_neighbours = (mesh.adjacency @ mesh.adjacency)[starts, ends] / 4
    sources = starts[common_neighbours == 2]
    targets = ends[common_neighbours == 2]

    # Short edges in flat regions are cheap. Keeping the edges across which the surface bends preserves the
    # circumference of thin tubes, which would otherwise be crumpled on the sphere.
    bends = FLAT_EDGE_BEND + lengths(mesh.point_normals[sources] - mesh.point_normals[targets]) ** 2
    edge_lengths = lengths(mesh.points[sources] - mesh.points[targets])
    edge_costs = edge_lengths * bends * (valences[sources] + valences[targets])
    jitter = np.random.default_rng(0).uniform(1, MAX_COST_JITTER, len(edge_costs))
    edge_costs = (edge_costs + COLLAPSE_COST_FLOOR * edge_costs.mean()) * jitter

    point_costs = np.full(len(mesh.points), np.inf)
    np.minimum.at(point_costs, sources, edge_costs)
    is_cheapest = edge_costs == point_costs[sources]
    merge_targets = np.arange(len(mesh.points))
    merge_targets[sources[is_cheapest]] = targets[is_cheapest]
    return merge_targets, point_costs


def _independent_set(costs: Floats, starts: Ints, ends: Ints) -> Bools:
    """Return an (n,) mask of points with finite costs, no two of which share an edge, by Luby's algorithm.

    In each round, a candidate is selected if it is cheaper than all its neighbours that are candidates.
    """
    selected = np.zeros(len(costs), dtype=bool)
    is_candidate = np.isfinite(costs)
    for _ in range(INDEPENDENT_SET_ROUNDS):
        leads_to_cheaper_candidate = is_candidate[ends] & (costs[ends] < costs[starts])
        is_local_minimum = is_candidate.copy()
        is_local_minimum[starts[leads_to_cheaper_candidate]] = False
        selected |= is_local_minimum
        is_candidate &= ~is_local_minimum
        is_candidate[ends[is_local_minimum[starts]]] = False
    return selected


def _collapse(level: CoarseMesh, merge_targets: Ints) -> CoarseMesh:
    """Return the next coarser level, after each point has merged into its target. The points keep their order."""
    old_faces = level.mesh.faces
    faces = merge_targets[old_faces]
    survives = (faces != faces[:, PREVIOUS_CORNER]).all(axis=1)
    coarse = Mesh(level.mesh.points, faces).submesh(survives)

    # The faces around a removed point form a group, whose total target area is shared among those that survive.
    # Every other face is a group of its own, and so keeps its target area.
    removed_corner = np.where(faces != old_faces, old_faces, -1).max(axis=1)
    groups = np.where(removed_corner >= 0, removed_corner + len(faces), np.arange(len(faces)))
    surviving_groups = groups[survives]
    weights = coarse.face_areas + INHERITED_AREA_WEIGHT * level.target_areas[survives]
    group_areas = np.bincount(groups, level.target_areas)[surviving_groups]
    group_weights = np.bincount(surviving_groups, weights)[surviving_groups]
    return CoarseMesh(coarse, weights * (group_areas / group_weights))


# Step 3: putting the removed points back


def _reinsert_points(coarse_points: Floats, mesh: Mesh, merge_targets: Ints) -> Floats:
    """Return (n, 3) unit vectors for all points of `mesh` that flip no face.

    Args:
        coarse_points: The unit vectors of the points that the collapses did not remove. They stay where they are.
        mesh: The mesh before the collapses.
        merge_targets: The (n,) collapses, from `_choose_collapses`.
    """
    # Each removed point begins on top of its merge target.
    is_retained = merge_targets == np.arange(len(merge_targets))
    coarse_indices = np.cumsum(is_retained) - 1
    points = coarse_points[coarse_indices[merge_targets]]

    rings = _faces_around(mesh, ~is_retained)
    removed, ring_starts = np.unique(rings[:, 0], return_index=True)
    centre_points, first_neighbours, second_neighbours = points[rings.T]
    target_points = points[removed]
    ring_centroids = unit_vectors(np.add.reduceat(first_neighbours, ring_starts))

    # In that position, the two faces that contain both the point and its target have no area. Each of them opens if
    # the point moves to the inner side of the great circle through its other two corners. A short enough move along
    # the sum of those two directions opens both faces, and flips no other.
    contains_target = (rings[:, 1:] == merge_targets[rings[:, :1]]).any(axis=1, keepdims=True)
    inward_normals = np.where(contains_target, unit_vectors(np.cross(first_neighbours, second_neighbours)), 0)
    directions = unit_vectors(np.add.reduceat(inward_normals, ring_starts))
    ring_radii = np.maximum.reduceat(lengths(first_neighbours - centre_points), ring_starts)
    longest_moves = directions * ring_radii[:, None]

    # Try the centroid of the ring, and then shorter and shorter moves. For each point, keep the position at which the
    # smallest determinant of its faces is the largest.
    best_positions = ring_centroids.copy()
    best_determinants = np.full(len(removed), -np.inf)
    for halvings in range(MAX_INSERTION_HALVINGS):
        if halvings == 0:
            points[removed] = ring_centroids
        else:
            points[removed] = unit_vectors(target_points + longest_moves / 2**halvings)
        smallest_determinants = np.minimum.reduceat(_face_determinants(points.T, rings.T), ring_starts)
        is_better = smallest_determinants > best_determinants
        best_positions[is_better] = points[removed[is_better]]
        best_determinants[is_better] = smallest_determinants[is_better]
        if halvings >= MIN_INSERTION_HALVINGS and (best_determinants > 0).all():
            points[removed] = best_positions
            return points
    raise InputError("The mesh is too thin to be mapped onto a sphere. Remesh it with more even triangles.")


def _faces_around(mesh: Mesh, selected: Bools) -> Ints:
    """Return the faces around the points marked in `selected` (n,), with that point first and sorted by it."""
    faces = []
    for corner in range(3):
        rotated_faces = np.roll(mesh.faces, -corner, axis=1)
        faces.append(rotated_faces[selected[rotated_faces[:, 0]]])
    rings = np.concatenate(faces)
    return rings[np.argsort(rings[:, 0])]


def _face_determinants(points: Floats, corners: Ints) -> Floats:
    """Return the (t,) determinants of the faces with the (3, t) `corners` among the (3, n) unit vectors `points`.

    A determinant is six times the signed volume between the face and the sphere's centre. It is negative if the face
    is flipped.
    """
    a, b, c = points.take(corners, axis=1).transpose(1, 0, 2)
    return np.einsum("if,if->f", a, cross_by_component(b - a, c - a))


# Step 4: the energy and its minimization


class SphereEnergy:
    """The distortion of a map of a mesh onto the unit sphere. Call it on the positions of the points.

    The energy is the sum over all faces of

        (A² / A₀ + ANGLE_WEIGHT · D) / d²  +  BARRIER_WEIGHT · A₀² / V,

    where A is the area of the flat triangle, A₀ its target area, D its Dirichlet energy, d its distance from the
    sphere's centre, and V the determinant of its corners. The first term is that of Friedel, Schröder and Desbrun. It
    has the same value for a flipped face, so the second term is added, which grows without bound before a face flips.

    Attributes:
        corners: The (3, t) point indices of the faces.
        target_areas: The (t,) areas A₀, scaled so that they add up to the area of the unit sphere.
        side_weights: The (3, t) factors of the squared sides in ANGLE_WEIGHT · D. Side c is opposite corner c.
    """

    def __init__(self, mesh: Mesh, target_areas: Floats) -> None:
        self.corners: Ints = np.ascontiguousarray(mesh.faces.T)
        self.target_areas = target_areas * (4 * np.pi / target_areas.sum())

        # D = Σ cot(α) s² / 4, where s is a side on the sphere and α is the opposite angle on the original mesh.
        sides = mesh.corners[:, PREVIOUS_CORNER] - mesh.corners[:, NEXT_CORNER]
        squared_sides = np.ascontiguousarray(dot_products(sides, sides).T)
        squared_sides += SLIVER_REGULARIZATION * squared_sides.mean(axis=0) + SQUARED_SIDE_FLOOR * squared_sides.mean()
        cosine_terms = _cosine_terms(squared_sides)
        cotangents = cosine_terms / np.sqrt((squared_sides * cosine_terms).sum(axis=0))
        self.side_weights = ANGLE_WEIGHT * cotangents / 4

    def __call__(self, points: Floats) -> tuple[float, Floats, Floats]:
        """Return the energy at the (3, n) unit vectors, its gradient, and an estimate of its Hessian's diagonal.

        The (3, n) gradient is tangent to the sphere. The diagonal has one value for each point, (n,).
        """
        # The axes of these arrays are (component, corner, face), or the last one or two of them.
        corners = points.take(self.corners, axis=1)
        next_corners = corners[:, NEXT_CORNER]
        sides = corners[:, PREVIOUS_CORNER] - next_corners  # opposite each corner
        determinant_gradients = cross_by_component(next_corners, sides)  # ∂V / ∂corner
        determinants = np.einsum("if,if->f", determinant_gradients[:, 0], -sides[:, 2])
        squared_sides = np.einsum("icf,icf->cf", sides, sides)
        cosine_terms = _cosine_terms(squared_sides)

        # Heron's formula gives A². It loses accuracy for slivers, so it is bounded by A ≥ V / 2.
        heron = np.einsum("cf,cf->f", squared_sides, cosine_terms) / 16
        squared_areas = np.maximum(heron, determinants**2 / 4)

        # d² = 1 − ρ², where ρ is the radius of the smallest circle that contains the triangle.
        squared_radii, radius_derivatives = _enclosing_circles(squared_sides, cosine_terms, squared_areas)
        inverse_squared_distances = 1 / np.maximum(1 - squared_radii, MIN_SQUARED_CENTRE_DISTANCE)

        angle_terms = np.einsum("cf,cf->f", self.side_weights, squared_sides)
        distortions = (squared_areas / self.target_areas + angle_terms) * inverse_squared_distances
        barriers = BARRIER_WEIGHT * self.target_areas**2 / determinants
        energy = float(distortions.sum() + barriers.sum())

        # The distortion depends on the corners only through the squared sides, so the chain rule passes through them.
        area_derivatives = cosine_terms / (8 * self.target_areas)
        derivatives = area_derivatives + self.side_weights + distortions * radius_derivatives
        side_gradients = 2 * (derivatives * inverse_squared_distances) * sides
        corner_gradients = side_gradients[:, NEXT_CORNER] - side_gradients[:, PREVIOUS_CORNER]
        corner_gradients -= barriers / determinants * determinant_gradients
        gradient = np.stack([self._sum_at_points(component) for component in corner_gradients])
        gradient -= points * np.einsum("in,in->n", gradient, points)  # removes the radial part

        curvatures = inverse_squared_distances / (4 * self.target_areas) + barriers / determinants**2
        corner_diagonal = squared_sides * curvatures + 4 * np.abs(self.side_weights).sum(axis=0)
        return energy, gradient, self._sum_at_points(corner_diagonal)

    def _sum_at_points(self, corner_values: Floats) -> Floats:
        """Return the (n,) sums of the (3, t) values over the face corners at each point."""
        return np.bincount(self.corners.ravel(), corner_values.ravel()).astype(float, copy=False)


def _cosine_terms(squared_sides: Floats) -> Floats:
    """Return b² + c² − a², which equals 2bc cos α, for each of the (3, t) squared sides a²."""
    return squared_sides.sum(axis=0) - 2 * squared_sides


def _enclosing_circles(squared_sides: Floats, cosine_terms: Floats, squared_areas: Floats) -> tuple[Floats, Floats]:
    """Return the (t,) squared radii of the faces' smallest enclosing circles, and their (3, t) derivatives by s².

    For an acute triangle that circle is the circumcircle. For an obtuse triangle its diameter is the longest side.
    """
    is_obtuse_corner = cosine_terms < 0
    is_acute = ~is_obtuse_corner.any(axis=0)
    squared_circumradii = squared_sides.prod(axis=0) / (16 * squared_areas)
    squared_radii = np.where(is_acute, squared_circumradii, squared_sides.max(axis=0) / 4)
    acute_derivatives = squared_radii * (1 / squared_sides - cosine_terms / (8 * squared_areas))
    obtuse_derivatives = is_obtuse_corner / 4  # 1/4 for the longest side, and 0 for the others
    return squared_radii, np.where(is_acute, acute_derivatives, obtuse_derivatives)


class _LbfgsUpdate(NamedTuple):
    """What L-BFGS remembers of one step. In the usual notation these are s, y and sᵀy."""

    position_change: Floats
    gradient_change: Floats
    curvature: float


def _minimize(energy: SphereEnergy, points: Floats) -> Floats:
    """Return (3, n) unit vectors with a lower energy than `points`, by L-BFGS. Neither may have a flipped face.

    SciPy's L-BFGS cannot be used, because each step must stay on the sphere and be shortened point by point.
    """
    value, gradient, diagonal = energy(points)
    history: deque[_LbfgsUpdate] = deque(maxlen=LBFGS_MEMORY)
    for _ in range(STEPS_PER_LEVEL):
        step = _lbfgs_step(gradient, diagonal, history)
        for _ in range(MAX_LINE_SEARCH_TRIALS):
            new_points = _move_without_flips(points, step, energy.corners)
            new_value, new_gradient, new_diagonal = energy(new_points)
            if new_value < value:
                break
            step /= STEP_REDUCTION

        if new_value < value:
            position_change = new_points - points
            gradient_change = new_gradient - gradient
            curvature = float(np.vdot(position_change, gradient_change))
            if curvature > 0:
                history.append(_LbfgsUpdate(position_change, gradient_change, curvature))
            points = new_points
            value, gradient, diagonal = new_value, new_gradient, new_diagonal
        elif history:
            history.clear()  # the next step follows the preconditioned gradient
        else:
            break  # not even the gradient leads downhill
    return points


def _lbfgs_step(gradient: Floats, diagonal: Floats, history: deque[_LbfgsUpdate]) -> Floats:
    """Return the (3, n) quasi-Newton step, by the two-loop recursion with the initial Hessian `diagonal` (n,)."""
    step = -gradient
    alphas = []
    for update in reversed(history):
        alpha = np.vdot(update.position_change, step) / update.curvature
        step -= alpha * update.gradient_change
        alphas.append(alpha)

    step /= diagonal
    if history:
        latest = history[-1]
        step *= latest.curvature / np.vdot(latest.gradient_change, latest.gradient_change / diagonal)
    else:
        step /= 2  # the diagonal ignores that a point's neighbours move too, so a whole step tends to overshoot

    for update, alpha in zip(history, reversed(alphas), strict=True):
        beta = np.vdot(update.gradient_change, step) / update.curvature
        step += (alpha - beta) * update.position_change
    return step


def _move_without_flips(points: Floats, step: Floats, corners: Ints) -> Floats:
    """Return the (3, n) unit vectors moved by `step` and projected back onto the sphere.

    `step` is shortened in place at the corners of each face that it would flip or shrink too much. If that does not
    help, the points are returned unmoved.
    """
    min_determinants = MIN_DETERMINANT_RATIO * _face_determinants(points, corners)
    faces_to_check = np.arange(len(min_determinants))
    for _ in range(MAX_STEP_REDUCTIONS):
        moved = points + step
        moved /= np.sqrt(np.einsum("in,in->n", moved, moved))
        is_acceptable = _face_determinants(moved, corners[:, faces_to_check]) > min_determinants[faces_to_check]
        if is_acceptable.all():
            return moved
        must_shorten = np.zeros(points.shape[1], dtype=bool)
        must_shorten[corners[:, faces_to_check[~is_acceptable]]] = True
        step[:, must_shorten] /= STEP_REDUCTION
        faces_to_check = np.flatnonzero(must_shorten[corners].any(axis=0))
    return points
