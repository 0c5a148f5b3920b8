"""The patient's own detail, which no model holds: a thin plate between a fitted instance and the surface."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Floats
from shapemc.fitting.solver import ExcludedPoints, FitProblem
from shapemc.geometry.mesh import Mesh

_PRECISION = 1e-3
_SAG = 0.01  # draws the plate back to the instance within about three points of the last data
_TOLERANCE = 0.7  # units


def thin_plate_refinement(
    scene: FitProblem, mesh: Mesh, doubt: ExcludedPoints | None = None, tolerance: float = _TOLERANCE, rounds: int = 2
) -> Mesh:
    """The mesh laid onto the target, and stretched smoothly across whatever is in doubt or was not seen."""
    count, offsets = len(mesh.points), np.zeros_like(mesh.points)
    for done in range(rounds):
        pairs = scene.contacts(
            mesh.with_points(mesh.points + offsets) if done else mesh, count // (scene.structures[-1] + 1)
        )
        weights = pairs.weights(tolerance * scene.unit, doubt)
        gather = sparse.csc_array((weights, pairs.points, np.arange(len(weights) + 1)), shape=(count, len(weights)))
        wanted = pairs.gaps[:, None] * pairs.directions + offsets[pairs.points]
        offsets = plate(scene.links, gather.sum(axis=1), gather @ wanted, offsets)
    return mesh.with_points(mesh.points + offsets)


def plate(links: sparse.csr_array, weights: Floats, pulls: Floats, start: Floats) -> Floats:
    """The (n, d) field f on a graph that lowers Σ weights · |f|² − 2 pulls · f plus its bending, from a `start`."""
    bend = (sparse.eye_array(len(weights)) - links / links.sum(axis=1).clip(1e-30)[:, None]).tocsr().astype(np.float32)
    back, holds = bend.T, np.repeat(weights + _SAG, pulls.shape[1]).astype(np.float32)
    system, guide = (
        LinearOperator((pulls.size,) * 2, action, dtype=np.float32)
        for action in (
            lambda x: (back @ (bend @ x.reshape(pulls.shape))).ravel() + holds * x,
            lambda x: x / (holds + 1),
        )
    )
    force, first = (values.ravel().astype(np.float32) for values in (pulls, start))
    return cg(system, force, first, rtol=_PRECISION, M=guide)[0].reshape(pulls.shape)
