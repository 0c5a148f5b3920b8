"""A region of space, as a union of balls."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, dots

_MOST_BALLS = 200
_CHUNK = 4096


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
        near, centres = np.flatnonzero(((points >= low) & (points <= high)).all(axis=1)), self.centres - low
        for rows in np.array_split(near, len(near) // _CHUNK + 1):
            here = points[rows] - low
            squares = dots(here, here)[:, None] + (dots(centres, centres) - 2 * here @ centres.T)
            result[rows] = (np.sqrt(np.abs(squares)) - self.radii).min(axis=1)
        return result
