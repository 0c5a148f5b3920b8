"""The domain of a model: where its values are, and which anatomy they belong to."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from shapemc.arrays import Floats, Ints

if TYPE_CHECKING:
    from shapemc.geometry.mesh import Mesh

DomainKind = Literal["surface", "points", "motion", "field"]

CUBIC_MM_PER_LITRE = 1e6


@dataclass(frozen=True)
class Structure:
    """One anatomical structure, whose points are numbered consecutively.

    Attributes:
        name: the structure's name, such as "Right lung".
        start: the number of its first point.
        stop: one more than the number of its last point.
        labels: the label values that it was read from, if it came from label maps.
    """

    name: str
    start: int
    stop: int
    labels: tuple[int, ...] = ()

    @property
    def rows(self) -> slice:
        """The structure's rows in a (points, dims) shape."""
        return slice(self.start, self.stop)


@dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """What all cases of a cohort, and all instances of a model, have in common.

    Every field is optional. A domain without any is a point set.

    Args:
        faces: (triangles, 3) point numbers.
        parts: (points,) a part number for each point, if the user gave a partition.
        positions: (points, d) where the values are, if they are displacements or intensities and not coordinates.
        atlas: (points, 3) the template surface that was registered to each case, in LPS mm.
        structures: the anatomical structures, in the order of their points.
        hull: (vertices, 3) the atlas's organ surfaces around the positions of a motion model, in LPS mm.
        hull_faces: (triangles, 3) the vertex numbers of those surfaces.
        hull_parts: (vertices,) the number of each vertex's structure.

    Example:
        >>> model = shapemc.load("out")
        >>> model.domain.kind
        'surface'
        >>> meshes = model.domain.meshes(model.instance([2.0]))
        >>> shapemc.Domain(positions=np.arange(5.0)[:, None])
        Domain(field, 5 positions)
    """

    faces: Ints | None = None
    parts: Ints | None = None
    positions: Floats | None = None
    atlas: Floats | None = None
    structures: tuple[Structure, ...] = ()
    hull: Floats | None = None
    hull_faces: Ints | None = None
    hull_parts: Ints | None = None

    def __repr__(self) -> str:
        details: list[str] = [self.kind]
        if self.positions is not None:
            details.append(f"{len(self.positions)} positions")
        if self.faces is not None:
            details.append(f"{len(self.faces)} faces")
        details.extend(repr(structure.name) for structure in self.structures)
        return f"Domain({', '.join(details)})"

    @property
    def kind(self) -> DomainKind:
        """What the values on this domain describe.

        - "surface": the coordinates of a triangle mesh.
        - "points": values without faces or positions, such as the coordinates of landmarks or contours.
        - "motion": displacements in mm at fixed positions inside organs, whose surfaces are the `hull`.
        - "field": any other values at fixed positions, such as the intensities of an image.

        A domain does not know how many values each point has. `holds_coordinates` tells shapes from scalars.
        """
        if self.positions is None:
            return "points" if self.faces is None else "surface"
        has_organ_surfaces = self.hull is not None and self.hull_faces is not None
        return "motion" if has_organ_surfaces else "field"

    def holds_coordinates(self, dims: int) -> bool:
        """Return whether `dims` values at each point are coordinates, and not displacements or intensities."""
        return self.kind in ("surface", "points") and dims > 1

    def sites(self, mean: Floats) -> Floats:
        """Return the (points, d) locations of the values, given their (points, dims) mean.

        Fields are located at their positions, and shapes on the mean shape. Other scalars lie evenly along a line.
        """
        if self.positions is not None:
            return self.positions
        if self.holds_coordinates(mean.shape[1]):
            return mean
        return np.arange(len(mean), dtype=float)[:, None]

    def meshes(self, shape: "Floats | Mesh") -> list["Mesh"]:
        """Return a (points, 3) shape as one mesh for each structure. The list is empty if there are no faces."""
        from shapemc.geometry.mesh import Mesh  # It imports SciPy, which loading and sampling a model do not need.

        if self.faces is None:
            return []
        points = shape.points if isinstance(shape, Mesh) else shape
        first_corners = self.faces[:, 0]
        meshes = []
        for structure in self.structures or (Structure("", 0, len(points)),):
            in_structure = (first_corners >= structure.start) & (first_corners < structure.stop)
            meshes.append(Mesh(points[structure.rows], self.faces[in_structure] - structure.start))
        return meshes

    def litres(self, shape: "Floats | Mesh") -> float:
        """Return the volume inside a (points, 3) shape in litres, or NaN if there are no faces."""
        if self.faces is None:
            return np.nan
        return abs(sum(mesh.volume for mesh in self.meshes(shape))) / CUBIC_MM_PER_LITRE
