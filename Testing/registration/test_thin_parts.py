"""The quick search for intersecting triangles, against the test of all faces."""

import numpy as np
import pytest

from beans import bean
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.geometry.remesh import remesh
from shapemc.registration.thin_parts import intersecting_faces_in_thin_parts


@pytest.fixture(scope="module")
def mesh():
    return remesh(bean(0), 600)


@pytest.mark.parametrize("seed", range(8))
def test_every_intersection_of_a_flattened_and_bent_shape_is_found(mesh, seed):
    rng = np.random.default_rng(seed)
    points = mesh.points - mesh.points.mean(axis=0)
    points[:, 2] *= np.interp(points[:, 0], [0, 15], [1, 0.01])
    for axis in (2, 0, 1):  # each wave is a shear, so the deformation is invertible
        points[:, axis] += rng.uniform(3, 6) * np.sin(points[:, axis - 1] / 8 + rng.uniform(0, 2 * np.pi))
    deformed = mesh.with_points(points + rng.normal(0, 500, 3))

    expected = self_intersecting_faces(deformed)

    assert expected.any()
    assert np.array_equal(intersecting_faces_in_thin_parts(deformed), expected)


def test_a_round_shape_has_none(mesh):
    assert not intersecting_faces_in_thin_parts(mesh).any()
