import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import shapemc
from shapemc import InputError
from shapemc.cli.main import main
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.tables import read_table

DOME = np.array([[-55.0, -25, -52]])  # the top of the new patient's right diaphragm


@pytest.fixture(scope="module")
def usual(built, patient):
    return shapemc.motion.predict(built.folder / "model.shapemc", patient.inhale.ct)


@pytest.fixture(scope="module")
def tumour(patient):
    """A ball in the right lung's lower part, and its centre."""
    right = patient.at_inhale[patient.at_inhale[:, 0] < 0]
    centre, grid = right.mean(axis=0) + np.array([0, 20, -30]), grid_of(patient.inhale.ct)
    return image_from_array(grid, (np.linalg.norm(grid.points() - centre, axis=-1) < 12).astype(np.uint8)), centre


def litres(phantom):
    return np.count_nonzero(sitk.GetArrayFromImage(phantom.labels)) * 4**3 / 1e6


def test_with_nothing_known_the_usual_breath_is_predicted(usual, built, patient):
    assert patient.error(usual.field()) < 0.5 * patient.error(np.copy)
    assert usual.tidal_volume == pytest.approx(np.mean([row.tidal_litres for row in built.quality]), rel=0.25)


@pytest.mark.parametrize("known", ["tidal_volume", "diaphragm", "landmarks"])
def test_each_measurement_lowers_the_error_and_the_uncertainty(known, usual, built, patient):
    values = {
        "tidal_volume": litres(patient.inhale) - litres(patient.exhale),
        "diaphragm": patient.to_inhale.inverse_points(DOME)[0, 2] - DOME[0, 2],
        "landmarks": (patient.at_inhale[:10], patient.at_exhale[:10]),
    }
    informed = shapemc.motion.predict(built.model, patient.inhale.labels, **{known: values[known]})
    assert patient.error(informed.field()) < 0.7 * patient.error(usual.field())
    assert sitk.GetArrayFromImage(informed.uncertainty()).mean() < sitk.GetArrayFromImage(usual.uncertainty()).mean()
    assert informed.tidal_volume == pytest.approx(values["tidal_volume"], rel=0.02 if known == "tidal_volume" else 0.15)


def test_landmarks_that_no_mode_explains_widen_the_uncertainty(built, patient):
    start, end = patient.at_inhale[:20], patient.at_exhale[:20]
    plain, odd = (
        shapemc.motion.predict(built.model, patient.inhale.labels, landmarks=(start, end + jumps)).covariances(DOME)
        for jumps in (0, np.random.default_rng(0).normal(0, 6, end.shape))
    )
    assert np.trace(odd[0]) > 4 * np.trace(plain[0])


def test_an_exhale_scan_gets_the_field_back_to_inhale(built, patient):
    volume = litres(patient.inhale) - litres(patient.exhale)
    prediction = shapemc.motion.predict(built.model, patient.exhale.labels, phase="exhale", tidal_volume=volume)
    assert np.linalg.norm(prediction.field()(patient.at_exhale) - patient.at_inhale, axis=1).mean() < 3
    assert prediction.tidal_volume == pytest.approx(volume, rel=0.02)


def test_the_resampling_field_undoes_the_motion_at_any_slider_position(usual, patient):
    moved = usual.field([1.5, -1], 0.6)(patient.at_inhale)
    assert np.abs(moved - patient.at_inhale).max() > 5
    assert usual.resampling_field([1.5, -1], 0.6)(moved) == pytest.approx(patient.at_inhale, abs=0.3)


def test_no_field_folds_however_unlikely(usual):
    wild = 60 * np.random.default_rng(0).standard_normal(usual.rank)
    for field in (*usual.sample(3), usual.field(wild), usual.resampling_field(wild)):
        assert field.least_jacobians().min() > 0


def test_samples_scatter_as_the_covariances_say(usual, patient):
    points = patient.at_inhale[:20]
    scatter = np.var([field(points) for field in usual.sample(200)], axis=0).sum(axis=1) + 3 * usual.modes.noise
    assert scatter == pytest.approx(np.trace(usual.covariances(points), axis1=1, axis2=2), rel=0.3)


def test_the_jacobian_accounts_for_the_tidal_volume(usual, patient):
    jacobian = sitk.GetArrayFromImage(sitk.Resample(usual.jacobian(), patient.inhale.labels))
    shrink = 1 - jacobian[sitk.GetArrayFromImage(patient.inhale.labels) > 0].mean()
    assert shrink * litres(patient.inhale) == pytest.approx(usual.tidal_volume, rel=0.05)


def test_the_envelope_holds_the_path_and_its_margin_holds_random_breaths(usual, tumour):
    ball, centre = tumour
    envelope = usual.envelope(ball)

    def labels(points):
        places = grid_of(envelope).indices(points).T[::-1]
        return ndimage.map_coordinates(sitk.GetArrayFromImage(envelope), places, order=0)

    points = grid_of(ball).points()[sitk.GetArrayFromImage(ball) > 0]
    assert (labels(usual.trajectories([centre])[:, 0]) == 1).all()
    reached = labels(np.vstack([field(points) for field in usual.sample(300)]))
    assert np.mean(reached == 1) < 0.95 < 0.98 < np.mean(reached > 0)
    tight = sitk.GetArrayFromImage(usual.envelope(ball, confidence=0.5))
    assert len(points) < np.count_nonzero(tight) < np.count_nonzero(sitk.GetArrayFromImage(envelope))
    assert "population prediction" in envelope.GetMetaData("Segment0_Name")


def test_the_command_writes_labelled_results(built, patient, tumour, usual, tmp_path):
    ct, ball, points, out = (str(tmp_path / name) for name in ("ct.nrrd", "ball.nrrd", "points.csv", "field.nrrd"))
    sitk.WriteImage(patient.inhale.ct, ct)
    sitk.WriteImage(tumour[0], ball)
    np.savetxt(points, tumour[1][None], delimiter=",", header="l,p,s", comments="")
    assert (
        main(["motion", "predict", str(built.folder), ct, "-o", out, "--maps", "--tumour", ball, "--points", points])
        == 0
    )
    expected = usual.field()(tumour[1][None])[0]
    itk = sitk.DisplacementFieldTransform(sitk.ReadImage(out, sitk.sitkVectorFloat64))
    assert itk.TransformPoint(tumour[1].tolist()) == pytest.approx(expected, abs=0.01)
    last = read_table(tmp_path / "field-trajectories.csv", "point")[-1]
    assert [float(last[axis]) for axis in "lps"] == pytest.approx(expected, abs=0.01)
    for name in ("", "-uncertainty", "-jacobian", "-envelope.seg"):
        assert b"population prediction" in (tmp_path / f"field{name}.nrrd").read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"tidal_volume": 500}, "litres"), ({"diaphragm": -3}, "above 0"), ({"phase": "mid"}, "phase must be")],
)
def test_impossible_measurements_are_refused(options, cause, built, patient):
    with pytest.raises(InputError, match=cause):
        shapemc.motion.predict(built.model, patient.inhale.labels, **options)


def test_swapped_landmarks_and_shape_models_are_refused(built, patient):
    with pytest.raises(InputError, match="swapped"):
        shapemc.motion.predict(built.model, patient.inhale.labels, landmarks=(patient.at_exhale, patient.at_inhale))
    with pytest.raises(InputError, match="not a motion model"):
        shapemc.motion.predict(shapemc.learn(built.cohort.shapes[:, :30], method="pca"), patient.inhale.labels)
