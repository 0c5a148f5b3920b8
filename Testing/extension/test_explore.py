import numpy as np
import pytest
import slicer
from PySide6.QtWidgets import QFileDialog
from vtkmodules.vtkFiltersCore import vtkMassProperties

import shapemc
from slicer_host.pythonqt import unwrap
from slicer_host.specimens import egg_model, points_of

RAS = np.array([-1, -1, 1])


@pytest.fixture(scope="module")
def model():
    return egg_model()


@pytest.fixture
def node(user, model, tmp_path, monkeypatch):
    model.save(tmp_path / "eggs.shapemc")
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(tmp_path / "eggs.shapemc")], ""))
    user.press("Open…")
    (tmp_path / "eggs.shapemc").unlink()
    assert not user.message
    return user.panel.model.node


def litres(data):
    measure = vtkMassProperties()
    measure.SetInputData(data)
    return measure.GetVolume() / 1e6


def shows(node, model, coefficients):
    return np.allclose(points_of(node), model.instance(coefficients) * RAS, atol=1e-3)


def test_sliders_move_the_node_together_and_the_volume_follows(user, node, model):
    user.slide(0, 2.0)
    user.slide(2, -1.5)
    user.slide(0, 1.0)
    assert shows(node, model, [1, 0, -1.5])
    assert user.explore.volume.text == f"Volume: {litres(node.GetPolyData()):#.3g} litres"
    outward = points_of(node) - points_of(node).mean(axis=0)
    assert (np.sum(slicer.util.arrayFromModelPointData(node, "Normals") * outward, axis=1) > 0).all()
    user.press("Reset")
    assert shows(node, model, []) and user.explore.modes.sliders[2].value == 0


def test_each_random_instance_is_new_and_the_sliders_show_it(user, node, model):
    user.press("Random")
    first = user.panel.model.coefficients
    user.press("Random")
    second = user.panel.model.coefficients
    assert shows(node, model, second) and not np.allclose(first, second)
    assert [slider.value for slider in user.explore.modes.sliders] == pytest.approx(second[:5])


def test_the_panel_follows_the_console(user, node):
    user.logic.show(node, [0, 1.25])
    user.logic.settings.modes_shown = 7
    user.wait()
    assert [slider.value for slider in user.explore.modes.sliders] == [0, 1.25, 0, 0, 0, 0, 0]


def test_colours_are_millimetres_with_a_legend(user, node, model):
    user.explore.colouring.currentText = "Displacement from the mean"
    user.slide(1, 2.0)
    expected = np.linalg.norm(model.instance([0, 2]) - model.mean, axis=1)
    assert slicer.util.arrayFromModelPointData(node, "Displacement") == pytest.approx(expected, abs=1e-3)
    user.explore.colouring.currentText = "Local variability"
    spread = np.sqrt(np.sum((model.sample(4000) - model.mean) ** 2, axis=2).mean(axis=0))
    assert slicer.util.arrayFromModelPointData(node, "Variability") == pytest.approx(spread, rel=0.06)
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(node)
    assert legend.GetVisibility() and legend.GetTitleText() == "Variability (mm)"
    user.explore.colouring.currentText = "Plain"
    assert not legend.GetVisibility() and not node.GetDisplayNode().GetScalarVisibility()


def test_the_parts_are_shown_on_the_model_and_on_its_sphere(user, node):
    user.explore.colouring.currentText = "Parts and sphere map"
    user.wait()
    sphere = user.panel.model.sphere
    parts = slicer.util.arrayFromModelPointData(node, "Part")
    assert set(parts) == set(range(1, 11)) and user.explore.colouring.currentText == "Parts and sphere map"
    assert np.array_equal(parts, slicer.util.arrayFromModelPointData(sphere, "Part"))
    on = points_of(sphere)
    assert np.linalg.lstsq(np.c_[on, np.ones(len(on))], np.sum(on**2, axis=1))[1] < 1e-6  # one sphere fits them all


def test_a_mode_plays_as_a_sequence_until_a_slider_moves(user, node, model):
    user.slide(0, 1.0)
    user.explore.played.value = 2
    user.press("Play mode")
    browser = user.panel.model.browser
    proxy = browser.GetProxyNode(browser.GetMasterSequenceNode())
    browser.SetSelectedItemNumber(6)
    assert browser.GetPlaybackActive() and shows(proxy, model, [1, 3]) and not node.GetDisplayVisibility()
    user.slide(0, 0.5)
    assert (
        not browser.GetPlaybackActive() and node.GetDisplayVisibility() and not proxy.GetDisplayNode().GetVisibility()
    )
    user.press("Play mode")
    user.press("Stop")
    user.press("Add all")
    assert len(slicer.util.getNodesByClass("vtkMRMLSequenceNode")) == 1 and not user.rows


def test_plots_hold_the_variances_and_scores(host, user, node, model):
    view = host.scene.AddNewNodeByClass("vtkMRMLPlotViewNode")
    expected = {"Variance": 100 * model.variances / model.variances.sum(), "Scores": model.scores[:, 1]}
    for button, values in expected.items():
        user.press(button)
        series = view.GetPlotChartNode().GetNthPlotSeriesNode(0)
        assert slicer.util.arrayFromTableColumn(series.GetTableNode(), series.GetYColumnName()) == pytest.approx(values)


def test_an_instance_is_exported_as_a_model_and_as_a_segmentation(user, node, model):
    user.slide(0, 2.0)
    user.press("As model")
    user.press("As segmentation")
    user.press("Reset")
    copy = slicer.util.getNode("eggs instance")
    assert shows(copy, model, [2])
    (filled,) = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    segment = filled.GetSegmentation().GetNthSegmentID(0)
    voxel = np.prod(filled.GetBinaryLabelmapInternalRepresentation(segment).GetSpacing())
    count = np.count_nonzero(slicer.util.arrayFromSegmentInternalBinaryLabelmap(filled, segment))
    assert count * voxel / 1e6 == pytest.approx(litres(copy.GetPolyData()), rel=0.01)
    assert filled.GetSegmentCenterRAS(segment) == pytest.approx(points_of(copy).mean(axis=0), abs=5)


def test_a_saved_file_is_the_same_model(user, node, model, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "copy"), ""))
    user.press("Save…")
    assert np.array_equal(shapemc.load(tmp_path / "copy.shapemc").basis, model.basis)
    user.press("Save…")
    assert "exists already" in user.message


def test_a_bundle_reopens_with_two_working_models_in_their_folders(host, user, node, model, tmp_path):
    other = egg_model(seed=1)
    other.save(tmp_path / "other.shapemc")
    user.slide(0, 2.0)
    user.explore.colouring.currentText = "Displacement from the mean"
    user.panel.choose(user.logic.open_model(tmp_path / "other.shapemc"))
    (tmp_path / "other.shapemc").unlink()
    user.build.fields["seed"][1].value = 7
    user.press("Play mode")
    user.choose(user.explore.selector, node)
    assert host.scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    host.close_scene()
    user.wait()
    assert user.panel.model is None and user.build.fields["seed"][1].value == 0
    assert not unwrap(user.explore.modes.widget).isVisible()

    host.scene.AddNewNodeByClass("vtkMRMLModelNode")  # so that the bundle's IDs must change
    host.scene.AddNewNodeByClass("vtkMRMLTextNode")
    assert host.scene.ReadFromMRB(str(tmp_path / "scene.mrb"))
    user.wait()
    assert user.explore.modes.sliders[0].value == 2 and user.build.fields["seed"][1].value == 7
    assert user.explore.colouring.currentText == "Displacement from the mean"
    first, second = (slicer.util.getNode(name) for name in ("eggs", "other"))
    user.slide(1, -1.0)
    user.choose(user.explore.selector, second)
    user.slide(2, 1.0)
    assert shows(first, model, [2, -1]) and shows(second, other, [0, 0, 1])
    tree = host.scene.GetSubjectHierarchyNode()
    assert tree.GetItemName(tree.GetItemParent(tree.GetItemByDataNode(second))) == "other"


def test_deleting_the_model_or_its_data_leaves_a_panel_that_says_so(host, user, node):
    host.scene.RemoveNode(slicer.util.getNode("eggs data"))
    user.wait()
    assert "has no model data" in user.message and not user.button("Reset").isEnabled()
    host.scene.RemoveNode(node)
    user.wait()
    assert user.panel.model is None
