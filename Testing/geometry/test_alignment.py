import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from populations import blobs, posed
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine, fit_pose, procrustes


@pytest.fixture
def shapes():
    return blobs(5, 60)[0]


def test_maps_compose_and_invert(shapes):
    rng = np.random.default_rng(0)
    first, second = (Affine(rng.normal(size=(3, 3)), rng.normal(size=3)) for _ in range(2))
    assert np.allclose(first.then(second)(shapes), second(first(shapes)))
    assert np.allclose(first.inverse()(first(shapes)), shapes)


def test_the_weighted_rotation_is_scipys(shapes):
    source, target = posed(shapes[:2])
    weights = np.linspace(0.1, 2, 60)
    centred = [points - np.average(points, axis=0, weights=weights) for points in (target, source)]
    expected = Rotation.align_vectors(*centred, weights=weights)[0].as_matrix()
    assert np.allclose(fit_pose(source, target, weights=weights).matrix, expected)


def test_a_mirror_image_is_never_matched_by_mirroring(shapes):
    assert np.linalg.det(fit_pose(shapes[0], shapes[0] * [-1, 1, 1]).matrix) == pytest.approx(1)


def test_a_similarity_is_recovered_from_the_observed_points(shapes):
    target = 2.5 * posed(shapes)[0]
    cut = np.where(np.arange(60)[:, None] < 20, np.nan, target)
    assert np.allclose(fit_pose(shapes[0], cut, "similarity")(shapes[0]), target)


def test_procrustes_keeps_each_shape_and_leaves_no_pose(shapes):
    aligned = procrustes(posed(shapes))
    for before, after in zip(shapes, aligned, strict=True):
        assert np.allclose(pdist(before), pdist(after))
        assert np.allclose(fit_pose(after, aligned.mean(axis=0))(after), after, atol=1e-6)


def test_procrustes_ignores_order_and_follows_a_common_pose(shapes):
    pose = fit_pose(shapes[0], posed(shapes)[0])
    assert np.allclose(procrustes(pose(shapes[::-1]))[::-1], pose(procrustes(shapes)), atol=1e-6)


def test_scaled_copies_meet_at_their_average_size(shapes):
    aligned = procrustes(posed(shapes[0] * np.array([1, 2, 6])[:, None, None]), "similarity")
    assert np.allclose(aligned, aligned[0])
    assert np.allclose(pdist(aligned[0]), 3 * pdist(shapes[0]))


def test_pieces_align_through_a_chain_of_overlaps(shapes):
    pieces = posed(shapes[[0, 0, 0]])
    pieces[0, 30:] = pieces[1, :20] = pieces[1, 45:] = pieces[2, :35] = np.nan
    assert np.allclose(pdist(np.nanmean(procrustes(pieces), axis=0)), pdist(shapes[0]))


def test_shapes_without_overlap_or_size_are_refused(shapes):
    with pytest.raises(InputError, match="one place"):
        procrustes(np.stack([shapes[0], np.zeros((60, 3))]), "similarity")
    shapes[0, 30:] = shapes[1, :30] = np.nan
    with pytest.raises(InputError, match="in common"):
        procrustes(shapes[:2])
