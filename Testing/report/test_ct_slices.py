"""Slices of a CT with outlines."""

import numpy as np
import pytest
import SimpleITK as sitk

from shapemc.geometry.grid import Grid
from shapemc.imaging.ct_preview import CtPreview
from shapemc.imaging.images import image_from_array
from shapemc.imaging.masks import Mask, contour
from shapemc.report.ct_slices import SLICE_VIEWS, Outline, draw_slice
from shapemc.report.drawing import Camera

BALL_CENTRE = np.array([10.0, -14, 6])  # to the patient's left, in front, and above
BALL_RADIUS = 25
GRID = Grid.around(np.array([[-60.0, -60, -60], [60, 60, 60]]), 2, 0)
DEPTHS = BALL_RADIUS - np.linalg.norm(GRID.points() - BALL_CENTRE, axis=-1)


def centre_in_mm(pixels):
    """Return how far right and up the true pixels lie from the middle of a picture that is 100 mm wide."""
    row, column = 100 * ((np.argwhere(pixels).mean(axis=0) + 0.5) / len(pixels) - 0.5)
    return [column, -row]


@pytest.mark.parametrize(("orientation", "offset"), [("LPS", 0), ("SAR", 1024)])
@pytest.mark.parametrize("shape", [contour(DEPTHS, GRID, 0), Mask(DEPTHS > 0, GRID)], ids=["mesh", "mask"])
def test_the_ct_and_the_outline_lie_where_a_radiologist_expects(shape, orientation, offset):
    ct = image_from_array(GRID, np.where(DEPTHS > 0, -1000, 40).astype(np.int16) + offset)
    preview = CtPreview.around(sitk.DICOMOrient(ct, orientation), BALL_CENTRE[None] + [[-20], [20]])
    for view, expected in zip(SLICE_VIEWS, ([10, 14], [10, 6], [-14, 6]), strict=True):
        picture = np.asarray(draw_slice(preview, Camera(view, np.zeros(3), 100, 80), [Outline(shape, (255, 0, 0))]))
        red, green, _ = picture[20:-20, 20:-20].astype(int).transpose(2, 0, 1)
        assert centre_in_mm(np.pad(red - green > 100, 20)) == pytest.approx(expected, abs=1)
        assert centre_in_mm(np.pad(red < 60, 20)) == pytest.approx(expected, abs=1)
        assert np.median(green) == pytest.approx(193, abs=1)


def test_a_mask_that_leaves_the_picture_is_not_outlined_along_the_frame():
    upper_half = Mask(GRID.points()[..., 2] > 0, GRID)
    coronal = Camera(SLICE_VIEWS[1], np.zeros(3), 100, 80)
    picture = np.asarray(draw_slice(None, coronal, [Outline(upper_half, (255, 0, 0))])).astype(int)
    rows, _ = np.nonzero(picture[..., 0] - picture[..., 1] > 100)
    assert rows == pytest.approx(len(picture) / 2, abs=0.05 * len(picture))
