"""Leopardi's partition of the sphere into cells of equal area and small diameter (ETNA 25, 2006)."""

import numpy as np
from scipy.spatial.transform import Rotation

from shapemc.arrays import Floats, Ints, Seed


def zone_sizes(count: int) -> Ints:
    """How many of `count` cells lie in each zone, from the north cap through the collars to the south cap."""
    if count <= 2:
        return np.ones(count, dtype=int)
    cap = np.arccos(1 - 2 / count)
    collars = max(1, round((np.pi - 2 * cap) / np.sqrt(4 * np.pi / count)))  # as tall as a square cell
    ideal = count * np.sin(np.linspace(cap, np.pi - cap, collars + 1) / 2) ** 2  # cells north of each border
    return np.diff(np.floor(ideal + 0.5 + 1e-9).astype(int), prepend=0, append=count)  # a half rounds up


def cells(directions: Floats, count: int) -> Ints:
    """The cell, from 0 to `count` - 1, of each of the (n, 3) unit vectors.

    Example:
        >>> cells(np.array([[0.0, 0.0, 1.0], [0.0, 0.0, -1.0]]), 10)
        array([0, 9])
    """
    sizes = zone_sizes(count)
    firsts = np.cumsum(sizes) - sizes
    x, y, z = directions.T
    zone = np.searchsorted(firsts[1:], count * (1 - z) / 2, side="right")  # area is uniform in z
    longitude = np.arctan2(y, x) / (2 * np.pi)
    return firsts[zone] + np.floor(longitude * sizes[zone]).astype(int) % sizes[zone]


def turned_cells(directions: Floats, count: int, seed: Seed = 0) -> Ints:
    """As `cells`, with the partition turned uniformly at random."""
    turn = Rotation.from_quat(np.random.default_rng(seed).standard_normal(4))
    return cells(directions @ turn.as_matrix(), count)
