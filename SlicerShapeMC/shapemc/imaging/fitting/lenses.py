"""The lenses that a case and a fitted surface enclose where they part. Constants are in the scene's units."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, Ints, lengths
from shapemc.imaging.fitting.gap import Gauge, Side
from shapemc.imaging.fitting.surface import Doubt
from shapemc.imaging.fitting.zone import Zone

MARGIN = 0.5  # a lens reaches this far past its zone
APART = 0.45
_LEAST_DEPTH = 0.8
_LEAST_CAVE = 1.3  # the radius of a ball that no hilum holds
_PROBES = (1.0, 2.0, 3.5)


@dataclass(frozen=True, eq=False)
class Lens:
    """A dent or a leak.

    Attributes:
        is_leak: whether the case holds too much there, rather than too little.
        zone: balls that fill it.
        depth: mm from one surface to the other.
        size: mm, the radius of a half ball that is as thick.
        doubt: what lies in or beside it.
    """

    is_leak: bool
    zone: Zone
    depth: float
    size: float
    doubt: Doubt

    def meets(self, other: "Lens") -> bool:
        return self.is_leak == other.is_leak and bool((self.doubt.samples & other.doubt.samples).any())

    def __or__(self, other: "Lens") -> "Lens":
        depth, size = max(self.depth, other.depth), max(self.size, other.size)
        return Lens(self.is_leak, self.zone | other.zone, depth, size, self.doubt | other.doubt)


def lenses(gauge: Gauge, fitted: Side, case: Side) -> Iterator[Lens]:
    """Leaks, where the case stands out; dents, where the fitted surface does; and caves, dents with a narrow mouth."""
    unit = gauge.scene.unit

    def beside(zone: Zone) -> Doubt:
        doubt = Doubt(*(side.near(zone, MARGIN * unit) for side in (fitted, case)))
        if not doubt.points.any():  # a cave lies under no point, but has a nearest
            doubt.points[lengths(fitted.points - zone.centres.mean(axis=0)).argmin()] = True
        return doubt

    def raised(side: Side) -> Iterator[tuple[Ints, float]]:
        for rows in side.runs(side.heights > APART * unit):
            if (depth := float(side.heights[rows].max())) > _LEAST_DEPTH * unit:
                yield rows, depth

    for rows, depth in raised(case):
        doubt = beside(zone := case.zone(rows))
        # On a thin neck, a leak is as thick as the ball that it holds.
        girth = max(
            -fitted.heights[doubt.points].min(), -_probe(gauge, case, rows, -case.heights[rows] / 3)[1].min(), 0
        )
        yield Lens(True, zone, depth, np.sqrt(depth * girth), doubt)

    pits, filled = list(case.runs(case.heights < -APART * unit)), np.zeros(len(case.points), bool)
    for rows, depth in raised(fitted):
        doubt = beside(zone := fitted.zone(rows))
        girth = -case.heights[doubt.samples].min(initial=0)
        for pit in (pit for pit in pits if doubt.samples[pit].mean() > 0.5):  # a dent may be deeper than it is wide
            zone |= case.zone(pit[~doubt.samples[pit]])
            doubt.samples[pit] = True
        filled |= doubt.samples
        yield Lens(False, zone, depth, np.sqrt(depth * girth), doubt)

    for pit in pits:
        rows = pit[~filled[pit]]
        if (depth := float(-case.heights[rows].min(initial=0))) < 2 * _LEAST_CAVE * unit:
            continue
        probes = (_probe(gauge, case, rows, np.minimum(step * unit, -case.heights[rows])) for step in _PROBES)
        centres, radii = map(np.concatenate, zip(*probes, strict=True))
        buried = np.minimum(radii, -fitted.discs.heights(centres, 0)[0])  # an open groove holds a ball too
        if buried.max() > _LEAST_CAVE * unit:
            zone = Zone(centres[wide := radii > _LEAST_DEPTH * unit], radii[wide])
            yield Lens(False, zone, depth, float(buried.max()), beside(zone))


def _probe(gauge: Gauge, case: Side, rows: Ints, steps: Floats) -> tuple[Floats, Floats]:
    """The places `steps` mm along the normals of some of these samples, and their heights above the case."""
    few = slice(None, None, len(rows) // 100 + 1)
    places = case.points[rows[few]] + gauge.scene.target.normals[rows[few]] * steps[few, None]
    return places, case.discs.heights(places, 0)[0]
