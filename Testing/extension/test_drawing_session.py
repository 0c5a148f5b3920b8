"""Completing a lung from painted slices and from curves, through the logic."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import shapemc
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.shape_model import ShapeModel
from slicer_host.specimens import segment_mask, segmentation_from, volume_from

SPACING_MM = 4


@pytest.fixture(scope="module")
def model():
    label_images = [chest_phantom(seed, SPACING_MM).labels for seed in range(5)]
    return shapemc.learn(shapemc.correspond(label_images, points=600))


def test_a_session_follows_the_painted_slices(logic, model):
    labels = chest_phantom(9, SPACING_MM).labels
    lung = sitk.GetArrayFromImage(labels) == 1
    k, j, i = np.argwhere(lung).mean(axis=0).astype(int)
    painted = np.zeros(lung.shape, np.uint8)
    painted[k] = lung[k]
    painted[:, j] = lung[:, j]
    model_node = ShapeModel.add(model, "Lung").node
    label_map = volume_from(image_from_array(grid_of(labels), painted), "Painted")

    session = logic.follow_drawing(model_node, label_map)
    first = session.update()
    slicer.util.arrayFromVolume(label_map)[:, :, i] = lung[:, :, i]
    assert session.update().uncertainty.mean() < first.uncertainty.mean()
    completed = segment_mask(session.review().accept(), label_map)
    assert np.count_nonzero(completed != lung) < 0.12 * lung.sum()

    segmentation = segmentation_from(image_from_array(grid_of(labels), painted), "Strokes", ["Right lung"])
    assert "Paint the" in logic.fit(model_node, segmentation).summary
    assert logic.follow_drawing(model_node, segmentation, "Right lung").update().volume == pytest.approx(first.volume)


def test_several_curves_are_fitted_on_a_reference_volume(logic, model):
    labels = chest_phantom(9, SPACING_MM).labels
    surface = shapemc.fit(model, labels).detailed
    curves = []
    for axis, level in enumerate(surface.points.mean(axis=0)):
        ring = surface.points[np.abs(surface.points[:, axis] - level) < 4]
        offsets = np.delete(ring - ring.mean(axis=0), axis, axis=1)
        curves.append(slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsClosedCurveNode"))
        for point in ring[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))]:
            curves[-1].AddControlPoint((point * (-1, -1, 1)).tolist())
    review = logic.fit(ShapeModel.add(model, "Lung").node, curves, reference=volume_from(labels, "Scan"))
    assert review.figures["litres"] == pytest.approx(surface.volume / 1e6, rel=0.15)
    assert review.segmentation is not None
