"""LPS, in which the library works, and RAS, in which Slicer's memory and some files do."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError

# Procrustes alignment in any dimension. Points that are NaN were not observed and do not count.


Align = Literal["none", "rigid", "similarity"]


@dataclass(frozen=True, eq=False)
class Affine:
    """The map x -> matrix @ x + offset. Call it on (..., d) points."""

    matrix: Floats
    offset: Floats

    @classmethod
    def identity(cls, dims: int = 3) -> "Affine":
        return cls(np.eye(dims), np.zeros(dims))

    def __call__(self, points: Floats) -> Floats:
        return points @ self.matrix.T + self.offset

    def then(self, other: "Affine") -> "Affine":
        """This map followed by `other`."""
        return Affine(other.matrix @ self.matrix, other(self.offset))

    def inverse(self) -> "Affine":
        matrix = np.linalg.inv(self.matrix)
        return Affine(matrix, -matrix @ self.offset)


def fit_pose(source: Floats, target: Floats, align: Align = "rigid", weights: Floats | None = None) -> Affine:
    """The pose, never a mirror image, that best moves the (n, d) points `source` onto `target`."""
    if align == "none":
        return Affine.identity(source.shape[1])
    seen = ~np.isnan(source + target).any(axis=1)
    if not seen.any():
        raise InputError("Two shapes have no observed point in common, so they cannot be aligned.")
    source, target = source[seen], target[seen]
    weights = np.ones(len(source)) if weights is None else weights[seen]
    source_centre, target_centre = weights @ source / weights.sum(), weights @ target / weights.sum()
    source, target = source - source_centre, target - target_centre
    left, _, right = np.linalg.svd((target.T * weights) @ source)
    left[:, -1] *= np.sign(np.linalg.det(left @ right))
    matrix = left @ right
    if align == "similarity":  # the ratio of sizes, so that fitting the other way gives the inverse
        source_size, target_size = (weights @ source**2).sum(), (weights @ target**2).sum()
        if not (source_size and target_size):
            raise InputError("A shape has all its points in one place, so it has no size to match. Leave it out.")
        matrix *= np.sqrt(target_size / source_size)
    return Affine(matrix, target_centre - matrix @ source_centre)


def observed_mean(shapes: Floats) -> Floats:
    """The mean of (N, n, d) shapes over those that saw each point; NaN where none did."""
    counts = (~np.isnan(shapes)).sum(axis=0)
    return np.nansum(shapes, axis=0) / np.where(counts > 0, counts, np.nan)


def procrustes(shapes: Floats, align: Align = "rigid") -> Floats:
    """(N, n, d) shapes with their poses removed, placed at the inputs' average pose and size."""
    if align == "none":
        return shapes
    mean = _first_guess(shapes, align)
    for _ in range(100):
        poses = [fit_pose(shape, mean, align) for shape in shapes]
        aligned = np.stack([pose(shape) for pose, shape in zip(poses, shapes, strict=True)])
        previous, mean = mean, observed_mean(aligned)
        mean = fit_pose(mean, previous, align)(mean)
        if np.nanmax(np.abs(mean - previous)) <= 1e-9 * np.nanstd(mean, axis=0).max():
            break
    mean = mean[~np.isnan(mean).any(axis=1)]
    average = np.mean([pose.inverse()(mean) for pose in poses], axis=0)
    scale = np.mean([np.linalg.det(pose.matrix) ** (-1 / shapes.shape[2]) for pose in poses])
    return fit_pose(scale * mean, average)(scale * aligned)


def _first_guess(shapes: Floats, align: Align) -> Floats:
    """The most complete shape, with its gaps filled from the shapes that overlap it most."""
    seen = ~np.isnan(shapes.sum(axis=2))
    mean = shapes[seen.sum(axis=1).argmax()].copy()
    while (gaps := np.isnan(mean).any(axis=1) & seen.any(axis=0)).any():
        best = np.where(seen[:, gaps].any(axis=1), seen[:, ~gaps].sum(axis=1), -1).argmax()
        mean[gaps] = fit_pose(shapes[best], mean, align)(shapes[best, gaps])
    return mean


# LPS, in which the library works, and RAS, in which Slicer's memory and some files do.


Space = Literal["LPS", "RAS"]
RAS_TO_LPS = Affine(np.diag([-1.0, -1.0, 1.0]), np.zeros(3))  # a half turn, and so its own inverse
MIRROR = Affine(np.diag([-1.0, 1.0, 1.0]), np.zeros(3))  # swaps the patient's left and right


def in_lps(points: Floats, space: str) -> Floats:
    """(..., 3) points of the named space, in LPS."""
    if space.upper() not in ("LPS", "RAS"):
        raise InputError(f"The coordinate system {space!r} is not supported. Use LPS or RAS.")
    return RAS_TO_LPS(points) if space.upper() == "RAS" else points
