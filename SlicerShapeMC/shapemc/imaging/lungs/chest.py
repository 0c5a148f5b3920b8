"""The air inside the patient, with the walls that divide it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.imaging.lungs.body import axial_hull, body_of, enclosed
from shapemc.imaging.lungs.grid import Box, bounds, corner
from shapemc.imaging.lungs.hounsfield import AERATED
from shapemc.imaging.lungs.morphology import blurred, eroded

WALL = 100.0  # HU above the surrounding air at which a voxel counts as a wall or a vessel


def no_lungs(cause: str) -> InputError:
    return InputError(f"no lungs were found: {cause}. Give a CT that shows the chest, or a segmentation of the lungs.")


@dataclass(frozen=True, eq=False)
class Chest:
    """A box of the working grid. Arrays run (superior, posterior, left)."""

    hu: Floats
    air: Bools  # aerated, and within the body's outline
    inside: Bools  # with the body on all four sides
    relief: Floats  # HU above the mean of the air nearby
    spacing: Floats
    corner: Ints  # of the box on the working grid
    midline: float  # mm from the working grid's first column

    @classmethod
    def of(cls, hu: Floats, spacing: Floats) -> "Chest":
        aerated = hu < AERATED
        body = body_of(~aerated, spacing)
        inside = enclosed(body)
        hollows = eroded(aerated & inside, 6.0, spacing)
        if not hollows.any():
            raise no_lungs("the scan shows no body with air inside it")
        box = bounds(hollows, np.ceil(45 / spacing).astype(int))
        levels = box[0]
        widths = body[hollows.any(axis=(1, 2))].sum(axis=(0, 1))
        midline = np.average(np.arange(len(widths)), weights=widths + 1e-9) * spacing[2]
        air = aerated[box] & axial_hull(body[levels])[:, *box[1:]]
        hu = hu[box].copy()
        return cls(hu, air, inside[box], _relief(hu, air, spacing), spacing, corner(box), midline)

    def within(self, box: Box) -> "Chest":
        arrays = {name: getattr(self, name)[box].copy() for name in ("hu", "air", "inside", "relief")}
        return replace(self, corner=self.corner + corner(box), **arrays)

    @cached_property
    def clear(self) -> Bools:
        """Air without walls and vessels."""
        return self.air & (self.relief < WALL)

    @cached_property
    def positions(self) -> tuple[Floats, Floats, Floats]:
        """Broadcastable mm toward the head, toward the back, and to the left of the midline."""
        up, back, left = (
            at * step for at, step in zip(np.indices(self.hu.shape, sparse=True), self.spacing, strict=True)
        )
        return up, back, left + self.corner[2] * self.spacing[2] - self.midline


def _relief(hu: Floats, air: Bools, spacing: Floats) -> Floats:
    """A wall thinner than a voxel shows only as a faint ridge, and lung density varies by more than that."""
    window = (20 / spacing).astype(int) | 1
    weights = ndimage.uniform_filter(air.astype(np.float32), window)
    return blurred(hu, 0.8, spacing) - ndimage.uniform_filter(hu * air, window) / np.maximum(weights, 1e-3)
