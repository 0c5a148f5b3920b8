"""The fault detector and the repair, on a phantom lung whose faults are balls of known position and radius."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from beans import distances_to
from dents import voxels
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.fitting.candidate_regions import BallUnion
from shapemc.fitting.fault_calibration import FALSE_ALARM_RATE, SHAPE_REFERENCE, calibrate
from shapemc.fitting.fault_detection import FAULT_SCORE, detect_faults
from shapemc.fitting.fault_repair import Repair
from shapemc.imaging.images import grid_of, image_from_array


@pytest.fixture(scope="module")
def wall_point(true_surface):
    """The most lateral point of the lung at 60% of its height, in mm."""
    points = true_surface.points
    height = points[:, 2].min() + 0.6 * np.ptp(points[:, 2])
    at_height = points[np.abs(points[:, 2] - height) < 2]
    return at_height[at_height[:, 0].argmin()]


def with_ball(image, centre, radius, label):
    """Return the image in which the right lung and the background have this label within a ball, given in mm."""
    grid = grid_of(image)
    labels = voxels(image)
    in_ball = np.linalg.norm(grid.points() - centre, axis=-1) < radius
    labels[in_ball & (labels != 2)] = label
    return image_from_array(grid, labels)


def detect(model, image, sensitivity=1):
    surfaces = read_case(image, ReadSettings.for_model(model)).surfaces
    (detection,), _ = detect_faults(model, surfaces, sensitivity=sensitivity)
    return detection


def test_distances_to_a_union_of_balls_match_the_direct_formula():
    rng = np.random.default_rng(0)
    balls = BallUnion(centres=rng.normal(500, 10, (30, 3)), radii=rng.uniform(1, 8, 30))
    points = rng.normal(500, 25, (3000, 3))
    expected = (cdist(points, balls.centres) - balls.radii).min(axis=1)
    distances = balls.signed_distances(points, max_distance=5)
    assert distances[expected < 5] == pytest.approx(expected[expected < 5], abs=0.01)
    assert distances[expected >= 5].min() > 4.99


@pytest.mark.parametrize(("label", "is_leak"), [(0, False), (1, True)])
def test_a_ball_on_the_wall_is_found_with_its_kind_position_and_size(
    model, healthy, true_surface, wall_point, label, is_leak
):
    radius = 21
    detection = detect(model, with_ball(healthy, wall_point, radius, label))

    ((fault, verdict, corrected_surface),) = detection.faults
    assert fault.is_leak == is_leak
    assert verdict.score > FAULT_SCORE
    assert np.linalg.norm(fault.volume.centroid - wall_point) < radius
    assert fault.depth == pytest.approx(radius, rel=0.25)
    assert fault.thickness == pytest.approx(radius, rel=0.25)

    # The corrected surface bridges the fault, close to where the true surface was.
    corrected_points = corrected_surface.points
    over_fault = corrected_points[np.linalg.norm(corrected_points - wall_point, axis=1) < radius]
    assert np.abs(distances_to(true_surface, over_fault)).mean() < 1.5

    # Distant parts of the surface are not in the fault, and only the fault has a suspicion above the threshold.
    samples = true_surface.points
    in_fault = detection.contains(samples)
    assert np.linalg.norm(samples[in_fault] - wall_point, axis=1).max() < 2.5 * radius
    assert ((detection.suspicion(samples) > FAULT_SCORE) == in_fault).all()


def test_a_small_dent_is_ignored_and_the_score_grows_with_the_size(model, healthy, wall_point):
    small, medium, large = (detect(model, with_ball(healthy, wall_point, radius, 0)) for radius in (4, 15, 27))
    assert small.faults == []
    assert FAULT_SCORE < medium.faults[0].verdict.score < large.faults[0].verdict.score


def test_the_cut_at_the_scans_border_is_not_a_fault(model, healthy):
    cropped = healthy[:, :, 45:]
    assert read_case(cropped, ReadSettings.for_model(model)).surfaces[0].border_fraction > 0.1
    assert detect(model, cropped).faults == []


def test_the_sensitivity_multiplies_the_score_and_turns_a_fault_into_a_suggestion(model, healthy, wall_point):
    dented = with_ball(healthy, wall_point, 21, 0)
    score = detect(model, dented).faults[0].verdict.score
    cautious = detect(model, dented, sensitivity=0.8 / score)
    assert cautious.faults == []
    assert [region.verdict.score for region in cautious.regions] == [pytest.approx(0.8)]
    assert detect(model, dented, sensitivity=0.3 / score).regions == []


def test_the_repair_changes_only_unlabelled_voxels_inside_the_fault(model, healthy, wall_point):
    dented = with_ball(healthy, wall_point, 24, 0)
    case = read_case(dented, ReadSettings.for_model(model))
    (detection,), _ = detect_faults(model, case.surfaces)
    # Another structure, with the label 7, lies inside the dent.
    before = voxels(with_ball(dented, wall_point + np.array([12, 0, 0]), 6, 7))
    image = image_from_array(grid_of(dented), before)

    repair = Repair.of_image(image, case.masks, [case.surfaces[0].mesh], [detection], [None])

    after = voxels(repair.apply(repair.faults).labels)
    changed = after != before
    assert changed.sum() == len(repair.changes[0].voxels) > 500
    assert (before[changed] == 0).all()
    assert (after[changed] == 1).all()
    assert detection.contains(grid_of(image).points()[changed]).all()
    assert (voxels(image) == before).all(), "The input was changed."


def test_the_threshold_is_exceeded_by_the_stated_share_of_new_healthy_cases():
    rng = np.random.default_rng(0)
    cohorts = SHAPE_REFERENCE.median * np.exp(rng.normal(0, SHAPE_REFERENCE.log_deviation, (200, 210)))
    false_alarms = [np.mean(cohort[10:] > calibrate(cohort[:10]).threshold) for cohort in cohorts]
    assert FALSE_ALARM_RATE / 5 < np.mean(false_alarms) < FALSE_ALARM_RATE
    assert SHAPE_REFERENCE.confidence(SHAPE_REFERENCE.threshold) == pytest.approx(1 - FALSE_ALARM_RATE)


def test_rougher_training_cases_raise_the_threshold_and_one_faulty_case_hardly_does():
    usual = SHAPE_REFERENCE.median * np.exp(SHAPE_REFERENCE.log_deviation * np.linspace(-1.5, 1.5, 10))
    threshold = calibrate(usual).threshold
    assert calibrate(1.4 * usual).threshold > 1.15 * threshold
    assert calibrate([*usual[:-1], 100]).threshold < 1.1 * threshold
    assert calibrate(1.4 * usual).is_reliable
    assert not calibrate(2 * usual).is_reliable
    assert calibrate(0.1 * usual) == SHAPE_REFERENCE, "Smooth training cases lowered the threshold."


def test_a_lobe_is_reliable_only_if_its_own_cases_show_it():
    assert not calibrate([], is_lobe=True).is_reliable
    assert not calibrate([6, 7, 8], is_lobe=True).is_reliable
    assert calibrate([2, 3, 3], is_lobe=True).is_reliable
    assert calibrate([6, 7, 8]).is_reliable


def test_a_few_rough_cases_raise_the_threshold_of_an_organ_and_leave_it_reliable():
    calibration = calibrate([4, 4, 5, 6, 8, 9])
    assert calibration.is_reliable
    assert calibration.threshold > 1.2 * SHAPE_REFERENCE.threshold


@pytest.mark.filterwarnings("error")
def test_a_statistic_of_zero_has_no_confidence_and_gives_no_warning():
    assert SHAPE_REFERENCE.confidence(0.0) == 0
    assert calibrate([0, 0, 0]) == SHAPE_REFERENCE


def test_a_suggestion_takes_no_voxels_from_a_fault_of_another_structure(model, healthy, wall_point):
    dented = with_ball(healthy, wall_point, 24, 0)
    case = read_case(dented, ReadSettings.for_model(model))
    fault = detect(model, dented)
    alone = Repair.of_image(dented, case.masks, [case.surfaces[0].mesh], [fault], [None])

    # The lung is given twice, so that both structures claim the same voxels. The first only suggests them.
    detections = [fault.with_faults([]), fault]
    both = Repair.of_image(dented, [case.masks[0]] * 2, [case.surfaces[0].mesh] * 2, detections, [None, None])

    assert [(change.structure, change.volume) for change in both.faults] == [(1, alone.faults[0].volume)]
