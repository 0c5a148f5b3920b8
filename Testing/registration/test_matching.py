"""Closest-point matching against a brute-force search, and its rules on small constructed cases."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from shapemc import Affine, Grid
from shapemc.arrays import unit_vectors
from shapemc.registration.matching import (
    APPROXIMATE_SEARCH_SLACK,
    MAX_EXHAUSTIVE_CANDIDATES,
    ClosestPointMatcher,
    OrientedPoints,
    distances_to_discs,
    geman_mcclure_weights,
    pseudo_huber_weights,
)
from shapemc.registration.surface_samples import SurfaceSamples


def random_points(count, seed):
    """Return points with random positions and normals, which belong to two structures."""
    rng = np.random.default_rng(seed)
    normals = unit_vectors(rng.normal(size=(count, 3)))
    return OrientedPoints(rng.uniform(0, 50, (count, 3)), normals, structures=np.arange(count) % 2)


@pytest.mark.parametrize("count", [300, 3 * MAX_EXHAUSTIVE_CANDIDATES])
@pytest.mark.parametrize("exact", [True, False])
def test_partners_are_the_nearest_in_position_and_normal_within_their_structure(exact, count):
    moving = random_points(200, seed=0)
    target = SurfaceSamples(*random_points(count, seed=1), on_border=np.zeros(count, bool), scan=None)
    distances = np.hypot(cdist(moving.points, target.points), 6 * cdist(moving.normals, target.normals))
    distances[moving.structures[:, None] != target.structures] = np.inf
    smallest = np.concatenate([distances.min(axis=1), distances.min(axis=0)])

    matches = ClosestPointMatcher(target, normal_scale=6, exact=exact).both_ways(moving)

    slack = 0 if exact else APPROXIMATE_SEARCH_SLACK
    assert (distances[matches.moving_indices, matches.target_indices] <= (1 + slack + 1e-4) * smallest).all()
    assert (matches.moving_indices[matches.is_forward] == np.arange(200)).all()
    assert (matches.target_indices[~matches.is_forward] == np.arange(count)).all()


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_only_partners_that_have_moved_apart_search_again(direction):
    target = SurfaceSamples(*random_points(300, seed=1), on_border=np.zeros(300, bool), scan=None)
    matcher = ClosestPointMatcher(target, normal_scale=6, exact=True)
    search = getattr(matcher, direction)
    before = random_points(200, seed=0)
    after = before._replace(points=before.points * 1.2)

    def pairs(matches):
        return np.column_stack([matches.moving_indices, matches.target_indices])

    assert not np.array_equal(pairs(search(before)), pairs(search(after)))
    assert np.array_equal(pairs(matcher.updated(search(before), after, np.inf)), pairs(search(before)))
    assert np.array_equal(pairs(matcher.updated(search(before), after, 0)), pairs(search(after)))


def test_matches_at_the_border_are_usable_only_if_they_pull_outward():
    # Four pairs face downward, 10 mm apart along x. The scan ends at z = −0.5.
    scan = Grid((40, 10, 10), Affine.identity())
    normals = np.tile([0.0, 0.0, -1.0], (4, 1))
    structures = np.zeros(4, int)
    target_points = np.array([[0.0, 5, 2], [10, 5, 2], [20, 5, 2], [30, 5, 2]])
    moving_points = np.array([[0.0, 5, 1], [10, 5, 3], [20, 5, 1], [30, 5, -2]])
    on_border = np.array([False, True, True, False])
    matcher = ClosestPointMatcher(SurfaceSamples(target_points, normals, structures, on_border, scan), 1.0)
    moving = OrientedPoints(moving_points, normals, structures)

    forward = matcher.forward(moving)
    gaps = forward.gaps(forward.mean_normals)

    assert gaps == pytest.approx([-1, 1, -1, -4])
    assert forward.is_observed.tolist() == [True, False, False, False]
    assert forward.usable_at_border().tolist() == [True, False, False, False]
    assert forward.usable_at_border(pulls_outward=gaps > 0).tolist() == [True, True, False, False]
    # An anatomical sample may still pull back a point that has left the scan.
    assert matcher.backward(moving).usable_at_border().tolist() == [True, False, False, True]


def test_robust_weights_are_the_slope_of_their_loss_divided_by_the_residual():
    residuals = np.linspace(0.5, 12, 1000)
    pseudo_huber_loss = 4 * (np.sqrt(1 + residuals**2 / 4) - 1)
    geman_mcclure_loss = residuals**2 / 2 / (1 + residuals**2 / 4)
    for weights, loss in ((pseudo_huber_weights, pseudo_huber_loss), (geman_mcclure_weights, geman_mcclure_loss)):
        slopes = np.gradient(loss, residuals, edge_order=2)
        assert weights(residuals, 2.0) == pytest.approx(slopes / residuals, rel=1e-3)


def test_the_distance_to_a_disc_is_to_its_plane_above_it_and_to_its_rim_beside_it():
    centre_distances = np.hypot(4, [1.0, 5.0])
    assert distances_to_discs(centre_distances, np.array([4.0, -4.0]), radius=2) == pytest.approx([4, 5])
