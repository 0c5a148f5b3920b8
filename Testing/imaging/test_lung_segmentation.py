"""Lung segmentation on phantoms, on phantoms with added difficulties, and on real CTs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import shapemc
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Selection
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.imaging.ct import WorkingGrid
from shapemc.imaging.lung_segmentation import LEFT, RIGHT, grow_regions, segment
from shapemc.imaging.phantom import chest_phantom

SPACING_MM = 3.0
SOFT_TISSUE_HU = 30


@pytest.fixture(scope="module")
def phantom():
    return chest_phantom(1, SPACING_MM)


@pytest.fixture(scope="module")
def phantom_result(phantom):
    """The segmentation of the unchanged phantom."""
    return segment_to_array(phantom.ct)


@pytest.fixture
def hu(phantom):
    """A copy of the phantom's voxels, which a test may change."""
    return sitk.GetArrayFromImage(phantom.ct).astype(np.float32)


@pytest.fixture
def truth(phantom):
    """A copy of the phantom's true labels, which a test may change."""
    return sitk.GetArrayFromImage(phantom.labels)


def segment_to_array(ct):
    return sitk.GetArrayFromImage(segment(ct))


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def to_image(voxels, spacing=SPACING_MM):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((spacing,) * voxels.ndim)
    return image


def dilated(mask, voxels):
    return ndimage.binary_dilation(mask, iterations=voxels)


def component_count(mask):
    _, count = ndimage.label(mask)
    return count


def dice(a, b):
    return 2 * np.sum(a & b) / (a.sum() + b.sum())


def scale_lung_density(hu, lung, factor):
    """Multiply the density of the parenchyma in `lung` by `factor`, in place."""
    parenchyma = lung & (hu < -700)
    hu[parenchyma] = (hu[parenchyma] + 1000) * factor - 1000


def assert_lungs_are_found(ct, truth, min_dice=0.98):
    """Assert that each lung overlaps the true one, and includes no airway, gas or other lung beyond three voxels."""
    labels = segment_to_array(ct)
    assert set(np.unique(labels)) == set(np.unique(truth))
    for side in np.unique(truth)[1:]:
        assert dice(labels == side, truth == side) > min_dice
        assert not np.any((labels == side) & ~dilated(truth == side, 3))


# Single steps


def test_growing_regions_meet_at_a_wall_and_not_halfway():
    seeds = np.zeros((3, 3, 30), np.uint8)
    seeds[..., 0] = 1
    seeds[..., -1] = 2
    delays = np.ones(seeds.shape, np.uint8)
    delays[..., 5] = 40
    labels = grow_regions(seeds, np.ones(seeds.shape, bool), delays)
    assert (labels[..., :5] == 1).all()
    assert (labels[..., 6:] == 2).all()


def test_a_plane_found_on_the_working_grid_is_painted_on_exactly_the_right_voxels():
    z, y, x = np.indices((23, 31, 41))
    ramp = 0.5 + (x + 2 * y - 3 * z - 20.25) / 100
    scan = sitk.GetImageFromArray(ramp)
    scan.SetSpacing((0.7, 1.0, 0.5))
    scan.SetDirection((0, 0, -1, 1, 0, 0, 0, -1, 0))
    grid = WorkingGrid.from_scan(scan)
    labels = np.zeros(ramp.shape, np.uint8)
    grid.paint(labels, 1, grid.block_means(ramp), first_block=np.zeros(3, int))
    interior = np.s_[5:-5, 5:-5, 5:-5]
    assert np.array_equal(labels[interior], ramp[interior] > 0.5)


# Phantoms on different grids and with different values


@pytest.mark.parametrize(("seed", "spacing", "inhale"), [(0, 2.5, 1), (2, 4, 0), (3, 5, 1), (4, 4, 0.5)])
def test_the_lungs_of_phantoms_are_found(seed, spacing, inhale):
    phantom = chest_phantom(seed, spacing, inhale=inhale)
    assert_lungs_are_found(phantom.ct, sitk.GetArrayFromImage(phantom.labels))


def test_the_lungs_are_two_separate_components_without_cavities(phantom_result):
    assert component_count(phantom_result > 0) == 2
    assert component_count(phantom_result == 0) == 1


@pytest.mark.parametrize("orientation", ["RAS", "RAI", "SLP", "AIR"])
def test_the_order_of_the_axes_does_not_change_the_result(phantom, phantom_result, orientation):
    ct = sitk.DICOMOrient(phantom.ct, orientation)
    labels = segment(ct)
    assert labels.GetPixelID() == sitk.sitkUInt8
    assert labels.IsSameImageGeometryAs(ct)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.DICOMOrient(labels, "LPS")), phantom_result)


@pytest.mark.parametrize(("offset", "dtype"), [(1024, np.uint16), (1000, np.uint16), (1024, float), (0, np.int64)])
def test_the_stored_offset_and_type_do_not_change_the_result(hu, phantom_result, offset, dtype):
    stored = hu + offset
    if dtype == np.uint16:
        stored = np.maximum(stored, 0)
    labels = segment_to_array(to_image(stored.astype(dtype)))
    assert np.mean(labels != phantom_result) < 1e-5


@pytest.mark.parametrize("padding", [-1024, 0])
def test_an_oblique_scan_is_segmented(phantom, padding):
    rotation = sitk.Euler3DTransform((0, 0, 0), 0.25, 0.2, 0.35)
    ct = sitk.Resample(phantom.ct, rotation, sitk.sitkLinear, padding)
    truth = sitk.Resample(phantom.labels, rotation, sitk.sitkNearestNeighbor)
    assert_lungs_are_found(ct, sitk.GetArrayFromImage(truth), min_dice=0.97)


def test_a_fine_scan_is_segmented_on_its_own_grid(phantom, truth):
    labels = segment_to_array(sitk.Expand(phantom.ct, (3, 3, 1), sitk.sitkNearestNeighbor))
    fine_truth = truth.repeat(3, axis=1).repeat(3, axis=2)
    for side in (RIGHT, LEFT):
        assert dice(labels == side, fine_truth == side) > 0.98


def test_several_threads_give_the_same_result_as_one(phantom, phantom_result):
    with ThreadPoolExecutor(3) as pool:
        for labels in pool.map(segment_to_array, [phantom.ct] * 3):
            assert np.array_equal(labels, phantom_result)


# Phantoms with added difficulties


@pytest.mark.parametrize(
    "crop",
    [
        pytest.param(np.s_[60:], id="no base"),
        pytest.param(np.s_[:55], id="no apex"),
        pytest.param(np.s_[50:75], id="no base and no apex"),
        pytest.param(np.s_[:, 28:78, 28:102], id="no chest wall"),
    ],
)
def test_lungs_that_the_scan_cuts_off_are_found(hu, truth, crop):
    assert_lungs_are_found(to_image(hu[crop]), truth[crop])


@pytest.mark.parametrize("padding", [-1000, -2048, -3024, np.nan])
def test_lungs_that_touch_the_padding_are_found(hu, truth, padding):
    y, x = np.indices(hu.shape[1:])
    outside_field_of_view = np.hypot(y - 53, x - 65) > 39
    assert truth[:, outside_field_of_view].any()
    hu[:, outside_field_of_view] = padding
    truth[:, outside_field_of_view] = 0
    assert_lungs_are_found(to_image(hu), truth, min_dice=0.97)


@pytest.mark.parametrize(("removed", "remaining"), [(RIGHT, LEFT), (LEFT, RIGHT)])
def test_a_single_lung_gets_the_label_of_its_side(hu, truth, removed, remaining):
    hu[dilated(truth == removed, 1) & (truth != remaining)] = SOFT_TISSUE_HU
    truth[truth == removed] = 0
    assert_lungs_are_found(to_image(hu), truth)


def test_a_scan_of_the_right_half_of_the_chest_gives_only_the_right_lung(hu, truth):
    last_column = np.flatnonzero((truth == RIGHT).any(axis=(0, 1)))[-1]
    labels = segment_to_array(to_image(hu[..., :last_column]))
    assert set(np.unique(labels)) == {0, RIGHT}


@pytest.mark.parametrize(
    ("right_factor", "left_factor"), [(0.25, 0.25), (0.25, 2), (3, 3)], ids=["emphysema", "uneven", "dense"]
)
def test_lungs_of_unusual_density_are_found(hu, truth, right_factor, left_factor):
    scale_lung_density(hu, truth == RIGHT, right_factor)
    scale_lung_density(hu, truth == LEFT, left_factor)
    assert_lungs_are_found(to_image(hu), truth)


def test_a_small_dark_lung_is_not_mistaken_for_gas(hu, truth):
    scale_lung_density(hu, truth == LEFT, 0.2)
    assert_lungs_are_found(to_image(hu[75:]), truth[75:])


def test_lungs_are_found_in_heavy_noise(hu, truth):
    noise = np.random.default_rng(0).normal(0, 80, hu.shape)
    assert_lungs_are_found(to_image(hu + noise), truth)


def test_touching_lungs_are_separated_at_a_faint_junction_away_from_the_midline(hu, truth):
    junction = dilated(truth == RIGHT, 2) & dilated(truth == LEFT, 2)
    hu[junction] = np.minimum(hu[junction], -700)
    for row in range(45):  # shift the front of the chest by up to 24 mm to the right
        shift = -min((45 - row) // 2, 8)
        hu[:, row] = np.roll(hu[:, row], shift, axis=1)
        truth[:, row] = np.roll(truth[:, row], shift, axis=1)
    labels = segment_to_array(to_image(hu))
    on_wrong_side = (labels > 0) & (truth > 0) & (labels != truth)
    assert on_wrong_side.sum() < 0.05 * junction.sum()
    assert component_count(labels > 0) == 2


def test_gas_below_a_thin_diaphragm_is_left_out(hu, truth):
    row, column = 48, 88
    lung_base = np.flatnonzero(truth[:, row, column])[0]
    z, y, x = np.indices(hu.shape)
    ball = (z - lung_base + 6) ** 2 + (y - row) ** 2 + (x - column) ** 2 < 12**2
    gas = ball & (truth == 0)
    diaphragm = gas & dilated(truth > 0, 1)
    hu[gas] = -990
    hu[diaphragm] = -600
    assert_lungs_are_found(to_image(hu), truth)


def test_a_wide_opening_from_a_lung_to_the_room_does_not_make_room_air_into_lung(hu, truth):
    z, y, x = np.indices(hu.shape)
    opening = (np.hypot(z - 65, x - 42) < 3.5) & (y < 50) & (truth == 0)
    hu[opening] = np.random.default_rng(0).normal(-1000, 15, opening.sum())
    labels = segment_to_array(to_image(hu))
    for side in (RIGHT, LEFT):
        assert dice(labels == side, truth == side) > 0.97


def cut_by_circle(hu, truth, row, radius):
    """Pad the slices outside a circle, in place. Its centre's row and its radius are in voxels."""
    y, x = np.indices(hu.shape[1:])
    is_outside = np.hypot(y - row, x - 65) > radius
    hu[:, is_outside] = -2048
    truth[:, is_outside] = 0


def test_lungs_are_found_in_the_small_view_of_a_cardiac_ct(hu, truth):
    cut_by_circle(hu, truth, 41, 32)
    assert_lungs_are_found(to_image(hu), truth, min_dice=0.96)


@pytest.mark.parametrize("orientation", ["LPS", "AIR"])
def test_the_cut_of_a_round_view_is_a_border_also_in_the_saved_segmentation(hu, truth, orientation, tmp_path):
    cut_by_circle(hu, truth, 53, 37)
    ct = sitk.DICOMOrient(to_image(hu), orientation)
    shapemc.write_image(shapemc.segment_lungs(ct), tmp_path / "a.seg.nrrd")
    for source in (ct, tmp_path / "a.seg.nrrd"):
        (surface,) = read_case(source, ReadSettings(Selection.parse("right-lung", None))).surfaces
        points = surface.mesh.points
        depths = 37 * SPACING_MM - np.linalg.norm(points[:, :2] - SPACING_MM * np.array([65, 53]), axis=1)
        assert surface.border_fraction > 0.1
        assert surface.on_border[depths < 3].all()
        assert not surface.on_border[depths > 8].any()

    motion = Affine(np.eye(3)[[2, 0, 1]], np.array([5.0, 6, 7]))
    moved_distances = surface.scan.moved(motion).border_distances(motion(points))
    assert moved_distances == pytest.approx(surface.scan.border_distances(points))
    clamped = surface.scan.clamp(np.array([[60.0, 159, 100], [150, 159, 100]]))
    assert clamped == pytest.approx(np.array([[84, 159, 100], [150, 159, 100]]), abs=4)


def test_a_view_that_cuts_no_lung_is_not_recorded(hu, truth):
    cut_by_circle(hu, truth, 53, 55)
    assert segment(to_image(hu)).GetMetaDataKeys() == ()


def test_a_fine_scan_without_its_spacing_is_refused_although_lungs_are_found(phantom):
    voxels = sitk.GetArrayFromImage(sitk.Expand(phantom.ct, (3, 3, 1), sitk.sitkNearestNeighbor))
    with pytest.raises(InputError, match=r"lungs would be .* lost its spacing"):
        segment(to_image(voxels, spacing=1))
    assert segment_to_array(to_image(voxels.repeat(3, axis=0), spacing=1)).max() == LEFT


def test_a_lost_voxel_size_near_one_millimetre_is_refused_in_a_scan_and_in_a_mask(phantom):
    for image in (phantom.ct, phantom.labels):
        grid = sitk.Image((512, 512, 300), sitk.sitkUInt8)
        grid.SetSpacing((0.9, 0.9, 1.1))
        grid.SetOrigin(image.GetOrigin())
        bare = sitk.GetImageFromArray(
            sitk.GetArrayFromImage(
                sitk.Resample(image, grid, useNearestNeighborExtrapolator=True, interpolator=sitk.sitkNearestNeighbor)
            )
        )
        with pytest.raises(InputError, match=r"512 × 512 pixels.* lost its spacing"):
            read_case(bare, ReadSettings(Selection()))


# Images that are not chest CTs


def head_ct():
    z, y, x = SPACING_MM * (np.indices((80, 80, 80)) - 40)
    radii = np.sqrt(x**2 + y**2 + z**2)
    hu = np.full(radii.shape, -1000)
    hu[radii < 93] = 0  # scalp
    hu[radii < 87] = 900  # skull
    hu[radii < 80] = SOFT_TISSUE_HU  # brain
    hu[np.sqrt((abs(x) - 25) ** 2 + (y + 50) ** 2 + (z + 30) ** 2) < 18] = -980  # sinuses
    return to_image(hu + np.random.default_rng(0).normal(0, 10, hu.shape))


def with_mr_contrast(hu):
    """Return intensities with dark lungs, bright fat and dark bone."""
    return np.interp(hu, [-900, -100, 40, 100, 600], [10, 1100, 400, 600, 80])


@pytest.mark.parametrize(
    ("make_image", "cause"),
    [
        (lambda hu, truth: to_image(truth), "label map"),
        (lambda hu, truth: to_image(with_mr_contrast(hu)), "an MR"),
        (
            lambda hu, truth: to_image(np.select([hu > 200, hu > -30, hu > -400], [200, 1000, 1250], 10) + hu % 9),
            "an MR",
        ),
        (lambda hu, truth: to_image(hu[:, ::-1, ::-1]), "prone"),
        (lambda hu, truth: to_image(np.rot90(hu, 1, (1, 2))), "on one side"),
        (lambda hu, truth: to_image(np.rot90(hu, -1, (1, 2))), "on one side"),
        (lambda hu, truth: to_image(hu.transpose(2, 1, 0)), "axes .* another order"),
        (lambda hu, truth: to_image(hu[::-1, :, ::-1]), "upside down"),
        (lambda hu, truth: to_image(hu, spacing=1), "lost its spacing"),
        (lambda hu, truth: to_image((hu + 1000) / 2000), "rescaled"),
        (lambda hu, truth: to_image(np.zeros_like(hu)), "empty"),
        (lambda hu, truth: to_image(np.full_like(hu, np.nan)), "empty"),
        (lambda hu, truth: to_image(hu[60]), "not one 3D volume"),
        (lambda hu, truth: to_image(hu[60:61]), "not one 3D volume"),
        (lambda hu, truth: sitk.Compose([to_image(hu)] * 3), "colours or vectors"),
        (lambda hu, truth: to_image(hu, spacing=SPACING_MM / 1000), "millimetres"),
        (lambda hu, truth: to_image(np.where(dilated(truth > 0, 1), SOFT_TISSUE_HU, hu)), "No lungs"),
        (lambda hu, truth: head_ct(), "No lungs"),
    ],
)
def test_an_image_that_is_not_a_chest_ct_is_refused_with_the_cause(hu, truth, make_image, cause):
    with pytest.raises(InputError, match=cause):
        segment(make_image(hu, truth))


# Real CTs


@pytest.mark.parametrize("name", ["uiip_001", "uiip_002"])
def test_real_lungs_match_their_reference(data, name):
    labels = segment_to_array(sitk.ReadImage(data / "chest_ct" / f"{name}.nrrd"))
    reference = read_array(data / "chest_ct" / "masks" / f"{name}_lungs.nrrd")
    assert dice(labels > 0, reference > 0) >= 0.97
    assert component_count(labels > 0) == 2


def test_each_lung_of_a_full_resolution_ct_matches_its_lobes(data):
    labels = segment_to_array(sitk.ReadImage(data / "chest_ct_fullres" / "lidc_0001.nii.gz"))
    organs = read_array(data / "chest_ct_fullres" / "lidc_0001_totalseg.nii.gz")
    assert dice(labels == RIGHT, np.isin(organs, [12, 13, 14])) >= 0.98
    assert dice(labels == LEFT, np.isin(organs, [10, 11])) >= 0.98


def test_a_stomach_at_the_height_of_the_other_lung_is_left_out(data):
    slice_count = 31  # this patient has a raised left diaphragm, and the upper chest is cropped away
    ct = sitk.ReadImage(data / "chest_ct" / "uiip_002.nrrd")[:, :, :slice_count]
    reference = read_array(data / "chest_ct" / "masks" / "uiip_002_lungs.nrrd")[:slice_count]
    assert dice(segment_to_array(ct) > 0, reference > 0) > 0.95


def test_a_real_scan_whose_header_exchanges_head_and_feet_is_refused(data):
    ct = sitk.DICOMOrient(sitk.ReadImage(data / "chest_ct" / "lung1_002.nrrd"), "LPS")
    upside_down = sitk.GetImageFromArray(sitk.GetArrayFromImage(ct)[::-1, :, ::-1])
    upside_down.CopyInformation(ct)
    with pytest.raises(InputError, match="upside down"):
        segment(upside_down)


REAL_SCANS = ["cip_ct64", "cip_testinput", "interobs_05", "slicer_ctchest4", "uiip_001", "uiip_002"]


def real_voxels(data, name):
    """Return the voxels of a real CT along (superior, posterior, left), and a function that makes an image of such."""
    ct = sitk.DICOMOrient(sitk.ReadImage(data / "chest_ct" / f"{name}.nrrd"), "LPS")

    def as_image(voxels):
        image = sitk.GetImageFromArray(voxels)
        image.SetSpacing(ct.GetSpacing())
        return image

    return sitk.GetArrayFromImage(ct), as_image


@pytest.mark.parametrize("name", REAL_SCANS)
def test_real_scans_that_are_turned_against_their_header_are_refused(data, name):
    hu, as_image = real_voxels(data, name)
    with pytest.raises(InputError, match="upside down"):
        segment(as_image(hu[::-1, :, ::-1]))
    for quarter_turns in (1, -1):
        with pytest.raises(InputError, match="on one side"):
            segment(as_image(np.rot90(hu, quarter_turns, (1, 2))))


@pytest.mark.parametrize("name", REAL_SCANS)
@pytest.mark.parametrize("degrees", [30, -30])
def test_a_real_patient_who_is_rolled_a_little_keeps_both_lungs(data, name, degrees):
    hu, as_image = real_voxels(data, name)
    expected = ndimage.rotate(segment_to_array(as_image(hu)), degrees, (1, 2), order=0)
    labels = segment_to_array(as_image(ndimage.rotate(hu, degrees, (1, 2), order=1, cval=-1024)))
    assert dice(labels == RIGHT, expected == RIGHT) > 0.9
    assert dice(labels == LEFT, expected == LEFT) > 0.9


def test_a_real_right_lung_keeps_its_side_in_a_scan_that_leaves_out_the_spine(data):
    hu, as_image = real_voxels(data, "uiip_001")
    assert set(np.unique(segment_to_array(as_image(hu[:, :, :61])))) == {0, RIGHT}
