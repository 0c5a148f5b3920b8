from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from shapemc.errors import InputError
from shapemc.imaging.lung_segmentation import LEFT, RIGHT, segment
from shapemc.imaging.phantom import chest_phantom

voxels = sitk.GetArrayFromImage


@pytest.fixture(scope="module")
def phantom():
    return chest_phantom(1, 3.0)


@pytest.fixture(scope="module")
def clean_result(phantom):
    return voxels(segment(phantom.ct))


@pytest.fixture
def hu(phantom):
    return voxels(phantom.ct).astype(np.float32)


@pytest.fixture
def truth(phantom):
    return voxels(phantom.labels)


def image(array):
    result = sitk.GetImageFromArray(array)
    result.SetSpacing((3.0,) * array.ndim)
    return result


def near(mask, steps):
    return ndimage.binary_dilation(mask, iterations=steps)


def dice(a, b):
    return 2 * np.sum(a & b) / (a.sum() + b.sum())


def assert_finds(ct, truth, least=0.98):
    """Each lung overlaps its truth, and nothing (airway, gas, the other lung) sticks out from it."""
    found = voxels(segment(ct))
    assert set(np.unique(found)) == set(np.unique(truth))
    for side in np.unique(truth)[1:]:
        assert dice(found == side, truth == side) > least
        assert not np.any((found == side) & ~near(truth == side, 3))


@pytest.mark.parametrize(("seed", "spacing", "inhale"), [(0, 2.5, 1), (2, 4, 0), (3, 5, 1), (4, 4, 0.5)])
def test_the_lungs_of_phantoms_are_found(seed, spacing, inhale):
    phantom = chest_phantom(seed, spacing, inhale=inhale)
    assert_finds(phantom.ct, voxels(phantom.labels))


def test_each_lung_is_one_solid_piece_apart_from_the_other(clean_result):
    assert ndimage.label(clean_result > 0)[1] == 2
    assert ndimage.label(clean_result == 0)[1] == 1


@pytest.mark.parametrize("axes", ["RAS", "RAI", "SLP", "AIR"])
def test_the_order_of_the_axes_changes_nothing(phantom, clean_result, axes):
    ct = sitk.DICOMOrient(phantom.ct, axes)
    labels = segment(ct)
    assert labels.GetPixelID() == sitk.sitkUInt8
    assert labels.IsSameImageGeometryAs(ct)
    assert np.array_equal(voxels(sitk.DICOMOrient(labels, "LPS")), clean_result)


@pytest.mark.parametrize(("offset", "dtype"), [(1024, np.uint16), (1000, np.uint16), (1024, float), (0, np.int64)])
def test_the_offset_and_the_type_change_nothing(hu, clean_result, offset, dtype):
    stored = np.maximum(hu + offset, 0) if dtype == np.uint16 else hu + offset
    assert np.mean(voxels(segment(image(stored.astype(dtype)))) != clean_result) < 1e-5


@pytest.mark.parametrize("fill", [-1024, 0])
def test_an_oblique_scan_is_segmented(phantom, fill):
    turn = sitk.Euler3DTransform((0, 0, 0), 0.25, 0.2, 0.35)
    labels = sitk.Resample(phantom.labels, turn, sitk.sitkNearestNeighbor)
    assert_finds(sitk.Resample(phantom.ct, turn, sitk.sitkLinear, fill), voxels(labels), 0.97)


def test_a_fine_scan_is_segmented_on_its_own_grid(phantom):
    ct = sitk.Expand(phantom.ct, (3, 3, 1), sitk.sitkNearestNeighbor)
    found, truth = voxels(segment(ct)), voxels(phantom.labels).repeat(3, 1).repeat(3, 2)
    assert min(dice(found == side, truth == side) for side in (RIGHT, LEFT)) > 0.98


@pytest.mark.parametrize(
    "view",
    [np.s_[60:], np.s_[:55], np.s_[50:75], np.s_[:, 28:78, 28:102]],
    ids=["no base", "no apex", "neither", "no chest wall"],
)
def test_lungs_that_the_scan_cuts_off_survive(hu, truth, view):
    assert_finds(image(hu[view]), truth[view])


@pytest.mark.parametrize("fill", [-1000, -2048, -3024, np.nan])
def test_lungs_that_open_onto_padding_survive(hu, truth, fill):
    y, x = np.indices(hu.shape[1:])
    outside = np.hypot(y - 53, x - 65) > 39
    assert truth[:, outside].any()
    hu[:, outside], truth[:, outside] = fill, 0
    assert_finds(image(hu), truth, 0.97)


@pytest.mark.parametrize("missing", [RIGHT, LEFT])
def test_a_single_lung_keeps_its_side(hu, truth, missing):
    hu[near(truth == missing, 1) & (truth != 3 - missing)] = 30
    assert_finds(image(hu), truth * (truth != missing))


def test_a_scan_of_half_the_chest_keeps_its_side(hu, truth):
    columns = np.flatnonzero((truth == RIGHT).any(axis=(0, 1)))[-1]
    assert set(np.unique(voxels(segment(image(hu[..., :columns]))))) == {0, RIGHT}


@pytest.mark.parametrize(("right", "left"), [(0.25, 0.25), (0.25, 2), (3, 3)], ids=["emphysema", "uneven", "dense"])
def test_the_density_of_the_lungs_does_not_matter(hu, truth, right, left):
    for side, factor in ((RIGHT, right), (LEFT, left)):
        tissue = (truth == side) & (hu < -700)
        hu[tissue] = (hu[tissue] + 1000) * factor - 1000
    assert_finds(image(hu), truth)


def test_a_small_dark_lung_is_not_taken_for_gas(hu, truth):
    tissue = (truth == LEFT) & (hu < -700)
    hu[tissue] = (hu[tissue] + 1000) / 5 - 1000
    assert_finds(image(hu[75:]), truth[75:])


def test_heavy_noise_does_not_matter(hu, truth):
    assert_finds(image(hu + np.random.default_rng(0).normal(0, 80, hu.shape)), truth)


def test_touching_lungs_part_at_a_faint_junction_away_from_the_midline(hu, truth):
    junction = near(truth == RIGHT, 2) & near(truth == LEFT, 2)
    hu[junction] = np.minimum(hu[junction], -700)
    for row in range(45):  # push the front of the chest up to 24 mm to the right
        shift = -min((45 - row) // 2, 8)
        hu[:, row], truth[:, row] = np.roll(hu[:, row], shift, axis=1), np.roll(truth[:, row], shift, axis=1)
    found = voxels(segment(image(hu)))
    assert np.sum(found * truth == RIGHT * LEFT) < 0.05 * junction.sum()
    assert ndimage.label(found > 0)[1] == 2


def test_gas_behind_a_thin_diaphragm_stays_out(hu, truth):
    base = np.flatnonzero(truth[:, 48, 88])[0]
    z, y, x = np.indices(hu.shape)
    bubble = ((z - base + 6) ** 2 + (y - 48) ** 2 + (x - 88) ** 2 < 12**2) & (truth == 0)
    hu[bubble] = np.where(near(truth > 0, 1), -600, -990)[bubble]
    assert_finds(image(hu), truth)


def test_threads_do_not_disturb_each_other(phantom, clean_result):
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(voxels(labels), clean_result) for labels in pool.map(segment, [phantom.ct] * 3))


def head():
    z, y, x = 3.0 * (np.indices((80, 80, 80)) - 40)
    hu = np.select([np.sqrt(x**2 + y**2 + z**2) < radius for radius in (80, 87, 93)], [30, 900, 0], -1000)
    hu[np.sqrt((abs(x) - 25) ** 2 + (y + 50) ** 2 + (z + 30) ** 2) < 18] = -980  # the sinuses
    return image(hu + np.random.default_rng(0).normal(0, 10, hu.shape))


def in_metres(ct):
    ct.SetSpacing((0.003,) * 3)
    return ct


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda hu, truth: image(truth), "label map"),
        (lambda hu, truth: image(np.interp(hu, [-900, -100, 40, 100, 600], [10, 1100, 400, 600, 80])), "an MR"),
        (lambda hu, truth: image((hu + 1000) / 2000), "rescaled"),
        (lambda hu, truth: image(hu * 0), "empty"),
        (lambda hu, truth: image(hu * np.nan), "empty"),
        (lambda hu, truth: image(hu[60]), "not one 3D volume"),
        (lambda hu, truth: image(hu[60:61]), "not one 3D volume"),
        (lambda hu, truth: sitk.Compose([image(hu)] * 3), "colours or vectors"),
        (lambda hu, truth: in_metres(image(hu)), "millimetres"),
        (lambda hu, truth: image(np.where(near(truth > 0, 1), 30, hu)), "no lungs"),
        (lambda hu, truth: head(), "no lungs"),
    ],
)
def test_what_is_no_chest_ct_is_refused_with_its_cause(hu, truth, make, cause):
    with pytest.raises(InputError, match=cause):
        segment(make(hu, truth))


@pytest.mark.parametrize("name", ["uiip_001", "uiip_002"])
def test_real_lungs_match_their_reference(data, name):
    found = voxels(segment(sitk.ReadImage(data / "chest_ct" / f"{name}.nrrd")))
    reference = voxels(sitk.ReadImage(data / "chest_ct" / "masks" / f"{name}_lungs.nrrd"))
    assert dice(found > 0, reference > 0) >= 0.97
    assert ndimage.label(found > 0)[1] == 2


def test_each_lung_of_a_full_resolution_ct_matches_its_lobes(data):
    found = voxels(segment(sitk.ReadImage(data / "chest_ct_fullres" / "lidc_0001.nii.gz")))
    organs = voxels(sitk.ReadImage(data / "chest_ct_fullres" / "lidc_0001_totalseg.nii.gz"))
    assert dice(found == RIGHT, (organs >= 12) & (organs <= 14)) >= 0.98
    assert dice(found == LEFT, (organs == 10) | (organs == 11)) >= 0.98


def test_a_stomach_level_with_the_other_lung_stays_out(data):
    ct = sitk.ReadImage(data / "chest_ct" / "uiip_002.nrrd")[:, :, :31]  # a raised left diaphragm, and no upper chest
    reference = voxels(sitk.ReadImage(data / "chest_ct" / "masks" / "uiip_002_lungs.nrrd"))[:31]
    assert dice(voxels(segment(ct)) > 0, reference > 0) > 0.95
