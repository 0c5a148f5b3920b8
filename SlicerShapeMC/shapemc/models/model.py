"""The statistical model: a Gaussian distribution of low rank over the values at a set of points.

This is the point distribution model of Cootes and Taylor, with an isotropic noise term as in probabilistic PCA.
Every learning method returns this one class, for shapes, displacement fields and images alike.

Loading and sampling a model need only NumPy. Whatever needs SciPy or VTK is imported inside the method that uses it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, Ints, Seed
from shapemc.errors import InputError
from shapemc.geometry.affine import Align, fit_pose
from shapemc.models.conditioning import Posterior, condition, mean_with_unknown_noise
from shapemc.models.density import Density
from shapemc.models.domain import Domain
from shapemc.parallel import one_blas_thread

if TYPE_CHECKING:
    from shapemc.geometry.mesh import Mesh

ShapeLike: TypeAlias = "ArrayLike | Mesh | Sequence[Mesh]"

HEALTHY_STATISTICS = "healthy_statistics"  # The setting in which `learn` records `Cohort.healthy_statistics`.
COHORT_VARIANCE = "cohort_variance"  # The setting in which `learn` records the total variance of the aligned cases.

# For N cases, these methods give a shape model 1 + c / N times the variance of the cases. The values are each one's c.
# They let a model without that setting, as version 0.2.0 saved them, find the variance of its cohort.
ADDED_VARIANCE = {"pca": 0, "local": 1, "prior": 1, "fem": 2}

# The smallest noise variance, as a fraction of the first mode's variance. Exact observations would give a singular
# system, and this floor keeps its condition number well within double precision.
MIN_RELATIVE_NOISE = 1e-10

# These two settings of `Model.complete` are multiples of the model's mean variance for one value.
# They were set by trial during development.
NOISE_CANDIDATES = np.geomspace(1e-3, 10, 17)  # The noise variances among which the marginal likelihood chooses.
POSE_VARIANCE = 1e3  # The prior variance of a small change of pose. It is so wide that the pose is in effect free.


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A statistical model of shapes, displacement fields or images.

    An instance is mean + basis @ (√variances · coefficients), and the coefficients are standard normal.
    Models come from `build`, `learn` and `load`, and they are never changed: methods return a new one.

    The methods take and return shapes in the model's own frame. Only `complete` also finds a pose.
    A shape is a (points, dims) array or a `Mesh`, with its points in the model's order.

    Args:
        mean: (points, dims) the mean, in LPS mm for anatomy.
        basis: (points * dims, k) the orthonormal modes.
        variances: (k,) the variance of each mode in mm², largest first.
        noise: the variance of each value that the modes do not explain, in mm².
        domain: the faces, parts, positions, structures and atlas.
        align: the pose that was removed from the training cases: "none", "rigid" or "similarity".
        scores: (N, k) the coefficients of the training cases, if they are known.
        settings: the options that the model was made with, as JSON values.
        density: a kernel density on the leading coefficients, which fitting, correcting and editing use.

    Example:
        >>> model = shapemc.load("out")
        >>> shape = model.instance([2.0])  # two standard deviations along the first mode
        >>> mesh = shapemc.Mesh(shape, model.domain.faces)
        >>> round(float(model.coefficients(mesh)[0]), 3)
        2.0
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
        """The number of modes, k."""
        return len(self.variances)

    @property
    def deviations(self) -> Floats:
        """(k,) the standard deviation of each mode, in mm."""
        return np.sqrt(self.variances)

    @property
    def shares(self) -> Floats:
        """(k,) the fraction of the cohort's own variance that lies along each mode. This is the figure to publish.

        A model without `scores` does not know its cohort, and gives `model_shares`. `shares_of` tells which it is.
        """
        if self.cohort_variances is None:
            return self.model_shares
        return self.cohort_variances / max(self._total_cohort_variance(), self.cohort_variances.sum())

    @property
    def shares_of(self) -> Literal["cohort", "model"]:
        """Whose variance `shares` divides."""
        return "model" if self.cohort_variances is None else "cohort"

    @property
    def model_shares(self) -> Floats:
        """(k,) the fraction of the model's variance in each mode. That variance includes its prior and its noise."""
        return self.variances / self._total_model_variance()

    @property
    def cohort_variances(self) -> Floats | None:
        """(k,) the sample variance of the training cases along each mode in mm², or None if they are not known."""
        if self.scores is None or len(self.scores) < 2 or not np.ptp(self.scores, axis=0).any():
            return None
        return self.scores.var(axis=0, ddof=1, dtype=float) * self.variances

    def _total_model_variance(self) -> float:
        return float(self.variances.sum() + self.noise * self.mean.size)

    def _total_cohort_variance(self) -> float:
        """Return the variance of the training cases in mm², with its part outside the modes, or 0 if it is unknown."""
        assert self.scores is not None
        recorded = self.settings.get(COHORT_VARIANCE)
        if isinstance(recorded, int | float):
            return recorded
        added = ADDED_VARIANCE.get(str(self.settings.get("method")))
        if added is None or not self.domain.holds_coordinates(self.mean.shape[1]):
            return 0.0
        return self._total_model_variance() / (1 + added / len(self.scores))

    @property
    def prior(self) -> Density:
        """The density of the coefficients. It is the standard normal unless the model has a kernel density."""
        return self.density or Density.gaussian()

    def instance(self, coefficients: ArrayLike = ()) -> Floats:
        """Return the (..., points, dims) shapes that have the given coefficients.

        Args:
            coefficients: (..., up to k) in standard deviations. Missing ones are zero, so the default gives the mean.
        """
        leading = np.atleast_1d(np.asarray(coefficients, dtype=float))
        count = leading.shape[-1]
        if count > self.rank:
            raise InputError(f"Got {count} coefficients for a model with {self.rank} modes. Give at most that many.")
        # The cast keeps NumPy from converting a large float32 basis to float64.
        weights = (leading * self.deviations[:count]).astype(self.basis.dtype)
        offsets = weights @ self.basis[:, :count].T
        return self.mean + offsets.reshape(*leading.shape[:-1], *self.mean.shape)

    def coefficients(self, shape: ShapeLike) -> Floats:
        """Return the (..., k) coefficients, in standard deviations, of the instance that is nearest to a shape.

        Args:
            shape: (..., points, dims) values, a `Mesh`, or a list of them. NaN marks a point that was not observed.
                A shape with NaN gets the coefficients that are most probable given its other points.
        """
        values = np.asarray(points_of(shape), dtype=float)
        if values.shape[-2:] != self.mean.shape:
            raise InputError(f"Got an array of shape {values.shape}, but the model's shapes are {self.mean.shape}.")
        if np.isinf(values).any():
            raise InputError("The shape holds infinite values. Mark points that were not observed with NaN.")

        # The offsets take the precision of the basis, so that a large float32 basis is not converted.
        offsets = np.subtract(values, self.mean, out=np.empty(values.shape, self.basis.dtype))
        offsets = offsets.reshape(-1, self.mean.size)
        coefficients = offsets @ self.basis / self.deviations
        for incomplete in np.flatnonzero(np.isnan(coefficients[:, 0])):
            observed_rows = np.flatnonzero(~np.isnan(offsets[incomplete]))
            posterior = self._condition(observed_rows, offsets[incomplete, observed_rows], self.noise)
            coefficients[incomplete] = posterior.mean
        return coefficients.reshape(*values.shape[:-2], self.rank)

    def project(self, shape: ShapeLike) -> Floats:
        """Return the (..., points, dims) instance that is nearest to a shape.

        Args:
            shape: (..., points, dims) values, a `Mesh`, or a list of them. Points that are NaN are predicted.
        """
        return self.instance(self.coefficients(shape))

    def sample(self, count: int = 1, *, seed: Seed = 0) -> Floats:
        """Return (count, points, dims) random instances.

        Args:
            count: the number of instances.
            seed: a whole number or a NumPy generator. The same seed gives the same instances.
        """
        return self.instance(np.random.default_rng(seed).standard_normal((count, self.rank)))

    def variability(self) -> Floats:
        """Return the (points,) root mean square distance of each point from its mean position, in mm."""
        value_variances = np.einsum("ik,ik,k->i", self.basis, self.basis, self.variances)
        return np.sqrt(value_variances.reshape(self.mean.shape).sum(axis=1))

    def modes_at(self, indices: Ints) -> Floats:
        """Return the (n * dims, k) movement of the (n,) points `indices` for one standard deviation of each mode."""
        return self._scaled_basis(self._rows_of(indices))

    @one_blas_thread()
    def posterior(self, indices: ArrayLike, targets: ShapeLike, noise: float = 1.0) -> "Model":
        """Return the posterior model: the distribution of the shapes that pass through some known points.

        Args:
            indices: (n,) the numbers of the known points.
            targets: (n, dims) where they were observed, in the model's frame.
            noise: the variance of the error of each observed coordinate, in mm².

        Example:
            >>> model = shapemc.load("out")
            >>> posterior = model.posterior([7], [model.mean[7] + 3], noise=0.5)
            >>> bool(posterior.variability()[7] < model.variability()[7])
            True
        """
        known, values = self.checked_points(indices, targets)
        if not noise >= 0:
            raise InputError(f"noise is a variance and cannot be {noise}.")
        posterior = self._condition(self._rows_of(known), (values - self.mean[known]).ravel(), noise)

        # The singular vectors of a factor of the new covariance rotate the old modes into the new ones.
        factor = posterior.covariance_factor(np.diag(self.deviations)).T
        rotation, deviations, _ = np.linalg.svd(factor)
        basis = self.basis @ with_positive_signs(rotation).astype(self.basis.dtype)
        mean = self.instance(posterior.mean)
        return replace(self, mean=mean, basis=basis, variances=deviations**2, scores=None, density=None)

    @one_blas_thread()
    def complete(self, indices: ArrayLike, targets: ShapeLike) -> Floats:
        """Return the most probable (points, dims) shape given a few of its points, in the frame of those points.

        This is the mean of `posterior` for points whose pose and noise are unknown. `evaluate` scores it as
        "completion". The noise is the level under which the targets are most likely, which treats methods that
        estimate their noise and methods without any, such as PCA, alike.

        Args:
            indices: (n,) the numbers of the known points. Finding a pose needs at least `dims` of them.
            targets: (n, dims) where they were observed. They may have any pose of the kind that `align` names.

        Example:
            >>> model = shapemc.load("out")
            >>> shape = model.instance([1.0, -1.0]) + [100, 0, 0]
            >>> known = np.arange(0, 300, 10)
            >>> bool(np.abs(model.complete(known, shape[known]) - shape).mean() < 1)
            True
        """
        from shapemc.models.pose import alignment_fields

        known, values = self.checked_points(indices, targets)
        if len(known) < self.min_known_points:
            raise InputError(f"Completing a shape needs at least {self.min_known_points} points, not {len(known)}.")
        to_model = fit_pose(values, self.mean[known], self.align)
        offsets = (to_model(values) - self.mean[known]).ravel()

        # A pose that is fitted to few points is inexact, so small changes of pose are estimated with the coefficients.
        value_variance = self.variances.sum() / self.mean.size
        pose_modes = alignment_fields(self.mean, self.align) * np.sqrt(POSE_VARIANCE * value_variance)
        design = np.hstack([self.modes_at(known), pose_modes[known].reshape(offsets.size, -1)])
        parameters = mean_with_unknown_noise(design, offsets, value_variance * NOISE_CANDIDATES)

        shape = self.instance(parameters[: self.rank]) + pose_modes @ parameters[self.rank :]
        return to_model.inverse()(shape)

    @property
    def min_known_points(self) -> int:
        """The smallest number of points from which `complete` can predict a shape."""
        return 1 if self.align == "none" else self.mean.shape[1]

    def truncate(self, rank: int) -> "Model":
        """Return the model with only its leading modes. The variance of the others is added to the noise.

        Args:
            rank: the largest number of modes to keep.
        """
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
        """Write the model to a file that `shapemc.load` reads.

        Args:
            path: the file to write, which ends in `.shapemc`.
        """
        from shapemc.io.model_file import save

        save(self, path)

    def plot(self, coefficients: ArrayLike = (), *, screenshot: str | PathLike[str] | None = None) -> None:
        """Open a pyvista window that shows the model, with a slider for each of the leading modes.

        Args:
            coefficients: where the sliders start, in standard deviations.
            screenshot: an image file to write instead of opening the window. This needs no display.
        """
        from shapemc.report.window import plot

        plot(self, coefficients, screenshot)

    def checked_points(self, indices: ArrayLike, targets: ShapeLike) -> tuple[Ints, Floats]:
        """Return (n,) point numbers and their (n, dims) targets as arrays, or raise `InputError` if they do not fit."""
        points, dims = self.mean.shape
        known = np.atleast_1d(indices)
        values = np.atleast_2d(np.asarray(points_of(targets), dtype=float))
        if known.ndim != 1 or known.dtype.kind not in "iu" or ((known < 0) | (known >= points)).any():
            raise InputError(f"indices must be whole numbers from 0 to {points - 1}, not {known}.")
        if values.shape != (len(known), dims) or not np.isfinite(values).all():
            raise InputError(f"targets must be {len(known)} × {dims} finite numbers; got an array of {values.shape}.")
        return known, values

    def _rows_of(self, indices: Ints) -> Ints:
        """Return the (n * dims,) rows of the basis that belong to (n,) points."""
        dims = self.mean.shape[1]
        return (indices.astype(np.intp)[:, None] * dims + np.arange(dims)).ravel()

    def _scaled_basis(self, rows: Ints) -> Floats:
        """Return (n,) rows of the basis as an (n, k) float64 array, in mm for each standard deviation."""
        return self.basis[rows] * self.deviations.astype(float)

    @one_blas_thread()
    def _condition(self, rows: Ints, offsets: Floats, noise: float) -> Posterior:
        """Return the posterior of the coefficients, given (n,) offsets from the mean at (n,) rows of the basis."""
        noise = max(noise, MIN_RELATIVE_NOISE * float(self.variances[0]))
        return condition(self._scaled_basis(rows), offsets, noise)


def points_of(shape: Any) -> Any:
    """Return the points of a `Mesh`, or of each `Mesh` in a list. Anything else is returned as it is.

    A mesh is recognized by its `points`, because importing the class would import SciPy.
    """
    if isinstance(shape, list | tuple):
        return [getattr(item, "points", item) for item in shape]
    return getattr(shape, "points", shape)


def with_positive_signs(vectors: Floats) -> Floats:
    """Return the columns of an (r, k) matrix, each with the sign that makes its largest entry positive.

    The signs of eigenvectors are arbitrary. With this choice, a mode that a decomposition hardly changes keeps its own.
    """
    largest_entries = vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])]
    return vectors * np.sign(largest_entries)
