"""A kernel density on the leading coefficients of a model, with the standard normal on the others.

The method is that of Lewis, Mostafavi, Sosinsky, Martone and West, "Shape priors by kernel density modeling of PCA
residual structure" (see docs/methods/density.md). This module evaluates a density, and needs only NumPy so that a
model loads quickly. `density_learning` estimates one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, dot_products


@dataclass(frozen=True, eq=False, repr=False)
class Density:
    """A mixture of n equally weighted Gaussian kernels over the first d coefficients.

    Coefficients are in standard deviations of their modes. The methods take all k ≥ d coefficients of a model.

    Attributes:
        centres: (n, d) the centre of each kernel.
        widths: (d,) the standard deviation of every kernel along each mode.
    """

    centres: Floats
    widths: Floats

    def __repr__(self) -> str:
        return f"Density({len(self.centres)} kernels on {len(self.widths)} modes)"

    @classmethod
    def gaussian(cls) -> "Density":
        """Return the standard normal distribution, as a density with one kernel."""
        return cls(np.zeros((1, 1)), np.ones(1))

    def log(self, coefficients: ArrayLike) -> Floats:
        """Return the (...) log density, log P, of (..., k) coefficients.

        The kernels are summed in logarithms, so the result is finite however far the coefficients are from them.
        """
        values = np.asarray(coefficients, float)
        trailing = values[..., len(self.widths) :]
        log_mixture = np.logaddexp.reduce(self._kernel_exponents(values), axis=-1)
        log_normalizer = np.log(len(self.centres)) + np.log(self.widths).sum()
        log_normalizer += values.shape[-1] / 2 * np.log(2 * np.pi)
        return log_mixture - dot_products(trailing, trailing) / 2 - log_normalizer

    def gradient(self, coefficients: ArrayLike) -> Floats:
        """Return the (..., k) gradient of log P at (..., k) coefficients."""
        values = np.asarray(coefficients, float)
        centre, deviations = self.gaussian_lower_bound(values)
        return (centre - values) / deviations**2

    def gaussian_lower_bound(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """Return the (..., k) centre and (k,) standard deviations of a Gaussian lower bound on P.

        The bound touches P at the (..., k) coefficients, as in the EM algorithm, and its centre is the mean shift
        point. Any step that raises the bound also raises P. A solver that uses it as its prior therefore has a linear
        problem, and needs no step size.
        """
        modes = len(self.widths)
        exponents = self._kernel_exponents(coefficients)
        kernel_weights = np.exp(exponents - exponents.max(axis=-1, keepdims=True))
        centre = np.zeros(coefficients.shape)
        centre[..., :modes] = kernel_weights @ self.centres / kernel_weights.sum(axis=-1, keepdims=True)
        deviations = np.ones(coefficients.shape[-1])
        deviations[:modes] = self.widths
        return centre, deviations

    def leading(self, count: int) -> "Density":
        """Return the marginal density of the first `count` coefficients."""
        return Density(self.centres[:, :count], self.widths[:count])

    def _kernel_exponents(self, coefficients: Floats) -> Floats:
        """Return the (..., n) exponents −|c − centre|² / 2 of the kernels, with distances in kernel widths."""
        scaled = coefficients[..., : len(self.widths)] / self.widths
        centres = self.centres / self.widths
        return scaled @ centres.T - (dot_products(scaled, scaled)[..., None] + dot_products(centres, centres)) / 2
