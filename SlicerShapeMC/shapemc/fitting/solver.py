"""The solver that fits a model's pose and coefficients to a surface, and the uncertainty of its result.

The fit is a maximum a posteriori (MAP) estimate, found by robust iterative closest point (ICP) steps:

1. `FitProblem.match` pairs the points of the present instance with the samples of the case.
2. Each match becomes one linear observation: a point should move by a gap along a normal. Geman-McClure weights
   reduce the precision of the matches that are far apart.
3. `FitState.gauss_newton_step` linearizes the instance in its coefficients and its pose, and conditions the
   model's prior on the observations. The posterior mean is the step, and the posterior covariance is the uncertainty.

Throughout this package, lengths that are not marked as mm are in *landmark spacings* (`FitProblem.spacing`). That is
the distance between neighbours if the structure had 2,000 evenly spread points, and about 7 mm for a lung. The same
settings then suit a lung and a hippocampus.

Constants with no other stated origin were set by trial, on the development cases of benchmarks/correction.py.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import expm

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.mesh import Mesh
from shapemc.models.conditioning import Posterior, condition
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from shapemc.registration.matching import ClosestPointMatcher, OrientedPoints, geman_mcclure_weights
from shapemc.registration.surface_samples import SurfaceSamples, rms_radius

REFERENCE_POINTS = 2000  # of each structure; their spacing is the unit of length
TARGET_SAMPLES = 12_000  # of each structure of the case that is fitted or corrected


class FitStep(NamedTuple):
    """The settings of one ICP step. Lengths are in landmark spacings.

    Attributes:
        noise: the standard deviation of a gap, if there were `REFERENCE_POINTS` independent matches. A large value
            keeps the instance near the model's mean, and a small value lets it follow the case closely.
        outlier_distance: the residual at which a match has a quarter of its full weight.
        matches: the approximate number of matches on each structure, in each direction.
    """

    noise: float
    outlier_distance: float
    matches: int


# The coarse fit is so strongly regularized that a fault in the case cannot pull it far.
COARSE_STEPS = (
    FitStep(noise=6, outlier_distance=3, matches=300),
    FitStep(noise=4, outlier_distance=2, matches=300),
    FitStep(noise=3, outlier_distance=1.5, matches=300),
    FitStep(noise=2, outlier_distance=1, matches=500),
)
GUESS_POINTS = 200  # the number of points of a first guess that start the coarse fit
GUESS_NOISE = 3  # landmark spacings: the standard deviation of those points

SEARCH_NORMAL_SCALE = 0.8  # landmark spacings: the weight of normals in the search for partners
RESIDUAL_NORMAL_SCALE = 0.5  # landmark spacings: the weight of the difference of normals in a match's residual

POSE_PRECISION = 1e-2  # of a rotation in radians and a shift in radii; it is only there to keep the system solvable
PATIENT_TILT = 0.1  # radians: the standard deviation of the orientation in which patients are scanned
ROUNDING_DAMPING = 1e-5  # a relative increase of the Hessian's diagonal, larger than the rounding error of float32

Z_90 = 1.645  # a normal distribution has 90% of its mass within this many standard deviations
MATCHING_VOLUME_ERROR = 0.1  # the error that wrong matches cause, as a fraction of the volume that was not observed
POINTS_PER_BATCH = 8192  # limits the memory of the Jacobian when the uncertainty of all points is computed


class Observations(NamedTuple):
    """Linear observations, each of which says that one point of the instance should move along one direction.

    Attributes:
        indices: (n,) the numbers of the model's points.
        directions: (n, dims) unit vectors in the case's frame.
        gaps: (n,) how far each point should move, in mm.
        precisions: (n,) the inverse variance of each gap, in 1/mm². Zero leaves an observation out.
    """

    indices: Ints
    directions: Floats
    gaps: Floats
    precisions: Floats

    @classmethod
    def from_offsets(cls, indices: Ints, offsets: Floats, precisions: Floats) -> "Observations":
        """Return one observation for each axis of each point, given the points' (n, dims) offsets to their targets."""
        count, dims = offsets.shape
        axes = np.tile(np.eye(dims), (count, 1))
        return cls(indices.repeat(dims), axes, offsets.ravel(), precisions.repeat(dims))

    def concatenate(self, other: "Observations") -> "Observations":
        """Return these observations followed by the other ones."""
        joined_fields: list[Any] = [np.concatenate(pair) for pair in zip(self, other, strict=True)]
        return Observations(*joined_fields)


class _PoseBasis(NamedTuple):
    """The parameters of a small change of pose, in the model's frame.

    The first g parameters multiply the (g, dims, dims) `generators`: the rotations about `centre`, and then the
    scaling if the model has no size of its own. The last `dims` parameters are a shift, in multiples of `radius`.
    """

    centre: Floats
    radius: float
    generators: Floats


@dataclass(frozen=True, eq=False)
class FitState:
    """One instance of a model, placed in a case. Its k coefficients and p pose parameters are the unknowns of a fit.

    Attributes:
        model: the shape model.
        pose: the map from the model's frame to the case's LPS mm.
        coefficients: (k,) in standard deviations.
        posterior: the distribution of the last step, whose covariance is that of the unknowns. None before any step.
        keeps_orientation: whether a prior holds the pose near the model's own orientation. This is needed if there
            are too few points to tell a rotation from a change of shape.
    """

    model: Model
    pose: Affine
    coefficients: Floats
    posterior: Posterior | None = None
    keeps_orientation: bool = False

    @classmethod
    def from_mean(cls, model: Model, source_points: Floats, target_points: Floats) -> "FitState":
        """Return the mean shape, in the pose that best maps its (n, dims) source points to the target points."""
        pose = fit_pose(source_points, target_points, "similarity" if model.align == "similarity" else "rigid")
        return cls(model, pose, np.zeros(model.rank))

    @cached_property
    def shape(self) -> Floats:
        """The (points, dims) instance in the model's frame."""
        return self.model.instance(self.coefficients)

    @cached_property
    def points(self) -> Floats:
        """The (points, dims) instance in the case's frame."""
        return self.pose(self.shape)

    @cached_property
    def mesh(self) -> Mesh:
        """The instance in the case's frame. It has no faces if the model has none."""
        faces = self.model.domain.faces
        return Mesh(self.points, np.empty((0, 3), int) if faces is None else faces)

    @cached_property
    def radius(self) -> float:
        """The root mean square distance of the points from their centroid, in the case's mm."""
        return rms_radius(self.points)

    @property
    def prior_cost(self) -> float:
        """−2 times the log-probability of the coefficients, up to a constant."""
        return float(-2 * self.model.prior.log(self.coefficients))

    def gauss_newton_step(self, observations: Observations) -> "FitState":
        """Return the most probable state given the observations, with the instance linearized at this state."""
        root_precisions = np.sqrt(observations.precisions)
        design = self.jacobian(observations.indices, observations.directions * root_precisions[:, None])
        return self.step_with_design(design, root_precisions * observations.gaps)

    def step_with_design(self, design: Floats, gaps: Floats) -> "FitState":
        """Return the state after one step, given the (n, k + p) Jacobian of n gaps whose errors are standard normal."""
        prior_mean, prior_precisions = self.prior_of_step()
        posterior = condition(
            design,
            gaps,
            prior_mean=prior_mean,
            prior_precisions=prior_precisions,
            damping=ROUNDING_DAMPING,
        )
        return self.moved_by(posterior.mean, posterior)

    def moved_by(self, step: Floats, posterior: Posterior | None = None) -> "FitState":
        """Return the state with a (k + p,) step added to its coefficients and its pose."""
        coefficient_step, pose_step = np.split(step, [self.model.rank])
        pose = self._pose_change(pose_step).then(self.pose)
        return replace(self, pose=pose, coefficients=self.coefficients + coefficient_step, posterior=posterior)

    def step_towards(self, indices: Ints, targets: Floats, precisions: Floats) -> "FitState":
        """Return the state after one step that moves the points `indices` towards their (n, dims) targets."""
        return self.gauss_newton_step(Observations.from_offsets(indices, targets - self.points[indices], precisions))

    def jacobian(self, indices: Ints, directions: Floats) -> Floats:
        """Return the (n, k + p) derivatives of the positions of the points `indices` along their (n, dims) directions.

        The result has the precision of the model's basis. Single precision makes a fit twice as fast.
        """
        model = self.model
        dtype = model.basis.dtype
        model_directions = directions @ self.pose.matrix
        count, dims = model_directions.shape

        # A sparse product picks each point's rows of the basis and projects them on its direction, without a copy.
        basis_rows = (dims * indices[:, None] + np.arange(dims)).ravel()
        row_starts = np.arange(0, model_directions.size + 1, dims)
        entries = (model_directions.astype(dtype).ravel(), basis_rows, row_starts)
        by_coefficients = sparse.csr_array(entries, shape=(count, model.mean.size)) @ model.basis
        by_coefficients *= model.deviations.astype(dtype)

        centre, radius, generators = self._pose_basis
        velocities = (self.shape[indices] - centre) @ generators.swapaxes(1, 2)
        by_rotation = np.einsum("gni,ni->ng", velocities, model_directions)
        by_shift = radius * model_directions
        return np.concatenate([by_coefficients, by_rotation, by_shift], axis=1, dtype=dtype)

    def covariance_factor(self, jacobian: Floats) -> Floats:
        """Return the (k + p, n) matrix W for which Wᵀ W is the covariance of n quantities that have this Jacobian."""
        assert self.posterior is not None, "A state has an uncertainty only after a step."
        return self.posterior.covariance_factor(jacobian)

    def standard_deviations(self, jacobian: Floats) -> Floats:
        """Return the (n,) posterior standard deviations of the quantities that have this (n, k + p) Jacobian."""
        return np.linalg.norm(self.covariance_factor(jacobian), axis=0)

    def prior_of_step(self) -> tuple[Floats, Floats]:
        """Return the (k + p,) mean and the (k + p,) precisions of the Gaussian prior of a step from this state."""
        # If the model has a kernel density, `bound` replaces it by a Gaussian that touches it at these coefficients.
        centre, deviations = self.model.prior.gaussian_lower_bound(self.coefficients)
        generators = self._pose_basis.generators
        pose_mean = np.zeros(len(generators) + self.shape.shape[1])
        pose_precisions = np.full(len(pose_mean), POSE_PRECISION)
        if self.keeps_orientation:
            rotation = self.pose.matrix / np.cbrt(np.linalg.det(self.pose.matrix))
            angles = np.tensordot(generators[:3], rotation) / 2  # radians about each axis, for a small rotation
            # This is the product of two Gaussians: the weak one at no step, and one at the step that undoes the angles.
            pose_precisions[:3] += PATIENT_TILT**-2
            pose_mean[:3] = -angles * PATIENT_TILT**-2 / pose_precisions[:3]
        mean = np.concatenate([centre - self.coefficients, pose_mean])
        return mean, np.concatenate([deviations**-2, pose_precisions])

    @cached_property
    def _pose_basis(self) -> _PoseBasis:
        identity = np.eye(self.shape.shape[1])
        generators = [np.outer(first, second) - np.outer(second, first) for first, second in combinations(identity, 2)]
        if self.model.align == "similarity":
            generators.append(identity)
        return _PoseBasis(self.shape.mean(axis=0), rms_radius(self.shape), np.array(generators))

    def _pose_change(self, step: Floats) -> Affine:
        """Return the transform, in the model's frame, that the (p,) pose parameters describe."""
        centre, radius, generators = self._pose_basis
        amounts, shift = np.split(step, [len(generators)])
        matrix = expm(np.tensordot(amounts, generators, 1))
        return Affine(matrix, centre - matrix @ centre + radius * shift)


class ExcludedPoints(NamedTuple):
    """The parts of both surfaces that a fit must ignore.

    Attributes:
        points: (points,) true for the excluded points of the model.
        samples: (samples,) true for the excluded samples of the case.
    """

    points: Bools
    samples: Bools

    def union(self, other: "ExcludedPoints") -> "ExcludedPoints":
        return ExcludedPoints(self.points | other.points, self.samples | other.samples)

    def shares_samples_with(self, other: "ExcludedPoints") -> bool:
        return bool((self.samples & other.samples).any())


@dataclass(frozen=True, eq=False)
class SurfaceMatches:
    """The usable matches between a model's mesh and the samples of a case.

    Attributes:
        point_indices: (n,) the model's point of each match.
        sample_indices: (n,) the case's sample of each match.
        directions: (n, 3) outward unit vectors.
        gaps: (n,) how far each point must move along its direction to reach its sample, in mm.
        residuals: (n,) how poor each match is, in mm. This combines the gap, the distance between the partners along
            the surface, and the difference of their normals.
    """

    point_indices: Ints
    sample_indices: Ints
    directions: Floats
    gaps: Floats
    residuals: Floats

    def weights(self, outlier_distance: float, excluded: ExcludedPoints | None = None) -> Floats:
        """Return (n,) robust weights for an `outlier_distance` in mm. A match with an excluded partner has weight 0."""
        weights = geman_mcclure_weights(self.residuals, outlier_distance)
        if excluded is None:
            return weights
        is_excluded = excluded.points[self.point_indices] | excluded.samples[self.sample_indices]
        return np.where(is_excluded, 0.0, weights)


@dataclass(frozen=True, eq=False)
class FitProblem:
    """A model of surfaces, and the case that it is to be fitted to.

    Attributes:
        model: the shape model.
        target: the samples of the case's surfaces, with the structures in the model's order.
        min_spacing: a lower limit for `spacing`, in mm.
    """

    model: Model
    target: SurfaceSamples
    min_spacing: float = 0.0

    @cached_property
    def structures(self) -> Ints:
        """(points,) the number of the structure that each point of the model belongs to."""
        sizes = [len(mesh.points) for mesh in self.model.domain.meshes(self.model.mean)]
        return np.repeat(np.arange(len(sizes)), sizes)

    @property
    def structure_count(self) -> int:
        return int(self.structures[-1]) + 1

    @cached_property
    def mean_mesh(self) -> Mesh:
        """The model's mean surface, in the model's frame."""
        return Mesh(np.asarray(self.model.mean, float), np.asarray(self.model.domain.faces))

    @cached_property
    def spacing(self) -> float:
        """The landmark spacing in mm: that of `REFERENCE_POINTS` points on a mean structure of the case's size."""
        scale = self.target.size / rms_radius(self.mean_mesh.points)
        area_per_point = self.mean_mesh.area / REFERENCE_POINTS / self.structure_count
        return max(float(scale * np.sqrt(area_per_point)), self.min_spacing)

    def split_by_structure(self) -> list["FitProblem"]:
        """Return one problem for each structure, in which all the model's modes serve that structure alone.

        All get the landmark spacing of the largest structure, because a small one is not segmented more finely.
        """
        problems = []
        for number, mesh in enumerate(self.model.domain.meshes(self.model.mean)):
            basis_rows = (self.structures == number).repeat(3)
            model = replace(self.model, mean=mesh.points, basis=self.model.basis[basis_rows], domain=Domain(mesh.faces))
            problems.append(FitProblem(model, self.target.of_structure(number)))
        largest_spacing = max(problem.spacing for problem in problems)
        return [replace(problem, min_spacing=largest_spacing) for problem in problems]

    def coarse_fit(self, guess: Floats) -> FitState:
        """Return a strongly regularized fit that starts from a rough guess of the model's (points, 3) in the case."""
        indices = np.arange(0, len(guess), len(guess) // GUESS_POINTS + 1)
        precisions = np.full(len(indices), (GUESS_NOISE * self.spacing) ** -2)
        state = FitState.from_mean(self.model, self.model.mean, guess)
        state = state.step_towards(indices, guess[indices], precisions)
        for settings in COARSE_STEPS:
            state = self.step(state, settings)
        return state

    def step(self, state: FitState, settings: FitStep) -> FitState:
        """Return the state after one ICP step."""
        matches = self.match(state.mesh, settings.matches)
        return state.gauss_newton_step(self.observations(matches, settings))

    def match(self, mesh: Mesh, count: int) -> SurfaceMatches:
        """Match a mesh of the model's points with the case: about `count` matches a structure in each direction."""
        total = count * self.structure_count
        point_subset = np.arange(0, len(mesh.points), max(1, len(mesh.points) // total))
        sample_subset = np.arange(0, len(self.target.points), max(1, len(self.target.points) // total))
        # Points beyond the scan would be dropped below in any case, and they are the slowest to search for.
        point_subset = point_subset[self.target.inside_scan(mesh.points[point_subset])]
        moving = OrientedPoints(mesh.points, mesh.point_normals, self.structures)
        matches = self._matcher.both_ways(moving, point_subset, sample_subset)

        directions = matches.mean_normals
        gaps = matches.gaps(directions)
        # Partners may lie up to one edge of the mesh apart along the surface, even in a perfect fit.
        tangential_excess = (lengths(matches.offsets - gaps[:, None] * directions) - mesh.spacing).clip(0)
        normal_differences = lengths(matches.moving_normals - matches.target_normals)
        normal_mismatch = RESIDUAL_NORMAL_SCALE * self.spacing * normal_differences
        residuals = np.sqrt(gaps**2 + tangential_excess**2 + normal_mismatch**2)

        usable = matches.usable_at_border(pulls_outward=(gaps > 0) & matches.is_forward)
        return SurfaceMatches(
            point_indices=matches.moving_indices[usable],
            sample_indices=matches.target_indices[usable],
            directions=directions[usable],
            gaps=gaps[usable],
            residuals=residuals[usable],
        )

    def observations(
        self, matches: SurfaceMatches, settings: FitStep, excluded: ExcludedPoints | None = None
    ) -> Observations:
        """Return the matches as observations with robust precisions.

        All matches together count as `REFERENCE_POINTS` independent observations, whatever their number is.
        """
        weights = matches.weights(settings.outlier_distance * self.spacing, excluded)
        precisions = weights * REFERENCE_POINTS / (2 * settings.matches) / (settings.noise * self.spacing) ** 2
        return Observations(matches.point_indices, matches.directions, matches.gaps, precisions)

    @cached_property
    def _matcher(self) -> ClosestPointMatcher:
        return ClosestPointMatcher(self.target, SEARCH_NORMAL_SCALE * self.spacing)


class FittedShape(NamedTuple):
    """A finished fit, to a surface or to points. `shapemc.Fit` explains the attributes.

    A fit to a drawing also has the (m, points) `normal_factor` W, for which Wᵀ W is the covariance along the normals.
    """

    state: FitState
    detailed: Mesh
    observed: Bools
    uncertainty: Floats
    volume: float
    volume_interval: tuple[float, float]
    notes: tuple[str, ...] = ()
    normal_factor: Floats | None = None


def point_uncertainty(state: FitState, reported_points: Floats | None = None) -> Floats:
    """Return the (points,) standard deviations in mm: along the normal or, for a model without faces, along each axis.

    The variance is the sum of the posterior variance and the model's noise. If the (points, dims) `reported_points`
    that the user gets differ from the state's own points, the squared difference is added.
    """
    count, dims = state.points.shape
    offsets = np.zeros((count, dims)) if reported_points is None else reported_points - state.points
    if len(state.mesh.faces) and dims == 3:
        direction_fields = [state.mesh.point_normals]
    else:
        direction_fields = [np.tile(axis, (count, 1)) for axis in np.eye(dims)]

    squared_scale = abs(np.linalg.det(state.pose.matrix)) ** (2 / dims)
    variances = np.full(count, state.model.noise * squared_scale)
    for directions in direction_fields:
        for batch in np.array_split(np.arange(count), count // POINTS_PER_BATCH + 1):
            deviations = state.standard_deviations(state.jacobian(batch, directions[batch]))
            bias = dot_products(offsets[batch], directions[batch])
            variances[batch] += (deviations**2 + bias**2) / len(direction_fields)
    return np.sqrt(variances)


def volume_interval(
    state: FitState, litres: float, unobserved_litres: float, calibration: float = 1.0
) -> tuple[float, float]:
    """Return the 90% interval around a volume, a part of which was predicted. Without faces it is (NaN, NaN).

    Its width is multiplied by `calibration`.
    """
    mesh = state.mesh
    if not len(mesh.faces):
        return np.nan, np.nan
    # The volume changes by each point's share of the area, times its displacement along the normal.
    area_vectors = mesh.sum_at_points(mesh.face_vectors) / 3
    volume_gradient = state.jacobian(np.arange(len(mesh.points)), area_vectors).sum(axis=0)
    posterior_error = state.standard_deviations(volume_gradient[None])[0] / 1e6
    # The posterior assumes that the matches are right, so their error is added.
    half_width = Z_90 * calibration * float(np.hypot(posterior_error, MATCHING_VOLUME_ERROR * unobserved_litres))
    return max(litres - half_width, 0.0), litres + half_width
