"""How far the truth may lie from a fitted instance.

Each function takes the `shown` estimate and the `wide` one, whose model has at least its modes. Where they differ,
the difference counts as error.
"""

import numpy as np

from shapemc.arrays import Floats, dots
from shapemc.imaging.fitting.estimate import Estimate

_90 = 1.645
_CHUNK = 8192


def point_deviations(shown: Estimate, wide: Estimate) -> Floats:
    """(points,) standard deviations in mm: across the surface or, without faces, along each axis."""
    (count, dims), offsets = shown.points.shape, shown.points - wide.points
    is_surface = len(wide.mesh.faces) > 0 and dims == 3
    fields = [wide.mesh.point_normals] if is_surface else [np.tile(axis, (count, 1)) for axis in np.eye(dims)]
    variances = np.full(count, wide.model.noise * abs(np.linalg.det(wide.pose.matrix)) ** (2 / dims))
    for directions in fields:
        for rows in np.array_split(np.arange(count), count // _CHUNK + 1):
            spread = wide.deviations(wide.rows(rows, directions[rows]))
            variances[rows] += (spread**2 + dots(offsets[rows], directions[rows]) ** 2) / len(fields)
    return np.sqrt(variances)


def volume_interval(shown: Estimate, wide: Estimate) -> tuple[float, float]:
    """The 90% interval of the volume in litres; NaN without faces."""
    mesh, domain = wide.mesh, wide.model.domain
    if not len(mesh.faces):
        return np.nan, np.nan
    # The volume grows by each point's share of the area, times its move along the normal.
    row = wide.rows(np.arange(len(mesh.points)), mesh.sum_at_points(mesh.face_vectors) / 3).sum(axis=0)
    volume = domain.litres(shown.points)
    reach = _90 * float(np.hypot(wide.deviations(row[None])[0] / 1e6, volume - domain.litres(wide.points)))
    return max(volume - reach, 0.0), volume + reach
