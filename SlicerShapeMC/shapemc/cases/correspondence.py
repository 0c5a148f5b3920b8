"""Bringing cases into correspondence, by deforming one atlas onto each of them.

This is the atlas-based landmark propagation of Ehrhardt, Wilms and Handels (ECCV 2016, section 3.2).
`establish_correspondence` works in four steps:

1. The cases are read and checked. Point sets are already in correspondence, and become the cohort at once.
2. The atlas is made: a mesh of the cases' mean shape, which starts from the typical case. The user's template, if
   there is one, takes its place.
3. The atlas is registered to each case's surfaces. The user's fields, if there are any, take the registration's place.
4. Each case's deformation moves the atlas's points onto that case. These landmarks are the case's row of the cohort,
   so point i marks the same anatomy in every row. The rows stay in their cases' own LPS mm: the poses are removed
   only when a model is learned. A case of the other side is reflected.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.cache import ResultCache, cache_key
from shapemc.cases.cached_case import CachedCase
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.sources import CaseSource, case_stem, safe_name
from shapemc.cases.structures import Labels, Selection, StructureNames
from shapemc.cases.validation import read_and_check_cases, sorted_by_volume, structure_names
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import MIRROR, Affine, Space
from shapemc.geometry.deformation import AtlasToCase, PointMap
from shapemc.imaging.surfaces import remove_false_handles
from shapemc.io.files import existing_path, file_ending, visible_files
from shapemc.io.images import IMAGE_FORMATS
from shapemc.io.meshes import is_mesh, read_mesh
from shapemc.io.transforms import TRANSFORM_FORMATS, read_transform
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain, Structure
from shapemc.parallel import WorkerPool, worker_pool
from shapemc.progress import Progress, no_progress
from shapemc.registration.affine import find_orientation, is_mirrored
from shapemc.registration.atlas import (
    MAX_ATLAS_CASES,
    evenly_spaced_subset,
    mean_atlas,
    registration_template,
    remesh_evenly,
    subdivided,
)
from shapemc.registration.bspline import PropagatedLandmarks, propagate_landmarks, register_landmarks, register_template
from shapemc.registration.surface_samples import SurfaceSamples, Template

DEFAULT_POINTS = 2000  # landmarks on each structure
POINT_LIMITS = (50, 200_000)  # the fewest and the most that the user may ask for

# These two were set by trial during development.
ATLAS_SAMPLES = 8000  # on the surfaces of each case that is averaged into the atlas
MAX_FIELD_ERROR = 0.05  # the mean distance that a user's field may leave to the surface, over the case's size


@dataclass(frozen=True, kw_only=True)
class CohortOptions:
    """How cases become a cohort. These are the keywords of `shapemc.correspond`, which explains each of them."""

    structure: StructureNames = None
    labels: Labels = None
    points: int = DEFAULT_POINTS
    space: Space | None = None
    in_correspondence: bool = False
    template: Any = None
    fields: Any = None
    exclude: Iterable[str] = ()
    skip_bad: bool = False
    mirror: bool = False
    allow_unusual: bool = False
    allow_repeats: bool = False
    anonymize: bool = False
    jobs: int | None = None
    executor: Executor | str | None = None
    progress: Progress = no_progress

    def __post_init__(self) -> None:
        min_points, max_points = POINT_LIMITS
        if not isinstance(self.points, Integral) or not min_points <= self.points <= max_points:
            raise InputError(
                f"`points` must be a whole number from {min_points} to {max_points:,}, not {self.points!r}."
            )
        if self.space not in (None, "LPS", "RAS"):
            raise InputError(f'space must be "LPS" or "RAS", not {self.space!r}.')
        if not callable(self.progress):
            raise InputError(f"progress must be a function of (stage, done, total), not {self.progress!r}.")
        if self.fields is not None and self.template is None:
            raise InputError("Fields start from a template. Give the template that they were computed for.")


@dataclass(frozen=True, eq=False)
class Correspondence:
    """A cohort, and what is needed to review it.

    Attributes:
        cohort: the usable cases.
        cases: the case behind each row of the cohort.
        skipped: for the name of each case that was left out, the cause.
        landmarks: for each row, how well it fits its case's surfaces. There are none for point sets.
    """

    cohort: Cohort
    cases: Sequence[CachedCase]
    skipped: dict[str, str]
    landmarks: Sequence[PropagatedLandmarks] = ()


def establish_correspondence(
    sources: Sequence[CaseSource], options: CohortOptions, cache: ResultCache
) -> Correspondence:
    """Read, check and register the cases. Work that the cache holds is not done again."""
    selection = replace(Selection.parse(options.structure, options.labels), allow_missing_lobes=options.allow_unusual)
    settings = ReadSettings(selection, options.space, options.in_correspondence, allow_ct_preview=not options.anonymize)
    # The template is read first, so that a fault in it is reported before the long work.
    template = None if options.template is None else _read_template(options.template, settings, options.points)

    with worker_pool(options.jobs, options.executor, options.progress) as pool:
        cases, skipped = read_and_check_cases(
            sources,
            settings,
            cache,
            pool,
            skip_bad=options.skip_bad,
            mirror=options.mirror,
            allow_unusual=options.allow_unusual,
            allow_repeats=options.allow_repeats,
        )
        if not cases[0].has_surfaces:
            return Correspondence(_cohort_of_point_sets(cases, selection), cases, skipped)

        if template is None:
            mean = _mean_surface(cases, options.points, pool)
            atlas = subdivided(mean, options.points)
            orientations = [case.orientation for case in cases]  # the atlas is oriented like the typical case
            deformations, landmarks = _register_all(atlas, mean, cases, orientations, pool)
        elif options.fields is None:
            atlas = template
            orientations = _orientations_from_template(template, cases)
            deformations, landmarks = _register_all(atlas, registration_template(template), cases, orientations, pool)
        else:
            atlas = template
            deformations, landmarks = _apply_fields(atlas, cases, options.fields, pool)

    rows = []
    for case, case_landmarks in zip(cases, landmarks, strict=True):
        rows.append(MIRROR(case_landmarks.points) if case.is_mirrored else case_landmarks.points)
    cohort = Cohort(
        names=tuple(case.name for case in cases),
        shapes=np.stack(rows),
        observed=np.stack([case_landmarks.observed for case_landmarks in landmarks]),
        domain=_domain_of_atlas(atlas, cases, selection),
        deformations=deformations,
    )
    return Correspondence(cohort, cases, skipped, landmarks)


def _cohort_of_point_sets(cases: list[CachedCase], selection: Selection) -> Cohort:
    shapes = np.stack([case.summary.points for case in cases])
    observed = np.array([case.summary.observed for case in cases])
    # The faces come from one case that has any. The choice by key does not depend on the cases' order.
    faces = min(cases, key=lambda case: (case.summary.faces is None, case.key)).summary.faces
    structures = (Structure(selection.names[0], 0, shapes.shape[1]),) if len(selection.names) == 1 else ()
    return Cohort(tuple(case.name for case in cases), shapes, observed, Domain(faces=faces, structures=structures))


def _domain_of_atlas(atlas: Template, cases: list[CachedCase], selection: Selection) -> Domain:
    """Return the atlas's faces and points, with the name, the labels and the run of points of each structure."""
    names = structure_names(cases)
    structures = []
    start = 0
    for index, (name, mesh) in enumerate(zip(names, atlas.meshes, strict=True)):
        stop = start + len(mesh.points)
        labels = selection.labels[index] if selection.labels else ()
        structures.append(Structure(name, start, stop, labels))
        start = stop
    return Domain(faces=atlas.mesh.faces, atlas=atlas.mesh.points, structures=tuple(structures))


# The atlas


def _typical_case(cases: list[CachedCase]) -> CachedCase:
    return next(case for case in cases if case.is_typical)


def _mean_surface(cases: list[CachedCase], points: int, pool: WorkerPool) -> Template:
    """Return the mean surface of cases that span the range of volumes, for an atlas of `points` points a structure."""
    typical = _typical_case(cases)
    averaged_cases = evenly_spaced_subset(sorted_by_volume(cases), MAX_ATLAS_CASES)

    def average() -> Template:
        targets = pool.map("Sampling surfaces", _samples_in_typical_orientation, averaged_cases)
        initial_meshes = [surface.mesh for surface in typical.surfaces()]
        return mean_atlas(initial_meshes, targets, points, partial(pool.map, "Averaging the atlas"))

    key = cache_key(typical.key, [case.key for case in averaged_cases], points)
    typical.cache.keep_only("atlas", [key])
    return typical.cache.get_or_compute("atlas", key, average, Template)


def _samples_in_typical_orientation(case: CachedCase) -> SurfaceSamples:
    return SurfaceSamples.from_surfaces(case.surfaces(), ATLAS_SAMPLES).rotated(case.orientation.inverse())


# The registration


@dataclass(frozen=True, eq=False)
class CaseRegistration:
    """The registration of the atlas to one case. Calling it moves (n, 3) points from the atlas to the case, in LPS mm.

    The deformation is computed once, and afterwards read from the cache. So holding many of these costs no memory.

    Attributes:
        case: the target.
        orientation: the rotation, or reflection, from the atlas to the case. The registration starts from it.
        atlas: the mesh whose points become the landmarks.
        moving_template: the atlas at the resolution at which it is registered.
        key: of the results in the cache.
    """

    case: CachedCase
    orientation: Affine
    atlas: Template
    moving_template: Template
    key: str

    def __repr__(self) -> str:
        return f"CaseRegistration(from the atlas to {self.case.name!r})"

    def __call__(self, points: Floats) -> Floats:
        return self.deformation()(points)

    def to_atlas(self, points: Floats) -> Floats:
        """Return (n, 3) points of the case, moved to the atlas."""
        return self.deformation().to_atlas(points)

    def deformation(self) -> AtlasToCase:
        """Return the deformation."""

        def register() -> AtlasToCase:
            target = SurfaceSamples.from_surfaces(self.case.surfaces())
            return register_template(self.moving_template, target, self.orientation)

        return self.case.cache.get_or_compute("deformation", self.key, register)

    def landmarks(self) -> PropagatedLandmarks:
        """Return the atlas's points on the case, with which of them the scan shows and how well they fit."""

        def propagate() -> PropagatedLandmarks:
            target = SurfaceSamples.from_surfaces(self.case.surfaces())
            deformation, landmarks = register_landmarks(self.atlas, self.moving_template, target, self.orientation)
            self.case.cache.get_or_compute("deformation", self.key, lambda: deformation)
            return landmarks

        return self.case.cache.get_or_compute("landmarks", self.key, propagate, PropagatedLandmarks)


def _register_all(
    atlas: Template, moving_template: Template, cases: list[CachedCase], orientations: list[Affine], pool: WorkerPool
) -> tuple[Sequence[PointMap], list[PropagatedLandmarks]]:
    """Return each case's registration and its landmarks. `moving_template` is the atlas, or a coarser copy of it."""
    atlas_key = cache_key(atlas, moving_template)
    registrations = []
    for case, orientation in zip(cases, orientations, strict=True):
        key = cache_key(atlas_key, case.key, orientation)
        registrations.append(CaseRegistration(case, orientation, atlas, moving_template, key))
    landmarks = pool.map("Registering", CaseRegistration.landmarks, registrations)
    for kind in ("deformation", "landmarks"):
        cases[0].cache.keep_only(kind, [registration.key for registration in registrations])
    return registrations, landmarks


def loaded_deformations(cohort: Cohort) -> list[PointMap]:
    """Return the cohort's deformations in memory, so that they still work when the cache is gone."""
    return [
        deformation.deformation() if isinstance(deformation, CaseRegistration) else deformation
        for deformation in cohort.deformations
    ]


# The user's template and fields, in place of the atlas and the registration


def _read_template(source: Any, settings: ReadSettings, points: int) -> Template:
    """Return a mesh with its own points in their order, or the structures of an image meshed with `points` each."""
    with error_context(source if isinstance(source, str | PathLike) else "template"):
        if not is_mesh(source):
            surfaces = read_case(source, settings).require_surfaces()
            return remesh_evenly([remove_false_handles(surface.mesh) for surface in surfaces], points)

        mesh = read_mesh(source, settings.space)
        if not len(mesh.faces):
            raise InputError("The template has no faces. Give a surface.")
        if mesh.volume < 0:  # its faces point inward
            mesh = mesh.reversed()
        structure_count = len(settings.selection.names)
        if structure_count <= 1:
            return Template((mesh,))
        if mesh.pieces.max() + 1 != structure_count:
            raise InputError(
                f"The template must have one piece for each of the {structure_count} structures, in their order."
            )
        piece_of_face = mesh.pieces[mesh.faces[:, 0]]
        return Template(tuple(mesh.submesh(piece_of_face == piece) for piece in range(structure_count)))


def _orientations_from_template(template: Template, cases: list[CachedCase]) -> list[Affine]:
    """Return the rotation, or reflection, from the template to each case."""
    template_to_typical = find_orientation(template.samples, _typical_case(cases).samples)
    if is_mirrored(template_to_typical):
        raise InputError("The template is a mirror image of the cases. Give a template of the same side.")
    return [template_to_typical.then(case.orientation) for case in cases]


def _apply_fields(
    template: Template, cases: list[CachedCase], fields: Any, pool: WorkerPool
) -> tuple[Sequence[PointMap], list[PropagatedLandmarks]]:
    """Return each case's field, and the template's points moved by it."""
    field_of_name = fields if isinstance(fields, Mapping) else _fields_in_folder(fields)
    names_without_field = [case.name for case in cases if case.name not in field_of_name]
    if names_without_field:
        raise InputError(f"There is no field for {', '.join(names_without_field)}. Name each field after its case.")

    cases_and_fields = [(case, field_of_name[case.name]) for case in cases]
    results = pool.map("Propagating", partial(_landmarks_or_fault, template), cases_and_fields)
    faults = [result for result in results if isinstance(result, str)]
    if faults:
        raise InputError("\n".join(faults))
    # A field can be large, so the cohort holds its source and reads it when it is used.
    deformations = [partial(_move_by_field, field) for _, field in cases_and_fields]
    return deformations, [result for result in results if isinstance(result, PropagatedLandmarks)]


def _fields_in_folder(folder: Any) -> dict[str, Any]:
    if not isinstance(folder, str | PathLike) or not existing_path(folder).is_dir():
        raise InputError("fields must be a folder of files named after the cases, or a mapping from case names.")
    endings = (*TRANSFORM_FORMATS, *IMAGE_FORMATS)
    paths = [path for path in visible_files(existing_path(folder)) if file_ending(path) in endings]
    return {safe_name(case_stem(path)): path for path in paths}


def _landmarks_or_fault(template: Template, case_and_field: tuple[CachedCase, Any]) -> PropagatedLandmarks | str:
    case, field = case_and_field
    target = SurfaceSamples.from_surfaces(case.surfaces())
    try:
        landmarks = propagate_landmarks(template, read_transform(field), target)
    except InputError as error:
        return str(error)
    mean_distance = landmarks.to_case[0]
    if mean_distance > MAX_FIELD_ERROR * target.size:
        return (
            f"{case.source}: Its field leaves the template {mean_distance:.1f} mm from the surface. "
            "A field must move the template's points to the case, in LPS mm."
        )
    return landmarks


def _move_by_field(field: Any, points: Floats) -> Floats:
    return read_transform(field)(points)
