"""Motion on real scans, scored at landmarks that the registration and the model are not given.

The data are the POPI 4D CT (Vandemeulebroucke, Sarrut and Clarysse 2007), the lung pair of elastix's tests, and the
COPDgene pairs of DIR-Lab (Castillo et al. 2013) with automatic keypoints (Heinrich et al. 2015).
"""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.interpolate import RBFInterpolator
from scipy.stats import chi2

from shapemc import Grid, InputError, motion, segment_lungs
from shapemc.cases.reader import read_case
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of
from shapemc.io.points import read_point_pairs
from shapemc.io.transforms import read_transform
from shapemc.motion.checks import check_field_axes
from shapemc.motion.couch_shift import shift_of_lungs
from shapemc.motion.phases import Phase, lung_read_settings

COPD_TRAINING_CASES = ("case_01", "case_02", "case_03", "case_04")
COPD_NEW_CASE = "case_05"


def mean_distance(points, other_points):
    return np.linalg.norm(points - other_points, axis=1).mean()


def read_popi_phase(data, phase):
    """Return one phase with its true spacing. The headers say 5.0 mm in plane, but the landmarks fit only 5.04 mm."""
    image = sitk.ReadImage(data / "popi_4dct" / f"phase_{phase}.nrrd")
    image.SetSpacing((5.04, 5.04, image.GetSpacing()[2]))
    return image


def read_popi_landmarks(data, phase):
    table = np.genfromtxt(data / "popi_landmarks" / "landmarks_all_phases.csv", delimiter=",", names=True)
    return np.column_stack([table[f"phase{phase}_{axis}"] for axis in "lps"])


def copd_case(data, name):
    folder = data / "copd_lung_pairs"
    return motion.MotionCase(
        name,
        inhale=folder / "masks" / f"{name}_insp.nrrd",
        exhale=folder / "masks" / f"{name}_exp.nrrd",
        landmarks=folder / "keypoints" / f"{name}.csv",
    )


def read_copd_expert_landmarks(data, name):
    return read_point_pairs(data / "copd_lung_pairs" / "expert300" / f"{name}.csv")


@pytest.fixture(scope="module")
def copd_build(data, tmp_path_factory):
    cases = [copd_case(data, name) for name in COPD_TRAINING_CASES]
    return motion.build(cases, tmp_path_factory.mktemp("copd"), spacing=12)


def test_a_ct_pair_is_registered_to_within_half_a_voxel_in_both_directions(data):
    folder = data / "popi_landmarks"
    breath = motion.register(folder / "inhale.nrrd", folder / "exhale.nrrd")
    at_inhale, at_exhale = read_point_pairs(folder / "landmarks.csv")
    assert mean_distance(at_inhale, at_exhale) > 6
    assert mean_distance(breath.to_exhale(at_inhale), at_exhale) < 1.45  # The voxels are 5 mm.
    assert mean_distance(breath.to_inhale(at_exhale), at_inhale) < 2
    assert breath.to_exhale.min_cell_jacobians().min() > 0


def test_the_phases_of_a_4d_ct_are_registered_from_the_fullest_one(data):
    phases = ("40", "10", "60")
    inhale, breaths = motion.register_phases([read_popi_phase(data, phase) for phase in phases])
    assert phases[inhale] == "10"
    at_inhale = read_popi_landmarks(data, "10")
    for index in (0, 2):
        at_phase = read_popi_landmarks(data, phases[index])
        error = mean_distance(breaths[index].to_exhale(at_inhale), at_phase)
        assert error < 0.5 * mean_distance(at_inhale, at_phase)
    assert breaths[1].tidal_volume < breaths[0].tidal_volume < breaths[2].tidal_volume


def test_one_lung_is_registered_between_two_visits_with_supplied_masks(data):
    folder = data / "elastix_lung_pair"
    breath = motion.register(
        folder / "followup.nrrd",
        folder / "baseline.nrrd",
        mask=folder / "followup_mask.nrrd",
        exhale_mask=folder / "baseline_mask.nrrd",
        labels=1,
    )
    at_followup, at_baseline = read_point_pairs(folder / "landmarks.csv")
    assert mean_distance(at_followup, at_baseline) > 30
    assert mean_distance(breath.to_exhale(at_followup), at_baseline) < 1.5  # The best translation leaves 4.2 mm.


def test_the_fields_of_a_build_follow_the_expert_landmarks(copd_build, data):
    assert [row.status for row in copd_build.quality] == ["ok"] * len(COPD_TRAINING_CASES)
    for name in COPD_TRAINING_CASES:
        field = read_transform(copd_build.folder / "fields" / f"{name}.nrrd")
        at_inhale, at_exhale = read_copd_expert_landmarks(data, name)
        assert mean_distance(at_inhale, at_exhale) > 8
        assert mean_distance(field(at_inhale), at_exhale) < 2.6


@pytest.mark.parametrize(("tracked_count", "max_relative_error"), [(0, 0.6), (20, 0.25)])
def test_a_new_patient_is_predicted_within_the_stated_uncertainty(tracked_count, max_relative_error, copd_build, data):
    case = copd_case(data, COPD_NEW_CASE)
    tracked = None
    if tracked_count:
        keypoints_at_inhale, keypoints_at_exhale = read_point_pairs(case.landmarks)
        chosen = np.random.default_rng(0).choice(len(keypoints_at_inhale), tracked_count, replace=False)
        tracked = (keypoints_at_inhale[chosen], keypoints_at_exhale[chosen])
    prediction = motion.predict(copd_build.model, case.inhale, landmarks=tracked)

    at_inhale, at_exhale = read_copd_expert_landmarks(data, COPD_NEW_CASE)
    if tracked is None:  # Nothing shows the shift between this patient's two scans, so it is not predicted.
        field = motion.register(case.inhale, case.exhale, landmarks=case.landmarks).to_exhale
        lungs = prediction.lungs
        at_exhale = at_exhale - shift_of_lungs(lungs.points, lungs.point_normals, field(lungs.points) - lungs.points)
    predicted = prediction.field()(at_inhale)
    assert mean_distance(predicted, at_exhale) < max_relative_error * mean_distance(at_inhale, at_exhale)

    errors = (predicted - at_exhale)[..., None]
    squared_distances = errors.mT @ np.linalg.solve(prediction.covariances(at_inhale), errors)
    assert np.mean(squared_distances < chi2.ppf(0.95, 3)) > 0.9


def test_a_quiet_breath_is_predicted_although_the_model_knows_only_deep_and_shifted_ones(copd_build, data):
    folder = data / "popi_landmarks"
    outside_lungs = [5, 6, 19, 35]
    at_inhale, at_exhale = np.delete(read_point_pairs(folder / "landmarks.csv"), outside_lungs, axis=1)
    prediction = motion.predict(copd_build.model, folder / "inhale.nrrd", tidal_volume=0.39)
    assert min(row.shift_mm for row in copd_build.quality) > 5
    assert prediction.training_share < 0.1
    assert mean_distance(prediction.field()(at_inhale), at_exhale) < 0.55 * mean_distance(at_inhale, at_exhale)


def test_the_twist_of_a_real_lung_is_not_taken_for_wrong_axes_but_swapped_components_are(data):
    case = copd_case(data, "case_07")
    mask = sitk.ReadImage(case.exhale)[::2, ::2, ::2]
    phase = Phase.from_case(read_case(mask, lung_read_settings("left-lung", None, None)))
    at_inhale, at_exhale = (points[::5] for points in read_point_pairs(case.landmarks))
    grid = Grid.around(phase.samples.points, 16, 16)
    interpolator = RBFInterpolator(at_exhale, at_inhale - at_exhale, kernel="linear", smoothing=1)
    vectors = interpolator(grid.points().reshape(-1, 3)).reshape(*grid.shape, 3)
    check_field_axes(DisplacementField(vectors, grid), phase, -1)
    with pytest.raises(InputError, match="axes"):
        check_field_axes(DisplacementField(vectors[..., [1, 0, 2]], grid), phase, -1)


def test_the_cts_of_two_patients_are_refused_although_their_surfaces_can_be_registered(data):
    inhale = sitk.ReadImage(data / "popi_landmarks" / "inhale.nrrd")
    other = sitk.ReadImage(data / "chest_ct" / "radiogenomics_R01-001.nrrd")
    centres = []
    for scan in (inhale, other):
        lungs = segment_lungs(scan)
        centres.append(grid_of(lungs).points()[sitk.GetArrayViewFromImage(lungs) > 0].mean(axis=0))
    other.SetOrigin(other.GetOrigin() + centres[0] - centres[1])
    with pytest.raises(InputError, match="vessels"):
        motion.register(inhale, other)
