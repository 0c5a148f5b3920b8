"""How much a lens between a case and a fitted surface looks like a fault.

Anatomy makes lenses too, but the model can bend to them, and they are thin or long, lie where people differ, and have
no crease round their foot. Lengths are in the scene's units unless marked.
"""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dots, lengths
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.fitting.gap import Gauge, Side
from shapemc.imaging.fitting.lenses import APART, Lens, lenses
from shapemc.imaging.fitting.surface import Doubt, Scene
from shapemc.models.outliers import normal_variety

_TOUCHING = 0.1  # the foot of a lens lies between this height and `APART`
_SUPPLE = ((1.5, 3, 500),) + ((0.7, 3, 500),) * 2 + ((0.4, 3, 1000),) * 4  # steps that doubt nothing
_ROUGH = 0.18  # a median miss
_FAULTY = 4.6  # the evidence that scores 1


@dataclass(frozen=True, eq=False)
class Suspect:
    """A lens, which from a `score` of 1 up is taken for a fault."""

    lens: Lens
    score: float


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
        (fitted, case), found = self._gauge.sides(mesh), []
        for lens in lenses(self._gauge, fitted, case):
            if within is None or (within.samples & lens.doubt.samples).any():
                found.append(Suspect(lens, self._score(estimate, mesh, case, lens)))
        return found

    def _score(self, estimate: Estimate, mesh: Mesh, case: Side, lens: Lens) -> float:
        """The product of the signs of a fault, each to the power of its worth."""
        doubt, is_leak, size = lens.doubt, lens.is_leak, lens.size
        unit, points = self._scene.unit, _some(doubt.points, 40)
        heights = (1 if is_leak else -1) * case.heights / unit
        misses = self._supple.misses[doubt.samples[self._supple.samples]] / unit
        unexplained = np.sqrt(np.sum(misses**2) / (len(misses) + 10))
        spread = np.median(estimate.deviations(estimate.rows(points, mesh.point_normals[points])))
        crease = self._crease(_some(doubt.samples & (heights > _TOUCHING) & (heights < APART), 100), is_leak)
        roundness = _roundness(case.points[doubt.samples & (heights > _TOUCHING)])
        variety = np.median(self._variety[points])
        # A case that fits badly all over, as small or noisy ones do, must depart further.
        usual = np.sqrt(max(self._misfit, 0.1) * max(self._misfit / _ROUGH, 1) * variety)
        form = (size / unit) ** 0.3 * (0.3 + crease) ** 0.15 * roundness**0.25
        return float(unexplained / usual * np.sqrt(size / spread) * form / _FAULTY)

    def _crease(self, foot: Ints, is_leak: bool) -> float:
        """The usual curvature round the foot: of a ridge round a dent, or a groove round a leak."""
        target, unit, tree = self._scene.target, self._scene.unit, self._gauge.samples.tree
        if not len(foot):
            return 0.0
        spans, others = tree.query(target.points[foot], 24)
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
