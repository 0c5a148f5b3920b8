"""Coarsening a genus-0 mesh down to a tetrahedron, by rounds of edge collapses that can be undone."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, lengths
from shapemc.geometry.mesh import Mesh


@dataclass(frozen=True, eq=False)
class Level:
    """A mesh, and the (t,) area of the original surface that each of its faces stands for."""

    mesh: Mesh
    areas: Floats

    def collapsed(self, into: Ints) -> "Level":
        """The level after each point has moved to the point `into` (n,) names. The others keep their order."""
        faces = into[self.mesh.faces]
        left = (faces != np.roll(faces, 1, axis=1)).all(axis=1)
        coarse = Mesh(self.mesh.points, faces).only(left)
        # The area around a removed point is shared among the faces that fill its hole; other faces keep theirs.
        removed = np.where(faces != self.mesh.faces, self.mesh.faces, -1).max(axis=1)
        hole = np.where(removed >= 0, removed + len(faces), np.arange(len(faces)))
        shares = coarse.face_areas + 0.2 * self.areas[left]
        totals = np.bincount(hole, self.areas)[hole[left]] / np.bincount(hole[left], shares)[hole[left]]
        return Level(coarse, shares * totals)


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
