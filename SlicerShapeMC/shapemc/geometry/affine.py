"""Affine maps, the conversion between the RAS and LPS coordinate systems, and Procrustes alignment.

The library works in LPS, in which x, y and z increase toward the patient's left, posterior and superior. Slicer's
memory and some file formats use RAS (right, anterior, superior).

Procrustes alignment works in any number of dimensions d. A point whose coordinates are NaN was not observed, and
takes no part in it. `fit_pose` aligns two shapes by the Kabsch algorithm, and `procrustes` aligns many shapes by
generalized Procrustes analysis.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError

Align = Literal["none", "rigid", "similarity"]
Space = Literal["LPS", "RAS"]

# Generalized Procrustes analysis stops when the mean shape moves by less than this fraction of its size, or after
# this many iterations. Both were set by trial during development.
PROCRUSTES_TOLERANCE = 1e-9
MAX_PROCRUSTES_ITERATIONS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Affine:
    """The affine map x -> matrix @ x + offset. Call it on an array of (..., d) points to move them.

    Args:
        matrix: The (d, d) linear part.
        offset: The (d,) translation in mm.

    Example:
        >>> shift = shapemc.Affine(np.eye(3), np.array([10.0, 0, 0]))
        >>> shift
        Affine(matrix=[[1, 0, 0], [0, 1, 0], [0, 0, 1]], offset=[10, 0, 0])
        >>> shift(np.array([[1.0, 2, 3]]))
        array([[11.,  2.,  3.]])
        >>> shift.inverse()(np.array([[11.0, 2, 3]]))
        array([[1., 2., 3.]])
    """

    matrix: Floats
    offset: Floats

    @classmethod
    def identity(cls, dims: int = 3) -> "Affine":
        """Return the map that moves nothing, in `dims` dimensions."""
        return cls(np.eye(dims), np.zeros(dims))

    def __repr__(self) -> str:
        rows = ", ".join(_format_vector(row) for row in self.matrix)
        return f"Affine(matrix=[{rows}], offset={_format_vector(self.offset)})"

    def __call__(self, points: Floats) -> Floats:
        return points @ self.matrix.T + self.offset

    def then(self, other: "Affine") -> "Affine":
        """Return the map that applies this map first and `other` second."""
        return Affine(other.matrix @ self.matrix, other(self.offset))

    def inverse(self) -> "Affine":
        """Return the map that undoes this one."""
        matrix = np.linalg.inv(self.matrix)
        return Affine(matrix, -matrix @ self.offset)


RAS_TO_LPS = Affine(np.diag([-1.0, -1.0, 1.0]), np.zeros(3))  # a rotation by 180°, so it also converts LPS to RAS
MIRROR = Affine(np.diag([-1.0, 1.0, 1.0]), np.zeros(3))  # swaps the patient's left and right


def in_lps(points: Floats, space: str) -> Floats:
    """Return the LPS coordinates of (..., 3) points that are given in the coordinate system named `space`."""
    if space.upper() == "LPS":
        return points
    if space.upper() == "RAS":
        return RAS_TO_LPS(points)
    raise InputError(f"The coordinate system {space!r} is not supported. Use LPS or RAS.")


def fit_pose(source: Floats, target: Floats, align: Align = "rigid", weights: Floats | None = None) -> Affine:
    """Return the pose that best moves the points `source` onto the points `target`. It is never a reflection.

    Args:
        source: (n, d) points. Rows with NaN are ignored.
        target: (n, d) corresponding points. Rows with NaN are ignored.
        align: "rigid" rotates and translates, "similarity" also scales, and "none" gives the identity.
        weights: The (n,) weight of each pair of points in the least-squares fit. By default all are equal.
    """
    if align == "none":
        return Affine.identity(source.shape[1])
    observed = ~np.isnan((source + target) @ np.ones(source.shape[1]))  # a product is quicker than a sum along rows
    if not observed.any():
        raise InputError("Two shapes have no observed point in common, so they cannot be aligned.")
    source = source.compress(observed, axis=0)
    target = target.compress(observed, axis=0)
    weights = np.ones(len(source)) if weights is None else weights[observed]

    source_centre = weights @ source / weights.sum()
    target_centre = weights @ target / weights.sum()
    source = source - source_centre
    target = target - target_centre

    # The best orthogonal matrix is U Vᵀ, from the SVD of the cross-covariance. If that is a reflection, reversing the
    # singular vector with the smallest singular value gives the best rotation.
    u, _, vt = np.linalg.svd((target.T * weights) @ source)
    u[:, -1] *= np.sign(np.linalg.det(u @ vt))
    matrix = u @ vt

    if align == "similarity":
        # The scale is the ratio of the centroid sizes, not the least-squares scale. In this way, fitting the target
        # to the source gives exactly the inverse map.
        source_squared_size = (weights @ source**2).sum()
        target_squared_size = (weights @ target**2).sum()
        if source_squared_size == 0 or target_squared_size == 0:
            raise InputError("A shape has all its points in one place, so it has no size to match. Leave it out.")
        matrix *= np.sqrt(target_squared_size / source_squared_size)
    return Affine(matrix, target_centre - matrix @ source_centre)


def procrustes(shapes: Floats, align: Align = "rigid") -> Floats:
    """Return the (N, n, d) shapes aligned with one another, and placed at their average pose and size."""
    if align == "none":
        return shapes
    mean = _initial_mean(shapes, align)
    for _ in range(MAX_PROCRUSTES_ITERATIONS):
        poses = [fit_pose(shape, mean, align) for shape in shapes]
        aligned = np.stack([pose(shape) for pose, shape in zip(poses, shapes, strict=True)])
        previous_mean = mean
        mean = observed_mean(aligned)
        mean = fit_pose(mean, previous_mean, align)(mean)  # keeps the mean from drifting or shrinking
        size = np.nanstd(mean, axis=0).max()
        if np.nanmax(np.abs(mean - previous_mean)) <= PROCRUSTES_TOLERANCE * size:
            break

    # The aligned shapes now have the pose of the shape that gave the initial mean. Moving them to the average pose
    # makes the result independent of the order of the shapes.
    mean = mean[~np.isnan(mean).any(axis=1)]
    mean_at_average_pose = np.mean([pose.inverse()(mean) for pose in poses], axis=0)
    dimensions = shapes.shape[2]
    average_scale = np.mean([np.linalg.det(pose.matrix) ** (-1 / dimensions) for pose in poses])
    to_average_pose = fit_pose(average_scale * mean, mean_at_average_pose)
    return to_average_pose(average_scale * aligned)


def observed_mean(shapes: Floats) -> Floats:
    """Return the (n, d) mean of (N, n, d) shapes, ignoring NaN. A point that no shape observed is NaN."""
    counts = (~np.isnan(shapes)).sum(axis=0)
    return np.nansum(shapes, axis=0) / np.where(counts > 0, counts, np.nan)


def _initial_mean(shapes: Floats, align: Align) -> Floats:
    """Return the most complete of the (N, n, d) shapes, with its missing points filled in from the other shapes."""
    observed = ~np.isnan(shapes.sum(axis=2))
    observed_by_any = observed.any(axis=0)
    mean = shapes[observed.sum(axis=1).argmax()].copy()
    while True:
        missing = np.isnan(mean).any(axis=1) & observed_by_any
        if not missing.any():
            return mean
        # Of the shapes that have any of the missing points, use the one that overlaps the mean the most.
        has_missing_points = observed[:, missing].any(axis=1)
        overlaps = observed[:, ~missing].sum(axis=1)
        donor = shapes[np.where(has_missing_points, overlaps, -1).argmax()]
        mean[missing] = fit_pose(donor, mean, align)(donor[missing])


def _format_vector(values: Floats) -> str:
    return "[" + ", ".join(f"{value:.4g}" for value in values) + "]"
