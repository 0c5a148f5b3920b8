"""Fitting a model to a surface, with no correspondence given."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from shapemc.arrays import Bools, Floats, Ints, dots, lengths, unit
from shapemc.geometry.alignment import Affine, fit_pose
from shapemc.geometry.closest import tree_of
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.registration.target import Target, features
from shapemc.models.domain import Domain
from shapemc.models.model import Model

POINTS = 2000  # of a structure: as many take part in a fit, and lengths are in units of their spacing
_REACH = 0.8  # how much normals count in finding partners
# Noise, tolerance and pairs for each step, from stiff and forgiving to supple and strict.
_APPROACH = ((6, 3, 300), (4, 2, 300), (3, 1.5, 300), (2, 1, 500))


class Doubt(NamedTuple):
    """The model's points and the target's samples that a fit must not use."""

    points: Bools
    samples: Bools

    def __or__(self, other: "Doubt") -> "Doubt":
        return Doubt(self.points | other.points, self.samples | other.samples)


@dataclass(frozen=True, eq=False)
class Contacts:
    """Model points paired with samples. Each asks its point to move by `gaps` along `directions`.

    `misses` also counts how far the partners lie side by side and how their normals differ, in mm.
    """

    points: Ints
    samples: Ints
    directions: Floats
    gaps: Floats
    misses: Floats

    def weights(self, tolerance: float, doubt: Doubt | None) -> Floats:
        """(n,) Geman-McClure weights, which fade out past `tolerance` mm; zero for the pairs in doubt."""
        weights = (1 + (self.misses / tolerance) ** 2) ** -2
        return weights if doubt is None else weights * ~(doubt.points[self.points] | doubt.samples[self.samples])


@dataclass(frozen=True, eq=False)
class Scene:
    """A model and the case that it is fitted to."""

    model: Model
    target: Target
    least_unit: float = 0.0

    @cached_property
    def structures(self) -> Ints:
        """(points,) the number of each point's structure."""
        sizes = [len(mesh.points) for mesh in self.model.domain.meshes(self.model.mean)]
        return np.repeat(np.arange(len(sizes)), sizes)

    @cached_property
    def links(self) -> sparse.csr_array:
        """The adjacency of the model's points."""
        return Mesh(self.model.mean, np.asarray(self.model.domain.faces)).adjacency

    @cached_property
    def unit(self) -> float:
        """The spacing in mm of `POINTS` points on a structure of this size: about 7 for a lung."""
        mean = Estimate(self.model, Affine.identity(), np.zeros(0)).mesh
        growth = self.target.size / np.sqrt(mean.points.var(axis=0).sum())
        return max(float(growth * np.sqrt(mean.area / POINTS / (self.structures[-1] + 1))), self.least_unit)

    @cached_property
    def tree(self) -> KDTree:
        return tree_of(self._features)

    @cached_property
    def _features(self) -> Floats:
        return self.target.features(_REACH * self.unit)

    def parts(self) -> list["Scene"]:
        """Each structure alone, with all the modes to itself. A small one is segmented no finer than the largest."""
        model, target, parts = self.model, self.target, []
        for number, mesh in enumerate(model.domain.meshes(model.mean)):
            ours, theirs = self.structures == number, target.structures == number
            alone = replace(model, mean=mesh.points, basis=model.basis[ours.repeat(3)], domain=Domain(mesh.faces))
            samples = target.points[theirs], target.normals[theirs], 0 * target.structures[theirs], target.cut[theirs]
            parts.append(Scene(alone, Target(*samples, target.scan)))
        return [replace(part, least_unit=max(other.unit for other in parts)) for part in parts]

    def contacts(self, mesh: Mesh, count: int = POINTS) -> Contacts:
        """About `count` pairs a structure in each direction."""
        target, count = self.target, count * (self.structures[-1] + 1)
        ours = features(mesh.points, mesh.point_normals, self.structures, _REACH * self.unit)
        few, some = (np.arange(0, size, max(1, size // count)) for size in (len(ours), len(target.points)))
        few = few[target.sees(mesh.points[few])]
        points = np.r_[few, tree_of(ours).query(self._features[some], eps=0.5)[1]]
        samples = np.r_[self.tree.query(ours[few], eps=0.5)[1], some]
        offsets, normals = target.points[samples] - mesh.points[points], mesh.point_normals[points]
        directions = unit(normals + target.normals[samples])  # the mean normal cancels the curvature between them
        gaps = dots(offsets, directions)
        aside = (lengths(offsets - gaps[:, None] * directions) - mesh.spacing).clip(0)
        misses = np.sqrt(gaps**2 + aside**2 + (0.5 * self.unit * lengths(normals - target.normals[samples])) ** 2)
        # The scan's border says only that the structure reaches at least that far.
        real = ~target.cut[samples] | ((gaps > 0) & (np.arange(len(gaps)) < len(few)))
        return Contacts(points[real], samples[real], directions[real], gaps[real], misses[real])

    def approach(self, placed: Floats) -> Estimate:
        """A stiff fit that no fault can draw far, from a rough guess of the (points, 3)."""
        model, few = self.model, np.arange(0, len(placed), len(placed) // 200 + 1)
        pose = fit_pose(model.mean, placed, "similarity" if model.align == "similarity" else "rigid")
        precisions = np.full(len(few), (3 * self.unit) ** -2)
        estimate = Estimate(model, pose, np.zeros(model.rank)).drawn_to(few, placed[few], precisions)
        for noise, tolerance, count in _APPROACH:
            estimate = self.step(estimate, noise, tolerance, count)
        return estimate

    def step(
        self, estimate: Estimate, noise: float, tolerance: float, count: int, doubt: Doubt | None = None
    ) -> Estimate:
        """Pair, and solve. `noise` is the error, in units, that each of `POINTS` independent pairs would have."""
        pairs = self.contacts(estimate.mesh, count)
        precisions = pairs.weights(tolerance * self.unit, doubt) * POINTS / (2 * count) / (noise * self.unit) ** 2
        return estimate.improved(pairs.points, pairs.directions, pairs.gaps, precisions)
