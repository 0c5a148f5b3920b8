"""Affine maps and Procrustes alignment."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from populations import blobs, posed
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine, fit_pose, procrustes

POINT_COUNT = 60


@pytest.fixture
def shapes():
    """Five shapes in correspondence."""
    shapes, _ = blobs(5, POINT_COUNT)
    return shapes


def test_affine_maps_compose_and_invert(shapes):
    rng = np.random.default_rng(0)
    first = Affine(rng.normal(size=(3, 3)), rng.normal(size=3))
    second = Affine(rng.normal(size=(3, 3)), rng.normal(size=3))
    assert np.allclose(first.then(second)(shapes), second(first(shapes)))
    assert np.allclose(first.inverse()(first(shapes)), shapes)


def test_the_weighted_rotation_agrees_with_scipy(shapes):
    source, target = posed(shapes[:2])
    weights = np.linspace(0.1, 2, POINT_COUNT)
    centred_source = source - np.average(source, axis=0, weights=weights)
    centred_target = target - np.average(target, axis=0, weights=weights)
    expected, _ = Rotation.align_vectors(centred_target, centred_source, weights=weights)
    assert np.allclose(fit_pose(source, target, weights=weights).matrix, expected.as_matrix())


def test_the_pose_fitted_to_a_mirror_image_is_not_a_reflection(shapes):
    pose = fit_pose(shapes[0], shapes[0] * [-1, 1, 1])
    assert np.linalg.det(pose.matrix) == pytest.approx(1)


def test_a_similarity_transform_is_recovered_from_the_observed_points(shapes):
    target = 2.5 * posed(shapes)[0]
    partial_target = target.copy()
    partial_target[:20] = np.nan
    pose = fit_pose(shapes[0], partial_target, "similarity")
    assert np.allclose(pose(shapes[0]), target)


def test_procrustes_preserves_each_shape_and_aligns_it_with_the_mean(shapes):
    aligned = procrustes(posed(shapes))
    for original, result in zip(shapes, aligned, strict=True):
        assert np.allclose(pdist(original), pdist(result))
        remaining_pose = fit_pose(result, aligned.mean(axis=0))
        assert np.allclose(remaining_pose(result), result, atol=1e-6)


def test_reordering_and_moving_all_shapes_only_reorders_and_moves_the_result(shapes):
    pose = fit_pose(shapes[0], posed(shapes)[0])
    result = procrustes(pose(shapes[::-1]))
    assert np.allclose(result[::-1], pose(procrustes(shapes)), atol=1e-6)


def test_scaled_copies_are_aligned_at_their_average_size(shapes):
    copies = np.stack([scale * shapes[0] for scale in (1, 2, 6)])
    aligned = procrustes(posed(copies), "similarity")
    assert np.allclose(aligned, aligned[0])
    assert np.allclose(pdist(aligned[0]), 3 * pdist(shapes[0]))


def test_partial_shapes_are_aligned_through_a_chain_of_overlaps(shapes):
    partial_shapes = posed(shapes[[0, 0, 0]])
    partial_shapes[0, 30:] = np.nan
    partial_shapes[1, :20] = np.nan
    partial_shapes[1, 45:] = np.nan
    partial_shapes[2, :35] = np.nan
    mean = np.nanmean(procrustes(partial_shapes), axis=0)
    assert np.allclose(pdist(mean), pdist(shapes[0]))


def test_a_shape_without_size_is_refused(shapes):
    with pytest.raises(InputError, match="one place"):
        procrustes(np.stack([shapes[0], np.zeros((POINT_COUNT, 3))]), "similarity")


def test_shapes_without_a_common_point_are_refused(shapes):
    shapes[0, 30:] = np.nan
    shapes[1, :30] = np.nan
    with pytest.raises(InputError, match="in common"):
        procrustes(shapes[:2])
