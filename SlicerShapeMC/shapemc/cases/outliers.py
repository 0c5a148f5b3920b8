"""Finding the cases whose size or shape the other cases do not explain, before any registration.

A case is explained if another case, once rotated, scaled and stretched, comes close to it:

1. Every case is compared with the cohort's typical case. If their difference is ordinary for any organ, it passes.
2. Each remaining case is compared with a few reference cases, and the references are compared with each other.
3. The case is an outlier if it differs from most references by more than the ordinary limit, and also by several times
   as much as they differ from each other. The fewer the references, the larger that factor.

A case is also an outlier if it is far thinner or thicker than the median case, as a ring is among solid organs.

The limits were set on the real cases that `benchmarks/cohort_checks.py` lists, so that none of them is refused.
"""

from collections.abc import Sequence
from itertools import combinations, compress

import numpy as np

from shapemc.cases.cached_case import CachedCase
from shapemc.cases.sources import CaseSource
from shapemc.parallel import WorkerPool
from shapemc.registration.atlas import evenly_spaced_subset
from shapemc.registration.comparison import SurfaceDifference, compare_surfaces

MAX_REFERENCES = 5

# Gaps in radii that are ordinary for any organ. Real lungs of different patients are 0.09 and 0.06 apart on average,
# and up to 0.2 and 0.1 with a raised diaphragm or a large tumour.
ORDINARY_SIMILARITY_GAP = 0.22
ORDINARY_AFFINE_GAP = 0.11

# An outlier's gap exceeds the references' own by BASE + SMALL_COHORT / (references - 1) times.
BASE_GAP_RATIO = 1.4
SMALL_COHORT_GAP_RATIO = 2.4

MAX_SIZE_RATIO = 2.4  # of lengths, which is 14 times the volume; real lobes differ by up to 2.3
MAX_COMPACTNESS_RATIO = 2.2  # of the volume over the cubed radius; real middle lobes differ by up to 2.0

# Voxels of exactly 1 mm among others suggest a lost spacing, so such a case must resemble the others more closely.
MAX_SIZE_RATIO_OF_UNIT_VOXELS = 1.55
MAX_STRETCH_OF_UNIT_VOXELS = 1.7

UNLIKE_SHAPE = (
    "Its shape is unlike that of the other cases. It may be another organ, more or less than the whole structure, or "
    "distorted by a wrong spacing."
)
REMEDY = "Correct it or leave it out. If it is right as it is, use `allow_unusual`."


class SurfaceComparer:
    """Compares the oriented cases of a cohort with each other, and computes each difference only once.

    Args:
        cases: in the order of their volumes. One of them is marked as typical.
    """

    def __init__(self, cases: Sequence[CachedCase]) -> None:
        self.cases = cases
        self.typical = next(case for case in cases if case.is_typical)
        self._differences: dict[tuple[CachedCase, CachedCase], SurfaceDifference] = {}

    def references(self, *excluded: CachedCase) -> list[CachedCase]:
        """Return a few of the other cases, which span the range of volumes."""
        return evenly_spaced_subset([case for case in self.cases if case not in excluded], MAX_REFERENCES)

    def difference(self, first: CachedCase, second: CachedCase) -> SurfaceDifference:
        """Return the difference from the first case to the second."""
        if (first, second) not in self._differences:
            self._differences[first, second] = _smaller_difference((first, second))
        return self._differences[first, second]

    def compare_with_typical(self, pool: WorkerPool) -> None:
        """Compute in parallel the differences that every cohort needs, so that `difference` has them ready."""
        pairs = [(self.typical, case) for case in self.cases if not case.is_typical]
        if len(self.cases) > 2:
            pairs += [(reference, self.typical) for reference in self.references(self.typical)]
        self._differences.update(zip(pairs, pool.map("Checking", _smaller_difference, pairs), strict=True))


def _smaller_difference(pair: tuple[CachedCase, CachedCase]) -> SurfaceDifference:
    """Return the difference of two cases as they are oriented, or as they are stored if that is smaller.

    The orientations are meaningless if the typical case is itself another organ.
    """
    first, second = pair
    candidates = [compare_surfaces(first.oriented_samples, second.oriented_samples)]
    if not np.array_equal(first.orientation.matrix, second.orientation.matrix):
        candidates.append(compare_surfaces(first.samples, second.samples))
    return min(candidates, key=lambda candidate: candidate.similarity_gap)


def find_outliers(comparer: SurfaceComparer) -> dict[CaseSource, str]:
    """Return the cause for each case that the others do not explain."""
    unit_voxels_are_rare = 2 * sum(case.summary.has_unit_voxels for case in comparer.cases) <= len(comparer.cases)
    rejections = {case.source: f"{UNLIKE_SHAPE} {REMEDY}" for case in _too_thin_or_thick(comparer.cases)}
    for case in comparer.cases:
        may_lack_spacing = unit_voxels_are_rare and case.summary.has_unit_voxels
        if case.is_typical:
            if len(comparer.cases) <= 2:  # of two cases that differ, only one is reported
                continue
        elif not cause_of_difference([comparer.difference(comparer.typical, case)], may_lack_spacing):
            continue

        references = comparer.references(case)
        differences = [comparer.difference(reference, case) for reference in references]
        if cause_of_difference(differences, may_lack_spacing):
            cause = cause_of_difference(differences, may_lack_spacing, *_gap_limits(comparer, references))
            if cause:
                rejections[case.source] = f"{cause} {REMEDY}"
    return rejections


def _too_thin_or_thick(cases: Sequence[CachedCase]) -> list[CachedCase]:
    compactness = np.log([case.summary.volume / case.summary.size**3 for case in cases])
    is_outlier = np.abs(compactness - np.median(compactness)) > np.log(MAX_COMPACTNESS_RATIO)
    return list(compress(cases, is_outlier))


def _gap_limits(comparer: SurfaceComparer, references: list[CachedCase]) -> tuple[float, float]:
    """Return the largest similarity gap and affine gap that the variation among the references explains."""
    if len(references) < 2:
        return np.inf, np.inf
    differences = [comparer.difference(first, second) for first, second in combinations(references, 2)]
    ratio = BASE_GAP_RATIO + SMALL_COHORT_GAP_RATIO / (len(references) - 1)
    similarity_gap = float(np.median([difference.similarity_gap for difference in differences]))
    affine_gap = float(np.median([difference.affine_gap for difference in differences]))
    return max(ORDINARY_SIMILARITY_GAP, ratio * similarity_gap), max(ORDINARY_AFFINE_GAP, ratio * affine_gap)


def cause_of_difference(
    differences: Sequence[SurfaceDifference],
    may_lack_spacing: bool,
    max_similarity_gap: float = ORDINARY_SIMILARITY_GAP,
    max_affine_gap: float = ORDINARY_AFFINE_GAP,
) -> str | None:
    """Return a sentence on how a case differs from more than half of the references, or None if it does not.

    Args:
        differences: from each reference to the case.
        may_lack_spacing: whether the case's voxels of 1 mm are suspicious.
        max_similarity_gap: in radii.
        max_affine_gap: in radii.
    """

    def for_most(values: list[float]) -> float:
        return float(np.quantile(values, 0.5, method="lower"))

    times_larger = for_most([difference.size_ratio for difference in differences])
    times_smaller = for_most([1 / difference.size_ratio for difference in differences])
    stretch = for_most([difference.stretch for difference in differences])
    similarity_gap = for_most([difference.similarity_gap for difference in differences])
    affine_gap = for_most([difference.affine_gap for difference in differences])

    size_ratio = max(times_larger, times_smaller)
    size = f"{size_ratio:.1f} times {'larger' if times_larger > times_smaller else 'smaller'} in length"
    lost_spacing = "Its voxels are exactly 1 mm, so its file may have lost its spacing."
    if may_lack_spacing and size_ratio > MAX_SIZE_RATIO_OF_UNIT_VOXELS:
        return f"It is {size} than expected. {lost_spacing}"
    if may_lack_spacing and stretch > MAX_STRETCH_OF_UNIT_VOXELS:
        return f"It is stretched {stretch:.1f} times more along one axis than along another. {lost_spacing}"
    if size_ratio > MAX_SIZE_RATIO:
        return f"It is {size} than expected. Check that it is the same organ, and that its spacing is in millimetres."
    if similarity_gap > max_similarity_gap or affine_gap > max_affine_gap:
        return UNLIKE_SHAPE
    return None
