"""Faults of known place and size, made in real masks."""

import numpy as np
from scipy import ndimage

from shapemc.arrays import Floats, lengths, unit_vectors
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.masks import Mask

SITES = ("apex", "base", "chest wall", "mediastinum")
KINDS = ("dent", "leak")


def site_on(surface: Mesh, site: str, rng: np.random.Generator, side: float = -1) -> tuple[Floats, Floats]:
    """A random point of that part of a lung, and its normal. `side` is −1 for a right lung and 1 for a left one."""
    low, high = surface.points.min(axis=0), surface.points.max(axis=0)
    height, normals = (surface.points[:, 2] - low[2]) / (high[2] - low[2]), surface.point_normals
    middle = (height > 0.3) & (height < 0.8)
    allowed = {
        "apex": height > 0.95,
        "base": (height < 0.4) & (normals[:, 2] < -0.6),
        "chest wall": middle & (side * normals[:, 0] > 0.5) & (side * (surface.points[:, 0] - (low + high)[0] / 2) > 0),
        "mediastinum": middle & (side * normals[:, 0] < -0.7),
    }[site]
    chosen = rng.choice(np.flatnonzero(allowed))
    return surface.points[chosen], normals[chosen]


def damaged(
    mask: Mask, centre: Floats, normal: Floats, radius: float, kind: str, smooth: bool, rng: np.random.Generator
) -> Mask:
    """The mask less or plus a lumpy ball; if `smooth`, pushed in or out by 0.7 radii instead, with no crease."""
    middle, reach = mask.grid.indices(centre), 1.8 * radius / mask.grid.spacing
    start = np.clip(middle - reach, 0, None).astype(int)
    stop = np.minimum(middle + reach + 1, mask.grid.size).astype(int)
    box = tuple(map(slice, start[::-1], stop[::-1]))
    points = mask.grid.subgrid(start.astype(float), tuple(stop - start)).points().astype(np.float32)
    offsets = points - centre.astype(np.float32)
    waves, phases = 2 * rng.standard_normal((3, 6), np.float32), rng.uniform(0, 7, 6).astype(np.float32)
    shares = lengths(offsets) / (
        radius * (1 + 0.3 * np.tanh(np.cos(unit_vectors(offsets) @ waves + phases).sum(axis=-1) / 3))
    )
    inside = mask.inside.copy()
    if smooth:
        along = offsets @ normal
        across = shares * lengths(offsets - along[..., None] * normal) / np.maximum(lengths(offsets), 1e-6)
        push = 0.7 * radius * np.cos(np.pi / 2 * across.clip(0, 1)) ** 2 * (3 - 2 * np.abs(along) / radius).clip(0, 1)
        sources = mask.grid.indices(points + (1 if kind == "dent" else -1) * push[..., None] * normal)
        moved = ndimage.map_coordinates(mask.inside, np.moveaxis(sources, -1, 0)[::-1], order=0)
        inside[box] = inside[box] & moved if kind == "dent" else inside[box] | moved
    else:
        inside[box][shares < 1] = kind == "leak"
    return Mask(inside, mask.grid)
