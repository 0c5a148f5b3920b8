"""The unconstrained spherical energy of Friedel, Schröder and Desbrun (2007), and its descent.

Vectors are stored by component, (3, ...), so that the arithmetic runs along long rows.
"""

from collections import deque

import numpy as np

from shapemc.arrays import Floats, Ints, dots
from shapemc.geometry.mesh import Mesh

ANGLE_WEIGHT = 0.01
BARRIER_WEIGHT = 0.1
NEXT, LAST = [1, 2, 0], [2, 0, 1]


class SphereEnergy:
    """The sum over faces of (A² / A₀ + angle weight · Dirichlet energy) / d² + barrier weight · A₀² / V.

    A is the flat triangle's area, A₀ the area that it should have, d its distance from the sphere's centre, and
    V the determinant of its corners. The first term is the authors'. It cannot see a flip, hence the second.
    """

    def __init__(self, mesh: Mesh, areas: Floats) -> None:
        self.corners: Ints = np.ascontiguousarray(mesh.faces.T)
        self.areas = areas * (4 * np.pi / areas.sum())
        sides = mesh.corners[:, LAST] - mesh.corners[:, NEXT]
        squares = np.ascontiguousarray(dots(sides, sides).T)
        squares += 0.1 * squares.mean(axis=0) + 1e-9 * squares.mean()  # slivers have no angles worth keeping
        cosines = squares.sum(axis=0) - 2 * squares
        cotangents = cosines / np.sqrt((squares * cosines).sum(axis=0))
        self.springs = ANGLE_WEIGHT * cotangents / 4

    def __call__(self, points: Floats) -> tuple[float, Floats, Floats]:
        """The energy at (3, n) unit vectors, its (3, n) gradient along the sphere, and each point's stiffness."""
        corners = points.take(self.corners, axis=1)  # component, corner, face
        ahead, behind = corners[:, NEXT], corners[:, LAST]
        sides = behind - ahead  # opposite each corner
        normals = _cross(ahead, sides)
        volume = np.einsum("if,if->f", normals[:, 0], -sides[:, 2])
        squares = np.einsum("icf,icf->cf", sides, sides)
        cosines = squares.sum(axis=0) - 2 * squares
        area2 = np.maximum(np.einsum("cf,cf->f", squares, cosines) / 16, volume**2 / 4)  # Heron's A²
        # d² = 1 - ρ², where ρ is the radius of the smallest circle around the triangle.
        obtuse = cosines < 0
        acute = ~obtuse.any(axis=0)
        radius2 = np.where(acute, squares.prod(axis=0) / (16 * area2), squares.max(axis=0) / 4)
        radius2_slopes = np.where(acute, radius2 * (1 / squares - cosines / (8 * area2)), obtuse / 4)
        closeness = 1 / np.maximum(1 - radius2, 1e-12)
        stretch = (area2 / self.areas + np.einsum("cf,cf->f", self.springs, squares)) * closeness
        barrier = BARRIER_WEIGHT * self.areas**2 / volume
        slopes = (cosines / (8 * self.areas) + self.springs + stretch * radius2_slopes) * closeness  # by squares
        pulls = 2 * slopes * sides
        forces = pulls[:, NEXT] - pulls[:, LAST] - barrier / volume * normals
        gradient = np.stack([self._sum_at_points(component) for component in forces])
        gradient -= points * np.einsum("in,in->n", gradient, points)
        stiffness = squares * (closeness / (4 * self.areas) + barrier / volume**2) + 4 * np.abs(self.springs).sum(
            axis=0
        )
        return float(stretch.sum() + barrier.sum()), gradient, self._sum_at_points(stiffness)

    def descend(self, points: Floats, steps: int) -> Floats:
        """L-BFGS from (3, n) unit vectors without a flipped face, to others without one."""
        energy, gradient, stiffness = self(points)
        history: deque[tuple[Floats, Floats, float]] = deque(maxlen=6)
        for _ in range(steps):
            step = _quasi_newton(gradient, stiffness, history)
            for _ in range(8):
                trial = self._move(points, step)
                trial_energy, trial_gradient, trial_stiffness = self(trial)
                if trial_energy < energy:
                    break
                step /= 3
            else:
                if not history:
                    break
                history.clear()
                continue
            moved, change = trial - points, trial_gradient - gradient
            if (curvature := float(np.vdot(moved, change))) > 0:
                history.append((moved, change, curvature))
            points, energy, gradient, stiffness = trial, trial_energy, trial_gradient, trial_stiffness
        return points

    def _move(self, points: Floats, step: Floats) -> Floats:
        """The points after `step`, which is shortened in place wherever it would squash or flip a face."""
        least = 0.2 * volumes(points, self.corners)
        faces = np.arange(len(least))
        for _ in range(30):
            trial = points + step
            trial /= np.sqrt(np.einsum("in,in->n", trial, trial))
            squashed = faces[~(volumes(trial, self.corners[:, faces]) > least[faces])]
            if not len(squashed):
                return trial
            held = np.zeros(points.shape[1], dtype=bool)
            held[self.corners[:, squashed]] = True
            step[:, held] /= 3
            faces = np.flatnonzero(held[self.corners].any(axis=0))
        return points

    def _sum_at_points(self, corner_values: Floats) -> Floats:
        return np.bincount(self.corners.ravel(), corner_values.ravel()).astype(float, copy=False)


def volumes(points: Floats, corners: Ints) -> Floats:
    """The determinant of each face's (3, t) `corners` among (3, n) `points`; it is negative if the face is flipped."""
    a, b, c = points.take(corners, axis=1).transpose(1, 0, 2)
    return np.einsum("if,if->f", a, _cross(b - a, c - a))


def _cross(a: Floats, b: Floats) -> Floats:
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def _quasi_newton(gradient: Floats, stiffness: Floats, history: deque[tuple[Floats, Floats, float]]) -> Floats:
    """The two-loop recursion, starting from the diagonal Hessian `stiffness`."""
    step, shares = -gradient, []
    for moved, change, curvature in reversed(history):
        shares.append(np.vdot(moved, step) / curvature)
        step -= shares[-1] * change
    step /= stiffness
    if history:
        _, change, curvature = history[-1]
        step *= curvature / np.vdot(change, change / stiffness)
    else:
        step /= 2
    for moved, change, curvature in history:
        step += (shares.pop() - np.vdot(change, step) / curvature) * moved
    return step
