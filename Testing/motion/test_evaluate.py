import shapemc


def test_a_motion_build_is_evaluated_as_itself_or_from_its_folder(built, tmp_path):
    expected = shapemc.evaluate(built.cohort, methods="pca")
    assert shapemc.evaluate(built, methods="pca") == expected
    assert shapemc.evaluate(built.folder, tmp_path, methods="pca").scores == expected.scores
    assert expected.unit == "mm"
    assert "Motion model" in (tmp_path / "report.html").read_text("utf-8")
