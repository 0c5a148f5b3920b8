"""The quality of each case: the rows of `cases.csv`.

`quality_table` serves shape and motion builds alike. Each case comes with its concerns. A concern is a note, such as
"poor fit", with a level: a measure divided by the threshold at which the case is worth a look. Concerns with a level of
1 or more are noted and give the case the status "check". All levels together decide the order of the rows.

`review_cohort` measures the cases of a shape build:

1. Each registered case is searched for segmentation faults, with a model of the other cases and with its CT.
   The same search calibrates `correct`.
2. Where ShapeMC segmented a CT itself, the landmarks on a fault become unobserved, so that the model does not learn
   the fault. The user's own segmentations are trusted, and their faults are only reported.
   Large dents are noted in every case. Large leaks are noted in a CT, because the model loses those landmarks.
3. The fit, the folds, the cut-off part and the unusualness of each case are measured.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.cache import cache_key
from shapemc.cases.cached_case import CachedCase
from shapemc.cases.correspondence import CohortOptions, Correspondence
from shapemc.cases.sources import distinct_names
from shapemc.cases.structures import normalized_name
from shapemc.fitting.ct_evidence import TissueMap
from shapemc.fitting.screening import ScreeningResult, SuspectedFault, find_faults_in_cohort
from shapemc.fitting.solver import TARGET_SAMPLES
from shapemc.geometry.affine import MIRROR, Affine
from shapemc.geometry.mesh import Mesh
from shapemc.models.cohort import Cohort
from shapemc.models.domain import CUBIC_MM_PER_LITRE, Domain
from shapemc.models.outliers import unusualness
from shapemc.parallel import worker_pool
from shapemc.registration.affine import is_mirrored, is_rotated
from shapemc.registration.bspline import PropagatedLandmarks
from shapemc.registration.surface_samples import SurfaceSamples

# The thresholds from which a case is noted. They were set by trial during development.
# docs/reference/build-folder.md lists them.
MAX_UNUSUALNESS = 1.8  # the distance from the mean shape, over the cohort's median distance
MAX_UNOBSERVED_SHARE = 0.005  # of the landmarks; fewer only graze the border of the scan
MAX_MISSING_TISSUE_SHARE = 0.01  # of the volume
MAX_EXTRA_TISSUE_SHARE = MAX_MISSING_TISSUE_SHARE
MAX_DROPPED_SHARE = 0.01  # of the volume
MAX_DISTANCE_OVER_SIZE = 0.025  # the 95th percentile of the surface distance, over the root mean square radius
MAX_DISTANCE_OVER_SPACING = 0.25  # the same, over the landmarks' spacing; a poor fit exceeds both
FOLD_LEVEL = 3.0  # any fold is as serious as a measure at three times its threshold

# Confusing RAS with LPS is a half turn about the z axis. Its matrix has 1 at [2, 2], and a trace of -1.
MIN_RAS_Z_COSINE = 0.8
MAX_RAS_TRACE = -0.6

# The cause of skipping a case may quote a file's name, so an anonymous build gives this text in its place.
ANONYMOUS_CAUSE = "Run without `skip_bad` to see why."

POOR_FIT = "poor fit"

Concerns = Mapping[str, float]  # the level of each note; NaN if it was not measured


@dataclass(frozen=True)
class QualityRow:
    """The columns that every quality table has. A subclass adds its measures, each with a default.

    Attributes:
        case: the case's name.
        status: "ok"; "check" if it has a concern; or "skipped" if it could not be used.
        notes: the concerns, or the cause of skipping it.
    """

    case: str
    status: str = "ok"
    notes: str = ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.case!r}, status={self.status!r}, notes={self.notes!r})"

    def columns(self) -> dict[str, Any]:
        """Return the row's values by the names of their columns in `cases.csv`."""
        return asdict(self)


Row = TypeVar("Row", bound=QualityRow)


def quality_table(
    row_type: type[Row], measured: Iterable[tuple[Row, Concerns]], skipped: Mapping[str, str], *, anonymize: bool
) -> list[Row]:
    """Return the rows of `cases.csv`: first the skipped cases, and then the others from the worst to the best.

    Args:
        row_type: the class of the rows.
        measured: each usable case's row, still without a status or notes, and its concerns.
        skipped: for the name of each other case, the cause.
        anonymize: leave out those causes.
    """
    rows = []
    severity_of_case = {}
    for row, concerns in measured:
        notes = [note for note, level in concerns.items() if level >= 1]
        notes.sort(key=lambda note: -concerns[note])
        rows.append(replace(row, status="check" if notes else "ok", notes="; ".join(notes)))
        # The logarithm keeps one extreme level from outweighing several serious ones.
        severity_of_case[row.case] = np.nansum([np.log1p(level**2) for level in concerns.values()])
    rows.sort(key=lambda row: (row.status == "ok", -severity_of_case[row.case], row.case))

    skipped_rows = [
        row_type(name, status="skipped", notes=ANONYMOUS_CAUSE if anonymize else cause)
        for name, cause in skipped.items()
    ]
    return skipped_rows + rows


def skipped_case_notes(quality: Iterable[QualityRow]) -> list[str]:
    """Return a sentence for each skipped case, for results that have no quality table."""
    return [f"Skipped {row.case}: {row.notes}" for row in quality if row.status == "skipped"]


@dataclass(frozen=True, repr=False)
class Quality(QualityRow):
    """The quality of one case of a shape build: its row of `cases.csv`. What was not measured is None.

    Attributes:
        case: the case's name.
        status: "ok"; "check" if it has a concern; or "skipped" if it could not be used.
        notes: the concerns, or the cause of skipping it.
        model_to_case_mean_mm: the mean distance from the landmarks to the case's surface.
        model_to_case_95_mm: the 95th percentile of that distance.
        case_to_model_mean_mm: the mean distance from the case's surface to the mesh of the landmarks.
        case_to_model_95_mm: the 95th percentile of that distance.
        least_jacobian: the strongest local compression, relative to the case's median. 0 or less is a fold.
        folded_points: the number of landmarks on triangles that cut their own structure.
        volume_l: the litres inside the mesh of the landmarks, including any part beyond the scan.
        cut_off: whether the scan cuts the structure off.
        unobserved_percent: the share of the landmarks that the scan does not show.
        missing_tissue_ml: the volume of suspected dents, such as a tumour that the segmentation lost.
        unusualness: the distance from the mean shape, without pose and size, over the cohort's median distance.
        structure_volumes_l: if there are several structures, the litres of each by its name. Each has a column of its
            own, such as `volume_right_upper_lobe_l`.

    Example:
        >>> worst = shapemc.build("scans", "out", points=300).quality[0]
        >>> worst.model_to_case_mean_mm < 2
        True
    """

    model_to_case_mean_mm: float | None = None
    model_to_case_95_mm: float | None = None
    case_to_model_mean_mm: float | None = None
    case_to_model_95_mm: float | None = None
    least_jacobian: float | None = None
    folded_points: int | None = None
    volume_l: float | None = None
    cut_off: bool | None = None
    unobserved_percent: float | None = None
    missing_tissue_ml: float | None = None
    unusualness: float | None = None
    structure_volumes_l: Mapping[str, float | None] = field(default_factory=dict, hash=False)

    def columns(self) -> dict[str, Any]:
        """Return the row's values by the names of their columns in `cases.csv`."""
        columns = asdict(self)
        volumes = columns.pop("structure_volumes_l")
        names = distinct_names([normalized_name(name).replace(" ", "_") for name in volumes])
        return columns | {f"volume_{name}_l": litres for name, litres in zip(names, volumes.values(), strict=True)}


def review_cohort(correspondence: Correspondence, options: CohortOptions) -> tuple[Cohort, list[Quality]]:
    """Return the cohort with the faults of its automatic segmentations unobserved, and its quality table."""
    cohort = correspondence.cohort
    is_on_fault, missing_volumes, healthy_statistics, faults = search_for_faults(correspondence, options)
    is_from_ct = np.array([case.summary.is_from_ct for case in correspondence.cases])
    observed = cohort.observed & ~(is_on_fault & is_from_ct[:, None])
    screened_cohort = replace(cohort, observed=observed, healthy_statistics=healthy_statistics.tolist())
    unusualness_of_case = unusualness(cohort)
    measured = [
        _measure_case(correspondence, index, unusualness_of_case[index], missing_volumes[index], faults[index])
        for index in range(len(cohort))
    ]
    rows = quality_table(Quality, measured, correspondence.skipped, anonymize=options.anonymize)

    # A skipped case has the same columns as the others, but they are empty.
    no_volumes = dict.fromkeys(rows[-1].structure_volumes_l)
    rows = [replace(row, structure_volumes_l=row.structure_volumes_l or no_volumes) for row in rows]
    return screened_cohort, rows


def search_for_faults(correspondence: Correspondence, options: CohortOptions) -> ScreeningResult:
    """Return the faults of each case. The volumes of the dents are NaN if the surfaces are open."""
    cohort = correspondence.cohort
    if not correspondence.landmarks or not Mesh(cohort.shapes[0], np.asarray(cohort.domain.faces)).is_closed:
        no_volumes = np.full(len(cohort), np.nan)
        return ScreeningResult(np.zeros_like(cohort.observed), no_volumes, np.empty((0, 0)), [()] * len(cohort))

    is_from_ct = np.array([case.summary.is_from_ct for case in correspondence.cases])
    cache = correspondence.cases[0].cache
    key = cache_key(cohort.shapes, cohort.observed, [case.key for case in correspondence.cases])
    cache.keep_only("faults", [key])
    with worker_pool(options.jobs, None, options.progress) as pool:
        load_case = partial(_samples_and_tissues, correspondence)
        search = partial(find_faults_in_cohort, cohort, is_from_ct, load_case, pool)
        result = ScreeningResult(*cache.get_or_compute("faults", key, search, SuspectedFault))
    if options.anonymize:  # A map of tissues shows the bones and the outline of the body.
        cache.keep_only("tissues", [])
    return result


def _samples_and_tissues(correspondence: Correspondence, index: int) -> tuple[SurfaceSamples, TissueMap | None]:
    """Return the samples of a case's surfaces, and the tissues of its CT if it is one. They are mirrored if it was."""
    case = correspondence.cases[index]
    to_cohort = MIRROR if case.is_mirrored else Affine.identity()
    samples = SurfaceSamples.from_surfaces(case.surfaces(), TARGET_SAMPLES).rotated(to_cohort)
    if not case.summary.is_from_ct:
        return samples, None
    return samples, case.tissues().transformed(to_cohort)


def _measure_case(
    correspondence: Correspondence,
    index: int,
    case_unusualness: float,
    missing_volume: float,
    faults: Sequence[SuspectedFault],
) -> tuple[Quality, Concerns]:
    """Return the row and the concerns of one case. `missing_volume` is in mm³."""
    cohort = correspondence.cohort
    case = correspondence.cases[index]
    litres = cohort.domain.litres(cohort.shapes[index])
    unobserved_share = 1 - cohort.observed[index].mean()
    row = Quality(
        case.name,
        volume_l=_rounded(litres),
        cut_off=bool(unobserved_share >= MAX_UNOBSERVED_SHARE),
        unobserved_percent=_rounded(100 * unobserved_share),
        missing_tissue_ml=_rounded(missing_volume / 1e3),
        unusualness=_rounded(case_unusualness),
        structure_volumes_l=_structure_volumes(cohort.domain, cohort.shapes[index]),
    )
    concerns = {
        "unusual shape": case_unusualness / MAX_UNUSUALNESS,
        _unobserved_note(case): unobserved_share / MAX_UNOBSERVED_SHARE,
        "may be missing tissue": missing_volume / (MAX_MISSING_TISSUE_SHARE * litres * 1e6),
    }
    if case.summary.is_from_ct:
        extra_volume = sum(fault.volume for fault in faults if fault.is_leak)
        concerns["may include extra tissue"] = extra_volume / (MAX_EXTRA_TISSUE_SHARE * litres * 1e6)
    if not case.has_surfaces:
        return row, concerns

    landmarks = correspondence.landmarks[index]
    row = replace(
        row,
        model_to_case_mean_mm=_rounded(landmarks.to_case[0]),
        model_to_case_95_mm=_rounded(landmarks.to_case[1]),
        case_to_model_mean_mm=_rounded(landmarks.from_case[0]),
        case_to_model_95_mm=_rounded(landmarks.from_case[1]),
        least_jacobian=_rounded(landmarks.least_jacobian),
        folded_points=landmarks.self_intersecting_points,
    )
    return row, concerns | _registration_concerns(case, landmarks, cohort.domain)


def _structure_volumes(domain: Domain, shape: Floats) -> dict[str, float | None]:
    """Return the litres of each structure by its name. A single structure needs no column besides `volume_l`."""
    if len(domain.structures) < 2:
        return {}
    meshes = zip(domain.structures, domain.meshes(shape), strict=True)
    return {structure.name: _rounded(abs(mesh.volume) / CUBIC_MM_PER_LITRE) for structure, mesh in meshes}


def _unobserved_note(case: CachedCase) -> str:
    if not case.has_surfaces:
        return "points not observed"
    return "cut off where its segmentation stops abruptly" if case.summary.ends_abruptly else "cut off by the scan"


def _registration_concerns(case: CachedCase, landmarks: PropagatedLandmarks, domain: Domain) -> dict[str, float]:
    spacing = Mesh(landmarks.points, np.asarray(domain.faces)).spacing
    max_distance = max(MAX_DISTANCE_OVER_SIZE * case.samples.size, MAX_DISTANCE_OVER_SPACING * spacing)
    distance_95 = max(landmarks.to_case[1], landmarks.from_case[1])
    has_folds = landmarks.self_intersecting_points > 0 or landmarks.least_jacobian <= 0
    return {
        POOR_FIT: distance_95 / max_distance,
        "folds": FOLD_LEVEL if has_folds else 0.0,
        "detached pieces left out": case.summary.dropped_share / MAX_DROPPED_SHARE,
        _orientation_note(case.orientation): 1.0 if is_rotated(case.orientation) else 0.0,
    }


def _orientation_note(orientation: Affine) -> str:
    if is_mirrored(orientation):
        return "mirrored"
    if orientation.matrix[2, 2] > MIN_RAS_Z_COSINE and np.trace(orientation.matrix) < MAX_RAS_TRACE:
        return "turned back to front, as if saved in RAS"
    return "turned to match the others"


def _rounded(value: float) -> float | None:
    """Return the value with four significant digits, or None for NaN."""
    return None if np.isnan(value) else float(f"{value:.4g}")
