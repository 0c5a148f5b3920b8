"""Conversions between nodes and the library: RAS and LPS, oblique grids, and parent transforms.

The expected positions come from the formula of the test body, in RAS, which never passes through the extension.
"""

from itertools import product

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonTransforms import vtkThinPlateSplineTransform

from shapemc.cases.structures import Selection, find_masks
from ShapeMCLib.nodes.files import file_ending_for, write_node
from ShapeMCLib.nodes.images import segmentation_to_image, volume_to_image
from slicer_host.specimens import (
    BODY_CENTRE,
    FLIP_LPS_RAS,
    add_body_label_map,
    add_body_segmentation,
    add_body_surface,
    add_linear_transform,
    depth_in_body,
    model_points,
    put_under_transform,
    rigid_matrix,
    transform_points,
)

PARENT = rigid_matrix([10, 25, -40], [30, -50, 15])


def mean_distance_to_body(points, seed):
    """Return about how many mm the (n, 3) RAS points lie from the surface of the test body, on average."""
    return np.abs(depth_in_body(points, seed)).mean()


def world_points(model_node):
    """Return the (n, 3) points of a model node after Slicer has applied its parent transform."""
    points = model_points(model_node)
    transformed_points = np.zeros_like(points)
    for point, transformed_point in zip(points, transformed_points, strict=True):
        model_node.TransformPointToWorld(point, transformed_point)
    return transformed_points


def foreground_points(image):
    """Return the (n, 3) RAS positions of every seventh nonzero voxel of a SimpleITK image."""
    kji_indices = np.argwhere(sitk.GetArrayViewFromImage(image))[::7]
    lps_points = [image.TransformIndexToPhysicalPoint(index[::-1].tolist()) for index in kji_indices]
    return np.array(lps_points) * FLIP_LPS_RAS


def thin_plate_spline():
    """Return a transform that moves a cube around the test body by 15 mm, and also lifts its centre by 6 mm."""
    source_points = vtkPoints()
    target_points = vtkPoints()
    for offset in product((-60, 60), repeat=3):
        source_points.InsertNextPoint(BODY_CENTRE + offset)
        target_points.InsertNextPoint(BODY_CENTRE + offset + np.array([15, 0, 0]))
    source_points.InsertNextPoint(BODY_CENTRE)
    target_points.InsertNextPoint(BODY_CENTRE + np.array([15, 0, 6]))

    spline = vtkThinPlateSplineTransform()
    spline.SetSourceLandmarks(source_points)
    spline.SetTargetLandmarks(target_points)
    spline.SetBasisToR()
    return spline


def test_fits_lie_on_their_cases_and_saved_transforms_map_the_atlas_onto_them(host, logic, tmp_path):
    nodes = [
        add_body_label_map(0),
        add_body_label_map(1, PARENT),
        add_body_segmentation(2, PARENT),
        add_body_surface(3, PARENT),
    ]
    names = [node.GetName() for node in nodes]
    logic.build(nodes, points=400, transforms=True)
    assert host.scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    host.close_scene()
    assert host.scene.ReadFromMRB(str(tmp_path / "scene.mrb"))

    atlas = slicer.util.getNode("Atlas")
    for seed, name in enumerate(names):
        fit_points = model_points(slicer.util.getNode(f"{name} fit"))
        assert mean_distance_to_body(fit_points, seed) < 0.6
        assert mean_distance_to_body(fit_points * FLIP_LPS_RAS, seed) > 50  # So a mistake of LPS for RAS would show.

        atlas.SetAndObserveTransformNodeID(slicer.util.getNode(f"Atlas to {name}").GetID())
        mapped_points = world_points(atlas)
        assert np.linalg.norm(mapped_points - fit_points, axis=1).mean() < 0.5
        assert mean_distance_to_body(mapped_points, seed) < 0.6
        assert mean_distance_to_body(model_points(atlas), seed) > 0.6


@pytest.mark.parametrize(
    ("add_body", "to_image"),
    [(add_body_label_map, volume_to_image), (add_body_segmentation, segmentation_to_image)],
)
def test_voxels_under_a_nonlinear_transform_are_read_in_world_coordinates(host, add_body, to_image):
    spline = thin_plate_spline()
    transform_node = host.scene.AddNewNodeByClass("vtkMRMLTransformNode")
    transform_node.SetAndObserveTransformToParent(spline)
    node = add_body(1)
    original_points = foreground_points(to_image(node))

    node.SetAndObserveTransformNodeID(transform_node.GetID())
    expected_centre = np.mean([spline.TransformPoint(point) for point in original_points], axis=0)
    assert foreground_points(to_image(node)).mean(axis=0) == pytest.approx(expected_centre, abs=1)

    # Reading did not change the node itself.
    node.SetAndObserveTransformNodeID(None)
    assert np.array_equal(foreground_points(to_image(node)), original_points)


def test_overlapping_segments_keep_all_their_voxels():
    first = add_body_segmentation(1)
    second = add_body_segmentation(2)
    separate_volumes = []
    for node in (first, second):
        masks, _ = find_masks(segmentation_to_image(node), Selection())
        separate_volumes.append(masks["structure"].volume)

    segments = first.GetSegmentation()
    segments.CopySegmentFromSegmentation(second.GetSegmentation(), second.GetSegmentation().GetNthSegmentID(0))
    segments.GetNthSegment(0).SetName("liver")
    segments.GetNthSegment(1).SetName("spleen")
    masks, _ = find_masks(segmentation_to_image(first), Selection.parse(["liver", "spleen"]))
    assert [mask.volume for mask in masks.values()] == pytest.approx(separate_volumes, rel=0.02)


def test_landmarks_are_propagated_from_their_world_positions(host, logic):
    landmarks = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    landmarks.AddControlPoint([10, 20, 30], "apex")
    unplaced_index = landmarks.AddControlPoint([0, 0, 0], "unplaced")
    landmarks.UnsetNthControlPointPosition(unplaced_index)
    put_under_transform(landmarks, PARENT)

    matrix = rigid_matrix([0, 0, 90], [1, 2, 3])
    propagated = logic.propagate(landmarks, add_linear_transform(matrix))
    expected_position = transform_points(matrix @ PARENT, np.array([10, 20, 30]))
    assert list(propagated.GetNthControlPointPositionWorld(0)) == pytest.approx(expected_position)
    assert propagated.GetNthControlPointLabel(0) == "apex"
    assert propagated.GetNthControlPointPositionStatus(1) == propagated.PositionUndefined


@pytest.mark.parametrize("add_body", [add_body_label_map, add_body_segmentation, add_body_surface])
def test_writing_a_node_twice_gives_the_same_bytes(add_body, tmp_path):
    """A build recognises an unchanged case by the content of its file."""
    node = add_body(1, PARENT)
    first_path = tmp_path / f"a{file_ending_for(node)}"
    second_path = tmp_path / f"b{file_ending_for(node)}"
    write_node(node, first_path)
    write_node(node, second_path)
    assert first_path.read_bytes() == second_path.read_bytes()
