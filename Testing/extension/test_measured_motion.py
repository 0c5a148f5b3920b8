"""Measuring one patient's motion from the console. The lungs move by a known translation, in RAS millimetres."""

import numpy as np
import pytest
import SimpleITK as sitk

from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.nodes.transforms import transform_points
from slicer_host.specimens import FLIP_LPS_RAS, ball_mask, label_image_like, segmentation_from, volume_from

SHIFT = np.array([3.0, -4.0, 6.0])  # the sign of each axis matters
TUMOUR = np.array([70.0, -20.0, -20.0])


def test_a_sequence_gives_transforms_an_itv_and_paths(host):
    labels = chest_phantom(0, 5).labels
    sequence = host.scene.AddNewNodeByClass("vtkMRMLSequenceNode", "4D")
    for index_value, fraction in (("0", 0), ("30", 0.5), ("60", 1)):
        moved = sitk.Image(labels)
        moved.SetOrigin(np.add(labels.GetOrigin(), fraction * SHIFT * FLIP_LPS_RAS).tolist())
        sequence.SetDataNodeAtValue(volume_from(moved, "Frame"), index_value)
    tumour = segmentation_from(label_image_like(labels, ball_mask(labels, TUMOUR, 12)), "Tumour", ["GTV"])
    points = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    points.AddControlPoint(*TUMOUR)
    points.SetNthControlPointLabel(0, "clip")

    result = ShapeMCLogic().measure_motion(sequence, tumour=tumour, segment="GTV", points=points, drawn_on=0)

    assert list(result.transforms) == ["phase_0", "phase_30", "phase_60"]
    from_first = transform_points(TUMOUR[None] * FLIP_LPS_RAS, result.transforms["phase_0"])
    from_last = transform_points((TUMOUR + SHIFT)[None] * FLIP_LPS_RAS, result.transforms["phase_60"])
    assert from_last == pytest.approx(from_first, abs=0.5)
    assert result.motion.tumour.amplitude == pytest.approx(np.abs(SHIFT), abs=0.5)
    assert result.itv.GetSegmentation().GetNthSegment(0).GetName() == "ITV (measured)"
    table = result.tables["points"].GetTable()
    assert table.GetColumnByName("point").GetValue(2) == "clip"
    assert table.GetColumnByName("left_mm").GetValue(2) == pytest.approx(-SHIFT[0], abs=0.5)
