"""The atlas: the mean surface of a cohort, with evenly spaced points. Its points become the model's landmarks.

The atlas is built by iterative averaging, so that it does not resemble the case that it started from:

1. Start from the surface of one typical case. It contributes only its topology.
2. Mesh it coarsely, register it to a few cases, and replace it by the Procrustes mean of the results.
3. Mesh that mean with the requested number of points, register it to all the given cases, and average again.

A very fine atlas is averaged and registered with fewer points, and `subdivided` then adds the others.

The constants were set by trial during development.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.affine import procrustes
from shapemc.geometry.closest_points import signed_distances
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import remove_self_intersections
from shapemc.geometry.remesh import MAX_RELAXED_POINTS, count_before_subdivision, remesh, subdivide_to
from shapemc.imaging.surfaces import remove_false_handles
from shapemc.parallel import threaded_map
from shapemc.registration.bspline import FINE_STAGE, register_coarsely, run_stage
from shapemc.registration.surface_samples import SurfaceSamples, Template

MAX_ATLAS_CASES = 12  # the mean of more cases does not register any better
MAX_REGISTRATION_POINTS = 5000  # of each structure of a user's template; more hardly change the deformation

FIRST_ROUND_POINTS = 700  # of each structure
FIRST_ROUND_CASES = 6
SECOND_ROUND_STAGE = replace(FINE_STAGE, levels=FINE_STAGE.levels[:1], backward_samples=1500, forward_samples=3000)

# Structures that touch are moved apart. Both lengths are in multiples of the spacing of the mesh's points.
MIN_STRUCTURE_GAP = 0.04
MAX_GAP_CORRECTION = 0.25

Item = TypeVar("Item")

# A function like the built-in `map`, which may work in parallel and report its progress.
MapFunction = Callable[[Callable[[SurfaceSamples], Floats], Sequence[SurfaceSamples]], Sequence[Floats]]


def mean_atlas(
    seed: Sequence[Mesh], targets: Sequence[SurfaceSamples], points: int, map_function: MapFunction
) -> Template:
    """Return the mean surface of the targets, with `points` points on each structure once it is `subdivided`.

    `seed` holds one case's mesh for each structure. It and all targets must have roughly the same orientation.
    `map_function` is used to register the targets.
    """
    template = remesh_evenly(list(threaded_map(remove_false_handles, seed)), FIRST_ROUND_POINTS)
    first_targets = evenly_spaced_subset(targets, FIRST_ROUND_CASES)
    meshes = _register_and_average(template, first_targets, _first_round_points, map_function)

    template = _remesh_for_subdivision(meshes, points)
    return Template(_register_and_average(template, targets, _second_round_points, map_function))


def subdivided(template: Template, points: int) -> Template:
    """Return the result of `mean_atlas` with `points` points on each structure. Its surface stays exactly the same."""
    if points <= MAX_RELAXED_POINTS:
        return template
    return Template(tuple(subdivide_to(mesh, points) for mesh in template.meshes))


def registration_template(atlas: Template) -> Template:
    """Return the mesh to register in place of a user's template: a coarser copy, if the template is very fine."""
    if len(atlas.mesh.points) > MAX_REGISTRATION_POINTS * len(atlas.meshes) and atlas.mesh.is_closed:
        return remesh_evenly(atlas.meshes, MAX_REGISTRATION_POINTS)
    return atlas


def remesh_evenly(meshes: Sequence[Mesh], points: int) -> Template:
    """Return the closed surfaces with `points` evenly spaced points each, and without self-intersections."""
    return subdivided(_remesh_for_subdivision(meshes, points), points)


def _remesh_for_subdivision(meshes: Sequence[Mesh], points: int) -> Template:
    def remeshed(mesh: Mesh) -> Mesh:
        return remove_self_intersections(remesh(mesh, count_before_subdivision(mesh, points)))

    return Template(tuple(threaded_map(remeshed, meshes)))


def evenly_spaced_subset(items: Sequence[Item], max_count: int) -> list[Item]:
    """Divide the items into at most `max_count` equal runs, and return the middle item of each run."""
    count = min(len(items), max_count)
    return [items[(2 * run + 1) * len(items) // (2 * count)] for run in range(count)]


def _register_and_average(
    template: Template,
    targets: Sequence[SurfaceSamples],
    register: Callable[[Template, SurfaceSamples], Floats],
    map_function: MapFunction,
) -> tuple[Mesh, ...]:
    """Return each structure's mesh at the Procrustes mean of the template's registrations to the targets."""
    shapes = np.stack(map_function(partial(register, template), targets))
    mean = template.with_points(procrustes(shapes, "similarity").mean(axis=0))
    return tuple(remove_self_intersections(mesh) for mesh in _separate_structures(mean.meshes))


def _first_round_points(template: Template, target: SurfaceSamples) -> Floats:
    """Return the template's (points, 3) positions after the coarse stage of the registration to the target."""
    return register_coarsely(template, target)(template.mesh.points)


def _second_round_points(template: Template, target: SurfaceSamples) -> Floats:
    """Return the template's (points, 3) positions after the coarse stage and a part of the fine one."""
    _, points = run_stage(SECOND_ROUND_STAGE, template, target, register_coarsely(template, target))
    return points


def _separate_structures(meshes: Sequence[Mesh]) -> list[Mesh]:
    """Return the meshes with a very small gap wherever they touch each other.

    All structures share one invertible deformation, so structures that are apart in the atlas are apart in every case.
    """
    separated = []
    for mesh in meshes:
        gaps = np.full(len(mesh.points), np.inf)
        for other in meshes:
            if other is not mesh:
                gaps = np.minimum(gaps, signed_distances(other, mesh.points))
        missing_gap = (MIN_STRUCTURE_GAP * mesh.spacing - gaps).clip(0, MAX_GAP_CORRECTION * mesh.spacing)
        # Each of the two neighbours moves inward by half of what is missing.
        separated.append(mesh.with_points(mesh.points - missing_gap[:, None] / 2 * mesh.point_normals))
    return separated
