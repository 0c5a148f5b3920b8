"""Cohorts with a case that does not belong, or that only seems not to."""

import csv
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import shapemc
from beans import bean, bean_image, torus
from shapemc import InputError
from shapemc.cases.cache import ResultCache
from shapemc.cases.reader import ReadSettings
from shapemc.cases.sources import find_cases
from shapemc.cases.structures import Selection
from shapemc.cases.validation import read_and_check_cases
from shapemc.geometry.affine import RAS_TO_LPS, Affine
from shapemc.imaging.images import grid_of
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.meshes import read_mesh
from shapemc.parallel import worker_pool
from shapemc.progress import no_progress

VOXEL_SIZE = 5.0  # mm


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """A function that returns the usable cases and the faults of some named inputs, without registering them."""
    cache = ResultCache(tmp_path_factory.mktemp("cache"))

    def run(inputs, structure=None, labels=None, skip_bad=True, **allowed):
        settings = ReadSettings(Selection.parse(structure, labels))
        options = {"mirror": False, "allow_unusual": False, "allow_repeats": False} | allowed
        with worker_pool(1, None, no_progress) as pool:
            return read_and_check_cases(find_cases(inputs)[0], settings, cache, pool, skip_bad=skip_bad, **options)

    return run


@cache
def chest(seed):
    return chest_phantom(seed, VOXEL_SIZE)


def lungs(label, count=3):
    return {f"p{seed}": chest(seed).labels == label for seed in range(count)}


def with_voxels(image, voxels):
    result = sitk.GetImageFromArray(voxels.astype(np.uint8))
    result.CopyInformation(image)
    return result


def right_lobes(seed):
    """Return the phantom's right lung with the labels 1, 2 and 3 for its upper, middle and lower lobe."""
    lung = chest(seed).labels == 1
    _, y, z = np.moveaxis(grid_of(lung).points(), -1, 0)
    lobes = np.where(z < y - 10, 3, np.where(z < 15, 2, 1))
    return with_voxels(lung, lobes * sitk.GetArrayViewFromImage(lung))


def ball(seed):
    x, y, z = np.moveaxis(grid_of(chest(0).labels).points(), -1, 0)
    return with_voxels(chest(0).labels, (x / (100 + 5 * seed)) ** 2 + (y / 75) ** 2 + (z / 70) ** 2 < 1)


def with_spacing(image, spacing):
    copy = sitk.Image(image)
    copy.SetSpacing(spacing)
    return copy


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    ("make_case", "cause"),
    [
        (lambda: chest(7).labels > 0, "both lungs"),
        (lambda: chest(7).labels == 2, "mirror image"),
        (lambda: ball(0), "another organ"),
        (lambda: sitk.BinaryThreshold(right_lobes(7), 1, 2), "without its lower lobe"),
        (lambda: sitk.BinaryThreshold(right_lobes(7), 2, 3), "without its upper"),
        (lambda: with_spacing(chest(7).labels == 1, [2, 2, 2]), "times smaller"),
        (lambda: with_spacing(chest(7).labels == 1, [1, 1, 1]), "lost its spacing"),
    ],
)
def test_a_wrong_case_among_right_lungs_is_refused_for_its_cause(check, make_case, cause, count):
    _, faults = check(lungs(1, count) | {"wrong": make_case()})
    assert list(faults) == ["wrong"]
    assert cause in faults["wrong"]


def test_another_organ_is_refused_among_any_organs_unless_it_is_allowed(check):
    ring = torus(28, 6)
    meshes = {f"p{seed}": bean(seed) for seed in range(5)} | {"ring": ring}
    with pytest.raises(InputError, match=r"1 of 6(?s:.*)ring: Its shape is unlike.*`allow_unusual`"):
        check(meshes, skip_bad=False)
    assert check(meshes, allow_unusual=True)[1] == {}


def test_lungs_are_mirrored_to_the_named_side_even_if_most_are_of_the_other(check):
    masks = lungs(1, 2) | {f"left{seed}": chest(seed).labels == 2 for seed in (2, 3, 4)}
    cases, faults = check(masks, "right-lung", mirror=True)
    assert faults == {}
    assert {case.name for case in cases if case.is_mirrored} == {"left2", "left3", "left4"}
    assert set(check(masks, "right-lung")[1]) == {"left2", "left3", "left4"}


def test_a_ct_that_lacks_the_wanted_lung_says_so(check):
    ct = chest(2).ct
    _, faults = check({"p0": chest(0).ct, "p1": chest(1).ct, "half": ct[: ct.GetWidth() // 2 - 3]}, "left-lung")
    assert "No left lung was found in the CT" in faults["half"]


def test_a_mask_of_both_lungs_among_cts_gives_its_right_lung(check):
    cases, faults = check({"p0": chest(0).ct, "p1": chest(1).ct, "both": chest(2).labels > 0})
    right_volume = (sitk.GetArrayViewFromImage(chest(2).labels) == 1).sum() * VOXEL_SIZE**3
    assert faults == {}
    assert cases[2].summary.volume == pytest.approx(right_volume, rel=0.03)


@pytest.mark.parametrize(
    ("make_cases", "cause"),
    [
        (lambda: lungs(2), "lung on the other side"),
        (lambda: {f"p{seed}": bean_image(seed) for seed in range(3)}, "does not look like a whole lung"),
        (lambda: {f"p{seed}": sitk.BinaryThreshold(right_lobes(seed), 1, 2) for seed in range(3)}, "lobe"),
        (lambda: {name: with_spacing(lung, [1, 1, 1]) for name, lung in lungs(1).items()}, "lost its spacing"),
    ],
)
def test_a_whole_cohort_of_something_else_is_not_called_the_right_lung(check, make_cases, cause):
    cases = make_cases()
    with pytest.raises(InputError, match=f"3 of 3(?s:.*){cause}"):
        check(cases, "right-lung", skip_bad=False)
    assert check(cases)[1] == {}


@pytest.mark.parametrize("rotation", [RAS_TO_LPS.matrix, Rotation.from_rotvec([-0.6, 0, 0]).as_matrix()])
@pytest.mark.parametrize("rotated_count", [1, 3])
def test_rotated_lungs_are_still_whole_lungs(check, rotation, rotated_count):
    images = lungs(1)
    for image in list(images.values())[:rotated_count]:
        image.SetDirection(rotation.ravel().tolist())
    assert check(images, "right-lung")[1] == {}


def test_a_ct_and_its_mask_are_one_patient_and_the_mask_is_kept(check):
    inputs = {"ct0": chest(0).ct, "ct1": chest(1).ct, "mask1": chest(1).labels}
    _, faults = check(inputs)
    assert list(faults) == ["ct1"]
    assert "same patient as mask1" in faults["ct1"]
    assert check(inputs, allow_repeats=True)[1] == {}


def test_a_mask_with_another_origin_is_the_same_patient_but_a_deep_breath_is_not(check):
    moved = chest(1).labels == 1
    moved.SetOrigin([0, 0, 0])
    exhale = chest_phantom(2, VOXEL_SIZE, inhale=0).labels == 1
    _, faults = check(lungs(1, 4) | {"z_moved": moved, "exhale": exhale})
    assert list(faults) == ["z_moved"]
    assert "same patient as p1" in faults["z_moved"]


def test_an_evaluation_refuses_a_patient_who_is_in_the_cohort_twice():
    cohort = shapemc.correspond(lungs(1, 4), points=300)
    noise = np.random.default_rng(0).normal(0, 0.05, cohort.shapes[0].shape)
    shapes = cohort.shapes.copy()
    shapes[3] = shapes[1] + noise
    with_repeat = replace(cohort, shapes=shapes)
    options = {"methods": "pca", "sizes": 2, "draws": 1}
    with pytest.raises(InputError, match="p1 and p3 are the same patient"):
        shapemc.evaluate(with_repeat, **options)
    assert shapemc.evaluate(with_repeat, allow_repeats=True, **options).cases == 4
    assert shapemc.evaluate(cohort, **options).cases == 4


def test_each_structure_has_its_own_volume_column(tmp_path):
    images = {f"p{seed}": chest(seed).labels for seed in range(2)} | {"empty": chest(0).labels * 0}
    shapemc.build(images, tmp_path, structure="lungs", points=300, method="pca", skip_bad=True)
    rows = {row["case"]: row for row in csv.DictReader((tmp_path / "cases.csv").read_text("utf-8-sig").splitlines())}
    assert rows["empty"]["volume_left_lung_l"] == ""
    for label, column in ((1, "volume_right_lung_l"), (2, "volume_left_lung_l")):
        litres = (sitk.GetArrayViewFromImage(images["p1"]) == label).sum() * VOXEL_SIZE**3 / 1e6
        assert float(rows["p1"][column]) == pytest.approx(litres, rel=0.04)


def test_tilted_real_vertebrae_are_not_mirror_images(check, data):
    random = np.random.default_rng(0)
    meshes = []
    for path in sorted((data / "verse_vertebrae").glob("*.ply"))[4:]:
        axis = random.normal(size=3)
        rotation = Rotation.from_rotvec(axis / np.linalg.norm(axis) * np.radians(40)).as_matrix()
        mesh = read_mesh(path)
        meshes.append(mesh.with_points(Affine(rotation, np.zeros(3))(mesh.points)))
    assert check(meshes)[1] == {}


@pytest.mark.parametrize("lung", ["right-lung", "left-lung"])
def test_real_diseased_lungs_and_both_phases_of_a_breath_are_admitted(check, data, lung):
    patterns = ("nsclc_lung_masks/*_lungs.nrrd", "chest_ct/masks/uiip_002*", "copd_lung_pairs/masks/case_02*")
    assert check([path for pattern in patterns for path in data.glob(pattern)], lung)[1] == {}
