"""A build's folder and its quality table."""

from dataclasses import replace

import numpy as np
import pytest

import shapemc
from beans import bean
from shapemc.cases.build_folder import locked_output, read_build, write_build
from shapemc.cases.quality import Quality, quality_table
from shapemc.models.domain import Domain
from shapemc.report.case_view import views_of_cohort


def test_a_result_that_is_renamed_by_letter_case_is_not_lost(tmp_path):
    for name in ("lung.vtp", "Lung.vtp"):
        with locked_output(tmp_path) as output:
            output.drafts.mkdir()
            (output.drafts / name).write_text("the same bytes")
            assert output.publish(set()) == []
    assert [path.name for path in tmp_path.glob("*.vtp")] == ["Lung.vtp"]


def test_a_build_reads_back_as_it_was_written_also_with_a_mirrored_case(tmp_path):
    shapes = np.stack([bean(seed, 2).points for seed in range(3)])
    observed = np.ones(shapes.shape[:2], bool)
    observed[0, :5] = False
    cohort = shapemc.Cohort(("a", "b", "c"), shapes, observed, Domain(faces=bean(0, 2).faces))
    model = shapemc.learn(cohort, method="pca")
    quality = [Quality("b", "check", "mirrored"), Quality("a"), Quality("c")]
    views = [replace(view, is_mirrored=view.name == "b") for view in views_of_cohort(cohort)]
    write_build(tmp_path, model, cohort, quality, views=views)

    stored = read_build(tmp_path)
    assert stored.cohort.names == cohort.names
    assert stored.cohort.shapes == pytest.approx(shapes)
    assert np.array_equal(stored.cohort.observed, observed)
    assert np.array_equal(stored.model.basis, model.basis)
    assert [(row["case"], row["status"]) for row in stored.quality_rows] == [("b", "check"), ("a", "ok"), ("c", "ok")]
    assert shapemc.read_mesh(tmp_path / "shapes" / "b.vtp").points[:, 0] == pytest.approx(-shapes[1, :, 0])


def test_the_quality_table_lists_skipped_cases_first_and_then_the_worst():
    measured = [
        (Quality("good"), {"poor fit": 0.1}),
        (Quality("nearly poor"), {"poor fit": 0.9, "unusual shape": 0.9, "not measured": np.nan}),
        (Quality("poor"), {"poor fit": 1.0}),
        (Quality("worst"), {"poor fit": 1.5, "not measured": np.nan, "folds": 3.0}),
    ]
    rows = quality_table(Quality, measured, {"broken": "It is empty."}, anonymize=False)
    assert [(row.case, row.status, row.notes) for row in rows] == [
        ("broken", "skipped", "It is empty."),
        ("worst", "check", "folds; poor fit"),
        ("poor", "check", "poor fit"),
        ("nearly poor", "ok", ""),
        ("good", "ok", ""),
    ]


def test_an_anonymous_quality_table_hides_why_a_case_was_skipped():
    (row,) = quality_table(Quality, [], {"case_001": "Cannot open Smith.nrrd."}, anonymize=True)
    assert row.status == "skipped"
    assert "Smith" not in row.notes
