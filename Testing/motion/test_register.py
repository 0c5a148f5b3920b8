"""Registering the phases of a phantom whose motion is known."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import shapemc
from shapemc import Cancelled, InputError
from shapemc.cli.main import main
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.motion import register


@pytest.fixture(scope="module")
def breath(patient):
    return register(patient.inhale.ct, patient.exhale.ct)


def test_both_fields_follow_a_known_breath_and_do_not_fold(breath, patient):
    half_voxel = 2  # mm
    assert patient.mean_motion > 10
    assert patient.error(breath.to_exhale) < half_voxel
    assert patient.inverse_error(breath.to_inhale) < half_voxel
    assert breath.to_exhale.min_cell_jacobians().min() > 0
    assert breath.to_inhale.min_cell_jacobians().min() > 0


def test_the_tidal_volume_is_the_difference_of_the_true_masks(breath, patient):
    assert breath.tidal_volume == pytest.approx(patient.tidal_litres, rel=0.1)


def test_the_vessels_reveal_an_inner_motion_that_leaves_the_surfaces_in_place(patient):
    ct = patient.inhale.ct
    labels = patient.inhale.labels
    distance_map = sitk.SignedMaurerDistanceMap(labels > 0, squaredDistance=False, useImageSpacing=True)
    depths = -sitk.GetArrayFromImage(distance_map)

    # The motion is vertical. It is 0 at the surface and grows to 6 mm deep inside the lungs.
    distances = 6 * np.sin(depths.clip(0, 25) / 16) ** 2
    to_inhale = DisplacementField(np.multiply.outer(distances, [0, 0, 1]), grid_of(ct))
    transform = sitk.DisplacementFieldTransform(image_from_array(to_inhale.grid, to_inhale.vectors))
    warped_ct = sitk.Resample(ct, transform, sitk.sitkBSpline)
    denser_ct = sitk.Cast(warped_ct, sitk.sitkFloat32) * 0.85

    to_exhale = register(ct, denser_ct, mask=labels, exhale_mask=labels).to_exhale
    deep_points = grid_of(ct).points()[depths > 15]
    assert np.linalg.norm(to_inhale(deep_points) - deep_points, axis=1).mean() > 4.5
    assert np.linalg.norm(to_inhale(to_exhale(deep_points)) - deep_points, axis=1).mean() < 2


def with_own_noise(ct, voxels):
    noise = np.random.default_rng(0).normal(0, 15, voxels.shape)
    return image_from_array(grid_of(ct), (voxels + noise).astype(np.float32))


def test_the_chest_wall_stays_still_while_the_lungs_slide_along_it(patient):
    ct = patient.inhale.ct
    voxels = sitk.GetArrayFromImage(ct)
    lungs = sitk.GetArrayFromImage(patient.inhale.labels) > 0
    raised_lungs = np.roll(lungs, 2, axis=0)  # by 8 mm
    exhale = with_own_noise(ct, np.where(lungs | raised_lungs, np.roll(voxels, 2, axis=0), voxels))

    field = register(ct, exhale).to_exhale
    points = grid_of(ct).points()
    distances = ndimage.distance_transform_edt(~lungs, ct.GetSpacing())
    bones = points[(voxels > 300) & (distances > 14) & (distances < 25)]
    assert np.median(field(points[lungs]) - points[lungs], axis=0) == pytest.approx([0, 0, 8], abs=1)
    assert np.median(np.linalg.norm(field(bones) - bones, axis=1)) < 2


def test_a_slab_of_slices_that_was_scanned_at_another_moment_is_followed(patient):
    ct = patient.inhale.ct
    voxels = sitk.GetArrayFromImage(ct)
    lungs = sitk.GetArrayFromImage(patient.inhale.labels) > 0
    middle = int(np.argwhere(lungs)[:, 0].mean())
    slab = slice(middle - 1, middle + 2)  # 12 mm thick
    voxels[slab] = np.roll(voxels[slab], 1, axis=1)  # 4 mm towards the back

    field = register(ct, with_own_noise(ct, voxels)).to_exhale
    for k, true_shift in ((middle, 4), (middle + 3, 0), (middle - 3, 0)):
        points = grid_of(ct).points()[k][lungs[k]]
        assert np.mean(field(points) - points, axis=0)[1] == pytest.approx(true_shift, abs=0.5)


def test_swapped_phases_are_refused(patient):
    with pytest.raises(InputError, match="swapped"):
        register(patient.exhale.labels, patient.inhale.labels)


def test_two_cts_with_different_vessels_are_refused(patient):
    # Inside the lungs, the voxels are put in reverse order. So the surfaces fit, as those of two patients can.
    voxels = sitk.GetArrayFromImage(patient.exhale.ct)
    inside = ndimage.binary_erosion(sitk.GetArrayViewFromImage(patient.exhale.labels) > 0)
    voxels[inside] = voxels[inside][::-1]
    with pytest.raises(InputError, match="one patient's"):
        register(patient.inhale.ct, image_from_array(grid_of(patient.exhale.ct), voxels))


def test_landmarks_that_contradict_the_lungs_are_refused(patient):
    # Three copies of each landmark outweigh the surfaces.
    at_inhale = np.tile(patient.at_inhale, (3, 1))
    distorted = np.tile(patient.at_exhale, (3, 1)) * [1, 0.6, 1] + [0, 0, 10]
    with pytest.raises(InputError, match="one patient's"):
        register(patient.inhale.labels, patient.exhale.labels, landmarks=(at_inhale, distorted))


def test_the_progress_callback_can_cancel(patient):
    def cancel(stage, done, total):
        if done == 1:
            raise Cancelled

    with pytest.raises(Cancelled):
        register(patient.inhale.labels, patient.exhale.labels, progress=cancel)


def test_a_4d_scan_gives_a_field_from_its_fullest_phase_to_each_phase(patient, tmp_path, capsys):
    paths = [str(tmp_path / f"{name}.nrrd") for name in "abc"]
    for path, phase in zip(paths, (patient.exhale, patient.inhale, patient.exhale), strict=True):
        sitk.WriteImage(phase.labels, path)
    assert main(["motion", "register", *paths, "-o", str(tmp_path / "field.nii.gz")]) == 0
    assert "fullest in b." in capsys.readouterr().out

    at_first_phase = shapemc.propagate(patient.at_inhale, tmp_path / "field-a.nii.gz")
    at_second_phase = shapemc.propagate(patient.at_inhale, tmp_path / "field-b.nii.gz")
    assert np.linalg.norm(at_first_phase - patient.at_exhale, axis=1).mean() < 3
    assert np.array_equal(at_second_phase, patient.at_inhale)


def test_an_input_is_never_overwritten(patient, tmp_path, capsys):
    path = str(tmp_path / "in.nrrd")
    sitk.WriteImage(patient.inhale.labels, path)
    assert main(["motion", "register", path, path, "-o", path]) == 2
    assert "never overwritten" in capsys.readouterr().err
