"""The Explore section: sliders, colours, animation, plots, export, and saving and reopening models."""

import numpy as np
import pytest
import slicer
from slicer.util import arrayFromModelPointData
from vtkmodules.vtkFiltersCore import vtkMassProperties

import shapemc
from slicer_host.specimens import FLIP_LPS_RAS, egg_model, model_points


@pytest.fixture(scope="module")
def model():
    return egg_model()


@pytest.fixture
def node(user, model, tmp_path, answer_file_dialogs):
    """The node of a model that the user has opened from a file. The file is then deleted."""
    path = tmp_path / "eggs.shapemc"
    model.save(path)
    answer_file_dialogs(path)
    user.open_tab("Explore")
    user.press("Open…")
    path.unlink()
    assert not user.message
    return user.panel.model.node


def enclosed_litres(model_node):
    """Return the volume inside a model node's surface, as VTK measures it."""
    mass_properties = vtkMassProperties()
    mass_properties.SetInputData(model_node.GetPolyData())
    return mass_properties.GetVolume() / 1e6


def shows_instance(model_node, model, coefficients):
    """Return whether the node's points are the library's instance with these coefficients."""
    return np.allclose(model_points(model_node), model.instance(coefficients) * FLIP_LPS_RAS, atol=1e-3)


def slider_values(user):
    return [slider.value for slider in user.explore.mode_sliders.sliders]


def test_sliders_update_the_points_the_normals_and_the_volume(user, node, model):
    user.slide(0, 2.0)
    user.slide(2, -1.5)
    user.slide(0, 1.0)
    assert shows_instance(node, model, [1, 0, -1.5])
    assert user.explore.volume_label.text == f"Volume: {enclosed_litres(node):#.3g} litres"
    outward_directions = model_points(node) - model_points(node).mean(axis=0)
    normals = arrayFromModelPointData(node, "Normals")
    assert (np.sum(normals * outward_directions, axis=1) > 0).all()

    user.press("Reset")
    assert shows_instance(node, model, [])
    assert slider_values(user)[2] == 0


def test_each_random_instance_is_new_and_the_sliders_show_it(user, node, model):
    user.press("Random")
    first_coefficients = user.panel.model.coefficients
    user.press("Random")
    second_coefficients = user.panel.model.coefficients
    assert shows_instance(node, model, second_coefficients)
    assert not np.allclose(first_coefficients, second_coefficients)
    assert slider_values(user) == pytest.approx(second_coefficients[:5])


def test_sliders_follow_changes_from_the_console(user, node):
    user.logic.show(node, [0, 1.25])
    user.logic.settings.modes_shown = 7
    user.wait()
    assert slider_values(user) == [0, 1.25, 0, 0, 0, 0, 0]


def test_colours_are_in_millimetres_and_have_a_legend(user, node, model):
    user.explore.colouring_box.currentText = "Displacement from the mean"
    user.slide(1, 2.0)
    displacements = np.linalg.norm(model.instance([0, 2]) - model.mean, axis=1)
    assert arrayFromModelPointData(node, "Displacement") == pytest.approx(displacements, abs=1e-3)

    user.explore.colouring_box.currentText = "Local variability"
    squared_displacements = np.sum((model.sample(4000) - model.mean) ** 2, axis=2)
    root_mean_square = np.sqrt(squared_displacements.mean(axis=0))
    assert arrayFromModelPointData(node, "Variability") == pytest.approx(root_mean_square, rel=0.06)
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(node)
    assert legend.GetVisibility()
    assert legend.GetTitleText() == "Variability (mm)"

    user.explore.colouring_box.currentText = "Plain"
    assert not legend.GetVisibility()
    assert not node.GetDisplayNode().GetScalarVisibility()


def test_parts_are_shown_on_the_model_and_on_its_sphere_map(user, node):
    user.explore.colouring_box.currentText = "Parts and sphere map"
    user.wait()
    assert user.explore.colouring_box.currentText == "Parts and sphere map"
    sphere = user.panel.model.sphere
    parts = arrayFromModelPointData(node, "Part")
    assert set(parts) == set(range(1, 11))
    assert np.array_equal(parts, arrayFromModelPointData(sphere, "Part"))

    # Points lie on one sphere exactly if |x|² is a linear function of x, so this fit must leave no residual.
    points = model_points(sphere)
    design = np.column_stack([points, np.ones(len(points))])
    squared_residual = np.linalg.lstsq(design, np.sum(points**2, axis=1))[1]
    assert squared_residual < 1e-6


def test_mode_plays_as_a_sequence_until_a_slider_moves(user, node, model):
    user.slide(0, 1.0)
    user.explore.played_mode_box.value = 2
    user.press("Play mode")
    browser = user.panel.model.browser
    animated_node = browser.GetProxyNode(browser.GetMasterSequenceNode())
    browser.SetSelectedItemNumber(6)  # the frame at three standard deviations
    assert browser.GetPlaybackActive()
    assert shows_instance(animated_node, model, [1, 3])
    assert not node.GetDisplayVisibility()

    user.slide(0, 0.5)
    assert not browser.GetPlaybackActive()
    assert node.GetDisplayVisibility()
    assert not animated_node.GetDisplayNode().GetVisibility()

    # A new sequence replaces the old one, and its surface does not count as a case.
    user.press("Play mode")
    user.press("Stop")
    user.press("Add all")
    assert len(slicer.util.getNodesByClass("vtkMRMLSequenceNode")) == 1
    assert not user.rows


def test_plots_show_the_variances_and_the_scores(host, user, node, model):
    plot_view = host.scene.AddNewNodeByClass("vtkMRMLPlotViewNode")

    def plotted_values():
        series = plot_view.GetPlotChartNode().GetNthPlotSeriesNode(0)
        return slicer.util.arrayFromTableColumn(series.GetTableNode(), series.GetYColumnName())

    user.press("Variance")
    assert plotted_values() == pytest.approx(100 * model.shares)
    user.press("Scores")
    assert plotted_values() == pytest.approx(model.scores[:, 1])


def test_instance_is_exported_as_a_model_and_as_a_segmentation(user, node, model):
    user.slide(0, 2.0)
    user.press("As model")
    user.press("As segmentation")
    user.press("Reset")
    exported_model = slicer.util.getNode("eggs instance")
    assert shows_instance(exported_model, model, [2])

    (segmentation,) = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    segment_id = segmentation.GetSegmentation().GetNthSegmentID(0)
    voxel_litres = np.prod(segmentation.GetBinaryLabelmapInternalRepresentation(segment_id).GetSpacing()) / 1e6
    voxel_count = np.count_nonzero(slicer.util.arrayFromSegmentInternalBinaryLabelmap(segmentation, segment_id))
    assert voxel_count * voxel_litres == pytest.approx(enclosed_litres(exported_model), rel=0.01)
    surface_centre = model_points(exported_model).mean(axis=0)
    assert segmentation.GetSegmentCenterRAS(segment_id) == pytest.approx(surface_centre, abs=5)


def test_save_adds_the_file_ending_and_never_replaces_a_file_unasked(user, node, model, tmp_path, answer_file_dialogs):
    answer_file_dialogs(tmp_path / "copy")
    user.press("Save…")
    assert np.array_equal(shapemc.load(tmp_path / "copy.shapemc").basis, model.basis)
    user.press("Save…")
    assert "exists already" in user.message


def test_scene_reopens_with_its_settings_and_two_working_models(host, user, node, model, tmp_path):
    seed_box = user.build.advanced_widgets["seed"]
    other_model = egg_model(seed=1)
    other_path = tmp_path / "other.shapemc"
    other_model.save(other_path)
    user.slide(0, 2.0)
    user.explore.colouring_box.currentText = "Displacement from the mean"
    user.panel.choose_model(user.logic.open_model(other_path))
    other_path.unlink()
    seed_box.value = 7
    user.press("Play mode")
    user.choose(user.explore.model_chooser.selector, node)
    assert host.scene.WriteToMRB(str(tmp_path / "scene.mrb"))

    # Closing the scene restores the defaults.
    host.close_scene()
    user.wait()
    assert user.panel.model is None
    assert seed_box.value == 0
    assert not user.explore.mode_sliders.widget.visible

    # These two nodes take the first IDs, so the saved nodes must get new ones.
    host.scene.AddNewNodeByClass("vtkMRMLModelNode")
    host.scene.AddNewNodeByClass("vtkMRMLTextNode")
    assert host.scene.ReadFromMRB(str(tmp_path / "scene.mrb"))
    user.wait()
    assert slider_values(user)[0] == 2
    assert seed_box.value == 7
    assert user.explore.colouring_box.currentText == "Displacement from the mean"

    first_node = slicer.util.getNode("eggs")
    other_node = slicer.util.getNode("other")
    user.slide(1, -1.0)
    user.choose(user.explore.model_chooser.selector, other_node)
    user.slide(2, 1.0)
    assert shows_instance(first_node, model, [2, -1])
    assert shows_instance(other_node, other_model, [0, 0, 1])
    hierarchy = host.scene.GetSubjectHierarchyNode()
    folder = hierarchy.GetItemParent(hierarchy.GetItemByDataNode(other_node))
    assert hierarchy.GetItemName(folder) == "other"


def test_panel_reports_deleted_model_data_and_forgets_a_deleted_model(host, user, node):
    host.scene.RemoveNode(slicer.util.getNode("eggs data *"))
    user.wait()
    assert "has no model data" in user.message
    assert not user.button("Reset").isEnabled()

    host.scene.RemoveNode(node)
    user.wait()
    assert user.panel.model is None
