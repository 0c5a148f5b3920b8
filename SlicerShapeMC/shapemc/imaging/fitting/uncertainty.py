"""How far the truth may lie from a fitted instance."""

import numpy as np

from shapemc.arrays import Floats, dots
from shapemc.imaging.fitting.estimate import Estimate

_90 = 1.645
_SLIDING = 0.1  # of the unseen volume: the error from pairing wrongly, which the posterior takes as given
_CHUNK = 8192


def point_deviations(shown: Estimate, wide: Estimate) -> Floats:
    """(points,) standard deviations in mm: across the surface or, without faces, along each axis.

    `wide` is an estimate of the same case with at least the modes of the `shown` one. Their difference counts as error.
    """
    (count, dims), offsets = shown.points.shape, shown.points - wide.points
    is_surface = len(wide.mesh.faces) > 0 and dims == 3
    fields = [wide.mesh.point_normals] if is_surface else [np.tile(axis, (count, 1)) for axis in np.eye(dims)]
    variances = np.full(count, wide.model.noise * abs(np.linalg.det(wide.pose.matrix)) ** (2 / dims))
    for directions in fields:
        for rows in np.array_split(np.arange(count), count // _CHUNK + 1):
            spread = wide.deviations(wide.rows(rows, directions[rows]))
            variances[rows] += (spread**2 + dots(offsets[rows], directions[rows]) ** 2) / len(fields)
    return np.sqrt(variances)


def volume_interval(estimate: Estimate, litres: float, unseen: float) -> tuple[float, float]:
    """The 90% interval about a volume, of which `unseen` litres were predicted; NaN without faces."""
    mesh = estimate.mesh
    if not len(mesh.faces):
        return np.nan, np.nan
    # The volume grows by each point's share of the area, times its move along the normal.
    row = estimate.rows(np.arange(len(mesh.points)), mesh.sum_at_points(mesh.face_vectors) / 3).sum(axis=0)
    reach = _90 * float(np.hypot(estimate.deviations(row[None])[0] / 1e6, _SLIDING * unseen))
    return max(litres - reach, 0.0), litres + reach
