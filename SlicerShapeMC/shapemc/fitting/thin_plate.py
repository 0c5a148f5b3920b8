"""Thin-plate refinement, which adds to a fitted instance the patient's own detail that the model cannot express.

Each point of the instance gets a displacement. Where the case's surface is trusted, the displacement moves the point
onto that surface. Across faults and beyond the scan, the displacements are interpolated with the least bending, as by
a thin metal plate, and they fade to zero far from any data.

The constants were set by trial, on the development cases of benchmarks/correction.py.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import TINY, Floats
from shapemc.fitting.solver import ExcludedPoints, FitProblem
from shapemc.geometry.mesh import Mesh

# The weight of a displacement's squared length, where a match has the weight 1.
# It returns the surface to the instance within about three points of the last data.
DECAY_WEIGHT = 0.01
SOLVER_TOLERANCE = 1e-3  # the relative residual at which conjugate gradients stop


def thin_plate_refinement(
    problem: FitProblem,
    mesh: Mesh,
    *,
    outlier_distance: float,
    excluded: ExcludedPoints | None = None,
    iterations: int = 2,
) -> Mesh:
    """Return the mesh moved onto the case's surface, and continued smoothly where that is excluded or missing.

    Args:
        problem: the model and the case.
        mesh: an instance of the model that was fitted to the case.
        outlier_distance: the residual at which a match has a quarter of its weight, in landmark spacings.
        excluded: the parts of both surfaces whose matches are ignored.
        iterations: how often the matching and the solution are repeated.
    """
    point_count = len(mesh.points)
    displacements = np.zeros_like(mesh.points)
    refined = mesh
    for _ in range(iterations):
        matches = problem.match(refined, point_count // problem.structure_count)
        weights = matches.weights(outlier_distance * problem.spacing, excluded)
        desired = matches.gaps[:, None] * matches.directions + displacements[matches.point_indices]

        # A point can have several matches. This (points, matches) matrix sums them with their weights.
        entries = (weights, matches.point_indices, np.arange(len(weights) + 1))
        weighted_sum = sparse.csc_array(entries, shape=(point_count, len(weights)))
        displacements = solve_thin_plate(
            problem.mean_mesh.adjacency, weighted_sum.sum(axis=1), weighted_sum @ desired, start=displacements
        )
        refined = mesh.with_points(mesh.points + displacements)
    return refined


def solve_thin_plate(adjacency: sparse.csr_array, weights: Floats, weighted_values: Floats, start: Floats) -> Floats:
    """Return the smooth (n, dims) field f on a graph that approximates the given values.

    The field minimizes Σ weights · |f − values|² + |L f|² + `DECAY_WEIGHT` · |f|². The Laplacian L subtracts from each
    point the mean of its neighbours, so |L f|² is the bending energy.

    Args:
        adjacency: (n, n) the edges of the graph.
        weights: (n,) the weight of each point's value. It is zero where the field is to be interpolated.
        weighted_values: (n, dims) the values, multiplied by their weights.
        start: (n, dims) the first guess for conjugate gradients, which work in single precision.
    """
    count, dims = weighted_values.shape
    neighbour_mean = adjacency / adjacency.sum(axis=1).clip(TINY)[:, None]
    laplacian = (sparse.eye_array(count) - neighbour_mean).tocsr().astype(np.float32)
    laplacian_transposed = laplacian.T
    diagonal = np.repeat(weights + DECAY_WEIGHT, dims).astype(np.float32)

    def hessian_product(field: Floats) -> Floats:
        bending = laplacian_transposed @ (laplacian @ field.reshape(count, dims))
        return bending.ravel() + diagonal * field

    shape = (count * dims, count * dims)
    hessian = LinearOperator(shape, hessian_product, dtype=np.float32)
    # The diagonal of the bending term is close to 1.
    preconditioner = LinearOperator(shape, lambda residual: residual / (diagonal + 1), dtype=np.float32)
    right_side = weighted_values.ravel().astype(np.float32)
    solution, _ = cg(hessian, right_side, start.ravel().astype(np.float32), rtol=SOLVER_TOLERANCE, M=preconditioner)
    return solution.reshape(count, dims)
