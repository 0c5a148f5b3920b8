"""The places where a case and a fitted surface part, and how much each looks like a fault.

Where they part they enclose a lens. Its outer face is the fitted surface for a dent, and the case's for a leak.
Anatomy makes such lenses too, but the model can bend to them, and they are thin or long, lie where people differ,
and have no crease round their foot. Lengths are in the scene's units unless marked.
"""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dots, lengths
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.fitting.gap import Gauge, Side
from shapemc.imaging.fitting.surface import Doubt, Scene
from shapemc.imaging.fitting.zone import Zone
from shapemc.models.outliers import normal_variety

MARGIN = 0.5  # a fault reaches this far past its zone
_TOUCHING, _APART, _LEAST_DEPTH = 0.1, 0.45, 0.8  # the foot of a lens lies between the first two heights
_SUPPLE = ((1.5, 3, 500),) * 2 + ((0.7, 3, 1000),) * 3 + ((0.4, 3, 1000),) * 3  # steps that doubt nothing
_ROUGH = 0.15  # a median miss
_FAULTY = 4.6  # the evidence that scores 1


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


class Inspector:
    """Finds and scores the suspects of one scene, given a first estimate."""

    def __init__(self, scene: Scene, estimate: Estimate) -> None:
        self._scene, self._gauge, self._variety = scene, Gauge(scene), normal_variety(scene.model)
        for settings in _SUPPLE:
            estimate = scene.step(estimate, *settings)
        self._supple = scene.contacts(estimate.mesh, 6000)
        self._misfit = float(np.median(self._supple.misses)) / scene.unit

    def suspects(self, estimate: Estimate, mesh: Mesh, within: Doubt | None) -> list[Suspect]:
        """Those between the target and `mesh`, which lies near the estimate; if given, those that touch `within`."""
        (fitted, case), unit, found = self._gauge.sides(mesh), self._scene.unit, []
        pits = list(case.runs(case.heights < -_APART * unit))
        for is_leak, outer in ((False, fitted), (True, case)):
            for rows in outer.runs(outer.heights > _APART * unit):
                depth = float(outer.heights[rows].max())
                if depth < _LEAST_DEPTH * unit or (within and not within[is_leak][rows].any()):
                    continue
                structure, zone = int(outer.structures[rows[0]]), outer.zone(rows)
                doubt = Doubt(*(side.near(zone, structure, MARGIN * unit) for side in (fitted, case)))
                if not doubt.points.any() or not doubt.samples.any():
                    continue
                girth = self._girth(rows, fitted, case, doubt, is_leak)
                score = self._score(estimate, mesh, case, doubt, is_leak, np.sqrt(depth * girth))
                if not is_leak:  # a dent may be deeper than it is wide
                    for pit in (pit for pit in pits if doubt.samples[pit].mean() > 0.5):
                        zone |= case.zone(pit[~doubt.samples[pit]])
                        doubt.samples[pit] = True
                found.append(Suspect(structure, is_leak, zone, depth, score, doubt))
        return found

    def _score(self, estimate: Estimate, mesh: Mesh, case: Side, doubt: Doubt, is_leak: bool, size: float) -> float:
        """The product of the signs of a fault, each to the power of its worth."""
        unit, points = self._scene.unit, _some(doubt.points, 40)
        heights = (1 if is_leak else -1) * case.heights / unit
        misses = self._supple.misses[doubt.samples[self._supple.samples]] / unit
        unexplained = np.sqrt(np.sum(misses**2) / (len(misses) + 10))
        spread = np.median(estimate.deviations(estimate.rows(points, mesh.point_normals[points])))
        crease = self._crease(_some(doubt.samples & (heights > _TOUCHING) & (heights < _APART), 100), is_leak)
        roundness = _roundness(case.points[doubt.samples & (heights > _TOUCHING)])
        variety = np.median(self._variety[points])
        # A case that fits badly all over, as small or noisy ones do, must depart further.
        usual = np.sqrt(max(self._misfit, 0.1) * max(self._misfit / _ROUGH, 1) * variety)
        form = (size / unit) ** 0.3 * (0.3 + crease) ** 0.15 * roundness**0.25
        return float(unexplained / usual * np.sqrt(size / spread) * form / _FAULTY)

    def _girth(self, rows: Ints, fitted: Side, case: Side, doubt: Doubt, is_leak: bool) -> float:
        """The mm by which the inner face lies under the outer; for a leak on a thin neck, its own radius."""
        if not is_leak:
            return -case.heights[doubt.samples].min(initial=0)
        rows = rows[:: len(rows) // 50 + 1]
        centres = case.points[rows] - self._scene.target.normals[rows] * case.heights[rows, None] / 3
        inside = self._gauge.samples.heights(centres, case.structures[rows], 0)[0]
        return -np.r_[inside, fitted.heights[doubt.points], 0].min()

    def _crease(self, foot: Ints, is_leak: bool) -> float:
        """The usual curvature round the foot: of a ridge round a dent, or a groove round a leak."""
        target, unit, tree = self._scene.target, self._scene.unit, self._gauge.samples.tree
        if not len(foot):
            return 0.0
        spans, others = tree.query(tree.data[foot], 24)
        steps, turns = (values[others] - values[foot, None] for values in (target.points, target.normals))
        one_sheet = (spans < 0.7 * unit) & (lengths(turns) < 1.8)
        curvatures = (-1 if is_leak else 1) * unit * dots(steps, turns) / np.maximum(spans, unit / 2) ** 2
        return float(np.median((curvatures * one_sheet).max(axis=1)))


def _some(chosen: Bools, most: int) -> Ints:
    rows = np.flatnonzero(chosen)
    return rows[:: len(rows) // most + 1]


def _roundness(points: Floats) -> float:
    """Width over length."""
    if len(points) < 4:
        return 0.1
    _, width, length = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)[::-1]
    return float(width / length)
