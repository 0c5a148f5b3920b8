"""Detection of the faults in a segmentation, by comparing it with a fitted shape model and, if there is one, its CT.

These terms are used in all modules of `correct`:

- A *dent* is a place where the segmentation lacks tissue, and a *leak* is one where it holds too much.
- A *candidate* is a place where the case and a fitted surface separate. Healthy cases have candidates too.
- A *finding* is a place that failed the test of step 1 or step 2. Its outline is not yet known.
- A *region* is a finding with its outline from step 3.
- A *change* is the set of voxels that the repair of one region adds or removes (see `fault_repair`).
- A *fault* is a finding, region or change that is applied without asking. Any other is a *suggestion*.

Each structure is searched on its own, in three steps (`search_structure`).

1. **The shape test** (`_test_shape`). The model is fitted twice. The *robust fit* is strongly regularized, so it passes
   over faults. Each place where it separates from the case is a candidate (see `candidate_regions`). The *flexible fit*
   follows whatever the model can express, which includes most healthy anatomy. A candidate's statistic is

       statistic = misfit × thickness / variability

   - misfit: the root mean square of the flexible fit's residuals in the candidate and of `ZERO_RESIDUAL_COUNT` zeros.
     It is divided by the median residual of the whole structure, or by `MIN_MEDIAN_RESIDUAL` if that is larger.
     A residual combines the distance between two matched points with the difference of their normals (see `solver`).
   - thickness: of the space between the case and the robust fit, in landmark spacings. A leak, a dent and a cavity
     each have their own formula (see `CandidateRegion`).
   - variability: how much the surface's direction varies between the training cases, relative to the whole structure.
     The median over the candidate's points is used (see `normal_variability`).

   So a fault is a thick region that the model cannot follow, at a place where healthy people are alike. The
   statistic of a leak is multiplied by `LEAK_WEIGHT`, because healthy organs have deep grooves but few bulges.

2. **The chest wall test** (`_test_chest_wall`), for a whole lung with a CT. A healthy lung reaches the ribs. The
   statistic of a patch that does not reach them is the volume of its gap beyond a healthy gap, in mL (see
   `ct_evidence`). This finds a smooth loss along the wall, which looks like a smaller lung to the shape test.

   In both tests, score = sensitivity × statistic / threshold, where the threshold is a value that healthy structures
   rarely exceed (see `fault_calibration`). A place is a fault if its score is at least 1 and the structure's
   calibration is reliable (`Verdict.judge`). Otherwise it is a suggestion if its score is at least `SUGGESTION_SCORE`.
   Reliability is required in both tests, because the model draws the outline after either.

3. **The outline** (`_outline`). The findings are excluded, and the model is fitted closely to the rest of the case. A
   thin-plate refinement gives the *corrected surface*, which follows the case elsewhere and bridges the findings. With
   a CT, a fringe is excluded too, and the excluded part is drawn to the ribs. The candidates between this surface and
   the case that overlap a finding replace it and keep its verdict. This is repeated, because a large fault shows its
   whole extent only gradually. The faults are outlined first, and then the suggestions.

   A finding that no candidate overlaps in some round is dropped. It gives no region, and adds no suspicion.

   The corrected surface is drawn all the way to the first bone or fat, and does not keep the healthy gap of step 2.
   The CT cannot tell dense lung from muscle, so a filled dent can include the pleura and the muscle inside the ribs.

This module changes nothing: `fault_repair` decides which of their voxels do.

Constants that are lengths are in *landmark spacings* unless they are marked as mm. That is about 7 mm for a lung (see
`solver`). They were set by trial, on the development cases of benchmarks/correction.py and benchmarks/tumours.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, dot_products
from shapemc.fitting.candidate_regions import REGION_MARGIN, BallUnion, CandidateFinder, CandidateRegion
from shapemc.fitting.ct_evidence import LungEvidence
from shapemc.fitting.fault_calibration import WALL_GAP_REFERENCE, Calibration, shape_calibrations
from shapemc.fitting.initial_alignment import initial_alignment
from shapemc.fitting.solver import (
    TARGET_SAMPLES,
    ExcludedPoints,
    FitProblem,
    FitState,
    FitStep,
    Observations,
    point_uncertainty,
)
from shapemc.fitting.thin_plate import solve_thin_plate, thin_plate_refinement
from shapemc.fitting.working_model import fault_detection_model
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.model import Model
from shapemc.models.outliers import normal_variability
from shapemc.progress import Progress, no_progress
from shapemc.registration.surface_samples import SurfaceSamples

FAULT_SCORE = 1.0
SUGGESTION_SCORE = 0.7  # by the reference, about one healthy lung in ten has a region with this score

# Step 1: the shape test.
ROBUST_STEPS = (
    FitStep(noise=1.5, outlier_distance=0.8, matches=500),
    FitStep(noise=1.0, outlier_distance=0.7, matches=500),
)
FLEXIBLE_STEPS = (
    (FitStep(noise=1.5, outlier_distance=3, matches=500),)
    + (FitStep(noise=0.7, outlier_distance=3, matches=500),) * 2
    + (FitStep(noise=0.4, outlier_distance=3, matches=1000),) * 4
)
FLEXIBLE_MATCHES = 6000  # in each direction, to measure the residuals of the flexible fit
ZERO_RESIDUAL_COUNT = 10  # this many residuals of zero are added to a candidate's, so that a tiny one scores low
MIN_MEDIAN_RESIDUAL = 0.1  # real organs have a larger one; without this floor, any bump on a smooth shape scores high
LEAK_WEIGHT = 1.3  # about the ratio of the largest statistics of dents and of leaks in healthy lungs

# Step 2: the chest wall test.
HEALTHY_WALL_GAP_MM = 6.0  # the pleura, the inner muscles and partial volume; only the rest of a gap counts
CARTILAGE_GAP_MM = 5.0  # is added where the lung faces forward, because the ribs there are cartilage and not bone

# Step 3: the outline.
GROWING_ROUNDS = 4  # these exclude `REGION_MARGIN` around each finding, which lets it grow
TIGHT_ROUNDS = 2  # these exclude only `TIGHT_MARGIN`, so that the healthy rim guides the corrected surface
TIGHT_MARGIN = 0.1
CLOSE_STEPS = (FitStep(noise=0.12, outlier_distance=0.7, matches=1000),) * 2
REFINEMENT_OUTLIER_DISTANCE = 0.7
FRINGE_WIDTH = 2.5  # with a CT, this much more of the surface is excluded around a finding
WALL_NOISE = 0.5  # the standard deviation of one distance to the chest wall

JOINT_FIT_STRIDE = 5  # the coefficients of a model of several structures are fitted to every fifth point
SUSPICION_RANGE = 4  # the distance from a region's volume at which its suspicion has faded to 0
MAX_UNCHANGED_SUSPICION = 0.99  # a suspicion of 1 or more always means that the surface is replaced


class Verdict(NamedTuple):
    """The result of one test at one place. Verdicts compare by `is_fault` first, and then by `score`.

    Attributes:
        is_fault: whether the place is to be changed without asking.
        score: sensitivity × statistic / threshold.
        confidence: the approximate probability that a healthy structure has no place with so large a statistic.
        test: "shape" or "chest wall".
    """

    is_fault: bool
    score: float
    confidence: float
    test: str

    @classmethod
    def judge(cls, test: str, statistic: float, calibration: Calibration, sensitivity: float) -> "Verdict":
        score = sensitivity * statistic / calibration.threshold
        return cls(score >= FAULT_SCORE and calibration.is_reliable, score, calibration.confidence(statistic), test)


class Region(NamedTuple):
    """A part of space where the case differs from a surface that was fitted to it, and the verdict on it."""

    extent: CandidateRegion
    verdict: Verdict
    corrected_surface: Mesh  # closed, but it is used only inside the extent


class _Finding(NamedTuple):
    """A part of the case's surface that failed a test, before its outline is known."""

    is_leak: bool
    excluded: ExcludedPoints
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class Detection:
    """The result of the search in one structure.

    Attributes:
        regions: the faults and the suggestions.
        harmless: the candidates of the shape test that scored too low for either. They only add to the suspicion map.
        largest_statistic: of the shape test, or 0 without candidates. A build calibrates the test with these.
        fitted_points: (points, 3) the model's last fit, which ignores the faults.
        coefficients: (k,) of that fit.
        deviations: (points,) the standard deviation of that fit in mm, if there are regions.
        spacing: the landmark spacing in mm.
    """

    regions: list[Region]
    harmless: list[Region]
    largest_statistic: float
    fitted_points: Floats
    coefficients: Floats
    deviations: Floats
    spacing: float

    @property
    def faults(self) -> list[Region]:
        return [region for region in self.regions if region.verdict.is_fault]

    @property
    def margin(self) -> float:
        """`REGION_MARGIN` in mm."""
        return REGION_MARGIN * self.spacing

    def with_faults(self, faults: Sequence[Region]) -> "Detection":
        """Return the detection in which exactly those of its regions are faults that are listed."""
        regions = []
        for region in self.regions:
            is_fault = any(region.extent is fault.extent for fault in faults)
            regions.append(region._replace(verdict=region.verdict._replace(is_fault=is_fault)))
        return replace(self, regions=regions)

    def contains(self, points: Floats) -> Bools:
        """Return which of the (n, 3) points lie in the volume of a fault or within the margin around it."""
        in_fault = np.zeros(len(points), bool)
        for fault in self.faults:
            in_fault |= fault.extent.volume.contains(points, self.margin)
        return in_fault

    def suspicion(self, points: Floats) -> Floats:
        """Return for (n, 3) points the highest score of any region that they lie in, fading with distance.

        The scores are limited so that the result reaches `FAULT_SCORE` exactly where `contains` is true.
        """
        suspicion = np.zeros(len(points))
        for extent, verdict, _ in self.regions + self.harmless:
            score = max(verdict.score, FAULT_SCORE) if verdict.is_fault else min(verdict.score, MAX_UNCHANGED_SUSPICION)
            distances = extent.volume.signed_distances(points, SUSPICION_RANGE * self.spacing) / self.spacing
            at_margin = min(score, FAULT_SCORE)
            profile_distances = [0, REGION_MARGIN, 2 * REGION_MARGIN, SUSPICION_RANGE]
            profile_values = [score, at_margin, at_margin / 3, 0]
            suspicion = np.maximum(suspicion, np.interp(distances, profile_distances, profile_values))
        return suspicion

    def uncertainty(self, points: Floats) -> Floats:
        """Return the fit's standard deviation in mm at (n, 3) repaired points, and 0 outside the faults."""
        uncertainty = np.zeros(len(points))
        in_fault = self.contains(points)
        if in_fault.any():
            _, nearest = kd_tree(self.fitted_points).query(points[in_fault])
            uncertainty[in_fault] = self.deviations[nearest]
        return uncertainty


def detect_faults(
    model: Model,
    surfaces: Sequence[StructureSurface],
    progress: Progress = no_progress,
    *,
    evidence: Sequence[LungEvidence | None] | None = None,
    sensitivity: float = 1.0,
) -> tuple[list[Detection], Floats]:
    """Search a case in any pose, given as one surface for each of the model's structures, and optionally its CT.

    Structures are searched separately. Modes that had to fit several at once would follow none of them closely, and
    healthy anatomy would be taken for faults.

    Returns:
        The result for each structure, and the model's (k,) coefficients for the case without its faults.

    Raises:
        InputError: if the case is not the organ that the model describes.
    """
    problem = FitProblem(fault_detection_model(model), SurfaceSamples.from_surfaces(surfaces, TARGET_SAMPLES))
    coarse_state = initial_alignment(problem)
    calibrations = shape_calibrations(model)
    detections = []
    for number, structure_problem in enumerate(problem.split_by_structure()):
        progress("Looking for faults", number, len(surfaces))
        lung = evidence[number] if evidence else None
        detections.append(search_structure(structure_problem, coarse_state, calibrations[number], lung, sensitivity))
    progress("Looking for faults", len(surfaces), len(surfaces))
    if len(detections) == 1:
        return detections, detections[0].coefficients[: model.rank]

    # Each structure was fitted with coefficients of its own, so one set is now fitted to all of those results.
    points = np.concatenate([detection.fitted_points for detection in detections])
    indices = np.arange(0, len(points), JOINT_FIT_STRIDE)
    joint_state = coarse_state.step_towards(indices, points[indices], np.full(len(indices), problem.spacing**-2))
    return detections, joint_state.coefficients[: model.rank]


def suspicion_on_meshes(detections: Sequence[Detection], meshes: Sequence[Mesh]) -> Floats:
    """Return the suspicion at the points of one mesh for each structure, joined in one array."""
    values = [detection.suspicion(mesh.points) for detection, mesh in zip(detections, meshes, strict=True)]
    return np.concatenate(values)


def search_structure(
    problem: FitProblem,
    coarse_state: FitState,
    calibration: Calibration,
    lung: LungEvidence | None = None,
    sensitivity: float = 1.0,
    min_score: float = SUGGESTION_SCORE,
) -> Detection:
    """Run the three steps on one structure.

    `coarse_state` is a coarse fit of the model of all structures. Only findings of at least `min_score` are outlined.
    """
    coarse_state = replace(coarse_state, model=problem.model)
    robust_fit = reduce(problem.step, ROBUST_STEPS, coarse_state)
    flexible_fit = reduce(problem.step, FLEXIBLE_STEPS, coarse_state)
    finder = CandidateFinder(problem)

    candidates = finder.find(robust_fit.mesh)
    statistics = _test_shape(problem, candidates, flexible_fit)
    verdicts = [Verdict.judge("shape", statistic, calibration, sensitivity) for statistic in statistics]
    tested = [Region(*pair, robust_fit.mesh) for pair in zip(candidates, verdicts, strict=True)]
    findings = _as_findings(tested)
    if lung is not None:
        wall_calibration = replace(WALL_GAP_REFERENCE, is_reliable=calibration.is_reliable)
        for patch, gap in _test_chest_wall(problem, flexible_fit.mesh, lung):
            findings.append(_Finding(False, patch, Verdict.judge("chest wall", gap, wall_calibration, sensitivity)))

    # The faults are outlined first and alone, so that a doubtful neighbour cannot become a part of one.
    certain = [finding for finding in findings if finding.verdict.is_fault]
    faults, state = _outline(problem, robust_fit, certain, finder, lung)
    doubtful = [
        finding
        for finding in findings
        if not finding.verdict.is_fault
        and finding.verdict.score >= min_score
        and not any(_overlap(finding, fault.extent) for fault in faults)
    ]
    suggestions, _ = _outline(problem, state, doubtful, finder, lung)
    regions = faults + suggestions
    return Detection(
        regions=regions,
        harmless=[region for region in tested if region.verdict.score < min_score],
        largest_statistic=max(statistics, default=0.0),
        fitted_points=state.points,
        coefficients=state.coefficients,
        deviations=point_uncertainty(state) if regions else np.empty(0),
        spacing=problem.spacing,
    )


# Step 1: the shape test.


def _test_shape(problem: FitProblem, candidates: list[CandidateRegion], flexible_fit: FitState) -> list[float]:
    """Return the statistic of each candidate: misfit × thickness / variability."""
    matches = problem.match(flexible_fit.mesh, FLEXIBLE_MATCHES)
    median_residual = max(np.median(matches.residuals), MIN_MEDIAN_RESIDUAL * problem.spacing)
    variabilities = normal_variability(problem.model)
    statistics = []
    for candidate in candidates:
        residuals = matches.residuals[candidate.excluded.samples[matches.sample_indices]]
        root_mean_square = np.sqrt(np.sum(residuals**2) / (len(residuals) + ZERO_RESIDUAL_COUNT))
        misfit = root_mean_square / median_residual
        thickness = candidate.thickness / problem.spacing
        variability = np.median(variabilities[candidate.excluded.points])
        weight = LEAK_WEIGHT if candidate.is_leak else 1.0
        statistics.append(float(weight * misfit * thickness / variability))
    return statistics


# Step 2: the chest wall test.


def _test_chest_wall(problem: FitProblem, mesh: Mesh, lung: LungEvidence) -> list[tuple[ExcludedPoints, float]]:
    """Return each connected patch of a closely fitted mesh that does not reach the ribs, and the mL of its gap."""
    # The rays start on the mesh, whose normals are smooth. The gap is measured from the case's own surface.
    _, nearest_samples = kd_tree(problem.target.points).query(mesh.points)
    case_heights = dot_products(problem.target.points[nearest_samples] - mesh.points, mesh.point_normals)
    healthy_gaps = HEALTHY_WALL_GAP_MM + CARTILAGE_GAP_MM * np.maximum(-mesh.point_normals[:, 1], 0) ** 2
    gaps = lung.wall_distances(mesh) - case_heights - healthy_gaps
    gaps = np.where((gaps > 0) & ~problem.target.on_border[nearest_samples], gaps, 0)

    # A patch includes the neighbours of its points, which joins the parts that a speck of fat or bone divides.
    adjacency = problem.mean_mesh.adjacency
    separated = np.flatnonzero(gaps + adjacency @ gaps)
    count, patch_numbers = connected_components(adjacency[separated][:, separated], directed=False)
    _, nearest_points = kd_tree(mesh.points).query(problem.target.points)
    patches = []
    for number in range(count):
        in_patch = np.zeros(len(mesh.points), bool)
        in_patch[separated[patch_numbers == number]] = True
        gap_ml = float(gaps[in_patch].sum()) * mesh.area / len(mesh.points) / 1e3
        patches.append((ExcludedPoints(in_patch, in_patch[nearest_points]), gap_ml))
    return patches


# Step 3: the outline.


def _outline(
    problem: FitProblem, state: FitState, findings: list[_Finding], finder: CandidateFinder, lung: LungEvidence | None
) -> tuple[list[Region], FitState]:
    """Return the regions that the findings grow into, and the last fit of the model."""
    regions: list[Region] = []
    for round_number in range(GROWING_ROUNDS + TIGHT_ROUNDS):
        if not findings:
            break
        excluded = reduce(ExcludedPoints.union, [finding.excluded for finding in findings])
        if round_number >= GROWING_ROUNDS:
            excluded = _without_margin(problem, excluded, regions)
        if lung is not None and lung.is_whole_lung:
            excluded = _with_fringe(problem, state.mesh, excluded, lung)
        state, surface = _fit_without(problem, state, excluded, lung)
        regions = []
        for candidate in finder.find(surface):
            verdicts = [finding.verdict for finding in findings if _overlap(finding, candidate)]
            if verdicts:
                regions.append(Region(candidate, max(verdicts), surface))
        findings = _as_findings(regions)
    return _merge_overlapping(regions), state


def _as_findings(regions: list[Region]) -> list[_Finding]:
    return [_Finding(region.extent.is_leak, region.extent.excluded, region.verdict) for region in regions]


def _without_margin(problem: FitProblem, excluded: ExcludedPoints, regions: list[Region]) -> ExcludedPoints:
    """Return those of the excluded points and samples that lie within `TIGHT_MARGIN` of a region's volume."""
    volume = reduce(BallUnion.union, [region.extent.volume for region in regions])
    margin = TIGHT_MARGIN * problem.spacing
    points = volume.contains(regions[0].corrected_surface.points, margin)
    return ExcludedPoints(excluded.points & points, excluded.samples & volume.contains(problem.target.points, margin))


def _with_fringe(problem: FitProblem, mesh: Mesh, excluded: ExcludedPoints, lung: LungEvidence) -> ExcludedPoints:
    """Return the excluded parts widened by `FRINGE_WIDTH`, except where the mesh faces the mediastinum.

    The aerated lung beside dense disease is ragged, and would hold the corrected surface back from the ribs. At the
    mediastinum there are no ribs to take its place, so it is kept there.
    """
    reach = FRINGE_WIDTH * problem.spacing
    distances, _ = kd_tree(mesh.points[excluded.points]).query(mesh.points, distance_upper_bound=reach)
    in_fringe = np.isfinite(distances) & ~lung.faces_mediastinum(mesh)
    _, nearest_points = kd_tree(mesh.points).query(problem.target.points)
    return excluded.union(ExcludedPoints(in_fringe, in_fringe[nearest_points]))


def _fit_without(
    problem: FitProblem, state: FitState, excluded: ExcludedPoints, lung: LungEvidence | None
) -> tuple[FitState, Mesh]:
    """Return a close fit that ignores the excluded part of the case, and the corrected surface that follows from it."""
    for settings in CLOSE_STEPS:
        observations = problem.observations(problem.match(state.mesh, settings.matches), settings, excluded)
        if lung is not None:
            observations = observations.concatenate(_wall_observations(problem, state.mesh, excluded, lung))
        state = state.gauss_newton_step(observations)
    surface = thin_plate_refinement(
        problem, state.mesh, outlier_distance=REFINEMENT_OUTLIER_DISTANCE, excluded=excluded, iterations=1
    )
    if lung is None:
        return state, surface

    # A second thin plate moves the excluded points onto the chest wall, and holds all other points in place.
    wall = _wall_observations(problem, surface, excluded, lung)
    weights = np.where(excluded.points, 0.0, 1.0)
    weights[wall.indices] = 1
    moves = np.zeros_like(surface.points)
    moves[wall.indices] = wall.gaps[:, None] * wall.directions
    moves = solve_thin_plate(problem.mean_mesh.adjacency, weights, moves, start=moves)
    return state, surface.with_points(surface.points + moves)


def _wall_observations(problem: FitProblem, mesh: Mesh, excluded: ExcludedPoints, lung: LungEvidence) -> Observations:
    """Return the observations that each excluded point that faces a rib should lie on the chest wall."""
    distances = lung.wall_distances(mesh, excluded.points)
    indices = np.flatnonzero(np.isfinite(distances))
    precisions = np.full(len(indices), (WALL_NOISE * problem.spacing) ** -2)
    return Observations(indices, mesh.point_normals[indices], distances[indices], precisions)


def _overlap(first: _Finding | CandidateRegion, second: CandidateRegion) -> bool:
    """Return whether both are dents or both are leaks, and they share a sample of the case."""
    return first.is_leak == second.is_leak and first.excluded.shares_samples_with(second.excluded)


def _merge_overlapping(regions: list[Region]) -> list[Region]:
    """Return the regions with those that overlap joined, because a fault of irregular shape can give several."""
    merged: list[Region] = []
    for region in regions:
        group = [other for other in merged if _overlap(other.extent, region.extent)]
        merged = [other for other in merged if not _overlap(other.extent, region.extent)]
        extents, verdicts, _ = zip(region, *group, strict=True)
        merged.append(Region(reduce(CandidateRegion.union, extents), max(verdicts), region.corrected_surface))
    return merged
