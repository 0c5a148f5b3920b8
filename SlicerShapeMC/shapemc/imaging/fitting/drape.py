"""The patient's own detail, which no model holds: a thin plate between a fitted instance and the surface."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from shapemc.arrays import Floats
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.surface import Doubt, Scene

_BENDING = 1.0
_SAG = 0.01  # draws the plate back to the instance within about three points of the last data
_TOLERANCE = 0.7  # units


def draped(
    scene: Scene, mesh: Mesh, doubt: Doubt | None = None, tolerance: float = _TOLERANCE, rounds: int = 2
) -> Mesh:
    """The mesh laid onto the target, and stretched smoothly across whatever is in doubt or was not seen."""
    moved, count = mesh, len(mesh.points)
    for _ in range(rounds):
        pairs = scene.contacts(moved, count // (scene.structures[-1] + 1))
        weights = pairs.weights(tolerance * scene.unit, doubt)
        gather = sparse.csr_array((weights, (pairs.points, np.arange(len(weights)))), shape=(count, len(weights)))
        wanted = pairs.gaps[:, None] * pairs.directions + (moved.points - mesh.points)[pairs.points]
        moved = mesh.at(mesh.points + plate(mesh.adjacency, gather.sum(axis=1), gather @ wanted))
    return moved


def plate(links: sparse.csr_array, weights: Floats, pulls: Floats) -> Floats:
    """The (n, d) field f on a graph that lowers Σ weights · |f|² − 2 pulls · f, plus its bending."""
    bend = sparse.eye_array(len(weights)) - links / links.sum(axis=1).clip(1e-30)[:, None]
    system = sparse.csc_array(_BENDING * bend.T @ bend + sparse.diags_array(weights + _SAG))
    return splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve(pulls)
