"""Reading and checking all cases of a cohort, before any long work.

Some mistakes would spoil a model without causing any error. `read_and_check_cases` finds them in four steps:

1. Every case is read into the cache. A case that cannot be read is rejected.
2. The cases are compared by their summaries. A case is rejected if it is of another kind or unit than the others, if it
   is a copy of another case, or if its points are in another order.
3. For surfaces, the most typical case is chosen, and the orientation of every case relative to it is found.
4. The oriented surfaces are compared. A case is rejected if the others do not explain its size or shape (`outliers`),
   if it is a mirror image, if it repeats another patient (`repeats`), or if it is not the whole lung that it is taken
   for (`lung_checks`). The user can allow each of these.

All rejections are reported in one message, so that the user can correct them together.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from scipy.spatial.distance import cdist

from shapemc.arrays import TINY, Floats, lengths
from shapemc.cases.cache import ResultCache, cache_key
from shapemc.cases.cached_case import CachedCase, cache_case
from shapemc.cases.lung_checks import check_lungs, is_as_wide_as_both_lungs, is_of_other_side
from shapemc.cases.outliers import SurfaceComparer, find_outliers
from shapemc.cases.placeholders import without_origin_placeholders
from shapemc.cases.reader import ReadSettings
from shapemc.cases.repeats import find_repeats
from shapemc.cases.sources import CaseSource
from shapemc.cases.structures import UNNAMED
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.closest_points import kd_tree
from shapemc.imaging.lung_labels import LOBES_OF_LUNG
from shapemc.parallel import WorkerPool
from shapemc.registration.affine import find_orientation, is_rotated
from shapemc.registration.surface_samples import POSE_SAMPLES

MIN_CASES = 2  # one case has no variation
MIN_PLACED_POINTS = 3  # fewer do not determine a pose

# The thresholds below were set by trial during development.

# A case is in another unit if its length differs from the median by this factor. Points may be in the pixels of images
# of different sizes, so the limit is wide. `outliers` has a narrower one for surfaces.
MAX_SIZE_RATIO = 6.0

# Two cases are copies if their fingerprints differ by less than this share of the median size. It allows for the
# rounding of coordinates in a file.
COPY_TOLERANCE = 2e-5

# The order of points. A misfit is the root mean square distance after alignment, over the size of the reference.
MAX_REFERENCE_CANDIDATES = 8
MIN_MISFIT_OF_MIRROR_IMAGE = 0.1
MAX_MISFIT_RATIO_AFTER_MIRRORING = 0.4
MAX_MISFIT = 0.6
LARGE_MISFIT_RATIO = 2.5  # over the cohort's median misfit
MAX_REORDERING_GAIN = 4.0
MAX_REORDERING_GAIN_AT_LARGE_MISFIT = 2.0
MAX_POINTS_FOR_ASSIGNMENT = 500

# In choosing the typical case, shares of cut-off area are rounded to this step, so that a graze does not count.
CUT_SHARE_STEP = 0.02

MIRROR_IMAGE_CAUSE = (
    "It is a mirror image of the others, like a left lung among right ones. Leave it out, or use `mirror`."
)

Value = TypeVar("Value", bound=Hashable)
Rejections = dict[CaseSource, str]  # for each case that cannot be used, the cause and a remedy


def read_and_check_cases(
    sources: Sequence[CaseSource],
    settings: ReadSettings,
    cache: ResultCache,
    pool: WorkerPool,
    *,
    skip_bad: bool,
    mirror: bool,
    allow_unusual: bool,
    allow_repeats: bool,
) -> tuple[list[CachedCase], dict[str, str]]:
    """Return the usable cases in the order of their sources, and for the name of each other case its problem.

    Either all the usable cases have surfaces, or none has. Surfaces come with their orientations, and one of them is
    marked as typical. Unless `skip_bad` is set, any rejection raises one InputError that names them all.
    """
    cases, rejections = _read_all(sources, settings, cache, pool)
    cases = without_origin_placeholders(cases)
    for check in (_check_kinds, _check_sizes, _check_for_copies, _check_point_order):
        if cases:
            rejections |= check(cases)
            cases = [case for case in cases if case.source not in rejections]

    if cases and cases[0].has_surfaces:
        cases, surface_rejections = check_surfaces(
            cases, pool, mirror=mirror, allow_unusual=allow_unusual, allow_repeats=allow_repeats
        )
        rejections |= surface_rejections

    rejected_sources = [source for source in sources if source in rejections]
    check_usable([f"{source}: {rejections[source]}" for source in rejected_sources], len(sources), skip_bad=skip_bad)
    return cases, {source.name: rejections[source] for source in rejected_sources}


def check_usable(messages: Sequence[str], case_count: int, *, skip_bad: bool) -> None:
    """Raise one InputError with all the messages, unless the bad cases may be skipped and enough others are left.

    Each message is about one bad case, and has the form "case: cause". A cause that several cases share is said once.
    """
    cases_by_cause = defaultdict(list)
    for message in messages:
        case, _, cause = message.partition(": ")
        cases_by_cause[cause].append(case)
    details = ""
    for cause, cases in cases_by_cause.items():
        names = ", ".join(cases)
        details += f"\n  {names}: {cause}" if cause else f"\n  {names}"

    usable_count = case_count - len(messages)
    if messages and not skip_bad:
        remedy = " (`skip_bad` goes on without them)" if usable_count >= MIN_CASES else ""
        raise InputError(f"{len(messages)} of {case_count} cases cannot be used{remedy}:{details}")
    if usable_count < MIN_CASES:
        raise InputError(
            f"A model needs at least two cases, but got {usable_count} that can be used. Add more.{details}"
        )


# Step 1: reading


def _read_all(
    sources: Sequence[CaseSource], settings: ReadSettings, cache: ResultCache, pool: WorkerPool
) -> tuple[list[CachedCase], Rejections]:
    """Return the cases that could be read, and the rejections of the others."""
    results = dict(zip(sources, pool.map("Reading", partial(_case_or_problem, settings, cache), sources), strict=True))

    # If most masks end at a flat face, that face is part of the structure's definition, as where a protocol divides
    # an organ by a plane. Those cases are whole, and are read again as such.
    readable = {source: result for source, result in results.items() if isinstance(result, CachedCase)}
    flat_ended = [source for source, case in readable.items() if case.summary.ends_abruptly]
    if len(flat_ended) > len(readable) / 2:
        read_as_whole = partial(_case_or_problem, replace(settings, abrupt_end_is_cut=False), cache)
        results.update(zip(flat_ended, pool.map("Reading", read_as_whole, flat_ended), strict=True))
    if not settings.selection.names:
        results |= _one_lung_of_masks_of_both(results, cache)

    cases = []
    rejections = {}
    for source, result in results.items():
        if isinstance(result, CachedCase):
            # A worker in another process returns a copy of the source, and sources are compared by identity.
            cases.append(replace(result, source=source))
        else:
            rejections[source] = result
    return cases, rejections


def _one_lung_of_masks_of_both(
    results: dict[CaseSource, CachedCase | str], cache: ResultCache
) -> dict[CaseSource, CachedCase]:
    """Return the masks of both lungs, read again as the one lung that the other cases gave by default."""
    readable = {source: result for source, result in results.items() if isinstance(result, CachedCase)}
    names = structure_names(list(readable.values()))
    if names[0] not in LOBES_OF_LUNG:
        return {}
    lungs = {}
    for source, case in readable.items():
        if case.summary.names == (UNNAMED,) and is_as_wide_as_both_lungs(case.samples):
            settings = replace(case.settings, selection=replace(case.settings.selection, names=names))
            lung = _case_or_problem(settings, cache, source)
            if isinstance(lung, CachedCase) and lung.summary.volume < case.summary.volume:
                lungs[source] = lung
    return lungs


def structure_names(cases: Sequence[CachedCase]) -> tuple[str, ...]:
    """Return the names that most of the cases have for their structures, among those that have any."""
    known_names = [case.summary.names for case in cases if case.summary.names not in ((), (UNNAMED,))]
    return most_common(known_names) if known_names else (UNNAMED,)


def _case_or_problem(settings: ReadSettings, cache: ResultCache, source: CaseSource) -> CachedCase | str:
    """Return the case or the text of its problem. The exception itself would keep the case's images in memory."""
    try:
        return cache_case(source, settings, cache)
    except InputError as error:
        return str(error).removeprefix(f"{source}: ")


# Step 2: comparing the cases


def most_common(values: Sequence[Value]) -> Value:
    """Return the most common value. Which one wins a tie does not depend on their order."""
    counts = Counter(values)
    return max(sorted(counts, key=str), key=lambda value: counts[value])


def _check_kinds(cases: list[CachedCase]) -> Rejections:
    """Find points among surfaces, surfaces among points, and point sets of another count or dimension."""
    kinds = []
    for case in cases:
        count, dims = case.summary.points.shape
        kinds.append("a surface" if case.has_surfaces else f"{count} points in {dims}D")
    usual_kind = most_common(kinds)

    rejections = {}
    for case, kind in zip(cases, kinds, strict=True):
        placed_count = np.isfinite(case.summary.points[:, 0]).sum()
        if placed_count < MIN_PLACED_POINTS:
            rejections[case.source] = f"Only {placed_count} points are placed. Place at least {MIN_PLACED_POINTS}."
        elif kind != usual_kind:
            rejections[case.source] = f"It holds {kind}, but most cases hold {usual_kind}. Leave it out."
    return rejections


def _check_sizes(cases: list[CachedCase]) -> Rejections:
    """Find cases in another unit, or of a much larger or smaller organ."""
    sizes = [case.summary.size for case in cases]
    median_size = sorted(sizes)[len(sizes) // 2]
    rejections = {}
    for case, size in zip(cases, sizes, strict=True):
        if not max(size, median_size) < MAX_SIZE_RATIO * min(size, median_size):
            rejections[case.source] = (
                f"Its size is {size:.3g} where the others' is {median_size:.3g}. "
                "Check that all are one organ, in millimetres."
            )
    return rejections


def _check_for_copies(cases: list[CachedCase]) -> Rejections:
    """Find cases that repeat an earlier one, perhaps in another format."""
    fingerprints = np.array([case.summary.fingerprint for case in cases])
    tolerance = COPY_TOLERANCE * np.median([case.summary.size for case in cases])
    are_equal = cdist(fingerprints, fingerprints, "chebyshev") <= tolerance
    rejections = {}
    for case, first_equal in zip(cases, are_equal.argmax(axis=1), strict=True):
        if cases[first_equal] is not case:
            rejections[case.source] = f"It is the same as {cases[first_equal].name}. Give each case once."
    return rejections


def _check_point_order(cases: list[CachedCase]) -> Rejections:
    """Find point sets that are mirrored or out of order.

    After alignment to a reference, points that are out of order lie far from their partners but close to other points.
    """
    if cases[0].has_surfaces or len(cases) < MIN_CASES:
        return {}
    shapes = [case.summary.points for case in cases]
    reference = _central_shape(shapes)
    misfits = [_misfit(shape, reference) for shape in shapes]
    other_misfits = [misfit for shape, misfit in zip(shapes, misfits, strict=True) if shape is not reference]
    median_misfit = float(np.quantile(other_misfits, 0.5, method="lower"))

    rejections = {}
    for case, shape, misfit in zip(cases, shapes, misfits, strict=True):
        if _fits_better_mirrored(shape, reference, misfit):
            cause = "Its points are a mirror image of the others'. Check its side, and its order of points."
            rejections[case.source] = cause
        elif _is_out_of_order(shape, reference, misfit, median_misfit):
            cause = "Its points are not in the others' order. Reorder them, or give surfaces to be registered."
            rejections[case.source] = cause
    return rejections


def _central_shape(shapes: list[Floats]) -> Floats:
    """Return the shape that the others fit best, among a few that are spread over the range of sizes."""
    by_size = sorted(shapes, key=lambda shape: float(np.nanvar(shape, axis=0).sum()))
    candidates = by_size[:: len(by_size) // MAX_REFERENCE_CANDIDATES + 1]

    def median_misfit_to(reference: Floats) -> float:
        return float(np.median([_misfit(shape, reference) for shape in candidates]))

    return min(candidates, key=median_misfit_to)


def _misfit(shape: Floats, reference: Floats) -> float:
    """Return the root mean square distance between two (n, dims) shapes after alignment, over the reference's size."""
    placed_in_both = np.isfinite(shape + reference)[:, 0]
    if placed_in_both.sum() < MIN_PLACED_POINTS:
        return 0.0
    aligned = fit_pose(shape, reference, "similarity")(shape)
    distances = lengths(aligned - reference)
    return float(np.sqrt(np.nanmean(distances**2) / np.nanvar(reference, axis=0).sum()))


def _fits_better_mirrored(shape: Floats, reference: Floats, misfit: float) -> bool:
    if misfit <= MIN_MISFIT_OF_MIRROR_IMAGE:
        return False
    mirrored = shape.copy()
    mirrored[:, 0] *= -1
    return _misfit(mirrored, reference) < MAX_MISFIT_RATIO_AFTER_MIRRORING * misfit


def _is_out_of_order(shape: Floats, reference: Floats, misfit: float, median_misfit: float) -> bool:
    if misfit > MAX_MISFIT:
        return True
    if misfit <= median_misfit:
        return False
    is_large_misfit = misfit > LARGE_MISFIT_RATIO * median_misfit
    max_gain = MAX_REORDERING_GAIN_AT_LARGE_MISFIT if is_large_misfit else MAX_REORDERING_GAIN
    return _reordering_gain(shape, reference) > max_gain


def _reordering_gain(shape: Floats, reference: Floats) -> float:
    """Return how many times closer the shape's points would lie to the reference's in their best order."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only point sets need it

    placed_in_both = np.isfinite(shape + reference)[:, 0]
    aligned = fit_pose(shape, reference, "similarity")(shape)[placed_in_both]
    reference = reference[placed_in_both]
    if len(aligned) > MAX_POINTS_FOR_ASSIGNMENT:
        # A dense point is always close to some other point, so reordering always gains. Measure instead how much
        # further apart the points are that are neighbours in the reference.
        neighbours = kd_tree(reference).query(reference, [2])[1][:, 0]
        own_spacing = ((aligned - aligned[neighbours]) ** 2).sum()
        reference_spacing = ((reference - reference[neighbours]) ** 2).sum()
        return float(np.sqrt(own_spacing / reference_spacing))
    squared_distances = cdist(aligned, reference, "sqeuclidean")
    cost_in_given_order = np.trace(squared_distances)
    cost_in_best_order = squared_distances[linear_sum_assignment(squared_distances)].sum()
    return float(np.sqrt(cost_in_given_order / (cost_in_best_order + TINY)))


# Step 3: the typical case, and the orientations


def sorted_by_volume(cases: Sequence[CachedCase]) -> list[CachedCase]:
    """Return the cases in an order that does not depend on their names, formats or poses."""
    return sorted(cases, key=lambda case: (case.summary.volume, case.key))


def _with_orientations(cases: list[CachedCase], pool: WorkerPool) -> list[CachedCase]:
    """Return the cases with one marked as typical, and each with its orientation relative to that one.

    If most cases turn out to be mirrored or rotated, then the chosen case was the exception. The choice is then made
    once more, among that majority. But among lungs of both sides, it is made on the side that the user has named.
    """
    oriented = _relative_to(_most_typical(cases), cases, pool)
    mirrored = [case for case in oriented if case.is_mirrored]
    rotated = [case for case in oriented if is_rotated(case.orientation)]
    for group in (mirrored, rotated):
        if len(group) > len(cases) / 2:
            oriented = _relative_to(_most_typical(group), oriented, pool)
            break
    mirrored = [case for case in oriented if case.is_mirrored]
    typical = next(case for case in oriented if case.is_typical)
    if mirrored and is_of_other_side(structure_names(cases), typical):
        return _relative_to(_most_typical(mirrored), oriented, pool)
    return oriented


def _most_typical(cases: list[CachedCase]) -> CachedCase:
    """Return the case from which the atlas should start.

    The criteria, in order, are: the usual number of pieces, the least cut off, the usual number of handles, and the
    closest to the median in size and volume.
    """
    cases = sorted_by_volume(cases)
    summaries = [case.summary for case in cases]
    usual_pieces = most_common([summary.pieces for summary in summaries])
    usual_handles = np.quantile([summary.handles for summary in summaries], 0.5, axis=0, method="lower")
    log_lengths = np.log([[summary.size, np.cbrt(summary.volume)] for summary in summaries])
    # The rounding makes a tie, as between just two cases, independent of floating-point error.
    distances_from_median = np.abs(log_lengths - np.median(log_lengths, axis=0)).sum(axis=1).round(6)

    def criteria(index: int) -> tuple[bool, float, float, float]:
        summary = summaries[index]
        return (
            summary.pieces != usual_pieces,
            round(summary.border_fraction / CUT_SHARE_STEP),
            np.abs(summary.handles - usual_handles).sum(),
            distances_from_median[index],
        )

    return cases[min(range(len(cases)), key=criteria)]


def _relative_to(typical: CachedCase, cases: list[CachedCase], pool: WorkerPool) -> list[CachedCase]:
    def find_orientations() -> tuple[Affine, ...]:
        all_samples = [case.samples.subsampled(POSE_SAMPLES) for case in cases]
        template = typical.samples.subsampled(POSE_SAMPLES)
        return tuple(pool.map("Checking", partial(find_orientation, template), all_samples))

    key = cache_key(typical.key, [case.key for case in cases])
    orientations = typical.cache.get_or_compute("orientations", key, find_orientations)
    return [
        replace(case, orientation=orientation, is_typical=case is typical)
        for case, orientation in zip(cases, orientations, strict=True)
    ]


# Step 4: comparing the oriented surfaces


def check_surfaces(
    cases: list[CachedCase], pool: WorkerPool, *, mirror: bool, allow_unusual: bool, allow_repeats: bool
) -> tuple[list[CachedCase], Rejections]:
    """Return the usable cases with their orientations, and the rejections of the others."""
    all_rejections: Rejections = {}
    while cases:
        cases = _with_orientations(cases, pool)
        comparer = SurfaceComparer(sorted_by_volume(cases))
        rejections = {}
        if not allow_unusual:
            comparer.compare_with_typical(pool)
            rejections = find_outliers(comparer)
        if comparer.typical.source not in rejections:
            if not mirror:
                rejections = {case.source: MIRROR_IMAGE_CAUSE for case in cases if case.is_mirrored} | rejections
            if not allow_unusual:
                rejections |= check_lungs(comparer, structure_names(cases), rejections)
        typical_fault = rejections.get(comparer.typical.source)
        if typical_fault:  # the others were oriented to a wrong case, so only those with the same fault are judged yet
            rejections = {source: cause for source, cause in rejections.items() if cause == typical_fault}
        elif not allow_repeats:
            rejections |= _check_for_repeats([case for case in cases if case.source not in rejections])

        all_rejections |= rejections
        cases = [case for case in cases if case.source not in rejections]
        if comparer.typical.source not in rejections:
            break
    return cases, all_rejections


def _check_for_repeats(cases: list[CachedCase]) -> Rejections:
    """Find patients who are there twice. The user's own segmentation is kept in preference to a CT."""
    cases = sorted(cases, key=lambda case: (case.summary.is_from_ct, case.name))
    is_from_ct = [case.summary.is_from_ct for case in cases]
    repeats = find_repeats([case.samples for case in cases], [case.orientation for case in cases], is_from_ct)
    rejections = {}
    for later, earlier in repeats.items():
        is_own_mask = is_from_ct[later] != is_from_ct[earlier]
        evidence = "which is the mask of this CT" if is_own_mask else "whose surface coincides with it"
        rejections[cases[later].source] = (
            f"It is the same patient as {cases[earlier].name}, {evidence}. Give each patient once, or use "
            "`allow_repeats` if these are repeated scans."
        )
    return rejections
