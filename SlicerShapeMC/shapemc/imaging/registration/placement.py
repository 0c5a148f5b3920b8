"""The atlas laid on one case, and how well it lies there."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats, dots, lengths
from shapemc.geometry.alignment import Affine
from shapemc.geometry.closest import closest_points, tree_of
from shapemc.geometry.deformation import AtlasToCase, PointMap, jacobians
from shapemc.imaging.registration.elastic import deform
from shapemc.imaging.registration.pose import find_affine
from shapemc.imaging.registration.target import Target, features
from shapemc.imaging.registration.template import Template


@dataclass(frozen=True, eq=False)
class Placement:
    """Distances are in mm and leave out the scan's border.

    Attributes:
        points: (points, 3) the atlas's landmarks in the case's own LPS mm.
        observed: (points,) false where a landmark lies beyond the scan or on its border.
        to_case: the mean and 95th percentile of the distance from the landmarks to the case's surface.
        from_case: the same from the case's surface to the landmarks' mesh.
        least_jacobian: the smallest local change of volume at the landmarks, relative to the usual one.
        crossing_points: how many landmarks lie on triangles that cut their own structure.
    """

    points: Floats
    observed: Bools
    to_case: tuple[float, float]
    from_case: tuple[float, float]
    least_jacobian: float
    crossing_points: int


def register(template: Template, target: Target, turn: Affine | None = None) -> AtlasToCase:
    """The deformation that lays the template on the target; `turn` first lays it the same way up."""
    upright = target if turn is None else target.turned(turn.inverse())
    deformation = deform(template, upright, find_affine(template.samples, upright))
    return deformation if turn is None else deformation.then(turn)


def place(atlas: Template, deformation: PointMap, target: Target) -> Placement:
    """Carry the atlas's landmarks through the deformation, and compare them with the case."""
    points = deformation(atlas.mesh.points)
    placed = atlas.at(points)
    growth = np.linalg.det(jacobians(deformation, atlas.mesh.points[:: len(points) // 500 + 1]))
    usual = np.median(growth)  # negative for a mirrored case
    reach = 0.01 * target.size
    ours = features(points, np.sign(usual) * placed.mesh.point_normals, atlas.structures, reach)
    nearest = tree_of(target.features(reach)).query(ours)[1]
    observed = target.sees(points) & ~target.cut[nearest]
    # Samples are discs of the surface, so a landmark beside one is as far away as its rim.
    offsets = points - target.points[nearest]
    across = dots(offsets, target.normals[nearest])
    radius = 1.5 * np.sqrt(placed.mesh.area / len(target.points))
    to_case = np.hypot(across, (np.sqrt((lengths(offsets) ** 2 - across**2).clip(0)) - radius).clip(0))
    few = target.thinned(3000)
    from_case = []
    for number, mesh in enumerate(placed.meshes):
        samples = few.points[(few.structures == number) & ~few.cut]
        from_case.append(lengths(closest_points(mesh, samples, 3)[0] - samples))
    return Placement(
        points,
        observed,
        _mean_and_tail(to_case[observed] if observed.any() else to_case),
        _mean_and_tail(np.concatenate(from_case)),
        float((growth / usual).min()),
        int(atlas.crossing_points(points).sum()),
    )


def _mean_and_tail(distances: Floats) -> tuple[float, float]:
    return float(distances.mean()), float(np.quantile(distances, 0.95))
