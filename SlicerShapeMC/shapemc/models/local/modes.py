"""A low-rank factor of the covariance by Nyström's method, in time and memory linear in the points."""

import numpy as np
from scipy.linalg import qr

from shapemc.arrays import Floats
from shapemc.models.factor import principal_axes
from shapemc.models.local.covariance import Kernel
from shapemc.models.local.features import Fields
from shapemc.models.local.layout import Layout
from shapemc.models.threads import threaded
from shapemc.progress import Progress

MOST_MODES = 200  # unless more are asked for
SPARE_MODES = 30
ANCHORS_ENOUGH = (4, 400)  # anchor values for each mode, and in all
SINGLE_PRECISION_VALUES = 100_000
STRIDE = 1024


def factor_of(kernel: Kernel, fields: Fields, layout: Layout, rank: int, progress: Progress) -> tuple[Floats, float]:
    """A (points * dims, ≥ rank) factor of the covariance, and the variance of a value that it leaves out."""
    anchors, points = fields[layout.anchors], len(layout.sites)
    dims, large = anchors.trend.shape[1], points > 2 * len(layout.probes)
    if large:  # each point costs as much as there are anchors
        anchors = fields[layout.anchors[: max(ANCHORS_ENOUGH[0] * rank, ANCHORS_ENOUGH[1]) // max(dims, 2)]]
    columns = _whitening(kernel(anchors, anchors), dims, max(rank, MOST_MODES) + SPARE_MODES)
    if large:  # find the leading modes first, and spare the memory of the others
        probed = np.concatenate(kernel.apply(fields[layout.probes], anchors, columns), dtype=float)
        columns = columns @ principal_axes(probed.T @ probed, rank)[1]
    precision = np.float32 if points * dims > SINGLE_PRECISION_VALUES else float
    factor: Floats = np.empty((points, dims, columns.shape[1]), precision)

    def fill(start: int) -> int:
        factor[start : start + STRIDE] = kernel.apply(fields[start : start + STRIDE], anchors, columns)
        return min(start + STRIDE, points)

    for done in threaded(fill, range(0, points, STRIDE)):
        progress("Computing the modes", done, points)
    few = layout.probes[:: len(layout.probes) // 128 + 1]
    missed = (np.trace(kernel(fields[few], fields[few])) - np.sum(factor[few] ** 2)) / (len(few) * dims)
    return factor.reshape(points * dims, -1), kernel.nugget + max(float(missed), 0.0)


def _whitening(covariance: Floats, dims: int, rank: int) -> Floats:
    """About `rank` columns W with WᵀCW = 1 that span the leading modes of the anchors' covariance C.

    The first anchors are evenly spread themselves, so subspace iteration from theirs needs a single step.
    """
    span = covariance.reshape(len(covariance), dims, -1)[..., : rank // dims + 1].reshape(len(covariance), -1)
    span = qr(span, mode="economic")[0]
    values, vectors = principal_axes(span.T @ covariance @ span)
    return span @ (vectors / np.sqrt(values))
