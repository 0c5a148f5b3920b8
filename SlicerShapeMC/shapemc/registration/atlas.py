"""The atlas: the cohort's mean surface, evenly meshed."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeVar

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.affine import procrustes
from shapemc.geometry.closest_points import signed_distances
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import remove_self_intersections
from shapemc.geometry.remesh import remesh
from shapemc.imaging.surfaces import remove_false_handles
from shapemc.registration.affine import find_affine
from shapemc.registration.bspline import LEVELS, Descent
from shapemc.registration.surface_samples import SurfaceSamples, Template

_MOST_DRIVING_POINTS = 5000  # of a structure; more do not change the deformation, and only ride along in it
MAX_ATLAS_CASES = 20  # the mean of more is no different to the registration
_ROUGH_POINTS, _ROUGH_CASES = 700, 6
_HAIR = 0.04  # of the points' spacing

Item = TypeVar("Item")
Mapper = Callable[[Callable[[SurfaceSamples], Floats], Sequence[SurfaceSamples]], Sequence[Floats]]


def mean_atlas(seed: Sequence[Mesh], targets: Sequence[SurfaceSamples], points: int, each: Mapper) -> Template:
    """The mean of targets that lie the same way up, with `points` for each structure.

    The `seed` gives only the topology. It is laid roughly on a few targets and replaced by their mean, meshed afresh;
    a second round from that mean, on all, removes what is left of its shape. `each` calls a function on targets.
    """
    meshes = tuple(map(remove_false_handles, seed))
    rough = _ROUGH_POINTS, 2, evenly_spaced_subset(targets, _ROUGH_CASES)
    for count, depth, chosen in (rough, (min(points, _MOST_DRIVING_POINTS), 3, targets)):
        template = remesh_evenly(meshes, count)
        shapes = np.stack(each(partial(_laid_on, template, depth), chosen))
        mean = template.with_points(procrustes(shapes, "similarity").mean(axis=0))
        meshes = tuple(map(remove_self_intersections, _parted(mean.meshes)))
    return Template(meshes) if points <= _MOST_DRIVING_POINTS else remesh_evenly(meshes, points)


def evenly_spaced_subset(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` of the items, each from the middle of an equal stretch of them."""
    count = min(len(items), most)
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def remesh_evenly(meshes: Sequence[Mesh], points: int) -> Template:
    """Closed surfaces meshed again with this many points each."""
    return Template(tuple(remove_self_intersections(remesh(mesh, points)) for mesh in meshes))


def registration_template(atlas: Template) -> Template:
    """The template that finds the atlas's deformations: the atlas itself, unless that is needlessly fine."""
    if len(atlas.mesh.points) > _MOST_DRIVING_POINTS * len(atlas.meshes) and atlas.mesh.is_closed:
        return remesh_evenly(atlas.meshes, _MOST_DRIVING_POINTS)
    return atlas


def _parted(meshes: Sequence[Mesh]) -> list[Mesh]:
    """Structures that touch, drawn a hair apart. One deformation then keeps them from overlapping in any case."""
    parted = []
    for mesh in meshes:
        gaps = [signed_distances(other, mesh.points) for other in meshes if other is not mesh]
        nearest = np.min([np.full(len(mesh.points), np.inf), *gaps], axis=0)
        lack = (_HAIR * mesh.spacing - nearest).clip(0, mesh.spacing / 4)
        parted.append(mesh.with_points(mesh.points - lack[:, None] / 2 * mesh.point_normals))
    return parted


def _laid_on(template: Template, depth: int, target: SurfaceSamples) -> Floats:
    start = Descent.of(template, target, find_affine(template.samples, target))
    return reduce(Descent.through, LEVELS[:depth], start).mesh.points
