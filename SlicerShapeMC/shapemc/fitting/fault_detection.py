"""Detection of the faults in a segmentation, by comparing its surface with a fitted shape model.

A fault is a *dent*, where the segmentation lacks tissue, or a *leak*, where it holds too much. Both show as a region
where the case's surface and the fitted surface separate. Healthy anatomy makes such regions too. But the model can
bend to those, and they are thin or long, lie where people differ, and have no crease around their base.

Each structure is searched on its own (`_search_structure`):

1. Fit the model robustly, and with strong regularization, so that the fitted surface passes over the faults.
2. Measure the signed distances between the fitted surface and the case's surface (`_DistanceMeter`).
3. Each connected patch where the surfaces are far apart is a *candidate region* (`_find_candidates`). Its *volume* is
   a union of balls that fills the space between the two surfaces.
4. Give each candidate a score (`_Scorer`), and reject those whose score is below the round's threshold.
5. Exclude the remaining candidates from the fit, and fit the rest of the surface closely. A thin-plate refinement then
   gives the *corrected surface*, which follows the patient outside the candidates and bridges them.
6. Repeat steps 2 to 5 with the corrected surface as the fitted surface, for four rounds with rising thresholds. A later
   round considers only the candidates that overlap those of the round before. A true fault stands out more once it no
   longer attracts the fit, whereas healthy anatomy is absorbed by the closer fit.

The candidates that pass the last threshold, a score of 1, are the faults. This module changes nothing in the case:
`fault_repair` replaces the voxels in the faults' volumes with those of the corrected surface.

Constants that are lengths are in *landmark spacings*: about 7 mm for a lung, and proportional to the organ's size (see
`solver`). Variables hold mm unless a comment says otherwise. The constants were set by trial, on the development cases
of benchmarks/correction.py and the three tumours of benchmarks/tumours.py (see docs/correction.md).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.fitting.initial_alignment import initial_alignment
from shapemc.fitting.solver import TARGET_SAMPLES, ExcludedPoints, FitProblem, FitState, FitStep, point_uncertainty
from shapemc.fitting.thin_plate import thin_plate_refinement
from shapemc.fitting.working_model import fault_detection_model
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.model import Model
from shapemc.models.outliers import normal_variability
from shapemc.progress import Progress, no_progress
from shapemc.registration.matching import distances_to_discs
from shapemc.registration.surface_samples import SurfaceSamples

# The search (steps 1, 5 and 6).
FAULT_SCORE = 1.0  # scores are scaled so that this one separates faults from anatomy
ROUND_THRESHOLDS = (0.3, 0.55, 0.75, FAULT_SCORE)  # the score that a candidate needs to survive each round
ROBUST_STEPS = (
    FitStep(noise=1.5, outlier_distance=0.8, matches=500),
    FitStep(noise=1.0, outlier_distance=0.7, matches=500),
)
CLOSE_STEPS = (FitStep(noise=0.35, outlier_distance=0.7, matches=1000),) * 2
REFINEMENT_OUTLIER_DISTANCE = 0.7
JOINT_FIT_STRIDE = 5  # the coefficients of a model of several structures are fitted to every fifth point

# The distances between the surfaces (step 2).
NEIGHBOUR_DISTANCE = 1.7  # in spacings of the case's samples: samples that are closer are connected
MESH_DISC_RADIUS = 0.7  # in spacings of the mesh's points: the radius of the surface patch that a point stands for

# The candidate regions (step 3).
SEPARATION = 0.45  # where the surfaces are farther apart than this, they count as separated
MIN_DEPTH = 0.8  # a separated patch is a candidate only if the surfaces are this far apart somewhere in it
REGION_MARGIN = 0.5  # a candidate extends this far beyond its volume, both for exclusion and for repair
MAX_BALLS = 200  # of one patch; the balls overlap so much that a subset fills the same space
MIN_PIT_OVERLAP = 0.5  # a sunken patch of the case belongs to a dent that covers more than this fraction of it
MIN_CAVITY_RADIUS = 1.3  # of the ball that a cavity must hold; no healthy hilum holds one of this size
CAVITY_PROBE_DISTANCES = (1.0, 2.0, 3.5)  # from a cavity's wall, at which to look for the centre of that ball
MAX_PROBES = 100  # the number of a patch's samples from which to probe

# The score (step 4). `_Scorer.score` gives the formula.
FLEXIBLE_STEPS = (
    (FitStep(noise=1.5, outlier_distance=3, matches=500),)
    + (FitStep(noise=0.7, outlier_distance=3, matches=500),) * 2
    + (FitStep(noise=0.4, outlier_distance=3, matches=1000),) * 4
)
FLEXIBLE_MATCHES = 6000  # in each direction, to measure the residuals of the flexible fit
ZERO_RESIDUAL_COUNT = 10  # this many residuals of zero are added to a region's, so that a tiny region scores low
MIN_TYPICAL_RESIDUAL = 0.1  # the median residual of a case never counts as smaller than this
ROUGH_TYPICAL_RESIDUAL = 0.18  # a case with a larger median residual is noisy, and its faults must stand out more
MAX_SCORED_POINTS = 40  # of a region's model points, over which the uncertainty and the variability are taken
BASE_HEIGHT = 0.1  # the base of a region lies between this height and `SEPARATION`
MAX_BASE_SAMPLES = 100
CREASE_NEIGHBOURS = 24  # the number of nearest samples from which the curvature at a sample is estimated
MAX_CREASE_DISTANCE = 0.7  # neighbours that are farther away are ignored
MIN_CREASE_DISTANCE = 0.5  # neighbours that are nearer count as this far away, which limits the effect of noise
MAX_NORMAL_DIFFERENCE = 1.8  # between unit normals (128°); a neighbour that differs more is on an opposite wall
CREASE_OFFSET = 0.3  # is added to the curvature, so that a fault without a crease can still be found
MIN_ROUNDNESS_SAMPLES = 4
DEFAULT_ROUNDNESS = 0.1  # of a region with fewer samples
SIZE_EXPONENT = 0.3
CREASE_EXPONENT = 0.15
ROUNDNESS_EXPONENT = 0.25
FAULT_EVIDENCE = 4.6  # the product of all factors that gives a score of 1

SUSPICION_RANGE = 4  # the distance from a candidate's volume at which its suspicion has faded to 0
POINTS_PER_BATCH = 1024  # keeps the matrix of distances between balls and points in the processor's cache


@dataclass(frozen=True, eq=False)
class BallUnion:
    """A part of space, described as a union of balls with (n, 3) centres and (n,) radii in LPS mm."""

    centres: Floats
    radii: Floats

    @property
    def centroid(self) -> Floats:
        """The (3,) mean of the centres, weighted by the volumes of the balls."""
        return np.average(self.centres, axis=0, weights=self.radii**3)

    def union(self, other: "BallUnion") -> "BallUnion":
        return BallUnion(np.concatenate([self.centres, other.centres]), np.concatenate([self.radii, other.radii]))

    def bounding_box(self, margin: float) -> Floats:
        """Return the (2, 3) lowest and highest corner of the box that holds the balls and a margin in mm."""
        extents = self.radii[:, None] + margin
        return np.stack([(self.centres - extents).min(axis=0), (self.centres + extents).max(axis=0)])

    def contains(self, points: Floats, margin: float) -> Bools:
        """Return which of the (n, 3) points lie inside a ball, or less than `margin` mm outside one."""
        return self.signed_distances(points, margin) < margin

    def signed_distances(self, points: Floats, max_distance: float) -> Floats:
        """Return the (n,) distances in mm from the points to the nearest ball's surface, negative inside the ball.

        To save time, the distance of a point that is certainly farther away than `max_distance` is given as infinite.
        """
        low, high = self.bounding_box(max_distance)
        in_box = np.arange(len(points))
        for axis in range(3):
            from_middle = np.abs(points[in_box, axis] - (low + high)[axis] / 2)
            in_box = in_box[from_middle <= (high - low)[axis] / 2]

        # The squared distance |c − p|² is the dot product of (−2c, |c|², 1) and (p, 1, |p|²), so one matrix product
        # gives all of them. Coordinates are measured from the box's corner, to stay accurate in single precision.
        centres = self.centres - low
        ball_terms = np.column_stack([-2 * centres, dot_products(centres, centres), np.ones(len(centres))])
        ball_terms = ball_terms.astype(np.float32)
        radii = self.radii[:, None].astype(np.float32)
        result = np.full(len(points), np.inf)
        for batch in np.array_split(in_box, len(in_box) // POINTS_PER_BATCH + 1):
            positions = points[batch] - low
            point_terms = [positions.T, np.ones(len(batch)), dot_products(positions, positions)]
            distances = ball_terms @ np.vstack(point_terms, dtype=np.float32)
            np.abs(distances, out=distances)  # Rounding can make a squared distance slightly negative.
            np.sqrt(distances, out=distances)
            distances -= radii
            result[batch] = distances.min(axis=0)
        return result


@dataclass(frozen=True, eq=False)
class CandidateRegion:
    """A place where the case's surface and the fitted surface separate, and which may be a fault.

    Attributes:
        is_leak: true if the case extends outside the fitted surface, and false for a dent, where it stays inside.
        volume: the space between the two surfaces.
        depth: the largest distance from the outer surface to the inner one, in mm. For a cavity it is the largest
            distance from the cavity's wall to the fitted surface.
        size: the thickness in mm. It is the radius for a hemisphere, and small for a thin layer or a narrow spike.
        excluded: the model's points and the case's samples that lie in the volume or within `REGION_MARGIN` of it.
        score: how much the region looks like a fault, from 0 upward. It is NaN until the region has been scored.
    """

    is_leak: bool
    volume: BallUnion
    depth: float
    size: float
    excluded: ExcludedPoints
    score: float = np.nan

    def overlaps(self, other: "CandidateRegion") -> bool:
        """Return whether both are dents or both are leaks, and they share a sample of the case."""
        return self.is_leak == other.is_leak and self.excluded.shares_samples_with(other.excluded)

    def union(self, other: "CandidateRegion") -> "CandidateRegion":
        return CandidateRegion(
            is_leak=self.is_leak,
            volume=self.volume.union(other.volume),
            depth=max(self.depth, other.depth),
            size=max(self.size, other.size),
            excluded=self.excluded.union(other.excluded),
            score=max(self.score, other.score),
        )


@dataclass(frozen=True, eq=False)
class DetectedFaults:
    """The result of the search in one structure.

    Attributes:
        problem: the structure's model and samples.
        state: the model's last fit, which ignores the faults.
        corrected_surface: that fit after the thin-plate refinement. It follows the case and bridges the faults.
            It is used only inside the faults.
        faults: the candidates that passed every round.
        rejected: the candidates that failed in any round. They cause no change, and only add to the suspicion map.
    """

    problem: FitProblem
    state: FitState
    corrected_surface: Mesh
    faults: list[CandidateRegion]
    rejected: list[CandidateRegion]

    @property
    def margin(self) -> float:
        """`REGION_MARGIN` in mm."""
        return REGION_MARGIN * self.problem.spacing

    def without_leaks(self) -> "DetectedFaults":
        return replace(self, faults=[fault for fault in self.faults if not fault.is_leak])

    def contains(self, points: Floats) -> Bools:
        """Return which of the (n, 3) points lie in the volume of a fault or within the margin around it."""
        in_fault = np.zeros(len(points), bool)
        for fault in self.faults:
            in_fault |= fault.volume.contains(points, self.margin)
        return in_fault

    def suspicion(self, points: Floats) -> Floats:
        """Return for (n, 3) points the highest score of any candidate that they lie in, fading with distance.

        The value falls to `FAULT_SCORE` at the margin of a fault, so it is higher exactly where `contains` is true.
        """
        spacing = self.problem.spacing
        suspicion = np.zeros(len(points))
        for region in self.faults + self.rejected:
            distances = region.volume.signed_distances(points, SUSPICION_RANGE * spacing) / spacing
            at_margin = min(region.score, FAULT_SCORE)
            profile_distances = [0, REGION_MARGIN, 2 * REGION_MARGIN, SUSPICION_RANGE]
            profile_values = [region.score, at_margin, at_margin / 3, 0]
            suspicion = np.maximum(suspicion, np.interp(distances, profile_distances, profile_values))
        return suspicion

    def uncertainty(self, points: Floats) -> Floats:
        """Return the fit's standard deviation in mm at (n, 3) repaired points, and 0 outside the faults."""
        uncertainty = np.zeros(len(points))
        in_fault = self.contains(points)
        if in_fault.any():
            _, nearest = kd_tree(self.corrected_surface.points).query(points[in_fault])
            uncertainty[in_fault] = point_uncertainty(self.state)[nearest]
        return uncertainty


def detect_faults(
    model: Model, surfaces: Sequence[StructureSurface], progress: Progress = no_progress
) -> tuple[list[DetectedFaults], Floats]:
    """Search a case in any pose, given as one surface for each of the model's structures.

    Returns:
        The result for each structure, and the model's (k,) coefficients for the case without its faults.

    Raises:
        InputError: if the case is not the organ that the model describes.
    """
    problem = FitProblem(fault_detection_model(model), SurfaceSamples.from_surfaces(surfaces, TARGET_SAMPLES))
    coarse_state = initial_alignment(problem)
    detections = search_structures(problem, coarse_state, progress)
    if len(detections) == 1:
        return detections, detections[0].state.coefficients[: model.rank]

    # Each structure was fitted with coefficients of its own, so one set is now fitted to all of those results.
    points = np.concatenate([detection.state.points for detection in detections])
    indices = np.arange(0, len(points), JOINT_FIT_STRIDE)
    joint_state = coarse_state.step_towards(indices, points[indices], np.full(len(indices), problem.spacing**-2))
    return detections, joint_state.coefficients[: model.rank]


def search_structures(
    problem: FitProblem, coarse_state: FitState, progress: Progress = no_progress, threshold_factor: float = 1.0
) -> list[DetectedFaults]:
    """Search each structure for faults, starting from a coarse fit. `threshold_factor` multiplies `ROUND_THRESHOLDS`.

    Structures are searched separately. Modes that had to fit several at once would follow none of them closely, and
    healthy anatomy would be taken for faults.
    """
    structure_problems = problem.split_by_structure()
    count = len(structure_problems)
    thresholds = [threshold_factor * threshold for threshold in ROUND_THRESHOLDS]
    detections = []
    for done, structure_problem in enumerate(structure_problems):
        state = replace(coarse_state, model=structure_problem.model)
        report_progress = partial(progress, "Looking for faults", done, count)
        detections.append(_search_structure(structure_problem, state, thresholds, report_progress))
    progress("Looking for faults", count, count)
    return detections


def suspicion_on_meshes(detections: Sequence[DetectedFaults], meshes: Sequence[Mesh]) -> Floats:
    """Return the suspicion at the points of one mesh for each structure, joined in one array."""
    values = [detection.suspicion(mesh.points) for detection, mesh in zip(detections, meshes, strict=True)]
    return np.concatenate(values)


def _search_structure(
    problem: FitProblem, state: FitState, thresholds: Sequence[float], report_progress: Callable[[], object]
) -> DetectedFaults:
    """Run steps 1 to 6 of the module's description on one structure, starting from a coarse fit."""
    meter = _DistanceMeter(problem)
    scorer = _Scorer(problem, state, meter.case_discs)
    for settings in ROBUST_STEPS:
        state = problem.step(state, settings)

    surface = state.mesh
    excluded: ExcludedPoints | None = None
    survivors: list[CandidateRegion] = []
    rejected: list[CandidateRegion] = []
    for threshold in thresholds:
        report_progress()
        fitted, case = meter.measure(surface)
        candidates = _find_candidates(fitted, case, problem.spacing)
        if excluded is not None:
            candidates = [region for region in candidates if region.excluded.shares_samples_with(excluded)]
        candidates = [replace(region, score=scorer.score(region, state, fitted, case)) for region in candidates]
        rejected += [region for region in candidates if region.score < threshold]
        survivors = [region for region in candidates if region.score >= threshold]
        if not survivors:
            break

        excluded = reduce(ExcludedPoints.union, [region.excluded for region in survivors])
        for settings in CLOSE_STEPS:
            state = problem.step(state, settings, excluded)
        surface = thin_plate_refinement(
            problem, state.mesh, outlier_distance=REFINEMENT_OUTLIER_DISTANCE, excluded=excluded, iterations=1
        )
    return DetectedFaults(problem, state, surface, faults=_merge_overlapping(survivors), rejected=rejected)


def _merge_overlapping(regions: list[CandidateRegion]) -> list[CandidateRegion]:
    """Return one region for each fault, because a fault of irregular shape can give several candidates."""
    merged: list[CandidateRegion] = []
    for region in regions:
        overlapping = [other for other in merged if other.overlaps(region)]
        merged = [other for other in merged if other not in overlapping]
        merged.append(reduce(CandidateRegion.union, overlapping, region))
    return merged


# Step 2: the signed distances between the two surfaces.


class _SurfaceDiscs:
    """A surface approximated by a small flat disc at each of its (n, 3) points, perpendicular to the outward normal."""

    def __init__(self, points: Floats, normals: Floats) -> None:
        self.points = points
        self.normals = normals
        self.tree = kd_tree(points)

    def heights(self, points: Floats, disc_radius: float = 0.0) -> tuple[Floats, Ints]:
        """Return the (n,) signed distances in mm from the surface, positive outside, and the nearest discs."""
        centre_distances, nearest = self.tree.query(points)
        normal_distances = dot_products(points - self.tree.data[nearest], self.normals[nearest])
        distances = distances_to_discs(centre_distances, normal_distances, disc_radius)
        return np.copysign(distances, normal_distances), nearest


class _MeasuredSurface(NamedTuple):
    """The fitted surface or the case's surface, with its distances from the other one.

    Attributes:
        discs: the surface's n points and normals.
        adjacency: (n, n) which points are neighbours.
        heights: (n,) the signed distance in mm of each point from the other surface, positive outside that surface.
            At a leak, the case's heights are positive and the fitted surface's are negative. A dent is the reverse.
    """

    discs: _SurfaceDiscs
    adjacency: sparse.csr_array
    heights: Floats

    def connected_patches(self, selected: Bools) -> list[Ints]:
        """Return the indices of the points in each connected group of selected points."""
        indices = np.flatnonzero(selected)
        count, patch_numbers = connected_components(self.adjacency[indices][:, indices], directed=False)
        return [indices[patch_numbers == number] for number in range(count)]

    def volume_to_other_surface(self, patch: Ints) -> BallUnion:
        """Return balls that are centred on the patch's points and just touch the other surface."""
        patch = _thin_out(patch, MAX_BALLS)
        return BallUnion(self.discs.points[patch], np.abs(self.heights[patch]))


class _DistanceMeter:
    """Measures the distances between one case and the fitted surface of each round."""

    def __init__(self, problem: FitProblem) -> None:
        self._problem = problem
        target = problem.target
        sample_count = len(target.points)
        self._sample_spacing = problem.spacing * np.sqrt(len(problem.model.mean) / sample_count)
        self.case_discs = _SurfaceDiscs(target.points, target.normals)
        neighbours = self.case_discs.tree.query_pairs(NEIGHBOUR_DISTANCE * self._sample_spacing, output_type="ndarray")
        entries = (np.ones(len(neighbours), bool), neighbours.T)
        self._case_adjacency = sparse.csr_array(entries, shape=(sample_count, sample_count))

    def measure(self, mesh: Mesh) -> tuple[_MeasuredSurface, _MeasuredSurface]:
        """Return the fitted surface `mesh` and the case's surface, each with its heights above the other.

        Heights at and beyond the scan's border are set to 0, because a part that the scan cut off is not a fault.
        """
        target = self._problem.target
        fitted_heights, nearest_samples = self.case_discs.heights(mesh.points, self._sample_spacing)
        fitted_heights[~target.inside_scan(mesh.points) | target.on_border[nearest_samples]] = 0

        fitted_discs = _SurfaceDiscs(mesh.points, mesh.point_normals)
        case_heights, _ = fitted_discs.heights(target.points, MESH_DISC_RADIUS * mesh.spacing)
        case_heights[target.on_border] = 0

        fitted = _MeasuredSurface(fitted_discs, self._problem.mean_mesh.adjacency, fitted_heights)
        case = _MeasuredSurface(self.case_discs, self._case_adjacency, case_heights)
        return fitted, case


# Step 3: the candidate regions.


def _find_candidates(fitted: _MeasuredSurface, case: _MeasuredSurface, spacing: float) -> list[CandidateRegion]:
    """Return all leaks, dents and cavities between the surfaces, without scores. `spacing` is the landmark spacing."""
    leaks = [_leak(patch, fitted, case, spacing) for patch in _protruding_patches(case, spacing)]

    # A pit is a patch of the case's surface that lies well inside the fitted surface.
    pits = case.connected_patches(case.heights < -SEPARATION * spacing)
    dents = [_dent(patch, pits, fitted, case, spacing) for patch in _protruding_patches(fitted, spacing)]

    # A pit that no dent accounts for may be a cavity with a narrow opening.
    in_dent = np.zeros(len(case.heights), bool)
    for dent in dents:
        in_dent |= dent.excluded.samples
    cavities = [_cavity(pit[~in_dent[pit]], fitted, case, spacing) for pit in pits]
    return leaks + dents + [cavity for cavity in cavities if cavity is not None]


def _protruding_patches(surface: _MeasuredSurface, spacing: float) -> list[Ints]:
    """Return the patches that lie more than `SEPARATION` outside the other surface, and somewhere over `MIN_DEPTH`."""
    patches = surface.connected_patches(surface.heights > SEPARATION * spacing)
    return [patch for patch in patches if surface.heights[patch].max() > MIN_DEPTH * spacing]


def _leak(patch: Ints, fitted: _MeasuredSurface, case: _MeasuredSurface, spacing: float) -> CandidateRegion:
    """Return the candidate for a patch of the case's surface that lies outside the fitted surface."""
    volume = case.volume_to_other_surface(patch)
    excluded = _points_in_region(volume, fitted, case, spacing)
    depth = float(case.heights[patch].max())

    # The half width is how far the fitted surface under the leak is from the leak's walls. That is too small for a leak
    # on a thin neck, so the distance to the walls is also measured inside the leak, a third of the way down.
    half_width_at_base = -fitted.heights[excluded.points].min()
    _, probe_heights = _probe_along_normals(case, patch, -case.heights[patch] / 3)
    half_width = max(half_width_at_base, -probe_heights.min(), 0)
    return CandidateRegion(
        is_leak=True, volume=volume, depth=depth, size=np.sqrt(depth * half_width), excluded=excluded
    )


def _dent(
    patch: Ints, pits: list[Ints], fitted: _MeasuredSurface, case: _MeasuredSurface, spacing: float
) -> CandidateRegion:
    """Return the candidate for a patch of the fitted surface that lies outside the case's surface."""
    volume = fitted.volume_to_other_surface(patch)
    excluded = _points_in_region(volume, fitted, case, spacing)
    depth = float(fitted.heights[patch].max())
    depth_of_floor = -case.heights[excluded.samples].min(initial=0)

    # If a dent is deeper than it is wide, the balls touch its walls and not its floor. Balls on the floor are added.
    for pit in pits:
        is_covered = excluded.samples[pit]
        if is_covered.mean() > MIN_PIT_OVERLAP:
            volume = volume.union(case.volume_to_other_surface(pit[~is_covered]))
            excluded.samples[pit] = True
    size = np.sqrt(depth * depth_of_floor)
    return CandidateRegion(is_leak=False, volume=volume, depth=depth, size=size, excluded=excluded)


def _cavity(pit: Ints, fitted: _MeasuredSurface, case: _MeasuredSurface, spacing: float) -> CandidateRegion | None:
    """Return the candidate for a dent with a narrow opening, or None if the pit holds no large ball.

    Such a dent is typical of a tumour that barely touches the lung's wall. The fitted surface stays close to the case
    across the opening, so `_dent` does not find it.
    """
    depth = float(-case.heights[pit].min(initial=0))
    if depth < 2 * MIN_CAVITY_RADIUS * spacing:
        return None

    # Step from the pit's wall into the empty space. Each position is the centre of a ball that touches the wall.
    probes = []
    for distance in CAVITY_PROBE_DISTANCES:
        probes.append(_probe_along_normals(case, pit, np.minimum(distance * spacing, -case.heights[pit])))
    centres, radii = map(np.concatenate, zip(*probes, strict=True))

    # An open groove holds a large ball too, so only a ball that also lies inside the fitted surface counts.
    centre_heights, _ = fitted.discs.heights(centres)
    size = float(np.minimum(radii, -centre_heights).max())
    if size <= MIN_CAVITY_RADIUS * spacing:
        return None
    is_large = radii > MIN_DEPTH * spacing
    volume = BallUnion(centres[is_large], radii[is_large])
    excluded = _points_in_region(volume, fitted, case, spacing)
    return CandidateRegion(is_leak=False, volume=volume, depth=depth, size=size, excluded=excluded)


def _points_in_region(
    volume: BallUnion, fitted: _MeasuredSurface, case: _MeasuredSurface, spacing: float
) -> ExcludedPoints:
    """Return the points of both surfaces that lie in the volume or within `REGION_MARGIN` of it."""
    margin = REGION_MARGIN * spacing
    points = volume.contains(fitted.discs.points, margin)
    if not points.any():
        # A deep cavity reaches no point of the fitted surface, but its score needs one.
        points[lengths(fitted.discs.points - volume.centres.mean(axis=0)).argmin()] = True
    return ExcludedPoints(points, volume.contains(case.discs.points, margin))


def _probe_along_normals(case: _MeasuredSurface, patch: Ints, distances: Floats) -> tuple[Floats, Floats]:
    """Move some of the patch's samples outward by their distances in mm, or inward if those are negative.

    Returns the (m, 3) new positions, and their (m,) heights above the case's surface.
    """
    subset = _thin_out(np.arange(len(patch)), MAX_PROBES)
    samples = patch[subset]
    positions = case.discs.points[samples] + case.discs.normals[samples] * distances[subset, None]
    heights, _ = case.discs.heights(positions)
    return positions, heights


def _thin_out(indices: Ints, max_count: int) -> Ints:
    """Return at most `max_count` of the indices, at equal intervals."""
    return indices[:: len(indices) // max_count + 1]


# Step 4: the score of a candidate.


class _Scorer:
    """Scores the candidates of one structure.

    It first makes a *flexible fit*, which is weakly regularized and excludes nothing. That fit follows whatever the
    model is able to express, so its residuals stay large only where the case has a shape that the model cannot take.
    """

    def __init__(self, problem: FitProblem, coarse_state: FitState, case_discs: _SurfaceDiscs) -> None:
        self._spacing = problem.spacing
        self._case_discs = case_discs
        self._normal_variability = normal_variability(problem.model)

        state = coarse_state
        for settings in FLEXIBLE_STEPS:
            state = problem.step(state, settings)
        self._flexible_matches = problem.match(state.mesh, FLEXIBLE_MATCHES)
        self._typical_residual = float(np.median(self._flexible_matches.residuals)) / problem.spacing

    def score(
        self, region: CandidateRegion, state: FitState, fitted: _MeasuredSurface, case: _MeasuredSurface
    ) -> float:
        """Return the region's score, which is the product of three factors divided by `FAULT_EVIDENCE`.

        1. The residual of the flexible fit in the region, divided by the residual that healthy anatomy would leave.
        2. The square root of the region's size divided by the uncertainty of the present fit `state` at that place.
        3. A factor for the region's form, which grows with its size, the crease at its base and its roundness.
        """
        points = _thin_out(np.flatnonzero(region.excluded.points), MAX_SCORED_POINTS)
        residual_ratio = self._residual_in(region) / self._expected_residual(points)

        uncertainty = np.median(state.standard_deviations(state.jacobian(points, fitted.discs.normals[points])))
        significance = np.sqrt(region.size / uncertainty)

        return float(residual_ratio * significance * self._form_factor(region, case) / FAULT_EVIDENCE)

    def _residual_in(self, region: CandidateRegion) -> float:
        """Return the root mean square residual of the flexible fit in the region, in landmark spacings."""
        matches = self._flexible_matches
        residuals = matches.residuals[region.excluded.samples[matches.sample_indices]] / self._spacing
        return np.sqrt(np.sum(residuals**2) / (len(residuals) + ZERO_RESIDUAL_COUNT))

    def _expected_residual(self, points: Ints) -> float:
        """Return a measure of the residual that healthy anatomy would leave at these points of the model.

        It is larger for a case that fits badly everywhere, as small or noisy cases do. It is also larger where the
        normals of the training cases vary much, as they do at the hilum.
        """
        typical = max(self._typical_residual, MIN_TYPICAL_RESIDUAL)
        roughness = max(self._typical_residual / ROUGH_TYPICAL_RESIDUAL, 1)
        variability = np.median(self._normal_variability[points])
        return np.sqrt(typical * roughness * variability)

    def _form_factor(self, region: CandidateRegion, case: _MeasuredSurface) -> float:
        """Return a factor that is large for a thick, round region with a sharp crease around its base."""
        # These heights are in landmark spacings, and are positive inside the region for both a leak and a dent.
        heights = (case.heights if region.is_leak else -case.heights) / self._spacing
        in_region = region.excluded.samples & (heights > BASE_HEIGHT)
        base = _thin_out(np.flatnonzero(in_region & (heights < SEPARATION)), MAX_BASE_SAMPLES)

        size_factor = (region.size / self._spacing) ** SIZE_EXPONENT
        crease_factor = (CREASE_OFFSET + self._crease_curvature(base, region.is_leak)) ** CREASE_EXPONENT
        roundness_factor = _roundness(case.discs.points[in_region]) ** ROUNDNESS_EXPONENT
        return size_factor * crease_factor * roundness_factor

    def _crease_curvature(self, base: Ints, is_leak: bool) -> float:
        """Return the median over the `base` samples of the case's strongest curvature, in 1 / landmark spacing.

        Only curvature of the expected sign counts: a convex ridge surrounds a dent, and a concave groove a leak.
        """
        if not len(base):
            return 0.0
        discs = self._case_discs
        distances, neighbours = discs.tree.query(discs.points[base], CREASE_NEIGHBOURS)
        position_changes = discs.points[neighbours] - discs.points[base, None]
        normal_changes = discs.normals[neighbours] - discs.normals[base, None]

        # The curvature towards a neighbour is Δposition · Δnormal / |Δposition|². It is positive where convex.
        sign = -1 if is_leak else 1
        limited_distances = np.maximum(distances, MIN_CREASE_DISTANCE * self._spacing)
        curvatures = sign * self._spacing * dot_products(position_changes, normal_changes) / limited_distances**2
        is_near = distances < MAX_CREASE_DISTANCE * self._spacing
        is_same_wall = lengths(normal_changes) < MAX_NORMAL_DIFFERENCE
        return float(np.median(np.where(is_near & is_same_wall, curvatures, 0).max(axis=1)))


def _roundness(points: Floats) -> float:
    """Return the width of a set of (n, 3) points divided by its length, both measured along its principal axes."""
    if len(points) < MIN_ROUNDNESS_SAMPLES:
        return DEFAULT_ROUNDNESS
    length, width, _ = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
    return float(width / length)
