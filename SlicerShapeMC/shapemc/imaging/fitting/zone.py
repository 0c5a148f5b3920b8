"""A region of space, as a union of balls."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, dots

_MOST_BALLS = 200
_CHUNK = 1024


@dataclass(frozen=True, eq=False)
class Zone:
    """(n, 3) centres and (n,) radii, in LPS mm."""

    centres: Floats
    radii: Floats

    @classmethod
    def of(cls, centres: Floats, radii: Floats) -> "Zone":
        """Enough of many overlapping balls."""
        step = len(radii) // _MOST_BALLS + 1
        return cls(centres[::step], radii[::step])

    def __or__(self, other: "Zone") -> "Zone":
        return Zone(np.r_[self.centres, other.centres], np.r_[self.radii, other.radii])

    def box(self, margin: float) -> Floats:
        """(2, 3) the lowest and highest corner."""
        reach = self.radii[:, None] + margin
        return np.stack([(self.centres - reach).min(axis=0), (self.centres + reach).max(axis=0)])

    def distances(self, points: Floats, most: float) -> Floats:
        """(n,) mm from each point to the zone, negative inside; infinite for those well beyond `most`."""
        (low, high), result = self.box(most), np.full(len(points), np.inf)
        near = np.arange(len(points))
        for axis in range(3):
            near = near[np.abs(points[near, axis] - (low + high)[axis] / 2) <= (high - low)[axis] / 2]
        centres = self.centres - low
        # |c − p|² is the product of (−2c, |c|², 1) and (p, 1, |p|²).
        balls = np.c_[-2 * centres, dots(centres, centres), np.ones(len(centres))].astype(np.float32)
        for rows in np.array_split(near, len(near) // _CHUNK + 1):
            here = (points[rows] - low).T
            spans = balls @ np.vstack([here, np.ones(len(rows)), dots(here.T, here.T)], dtype=np.float32)
            np.sqrt(np.abs(spans, out=spans), out=spans)
            spans -= self.radii[:, None].astype(np.float32)
            result[rows] = spans.min(axis=0)
        return result
