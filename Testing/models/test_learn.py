"""What `learn` does for every method: checking the input, ordering and aligning the cases."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from populations import blobs, covariance, posed
from shapemc import Cancelled, Cohort, Domain, InputError, Mesh, learn
from shapemc.models.learn import METHODS

SHAPES, FACES = blobs(6, 60)
MESHES = [Mesh(shape, FACES) for shape in SHAPES]


def shapes_with(index, value):
    """Return a copy of the shapes in which the entries at `index` are `value`."""
    shapes = SHAPES.copy()
    shapes[index] = value
    return shapes


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_orthonormal_sorted_modes_that_do_not_depend_on_the_order_of_the_cases(method):
    shapes = SHAPES.copy()
    model = learn(shapes, method=method, rank=12, faces=FACES)
    assert np.array_equal(shapes, SHAPES)
    assert np.allclose(model.basis.T @ model.basis, np.eye(model.rank), atol=1e-5)
    assert model.rank <= 12
    assert model.variances[-1] > 0
    assert (np.diff(model.variances) <= 0).all()
    assert model.align == "rigid"
    assert model.settings["method"] == method

    order = [3, 0, 5, 1, 4, 2]
    shuffled_model = learn(list(SHAPES[order]), method=method, rank=12, faces=FACES)
    assert np.array_equal(model.basis, shuffled_model.basis)
    assert np.array_equal(model.scores[order], shuffled_model.scores)


@pytest.mark.parametrize("method", ["local", "prior", "pca", "fem"])
def test_the_poses_of_the_cases_change_only_the_pose_of_the_model(method):
    model = learn(SHAPES, method=method, rank=8, faces=FACES)
    moved_model = learn(posed(SHAPES), method=method, rank=8, faces=FACES)
    assert np.allclose(model.variances, moved_model.variances, rtol=1e-3)
    assert np.allclose(pdist(model.instance([2, -1, 1])), pdist(moved_model.instance([2, -1, 1])), atol=0.02)


@pytest.mark.parametrize("method", ["local", "pca"])
def test_the_scores_are_the_coefficients_of_the_cases(method):
    model = learn(SHAPES, method=method, align="none")
    assert np.allclose(model.scores, model.coefficients(SHAPES))


def test_the_sizes_of_the_cases_do_not_matter_with_similarity_alignment():
    resized = SHAPES * np.array([0.5, 2, 1, 0.7, 3, 1.2])[:, None, None]
    model = learn(SHAPES, align="similarity", rank=8)
    resized_model = learn(resized, align="similarity", rank=8)
    assert np.allclose(model.scores, resized_model.scores, atol=0.01)


def test_a_list_of_meshes_gives_the_model_of_their_points_and_faces():
    model = learn(MESHES, method="fem")
    assert np.array_equal(model.domain.faces, FACES)
    assert np.array_equal(model.basis, learn(SHAPES, method="fem", faces=FACES).basis)


def test_meshes_without_faces_give_a_model_of_points():
    point_sets = [Mesh(shape, np.empty((0, 3), int)) for shape in SHAPES]
    assert learn(point_sets, method="pca").domain.kind == "points"


def test_pca_has_the_sample_covariance():
    model = learn(SHAPES, method="pca", align="none")
    assert model.rank == 5
    assert np.allclose(covariance(model), np.cov(SHAPES.reshape(6, -1).T))


def test_pca_gives_each_point_the_variance_of_the_cases_in_which_it_was_observed():
    incomplete = shapes_with(np.s_[:2, :20], np.nan)
    model = learn(incomplete, method="pca", align="none")
    assert np.allclose(model.variability() ** 2, np.nanvar(incomplete, axis=0, ddof=1).sum(axis=1))


def test_scalars_and_fields_are_not_aligned():
    scalar_model = learn(SHAPES[..., 0], method="pca")
    assert scalar_model.align == "none"
    assert scalar_model.mean.shape == (60, 1)
    assert learn(SHAPES - SHAPES[0], method="pca", positions=SHAPES[0]).align == "none"


def test_extrapolated_points_of_a_cohort_are_used_only_where_no_case_was_observed():
    observed = np.ones((6, 60), bool)
    observed[:, 0] = False
    observed[0, 1] = False
    model = learn(Cohort(tuple("abcdef"), SHAPES, observed, Domain(FACES)), method="pca", align="none")
    assert np.allclose(model.mean[0], SHAPES[:, 0].mean(axis=0))
    assert np.allclose(model.mean[1], SHAPES[1:, 1].mean(axis=0))
    assert model.domain.faces is FACES


def test_the_progress_callback_can_cancel():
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
        ([*MESHES[:2], Mesh(SHAPES[2], FACES[1:])], {}, "Meshes 0 and 2 .* not in correspondence"),
        (SHAPES * 1j, {}, "real numbers"),
        (shapes_with(np.s_[2, 3], np.inf), {}, r"\[2\] hold infinite"),
        (shapes_with(4, np.nan), {}, r"\[4\] have no observed"),
        (shapes_with(np.s_[:, 7, 1], np.nan), {}, "point 7"),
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
