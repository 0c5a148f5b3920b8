"""A motion model's mean and modes as fields over a whole grid, in the atlas or in a patient."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.lattice import Lattice
from shapemc.geometry.sampling import blockwise, continued, linear_weights
from shapemc.models.model import Model

_MARGIN = 6  # nodes around the model's points, by when its fields have levelled off


@dataclass(frozen=True, eq=False)
class Modes:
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
    def of(cls, model: Model) -> "Modes":
        """In the atlas, continued smoothly outside the lungs."""
        lattice = None if model.domain.positions is None else Lattice.of(model.domain.positions)
        if lattice is None or lattice.indices.shape != model.mean.shape:
            raise InputError(
                "The model's vectors do not lie on a grid. Build it from pairs of inhale and exhale scans."
            )
        grid, nodes = lattice.boxed(_MARGIN)
        fields = np.empty((model.rank + 1, np.prod(grid.size), 3), np.float32)
        columns = np.vstack([model.mean.ravel(), (model.basis * model.deviations).T]).reshape(len(fields), -1, 3)
        for first in range(0, len(fields), 8):  # a few at a time stay in the cache
            whole = continued(np.concatenate(columns[first : first + 8].swapaxes(1, 2)), nodes, grid.shape)
            fields[first : first + 8] = whole.reshape(-1, 3, fields.shape[1]).swapaxes(1, 2)
        return cls(fields[0], fields[1:], model.noise, grid)

    def field(self, coefficients: Floats, fraction: float = 1.0) -> DisplacementField:
        """That fraction of the motion at (≤ k,) coefficients, without folds."""
        used = np.trim_zeros(coefficients, "b").astype(np.float32)
        vectors = (self.mean + np.tensordot(used, self.modes[: len(used)], 1)) * np.float32(fraction)
        return DisplacementField(vectors.reshape(*self.grid.shape, 3), self.grid).unfolded()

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

    def carried(self, grid: Grid, sources: Floats, turns: Floats) -> "Modes":
        """On another grid, whose nodes take the vectors at (nodes, 3) `sources` through (nodes, 3, 3) `turns`."""
        (mean, modes), turned = self.at(sources), blockwise(turns)
        for vectors in (mean, *modes):
            vectors[:] = turned(vectors)
        scale = np.median(np.abs(np.linalg.det(turns[::50]))) ** (2 / 3)
        return Modes(mean, modes, self.noise * float(scale), grid)

    def given(self, centre: Floats, root: Floats, scale: float = 1.0) -> "Modes":
        """With coefficients of mean `centre` (k,) and covariance root @ root.T, and then `scale` times all variance."""
        moved = np.tensordot(np.vstack([centre, np.sqrt(scale) * root.T], dtype=np.float32), self.modes, 1)
        return Modes(self.mean + moved[0], moved[1:], scale * self.noise, self.grid)
