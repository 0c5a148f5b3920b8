"""Whatever is drawn over a scan belongs to that patient."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from shapemc import Mesh
from shapemc.interop import join_meshes
from ShapeMCLib import views
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.images import add_volume
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.shape_model import ShapeModel
from slicer_host.specimens import add_body_segmentation, egg_model, model_points, volume_from


@pytest.fixture
def layers(host):
    """The volumes of one slice view."""
    return host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")


@pytest.fixture
def scans():
    return [volume_from(sitk.Image(20, 20, 20, sitk.sitkInt16), name) for name in ("Patient A", "Patient B")]


@pytest.fixture
def model_node():
    return ShapeModel.add(egg_model(), "Eggs").node


def test_showing_a_patient_hides_exported_kept_and_loaded_nodes_and_overlays(logic, layers, scans, model_node):
    loaded = add_body_segmentation(1)
    exported = logic.instance(model_node, segmentation=True)
    views.show(loaded, exported, scan=scans[0])
    views.show_overlay(add_volume(sitk.Image(4, 4, 4, sitk.sitkFloat32), "Jacobian"))
    assert is_visible(loaded)
    assert is_visible(exported)

    other = add_body_segmentation(2)
    views.show(other, scan=scans[1])
    assert [is_visible(node) for node in (loaded, exported, model_node, other)] == [False, False, False, True]
    assert layers.GetBackgroundVolumeID() == scans[1].GetID()
    assert layers.GetForegroundVolumeID() is None


def test_a_label_map_is_shown_over_its_own_scan_only(host, logic, layers, scans):
    label_map = host.scene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
    views.show(label_map, scan=scans[0])
    assert layers.GetLabelVolumeID() == label_map.GetID()
    layers.SetBackgroundVolumeID(scans[1].GetID())
    assert layers.GetLabelVolumeID() is None


def test_a_model_is_shown_over_no_scan(user, layers, scans, model_node):
    views.show(add_body_segmentation(1), scan=scans[0])
    user.wait()
    user.slide(0, 1.0)
    assert is_visible(model_node)
    assert layers.GetBackgroundVolumeID() is None


def test_another_scan_from_slicers_own_controls_hides_the_previous_patient(logic, layers, scans, model_node):
    outline = logic.instance(model_node)
    segmentation = add_body_segmentation(1)
    views.show(outline, segmentation, scan=scans[0])
    views.show_overlay(add_volume(sitk.Image(4, 4, 4, sitk.sitkFloat32), "Jacobian"))
    never_shown_by_shapemc = add_body_segmentation(2)

    layers.SetForegroundOpacity(0.9)
    assert is_visible(outline)

    layers.SetBackgroundVolumeID(scans[1].GetID())
    assert not is_visible(outline)
    assert not is_visible(segmentation)
    assert layers.GetForegroundVolumeID() is None
    assert is_visible(never_shown_by_shapemc)


def test_console_results_are_drawn_only_over_their_own_scan(logic, layers, model_node):
    own_scan, other_scan = logic.sample_cases(2)
    views.show(scan=own_scan)
    own_lungs = logic.segment(own_scan)
    other_lungs = logic.segment(other_scan)
    instance = logic.instance(model_node, segmentation=True)
    assert [is_visible(node) for node in (own_lungs, other_lungs, instance)] == [True, False, False]
    assert layers.GetBackgroundVolumeID() == own_scan.GetID()

    logic.show(model_node, [1.0])
    assert [is_visible(node) for node in (model_node, own_lungs)] == [True, False]
    assert layers.GetBackgroundVolumeID() is None
    assert is_visible(logic.instance(model_node))


def test_a_model_that_was_playing_does_not_return_over_a_scan(user, layers, scans, model_node):
    user.wait()
    user.press("Play mode")
    layers.SetBackgroundVolumeID(scans[0].GetID())
    user.press("Stop")
    assert not is_visible(model_node)


def test_a_patients_table_leaves_with_the_scan_and_a_cohorts_table_stays(host, layers, scans):
    table_views = [host.scene.AddNewNodeByClass("vtkMRMLTableViewNode") for _ in range(2)]
    tables = [host.scene.AddNewNodeByClass("vtkMRMLTableNode") for _ in range(2)]
    for view, table in zip(table_views, tables, strict=True):
        view.SetTableNodeID(table.GetID())
    views.assign_to_scan(tables[0], scans[0])

    views.show(scan=scans[0])
    assert [view.GetTableNode() for view in table_views] == tables
    views.show(scan=scans[1])
    assert [view.GetTableNode() for view in table_views] == [None, tables[1]]


def test_slice_views_frame_a_shape_that_extends_beyond_its_scan(host, scans, model_node):
    view = host.scene.AddNewNodeByClass("vtkMRMLSliceNode")
    view.SetDimensions(300, 200, 1)
    views.show(model_node, scan=scans[0])

    points = model_points(model_node)
    assert np.ptp(points, axis=0).min() > 20  # larger than the scan
    ras_to_pixels = np.linalg.inv(slicer.util.arrayFromVTKMatrix(view.GetXYToRAS()))
    pixels = points @ ras_to_pixels[:2, :3].T + ras_to_pixels[:2, 3]
    assert np.all((pixels > 0) & (pixels < [300, 200]))
    assert (np.ptp(pixels, axis=0) / [300, 200]).max() > 0.7


def test_slices_pass_through_one_of_two_lungs_and_not_between_them(host):
    view = host.scene.AddNewNodeByClass("vtkMRMLSliceNode")
    view.GetSliceToRAS().DeepCopy(np.eye(4)[:, [1, 2, 0, 3]].ravel())  # sagittal
    model = egg_model()
    egg = Mesh(model.mean - model.mean.mean(axis=0), model.domain.faces)
    pair = join_meshes([egg.with_points(egg.points + np.array([shift, 0, 0])) for shift in (-200, 200)])
    views.show(add_surface(pair, "Both lungs", None))
    assert abs(view.GetSliceOffset()) == pytest.approx(200, abs=10)
