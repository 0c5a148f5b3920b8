"""Artificial faults of known position and size in real masks, for benchmarks/correction.py.

A fault is a lumpy ball that is cut out of the mask or added to it. A *smooth* fault displaces the surface instead, so
that it has no crease and is harder to tell from anatomy. The constants were chosen to make plausible faults.
"""

import numpy as np
from scipy import ndimage

from shapemc.arrays import Floats, lengths, unit_vectors
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.masks import Mask

SITES = ("apex", "base", "chest wall", "mediastinum")
KINDS = ("dent", "leak")

BOX_HALF_WIDTH = 1.8  # of the box in which voxels may change, in radii of the fault
LUMP_AMPLITUDE = 0.3  # the largest relative change of the ball's radius with direction
LUMP_WAVES = 6  # the number of random cosine waves that make the lumps
LUMP_FREQUENCY = 2  # the standard deviation of their wave vectors, in radians per radius
SMOOTH_DEPTH = 0.7  # the displacement at the centre of a smooth fault, in radii


def random_site(right_lung: Mesh, site: str, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return a random point in LPS mm of one of the `SITES` of a right lung, and the outward normal there."""
    points = right_lung.points
    normals = right_lung.point_normals
    low = points.min(axis=0)
    high = points.max(axis=0)
    relative_heights = (points[:, 2] - low[2]) / (high[2] - low[2])
    at_mid_height = (relative_heights > 0.3) & (relative_heights < 0.8)
    # In LPS, x grows towards the patient's left, so the right lung's chest wall faces towards negative x.
    in_lateral_half = points[:, 0] < (low[0] + high[0]) / 2
    in_site = {
        "apex": relative_heights > 0.95,
        "base": (relative_heights < 0.4) & (normals[:, 2] < -0.6),
        "chest wall": at_mid_height & in_lateral_half & (normals[:, 0] < -0.5),
        "mediastinum": at_mid_height & (normals[:, 0] > 0.7),
    }
    index = rng.choice(np.flatnonzero(in_site[site]))
    return points[index], normals[index]


def add_fault(
    mask: Mask, centre: Floats, normal: Floats, *, radius: float, kind: str, smooth: bool, rng: np.random.Generator
) -> Mask:
    """Return the mask with a "dent" or a "leak" of this radius in mm, at a point of its surface with this normal."""
    centre_index = mask.grid.indices(centre)
    half_width = BOX_HALF_WIDTH * radius / mask.grid.spacing
    start = np.clip(centre_index - half_width, 0, None).astype(int)
    stop = np.minimum(centre_index + half_width + 1, mask.grid.size).astype(int)
    box = tuple(map(slice, start[::-1], stop[::-1]))
    points = mask.grid.subgrid(start.astype(float), tuple(stop - start)).points().astype(np.float32)
    offsets = points - centre.astype(np.float32)
    relative_distances = lengths(offsets) / _lumpy_radii(unit_vectors(offsets), radius, rng)  # 1 on the ball's surface

    inside = mask.inside.copy()
    if not smooth:
        inside[box][relative_distances < 1] = kind == "leak"
        return Mask(inside, mask.grid)

    # Each voxel takes the value of a voxel farther out for a dent, or farther in for a leak.
    displacements = _smooth_displacements(offsets, relative_distances, normal, radius)[..., None] * normal
    source_indices = mask.grid.indices(points + displacements if kind == "dent" else points - displacements)
    displaced = ndimage.map_coordinates(mask.inside, np.moveaxis(source_indices, -1, 0)[::-1], order=0)
    inside[box] = inside[box] & displaced if kind == "dent" else inside[box] | displaced
    return Mask(inside, mask.grid)


def _lumpy_radii(directions: Floats, radius: float, rng: np.random.Generator) -> Floats:
    """Return the radius in mm of a random lumpy ball in each of the (..., 3) unit directions."""
    wave_vectors = LUMP_FREQUENCY * rng.standard_normal((3, LUMP_WAVES), np.float32)
    phases = rng.uniform(0, 7, LUMP_WAVES).astype(np.float32)  # a little more than one period
    waves = np.cos(directions @ wave_vectors + phases).sum(axis=-1)
    return radius * (1 + LUMP_AMPLITUDE * np.tanh(waves / (LUMP_WAVES / 2)))


def _smooth_displacements(offsets: Floats, relative_distances: Floats, normal: Floats, radius: float) -> Floats:
    """Return the length in mm of the displacement at each of the (..., 3) offsets from the fault's centre.

    It falls as a squared cosine to the side, and linearly between 1 and 1.5 radii along the normal.
    """
    axial = offsets @ normal
    lateral = lengths(offsets - axial[..., None] * normal)
    relative_lateral = relative_distances * lateral / np.maximum(lengths(offsets), 1e-6)
    lateral_profile = np.cos(np.pi / 2 * relative_lateral.clip(0, 1)) ** 2
    axial_profile = (3 - 2 * np.abs(axial) / radius).clip(0, 1)
    return SMOOTH_DEPTH * radius * lateral_profile * axial_profile
