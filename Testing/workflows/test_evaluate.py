"""Evaluating methods on a cohort: the scores, the refusals, and the files."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import shapemc
from populations import blobs, posed
from shapemc.analysis.evaluation import Draw, Trial
from shapemc.cli.main import main
from shapemc.geometry.affine import MIRROR
from shapemc.io.meshes import read_mesh, write_mesh
from shapemc.models.domain import Domain

QUICK_OPTIONS = {"methods": "pca", "sizes": [3, 5]}


@pytest.fixture(scope="module")
def cohort():
    shapes, faces = blobs(8, points=80)
    return shapemc.Cohort(tuple("abcdefgh"), posed(shapes), np.ones((8, 80), bool), Domain(faces=faces))


@pytest.fixture
def meshes(cohort, tmp_path):
    for name, shape in zip(cohort.names, cohort.shapes, strict=True):
        write_mesh(shapemc.Mesh(shape, cohort.domain.faces), tmp_path / "meshes" / f"{name}.vtp")
    return tmp_path / "meshes"


@pytest.fixture
def built(meshes, tmp_path):
    return shapemc.build(meshes, tmp_path / "built", in_correspondence=True, method="pca", align="similarity")


def file_contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def error_table(evaluation):
    """Return the (scores, 3) completion, generalization and specificity of each method and size."""
    return np.array([(score.completion, score.generalization, score.specificity) for score in evaluation.scores])


@pytest.mark.parametrize("method", ["local", "pimc", "pca", "fem", "prior"])
@pytest.mark.parametrize("align", ["rigid", "similarity"])
def test_the_test_cases_influence_neither_the_model_nor_its_alignment(cohort, method, align):
    draw = Draw(0, np.array([5, 0, 3, 6, 1, 2, 4, 7]))

    def train_with_distorted(case_indices):
        shapes = cohort.shapes.copy()
        shapes[case_indices] = posed(shapes[case_indices] * [3, 1, 2], seed=1)
        trial = Trial(replace(cohort, shapes=shapes), draw, 4, {"method": method, "align": align, "rank": 8})
        return trial.train()[0]

    # The first four cases of the draw are the training cases.
    model = train_with_distorted([7])
    model_with_other_test_cases = train_with_distorted([1, 2, 4])
    model_with_other_training_case = train_with_distorted([5])
    for name in ("mean", "basis", "variances"):
        assert np.array_equal(getattr(model, name), getattr(model_with_other_test_cases, name))
    assert not np.allclose(model.mean, model_with_other_training_case.mean)


def test_leaving_one_out_gives_the_errors_of_a_plain_loop():
    values = np.random.default_rng(0).normal(size=(5, 40))
    expected = []
    for index, case in enumerate(values):
        others = np.delete(values, index, axis=0)
        basis = (others - others.mean(axis=0)).T
        offset = case - others.mean(axis=0)
        projection = basis @ np.linalg.lstsq(basis, offset, rcond=1e-9)[0]
        expected.append(np.abs(offset - projection).mean())
    score = shapemc.evaluate(values, methods="pca", sizes=4).score("pca", 4)
    assert score.generalization == pytest.approx(np.mean(expected), rel=1e-4)
    assert score.generalization_se == pytest.approx(np.std(expected, ddof=1) / np.sqrt(5), rel=1e-4)


def test_scores_do_not_depend_on_order_pose_number_of_jobs_or_other_methods(cohort):
    reference = shapemc.evaluate(cohort, **QUICK_OPTIONS, jobs=1)
    reordered = shapemc.evaluate(posed(cohort.shapes[::-1], seed=3), methods=["fem", "pca"], sizes=[5, 3], jobs=2)
    assert error_table(reordered)[2:, :2] == pytest.approx(error_table(reference)[:, :2], rel=1e-3)
    assert error_table(shapemc.evaluate(cohort, **QUICK_OPTIONS, seed=1)) != pytest.approx(
        error_table(reference), rel=1e-3
    )


def test_the_local_method_completes_a_smooth_population_better_than_pca(cohort):
    evaluation = shapemc.evaluate(cohort, sizes=5)
    assert evaluation.methods == ["local", "pca", "prior"]
    assert evaluation.score("local", 5).completion < 0.8 * evaluation.score("pca", 5).completion
    curve = [point for point in evaluation.tradeoff if point.method == "local"]
    assert (np.diff([point.generalization for point in curve]) <= 1e-3).all()
    assert curve[-1].specificity > 1.5 * curve[0].specificity


def test_three_cases_are_enough(cohort):
    evaluation = shapemc.evaluate(cohort.shapes[:3])
    assert evaluation.sizes == [2]
    assert evaluation.draws == 3
    assert np.isfinite(error_table(evaluation)).all()


def test_the_guessed_points_of_a_cut_off_case_do_not_count(cohort):
    observed = cohort.observed.copy()
    observed[:2, :25] = False
    absurd_guesses = np.where(observed[..., None], cohort.shapes, 1e4)
    evaluation = shapemc.evaluate(replace(cohort, observed=observed), **QUICK_OPTIONS)
    assert evaluation == shapemc.evaluate(replace(cohort, shapes=absurd_guesses, observed=observed), **QUICK_OPTIONS)
    assert np.isfinite(error_table(evaluation)).all()


def test_points_that_no_training_case_saw_are_left_out(cohort):
    shapes = cohort.shapes.copy()
    shapes[1:, :25] = np.nan
    assert np.isfinite(error_table(shapemc.evaluate(shapes, methods=["pca", "local"], sizes=3))).all()


def test_too_few_landmarks_for_completion_leave_it_blank(cohort, tmp_path):
    assert shapemc.evaluate(cohort.shapes[:, :5], tmp_path, **QUICK_OPTIONS).scores[0].completion is None
    assert "<h3>Completion" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [8]}, "up to 7"),
        ({"sizes": [1]}, "at least 2"),
        ({"sizes": [2.5]}, "whole numbers"),
        ({"sizes": []}, "whole numbers"),
        ({"draws": 0}, "draws"),
        ({"methods": ["ica"]}, "'ica'"),
        ({"methods": []}, "no method"),
        ({"exclude": list("abcdef")}, "one to test"),
        ({"exclude": "z"}, "no such case"),
        ({"points": 500}, "already in correspondence"),
    ],
)
def test_bad_options_are_refused(cohort, options, message):
    with pytest.raises(shapemc.InputError, match=message):
        shapemc.evaluate(cohort, **options)


def test_a_moved_copy_of_a_case_is_refused(cohort):
    with pytest.raises(shapemc.InputError, match="case_003 and case_009 are the same"):
        shapemc.evaluate([*cohort.shapes, *posed(cohort.shapes[2:3], seed=9)], **QUICK_OPTIONS)


def test_cancelling_leaves_the_earlier_results(cohort, tmp_path):
    def cancel(stage, done, total):
        if done:
            raise shapemc.Cancelled

    shapemc.evaluate(cohort, tmp_path, **QUICK_OPTIONS)
    before = file_contents(tmp_path)
    with pytest.raises(shapemc.Cancelled):
        shapemc.evaluate(cohort, tmp_path, methods="pca", progress=cancel)
    assert file_contents(tmp_path) == before


def test_the_command_writes_tables_that_read_back(meshes, cohort, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["evaluate", str(meshes), "-o", str(out), "--in-correspondence", "--methods=pca", "--sizes=3,5"]) == 0
    evaluation = shapemc.evaluate(cohort, **QUICK_OPTIONS)
    assert shapemc.load_evaluation(out) == evaluation
    rows = list(csv.DictReader((out / "evaluation.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [float(row["completion"]) for row in rows] == [score.completion for score in evaluation.scores]
    assert f"{evaluation.scores[0].completion:.2f}" in capsys.readouterr().out


def test_a_build_is_evaluated_from_its_folder_and_left_as_it_was(built, cohort):
    before = file_contents(built.folder)
    evaluation = shapemc.evaluate(built.folder, built.folder, **QUICK_OPTIONS)
    assert (
        evaluation
        == shapemc.evaluate(cohort, align="similarity", **QUICK_OPTIONS)
        == shapemc.evaluate(built, **QUICK_OPTIONS)
    )
    assert evaluation == shapemc.load_evaluation(built.folder)
    assert before.items() < file_contents(built.folder).items()
    assert built.folder / "report.html" in before


def test_a_mirrored_case_is_read_back_on_the_models_side(built):
    expected = shapemc.evaluate(built, **QUICK_OPTIONS)
    path = built.folder / "shapes" / "c.vtp"
    mesh = read_mesh(path)
    write_mesh(mesh.with_points(MIRROR(mesh.points)).reversed(), path, {"observed": np.ones(80, bool)})
    assert shapemc.evaluate(built.folder, **QUICK_OPTIONS) == expected


def test_points_marked_as_not_observed_are_not_learned(meshes, cohort, tmp_path):
    observed = np.arange(80) >= 10
    points = cohort.shapes[2].copy()
    points[~observed] += 9
    write_mesh(shapemc.Mesh(points, cohort.domain.faces), meshes / "c.vtp", {"observed": observed})
    samples = shapemc.correspond(meshes, in_correspondence=True).samples
    is_missing = np.isnan(samples).any(axis=2)
    assert np.argwhere(is_missing).tolist() == [[2, point] for point in range(10)]


def test_a_model_file_is_refused_with_advice_to_give_its_folder(built):
    with pytest.raises(shapemc.InputError, match="folder of its build"):
        shapemc.evaluate(built.folder / "model.shapemc")


def test_a_build_with_a_lost_or_damaged_shape_is_refused(built):
    (built.folder / "shapes" / "c.vtp").write_text("cut short")
    with pytest.raises(shapemc.InputError, match=r"c\.vtp: .* damaged"):
        shapemc.evaluate(built.folder)
    (built.folder / "shapes" / "c.vtp").unlink()
    with pytest.raises(shapemc.InputError, match="does not hold the model's cases"):
        shapemc.evaluate(built.folder)


def test_neither_a_later_build_nor_a_later_evaluation_loses_a_file(meshes, cohort, tmp_path):
    out = tmp_path / "out"
    shapemc.evaluate(cohort, out, **QUICK_OPTIONS)
    (out / "evaluation.csv").write_text("my own notes")
    evaluation = shapemc.evaluate(cohort, out, **QUICK_OPTIONS)
    assert "kept/1/evaluation.csv" in evaluation.notes[0]
    before = file_contents(out)
    shapemc.build(meshes, out, in_correspondence=True, method="pca")
    assert {b"my own notes", *before.values()} <= set(file_contents(out).values())
    assert shapemc.load_evaluation(out).scores == evaluation.scores
