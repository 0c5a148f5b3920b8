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
    """A 2D arm whose forearm turns: its shapes lie on an arc, which no Gaussian describes."""
    steps = np.linspace(0.1, 1, 10)[:, None]
    return np.r_[(steps - 1) * [50, 0], steps * length * np.array([np.cos(angle), np.sin(angle)])]


@pytest.fixture(scope="module")
def arms():
    rng = np.random.default_rng(0)
    shapes = [arm(angle, rng.normal(50, 0.5)) for angle in np.linspace(-2.2, 2.2, 60)]
    return shapemc.with_density(shapemc.learn(shapes, method="pca", align="none"), samples="cases")


@pytest.fixture(scope="module")
def population():
    shapes, faces = blobs(11, points=300)
    return shapemc.learn(shapes[:10], faces=faces), shapes[10]


def test_the_log_density_is_a_mixture_on_the_leading_modes_and_normal_on_the_rest():
    density, place = Density(np.array([[0.0, 1.0], [2.0, -1.0]]), np.array([0.5, 0.7])), np.array([0.8, 0.1, -1.2])
    expected = norm.pdf(place[:2], density.centres, density.widths).prod(axis=1).mean() * norm.pdf(place[2])
    assert density.log(place) == pytest.approx(np.log(expected))
    assert density.gradient(place) == pytest.approx(approx_fprime(place, density.log), abs=1e-4)


def test_far_from_the_data_the_density_is_finite_and_points_home(arms):
    far = np.array([1e4, -1e4])
    assert np.isfinite(arms.density.log(far))
    assert arms.density.gradient(far) @ far < 0


def test_the_density_is_saved_truncated_and_dropped_by_conditioning(arms, tmp_path):
    arms.save(tmp_path / "arms.shapemc")
    assert shapemc.load(tmp_path / "arms.shapemc").density.log([0.3, 1]) == arms.density.log([0.3, 1])
    assert arms.truncate(1).density.centres.shape == (60, 1)
    assert arms.posterior([19], [[0, 50]]).density is None


def test_learning_keeps_a_density_only_where_the_cases_support_one():
    rng = np.random.default_rng(1)
    modes = rng.normal(size=(4, 20, 2))
    gaussian = rng.normal(size=(40, 4)) * [4, 3, 2, 1]
    flat = gaussian.copy()
    flat[:, :2] = np.array([[8, 0], [-4, 5], [-4, -5]])[np.arange(40) % 3] + rng.normal(0, 0.1, (40, 2))
    learned = [shapemc.learn(np.tensordot(c, modes, 1), method="pca", align="none") for c in (gaussian, flat)]
    assert learned[0].density is None
    assert learned[1].density is not None


@pytest.mark.parametrize("samples", ["pairs", "virtual"])
def test_near_twins_of_a_case_do_not_collapse_the_width(population, samples):
    assert shapemc.with_density(population[0], samples=samples).density.widths.min() > 0.35


def test_the_papers_kernel_spans_a_quarter_of_the_range(arms):
    density = shapemc.with_density(arms, samples="cases", width="paper").density
    assert 2 * density.widths == pytest.approx(np.ptp(arms.scores, axis=0) / 4)


def test_enlarged_sets_lie_between_their_cases_unless_warped():
    pair = np.stack([arm(0), arm(1)])
    between, warped = (augment_shapes(pair, 50, warp=warp) for warp in (0, 0.05))
    assert np.linalg.matrix_rank((between - pair[0]).reshape(50, -1), tol=1e-8) == 1
    assert 0.5 < distance(between, warped) < 5


def test_ascent_restores_the_forearm_that_projection_leaves_short(arms):
    path = shapemc.ascend(arms, arm(1.0, length=30))
    assert np.linalg.norm(path[[0, -1], -1], axis=1) == pytest.approx([30, 50], abs=2)
    assert (np.diff(arms.density.log(arms.coefficients(path))) > 0).all()


def test_equation_one_is_the_gradient_by_each_point(arms):
    shape = arm(1.0, length=40)
    slopes = approx_fprime(shape.ravel(), lambda flat: arms.density.log(arms.coefficients(flat.reshape(-1, 2))), 1e-6)
    expected = np.linalg.norm(slopes.reshape(-1, 2), axis=1)
    assert shapemc.implausibility(arms, shape, residual=False) == pytest.approx(expected, abs=1e-4)


def test_displaced_points_are_the_most_implausible_in_any_pose(population):
    model, shape = population[0], population[1].copy()
    shape[[5, 80, 200]] += 15
    assert set(shapemc.implausibility(model, posed(shape[None])[0]).argsort()[-3:]) == {5, 80, 200}


@pytest.mark.parametrize(("dense", "reach"), [(False, None), (False, np.inf), (True, np.inf)])
def test_an_edit_meets_its_points_and_leaves_an_unmoved_shape_alone(population, dense, reach):
    model, shape = shapemc.with_density(population[0]) if dense else population[0], posed(population[1][None])[0]
    indices = np.arange(10) * 29
    targets = shape[indices] + np.random.default_rng(0).normal(0, 4, (10, 3))
    editor = shapemc.Editor(model, shape, reach=reach)
    result = editor.move(indices, targets)
    assert result.points[indices] == pytest.approx(targets, abs=1e-3)
    assert result.note == ""
    assert 1 < distance(result.points, shape) < 8
    assert editor.move(indices, shape[indices]).points == pytest.approx(shape, abs=1e-6)
    assert (editor.move([], []).points == shape).all()


@pytest.mark.parametrize("rank", [2, 200])
def test_a_drag_is_local_and_smooth_however_few_the_modes(population, rank):
    model, shape = population[0].truncate(rank), posed(population[1][None])[0]
    spans = np.linalg.norm(shape - shape[7], axis=1)
    for reach, drag in ((None, [6, 8, 0]), (50, [0, 0, 3])):
        moves = shapemc.edit(model, shape, [7], [shape[7] + drag], reach=reach) - shape
        assert not moves[spans > 50].any()
        assert np.linalg.norm(moves, axis=1).max() < 1.05 * np.linalg.norm(drag)
        assert (moves[spans < 12] @ drag > 0.5 * np.dot(drag, drag)).sum() == (spans < 12).sum() > 1


def test_the_papers_start_solves_its_lagrange_system(population):
    model = replace(population[0].truncate(8), align="none")
    start, rows, target = model.instance([1, -1]), model.basis[21:24], model.mean[7] + 5
    system = np.block([[np.eye(8), rows.T], [rows, np.zeros((3, 3))]])
    solved = np.linalg.solve(system, np.r_[model.basis.T @ (start - model.mean).ravel(), target - model.mean[7]])
    edited = shapemc.Editor(model, start, paper=True, steps=0).move([7], [target]).points
    assert edited == pytest.approx(model.mean + (model.basis @ solved[:8]).reshape(-1, 3), abs=1e-6)


def test_ascent_in_the_null_space_gains_probability_and_holds_the_point(population):
    model = shapemc.with_density(population[0].truncate(8), width="paper")
    shape = model.instance([2, -2, 2, 1])
    before, after = (shapemc.Editor(model, shape, paper=True, steps=n).move([7], [shape[7] + 5]) for n in (0, 60))
    assert model.density.log(after.coefficients) > model.density.log(before.coefficients) + 1
    assert after.misses.max() < 1e-6


def test_contradictory_or_too_many_points_give_a_soft_fit_and_say_so(population):
    model, shape = population
    with pytest.warns(UserWarning, match="contradict"):
        edited = shapemc.edit(model, shape, [3, 3], shape[3] + [[4, 0, 0], [8, 0, 0]])
    assert edited[3] == pytest.approx(shape[3] + [6, 0, 0], abs=1e-3)
    with pytest.warns(UserWarning, match="too many for 2 modes"):
        shapemc.edit(model.truncate(2), shape, [3, 90], shape[[3, 90]] + 5, reach=np.inf)


def test_bad_input_is_refused(population):
    model, shape = population
    with pytest.raises(InputError, match="order of points"):
        shapemc.implausibility(model, shape[:-1])
    with pytest.raises(InputError, match="from 0 to 299"):
        shapemc.edit(model, shape, [300], [[0, 0, 0]])
    with pytest.raises(InputError, match="reach must be above 0"):
        shapemc.Editor(model, shape, reach=0)
    with pytest.raises(InputError, match="'wide'"):
        shapemc.with_density(model, width="wide")
