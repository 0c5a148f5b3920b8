"""One step of the deformable registration: the B-spline that closes the gaps of given matches.

The step's displacements d of the mesh's points minimize

    Σ w (n · d(x) − gap)² + (p + d)ᵀ L (p + d)

The sum is over the matches. A match has a position x on the mesh, a direction n and a robust weight w. The graph
Laplacian L measures the stretching of the surface, and p is how far the earlier steps have displaced the points.

The gradient of this cost is exact, but two approximations make its Hessian quick to apply. Each match is shared out
among the corners of its triangle, as in the lumped mass matrix of a finite element model. And each point depends on
27 control points in place of 64. The next step corrects what the approximations leave.
The constants were set by trial during development.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from shapemc.arrays import Floats, Ints, dot_products
from shapemc.geometry.closest_points import barycentric_points, closest_barycentric_weights
from shapemc.geometry.deformation import BSplineStep, approximate_spline_weights, repeat_on_diagonal
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.registration.matching import Matches, pseudo_huber_weights

BACKWARD_WEIGHT = 1.5  # of all backward matches against all forward ones; they pull the mesh into rims and clefts

# A backward match resists the movement of a whole triangle with its full weight, and that of one corner with about
# half of it. The lumped Hessian takes this fraction for both.
LUMPED_SHARE = 0.7

SOLVER_ITERATIONS = 8  # of conjugate gradients; stopping early keeps a step smooth

# Both are relative to the mean influence of a control point, which is the sum of its weights at the mesh's points.
DAMPING = 1e-3  # the penalty on the displacements of the control points
PRECONDITIONER_FLOOR = 0.3  # keeps control points with little influence from moving far


class DataTerm(NamedTuple):
    """The cost dᵀ H d − 2 gᵀ d of each point's displacement d. It is in single precision, which is faster to multiply.

    Attributes:
        hessians: (3, 3, points) the matrices H.
        pulls: (3, points) the vectors g, in mm.
    """

    hessians: Floats
    pulls: Floats


def data_term(mesh: Mesh, forward: Matches, backward: Matches, tolerance: float) -> DataTerm:
    """Return the cost of the gaps. Those above `tolerance` mm count linearly.

    `forward` matches each point of the mesh, and `backward` matches each sample with a triangle of the mesh.
    """
    # Each point should move onto the tangent plane of its sample.
    gaps = forward.gaps(forward.target_normals)
    sums = _match_terms(forward, forward.target_normals, gaps, tolerance)

    # The position on each triangle that is closest to its sample should move to the sample.
    samples = backward.target_points
    corner_points = mesh.corners.take(backward.moving_indices, axis=0)
    barycentric = closest_barycentric_weights(samples, corner_points)
    gaps = dot_products(samples - barycentric_points(barycentric, corner_points), backward.mean_normals)
    terms = _match_terms(backward, backward.mean_normals, gaps, tolerance)
    terms[:, :3] *= LUMPED_SHARE
    shares = barycentric.astype(np.float32) * (BACKWARD_WEIGHT * len(mesh.points) / len(samples))
    corners = mesh.faces.take(backward.moving_indices, axis=0)
    column_starts = np.arange(0, corners.size + 1, 3)
    to_corners = sparse.csc_array((shares.ravel(), corners.ravel(), column_starts), (len(mesh.points), len(samples)))
    sums += (to_corners @ terms.reshape(3 * 4, -1).T).T.reshape(3, 4, -1)
    return DataTerm(hessians=sums[:, :3], pulls=sums[:, 3])


def _match_terms(matches: Matches, directions: Floats, gaps: Floats, tolerance: float) -> Floats:
    """Return the (3, 4, n) products w n [nᵀ, gap] of the matches. The weight w is zero for a rejected match."""
    usable = matches.normals_agree & matches.usable_at_border(pulls_outward=gaps > 0)
    weights = pseudo_huber_weights(gaps, tolerance, usable.astype(float)).astype(np.float32)
    factors = np.empty((4, len(gaps)), np.float32)
    factors[:3] = directions.T
    factors[3] = gaps
    return (weights * factors[:3])[:, None] * factors


def solve_step(
    control_grid: Grid, points: Floats, data: DataTerm, laplacian: sparse.csr_array, previous: Floats
) -> BSplineStep:
    """Return the step on this grid that reduces the cost, with its shifts limited so that it cannot fold space.

    Args:
        control_grid: covers the points.
        points: (n, 3) the mesh's points before the step.
        data: the cost of the gaps.
        laplacian: (3n, 3n) L, weighted by the stiffness. Like all vectors here, it is ordered by axis.
        previous: (n, 3) the displacements p.
    """
    control_points, basis = _active_control_points(control_grid, points)
    basis = repeat_on_diagonal(basis, 3)
    basis_transposed = basis.T
    influence = basis_transposed @ np.ones(basis.shape[0], np.float32)
    damping = DAMPING * influence.mean()
    inverse_diagonal = 1 / (influence + PRECONDITIONER_FLOOR * influence.mean())

    def hessian_product(shifts: Floats) -> Floats:
        displacements = basis @ shifts
        forces = laplacian @ displacements
        forces += np.einsum("abn,bn->an", data.hessians, displacements.reshape(3, -1)).ravel()
        return basis_transposed @ forces + damping * shifts

    # Preconditioned conjugate gradients. On problems this small, SciPy's function adds much time of its own.
    residual = basis_transposed @ (data.pulls.ravel() - laplacian @ previous.T.astype(np.float32).ravel())
    shifts = np.zeros_like(residual)
    direction = np.zeros_like(residual)
    previous_norm = np.float32(1)
    for _ in range(SOLVER_ITERATIONS):
        preconditioned = inverse_diagonal * residual
        norm = residual @ preconditioned
        if norm == 0:
            break
        direction = preconditioned + norm / previous_norm * direction
        product = hessian_product(direction)
        step_size = norm / (direction @ product)
        shifts += step_size * direction
        residual -= step_size * product
        previous_norm = norm
    return BSplineStep.with_clipped_shifts(control_grid, control_points, shifts.reshape(3, -1).T)


def _active_control_points(control_grid: Grid, points: Floats) -> tuple[Ints, sparse.csr_array]:
    """Return the numbers of the m control points that move any of the n points, and the (n, m) B-spline weights."""
    weights = approximate_spline_weights(control_grid, points)
    nodes = weights.indices.astype(np.intp)
    is_active = np.zeros(weights.shape[1], bool)
    is_active[nodes] = True
    active = np.flatnonzero(is_active)
    column_of_node = np.empty(len(is_active), np.int32)
    column_of_node[active] = np.arange(len(active))
    entries = (weights.data, column_of_node.take(nodes), weights.indptr)
    return active, sparse.csr_array(entries, shape=(len(points), len(active)))
