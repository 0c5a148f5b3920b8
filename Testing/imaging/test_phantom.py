"""The synthetic chest CTs."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from shapemc.errors import InputError
from shapemc.imaging.lung_segmentation import LEFT, RIGHT
from shapemc.imaging.phantom import chest_phantom


def lung_statistics(phantom):
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.Execute(phantom.labels)
    return statistics


def median_hu(phantom, sides):
    in_lungs = np.isin(sitk.GetArrayFromImage(phantom.labels), sides)
    return np.median(sitk.GetArrayFromImage(phantom.ct)[in_lungs])


def test_the_same_seed_gives_the_same_ct_and_another_seed_gives_other_lungs():
    first = chest_phantom(seed=1, spacing=5)
    repeated = chest_phantom(seed=1, spacing=5)
    other = chest_phantom(seed=2, spacing=5)
    assert np.array_equal(sitk.GetArrayFromImage(first.ct), sitk.GetArrayFromImage(repeated.ct))
    assert np.mean(sitk.GetArrayFromImage(first.labels) != sitk.GetArrayFromImage(other.labels)) > 0.01


@pytest.mark.parametrize("seed", range(6))
def test_each_lung_is_complete_on_its_side_and_of_adult_size_and_density(seed):
    phantom = chest_phantom(seed, spacing=4)
    statistics = lung_statistics(phantom)
    assert statistics.GetCentroid(RIGHT)[0] < -40
    assert statistics.GetCentroid(LEFT)[0] > 40
    for side in (RIGHT, LEFT):
        litres = statistics.GetPhysicalSize(side) / 1e6
        assert 1.5 < litres < 4.5
        assert statistics.GetNumberOfPixelsOnBorder(side) == 0
        _, component_count = ndimage.label(sitk.GetArrayFromImage(phantom.labels) == side, np.ones((3, 3, 3)))
        assert component_count == 1
        assert -920 < median_hu(phantom, [side]) < -800


def test_the_spacing_does_not_change_the_anatomy():
    fine = lung_statistics(chest_phantom(seed=3, spacing=2.5))
    coarse = lung_statistics(chest_phantom(seed=3, spacing=5))
    assert coarse.GetPhysicalSize(RIGHT) == pytest.approx(fine.GetPhysicalSize(RIGHT), rel=0.01)
    assert coarse.GetCentroid(LEFT) == pytest.approx(fine.GetCentroid(LEFT), abs=0.5)


def test_at_exhale_the_lungs_are_smaller_higher_and_denser():
    inhale = chest_phantom(seed=0, spacing=5, inhale=1)
    exhale = chest_phantom(seed=0, spacing=5, inhale=0)
    at_inhale = lung_statistics(inhale)
    at_exhale = lung_statistics(exhale)
    assert 0.7 < at_exhale.GetPhysicalSize(RIGHT) / at_inhale.GetPhysicalSize(RIGHT) < 0.9
    assert at_exhale.GetCentroid(RIGHT)[2] > at_inhale.GetCentroid(RIGHT)[2] + 5
    assert median_hu(exhale, [RIGHT, LEFT]) > median_hu(inhale, [RIGHT, LEFT]) + 30


@pytest.mark.parametrize("ending", ["nrrd", "nii.gz"])
def test_a_saved_phantom_says_that_it_is_synthetic(tmp_path, ending):
    path = tmp_path / f"ct.{ending}"
    sitk.WriteImage(chest_phantom(seed=0, spacing=8).ct, path)
    assert "synthetic" in sitk.ReadImage(path).GetMetaData("ITK_FileNotes")


@pytest.mark.parametrize("options", [{"spacing": 0}, {"inhale": 2}])
def test_options_out_of_range_are_refused(options):
    with pytest.raises(InputError, match="A phantom needs"):
        chest_phantom(0, **options)
