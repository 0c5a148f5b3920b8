"""Deformable registration of a template to a case, by a composition of small B-spline deformations.

This is non-rigid iterative closest point (ICP) registration with free-form deformations:

1. An affine map gives the initial alignment (see `affine`).
2. Four levels follow, from a coarse to a fine grid of control points. Each level repeats these steps until the mesh
   stops moving:
   a. Match the mesh and the target in both directions (see `matching`).
   b. Solve for the control point displacements that close the gaps and stretch the surface least.
   c. Limit those displacements so that the step cannot fold space, and apply the step to the mesh.
3. If triangles of the result cut each other, the last levels are repeated with a check after every step.

`propagate_landmarks` then moves the atlas's points with the deformation, and measures how well they fit the case.
The constants were chosen on twelve LIDC lungs (see docs/benchmarks.md).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.closest_points import barycentric_points, closest_barycentric_weights, closest_points
from shapemc.geometry.deformation import (
    AtlasToCase,
    BSplineStep,
    PointMap,
    control_grid_around,
    jacobians,
    spline_weights,
)
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.registration.affine import find_affine
from shapemc.registration.matching import (
    ClosestPointMatcher,
    OrientedPoints,
    distances_to_discs,
    pseudo_huber_weights,
)
from shapemc.registration.surface_samples import SurfaceSamples, Template

# Lengths are given in landmark spacings: the distance between neighbours if the structure had this many points.
# Organs of all sizes can then share one schedule.
REFERENCE_POINTS = 2000


@dataclass(frozen=True)
class BSplineLevel:
    """The settings of one resolution level. Lengths are in landmark spacings.

    Attributes:
        grid_spacing: the distance between control points.
        samples_per_point: the number of backward matches for each point of the template.
        stiffness: the weight of the surface's stretching against the gaps.
        normal_scale: the weight of normals in matching.
        tolerance: the gap above which a match counts linearly instead of quadratically.
    """

    grid_spacing: float
    samples_per_point: float
    stiffness: float
    normal_scale: float
    tolerance: float


LEVELS = (
    BSplineLevel(grid_spacing=8.0, samples_per_point=0.25, stiffness=2.0, normal_scale=3.0, tolerance=1.0),
    BSplineLevel(grid_spacing=4.0, samples_per_point=0.5, stiffness=0.6, normal_scale=2.0, tolerance=0.5),
    BSplineLevel(grid_spacing=2.2, samples_per_point=1.0, stiffness=0.15, normal_scale=1.0, tolerance=0.3),
    BSplineLevel(grid_spacing=1.3, samples_per_point=2.0, stiffness=0.03, normal_scale=0.5, tolerance=0.2),
)

# A level ends when this quantile of the movement along the normals is below this fraction of the grid spacing.
CONVERGENCE_QUANTILE = 0.99
CONVERGENCE_MOVEMENT = 0.05
MAX_STEPS_PER_LEVEL = 6

# The affine start also slides the surface along itself, so this share of its stretch and shear is penalized like that
# of the steps. A larger share follows the lobes of real lungs better, and a smaller one follows a known affine warp.
PENALIZED_AFFINE_SHARE = 0.4

FORWARD_OVERSAMPLING = 4  # mesh points choose among this many times more samples than search for a partner themselves
BACKWARD_WEIGHT = 1.5  # of all backward matches against all forward ones; they pull the mesh into rims and clefts
SOLVER_ITERATIONS = 10  # of conjugate gradients; stopping early keeps a step smooth
DAMPING = 1e-3  # the penalty on control point displacements, relative to a control point's mean influence

# A step that makes triangles intersect is scaled locally by these factors in turn, until they no longer do.
BACKTRACKING_FACTORS = (0.6, 0.4, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
MIN_BACKTRACKING_INFLUENCE = 0.01  # the B-spline weight on intersecting points above which a control point is scaled

# The measurement of a finished registration.
JACOBIAN_POINTS = 500  # the largest number of landmarks at which the Jacobian is computed
QUALITY_NORMAL_SCALE = 0.01  # in radii of the target; small, so that the match is nearly the closest point
QUALITY_SAMPLES = 3000  # of each structure, for the distance from the case to the mesh
QUALITY_CANDIDATES = 3  # the number of neighbours that the search for the closest triangle starts from
DISC_RADIUS = 1.5  # of the surface patch that a sample stands for, in sample spacings


def register_template(template: Template, target: SurfaceSamples, orientation: Affine | None = None) -> AtlasToCase:
    """Return the deformation that maps the template onto the target.

    `orientation` is the result of `find_orientation`. Without it, both must have roughly the same orientation.
    """
    if orientation is None:
        return _register_same_orientation(template, target)
    return _register_same_orientation(template, target.rotated(orientation.inverse())).then(orientation)


def _register_same_orientation(template: Template, target: SurfaceSamples) -> AtlasToCase:
    states = [RegistrationState.from_affine_alignment(template, target)]
    for level in LEVELS:
        states.append(states[-1].run_level(level))

    # Space never folds, but flat triangles can still cut each other in a thin rim. That is rare and the check is slow.
    # So only then do we go back to the last level without intersections, and repeat the others with every step checked.
    if not template.intersects_itself:
        while len(states) > 1 and states[-1].intersects_itself:
            states.pop()
    state = states[-1]
    for level in LEVELS[len(states) - 1 :]:
        state = state.run_level(level, prevent_intersections=True)
    return AtlasToCase(state.affine, state.steps)


@dataclass(frozen=True, eq=False)
class RegistrationState:
    """A registration after some of its levels.

    Attributes:
        template: the moving meshes, in their own frame.
        target: the samples of the case.
        affine: the initial alignment.
        rest_mesh: the mesh from which stretching is measured. It has only a part of the affine map's stretch and shear.
        mesh: the template's mesh after `affine` and all `steps`.
        steps: the B-spline deformations so far, in the order in which they apply.
    """

    template: Template
    target: SurfaceSamples
    affine: Affine
    rest_mesh: Mesh
    mesh: Mesh
    steps: tuple[BSplineStep, ...] = ()

    @classmethod
    def from_affine_alignment(cls, template: Template, target: SurfaceSamples) -> "RegistrationState":
        """Return the state before the first level, for a target that has the template's orientation."""
        affine = find_affine(template.samples, target)
        mesh = template.mesh.with_points(affine(template.mesh.points))
        similarity = fit_pose(template.mesh.points, mesh.points, "similarity")
        stretch = mesh.points - similarity(template.mesh.points)
        rest_mesh = mesh.with_points(mesh.points - PENALIZED_AFFINE_SHARE * stretch)
        return cls(template, target, affine, rest_mesh=rest_mesh, mesh=mesh)

    @property
    def intersects_itself(self) -> bool:
        """Whether any structure of the deformed mesh has triangles that cut each other."""
        return bool(self.template.self_intersecting_points(self.mesh.points).any())

    def run_level(self, level: BSplineLevel, *, prevent_intersections: bool = False) -> "RegistrationState":
        """Return the state after one more level."""
        template = self.template
        points_per_structure = len(self.mesh.points) / len(template.meshes)
        landmark_spacing = self.rest_mesh.spacing * np.sqrt(points_per_structure / REFERENCE_POINTS)
        sample_count = round(level.samples_per_point * max(points_per_structure, REFERENCE_POINTS))
        normal_scale = level.normal_scale * landmark_spacing
        forward_matcher = ClosestPointMatcher(self.target.subsampled(FORWARD_OVERSAMPLING * sample_count), normal_scale)
        backward_matcher = ClosestPointMatcher(self.target.subsampled(sample_count), normal_scale)
        laplacian = template.laplacian * np.float32(level.stiffness * points_per_structure / REFERENCE_POINTS)

        mesh = self.mesh
        steps = list(self.steps)
        for _ in range(MAX_STEPS_PER_LEVEL):
            forward = _forward_constraints(forward_matcher, mesh, template.structures)
            backward = _backward_constraints(backward_matcher, mesh, template.structures)
            design, gaps = _least_squares_system(
                forward, backward, len(mesh.points), level.tolerance * landmark_spacing
            )

            control_grid = control_grid_around(mesh.points, level.grid_spacing * landmark_spacing)
            control_points, basis = _active_control_points(control_grid, mesh.points)
            shifts = _solve_shifts(basis, design, gaps, laplacian, mesh.points - self.rest_mesh.points)
            step = BSplineStep.with_clipped_shifts(control_grid, control_points, shifts)
            if prevent_intersections:
                step = _backtrack_at_intersections(step, basis, template, mesh)
            steps.append(step)

            displacements = basis @ step.shifts
            normal_movement = np.abs(dot_products(displacements, mesh.point_normals))
            mesh = mesh.with_points(mesh.points + displacements)
            limit = CONVERGENCE_MOVEMENT * level.grid_spacing * landmark_spacing
            if np.quantile(normal_movement, CONVERGENCE_QUANTILE) < limit:
                break
        return replace(self, mesh=mesh, steps=tuple(steps))


class _Constraints(NamedTuple):
    """Each of n positions on the mesh should move by its gap along its direction.

    Attributes:
        corners: (n, 3) the numbers of the three mesh points that each position lies between.
        barycentric: (n, 3) the position's weights on those points.
        directions: (n, 3) outward unit vectors.
        gaps: (n,) in mm.
        weights: (n,) zero for the matches that are rejected.
    """

    corners: Ints
    barycentric: Floats
    directions: Floats
    gaps: Floats
    weights: Floats


def _forward_constraints(matcher: ClosestPointMatcher, mesh: Mesh, structures: Ints) -> _Constraints:
    """Return constraints that move each mesh point onto the tangent plane of its nearest sample."""
    matches = matcher.forward(OrientedPoints(mesh.points, mesh.point_normals, structures))
    gaps = matches.gaps(matches.target_normals)
    usable = matches.normals_agree & matches.usable_at_border(pulls_outward=gaps > 0)
    # A mesh point is written as a triangle with three equal corners, so that both directions have the same form.
    return _Constraints(
        corners=np.repeat(matches.moving_indices[:, None], 3, axis=1),
        barycentric=np.full((len(gaps), 3), 1 / 3),
        directions=matches.target_normals,
        gaps=gaps,
        weights=usable.astype(float),
    )


def _backward_constraints(matcher: ClosestPointMatcher, mesh: Mesh, structures: Ints) -> _Constraints:
    """Return constraints that move the closest position on the nearest triangle to each sample."""
    triangles = OrientedPoints(mesh.face_centres, unit_vectors(mesh.face_vectors), structures[mesh.faces[:, 0]])
    matches = matcher.backward(triangles)
    samples = matcher.target.points
    corner_points = mesh.corners.take(matches.moving_indices, axis=0)
    barycentric = closest_barycentric_weights(samples, corner_points)
    gaps = dot_products(samples - barycentric_points(barycentric, corner_points), matches.mean_normals)
    usable = matches.normals_agree & matches.usable_at_border(pulls_outward=gaps > 0)
    return _Constraints(
        corners=mesh.faces.take(matches.moving_indices, axis=0),
        barycentric=barycentric,
        directions=matches.mean_normals,
        gaps=gaps,
        weights=usable * BACKWARD_WEIGHT * len(mesh.points) / len(samples),
    )


def _least_squares_system(
    forward: _Constraints, backward: _Constraints, point_count: int, tolerance: float
) -> tuple[sparse.csr_array, Floats]:
    """Return A and b of the data term |A d − b|², where d holds the (points · 3) displacements of the mesh points.

    Gaps above `tolerance` mm count linearly. Both results are in single precision, which is faster to multiply.
    """
    joined_fields: list[Any] = [np.concatenate(pair) for pair in zip(forward, backward, strict=True)]
    constraints = _Constraints(*joined_fields)
    root_weights = np.sqrt(pseudo_huber_weights(constraints.gaps, tolerance, constraints.weights))

    # Each row has nine entries: three coordinates of three corners.
    values = np.einsum("nc,nd->ncd", constraints.barycentric * root_weights[:, None], constraints.directions)
    columns = 3 * constraints.corners[:, :, None] + np.arange(3)
    row_starts = np.arange(0, values.size + 1, 9, dtype=np.int32)
    entries = (values.astype(np.float32).ravel(), columns.astype(np.int32).ravel(), row_starts)
    design = sparse.csr_array(entries, shape=(len(root_weights), 3 * point_count))
    return design, (root_weights * constraints.gaps).astype(np.float32)


def _active_control_points(control_grid: Grid, points: Floats) -> tuple[Ints, sparse.csr_array]:
    """Return the numbers of the m control points that move any of the n points, and the (n, m) B-spline weights."""
    weights = spline_weights(control_grid, points, np.float32)
    is_active = np.zeros(weights.shape[1], bool)
    is_active[weights.indices] = True
    active = np.flatnonzero(is_active)
    new_columns = (np.cumsum(is_active, dtype=np.int32) - 1).take(weights.indices)
    return active, sparse.csr_array((weights.data, new_columns, weights.indptr), shape=(len(points), len(active)))


def _solve_shifts(
    basis: sparse.csr_array, design: sparse.csr_array, gaps: Floats, laplacian: sparse.csr_array, previous: Floats
) -> Floats:
    """Return the (m, 3) control point displacements c that reduce |A B c − b|² + (p + B c)ᵀ L (p + B c).

    B is the (points, m) B-spline `basis`, A the `design`, b the `gaps`, and L the weighted `laplacian`. The (points, 3)
    `previous` displacements p from the rest mesh are included, so that the total stretching is penalized.
    The normal equations are solved approximately by preconditioned conjugate gradients.
    """
    design_transposed = design.T
    basis_transposed = basis.T
    influence = np.tile(basis_transposed @ np.ones(basis.shape[0], np.float32), 3)
    damping = DAMPING * influence.mean()
    inverse_diagonal = 1 / (influence + influence.mean())

    # The unknowns are ordered by axis (all x, all y, all z), because three products of a sparse matrix with a vector
    # take half the time of one product with a matrix of three columns.
    def to_control_points(data_gradient: Floats, displacements: Floats) -> Floats:
        """Return Bᵀ (g + L d) for a flat (points · 3) gradient g and (3, points) displacements d."""
        per_axis = [basis_transposed @ (data_gradient[axis::3] + laplacian @ displacements[axis]) for axis in range(3)]
        return np.concatenate(per_axis)

    def hessian_product(shifts: Floats) -> Floats:
        displacements = np.stack([basis @ axis_shifts for axis_shifts in shifts.reshape(3, -1)])
        data_gradient = design_transposed @ (design @ displacements.T.ravel())
        return to_control_points(data_gradient, displacements) + damping * shifts

    shape = (len(influence), len(influence))
    hessian = LinearOperator(shape, hessian_product, dtype=np.float32)
    preconditioner = LinearOperator(shape, lambda residual: inverse_diagonal * residual, dtype=np.float32)
    right_side = to_control_points(design_transposed @ gaps, -previous.T.astype(np.float32))
    solution, _ = cg(hessian, right_side, M=preconditioner, maxiter=SOLVER_ITERATIONS)
    return solution.reshape(3, -1).T


def _backtrack_at_intersections(
    step: BSplineStep, basis: sparse.csr_array, template: Template, mesh: Mesh
) -> BSplineStep:
    """Return the step, reduced around every place where it would make triangles of the mesh cut each other."""
    for factor in BACKTRACKING_FACTORS:
        intersecting = template.self_intersecting_points(mesh.points + basis @ step.shifts)
        if not intersecting.any():
            return step
        # To stop a point completely, every control point that has any influence on it must be stopped.
        min_influence = MIN_BACKTRACKING_INFLUENCE if factor > 0 else 0
        is_responsible = basis.T @ intersecting.astype(np.float32) > min_influence
        shifts = np.where(is_responsible[:, None], np.float32(factor) * step.shifts, step.shifts)
        step = replace(step, shifts=shifts)
    return replace(step, shifts=np.zeros_like(step.shifts))


@dataclass(frozen=True, eq=False)
class PropagatedLandmarks:
    """The atlas's landmarks on one case, and how well they fit it. Distances leave out the scan's border.

    Attributes:
        points: (points, 3) the landmarks in the case's LPS mm.
        observed: (points,) false where a landmark lies beyond the scan or on its border.
        to_case: the mean and the 95th percentile of the distance from the landmarks to the case's surface, in mm.
        from_case: the same for the distance from the case's surface to the landmarks' mesh.
        least_jacobian: the smallest Jacobian determinant at the landmarks, divided by the median one.
        self_intersecting_points: the number of landmarks on triangles that cut their own structure.
    """

    points: Floats
    observed: Bools
    to_case: tuple[float, float]
    from_case: tuple[float, float]
    least_jacobian: float
    self_intersecting_points: int


def propagate_landmarks(atlas: Template, deformation: PointMap, target: SurfaceSamples) -> PropagatedLandmarks:
    """Move the atlas's landmarks with the deformation, and compare the result with the case's surface."""
    points = deformation(atlas.mesh.points)
    deformed = atlas.with_points(points)
    stride = len(points) // JACOBIAN_POINTS + 1
    determinants = np.linalg.det(jacobians(deformation, atlas.mesh.points[::stride]))
    median_determinant = np.median(determinants)

    # The deformation to a mirrored case has a negative determinant, and makes the mesh's normals point inward.
    outward_normals = np.sign(median_determinant) * deformed.mesh.point_normals
    matcher = ClosestPointMatcher(target, QUALITY_NORMAL_SCALE * target.size, exact=True)
    matches = matcher.forward(OrientedPoints(points, outward_normals, atlas.structures))
    observed = matches.is_observed
    disc_radius = DISC_RADIUS * np.sqrt(deformed.mesh.area / len(target.points))
    to_case = distances_to_discs(lengths(matches.offsets), matches.gaps(matches.target_normals), disc_radius)

    return PropagatedLandmarks(
        points=points,
        observed=observed,
        to_case=_mean_and_95th_percentile(to_case[observed] if observed.any() else to_case),
        from_case=_mean_and_95th_percentile(_distances_from_case(target, deformed)),
        least_jacobian=float((determinants / median_determinant).min()),
        self_intersecting_points=int(atlas.self_intersecting_points(points).sum()),
    )


def _distances_from_case(target: SurfaceSamples, deformed: Template) -> Floats:
    """Return the distances in mm from a subset of the case's samples to the mesh of their own structure."""
    subset = target.subsampled(QUALITY_SAMPLES)
    distances = []
    for number, mesh in enumerate(deformed.meshes):
        samples = subset.points[(subset.structures == number) & ~subset.on_border]
        closest, _ = closest_points(mesh, samples, QUALITY_CANDIDATES)
        distances.append(lengths(closest - samples))
    return np.concatenate(distances)


def _mean_and_95th_percentile(distances: Floats) -> tuple[float, float]:
    return float(distances.mean()), float(np.quantile(distances, 0.95))
