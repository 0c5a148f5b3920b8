"""Finding a patient who is in a cohort twice, although the two files differ.

Examples are a CT and its own mask, or one mask at two resolutions. Such a patient counts twice in the model, and an
evaluation would test on a patient that it trained on. Two cases are one patient if their surfaces coincide:

- A CT and a mask are segmented by different methods, so they may differ a little. But they lie in the same place.
- Any other two cases must have the same volume, and agree much more closely than the cohort's cases usually do. They
  may lie anywhere.

Inhale and exhale of one patient differ by more than this, so they are two cases. The median gap is used, because two
segmentations of a diseased lung can differ a lot in one place. Each case is compared only with the few that are most
like it in their moments, so the time grows in proportion to the number of cases.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.closest_points import kd_tree
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.cohort import Cohort
from shapemc.parallel import threaded_map
from shapemc.registration.affine import find_similarity
from shapemc.registration.atlas import evenly_spaced_subset
from shapemc.registration.comparison import compare_surfaces, relative_gaps
from shapemc.registration.surface_samples import SurfaceSamples

# Median gaps in radii. Seven real CTs lie within 0.004 to 0.012 of their masks. Different patients are about 0.04 apart
# even after an affine map, and the two phases of a deep breath are 0.04 to 0.1 apart.
MAX_GAP_OF_CT_AND_MASK = 0.02
MAX_GAP = 0.009
MAX_SHARE_OF_USUAL_GAP = 0.3  # so that a cohort of similar shapes, such as one patient's phases, is not refused

# These were set by trial during development.
MAX_PLACE_DIFFERENCE = 0.15  # radii, of the centroids and of the standard deviations along x, y and z
MAX_MOMENT_DIFFERENCE = 0.03  # of the logarithms of the standard deviations along the principal axes
MAX_SIZE_DIFFERENCE = 0.01  # of the lengths
CANDIDATES = 2  # the number of most similar cases with which each case is compared
USUAL_GAP_CASES = 6
COHORT_SAMPLES = 1200  # of each structure


def find_repeats(
    samples: Sequence[SurfaceSamples], orientations: Sequence[Affine], is_from_ct: Sequence[bool]
) -> dict[int, int]:
    """Return, for the index of each case that repeats an earlier one, the index of that earlier one.

    Args:
        samples: each case's surfaces, in its own LPS mm.
        orientations: the rotation or reflection from a common orientation to each case.
        is_from_ct: whether ShapeMC segmented each case itself.
    """
    if len(samples) < 2:
        return {}

    def oriented(index: int) -> SurfaceSamples:
        return samples[index].rotated(orientations[index].inverse())

    @cache
    def usual_gap() -> float:
        first, *others = evenly_spaced_subset(np.argsort([case.size for case in samples]).tolist(), USUAL_GAP_CASES)
        gaps = [compare_surfaces(oriented(first), oriented(other)).median_affine_gap for other in others]
        return float(np.quantile(gaps, 0.75, method="higher"))

    def is_small(gap: float) -> bool:
        return gap < MAX_GAP and gap < MAX_SHARE_OF_USUAL_GAP * usual_gap()

    repeats: dict[int, int] = {}
    places = np.array([[*case.points.mean(axis=0), *case.points.std(axis=0)] for case in samples])
    for earlier, later in _similar_pairs(places, MAX_PLACE_DIFFERENCE * samples[0].size):
        gap = float(np.median(relative_gaps(samples[earlier], samples[later], Affine.identity())))
        if gap < MAX_GAP_OF_CT_AND_MASK and (is_from_ct[earlier] != is_from_ct[later] or is_small(gap)):
            repeats.setdefault(later, earlier)

    moments = np.array([np.log(np.linalg.eigvalsh(np.cov(case.points.T))) / 2 for case in samples])
    pairs = _similar_pairs(moments, MAX_MOMENT_DIFFERENCE)
    gaps = threaded_map(lambda pair: _rigid_gap(*map(oriented, pair)), pairs)
    for (earlier, later), rigid_gap in zip(pairs, list(gaps), strict=True):
        if is_small(rigid_gap):
            repeats.setdefault(later, earlier)
    return repeats


def _similar_pairs(features: Floats, max_difference: float) -> list[tuple[int, int]]:
    """Return the sorted pairs of indices of the (cases, d) feature vectors that are near neighbours."""
    differences, neighbours = kd_tree(features).query(features, min(CANDIDATES + 1, len(features)), p=np.inf)
    cases, ranks = np.nonzero(differences <= max_difference)
    pairs = np.sort(np.column_stack([cases, neighbours[cases, ranks]]), axis=1)
    return sorted({(earlier, later) for earlier, later in pairs.tolist() if earlier != later})


def _rigid_gap(first: SurfaceSamples, second: SurfaceSamples) -> float:
    """Return the median gap in radii after aligning two surfaces, or infinity if they differ in size."""
    pose = find_similarity(first, second)
    if abs(np.cbrt(np.linalg.det(pose.matrix)) - 1) > MAX_SIZE_DIFFERENCE:
        return np.inf
    return float(np.median(relative_gaps(first, second, pose)))


def find_repeats_in_cohort(cohort: Cohort) -> dict[int, int]:
    """Return what `find_repeats` does, for the rows of a cohort that was registered to an atlas. Others have none."""
    domain = cohort.domain
    if domain.kind != "surface" or domain.atlas is None:
        return {}
    samples = []
    for shape, observed in zip(cohort.shapes, cohort.observed, strict=True):
        meshes = domain.meshes(shape)
        rows = [structure.rows for structure in domain.structures] or [slice(None)]
        surfaces = [StructureSurface(mesh, ~observed[row]) for mesh, row in zip(meshes, rows, strict=True)]
        samples.append(SurfaceSamples.from_surfaces(surfaces, COHORT_SAMPLES))
    orientations = [Affine(fit_pose(domain.atlas, shape).matrix, np.zeros(3)) for shape in cohort.shapes]
    return find_repeats(samples, orientations, [False] * len(cohort))
