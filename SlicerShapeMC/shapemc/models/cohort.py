"""Cases in correspondence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.geometry.deformation import PointMap
from shapemc.models.domain import Domain


@dataclass(frozen=True, eq=False)
class Cohort:
    """Point i of every shape marks the same anatomy.

    Attributes:
        names: one for each of the N cases.
        shapes: (N, points, dims), each in its case's own LPS mm.
        observed: (N, points), false where a point lies beyond the scan, so that its position is a guess.
        domain: the faces, structures and atlas that the shapes share.
        deformations: for each case, what moves points from the atlas to it; none for given correspondences.
    """

    names: tuple[str, ...]
    shapes: Floats
    observed: Bools
    domain: Domain
    deformations: Sequence[PointMap] = ()

    def __repr__(self) -> str:
        return f"Cohort({len(self)} cases, {self.shapes.shape[1]} points, {self.shapes.shape[2]} values each)"

    def __len__(self) -> int:
        return len(self.names)

    @property
    def samples(self) -> Floats:
        """The shapes, with NaN for every point that was not observed."""
        return np.where(self.observed[..., None], self.shapes, np.nan)
