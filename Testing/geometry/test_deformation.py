"""Deformations made of an affine map and B-spline steps."""

import numpy as np
import pytest
import SimpleITK as sitk

from shapemc.geometry.affine import MIRROR, Affine
from shapemc.geometry.deformation import AtlasToCase, BSplineStep, control_grid_around, jacobians
from shapemc.io.transforms import write_transform


@pytest.fixture
def points():
    return np.random.default_rng(0).normal(size=(400, 3)) @ [[20, 5, 0], [0, 12, 4], [3, 0, 30]]


@pytest.fixture
def deformation(points):
    """An extreme deformation, in which nearly every control point moves as far as it is allowed to."""
    rng = np.random.default_rng(1)
    steps = []
    for spacing in (30, 12):
        control_grid = control_grid_around(points, spacing)
        nodes = np.arange(np.prod(control_grid.size))
        shifts = rng.normal(0, 100, (len(nodes), 3))
        steps.append(BSplineStep.with_clipped_shifts(control_grid, nodes, shifts))
    affine = Affine(np.eye(3) + rng.normal(0, 0.05, (3, 3)), np.array([3.0, -2, 5]))
    return AtlasToCase(affine, tuple(steps))


def test_the_largest_allowed_steps_do_not_fold(deformation, points):
    assert np.abs(deformation(points) - deformation.affine(points)).max() > 5
    assert np.linalg.det(jacobians(deformation, points)).min() > 0


def test_the_inverse_returns_every_point(deformation, points):
    assert deformation.to_atlas(deformation(points)) == pytest.approx(points, abs=1e-4)


@pytest.mark.parametrize("name", ["case.h5", "case.tfm"])
@pytest.mark.parametrize("pose", [Affine.identity(), MIRROR])
def test_a_saved_deformation_moves_points_the_same_in_simpleitk(deformation, points, tmp_path, name, pose):
    write_transform(deformation.then(pose), tmp_path / name)
    transform = sitk.ReadTransform(str(tmp_path / name))
    moved = np.array([transform.TransformPoint(point) for point in points.tolist()])
    assert moved == pytest.approx(pose(deformation(points)), abs=1e-6)
