"""The places where a case and a fitted surface part, and how much each looks like a fault.

Where they part they enclose a lens. Its outer face is the fitted surface for a dent, and the case's for a leak.
Anatomy makes such lenses too, but thin ones, where the model is unsure, and with no crease round their foot.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints, dots, lengths
from shapemc.geometry.closest import tree_of
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.fitting.surface import Doubt, Scene
from shapemc.imaging.fitting.zone import Zone

# Lengths are in the scene's units.
MARGIN = 0.5  # a fault reaches this far past its zone
_APART = 0.45  # the surfaces have parted
_LEAST_DEPTH = 0.8
_TOUCHING = 0.1
_CREASE_REACH = 0.7
_CREASE_WEIGHT = 0.6
_FAULTY = 9.5  # the evidence that scores 1


@dataclass(frozen=True, eq=False)
class Suspect:
    """A dent or a leak in one structure.

    Attributes:
        structure: its number.
        is_leak: whether the case holds too much there, rather than too little.
        zone: balls that fill the lens.
        depth: mm.
        score: from 1 up it is taken for a fault.
        doubt: what lies in or beside it.
    """

    structure: int
    is_leak: bool
    zone: Zone
    depth: float
    score: float
    doubt: Doubt


@dataclass(frozen=True, eq=False)
class _Side:
    """One of the two surfaces: its points, their links, and their heights in mm above the other surface."""

    points: Floats
    links: sparse.csr_array
    structures: Ints
    heights: Floats

    def runs(self, chosen: Bools) -> Iterator[Ints]:
        """The connected groups among the chosen points."""
        rows = np.flatnonzero(chosen)
        count, groups = connected_components(self.links[rows][:, rows], directed=False)
        return (rows[groups == group] for group in range(count))

    def zone(self, rows: Ints) -> Zone:
        return Zone.of(self.points[rows], np.abs(self.heights[rows]))


class Inspector:
    """Compares surfaces with one scene's target."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self._samples = scene, _Facets(scene.target.points, scene.target.normals, scene.target.structures)

    def suspects(self, estimate: Estimate, mesh: Mesh, leeway: float, within: Doubt | None) -> list[Suspect]:
        """Those between the target and `mesh`, which lies near the estimate; if given, those that touch `within`."""
        fitted, case = self._sides(mesh)
        unit, found = self.scene.unit, []
        for is_leak, outer, inner in ((False, fitted, case), (True, case, fitted)):
            inner_runs = list(inner.runs(inner.heights < -_APART * unit))
            for rows in outer.runs(outer.heights > _APART * unit):
                if outer.heights[rows].max() < _LEAST_DEPTH * unit or (within and not within[is_leak][rows].any()):
                    continue
                structure, zone = int(outer.structures[rows[0]]), outer.zone(rows)
                # The inner face belongs to it too, where most of that lies under the outer one.
                under = (zone.distances(inner.points, MARGIN * unit) < MARGIN * unit) & (inner.structures == structure)
                for run in inner_runs:
                    zone = zone | inner.zone(run) if under[run].mean() > 0.5 and not is_leak else zone
                doubt = Doubt(*(self._beside(zone, side, structure) for side in (fitted, case)))
                depth = float(outer.heights[rows].max())
                girth = max(-inner.heights[under].min(initial=0), self._girth(rows, case) if is_leak else 0)
                spread = self._spread(estimate, mesh, doubt.points) * leeway
                score = np.sqrt(depth * girth) / spread * (1 + _CREASE_WEIGHT * self._crease(case, doubt, is_leak))
                found.append(Suspect(structure, is_leak, zone, depth, float(score / _FAULTY), doubt))
        return found

    def _sides(self, mesh: Mesh) -> tuple[_Side, _Side]:
        scene, target = self.scene, self.scene.target
        spacing = np.sqrt(mesh.area / len(target.points))
        above, nearest = self._samples.heights(mesh.points, scene.structures, spacing)
        above[~target.sees(mesh.points) | target.cut[nearest]] = 0
        facets = _Facets(mesh.points, mesh.point_normals, scene.structures)
        below = facets.heights(target.points, target.structures, 0.7 * mesh.spacing)[0] * ~target.cut
        return (
            _Side(mesh.points, mesh.adjacency, scene.structures, above),
            _Side(target.points, self._links, target.structures, below),
        )

    def _beside(self, zone: Zone, side: _Side, structure: int) -> Bools:
        margin = MARGIN * self.scene.unit
        return (zone.distances(side.points, margin) < margin) & (side.structures == structure)

    def _girth(self, rows: Ints, case: _Side) -> float:
        """The radius of a ball that fits into a leak, which may hang by a thin neck."""
        rows = rows[:: len(rows) // 50 + 1]
        centres = case.points[rows] - self.scene.target.normals[rows] * case.heights[rows, None] / 3
        return float(-self._samples.heights(centres, case.structures[rows], 0)[0].min())

    def _spread(self, estimate: Estimate, mesh: Mesh, points: Bools) -> float:
        """How many mm the model is unsure by, across these points of the surface."""
        rows = np.flatnonzero(points)
        rows = rows[:: len(rows) // 40 + 1]
        return (
            float(np.median(estimate.deviations(estimate.rows(rows, mesh.point_normals[rows]))))
            if len(rows)
            else np.inf
        )

    def _crease(self, case: _Side, doubt: Doubt, is_leak: bool) -> float:
        """The usual curvature, per unit, round the foot: of a ridge round a dent, or a groove round a leak."""
        sign, unit = (1 if is_leak else -1), self.scene.unit
        foot = np.flatnonzero(
            doubt.samples & (np.abs(sign * case.heights / unit - (_APART + _TOUCHING) / 2) < (_APART - _TOUCHING) / 2)
        )
        if not len(foot):
            return 0.0
        foot, target = foot[:: len(foot) // 100 + 1], self.scene.target
        spans, others = self._samples.tree.query(self._samples.tree.data[foot], 24)
        steps, turns = (values[others] - values[foot, None] for values in (target.points, target.normals))
        one_sheet = (spans < _CREASE_REACH * unit) & (lengths(turns) < 1.8)
        curvatures = -sign * unit * dots(steps, turns) / np.maximum(spans, unit / 2) ** 2
        return float(np.median((curvatures * one_sheet).max(axis=1)))

    @cached_property
    def _links(self) -> sparse.csr_array:
        count = len(self.scene.target.points)
        reach = 1.25 * self.scene.unit * np.sqrt(len(self.scene.structures) / count)
        pairs = self._samples.tree.query_pairs(reach, output_type="ndarray")
        return sparse.csr_array((np.ones(len(pairs), bool), pairs.T), shape=(count, count))


class _Facets:
    """A surface as oriented discs. Each structure is moved far from the others, so that it is searched alone."""

    def __init__(self, points: Floats, normals: Floats, structures: Ints) -> None:
        self.tree, self._normals = tree_of(points + 1e5 * structures[:, None]), normals

    def heights(self, points: Floats, structures: Ints, radius: float) -> tuple[Floats, Ints]:
        """(n,) mm from points to the nearest discs of this radius, negative inside, and those discs."""
        places = points + 1e5 * structures[:, None]
        spans, nearest = self.tree.query(places)
        across = dots(places - self.tree.data[nearest], self._normals[nearest])
        aside = (np.sqrt((spans**2 - across**2).clip(0)) - radius).clip(0)
        return np.copysign(np.hypot(across, aside), across), nearest
