"""Labels that race outward from their seeds."""

from collections import defaultdict

import numpy as np

from shapemc.arrays import Bools, Ints


def flooded(seeds: Ints, free: Bools, delays: Ints) -> Ints:
    """Give each `free` voxel the label of the seed that reaches it first, or 0 if none does.

    A front waits `delays` ticks (at least 1) in each voxel. This is Dijkstra's algorithm with one
    bucket a tick (Dial's), so a whole front moves in a few array operations.
    """
    labels, free, delays = np.pad(seeds, 1), np.pad(free & (seeds == 0), 1), np.pad(delays, 1)
    steps = np.outer(np.array(labels.strides) // labels.itemsize, [-1, 1]).ravel()
    owner, is_free = labels.ravel(), free.ravel()
    at_edge = np.logical_or.reduce([np.roll(is_free, step) for step in steps])
    buckets: defaultdict[int, list[Ints]] = defaultdict(list, {0: [np.flatnonzero(at_edge & (owner > 0))]})
    while buckets:
        now = min(buckets)
        front, reached = np.concatenate(buckets.pop(now)), []
        for step in steps:
            voxels = front[is_free.take(front + step)] + step
            is_free[voxels] = False
            owner[voxels] = owner.take(voxels - step)
            reached.append(voxels)
        voxels = np.concatenate(reached)
        waits = delays.take(voxels)
        for wait in np.flatnonzero(np.bincount(waits)).tolist():
            buckets[now + wait].append(voxels[waits == wait])
    return labels[1:-1, 1:-1, 1:-1]
