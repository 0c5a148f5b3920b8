"""The directions in which aligned shapes cannot vary."""

from itertools import combinations

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtri

from shapemc.arrays import Floats
from shapemc.geometry.affine import observed_mean
from shapemc.models.domain import Domain
from shapemc.models.pca import ROWS


def pose_fields(shape: Floats) -> tuple[list[Floats], list[Floats], list[Floats]]:
    """The small shifts, turns and growth of a (points, dims) shape, as fields of its size and of about unit length."""
    centred, axes = shape - shape.mean(axis=0), np.eye(shape.shape[1])
    centred /= centred.std() or 1.0
    turns = [centred @ (np.outer(a, b) - np.outer(b, a)) for a, b in combinations(axes, 2)]
    return [np.broadcast_to(axis, shape.shape) for axis in axes], turns, [centred]


def removed_poses(samples: Floats, domain: Domain) -> Floats:
    """(points, dims, p) orthonormal fields of shifting, turning and scaling, as far as the samples show none of each.

    It is read from the (N, points, dims) samples, since users often align them beforehand.
    """
    count, points, dims = samples.shape
    removed = np.zeros((points * dims, 0))
    if domain.holds_coordinates(dims) and dims <= 3 and points > dims:
        mean = observed_mean(samples)
        offsets = np.nan_to_num(samples - mean).reshape(count, -1)
        for fields in pose_fields(mean):
            directions = orth(np.reshape(fields, (len(fields), -1)).T, rcond=1e-6)
            # A pose that varied would hold about a tenth of the variance, but with few cases chance can hide much.
            freedom = (count - 1) * len(fields)
            least = min(0.1 * chdtri(freedom, 0.99) / freedom, 0.005)
            if np.sum((offsets @ directions) ** 2) > least * np.sum(offsets**2):
                break
            removed = np.hstack([removed, directions])
    return removed.reshape(points, dims, removed.shape[1])


def remove_poses(poses: Floats, factor: Floats) -> None:
    """Take the (points, dims, p) poses out of the columns of a (points * dims, r) factor, in place."""
    if poses.size:
        directions = poses.reshape(len(factor), -1).astype(factor.dtype)
        amounts = directions.T @ factor
        for start in range(0, len(factor), ROWS):
            factor[start : start + ROWS] -= directions[start : start + ROWS] @ amounts
