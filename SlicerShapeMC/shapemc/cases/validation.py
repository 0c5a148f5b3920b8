"""Reading and checking all cases, before any long work."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import SimpleITK as sitk
from scipy.spatial.distance import cdist

from shapemc.arrays import Floats, lengths
from shapemc.cases.cache import ResultCache, cache_key, file_digest
from shapemc.cases.reader import ReadSettings, read_case, read_surfaces
from shapemc.cases.sources import CaseSource, case_stem, lobe_files
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of
from shapemc.imaging.surfaces import StructureSurface
from shapemc.io.files import existing_path, file_ending, visible_files
from shapemc.io.images import IMAGE_FORMATS, is_image, read_image, write_image
from shapemc.io.itk import Header
from shapemc.io.meshes import is_mesh, read_mesh_with_data
from shapemc.parallel import WorkerPool
from shapemc.registration.affine import find_orientation, is_mirrored, is_rotated
from shapemc.registration.surface_samples import SurfaceSamples


@dataclass(frozen=True, eq=False)
class PointSet:
    points: Floats
    faces: Any
    observed: Any


# A case that is read once, and kept in the store under a key made from its content.


@dataclass(frozen=True, eq=False)
class SurfaceSummary:
    """What stays in memory of a case's surfaces: enough to compare it with the others."""

    names: tuple[str, ...]
    samples: SurfaceSamples
    pieces: tuple[int, ...]  # of each structure
    handles: tuple[int, ...]
    signature: Floats  # the centre, and the spread along each axis, in mm
    volume: float  # mm³
    cut_share: float
    dropped: float
    segmented: bool


@dataclass(frozen=True, eq=False)
class CachedCase:
    """A case that was read. Its dense surfaces wait in the store."""

    source: CaseSource
    reading: ReadSettings
    store: ResultCache
    key: str

    @property
    def segmentation(self) -> Path:
        return self.store.path("lungs", self.key, ".seg.nrrd")

    def summary(self) -> SurfaceSummary | PointSet:
        return self.store.get_or_compute("case", self.key, self._summarize, SurfaceSummary, SurfaceSamples, PointSet)

    def surfaces(self) -> tuple[StructureSurface, ...]:
        return self.outlines()

    def outlines(self) -> tuple[StructureSurface, ...]:
        def read_again() -> tuple[StructureSurface, ...]:
            return _compact(read_surfaces(self.source.data, self.reading).outlines)

        kept = self.store.get_or_compute("surfaces", self.key, read_again, StructureSurface)
        return tuple(
            StructureSurface(o.mesh.with_points(o.mesh.points.astype(float)), o.on_border, o.scan, o.dropped)
            for o in kept
        )

    def _summarize(self) -> SurfaceSummary | PointSet:
        found = read_case(self.source.data, self.reading)
        if found.points is not None:
            return PointSet(found.points, found.faces, found.observed)
        if found.ct is not None and found.labels is not None:
            write_image(found.labels, self.segmentation)
        outlines = found.surfaces
        self.store.get_or_compute("surfaces", self.key, lambda: _compact(outlines), StructureSurface)
        places, areas = outlines[0].mesh.face_centres, outlines[0].mesh.face_areas
        centre = areas @ places / areas.sum()
        return SurfaceSummary(
            found.names,
            SurfaceSamples.from_surfaces(outlines, 4000).subsampled(400),
            tuple(int(o.mesh.pieces.max()) + 1 for o in outlines),
            tuple(o.mesh.handles for o in outlines),
            np.r_[centre, np.sqrt(areas @ (places - centre) ** 2 / areas.sum())],
            sum(o.mesh.volume for o in outlines),
            max(o.cut_share for o in outlines),
            max(o.dropped for o in outlines),
            found.ct is not None,
        )


def open_case(
    reading: ReadSettings, store: ResultCache, source: CaseSource
) -> tuple[CachedCase, SurfaceSummary | PointSet] | InputError:
    """The case and its summary, or what is wrong with it."""
    try:
        with error_context(str(source)):
            case = CachedCase(source, reading, store, cache_key(_content(source.data, reading), reading))
            return case, case.summary()
    except InputError as error:
        return InputError(str(error))  # without the frames that hold its image


def _compact(outlines: tuple[StructureSurface, ...]) -> tuple[StructureSurface, ...]:
    small = (Mesh(o.mesh.points.astype(np.float32), o.mesh.faces.astype(np.int32)) for o in outlines)
    return tuple(
        StructureSurface(mesh, o.on_border, o.scan, o.dropped) for mesh, o in zip(small, outlines, strict=True)
    )


def _content(data: Any, reading: ReadSettings) -> Any:
    """All that the result depends on, in a form that `key_of` takes."""
    if not isinstance(data, Path):
        if is_mesh(data):
            mesh, arrays = read_mesh_with_data(data, reading.space)
            return mesh, arrays.get("observed")
        if not is_image(data):
            return read_case(data, reading).points
        image = read_image(data)
        tags = [(key, image.GetMetaData(key)) for key in image.GetMetaDataKeys() if key.startswith("Segment")]
        return cache_key(sitk.GetArrayViewFromImage(image), grid_of(image), tags)
    try:
        if existing_path(data).is_dir():
            lobes = lobe_files(data)
            return [(case_stem(path) if lobes else "", file_digest(path)) for path in lobes or visible_files(data)]
        return file_ending(data), [file_digest(path) for path in (data, *_companions(data))]
    except OSError as error:
        raise InputError(f"Cannot open {Path(error.filename or data).name}: {error.strerror}.") from error


def _companions(path: Path) -> list[Path]:
    """The other files that reading this one may take in."""
    if file_ending(path) in (".mhd", ".nhdr", ".seg.nhdr"):
        data = Header.of(path).data
        return [data] if data.is_file() else visible_files(path.parent)
    return visible_files(path.parent) if is_image(path) and file_ending(path) not in IMAGE_FORMATS else []


# Mistakes in a cohort that would spoil its model without any error.


Trait = TypeVar("Trait", bound=Hashable)
Faults = dict[CachedCase, str]
# Two of one organ differ less than this in length. Points may be in pixels of any image, but not in another unit.
_SIZE_RATIOS = {SurfaceSummary: 3.0, PointSet: 6.0}


def inconsistent(summaries: Mapping[CachedCase, SurfaceSummary | PointSet]) -> Faults:
    """What is wrong with each case that does not go with the others."""
    faults: Faults = {}
    for check in (_kinds, _units, _copies, _orders):
        if remaining := {case: summary for case, summary in summaries.items() if case not in faults}:
            faults |= check(remaining)
    return faults


def most_common(traits: Sequence[Trait]) -> Trait:
    """A tie does not depend on the order."""
    counts = Counter(traits)
    return max(sorted(counts, key=str), key=counts.__getitem__)


def size_of(summary: SurfaceSummary | PointSet) -> float:
    """The root mean square distance from the centre."""
    return float(np.sqrt(np.nanvar(_points(summary), axis=0).sum()))


def _points(summary: SurfaceSummary | PointSet) -> Floats:
    return summary.points if isinstance(summary, PointSet) else summary.samples.points


def _kinds(summaries: Mapping[CachedCase, SurfaceSummary | PointSet]) -> Faults:
    kinds = {
        case: "a surface" if isinstance(summary, SurfaceSummary) else "{} points in {}D".format(*summary.points.shape)
        for case, summary in summaries.items()
    }
    usual = most_common(list(kinds.values()))
    faults = {
        case: f"It holds {kind}, but most cases hold {usual}. Leave it out."
        for case, kind in kinds.items()
        if kind != usual
    }
    seen = {case: np.isfinite(_points(summary)[:, 0]).sum() for case, summary in summaries.items()}
    return faults | {
        case: f"Only {count} points are placed. Place at least 3." for case, count in seen.items() if count < 3
    }


def _units(summaries: Mapping[CachedCase, SurfaceSummary | PointSet]) -> Faults:
    sizes = {case: size_of(summary) for case, summary in summaries.items()}
    usual = sorted(sizes.values())[len(sizes) // 2]
    return {
        case: f"Its size is {size:.3g} where the others' is {usual:.3g}. Check that all are one organ, in millimetres."
        for case, size in sizes.items()
        if not max(size, usual) < _SIZE_RATIOS[type(summaries[case])] * min(size, usual)
    }


def _copies(summaries: Mapping[CachedCase, SurfaceSummary | PointSet]) -> Faults:
    """A copy has the same centre and spread, whatever format or axis order it was saved in."""
    cases, sets = list(summaries), [s for s in summaries.values() if isinstance(s, PointSet)]
    marks = np.array(
        [np.nan_to_num(s.points).ravel() for s in sets]
        or [s.signature for s in summaries.values() if isinstance(s, SurfaceSummary)]
    )
    tolerance = 2e-5 * np.median([size_of(summary) for summary in summaries.values()])
    firsts = (cdist(marks, marks, "chebyshev") <= tolerance).argmax(axis=1)
    return {
        case: f"It is the same as {cases[first].source.name}. Give each case once."
        for case, first in zip(cases, firsts, strict=True)
        if cases[first] is not case
    }


def _orders(summaries: Mapping[CachedCase, SurfaceSummary | PointSet]) -> Faults:
    """Points out of order lie far from their partners after alignment, but close to other points."""
    sets = {case: summary.points for case, summary in summaries.items() if isinstance(summary, PointSet)}
    if len(sets) < 2:
        return {}
    shapes = sorted(sets.values(), key=lambda points: float(np.nanvar(points, axis=0).sum()))
    some = shapes[:: len(shapes) // 8 + 1]
    reference = min(some, key=lambda one: float(np.median([_misfit(other, one) for other in some])))
    misfits = {case: _misfit(points, reference) for case, points in sets.items()}
    usual = float(np.quantile([m for case, m in misfits.items() if sets[case] is not reference], 0.5, method="lower"))
    faults = {}
    for case, misfit in misfits.items():
        gain = _reordering_gain(sets[case], reference) if misfit > usual else 1.0
        if misfit > 0.1 and _misfit(sets[case] * np.r_[-1, np.ones(reference.shape[1] - 1)], reference) < 0.4 * misfit:
            faults[case] = "Its points are a mirror image of the others'. Check its side, and its order of points."
        elif misfit > 0.6 or gain > (2 if misfit > 2.5 * usual else 4):
            faults[case] = "Its points are not in the others' order. Reorder them, or give surfaces to be registered."
    return faults


def _misfit(points: Floats, reference: Floats) -> float:
    """The root mean square distance after alignment, over the reference's size."""
    if np.isfinite(points + reference)[:, 0].sum() < 3:
        return 0.0
    gaps = lengths(fit_pose(points, reference, "similarity")(points) - reference)
    return float(np.sqrt(np.nanmean(gaps**2) / np.nanvar(reference, axis=0).sum()))


def _reordering_gain(points: Floats, reference: Floats) -> float:
    """How many times closer the points would fit in their best order."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only point sets need it

    seen = np.isfinite(points + reference)[:, 0]
    moved, reference = fit_pose(points, reference, "similarity")(points)[seen], reference[seen]
    if len(moved) > 500:  # dense points are always near some other point, so see whether the surface is torn
        neighbours = kd_tree(reference).query(reference, [2])[1][:, 0]
        return float(
            np.sqrt(((moved - moved[neighbours]) ** 2).sum() / ((reference - reference[neighbours]) ** 2).sum())
        )
    costs = cdist(moved, reference, "sqeuclidean")
    return float(np.sqrt(np.trace(costs) / (costs[linear_sum_assignment(costs)].sum() + 1e-30)))


# Reading and checking all cases, before any long work.


_MIRRORED = "It is a mirror image of the others, like a left lung among right ones. Leave it out, or use `mirror`."


@dataclass(frozen=True, eq=False)
class CheckedCases:
    """The usable cases, in the order given.

    Attributes:
        sketches: for cases that are surfaces; otherwise empty.
        point_sets: for cases that are points in correspondence; otherwise empty.
        typical: the surface case that is most like the others.
        turns: what lays the typical case the same way up as each surface case.
        skipped: the name of each case that was left out, and why.
    """

    sketches: dict[CachedCase, SurfaceSummary]
    point_sets: dict[CachedCase, PointSet]
    typical: CachedCase | None
    turns: dict[CachedCase, Affine]
    skipped: dict[str, str]

    @property
    def cases(self) -> list[CachedCase]:
        return [*self.sketches, *self.point_sets]


def read_and_check_cases(
    sources: Sequence[CaseSource],
    reading: ReadSettings,
    store: ResultCache,
    runner: WorkerPool,
    *,
    skip_bad: bool,
    mirror: bool,
) -> CheckedCases:
    """Read every case. Unless `skip_bad`, any fault raises one InputError that names them all."""
    opened = dict(zip(sources, runner.map("Reading", partial(open_case, reading, store), sources), strict=True))
    faults = {source: str(result) for source, result in opened.items() if isinstance(result, InputError)}
    summaries = dict(result for result in opened.values() if not isinstance(result, InputError))
    odd = inconsistent(summaries)
    sketches = {case: s for case, s in summaries.items() if isinstance(s, SurfaceSummary) and case not in odd}
    typical, turns = _orient(sketches, runner) if sketches else (None, {})
    if not mirror:
        odd |= {case: _MIRRORED for case, turn in turns.items() if is_mirrored(turn)}
    faults |= {case.source: f"{case.source}: {fault}" for case, fault in odd.items()}

    causes = [faults[source] for source in sources if source in faults]
    check_usable(causes, len(sources), skip_bad=skip_bad)
    return CheckedCases(
        {case: sketch for case, sketch in sketches.items() if case not in odd},
        {case: s for case, s in summaries.items() if isinstance(s, PointSet) and case not in odd},
        typical,
        turns,
        {source.name: faults[source].removeprefix(f"{source}: ") for source in sources if source in faults},
    )


def check_usable(causes: Sequence[str], count: int, *, skip_bad: bool) -> None:
    """Stop with every cause, unless the bad ones among `count` cases may be skipped and two are left.

    Each of the `causes` begins with its case. One that many share is said once.
    """
    culprits = defaultdict(list)
    for name, _, cause in (message.partition(": ") for message in causes):
        culprits[cause].append(name)
    listed = "".join(f"\n  {', '.join(names)}{cause and ': '}{cause}" for cause, names in culprits.items())
    left = count - len(causes)
    if causes and not skip_bad:
        remedy = " (`skip_bad` goes on without them)" * (left >= 2)
        raise InputError(f"{len(causes)} of {count} cases cannot be used{remedy}:{listed}")
    if left < 2:
        raise InputError(f"A model needs at least two cases, but got {left} that can be used. Add more.{listed}")


def by_size(sketches: Mapping[CachedCase, SurfaceSummary]) -> list[CachedCase]:
    """An order that does not depend on names, formats or poses."""
    return sorted(sketches, key=lambda case: (sketches[case].volume, case.key))


def _orient(
    sketches: Mapping[CachedCase, SurfaceSummary], runner: WorkerPool
) -> tuple[CachedCase, dict[CachedCase, Affine]]:
    """The typical case, chosen again if it proves to be the one that is mirrored or turned."""
    candidates = by_size(sketches)
    for _ in range(2):
        typical = _most_typical(candidates, sketches)
        turns = _turns(typical, sketches, runner)
        mirrored = [case for case in candidates if is_mirrored(turns[case])]
        turned = [case for case in candidates if is_rotated(turns[case])]
        candidates = next((group for group in (mirrored, turned) if 2 * len(group) > len(sketches)), [])
        if not candidates:
            break
    return typical, turns


def _turns(
    typical: CachedCase, sketches: Mapping[CachedCase, SurfaceSummary], runner: WorkerPool
) -> dict[CachedCase, Affine]:
    def find() -> tuple[Affine, ...]:
        samples = [sketch.samples for sketch in sketches.values()]
        return tuple(runner.map("Checking", partial(find_orientation, sketches[typical].samples), samples))

    kept = typical.store.get_or_compute("turns", cache_key(typical.key, [case.key for case in sketches]), find)
    return dict(zip(sketches, kept, strict=True))


def _most_typical(cases: list[CachedCase], sketches: Mapping[CachedCase, SurfaceSummary]) -> CachedCase:
    """Among whole cases of the usual topology, the one nearest to the median in size and compactness."""
    pieces = most_common([sketches[case].pieces for case in cases])
    handles = np.quantile([sketches[case].handles for case in cases], 0.5, axis=0, method="lower")
    traits = np.log([[size_of(sketches[case]), np.cbrt(sketches[case].volume)] for case in cases])
    strangeness = np.abs(traits - np.median(traits, axis=0)).sum(axis=1).round(6)

    def unfitness(index: int) -> tuple[bool, float, float, float]:
        sketch = sketches[cases[index]]
        cut = round(sketch.cut_share / 0.02)
        return sketch.pieces != pieces, cut, np.abs(sketch.handles - handles).sum(), strangeness[index]

    return cases[min(range(len(cases)), key=unfitness)]
