"""How plausible a shape in correspondence is, point by point, and the way up to a more plausible one."""

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, lengths
from shapemc.errors import InputError
from shapemc.geometry.alignment import Affine, fit_pose
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model

STRIDE = 0.25  # of the way to the top of the density's lower bound: short, so that the ascent keeps to its own hill
SETTLED = 1e-4  # standard deviations


def located(model: Model, shape: ArrayLike | Mesh) -> tuple[Floats, Affine, Floats]:
    """A shape's (points, dims), the pose that carries the model to it, and its (k,) coefficients."""
    points = np.asarray(shape.points if isinstance(shape, Mesh) else shape, float)
    if points.shape != model.mean.shape or not np.isfinite(points).all():
        raise InputError(
            f"The shape must be {model.mean.shape} finite numbers in the model's order of points, but is an array of "
            f"{points.shape}. Bring it into correspondence with `fit` first."
        )
    # An instance in the model's own frame stays there, although its best pose on the mean is not quite the identity.
    own = Affine.identity(points.shape[1])
    pose = fit_pose(model.mean, points, model.align)
    for _ in range(5):
        pose = fit_pose(model.project(pose.inverse()(points)), points, model.align)
    pose = min(own, pose, key=lambda p: np.sum((p(model.project(p.inverse()(points))) - points) ** 2))
    return points, pose, model.coefficients(pose.inverse()(points))


def implausibility(model: Model, shape: ArrayLike | Mesh, *, residual: bool = True) -> Floats:
    """(points,) how steeply the shape's log-probability changes as each point moves, per mm.

    The shape is in correspondence, in any pose. Without `residual` this is the paper's Eq. 1, which is blind to
    whatever the modes cannot express.

    Example:
        >>> worst = shapemc.implausibility(model, shape).argsort()[-8:]
    """
    points, pose, coefficients = located(model, shape)
    gradient = (model.basis @ (model.prior.gradient(coefficients) / model.deviations)).reshape(points.shape)
    if residual:
        left = pose.inverse()(points) - model.instance(coefficients)
        gradient -= left / max(model.noise, float(np.mean(left**2)), 1e-6 * float(model.variances[-1]))
    return lengths(gradient)


def ascend(model: Model, shape: ArrayLike | Mesh, *, steps: int = 100) -> Floats:
    """(≤ steps + 1, points, dims) the shape's projection, and then each step uphill in probability.

    No data holds the shape back, so the top has forgotten the patient: `correct` is the tool for real cases.

    Example:
        >>> plausible = shapemc.ascend(model, shape)[-1]
    """
    _, pose, coefficients = located(model, shape)
    path = [coefficients]
    for _ in range(steps):
        move = model.prior.bound(path[-1])[0] - path[-1]
        if np.abs(move).max() < SETTLED:
            break
        path.append(path[-1] + STRIDE * move)
    return pose(model.instance(path))
