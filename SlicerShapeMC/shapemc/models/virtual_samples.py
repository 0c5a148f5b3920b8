"""Virtual samples: sparse, artificial cases that are assembled from parts of several training cases.

The method is that of Ehrhardt, Wilms and Handels, "Patch-based low-rank matrix completion for learning of shape and
motion models from few training samples" (ECCV 2016), which is "the paper" below. There are two kinds.

- For shapes (section 3.1), the points are partitioned, and each part takes its values from one of a few donor cases.
  A random subset of the points is observed.
- For images and fields on a grid (section 3.3), separate square patches are observed. Those near a random seed point
  come from one case, and the others from a second case.

Virtual samples come in batches that observe the same points, so that the solver can use matrix products.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle, repeat

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.grid import Lattice
from shapemc.geometry.partition import Partitioner
from shapemc.models.domain import Domain
from shapemc.models.matrix_completion import Batch
from shapemc.parallel import threaded_map

# The paper's settings for the lungs.
DEFAULT_PART_COUNT = 10
DEFAULT_SPARSITY = 0.3  # p, the fraction of a virtual sample that is observed

# The paper's patches are 9 pixels wide and κ = 15 pixels apart, in an image of 160 × 200 with a diagonal of 256.
PATCH_WIDTH_PER_DIAGONAL = 9 / 256
PATCH_DISTANCE_PER_WIDTH = 15 / 9

# The training cases in one virtual sample. The paper has two.
# Three fit better from about 20 cases (docs/methods/pimc.md).
DONORS = 3

# These settings were set by trial during development.
BATCH_SIZE = 32  # virtual samples
MIN_OBSERVED_POINTS = 10  # Fewer would not show how the points of a very small shape vary together.
POINT_SET_PARTITIONS = 48  # Partitions of a point set are slow to compute, so this many are reused in turn.
MAX_PARTITIONED_POINTS = 1500  # They are computed on this many points. The others join the part of their nearest.
MIN_IMAGE_POINTS = 400  # A smaller image holds too few patches, and is partitioned like a shape.
MIN_PATCH_WIDTH = 2  # in pixels. Patches of one pixel would never overlap in part.
POINTS_PER_TASK = 200_000  # A batch is assembled in tasks of about this many points.
MIN_THREADED_TASKS = 4  # Fewer tasks run faster without threads.


def virtual_samples(
    offsets: Floats, partitions: Iterator[Ints], sparsity: float, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield one batch of virtual samples for each partition (section 3.1).

    Args:
        offsets: (N, points, dims) the training cases less their mean.
        partitions: each gives the (points,) part numbers, counted from 0.
        sparsity: the fraction of the points that a batch observes.
        rng: for the observed points and the donors.
    """
    cases, points, _ = offsets.shape
    observed_count = max(int(np.ceil(sparsity * points)), MIN_OBSERVED_POINTS)
    for parts in partitions:
        observed = np.sort(rng.permutation(points)[:observed_count])
        donors = rng.integers(cases, size=(BATCH_SIZE, DONORS))
        donor_choices = rng.integers(DONORS, size=(BATCH_SIZE, parts.max() + 1))
        part_donors = np.take_along_axis(donors, donor_choices, axis=1)
        yield _assemble_batch(offsets, observed, parts[observed], part_donors)


def partitions(domain: Domain, mean: Floats, part_count: int, rng: np.random.Generator) -> Iterator[Ints]:
    """Return an endless sequence of (points,) part numbers, counted from 0, for a (points, dims) mean.

    If the domain has parts, they are repeated. Otherwise `part_count` parts are placed at random each time, because
    the borders of a fixed partition would appear in the modes as steps.
    """
    if domain.parts is not None:
        _, parts = np.unique(domain.parts, return_inverse=True)
        return repeat(parts)

    sites = domain.sites(mean)
    if domain.faces is not None and len(domain.structures) <= 1:
        surface = Partitioner(sites, domain.faces)
        if surface.sphere is not None:
            return (surface.draw(part_count, rng) for _ in count())

    # Everything else is partitioned as one point set, so that structures that touch also move together.
    subset = sites[rng.permutation(len(sites))[:MAX_PARTITIONED_POINTS]]
    point_set = Partitioner(subset)
    _, nearest = KDTree(subset).query(sites)
    subset_partitions = (point_set.draw(part_count, rng) for _ in range(POINT_SET_PARTITIONS))
    return (subset_parts[nearest] for subset_parts in cycle(subset_partitions))


@dataclass(frozen=True, eq=False)
class PatchSampler:
    """Virtual samples of an image or a field, made of square or cubic patches that never touch (section 3.3).

    Patches that are placed one by one at random leave no room for more before they reach the paper's coverage.
    So they lie on a coarse grid, which is shifted at random, and each is jittered as far as `min_distance` allows.

    Attributes:
        lattice: the pixel of each point.
        width: the width of a patch, in pixels.
        min_distance: κ, the smallest distance between the centres of two patches along an axis, in pixels.
            It is reduced to `pitch` where the coverage requires that, as in 3D.
        pitch: the spacing of the coarse grid, in pixels.
        radius: ε, the radius of the region that comes from the first case, in the unit of the positions.
    """

    lattice: Lattice
    width: int
    min_distance: int
    pitch: int
    radius: float

    @classmethod
    def for_domain(cls, domain: Domain, sparsity: float) -> "PatchSampler | None":
        """Return patches that cover about the fraction `sparsity`, or None if the domain is no 2D or 3D image."""
        positions = domain.positions
        if positions is None or len(positions) < MIN_IMAGE_POINTS:
            return None
        if domain.parts is not None or domain.faces is not None:
            return None
        dims = positions.shape[1]
        lattice = Lattice.from_positions(positions)
        if lattice is None or dims not in (2, 3):
            return None

        diagonal = float(np.linalg.norm(lattice.size))
        width = max(round(PATCH_WIDTH_PER_DIAGONAL * diagonal), MIN_PATCH_WIDTH)
        # The coverage is (width / pitch) ** dims. Take the whole-number pitch that comes nearest to the sparsity.
        lower_pitch = max(width + 1, int(width / sparsity ** (1 / dims)))
        pitch = min(lower_pitch, lower_pitch + 1, key=lambda candidate: abs((width / candidate) ** dims - sparsity))
        min_distance = min(round(PATCH_DISTANCE_PER_WIDTH * width), pitch)
        # The paper's ε is a third of the diagonal D. Points that fill a box have a total variance of D² / 12.
        radius = float(np.sqrt(4 / 3 * positions.var(axis=0).sum()))
        return cls(lattice, width=width, min_distance=min_distance, pitch=pitch, radius=radius)

    @property
    def coverage(self) -> float:
        """The fraction of the pixels that a virtual sample observes, on average."""
        return (self.width / self.pitch) ** len(self.lattice.size)

    def virtual_samples(self, offsets: Floats, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield endless batches from (N, points, dims) cases less their mean. Each batch has one layout of patches."""
        cases, points, _ = offsets.shape
        lattice = self.lattice
        image_dims = len(lattice.size)

        # This image holds the point number of each pixel, or -1. Its margin holds the patches that cross the border.
        margin = 3 * self.pitch
        point_numbers = np.full(lattice.size + 2 * margin, -1, np.int32)
        point_numbers[tuple((lattice.indices + margin).T)] = np.arange(points)
        strides = np.array(point_numbers.strides) // point_numbers.itemsize
        flat_patch = strides @ np.indices((self.width,) * image_dims).reshape(image_dims, -1)

        while True:
            corners = self.random_corners(rng)
            flat_corners = (corners + margin) @ strides
            covered_points = point_numbers.take(flat_corners[:, None] + flat_patch).ravel()
            entries = np.flatnonzero(covered_points >= 0)
            entries = entries[np.argsort(covered_points[entries])]
            observed = covered_points[entries].astype(np.intp)
            patch_numbers = entries // len(flat_patch)

            seeds = lattice.indices[rng.integers(points, size=BATCH_SIZE)]
            centres = corners + (self.width - 1) / 2
            is_near_seed = lengths((centres - seeds[:, None]) * lattice.spacing) < self.radius
            inner_case, outer_case = rng.integers(cases, size=(2, BATCH_SIZE, 1))
            yield _assemble_batch(offsets, observed, patch_numbers, np.where(is_near_seed, inner_case, outer_case))

    def random_corners(self, rng: np.random.Generator) -> Ints:
        """Return the (patches, d) first pixel of each patch of a random layout. Some patches cross the border."""
        cell_counts = self.lattice.size // self.pitch + 2
        cells = np.indices(tuple(cell_counts)).reshape(len(cell_counts), -1).T
        jitter = rng.integers(self.pitch - self.min_distance + 1, size=cells.shape)
        grid_shift = rng.integers(1, self.pitch + 1, size=len(cell_counts))
        return cells * self.pitch + jitter - grid_shift


def _assemble_batch(offsets: Floats, observed: Ints, parts: Ints, part_donors: Ints) -> Batch:
    """Return b virtual samples, in which each observed point has the values of the donor of its part.

    Args:
        offsets: (N, points, dims) the training cases less their mean.
        observed: (n,) the sorted numbers of the observed points.
        parts: (n,) the part of each of those points.
        part_donors: (b, parts) the case from which each virtual sample takes each part.
    """
    _, points, dims = offsets.shape
    batch_size = len(part_donors)
    values = np.empty((batch_size, len(observed), dims), offsets.dtype)
    samples_per_task = POINTS_PER_TASK // max(len(observed), 1) + 1

    def copy_values(first_sample: int) -> None:
        samples = slice(first_sample, first_sample + samples_per_task)
        source_rows = (part_donors[samples] * points).take(parts, axis=1)
        source_rows += observed
        # The rows are all valid. With mode="clip", NumPy writes straight into the output and not into a buffer.
        offsets.reshape(-1, dims).take(source_rows, axis=0, out=values[samples], mode="clip")

    list(threaded_map(copy_values, range(0, batch_size, samples_per_task), min_calls=MIN_THREADED_TASKS))
    rows = (observed[:, None] * dims + np.arange(dims)).ravel()
    return Batch(rows, values.reshape(batch_size, -1))
