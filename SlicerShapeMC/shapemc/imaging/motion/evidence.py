"""What is known of a new patient's breathing, and the modes that remain once it is."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.motion.modes import Modes

ERROR = 1.0  # mm, of a measured coordinate by default
_FREEDOM = 5  # measured values that weigh as much as the population in judging how usual a patient is
_VOLUME_ERROR = 0.01  # litres
_ROUNDS = 4  # volume is cubic in the coefficients, and nearly linear


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each item may be absent. Changes lead from the scan's phase to the other.

    Attributes:
        landmarks: (n, 3) points, and the (n, 3) places that they move to.
        dome: a (3,) point of the diaphragm, and how many mm it moves towards the head.
        litres: by how much the lungs grow.
        error: the standard deviation of a measured coordinate, in mm.
    """

    landmarks: tuple[Floats, Floats] | None
    dome: tuple[Floats, float] | None
    litres: float | None
    error: float


def conditioned(prior: Modes, lungs: Mesh, evidence: Evidence, widening: float) -> Modes:
    """The modes given the evidence, with `widening` times the variance. Each stays near the prior's of its number."""
    rank, deviation = len(prior.modes), np.sqrt(evidence.error**2 + prior.noise)
    rows: Floats = np.zeros((0, rank))
    gaps: Floats = np.zeros(0)
    if evidence.landmarks is not None:
        start, end = evidence.landmarks
        mean, modes = prior.at(start)
        rows, gaps = modes.reshape(rank, -1).T / deviation, (end - start - mean).ravel() / deviation
    if evidence.dome is not None:
        point, rise = evidence.dome
        mean, modes = prior.at(point[None])
        rows, gaps = np.vstack([rows, modes[:, 0, 2] / deviation]), np.r_[gaps, (rise - mean[0, 2]) / deviation]
    if evidence.litres is not None:
        rows, gaps = _with_volume(rows, gaps, prior, lungs, evidence.litres)
    centre, root, scale = posterior(rows, gaps)
    return prior.given(centre, root, scale * widening)


def dome_of(lung: Mesh) -> Floats:
    """(3,) the top of the diaphragm: the highest level place on the underside of the lung's lower part."""
    heights = lung.points[:, 2]
    under = (lung.point_normals[:, 2] < -0.8) & (heights < heights.min() + 0.55 * np.ptp(heights))
    candidates = lung.points[under] if under.any() else lung.points[[heights.argmin()]]
    highest = candidates[candidates[:, 2] >= np.quantile(candidates[:, 2], 0.7)]
    return highest[np.abs(highest - np.median(highest, axis=0)).sum(axis=1).argmin()]


def _with_volume(rows: Floats, gaps: Floats, prior: Modes, lungs: Mesh, litres: float) -> tuple[Floats, Floats]:
    """With one more row: the change of volume, made linear about the most probable coefficients."""
    mean, modes = prior.at(lungs.points)
    centre = posterior(rows, gaps)[0]
    for _ in range(_ROUNDS):
        moved = lungs.at(lungs.points + mean + np.tensordot(centre, modes, 1))
        slope = np.tensordot(modes, moved.sum_at_points(moved.face_vectors) / 3e6)
        gap = litres - (moved.volume - lungs.volume) / 1e6 + slope @ centre
        system = np.vstack([rows, slope / _VOLUME_ERROR]), np.r_[gaps, gap / _VOLUME_ERROR]
        centre = posterior(*system)[0]
    return system


def posterior(rows: Floats, gaps: Floats) -> tuple[Floats, Floats, float]:
    """Given rows @ c = gaps ± 1: the mean of c, the symmetric root of its covariance, and a scale.

    Some patients are less like the others all over, as under Student's t. So measurements that surprise the model
    raise every variance by that scale.
    """
    strengths, axes = np.linalg.eigh(rows.T.astype(float) @ rows)
    centre = axes @ (gaps @ rows @ axes / (1 + strengths))
    scale = (_FREEDOM + gaps @ (gaps - rows @ centre)) / (_FREEDOM + len(gaps))
    return centre, axes / np.sqrt(1 + strengths) @ axes.T, max(float(scale), 1.0)
