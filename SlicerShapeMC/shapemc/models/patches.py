"""Virtual samples of images and fields: detached patches, from one case near a seed and from another elsewhere."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.lattice import Lattice
from shapemc.models.completion import Batch
from shapemc.models.domain import Domain
from shapemc.models.virtual_samples import BATCH_SIZE, fused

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
        lattice, dims = Lattice.of(positions), positions.shape[1]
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
