"""Synthetic populations in correspondence, whose true variation is known."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

WAVE_COUNT = 40
WAVE_FREQUENCIES = np.geomspace(0.7, 4, WAVE_COUNT)  # in radians for each unit of length
WAVE_AMPLITUDES = np.geomspace(1, 0.1, WAVE_COUNT)
WAVE_SUM_DEVIATION = 2.1  # √(Σ amplitude² / 2), the standard deviation of the sum of the waves


def wobbles(sites, count, rng, dims=3):
    """Return (count, points, dims) independent smooth random fields of unit variance.

    The (points, d) sites should have a radius of about 1. Each field is a sum of random plane waves.
    """
    frequencies = rng.normal(size=(count, sites.shape[1], WAVE_COUNT)) * WAVE_FREQUENCIES
    amplitudes = rng.normal(size=(count, WAVE_COUNT, dims)) * WAVE_AMPLITUDES[:, None]
    phases = rng.uniform(0, 7, (count, 1, WAVE_COUNT))
    return np.cos(sites @ frequencies + phases) @ amplitudes / WAVE_SUM_DEVIATION


def blobs(count, points=150, seed=0):
    """Return (count, points, 3) asymmetric ellipsoids that differ by about 3 mm along each axis, and their faces."""
    rng = np.random.default_rng(seed)
    sphere = rng.normal(size=(points, 3))
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    ellipsoid = sphere * [40, 60, 90]
    asymmetry = 10 * sphere[:, [2, 0, 1]] ** 2
    shapes = ellipsoid + asymmetry + 3 * wobbles(sphere, count, rng)
    return shapes, ConvexHull(sphere).simplices


def posed(shapes, seed=0):
    """Return (N, points, 3) shapes, each with a random rotation and a random translation of about 100 mm."""
    rng = np.random.default_rng(seed)
    rotations = Rotation.from_quat(rng.normal(size=(len(shapes), 4))).as_matrix()
    translations = 100 * rng.normal(size=(len(shapes), 1, 3))
    return shapes @ rotations + translations


def covariance(model):
    """Return the model's full (points * dims, points * dims) covariance, without its noise."""
    return (model.basis * model.variances) @ model.basis.T


def distance(a, b):
    """Return the mean distance between corresponding points."""
    return np.linalg.norm(a - b, axis=-1).mean()


def projection_error(model, shapes):
    """Return the mean distance between (N, points, dims) shapes and their nearest instances."""
    return distance(model.project(shapes), shapes)
