import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from shapemc.imaging.ct import WorkingGrid
from shapemc.imaging.lung_segmentation import flooded
from shapemc.imaging.morphology import closed, dilated


@pytest.mark.parametrize("spacing", [(2, 2, 2), (5, 1.9, 1.9), (10, 3, 3)])
def test_dilation_agrees_with_the_distance_transform(spacing):
    mask = np.random.default_rng(0).random((20, 30, 30)) < 0.003
    distances = ndimage.distance_transform_edt(~mask, spacing)
    result = dilated(mask, 8.0, np.array(spacing))
    assert result[distances <= 8].all()
    assert not result[distances > 8.15].any()


def test_closing_leaves_the_gap_to_the_border_open():
    mask = np.zeros((12, 12, 12), bool)
    mask[1:-1, 1:-1, 1:-1] = True
    assert np.array_equal(closed(mask, 8.0, np.full(3, 2.0)), mask)


def test_fronts_meet_at_a_wall_and_not_halfway():
    seeds, delays = np.zeros((3, 3, 30), np.uint8), np.ones((3, 3, 30), np.uint8)
    seeds[..., 0], seeds[..., -1], delays[..., 5] = 1, 2, 40
    labels = flooded(seeds, np.ones(seeds.shape, bool), delays)
    assert (labels[..., :5] == 1).all()
    assert (labels[..., 6:] == 2).all()


def test_a_surface_found_on_blocks_returns_to_the_very_voxels():
    z, y, x = np.indices((23, 31, 41))
    ramp = 0.5 + (x + 2 * y - 3 * z - 20.25) / 100
    scan = sitk.GetImageFromArray(ramp)
    scan.SetSpacing((0.7, 1.0, 0.5))
    scan.SetDirection((0, 0, -1, 1, 0, 0, 0, -1, 0))
    grid, labels = WorkingGrid.of(scan), np.zeros(ramp.shape, np.uint8)
    grid.paint(labels, 1, grid.averaged(ramp), np.zeros(3, int))
    inner = (slice(5, -5),) * 3
    assert np.array_equal(labels[inner], ramp[inner] > 0.5)
