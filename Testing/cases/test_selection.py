import numpy as np
import pytest
import SimpleITK as sitk

from shapemc import InputError
from shapemc.cases.reader import ReadSettings, read_surfaces
from shapemc.cases.structures import Selection, find_structures
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.images import read_image, write_image
from shapemc.io.segmentations import with_segments


@pytest.fixture(scope="module")
def phantom():
    return chest_phantom(1, 4.0)


@pytest.fixture(scope="module")
def lungs(phantom):
    return sitk.GetArrayFromImage(phantom.labels)


def like(phantom, voxels):
    image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    image.CopyInformation(phantom.labels)
    return image


def counts(image, *selection, **keywords):
    return [
        mask.inside.sum() for mask in find_structures(image, Selection.parse(*selection, **keywords)).masks.values()
    ]


def in_lobes(lungs, right, left, other=0):
    """Each lung cut into slabs with the given labels, and a block of another organ."""
    voxels = np.zeros(lungs.shape, np.uint16)
    voxels[:6, :6, :6] = other
    for side, labels in ((1, right), (2, left)):
        places = np.nonzero(lungs == side)
        voxels[places] = np.array(labels)[np.arange(len(places[0])) * len(labels) // len(places[0])]
    return voxels


@pytest.mark.parametrize(
    ("right", "left", "other"),
    [
        ([1], [2], 0),
        ([2], [1], 0),
        ([3, 4, 5], [1, 2], 0),
        ([12, 13, 14], [10, 11], 51),
        ([15, 16, 17], [13, 14], 5),
        ([4, 5, 6, 516], [7, 8, 520], 512),
        ([4, 5, 6], [7, 8], 0),
    ],
)
def test_each_convention_gives_the_lungs_by_name(phantom, lungs, right, left, other):
    image = like(phantom, in_lobes(lungs, right, left, other))
    assert counts(image, "lungs") == [(lungs == 1).sum(), (lungs == 2).sum()]
    assert counts(image) == [(lungs == 1).sum()]


def test_an_unknown_convention_asks(phantom, lungs):
    image = like(phantom, in_lobes(lungs, [1, 2], [3, 4, 5]))
    with pytest.raises(InputError, match=r"labels 1, 2, 3, 4, 5 mark right-lung.*`labels`"):
        counts(image, "right-lung")
    assert counts(image, labels=[[1, 2], [3, 4, 5]]) == [(lungs == 1).sum(), (lungs == 2).sum()]
    with pytest.raises(InputError, match="labels in use are 1, 2, 3, 4, 5"):
        counts(image, labels=[9])


def test_both_lungs_under_one_label_are_told_apart(phantom, lungs):
    joined = sitk.BinaryMorphologicalClosing(phantom.labels > 0, [1, 1, 1])
    assert counts(joined, "lungs") == pytest.approx([(lungs == 1).sum(), (lungs == 2).sum()], rel=0.03)
    assert counts(phantom.labels == 1, "right-lung") == [(lungs == 1).sum()]


def test_one_lung_is_not_both(phantom, lungs):
    with pytest.raises(InputError, match="both lungs are wanted"):
        counts(like(phantom, 255 * (lungs == 1).astype(np.uint8)), "lungs")


def test_lungs_that_cannot_be_told_apart_are_not_taken_for_one(phantom):
    with pytest.raises(InputError, match="as wide as both lungs"):
        counts(sitk.BinaryMorphologicalClosing(phantom.labels > 0, [20, 1, 1]), "right-lung")


def test_every_real_pair_of_lungs_under_one_label_is_told_apart(data):
    for path in sorted((data / "copd_lung_pairs" / "masks").glob("case_0[16]*")):
        right, left = counts(read_image(path), "lungs")
        assert 0.6 < right / left < 1.6


@pytest.mark.parametrize("top", [1, 255])
@pytest.mark.parametrize("blur", [0, 2])
def test_a_float_mask_is_cut_at_half_its_height(phantom, lungs, top, blur):
    mask = sitk.Cast(phantom.labels == 1, sitk.sitkFloat32) * top
    mask = sitk.SmoothingRecursiveGaussian(mask, blur) if blur else mask
    assert counts(mask) == pytest.approx([(lungs == 1).sum()], rel=0.01)


@pytest.mark.parametrize("offset", [0, 1000, 1024])
def test_a_ct_is_segmented_whatever_its_offset(phantom, lungs, offset):
    ct = sitk.Clamp(phantom.ct + offset, lowerBound=0) if offset else phantom.ct
    assert counts(ct, "left-lung") == pytest.approx([(lungs == 2).sum()], rel=0.06)
    with pytest.raises(InputError, match="This is a scan"):
        counts(ct, labels=[1])


def test_overlapping_segments_are_found_by_name(phantom, lungs, tmp_path):
    layers = np.stack([in_lobes(lungs, [1, 2], [3]), lungs > 0], axis=-1).astype(np.uint8)
    names = {1: "Lower lobe of right lung", 2: "lung_upper_lobe_right", 3: "Left Lung", 4: "Lunge ganz"}
    image = with_segments(like(phantom, layers), names)
    image.SetMetaData("Segment3_Layer", "1")
    image.SetMetaData("Segment3_LabelValue", "1")
    write_image(image, tmp_path / "a.seg.nrrd")
    image = read_image(tmp_path / "a.seg.nrrd")
    assert counts(image, ["lungs", "Lunge ganz"]) == [(lungs == 1).sum(), (lungs == 2).sum(), (lungs > 0).sum()]
    with pytest.raises(InputError, match=r"no segment for liver.*'Left Lung'"):
        counts(image, "liver")
    with pytest.raises(InputError, match="share a label"):
        counts(image, labels=[1])


def test_a_file_for_each_lobe_is_one_case(phantom, lungs, tmp_path):
    lobes = like(phantom, in_lobes(lungs, [1, 2], [3]))
    for label, name in enumerate(
        ["lung_lower_lobe_right", "lung_upper_lobe_right", "lung_upper_lobe_left", "liver"], 1
    ):
        sitk.WriteImage(lobes == label, tmp_path / f"{name}.nii.gz")
    (outline,) = read_surfaces(tmp_path, ReadSettings(Selection.parse("right-lung"))).outlines
    assert outline.mesh.volume == pytest.approx((lungs == 1).sum() * 4**3, rel=0.02)


def test_slicers_own_segmentations_give_their_lungs(data):
    plain, layered = (
        read_image(data / "slicer_files" / "slicerio" / f"Segmentation{kind}.seg.nrrd") for kind in ("", "Overlapping")
    )
    voxels = sitk.GetArrayViewFromImage(plain)
    assert counts(plain, "lungs") == counts(layered, "lungs") == [(voxels == 5).sum(), (voxels == 6).sum()]


def test_real_conventions_are_recognized(data):
    for path, right in [
        (min((data / "lidc_lobe_masks").glob("*.nrrd")), [4, 5, 6, 516, 517, 518]),
        (data / "chest_ct_fullres" / "lidc_0001_totalseg.nii.gz", [12, 13, 14]),
    ]:
        image = read_image(path)
        assert counts(image, "right-lung") == [np.isin(sitk.GetArrayViewFromImage(image), right).sum()]


@pytest.mark.parametrize("spelling", ["Left lung", "left_lung", "LEFT-LUNG"])
def test_a_lung_is_named_in_any_spelling(phantom, lungs, spelling):
    assert counts(like(phantom, lungs), spelling) == [(lungs == 2).sum()]


@pytest.mark.parametrize("names", [{1: "Segment_1"}, {1: "Lungs", 2: "Heart"}])
def test_both_lungs_in_one_segment_are_told_apart(phantom, lungs, names):
    image = with_segments(like(phantom, (lungs > 0).astype(np.uint8)), names)
    assert counts(image, "lungs") == pytest.approx([(lungs == 1).sum(), (lungs == 2).sum()], rel=0.01)
    with pytest.raises(InputError, match="no segment for right-lung"):
        counts(with_segments(like(phantom, (lungs == 2).astype(np.uint8)), names), "right-lung")
