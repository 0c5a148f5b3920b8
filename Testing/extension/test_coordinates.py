"""The truth here is a formula in RAS, which never passes through the extension."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonTransforms import vtkThinPlateSplineTransform

from ShapeMCLib.nodes.files import file_ending_for, write_node
from ShapeMCLib.nodes.images import segmentation_to_image, volume_to_image
from slicer_host import specimens
from slicer_host.specimens import CENTRE, depth, points_of, pose

PARENT = pose([10, 25, -40], [30, -50, 15])


def inside_points(image):
    indices = np.argwhere(sitk.GetArrayViewFromImage(image))[::7, ::-1]
    return np.array([image.TransformIndexToPhysicalPoint(index.tolist()) for index in indices]) * [-1, -1, 1]


def test_fits_lie_on_their_cases_and_saved_transforms_carry_the_atlas_there(host, logic, tmp_path):
    makers = [specimens.label_volume, specimens.label_volume, specimens.segmentation, specimens.surface]
    nodes = [make(seed, PARENT if seed else None) for seed, make in enumerate(makers)]
    names = [node.GetName() for node in nodes]
    logic.build(nodes, points=400, transforms=True)
    assert host.scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    host.close_scene()
    assert host.scene.ReadFromMRB(str(tmp_path / "scene.mrb"))

    atlas = slicer.util.getNode("Atlas")
    for seed, name in enumerate(names):
        fit = points_of(slicer.util.getNode(f"{name} fit"))
        assert np.abs(depth(fit, seed)).mean() < 0.6
        assert np.abs(depth(fit * [-1, -1, 1], seed)).mean() > 50
        atlas.SetAndObserveTransformNodeID(slicer.util.getNode(f"Atlas to {name}").GetID())
        placed = np.zeros_like(fit)
        for point, result in zip(points_of(atlas), placed, strict=True):
            atlas.TransformPointToWorld(point, result)
        assert np.linalg.norm(placed - fit, axis=1).mean() < 0.5
        assert np.abs(depth(placed, seed)).mean() < 0.6 < np.abs(depth(points_of(atlas), seed)).mean()


@pytest.mark.parametrize(
    ("make", "read"), [(specimens.label_volume, volume_to_image), (specimens.segmentation, segmentation_to_image)]
)
def test_voxels_under_a_bending_transform_are_taken_where_they_are_shown(host, make, read):
    corners = CENTRE + 60 * (np.indices((2, 2, 2)).reshape(3, -1).T * 2 - 1)
    bend, before, after = vtkThinPlateSplineTransform(), vtkPoints(), vtkPoints()
    for point, extra in zip([*corners, CENTRE], [0] * 8 + [6], strict=True):
        before.InsertNextPoint(point)
        after.InsertNextPoint(point + np.array([15, 0, extra]))
    bend.SetSourceLandmarks(before)
    bend.SetTargetLandmarks(after)
    bend.SetBasisToR()
    node, parent = make(1), host.scene.AddNewNodeByClass("vtkMRMLTransformNode")
    parent.SetAndObserveTransformToParent(bend)
    unbent = inside_points(read(node))
    node.SetAndObserveTransformNodeID(parent.GetID())
    expected = np.mean([bend.TransformPoint(point) for point in unbent], axis=0)
    assert inside_points(read(node)).mean(axis=0) == pytest.approx(expected, abs=1)
    node.SetAndObserveTransformNodeID(None)
    assert np.array_equal(inside_points(read(node)), unbent)  # the node itself was left alone


def test_overlapping_segments_keep_all_their_voxels():
    from shapemc.cases.structures import Selection, find_structures

    node, other = specimens.segmentation(1), specimens.segmentation(2)
    alone = [
        find_structures(segmentation_to_image(one), Selection()).masks["structure"].volume for one in (node, other)
    ]
    node.GetSegmentation().CopySegmentFromSegmentation(
        other.GetSegmentation(), other.GetSegmentation().GetNthSegmentID(0)
    )
    for index, name in enumerate(["liver", "spleen"]):
        node.GetSegmentation().GetNthSegment(index).SetName(name)
    masks = find_structures(segmentation_to_image(node), Selection.parse(["liver", "spleen"])).masks
    assert [mask.volume for mask in masks.values()] == pytest.approx(alone, rel=0.02)


def test_landmarks_follow_a_transform_from_where_they_are_shown(host, logic):
    landmarks, move = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode"), pose([0, 0, 90], [1, 2, 3])
    landmarks.AddControlPoint([10, 20, 30], "apex")
    landmarks.UnsetNthControlPointPosition(landmarks.AddControlPoint([0, 0, 0], "unseen"))
    landmarks.SetAndObserveTransformNodeID(specimens.transform_node(PARENT).GetID())
    moved = logic.propagate(landmarks, specimens.transform_node(move))
    assert list(moved.GetNthControlPointPositionWorld(0)) == pytest.approx((move @ PARENT @ [10, 20, 30, 1])[:3])
    assert moved.GetNthControlPointLabel(0) == "apex"
    assert moved.GetNthControlPointPositionStatus(1) == moved.PositionUndefined


@pytest.mark.parametrize("make", [specimens.label_volume, specimens.segmentation, specimens.surface])
def test_an_unchanged_node_is_written_byte_for_byte(make, tmp_path):
    node = make(1, PARENT)
    first, second = (tmp_path / f"{name}{file_ending_for(node)}" for name in "ab")
    write_node(node, first)
    write_node(node, second)
    assert first.read_bytes() == second.read_bytes()
