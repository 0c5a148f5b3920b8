"""The gap between a fitted surface and a case, seen from each of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints, dots
from shapemc.geometry.closest import tree_of
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.surface import Scene
from shapemc.imaging.fitting.zone import Zone

_LINK = 1.7  # sample spacings


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two surfaces: its points, their links, and their heights in mm above the other surface."""

    points: Floats
    links: sparse.csr_array
    heights: Floats
    discs: "Discs"

    def runs(self, chosen: Bools) -> Iterator[Ints]:
        """The connected groups among the chosen points."""
        rows = np.flatnonzero(chosen)
        count, groups = connected_components(self.links[rows][:, rows], directed=False)
        return (rows[groups == group] for group in range(count))

    def zone(self, rows: Ints) -> Zone:
        """The balls about these points that just reach the other surface."""
        return Zone.of(self.points[rows], np.abs(self.heights[rows]))

    def near(self, zone: Zone, margin: float) -> Bools:
        return zone.distances(self.points, margin) < margin


class Discs:
    """A surface as oriented discs."""

    def __init__(self, points: Floats, normals: Floats) -> None:
        self.tree, self._normals = tree_of(points), normals

    def heights(self, points: Floats, radius: float) -> tuple[Floats, Ints]:
        """(n,) mm from points to the nearest discs of this radius, negative inside, and those discs."""
        spans, nearest = self.tree.query(points)
        across = dots(points - self.tree.data[nearest], self._normals[nearest])
        aside = (np.sqrt((spans**2 - across**2).clip(0)) - radius).clip(0)
        return np.copysign(np.hypot(across, aside), across), nearest


class Gauge:
    """Measures the gap from any mesh of the model to one scene's target. The scan's border makes none."""

    def __init__(self, scene: Scene) -> None:
        target, count = scene.target, len(scene.target.points)
        self.scene, self._spacing = scene, scene.unit * np.sqrt(len(scene.model.mean) / count)
        self.samples = Discs(target.points, target.normals)
        pairs = self.samples.tree.query_pairs(_LINK * self._spacing, output_type="ndarray")
        self._links = sparse.csr_array((np.ones(len(pairs), bool), pairs.T), shape=(count, count))

    def sides(self, mesh: Mesh) -> tuple[Side, Side]:
        """The mesh's side, and the case's."""
        target = self.scene.target
        above, nearest = self.samples.heights(mesh.points, self._spacing)
        above[~target.sees(mesh.points) | target.cut[nearest]] = 0
        discs = Discs(mesh.points, mesh.point_normals)
        below = discs.heights(target.points, 0.7 * mesh.spacing)[0] * ~target.cut
        fitted = Side(mesh.points, self.scene.links, above, discs)
        return fitted, Side(target.points, self._links, below, self.samples)
