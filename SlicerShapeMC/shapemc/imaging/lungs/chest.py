"""The air in and around the chest, with the walls that divide it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.imaging.lungs.body import padding, spine_column, walled_in
from shapemc.imaging.lungs.grid import bounds, corner
from shapemc.imaging.lungs.hounsfield import AERATED
from shapemc.imaging.morphology import blurred, eroded, local_mean

WALL = 100.0  # HU above the surrounding air at which a voxel counts as a wall or a vessel


def no_lungs(cause: str) -> InputError:
    return InputError(f"no lungs were found: {cause}. Give a CT that shows the chest, or a segmentation of the lungs.")


@dataclass(frozen=True, eq=False)
class Chest:
    """The box of the working grid that holds the body's hollows. Arrays run (superior, posterior, left)."""

    hu: Floats
    air: Bools  # aerated, and in the field of view
    inside: Bools  # walled in by the body
    spacing: Floats
    corner: Ints  # of the box on the working grid

    @classmethod
    def of(cls, hu: Floats, spacing: Floats) -> "Chest":
        aerated, in_view = hu < AERATED, ~padding(hu)
        # Erosion takes away the thin shells of the couch, blankets and tubes.
        inside = walled_in(eroded(~aerated & in_view, max(3.0, spacing[1:].max()), spacing))
        air = aerated & in_view
        hollows = eroded(air & inside, 6.0, spacing)
        if not hollows.any():
            raise no_lungs("the scan shows no body with air inside it")
        box = bounds(hollows, np.ceil((60, 30, 30) / spacing).astype(int))  # thin recesses reach that much farther
        return cls(hu[box].copy(), air[box].copy(), inside[box].copy(), spacing, corner(box))

    @cached_property
    def relief(self) -> Floats:
        """HU above the mean of the air nearby.

        A wall thinner than a voxel shows only as a faint ridge, fainter than lungs differ in density.
        """
        means = local_mean(self.hu * self.air, 20, self.spacing)
        means /= np.maximum(local_mean(self.air, 20, self.spacing), 1e-3)
        return blurred(self.hu, 0.8, self.spacing) - means

    @cached_property
    def clear(self) -> Bools:
        """Air without walls and vessels."""
        return self.air & (self.relief < WALL)

    def positions(self, lungs: Bools) -> tuple[Floats, Floats, Floats]:
        """Broadcastable mm toward the head, toward the back, and to the left of the spine beside `lungs`."""
        levels, _, columns = bounds(lungs, np.ceil((0, 0, 50) / self.spacing).astype(int))
        midline = columns.start + spine_column(self.hu[levels, :, columns], self.spacing)
        up, back, left = np.ix_(*map(np.arange, self.hu.shape))
        return up * self.spacing[0], back * self.spacing[1], (left - midline) * self.spacing[2]
