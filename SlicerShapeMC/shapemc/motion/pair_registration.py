"""The field between two phases of one patient, from their surfaces, CTs and landmarks, coarse to fine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import SimpleITK as sitk
from scipy import fft, ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Bools, Floats, dot_products, lengths, unit_vectors
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import (
    apply_along_axes,
    blockwise_product,
    gaussian_blur,
    gaussian_matrix,
    linear_weights,
)
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface
from shapemc.progress import Progress, no_progress
from shapemc.registration.surface_samples import SurfaceSamples, matching_features

# The smoothest displacement field that meets some demands, by Gauss-Newton steps on a grid of nodes.


_SOLVER_ROUNDS = 20
_REACH = 120.0  # mm: longer waves are held back by their slope, and shorter ones by their curvature


@dataclass(frozen=True, eq=False)
class Pull:
    """A cost near the present field: half its downhill slope (nodes, 3), and half its curvature as a linear map."""

    force: Floats
    stiffness: Callable[[Floats], Floats]

    @classmethod
    def along(cls, at: sparse.csr_array, directions: Floats, gaps: Floats, weights: Floats) -> "Pull":
        """n places, which `at` interpolates, should each move by `gaps` along their (n, 3) `directions`."""
        directions, back = directions.astype(np.float32), at.T
        pushes = directions * weights[:, None].astype(np.float32)
        force = back @ (pushes * gaps[:, None].astype(np.float32))
        return cls(force, lambda step: back @ (pushes * dot_products(directions, at @ step)[:, None]))


class Demand(Protocol):
    def pull(self, vectors: Floats) -> Pull:
        """For the field's (nodes, 3) vectors."""


def normal_turns(vectors: Floats, grid: Grid) -> Floats:
    """(nodes, 3, 3) the inverse transpose of the Jacobian of (nodes, 3) vectors, on a grid along the axes."""
    slopes = np.gradient(vectors.reshape(*grid.shape, 3), *grid.spacing.tolist(), axis=(2, 1, 0))
    a, b, c = (slope.reshape(-1, 3) + axis for slope, axis in zip(slopes, np.eye(3, dtype=np.float32), strict=True))
    cofactors = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)], axis=2)
    return cofactors / np.maximum(dot_products(a, cofactors[..., 0]), 0.2)[:, None, None]


def relaxed(field: DisplacementField, demands: Sequence[Demand], rigidity: float, rounds: int) -> DisplacementField:
    """The field after some steps that lower the demands' costs plus rigidity · ∫ |Δu|² + |∇u|² / reach².

    Cosine waves are that integral's eigenvectors, so the steps are solved for in them.
    """
    grid = field.grid
    cosines = [fft.dct(np.eye(n, dtype=np.float32), norm="ortho", axis=0) for n in grid.shape]
    waves = (2 / h * np.sin(np.pi / 2 * np.arange(n) / n) for n, h in zip(grid.shape, grid.spacing[::-1], strict=True))
    squares = sum(wave**2 for wave in np.ix_(*waves))
    penalty = np.tile(np.ravel(rigidity * grid.voxel_volume * squares * (squares + _REACH**-2)), 3).astype(np.float32)

    def to_waves(vectors: Floats) -> Floats:
        return apply_along_axes(vectors.T.reshape(3, *grid.shape), cosines).ravel()

    def to_nodes(amounts: Floats) -> Floats:
        return apply_along_axes(amounts.reshape(3, *grid.shape), [c.T for c in cosines]).reshape(3, -1).T.copy()

    def step_for(pulls: list[Pull], amounts: Floats) -> Floats:
        def resistance(vectors: Floats) -> Floats:
            return sum((pull.stiffness(vectors) for pull in pulls[1:]), pulls[0].stiffness(vectors))

        usual = np.abs(resistance(np.ones_like(pulls[0].force))).mean() + 1e-12
        system, guide = (
            LinearOperator((amounts.size,) * 2, action, dtype=np.float32)
            for action in (lambda x: to_waves(resistance(to_nodes(x))) + penalty * x, lambda x: x / (penalty + usual))
        )
        force = to_waves(np.sum([pull.force for pull in pulls], axis=0)) - penalty * amounts
        return cg(system, force, M=guide, rtol=0.05, maxiter=_SOLVER_ROUNDS)[0]

    vectors = field.vectors.reshape(-1, 3).astype(np.float32)
    amounts = to_waves(vectors)
    for _ in range(rounds):
        amounts += step_for([demand.pull(vectors) for demand in demands], amounts)
        vectors = to_nodes(amounts)
    return DisplacementField(vectors.reshape(*grid.shape, 3), grid)


# What surfaces and landmarks demand of a field.


_SURFACE_WEIGHT = 500  # of the whole surface, in landmarks
_LANDMARK_TOLERANCE = 3.0  # mm past which a pair counts linearly, as it may be a mismatch


class SurfaceTerm:
    """One surface should land on the other. Only gaps across it count, so it is free to slide.

    Gaps past `tolerance` mm count linearly.
    """

    def __init__(self, start: SurfaceSamples, end: SurfaceSamples, grid: Grid, tolerance: float) -> None:
        self._start, self._end, self._grid, self._tolerance = start, end, grid, tolerance
        self._weight = _SURFACE_WEIGHT / (len(start.points) + len(end.points))
        self._at, self._reach = linear_weights(grid, start.points), 3 * tolerance
        self._tree = kd_tree(end.features(self._reach))

    def pull(self, vectors: Floats) -> Pull:
        start, end = self._start, self._end
        moved = start.points + self._at @ vectors
        turns = (self._at @ normal_turns(vectors, self._grid).reshape(-1, 9)).reshape(-1, 3, 3)
        normals = unit_vectors(np.einsum("nij,nj->ni", turns, start.normals))
        places = matching_features(moved, normals, start.structures, self._reach)
        ahead, behind = self._tree.query(places, eps=0.5)[1], kd_tree(places).query(self._tree.data, eps=0.5)[1]
        ours, theirs = np.r_[np.arange(len(moved)), behind], np.r_[ahead, np.arange(len(behind))]
        directions = unit_vectors(normals[ours] + end.normals[theirs])
        gaps = dot_products(end.points[theirs] - moved[ours], directions)
        valid = (dot_products(normals[ours], end.normals[theirs]) > 0) & ~start.on_border[ours] & ~end.on_border[theirs]
        valid &= end.inside_scan(moved)[ours]
        return Pull.along(self._at[ours], directions, gaps, self._weight * valid / np.hypot(1, gaps / self._tolerance))


class LandmarkTerm:
    """The (n, 3) points `start` should land on `end`."""

    def __init__(self, start: Floats, end: Floats, grid: Grid) -> None:
        self._at, self._moves = linear_weights(grid, start), (end - start).astype(np.float32)

    def pull(self, vectors: Floats) -> Pull:
        gaps, back = self._moves - self._at @ vectors, self._at.T
        weights = 1 / np.hypot(1, lengths(gaps) / _LANDMARK_TOLERANCE)[:, None]
        return Pull(back @ (weights * gaps), lambda step: back @ (weights * (self._at @ step)))


def surface_gap(start: SurfaceSamples, end: SurfaceSamples, moved: Floats) -> float:
    """The mean distance in mm across the surface `end`, from the samples of `start` at their `moved` places."""
    nearest = kd_tree(end.features(3.0)).query(matching_features(moved, start.normals, start.structures, 3.0))[1]
    valid = ~start.on_border & ~end.on_border[nearest] & end.inside_scan(moved)
    gaps = np.abs(dot_products(end.points[nearest] - moved, end.normals[nearest]))
    return float(gaps[valid].mean()) if valid.any() else np.inf


# What two CTs demand of a field: that vessels land on vessels, whatever air has left between them.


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
    def of(cls, ct: sitk.Image, lungs: Sequence[StructureSurface]) -> "Air":
        scan = grid_of(ct)
        indices, margin = scan.indices(np.vstack([lung.mesh.points for lung in lungs])), 4 * _WALL / scan.spacing + 1
        low = (indices.min(axis=0) - margin).clip(0).astype(int)
        high = np.minimum(indices.max(axis=0) + margin + 1, scan.size).astype(int)
        hu = np.nan_to_num(sitk.GetArrayViewFromImage(ct)[tuple(map(slice, low[::-1], high[::-1]))].astype(np.float32))
        box = scan.subgrid(low.astype(float), hu.shape[::-1])
        if (box.spacing < _FINEST / 1.2).any():
            hu, box = _coarser(hu, box, _FINEST, 0.4)
        inside = np.any([Mask.from_mesh(lung.mesh, box).inside for lung in lungs], axis=0)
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
            steepest = np.sort(np.argpartition(-dot_products(slopes, slopes), _MOST_SAMPLES)[:_MOST_SAMPLES])
            chosen, slopes = chosen[steepest], slopes[steepest]
        # An edge is also blurred differently in each phase, so its misfit grows with its slope.
        steepness = dot_products(slopes, slopes)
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
        return Pull(force, blockwise_product(curvature))

    def _around(self, values: Floats) -> Floats:
        """(nodes,) sums of the samples' values about each node."""
        return gaussian_blur((self._at.T @ values).reshape(self._grid.shape), _NEIGHBOURHOOD).ravel() + np.float32(1e-6)


def _places(grid: Grid, spacing: float) -> list[Floats]:
    """The indices along k, j and i of voxels that are at least `spacing` mm apart."""
    return [np.arange(0, n - 0.999, max(spacing / h, 1)) for n, h in zip(grid.shape, grid.spacing[::-1], strict=True)]


def _coarser(values: Floats, grid: Grid, spacing: float, blur: float) -> tuple[Floats, Grid]:
    """On voxels of at least `spacing` mm, under a Gaussian of `blur` times that."""
    axes = zip(_places(grid, spacing), grid.shape, blur * spacing / grid.spacing[::-1], strict=True)
    values = apply_along_axes(values, [gaussian_matrix(*axis) for axis in axes])
    return values, grid.subgrid(np.zeros(3), values.shape[::-1], np.maximum(spacing / grid.spacing, 1))


# The field between two phases of one patient, from their surfaces, CTs and landmarks, coarse to fine.


_MARGIN = 25.0  # mm of grid around the lungs


@dataclass(frozen=True, eq=False)
class Phase:
    """One moment of a breath: the `lungs`' surfaces, the CT if there is one, and the grid of the CT or mask."""

    lungs: Sequence[StructureSurface]
    ct: sitk.Image | None = None
    scan: Grid | None = None

    @cached_property
    def samples(self) -> SurfaceSamples:
        return SurfaceSamples.from_surfaces(self.lungs, 6000)

    @cached_property
    def air(self) -> Air | None:
        return None if self.ct is None else Air.of(self.ct, self.lungs)

    @property
    def corners(self) -> Floats:
        """(n, 3) points whose box holds all that was scanned."""
        return self.samples.points if self.scan is None else self.scan.corners()

    @property
    def litres(self) -> float:
        return sum(lung.mesh.volume for lung in self.lungs) / 1e6


@dataclass(frozen=True)
class ResolutionLevel:
    """Lengths are in mm.

    Attributes:
        spacing: of the field's nodes.
        samples: of each lung's surface.
        tolerance: the gap between the surfaces past which it counts linearly.
        rigidity: the weight of bending against a landmark's squared miss.
        detail: the size of voxel at which the CTs are compared; None leaves them out.
        rounds: Gauss-Newton steps.
    """

    spacing: float
    samples: int
    tolerance: float
    rigidity: float
    detail: float | None
    rounds: int


LEVELS = (
    ResolutionLevel(30, 400, 8, 100, None, 6),
    ResolutionLevel(20, 800, 4, 10, None, 4),
    ResolutionLevel(20, 800, 3, 3, 6, 8),
    ResolutionLevel(14, 1500, 2, 1, 4, 8),
    ResolutionLevel(10, 1500, 1.5, 1, 2.5, 8),
    ResolutionLevel(7, 1500, 1, 1, 1.5, 6),
)


def field_between(
    start: Phase, end: Phase | None, landmarks: tuple[Floats, Floats] | None = None, progress: Progress = no_progress
) -> DisplacementField:
    """The field, without folds, that moves the lungs of `start` onto those of `end`, and landmarks onto theirs.

    Only the lungs steer it, so it slides along the chest wall. Outside them it just continues smoothly.
    """
    shift = np.zeros(3)
    if landmarks is not None:
        shift = np.median(landmarks[1] - landmarks[0], axis=0)
    elif end is not None and not (start.samples.on_border.any() or end.samples.on_border.any()):
        shift = end.samples.points.mean(axis=0) - start.samples.points.mean(axis=0)
    field = DisplacementField(shift.reshape(1, 1, 1, 3), Grid.around(np.zeros((1, 3)), 1, 0))
    images = (start.air, end.air) if end is not None and start.air and end.air else None
    levels = LEVELS if images else LEVELS[:-1]
    for done, level in enumerate(levels):
        progress("Registering the phases", done, len(levels))
        grid = Grid.around(start.samples.points, level.spacing, _MARGIN)
        demands: list[Demand] = [] if landmarks is None else [LandmarkTerm(*landmarks, grid)]
        if end is not None:
            ours, theirs = (phase.samples.subsampled(level.samples) for phase in (start, end))
            demands.append(SurfaceTerm(ours, theirs, grid, level.tolerance))
        if images and level.detail:
            demands.append(Vessels(images[0].at(level.detail), images[1].at(level.detail), grid))
        field = relaxed(DisplacementField.from_map(field, grid), demands, level.rigidity, level.rounds).without_folds()
    progress("Registering the phases", len(levels), len(levels))
    return field
