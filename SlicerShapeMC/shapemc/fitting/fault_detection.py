"""Finding a segmentation's faults: suspects are left out of the fit, and must then stand out more, or be cleared."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.fitting.solver import ExcludedPoints, FitProblem, FitState
from shapemc.fitting.thin_plate import thin_plate_refinement
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh
from shapemc.models.outliers import normal_variability
from shapemc.progress import Progress, no_progress

# A region of space, as a union of balls.


_MOST_BALLS = 200
_CHUNK = 1024


@dataclass(frozen=True, eq=False)
class Zone:
    """(n, 3) centres and (n,) radii, in LPS mm."""

    centres: Floats
    radii: Floats

    @classmethod
    def of(cls, centres: Floats, radii: Floats) -> "Zone":
        """Enough of many overlapping balls."""
        step = len(radii) // _MOST_BALLS + 1
        return cls(centres[::step], radii[::step])

    def __or__(self, other: "Zone") -> "Zone":
        return Zone(np.r_[self.centres, other.centres], np.r_[self.radii, other.radii])

    def box(self, margin: float) -> Floats:
        """(2, 3) the lowest and highest corner."""
        reach = self.radii[:, None] + margin
        return np.stack([(self.centres - reach).min(axis=0), (self.centres + reach).max(axis=0)])

    def distances(self, points: Floats, most: float) -> Floats:
        """(n,) mm from each point to the zone, negative inside; infinite for those well beyond `most`."""
        (low, high), result = self.box(most), np.full(len(points), np.inf)
        near = np.arange(len(points))
        for axis in range(3):
            near = near[np.abs(points[near, axis] - (low + high)[axis] / 2) <= (high - low)[axis] / 2]
        centres = self.centres - low
        # |c − p|² is the product of (−2c, |c|², 1) and (p, 1, |p|²).
        balls = np.c_[-2 * centres, dot_products(centres, centres), np.ones(len(centres))].astype(np.float32)
        for rows in np.array_split(near, len(near) // _CHUNK + 1):
            here = (points[rows] - low).T
            spans = balls @ np.vstack([here, np.ones(len(rows)), dot_products(here.T, here.T)], dtype=np.float32)
            np.sqrt(np.abs(spans, out=spans), out=spans)
            spans -= self.radii[:, None].astype(np.float32)
            result[rows] = spans.min(axis=0)
        return result


# The gap between a fitted surface and a case, seen from each of them.


_LINK = 1.7  # sample spacings


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two surfaces: its points, their links, and their heights in mm above the other surface."""

    points: Floats
    links: sparse.csr_array
    heights: Floats
    discs: "Discs"

    def runs(self, chosen: Bools) -> Iterator[Ints]:
        """The connected groups among the chosen points."""
        rows = np.flatnonzero(chosen)
        count, groups = connected_components(self.links[rows][:, rows], directed=False)
        return (rows[groups == group] for group in range(count))

    def zone(self, rows: Ints) -> Zone:
        """The balls about these points that just reach the other surface."""
        return Zone.of(self.points[rows], np.abs(self.heights[rows]))

    def near(self, zone: Zone, margin: float) -> Bools:
        return zone.distances(self.points, margin) < margin


class Discs:
    """A surface as oriented discs."""

    def __init__(self, points: Floats, normals: Floats) -> None:
        self.tree, self._normals = kd_tree(points), normals

    def heights(self, points: Floats, radius: float) -> tuple[Floats, Ints]:
        """(n,) mm from points to the nearest discs of this radius, negative inside, and those discs."""
        spans, nearest = self.tree.query(points)
        across = dot_products(points - self.tree.data[nearest], self._normals[nearest])
        aside = (np.sqrt((spans**2 - across**2).clip(0)) - radius).clip(0)
        return np.copysign(np.hypot(across, aside), across), nearest


class Gauge:
    """Measures the gap from any mesh of the model to one scene's target. The scan's border makes none."""

    def __init__(self, scene: FitProblem) -> None:
        target, count = scene.target, len(scene.target.points)
        self.scene, self._spacing = scene, scene.unit * np.sqrt(len(scene.model.mean) / count)
        self.samples = Discs(target.points, target.normals)
        pairs = self.samples.tree.query_pairs(_LINK * self._spacing, output_type="ndarray")
        self._links = sparse.csr_array((np.ones(len(pairs), bool), pairs.T), shape=(count, count))

    def sides(self, mesh: Mesh) -> tuple[Side, Side]:
        """The mesh's side, and the case's."""
        target = self.scene.target
        above, nearest = self.samples.heights(mesh.points, self._spacing)
        above[~target.inside_scan(mesh.points) | target.on_border[nearest]] = 0
        discs = Discs(mesh.points, mesh.point_normals)
        below = discs.heights(target.points, 0.7 * mesh.spacing)[0] * ~target.on_border
        fitted = Side(mesh.points, self.scene.links, above, discs)
        return fitted, Side(target.points, self._links, below, self.samples)


# The lenses that a case and a fitted surface enclose where they part. Constants are in the scene's units.


MARGIN = 0.5  # a lens reaches this far past its zone
APART = 0.45
_LEAST_DEPTH = 0.8
_LEAST_CAVE = 1.3  # the radius of a ball that no hilum holds
_PROBES = (1.0, 2.0, 3.5)


@dataclass(frozen=True, eq=False)
class Lens:
    """A dent or a leak.

    Attributes:
        is_leak: whether the case holds too much there, rather than too little.
        zone: balls that fill it.
        depth: mm from one surface to the other.
        size: mm, the radius of a half ball that is as thick.
        doubt: what lies in or beside it.
    """

    is_leak: bool
    zone: Zone
    depth: float
    size: float
    doubt: ExcludedPoints

    def meets(self, other: "Lens") -> bool:
        return self.is_leak == other.is_leak and bool((self.doubt.samples & other.doubt.samples).any())

    def __or__(self, other: "Lens") -> "Lens":
        depth, size = max(self.depth, other.depth), max(self.size, other.size)
        return Lens(self.is_leak, self.zone | other.zone, depth, size, self.doubt | other.doubt)


def lenses(gauge: Gauge, fitted: Side, case: Side) -> Iterator[Lens]:
    """Leaks, where the case stands out; dents, where the fitted surface does; and caves, dents with a narrow mouth."""
    unit = gauge.scene.unit

    def beside(zone: Zone) -> ExcludedPoints:
        doubt = ExcludedPoints(*(side.near(zone, MARGIN * unit) for side in (fitted, case)))
        if not doubt.points.any():  # a cave lies under no point, but has a nearest
            doubt.points[lengths(fitted.points - zone.centres.mean(axis=0)).argmin()] = True
        return doubt

    def raised(side: Side) -> Iterator[tuple[Ints, float]]:
        for rows in side.runs(side.heights > APART * unit):
            if (depth := float(side.heights[rows].max())) > _LEAST_DEPTH * unit:
                yield rows, depth

    for rows, depth in raised(case):
        doubt = beside(zone := case.zone(rows))
        # On a thin neck, a leak is as thick as the ball that it holds.
        girth = max(
            -fitted.heights[doubt.points].min(), -_probe(gauge, case, rows, -case.heights[rows] / 3)[1].min(), 0
        )
        yield Lens(True, zone, depth, np.sqrt(depth * girth), doubt)

    pits, filled = list(case.runs(case.heights < -APART * unit)), np.zeros(len(case.points), bool)
    for rows, depth in raised(fitted):
        doubt = beside(zone := fitted.zone(rows))
        girth = -case.heights[doubt.samples].min(initial=0)
        for pit in (pit for pit in pits if doubt.samples[pit].mean() > 0.5):  # a dent may be deeper than it is wide
            zone |= case.zone(pit[~doubt.samples[pit]])
            doubt.samples[pit] = True
        filled |= doubt.samples
        yield Lens(False, zone, depth, np.sqrt(depth * girth), doubt)

    for pit in pits:
        rows = pit[~filled[pit]]
        if (depth := float(-case.heights[rows].min(initial=0))) < 2 * _LEAST_CAVE * unit:
            continue
        probes = (_probe(gauge, case, rows, np.minimum(step * unit, -case.heights[rows])) for step in _PROBES)
        centres, radii = map(np.concatenate, zip(*probes, strict=True))
        buried = np.minimum(radii, -fitted.discs.heights(centres, 0)[0])  # an open groove holds a ball too
        if buried.max() > _LEAST_CAVE * unit:
            zone = Zone(centres[wide := radii > _LEAST_DEPTH * unit], radii[wide])
            yield Lens(False, zone, depth, float(buried.max()), beside(zone))


def _probe(gauge: Gauge, case: Side, rows: Ints, steps: Floats) -> tuple[Floats, Floats]:
    """The places `steps` mm along the normals of some of these samples, and their heights above the case."""
    few = slice(None, None, len(rows) // 100 + 1)
    places = case.points[rows[few]] + gauge.scene.target.normals[rows[few]] * steps[few, None]
    return places, case.discs.heights(places, 0)[0]


# How much a lens between a case and a fitted surface looks like a fault.
#
# Anatomy makes lenses too, but the model can bend to them, and they are thin or long, lie where people differ, and have
# no crease round their foot. Lengths are in the scene's units unless marked.


_TOUCHING = 0.1  # the foot of a lens lies between this height and `APART`
_SUPPLE = ((1.5, 3, 500),) + ((0.7, 3, 500),) * 2 + ((0.4, 3, 1000),) * 4  # steps that doubt nothing
_ROUGH = 0.18  # a median miss
_FAULTY = 4.6  # the evidence that scores 1


@dataclass(frozen=True, eq=False)
class Suspect:
    """A lens, which from a `score` of 1 up is taken for a fault."""

    lens: Lens
    score: float


class Inspector:
    """Finds and scores the suspects of one scene, given a first estimate."""

    def __init__(self, scene: FitProblem, estimate: FitState) -> None:
        self._scene, self._gauge, self._variety = scene, Gauge(scene), normal_variability(scene.model)
        for settings in _SUPPLE:
            estimate = scene.step(estimate, *settings)
        self._supple = scene.contacts(estimate.mesh, 6000)
        self._misfit = float(np.median(self._supple.misses)) / scene.unit

    def suspects(self, estimate: FitState, mesh: Mesh, within: ExcludedPoints | None) -> list[Suspect]:
        """Those between the target and `mesh`, which lies near the estimate; if given, those that touch `within`."""
        (fitted, case), found = self._gauge.sides(mesh), []
        for lens in lenses(self._gauge, fitted, case):
            if within is None or (within.samples & lens.doubt.samples).any():
                found.append(Suspect(lens, self._score(estimate, mesh, case, lens)))
        return found

    def _score(self, estimate: FitState, mesh: Mesh, case: Side, lens: Lens) -> float:
        """The product of the signs of a fault, each to the power of its worth."""
        doubt, is_leak, size = lens.doubt, lens.is_leak, lens.size
        unit, points = self._scene.unit, _some(doubt.points, 40)
        heights = (1 if is_leak else -1) * case.heights / unit
        misses = self._supple.misses[doubt.samples[self._supple.samples]] / unit
        unexplained = np.sqrt(np.sum(misses**2) / (len(misses) + 10))
        spread = np.median(estimate.deviations(estimate.rows(points, mesh.point_normals[points])))
        crease = self._crease(_some(doubt.samples & (heights > _TOUCHING) & (heights < APART), 100), is_leak)
        roundness = _roundness(case.points[doubt.samples & (heights > _TOUCHING)])
        variety = np.median(self._variety[points])
        # A case that fits badly all over, as small or noisy ones do, must depart further.
        usual = np.sqrt(max(self._misfit, 0.1) * max(self._misfit / _ROUGH, 1) * variety)
        form = (size / unit) ** 0.3 * (0.3 + crease) ** 0.15 * roundness**0.25
        return float(unexplained / usual * np.sqrt(size / spread) * form / _FAULTY)

    def _crease(self, foot: Ints, is_leak: bool) -> float:
        """The usual curvature round the foot: of a ridge round a dent, or a groove round a leak."""
        target, unit, tree = self._scene.target, self._scene.unit, self._gauge.samples.tree
        if not len(foot):
            return 0.0
        spans, others = tree.query(target.points[foot], 24)
        steps, turns = (values[others] - values[foot, None] for values in (target.points, target.normals))
        one_sheet = (spans < 0.7 * unit) & (lengths(turns) < 1.8)
        curvatures = (-1 if is_leak else 1) * unit * dot_products(steps, turns) / np.maximum(spans, unit / 2) ** 2
        return float(np.median((curvatures * one_sheet).max(axis=1)))


def _some(chosen: Bools, most: int) -> Ints:
    rows = np.flatnonzero(chosen)
    return rows[:: len(rows) // most + 1]


def _roundness(points: Floats) -> float:
    """Width over length."""
    if len(points) < 4:
        return 0.1
    _, width, length = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)[::-1]
    return float(width / length)


# Finding a segmentation's faults: suspects are left out of the fit, and must then stand out more, or be cleared.


SAMPLES = 12_000  # of each structure
_BARS = (0.3, 0.55, 0.75, 1.0)  # the score that keeps a suspect, round by round
_SETTLING = ((1.5, 0.8, 500), (1, 0.7, 500))
_STRICT = (0.35, 0.7, 1000)


@dataclass(frozen=True, eq=False)
class Findings:
    """One structure's `faults`, the suspects that were `cleared`, and the surface as it should be.

    `patch` follows the patient and spans the faults; `estimate` is the instance beneath it.
    """

    scene: FitProblem
    estimate: FitState
    patch: Mesh
    faults: list[Suspect]
    cleared: list[Suspect]

    def without_leaks(self) -> "Findings":
        return replace(self, faults=[fault for fault in self.faults if not fault.lens.is_leak])

    def covers(self, points: Floats) -> Bools:
        """Which (n, 3) points lie in or beside a fault."""
        margin, covered = MARGIN * self.scene.unit, np.zeros(len(points), bool)
        for fault in self.faults:
            covered |= fault.lens.zone.distances(points, margin) < margin
        return covered

    def suspicion(self, points: Floats) -> Floats:
        """(n,) the score of the suspect that each point lies in, fading with distance; over 1 where it `covers`."""
        unit, result = self.scene.unit, np.zeros(len(points))
        for suspect in self.faults + self.cleared:
            spans, edge = suspect.lens.zone.distances(points, 4 * unit) / unit, min(suspect.score, 1)
            fading = np.interp(spans, [0, MARGIN, 2 * MARGIN, 4], [suspect.score, edge, edge / 3, 0])
            result = np.maximum(result, fading)
        return result


def find_faults(
    scene: FitProblem, estimate: FitState, progress: Progress = no_progress, caution: float = 1.0
) -> list[Findings]:
    """Search from a stiff estimate, with bars that are `caution` times as high.

    Each structure is searched alone. Modes that had to serve several would follow none, and take anatomy for faults.
    """
    parts, found = scene.parts(), []
    for done, part in enumerate(parts):
        report = partial(progress, "Looking for faults", done, len(parts))
        found.append(_search(part, replace(estimate, model=part.model), caution, report))
    progress("Looking for faults", len(parts), len(parts))
    return found


def _search(scene: FitProblem, estimate: FitState, caution: float, report: Callable[[], object]) -> Findings:
    inspector = Inspector(scene, estimate)
    for settings in _SETTLING:
        estimate = scene.step(estimate, *settings)
    mesh, doubt, cleared = estimate.mesh, None, []
    for bar in np.multiply(_BARS, caution):
        report()
        suspects = inspector.suspects(estimate, mesh, doubt)
        cleared += [suspect for suspect in suspects if suspect.score < bar]
        suspects = [suspect for suspect in suspects if suspect.score >= bar]
        if not suspects:
            break
        doubt = reduce(or_, (suspect.lens.doubt for suspect in suspects))
        for _ in range(2):
            estimate = scene.step(estimate, *_STRICT, doubt)
        mesh = thin_plate_refinement(scene, estimate.mesh, doubt, rounds=1)
    return Findings(scene, estimate, mesh, _merged(suspects), cleared)


def _merged(suspects: list[Suspect]) -> list[Suspect]:
    """One for each fault, which may have shown as several lenses."""
    merged: list[Suspect] = []
    for suspect in suspects:
        group = [suspect, *(other for other in merged if other.lens.meets(suspect.lens))]
        merged = [other for other in merged if other not in group]
        merged.append(Suspect(reduce(or_, (one.lens for one in group)), max(one.score for one in group)))
    return merged
