"""A one-to-one map of a genus-0 mesh onto the unit sphere that nearly preserves area.

The mesh is collapsed to a tetrahedron, whose map is known. Its points then return level by level, each to a
place where it flips no face, and the energy is lowered by steps that flip none. So no face is ever flipped.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import orient_faces

# Coarsening a genus-0 mesh down to a tetrahedron, by rounds of edge collapses that can be undone.


@dataclass(frozen=True, eq=False)
class CoarseMesh:
    """A mesh, and the (t,) area of the original surface that each of its faces stands for."""

    mesh: Mesh
    areas: Floats

    def collapsed(self, into: Ints) -> "CoarseMesh":
        """The level after each point has moved to the point `into` (n,) names. The others keep their order."""
        faces = into[self.mesh.faces]
        left = (faces != np.roll(faces, 1, axis=1)).all(axis=1)
        coarse = Mesh(self.mesh.points, faces).submesh(left)
        # The area around a removed point is shared among the faces that fill its hole; other faces keep theirs.
        removed = np.where(faces != self.mesh.faces, self.mesh.faces, -1).max(axis=1)
        hole = np.where(removed >= 0, removed + len(faces), np.arange(len(faces)))
        shares = coarse.face_areas + 0.2 * self.areas[left]
        totals = np.bincount(hole, self.areas)[hole[left]] / np.bincount(hole[left], shares)[hole[left]]
        return CoarseMesh(coarse, shares * totals)


def collapses(mesh: Mesh) -> Ints:
    """(n,) the neighbour that each point merges into, or the point itself. Short, flat edges go first.

    The removed points share no edge, and what is left is again a triangulated sphere.
    """
    count = len(mesh.points)
    start, end = mesh.half_edges.T
    valence = np.bincount(start)
    # An edge may collapse if its ends have just two neighbours in common (the adjacency counts each edge twice).
    legal = np.flatnonzero((mesh.adjacency @ mesh.adjacency)[start, end] == 2 * 4)
    source, target = start[legal], end[legal]
    # Sparing edges across which the surface bends keeps the girth of tubes, without which they crumple on the sphere.
    bends = 0.05 + lengths(mesh.point_normals[source] - mesh.point_normals[target]) ** 2
    costs = lengths(mesh.points[source] - mesh.points[target]) * bends * (valence[source] + valence[target])
    costs = (costs + 1e-9 * costs.mean()) * np.random.default_rng(0).uniform(1, 1.2, len(costs))  # no ties
    cheapest = np.full(count, np.inf)
    np.minimum.at(cheapest, source, costs)
    best = costs == cheapest[source]
    into = np.arange(count)
    into[source[best]] = target[best]
    cheapest[cheapest > 2 * np.median(cheapest)] = np.inf
    removed = _independent(cheapest, start, end)
    # Two holes must not be filled with the same new edge, and four points must stay.
    spokes = np.flatnonzero(removed[start] & (into[start] != end))
    spokes = spokes[np.argsort(start[spokes], kind="stable")]  # so the first hole always wins
    a, b = into[start[spokes]], end[spokes]
    new = mesh.adjacency[a, b] == 0
    firsts = np.unique((np.minimum(a, b) * count + np.maximum(a, b))[new], return_index=True)[1]
    removed[np.delete(start[spokes][new], firsts)] = False
    removed[np.flatnonzero(removed)[count - 4 :]] = False
    return np.where(removed, into, np.arange(count))


def _independent(costs: Floats, start: Ints, end: Ints) -> Bools:
    """Points of finite cost, no two joined by an edge, the cheaper first (Luby's rounds)."""
    chosen, free = np.zeros(len(costs), dtype=bool), np.isfinite(costs)
    for _ in range(4):
        winners = free.copy()
        winners[start[free[end] & (costs[end] < costs[start])]] = False
        chosen |= winners
        free &= ~winners
        free[end[winners[start]]] = False
    return chosen


# The unconstrained spherical energy of Friedel, Schröder and Desbrun (2007), and its descent.
#
# Vectors are stored by component, (3, ...), so that the arithmetic runs along long rows.


ANGLE_WEIGHT = 0.01
BARRIER_WEIGHT = 0.1
NEXT, LAST = [1, 2, 0], [2, 0, 1]


class SphereEnergy:
    """The sum over faces of (A² / A₀ + angle weight · Dirichlet energy) / d² + barrier weight · A₀² / V.

    A is the flat triangle's area, A₀ the area that it should have, d its distance from the sphere's centre, and
    V the determinant of its corners. The first term is the authors'. It cannot see a flip, hence the second.
    """

    def __init__(self, mesh: Mesh, areas: Floats) -> None:
        self.corners: Ints = np.ascontiguousarray(mesh.faces.T)
        self.areas = areas * (4 * np.pi / areas.sum())
        sides = mesh.corners[:, LAST] - mesh.corners[:, NEXT]
        squares = np.ascontiguousarray(dot_products(sides, sides).T)
        squares += 0.1 * squares.mean(axis=0) + 1e-9 * squares.mean()  # slivers have no angles worth keeping
        cosines = squares.sum(axis=0) - 2 * squares
        cotangents = cosines / np.sqrt((squares * cosines).sum(axis=0))
        self.springs = ANGLE_WEIGHT * cotangents / 4

    def __call__(self, points: Floats) -> tuple[float, Floats, Floats]:
        """The energy at (3, n) unit vectors, its (3, n) gradient along the sphere, and each point's stiffness."""
        corners = points.take(self.corners, axis=1)  # component, corner, face
        ahead, behind = corners[:, NEXT], corners[:, LAST]
        sides = behind - ahead  # opposite each corner
        normals = _cross(ahead, sides)
        volume = np.einsum("if,if->f", normals[:, 0], -sides[:, 2])
        squares = np.einsum("icf,icf->cf", sides, sides)
        cosines = squares.sum(axis=0) - 2 * squares
        area2 = np.maximum(np.einsum("cf,cf->f", squares, cosines) / 16, volume**2 / 4)  # Heron's A²
        # d² = 1 - ρ², where ρ is the radius of the smallest circle around the triangle.
        obtuse = cosines < 0
        acute = ~obtuse.any(axis=0)
        radius2 = np.where(acute, squares.prod(axis=0) / (16 * area2), squares.max(axis=0) / 4)
        radius2_slopes = np.where(acute, radius2 * (1 / squares - cosines / (8 * area2)), obtuse / 4)
        closeness = 1 / np.maximum(1 - radius2, 1e-12)
        stretch = (area2 / self.areas + np.einsum("cf,cf->f", self.springs, squares)) * closeness
        barrier = BARRIER_WEIGHT * self.areas**2 / volume
        slopes = (cosines / (8 * self.areas) + self.springs + stretch * radius2_slopes) * closeness  # by squares
        pulls = 2 * slopes * sides
        forces = pulls[:, NEXT] - pulls[:, LAST] - barrier / volume * normals
        gradient = np.stack([self._sum_at_points(component) for component in forces])
        gradient -= points * np.einsum("in,in->n", gradient, points)
        stiffness = squares * (closeness / (4 * self.areas) + barrier / volume**2) + 4 * np.abs(self.springs).sum(
            axis=0
        )
        return float(stretch.sum() + barrier.sum()), gradient, self._sum_at_points(stiffness)

    def descend(self, points: Floats, steps: int) -> Floats:
        """L-BFGS from (3, n) unit vectors without a flipped face, to others without one."""
        energy, gradient, stiffness = self(points)
        history: deque[tuple[Floats, Floats, float]] = deque(maxlen=6)
        for _ in range(steps):
            step = _quasi_newton(gradient, stiffness, history)
            for _ in range(8):
                trial = self._move(points, step)
                trial_energy, trial_gradient, trial_stiffness = self(trial)
                if trial_energy < energy:
                    break
                step /= 3
            else:
                if not history:
                    break
                history.clear()
                continue
            moved, change = trial - points, trial_gradient - gradient
            if (curvature := float(np.vdot(moved, change))) > 0:
                history.append((moved, change, curvature))
            points, energy, gradient, stiffness = trial, trial_energy, trial_gradient, trial_stiffness
        return points

    def _move(self, points: Floats, step: Floats) -> Floats:
        """The points after `step`, which is shortened in place wherever it would squash or flip a face."""
        least = 0.2 * volumes(points, self.corners)
        faces = np.arange(len(least))
        for _ in range(30):
            trial = points + step
            trial /= np.sqrt(np.einsum("in,in->n", trial, trial))
            squashed = faces[~(volumes(trial, self.corners[:, faces]) > least[faces])]
            if not len(squashed):
                return trial
            held = np.zeros(points.shape[1], dtype=bool)
            held[self.corners[:, squashed]] = True
            step[:, held] /= 3
            faces = np.flatnonzero(held[self.corners].any(axis=0))
        return points

    def _sum_at_points(self, corner_values: Floats) -> Floats:
        return np.bincount(self.corners.ravel(), corner_values.ravel()).astype(float, copy=False)


def volumes(points: Floats, corners: Ints) -> Floats:
    """The determinant of each face's (3, t) `corners` among (3, n) `points`; it is negative if the face is flipped."""
    a, b, c = points.take(corners, axis=1).transpose(1, 0, 2)
    return np.einsum("if,if->f", a, _cross(b - a, c - a))


def _cross(a: Floats, b: Floats) -> Floats:
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def _quasi_newton(gradient: Floats, stiffness: Floats, history: deque[tuple[Floats, Floats, float]]) -> Floats:
    """The two-loop recursion, starting from the diagonal Hessian `stiffness`."""
    step, shares = -gradient, []
    for moved, change, curvature in reversed(history):
        shares.append(np.vdot(moved, step) / curvature)
        step -= shares[-1] * change
    step /= stiffness
    if history:
        _, change, curvature = history[-1]
        step *= curvature / np.vdot(change, change / stiffness)
    else:
        step /= 2
    for moved, change, curvature in history:
        step += (shares.pop() - np.vdot(change, step) / curvature) * moved
    return step


# A one-to-one map of a genus-0 mesh onto the unit sphere that nearly preserves area.
#
# The mesh is collapsed to a tetrahedron, whose map is known. Its points then return level by level, each to a
# place where it flips no face, and the energy is lowered by steps that flip none. So no face is ever flipped.


STEPS = 30  # of descent at each level
NOT_A_SPHERE = (
    "Only a closed surface in one piece, without handles, can be mapped onto a sphere. "
    "Close this mesh's holes and keep one piece; `partition` takes any mesh as it is."
)


def sphere_map(mesh: Mesh) -> Floats:
    """(n, 3) unit vectors on which the faces cover the sphere once, each with about its share of the area.

    The faces run anticlockwise on the sphere, whichever way they ran on the mesh. If they are wound both ways,
    that holds for those wound like the first.

    Example:
        >>> globe = lung.with_points(sphere_map(lung))
    """
    if not mesh.is_sphere or len(mesh.points) < 4:
        raise InputError(NOT_A_SPHERE)
    if not 0 < mesh.area < np.inf:
        raise InputError(f"The mesh's area is {mesh.area}. Its points must be finite and not all in one line.")
    mesh, sheets = orient_faces(Mesh(mesh.points.astype(float), mesh.faces.astype(np.intp)))
    if sheets != 1:  # sheets that touch in points can pass for a sphere by their Euler number
        raise InputError(NOT_A_SPHERE)
    nearby = (mesh.point_areas / np.bincount(mesh.faces.ravel()) * 3)[mesh.faces].mean(axis=1)
    levels = [CoarseMesh(mesh, 0.9 * mesh.face_areas + 0.1 * nearby + 1e-4 * nearby.mean())]  # slivers need some room
    merges = []
    while len(levels[-1].mesh.points) > 4:
        merges.append(collapses(levels[-1].mesh))
        levels.append(levels[-1].collapsed(merges[-1]))
    points = unit_vectors(np.array([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]))
    points *= np.sign(np.linalg.det(points[levels.pop().mesh.faces[0]]))
    for level, into in zip(reversed(levels), reversed(merges), strict=True):
        start = _restored(points, level.mesh, into)
        points = SphereEnergy(level.mesh, level.areas).descend(np.ascontiguousarray(start.T), STEPS).T
    return np.ascontiguousarray(points)


def _restored(coarse: Floats, mesh: Mesh, into: Ints) -> Floats:
    """The (n, 3) map of `mesh`, from the map `coarse` of the points that its collapses `into` had left."""
    kept = into == np.arange(len(into))
    points = coarse[(np.cumsum(kept) - 1)[into]]
    rings = np.concatenate([np.roll(mesh.faces, -i, axis=1)[~kept[mesh.faces[:, i]]] for i in range(3)])
    rings = rings[np.argsort(rings[:, 0])]  # the faces around each removed point, which is their first corner
    removed, firsts = np.unique(rings[:, 0], return_index=True)
    # A point that lies on its partner flattens just the two faces that they share. A short enough move along
    # the sum of those faces' inward normals opens both, and flips no other.
    shared = (rings[:, 1:] == into[rings[:, :1]]).any(axis=1, keepdims=True)
    inward = unit_vectors(
        np.add.reduceat(shared * unit_vectors(np.cross(points[rings[:, 1]], points[rings[:, 2]])), firsts)
    )
    partners, centres = points[removed], unit_vectors(np.add.reduceat(points[rings[:, 1]], firsts))
    move = inward * np.maximum.reduceat(lengths(points[rings[:, 1]] - points[rings[:, 0]]), firsts)[:, None]
    best, room = centres.copy(), np.full(len(removed), -np.inf)
    for halvings in range(60):
        points[removed] = unit_vectors(partners + move / 2**halvings) if halvings else centres
        smallest = np.minimum.reduceat(volumes(points.T, rings.T), firsts)
        better = smallest > room
        best[better], room[better] = points[removed[better]], smallest[better]
        if halvings >= 3 and (room > 0).all():
            points[removed] = best
            return points
    raise InputError("The mesh is too thin to be mapped onto a sphere. Remesh it with more even triangles.")
