"""A kernel density on a model's leading coefficients, with the standard normal on the rest (docs/density.md)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, dot_products


@dataclass(frozen=True, eq=False)
class Density:
    """An even mixture of Gaussians over the first d coefficients, which are in standard deviations.

    Attributes:
        centres: (n, d).
        widths: (d,) each kernel's standard deviation.

    Example:
        >>> model.density.log(model.coefficients(shape))
    """

    centres: Floats
    widths: Floats

    @classmethod
    def gaussian(cls) -> "Density":
        """The model's own standard normal, as a density of one kernel."""
        return cls(np.zeros((1, 1)), np.ones(1))

    def log(self, coefficients: ArrayLike) -> Floats:
        """log P of (..., k) coefficients. It is summed in logarithms, so it is finite however far they lie."""
        given = np.asarray(coefficients, float)
        rest = given[..., len(self.widths) :]
        scale = np.log(len(self.centres)) + np.log(self.widths).sum() + given.shape[-1] / 2 * np.log(2 * np.pi)
        return np.logaddexp.reduce(self._exponents(given), axis=-1) - dot_products(rest, rest) / 2 - scale

    def gradient(self, coefficients: ArrayLike) -> Floats:
        """(..., k) ∇ log P."""
        given = np.asarray(coefficients, float)
        centre, spread = self.bound(given)
        return (centre - given) / spread**2

    def bound(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """The centre (..., k) and deviations (k,) of the Gaussian that touches log P from below at the coefficients.

        Whatever raises that Gaussian raises P, so with it for a prior every solve is linear and needs no step size.
        """
        count = len(self.widths)
        centre, spread = np.zeros(coefficients.shape), np.ones(coefficients.shape[-1])
        exponents = self._exponents(coefficients)
        pulls = np.exp(exponents - exponents.max(axis=-1, keepdims=True))
        centre[..., :count], spread[:count] = pulls @ self.centres / pulls.sum(axis=-1, keepdims=True), self.widths
        return centre, spread

    def leading(self, count: int) -> "Density":
        """The marginal density of at most `count` coefficients."""
        return Density(self.centres[:, :count], self.widths[:count])

    def _exponents(self, coefficients: Floats) -> Floats:
        here, centres = coefficients[..., : len(self.widths)] / self.widths, self.centres / self.widths
        return here @ centres.T - (dot_products(here, here)[..., None] + dot_products(centres, centres)) / 2
