"""Where a model's values sit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shapemc.arrays import Floats, Ints

if TYPE_CHECKING:
    from shapemc.geometry.mesh import Mesh


@dataclass(frozen=True)
class Structure:
    """A named run of points, and the label values that it was taken from, if any."""

    name: str
    start: int
    stop: int
    labels: tuple[int, ...] = ()

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True, eq=False)
class Domain:
    """What the samples share. Every field may be absent, which leaves a bare point set.

    Attributes:
        faces: (t, 3) triangles.
        parts: (points,) a given part number for each point.
        positions: (points, d) where the values sit, when they are not coordinates themselves.
        atlas: (points, 3) the template surface that was deformed onto each case, in LPS mm.
        structures: the anatomy that each run of points belongs to.
        hull: (vertices, 3) for values inside organs, as in a motion model: the atlas's surfaces around them.
        hull_faces: (t, 3) their triangles.
        hull_parts: (vertices,) the number of each vertex's structure.
    """

    faces: Ints | None = None
    parts: Ints | None = None
    positions: Floats | None = None
    atlas: Floats | None = None
    structures: tuple[Structure, ...] = ()
    hull: Floats | None = None
    hull_faces: Ints | None = None
    hull_parts: Ints | None = None

    def holds_coordinates(self, dims: int) -> bool:
        """Whether samples with `dims` values at each point are shapes, rather than displacements or intensities."""
        return self.positions is None and dims > 1

    def sites(self, mean: Floats) -> Floats:
        """(points, d) where the values sit: at the positions, on the mean shape, or else evenly along a line."""
        if self.positions is not None:
            return self.positions
        return mean if self.holds_coordinates(mean.shape[1]) else np.arange(len(mean), dtype=float)[:, None]

    def meshes(self, shape: Floats) -> list["Mesh"]:
        """A (points, 3) shape as one mesh for each structure; none without faces."""
        from shapemc.geometry.mesh import Mesh  # with SciPy, which loading and sampling a model do not need

        if self.faces is None:
            return []
        first = self.faces[:, 0]
        runs = [(s.start, s.stop) for s in self.structures] or [(0, len(shape))]
        return [Mesh(shape[a:b], self.faces[(first >= a) & (first < b)] - a) for a, b in runs]

    def litres(self, shape: Floats) -> float:
        """The volume inside a (points, 3) shape; NaN without faces."""
        return np.nan if self.faces is None else abs(sum(mesh.volume for mesh in self.meshes(shape))) / 1e6
