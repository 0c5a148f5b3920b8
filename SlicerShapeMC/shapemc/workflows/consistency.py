"""Mistakes in a cohort that would spoil its model without any error."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy.spatial.distance import cdist

from shapemc.arrays import Floats, lengths
from shapemc.geometry.alignment import fit_pose
from shapemc.geometry.closest import tree_of
from shapemc.workflows.cases import Case, Sketch
from shapemc.workflows.reading import PointSet

Trait = TypeVar("Trait", bound=Hashable)
Faults = dict[Case, str]
# Two of one organ differ less than this in length. Points may be in pixels of any image, but not in another unit.
_SIZE_RATIOS = {Sketch: 3.0, PointSet: 6.0}


def inconsistent(summaries: Mapping[Case, Sketch | PointSet]) -> Faults:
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


def size_of(summary: Sketch | PointSet) -> float:
    """The root mean square distance from the centre."""
    return float(np.sqrt(np.nanvar(_points(summary), axis=0).sum()))


def _points(summary: Sketch | PointSet) -> Floats:
    return summary.points if isinstance(summary, PointSet) else summary.samples.points


def _kinds(summaries: Mapping[Case, Sketch | PointSet]) -> Faults:
    kinds = {
        case: "a surface" if isinstance(summary, Sketch) else "{} points in {}D".format(*summary.points.shape)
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


def _units(summaries: Mapping[Case, Sketch | PointSet]) -> Faults:
    sizes = {case: size_of(summary) for case, summary in summaries.items()}
    usual = sorted(sizes.values())[len(sizes) // 2]
    return {
        case: f"Its size is {size:.3g} where the others' is {usual:.3g}. Check that all are one organ, in millimetres."
        for case, size in sizes.items()
        if not max(size, usual) < _SIZE_RATIOS[type(summaries[case])] * min(size, usual)
    }


def _copies(summaries: Mapping[Case, Sketch | PointSet]) -> Faults:
    """A copy has the same centre and spread, whatever format or axis order it was saved in."""
    cases, sets = list(summaries), [s for s in summaries.values() if isinstance(s, PointSet)]
    marks = np.array(
        [np.nan_to_num(s.points).ravel() for s in sets]
        or [s.signature for s in summaries.values() if isinstance(s, Sketch)]
    )
    tolerance = 2e-5 * np.median([size_of(summary) for summary in summaries.values()])
    firsts = (cdist(marks, marks, "chebyshev") <= tolerance).argmax(axis=1)
    return {
        case: f"It is the same as {cases[first].source.name}. Give each case once."
        for case, first in zip(cases, firsts, strict=True)
        if cases[first] is not case
    }


def _orders(summaries: Mapping[Case, Sketch | PointSet]) -> Faults:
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
        neighbours = tree_of(reference).query(reference, [2])[1][:, 0]
        return float(
            np.sqrt(((moved - moved[neighbours]) ** 2).sum() / ((reference - reference[neighbours]) ** 2).sum())
        )
    costs = cdist(moved, reference, "sqeuclidean")
    return float(np.sqrt(np.trace(costs) / (costs[linear_sum_assignment(costs)].sum() + 1e-30)))
