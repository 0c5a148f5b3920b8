"""The kernel density, and the operations that use it: ascent, implausibility and editing."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import norm

import shapemc
from populations import blobs, distance, posed
from shapemc import InputError
from shapemc.models.density import Density
from shapemc.models.density_learning import augment_shapes


def arm(angle, length=50.0):
    """Return a (20, 2) arm whose forearm is rotated by `angle`. Such shapes lie on an arc, which is not Gaussian."""
    fractions = np.linspace(0.1, 1, 10)[:, None]
    upper_arm = (fractions - 1) * [50, 0]
    forearm = fractions * length * np.array([np.cos(angle), np.sin(angle)])
    return np.vstack([upper_arm, forearm])


def in_random_pose(shape):
    return posed(shape[None])[0]


@pytest.fixture(scope="module")
def arm_model():
    rng = np.random.default_rng(0)
    shapes = [arm(angle, rng.normal(50, 0.5)) for angle in np.linspace(-2.2, 2.2, 60)]
    return shapemc.with_density(shapemc.learn(shapes, method="pca", align="none"), samples="cases")


@pytest.fixture(scope="module")
def model():
    shapes, faces = blobs(11, points=300)
    return shapemc.learn(shapes[:10], faces=faces)


@pytest.fixture
def new_shape():
    """A shape of the population of `model` that is not one of its training cases."""
    shapes, _ = blobs(11, points=300)
    return shapes[10]


def test_the_density_is_a_mixture_on_the_leading_modes_and_normal_on_the_others():
    density = Density(centres=np.array([[0.0, 1.0], [2.0, -1.0]]), widths=np.array([0.5, 0.7]))
    coefficients = np.array([0.8, 0.1, -1.2])
    mixture = norm.pdf(coefficients[:2], density.centres, density.widths).prod(axis=1).mean()
    assert density.log(coefficients) == pytest.approx(np.log(mixture * norm.pdf(coefficients[2])))
    assert density.gradient(coefficients) == pytest.approx(approx_fprime(coefficients, density.log), abs=1e-4)


def test_far_from_the_data_the_log_density_is_finite_and_rises_towards_the_data(arm_model):
    coefficients = np.array([1e4, -1e4])
    assert np.isfinite(arm_model.density.log(coefficients))
    assert arm_model.density.gradient(coefficients) @ coefficients < 0


def test_the_density_is_saved_and_truncated_with_the_model_but_is_not_in_its_posterior(arm_model, tmp_path):
    arm_model.save(tmp_path / "arms.shapemc")
    assert shapemc.load(tmp_path / "arms.shapemc").density.log([0.3, 1]) == arm_model.density.log([0.3, 1])
    assert arm_model.truncate(1).density.centres.shape == (60, 1)
    assert arm_model.posterior([19], [[0, 50]]).density is None


def test_with_density_takes_the_path_of_a_model(arm_model, tmp_path):
    arm_model.save(tmp_path / "arms.shapemc")
    from_path = shapemc.with_density(tmp_path / "arms.shapemc")
    assert np.allclose(from_path.density.centres, shapemc.with_density(arm_model).density.centres)


def test_learning_keeps_a_density_for_clustered_cases_but_not_for_gaussian_ones():
    rng = np.random.default_rng(1)
    modes = rng.normal(size=(4, 20, 2))
    gaussian_weights = rng.normal(size=(40, 4)) * [4, 3, 2, 1]
    cluster_centres = np.array([[8, 0], [-4, 5], [-4, -5]])
    clustered_weights = gaussian_weights.copy()
    clustered_weights[:, :2] = cluster_centres[np.arange(40) % 3] + rng.normal(0, 0.1, (40, 2))
    assert shapemc.learn(np.tensordot(gaussian_weights, modes, 1), method="pca", align="none").density is None
    assert shapemc.learn(np.tensordot(clustered_weights, modes, 1), method="pca", align="none").density is not None


@pytest.mark.parametrize("samples", ["pairs", "virtual"])
def test_kernels_made_from_the_left_out_case_do_not_narrow_the_width(model, samples):
    assert shapemc.with_density(model, samples=samples).density.widths.min() > 0.35


def test_the_papers_kernel_is_a_quarter_of_the_range_wide(arm_model):
    density = shapemc.with_density(arm_model, samples="cases", width="paper").density
    assert 2 * density.widths == pytest.approx(np.ptp(arm_model.scores, axis=0) / 4)


def test_augmented_shapes_lie_between_their_cases_unless_they_are_warped():
    pair = np.stack([arm(0), arm(1)])
    interpolated = augment_shapes(pair, 50, warp=0)
    warped = augment_shapes(pair, 50, warp=0.05)
    assert np.linalg.matrix_rank((interpolated - pair[0]).reshape(50, -1), tol=1e-8) == 1
    assert 0.5 < distance(interpolated, warped) < 5


def test_ascent_restores_the_length_of_a_forearm_that_projection_leaves_short(arm_model):
    path = shapemc.ascend(arm_model, arm(1.0, length=30))
    forearm_lengths = np.linalg.norm(path[:, -1], axis=1)
    assert forearm_lengths[[0, -1]] == pytest.approx([30, 50], abs=2)
    assert (np.diff(arm_model.density.log(arm_model.coefficients(path))) > 0).all()


def test_equation_1_is_the_gradient_of_the_log_density_at_each_point(arm_model):
    def log_density(flat_shape):
        return arm_model.density.log(arm_model.coefficients(flat_shape.reshape(-1, 2)))

    shape = arm(1.0, length=40)
    gradient = approx_fprime(shape.ravel(), log_density, 1e-6)
    expected = np.linalg.norm(gradient.reshape(-1, 2), axis=1)
    assert shapemc.implausibility(arm_model, shape, residual=False) == pytest.approx(expected, abs=1e-4)


def test_displaced_points_are_the_most_implausible_in_any_pose(model, new_shape):
    new_shape[[5, 80, 200]] += 15
    implausibility = shapemc.implausibility(model, in_random_pose(new_shape))
    assert set(implausibility.argsort()[-3:]) == {5, 80, 200}


@pytest.mark.parametrize(("has_density", "reach"), [(False, None), (False, np.inf), (True, np.inf)])
def test_an_edit_reaches_its_targets_and_changes_nothing_if_no_point_moves(model, new_shape, has_density, reach):
    if has_density:
        model = shapemc.with_density(model)
    shape = in_random_pose(new_shape)
    indices = np.arange(10) * 29
    targets = shape[indices] + np.random.default_rng(0).normal(0, 4, (10, 3))
    editor = shapemc.Editor(model, shape, reach=reach)
    result = editor.move(indices, targets)
    assert result.points[indices] == pytest.approx(targets, abs=1e-3)
    assert "soft fit" not in result.note
    assert 1 < distance(result.points, shape) < 8
    assert editor.move(indices, shape[indices]).points == pytest.approx(shape, abs=1e-6)
    assert (editor.move([], []).points == shape).all()


@pytest.mark.parametrize("rank", [2, 200])
@pytest.mark.parametrize(("reach", "drag"), [(None, [6, 8, 0]), (50, [0, 0, 3])])
@pytest.mark.filterwarnings("ignore:The edit leaves the model")
def test_dragging_a_point_is_local_and_smooth_with_any_number_of_modes(model, new_shape, rank, reach, drag):
    shape = in_random_pose(new_shape)
    distances = np.linalg.norm(shape - shape[7], axis=1)
    displacements = shapemc.edit(model.truncate(rank), shape, [7], [shape[7] + drag], reach=reach) - shape
    assert not displacements[distances > 50].any()
    assert np.linalg.norm(displacements, axis=1).max() < 1.05 * np.linalg.norm(drag)
    nearby_displacements = displacements[distances < 12]
    assert len(nearby_displacements) > 1
    assert (nearby_displacements @ drag > 0.5 * np.dot(drag, drag)).all()


def test_the_papers_edit_starts_at_the_solution_of_its_lagrange_system(model):
    model = replace(model.truncate(8), align="none")
    start = model.instance([1, -1])
    target = model.mean[7] + 5
    constraints = model.basis[21:24]  # the rows of point 7
    system = np.block([[np.eye(8), constraints.T], [constraints, np.zeros((3, 3))]])
    start_weights = model.basis.T @ (start - model.mean).ravel()
    weights = np.linalg.solve(system, np.r_[start_weights, target - model.mean[7]])[:8]
    edited = shapemc.Editor(model, start, paper=True, steps=0).move([7], [target]).points
    assert edited == pytest.approx(model.mean + (model.basis @ weights).reshape(-1, 3), abs=1e-6)


def test_ascent_in_the_null_space_raises_the_density_and_keeps_the_point_at_its_target(model):
    model = shapemc.with_density(model.truncate(8), width="paper")
    shape = model.instance([2, -2, 2, 1])
    before = shapemc.Editor(model, shape, paper=True, steps=0).move([7], [shape[7] + 5])
    after = shapemc.Editor(model, shape, paper=True, steps=60).move([7], [shape[7] + 5])
    assert model.density.log(after.coefficients) > model.density.log(before.coefficients) + 1
    assert after.misses.max() < 1e-6


def test_contradictory_or_too_many_targets_give_an_approximate_edit_and_a_warning(model, new_shape):
    with pytest.warns(UserWarning, match="contradict"):
        edited = shapemc.edit(model, new_shape, [3, 3], new_shape[3] + [[4, 0, 0], [8, 0, 0]])
    assert edited[3] == pytest.approx(new_shape[3] + [6, 0, 0], abs=1e-3)
    with pytest.warns(UserWarning, match="too many for 2 modes"):
        shapemc.edit(model.truncate(2), new_shape, [3, 90], new_shape[[3, 90]] + 5, reach=np.inf)


def test_bad_input_is_refused(model, new_shape):
    with pytest.raises(InputError, match="order of points"):
        shapemc.implausibility(model, new_shape[:-1])
    with pytest.raises(InputError, match="from 0 to 299"):
        shapemc.edit(model, new_shape, [300], [[0, 0, 0]])
    with pytest.raises(InputError, match="reach must be above 0"):
        shapemc.Editor(model, new_shape, reach=0)
    with pytest.raises(InputError, match="'wide'"):
        shapemc.with_density(model, width="wide")
