"""The Evaluate section: its scores, plots, table and report."""

from pathlib import Path

import numpy as np
import pytest
import slicer
from PySide6.QtGui import QDesktopServices
from slicer.util import arrayFromTableColumn

import shapemc
from ShapeMCLib.cases import add_cases
from ShapeMCLib.evaluating import Comparison
from slicer_host.specimens import FLIP_LPS_RAS


@pytest.fixture
def shapes(host):
    """The (5, 40, 3) RAS points of five shapes in correspondence, which are also in the scene as point lists."""
    rng = np.random.default_rng(0)
    template = 30 * rng.normal(size=(40, 3))
    stretches = rng.uniform(0.8, 1.2, (5, 1, 3))
    shapes = template * stretches + rng.normal(size=(5, 40, 3))
    for number, points in enumerate(shapes):
        point_list = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", f"Müller {number}")
        slicer.util.updateMarkupsControlPointsFromArray(point_list, points)
    return shapes


@pytest.fixture
def opened_pages(monkeypatch):
    """The paths that the panel has asked the web browser to open."""
    paths = []

    def open_url(url):
        paths.append(Path(url.toLocalFile()))
        return True

    monkeypatch.setattr(QDesktopServices, "openUrl", open_url)
    return paths


def test_panel_shows_the_library_scores_also_in_a_reopened_scene(
    host, user, shapes, tmp_path, opened_pages, answer_file_dialogs
):
    add_cases(slicer.util.getNodesByClass("vtkMRMLMarkupsNode"))
    section = user.unfold("Evaluate")
    section.method_boxes["prior"].checked = False
    user.press("Compare methods")
    expected = shapemc.evaluate(shapes * FLIP_LPS_RAS, methods=["local", "pca"])
    assert f"PCA {expected.score('pca', 4).completion:.1f} mm" in section.summary_label.text, user.message
    user.save_and_reopen_scene(tmp_path / "scene.mrb")

    # The table
    table = user.logic.settings.evaluation
    expected_completion = [score.completion for score in expected.scores]
    assert arrayFromTableColumn(table, "completion") == pytest.approx(expected_completion, rel=1e-3)
    user.press("Table")
    assert host.logic.GetSelectionNode().GetActiveTableID() == table.GetID()

    # A plot
    section.measure_box.currentText = "Generalization"
    user.press("Plot")
    chart = Comparison(table).charts["Generalization"]
    assert host.logic.GetSelectionNode().GetActivePlotChartID() == chart.GetID()
    assert "whole" in section.caption_label.text
    series = chart.GetNthPlotSeriesNode(1)
    sizes = arrayFromTableColumn(series.GetTableNode(), series.GetXColumnName())
    errors = arrayFromTableColumn(series.GetTableNode(), series.GetYColumnName())
    assert series.GetName() == "PCA"
    assert sizes.tolist() == expected.sizes
    assert errors == pytest.approx([expected.score("pca", size).generalization for size in sizes], rel=1e-3)

    # The report. Its temporary copy holds the cases' names, so it is removed when the scene closes.
    answer_file_dialogs(tmp_path / "scores")
    user.press("Open evaluation report")
    user.press("Save evaluation report…")
    page = (tmp_path / "scores.html").read_text(encoding="utf-8")
    assert page == opened_pages[0].read_text(encoding="utf-8")
    assert "Müller 3" in page
    assert "Completion" in page
    # Ubuntu's Firefox can read only those files of the home folder that are not hidden.
    assert not opened_pages[0].relative_to(Path.home()).parts[0].startswith(".")
    host.close_scene()
    assert not any(Path.home().iterdir())


def test_evaluation_reports_too_few_cases_and_no_method(user, shapes):
    section = user.unfold("Evaluate")
    add_cases(slicer.util.getNodesByClass("vtkMRMLMarkupsNode")[:2])
    user.press("Compare methods")
    assert "one to test" in user.message

    for check_box in section.method_boxes.values():
        check_box.checked = False
    user.press("Compare methods")
    assert "at least one method" in user.message
