"""The solver that takes a model through a drawing.

The surface is an instance of the model plus a *detail field*, which is a smooth displacement with a Gaussian process
prior. The detail field stands for what the model cannot express, and it takes the surface through what was drawn.
It also makes the errors of neighbouring points correlated, so that a long outline does not count as more evidence
than it is.

- `coarse_fit` runs strongly regularized iterative closest point (ICP) fits from several positions.
- `refine` runs further ICP steps. Each estimates the coefficients and the pose by generalized least squares, and the
  detail field by Gaussian process regression on what they leave.
- `normal_uncertainty` gives the posterior of the surface along its normals.

Lengths are in landmark spacings (see `solver`) unless marked as mm. The constants were set by trial, on the
development cases of benchmarks/fitting.py.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

from shapemc.arrays import Floats, Ints, dot_products
from shapemc.fitting.drawing import Drawing, DrawingMatches
from shapemc.fitting.solver import GUESS_POINTS, REFERENCE_POINTS, FitState
from shapemc.geometry.affine import Affine
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.registration.matching import geman_mcclure_weights
from shapemc.registration.surface_samples import rms_radius


class DrawingStep(NamedTuple):
    """The settings of one ICP step, in landmark spacings.

    Attributes:
        noise: the standard deviation of the independent error of each gap.
        outlier_distance: the gap at which a match has a quarter of its full weight.
        point_spacing: the distance between the points of the drawing that are used.
    """

    noise: float
    outlier_distance: float
    point_spacing: float


COARSE_STEPS = tuple(DrawingStep(noise, 2 * noise, 4.0) for noise in (5.0, 3.5, 2.5, 1.8, 1.3))
MIDDLE_STEPS = tuple(DrawingStep(noise, 3.0, 2.0) for noise in (1.0, 0.7, 0.5, 0.3))
FINE_STEPS = (DrawingStep(0.2, 2.0, 1.4), DrawingStep(0.1, 1.5, 1.4), DrawingStep(0.04, 1.0, 0.9))
SHORTFALL_CORRECTIONS = 3
MAX_DRAWN_POINTS = 1000  # that one step uses

# A drawing may cover only one side of the structure. If the mean extends farther than this many radii beyond it along
# an axis, the mean is also tried shifted by a part of that length.
MIN_START_SLACK = 0.5
START_SHIFT = 0.6
MIN_START_SCALING = 0.15  # the mean is also tried at the drawing's size, if that differs by this fraction

# The cost of a coarse fit takes the gaps to have a Student's t distribution.
GAP_DEGREES_OF_FREEDOM = 3
GAP_SCALE = 0.5

# The covariance of the detail field is a Matérn kernel of smoothness 3/2.
DETAIL_DEVIATION = 0.3
DETAIL_LENGTH = 3.0
DETAIL_NORMAL_SCALE = 3.0  # the weight of normals in the kernel's distance, which lets a thin part change its thickness


@dataclass(frozen=True, eq=False)
class DetailedState:
    """An instance with its detail field, and what is needed to compute its uncertainty.

    Attributes:
        state: the instance.
        detail: (points, 3) the displacement of each of its points, in mm.
        regression: the regression of the last step, or None before any.
    """

    state: FitState
    detail: Floats
    regression: "DetailRegression | None" = None

    @classmethod
    def without_detail(cls, state: FitState) -> "DetailedState":
        return cls(state, np.zeros_like(state.points))

    @cached_property
    def mesh(self) -> Mesh:
        """The surface, in the case's frame."""
        return self.state.mesh.with_points(self.state.points + self.detail)


class DetailRegression(NamedTuple):
    """The terms of one step with n matches. L is the Cholesky factor of the covariance of their errors.

    Attributes:
        factor: (n, n) L.
        design: (n, k + p) L⁻¹ times the Jacobian of the gaps.
        kernel: (n, points) the covariance of the detail field between the matches and the mesh's points.
        normals: (n, 3) the directions of the gaps.
    """

    factor: Floats
    design: Floats
    kernel: Floats
    normals: Floats


def landmark_spacing(state: FitState) -> float:
    """Return the distance in mm between `REFERENCE_POINTS` points on each structure of the model's mean."""
    model = state.model
    area = Mesh(np.asarray(model.mean, float), np.asarray(model.domain.faces)).area
    scale = np.cbrt(abs(np.linalg.det(state.pose.matrix)))
    return float(scale * np.sqrt(area / REFERENCE_POINTS / max(len(model.domain.structures), 1)))


def point_structures(model: Model) -> Ints:
    """Return the (points,) number of the structure that each point of the model belongs to."""
    sizes = [structure.stop - structure.start for structure in model.domain.structures] or [len(model.mean)]
    return np.repeat(np.arange(len(sizes)), sizes)


class CoarseFit(NamedTuple):
    """A strongly regularized fit, and −2 times its log-probability relative to a perfect fit of the mean."""

    state: FitState
    cost: float


def centred_mean(model: Model, drawing: Drawing) -> FitState:
    """Return the model's mean in its own orientation, with the centre of its bounding box on that of the drawing."""
    scale = 1.0
    if model.align == "similarity" and rms_radius(drawing.points) > 0:
        scale = rms_radius(drawing.points) / rms_radius(model.mean)
    centre = (model.mean.min(axis=0) + model.mean.max(axis=0)) / 2
    pose = Affine(scale * np.eye(3), drawing.centre - scale * centre)
    return FitState(model, pose, np.zeros(model.rank), keeps_orientation=True)


def coarse_fit(model: Model, drawing: Drawing) -> CoarseFit:
    """Return the most probable of the coarse fits that start from several positions."""
    mean = centred_mean(model, drawing)
    spacing = landmark_spacing(mean)
    structures = point_structures(model)
    drawing = drawing.thinned(COARSE_STEPS[0].point_spacing * spacing, MAX_DRAWN_POINTS)

    fits = []
    for state in _starting_states(mean, drawing, spacing):
        for settings in COARSE_STEPS:
            matches = drawing.match(state.mesh, structures, spacing)
            root_precisions = _noise_deviations(matches, settings, spacing) ** -1
            design = state.jacobian(matches.nearest_points, matches.normals * root_precisions[:, None])
            state = state.step_with_design(design, matches.gaps * root_precisions)
        gaps = drawing.match(state.mesh, structures, spacing).gaps / spacing
        gap_costs = (GAP_DEGREES_OF_FREEDOM + 1) * np.log1p((gaps / GAP_SCALE) ** 2 / GAP_DEGREES_OF_FREEDOM)
        fits.append(CoarseFit(state, float(gap_costs.sum() + state.prior_cost - mean.prior_cost)))
    return min(fits, key=lambda fit: fit.cost)


def _starting_states(mean: FitState, drawing: Drawing, spacing: float) -> list[FitState]:
    """Return the centred mean, and other positions and sizes of it that the drawing's bounding box suggests."""
    states = [mean]
    mean_sides = np.ptp(mean.points, axis=0)
    drawn_sides = np.ptp(drawing.points, axis=0)

    # Along an axis on which the drawing is much shorter than the mean, its position in the structure is unknown.
    slack = (mean_sides - drawn_sides) / 2
    for axis in np.flatnonzero(slack > MIN_START_SLACK * mean.radius):
        for sign in (-1, 1):
            shift = sign * START_SHIFT * slack[axis] * np.eye(3)[axis]
            states.append(replace(mean, pose=mean.pose.then(Affine(np.eye(3), shift))))

    # ICP from a shape of quite another size would match the two sides of a thin part wrongly.
    scale = np.median(drawn_sides / mean_sides)
    if drawing.planes and abs(scale - 1) > MIN_START_SCALING:
        indices = np.arange(0, len(mean.points), len(mean.points) // GUESS_POINTS + 1)
        targets = drawing.centre + scale * (mean.points[indices] - drawing.centre)
        states.append(mean.step_towards(indices, targets, np.full(len(indices), spacing**-2)))
    return states


def refine(
    fit: DetailedState, drawing: Drawing, steps: tuple[DrawingStep, ...], *, moves_instance: bool = True
) -> DetailedState:
    """Return the fit after these ICP steps. Without `moves_instance`, only the detail field changes."""
    spacing = landmark_spacing(fit.state)
    structures = point_structures(fit.state.model)
    thinned = {step.point_spacing: drawing.thinned(step.point_spacing * spacing, MAX_DRAWN_POINTS) for step in steps}
    for settings in steps:
        matches = thinned[settings.point_spacing].match(fit.mesh, structures, spacing)
        deviations = np.hypot(_noise_deviations(matches, settings, spacing), drawing.noise)
        fit = _detailed_step(fit, matches, deviations, spacing, moves_instance)
    return fit


def _noise_deviations(matches: DrawingMatches, settings: DrawingStep, spacing: float) -> Floats:
    """Return the (n,) standard deviations in mm of the gaps' independent errors. Outliers get large ones."""
    weights = geman_mcclure_weights(matches.gaps, settings.outlier_distance * spacing)
    return settings.noise * spacing / np.sqrt(weights)


def _detailed_step(
    fit: DetailedState, matches: DrawingMatches, deviations: Floats, spacing: float, moves_instance: bool
) -> DetailedState:
    """Return the fit after one step, in which the gaps' independent errors have these (n,) deviations in mm."""
    state = fit.state
    normals = matches.normals.astype(np.float32)
    # If the instance moves, the detail field is estimated anew, so the gaps are measured from the instance without it.
    kept_detail = np.zeros_like(fit.detail) if moves_instance else fit.detail
    gaps = matches.gaps + dot_products(matches.interpolate(fit.detail - kept_detail), matches.normals)

    positions = (state.points - state.points.mean(axis=0)) / spacing
    features = np.hstack([positions, DETAIL_NORMAL_SCALE * state.mesh.point_normals]) / DETAIL_LENGTH
    match_features = matches.interpolate(features)
    variance = (DETAIL_DEVIATION * spacing) ** 2
    covariance = variance * _matern(match_features, match_features) * (normals @ normals.T)
    covariance[np.diag_indices(len(gaps))] += deviations**2
    factor = cholesky(covariance, lower=True, check_finite=False)

    jacobian = state.jacobian(matches.nearest_points, matches.normals)
    design = solve_triangular(factor, jacobian, lower=True, check_finite=False)
    whitened_gaps = solve_triangular(factor, gaps.astype(np.float32), lower=True, check_finite=False)
    new_state = state.step_with_design(design, whitened_gaps) if moves_instance else state

    # What the new instance leaves of the gaps is measured, because the step is linear only to first order.
    remaining = gaps - dot_products(matches.interpolate(new_state.points - state.points), matches.normals)
    amplitudes = cho_solve((factor, True), remaining.astype(np.float32), check_finite=False)
    kernel = variance * _matern(match_features, features)
    detail = kernel.T @ (amplitudes[:, None] * normals)
    if not moves_instance:
        # The mesh interpolates the field linearly between its points, and so falls short of a click on a sharp tip.
        for _ in range(SHORTFALL_CORRECTIONS):
            shortfall = remaining - dot_products(matches.interpolate(detail), matches.normals)
            detail += kernel.T @ (cho_solve((factor, True), shortfall)[:, None] * normals)
    return DetailedState(new_state, kept_detail + detail, DetailRegression(factor, design, kernel, normals))


class NormalUncertainty(NamedTuple):
    """The posterior of a surface's displacement along its normals, in mm.

    Attributes:
        factor: (m, points) the matrix W for which Wᵀ W is the covariance that the instance causes.
        detail_variances: (points,) the variance that the detail field adds.
    """

    factor: Floats
    detail_variances: Floats


def normal_uncertainty(fit: DetailedState, deviations: Floats | None = None) -> NormalUncertainty:
    """Return the uncertainty of a refined fit. (m, k + p) sampled `deviations` replace the state's own posterior."""
    assert fit.regression is not None, "A fit has an uncertainty only after a step."
    factor, design, kernel, match_normals = fit.regression
    normals = fit.mesh.point_normals.astype(np.float32)
    gains = solve_triangular(factor, kernel * (match_normals @ normals.T), lower=True, check_finite=False)
    prior_variance = (DETAIL_DEVIATION * landmark_spacing(fit.state)) ** 2
    detail_variances = (prior_variance - np.einsum("np,np->p", gains, gains)).clip(0)

    # Near the drawing, the detail field takes back any change of the instance.
    jacobian = fit.state.jacobian(np.arange(len(normals)), normals) - gains.T @ design
    if deviations is None:
        return NormalUncertainty(fit.state.covariance_factor(jacobian), detail_variances)
    return NormalUncertainty(deviations @ jacobian.T / np.sqrt(len(deviations)), detail_variances)


def _matern(first: Floats, second: Floats) -> Floats:
    """Return the (m, n) Matérn 3/2 kernel between (m, d) and (n, d) features, in single precision."""
    first = first.astype(np.float32)
    second = second.astype(np.float32)
    distances = first @ (-6 * second.T)
    distances += 3 * dot_products(first, first)[:, None]
    distances += 3 * dot_products(second, second)
    np.sqrt(distances.clip(0, out=distances), out=distances)
    kernel = np.exp(-distances)
    distances += 1
    kernel *= distances
    return kernel
