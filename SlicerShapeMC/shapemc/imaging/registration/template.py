"""The moving side of a registration."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from shapemc.arrays import Bools, Floats, Ints
from shapemc.geometry.intersections import crossing_faces
from shapemc.geometry.mesh import Mesh, joined
from shapemc.imaging.outline import Outline
from shapemc.imaging.registration.target import Target


@dataclass(frozen=True, eq=False)
class Template:
    """One mesh for each structure, all moved by one deformation."""

    meshes: tuple[Mesh, ...]

    @cached_property
    def mesh(self) -> Mesh:
        """All structures, in order."""
        return joined(self.meshes)

    @cached_property
    def structures(self) -> Ints:
        """(points,) the number of each point's structure."""
        return np.repeat(np.arange(len(self.meshes)), [len(mesh.points) for mesh in self.meshes])

    @cached_property
    def samples(self) -> Target:
        """Enough samples to find a pose with."""
        return Target.of([Outline(mesh, np.zeros(len(mesh.points), bool)) for mesh in self.meshes], 4000).thinned(400)

    @cached_property
    def membrane(self) -> sparse.csr_array:
        """The graph Laplacian L, for which dᵀ L d is how much the moves d stretch the surface."""
        return sparse.csr_array(sparse.csgraph.laplacian(self.mesh.adjacency / 2), dtype=np.float32)

    @cached_property
    def is_clean(self) -> bool:
        return not self.crossing_points(self.mesh.points).any()

    def at(self, points: Floats) -> "Template":
        """The same meshes on other (points, 3)."""
        return Template(tuple(mesh.at(points[self.structures == i]) for i, mesh in enumerate(self.meshes)))

    def crossing_points(self, points: Floats) -> Bools:
        """(points,) where a structure, moved to `points`, would cut itself."""
        crossing = np.concatenate([crossing_faces(mesh) for mesh in self.at(points).meshes])
        return np.bincount(self.mesh.faces[crossing].ravel(), minlength=len(points)) > 0
