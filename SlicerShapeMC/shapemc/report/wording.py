"""Words for places and volumes, which the reports and `describe` share."""

import re

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.domain import CUBIC_MM_PER_LITRE

# The smallest volumes, in litres, that are shown in litres and in millilitres. Smaller ones are shown in mm³.
MIN_VOLUME_IN_LITRES = 0.5
MIN_VOLUME_IN_MILLILITRES = 1e-4

# A place lies on one side of its structure when it is this far from the centre, in standard deviations along an axis.
SIDE_THRESHOLD = 0.8
SIDE_NAMES = (("right", "left"), ("anterior", "posterior"), ("inferior", "superior"))  # towards -LPS and +LPS


def volume_unit(litres: float) -> tuple[str, float]:
    """Return the name of the unit that suits a volume, and how many of that unit make a litre."""
    if litres >= MIN_VOLUME_IN_LITRES:
        return "L", 1.0
    if litres >= MIN_VOLUME_IN_MILLILITRES:
        return "mL", 1e3
    return "mm³", CUBIC_MM_PER_LITRE


def part_of_structure(position: Floats, structure_points: Floats, structure_name: str) -> str:
    """Return words such as "posterior superior part" for a (3,) position among a structure's (n, 3) LPS points."""
    offsets = (position - np.nanmean(structure_points, axis=0)) / np.nanstd(structure_points, axis=0)
    sides = [
        names[int(offset > 0)]
        for names, offset in zip(SIDE_NAMES, offsets, strict=True)
        if abs(offset) > SIDE_THRESHOLD
    ]
    # In an organ of one side of the body, right and left are called lateral and medial.
    body_side = re.match("right|left", structure_name.casefold())
    if body_side and sides and sides[0] in SIDE_NAMES[0]:
        sides[0] = "lateral" if sides[0] == body_side[0] else "medial"
    return f"{' '.join(sides) or 'central'} part"
