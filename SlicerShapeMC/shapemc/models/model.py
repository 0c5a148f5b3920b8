"""The one statistical model: a Gaussian of low rank over a domain."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, Ints, Seed
from shapemc.errors import InputError
from shapemc.geometry.affine import Align
from shapemc.models.density import Density
from shapemc.models.domain import Domain
from shapemc.parallel import one_blas_thread


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Instances are mean + basis @ (√variances · coefficients), with standard normal coefficients.

    Shapes given to its verbs are in the model's own frame: none of them looks for a pose.

    Attributes:
        mean: (points, dims), in LPS mm for anatomy.
        basis: (points * dims, k) orthonormal modes.
        variances: (k,) in mm², largest first.
        noise: the variance of each value that the modes leave out, in mm².
        domain: the faces, parts, positions, structures and atlas.
        align: the pose that was removed from the training samples.
        scores: (N, k) the training samples' coefficients, if known.
        settings: the options that made the model, as JSON values.
        density: a kernel density on the leading coefficients, for fitting, correcting and editing.

    Example:
        >>> deep_breath = model.instance([2.0])  # two standard deviations along the first mode
    """

    mean: Floats
    basis: Floats
    variances: Floats
    noise: float = 0.0
    domain: Domain = field(default_factory=Domain)
    align: Align = "none"
    scores: Floats | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    density: Density | None = None

    def __repr__(self) -> str:
        return f"Model({len(self.mean)} points, {self.mean.shape[1]} values each, {self.rank} modes)"

    @property
    def rank(self) -> int:
        return len(self.variances)

    @property
    def deviations(self) -> Floats:
        """(k,) standard deviations of the modes."""
        return np.sqrt(self.variances)

    @property
    def shares(self) -> Floats:
        """(k,) each mode's share of all the variance, with the noise."""
        return self.variances / (self.variances.sum() + self.noise * self.mean.size)

    @property
    def prior(self) -> Density:
        """The density of the coefficients: the standard normal, unless the model has its own."""
        return self.density or Density.gaussian()

    def instance(self, coefficients: ArrayLike = ()) -> Floats:
        """The (..., points, dims) shape at (..., ≤ k) coefficients in standard deviations; the rest are zero."""
        given = np.atleast_1d(np.asarray(coefficients, dtype=float))
        count = given.shape[-1]
        if count > self.rank:
            raise InputError(f"Got {count} coefficients for a model with {self.rank} modes. Give at most that many.")
        offsets = (given * self.deviations[:count]).astype(self.basis.dtype) @ self.basis[:, :count].T
        return self.mean + offsets.reshape(*given.shape[:-1], *self.mean.shape)

    def coefficients(self, shape: ArrayLike) -> Floats:
        """The (..., k) coefficients nearest to a (..., points, dims) shape; where it has NaN, the most probable."""
        values = np.asarray(shape, dtype=float)
        if values.shape[-2:] != self.mean.shape:
            raise InputError(f"Got an array of shape {values.shape}, but the model's shapes are {self.mean.shape}.")
        if np.isinf(values).any():
            raise InputError("The shape holds infinite values. Mark points that were not seen with NaN.")
        offsets = np.subtract(values, self.mean, out=np.empty(values.shape, self.basis.dtype)).reshape(
            -1, self.mean.size
        )
        result = offsets @ self.basis / self.deviations
        for row in np.flatnonzero(np.isnan(result[:, 0])):
            seen = np.flatnonzero(~np.isnan(offsets[row]))
            result[row] = self._condition(seen, offsets[row, seen], self.noise)[0]
        return result.reshape(*values.shape[:-2], self.rank)

    def project(self, shape: ArrayLike) -> Floats:
        """The instance nearest to a (..., points, dims) shape, with any NaN points predicted."""
        return self.instance(self.coefficients(shape))

    def sample(self, count: int = 1, *, seed: Seed = 0) -> Floats:
        """(count, points, dims) random instances."""
        return self.instance(np.random.default_rng(seed).standard_normal((count, self.rank)))

    def variability(self) -> Floats:
        """(points,) the root mean square distance of each point from its mean."""
        per_value = np.einsum("ik,ik,k->i", self.basis, self.basis, self.variances)
        return np.sqrt(per_value.reshape(self.mean.shape).sum(axis=1))

    def posterior(self, indices: ArrayLike, targets: ArrayLike, noise: float = 1.0) -> "Model":
        """The model given that the points `indices` (n,) were seen at `targets` (n, dims), with variance `noise`."""
        (known, values), dims = self.checked_points(indices, targets), self.mean.shape[1]
        if not noise >= 0:
            raise InputError(f"noise is a variance and cannot be {noise}.")
        rows = (known[:, None] * dims + np.arange(dims)).ravel()
        centre, root = self._condition(rows, (values - self.mean[known]).ravel(), noise)
        with one_blas_thread():
            turn, deviations, _ = np.linalg.svd(self.deviations[:, None] * root)
        basis = self.basis @ turn.astype(self.basis.dtype)
        return replace(
            self, mean=self.instance(centre), basis=basis, variances=deviations**2, scores=None, density=None
        )

    def checked_points(self, indices: ArrayLike, targets: ArrayLike) -> tuple[Ints, Floats]:
        """A user's point numbers (n,) and their targets (n, dims) as arrays, if they suit the model."""
        points, dims = self.mean.shape
        known, values = np.atleast_1d(indices), np.atleast_2d(np.asarray(targets, dtype=float))
        if known.ndim != 1 or known.dtype.kind not in "iu" or ((known < 0) | (known >= points)).any():
            raise InputError(f"indices must be whole numbers from 0 to {points - 1}, not {known}.")
        if values.shape != (len(known), dims) or not np.isfinite(values).all():
            raise InputError(f"targets must be {len(known)} × {dims} finite numbers; got an array of {values.shape}.")
        return known, values

    def truncate(self, rank: int) -> "Model":
        """The model with at most `rank` modes; the variance of the others moves into the noise."""
        if rank < 1:
            raise InputError(f"rank must be at least 1, not {rank}.")
        return replace(
            self,
            basis=np.ascontiguousarray(self.basis[:, :rank]),
            variances=self.variances[:rank],
            noise=self.noise + float(self.variances[rank:].sum()) / self.mean.size,
            scores=None if self.scores is None else self.scores[:, :rank],
            density=None if self.density is None else self.density.leading(rank),
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write a `.shapemc` file, which `shapemc.load` reads."""
        from shapemc.io.model_file import save

        save(self, path)

    def plot(self, coefficients: ArrayLike = (), *, screenshot: str | PathLike[str] | None = None) -> None:
        """Open a pyvista window with mode sliders that start at `coefficients`, or save its picture with no display."""
        from shapemc.report.window import plot

        plot(self, coefficients, screenshot)

    @one_blas_thread()
    def _condition(self, rows: ArrayLike, offsets: Floats, noise: float) -> tuple[Floats, Floats]:
        """The coefficients' mean (k,) and a (k, k) root of their covariance, given offsets from the mean at `rows`."""
        modes = self.basis[np.asarray(rows)] * self.deviations
        noise = max(noise, 1e-10 * self.variances[0])  # exact observations still need a solvable system
        strengths, directions = np.linalg.eigh(modes.T @ modes)
        shrink = 1 / (np.maximum(strengths, 0) + noise)
        return directions @ (shrink * (offsets @ modes @ directions)), directions * np.sqrt(noise * shrink)
