"""Finding a segmentation's faults: suspects are left out of the fit, and must then stand out more, or be cleared."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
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
BARS = (0.3, 0.55, 0.75, 1.0)  # the score that keeps a suspect, round by round
_SETTLING = ((1.5, 0.8, 500), (1, 0.7, 500))
_STRICT = (0.25, 1.2, 650)


@dataclass(frozen=True, eq=False)
class Findings:
    """The `faults`, the suspects that were `cleared`, and the surface as it should be.

    `patch` follows the patient and spans the faults; `estimate` is the instance beneath it.
    """

    scene: Scene
    estimate: Estimate
    patch: Mesh
    faults: list[Suspect]
    cleared: list[Suspect]

    def patch_of(self, structure: int) -> Mesh:
        return self.scene.model.domain.meshes(self.patch.points)[structure]

    def faults_of(self, structure: int) -> list[Suspect]:
        return [fault for fault in self.faults if fault.lens.structure == structure]

    def covers(self, points: Floats, structure: int) -> Bools:
        """Which (n, 3) points of a structure lie in or beside a fault."""
        margin, covered = MARGIN * self.scene.unit, np.zeros(len(points), bool)
        for fault in self.faults_of(structure):
            covered |= fault.lens.zone.distances(points, margin) < margin
        return covered

    def covered(self, meshes: Sequence[Mesh]) -> Bools:
        """The same for all points of one mesh for each structure."""
        return np.concatenate([self.covers(mesh.points, structure) for structure, mesh in enumerate(meshes)])

    def suspicion(self, meshes: Sequence[Mesh]) -> Floats:
        """For those points, the score of the suspect that each lies in, fading with distance; over 1 if `covered`."""
        unit, parts = self.scene.unit, [np.zeros(len(mesh.points)) for mesh in meshes]
        for suspect in self.faults + self.cleared:
            number, edge = suspect.lens.structure, min(suspect.score, 1)
            spans = suspect.lens.zone.distances(meshes[number].points, 4 * unit) / unit
            fading = np.interp(spans, [0, MARGIN, 2 * MARGIN, 4], [suspect.score, edge, edge / 3, 0])
            parts[number] = np.maximum(parts[number], fading)
        return np.concatenate(parts)


def find_faults(
    scene: Scene, estimate: Estimate, progress: Progress = silent, bars: Sequence[float] = BARS
) -> Findings:
    """Search from a stiff estimate."""
    inspector = Inspector(scene, estimate)
    for settings in _SETTLING:
        estimate = scene.step(estimate, *settings)
    mesh, doubt, cleared = estimate.mesh, None, []
    for done, bar in enumerate(bars):
        progress("Looking for faults", done, len(bars))
        suspects = inspector.suspects(estimate, mesh, doubt)
        cleared += [suspect for suspect in suspects if suspect.score < bar]
        suspects = [suspect for suspect in suspects if suspect.score >= bar]
        if not suspects:
            break
        doubt = reduce(or_, (suspect.lens.doubt for suspect in suspects))
        for _ in range(2):
            estimate = scene.step(estimate, *_STRICT, doubt)
        mesh = draped(scene, estimate.mesh, doubt, rounds=1)
    progress("Looking for faults", len(bars), len(bars))
    return Findings(scene, estimate, mesh, _merged(suspects), cleared)


def _merged(suspects: list[Suspect]) -> list[Suspect]:
    """One for each fault, which may have shown as several lenses."""
    merged: list[Suspect] = []
    for suspect in suspects:
        group = [suspect, *(other for other in merged if other.lens.meets(suspect.lens))]
        merged = [other for other in merged if other not in group]
        merged.append(Suspect(reduce(or_, (one.lens for one in group)), max(one.score for one in group)))
    return merged
