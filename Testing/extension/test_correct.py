"""The Correct section: finding faults in a segmentation, and completing a lung that the scan cuts off."""

import numpy as np
import pytest
import qt
import SimpleITK as sitk
import slicer

import shapemc
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib import views
from ShapeMCLib.cases import usable_nodes
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.images import scan_of
from ShapeMCLib.reviewing import Review
from ShapeMCLib.shape_model import ShapeModel
from slicer_host.pythonqt import unwrap
from slicer_host.specimens import (
    ball_mask,
    label_image_like,
    model_points,
    rigid_matrix,
    segment_mask,
    segmentation_from,
    volume_from,
    voxel_centres,
)

SPACING_MM = 4
VOXEL_ML = SPACING_MM**3 / 1e3
RIGHT_LUNG_LABEL = 1
TUMOUR_LABEL = 3
DENT_RADIUS_MM = 32


@pytest.fixture(scope="module")
def model():
    """A model of the right lung, from five synthetic chests."""
    label_images = [chest_phantom(seed, SPACING_MM).labels for seed in range(5)]
    return shapemc.learn(shapemc.correspond(label_images, points=600))


@pytest.fixture(scope="module")
def true_labels():
    """The lungs of a chest from which the model has not learned."""
    return chest_phantom(9, SPACING_MM).labels


@pytest.fixture
def section(user, model):
    user.panel.choose_model(ShapeModel.add(model, "Lung").node)
    return user.unfold("Correct")


@pytest.fixture
def slice_view(host):
    """An axial slice view."""
    layers = host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")
    view = host.scene.AddNewNodeByClass("vtkMRMLSliceNode")
    yield view
    host.scene.RemoveNode(view)
    host.scene.RemoveNode(layers)


def right_lung_mask(labels):
    return sitk.GetArrayFromImage(labels) == RIGHT_LUNG_LABEL


def litres_of(mask):
    return mask.sum() * VOXEL_ML / 1e3


def point_on_right_chest_wall(labels):
    """Return the RAS position of the rightmost voxel of the right lung, at a height of about 20 mm."""
    lung_points = voxel_centres(labels)[right_lung_mask(labels)]
    slab_points = lung_points[abs(lung_points[:, 2] - 20) < 3]
    return slab_points[slab_points[:, 0].argmax()]


def tick(section, row, is_ticked):
    section.table.widget.item(row, 0).setCheckState(qt.Qt.Checked if is_ticked else qt.Qt.Unchecked)


def dented_patient(true_labels, name):
    """Add a CT and a segmentation of it whose right lung has a dent. Return both, and the dent's centre."""
    dent_centre = point_on_right_chest_wall(true_labels)
    lung = right_lung_mask(true_labels) & ~ball_mask(true_labels, dent_centre, DENT_RADIUS_MM)
    case = segmentation_from(label_image_like(true_labels, lung.astype(np.uint8)), name, ["right lung"])
    ct = volume_from(chest_phantom(9, SPACING_MM).ct, f"{name} CT")
    case.SetReferenceImageGeometryParameterFromVolumeNode(ct)
    return case, ct, dent_centre


def test_dent_is_coloured_previewed_and_accepted_as_a_new_segment(user, section, true_labels, tmp_path):
    # A tumour segment replaces part of the lung. Both segments lie in the same layer of the segmentation.
    dent_centre = point_on_right_chest_wall(true_labels)
    dent_mask = ball_mask(true_labels, dent_centre, DENT_RADIUS_MM) & right_lung_mask(true_labels)
    dented_voxels = np.where(dent_mask, TUMOUR_LABEL, sitk.GetArrayFromImage(true_labels))
    dented_labels = label_image_like(true_labels, dented_voxels)
    parent = rigid_matrix([10, -20, 30], [40, 5, -15])
    case = segmentation_from(dented_labels, "Case", ["A", "B", "tumour"], parent)
    user.choose(section.case_chooser.node_selector, case)
    section.case_chooser.segment_box.currentText = "A"
    user.press("Find faults")
    assert section.table.ticked_numbers == [1], user.message
    assert "No CT was used" in section.summary_label.text
    assert "resection or a collapse" in section.summary_label.text

    # In a reopened scene, the dent is coloured, and Preview adds the corrected segment.
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    review = Review(user.logic.settings.review)
    suspicion = slicer.util.arrayFromModelPointData(review.node, "Suspicion")
    suspect_points = model_points(review.node)[suspicion >= 1]
    assert np.linalg.norm(suspect_points.mean(axis=0) - dent_centre) < DENT_RADIUS_MM
    assert review.node.GetDisplayNode().GetScalarVisibility()
    section.preview_box.checked = False
    assert not review.segmentation.GetDisplayVisibility()
    assert review.node.GetDisplayNode().GetVisibility3D()
    section.preview_box.checked = True
    assert review.segmentation.GetDisplayVisibility()
    assert not review.node.GetDisplayNode().GetVisibility3D()

    # The regions' voxels are not saved, so a tick is refused and restored.
    tick(section, 0, False)
    user.wait()
    assert "press Find faults again" in user.message
    assert section.table.ticked_numbers == [1]

    # Accept adds one segment with the original's name and colour. Add all would not take it as a case.
    user.press("Accept")
    case = user.logic.settings.patient
    corrected = slicer.util.getNode("Case A corrected")
    assert corrected.GetSegmentation().GetNumberOfSegments() == 1
    assert corrected not in usable_nodes()
    original_segment = case.GetSegmentation().GetNthSegment(0)
    corrected_segment = corrected.GetSegmentation().GetNthSegment(0)
    assert corrected_segment.GetName() == "A"
    assert corrected_segment.GetColor() == pytest.approx(original_segment.GetColor(), abs=1e-3)

    # Most of the dent is filled, and no voxel changes far from it or in the original.
    grid = volume_from(true_labels, "Grid")
    original_mask = right_lung_mask(dented_labels)
    corrected_mask = segment_mask(corrected, grid)
    is_far_from_dent = ~ball_mask(true_labels, dent_centre, 55)
    assert (corrected_mask & dent_mask).sum() > 0.7 * dent_mask.sum()
    assert np.array_equal(corrected_mask[is_far_from_dent], original_mask[is_far_from_dent])
    assert review.figures["added_ml"] == pytest.approx((corrected_mask & ~original_mask).sum() * VOXEL_ML, abs=0.5)
    assert np.array_equal(segment_mask(case, grid), original_mask)
    assert case.GetSegmentation().GetNumberOfSegments() == 3

    # The accepted segmentation outlives the review.
    review.discard()
    user.wait()
    assert corrected.GetScene()
    assert not section.accept_button.enabled


def test_cut_off_lung_is_completed_and_can_be_edited(user, section, true_labels):
    lung_slices = np.flatnonzero(right_lung_mask(true_labels).any(axis=(1, 2)))
    first_kept_slice = int(np.quantile(lung_slices, 0.3))
    cut_labels = true_labels[:, :, first_kept_slice:]
    case = segmentation_from(cut_labels, "Short", ["right lung", "left lung"])
    user.choose(section.case_chooser.node_selector, case)
    user.press("Fit")
    assert "90% interval" in section.summary_label.text, user.message
    assert "is predicted" in section.summary_label.text

    # The error of the volume is less than half of the missing volume.
    review = Review(user.logic.settings.review)
    true_litres = litres_of(right_lung_mask(true_labels))
    missing_litres = true_litres - litres_of(right_lung_mask(cut_labels))
    lower_limit, upper_limit = review.figures["interval"]
    assert lower_limit < review.figures["litres"] < upper_limit
    assert abs(review.figures["litres"] - true_litres) < 0.5 * missing_litres

    # The predicted part lies below the cut and on the right, and it is the less certain part.
    cut_height = cut_labels.GetOrigin()[2]
    predicted_points = model_points(review.predicted)
    assert np.median(predicted_points[:, 2]) < cut_height
    assert predicted_points[:, 0].mean() > 0
    uncertainty = slicer.util.arrayFromModelPointData(review.node, "Uncertainty")
    is_below_cut = model_points(review.node)[:, 2] < cut_height
    assert uncertainty[is_below_cut].mean() > 1.5 * uncertainty[~is_below_cut].mean()

    user.press("Accept")
    accepted_mask = segment_mask(review.accepted, volume_from(true_labels, "Grid"))
    assert litres_of(accepted_mask) == pytest.approx(true_litres, rel=0.08)

    user.unfold("Edit")
    user.press("The case")
    assert model_points(user.logic.settings.edit) == pytest.approx(model_points(review.surface), abs=1e-3)


def test_messages_name_the_wrong_side_an_empty_segment_and_a_deleted_case(host, user, section, true_labels):
    case = segmentation_from(true_labels, "Case", ["right lung", "left lung"])
    user.choose(section.case_chooser.node_selector, case)
    segment_box = section.case_chooser.segment_box

    segment_box.currentText = "left lung"
    user.press("Find faults")
    assert user.message.startswith("Case: This is the left-lung")

    case.GetSegmentation().AddEmptySegment("new", "new")
    user.panel.refresh()
    segment_box.currentText = "new"
    user.press("Find faults")
    assert "segment is empty" in user.message

    segment_box.currentText = "right lung"
    user.press("Find faults", wait=False)
    host.scene.RemoveNode(case)
    user.wait()
    assert user.message == "Stopped, because Case was deleted."
    assert user.logic.settings.review is None


def test_console_lists_the_regions_and_applies_only_those_chosen(user, model, true_labels, tmp_path):
    dent_centre = point_on_right_chest_wall(true_labels)
    lung = right_lung_mask(true_labels) & ~ball_mask(true_labels, dent_centre, DENT_RADIUS_MM)
    case = segmentation_from(label_image_like(true_labels, lung.astype(np.uint8)), "Case", ["right lung"])
    ct = volume_from(chest_phantom(9, SPACING_MM).ct, "CT")
    model_node = ShapeModel.add(model, "Lung").node

    review = user.logic.correct(model_node, case, ct=ct, apply=[], pictures=tmp_path / "pictures")

    (region,) = review.regions
    assert (region["kind"], region["side"], region["applied"]) == ("dent", "right", False)
    assert np.linalg.norm(region["centre"] - dent_centre) < DENT_RADIUS_MM
    assert review.figures["added_ml"] == 0
    assert review.scan is ct
    assert (tmp_path / "pictures/region_1.png").is_file()
    applied = user.logic.correct(model_node, case, ct=ct, apply=[region["number"]])
    assert applied.figures["added_ml"] == region["millilitres"] > 30


def test_ticks_choose_the_regions_of_the_preview_and_a_click_moves_the_slices(user, section, true_labels, slice_view):
    case, ct, dent_centre = dented_patient(true_labels, "Case")
    user.choose(section.case_chooser.node_selector, case)
    assert section.scan_selector.currentNode() is ct
    user.press("Find faults")
    review = Review(user.logic.settings.review)
    (region,) = review.regions
    assert "evidence" not in review.summary
    assert region["side"] == "right"
    assert user.window.minimumSizeHint().width() <= user.window.width()

    slice_view.SetSliceOffset(-500)
    section.table.widget.selectRow(0)
    assert slice_view.GetSliceOffset() == pytest.approx(dent_centre[2], abs=DENT_RADIUS_MM / 2)

    original = segment_mask(case, ct)
    corrected = segment_mask(review.segmentation, ct)
    tick(section, 0, False)
    assert not user.panel.is_busy
    assert np.array_equal(segment_mask(review.segmentation, ct), original)
    assert review.figures["litres"] == pytest.approx(litres_of(original))
    user.wait()
    assert "nothing changed" in section.summary_label.text
    tick(section, 0, True)
    user.press("Accept")
    assert np.array_equal(segment_mask(review.accepted, ct), corrected)
    assert litres_of(corrected & ~original) * 1e3 == pytest.approx(region["millilitres"])

    # The accepted result can be the next case, on the same CT. The nodes of the review cannot.
    user.choose(section.case_chooser.node_selector, review.accepted)
    assert section.scan_selector.currentNode() is ct
    with pytest.raises(AssertionError, match="does not offer"):
        user.choose(section.case_chooser.node_selector, review.surface)


def test_results_stay_with_their_patient(user, section, true_labels, slice_view):
    case_a, ct_a, _ = dented_patient(true_labels, "A")
    case_b, ct_b, _ = dented_patient(true_labels, "B")
    layers = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSliceCompositeNode")

    # If the user chooses another case during the job, the panel returns to the one whose result it shows.
    user.choose(section.case_chooser.node_selector, case_a)
    user.press("Find faults", wait=False)
    user.choose(section.case_chooser.node_selector, case_b)
    user.wait()
    assert section.case_chooser.node_selector.currentNode() is case_a
    review = Review(user.logic.settings.review)

    # Neither another case nor another CT has this result.
    for selector, other, own in (
        (section.case_chooser.node_selector, case_b, case_a),
        (section.scan_selector, ct_b, ct_a),
    ):
        user.choose(selector, other)
        assert not section.accept_button.enabled
        assert not unwrap(section.table.widget).isVisible()
        assert not is_visible(review.node) and not is_visible(review.segmentation)
        user.choose(selector, own)
        assert section.accept_button.enabled
    user.press("Accept")

    # An edit brings its own patient's scan back, and a kept segment lies on the grid of that scan.
    views.show(case_b, scan=ct_b)
    assert not is_visible(review.accepted)
    edit_section = user.unfold("Edit")
    user.press("The case")
    assert layers.GetBackgroundVolumeID() == ct_a.GetID()
    user.press("Keep as segment")
    kept = edit_section.session.kept_segmentation
    assert scan_of(kept) is ct_a
    assert segment_mask(kept, ct_a).sum() == pytest.approx(segment_mask(review.accepted, ct_a).sum(), rel=0.03)
    assert edit_section.export_button.enabled
    edit_section.session.place(model_points(edit_section.session.node)[0] + 5)
    user.wait()
    assert not edit_section.export_button.enabled

    surface = user.logic.settings.edit
    user.choose(section.case_chooser.node_selector, case_b)
    assert not is_visible(kept) and not is_visible(surface)
    assert not user.button("Keep as segment").isEnabled()
    user.press("The case")
    assert user.logic.settings.edit.GetName() == "B edit"
    assert layers.GetBackgroundVolumeID() == ct_b.GetID()


def test_only_ticked_points_of_the_chosen_ct_are_fitted(user, section, model, true_labels, slice_view):
    ct = volume_from(chest_phantom(9, SPACING_MM).ct, "CT")
    other_ct = volume_from(chest_phantom(9, SPACING_MM).ct, "Other CT")
    stray_points = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Stray")
    stray_points.AddControlPoint([900.0, 0.0, 0.0])
    markups_section = user.unfold("Fit to points and curves")
    user.choose(section.case_chooser.node_selector, ct)
    user.press("Fit to ticked")
    assert "Nothing is ticked" in user.message

    user.press("Click points")
    points = slicer.util.getNode("CT points")
    for point in shapemc.fit(model, true_labels).detailed.points[::20] * (-1, -1, 1):
        points.AddControlPoint(point.tolist())
    user.press("Fit to ticked")
    review = Review(user.logic.settings.review)
    assert "90% interval" in section.summary_label.text, user.message
    assert review.figures["litres"] == pytest.approx(litres_of(right_lung_mask(true_labels)), rel=0.1)
    assert is_visible(points) and not is_visible(stray_points)
    slice_view.SetSliceOffset(-500)
    user.press("Go to the next slice")
    assert slice_view.GetSliceOffset() == pytest.approx(review.next_slice[2])
    user.press("Accept")
    assert scan_of(review.accepted) is ct

    user.choose(section.case_chooser.node_selector, other_ct)
    assert [markups_section.list.item(row).text() for row in range(markups_section.list.count)] == ["Stray"]


def test_refusal_names_the_control_that_lifts_it_for_one_case(user, section, true_labels):
    lung = right_lung_mask(true_labels)
    is_upper = voxel_centres(true_labels)[..., 2] > 20
    lobes = label_image_like(true_labels, (lung * (1 + is_upper)).astype(np.uint8))
    selector = section.case_chooser.node_selector
    user.choose(selector, segmentation_from(lobes, "Operated", ["right lower lobe", "right upper lobe"]))
    user.press("Fit")
    assert "tick “Allow unusual”" in user.message
    section.unusual_box.checked = True
    user.press("Fit")
    assert "Volume" in section.summary_label.text, user.message

    user.choose(selector, segmentation_from(lobes, "Other", ["A", "B"]))
    assert not section.unusual_box.checked
    user.press("Fit", wait=False)
    user.open_tab("Build")  # The message still names the control of the section that started the job.
    user.wait()
    assert "as the “Segment”" in user.message
    section.labels_field.text = "1, 2"
    user.press("Fit")
    assert Review(user.logic.settings.review).figures["litres"] == pytest.approx(litres_of(lung), rel=0.05)


def test_edit_of_a_result_in_a_released_scene_stays_on_its_scan(user, section, true_labels, tmp_path):
    case, ct, _ = dented_patient(true_labels, "Old")
    model_node = user.panel.model.node
    review = user.logic.fit(model_node, case)
    user.unfold("Edit")
    user.press("The case")
    review._records_case = False  # ShapeMC 0.2 recorded neither the case of a review nor the scan of an edit.
    views.assign_to_scan(user.logic.settings.edit, None)
    scan_name = ct.GetName()
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    assert views.patient_scan(user.logic.settings.edit).GetName() == scan_name
