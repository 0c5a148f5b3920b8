"""The view of each case of a shape build for its report: the marked regions, and slices through the worst of them.

A case gets slices if it came with a CT. A case without one gets them, as outlines alone, only if it is fitted poorly.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats
from shapemc.cases.cache import cache_key
from shapemc.cases.cached_case import CachedCase
from shapemc.cases.correspondence import CohortOptions, Correspondence
from shapemc.cases.quality import POOR_FIT, QualityRow, search_for_faults
from shapemc.geometry.affine import MIRROR
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.surfaces import StructureSurface
from shapemc.parallel import worker_pool
from shapemc.report.case_notes import MISSING_TISSUE
from shapemc.report.case_view import CaseView, Slices, draw_case_slices, marked_regions

MAX_COMPARED_POINTS = 5000  # of a dense surface, in the search for its worst fitted place


def make_case_views(
    correspondence: Correspondence, quality: Sequence[QualityRow], options: CohortOptions
) -> list[CaseView]:
    """Return a view of each case of the cohort. Call this after `review_cohort`, whose search for faults it reuses."""
    cohort = correspondence.cohort
    screening = search_for_faults(correspondence, options)
    notes_of_case = {row.case: row.notes for row in quality}

    def make_view(index: int) -> CaseView:
        case = correspondence.cases[index]
        view = CaseView(
            name=case.name,
            shape=cohort.shapes[index],
            unseen=~cohort.observed[index],
            suspect=screening.faulty_points[index] & cohort.observed[index],
            faults=screening.faults[index],
            learns_from_suspect=not case.summary.is_from_ct,
            is_mirrored=case.is_mirrored,
        )
        notes = notes_of_case[case.name]
        if not case.has_ct_preview and POOR_FIT not in notes:
            return view
        landmarks = Mesh(MIRROR(view.shape) if case.is_mirrored else view.shape, np.asarray(cohort.domain.faces))

        def draw() -> Slices:
            return _draw_slices(case, landmarks, view, notes)

        key = cache_key(case.key, landmarks.points, view.unseen, view.suspect, view.faults, notes)
        return replace(view, slices=case.cache.get_or_compute("slices", key, draw, Slices))

    with worker_pool(options.jobs, None, options.progress) as pool:
        return pool.map("Drawing the cases", make_view, range(len(cohort)))


def _draw_slices(case: CachedCase, landmarks: Mesh, view: CaseView, notes: str) -> Slices:
    """Return slices through the place that the case's notes are about, or else through any fault, or its middle."""
    surfaces = case.surfaces()
    fits_poorly = POOR_FIT in notes
    is_cut_off = "cut off" in notes
    if view.faults and (MISSING_TISSUE in notes or not (fits_poorly or is_cut_off)):
        fault = min(view.faults, key=lambda fault: (fault.is_leak, -fault.volume))  # Only a dent flags a case.
        position = MIRROR(fault.centre) if case.is_mirrored else fault.centre
    elif fits_poorly:
        position = _worst_fitted_point(surfaces, landmarks)
    elif is_cut_off:
        # The unseen region lies outside the scan, so the slices go through the nearest point that was seen.
        region_centre = landmarks.points[marked_regions(view.unseen, landmarks.faces)[0]].mean(axis=0)
        seen_points = landmarks.points[~view.unseen]
        position = seen_points[np.linalg.norm(seen_points - region_centre, axis=1).argmin()]
    else:
        position = surfaces[0].mesh.points.mean(axis=0)
    return draw_case_slices(case.ct_preview(), [surface.mesh for surface in surfaces], landmarks, view, position)


def _worst_fitted_point(surfaces: Sequence[StructureSurface], landmarks: Mesh) -> Floats:
    """Return the (3,) point of the case's surfaces that lies farthest from every landmark."""
    points = np.concatenate([surface.mesh.points[~surface.on_border] for surface in surfaces])
    points = points[:: len(points) // MAX_COMPARED_POINTS + 1]
    distances, _ = KDTree(landmarks.points).query(points)
    return points[np.argmax(distances)]
