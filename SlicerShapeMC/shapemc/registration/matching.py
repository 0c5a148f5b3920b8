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

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.geometry.closest_points import kd_tree
from shapemc.registration.surface_samples import SurfaceSamples

# An approximate search may return a partner that is this fraction farther away than the nearest one.
# That halves the time of the search. Set by trial during development.
APPROXIMATE_SEARCH_SLACK = 0.5

# Among up to this many candidates of each structure, comparing all pairs was measured to be faster than a k-d tree.
MAX_EXHAUSTIVE_CANDIDATES = 2200
QUERIES_PER_CHUNK = 512  # compared with all candidates at a time, which limits the memory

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
        exact: whether to find the nearest partner exactly.
        slack: otherwise, the fraction by which a partner may be farther away than the nearest one.
    """

    def __init__(
        self,
        target: SurfaceSamples,
        normal_scale: float,
        *,
        exact: bool = False,
        slack: float = APPROXIMATE_SEARCH_SLACK,
    ) -> None:
        self.target = target
        self._normal_scale = normal_scale
        self._slack = 0.0 if exact else slack
        self._target_features = self._features(target)

    def forward(self, moving: OrientedPoints) -> Matches:
        """Match every moving point with its nearest target sample, in the order of the moving points."""
        nearest = self._target_features.nearest_to(self._features(moving))
        return Matches(moving, self.target, np.arange(len(nearest)), nearest, forward_count=len(nearest))

    def backward(self, moving: OrientedPoints, target_subset: Ints | None = None) -> Matches:
        """Match every target sample, or those numbered in `target_subset`, with its nearest moving point."""
        nearest = self._features(moving).nearest_to(self._target_features, target_subset)
        if target_subset is None:
            target_subset = np.arange(len(nearest))
        return Matches(moving, self.target, nearest, target_subset, forward_count=0)

    def both_ways(
        self, moving: OrientedPoints, moving_subset: Ints | None = None, target_subset: Ints | None = None
    ) -> Matches:
        """Return the forward matches followed by the backward matches.

        Forward matches alone would leave parts of the target uncovered. The subsets number the points and the samples
        that look for a partner; by default all do. The partner is always chosen from the whole other side.
        """
        moving_features = self._features(moving)
        nearest_samples = self._target_features.nearest_to(moving_features, moving_subset)
        nearest_points = moving_features.nearest_to(self._target_features, target_subset)
        if moving_subset is None:
            moving_subset = np.arange(len(nearest_samples))
        if target_subset is None:
            target_subset = np.arange(len(nearest_points))
        return Matches(
            moving,
            self.target,
            moving_indices=np.concatenate([moving_subset, nearest_points]),
            target_indices=np.concatenate([nearest_samples, target_subset]),
            forward_count=len(moving_subset),
        )

    def updated(self, matches: Matches, moving: OrientedPoints, max_distance: float) -> Matches:
        """Return the forward or the backward `matches` for a new position of the moving points.

        Partners whose feature vectors are within `max_distance` mm stay together, and only the others search again.
        """
        moving_features = self._features(moving)
        moving_indices = matches.moving_indices.copy()
        target_indices = matches.target_indices.copy()
        differences = moving_features.vectors.take(moving_indices, axis=0)
        differences -= self._target_features.vectors.take(target_indices, axis=0)
        apart = np.flatnonzero(lengths(differences) > max_distance)
        if matches.forward_count:
            target_indices[apart] = self._target_features.nearest_to(moving_features, moving_indices[apart])
        else:
            moving_indices[apart] = moving_features.nearest_to(self._target_features, target_indices[apart])
        return Matches(moving, self.target, moving_indices, target_indices, matches.forward_count)

    def _features(self, surface: OrientedPoints | SurfaceSamples) -> "_Features":
        vectors = np.concatenate([surface.points, self._normal_scale * surface.normals], axis=1, dtype=float)
        return _Features(vectors, surface.structures, STRUCTURE_SEPARATION * self._normal_scale, self._slack)


@dataclass(frozen=True, eq=False)
class _Features:
    """The feature vectors of one side of a matching, among which the other side searches for its partners.

    Attributes:
        vectors: (n, 6) the position, followed by the scaled normal, in mm.
        structures: (n,) the number of the structure that each vector belongs to.
        separation: the distance in mm by which the structures are moved apart in the k-d tree.
        slack: the fraction by which a partner from the k-d tree may be farther away than the nearest one.
    """

    vectors: Floats
    structures: Ints
    separation: float
    slack: float

    def nearest_to(self, other: "_Features", subset: Ints | None = None) -> Ints:
        """Return for each of the other vectors, or those numbered in `subset`, the nearest of the same structure."""
        vectors = other.vectors if subset is None else other.vectors.take(subset, axis=0)
        structures = other.structures if subset is None else other.structures[subset]
        sizes = np.bincount(self.structures, minlength=structures.max(initial=0) + 1)
        if sizes.min() == 0 or sizes.max() > MAX_EXHAUSTIVE_CANDIDATES:
            _, nearest = self._tree.query(self._separated(vectors, structures), eps=self.slack)
            return nearest
        if len(sizes) == 1:
            return _nearest_by_exhaustive_search(self.vectors, vectors)
        nearest = np.empty(len(vectors), np.intp)
        for number in range(len(sizes)):
            candidates = np.flatnonzero(self.structures == number)
            selected = structures == number
            nearest[selected] = candidates[_nearest_by_exhaustive_search(self.vectors[candidates], vectors[selected])]
        return nearest

    @cached_property
    def _tree(self) -> KDTree:
        return kd_tree(self._separated(self.vectors, self.structures))

    def _separated(self, vectors: Floats, structures: Ints) -> Floats:
        """Return the vectors with one coordinate shifted so far that different structures are never matched."""
        separated = vectors.copy()
        separated[:, 3] += self.separation * structures
        return separated


def _nearest_by_exhaustive_search(candidates: Floats, queries: Floats) -> Ints:
    """Return for each of the (n, d) queries the number of the nearest of the (m, d) candidates.

    The nearest candidate c to q has the least |c|² − 2 q·c, and one matrix product gives that for all pairs.
    """
    origin = candidates[0]  # small coordinates lose little in single precision
    columns = np.empty((candidates.shape[1] + 1, len(candidates)), np.float32)
    columns[:-1] = (candidates - origin).T
    columns[-1] = np.einsum("dm,dm->m", columns[:-1], columns[:-1]) / -2
    rows = np.ones((len(queries), len(columns)), np.float32)
    rows[:, :-1] = queries - origin
    nearest = np.empty(len(queries), np.intp)
    for start in range(0, len(queries), QUERIES_PER_CHUNK):
        chunk = slice(start, start + QUERIES_PER_CHUNK)
        nearest[chunk] = (rows[chunk] @ columns).argmax(axis=1)
    return nearest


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
