"""Finding a segmentation's faults: suspects are left out of the fit, and must then stand out more, or be cleared."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.drape import draped
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.fitting.lenses import MARGIN
from shapemc.imaging.fitting.surface import Scene
from shapemc.imaging.fitting.suspects import Inspector, Suspect
from shapemc.progress import Progress, silent

SAMPLES = 12_000  # of each structure
_BARS = (0.3, 0.55, 0.75, 1.0)  # the score that keeps a suspect, round by round
_SETTLING = ((1.5, 0.8, 500), (1, 0.7, 500))
_STRICT = (0.35, 0.7, 1000)


@dataclass(frozen=True, eq=False)
class Findings:
    """One structure's `faults`, the suspects that were `cleared`, and the surface as it should be.

    `patch` follows the patient and spans the faults; `estimate` is the instance beneath it.
    """

    scene: Scene
    estimate: Estimate
    patch: Mesh
    faults: list[Suspect]
    cleared: list[Suspect]

    def without_leaks(self) -> "Findings":
        return replace(self, faults=[fault for fault in self.faults if not fault.lens.is_leak])

    def covers(self, points: Floats) -> Bools:
        """Which (n, 3) points lie in or beside a fault."""
        margin, covered = MARGIN * self.scene.unit, np.zeros(len(points), bool)
        for fault in self.faults:
            covered |= fault.lens.zone.distances(points, margin) < margin
        return covered

    def suspicion(self, points: Floats) -> Floats:
        """(n,) the score of the suspect that each point lies in, fading with distance; over 1 where it `covers`."""
        unit, result = self.scene.unit, np.zeros(len(points))
        for suspect in self.faults + self.cleared:
            spans, edge = suspect.lens.zone.distances(points, 4 * unit) / unit, min(suspect.score, 1)
            fading = np.interp(spans, [0, MARGIN, 2 * MARGIN, 4], [suspect.score, edge, edge / 3, 0])
            result = np.maximum(result, fading)
        return result


def find_faults(scene: Scene, estimate: Estimate, progress: Progress = silent, caution: float = 1.0) -> list[Findings]:
    """Search from a stiff estimate, with bars that are `caution` times as high.

    Each structure is searched alone. Modes that had to serve several would follow none, and take anatomy for faults.
    """
    parts, found = scene.parts(), []
    for done, part in enumerate(parts):
        report = partial(progress, "Looking for faults", done, len(parts))
        found.append(_search(part, replace(estimate, model=part.model), caution, report))
    progress("Looking for faults", len(parts), len(parts))
    return found


def _search(scene: Scene, estimate: Estimate, caution: float, report: Callable[[], object]) -> Findings:
    inspector = Inspector(scene, estimate)
    for settings in _SETTLING:
        estimate = scene.step(estimate, *settings)
    mesh, doubt, cleared = estimate.mesh, None, []
    for bar in np.multiply(_BARS, caution):
        report()
        suspects = inspector.suspects(estimate, mesh, doubt)
        cleared += [suspect for suspect in suspects if suspect.score < bar]
        suspects = [suspect for suspect in suspects if suspect.score >= bar]
        if not suspects:
            break
        doubt = reduce(or_, (suspect.lens.doubt for suspect in suspects))
        for _ in range(2):
            estimate = scene.step(estimate, *_STRICT, doubt)
        mesh = draped(scene, estimate.mesh, doubt, rounds=1)
    return Findings(scene, estimate, mesh, _merged(suspects), cleared)


def _merged(suspects: list[Suspect]) -> list[Suspect]:
    """One for each fault, which may have shown as several lenses."""
    merged: list[Suspect] = []
    for suspect in suspects:
        group = [suspect, *(other for other in merged if other.lens.meets(suspect.lens))]
        merged = [other for other in merged if other not in group]
        merged.append(Suspect(reduce(or_, (one.lens for one in group)), max(one.score for one in group)))
    return merged
