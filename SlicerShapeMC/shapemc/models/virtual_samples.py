"""Virtual samples: sparse patches of several training samples, fused part by part (Algorithm 1)."""

from collections.abc import Iterator
from itertools import count, cycle, repeat

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints
from shapemc.geometry.regions import Partitioner
from shapemc.models.completion import Batch
from shapemc.models.domain import Domain
from shapemc.models.threads import threaded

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
