import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import shapemc
from shapemc.imaging.images import grid_of
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.cases import usable_nodes
from ShapeMCLib.reviewing import Review
from ShapeMCLib.shape_model import ShapeModel
from slicer_host.specimens import ball, like, points_of, pose, segmentation_from, volume_from, voxels_on

ML = 4**3 / 1e3  # a voxel


@pytest.fixture(scope="module")
def model():
    return shapemc.learn(shapemc.correspond([chest_phantom(seed, 4).labels for seed in range(5)], points=600))


@pytest.fixture(scope="module")
def truth():
    return chest_phantom(9, 4).labels


@pytest.fixture
def section(user, model):
    user.panel.choose(ShapeModel.add(model, "Lung").node)
    return user.unfold("Correct")


def test_a_dent_is_coloured_previewed_and_accepted_as_a_new_segment(user, section, truth, tmp_path):
    voxels = sitk.GetArrayFromImage(truth)
    lung = grid_of(truth).points()[voxels == 1] * [-1, -1, 1]
    level = lung[abs(lung[:, 2] - 20) < 3]
    wall = level[level[:, 0].argmax()]
    lost = ball(truth, wall, 32) & (voxels == 1)
    faulty = like(truth, np.where(lost, 3, voxels))  # the tumour shares the lung's layer
    case = segmentation_from(faulty, "Case", ["A", "B", "tumour"], pose([10, -20, 30], [40, 5, -15]))
    user.choose(section.case.nodes, case)
    section.case.segments.currentText = "A"
    user.press("Find faults")
    assert "A dent of" in section.summary.text and "resection or a collapse" in section.summary.text, user.message
    user.reopen(tmp_path / "scene.mrb")

    review, grid = Review(user.logic.settings.review), volume_from(truth, "Grid")
    suspect = points_of(review.node)[slicer.util.arrayFromModelPointData(review.node, "Suspicion") >= 1]
    assert np.linalg.norm(suspect.mean(axis=0) - wall) < 32 and review.node.GetDisplayNode().GetScalarVisibility()
    assert not review.segmentation.GetDisplayVisibility()
    section.preview.checked = True
    assert review.segmentation.GetDisplayVisibility() and not review.node.GetDisplayNode().GetVisibility()
    user.press("Accept")
    new, case = slicer.util.getNode("Case A corrected"), user.logic.settings.patient
    mended, before = voxels_on(grid, new), faulty_lung(faulty)
    assert new.GetSegmentation().GetNumberOfSegments() == 1 and new not in usable_nodes()
    kept, own = (node.GetSegmentation().GetNthSegment(0) for node in (new, case))
    assert kept.GetName() == "A" and kept.GetColor() == pytest.approx(own.GetColor(), abs=1e-3)
    assert (mended & lost).sum() > 0.7 * lost.sum() and (mended != before)[~ball(truth, wall, 55)].sum() == 0
    assert review.figures["added_ml"] == pytest.approx((mended & ~before).sum() * ML, abs=0.5)
    assert np.array_equal(voxels_on(grid, case), before) and case.GetSegmentation().GetNumberOfSegments() == 3
    review.discard()
    user.wait()
    assert new.GetScene() and not section.accept.enabled


def faulty_lung(labels):
    return sitk.GetArrayFromImage(labels) == 1


def test_a_cut_off_lung_is_completed_and_can_be_edited(user, section, truth):
    heights = np.flatnonzero(faulty_lung(truth).any(axis=(1, 2)))
    short = truth[:, :, int(np.quantile(heights, 0.3)) :]
    user.choose(section.case.nodes, segmentation_from(short, "Short", ["right lung", "left lung"]))
    user.press("Fit")
    assert "90% interval" in section.summary.text and "is predicted" in section.summary.text, user.message
    review, whole, seen = Review(user.logic.settings.review), *(faulty_lung(x).sum() * ML / 1e3 for x in (truth, short))
    low, high = review.figures["interval"]
    assert low < review.figures["litres"] < high and abs(review.figures["litres"] - whole) < 0.5 * (whole - seen)
    predicted, cut = points_of(review.predicted), short.GetOrigin()[2]
    assert np.median(predicted[:, 2]) < cut and predicted[:, 0].mean() > 0
    spread, below = slicer.util.arrayFromModelPointData(review.node, "Uncertainty"), points_of(review.node)[:, 2] < cut
    assert spread[below].mean() > 1.5 * spread[~below].mean()
    user.press("Accept")
    assert voxels_on(volume_from(truth, "Grid"), review.accepted).sum() * ML / 1e3 == pytest.approx(whole, rel=0.08)

    user.unfold("Edit")
    user.press("The case")
    assert points_of(user.logic.settings.edit) == pytest.approx(points_of(review.surface), abs=1e-3)


def test_the_wrong_side_an_empty_segment_and_a_deleted_case_are_named(host, user, section, truth):
    user.choose(section.case.nodes, case := segmentation_from(truth, "Case", ["right lung", "left lung"]))
    section.case.segments.currentText = "left lung"
    user.press("Find faults")
    assert user.message.startswith("Case: This is the left-lung")
    case.GetSegmentation().AddEmptySegment("new", "new")
    user.panel.refresh()
    section.case.segments.currentText = "new"
    user.press("Find faults")
    assert "segment is empty" in user.message
    section.case.segments.currentText = "right lung"
    user.press("Find faults", wait=False)
    host.scene.RemoveNode(case)
    user.wait()
    assert user.message == "Stopped, because Case was deleted." and user.logic.settings.review is None
