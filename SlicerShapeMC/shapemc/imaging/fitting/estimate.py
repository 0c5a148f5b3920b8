"""A model's pose and coefficients, and the linear step that improves them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, expm, solve_triangular

from shapemc.arrays import Floats, Ints
from shapemc.geometry.alignment import Affine
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model

_FREE_POSE = 1e-2  # the precision of a turn in radians, or a shift in radii: it only keeps the system solvable
_TILT = 0.1  # radians by which patients lie differently


@dataclass(frozen=True, eq=False)
class Estimate:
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

    def improved(self, indices: Ints, directions: Floats, gaps: Floats, precisions: Floats) -> "Estimate":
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

    def drawn_to(self, indices: Ints, targets: Floats, precisions: Floats) -> "Estimate":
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
