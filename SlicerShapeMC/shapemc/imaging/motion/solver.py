"""The smoothest displacement field that meets some demands, by Gauss-Newton steps on a grid of nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import fft, sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Floats, dots
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.sampling import along_axes

_SOLVER_ROUNDS = 20
_REACH = 120.0  # mm: longer waves are held back by their slope, and shorter ones by their curvature


@dataclass(frozen=True, eq=False)
class Pull:
    """A cost near the present field: half its downhill slope (nodes, 3), and half its curvature as a linear map."""

    force: Floats
    stiffness: Callable[[Floats], Floats]

    @classmethod
    def along(cls, at: sparse.csr_array, directions: Floats, gaps: Floats, weights: Floats) -> "Pull":
        """n places, which `at` interpolates, should each move by `gaps` along their (n, 3) `directions`."""
        directions, back = directions.astype(np.float32), at.T
        pushes = directions * weights[:, None].astype(np.float32)
        force = back @ (pushes * gaps[:, None].astype(np.float32))
        return cls(force, lambda step: back @ (pushes * dots(directions, at @ step)[:, None]))


class Demand(Protocol):
    def pull(self, vectors: Floats) -> Pull:
        """For the field's (nodes, 3) vectors."""


def normal_turns(vectors: Floats, grid: Grid) -> Floats:
    """(nodes, 3, 3) the inverse transpose of the Jacobian of (nodes, 3) vectors, on a grid along the axes."""
    slopes = np.gradient(vectors.reshape(*grid.shape, 3), *grid.spacing.tolist(), axis=(2, 1, 0))
    a, b, c = (slope.reshape(-1, 3) + axis for slope, axis in zip(slopes, np.eye(3, dtype=np.float32), strict=True))
    cofactors = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)], axis=2)
    return cofactors / np.maximum(dots(a, cofactors[..., 0]), 0.2)[:, None, None]


def relaxed(field: DisplacementField, demands: Sequence[Demand], rigidity: float, rounds: int) -> DisplacementField:
    """The field after some steps that lower the demands' costs plus rigidity · ∫ |Δu|² + |∇u|² / reach².

    Cosine waves are that integral's eigenvectors, so the steps are solved for in them.
    """
    grid = field.grid
    cosines = [fft.dct(np.eye(n, dtype=np.float32), norm="ortho", axis=0) for n in grid.shape]
    waves = (2 / h * np.sin(np.pi / 2 * np.arange(n) / n) for n, h in zip(grid.shape, grid.spacing[::-1], strict=True))
    squares = sum(wave**2 for wave in np.ix_(*waves))
    penalty = np.tile(np.ravel(rigidity * grid.voxel_volume * squares * (squares + _REACH**-2)), 3).astype(np.float32)

    def to_waves(vectors: Floats) -> Floats:
        return along_axes(vectors.T.reshape(3, *grid.shape), cosines).ravel()

    def to_nodes(amounts: Floats) -> Floats:
        return along_axes(amounts.reshape(3, *grid.shape), [c.T for c in cosines]).reshape(3, -1).T.copy()

    def step_for(pulls: list[Pull], amounts: Floats) -> Floats:
        def resistance(vectors: Floats) -> Floats:
            return sum((pull.stiffness(vectors) for pull in pulls[1:]), pulls[0].stiffness(vectors))

        usual = np.abs(resistance(np.ones_like(pulls[0].force))).mean() + 1e-12
        system, guide = (
            LinearOperator((amounts.size,) * 2, action, dtype=np.float32)
            for action in (lambda x: to_waves(resistance(to_nodes(x))) + penalty * x, lambda x: x / (penalty + usual))
        )
        force = to_waves(np.sum([pull.force for pull in pulls], axis=0)) - penalty * amounts
        return cg(system, force, M=guide, rtol=0.05, maxiter=_SOLVER_ROUNDS)[0]

    vectors = field.vectors.reshape(-1, 3).astype(np.float32)
    amounts = to_waves(vectors)
    for _ in range(rounds):
        amounts += step_for([demand.pull(vectors) for demand in demands], amounts)
        vectors = to_nodes(amounts)
    return DisplacementField(vectors.reshape(*grid.shape, 3), grid)
