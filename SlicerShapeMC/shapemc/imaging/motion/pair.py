"""The field between two phases of one patient, from their surfaces, CTs and landmarks, coarse to fine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.motion.contacts import Landmarks, Surfaces
from shapemc.imaging.motion.solver import Demand, relaxed
from shapemc.imaging.motion.vessels import Air, Vessels
from shapemc.imaging.outline import Outline
from shapemc.imaging.registration.target import Target
from shapemc.progress import Progress, silent

_MARGIN = 25.0  # mm of grid around the lungs


@dataclass(frozen=True, eq=False)
class Phase:
    """One moment of a breath: the `lungs`' surfaces, the CT if there is one, and the grid of the CT or mask."""

    lungs: Sequence[Outline]
    ct: sitk.Image | None = None
    scan: Grid | None = None

    @cached_property
    def samples(self) -> Target:
        return Target.of(self.lungs, 6000)

    @cached_property
    def air(self) -> Air | None:
        return None if self.ct is None else Air.of(self.ct, self.lungs)

    @property
    def corners(self) -> Floats:
        """(n, 3) points whose box holds all that was scanned."""
        return self.samples.points if self.scan is None else self.scan.corners()

    @property
    def litres(self) -> float:
        return sum(lung.mesh.volume for lung in self.lungs) / 1e6


@dataclass(frozen=True)
class Level:
    """Lengths are in mm.

    Attributes:
        spacing: of the field's nodes.
        samples: of each lung's surface.
        tolerance: the gap between the surfaces past which it counts linearly.
        rigidity: the weight of bending against a landmark's squared miss.
        detail: the size of voxel at which the CTs are compared; None leaves them out.
        rounds: Gauss-Newton steps.
    """

    spacing: float
    samples: int
    tolerance: float
    rigidity: float
    detail: float | None
    rounds: int


LEVELS = (
    Level(30, 400, 8, 100, None, 6),
    Level(20, 800, 4, 10, None, 4),
    Level(20, 800, 3, 3, 6, 8),
    Level(14, 1500, 2, 1, 4, 8),
    Level(10, 1500, 1.5, 1, 2.5, 8),
    Level(7, 1500, 1, 1, 1.5, 6),
)


def field_between(
    start: Phase, end: Phase | None, landmarks: tuple[Floats, Floats] | None = None, progress: Progress = silent
) -> DisplacementField:
    """The field, without folds, that moves the lungs of `start` onto those of `end`, and landmarks onto theirs.

    Only the lungs steer it, so it slides along the chest wall. Outside them it just continues smoothly.
    """
    shift = np.zeros(3)
    if landmarks is not None:
        shift = np.median(landmarks[1] - landmarks[0], axis=0)
    elif end is not None and not (start.samples.cut.any() or end.samples.cut.any()):
        shift = end.samples.points.mean(axis=0) - start.samples.points.mean(axis=0)
    field = DisplacementField(shift.reshape(1, 1, 1, 3), Grid.around(np.zeros((1, 3)), 1, 0))
    images = (start.air, end.air) if end is not None and start.air and end.air else None
    levels = LEVELS if images else LEVELS[:-1]
    for done, level in enumerate(levels):
        progress("Registering the phases", done, len(levels))
        grid = Grid.around(start.samples.points, level.spacing, _MARGIN)
        demands: list[Demand] = [] if landmarks is None else [Landmarks(*landmarks, grid)]
        if end is not None:
            ours, theirs = (phase.samples.thinned(level.samples) for phase in (start, end))
            demands.append(Surfaces(ours, theirs, grid, level.tolerance))
        if images and level.detail:
            demands.append(Vessels(images[0].at(level.detail), images[1].at(level.detail), grid))
        field = relaxed(DisplacementField.of(field, grid), demands, level.rigidity, level.rounds).unfolded()
    progress("Registering the phases", len(levels), len(levels))
    return field
