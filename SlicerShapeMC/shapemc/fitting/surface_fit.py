"""Fitting a model to the surface of a case, and predicting the part that the scan cut off.

1. A model with few modes is extended with local modes (see `working_model`).
2. The initial alignment finds the pose, and refuses a different organ (see `initial_alignment`).
3. Ten ICP steps with decreasing noise refine the pose and the coefficients (see `solver`).
4. If the model was extended, the user's own model is refined in the same way, because the result must be an instance
   of it. The volume and the uncertainty still come from the extended model.
5. A thin-plate refinement adds the detail that the model cannot express (see `thin_plate`).

Where the scan cuts the structure off, the border is an inequality constraint: the structure extends past it by an
unknown length. The most probable shape would end exactly at the border, and so would be too small. The later steps
therefore move to the *mean* of all shapes that contain the border. That mean is approximated by expectation
propagation, which replaces each inequality by a Gaussian pseudo-observation.

Lengths are in landmark spacings unless marked as mm. The constants were set by trial, on the development cases of
benchmarks/fitting.py.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_ndtr

from shapemc.arrays import Bools, Floats, Ints, dot_products
from shapemc.fitting.initial_alignment import initial_alignment
from shapemc.fitting.solver import (
    REFERENCE_POINTS,
    TARGET_SAMPLES,
    FitProblem,
    FitState,
    FitStep,
    FittedShape,
    Observations,
    point_uncertainty,
    volume_interval,
)
from shapemc.fitting.thin_plate import thin_plate_refinement
from shapemc.fitting.working_model import extend_with_local_modes, flatten_spectrum, to_single_precision
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.model import Model
from shapemc.progress import Progress
from shapemc.registration.matching import ClosestPointMatcher, OrientedPoints
from shapemc.registration.surface_samples import SurfaceSamples

OUTLIER_DISTANCE = 2.0  # large, because `fit` takes the case's surface as true
EARLY_STEP = FitStep(noise=1.5, outlier_distance=OUTLIER_DISTANCE, matches=1000)
MIDDLE_STEP = FitStep(noise=1.0, outlier_distance=OUTLIER_DISTANCE, matches=REFERENCE_POINTS)
FINAL_STEP = FitStep(noise=0.7, outlier_distance=OUTLIER_DISTANCE, matches=REFERENCE_POINTS)
STEPS = (EARLY_STEP,) * 3 + (MIDDLE_STEP,) * 4 + (FINAL_STEP,) * 3

# For a cut-off case this replaces the middle and final steps. A closer fit to the visible part predicts the rest worse.
CUT_OFF_STEP = FitStep(noise=1.6, outlier_distance=OUTLIER_DISTANCE, matches=1000)

BORDER_WIDTH = 0.4  # smoothing rounds the surface off up to this distance from the scan's border
BORDER_NORMAL_SCALE = 3.0  # the weight of normals when samples on the border are matched
BORDER_NOISE = 0.15  # the standard deviation of the border's position
MAX_BORDER_CONSTRAINTS = 80

# The rim of the cut face lies on the true surface, and not inside it. As a constraint it would widen the shape towards
# the border, and so enlarge the predicted part. Samples within this distance of the anatomy are therefore not used.
RIM_WIDTH = 1.2
MAX_RIM_SHARE = 0.7  # of the largest such distance, so that a small cut face keeps its middle

# The posterior is too sure of what lies behind a wide cut face, and too unsure behind a narrow one. The volume's
# interval is multiplied by a factor that depends on the share of the surface on the border. The factors were chosen so
# that about 90% of the intervals hold, on left-out training cases and on the development cases.
BORDER_SHARES = (0.09, 0.19)
INTERVAL_FACTORS = (0.6, 1.85)

PROPAGATION_SWEEPS = 20
MAX_VIOLATION = 5  # standard deviations; a constraint that is violated by more was matched wrongly
MIN_CAVITY_PRECISION = 1e-12  # 1/mm², prevents a division by zero
MIN_SITE_PRECISION = 1e-9  # 1/mm², prevents a division by zero


def fit_surfaces(
    model: Model, surfaces: Sequence[StructureSurface], masks: Sequence[Mask], progress: Progress
) -> FittedShape:
    """Fit the model to one surface for each of its structures.

    `masks` holds the structures' voxels if the case is an image, and is empty otherwise.
    """
    target = SurfaceSamples.from_surfaces(surfaces, TARGET_SAMPLES)
    extended_model = extend_with_local_modes(model)
    if target.on_border.any():
        extended_model = flatten_spectrum(extended_model)
    problem = _widen_border(FitProblem(to_single_precision(extended_model), target))
    extended_state = _refine(problem, initial_alignment(problem), progress)

    # The leading modes of the extended model are the user's, but their standard deviations may differ.
    amplitudes = extended_state.coefficients * extended_model.deviations
    state = FitState(model, extended_state.pose, amplitudes[: model.rank] / model.deviations)
    if extended_model.rank > model.rank:
        state = _refine(FitProblem(model, problem.target), state, progress)

    detailed = thin_plate_refinement(problem, extended_state.mesh, outlier_distance=OUTLIER_DISTANCE)
    if masks:
        volume = _voxel_and_predicted_volume(masks, surfaces, model.domain.meshes(detailed.points))
    else:
        volume = detailed.volume
    unobserved_volume = volume - sum(surface.mesh.volume for surface in surfaces)
    border_share = problem.target.on_border.mean()
    calibration = float(np.interp(border_share, BORDER_SHARES, INTERVAL_FACTORS)) if border_share else 1.0
    return FittedShape(
        state=state,
        detailed=detailed,
        observed=_observed_points(detailed.points, target, problem.spacing),
        uncertainty=point_uncertainty(extended_state, reported_points=state.points),
        volume=volume / 1e6,
        volume_interval=volume_interval(extended_state, volume / 1e6, unobserved_volume / 1e6, calibration),
    )


def _widen_border(problem: FitProblem) -> FitProblem:
    """Return the problem in which the samples next to the scan's border also count as border."""
    target = problem.target
    if not target.on_border.any():
        return problem
    border_tree = kd_tree(target.points[target.on_border])
    distances, _ = border_tree.query(target.points, distance_upper_bound=BORDER_WIDTH * problem.spacing)
    return FitProblem(problem.model, replace(target, on_border=np.isfinite(distances)))


def _refine(problem: FitProblem, state: FitState, progress: Progress) -> FitState:
    """Return the state after all `STEPS`."""
    border_samples = _constraining_samples(problem)
    for done, settings in enumerate(STEPS):
        progress("Fitting", done, len(STEPS))
        if len(border_samples) and settings != EARLY_STEP:
            state = _step_with_border_constraints(problem, state, border_samples)
        else:
            state = problem.step(state, settings)
    progress("Fitting", len(STEPS), len(STEPS))
    return state


def _constraining_samples(problem: FitProblem) -> Ints:
    """Return the numbers of some samples on the scan's border, which must lie inside the shape."""
    target = problem.target
    samples = np.flatnonzero(target.on_border)
    if not len(samples):
        return samples
    distances, _ = kd_tree(target.points[~target.on_border]).query(target.points[samples])
    samples = samples[distances >= min(RIM_WIDTH * problem.spacing, MAX_RIM_SHARE * distances.max())]
    return samples[:: len(samples) // MAX_BORDER_CONSTRAINTS + 1]


def _step_with_border_constraints(problem: FitProblem, state: FitState, border_samples: Ints) -> FitState:
    """Return the state after one ICP step towards the mean of all shapes that contain the scan's border."""
    target = problem.target
    mesh = state.mesh

    # First find the posterior given the anatomical surface alone.
    matches = problem.match(mesh, CUT_OFF_STEP.matches)
    anatomy = problem.observations(matches, CUT_OFF_STEP)
    anatomy.precisions[target.on_border[matches.sample_indices]] = 0
    unconstrained = state.gauss_newton_step(anatomy)

    # Each border sample requires that its partner on the mesh lies outside it.
    matcher = ClosestPointMatcher(target, BORDER_NORMAL_SCALE * problem.spacing, exact=True)
    border = matcher.backward(OrientedPoints(mesh.points, mesh.point_normals, problem.structures), border_samples)
    indices = border.moving_indices
    normals = border.moving_normals

    # The overhang is how far the partner lies outside its border sample. It is Gaussian, and is known to be positive.
    overhang_mean = dot_products(unconstrained.points[indices] - border.target_points, normals)
    factor = unconstrained.covariance_factor(state.jacobian(indices, normals))
    overhangs, precisions = positivity_observations(overhang_mean, factor.T @ factor, BORDER_NOISE * problem.spacing)

    constraints = Observations(indices, normals, border.gaps(normals) + overhangs, precisions)
    return state.gauss_newton_step(anatomy.concatenate(constraints))


def positivity_observations(mean: Floats, covariance: Floats, noise: float) -> tuple[Floats, Floats]:
    """Return Gaussian pseudo-observations that have the same effect as knowing that n Gaussian values are positive.

    This is expectation propagation with a probit likelihood. It uses that method's terms: a *site* is one
    pseudo-observation, and its *cavity* is the distribution of its value given all the other sites.

    Args:
        mean: (n,) the mean of the values.
        covariance: (n, n) their covariance.
        noise: the standard deviation of the error with which each value is compared to zero.

    Returns:
        The (n,) values and the (n,) precisions of the pseudo-observations.
    """
    site_precisions = np.zeros(len(mean))
    site_information = np.zeros(len(mean))  # precision times value
    for _ in range(PROPAGATION_SWEEPS):
        posterior_covariance = np.linalg.solve(np.eye(len(mean)) + covariance * site_precisions, covariance)
        posterior_mean = mean + posterior_covariance @ (site_information - site_precisions * mean)
        posterior_variance = np.diag(posterior_covariance)

        cavity_variance = 1 / np.maximum(1 / posterior_variance - site_precisions, MIN_CAVITY_PRECISION)
        cavity_mean = cavity_variance * (posterior_mean / posterior_variance - site_information)

        # These are the mean and the variance of the cavity distribution when it is truncated at zero.
        scale = np.sqrt(cavity_variance + noise**2)
        z = np.maximum(cavity_mean / scale, -MAX_VIOLATION)
        inverse_mills_ratio = np.exp(-(z**2) / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi)
        truncated_mean = cavity_mean + cavity_variance * inverse_mills_ratio / scale
        variance_reduction = (cavity_variance / scale) ** 2 * inverse_mills_ratio * (z + inverse_mills_ratio)
        truncated_variance = cavity_variance - variance_reduction

        # The new site turns the cavity into the truncated distribution. All sites change at once, so each goes only
        # halfway to its new value, which prevents oscillation.
        new_precisions = (1 / truncated_variance - 1 / cavity_variance).clip(MIN_SITE_PRECISION)
        new_information = truncated_mean / truncated_variance - cavity_mean / cavity_variance
        site_precisions = (site_precisions + new_precisions) / 2
        site_information = (site_information + new_information) / 2
    return site_information / site_precisions, site_precisions


def _observed_points(points: Floats, target: SurfaceSamples, spacing: float) -> Bools:
    """Return which of the fitted (n, 3) points lie on anatomy that the case shows. `spacing` is in mm."""
    distances, nearest = kd_tree(target.points).query(points)
    observed = target.inside_scan(points) & ~target.on_border[nearest]
    if target.on_border.any():
        # An open mesh has no scan to be outside of, so its missing part is recognized by the distance.
        observed &= distances < spacing
    return observed


def _voxel_and_predicted_volume(
    masks: Sequence[Mask], surfaces: Sequence[StructureSurface], fitted_meshes: Sequence[Mesh]
) -> float:
    """Return the volume in mm³ of the structures' voxels, plus that of the fitted meshes beyond the scan."""
    volume = 0.0
    for mask, surface, mesh in zip(masks, surfaces, fitted_meshes, strict=True):
        predicted = 0.0 if surface.scan is None else _volume_beyond_scan(mesh, surface.scan)
        volume += mask.volume + predicted
    return volume


def _volume_beyond_scan(mesh: Mesh, scan: Grid) -> float:
    """Return the volume in mm³ that a closed mesh loses when its points are clamped to the scan."""
    clamped = mesh.with_points(scan.clamp(mesh.points))
    return max(mesh.volume - clamped.volume, 0.0)
