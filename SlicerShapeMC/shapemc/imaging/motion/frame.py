"""The atlas's place in one patient, for carrying points and vectors between the two."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.alignment import Affine
from shapemc.geometry.deformation import AtlasToCase, PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.sampling import blurred, linear_weights

_SPACING = 8.0  # mm
_SMOOTHING = 50.0  # mm: the fit's finer turns follow the surface's own bumps, and say nothing of its motion


@dataclass(frozen=True, eq=False)
class Frame:
    """The atlas reaches the patient by `affine`, and then by `rest`."""

    affine: Affine
    rest: DisplacementField

    @classmethod
    def of(cls, deformation: AtlasToCase, surface: Floats) -> "Frame":
        """The deformation, sampled about the atlas's (n, 3) surface points."""
        grid = Grid.around(deformation.affine(surface), _SPACING, 4 * _SPACING)
        rest = DisplacementField.of(AtlasToCase(Affine.identity(), deformation.steps), grid)
        return cls(deformation.affine, rest.unfolded())

    def to_case(self, points: Floats) -> Floats:
        return self.rest(self.affine(points))

    def to_atlas(self, points: Floats) -> Floats:
        return self.affine.inverse()(self.rest.undo(points))

    def turns(self, points: Floats) -> Floats:
        """(n, 3, 3) what turns and scales a vector at each of the atlas's points into the patient's."""
        grid = self.rest.grid
        smooth = blurred(np.moveaxis(self.rest.vectors, -1, 0), _SMOOTHING / _SPACING)
        slopes = np.stack([np.gradient(smooth, _SPACING, axis=axis) for axis in (3, 2, 1)], axis=1).reshape(9, -1)
        local = (linear_weights(grid, self.affine(points)) @ slopes.T).reshape(-1, 3, 3)
        return (np.eye(3) + local) @ self.affine.matrix

    def vectors(self, motion: PointMap, points: Floats) -> Floats:
        """(n, 3) the patient's motion at the atlas's points, turned and scaled as the anatomy is."""
        places = self.to_case(points)
        return np.linalg.solve(self.turns(points), (motion(places) - places)[..., None])[..., 0]
