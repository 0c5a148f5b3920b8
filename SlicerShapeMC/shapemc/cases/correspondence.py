"""From cases to a cohort: one atlas, and its landmarks carried to every case."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from operator import call
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.cache import ResultCache, cache_key
from shapemc.cases.reader import ReadSettings, read_surfaces
from shapemc.cases.sources import CaseSource, case_stem, safe_name
from shapemc.cases.structures import UNNAMED, Labels, Selection, StructureNames
from shapemc.cases.validation import CachedCase, CheckedCases, by_size, most_common, read_and_check_cases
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
)
from shapemc.registration.bspline import PropagatedLandmarks, propagate_landmarks, register_template
from shapemc.registration.surface_samples import SurfaceSamples, Template

# The options that say how cases become a cohort.


POINT_LIMITS = (50, 200_000)


@dataclass(frozen=True, kw_only=True)
class CohortOptions:
    """The keywords of `shapemc.correspond`, which `shapemc.build` takes too.

    Attributes:
        structure: "right-lung", "left-lung", "lungs", a segment's name, or a list of these. By default a file's only
            structure, or the right lung.
        labels: the label values that make up the structure, or a list of such lists for several structures.
        points: landmarks on each structure.
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        in_correspondence: take meshes' points as they are, without registering them.
        template: a mesh to use as the atlas as it is, or a label map to mesh for one.
        fields: deformations from the template to the cases, to use in place of registration: a folder of files
            named after the cases, or a mapping from case names.
        exclude: names or paths of cases to leave out.
        skip_bad: go on without the cases that cannot be used, and list them.
        mirror: reflect cases of the other side, such as left lungs among right ones.
        anonymize: number the cases in the order of their names, and use the numbers for names.
        jobs: cases at a time; by default one for each core, up to four.
        executor: runs the per-case work in place of this process's threads; a string is a Dask scheduler's address.
        progress: told of each step; it may cancel.
    """

    structure: StructureNames = None
    labels: Labels = None
    points: int = 2000
    space: Space | None = None
    in_correspondence: bool = False
    template: Any = None
    fields: Any = None
    exclude: Iterable[str] = ()
    skip_bad: bool = False
    mirror: bool = False
    anonymize: bool = False
    jobs: int | None = None
    executor: Executor | str | None = None
    progress: Progress = no_progress

    def __post_init__(self) -> None:
        least, most = POINT_LIMITS
        if not isinstance(self.points, Integral) or not least <= self.points <= most:
            raise InputError(f"`points` must be a whole number from {least} to {most:,}, not {self.points!r}.")
        if self.space not in (None, "LPS", "RAS"):
            raise InputError(f'space must be "LPS" or "RAS", not {self.space!r}.')
        if not callable(self.progress):
            raise InputError(f"progress must be a function of (stage, done, total), not {self.progress!r}.")
        if self.fields is not None and self.template is None:
            raise InputError("Fields start from a template. Give the template that they were computed for.")


# A template and fields that the user supplies, in place of the atlas and the registration.


_ASTRAY = 0.05  # of the case's size: a field that leaves the template this far off, on average, is not for this case


def read_template(source: Any, reading: ReadSettings, points: int) -> Template:
    """A mesh's own points, in their order; or the structures of an image, meshed with `points` each."""
    source = Path(source) if isinstance(source, str | PathLike) else source
    with error_context(source if isinstance(source, Path) else "template"):
        if not is_mesh(source):
            return remesh_evenly(
                [remove_false_handles(o.mesh) for o in read_surfaces(source, reading).outlines], points
            )
        mesh, count = read_mesh(source, reading.space), max(1, len(reading.selection.names))
        if not len(mesh.faces):
            raise InputError("The template has no faces. Give a surface.")
        mesh = mesh.reversed() if mesh.volume < 0 else mesh
        if count == 1:
            return Template((mesh,))
        if mesh.pieces.max() + 1 != count:
            raise InputError(f"The template must have one piece for each of the {count} structures, in their order.")
        return Template(tuple(mesh.submesh(mesh.pieces[mesh.faces[:, 0]] == piece) for piece in range(count)))


def turns_from(template: Template, intake: CheckedCases) -> dict[CachedCase, Affine]:
    """What lays the template the same way up as each case."""
    assert intake.typical is not None
    first = find_orientation(template.samples, intake.sketches[intake.typical].samples)
    if is_mirrored(first):
        raise InputError("The template is a mirror image of the cases. Give a template of the same side.")
    return {case: first.then(turn) for case, turn in intake.turns.items()}


def place_by_fields(
    template: Template, cases: Sequence[CachedCase], fields: Any, runner: WorkerPool
) -> tuple[list[PointMap], list[PropagatedLandmarks]]:
    """Each case's field, and the template carried through it."""
    if not isinstance(fields, Mapping):
        if not isinstance(fields, str | PathLike) or not existing_path(fields).is_dir():
            raise InputError("fields must be a folder of files named after the cases, or a mapping from case names.")
        endings = (*TRANSFORM_FORMATS, *IMAGE_FORMATS)
        fields = {
            safe_name(case_stem(path)): path
            for path in visible_files(existing_path(fields))
            if file_ending(path) in endings
        }
    if missing := [case.source.name for case in cases if case.source.name not in fields]:
        raise InputError(f"There is no field for {', '.join(missing)}. Name each field after its case.")
    sources = [fields[case.source.name] for case in cases]
    results = runner.map("Propagating", partial(_placed, template), list(zip(cases, sources, strict=True)))
    if faults := [result for result in results if isinstance(result, str)]:
        raise InputError("\n".join(faults))
    return [partial(_through, source) for source in sources], [r for r in results if isinstance(r, PropagatedLandmarks)]


def _through(field: Any, points: Any) -> Any:
    return read_transform(field)(points)


def _placed(template: Template, job: tuple[CachedCase, Any]) -> PropagatedLandmarks | str:
    case, field = job
    target = SurfaceSamples.from_surfaces(case.outlines())
    try:
        placement = propagate_landmarks(template, read_transform(field), target)
    except InputError as error:
        return str(error)
    if placement.to_case[0] > _ASTRAY * target.size:
        return (
            f"{case.source}: Its field leaves the template {placement.to_case[0]:.1f} mm from the surface. "
            "A field must move the template's points to the case, in LPS mm."
        )
    return placement


# From cases to a cohort: one atlas, and its landmarks carried to every case.


@dataclass(frozen=True, eq=False)
class Correspondence:
    """A cohort, with how its cases were read and, if they were registered, how the atlas lies on each."""

    cohort: Cohort
    intake: CheckedCases
    placements: Sequence[PropagatedLandmarks] = ()

    @property
    def skipped(self) -> dict[str, str]:
        return self.intake.skipped


@dataclass(frozen=True, eq=False)
class CaseRegistration:
    """One case's deformation. It is found once and then read from the store, so holding many costs no memory."""

    case: CachedCase
    turn: Affine
    atlas: Template
    driver: Template
    key: str

    def __call__(self, points: Floats) -> Floats:
        return self.deformation()(points)

    def to_atlas(self, points: Floats) -> Floats:
        return self.deformation().to_atlas(points)

    def deformation(self, target: SurfaceSamples | None = None) -> AtlasToCase:
        def find() -> AtlasToCase:
            return register_template(self.driver, target or _target(self.case), self.turn)

        return self.case.store.get_or_compute("deformation", self.key, find)

    def placement(self) -> PropagatedLandmarks:
        def find() -> PropagatedLandmarks:
            target = _target(self.case)
            return propagate_landmarks(self.atlas, self.deformation(target), target)

        return self.case.store.get_or_compute("placement", self.key, find, PropagatedLandmarks)


def establish_correspondence(
    sources: Sequence[CaseSource], options: CohortOptions, store: ResultCache
) -> Correspondence:
    """Read, check and register the cases, keeping finished work in the store."""
    reading = ReadSettings(Selection.parse(options.structure, options.labels), options.space, options.in_correspondence)
    given = None if options.template is None else read_template(options.template, reading, options.points)
    with worker_pool(options.jobs, options.executor, options.progress) as runner:
        intake = read_and_check_cases(sources, reading, store, runner, skip_bad=options.skip_bad, mirror=options.mirror)
        if options.anonymize:  # a cause may quote a file's name
            intake = replace(intake, skipped=dict.fromkeys(intake.skipped, "Run without `skip_bad` to see why."))
        if intake.typical is None:
            return Correspondence(_given_cohort(intake, reading.selection), intake)
        atlas = given or _atlas(intake, intake.typical, options.points, runner)
        if options.fields is None:
            turns = intake.turns if given is None else turns_from(given, intake)
            driver, atlas_key = registration_template(atlas), cache_key(atlas)
            jobs = [
                CaseRegistration(c, turns[c], atlas, driver, cache_key(atlas_key, c.key, turns[c]))
                for c in intake.cases
            ]
            placements = runner.map("Registering", CaseRegistration.placement, jobs)
            for kind in ("deformation", "placement"):
                store.keep_only(kind, [job.key for job in jobs])
            deformations: Sequence[PointMap] = jobs
        else:
            deformations, placements = place_by_fields(atlas, intake.cases, options.fields, runner)

    mirrored = [is_mirrored(intake.turns[case]) for case in intake.cases]
    shapes = [MIRROR(p.points) if flip else p.points for p, flip in zip(placements, mirrored, strict=True)]
    observed = np.stack([placement.observed for placement in placements])
    domain = _domain(atlas, intake, reading.selection)
    return Correspondence(Cohort(_names(intake), np.stack(shapes), observed, domain, deformations), intake, placements)


def _target(case: CachedCase) -> SurfaceSamples:
    return SurfaceSamples.from_surfaces(case.outlines())


def _upright_target(case: CachedCase, turn: Affine) -> SurfaceSamples:
    return SurfaceSamples.from_surfaces(case.outlines(), 8000).rotated(turn.inverse())


def _atlas(intake: CheckedCases, typical: CachedCase, points: int, runner: WorkerPool) -> Template:
    cases = evenly_spaced_subset(by_size(intake.sketches), MAX_ATLAS_CASES)

    def find() -> Template:
        loaders = [partial(_upright_target, case, intake.turns[case]) for case in cases]
        targets = runner.map("Sampling surfaces", call, loaders)
        seed = [outline.mesh for outline in typical.outlines()]
        return mean_atlas(seed, targets, points, partial(runner.map, "Averaging the atlas"))

    key = cache_key(typical.key, [case.key for case in cases], points)
    typical.store.keep_only("atlas", [key])
    return typical.store.get_or_compute("atlas", key, find, Template)


def _domain(atlas: Template, intake: CheckedCases, selection: Selection) -> Domain:
    named = [sketch.names for sketch in intake.sketches.values() if sketch.names != (UNNAMED,)]
    names, labels = most_common(named or [(UNNAMED,)]), selection.labels or [()] * len(atlas.meshes)
    stops = np.cumsum([len(mesh.points) for mesh in atlas.meshes]).tolist()
    structures = tuple(map(Structure, names, [0, *stops], stops, labels))
    return Domain(faces=atlas.mesh.faces, atlas=atlas.mesh.points, structures=structures)


def _given_cohort(intake: CheckedCases, selection: Selection) -> Cohort:
    sets = list(intake.point_sets.values())
    shapes, observed = np.stack([one.points for one in sets]), np.stack([one.observed for one in sets])
    faces = min(intake.point_sets.items(), key=lambda item: (item[1].faces is None, item[0].key))[1].faces
    structures = (Structure(selection.names[0], 0, shapes.shape[1]),) if len(selection.names) == 1 else ()
    return Cohort(_names(intake), shapes, observed, Domain(faces=faces, structures=structures))


def _names(intake: CheckedCases) -> tuple[str, ...]:
    return tuple(case.source.name for case in intake.cases)
