"""Even meshes with an exact number of points. No step changes the topology."""

from collections.abc import Callable

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.closest_points import barycentric_points, closest_barycentric_weights, kd_tree
from shapemc.geometry.mesh import Mesh

_MOST_RELAXED = 10_000  # points


def remesh(surface: Mesh, count: int) -> Mesh:
    """A closed surface meshed again with `count` evenly spaced points."""
    if count > _MOST_RELAXED:  # splitting the faces of an even mesh leaves it even, and is far quicker
        return _reduced(_subdivided(remesh(surface, count // 4 + 2 * int(surface.pieces.max()) + 3)), count)
    while len(surface.points) < 3 * count:
        surface = _subdivided(surface)
    # Normals take part in the search, so that a point never jumps to the other side of a thin sheet.
    reach = 0.5 * np.sqrt(surface.area / count)
    tree = kd_tree(np.c_[surface.face_centres, reach * unit_vectors(surface.face_vectors)])

    def projected(points: Floats, normals: Floats) -> Floats:
        corners = surface.corners[tree.query(np.c_[points, reach * normals], eps=0.5)[1]]
        return barycentric_points(closest_barycentric_weights(points, corners), corners)

    def ridge_gain(mesh: Mesh, quads: Ints) -> Floats:
        """How much nearer to the surface the other diagonal runs, if that makes no sliver."""
        (a, b, c, d), normals = mesh.points[quads.T], unit_vectors(mesh.point_normals[quads].sum(axis=1))
        old, new = (lengths(projected(middle, normals) - middle) for middle in ((a + b) / 2, (c + d) / 2))
        return np.where(np.minimum(_cosines(c, a, d), _cosines(c, b, d)) > -0.6, old - new - 0.05 * mesh.spacing, 0)

    mesh = surface
    for stage in (2 * count, int(1.2 * count), count):
        mesh = _reduced(mesh, stage)
        for _ in range(10 if stage == count else 2):
            mesh = _flipped(mesh, _delaunay_gain)
            mesh = mesh.with_points(projected(_centred(mesh), mesh.point_normals))
    # A point beside a sharp rim, or an edge across it, would leave a notch.
    mesh = mesh.with_points(projected(_on_rims(mesh, surface), mesh.point_normals))
    for _ in range(3):
        mesh = _flipped(mesh, ridge_gain)
    return mesh


def _subdivided(mesh: Mesh) -> Mesh:
    """Each face split in four."""
    ends, middle = np.unique(mesh.edge_keys(mesh.half_edges), return_inverse=True)
    (a, b, c), (ab, bc, ca) = mesh.faces.T, middle.reshape(-1, 3).T + len(mesh.points)
    faces = np.array([[a, ab, ca], [b, bc, ab], [c, ca, bc], [ab, bc, ca]]).transpose(2, 0, 1).reshape(-1, 3)
    return Mesh(np.r_[mesh.points, mesh.points[np.stack(np.divmod(ends, len(mesh.points)))].mean(axis=0)], faces)


def _reduced(mesh: Mesh, count: int) -> Mesh:
    while len(mesh.points) > count:
        mesh = _collapsed(mesh, len(mesh.points) - count)
    return mesh


def _collapsed(mesh: Mesh, most: int) -> Mesh:
    """Up to `most` short edges shrunk to their middles."""
    edges, adjacency = mesh.edges, mesh.adjacency
    order = np.argsort(lengths(mesh.points.take(edges[:, 0], axis=0) - mesh.points.take(edges[:, 1], axis=0)))
    for short in (edges[order[: len(order) // 3]], edges[order]):
        # The link condition: the ends may share only the two points opposite the edge.
        short = short[np.diff(adjacency[short[:, 0]].multiply(adjacency[short[:, 1]]).indptr) == 2]
        if len(short):
            break
    else:
        raise InputError(f"A surface with {mesh.handles} handles needs more than {len(mesh.points)} points.")
    pairs = short[_first_claims(short, len(mesh.points))][:most]
    while True:
        merged = _merged(mesh, pairs)
        # Neighbouring collapses can pinch the surface between them. The later of the two waits.
        crowded = np.stack((merged.adjacency > 2).nonzero())
        if not crowded.size:
            return merged
        pairs = np.delete(pairs, crowded.max(axis=0), axis=0)


def _merged(mesh: Mesh, pairs: Ints) -> Mesh:
    """The mesh with each of the (n, 2) pairs made one point. These come first, in their order."""
    single = np.ones(len(mesh.points), bool)
    single[pairs] = False
    numbers = np.cumsum(single) + (len(pairs) - 1)
    numbers[pairs] = np.arange(len(pairs))[:, None]
    a, b, c = faces = numbers[mesh.faces.T]
    return Mesh(np.r_[mesh.points[pairs].mean(axis=1), mesh.points[single]], faces.T[(a != b) & (b != c) & (c != a)])


def _flipped(mesh: Mesh, gain: Callable[[Mesh, Ints], Floats]) -> Mesh:
    """Edges turned where that gains. `gain` gets (e, 4) points: each edge's ends, then the two opposite it."""
    keys = mesh.edge_keys(mesh.half_edges)
    one, other = np.argsort(keys, kind="stable").reshape(-1, 2).T
    opposite = mesh.faces[:, [2, 0, 1]].ravel()
    quads = np.c_[mesh.half_edges[one], opposite[one], opposite[other]]
    gains = gain(mesh, quads)
    wanted = np.flatnonzero(gains > 1e-6)
    wanted = wanted[~np.isin(mesh.edge_keys(quads[wanted, 2:]), keys)]
    wanted = wanted[np.argsort(-gains[wanted])]
    chosen = wanted[_first_claims(quads[wanted], len(mesh.points))]
    faces = mesh.faces.copy()
    faces[one[chosen] // 3], faces[other[chosen] // 3] = quads[chosen][:, [0, 3, 2]], quads[chosen][:, [1, 2, 3]]
    return Mesh(mesh.points, faces)


def _delaunay_gain(mesh: Mesh, quads: Ints) -> Floats:
    """Positive where the angles opposite an edge sum past 180°."""
    a, b, c, d = mesh.points[quads.T]
    return -_cosines(a, c, b) - _cosines(a, d, b)


def _cosines(one: Floats, corner: Floats, other: Floats) -> Floats:
    return dot_products(unit_vectors(one - corner), unit_vectors(other - corner))


def _centred(mesh: Mesh) -> Floats:
    """Each point slid along the surface to the centre of its faces. Large faces pull harder, which evens sizes."""
    pull = mesh.face_areas**2 + 1e-30
    shift = mesh.sum_at_points(pull[:, None] * mesh.face_centres) / mesh.sum_at_points(pull)[:, None] - mesh.points
    return mesh.points + 0.6 * (
        shift - dot_products(shift, mesh.point_normals)[:, None] * mesh.point_normals
    )  # or it rings


def _on_rims(mesh: Mesh, surface: Mesh) -> Floats:
    """Each point drawn to where the tangent planes of its share of the surface meet; on flat ground it stays."""
    normals, reach = unit_vectors(surface.face_vectors), 0.3 * mesh.spacing
    tree = kd_tree(np.c_[mesh.points, reach * mesh.point_normals])
    owners = tree.query(np.c_[surface.face_centres, reach * normals], eps=0.5)[1]
    planes, pulls = np.zeros((len(mesh.points), 3, 3)), np.zeros((len(mesh.points), 3))
    np.add.at(planes, owners, surface.face_vectors[:, :, None] * normals[:, None])
    np.add.at(
        pulls, owners, surface.face_vectors * dot_products(surface.face_centres - mesh.points[owners], normals)[:, None]
    )
    hold = 0.05 * mesh.spacing**2 * np.eye(3)
    return mesh.points + np.linalg.solve(planes + hold, pulls[..., None])[..., 0]


def _first_claims(groups: Ints, point_count: int) -> Bools:
    """Choose among (n, g) groups of points, earlier ones first, so that none share a point."""
    chosen, waiting, taken = np.zeros(len(groups), bool), np.arange(len(groups)), np.zeros(point_count, bool)
    for _ in range(4):
        claim = np.full(point_count, len(groups))
        np.minimum.at(claim, groups[waiting].ravel(), np.repeat(waiting, groups.shape[1]))
        chosen[waiting[(claim[groups[waiting].T] == waiting).all(axis=0)]] = True
        taken[groups[chosen]] = True
        waiting = waiting[~taken[groups[waiting].T].any(axis=0)]
    return chosen
