"""The couch shift, breaths of any depth, the physical prior, cases of landmarks alone, and the parts of an envelope."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from shapemc import InputError
from shapemc.cases.reader import read_case
from shapemc.cli.main import main
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.motion import MotionCase, Prediction, predict
from shapemc.motion.checks import check_field_axes
from shapemc.motion.couch_shift import shift_of_spine
from shapemc.motion.depth import TrainingBreaths, training_share
from shapemc.motion.landmark_lungs import estimate_lungs
from shapemc.motion.phases import Phase, lung_read_settings
from shapemc.motion.quiet_breathing import ChestBox, driven_motion, on_chest_wall

SHIFT = np.array([6.0, -11, 17])  # mm


def shifted(image):
    moved = sitk.Image(image)
    moved.SetOrigin(image.GetOrigin() + SHIFT)
    return moved


def lengths(vectors):
    return np.linalg.norm(vectors, axis=1)


@pytest.fixture(scope="module")
def quiet(patient):
    return predict(None, patient.inhale.labels, tidal_volume=0.4, spacing=12)


def test_a_shift_between_the_scans_is_reported_and_not_learned(training_patients, tmp_path):
    def build(shift, **options):
        cases = []
        for name, phantom in zip("ab", training_patients, strict=False):
            landmarks = (phantom.at_inhale, phantom.at_exhale + (shift if name == "a" else 0))
            cases.append(MotionCase(name, phantom.inhale.labels, landmarks=landmarks))
        return shapemc.motion.build(cases, tmp_path, method="pca", spacing=20, **options)

    plain = build(0)
    moved = build(SHIFT)
    row = next(row for row in moved.quality if row.case == "a")
    assert [row.shift_l_mm, row.shift_p_mm, row.shift_s_mm] == pytest.approx(SHIFT, abs=1.5)
    assert moved.model.mean == pytest.approx(plain.model.mean, abs=0.2)
    assert lengths(build(SHIFT, keep_shift=True).model.mean - plain.model.mean).min() > 5


def test_the_spine_gives_the_shift_of_two_cts(training_patients):
    phantom = training_patients[0]
    lung_points = grid_of(phantom.inhale.ct).points()[sitk.GetArrayFromImage(phantom.inhale.labels) > 0]
    shift = shift_of_spine(phantom.inhale.ct, shifted(phantom.exhale.ct), lung_points, SHIFT + 4)
    assert shift[:2] == pytest.approx(SHIFT[:2], abs=1.5)
    assert shift[2] == pytest.approx(SHIFT[2], abs=8)  # The phantom's diaphragm drags its lower spine along.
    assert shift_of_spine(phantom.inhale.ct, shifted(phantom.inhale.ct), lung_points, SHIFT + 4) == pytest.approx(
        SHIFT, abs=0.3
    )
    assert shift_of_spine(phantom.inhale.ct, phantom.exhale.ct * 0, lung_points, SHIFT) is None


def test_the_prior_is_driven_by_the_diaphragm_slides_along_the_wall_and_is_nearly_still_at_the_apex(quiet):
    lungs = quiet.lungs
    displacements = quiet.field()(lungs.points) - lungs.points
    heights = lungs.points[:, 2]
    base_rise = displacements[heights < heights.min() + 40, 2].mean()
    assert quiet.tidal_volume == pytest.approx(0.4, rel=0.02)
    assert 8 < base_rise < 25

    # The diaphragm does not lift the apex. The ribs move it a little, downward and towards the midline.
    at_apex = displacements[heights > heights.max() - 20]
    assert at_apex[:, 2].max() < 0.01 * base_rise
    assert np.abs(at_apex[:, 1:]).max() < 0.1 * base_rise
    assert lengths(at_apex).mean() < 0.1 * base_rise
    assert lengths(at_apex).max() < 0.15 * base_rise

    # The ribs move the wall inward. The sliding takes away a part of that, and the lungs hardly cross the wall outward.
    wall = on_chest_wall(lungs)

    def outward_fractions(vectors):
        return np.sum(vectors * lungs.point_normals, axis=1)[wall] / lengths(vectors[wall]).mean()

    with_sliding = outward_fractions(displacements)
    without_sliding = outward_fractions(driven_motion(ChestBox.around(lungs), lungs.points))
    assert np.abs(with_sliding).mean() < min(0.25, 0.75 * np.abs(without_sliding).mean())
    assert np.maximum(with_sliding, 0).mean() < 0.05


def test_the_motion_and_its_uncertainty_go_to_zero_with_the_breath(motion_build, patient):
    sizes = []
    for litres in (0.3, 0.03):
        prediction = predict(motion_build.model, patient.inhale.labels, tidal_volume=litres, spacing=16)
        motion = lengths(prediction.field()(patient.at_inhale) - patient.at_inhale).mean()
        sizes.append([motion, np.sqrt(np.trace(prediction.covariances(patient.at_inhale).mean(axis=0)))])
    assert np.divide(sizes[1], sizes[0]) == pytest.approx(0.1, abs=0.03)


def test_training_breaths_take_over_as_far_as_they_have_the_depth_that_is_asked_for():
    def share(depths, depth):
        return training_share(TrainingBreaths(np.array(depths), np.zeros((len(depths), 1)), np.ones(1), 1), depth)

    deep = [0.3, 0.35, 0.4]
    assert share(deep, 0.08) == 0
    assert 0 < share(deep, 0.22) < share(deep, 0.35)
    assert share([0.1], 0.1) < share([0.1] * 10, 0.1) == 1


def test_a_model_of_version_0_2_0_loses_its_shift_when_it_predicts(motion_build, patient):
    settings = {key: value for key, value in motion_build.model.settings.items() if key != "depths"}
    old_model = replace(motion_build.model, mean=motion_build.model.mean - SHIFT, settings=settings)
    prediction = predict(old_model, patient.inhale.labels, tidal_volume=patient.tidal_litres, spacing=16)
    assert prediction.training_share > 0.5
    assert patient.error(prediction.field()) < 0.3 * patient.mean_motion


def test_a_prediction_of_a_scene_of_version_0_2_0_is_restored(quiet):
    arrays = {key: value for key, value in quiet.to_arrays().items() if key not in ("training_share", "shift")}
    assert np.array_equal(Prediction.from_arrays(arrays).field().vectors, quiet.field().vectors)


def test_tracked_points_from_shifted_scans_show_their_shift(motion_build, patient):
    landmarks = (patient.at_inhale[:20], patient.at_exhale[:20] + SHIFT)
    prediction = predict(motion_build.model, patient.inhale.labels, landmarks=landmarks, spacing=16)
    assert prediction.shift == pytest.approx(SHIFT, abs=4)
    assert patient.error(lambda points: prediction.field()(points) - SHIFT) < 2


def test_the_diaphragm_is_that_of_the_right_lung_in_either_order_of_the_labels(patient):
    right_first, left_first = (
        predict(None, patient.inhale.labels, labels=labels, diaphragm=10, spacing=20).field()(patient.at_inhale)
        for labels in ([[1], [2]], [[2], [1]])
    )
    assert lengths(right_first - left_first).max() < 0.05


def test_cases_of_landmarks_alone_are_learned_from(training_patients, patient, tmp_path):
    cases = [MotionCase(str(index), landmarks=(p.at_inhale, p.at_exhale)) for index, p in enumerate(training_patients)]
    result = shapemc.motion.build(cases, tmp_path, method="pca", spacing=20)
    for row in result.quality:
        assert row.tidal_litres == pytest.approx(training_patients[int(row.case)].tidal_litres, rel=0.2)
    prediction = predict(result.model, patient.inhale.labels, tidal_volume=patient.tidal_litres, spacing=16)
    assert patient.error(prediction.field()) < 0.3 * patient.mean_motion


@pytest.mark.parametrize(
    ("count", "factors", "cause"),
    [(10, 1, "too few"), (400, [1, 1, -1], "upside down"), (400, [-1, -1, 1], "RAS"), (400, 0.1, "not the size")],
)
def test_landmarks_that_cannot_show_the_lungs_are_refused(count, factors, cause, patient):
    with pytest.raises(InputError, match=cause):
        estimate_lungs(patient.at_inhale[:count] * factors, ())


def test_a_field_whose_components_are_permuted_or_negated_is_refused(patient):
    phase = Phase.from_case(read_case(patient.inhale.labels[::2, ::2, ::2], lung_read_settings(None, None, None)))
    grid = shapemc.Grid.around(phase.samples.points, 12, 12)
    vectors = DisplacementField.from_map(patient.to_inhale.inverse_points, grid).vectors
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        field = DisplacementField(vectors[..., list(order)] * signs, grid)
        is_quarter_turn = order == (1, 0, 2) and signs[0] != signs[1] and signs[2] == 1  # This can pass.
        if order == (0, 1, 2) and len(set(signs)) == 1:  # A reversed field is refused later, as swapped phases.
            check_field_axes(field, phase, 1)
        elif not is_quarter_turn:
            with pytest.raises(InputError, match="axes"):
                check_field_axes(field, phase, 1)


def test_the_command_predicts_without_a_model_and_prints_the_parts_of_the_envelope(
    patient, quiet, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    grid = grid_of(patient.inhale.labels)
    ball = image_from_array(grid, (np.linalg.norm(grid.points() - [-70, 30, 0], axis=-1) < 15).astype(np.uint8))
    sitk.WriteImage(ball, "ball.nrrd")
    sitk.WriteImage(patient.inhale.labels, "lungs.nrrd")
    options = "-o field.nrrd --tidal-volume 0.4 --spacing 12 --tumour ball.nrrd --confidence 0.8"
    assert main(["motion", "predict", "lungs.nrrd", *options.split()]) == 0

    printed = capsys.readouterr().out
    labels = sitk.GetArrayFromImage(sitk.ReadImage("field-envelope.seg.nrrd"))
    _, swept_ml, margin_ml = np.bincount(labels.ravel()) * grid.voxel_volume / 1000
    assert "100% from the physical prior" in printed
    assert f"sweeps {swept_ml:.1f} mL" in printed
    assert f"80% margin adds {margin_ml:.1f} mL" in printed
    assert 0 < margin_ml < quiet.envelope_parts(ball).margin_ml
