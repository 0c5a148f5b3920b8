"""What two CTs demand of a field: that vessels land on vessels, whatever air has left between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.arrays import Bools, Floats, dots
from shapemc.geometry.grid import Grid
from shapemc.geometry.sampling import along_axes, blockwise, blurred, gaussian_matrix, linear_weights
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.imaging.motion.solver import Pull, normal_turns
from shapemc.imaging.outline import Outline

_FINEST = 1.5  # mm
_SOFT_TISSUE = -300.0  # HU: fat, muscle and bone all count as this, so that the ribs do not hold the lungs back
_WALL = 3.0  # mm around the lungs, or a voxel, in which their edge is still seen
_LEAST_NOISE = 0.003  # of air's contrast
_MOST_SAMPLES = 150_000
_SYMMETRIC = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])
_NEIGHBOURHOOD = 1.7  # nodes over which density and misfit are averaged
_WEIGHT = 1 / 12  # of a voxel against a landmark, as neighbouring voxels err alike


@dataclass(frozen=True, eq=False)
class Air:
    """The `share` of air in each voxel [k, j, i] of a box about the lungs, and which voxels lie `near` them."""

    share: Floats
    near: Bools
    grid: Grid
    scan: Grid

    @classmethod
    def of(cls, ct: sitk.Image, lungs: Sequence[Outline]) -> "Air":
        scan = grid_of(ct)
        indices, margin = scan.indices(np.vstack([lung.mesh.points for lung in lungs])), 4 * _WALL / scan.spacing + 1
        low = (indices.min(axis=0) - margin).clip(0).astype(int)
        high = np.minimum(indices.max(axis=0) + margin + 1, scan.size).astype(int)
        hu = np.nan_to_num(sitk.GetArrayViewFromImage(ct)[tuple(map(slice, low[::-1], high[::-1]))].astype(np.float32))
        box = scan.part(low.astype(float), hu.shape[::-1])
        if (box.spacing < _FINEST / 1.2).any():
            hu, box = _coarser(hu, box, _FINEST, 0.4)
        inside = np.any([Mask.of_mesh(lung.mesh, box).inside for lung in lungs], axis=0)
        if np.median(hu[inside][::50]) > -100:  # stored with air at zero
            hu -= 1024
        near = ndimage.maximum_filter(inside, 2 * np.maximum(np.round(_WALL / box.spacing[::-1]), 1).astype(int) + 1)
        share = ((_SOFT_TISSUE - hu) / (_SOFT_TISSUE + 1000)).clip(0, 1.2) * near
        return cls(share, near, box, scan)

    def at(self, detail: float) -> "Air":
        """With voxels of `detail` mm, unless they are larger already."""
        share, grid = _coarser(self.share, self.grid, detail, 0.6)
        nearest = [np.round(places).astype(int) for places in _places(self.grid, detail)]
        return Air(share, self.near[np.ix_(*nearest)], grid, self.scan)


class Vessels:
    """The image `end`, seen through the field, should equal `start` but for a smooth factor on its air.

    Breathing out removes air and leaves tissue, and that factor is fitted anew at each step. Each neighbourhood
    counts by the inverse of its own misfit, so noise, artefacts and disease weigh little.
    """

    def __init__(self, start: Air, end: Air, grid: Grid) -> None:
        chosen = np.flatnonzero(start.near)
        slopes = np.stack([np.gradient(start.share, axis=axis).take(chosen) for axis in (2, 1, 0)], axis=1)
        slopes = slopes @ np.linalg.inv(start.grid.to_world.matrix).astype(np.float32)
        if len(chosen) > _MOST_SAMPLES:
            steepest = np.sort(np.argpartition(-dots(slopes, slopes), _MOST_SAMPLES)[:_MOST_SAMPLES])
            chosen, slopes = chosen[steepest], slopes[steepest]
        # An edge is also blurred differently in each phase, so its misfit grows with its slope.
        steepness = dots(slopes, slopes)
        self._trust = 1 / np.sqrt(1 + steepness / (np.median(steepness) + 1e-12))
        self._slopes = slopes * self._trust[:, None]
        points = start.grid.to_world(np.stack(np.unravel_index(chosen, start.grid.shape)[::-1], axis=1))
        self._end, self._grid, self._air = end, grid, start.share.take(chosen)
        self._weight = _WEIGHT * max(start.scan.voxel_volume / 8, 1) ** 0.5  # voxels above 2 mm share less
        self._at = linear_weights(grid, points)
        self._places = end.grid.indices(points).T[::-1].astype(np.float32)
        self._to_voxels = np.linalg.inv(end.grid.to_world.matrix)[::-1].astype(np.float32)
        # Lumped at the nodes, the curvature is an upper bound of the true one, and needs no pass over the voxels.
        rows, columns = np.triu_indices(3)
        self._curvature = (self._at.T @ (self._slopes[:, rows] * self._slopes[:, columns]))[:, _SYMMETRIC]
        self._counts, self._air_squares = (
            self._around(np.ones_like(self._air)),
            self._around((self._trust * self._air) ** 2),
        )

    def pull(self, vectors: Floats) -> Pull:
        places = self._places + self._to_voxels @ (self._at @ vectors).T
        seen = ((places > -0.5) & (places < np.array(self._end.grid.shape, np.float32)[:, None] - 0.5)).all(axis=0)
        misfits = (self._air - ndimage.map_coordinates(self._end.share, places, order=1, mode="nearest")) * seen
        misfits -= self._air * (self._at @ (self._around(misfits * self._air * self._trust**2) / self._air_squares))
        misfits *= seen * self._trust
        weights = self._weight / (self._around(misfits**2) / self._counts + _LEAST_NOISE**2)[:, None]
        # Where the images match, the slopes of `end` are those of `start`, turned as normals are.
        turns = normal_turns(vectors, self._grid)
        curvature = turns @ (self._curvature * weights[..., None]) @ turns.swapaxes(1, 2)
        force = np.einsum("nij,nj->ni", turns, weights * (self._at.T @ (self._slopes * misfits[:, None])))
        return Pull(force, blockwise(curvature))

    def _around(self, values: Floats) -> Floats:
        """(nodes,) sums of the samples' values about each node."""
        return blurred((self._at.T @ values).reshape(self._grid.shape), _NEIGHBOURHOOD).ravel() + np.float32(1e-6)


def _places(grid: Grid, spacing: float) -> list[Floats]:
    """The indices along k, j and i of voxels that are at least `spacing` mm apart."""
    return [np.arange(0, n - 0.999, max(spacing / h, 1)) for n, h in zip(grid.shape, grid.spacing[::-1], strict=True)]


def _coarser(values: Floats, grid: Grid, spacing: float, blur: float) -> tuple[Floats, Grid]:
    """On voxels of at least `spacing` mm, under a Gaussian of `blur` times that."""
    axes = zip(_places(grid, spacing), grid.shape, blur * spacing / grid.spacing[::-1], strict=True)
    values = along_axes(values, [gaussian_matrix(*axis) for axis in axes])
    return values, grid.part(np.zeros(3), values.shape[::-1], np.maximum(spacing / grid.spacing, 1))
