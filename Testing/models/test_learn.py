from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from populations import blobs, covariance, posed
from shapemc import Cancelled, Cohort, InputError, learn
from shapemc.models.domain import Domain
from shapemc.models.learn import METHODS

SHAPES, FACES = blobs(6, 60)


def spoiled(where, value):
    shapes = SHAPES.copy()
    shapes[where] = value
    return shapes


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_a_proper_model_whatever_the_order(method):
    order = [3, 0, 5, 1, 4, 2]
    given = SHAPES.copy()
    model, shuffled = (learn(data, method=method, rank=12, faces=FACES) for data in (given, list(SHAPES[order])))
    assert np.array_equal(given, SHAPES)
    assert np.allclose(model.basis.T @ model.basis, np.eye(model.rank), atol=1e-5)
    assert model.rank <= 12 and model.variances[-1] > 0 and (np.diff(model.variances) <= 0).all()
    assert (model.align, model.settings["method"]) == ("rigid", method)
    assert np.array_equal(model.basis, shuffled.basis)
    assert np.array_equal(model.scores[order], shuffled.scores)


@pytest.mark.parametrize("method", ["local", "prior", "pca", "fem"])
def test_the_cases_poses_change_only_the_models_pose(method):
    model, moved = (learn(data, method=method, rank=8, faces=FACES) for data in (SHAPES, posed(SHAPES)))
    assert np.allclose(model.variances, moved.variances, rtol=1e-3)
    assert np.allclose(pdist(model.instance([2, -1, 1])), pdist(moved.instance([2, -1, 1])), atol=0.02)


@pytest.mark.parametrize("method", ["local", "pca"])
def test_scores_are_the_cases_coefficients(method):
    model = learn(SHAPES, method=method, align="none")
    assert np.allclose(model.scores, model.coefficients(SHAPES))


def test_sizes_do_not_matter_under_similarity_alignment():
    resized = SHAPES * np.array([0.5, 2, 1, 0.7, 3, 1.2])[:, None, None]
    model, other = (learn(data, align="similarity", rank=8) for data in (SHAPES, resized))
    assert np.allclose(model.scores, other.scores, atol=0.01)


def test_pca_has_the_sample_covariance():
    model = learn(SHAPES, method="pca", align="none")
    assert model.rank == 5
    assert np.allclose(covariance(model), np.cov(SHAPES.reshape(6, -1).T))


def test_pca_keeps_the_variance_of_the_cases_that_saw_a_point():
    cut = spoiled(np.s_[:2, :20], np.nan)
    model = learn(cut, method="pca", align="none")
    assert np.allclose(model.variability() ** 2, np.nanvar(cut, axis=0, ddof=1).sum(axis=1))


def test_scalars_and_fields_are_not_aligned():
    scalars = learn(SHAPES[..., 0], method="pca")
    assert (scalars.align, scalars.mean.shape) == ("none", (60, 1))
    assert learn(SHAPES - SHAPES[0], method="pca", positions=SHAPES[0]).align == "none"


def test_a_cohorts_guesses_count_only_where_no_scan_reached():
    observed = np.ones((6, 60), bool)
    observed[:, 0] = observed[0, 1] = False
    model = learn(Cohort(tuple("abcdef"), SHAPES, observed, Domain(FACES)), method="pca", align="none")
    assert np.allclose(model.mean[:2], [SHAPES[:, 0].mean(axis=0), SHAPES[1:, 1].mean(axis=0)])
    assert model.domain.faces is FACES


def test_progress_can_cancel():
    def cancel(stage, done, total):
        if done:
            raise Cancelled

    with pytest.raises(Cancelled):
        learn(SHAPES, progress=cancel)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (SHAPES[:1], {}, "at least two"),
        (np.zeros(5), {}, "cases, points"),
        ([SHAPES[0], SHAPES[1, :50]], {}, "differ in length"),
        (["a.nrrd", "b.nrrd"], {}, "shapemc.correspond"),
        ("out", {}, "shapemc.correspond"),
        (SimpleNamespace(cohort=None), {}, "result.cohort"),
        (SHAPES * 1j, {}, "real numbers"),
        (spoiled(np.s_[2, 3], np.inf), {}, r"\[2\] hold infinite"),
        (spoiled(4, np.nan), {}, r"\[4\] have no observed"),
        (spoiled(np.s_[:, 7, 1], np.nan), {}, "point 7"),
        (posed(SHAPES[[0, 0, 0]]), {}, "identical"),
        (SHAPES, {"faces": FACES + 1}, "from 0 to 59"),
        (SHAPES, {"faces": FACES[:, :2]}, "triangles"),
        (SHAPES, {"faces": FACES / 2}, "whole numbers"),
        (SHAPES, {"parts": [0, 1]}, "parts"),
        (SHAPES, {"positions": SHAPES[0, 1:]}, "positions"),
        (SHAPES, {"positions": SHAPES[0] * np.nan}, "finite"),
        (SHAPES, {"method": "PCA"}, "'pca'"),
        (SHAPES, {"align": "affine"}, "'rigid'"),
        (SHAPES, {"rank": 0}, "rank"),
        (SHAPES, {"rank": 2.5}, "rank"),
        (SHAPES, {"seed": -1}, "seed"),
        (SHAPES, {"sparsity": 30}, "sparsity"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, options, cause):
    with pytest.raises(InputError, match=cause):
        learn(data, **options)
