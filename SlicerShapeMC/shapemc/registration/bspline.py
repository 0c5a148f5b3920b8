"""The atlas laid on one case, and how well it lies there."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import closest_points, kd_tree
from shapemc.geometry.deformation import (
    AtlasToCase,
    BSplineStep,
    PointMap,
    control_grid_around,
    jacobians,
    spline_weights,
)
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.registration.affine import find_affine
from shapemc.registration.old_matcher import Matcher
from shapemc.registration.surface_samples import SurfaceSamples, Template, matching_features

# The deformable stage: small B-spline steps from coarse to fine, each a least-squares fit to closest points.


_USUAL_POINTS = 2000
_MOST_STEPS = 6
_SETTLED = 0.05  # a level ends when all but a hundredth of the points move across the surface by less than this
_SOLVER_ROUNDS = 10  # stopping early keeps a step smooth


@dataclass(frozen=True)
class BSplineLevel:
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
    BSplineLevel(8.0, 0.25, 2.0, 3.0, 1.0),
    BSplineLevel(4.0, 0.5, 0.6, 2.0, 0.5),
    BSplineLevel(2.2, 1.0, 0.15, 1.0, 0.3),
    BSplineLevel(1.3, 2.0, 0.03, 0.5, 0.2),
)


@dataclass(frozen=True, eq=False)
class Descent:
    """A deformation on its way from coarse to fine, and the template's mesh as it has moved it."""

    template: Template
    target: SurfaceSamples
    start: Mesh  # under the affine map alone
    mesh: Mesh
    steps: tuple[BSplineStep, ...] = ()

    @classmethod
    def of(cls, template: Template, target: SurfaceSamples, affine: Affine) -> "Descent":
        start = template.mesh.with_points(affine(template.mesh.points))
        return cls(template, target, start, start)

    @property
    def crosses(self) -> bool:
        return bool(self.template.crossing_points(self.mesh.points).any())

    def through(self, level: BSplineLevel, *, careful: bool = False) -> "Descent":
        """After one more level. If `careful`, no step makes a structure cut itself."""
        template, target, mesh, steps = self.template, self.target, self.mesh, list(self.steps)
        count = len(mesh.points) / len(template.meshes)
        unit = self.start.spacing * np.sqrt(count / _USUAL_POINTS)
        samples = round(level.samples * max(count, _USUAL_POINTS))
        matcher = Matcher(
            target.subsampled(samples), target.subsampled(4 * samples), template.structures, level.reach * unit
        )
        membrane = template.membrane * np.float32(level.stiffness * count / _USUAL_POINTS)
        for _ in range(_MOST_STEPS):
            lattice = control_grid_around(mesh.points, level.spacing * unit)
            nodes, weights = _pulling_nodes(lattice, mesh.points)
            rows, gaps = matcher.pairs(mesh).system(len(mesh.points), level.tolerance * unit)
            step = BSplineStep.safe(
                lattice, nodes, _solve(weights, rows, gaps, membrane, mesh.points - self.start.points)
            )
            steps.append(_held_back(step, weights, template, mesh) if careful else step)
            moves = weights @ steps[-1].shifts
            across = np.abs(dot_products(moves, mesh.point_normals))
            mesh = mesh.with_points(mesh.points + moves)
            if np.quantile(across, 0.99) < _SETTLED * level.spacing * unit:
                break
        return replace(self, mesh=mesh, steps=tuple(steps))


def deform(template: Template, target: SurfaceSamples, affine: Affine) -> AtlasToCase:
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


def _held_back(step: BSplineStep, weights: sparse.csr_array, template: Template, mesh: Mesh) -> BSplineStep:
    """The step, weakened and at last stilled around each place where it would make a structure cut itself."""
    for factor in (0.6, 0.4, *[0.0] * 6):
        crossing = template.crossing_points(mesh.points + weights @ step.shifts)
        if not crossing.any():
            return step
        near = weights.T @ crossing.astype(np.float32) > (0.01 if factor else 0)
        step = replace(step, shifts=np.where(near[:, None], np.float32(factor) * step.shifts, step.shifts))
    return replace(step, shifts=np.zeros_like(step.shifts))


# The atlas laid on one case, and how well it lies there.


@dataclass(frozen=True, eq=False)
class PropagatedLandmarks:
    """Distances are in mm and leave out the scan's border.

    Attributes:
        points: (points, 3) the atlas's landmarks in the case's own LPS mm.
        observed: (points,) false where a landmark lies beyond the scan or on its border.
        to_case: the mean and 95th percentile of the distance from the landmarks to the case's surface.
        from_case: the same from the case's surface to the landmarks' mesh.
        least_jacobian: the smallest local change of volume at the landmarks, relative to the usual one.
        crossing_points: how many landmarks lie on triangles that cut their own structure.
    """

    points: Floats
    observed: Bools
    to_case: tuple[float, float]
    from_case: tuple[float, float]
    least_jacobian: float
    crossing_points: int


def register_template(template: Template, target: SurfaceSamples, turn: Affine | None = None) -> AtlasToCase:
    """The deformation that lays the template on the target; `turn` first lays it the same way up."""
    upright = target if turn is None else target.rotated(turn.inverse())
    deformation = deform(template, upright, find_affine(template.samples, upright))
    return deformation if turn is None else deformation.then(turn)


def propagate_landmarks(atlas: Template, deformation: PointMap, target: SurfaceSamples) -> PropagatedLandmarks:
    """Carry the atlas's landmarks through the deformation, and compare them with the case."""
    points = deformation(atlas.mesh.points)
    placed = atlas.with_points(points)
    growth = np.linalg.det(jacobians(deformation, atlas.mesh.points[:: len(points) // 500 + 1]))
    usual = np.median(growth)  # negative for a mirrored case
    reach = 0.01 * target.size
    ours = matching_features(points, np.sign(usual) * placed.mesh.point_normals, atlas.structures, reach)
    nearest = kd_tree(target.features(reach)).query(ours)[1]
    observed = target.inside_scan(points) & ~target.on_border[nearest]
    # Samples are discs of the surface, so a landmark beside one is as far away as its rim.
    offsets = points - target.points[nearest]
    across = dot_products(offsets, target.normals[nearest])
    radius = 1.5 * np.sqrt(placed.mesh.area / len(target.points))
    to_case = np.hypot(across, (np.sqrt((lengths(offsets) ** 2 - across**2).clip(0)) - radius).clip(0))
    few = target.subsampled(3000)
    from_case = []
    for number, mesh in enumerate(placed.meshes):
        samples = few.points[(few.structures == number) & ~few.on_border]
        from_case.append(lengths(closest_points(mesh, samples, 3)[0] - samples))
    return PropagatedLandmarks(
        points,
        observed,
        _mean_and_tail(to_case[observed] if observed.any() else to_case),
        _mean_and_tail(np.concatenate(from_case)),
        float((growth / usual).min()),
        int(atlas.crossing_points(points).sum()),
    )


def _mean_and_tail(distances: Floats) -> tuple[float, float]:
    return float(distances.mean()), float(np.quantile(distances, 0.95))
