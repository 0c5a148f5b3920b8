"""Morphology and filters with sizes in millimetres."""

import numpy as np
import pytest
from scipy import ndimage

from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.label_runs import LabelRuns
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import Components, blur, bounding_box, close, dilate, dilate_one_voxel, fill_cavities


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


def random_mask(density):
    return np.random.default_rng(0).random((9, 12, 15)) < density


@pytest.mark.parametrize("density", [0, 0.3, 0.7, 1])
@pytest.mark.parametrize("axial", [False, True])
def test_components_agree_with_scipy(density, axial):
    mask = random_mask(density)
    connectivity = ndimage.generate_binary_structure(3, 1)
    if axial:
        connectivity[[0, 2]] = False
    labels, count = ndimage.label(mask, connectivity)
    numbers = np.arange(1, count + 1)
    values = np.random.default_rng(1).random(mask.shape)

    components = Components(mask, np.ones(3), axial=axial)
    assert components.count == count
    assert np.array_equal(components.voxel_counts, np.bincount(labels.ravel(), minlength=1)[1:])
    assert np.allclose(components.means(values), ndimage.mean(values, labels, numbers))
    assert np.array_equal(components.mask(numbers % 2 == 1), labels % 2 == 1)


@pytest.mark.parametrize("density", [0, 0.1, 0.7, 1])
def test_the_dilation_by_one_voxel_and_the_filling_of_cavities_agree_with_scipy(density):
    mask = random_mask(density)
    assert np.array_equal(dilate_one_voxel(mask), ndimage.binary_dilation(mask))
    assert np.array_equal(fill_cavities(mask), ndimage.binary_fill_holes(mask))


def test_the_blur_repeats_the_voxels_at_the_border():
    values = np.random.default_rng(0).random((4, 5, 6))
    kernel = np.einsum("i,j,k->ijk", *[[0.25, 0.5, 0.25]] * 3)
    assert np.allclose(blur(values, 5.0, np.ones(3)), ndimage.correlate(values, kernel, mode="nearest"))


def test_labels_are_found_in_every_slab_of_a_large_label_map():
    voxels = np.zeros((9, 512, 512), np.uint16)
    voxels[1:8, 10:500, 20:] = 3
    voxels[4, 200, 100:110] = 5
    voxels[8, -1, -1] = 300
    assert LabelRuns(voxels).voxel_counts() == {3: 7 * 490 * 492 - 10, 5: 10, 300: 1}
    mask = Mask.from_labels(voxels, Grid((512, 512, 9), Affine.identity()), [3, 300])
    assert np.array_equal(mask.inside, np.isin(voxels, [3, 300])[1:, 10:, 20:])
