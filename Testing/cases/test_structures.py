"""Finding the selected structures in label maps, segmentations and CTs."""

import numpy as np
import pytest
import SimpleITK as sitk

from shapemc import InputError
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Selection, find_masks
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.images import read_image, write_image
from shapemc.io.segmentations import with_segments

VOXEL_SIZE = 4.0  # mm


@pytest.fixture(scope="module")
def phantom():
    return chest_phantom(1, VOXEL_SIZE)


@pytest.fixture(scope="module")
def lungs(phantom):
    """The phantom's voxels: 1 in the right lung, and 2 in the left."""
    return sitk.GetArrayFromImage(phantom.labels)


@pytest.fixture(scope="module")
def right_count(lungs):
    return (lungs == 1).sum()


@pytest.fixture(scope="module")
def left_count(lungs):
    return (lungs == 2).sum()


def on_grid_of(phantom, voxels):
    image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    image.CopyInformation(phantom.labels)
    return image


def voxel_counts(image, structure=None, labels=None):
    """Return the number of voxels in each structure that the selection finds."""
    masks, _ = find_masks(image, Selection.parse(structure, labels))
    return [mask.inside.sum() for mask in masks.values()]


def divided_into_lobes(lungs, right_labels, left_labels, other_label=0):
    """Return voxels in which each lung is cut into slabs with the given labels, beside a block of another organ."""
    voxels = np.zeros(lungs.shape, np.uint16)
    voxels[:5, :5, :5] = other_label
    for lung_label, lobe_labels in ((1, right_labels), (2, left_labels)):
        indices = np.nonzero(lungs == lung_label)
        count = len(indices[0])
        slab_of_voxel = np.arange(count) * len(lobe_labels) // count
        voxels[indices] = np.array(lobe_labels)[slab_of_voxel]
    return voxels


@pytest.mark.parametrize(
    ("right_labels", "left_labels", "other_label"),
    [
        ([1], [2], 0),
        ([2], [1], 0),
        ([3, 4, 5], [1, 2], 0),
        ([12, 13, 14], [10, 11], 51),
        ([15, 16, 17], [13, 14], 5),
        ([4, 5, 6, 516], [7, 8, 520], 512),
        ([4, 5, 6], [7, 8], 0),
        ([14, 13, 12], [11, 10, 9], 0),
        ([14, 13, 12, 780], [11, 10, 9], 512),
        ([1], [2], 3),
        ([3, 4, 5], [1, 2], 9),
    ],
)
def test_the_lungs_are_found_by_name_in_each_labelling_convention(
    phantom, lungs, right_count, left_count, right_labels, left_labels, other_label
):
    image = on_grid_of(phantom, divided_into_lobes(lungs, right_labels, left_labels, other_label))
    assert voxel_counts(image, "lungs") == [right_count, left_count]
    assert voxel_counts(image) == [right_count]


def test_an_unknown_convention_needs_labels(phantom, lungs, right_count, left_count):
    image = on_grid_of(phantom, divided_into_lobes(lungs, [1, 2], [3, 4, 5]))
    with pytest.raises(InputError, match=r"labels 1, 2, 3, 4, 5 mark right-lung.*`labels`"):
        voxel_counts(image, "right-lung")
    assert voxel_counts(image, labels=[[1, 2], [3, 4, 5]]) == [right_count, left_count]
    with pytest.raises(InputError, match="labels in use are 1, 2, 3, 4, 5"):
        voxel_counts(image, labels=[9])


def test_two_lungs_with_one_label_are_separated(phantom, right_count, left_count):
    both_lungs = sitk.BinaryMorphologicalClosing(phantom.labels > 0, [1, 1, 1])
    assert voxel_counts(both_lungs, "lungs") == pytest.approx([right_count, left_count], rel=0.03)
    assert voxel_counts(phantom.labels == 1, "right-lung") == [right_count]


def test_one_lung_is_refused_when_both_are_selected(phantom, lungs):
    right_lung = on_grid_of(phantom, 255 * (lungs == 1).astype(np.uint8))
    with pytest.raises(InputError, match="both lungs are wanted"):
        voxel_counts(right_lung, "lungs")


def test_lungs_that_cannot_be_separated_are_not_taken_for_one_lung(phantom):
    fused_lungs = sitk.BinaryMorphologicalClosing(phantom.labels > 0, [20, 1, 1])
    with pytest.raises(InputError, match="as wide as both lungs"):
        voxel_counts(fused_lungs, "right-lung")


def test_real_pairs_of_lungs_with_one_label_are_separated(data):
    for path in sorted((data / "copd_lung_pairs" / "masks").glob("case_0[16]*")):
        right, left = voxel_counts(read_image(path), "lungs")
        assert 0.6 < right / left < 1.6


@pytest.mark.parametrize("maximum", [1, 255])
@pytest.mark.parametrize("blur", [0, 2])
def test_a_float_mask_is_thresholded_at_half_its_maximum(phantom, right_count, maximum, blur):
    mask = sitk.Cast(phantom.labels == 1, sitk.sitkFloat32) * maximum
    if blur:
        mask = sitk.SmoothingRecursiveGaussian(mask, blur)
    assert voxel_counts(mask) == pytest.approx([right_count], rel=0.01)


@pytest.mark.parametrize("offset", [0, 1000, 1024])
def test_a_ct_is_segmented_whatever_the_offset_of_its_values(phantom, left_count, offset):
    ct = sitk.Clamp(phantom.ct + offset, lowerBound=0) if offset else phantom.ct
    assert voxel_counts(ct, "left-lung") == pytest.approx([left_count], rel=0.06)
    with pytest.raises(InputError, match="This is a scan"):
        voxel_counts(ct, labels=[1])


def test_overlapping_segments_are_found_by_name(phantom, lungs, right_count, left_count, tmp_path):
    layers = np.stack([divided_into_lobes(lungs, [1, 5, 2], [3]), lungs > 0], axis=-1).astype(np.uint8)
    names = {1: "Lower lobe of right lung", 2: "lung_upper_lobe_right", 3: "Left Lung", 4: "Lunge ganz", 5: "RML"}
    image = with_segments(on_grid_of(phantom, layers), names)
    image.SetMetaData("Segment3_Layer", "1")
    image.SetMetaData("Segment3_LabelValue", "1")
    write_image(image, tmp_path / "a.seg.nrrd")
    image = read_image(tmp_path / "a.seg.nrrd")

    assert voxel_counts(image, ["lungs", "Lunge ganz"]) == [right_count, left_count, right_count + left_count]
    with pytest.raises(InputError, match=r"no segment for liver.*'Left Lung'"):
        voxel_counts(image, "liver")
    with pytest.raises(InputError, match="share a label"):
        voxel_counts(image, labels=[1])


def test_a_folder_with_a_file_for_each_lobe_is_one_case(phantom, lungs, right_count, tmp_path):
    lobes = on_grid_of(phantom, divided_into_lobes(lungs, [1, 2, 3], [4]))
    names = [
        "lung_lower_lobe_right",
        "lung_middle_lobe_right",
        "lung_upper_lobe_right",
        "lung_upper_lobe_left",
        "liver",
    ]
    for label, name in enumerate(names, start=1):
        sitk.WriteImage(lobes == label, tmp_path / f"{name}.nii.gz")
    (surface,) = read_case(tmp_path, ReadSettings(Selection.parse("right-lung"))).surfaces
    assert surface.mesh.volume == pytest.approx(right_count * VOXEL_SIZE**3, rel=0.02)


def test_the_lungs_are_found_in_segmentations_that_slicer_saved(data):
    folder = data / "slicer_files" / "slicerio"
    one_layer = read_image(folder / "Segmentation.seg.nrrd")
    several_layers = read_image(folder / "SegmentationOverlapping.seg.nrrd")
    voxels = sitk.GetArrayViewFromImage(one_layer)
    expected = [(voxels == 5).sum(), (voxels == 6).sum()]
    assert voxel_counts(one_layer, "lungs") == expected
    assert voxel_counts(several_layers, "lungs") == expected


def test_the_conventions_of_real_label_maps_are_recognized(data):
    right_labels_of_file = {
        min((data / "lidc_lobe_masks").glob("*.nrrd")): [4, 5, 6, 516, 517, 518],
        data / "chest_ct_fullres" / "lidc_0001_totalseg.nii.gz": [12, 13, 14],
    }
    for path, right_labels in right_labels_of_file.items():
        image = read_image(path)
        assert voxel_counts(image, "right-lung") == [np.isin(sitk.GetArrayViewFromImage(image), right_labels).sum()]


@pytest.mark.parametrize("spelling", ["Left lung", "left_lung", "LEFT-LUNG"])
def test_a_lung_may_be_named_in_any_spelling(phantom, lungs, left_count, spelling):
    assert voxel_counts(on_grid_of(phantom, lungs), spelling) == [left_count]


@pytest.mark.parametrize("names", [{1: "Segment_1"}, {1: "Lungs", 2: "Heart"}])
def test_two_lungs_in_one_segment_are_separated(phantom, lungs, right_count, left_count, names):
    both_lungs = with_segments(on_grid_of(phantom, (lungs > 0).astype(np.uint8)), names)
    assert voxel_counts(both_lungs, "lungs") == pytest.approx([right_count, left_count], rel=0.01)
    left_lung = with_segments(on_grid_of(phantom, (lungs == 2).astype(np.uint8)), names)
    with pytest.raises(InputError, match="no segment for right-lung"):
        voxel_counts(left_lung, "right-lung")


LOBE_NAMES = ["right upper lobe", "right middle lobe", "right lower lobe", "left upper lobe", "left lower lobe"]


@pytest.mark.parametrize("labels", [(3, 4, 5, 1, 2), (12, 13, 14, 10, 11), (15, 16, 17, 13, 14), (4, 5, 6, 7, 8)])
def test_the_lobes_are_found_and_named_in_each_labelling_convention(phantom, lungs, labels):
    voxels = divided_into_lobes(lungs, labels[2::-1], labels[:2:-1])
    masks, _ = find_masks(on_grid_of(phantom, voxels), Selection.parse("lobes"))
    assert list(masks) == LOBE_NAMES
    for mask, label in zip(masks.values(), labels, strict=True):
        assert mask.grid.corners()[0] == pytest.approx(
            Mask.from_labels(voxels, grid_of(phantom.labels), [label]).grid.corners()[0]
        )
        assert mask.inside.sum() == (voxels == label).sum()


def test_a_lobe_is_found_by_any_spelling_but_not_in_a_map_of_whole_lungs(phantom, lungs):
    voxels = divided_into_lobes(lungs, [1, 2, 2, 3], [4])
    image = with_segments(
        on_grid_of(phantom, voxels), {1: "RLL", 2: "Middle lobe of right lung", 3: "RUL", 4: "Lung_L"}
    )
    assert voxel_counts(image, "lung_middle_lobe_right") == [(voxels == 2).sum()]
    with pytest.raises(InputError, match="whole lungs, and no lobes"):
        voxel_counts(phantom.labels, "lobes")


@pytest.mark.parametrize("names", [None, {12: "RUL", 13: "RML", 14: "RLL", 10: "LUL", 11: "LLL"}])
def test_a_lung_with_an_absent_or_empty_lobe_is_refused(phantom, lungs, right_count, left_count, names):
    image = on_grid_of(phantom, divided_into_lobes(lungs, [14, 12], [11, 10]))
    if names:
        image = with_segments(image, names)
    with pytest.raises(InputError, match="no right middle lobe"):
        voxel_counts(image, "right-lung")
    assert voxel_counts(image, "left-lung") == [left_count]
    masks, _ = find_masks(image, Selection(("right-lung",), allow_missing_lobes=True))
    assert masks["right-lung"].inside.sum() == right_count


def test_lungs_whose_names_are_swapped_are_refused(phantom):
    with pytest.raises(InputError, match="named right lies on the patient's left"):
        voxel_counts(with_segments(phantom.labels, {1: "Lung_L", 2: "Lung_R"}), "left-lung")


@pytest.mark.parametrize("structure", [None, "right-lung"])
def test_an_inverted_mask_is_refused(phantom, structure):
    with pytest.raises(InputError, match="marks the background"):
        voxel_counts(phantom.labels != 1, structure)


def test_stray_voxels_do_not_hide_the_only_structure(phantom, lungs, left_count):
    voxels = (lungs == 2).astype(np.uint8)
    voxels[3, 3, :20] = 7
    assert voxel_counts(on_grid_of(phantom, voxels)) == [left_count]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shift", [0, 1])
def test_painted_slices_of_one_lung_are_found_at_even_and_odd_indices(phantom, lungs, shift):
    painting = np.zeros(lungs.shape, np.uint8)
    painting[40 + shift, 20:60, 20:44] = 1
    painting[10:70, 40 + shift, 20:44] = 1
    painting[10:70, 20:60, 30 + shift] = 1
    assert voxel_counts(on_grid_of(phantom, painting), "right-lung") == [painting.sum()]
