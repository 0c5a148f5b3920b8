"""From cases to a cohort: one atlas, and its landmarks carried to every case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import call

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.alignment import Affine
from shapemc.geometry.deformation import AtlasToCase, PointMap
from shapemc.geometry.spaces import MIRROR
from shapemc.imaging.atlas import MOST_CASES, driver_of, mean_atlas, spread_over
from shapemc.imaging.registration.placement import Placement, place, register
from shapemc.imaging.registration.pose import is_mirrored
from shapemc.imaging.registration.target import Target
from shapemc.imaging.registration.template import Template
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain, Structure
from shapemc.workflows.cases import Case
from shapemc.workflows.consistency import most_common
from shapemc.workflows.intake import Intake, by_size, take_in
from shapemc.workflows.options import Options
from shapemc.workflows.reading import Reading
from shapemc.workflows.runner import Runner, running
from shapemc.workflows.selection import UNNAMED, Selection
from shapemc.workflows.sources import Source
from shapemc.workflows.store import Store, key_of
from shapemc.workflows.supplied import place_by_fields, read_template, turns_from


@dataclass(frozen=True, eq=False)
class Correspondence:
    """A cohort, with how its cases were read and, if they were registered, how the atlas lies on each."""

    cohort: Cohort
    intake: Intake
    placements: Sequence[Placement] = ()


@dataclass(frozen=True, eq=False)
class Registration:
    """One case's deformation. It is found once and then read from the store, so holding many costs no memory."""

    case: Case
    turn: Affine
    atlas: Template
    driver: Template
    key: str

    def __call__(self, points: Floats) -> Floats:
        return self.deformation()(points)

    def to_atlas(self, points: Floats) -> Floats:
        return self.deformation().to_atlas(points)

    def deformation(self, target: Target | None = None) -> AtlasToCase:
        def find() -> AtlasToCase:
            return register(self.driver, target or _target(self.case), self.turn)

        return self.case.store.remember("deformation", self.key, find)

    def placement(self) -> Placement:
        def find() -> Placement:
            target = _target(self.case)
            return place(self.atlas, self.deformation(target), target)

        return self.case.store.remember("placement", self.key, find, Placement)


def establish(sources: Sequence[Source], options: Options, store: Store) -> Correspondence:
    """Read, check and register the cases, keeping finished work in the store."""
    reading = Reading(Selection.of(options.structure, options.labels), options.space, options.in_correspondence)
    given = None if options.template is None else read_template(options.template, reading, options.points)
    with running(options.jobs, options.executor, options.progress) as runner:
        intake = take_in(sources, reading, store, runner, skip_bad=options.skip_bad, mirror=options.mirror)
        if options.anonymize:  # a cause may quote a file's name
            intake = replace(intake, skipped=dict.fromkeys(intake.skipped, "Run without `skip_bad` to see why."))
        if intake.typical is None:
            return Correspondence(_given_cohort(intake, reading.selection), intake)
        atlas = given or _atlas(intake, intake.typical, options.points, runner)
        if options.fields is None:
            turns = intake.turns if given is None else turns_from(given, intake)
            driver, atlas_key = driver_of(atlas), key_of(atlas)
            jobs = [Registration(c, turns[c], atlas, driver, key_of(atlas_key, c.key, turns[c])) for c in intake.cases]
            placements = runner.map("Registering", Registration.placement, jobs)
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


def _target(case: Case) -> Target:
    return Target.of(case.outlines())


def _upright_target(case: Case, turn: Affine) -> Target:
    return Target.of(case.outlines(), 8000).turned(turn.inverse())


def _atlas(intake: Intake, typical: Case, points: int, runner: Runner) -> Template:
    cases = spread_over(by_size(intake.sketches), MOST_CASES)

    def find() -> Template:
        loaders = [partial(_upright_target, case, intake.turns[case]) for case in cases]
        targets = runner.map("Sampling surfaces", call, loaders)
        seed = [outline.mesh for outline in typical.outlines()]
        return mean_atlas(seed, targets, points, partial(runner.map, "Averaging the atlas"))

    key = key_of(typical.key, [case.key for case in cases], points)
    typical.store.keep_only("atlas", [key])
    return typical.store.remember("atlas", key, find, Template)


def _domain(atlas: Template, intake: Intake, selection: Selection) -> Domain:
    named = [sketch.names for sketch in intake.sketches.values() if sketch.names != (UNNAMED,)]
    names, labels = most_common(named or [(UNNAMED,)]), selection.labels or [()] * len(atlas.meshes)
    stops = np.cumsum([len(mesh.points) for mesh in atlas.meshes]).tolist()
    structures = tuple(map(Structure, names, [0, *stops], stops, labels))
    return Domain(faces=atlas.mesh.faces, atlas=atlas.mesh.points, structures=structures)


def _given_cohort(intake: Intake, selection: Selection) -> Cohort:
    sets = list(intake.point_sets.values())
    shapes, observed = np.stack([one.points for one in sets]), np.stack([one.observed for one in sets])
    faces = min(intake.point_sets.items(), key=lambda item: (item[1].faces is None, item[0].key))[1].faces
    structures = (Structure(selection.names[0], 0, shapes.shape[1]),) if len(selection.names) == 1 else ()
    return Cohort(_names(intake), shapes, observed, Domain(faces=faces, structures=structures))


def _names(intake: Intake) -> tuple[str, ...]:
    return tuple(case.source.name for case in intake.cases)
