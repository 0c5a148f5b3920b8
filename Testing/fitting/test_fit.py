import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import shapemc
from beans import distances_to
from dents import ML, voxels
from populations import distance
from shapemc import InputError


@pytest.mark.parametrize("verb", [shapemc.fit, shapemc.correct])
def test_the_wrong_side_organ_or_units_are_refused(model, healthy, truth, verb):
    block = pv.Cube(x_length=60, y_length=200, z_length=200).triangulate().subdivide(3)
    egg = pv.Sphere().scale(np.ptp(truth.points, axis=0))
    small = truth.with_points(truth.points / 10)
    for source, cause in (
        (healthy == 2, "other side"),
        (block, "far outside"),
        (egg, "another organ"),
        (small, "wide"),
    ):
        with pytest.raises(InputError, match=cause):
            verb(model, source, space="LPS")


@pytest.mark.parametrize("erased", [False, True])
def test_what_the_scan_cut_off_is_predicted(model, healthy, truth, erased):
    labels = voxels(healthy) == 1
    slices = np.flatnonzero(labels.any(axis=(1, 2)))
    first, litres, given = int(slices[len(slices) // 3]), ML * labels.sum() / 1e3, sitk.Image(healthy)
    given[:, :, :first] = 0
    result = shapemc.fit(model, given if erased else given[:, :, first:])
    assert ML * labels[first:].sum() / 1e3 < 0.9 * litres
    assert result.volume_interval[0] < litres < result.volume_interval[1] < 1.1 * litres
    assert np.abs(distances_to(truth, result.mesh.points[~result.observed])).mean() < 4
    assert result.uncertainty[~result.observed].mean() > 1.5 * result.uncertainty[result.observed].mean()
    assert ML * voxels(result.labels).sum() / 1e3 == pytest.approx(litres, rel=0.04)
    assert result.mesh.points == pytest.approx(result.pose(model.instance(result.coefficients)))


def test_a_ct_a_partial_surface_and_landmarks_are_fitted(model, phantoms, truth):
    upper = truth.submesh(truth.face_centres[:, 2] > np.quantile(truth.face_centres[:, 2], 0.3))
    landmarks = np.random.default_rng(0).permutation(truth.points)[:30]
    for source, limit in ((phantoms[5].ct, 1.2), (upper, 2), (landmarks, 3)):
        assert np.abs(distances_to(truth, shapemc.fit(model, source).mesh.points)).mean() < limit


def test_numbered_landmarks_find_any_pose(model):
    shape = Rotation.from_rotvec([0, 2.5, 1]).apply(model.instance([1, -1, 1])) + 300
    indices = np.arange(0, 2000, 100)
    assert distance(shapemc.fit(model, shape[indices], indices=indices).mesh.points, shape) < 1.5


def test_contours_are_fitted_in_any_order_and_corrected_point_by_point():
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 80, endpoint=False)
    waves = np.cos(np.arange(2, 5)[:, None] * angles + [[0], [1], [3]])
    radii = 50 + rng.normal([12, 8, 4], 1.5, (13, 3)) @ waves
    *shapes, true = radii[..., None] * np.c_[np.cos(angles), np.sin(angles)]
    model, true = shapemc.learn(shapes), true @ [[0, 1], [-1, 0]] + 40
    assert distance(shapemc.fit(model, rng.permutation(true)).mesh.points, true) < 1.5
    given = true.copy()
    given[20:26] += 20
    result = shapemc.correct(model, given).mesh.points
    assert np.abs(result - true).max() < 1.5
    assert (np.delete(result, np.s_[20:26], 0) == np.delete(true, np.s_[20:26], 0)).all()
