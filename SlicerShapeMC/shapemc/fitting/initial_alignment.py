"""The first fit of a model to a case in any pose, and the refusal of a case that is a different organ.

1. Refuse a case whose size is far from the model's. It is usually in the wrong units.
2. Make a coarse fit in the model's own orientation. If it is good, it is the result.
3. Otherwise search for a better orientation.
4. Fit the model to mirror images of the case too. A poor fit alone proves nothing, because a diseased organ also fits
   poorly. But a diseased organ still fits much better than its mirror images do. So the case is refused
   - as the other side of the body, if its left-right mirror image fits clearly better;
   - as a different organ, if it fits poorly and one of its mirror images fits about as well.
5. Refuse a case of which half the surface stays far from the fit.

Residuals are in landmark spacings (see `solver`). The thresholds were set by trial on lungs, lobes and hippocampi.
The part `refusals` of benchmarks/correction.py measures what is refused.
"""

from typing import NamedTuple

import numpy as np

from shapemc.errors import InputError
from shapemc.fitting.solver import FitProblem, FitState
from shapemc.geometry.affine import Affine
from shapemc.registration.affine import find_affine, find_orientation, is_mirrored
from shapemc.registration.surface_samples import SurfaceSamples, Template

# The size of the case, divided by the size of the model's mean.
MIN_SIZE = 0.4
MIN_CUT_OFF_SIZE = 0.2
MAX_SIZE = 2.0

RESIDUAL_MATCHES = 500  # of each structure, in each direction, to measure a fit
MIRROR_SAMPLES = 4000  # of each structure, to fit a mirror image

# Mean residuals. Each residual is first limited, so that one large fault does not dominate the mean.
RESIDUAL_LIMIT = 1.5
GOOD_MEAN_RESIDUAL = 0.3  # a better fit is accepted at once
POOR_MEAN_RESIDUAL = 0.42  # a worse fit must be clearly better than the fits of all mirror images

# Median residuals.
MAX_MEDIAN_RESIDUAL = 0.6  # a worse fit is always refused
SYMMETRIC_MEDIAN_RESIDUAL = 0.25  # an organ is symmetric if the mirror image of the model's mean fits this well

# A mirror image's median residual, divided by the case's.
OTHER_SIDE_RATIO = 0.8  # below this ratio, the case is from the other side of the body
# Below the next ratio, a poorly fitting case is a different organ. The ratio rises with the sum of the squared
# coefficients, because a fault leaves the coefficients small and a different organ does not.
DIFFERENT_ORGAN_RATIOS = (1.1, 1.35)
DIFFERENT_ORGAN_SQUARED_COEFFICIENTS = (0, 50)

# A case with more of its surface on the scan's border is a fragment. It may have no features left that tell its mirror
# images apart, so it is never refused as a different organ.
MAX_BORDER_FRACTION = 0.05

LEFT_RIGHT_MIRROR = Affine(np.diag([-1.0, 1.0, 1.0]), np.zeros(3))
FRONT_BACK_MIRROR = Affine(np.diag([1.0, -1.0, 1.0]), np.zeros(3))
HEAD_FOOT_MIRROR = Affine(np.diag([1.0, 1.0, -1.0]), np.zeros(3))


class _CoarseFit(NamedTuple):
    """A coarse fit, and its residuals in landmark spacings."""

    state: FitState
    median_residual: float
    mean_residual: float


def initial_alignment(problem: FitProblem) -> FitState:
    """Return a strongly regularized fit of the model to the case.

    Raises:
        InputError: if the case is not the organ that the model describes.
    """
    target = problem.target
    mean = Template(tuple(problem.model.domain.meshes(problem.model.mean)))
    _check_size(problem, mean)

    best = _coarse_fit(problem, mean, Affine.identity())
    if best.mean_residual < GOOD_MEAN_RESIDUAL:
        return best.state

    # `upright` is the case in the model's orientation. `other_side` is its most promising left-right mirror image.
    orientation = find_orientation(mean.samples, target)
    upright = target
    if is_mirrored(orientation):
        other_side = _mirror_image(target, orientation.inverse())
    else:
        if not np.allclose(orientation.matrix, np.eye(3)):
            rotated = _coarse_fit(problem, mean, orientation)
            if rotated.median_residual < best.median_residual:
                best = rotated
                upright = target.rotated(orientation.inverse())
        other_side = _mirror_image(upright, LEFT_RIGHT_MIRROR)

    _compare_with_mirror_images(problem, mean, best, upright, other_side)
    if best.median_residual > MAX_MEDIAN_RESIDUAL:
        distance = best.median_residual * problem.spacing
        raise _refusal(f"half of its surface stays over {distance:.2g} mm from the best fit")
    return best.state


def _check_size(problem: FitProblem, mean: Template) -> None:
    """Refuse a case that is much smaller or larger than the mean, unless the model has no size of its own."""
    if problem.model.align == "similarity":
        return
    size = problem.target.size / mean.samples.size
    min_size = MIN_CUT_OFF_SIZE if problem.target.on_border.any() else MIN_SIZE
    if not min_size < size < MAX_SIZE:
        raise _refusal(f"it is {size:.2g} times as wide as the model's mean")


def _coarse_fit(problem: FitProblem, mean: Template, orientation: Affine) -> _CoarseFit:
    """Fit the model to a case that lies in this orientation, starting from an affine registration of the mean."""
    affine = find_affine(mean.samples, problem.target.rotated(orientation.inverse())).then(orientation)
    state = problem.coarse_fit(affine(problem.model.mean))
    residuals = problem.match(state.mesh, RESIDUAL_MATCHES).residuals / problem.spacing
    residuals = np.append(residuals, np.inf)  # A fit without any match then counts as the worst possible.
    return _CoarseFit(state, float(np.median(residuals)), float(np.minimum(residuals, RESIDUAL_LIMIT).mean()))


def _mirror_image(samples: SurfaceSamples, mirror: Affine) -> SurfaceSamples:
    return samples.subsampled(MIRROR_SAMPLES).rotated(mirror)


def _compare_with_mirror_images(
    problem: FitProblem, mean: Template, best: _CoarseFit, upright: SurfaceSamples, other_side: SurfaceSamples
) -> None:
    """Refuse the case if its mirror images show that it is from the other side or is a different organ."""

    def median_residual(samples: SurfaceSamples) -> float:
        return _coarse_fit(FitProblem(problem.model, samples), mean, Affine.identity()).median_residual

    is_poor = best.mean_residual > POOR_MEAN_RESIDUAL and problem.target.on_border.mean() < MAX_BORDER_FRACTION
    squared_coefficients = np.sum(best.state.coefficients**2)
    ratio = np.interp(squared_coefficients, DIFFERENT_ORGAN_SQUARED_COEFFICIENTS, DIFFERENT_ORGAN_RATIOS)
    other_side_limit = min(OTHER_SIDE_RATIO * best.median_residual, MAX_MEDIAN_RESIDUAL)

    mirrors = [LEFT_RIGHT_MIRROR, FRONT_BACK_MIRROR, HEAD_FOOT_MIRROR] if is_poor else [LEFT_RIGHT_MIRROR]
    for mirror in mirrors:
        is_left_right = mirror is LEFT_RIGHT_MIRROR
        residual = median_residual(other_side if is_left_right else _mirror_image(upright, mirror))
        if is_left_right and residual < other_side_limit:
            cause = "its mirror image fits far better, so it is probably from the other side of the body"
        elif is_poor and residual < ratio * best.median_residual:
            cause = "it fits poorly, and no better than its mirror image, so it is another organ or only a part of one"
        else:
            continue
        # If the organ is symmetric, as a vertebra is, a mirror image that fits well is no evidence against the case.
        mirrored_mean_residual = median_residual(_mirror_image(mean.dense_samples, mirror))
        if mirrored_mean_residual > min(residual, SYMMETRIC_MEDIAN_RESIDUAL):
            raise _refusal(cause)


def _refusal(cause: str) -> InputError:
    return InputError(f"This shape is far outside the model: {cause}. Check the organ, the side and the units.")
