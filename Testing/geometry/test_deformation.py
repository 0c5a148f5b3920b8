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
    """As wild as a deformation may be: every node moves as far as it is allowed to."""
    random, steps = np.random.default_rng(1), []
    for spacing in (30, 12):
        lattice = control_grid_around(points, spacing)
        nodes = np.arange(np.prod(lattice.size))
        steps.append(BSplineStep.safe(lattice, nodes, random.normal(0, 100, (len(nodes), 3))))
    return AtlasToCase(Affine(np.eye(3) + random.normal(0, 0.05, (3, 3)), np.array([3.0, -2, 5])), tuple(steps))


def test_even_the_wildest_steps_do_not_fold(deformation, points):
    assert np.abs(deformation(points) - deformation.affine(points)).max() > 5
    assert np.linalg.det(jacobians(deformation, points)).min() > 0


def test_there_and_back_returns_every_point(deformation, points):
    assert deformation.to_atlas(deformation(points)) == pytest.approx(points, abs=1e-4)


@pytest.mark.parametrize("name", ["case.h5", "case.tfm"])
@pytest.mark.parametrize("pose", [Affine.identity(), MIRROR])
def test_simpleitk_moves_points_as_we_do(deformation, points, tmp_path, name, pose):
    write_transform(deformation.then(pose), tmp_path / name)
    transform = sitk.ReadTransform(str(tmp_path / name))
    moved = np.array([transform.TransformPoint(point) for point in points.tolist()])
    assert moved == pytest.approx(pose(deformation(points)), abs=1e-6)
