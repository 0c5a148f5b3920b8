"""The patch-based model of Ehrhardt, Wilms and Handels (ECCV 2016): virtual samples, completed by PIMC."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, cycle, repeat

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.grid import Lattice
from shapemc.geometry.partition import Partitioner
from shapemc.models.domain import Domain
from shapemc.models.matrix_completion import Batch, Completion
from shapemc.models.missing_points import continued
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor, principal_axes, sample_factor
from shapemc.models.pose import remove_poses, removed_poses
from shapemc.parallel import threaded
from shapemc.progress import Progress, no_progress

# Virtual samples: sparse patches of several training samples, fused part by part (Algorithm 1).


BATCH_SIZE = 32
DONORS = 3  # training samples in each virtual sample
LEAST_SEEN = 10  # points; fewer would not show how a tiny shape's points vary together
REGION_DRAWS = 48  # regions cost far more to draw than cells, so they are reused
REGION_POINTS = 1500  # regions are drawn on this many points, and the others follow their nearest
_GATHERED = 200_000  # points at a time


def partitions(domain: Domain, mean: Floats, part_count: int, rng: np.random.Generator) -> Iterator[Ints]:
    """Endless (points,) part numbers from 0: the domain's own, or else parts that are placed anew each time.

    Several structures are cut as one cloud of points, so that surfaces that touch move together.
    """
    if domain.parts is not None:
        return repeat(np.unique(domain.parts, return_inverse=True)[1])
    sites = domain.sites(mean)
    if domain.faces is not None and len(domain.structures) <= 1:
        surface = Partitioner(sites, domain.faces)
        if surface.sphere is not None:
            return (surface.draw(part_count, rng) for _ in count())
    few = sites[rng.permutation(len(sites))[:REGION_POINTS]]
    cloud, nearest = Partitioner(few), KDTree(few).query(sites)[1]
    return (parts[nearest] for parts in cycle(cloud.draw(part_count, rng) for _ in range(REGION_DRAWS)))


def virtual_samples(
    offsets: Floats, partitions: Iterator[Ints], sparsity: float, rng: np.random.Generator
) -> Iterator[Batch]:
    """A batch for each partition, from centred (N, points, dims) samples.

    Each virtual sample draws its donors and gives each part to one of them. The batch shows a share `sparsity`
    of the points.
    """
    cases, points, _ = offsets.shape
    shown = max(int(np.ceil(sparsity * points)), LEAST_SEEN)
    for parts in partitions:
        chosen = np.sort(rng.permutation(points)[:shown])
        donors = rng.integers(cases, size=(BATCH_SIZE, DONORS))
        owners = np.take_along_axis(donors, rng.integers(DONORS, size=(BATCH_SIZE, parts.max() + 1)), axis=1)
        yield fused(offsets, chosen, parts[chosen], owners)


def fused(offsets: Floats, chosen: Ints, parts: Ints, owners: Ints) -> Batch:
    """The (n,) sorted points `chosen` of (N, points, dims) samples, each from the (b, parts) owner of its (n,) part."""
    _, points, dims = offsets.shape
    values = np.empty((len(owners), len(chosen), dims), offsets.dtype)
    step = _GATHERED // max(len(chosen), 1) + 1

    def gather(first: int) -> None:
        sources = (owners[first : first + step] * points).take(parts, axis=1)
        sources += chosen
        offsets.reshape(-1, dims).take(sources, axis=0, out=values[first : first + step], mode="clip")  # unbuffered

    list(threaded(gather, range(0, len(owners), step), least=4))
    return Batch((chosen[:, None] * dims + np.arange(dims)).ravel(), values.reshape(len(owners), -1))


# Virtual samples of images and fields: detached patches, from one case near a seed and from another elsewhere.


_LEAST_POINTS = 400  # fewer hold too few patches


@dataclass(frozen=True, eq=False)
class Patches:
    """Squares or cubes on a lattice, in the paper's proportions: 9 pixels wide and κ = 15 apart at 160 × 200.

    Patches placed one by one at random jam below the paper's coverage. So they sit on a coarser lattice, which is
    shifted at random, and each is jittered within what κ allows.

    Attributes:
        width: of a patch, in pixels.
        least_gap: κ, between the centres, in pixels. It shrinks to the pitch where the coverage demands it, as
            in 3D; patches never touch.
        pitch: of the coarser lattice, in pixels.
        radius: ε, in the positions' unit.
    """

    lattice: Lattice
    width: int
    least_gap: int
    pitch: int
    radius: float

    @classmethod
    def of(cls, domain: Domain, sparsity: float) -> "Patches | None":
        """Patches that cover `sparsity` of the domain, or as much as they can; None unless it is a 2D or 3D image."""
        positions = domain.positions
        if positions is None or domain.parts is not None or domain.faces is not None or len(positions) < _LEAST_POINTS:
            return None
        lattice, dims = Lattice.from_positions(positions), positions.shape[1]
        if lattice is None or dims not in (2, 3):
            return None
        width = max(round(9 / 256 * float(np.linalg.norm(lattice.size))), 2)  # single pixels would never overlap
        pitch = max(width + 1, int(width / sparsity ** (1 / dims)))
        pitch = min(pitch, pitch + 1, key=lambda tried: abs((width / tried) ** dims - sparsity))
        radius = float(np.sqrt(4 / 3 * positions.var(axis=0).sum()))  # a third of the diagonal, if they fill their box
        return cls(lattice, width, min(round(5 / 3 * width), pitch), pitch, radius)

    @property
    def coverage(self) -> float:
        """The share of the pixels that a virtual sample shows, on average."""
        return (self.width / self.pitch) ** len(self.lattice.size)

    def corners(self, rng: np.random.Generator) -> Ints:
        """(patches, d) the first pixel of each patch of one layout. Some reach past the image."""
        counts = self.lattice.size // self.pitch + 2
        cells = np.indices(tuple(counts)).reshape(len(counts), -1).T
        jitter = rng.integers(self.pitch - self.least_gap + 1, size=cells.shape)
        return cells * self.pitch + jitter - rng.integers(1, self.pitch + 1, size=len(counts))

    def virtual_samples(self, offsets: Floats, rng: np.random.Generator) -> Iterator[Batch]:
        """Endless batches from centred (N, points, dims) samples. Those of one batch share their layout."""
        (cases, points, _), lattice = offsets.shape, self.lattice
        margin = 3 * self.pitch
        numbers = np.full(lattice.size + 2 * margin, -1, np.int32)
        numbers[tuple((lattice.indices + margin).T)] = np.arange(points)
        strides = np.array(numbers.strides) // numbers.itemsize
        within = strides @ np.indices((self.width,) * len(strides)).reshape(len(strides), -1)
        while True:
            corners = self.corners(rng)
            shown = numbers.take(((corners + margin) @ strides)[:, None] + within).ravel()
            order = np.flatnonzero(shown >= 0)
            order = order[np.argsort(shown[order])]
            chosen, patch = shown[order].astype(np.intp), order // len(within)
            seeds = lattice.indices[rng.integers(points, size=BATCH_SIZE)]
            near = lengths((corners + (self.width - 1) / 2 - seeds[:, None]) * lattice.spacing) < self.radius
            first, second = rng.integers(cases, size=(2, BATCH_SIZE, 1))
            yield fused(offsets, chosen, patch, np.where(near, first, second))


# The patch-based model of Ehrhardt, Wilms and Handels (ECCV 2016): virtual samples, completed by PIMC.


EXTRA_MODES = 30  # δ
SINGLE_PRECISION = 1_000_000  # values in a sample from which halving time and memory is worth the rounding
MEMORY = 0.2  # the past weighs as this share of its virtual samples, so those completed by a poor basis fade


def learn_pimc(
    samples: Floats,
    domain: Domain,
    rank: int | None,
    *,
    seed: int = 0,
    part_count: int = 10,
    sparsity: float = 0.3,
    sample_count: int | None = None,
    progress: Progress = no_progress,
) -> Model:
    """Learn from aligned (N, points, dims) samples, in which NaN marks what was not observed.

    Args:
        rank: the most modes to keep; by default those that hold 95% of the samples' variance, and 30 more.
        part_count: how many parts to cut the shape into, unless the domain has parts of its own, or is an image.
        sparsity: the share of each virtual sample that is observed.
        sample_count: how many virtual samples to stream; by default enough to see each value at least 2,000 times.

    Example:
        >>> model = learn_pimc(lungs, Domain(faces=faces), rank=41)
    """
    rng = np.random.default_rng(seed)
    mean, offsets = _centred(samples, domain)
    factor = offsets.reshape(len(samples), -1).T / (len(samples) - 1) ** 0.5
    # A new case lies further from the samples' mean than they do: its variance is (1 + 1/N) times theirs.
    # Continued parts vary less than real ones, so the variance is that of what was seen, unless too little was.
    seen = _squares(sample_factor(samples)[1]) if np.isnan(samples[..., 0]).any() else 0.0
    total = max(_squares(factor), seen) * (1 + 1 / len(samples))
    if rank is None:
        rank = _default_rank(factor, sparsity)
    if domain.parts is not None or part_count == 1:  # fixed parts can only be recombined in so many ways
        rank = min(rank, (len(samples) - 1) * (1 if domain.parts is None else len(np.unique(domain.parts))))
    rank = min(rank, mean.size)
    if sample_count is None:
        sample_count = round(max(2000, 10 * rank) / min(max(sparsity, 0.02), 0.3))  # denser ones still need partitions
    if patches := Patches.of(domain, sparsity):
        batches, settings = patches.virtual_samples(offsets, rng), {"coverage": patches.coverage}
    else:
        batches, settings = virtual_samples(offsets, partitions(domain, mean, part_count, rng), sparsity, rng), {}
    poses = removed_poses(samples, domain)  # fused parts shift and turn the whole, which aligned cases never do
    solver = stream(batches, factor, rank + poses.shape[2], sample_count, progress)

    modes = solver.basis
    modes *= np.sqrt(solver.variances)
    remove_poses(poses, modes)
    model = model_from_factor(mean, modes, domain, rank, solver.noise, reuse=True)
    # Seams take a part of the virtual samples' variance. The modes get the share that they hold of the real ones'.
    held = _squares(model.basis.T @ factor) / _squares(factor)
    variances = model.variances * (held * total / model.variances.sum())
    return replace(model, variances=variances, settings={"sample_count": sample_count, **settings})


def stream(batches: Iterator[Batch], factor: Floats, rank: int, sample_count: int, progress: Progress) -> Completion:
    """Complete `sample_count` virtual samples from any source, starting from the (m, N) sample covariance factor."""
    solver = Completion(factor, rank, noise=0.1 * _squares(factor) / len(factor))
    for done in range(0, sample_count, BATCH_SIZE):
        progress("Completing virtual samples", done, sample_count)
        solver.update(next(batches), memory=BATCH_SIZE / 2 + MEMORY * done)
    progress("Completing virtual samples", sample_count, sample_count)
    return solver


def _centred(samples: Floats, domain: Domain) -> tuple[Floats, Floats]:
    """The (points, dims) mean, and the (N, points, dims) offsets from it, without gaps."""
    whole = continued(samples, domain)
    mean = whole.mean(axis=0)
    return mean, (whole - mean).astype(np.float32 if mean.size >= SINGLE_PRECISION else float, order="C", copy=False)


def _squares(factor: Floats) -> float:
    return float(np.einsum("ij,ij->", factor, factor, dtype=float))


def _default_rank(factor: Floats, sparsity: float) -> int:
    """Eq. 2 with τ = 0.95, and extra modes while they stay well below the values that a virtual sample shows."""
    variances = principal_axes(factor.T @ factor)[0]
    classical = int(np.searchsorted(np.cumsum(variances), 0.95 * variances.sum())) + 1
    return max(classical, min(classical + EXTRA_MODES, int(2 / 3 * sparsity * len(factor))))
