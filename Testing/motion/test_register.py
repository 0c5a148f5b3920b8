import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from shapemc import Cancelled, InputError
from shapemc.cli.main import main
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of, image_from_array


@pytest.fixture(scope="module")
def breath(patient):
    return shapemc.motion.register(patient.inhale.ct, patient.exhale.ct)


def test_the_field_follows_a_known_breath_both_ways_without_folds(breath, patient):
    assert patient.error(np.copy) > 10
    assert patient.error(breath.to_exhale) < 2  # half a voxel
    assert np.linalg.norm(breath.to_inhale(patient.at_exhale) - patient.at_inhale, axis=1).mean() < 2
    assert min(breath.to_exhale.least_jacobians().min(), breath.to_inhale.least_jacobians().min()) > 0


def test_the_tidal_volume_is_that_between_the_true_masks(breath, patient):
    inhale, exhale = (np.count_nonzero(sitk.GetArrayFromImage(p.labels)) for p in (patient.inhale, patient.exhale))
    assert breath.tidal_volume == pytest.approx((inhale - exhale) * 4**3 / 1e6, rel=0.1)


def test_vessels_show_a_twist_that_the_surfaces_hide(patient):
    ct, labels = patient.inhale.ct, patient.inhale.labels
    depth = -sitk.GetArrayFromImage(sitk.SignedMaurerDistanceMap(labels > 0, False, False, True))
    back = DisplacementField(np.multiply.outer(6 * np.sin(depth.clip(0, 25) / 16) ** 2, [0, 0, 1]), grid_of(ct))
    moved = sitk.Resample(
        ct, sitk.DisplacementFieldTransform(image_from_array(back.grid, back.vectors)), sitk.sitkBSpline
    )
    denser = sitk.Cast(moved, sitk.sitkFloat32) * 0.85
    points = grid_of(ct).points()[depth > 15]
    field = shapemc.motion.register(ct, denser, mask=labels, exhale_mask=labels).to_exhale
    assert np.linalg.norm(back(points) - points, axis=1).mean() > 4.5
    assert np.linalg.norm(back(field(points)) - points, axis=1).mean() < 2


def test_swapped_phases_are_refused(patient):
    with pytest.raises(InputError, match="swapped"):
        shapemc.motion.register(patient.exhale.labels, patient.inhale.labels)


def test_landmarks_that_contradict_the_lungs_are_refused(patient):
    start = np.tile(patient.at_inhale, (3, 1))
    pairs = start, np.tile(patient.at_exhale, (3, 1)) * [1, 0.6, 1] + [0, 0, 10]
    with pytest.raises(InputError, match="one patient's"):
        shapemc.motion.register(patient.inhale.labels, patient.exhale.labels, landmarks=pairs)


def test_progress_can_cancel(patient):
    def cancel(stage, done, total):
        if done == 1:
            raise Cancelled

    with pytest.raises(Cancelled):
        shapemc.motion.register(patient.inhale.labels, patient.exhale.labels, progress=cancel)


def test_a_4d_scan_gives_a_field_from_its_fullest_phase_to_each(patient, tmp_path, capsys):
    paths = [str(tmp_path / f"{name}.nrrd") for name in "abc"]
    for path, phase in zip(paths, (patient.exhale, patient.inhale, patient.exhale), strict=True):
        sitk.WriteImage(phase.labels, path)
    assert main(["motion", "register", *paths, "-o", str(tmp_path / "field.nii.gz")]) == 0
    assert f"fullest in {paths[1]}" in capsys.readouterr().out
    first, still = (shapemc.propagate(patient.at_inhale, tmp_path / f"field-{n}.nii.gz") for n in (1, 2))
    assert np.linalg.norm(first - patient.at_exhale, axis=1).mean() < 3
    assert np.array_equal(still, patient.at_inhale)


def test_an_input_is_never_overwritten(patient, tmp_path, capsys):
    sitk.WriteImage(patient.inhale.labels, path := str(tmp_path / "in.nrrd"))
    assert main(["motion", "register", path, path, "-o", path]) == 2
    assert "never overwritten" in capsys.readouterr().err
