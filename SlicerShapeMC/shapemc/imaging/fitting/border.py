"""What a scan's border says: that the structure goes on past it, by an unknown length.

The most probable shape would stop right at the border, and so be too small. The expected shape lies further out.
Expectation propagation finds it, by standing a Gaussian observation in for each bound.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from shapemc.arrays import Floats, dots
from shapemc.geometry.closest import tree_of
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.fitting.surface import POINTS, Scene
from shapemc.imaging.masks import Mask
from shapemc.imaging.registration.target import features

# Lengths are in the scene's units.
_ROUNDED = 0.4  # smoothing rounds the surface off this near to the border
_REACH = 3.0
_SOFTNESS = 0.15
_BOUNDS = 80
_SWEEPS = 20
_FLAT_END = 0.3  # of the widest slice: anatomy tapers to less than this in its last one
_LEAST_SLICES = 20


def without_rim(scene: Scene) -> Scene:
    """The scene with the samples beside the border counted as border."""
    target = scene.target
    if not target.cut.any():
        return scene
    spans = tree_of(target.points[target.cut]).query(target.points, distance_upper_bound=_ROUNDED * scene.unit)[0]
    return Scene(scene.model, replace(target, cut=np.isfinite(spans)))


def step_past_border(scene: Scene, estimate: Estimate, noise: float, tolerance: float) -> Estimate:
    """As `Scene.step`, but towards the mean of all the shapes that hold the border inside them."""
    target, mesh, unit = scene.target, estimate.mesh, scene.unit
    pairs = scene.contacts(mesh, POINTS)
    precisions = pairs.weights(tolerance * unit, None) * ~target.cut[pairs.samples] / 2 / (noise * unit) ** 2
    seen = pairs.points, pairs.directions, pairs.gaps, precisions
    free, border = estimate.improved(*seen), np.flatnonzero(target.cut)
    border = border[:: len(border) // _BOUNDS + 1]
    tree = tree_of(features(mesh.points, mesh.point_normals, scene.structures, _REACH * unit))
    points = tree.query(target.features(_REACH * unit)[border])[1]
    normals = mesh.point_normals[points]
    gaps = dots(target.points[border] - mesh.points[points], normals)
    roots = free.whitened(estimate.rows(points, normals))
    margins = dots(free.points[points] - target.points[border], normals)
    values, weights = _stand_ins(margins, roots.T @ roots, _SOFTNESS * unit)
    both: Any = zip(seen, (points, normals, gaps + values, weights), strict=True)
    return estimate.improved(*map(np.concatenate, both))


def seen_part(mask: Mask, scan: Grid) -> Grid:
    """The scan, ended where the mask stops abruptly: a segmentation that was cropped or left unfinished."""
    corners = np.round(scan.indices(mask.grid.corners()))
    start, stop = np.zeros(3), np.array(scan.size, float)
    if not np.allclose(mask.grid.to_world.matrix, scan.to_world.matrix, atol=1e-4):
        return scan
    if (corners.min(axis=0) <= start).all() and (corners.max(axis=0) + 1 >= stop).all():  # cropped to the structure
        start, stop = start - 3, stop + 3
    for axis, layers in enumerate(np.moveaxis(mask.inside, 2 - axis, 0) for axis in range(3)):
        if len(layers) >= _LEAST_SLICES:
            widest = max(map(np.count_nonzero, layers[:: len(layers) // 10]))
            for end, inner, bounds, place in (
                (0, 1, start, corners.min(axis=0)),
                (-1, -2, stop, corners.max(axis=0) + 1),
            ):
                if np.count_nonzero(layers[end]) > max(_FLAT_END * widest, 0.85 * np.count_nonzero(layers[inner])):
                    bounds[axis] = place[axis]
    return scan.part(start, tuple((stop - start).astype(int).tolist()))


def volume_beyond(mesh: Mesh, scan: Grid) -> float:
    """The mm³ of a closed mesh that lie outside the scan."""
    inside = scan.indices(mesh.points).clip(-0.5, np.array(scan.size) - 0.5)
    return max(mesh.volume - mesh.at(scan.to_world(inside)).volume, 0.0)


def _stand_ins(means: Floats, covariance: Floats, softness: float) -> tuple[Floats, Floats]:
    """The (n,) values and precisions of observations that move a Gaussian as knowing it to be positive would."""
    precisions, pulls = np.zeros((2, len(means)))
    for _ in range(_SWEEPS):
        current = np.linalg.solve(np.eye(len(means)) + covariance * precisions, covariance)
        # Each value's Gaussian without its own stand-in, and the moments of that when cut at zero.
        variance = 1 / np.maximum(1 / np.diag(current) - precisions, 1e-12)
        mean = variance * ((means + current @ (pulls - precisions * means)) / np.diag(current) - pulls)
        scale = np.sqrt(variance + softness**2)
        z = np.maximum(mean / scale, -5)  # a bound that is far from met was paired wrongly
        hazard = np.exp(-(z**2) / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi)
        cut_mean, cut_variance = (
            mean + variance * hazard / scale,
            variance - (variance / scale) ** 2 * hazard * (z + hazard),
        )
        precisions = (precisions + (1 / cut_variance - 1 / variance).clip(1e-9)) / 2
        pulls = (pulls + cut_mean / cut_variance - mean / variance) / 2
    return pulls / precisions, precisions
