"""Conditioning one patient's breath on what was measured: tracked points, the diaphragm and the tidal volume.

1. Estimate the depth of the breath, and whether the patient was shifted between the scans that gave the tracked points
   (`estimate_size`). A tidal volume gives the depth directly. Otherwise each depth on a grid is weighted by its prior
   probability and by the marginal likelihood of the measurements.
2. Write each measurement as a linear equation in the coefficients of the breath of that size, and condition the
   coefficients on the equations (`condition_breath`). The first coefficient refines the depth.
"""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.models.conditioning import Posterior, condition
from shapemc.motion.depth import QUIET_DEPTH, QUIET_DEPTH_SPREAD, BreathSize, Patterns, TrainingBreaths, typical_depth
from shapemc.motion.fields import PointMotion
from shapemc.motion.phases import MM3_PER_LITRE
from shapemc.motion.quiet_breathing import SUPERIOR, volume_gradient

# The settings below were set by trial during development.
CANDIDATE_DEPTHS = np.geomspace(0.002, 0.75, 48)
MEASURED_DEPTH_SPREAD = 0.5  # of the logarithm of a depth that the measurements are left to determine
DEPTH_DEGREES_OF_FREEDOM = 4  # of Student's t for that logarithm; its heavy tails allow a breath of any depth
SHIFT_PROBABILITY = 0.2  # that the patient was shifted between the scans, before the tracked points are seen
SWAP_ODDS = 100  # several points are refused if they are this many times more likely with their phases exchanged
SWAP_WARNING_ODDS = 3  # tracked points that are not refused get a warning from these odds
MAX_SIZE_POINTS = 30  # tracked points that are used to estimate the size; all are used for the conditioning
VOLUME_ERROR = 0.01  # the standard deviation of a measured tidal volume, as a fraction of it
VOLUME_ITERATIONS = 4  # linearizations of the volume, which is cubic in the coefficients but nearly linear
DOME_NORMAL = -0.8  # the superior component of a normal on the level part of the diaphragm is below this value
DOME_MAX_HEIGHT = 0.55  # the diaphragm lies below this fraction of the lung's height
DOME_QUANTILE = 0.7  # the top of the diaphragm is the part above this quantile of its heights


@dataclass(frozen=True, eq=False)
class Measurements:
    """What is known of the motion from the phase of the scan to the other end of the breath.

    Attributes:
        points: (n, 3) points of the scan in LPS mm. The first is the top of the diaphragm, and the others are tracked.
        displacements: (n, 3) their displacements in mm, with NaN for each coordinate that was not measured.
        volume_change: the volume that the lungs gain in litres, or None if it is unknown.
        error: the standard deviation of a measured coordinate, in mm.
    """

    points: Floats
    displacements: Floats
    volume_change: float | None
    error: float

    def equations(self, breath: PointMotion) -> tuple[Floats, Floats]:
        """Return the (m, k) design and the (m,) values of `design @ coefficients = values`, in mm.

        `breath` is the distribution at `points`. There is one equation for each measured coordinate.
        """
        is_measured = np.isfinite(self.displacements)
        return breath.modes[:, is_measured].T.astype(float), (self.displacements - breath.mean)[is_measured]

    def subsampled(self) -> "Measurements":
        """Return the measurements with at most `MAX_SIZE_POINTS` tracked points."""
        rows = np.linspace(0, len(self.points) - 1, min(len(self.points), MAX_SIZE_POINTS + 1)).round().astype(int)
        return replace(self, points=self.points[rows], displacements=self.displacements[rows])


def diaphragm_dome(lung: Mesh) -> Floats:
    """Return the (3,) top of the diaphragm: a central point of the highest level part of the lung's underside."""
    heights = lung.points[:, SUPERIOR]
    faces_down = lung.point_normals[:, SUPERIOR] < DOME_NORMAL
    is_low = heights < heights.min() + DOME_MAX_HEIGHT * np.ptp(heights)
    underside = lung.points[faces_down & is_low]
    if len(underside) == 0:
        return lung.points[heights.argmin()]
    top = underside[underside[:, SUPERIOR] >= np.quantile(underside[:, SUPERIOR], DOME_QUANTILE)]
    distances_from_median = np.abs(top - np.median(top, axis=0)).sum(axis=1)
    return top[distances_from_median.argmin()]


def estimate_size(patterns: Patterns, measurements: Measurements, known_depth: float | None) -> BreathSize:
    """Return the size of the breath. `patterns` are at the points of the measurements.

    If nothing was measured, it is the size of the training breaths, or without a model that of a quiet breath.
    """
    training = patterns.training
    if known_depth is None and np.isnan(measurements.displacements).all():
        if training is None:
            return BreathSize(QUIET_DEPTH, QUIET_DEPTH_SPREAD)
        return BreathSize(typical_depth(training.depths), training.depth_spread)

    depths = CANDIDATE_DEPTHS if known_depth is None else np.array([known_depth])
    log_priors = _log_depth_prior(depths, training)
    swapped = np.vstack([measurements.displacements[:1], -measurements.displacements[1:]])
    readings = np.stack([measurements.displacements, swapped])
    # The axes are: not shifted or shifted, the depth, and the tracked points as they are or swapped.
    log_posterior = np.full((2, len(depths), 2), -np.inf)
    has_tracked_points = len(measurements.points) > 1
    for is_shifted in (False, True) if has_tracked_points else (False,):
        log_shift_prior = np.log(SHIFT_PROBABILITY if is_shifted else 1 - SHIFT_PROBABILITY)
        for index, depth in enumerate(depths):
            # This spread only covers the step between two candidates.
            breath = patterns.breath(BreathSize(depth, np.log(CANDIDATE_DEPTHS[1] / CANDIDATE_DEPTHS[0]), is_shifted))
            log_likelihoods = _log_likelihoods(breath, readings, patterns.widening(depth), measurements.error)
            log_posterior[int(is_shifted), index] = log_shift_prior + log_priors[index] + log_likelihoods

    as_given, as_swapped = logsumexp(log_posterior, axis=(0, 1))
    is_against_breath = _check_order_of_phases(as_swapped - as_given, len(measurements.points) - 1)
    # Without a shift, points that move against the breath could make the lungs larger at exhale.
    is_shifted = is_against_breath or bool(logsumexp(log_posterior[..., 0], axis=1).argmax())
    depth = np.exp(softmax(log_posterior[int(is_shifted), :, 0]) @ np.log(depths))
    return BreathSize(float(depth), MEASURED_DEPTH_SPREAD, is_shifted)


def _check_order_of_phases(log_swap_odds: float, point_count: int) -> bool:
    """Return whether the tracked points fit a breath better with their phases exchanged, and warn if they do.

    Several points are refused if they fit far better. A single point is never refused, because a shift of the patient
    explains any displacement of one point.
    """
    if point_count > 1 and log_swap_odds > np.log(SWAP_ODDS):
        raise InputError(
            "The landmarks' phases look swapped: they move from inhale to exhale as lungs do from exhale to inhale. "
            "If they are swapped, exchange them. "
            "If the patient was shifted between the scans, add landmarks from other parts of the lungs."
        )
    is_against_breath = bool(log_swap_odds > np.log(SWAP_WARNING_ODDS))
    if is_against_breath:
        warnings.warn(
            "The landmarks' phases may be swapped: the landmarks fit a breath better with their phases exchanged. "
            "The prediction assumes that the phases are right, and that the patient was shifted between the scans. "
            "Check which positions are at inhale, or add landmarks from other parts of the lungs.",
            stacklevel=2,
        )
    return is_against_breath


def _log_depth_prior(depths: Floats, training: TrainingBreaths | None) -> Floats:
    """Return the log-density, up to a constant, of each depth's logarithm: a quiet breath, or one like the model's."""
    centres = [QUIET_DEPTH] if training is None else [QUIET_DEPTH, typical_depth(training.depths)]
    squared_distances = (np.log(depths[:, None] / centres) / MEASURED_DEPTH_SPREAD) ** 2
    exponent = -(DEPTH_DEGREES_OF_FREEDOM + 1) / 2
    return logsumexp(exponent * np.log1p(squared_distances / DEPTH_DEGREES_OF_FREEDOM), axis=1)


def _log_likelihoods(breath: PointMotion, readings: Floats, widening: float, error: float) -> Floats:
    """Return the (r,) log-densities, up to a constant, of (r, n, 3) displacements that are NaN at the same places."""
    is_measured = np.isfinite(readings[0])
    modes = breath.modes[:, is_measured].astype(float)
    covariance = widening * modes.T @ modes + (widening * breath.noise + error**2) * np.eye(modes.shape[1])
    residuals = (readings - breath.mean)[:, is_measured].T
    squared_distances = np.sum(residuals * np.linalg.solve(covariance, residuals), axis=0)
    return -(squared_distances + np.linalg.slogdet(covariance).logabsdet) / 2


def moved_lungs(lungs: Mesh, at_lungs: PointMotion, coefficients: Floats) -> Mesh:
    """Return the lungs at the other end of the breath that has these coefficients."""
    return lungs.with_points(lungs.points + at_lungs.mean + np.tensordot(coefficients, at_lungs.modes, 1))


def condition_breath(at_points: PointMotion, at_lungs: PointMotion, lungs: Mesh, known: Measurements) -> Posterior:
    """Return the posterior of a breath's coefficients. The breath is given at the measured points and on the lungs.

    Each equation is divided by the standard deviation of its error, which comes from the measurement and from the
    motion that the modes leave out.

    The volume that the lungs gain, g(c), is not linear in the coefficients c. Around the most probable coefficients c₀
    its equation is ∇g · c = volume_change − g(c₀) + ∇g · c₀. That changes c₀ in turn, so it is linearized a few times.
    """
    design, values = known.equations(at_points)
    deviation = np.sqrt(known.error**2 + at_points.noise)
    design /= deviation
    values /= deviation
    posterior = condition(design, values)
    if known.volume_change is None:
        return posterior

    volume_deviation = VOLUME_ERROR * abs(known.volume_change)
    for _ in range(VOLUME_ITERATIONS):
        moved = moved_lungs(lungs, at_lungs, posterior.mean)
        gain = (moved.volume - lungs.volume) / MM3_PER_LITRE
        gradient = np.tensordot(at_lungs.modes, volume_gradient(moved) / MM3_PER_LITRE)
        value = known.volume_change - gain + gradient @ posterior.mean
        all_design = np.vstack([design, gradient / volume_deviation])
        posterior = condition(all_design, np.append(values, value / volume_deviation))
    return posterior
