"""The posterior of a shape given a few clicked points, by Gibbs sampling.

It is not known which points of the model were clicked. Matching each click with its nearest point, as ICP does, gives
shapes that are too large, for two reasons. A large surface passes near any point more easily than a small one. And a
person who spreads a few clicks over an organ puts them on its tips and edges, whereas ICP puts most on its flat sides.

So the matches are treated as unknowns with a prior of their own, and two steps alternate in several chains:

1. Given a shape, draw the model's point for each click. A click may also be a stray, which matches no point.
2. Given those points, draw the coefficients and the pose from their Gaussian posterior.

The prior of the matches depends on the style of clicking. Three styles are simulated on random shapes of the model:
on the tips and edges (farthest-point sampling), in the middle of equal regions (k-means), and at random. The distances
between the real clicks say how probable each style is, and the chains are shared among the styles accordingly.

Lengths are in landmark spacings (see `solver`) unless marked as mm. The constants were set by trial, on the
development cases of benchmarks/fitting.py.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from shapemc.arrays import TINY, Bools, Floats, Ints, dot_products
from shapemc.fitting.solver import FitState
from shapemc.geometry.closest_points import kd_tree

CANDIDATE_POINTS = 900  # of the model, which a click can match
CHAINS = 16
BURN_IN = 25  # iterations, in which the noise falls to its final value
KEPT_ITERATIONS = 35
INITIAL_NOISE = 3.0
FINAL_NOISE = 0.7  # covers the distance between the candidate points, and the detail that the model lacks

STRAY_PROBABILITY = 1e-3  # that a click was not meant to lie on the surface
STRAY_REGION = 4.0  # radii of the shape; the side of the cube in which a stray click may lie

# The styles of clicking.
SIMULATED_SHAPES = 100
K_MEANS_ITERATIONS = 3
UNIFORM_SHARE = 0.05  # is mixed into the prior of each style
MIN_CLICKS_FOR_STYLE = 5  # with fewer clicks, all styles are equally probable
STYLE_DEGREES_OF_FREEDOM = 10  # of the Student's t distribution of a style's features, which allows for unusual cases
FEATURE_VARIANCE_FLOOR = 1e-4


class ClickPosterior(NamedTuple):
    """The result of the sampling.

    Attributes:
        state: the posterior mean.
        deviations: (m, k + p) samples of the coefficients and the pose, less their mean.
        is_stray: (n,) true for the clicks that matched no point in most samples.
    """

    state: FitState
    deviations: Floats
    is_stray: Bools


def sample_posterior(start: FitState, clicks: Floats, spacing: float) -> ClickPosterior:
    """Return the posterior given (n, 3) clicks. The pose is linearized at `start`, and `spacing` is in mm."""
    rng = np.random.default_rng(0)
    candidates = _farthest_points(start.points[None], min(CANDIDATE_POINTS, len(start.points)), np.zeros(1, int))[0]

    # A shape is `centre + modes @ z`, where z is standard normal under the prior.
    prior_mean, prior_precisions = start.prior_of_step()
    prior_deviations = prior_precisions**-0.5
    prior_deviations[start.model.rank :] = prior_deviations[start.model.rank :].clip(max=1.0)
    jacobian = start.jacobian(candidates.repeat(3), np.tile(np.eye(3), (len(candidates), 1)))
    origin = clicks.mean(axis=0)
    centre = (start.points[candidates] - origin + (jacobian @ prior_mean).reshape(-1, 3)).astype(np.float32)
    modes = (jacobian * prior_deviations).astype(np.float32)
    clicks = (clicks - origin).astype(np.float32)

    def shapes_of(z: Floats) -> Floats:
        return centre + (z @ modes.T).reshape(len(z), -1, 3)

    random_z = rng.standard_normal((SIMULATED_SHAPES, modes.shape[1]), np.float32)
    random_z[:, start.model.rank :] = 0
    _, nearest_candidates = kd_tree(start.points[candidates]).query(start.points)
    areas = np.bincount(nearest_candidates, start.mesh.point_areas, len(candidates))
    match_priors = _match_priors(shapes_of(random_z), areas / areas.sum(), clicks, rng)
    stray_density = STRAY_PROBABILITY / (STRAY_REGION * start.radius) ** 3

    z = np.tile(-prior_mean / prior_deviations, (CHAINS, 1)).astype(np.float32)
    noises = np.r_[np.geomspace(INITIAL_NOISE, FINAL_NOISE, BURN_IN), np.full(KEPT_ITERATIONS, FINAL_NOISE)] * spacing
    samples = []
    strays = []
    for noise in noises.tolist():
        matches, is_stray = _draw_matches(shapes_of(z), clicks, match_priors, noise, stray_density, rng)
        design = modes.reshape(len(centre), 3, -1)[matches] * (~is_stray[..., None, None] / np.float32(noise))
        gaps = (clicks - centre[matches]) / noise
        z = _draw_unknowns(design.reshape(CHAINS, clicks.size, -1), gaps.reshape(CHAINS, -1), rng)
        samples.append(z)
        strays.append(is_stray)

    steps = prior_mean + np.concatenate(samples[BURN_IN:]) * prior_deviations
    mean_step = steps.mean(axis=0)
    return ClickPosterior(start.moved_by(mean_step), steps - mean_step, np.mean(strays[BURN_IN:], axis=(0, 1)) > 0.5)


def _farthest_points(shapes: Floats, count: int, first: Ints) -> Ints:
    """Return (m, count) points of (m, points, 3) shapes, each farthest from those before it, from the (m,) `first`."""
    rows = np.arange(len(shapes))
    chosen = [first]
    distances = np.full(shapes.shape[:2], np.inf)
    for _ in range(count - 1):
        offsets = shapes - shapes[rows, chosen[-1], None]
        distances = np.minimum(distances, dot_products(offsets, offsets))
        chosen.append(distances.argmax(axis=1))
    return np.stack(chosen, axis=1)


def _match_priors(random_shapes: Floats, areas: Floats, clicks: Floats, rng: np.random.Generator) -> Floats:
    """Return for each chain the (candidates,) probability that a click is on each point.

    Args:
        random_shapes: (m, candidates, 3) random shapes of the model.
        areas: (candidates,) the share of the surface that each point stands for.
        clicks: (n, 3) the real clicks.
        rng: the source of random numbers.
    """
    shape_count = len(random_shapes)
    candidate_count = len(areas)
    on_tips = _farthest_points(random_shapes, len(clicks), rng.choice(candidate_count, shape_count))
    in_regions = _region_centres(random_shapes, areas, on_tips)
    at_random = rng.choice(candidate_count, on_tips.shape, p=areas)
    frequencies = [np.bincount(each.ravel(), minlength=candidate_count) / each.size for each in (on_tips, in_regions)]
    priors = (1 - UNIFORM_SHARE) * np.array([*frequencies, areas]) + UNIFORM_SHARE * areas

    log_densities = np.zeros(len(priors))
    if len(clicks) >= MIN_CLICKS_FOR_STYLE:
        for style, chosen in enumerate((on_tips, in_regions, at_random)):
            simulated = np.take_along_axis(random_shapes, chosen[..., None], axis=1)
            log_densities[style] = _log_density(_spread_features(clicks[None])[0], _spread_features(simulated))
    style_of_chain = np.searchsorted(np.cumsum(softmax(log_densities)), (np.arange(CHAINS) + 0.5) / CHAINS)
    return priors[style_of_chain].astype(np.float32)


def _region_centres(shapes: Floats, areas: Floats, chosen: Ints) -> Ints:
    """Return (m, n) points of (m, points, 3) shapes in the middle of n equal regions, by k-means from `chosen`."""
    centres = np.take_along_axis(shapes, chosen[..., None], axis=1)
    for _ in range(K_MEANS_ITERATIONS):
        regions = _squared_distances(centres, shapes).argmin(axis=1)
        weights = (regions[:, None] == np.arange(chosen.shape[1])[:, None]) * areas.astype(np.float32)
        centres = weights @ shapes / np.maximum(weights.sum(axis=2, keepdims=True), TINY)
    return _squared_distances(centres, shapes).argmin(axis=2)


def _spread_features(clicks: Floats) -> Floats:
    """Return (m, features) logarithms of lengths that describe how (m, n, 3) clicks are spread."""
    distances = np.sqrt(np.sort(_squared_distances(clicks, clicks).clip(0), axis=2))
    nearest = distances[..., 1]
    farthest = distances[..., -1]
    summaries = [nearest.mean(1), nearest.min(1), nearest.max(1), farthest.mean(1), farthest.max(1)]
    features = np.column_stack([*summaries, clicks.std(axis=1)])
    # The added length keeps two clicks on one spot from giving an infinite feature.
    return np.log(features + nearest.mean(axis=1, keepdims=True) / 10 + TINY)


def _log_density(features: Floats, samples: Floats) -> float:
    """Return the log-density of (d,) features under a Student's t distribution of (m, d) samples."""
    covariance = np.cov(samples.T) + FEATURE_VARIANCE_FLOOR * np.eye(len(features))
    offset = features - samples.mean(axis=0)
    squared_distance = offset @ np.linalg.solve(covariance, offset)
    misfit = (STYLE_DEGREES_OF_FREEDOM + len(features)) * np.log1p(squared_distance / STYLE_DEGREES_OF_FREEDOM)
    return float(-(np.linalg.slogdet(covariance).logabsdet + misfit) / 2)


def _squared_distances(first: Floats, second: Floats) -> Floats:
    """Return the (..., m, n) squared distances between (..., m, 3) and (..., n, 3) points."""
    squared_distances = -2 * first @ second.swapaxes(-1, -2)
    squared_distances += dot_products(first, first)[..., None]
    squared_distances += dot_products(second, second)[..., None, :]
    return squared_distances


def _draw_matches(
    shapes: Floats, clicks: Floats, priors: Floats, noise: float, stray_density: float, rng: np.random.Generator
) -> tuple[Ints, Bools]:
    """Return for each of the (chains, n) clicks a random point of its (candidates, 3) shape, and whether it strays."""
    # The limit keeps the exponential from numbers so small that arithmetic with them is slow.
    exponents = np.maximum(_squared_distances(clicks, shapes) / (-2 * noise**2), -50)
    weights = np.exp(exponents) * priors[:, None]
    cumulative = np.cumsum(weights, axis=2)
    totals = cumulative[..., -1]
    draws = rng.random(totals.shape, np.float32) * (totals + stray_density * (2 * np.pi * noise**2) ** 1.5)
    matches = np.count_nonzero(cumulative < draws[..., None], axis=2)
    return matches % priors.shape[1], matches == priors.shape[1]


def _draw_unknowns(design: Floats, gaps: Floats, rng: np.random.Generator) -> Floats:
    """Return a (chains, u) posterior sample of standard normal unknowns, given (chains, n) gaps with unit noise.

    By Matheron's rule, a sample of the prior becomes one of the posterior if it is moved by the regression on the
    difference between the true gaps and its own. That needs only an (n, n) system, which is small for a few clicks.
    """
    chains, count, unknowns = design.shape
    prior_sample = rng.standard_normal((chains, unknowns, 1), np.float32)
    differences = gaps[..., None] - design @ prior_sample - rng.standard_normal((chains, count, 1), np.float32)
    covariance = design @ design.swapaxes(1, 2) + np.eye(count, dtype=np.float32)
    return (prior_sample + design.swapaxes(1, 2) @ np.linalg.solve(covariance, differences))[..., 0]
