"""Breaths of any depth: the depth is modelled apart from the pattern of the motion.

The depth of a breath is the fraction of the lungs' volume at inhale that leaves them. A breath is its depth times a
pattern, so the motion and its uncertainty both go to zero with the depth. There are two sources of the pattern:

- the physical prior for quiet breathing (`quiet_breathing`);
- the training breaths of a model (`TrainingBreaths`).

The pattern changes with the depth: a quiet breath mostly moves the diaphragm, and a deep one lifts the chest too. So
each training breath counts by how close its depth is to the one that is asked for, and the physical prior counts as a
fraction of a quiet breath (`training_share`). The result is the Gaussian distribution that has the mean and the
covariance of this mixture (`Patterns.breath`).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logsumexp, softmax

from shapemc.arrays import Floats
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.motion.couch_shift import shift_of_lungs
from shapemc.motion.fields import MotionModes, PointMotion

# The ten quiet breaths of DIR-Lab have depths from 0.08 to 0.2 (benchmarks/quiet_breathing.py).
QUIET_DEPTH = 0.13  # their mean
QUIET_DEPTH_SPREAD = 0.35  # their standard deviation over their mean
DEEPEST_QUIET_DEPTH = 0.2
SHALLOW_DEPTH = 0.08  # the shallowest; a training breath that is as shallow as this resembles any shallower one

# The settings below were set by trial on those breaths and on the COPD pairs.
MIN_DEPTH = 0.02  # a training breath counts as at least this deep, because the pattern of a shallower one is noise
RESEMBLANCE_WIDTH = 0.27  # the standard deviation of the Gaussian that compares the logarithms of two depths
DEEPER_BREATH_WIDTH = 0.18  # the same where a deeper breath competes with the physical prior
PRIOR_WEIGHT = 0.4  # the physical prior counts as this number of quiet training breaths
MIN_SHARE = 0.05  # a source with a smaller share is left out, which saves the time for its modes
SHIFT_DEVIATION = 20.0  # mm along each axis, of a patient who was shifted between two scans


def typical_depth(depths: Floats) -> float:
    """Return the depth to which the breaths of a cohort are scaled before a model is learned from them."""
    return float(np.mean(depths))


@dataclass(frozen=True, eq=False)
class TrainingBreaths:
    """The breaths from which a model was learned.

    Attributes:
        depths: (N,) the depth of each breath.
        scores: (N, k) the coefficients of each breath in the model.
        modelled_depths: (N,) the depth that each breath has in the model.
        widening: the factor on the model's covariance that the build found by cross-validation.
    """

    depths: Floats
    scores: Floats
    modelled_depths: Floats
    widening: float

    @property
    def depth_spread(self) -> float:
        """The standard deviation of a new patient's depth over its mean. A small cohort shows too little of it."""
        return max(float(self.depths.std() / self.depths.mean()), QUIET_DEPTH_SPREAD)

    def log_resemblances(self, depth: float) -> Floats:
        """Return the (N,) logarithms of the breaths' weights for a depth. A breath of that depth has the weight 1."""
        # Quiet breaths differ more between patients than between depths, so the shallower ones all count alike.
        return _log_resemblance(max(depth, QUIET_DEPTH) / np.maximum(self.depths, QUIET_DEPTH))

    def pattern(self, motion: PointMotion, depth: float) -> tuple[Floats, float]:
        """Return the (n, 3) mean of the breaths that resemble a depth, and a factor on the modes of the model.

        `motion` is the model at n points. Both results are for a depth of 1.
        """
        weights = softmax(self.log_resemblances(depth)) / self.modelled_depths
        coefficients = (weights @ self.scores).astype(np.float32)
        mean = float(weights.sum()) * motion.mean + np.tensordot(coefficients, motion.modes, 1)
        return mean, 1 / typical_depth(self.modelled_depths)


def read_training_breaths(model: Model, lungs: Mesh) -> tuple[MotionModes, TrainingBreaths]:
    """Return the fields of a model in its atlas, whose surfaces are `lungs`, and its training breaths."""
    fields = MotionModes.from_model(model)
    widening = model.settings.get("widening", 1.0)  # Model files of format version 1 may not have it.
    scores = np.zeros((1, model.rank)) if model.scores is None else model.scores
    if "depths" in model.settings:
        depths = np.array(model.settings["depths"])
        scores = np.broadcast_to(scores, (len(depths), model.rank))
        return fields, TrainingBreaths(depths, scores, np.full(len(depths), typical_depth(depths)), widening)

    # A model of version 0.2.0 holds each breath at its own depth, and with the shift between its two scans.
    mean, modes = fields.at(lungs.points)
    depths = np.empty(len(scores))
    for case, coefficients in enumerate(scores):
        exhale_lungs = lungs.with_points(lungs.points + mean + np.tensordot(coefficients, modes, 1))
        depths[case] = max(1 - exhale_lungs.volume / lungs.volume, MIN_DEPTH)
    mean_shift = shift_of_lungs(lungs.points, lungs.point_normals, mean).astype(np.float32)
    mode_shifts = shift_of_lungs(lungs.points, lungs.point_normals, modes).astype(np.float32)
    fields = replace(fields, mean=fields.mean - mean_shift, modes=fields.modes - mode_shifts[:, None])
    return fields, TrainingBreaths(depths, scores, depths, widening)


def _log_resemblance(depth_ratios: Floats, width: float = RESEMBLANCE_WIDTH) -> Floats:
    return -0.5 * (np.log(depth_ratios) / width) ** 2


def training_share(training: TrainingBreaths | None, depth: float) -> float:
    """Return the share, from 0 to 1, that the training breaths have in the pattern. The rest is the physical prior."""
    if training is None:
        return 0.0
    # A deeper breath soon stops resembling this one, because the ribs take over. A shallower breath resembles it as far
    # as the physical prior does, which is fully for any quiet breath.
    depth = max(depth, SHALLOW_DEPTH)
    as_deeper = _log_resemblance(np.maximum(training.depths / depth, 1), DEEPER_BREATH_WIDTH)
    as_shallower = _log_resemblance(np.maximum(depth / np.maximum(training.depths, DEEPEST_QUIET_DEPTH), 1))
    prior_resemblance = _log_resemblance(np.maximum(depth / DEEPEST_QUIET_DEPTH, 1))
    log_odds = logsumexp(as_deeper + as_shallower) - np.log(PRIOR_WEIGHT) - prior_resemblance
    # The range is stretched, so that the share reaches exactly 0 and 1 without a jump.
    return float(np.clip((expit(log_odds) - MIN_SHARE) / (1 - 2 * MIN_SHARE), 0, 1))


@dataclass(frozen=True)
class BreathSize:
    """What is assumed of a breath before its pattern is conditioned on the measurements.

    Attributes:
        depth: the expected depth.
        spread: the standard deviation of the depth, as a fraction of it.
        is_shifted: whether the whole patient may have been shifted between the two phases.
    """

    depth: float
    spread: float
    is_shifted: bool = False


@dataclass(frozen=True, eq=False)
class Patterns:
    """Both sources of the pattern at the same n points of one patient. A source that is not needed may be None.

    Attributes:
        physical: the physical prior, for a depth of 1.
        learned: the mean and the modes of the model.
        training: the breaths of that model.
    """

    physical: PointMotion | None
    learned: PointMotion | None
    training: TrainingBreaths | None

    def breath(self, size: BreathSize) -> PointMotion:
        """Return the distribution of a breath's displacements.

        Its first mode is the depth. If the patient may have been shifted, its last three modes are that shift.
        """
        share = training_share(self.training, size.depth)
        means = []
        modes = []  # arrays of modes, each with the factor by which it is still to be multiplied
        noise = 0.0
        if share > 0:
            assert self.training is not None and self.learned is not None
            pattern, factor = self.training.pattern(self.learned, size.depth)
            means.append(size.depth * pattern)
            modes.append((self.learned.modes, size.depth * factor * np.sqrt(share)))
            noise += share * (size.depth * factor) ** 2 * self.learned.noise
        if share < 1:
            assert self.physical is not None
            means.append(size.depth * self.physical.mean)
            modes.append((self.physical.modes, size.depth * np.sqrt(1 - share)))
            noise += (1 - share) * size.depth**2 * self.physical.noise

        mean = means[0]
        if len(means) == 2:  # The difference between the two means is a part of the mixture's variation.
            mean = share * means[0] + (1 - share) * means[1]
            modes.insert(0, ((means[0] - means[1])[None], np.sqrt(share * (1 - share))))
        modes.insert(0, (mean[None], size.spread))
        if size.is_shifted:
            modes.append((np.broadcast_to(np.eye(3)[:, None], (3, *mean.shape)), SHIFT_DEVIATION))

        all_modes = np.concatenate([arrays for arrays, _ in modes], dtype=np.float32)
        factors = np.concatenate([np.full(len(arrays), factor, np.float32) for arrays, factor in modes])
        all_modes *= factors[:, None, None]
        return PointMotion(mean, all_modes, noise)

    def widening(self, depth: float) -> float:
        """Return the factor on the covariance of a breath at which its 95% ellipsoids hold 95% of new vectors."""
        # The physical prior describes a breath less well the more its depth exceeds that of a quiet one.
        prior_widening = max(depth / DEEPEST_QUIET_DEPTH, 1)
        if self.training is None:
            return prior_widening
        share = training_share(self.training, depth)
        return share * self.training.widening + (1 - share) * prior_widening
