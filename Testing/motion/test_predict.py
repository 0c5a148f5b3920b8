"""Predicting the motion of a phantom that the model has not seen."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import shapemc
from shapemc import InputError
from shapemc.cli.main import main
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.tables import read_table
from shapemc.motion import Prediction, predict

DOME = np.array([[-55.0, -25, -52]])  # the top of the new patient's right diaphragm, in LPS mm


@pytest.fixture(scope="module")
def prior(motion_build, patient):
    """The prediction from the inhale CT alone."""
    return predict(motion_build.folder / "model.shapemc", patient.inhale.ct)


@pytest.fixture(scope="module")
def tumour_centre(patient):
    """A point in the lower part of the right lung."""
    in_right_lung = patient.at_inhale[:, 0] < 0
    return patient.at_inhale[in_right_lung].mean(axis=0) + np.array([0, 20, -30])


@pytest.fixture(scope="module")
def tumour(patient, tumour_centre):
    """The label map of a ball with a radius of 12 mm."""
    grid = grid_of(patient.inhale.ct)
    inside = np.linalg.norm(grid.points() - tumour_centre, axis=-1) < 12
    return image_from_array(grid, inside.astype(np.uint8))


def mean_uncertainty(prediction):
    return sitk.GetArrayFromImage(prediction.uncertainty()).mean()


def labels_at(label_map, points):
    indices = grid_of(label_map).indices(points).T[::-1]
    return ndimage.map_coordinates(sitk.GetArrayFromImage(label_map), indices, order=0)


def test_without_measurements_the_mean_breath_is_predicted(prior, motion_build, patient):
    assert patient.error(prior.field()) < 0.5 * patient.mean_motion
    mean_tidal_litres = np.mean([row.tidal_litres for row in motion_build.quality])
    assert prior.tidal_volume == pytest.approx(mean_tidal_litres, rel=0.25)


@pytest.mark.parametrize("measurement", ["tidal_volume", "diaphragm", "landmarks"])
def test_each_measurement_lowers_the_error_and_the_uncertainty(measurement, prior, motion_build, patient):
    true_values = {
        "tidal_volume": patient.tidal_litres,
        "diaphragm": patient.to_inhale.inverse_points(DOME)[0, 2] - DOME[0, 2],
        "landmarks": (patient.at_inhale[:10], patient.at_exhale[:10]),
    }
    posterior = predict(motion_build.model, patient.inhale.labels, **{measurement: true_values[measurement]})
    assert patient.error(posterior.field()) < 0.7 * patient.error(prior.field())
    assert mean_uncertainty(posterior) < mean_uncertainty(prior)
    tolerance = 0.02 if measurement == "tidal_volume" else 0.15
    assert posterior.tidal_volume == pytest.approx(patient.tidal_litres, rel=tolerance)


def test_landmarks_that_no_mode_explains_widen_the_uncertainty(motion_build, patient):
    at_inhale = patient.at_inhale[:20]
    at_exhale = patient.at_exhale[:20]
    noise = np.random.default_rng(0).normal(0, 6, at_exhale.shape)
    exact = predict(motion_build.model, patient.inhale.labels, landmarks=(at_inhale, at_exhale))
    noisy = predict(motion_build.model, patient.inhale.labels, landmarks=(at_inhale, at_exhale + noise))
    assert np.trace(noisy.covariances(DOME)[0]) > 4 * np.trace(exact.covariances(DOME)[0])


def test_an_exhale_scan_gets_the_field_to_inhale(motion_build, patient):
    prediction = predict(motion_build.model, patient.exhale.labels, phase="exhale", tidal_volume=patient.tidal_litres)
    assert patient.inverse_error(prediction.field()) < 3
    assert prediction.tidal_volume == pytest.approx(patient.tidal_litres, rel=0.02)


def test_the_resampling_field_is_the_inverse_of_the_field(prior, patient):
    moved = prior.field([1.5, -1], 0.6)(patient.at_inhale)
    assert np.abs(moved - patient.at_inhale).max() > 5
    assert prior.resampling_field([1.5, -1], 0.6)(moved) == pytest.approx(patient.at_inhale, abs=0.3)


def test_no_field_folds_even_for_extreme_coefficients(prior):
    extreme = 60 * np.random.default_rng(0).standard_normal(prior.rank)
    for field in (*prior.sample(3), prior.field(extreme), prior.resampling_field(extreme)):
        assert field.min_cell_jacobians().min() > 0


def test_the_variance_of_samples_matches_the_covariances(prior, patient):
    points = patient.at_inhale[:20]
    samples = [field(points) for field in prior.sample(200)]
    total_variances = np.var(samples, axis=0).sum(axis=1) + 3 * prior.modes.noise
    assert total_variances == pytest.approx(np.trace(prior.covariances(points), axis1=1, axis2=2), rel=0.3)


def test_the_jacobian_agrees_with_the_tidal_volume(prior, patient):
    jacobian = sitk.GetArrayFromImage(sitk.Resample(prior.jacobian(), patient.inhale.labels))
    in_lungs = sitk.GetArrayFromImage(patient.inhale.labels) > 0
    exhaled_fraction = 1 - jacobian[in_lungs].mean()
    assert exhaled_fraction * patient.inhale_litres == pytest.approx(prior.tidal_volume, rel=0.05)


def test_truncating_keeps_the_most_probable_motion_and_the_strongest_modes(prior):
    truncated = prior.truncate(3)
    assert truncated.rank == 3
    assert np.array_equal(truncated.field().vectors, prior.field().vectors)
    assert (np.diff(truncated.variances) < 0).all()
    assert np.sort(prior.variances)[-3:].sum() <= truncated.variances.sum() < prior.variances.sum()


def test_a_prediction_is_restored_from_its_saved_arrays(prior, tmp_path):
    np.savez(tmp_path / "prediction.npz", **prior.to_arrays())
    with np.load(tmp_path / "prediction.npz") as arrays:
        restored = Prediction.from_arrays(arrays)
    assert repr(restored) == repr(prior)
    assert np.array_equal(restored.field([1, -2])(DOME), prior.field([1, -2])(DOME))
    assert np.array_equal(restored.covariances(DOME), prior.covariances(DOME))


def test_the_envelope_holds_the_path_and_its_margin_holds_random_breaths(prior, tumour, tumour_centre):
    envelope = prior.envelope(tumour)
    assert "population prediction" in envelope.GetMetaData("Segment0_Name")
    path = prior.trajectories([tumour_centre])[:, 0]
    assert (labels_at(envelope, path) == 1).all()

    tumour_points = grid_of(tumour).points()[sitk.GetArrayFromImage(tumour) > 0]
    end_points = np.vstack([field(tumour_points) for field in prior.sample(300)])
    labels = labels_at(envelope, end_points)
    assert np.mean(labels == 1) < 0.95
    assert np.mean(labels > 0) > 0.98

    voxels_at_95 = np.count_nonzero(sitk.GetArrayFromImage(envelope))
    voxels_at_50 = np.count_nonzero(sitk.GetArrayFromImage(prior.envelope(tumour, confidence=0.5)))
    assert len(tumour_points) < voxels_at_50 < voxels_at_95


def test_the_command_writes_results_that_say_they_are_predictions(
    motion_build, patient, tumour, tumour_centre, prior, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sitk.WriteImage(patient.inhale.ct, "ct.nrrd")
    sitk.WriteImage(tumour, "tumour.nrrd")
    np.savetxt("points.csv", tumour_centre[None], delimiter=",", header="l,p,s", comments="")
    command = ["motion", "predict", str(motion_build.folder), "ct.nrrd", "-o", "field.nrrd"]
    assert main([*command, "--maps", "--tumour", "tumour.nrrd", "--points", "points.csv"]) == 0

    expected = prior.field()(tumour_centre[None])[0]
    itk_transform = sitk.DisplacementFieldTransform(sitk.ReadImage("field.nrrd", sitk.sitkVectorFloat64))
    assert itk_transform.TransformPoint(tumour_centre.tolist()) == pytest.approx(expected, abs=0.01)
    last_row = read_table("field-trajectories.csv", "point")[-1]
    assert [float(last_row[axis]) for axis in "lps"] == pytest.approx(expected, abs=0.01)
    for name in ("field.nrrd", "field-uncertainty.nrrd", "field-jacobian.nrrd", "field-envelope.seg.nrrd"):
        assert b"population prediction" in (tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"tidal_volume": 500}, "litres"), ({"diaphragm": -3}, "above 0"), ({"phase": "mid"}, "phase must be")],
)
def test_impossible_measurements_are_refused(options, cause, motion_build, patient):
    with pytest.raises(InputError, match=cause):
        predict(motion_build.model, patient.inhale.labels, **options)


@pytest.mark.parametrize("count", [2, 400])
def test_swapped_landmarks_are_refused(count, motion_build, patient):
    swapped = (patient.at_exhale[:count], patient.at_inhale[:count])
    with pytest.raises(InputError, match="swapped"):
        predict(motion_build.model, patient.inhale.labels, landmarks=swapped)


@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize("distance", [10, 25])
def test_one_point_that_moves_against_the_breath_is_followed_with_a_warning(
    has_model, distance, motion_build, patient, tumour_centre
):
    lower = tumour_centre[None]
    higher = lower + np.array([0, 0, distance])
    model = motion_build.model if has_model else None
    with pytest.warns(UserWarning, match="may be swapped.*patient was shifted"):
        prediction = predict(model, patient.inhale.labels, landmarks=(higher, lower), spacing=16)
    assert prediction.field()(higher) == pytest.approx(lower, abs=1)
    assert prediction.tidal_volume > 0
    assert prediction.shift[2] < -distance / 2


@pytest.mark.filterwarnings("error:The landmarks' phases")
def test_one_point_that_moves_with_the_breath_gets_no_warning_and_no_shift(motion_build, patient):
    landmarks = (patient.at_inhale[:1], patient.at_exhale[:1])
    assert not predict(motion_build.model, patient.inhale.labels, landmarks=landmarks, spacing=16).shift.any()


def test_a_shape_model_is_refused(motion_build, patient):
    shape_model = shapemc.learn(motion_build.cohort.shapes[:, :30], method="pca")
    with pytest.raises(InputError, match="not a motion model"):
        predict(shape_model, patient.inhale.labels)


def test_a_model_that_was_learned_without_calibration_is_refused(motion_build, patient):
    uncalibrated_model = shapemc.learn(motion_build.cohort, method="pca")
    with pytest.raises(InputError, match="not calibrated"):
        predict(uncalibrated_model, patient.inhale.labels)
