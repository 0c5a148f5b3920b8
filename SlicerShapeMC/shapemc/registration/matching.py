"""Closest-point matching between a moving surface and the samples of a target surface.

This is the matching step of the iterative closest point (ICP) method. Every registration and every fit uses it,
each with a solver of its own:

1. Each point is described by a feature vector that holds its position, its normal and its structure.
2. Partners are nearest neighbours among the feature vectors. A *forward* match pairs a moving point with its nearest
   target sample. A *backward* match pairs a target sample with its nearest moving point.
3. The *gap* of a match is the distance between the partners along a normal. This is the point-to-plane distance,
   which leaves the surfaces free to slide along each other.
4. Matches at the scan's border are dropped, because the surface there is a cut and not anatomy.
5. Robust weights reduce the influence of the matches with large gaps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Bools, Floats, Ints, dot_products, unit_vectors
from shapemc.geometry.closest_points import kd_tree
from shapemc.registration.surface_samples import SurfaceSamples

# An approximate search may return a partner that is this fraction farther away than the nearest one.
# That halves the time of the search. Set by trial during development.
APPROXIMATE_SEARCH_SLACK = 0.5

# The distance between the feature vectors of two structures, in multiples of the normal scale.
# Any value that is much larger than an organ keeps the structures apart.
STRUCTURE_SEPARATION = 1e4


class OrientedPoints(NamedTuple):
    """The moving side of a matching, at its present position.

    Attributes:
        points: (n, 3) positions in the target's frame, in mm.
        normals: (n, 3) outward unit normals.
        structures: (n,) the number of the structure that each point belongs to.
    """

    points: Floats
    normals: Floats
    structures: Ints


@dataclass(frozen=True, eq=False)
class Matches:
    """Pairs of one moving point and one target sample. The forward matches come before the backward ones.

    Attributes:
        moving: all moving points.
        target: all target samples.
        moving_indices: (n,) the moving point of each match.
        target_indices: (n,) the target sample of each match.
        forward_count: the number of forward matches.
    """

    moving: OrientedPoints
    target: SurfaceSamples
    moving_indices: Ints
    target_indices: Ints
    forward_count: int

    @cached_property
    def moving_points(self) -> Floats:
        """The (n, 3) positions of the moving partners, in mm."""
        return self.moving.points.take(self.moving_indices, axis=0)

    @cached_property
    def moving_normals(self) -> Floats:
        """The (n, 3) normals of the moving partners."""
        return self.moving.normals.take(self.moving_indices, axis=0)

    @cached_property
    def target_points(self) -> Floats:
        """The (n, 3) positions of the target partners, in mm."""
        return self.target.points.take(self.target_indices, axis=0)

    @cached_property
    def target_normals(self) -> Floats:
        """The (n, 3) normals of the target partners."""
        return self.target.normals.take(self.target_indices, axis=0)

    @cached_property
    def offsets(self) -> Floats:
        """The (n, 3) vectors from the moving partners to the target partners, in mm."""
        return self.target_points - self.moving_points

    @cached_property
    def mean_normals(self) -> Floats:
        """The (n, 3) unit vectors halfway between the normals of the partners.

        Two points of the same sphere have no gap along their mean normal, so curvature does not bias such a gap.
        """
        return unit_vectors(self.moving_normals + self.target_normals)

    def gaps(self, directions: Floats) -> Floats:
        """Return the (n,) point-to-plane distances in mm along (n, 3) outward unit `directions`.

        A gap is positive where the target lies outside the moving surface.
        """
        return dot_products(self.offsets, directions)

    @property
    def is_forward(self) -> Bools:
        """(n,) true for the matches that were searched from a moving point."""
        return np.arange(len(self.moving_indices)) < self.forward_count

    @property
    def normals_agree(self) -> Bools:
        """(n,) true where the normals of the partners differ by less than 90°."""
        return dot_products(self.moving_normals, self.target_normals) > 0

    @property
    def on_border(self) -> Bools:
        """(n,) true where the target partner lies on the scan's border."""
        return self.target.on_border[self.target_indices]

    @property
    def is_observed(self) -> Bools:
        """(n,) true where the moving partner lies inside the scan and the target partner is real anatomy."""
        return self.target.inside_scan(self.moving_points) & ~self.on_border

    def usable_at_border(self, pulls_outward: Bools | bool = False) -> Bools:
        """Return which of the (n,) matches a solver may use if the scan cuts the structure.

        A moving point outside the scan has no true partner, so its forward match is dropped. A sample on the border
        shows only that the structure extends at least that far. A match with such a sample is therefore dropped too,
        unless the caller marks it in `pulls_outward`, which means that the match would enlarge the moving surface.
        """
        usable = ~self.on_border | pulls_outward
        forward = slice(self.forward_count)
        usable[forward] &= self.target.inside_scan(self.moving_points[forward])
        return usable


class ClosestPointMatcher:
    """Finds the matches between one fixed target and a surface that moves from call to call.

    Args:
        target: the samples of the fixed surface.
        normal_scale: the weight of normals in the search, in mm. Opposite normals count as a distance of twice this
            length, which keeps the two sides of a thin edge apart.
        exact: whether to find the nearest partner exactly. Otherwise, see `APPROXIMATE_SEARCH_SLACK`.
    """

    def __init__(self, target: SurfaceSamples, normal_scale: float, *, exact: bool = False) -> None:
        self.target = target
        self._normal_scale = normal_scale
        self._slack = 0.0 if exact else APPROXIMATE_SEARCH_SLACK
        self._target_features = self._features(target)

    def forward(self, moving: OrientedPoints) -> Matches:
        """Match every moving point with its nearest target sample, in the order of the moving points."""
        nearest = self._nearest(self._target_tree, self._features(moving))
        return Matches(moving, self.target, np.arange(len(nearest)), nearest, forward_count=len(nearest))

    def backward(self, moving: OrientedPoints, target_subset: Ints | None = None) -> Matches:
        """Match every target sample, or those numbered in `target_subset`, with its nearest moving point."""
        if target_subset is None:
            target_subset = np.arange(len(self._target_features))
        nearest = self._nearest(kd_tree(self._features(moving)), self._target_features[target_subset])
        return Matches(moving, self.target, nearest, target_subset, forward_count=0)

    def both_ways(
        self, moving: OrientedPoints, moving_subset: Ints | None = None, target_subset: Ints | None = None
    ) -> Matches:
        """Return the forward matches followed by the backward matches.

        Forward matches alone would leave parts of the target uncovered. The subsets number the points and the samples
        that look for a partner; by default all do. The partner is always chosen from the whole other side.
        """
        moving_features = self._features(moving)
        if moving_subset is None:
            moving_subset = np.arange(len(moving_features))
        if target_subset is None:
            target_subset = np.arange(len(self._target_features))
        nearest_samples = self._nearest(self._target_tree, moving_features[moving_subset])
        nearest_points = self._nearest(kd_tree(moving_features), self._target_features[target_subset])
        return Matches(
            moving,
            self.target,
            moving_indices=np.concatenate([moving_subset, nearest_points]),
            target_indices=np.concatenate([nearest_samples, target_subset]),
            forward_count=len(moving_subset),
        )

    @cached_property
    def _target_tree(self) -> KDTree:
        return kd_tree(self._target_features)

    def _features(self, surface: OrientedPoints | SurfaceSamples) -> Floats:
        """Return the (n, 6) feature vectors in mm: the position, followed by the scaled normal.

        The structure's number shifts one coordinate so far that points of different structures are never matched.
        """
        features = np.concatenate([surface.points, self._normal_scale * surface.normals], axis=1, dtype=float)
        features[:, 3] += STRUCTURE_SEPARATION * self._normal_scale * surface.structures
        return features

    def _nearest(self, tree: KDTree, features: Floats) -> Ints:
        _, indices = tree.query(features, eps=self._slack)
        return indices


def distances_to_discs(centre_distances: Floats, normal_distances: Floats, radius: float) -> Floats:
    """Return the (n,) unsigned distances from points to flat discs of this radius. All lengths are in mm.

    A surface sample stands for a small disc of the surface. Each point is described by its distance from the centre of
    its disc, and by the component of that distance along the disc's normal.
    """
    tangential_distances = np.sqrt((centre_distances**2 - normal_distances**2).clip(0))
    beyond_rim = (tangential_distances - radius).clip(0)
    return np.hypot(normal_distances, beyond_rim)


def pseudo_huber_weights(residuals: Floats, tolerance: float, base_weights: Floats | float = 1.0) -> Floats:
    """Return the (n,) `base_weights`, reduced so that least squares minimizes the pseudo-Huber loss.

    A residual counts quadratically below `tolerance` and linearly above it. A distant match still attracts the surface,
    which suits a registration that must cover the whole target.
    """
    return base_weights / np.hypot(1, residuals / tolerance)


def geman_mcclure_weights(residuals: Floats, tolerance: float) -> Floats:
    """Return the (n,) weights with which least squares minimizes the Geman-McClure loss.

    The weight is 1 for no residual and 1/4 at `tolerance`, and then falls quickly to 0. A distant match is ignored,
    which suits a fit that must not follow the faults of a segmentation.
    """
    return (1 + (residuals / tolerance) ** 2) ** -2
