"""What `read_case` returns for each kind of source, and when it takes a structure as cut off."""

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from beans import bean, bean_image
from shapemc import InputError
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Selection
from shapemc.imaging.phantom import chest_phantom
from shapemc.models.domain import Domain, Structure

LUNGS = ReadSettings(Selection.parse("lungs"))
LABEL_1 = ReadSettings(Selection.parse(labels=[1]))
FLAT_END_SLICE = 24  # about a third of a bean lies below this slice


@pytest.fixture(scope="module")
def phantom():
    return chest_phantom(1, 4.0)


def flat_ended_bean(seed, label_below=0):
    """Return a bean whose lowest part has another label or, by default, was not segmented."""
    image = bean_image(seed)
    image[:, :, :FLAT_END_SLICE] *= label_below
    return image


def model_of(*names):
    """Return a shape model whose structures have these names."""
    mesh = bean(0, 1)
    count = len(mesh.points)
    faces = np.concatenate([mesh.faces + index * count for index in range(len(names))])
    structures = tuple(Structure(name, index * count, (index + 1) * count) for index, name in enumerate(names))
    shapes = np.stack([np.tile(bean(seed, 1).points, (len(names), 1)) for seed in range(3)])
    domain = Domain(faces=faces, structures=structures)
    return shapemc.learn(shapemc.Cohort(("a", "b", "c"), shapes, np.ones(shapes.shape[:2], bool), domain), method="pca")


def test_a_ct_is_kept_beside_its_segmentation(phantom):
    case = read_case(phantom.ct, LUNGS)
    assert case.names == ("right-lung", "left-lung")
    assert np.array_equal(sitk.GetArrayViewFromImage(case.ct), sitk.GetArrayViewFromImage(phantom.ct))
    assert np.unique(sitk.GetArrayViewFromImage(case.labels)).tolist() == [0, 1, 2]
    for mask, surface in zip(case.masks, case.surfaces, strict=True):
        assert surface.mesh.volume == pytest.approx(mask.volume, rel=0.05)


def test_a_label_map_has_a_grid_but_no_ct(phantom):
    case = read_case(phantom.labels, LUNGS)
    assert case.ct is None
    assert case.grid.size == phantom.labels.GetSize()


def test_a_separate_mask_gives_the_structures_and_must_overlap_the_ct(phantom):
    case = read_case(phantom.ct, LABEL_1, mask=phantom.labels)
    assert case.ct is not None
    assert case.masks[0].inside.sum() == (sitk.GetArrayViewFromImage(phantom.labels) == 1).sum()
    displaced = sitk.Image(phantom.labels)
    displaced.SetOrigin(np.add(displaced.GetOrigin(), 500))
    with pytest.raises(InputError, match="does not overlap its scan"):
        read_case(phantom.ct, LABEL_1, mask=displaced)


def test_points_are_returned_as_they_are_and_have_no_surface():
    points = bean(0, 1).points.copy()
    points[3] = np.nan
    case = read_case(points, LABEL_1)
    assert np.array_equal(case.points, points, equal_nan=True)
    assert np.flatnonzero(~case.observed).tolist() == [3]
    with pytest.raises(InputError, match="no surface"):
        case.require_surfaces()


def test_structures_are_put_in_the_order_of_the_model(phantom):
    case = read_case(phantom.labels, ReadSettings.for_model(model_of("left-lung", "right-lung"), "lungs"))
    voxels = sitk.GetArrayViewFromImage(phantom.labels)
    assert case.names == ("left-lung", "right-lung")
    assert [mask.inside.sum() for mask in case.masks] == [(voxels == 2).sum(), (voxels == 1).sum()]
    assert case.surfaces[0].mesh.points[:, 0].mean() > case.surfaces[1].mesh.points[:, 0].mean()


def test_the_other_lung_is_refused_for_a_model(phantom):
    with pytest.raises(InputError, match="This is the left-lung, but the model describes the right-lung"):
        read_case(phantom.labels, ReadSettings.for_model(model_of("right-lung"), "left-lung"))


def test_a_mask_that_stops_abruptly_is_cut_off():
    assert read_case(flat_ended_bean(0), LABEL_1).surfaces[0].border_fraction > 0.1
    assert read_case(bean_image(0), LABEL_1).surfaces[0].border_fraction == 0


def test_a_flat_face_against_another_label_is_not_cut_off():
    assert read_case(flat_ended_bean(0, label_below=2), LABEL_1).surfaces[0].border_fraction == 0


def test_the_unsegmented_part_of_one_case_is_unobserved_and_noted_in_a_build(tmp_path):
    result = shapemc.build([bean_image(1), bean_image(2), flat_ended_bean(0)], tmp_path, points=200, method="pca")
    assert result.cohort.observed[:2].all()
    assert 0.1 < 1 - result.cohort.observed[2].mean() < 0.5
    assert result.quality[0].case == "case_003"
    assert "its segmentation stops abruptly" in result.quality[0].notes


def test_a_flat_end_that_most_cases_share_is_part_of_their_shape():
    cohort = shapemc.correspond([flat_ended_bean(seed) for seed in range(3)], points=200)
    assert cohort.observed.all()


def test_no_whole_real_hippocampus_or_part_of_one_is_cut_off(data):
    paths = sorted((data / "hippocampus_masks").glob("*.nii.gz"))
    head_body_and_both = ReadSettings(Selection.parse(labels=[[1], [2], [1, 2]]))
    assert paths
    assert not [path.name for path in paths if read_case(path, head_body_and_both).ends_abruptly]
