"""How much two surfaces differ in size, proportions and shape, without a deformable registration.

One surface is aligned with the other by the iterative closest point method, first with a similarity transform and then
with an affine one. The gaps that remain are point-to-plane distances in both directions. They are divided by the root
mean square radius, so that one threshold serves organs of every size. A comparison takes about 10 ms.
"""

from typing import NamedTuple

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.affine import Affine
from shapemc.registration.affine import NORMAL_SCALE, find_similarity, moved_samples, refine_to_affine
from shapemc.registration.matching import ClosestPointMatcher
from shapemc.registration.surface_samples import POSE_SAMPLES, SurfaceSamples


class SurfaceDifference(NamedTuple):
    """The difference between two surfaces. No value depends on their positions.

    Attributes:
        size_ratio: the length of the second surface over that of the first.
        stretch: the largest over the smallest scale factor of the affine map. It is 1 for equal proportions.
        similarity_gap: the root mean square gap after rotating and scaling, in radii.
        affine_gap: the same after the affine map.
        median_affine_gap: the median of those gaps, which a local fault does not change.
        rotation: the rotation from the first surface to the second.
    """

    size_ratio: float
    stretch: float
    similarity_gap: float
    affine_gap: float
    median_affine_gap: float
    rotation: Affine


def compare_surfaces(first: SurfaceSamples, second: SurfaceSamples) -> SurfaceDifference:
    """Return the difference between two surfaces that have roughly the same orientation."""
    if first.on_border.mean() > second.on_border.mean():  # only the target of an alignment may be cut off
        reverse = compare_surfaces(second, first)
        return reverse._replace(size_ratio=1 / reverse.size_ratio, rotation=reverse.rotation.inverse())

    first = first.subsampled(POSE_SAMPLES)
    second = second.subsampled(POSE_SAMPLES)
    similarity = find_similarity(first, second)
    affine = refine_to_affine(first, second, similarity)
    scale = float(np.cbrt(np.linalg.det(similarity.matrix)))
    affine_gaps = relative_gaps(first, second, affine)
    return SurfaceDifference(
        size_ratio=scale,
        stretch=float(np.linalg.cond(affine.matrix)),
        similarity_gap=float(np.sqrt(np.mean(relative_gaps(first, second, similarity) ** 2))),
        affine_gap=float(np.sqrt(np.mean(affine_gaps**2))),
        median_affine_gap=float(np.median(affine_gaps)),
        rotation=Affine(similarity.matrix / scale, np.zeros(3)),
    )


def relative_gaps(first: SurfaceSamples, second: SurfaceSamples, pose: Affine) -> Floats:
    """Return the (n,) unsigned gaps between the surfaces after `pose` has moved the first, in radii of the second.

    Only places that both scans show are compared. If there is none, the result is one infinite gap.
    """
    matcher = ClosestPointMatcher(second, NORMAL_SCALE * second.size, exact=True)
    matches = matcher.both_ways(moved_samples(first, pose))
    is_in_first_scan = first.inside_scan(pose.inverse()(matches.target_points))
    is_shown = matches.usable_at_border() & is_in_first_scan & ~first.on_border[matches.moving_indices]
    if not is_shown.any():
        return np.array([np.inf])
    return np.abs(matches.gaps(matches.mean_normals)[is_shown]) / second.size
