"""Deformable registration of a template to a case, by a composition of small B-spline deformations.

This is non-rigid iterative closest point (ICP) registration with free-form deformations:

1. An affine map gives the initial alignment (see `affine`).
2. The coarse stage registers a coarse copy of the template. The template's own points are then moved once.
3. The fine stage registers the template itself.
4. If triangles of the result cut each other, the work is repeated with a check after every step.

Each stage has a few levels, from a coarse to a fine grid of control points. A level usually takes one step, and takes
more only while a part of the mesh still moves far. A step does the following:

a. Match the mesh and the target in both directions (see `matching`). Partners that are still close stay together.
b. Solve for the control point displacements that close the gaps and stretch the surface least (see `bspline_solver`).
c. Limit those displacements so that the step cannot fold space, and apply the step to the mesh.

`propagate_landmarks` then moves the atlas's points with the deformation, and measures how well they fit the case.
The constants were chosen on twelve LIDC lungs and thirteen hippocampi (see docs/benchmarks.md).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Bools, Floats, dot_products, lengths, unit_vectors
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.closest_points import closest_points
from shapemc.geometry.deformation import AtlasToCase, BSplineStep, PointMap, control_grid_around, jacobians
from shapemc.geometry.mesh import Mesh
from shapemc.registration.affine import find_affine
from shapemc.registration.bspline_solver import data_term, solve_step
from shapemc.registration.matching import ClosestPointMatcher, Matches, OrientedPoints, distances_to_discs
from shapemc.registration.surface_samples import SurfaceSamples, Template

# Lengths are given in landmark spacings: the distance between neighbours if the structure had this many points.
# Organs of all sizes can then share one schedule.
REFERENCE_POINTS = 2000


class BSplineLevel(NamedTuple):
    """The settings of one resolution level.

    Attributes:
        grid_spacing: the distance between control points, in landmark spacings.
        stiffness: the weight of the surface's stretching against the gaps.
    """

    grid_spacing: float
    stiffness: float


@dataclass(frozen=True)
class Stage:
    """Levels that move the same mesh and share their matches. Lengths are in landmark spacings.

    Attributes:
        levels: from coarse to fine.
        backward_samples: the number of samples that search for a triangle, per `REFERENCE_POINTS` points.
        forward_samples: the number of samples among which the mesh's points choose, per `REFERENCE_POINTS` points.
        normal_scale: the weight of normals in matching.
        keep_distance: partners search again if they are farther apart than this, counting their normals.
        tolerance: the gap above which a match counts linearly instead of quadratically.
    """

    levels: tuple[BSplineLevel, ...]
    backward_samples: int
    forward_samples: int
    normal_scale: float
    keep_distance: float
    tolerance: float


COARSE_STAGE = Stage(
    levels=(BSplineLevel(7.0, stiffness=4.2), BSplineLevel(3.3, stiffness=1.05)),
    backward_samples=800,
    forward_samples=1000,
    normal_scale=1.5,
    keep_distance=1.0,
    tolerance=1.0,
)
FINE_STAGE = Stage(
    levels=(BSplineLevel(1.9, stiffness=0.18), BSplineLevel(1.3, stiffness=0.045), BSplineLevel(0.9, stiffness=0.022)),
    backward_samples=4000,
    forward_samples=8000,
    normal_scale=0.5,
    keep_distance=0.6,
    tolerance=0.4,
)

# A partner may be this fraction farther away than the nearest one. Only its tangent plane matters, so the fit is nearly
# that of an exact search.
SEARCH_SLACK = 1.5

# A level ends when this share of the points move along their normals by less than this fraction of the grid spacing.
CONVERGED_SHARE = 0.998
CONVERGENCE_MOVEMENT = 0.25
MAX_STEPS_PER_LEVEL = 6

# The affine start also slides the surface along itself, so this share of its stretch and shear is penalized like that
# of the steps. A larger share follows the lobes of real lungs better, and a smaller one follows a known affine warp.
PENALIZED_AFFINE_SHARE = 0.4

# A step that makes triangles intersect is scaled locally by these factors in turn, until they no longer do.
BACKTRACKING_FACTORS = (0.6, 0.4, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
MIN_BACKTRACKING_INFLUENCE = 0.01  # the B-spline weight on intersecting points above which a control point is scaled

# The measurement of a finished registration.
JACOBIAN_POINTS = 500  # the largest number of landmarks at which the Jacobian is computed
QUALITY_NORMAL_SCALE = 0.01  # in radii of the target; small, so that the match is nearly the closest point
QUALITY_SAMPLES = 2100  # of each structure; this is every 11th sample, so most of them were not used for the fit
QUALITY_CANDIDATES = 3  # the number of neighbours that the search for the closest triangle starts from
DISC_RADIUS = 1.5  # of the surface patch that a sample stands for, in sample spacings


class _Registration(NamedTuple):
    """A deformation, the (points, 3) positions to which it moves the template, and which of them lie in a fold."""

    deformation: AtlasToCase
    points: Floats
    is_intersecting: Bools


def register_template(template: Template, target: SurfaceSamples, orientation: Affine | None = None) -> AtlasToCase:
    """Return the deformation that maps the template onto the target.

    `orientation` is the result of `find_orientation`. Without it, both must have roughly the same orientation.
    """
    return _register(template, target, orientation).deformation


def register_landmarks(
    atlas: Template, template: Template, target: SurfaceSamples, orientation: Affine
) -> tuple[AtlasToCase, "PropagatedLandmarks"]:
    """Return the results of `register_template` and `propagate_landmarks`, without doing their common work twice.

    `template` is the atlas itself, or a coarser copy of it.
    """
    deformation, points, is_intersecting = _register(template, target, orientation)
    if template is not atlas:
        points = deformation(atlas.mesh.points)
        is_intersecting = atlas.self_intersecting_points(points, only_thin_parts=not template.intersects_itself)
    return deformation, _measure_landmarks(atlas, deformation, target, points, is_intersecting)


def _register(template: Template, target: SurfaceSamples, orientation: Affine | None) -> _Registration:
    if orientation is not None:
        deformation, points, is_intersecting = _register(template, target.rotated(orientation.inverse()), None)
        return _Registration(deformation.then(orientation), orientation(points), is_intersecting)

    coarse = register_coarsely(template, target)
    deformation, points = run_stage(FINE_STAGE, template, target, coarse)
    is_intersecting = template.self_intersecting_points(points, only_thin_parts=not template.intersects_itself)
    if not is_intersecting.any() or template.intersects_itself:
        return _Registration(deformation, points, is_intersecting)

    # Space never folds, but flat triangles can still cut each other in a thin rim. That is rare and the check is slow.
    # So only then do we go back to the last stage without intersections, and check every step from there on.
    if template.self_intersecting_points(coarse(template.mesh.points), only_thin_parts=True).any():
        coarse, _ = run_stage(COARSE_STAGE, template, target, AtlasToCase(coarse.affine), prevent_intersections=True)
    deformation, points = run_stage(FINE_STAGE, template, target, coarse, prevent_intersections=True)
    return _Registration(deformation, points, template.self_intersecting_points(points))


def register_coarsely(template: Template, target: SurfaceSamples) -> AtlasToCase:
    """Return the affine map and the coarse stage's steps, to a target that has the template's orientation."""
    start = AtlasToCase(find_affine(template.samples, target))
    deformation, _ = run_stage(COARSE_STAGE, template.coarse, target, start)
    return deformation


def run_stage(
    stage: Stage, template: Template, target: SurfaceSamples, start: AtlasToCase, *, prevent_intersections: bool = False
) -> tuple[AtlasToCase, Floats]:
    """Return `start` with the stage's steps added, and the (points, 3) positions to which it moves the template."""
    rest_mesh = _rest_mesh(template.mesh, start.affine)
    density = len(template.mesh.points) / len(template.meshes) / REFERENCE_POINTS
    landmark_spacing = rest_mesh.spacing * np.sqrt(density)
    partners = _Partners(stage, template, target, landmark_spacing, sample_factor=max(density, 1))

    mesh = template.mesh.with_points(start(template.mesh.points))
    steps = list(start.steps)
    for level in stage.levels:
        laplacian = template.laplacian * np.float32(level.stiffness * density)
        grid_spacing = level.grid_spacing * landmark_spacing
        for _ in range(MAX_STEPS_PER_LEVEL):
            data = data_term(mesh, *partners.match(mesh), stage.tolerance * landmark_spacing)
            control_grid = control_grid_around(mesh.points, grid_spacing)
            step = solve_step(control_grid, mesh.points, data, laplacian, mesh.points - rest_mesh.points)
            if prevent_intersections:
                step = _backtrack_at_intersections(step, template, mesh.points)
            steps.append(step)

            points = step(mesh.points)
            normal_movement = np.abs(dot_products(points - mesh.points, mesh.point_normals))
            mesh = mesh.with_points(points)
            if np.mean(normal_movement < CONVERGENCE_MOVEMENT * grid_spacing) > CONVERGED_SHARE:
                break
    return AtlasToCase(start.affine, tuple(steps)), mesh.points


def _rest_mesh(mesh: Mesh, affine: Affine) -> Mesh:
    """Return the mesh from which stretching is measured. It has only a part of the affine map's stretch and shear."""
    points = affine(mesh.points)
    stretch = points - fit_pose(mesh.points, points, "similarity")(mesh.points)
    return mesh.with_points(points - PENALIZED_AFFINE_SHARE * stretch)


class _Partners:
    """The matches between a moving mesh and the target, which are carried from each step of a stage to the next."""

    def __init__(
        self, stage: Stage, template: Template, target: SurfaceSamples, landmark_spacing: float, sample_factor: float
    ) -> None:
        normal_scale = stage.normal_scale * landmark_spacing
        forward_samples = target.subsampled(round(sample_factor * stage.forward_samples))
        backward_samples = target.subsampled(round(sample_factor * stage.backward_samples))
        self._forward_matcher = ClosestPointMatcher(forward_samples, normal_scale, slack=SEARCH_SLACK)
        self._backward_matcher = ClosestPointMatcher(backward_samples, normal_scale, slack=SEARCH_SLACK)
        self._keep_distance = stage.keep_distance * landmark_spacing
        self._point_structures = template.structures
        self._face_structures = template.structures[template.mesh.faces[:, 0]]
        self._matches: tuple[Matches, Matches] | None = None

    def match(self, mesh: Mesh) -> tuple[Matches, Matches]:
        """Return the forward matches of the mesh's points, and the backward matches with its triangles."""
        points = OrientedPoints(mesh.points, mesh.point_normals, self._point_structures)
        triangles = OrientedPoints(mesh.face_centres, unit_vectors(mesh.face_vectors), self._face_structures)
        if self._matches is None:
            forward = self._forward_matcher.forward(points)
            backward = self._backward_matcher.backward(triangles)
        else:
            forward = self._forward_matcher.updated(self._matches[0], points, self._keep_distance)
            backward = self._backward_matcher.updated(self._matches[1], triangles, self._keep_distance)
        self._matches = (forward, backward)
        return forward, backward


def _backtrack_at_intersections(step: BSplineStep, template: Template, points: Floats) -> BSplineStep:
    """Return the step, reduced around every place where it would make triangles of the mesh cut each other."""
    for factor in BACKTRACKING_FACTORS:
        intersecting = template.self_intersecting_points(step(points), only_thin_parts=True)
        if not intersecting.any():
            return step
        # To stop a point completely, every control point that has any influence on it must be stopped.
        min_influence = MIN_BACKTRACKING_INFLUENCE if factor > 0 else 0
        is_responsible = step.influences(points[intersecting]) > min_influence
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
    return _measure_landmarks(atlas, deformation, target, points, atlas.self_intersecting_points(points))


def _measure_landmarks(
    atlas: Template, deformation: PointMap, target: SurfaceSamples, points: Floats, is_intersecting: Bools
) -> PropagatedLandmarks:
    """Compare the (points, 3) positions to which the deformation moves the atlas with the case's surface."""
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
        self_intersecting_points=int(is_intersecting.sum()),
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
