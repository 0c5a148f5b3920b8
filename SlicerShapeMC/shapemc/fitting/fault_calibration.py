"""How large a statistic of `fault_detection` gets in healthy anatomy, and so the threshold for a fault.

A healthy structure has several candidate regions. Only the one with the largest statistic can cause a false alarm, so
a calibration describes that largest value. Its logarithm is about normally distributed over healthy cases.

1. A build measures the value in its training cases, each with a model that did not learn from it (see `screening`).
   The model's `settings` keep these values.
2. Ten cases give only a rough mean and standard deviation. So they are pooled with a reference that was measured on
   healthy lungs, and that counts as `REFERENCE_CASES` cases. A model without values uses the reference alone.
3. The threshold is the upper prediction limit for a new healthy case, by Student's t distribution. A new healthy
   structure exceeds it with about the probability `FALSE_ALARM_RATE`. It is never below the reference's own threshold,
   because the training cases may have been segmented more smoothly than the case that is corrected.
4. Some structures differ so much between healthy people that their ordinary anatomy looks like a fault. The lobes of
   the lung are an example. The calibration of such a structure is *unreliable*, and nothing in it changes unasked.
   A whole organ is judged so only from `MIN_CASES_TO_JUDGE` values. Fewer values only raise its threshold.

The rate of false alarms, and each confidence, is approximate:

- The rate holds for one test in one structure. A lung with a CT has two tests, so its rate can be twice as high.
- The values leave out each CT in which the build found a fault, although that may have been a false alarm.
- The t distribution assumes `POOLED_CASES` cases, however many values the model has.
- The values come from models of only a part of the training cases, so they tend to be too large.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtr, stdtrit

from shapemc.geometry.closest_points import kd_tree
from shapemc.models.model import HEALTHY_STATISTICS, Model

FALSE_ALARM_RATE = 0.01  # of one test in one structure

# These were set by trial during development.
REFERENCE_CASES = 10
POOLED_CASES = 20  # the reference and the usual ten training cases; this sets the degrees of freedom
MAX_LOG_DEVIATION = 2  # in reference standard deviations; limits the influence of a training case that has a fault
MAX_RELIABLE_MEDIAN = 1.5  # the median of the left-out cases over the reference's median
TOUCHING_DISTANCE = 1.0  # in spacings of the mean's points
MAX_TOUCHING_FRACTION = 0.1  # of a structure's points; lobes have more of them beside a neighbour, and lungs fewer

# The models that measure fewer cases learn from so few that even whole lungs seem unreliable. In a build of six LIDC
# right lungs, the median of the left-out values was 5.8. With the model of all six, that of 17 other lungs was 4.0.
MIN_CASES_TO_JUDGE = 10


@dataclass(frozen=True)
class Calibration:
    """The log-normal distribution of the largest statistic in a healthy structure.

    Attributes:
        median: the median of the statistic.
        log_deviation: the standard deviation of its logarithm.
        is_reliable: whether a statistic above the threshold may change the structure unasked.
    """

    median: float
    log_deviation: float
    is_reliable: bool = True

    @property
    def threshold(self) -> float:
        """The statistic that a new healthy structure exceeds with about the probability `FALSE_ALARM_RATE`."""
        t = stdtrit(POOLED_CASES - 1, 1 - FALSE_ALARM_RATE)
        return float(self.median * np.exp(t * self._prediction_deviation))

    def confidence(self, statistic: float) -> float:
        """Return the probability that all regions of a healthy structure have a smaller statistic than this one."""
        if statistic == 0:  # A candidate can have no thickness.
            return 0.0
        t = np.log(statistic / self.median) / self._prediction_deviation
        return float(stdtr(POOLED_CASES - 1, t))

    @property
    def _prediction_deviation(self) -> float:
        """The standard deviation of a new case's logarithm about the estimated mean, which has an error too."""
        return float(self.log_deviation * np.sqrt(1 + 1 / POOLED_CASES))


# Measured on the 46 development lungs of benchmarks/correction.py (its part `reference`).
SHAPE_REFERENCE = Calibration(median=2.9, log_deviation=0.30)

# In mL. It was set by trial from the healthy lungs of the five `DEVELOPMENT_SCANS` of benchmarks/tumours.py. That is a
# small sample, so this distribution is rough. Training cases need not have a CT, so it is the same for every model.
WALL_GAP_REFERENCE = Calibration(median=1.6, log_deviation=0.8)


def shape_calibrations(model: Model) -> list[Calibration]:
    """Return the calibration of the shape statistic for each structure of the model."""
    is_lobe = _touches_other_structures(model)
    left_out_statistics = model.settings.get(HEALTHY_STATISTICS, ())
    if len(left_out_statistics) != len(is_lobe):
        left_out_statistics = [()] * len(is_lobe)
    return list(map(calibrate, left_out_statistics, is_lobe))


def calibrate(statistics: Sequence[float], is_lobe: bool = False) -> Calibration:
    """Return the reference pooled with the largest shape statistic of each of some left-out training cases.

    `is_lobe` says that the structure is a part of an organ. The reference does not suit such a structure, so it is
    reliable only if its own cases show that. Any other structure is reliable unless enough of its cases disprove it.
    """
    reference = SHAPE_REFERENCE
    if len(statistics) == 0:
        return replace(reference, is_reliable=not is_lobe)

    # These are the logarithms of the ratios to the reference. A case without any candidate has the statistic 0.
    limit = MAX_LOG_DEVIATION * reference.log_deviation
    log_ratios = np.log(np.maximum(np.divide(statistics, reference.median), np.exp(-limit)))
    log_median = np.median(log_ratios)
    variance = np.mean(np.clip(log_ratios - log_median, -limit, limit) ** 2)

    share = len(statistics) / (len(statistics) + REFERENCE_CASES)
    pooled = replace(
        reference,
        median=float(reference.median * np.exp(share * log_median)),
        log_deviation=float(np.sqrt(share * variance + (1 - share) * reference.log_deviation**2)),
    )
    is_far_above_reference = np.exp(log_median) > MAX_RELIABLE_MEDIAN
    is_reliable = not is_far_above_reference or (len(statistics) < MIN_CASES_TO_JUDGE and not is_lobe)
    return replace(pooled if pooled.threshold > reference.threshold else reference, is_reliable=is_reliable)


def _touches_other_structures(model: Model) -> list[bool]:
    """Return for each structure whether much of its mean surface lies against the other structures."""
    meshes = model.domain.meshes(model.mean)
    if len(meshes) == 1:
        return [False]
    is_touching = []
    for mesh in meshes:
        other_points = np.concatenate([other.points for other in meshes if other is not mesh])
        distances, _ = kd_tree(other_points).query(mesh.points, distance_upper_bound=TOUCHING_DISTANCE * mesh.spacing)
        is_touching.append(bool(np.isfinite(distances).mean() > MAX_TOUCHING_FRACTION))
    return is_touching
