"""Conditioning of Gaussian coefficients on linear observations (Bayesian linear regression).

The k coefficients c have independent Gaussian priors with means m and precisions p. The n observations are

    values = design @ c + error,

where the errors are independent and Gaussian with the variance `noise`. The posterior of c is then Gaussian:

    precision = designᵀ @ design / noise + diag(p)
    mean = precision⁻¹ @ (designᵀ @ values / noise + p · m)

Posterior shape models, the prediction of missing points, the fitting solver and the prediction of motion all use
these equations. Observations of unequal accuracy are first divided by their standard deviations, so that `noise` is 1.

SciPy is imported inside the functions, because loading and sampling a model must not wait for it.
"""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The Gaussian distribution of k coefficients, given the observations.

    Attributes:
        mean: (k,) the most probable coefficients.
        precision: (k, k) the inverse of their covariance.
        cholesky: (k, k) the upper triangular matrix U for which precision = Uᵀ @ U.
        squared_distance: the squared Mahalanobis distance of the observed values from what the prior predicted.
        observations: the number of observed values, which is also the expected value of `squared_distance`.
    """

    mean: Floats
    precision: Floats
    cholesky: Floats
    squared_distance: float
    observations: int

    def covariance_root(self) -> Floats:
        """Return the symmetric (k, k) matrix R for which the covariance is R @ R.

        Of all square roots, the symmetric one mixes the modes least, so each column stays close to its own mode.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(self.precision)
        return eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T

    def covariance_factor(self, design: Floats) -> Floats:
        """Return the (k, n) matrix W for which Wᵀ @ W is the covariance of the n quantities `design @ c`.

        The norms of its columns are the posterior standard deviations of those quantities.
        """
        from scipy.linalg import solve_triangular

        return solve_triangular(self.cholesky, design.T, trans="T", check_finite=False)

    def student_t_scale(self, degrees_of_freedom: float) -> float:
        """Return the factor on the posterior's scale matrix if prior and noise follow one Student's t distribution.

        The factor is above 1 if the observations are further from the prior than expected, and below 1 if nearer.
        """
        return (degrees_of_freedom + self.squared_distance) / (degrees_of_freedom + self.observations)


def condition(
    design: Floats,
    values: Floats,
    noise: float = 1.0,
    *,
    prior_mean: Floats | float = 0.0,
    prior_precisions: Floats | float = 1.0,
    damping: float = 0.0,
) -> Posterior:
    """Return the posterior of the coefficients c, given that `design @ c` was observed to be `values`.

    Args:
        design: (n, k) how much each coefficient changes each observation. With n = 0 the result is the prior.
            Products with it are computed in its own precision, so float32 is about twice as fast but needs `damping`.
        values: (n,) the observations.
        noise: the variance of each observation's error. It must be positive.
        prior_mean: (k,) the mean of the coefficients before the observations.
        prior_precisions: (k,) their inverse variances, all positive. A very small one leaves a coefficient free.
        damping: the fraction by which the diagonal of designᵀ @ design is raised, as in Levenberg-Marquardt.
            It keeps the matrix positive definite in spite of the rounding errors of float32.
    """
    from scipy.linalg import cho_solve, cholesky

    precision = (design.T @ design).astype(float, copy=False)
    information = (values.astype(design.dtype, copy=False) @ design).astype(float, copy=False)
    if noise != 1:  # The fitting solver has unit noise, and it calls this function hundreds of times.
        precision /= noise
        information /= noise

    diagonal = np.einsum("ii->i", precision)  # This is a view, so the next two lines change the matrix.
    diagonal *= 1 + damping
    diagonal += prior_precisions
    prior_information = np.broadcast_to(prior_precisions * prior_mean, information.shape)
    information += prior_information

    upper = cholesky(precision, check_finite=False)
    mean = cho_solve((upper, False), information, check_finite=False)
    # This is the minimum over c of |values - design @ c|² / noise + Σ p · (c - m)², which the mean attains.
    squared_distance = values @ values / noise + np.sum(prior_information * prior_mean) - mean @ information
    return Posterior(mean, precision, upper, float(squared_distance), observations=len(values))


def mean_with_unknown_noise(design: Floats, values: Floats, noise_candidates: Floats) -> Floats:
    """Return the (k,) posterior mean of standard normal coefficients, at the noise of highest marginal likelihood.

    The result is `condition(design, values, noise).mean` for the best of the (m,) variances `noise_candidates`.
    Before they are observed, the (n,) values are Gaussian with the covariance S = design @ designᵀ + noise · I, and
    the mean equals designᵀ @ S⁻¹ @ values. The noise only shifts the eigenvalues of S. So one eigendecomposition gives
    the likelihood of every candidate and also the mean, which is fast if the observations are few.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
    components = values @ eigenvectors
    variances = eigenvalues + noise_candidates[:, None]
    negative_log_likelihoods = (components**2 / variances + np.log(variances)).sum(axis=1) / 2
    best = negative_log_likelihoods.argmin()
    return eigenvectors @ (components / variances[best]) @ design
