"""`fit` and `correct` on real lungs. The model learns from six LIDC cases, and other cases test it."""

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from beans import distances_to
from dents import count_differences, right_lung_surface, voxels
from shapemc.imaging.images import grid_of, image_from_array

RIGHT_LOBE_LABELS = [4, 5, 6]


def lidc_files(data):
    return sorted(data.glob("lidc_lobe_masks/*.nrrd"))


@pytest.fixture(scope="module")
def real_model(data):
    return shapemc.learn(shapemc.correspond(lidc_files(data)[:6], structure="right-lung"))


@pytest.fixture(scope="module")
def real_lung(data):
    """The right lung of a case that was not used for training, as the label 1 on every second voxel."""
    lobes = sitk.ReadImage(lidc_files(data)[12])[::2, ::2, ::2]
    return image_from_array(grid_of(lobes), np.isin(voxels(lobes), RIGHT_LOBE_LABELS).astype(np.uint8))


def litres_of(image):
    return np.count_nonzero(voxels(image)) * np.prod(image.GetSpacing()) / 1e6


def test_a_whole_lung_is_fitted_closely(real_model, real_lung):
    result = shapemc.fit(real_model, real_lung)
    surface = right_lung_surface(real_lung)
    assert np.abs(distances_to(surface, result.mesh.points)).mean() < 2.0
    assert np.abs(distances_to(surface, result.detailed.points)).mean() < 0.5
    assert result.volume == pytest.approx(litres_of(real_lung), rel=0.005)
    assert result.observed.all()


def test_the_volume_of_a_cropped_lung_is_predicted(real_model, real_lung):
    lung_slices = np.flatnonzero(voxels(real_lung).any(axis=(1, 2)))
    cropped = real_lung[:, :, int(lung_slices[len(lung_slices) // 3]) :]
    result = shapemc.fit(real_model, cropped)
    missing_litres = litres_of(real_lung) - litres_of(cropped)
    assert missing_litres > 0.1 * litres_of(real_lung)
    assert abs(result.volume - litres_of(real_lung)) < 0.5 * missing_litres


def test_a_healthy_lung_is_unchanged_and_an_artificial_dent_is_filled(real_model, real_lung):
    assert count_differences(shapemc.correct(real_model, real_lung).labels, real_lung) == 0

    grid = grid_of(real_lung)
    labels = voxels(real_lung)
    indices = np.argwhere(labels)
    positions = grid.to_world(indices[:, ::-1].astype(float))
    at_mid_height = positions[np.abs(positions[:, 2] - np.median(positions[:, 2])) < 3]
    wall_point = at_mid_height[at_mid_height[:, 0].argmin()]
    in_dent = np.linalg.norm(positions - wall_point, axis=1) < 25
    labels[tuple(indices[in_dent].T)] = 0

    result = shapemc.correct(real_model, image_from_array(grid, labels))

    assert [fault.kind for fault in result.faults] == ["dent"]
    assert count_differences(result.labels, real_lung) < 0.2 * in_dent.sum()


@pytest.mark.parametrize("verb", [shapemc.fit, shapemc.correct])
def test_a_real_lower_lobe_is_refused_as_a_lung(real_model, data, verb):
    lobes = sitk.ReadImage(lidc_files(data)[12])[::2, ::2, ::2]
    with pytest.raises(shapemc.InputError, match="describes a whole right lung"):
        verb(real_model, lobes, labels=[6])


def test_a_real_tumour_in_a_ct_is_filled(real_model, data):
    ct = sitk.ReadImage(data / "chest_ct/interobs_05.nrrd")
    result = shapemc.correct(real_model, ct)
    added = voxels(result.labels) != voxels(shapemc.segment_lungs(ct))
    assert [fault.kind for fault in result.faults] == ["dent"]
    assert np.median(voxels(ct)[added]) > -200, "The added voxels are not soft tissue."


def test_a_real_effusion_is_left_out_and_the_tumour_beside_it_is_filled(real_model, data):
    ct = sitk.ReadImage(data / "nsclc_lung_masks/lung1_002.nrrd")
    tumour = voxels(sitk.ReadImage(data / "nsclc_lung_masks/lung1_002_gtv.nrrd")) == 1
    result = shapemc.correct(real_model, ct)
    (effusion,) = (region for region in result.suggestions if region.resembles == "pleural effusion")
    assert effusion.millilitres > 50
    assert voxels(result.labels)[tumour].mean() > 0.85
