"""Morphology and filters with sizes in millimetres."""

import numpy as np
import pytest
from scipy import ndimage

from shapemc.imaging.morphology import blur, bounding_box, close, dilate


@pytest.mark.parametrize("spacing", [(2, 2, 2), (5, 1.9, 1.9), (10, 3, 3)])
def test_dilation_agrees_with_the_distance_transform(spacing):
    mask = np.random.default_rng(0).random((20, 30, 30)) < 0.003
    distances = ndimage.distance_transform_edt(~mask, spacing)
    dilated = dilate(mask, 8.0, np.array(spacing))
    assert dilated[distances <= 8].all()
    assert not dilated[distances > 8.15].any()


def test_closing_does_not_fill_the_gap_to_the_border():
    mask = np.zeros((12, 12, 12), bool)
    mask[1:-1, 1:-1, 1:-1] = True
    assert np.array_equal(close(mask, 8.0, np.full(3, 2.0)), mask)


def test_the_blur_has_the_requested_standard_deviation_along_each_axis():
    impulse = np.zeros((5, 5, 5))
    impulse[2, 2, 2] = 1
    spacing = np.array([5.0, 2.0, 3.0])
    blurred = blur(impulse, 0.8, spacing)
    for indices, voxel_size in zip(np.indices(impulse.shape), spacing, strict=True):
        variance = np.sum(blurred * ((indices - 2) * voxel_size) ** 2)
        assert variance == pytest.approx(0.8**2)


def test_the_bounding_box_has_a_margin_only_where_there_is_room():
    voxels = np.zeros((10, 10, 10), np.uint8)
    assert voxels[bounding_box(voxels, margin=2)].size == 0
    voxels[0, 4:6, 9] = 7
    assert voxels[bounding_box(voxels)].shape == (1, 2, 1)
    assert voxels[bounding_box(voxels, margin=2)].shape == (3, 6, 3)
