import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from shapemc.errors import InputError
from shapemc.imaging.phantom import chest_phantom

voxels = sitk.GetArrayFromImage


def measures(phantom):
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(phantom.labels)
    return shapes


def test_a_seed_is_one_person_and_another_seed_is_another():
    first, again, other = (chest_phantom(seed, 5) for seed in (1, 1, 2))
    assert np.array_equal(voxels(first.ct), voxels(again.ct))
    assert np.mean(voxels(first.labels) != voxels(other.labels)) > 0.01


@pytest.mark.parametrize("seed", range(6))
def test_the_lungs_are_whole_adult_and_on_their_sides(seed):
    phantom = chest_phantom(seed, 4)
    shapes = measures(phantom)
    assert shapes.GetCentroid(1)[0] < -40 < 40 < shapes.GetCentroid(2)[0]
    for side in (1, 2):
        lung = voxels(phantom.labels) == side
        assert 1.5e6 < shapes.GetPhysicalSize(side) < 4.5e6
        assert shapes.GetNumberOfPixelsOnBorder(side) == 0
        assert ndimage.label(lung, np.ones((3, 3, 3)))[1] == 1
        assert -920 < np.median(voxels(phantom.ct)[lung]) < -800


def test_the_spacing_does_not_change_the_person():
    fine, coarse = (measures(chest_phantom(3, spacing)) for spacing in (2.5, 5))
    assert coarse.GetPhysicalSize(1) == pytest.approx(fine.GetPhysicalSize(1), rel=0.01)
    assert coarse.GetCentroid(2) == pytest.approx(fine.GetCentroid(2), abs=0.5)


def test_breathing_out_lifts_shrinks_and_densifies_the_lungs():
    full, empty = (chest_phantom(0, 5, inhale=inhale) for inhale in (1, 0))
    assert 0.7 < measures(empty).GetPhysicalSize(1) / measures(full).GetPhysicalSize(1) < 0.9
    assert measures(empty).GetCentroid(1)[2] > measures(full).GetCentroid(1)[2] + 5
    before, after = (np.median(voxels(phantom.ct)[voxels(phantom.labels) > 0]) for phantom in (full, empty))
    assert after > before + 30


@pytest.mark.parametrize("ending", ["nrrd", "nii.gz"])
def test_a_saved_phantom_says_that_it_is_synthetic(tmp_path, ending):
    sitk.WriteImage(chest_phantom(0, 8).ct, tmp_path / f"ct.{ending}")
    assert "synthetic" in sitk.ReadImage(tmp_path / f"ct.{ending}").GetMetaData("ITK_FileNotes")


@pytest.mark.parametrize("options", [{"spacing": 0}, {"inhale": 2}])
def test_impossible_options_are_refused(options):
    with pytest.raises(InputError, match="a phantom needs"):
        chest_phantom(0, **options)
