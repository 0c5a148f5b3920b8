"""What a scan's border says: that the structure goes on past it, by an unknown length.

The most probable shape would stop right at the border, and so be too small. The expected shape lies further out.
Expectation propagation finds it, by standing a Gaussian observation in for each bound.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from shapemc.arrays import Floats, dot_products
from shapemc.fitting.solver import POINTS, FitProblem, FitState
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.registration.surface_samples import matching_features

# Lengths are in the scene's units.
_ROUNDED = 0.4  # smoothing rounds the surface off this near to the border
_REACH = 3.0
_SOFTNESS = 0.15
_BOUNDS = 80
_SWEEPS = 20


def without_rim(scene: FitProblem) -> FitProblem:
    """The scene with the samples beside the border counted as border."""
    target = scene.target
    if not target.on_border.any():
        return scene
    spans = kd_tree(target.points[target.on_border]).query(target.points, distance_upper_bound=_ROUNDED * scene.unit)[0]
    return FitProblem(scene.model, replace(target, on_border=np.isfinite(spans)))


def step_past_border(scene: FitProblem, estimate: FitState, noise: float, tolerance: float) -> FitState:
    """As `Scene.step`, but towards the mean of all the shapes that hold the border inside them."""
    target, mesh, unit = scene.target, estimate.mesh, scene.unit
    pairs = scene.contacts(mesh, POINTS)
    precisions = pairs.weights(tolerance * unit, None) * ~target.on_border[pairs.samples] / 2 / (noise * unit) ** 2
    seen = pairs.points, pairs.directions, pairs.gaps, precisions
    free, border = estimate.improved(*seen), np.flatnonzero(target.on_border)
    border = border[:: len(border) // _BOUNDS + 1]
    tree = kd_tree(matching_features(mesh.points, mesh.point_normals, scene.structures, _REACH * unit))
    points = tree.query(target.features(_REACH * unit)[border])[1]
    normals = mesh.point_normals[points]
    gaps = dot_products(target.points[border] - mesh.points[points], normals)
    roots = free.whitened(estimate.rows(points, normals))
    margins = dot_products(free.points[points] - target.points[border], normals)
    values, weights = _stand_ins(margins, roots.T @ roots, _SOFTNESS * unit)
    both: Any = zip(seen, (points, normals, gaps + values, weights), strict=True)
    return estimate.improved(*map(np.concatenate, both))


def volume_beyond(mesh: Mesh, scan: Grid) -> float:
    """The mm³ of a closed mesh that lie outside the scan."""
    inside = scan.indices(mesh.points).clip(-0.5, np.array(scan.size) - 0.5)
    return max(mesh.volume - mesh.with_points(scan.to_world(inside)).volume, 0.0)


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
