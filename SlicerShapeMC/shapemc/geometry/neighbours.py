"""Which points of a mesh or a point set are neighbours, as one connected graph."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.mesh import Mesh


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
