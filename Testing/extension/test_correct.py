"""The Correct section: finding faults in a segmentation, and completing a lung that the scan cuts off."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import shapemc
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.cases import usable_nodes
from ShapeMCLib.reviewing import Review
from ShapeMCLib.shape_model import ShapeModel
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


def right_lung_mask(labels):
    return sitk.GetArrayFromImage(labels) == RIGHT_LUNG_LABEL


def litres_of(mask):
    return mask.sum() * VOXEL_ML / 1e3


def point_on_right_chest_wall(labels):
    """Return the RAS position of the rightmost voxel of the right lung, at a height of about 20 mm."""
    lung_points = voxel_centres(labels)[right_lung_mask(labels)]
    slab_points = lung_points[abs(lung_points[:, 2] - 20) < 3]
    return slab_points[slab_points[:, 0].argmax()]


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
    assert "applied: dent of" in section.summary_label.text, user.message
    assert "resection or a collapse" in section.summary_label.text

    # In a reopened scene, the dent is coloured, and Preview replaces the colours by the corrected segment.
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    review = Review(user.logic.settings.review)
    suspicion = slicer.util.arrayFromModelPointData(review.node, "Suspicion")
    suspect_points = model_points(review.node)[suspicion >= 1]
    assert np.linalg.norm(suspect_points.mean(axis=0) - dent_centre) < DENT_RADIUS_MM
    assert review.node.GetDisplayNode().GetScalarVisibility()
    assert not review.segmentation.GetDisplayVisibility()
    section.preview_box.checked = True
    assert review.segmentation.GetDisplayVisibility()
    assert not review.node.GetDisplayNode().GetVisibility()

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
