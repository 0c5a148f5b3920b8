"""The candidate regions of a segmentation: the places where its surface and a fitted surface separate.

`CandidateFinder.find` measures the signed distances between the two surfaces. Each connected patch where they are far
apart gives one candidate:

- a *leak*, where the case extends outside the fitted surface;
- a *dent*, where the case stays inside it. This includes a cavity with a narrow opening.

The *volume* of a candidate is a union of balls that fills the space between the surfaces. This module is only geometry.
A healthy lung has several candidates too, and `fault_detection` decides which are faults.

Constants that are lengths are in landmark spacings (see `solver`), and variables hold mm. The constants were set by
trial, on the development cases of benchmarks/correction.py.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.fitting.solver import ExcludedPoints, FitProblem
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh
from shapemc.registration.matching import distances_to_discs

# The distances between the surfaces.
NEIGHBOUR_DISTANCE = 1.7  # in spacings of the case's samples: samples that are closer are connected
MESH_DISC_RADIUS = 0.7  # in spacings of the mesh's points: the radius of the surface patch that a point stands for

# The candidate regions.
SEPARATION = 0.45  # where the surfaces are farther apart than this, they count as separated
MIN_DEPTH = 0.8  # a separated patch is a candidate only if the surfaces are this far apart somewhere in it
REGION_MARGIN = 0.5  # a candidate extends this far beyond its volume, both for exclusion and for repair
MAX_BALLS = 200  # of one patch; the balls overlap so much that a subset fills the same space
MIN_PIT_OVERLAP = 0.5  # a sunken patch of the case belongs to a dent that covers more than this fraction of it
MIN_CAVITY_RADIUS = 1.3  # of the ball that a cavity must hold; no healthy hilum holds one of this size
CAVITY_PROBE_DISTANCES = (1.0, 2.0, 3.5)  # from a cavity's wall, at which to look for the centre of that ball
MAX_PROBES = 100  # the number of a patch's samples from which to probe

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
        thickness: in mm. It is the radius for a hemisphere, and small for a thin layer or a narrow spike.
            For a leak it is √(depth × half of its width). For a dent it is √(depth × the largest distance from the
            dent's floor to the fitted surface). For a cavity it is the radius of the largest ball that was found in it.
        excluded: the model's points and the case's samples that lie in the volume or within `REGION_MARGIN` of it.
    """

    is_leak: bool
    volume: BallUnion
    depth: float
    thickness: float
    excluded: ExcludedPoints

    def union(self, other: "CandidateRegion") -> "CandidateRegion":
        return CandidateRegion(
            is_leak=self.is_leak,
            volume=self.volume.union(other.volume),
            depth=max(self.depth, other.depth),
            thickness=max(self.thickness, other.thickness),
            excluded=self.excluded.union(other.excluded),
        )


# The signed distances between the two surfaces.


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
        if not len(indices):
            return []
        count, patch_numbers = connected_components(self.adjacency[indices][:, indices], directed=False)
        return [indices[patch_numbers == number] for number in range(count)]

    def volume_to_other_surface(self, patch: Ints) -> BallUnion:
        """Return balls that are centred on the patch's points and just touch the other surface."""
        patch = _thin_out(patch, MAX_BALLS)
        return BallUnion(self.discs.points[patch], np.abs(self.heights[patch]))


class CandidateFinder:
    """Finds the candidate regions between one case and any surface that was fitted to it."""

    def __init__(self, problem: FitProblem) -> None:
        self._problem = problem
        target = problem.target
        sample_count = len(target.points)
        self._sample_spacing = problem.spacing * np.sqrt(len(problem.model.mean) / sample_count)
        self._case_discs = _SurfaceDiscs(target.points, target.normals)
        neighbours = self._case_discs.tree.query_pairs(NEIGHBOUR_DISTANCE * self._sample_spacing, output_type="ndarray")
        entries = (np.ones(len(neighbours), bool), neighbours.T)
        self._case_adjacency = sparse.csr_array(entries, shape=(sample_count, sample_count))

    def find(self, mesh: Mesh) -> list[CandidateRegion]:
        """Return the candidate regions between the case and a fitted surface that has the model's points."""
        fitted, case = self._measure(mesh)
        return _find_candidates(fitted, case, self._problem.spacing)

    def _measure(self, mesh: Mesh) -> tuple[_MeasuredSurface, _MeasuredSurface]:
        """Return the fitted surface `mesh` and the case's surface, each with its heights above the other.

        Heights at and beyond the scan's border are set to 0, because a part that the scan cut off is not a fault.
        """
        target = self._problem.target
        fitted_heights, nearest_samples = self._case_discs.heights(mesh.points, self._sample_spacing)
        fitted_heights[~target.inside_scan(mesh.points) | target.on_border[nearest_samples]] = 0

        fitted_discs = _SurfaceDiscs(mesh.points, mesh.point_normals)
        case_heights, _ = fitted_discs.heights(target.points, MESH_DISC_RADIUS * mesh.spacing)
        case_heights[target.on_border] = 0

        fitted = _MeasuredSurface(fitted_discs, self._problem.mean_mesh.adjacency, fitted_heights)
        case = _MeasuredSurface(self._case_discs, self._case_adjacency, case_heights)
        return fitted, case


# The candidate regions.


def _find_candidates(fitted: _MeasuredSurface, case: _MeasuredSurface, spacing: float) -> list[CandidateRegion]:
    """Return all leaks, dents and cavities between the surfaces. `spacing` is the landmark spacing."""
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
        is_leak=True, volume=volume, depth=depth, thickness=np.sqrt(depth * half_width), excluded=excluded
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
    thickness = np.sqrt(depth * depth_of_floor)
    return CandidateRegion(is_leak=False, volume=volume, depth=depth, thickness=thickness, excluded=excluded)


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
    thickness = float(np.minimum(radii, -centre_heights).max())
    if thickness <= MIN_CAVITY_RADIUS * spacing:
        return None
    is_large = radii > MIN_DEPTH * spacing
    volume = BallUnion(centres[is_large], radii[is_large])
    excluded = _points_in_region(volume, fitted, case, spacing)
    return CandidateRegion(is_leak=False, volume=volume, depth=depth, thickness=thickness, excluded=excluded)


def _points_in_region(
    volume: BallUnion, fitted: _MeasuredSurface, case: _MeasuredSurface, spacing: float
) -> ExcludedPoints:
    """Return the points of both surfaces that lie in the volume or within `REGION_MARGIN` of it."""
    margin = REGION_MARGIN * spacing
    points = volume.contains(fitted.discs.points, margin)
    if not points.any():
        # A deep cavity reaches no point of the fitted surface, but its statistic needs one.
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
