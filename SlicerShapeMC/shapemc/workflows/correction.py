"""What `correct` returns."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.repair import Change


@dataclass(frozen=True)
class Fault:
    """A "dent" that was filled or a "leak" that was removed: where in LPS mm, how deep in mm, and its score."""

    kind: str
    centre: tuple[float, ...]
    depth: float
    millilitres: float
    score: float

    @classmethod
    def of(cls, change: Change) -> "Fault":
        lens = change.lens
        centre = tuple(np.average(lens.zone.centres, axis=0, weights=lens.zone.radii**3).tolist())
        return cls("leak" if lens.is_leak else "dent", centre, lens.depth, change.volume / 1e3, change.score)


@dataclass(frozen=True, eq=False)
class Correction:
    """A corrected case, in its own LPS mm. Suspicion runs from 0, and from 1 up the surface is replaced.

    Attributes:
        mesh: the corrected surface; for points, the corrected points.
        suspicion: for each of its points.
        uncertainty: for each of its points, a standard deviation in mm; 0 where the input was kept.
        labels: for an image, its labels on its grid with only the faults changed.
        original: the surface as it was given.
        original_suspicion: for each point of that.
        faults: what was replaced, largest first.
        coefficients: (k,) of the model's instance beneath, in standard deviations.
        volume: litres after correction; NaN without faces.
        notes: sentences for the user.
    """

    mesh: Mesh
    suspicion: Floats
    uncertainty: Floats
    labels: sitk.Image | None
    original: Mesh
    original_suspicion: Floats
    faults: list[Fault]
    coefficients: Floats
    volume: float
    notes: list[str]

    @property
    def added_ml(self) -> float:
        return sum(fault.millilitres for fault in self.faults if fault.kind == "dent")

    @property
    def removed_ml(self) -> float:
        return sum(fault.millilitres for fault in self.faults if fault.kind == "leak")
