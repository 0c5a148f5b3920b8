from pathlib import Path

import numpy as np
import pytest
import slicer
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QFileDialog

import shapemc


@pytest.fixture
def shapes(host):
    draws = np.random.default_rng(0)
    shapes = draws.normal(size=(40, 3)) * 30 * draws.uniform(0.8, 1.2, (5, 1, 3)) + draws.normal(size=(5, 40, 3))
    for number, points in enumerate(shapes):
        node = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", f"Müller {number}")
        slicer.util.updateMarkupsControlPointsFromArray(node, points)
    return shapes


def column(table, name):
    return slicer.util.arrayFromTableColumn(table, name)


def test_the_panel_plots_the_librarys_scores_and_a_bundle_keeps_them(host, user, shapes, tmp_path, monkeypatch):
    from ShapeMCLib.cases import add_cases
    from ShapeMCLib.evaluating import Comparison

    add_cases(slicer.util.getNodesByClass("vtkMRMLMarkupsNode"))
    section = user.unfold("Evaluate")
    section.methods["prior"].checked = False
    user.press("Compare methods")
    expected = shapemc.evaluate(shapes * [-1, -1, 1], methods=["local", "pca"])
    assert f"PCA {expected.score('pca', 4).completion:.1f} mm" in section.summary.text, user.message
    user.reopen(tmp_path / "scene.mrb")

    table = user.logic.settings.evaluation
    assert column(table, "completion") == pytest.approx([score.completion for score in expected.scores], rel=1e-3)
    section.charts.currentText = "Generalization"
    user.press("Plot")
    chart = Comparison(table).charts["Generalization"]
    assert host.logic.GetSelectionNode().GetActivePlotChartID() == chart.GetID() and "whole" in section.caption.text
    curve = chart.GetNthPlotSeriesNode(1)
    x, y = (column(curve.GetTableNode(), name) for name in (curve.GetXColumnName(), curve.GetYColumnName()))
    assert curve.GetName() == "PCA" and x.tolist() == expected.sizes
    assert y == pytest.approx([expected.score("pca", size).generalization for size in x], rel=1e-3)
    user.press("Table")
    assert host.logic.GetSelectionNode().GetActiveTableID() == table.GetID()

    opened = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: opened.append(Path(url.toLocalFile())) or True)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "scores"), ""))
    user.press("Open evaluation report")
    user.press("Save evaluation report…")
    page = (tmp_path / "scores.html").read_text(encoding="utf-8")
    assert page == opened[0].read_text(encoding="utf-8") and "Müller 3" in page and "Completion" in page
    host.close_scene()
    assert not opened[0].exists()


def test_an_evaluation_says_what_it_lacks(user, shapes):
    from ShapeMCLib.cases import add_cases

    section = user.unfold("Evaluate")
    add_cases(slicer.util.getNodesByClass("vtkMRMLMarkupsNode")[:2])
    user.press("Compare methods")
    assert "one to test" in user.message
    for box in section.methods.values():
        box.checked = False
    user.press("Compare methods")
    assert "at least one method" in user.message
