"""The deformable stage: small B-spline steps from coarse to fine, each a least-squares fit to closest points."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Floats, Ints, dots
from shapemc.geometry.alignment import Affine
from shapemc.geometry.deformation import AtlasToCase, Step, lattice_around, spline_weights
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.registration.matching import Matcher
from shapemc.imaging.registration.target import Target
from shapemc.imaging.registration.template import Template

_USUAL_POINTS = 2000
_MOST_STEPS = 6
_SETTLED = 0.05  # a level ends when all but a hundredth of the points move across the surface by less than this
_SOLVER_ROUNDS = 10  # stopping early keeps a step smooth


@dataclass(frozen=True)
class Level:
    """Lengths are in units of the point spacing of a 2,000-point structure, so every organ gets the same schedule.

    Attributes:
        spacing: of the lattice.
        samples: target samples for each template point.
        stiffness: the weight of the surface's stretching against its fit.
        reach: how much normals count in finding partners.
        tolerance: the gap past which a pair counts linearly.
    """

    spacing: float
    samples: float
    stiffness: float
    reach: float
    tolerance: float


LEVELS = (
    Level(8.0, 0.25, 2.0, 3.0, 1.0),
    Level(4.0, 0.5, 0.6, 2.0, 0.5),
    Level(2.2, 1.0, 0.15, 1.0, 0.3),
    Level(1.3, 2.0, 0.03, 0.5, 0.2),
)


@dataclass(frozen=True, eq=False)
class Descent:
    """A deformation on its way from coarse to fine, and the template's mesh as it has moved it."""

    template: Template
    target: Target
    start: Mesh  # under the affine map alone
    mesh: Mesh
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, template: Template, target: Target, affine: Affine) -> "Descent":
        start = template.mesh.at(affine(template.mesh.points))
        return cls(template, target, start, start)

    @property
    def crosses(self) -> bool:
        return bool(self.template.crossing_points(self.mesh.points).any())

    def through(self, level: Level, *, careful: bool = False) -> "Descent":
        """After one more level. If `careful`, no step makes a structure cut itself."""
        template, target, mesh, steps = self.template, self.target, self.mesh, list(self.steps)
        count = len(mesh.points) / len(template.meshes)
        unit = self.start.spacing * np.sqrt(count / _USUAL_POINTS)
        samples = round(level.samples * max(count, _USUAL_POINTS))
        matcher = Matcher(target.thinned(samples), target.thinned(4 * samples), template.structures, level.reach * unit)
        membrane = template.membrane * np.float32(level.stiffness * count / _USUAL_POINTS)
        for _ in range(_MOST_STEPS):
            lattice = lattice_around(mesh.points, level.spacing * unit)
            nodes, weights = _pulling_nodes(lattice, mesh.points)
            rows, gaps = matcher.pairs(mesh).system(len(mesh.points), level.tolerance * unit)
            step = Step.safe(lattice, nodes, _solve(weights, rows, gaps, membrane, mesh.points - self.start.points))
            steps.append(_held_back(step, weights, template, mesh) if careful else step)
            moves = weights @ steps[-1].shifts
            across = np.abs(dots(moves, mesh.point_normals))
            mesh = mesh.at(mesh.points + moves)
            if np.quantile(across, 0.99) < _SETTLED * level.spacing * unit:
                break
        return replace(self, mesh=mesh, steps=tuple(steps))


def deform(template: Template, target: Target, affine: Affine) -> AtlasToCase:
    """The deformation that lays the template on the target.

    Space never folds, but flat triangles still can in a thin rim. That is rare, so only then are the levels since
    the last clean one run again, with each step checked.
    """
    stages = list(accumulate(LEVELS, Descent.through, initial=Descent.of(template, target, affine)))
    while template.is_clean and len(stages) > 1 and stages[-1].crosses:
        stages.pop()
    done = reduce(partial(Descent.through, careful=True), LEVELS[len(stages) - 1 :], stages[-1])
    return AtlasToCase(affine, done.steps)


def _pulling_nodes(lattice: Grid, points: Floats) -> tuple[Ints, sparse.csr_array]:
    """The lattice nodes that move any point, and their (points, nodes) weights."""
    weights = spline_weights(lattice, points, np.float32)
    used = np.zeros(weights.shape[1], bool)
    used[weights.indices] = True
    columns = (np.cumsum(used, dtype=np.int32) - 1).take(weights.indices)
    nodes = np.flatnonzero(used)
    return nodes, sparse.csr_array((weights.data, columns, weights.indptr), shape=(len(points), len(nodes)))


def _solve(
    weights: sparse.csr_array, rows: sparse.csr_array, gaps: Floats, membrane: sparse.csr_array, strain: Floats
) -> Floats:
    """Node shifts c that lower |A W c − b|² + (s + W c)ᵀ L (s + W c), where s is the surface's strain so far."""
    rows_t, weights_t = rows.T, weights.T
    load = np.tile(weights_t @ np.ones(weights.shape[0], np.float32), 3)
    damping, scale = 1e-3 * load.mean(), 1 / (load + load.mean())

    # Shifts are kept axis by axis, as three sparse products with vectors take half the time of one with a matrix.
    def at_nodes(data_forces: Floats, moves: Floats) -> Floats:
        return np.concatenate([weights_t @ (data_forces[axis::3] + membrane @ moves[axis]) for axis in range(3)])

    def stiffness(shifts: Floats) -> Floats:
        moves = np.stack([weights @ axis for axis in shifts.reshape(3, -1)])
        return at_nodes(rows_t @ (rows @ moves.T.ravel()), moves) + damping * shifts

    system = LinearOperator((len(load),) * 2, stiffness, dtype=np.float32)
    guide = LinearOperator(system.shape, lambda forces: scale * forces, dtype=np.float32)
    pull = at_nodes(rows_t @ gaps, -strain.T.astype(np.float32))
    return cg(system, pull, M=guide, maxiter=_SOLVER_ROUNDS)[0].reshape(3, -1).T


def _held_back(step: Step, weights: sparse.csr_array, template: Template, mesh: Mesh) -> Step:
    """The step, weakened and at last stilled around each place where it would make a structure cut itself."""
    for factor in (0.6, 0.4, *[0.0] * 6):
        crossing = template.crossing_points(mesh.points + weights @ step.shifts)
        if not crossing.any():
            return step
        near = weights.T @ crossing.astype(np.float32) > (0.01 if factor else 0)
        step = replace(step, shifts=np.where(near[:, None], np.float32(factor) * step.shifts, step.shifts))
    return replace(step, shifts=np.zeros_like(step.shifts))
