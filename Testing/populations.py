"""Synthetic populations in correspondence, whose true variation is known."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation


def wobbles(sites, count, rng, dims=3):
    """(count, points, dims) independent smooth random fields of unit variance, on sites of about unit size."""
    waves = rng.normal(size=(count, sites.shape[1], 40)) * np.geomspace(0.7, 4, 40)
    strengths = rng.normal(size=(count, 40, dims)) * np.geomspace(1, 0.1, 40)[:, None]
    return np.cos(sites @ waves + rng.uniform(0, 7, (count, 1, 40))) @ strengths / 2.1


def blobs(count, points=150, seed=0):
    """(count, points, 3) lopsided ellipsoids that differ by about 3 mm along each axis, and their faces."""
    rng = np.random.default_rng(seed)
    sphere = rng.normal(size=(points, 3))
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    template = sphere * [40, 60, 90] + 10 * sphere[:, [2, 0, 1]] ** 2
    return template + 3 * wobbles(sphere, count, rng), ConvexHull(sphere).simplices


def posed(shapes, seed=0):
    """Each (points, 3) shape turned and moved at random."""
    rng = np.random.default_rng(seed)
    turns = Rotation.from_quat(rng.normal(size=(len(shapes), 4))).as_matrix()
    return shapes @ turns + rng.normal(size=(len(shapes), 1, 3)) * 100


def covariance(model):
    return (model.basis * model.variances) @ model.basis.T


def distance(a, b):
    """The mean distance between corresponding points."""
    return np.linalg.norm(a - b, axis=-1).mean()
