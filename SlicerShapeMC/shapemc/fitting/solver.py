"""How far the truth may lie from a fitted instance."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, expm, solve_triangular
from scipy.spatial import KDTree

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from shapemc.registration.surface_samples import SurfaceSamples, matching_features

# A model's pose and coefficients, and the linear step that improves them.


_FREE_POSE = 1e-2  # the precision of a turn in radians, or a shift in radii: it only keeps the system solvable
_TILT = 0.1  # radians by which patients lie differently


@dataclass(frozen=True, eq=False)
class FitState:
    """The instance at `coefficients`, carried into the case's LPS mm by `pose`.

    `root` is the upper Cholesky factor of the precision of the coefficients and the pose, once there was a step.
    An `upright` estimate is held to the model's orientation, as a few points could not tell a turn from a shape.
    """

    model: Model
    pose: Affine
    coefficients: Floats
    root: Floats | None = None
    upright: bool = False

    @cached_property
    def shape(self) -> Floats:
        """(points, dims) in the model's frame."""
        return self.model.instance(self.coefficients)

    @cached_property
    def points(self) -> Floats:
        return self.pose(self.shape)

    @cached_property
    def mesh(self) -> Mesh:
        faces = self.model.domain.faces
        return Mesh(self.points, np.empty((0, 3), int) if faces is None else faces)

    @property
    def radius(self) -> float:
        """The points' root mean square distance from their centre, in the case's mm."""
        return float(np.sqrt(self.points.var(axis=0).sum()))

    @property
    def surprise(self) -> float:
        """−2 log P of the coefficients, up to a constant."""
        return float(-2 * self.model.prior.log(self.coefficients))

    def rows(self, indices: Ints, directions: Floats) -> Floats:
        """(n, k + poses) how far each parameter moves the points `indices` along their (n, dims) directions."""
        model, along = self.model, directions @ self.pose.matrix
        dims, kind = along.shape[1], model.basis.dtype
        values = (dims * indices[:, None] + np.arange(dims)).ravel()
        picks = along.astype(kind).ravel(), values, np.arange(0, along.size + 1, dims)
        bends = sparse.csr_array(picks, shape=(len(along), model.mean.size)) @ model.basis
        bends *= model.deviations.astype(kind)
        centre, radius, generators = self._motions
        turns = np.einsum("gni,ni->ng", (self.shape[indices] - centre) @ generators.swapaxes(1, 2), along)
        return np.concatenate([bends, turns, radius * along], axis=1, dtype=kind)

    def improved(self, indices: Ints, directions: Floats, gaps: Floats, precisions: Floats) -> "FitState":
        """One Gauss-Newton step to the most probable estimate, given that points should move by `gaps` mm."""
        roots, rank = np.sqrt(precisions), self.model.rank
        rows = self.rows(indices, directions * roots[:, None])
        centre, spread = self.model.prior.bound(self.coefficients)
        system, pull = (rows.T @ rows).astype(float), ((roots * gaps).astype(rows.dtype) @ rows).astype(float)
        system[np.diag_indices_from(system)] *= 1 + 1e-5  # more than single precision loses
        system[np.diag_indices_from(system)] += np.r_[spread**-2, np.full(len(system) - rank, _FREE_POSE)]
        pull[:rank] += (centre - self.coefficients) / spread**2
        if self.upright:
            turns, matrix = rank + np.arange(3), self.pose.matrix / np.cbrt(np.linalg.det(self.pose.matrix))
            system[turns, turns] += _TILT**-2
            pull[turns] -= np.tensordot(self._motions[2][:3], matrix) / 2 / _TILT**2
        factor = cho_factor(system, check_finite=False)
        step = cho_solve(factor, pull, check_finite=False)
        pose = self._motion(step[rank:]).then(self.pose)
        return replace(self, pose=pose, coefficients=self.coefficients + step[:rank], root=factor[0])

    def drawn_to(self, indices: Ints, targets: Floats, precisions: Floats) -> "FitState":
        """One step that brings the points `indices` towards (n, dims) targets."""
        dims = targets.shape[1]
        axes, gaps = np.tile(np.eye(dims), (len(indices), 1)), targets - self.points[indices]
        return self.improved(indices.repeat(dims), axes, gaps.ravel(), precisions.repeat(dims))

    def deviations(self, rows: Floats) -> Floats:
        """(n,) the posterior standard deviations of the measures that have these `rows`."""
        return np.linalg.norm(self.whitened(rows), axis=0)

    def whitened(self, rows: Floats) -> Floats:
        """(k + poses, n) a factor W of those measures' posterior covariance WᵀW."""
        return solve_triangular(self.root, rows.T, trans="T", check_finite=False)

    @cached_property
    def _motions(self) -> tuple[Floats, float, Floats]:
        """The shape's centre and radius, and the (g, dims, dims) generators of turning, and of any scaling."""
        axes = np.eye(self.shape.shape[1])
        turns = [np.outer(a, b) - np.outer(b, a) for a, b in combinations(axes, 2)]
        generators = np.array(turns + [axes] * (self.model.align == "similarity"))
        return self.shape.mean(axis=0), float(np.sqrt(self.shape.var(axis=0).sum())), generators

    def _motion(self, step: Floats) -> Affine:
        centre, radius, generators = self._motions
        matrix = expm(np.tensordot(step[: len(generators)], generators, 1))
        return Affine(matrix, centre - matrix @ centre + radius * step[len(generators) :])


# Fitting a model to a surface, with no correspondence given.


POINTS = 2000  # of a structure: as many take part in a fit, and lengths are in units of their spacing
_REACH = 0.8  # how much normals count in finding partners
# Noise, tolerance and pairs for each step, from stiff and forgiving to supple and strict.
_APPROACH = ((6, 3, 300), (4, 2, 300), (3, 1.5, 300), (2, 1, 500))


class ExcludedPoints(NamedTuple):
    """The model's points and the target's samples that a fit must not use."""

    points: Bools
    samples: Bools

    def __or__(self, other: "ExcludedPoints") -> "ExcludedPoints":
        return ExcludedPoints(self.points | other.points, self.samples | other.samples)


@dataclass(frozen=True, eq=False)
class Contacts:
    """Model points paired with samples. Each asks its point to move by `gaps` along `directions`.

    `misses` also counts how far the partners lie side by side and how their normals differ, in mm.
    """

    points: Ints
    samples: Ints
    directions: Floats
    gaps: Floats
    misses: Floats

    def weights(self, tolerance: float, doubt: ExcludedPoints | None) -> Floats:
        """(n,) Geman-McClure weights, which fade out past `tolerance` mm; zero for the pairs in doubt."""
        weights = (1 + (self.misses / tolerance) ** 2) ** -2
        return weights if doubt is None else weights * ~(doubt.points[self.points] | doubt.samples[self.samples])


@dataclass(frozen=True, eq=False)
class FitProblem:
    """A model and the case that it is fitted to."""

    model: Model
    target: SurfaceSamples
    least_unit: float = 0.0

    @cached_property
    def structures(self) -> Ints:
        """(points,) the number of each point's structure."""
        sizes = [len(mesh.points) for mesh in self.model.domain.meshes(self.model.mean)]
        return np.repeat(np.arange(len(sizes)), sizes)

    @cached_property
    def links(self) -> sparse.csr_array:
        """The adjacency of the model's points."""
        return Mesh(self.model.mean, np.asarray(self.model.domain.faces)).adjacency

    @cached_property
    def unit(self) -> float:
        """The spacing in mm of `POINTS` points on a structure of this size: about 7 for a lung."""
        mean = FitState(self.model, Affine.identity(), np.zeros(0)).mesh
        growth = self.target.size / np.sqrt(mean.points.var(axis=0).sum())
        return max(float(growth * np.sqrt(mean.area / POINTS / (self.structures[-1] + 1))), self.least_unit)

    @cached_property
    def tree(self) -> KDTree:
        return kd_tree(self._features)

    @cached_property
    def _features(self) -> Floats:
        return self.target.features(_REACH * self.unit)

    def parts(self) -> list["FitProblem"]:
        """Each structure alone, with all the modes to itself. A small one is segmented no finer than the largest."""
        model, target, parts = self.model, self.target, []
        for number, mesh in enumerate(model.domain.meshes(model.mean)):
            ours, theirs = self.structures == number, target.structures == number
            alone = replace(model, mean=mesh.points, basis=model.basis[ours.repeat(3)], domain=Domain(mesh.faces))
            samples = (
                target.points[theirs],
                target.normals[theirs],
                0 * target.structures[theirs],
                target.on_border[theirs],
            )
            parts.append(FitProblem(alone, SurfaceSamples(*samples, target.scan)))
        return [replace(part, least_unit=max(other.unit for other in parts)) for part in parts]

    def contacts(self, mesh: Mesh, count: int = POINTS) -> Contacts:
        """About `count` pairs a structure in each direction."""
        target, count = self.target, count * (self.structures[-1] + 1)
        ours = matching_features(mesh.points, mesh.point_normals, self.structures, _REACH * self.unit)
        few, some = (np.arange(0, size, max(1, size // count)) for size in (len(ours), len(target.points)))
        few = few[target.inside_scan(mesh.points[few])]
        points = np.r_[few, kd_tree(ours).query(self._features[some], eps=0.5)[1]]
        samples = np.r_[self.tree.query(ours[few], eps=0.5)[1], some]
        offsets, normals = target.points[samples] - mesh.points[points], mesh.point_normals[points]
        directions = unit_vectors(
            normals + target.normals[samples]
        )  # the mean normal cancels the curvature between them
        gaps = dot_products(offsets, directions)
        aside = (lengths(offsets - gaps[:, None] * directions) - mesh.spacing).clip(0)
        misses = np.sqrt(gaps**2 + aside**2 + (0.5 * self.unit * lengths(normals - target.normals[samples])) ** 2)
        # The scan's border says only that the structure reaches at least that far.
        real = ~target.on_border[samples] | ((gaps > 0) & (np.arange(len(gaps)) < len(few)))
        return Contacts(points[real], samples[real], directions[real], gaps[real], misses[real])

    def approach(self, placed: Floats) -> FitState:
        """A stiff fit that no fault can draw far, from a rough guess of the (points, 3)."""
        model, few = self.model, np.arange(0, len(placed), len(placed) // 200 + 1)
        pose = fit_pose(model.mean, placed, "similarity" if model.align == "similarity" else "rigid")
        precisions = np.full(len(few), (3 * self.unit) ** -2)
        estimate = FitState(model, pose, np.zeros(model.rank)).drawn_to(few, placed[few], precisions)
        for noise, tolerance, count in _APPROACH:
            estimate = self.step(estimate, noise, tolerance, count)
        return estimate

    def step(
        self, estimate: FitState, noise: float, tolerance: float, count: int, doubt: ExcludedPoints | None = None
    ) -> FitState:
        """Pair, and solve. `noise` is the error, in units, that each of `POINTS` independent pairs would have."""
        pairs = self.contacts(estimate.mesh, count)
        precisions = pairs.weights(tolerance * self.unit, doubt) * POINTS / (2 * count) / (noise * self.unit) ** 2
        return estimate.improved(pairs.points, pairs.directions, pairs.gaps, precisions)


# How far the truth may lie from a fitted instance.


_90 = 1.645
_SLIDING = 0.1  # of the unseen volume: the error from pairing wrongly, which the posterior takes as given
_CHUNK = 8192


def point_deviations(shown: FitState, wide: FitState) -> Floats:
    """(points,) standard deviations in mm: across the surface or, without faces, along each axis.

    `wide` is an estimate of the same case with at least the modes of the `shown` one. Their difference counts as error.
    """
    (count, dims), offsets = shown.points.shape, shown.points - wide.points
    is_surface = len(wide.mesh.faces) > 0 and dims == 3
    fields = [wide.mesh.point_normals] if is_surface else [np.tile(axis, (count, 1)) for axis in np.eye(dims)]
    variances = np.full(count, wide.model.noise * abs(np.linalg.det(wide.pose.matrix)) ** (2 / dims))
    for directions in fields:
        for rows in np.array_split(np.arange(count), count // _CHUNK + 1):
            spread = wide.deviations(wide.rows(rows, directions[rows]))
            variances[rows] += (spread**2 + dot_products(offsets[rows], directions[rows]) ** 2) / len(fields)
    return np.sqrt(variances)


def volume_interval(estimate: FitState, litres: float, unseen: float) -> tuple[float, float]:
    """The 90% interval about a volume, of which `unseen` litres were predicted; NaN without faces."""
    mesh = estimate.mesh
    if not len(mesh.faces):
        return np.nan, np.nan
    # The volume grows by each point's share of the area, times its move along the normal.
    row = estimate.rows(np.arange(len(mesh.points)), mesh.sum_at_points(mesh.face_vectors) / 3).sum(axis=0)
    reach = _90 * float(np.hypot(estimate.deviations(row[None])[0] / 1e6, _SLIDING * unseen))
    return max(litres - reach, 0.0), litres + reach
