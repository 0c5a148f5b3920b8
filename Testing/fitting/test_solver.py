"""The fitting solver against independent solutions: dense least squares, known parameters and random sampling."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from beans import bean
from shapemc import Affine, Domain, Mesh, Model
from shapemc.fitting.solver import (
    ExcludedPoints,
    FitProblem,
    FitState,
    FitStep,
    Observations,
    point_uncertainty,
    volume_interval,
)
from shapemc.fitting.surface_fit import positivity_observations
from shapemc.fitting.thin_plate import DECAY_WEIGHT, solve_thin_plate
from shapemc.geometry.remesh import remesh
from shapemc.imaging.surfaces import StructureSurface
from shapemc.registration.surface_samples import SurfaceSamples

TRUE_COEFFICIENTS = np.array([1.5, -1.0, 0.5, 0.8])
TRUE_POSE = Affine(Rotation.from_rotvec([0.1, -0.15, 0.08]).as_matrix(), np.array([20.0, -10.0, 5.0]))
NOISE = 2.0  # mm, of the landmarks


@pytest.fixture(scope="module")
def wave_model():
    """A bean with four modes, each a smooth wave along the normals with a standard deviation of 1.4 to 2.8 mm."""
    mesh = remesh(bean(0), 600)
    x, y, z = (mesh.points - mesh.points.mean(axis=0)).T / 12
    waves = [np.cos(x), np.cos(y + z), np.sin(x) * np.sin(z), np.cos(z - y)]
    modes = np.column_stack([(wave[:, None] * mesh.point_normals).ravel() for wave in waves])
    variances = len(mesh.points) * np.array([8.0, 5.0, 3.0, 2.0])
    return Model(mesh.points, np.linalg.qr(modes).Q, variances, domain=Domain(mesh.faces), align="rigid")


def posed_instance(model, parameters):
    """Return the points for four coefficients, a rotation vector, a shift and, if given, the logarithm of a scale."""
    coefficients, rotation_vector, shift, log_scale = np.split(parameters, [4, 7, 10])
    shape = model.mean + (model.basis @ (np.sqrt(model.variances) * coefficients)).reshape(-1, 3)
    return np.exp(log_scale.sum()) * Rotation.from_rotvec(rotation_vector).apply(shape) + shift


def fit_landmarks_twice(model):
    """Fit twelve noisy landmarks with the solver, and with SciPy's general optimizer and numerical derivatives."""
    indices = np.arange(0, 600, 50)
    targets = TRUE_POSE(model.instance(TRUE_COEFFICIENTS))[indices]
    targets += np.random.default_rng(0).normal(0, NOISE, targets.shape)
    state = FitState(model, Affine.identity(), np.zeros(4))
    for _ in range(15):
        state = state.step_towards(indices, targets, np.full(len(indices), NOISE**-2))

    def standardized_residuals(parameters):
        landmark_errors = (posed_instance(model, parameters)[indices] - targets).ravel()
        return np.concatenate([landmark_errors / NOISE, parameters[:4]])

    start = np.zeros(11 if model.align == "similarity" else 10)
    return state, least_squares(standardized_residuals, start, xtol=1e-12, ftol=1e-12)


@pytest.mark.parametrize("align", ["rigid", "similarity"])
def test_gauss_newton_steps_reach_the_optimum_of_a_general_optimizer(wave_model, align):
    model = replace(wave_model, align=align)
    state, optimum = fit_landmarks_twice(model)
    assert state.coefficients == pytest.approx(optimum.x[:4], abs=1e-4)
    assert state.points == pytest.approx(posed_instance(model, optimum.x), abs=1e-3)


def test_the_uncertainty_of_points_and_volume_matches_sampling_of_the_posterior(wave_model):
    state, optimum = fit_landmarks_twice(wave_model)
    covariance = np.linalg.inv(optimum.jac.T @ optimum.jac)
    draws = np.random.default_rng(1).multivariate_normal(optimum.x, covariance, 2000)
    shapes = np.stack([posed_instance(wave_model, parameters) for parameters in draws])

    normal_offsets = np.einsum("spd,pd->sp", shapes - state.points, state.mesh.point_normals)
    assert point_uncertainty(state) == pytest.approx(normal_offsets.std(axis=0), rel=0.08)

    litres = [state.mesh.with_points(shape).volume / 1e6 for shape in shapes]
    low, high = volume_interval(state, state.mesh.volume / 1e6, unobserved_litres=0)
    assert high - low == pytest.approx(np.ptp(np.quantile(litres, [0.05, 0.95])), rel=0.08)


def test_without_observations_the_orientation_prior_removes_a_tilt(wave_model):
    no_observations = Observations(np.array([0]), np.array([[0.0, 0.0, 1.0]]), np.zeros(1), precisions=np.zeros(1))
    free = FitState(wave_model, TRUE_POSE, np.zeros(4))
    held = replace(free, keeps_orientation=True)
    assert free.gauss_newton_step(no_observations).pose.matrix == pytest.approx(TRUE_POSE.matrix)
    assert held.gauss_newton_step(no_observations).pose.matrix == pytest.approx(np.eye(3), abs=0.005)


def fit_surface(model, points, outlier_distance, excluded_near=None):
    """Fit the model to the surface through these points, from the mean in a pose that is wrong by 11° and 3 mm."""
    mesh = Mesh(points, model.domain.faces)
    problem = FitProblem(model, SurfaceSamples.from_surfaces([StructureSurface.from_mesh(mesh)], 6000))
    excluded = None
    if excluded_near is not None:
        is_near = [np.linalg.norm(side - excluded_near, axis=1) < 25 for side in (points, problem.target.points)]
        excluded = ExcludedPoints(*is_near)
    centre = model.mean.mean(axis=0)
    state = problem.coarse_fit(model.mean - centre + TRUE_POSE(centre) + [2, -2, 1])
    settings = FitStep(noise=0.3, outlier_distance=outlier_distance, matches=600)
    for _ in range(12):
        matches = problem.match(state.mesh, settings.matches)
        state = state.gauss_newton_step(problem.observations(matches, settings, excluded))
    return state


def test_icp_recovers_the_known_pose_and_coefficients_of_a_surface(wave_model):
    true_points = TRUE_POSE(wave_model.instance(TRUE_COEFFICIENTS))
    state = fit_surface(wave_model, true_points, outlier_distance=2)
    assert state.coefficients == pytest.approx(TRUE_COEFFICIENTS, abs=0.05)
    assert state.pose.matrix == pytest.approx(TRUE_POSE.matrix, abs=0.01)
    assert np.linalg.norm(state.points - true_points, axis=1).mean() < 0.2


def test_robust_weights_and_exclusion_each_keep_a_bump_from_biasing_the_fit(wave_model):
    true_state = FitState(wave_model, TRUE_POSE, TRUE_COEFFICIENTS)
    bump_centre = true_state.points[0]
    distances = np.linalg.norm(true_state.points - bump_centre, axis=1)
    bump_heights = 0.7 * np.sqrt((20**2 - distances**2).clip(0))
    with_bump = true_state.points + bump_heights[:, None] * true_state.mesh.point_normals

    def error(**settings):
        return np.linalg.norm(fit_surface(wave_model, with_bump, **settings).points - true_state.points, axis=1).mean()

    least_squares_error = error(outlier_distance=1000)
    assert error(outlier_distance=0.7) < 0.25 * least_squares_error
    assert error(outlier_distance=1000, excluded_near=bump_centre) < 0.25 * least_squares_error


def test_positivity_observations_give_the_moments_of_a_truncated_gaussian():
    mean = np.array([-1.0, 0.5, 3.0])
    covariance = np.array([[4.0, 2.0, 0.5], [2.0, 3.0, 1.0], [0.5, 1.0, 2.0]])
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 200_000)
    positive_draws = draws[(draws > 0).all(axis=1)]

    values, precisions = positivity_observations(mean, covariance, noise=0.01)

    posterior_covariance = np.linalg.inv(np.linalg.inv(covariance) + np.diag(precisions))
    posterior_mean = posterior_covariance @ (np.linalg.solve(covariance, mean) + precisions * values)
    assert posterior_mean == pytest.approx(positive_draws.mean(axis=0), abs=0.03)
    assert np.sqrt(np.diag(posterior_covariance)) == pytest.approx(positive_draws.std(axis=0), rel=0.05)


def test_the_thin_plate_equals_the_dense_least_squares_solution():
    # The graph is a ring of 40 points, of which eight neighbours have no value.
    next_point = np.roll(np.eye(40), 1, axis=1)
    adjacency = next_point + next_point.T
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    values = np.column_stack([np.cos(angles), np.sin(2 * angles)])
    weights = np.ones(40)
    weights[10:18] = 0

    field = solve_thin_plate(sparse.csr_array(adjacency), weights, weights[:, None] * values, np.zeros((40, 2)))

    design = np.vstack([np.diag(weights), np.eye(40) - adjacency / 2, np.sqrt(DECAY_WEIGHT) * np.eye(40)])
    expected = np.linalg.lstsq(design, np.vstack([weights[:, None] * values, np.zeros((80, 2))]))[0]
    assert field == pytest.approx(expected, abs=0.02)
