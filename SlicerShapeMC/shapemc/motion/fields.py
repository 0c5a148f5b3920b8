"""A motion model's mean and modes as fields over a whole grid, in the atlas or in a patient."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.deformation import AtlasToCase, PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid, Lattice
from shapemc.geometry.interpolation import blockwise_product, extrapolate, gaussian_blur, linear_weights
from shapemc.models.model import Model

# The atlas's place in one patient, for carrying points and vectors between the two.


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
        rest = DisplacementField.from_map(AtlasToCase(Affine.identity(), deformation.steps), grid)
        return cls(deformation.affine, rest.without_folds())

    def to_case(self, points: Floats) -> Floats:
        return self.rest(self.affine(points))

    def to_atlas(self, points: Floats) -> Floats:
        return self.affine.inverse()(self.rest.inverse_points(points))

    def turns(self, points: Floats) -> Floats:
        """(n, 3, 3) what turns and scales a vector at each of the atlas's points into the patient's."""
        grid = self.rest.grid
        smooth = gaussian_blur(np.moveaxis(self.rest.vectors, -1, 0), _SMOOTHING / _SPACING)
        slopes = np.stack([np.gradient(smooth, _SPACING, axis=axis) for axis in (3, 2, 1)], axis=1).reshape(9, -1)
        local = (linear_weights(grid, self.affine(points)) @ slopes.T).reshape(-1, 3, 3)
        return (np.eye(3) + local) @ self.affine.matrix

    def vectors(self, motion: PointMap, points: Floats) -> Floats:
        """(n, 3) the patient's motion at the atlas's points, turned and scaled as the anatomy is."""
        places = self.to_case(points)
        return np.linalg.solve(self.turns(points), (motion(places) - places)[..., None])[..., 0]


# A motion model's mean and modes as fields over a whole grid, in the atlas or in a patient.


_MARGIN = 6  # nodes around the model's points, by when its fields have levelled off


@dataclass(frozen=True, eq=False)
class MotionModes:
    """Displacements mean + coefficients @ modes at the nodes of a grid, with standard normal coefficients.

    Attributes:
        mean: (nodes, 3) mm.
        modes: (k, nodes, 3) mm for each standard deviation.
        noise: the variance of each value that the modes leave out, in mm².
    """

    mean: Floats
    modes: Floats
    noise: float
    grid: Grid

    @classmethod
    def of(cls, model: Model) -> "MotionModes":
        """In the atlas, continued smoothly outside the lungs."""
        lattice = None if model.domain.positions is None else Lattice.from_positions(model.domain.positions)
        if lattice is None or lattice.indices.shape != model.mean.shape:
            raise InputError(
                "The model's vectors do not lie on a grid. Build it from pairs of inhale and exhale scans."
            )
        grid, nodes = lattice.boxed(_MARGIN)
        fields = np.empty((model.rank + 1, np.prod(grid.size), 3), np.float32)
        columns = np.vstack([model.mean.ravel(), (model.basis * model.deviations).T]).reshape(len(fields), -1, 3)
        for first in range(0, len(fields), 8):  # a few at a time stay in the cache
            whole = extrapolate(np.concatenate(columns[first : first + 8].swapaxes(1, 2)), nodes, grid.shape)
            fields[first : first + 8] = whole.reshape(-1, 3, fields.shape[1]).swapaxes(1, 2)
        return cls(fields[0], fields[1:], model.noise, grid)

    def field(self, coefficients: Floats, fraction: float = 1.0) -> DisplacementField:
        """That fraction of the motion at (≤ k,) coefficients, without folds."""
        used = np.trim_zeros(coefficients, "b").astype(np.float32)
        vectors = (self.mean + np.tensordot(used, self.modes[: len(used)], 1)) * np.float32(fraction)
        return DisplacementField(vectors.reshape(*self.grid.shape, 3), self.grid).without_folds()

    def at(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean (n, 3) and the modes (k, n, 3) at (n, 3) points."""
        weights = linear_weights(self.grid, points)
        modes = np.empty((len(self.modes), len(points), 3), np.float32)
        for sampled, mode in zip(modes, self.modes, strict=True):
            sampled[:] = weights @ mode
        return weights @ self.mean, modes

    def covariances(self, points: Floats) -> Floats:
        """(n, 3, 3) in mm², of the vectors at (n, 3) points."""
        modes = self.at(points)[1].transpose(1, 2, 0).astype(float)
        return modes @ modes.swapaxes(1, 2) + self.noise * np.eye(3)

    def carried(self, grid: Grid, sources: Floats, turns: Floats) -> "MotionModes":
        """On another grid, whose nodes take the vectors at (nodes, 3) `sources` through (nodes, 3, 3) `turns`."""
        (mean, modes), turned = self.at(sources), blockwise_product(turns)
        for vectors in (mean, *modes):
            vectors[:] = turned(vectors)
        scale = np.median(np.abs(np.linalg.det(turns[::50]))) ** (2 / 3)
        return MotionModes(mean, modes, self.noise * float(scale), grid)

    def given(self, centre: Floats, root: Floats, scale: float = 1.0) -> "MotionModes":
        """With coefficients of mean `centre` (k,) and covariance root @ root.T, and then `scale` times all variance."""
        moved = np.tensordot(np.vstack([centre, np.sqrt(scale) * root.T], dtype=np.float32), self.modes, 1)
        return MotionModes(self.mean + moved[0], moved[1:], scale * self.noise, self.grid)


ERROR = 1.0  # mm, of a measured coordinate by default
_FREEDOM = 5  # measured values that weigh as much as the population in judging how usual a patient is


def posterior(rows: Floats, gaps: Floats) -> tuple[Floats, Floats, float]:
    """Given rows @ c = gaps ± 1: the mean of c, the symmetric root of its covariance, and a scale.

    Some patients are less like the others all over, as under Student's t. So measurements that surprise the model
    raise every variance by that scale.
    """
    strengths, axes = np.linalg.eigh(rows.T.astype(float) @ rows)
    centre = axes @ (gaps @ rows @ axes / (1 + strengths))
    scale = (_FREEDOM + gaps @ (gaps - rows @ centre)) / (_FREEDOM + len(gaps))
    return centre, axes / np.sqrt(1 + strengths) @ axes.T, max(float(scale), 1.0)
