"""What a user drew on a structure, and its matching with a fitted surface.

Painted slices, curves and clicked points all become a `Drawing`: points that lie on the structure's surface.
A painted slice says two more things. Its outline has an outward direction, and the surface crosses its plane nowhere
but at the outline.

Lengths are in landmark spacings (see `solver`) unless marked as mm. The constants were set by trial, on the
development cases of benchmarks/fitting.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import barycentric_points, closest_barycentric_weights, kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.masks import Mask
from shapemc.imaging.painted_slices import outlines_of, slice_normal
from shapemc.registration.matching import STRUCTURE_SEPARATION

OUTLINE_NOISE = 0.25  # pixels; about the standard deviation of a uniform rounding error
NORMAL_SCALE = 2.0  # the weight of normals in the search for partners
CANDIDATE_FACES = 4
MIN_OFFSET_COSINE = 0.7  # between an offset and the normal
MIN_OFFSET = 0.05  # a shorter offset has no meaningful direction
NORMAL_BINNING = 0.7  # a component of a normal rounds to ±1 if the normal is within 45° of that axis
MIN_THINNING_FACTOR = 1.1
MIN_STRAY_DISTANCE = 1.0  # a crossing of a plane that is this far from the outline is pulled towards it
STRAY_GAP_SHARE = 0.4  # it is asked to move along its normal by at least this share of its distance,
MAX_STRAY_GAP = 1.5  # or by this length if that is less


class PaintedPlane(NamedTuple):
    """The plane of a painted slice, and the outline in it.

    Attributes:
        structure: the number of the structure that was painted.
        origin: (3,) a point of the plane, in LPS mm.
        normal: (3,) its unit normal.
        outline: a k-d tree of the points of the outline.
        outward: (n, 3) the outward unit vector at each of those points.
    """

    structure: int
    origin: Floats
    normal: Floats
    outline: KDTree
    outward: Floats


class DrawingMatches(NamedTuple):
    """Positions on a mesh, each of which should move to one point of a drawing.

    Attributes:
        corners: (n, 3) the mesh's points around each position.
        weights: (n, 3) their barycentric weights.
        normals: (n, 3) the mesh's outward unit normal there.
        gaps: (n,) how far each position must move along its normal, in mm.
    """

    corners: Ints
    weights: Floats
    normals: Floats
    gaps: Floats

    @property
    def nearest_points(self) -> Ints:
        """(n,) the point of the mesh that is nearest to each position."""
        return self.corners[np.arange(len(self.corners)), self.weights.argmax(axis=1)]

    def interpolate(self, values: Floats) -> Floats:
        """Return (points, d) values of the mesh at the n positions."""
        return barycentric_points(self.weights, values[self.corners])


@dataclass(frozen=True, eq=False)
class Drawing:
    """Points that were drawn on the surface of a case, in LPS mm.

    Attributes:
        points: (n, 3) positions.
        normals: (n, 3) outward unit vectors in the planes of the slices, or zeros for curves and clicks.
        structures: (n,) the number of the structure that each point lies on, or None if that is not known.
        planes: the planes of the painted slices.
        scan: the grid on which the slices were painted. A plane says nothing beyond it.
        noise: the standard deviation in mm of a point's position, as far as it is known.
    """

    points: Floats
    normals: Floats
    structures: Ints | None = None
    planes: tuple[PaintedPlane, ...] = ()
    scan: Grid | None = None
    noise: float = 0.0

    @classmethod
    def from_points(cls, points: Floats) -> "Drawing":
        """Return the drawing of (n, 3) clicked points, or of points along curves."""
        return cls(points, np.zeros_like(points))

    @classmethod
    def from_slices(cls, slices_by_structure: Sequence[Sequence[Mask]], scan: Grid) -> "Drawing":
        """Return the drawing of the painted slices of each structure."""
        outlines = []
        planes = []
        pixel_sizes = []
        for structure, slices in enumerate(slices_by_structure):
            for painted, outline in zip(slices, outlines_of(slices, scan), strict=True):
                if len(outline.points):
                    outlines.append(outline)
                    origin = painted.grid.to_world.offset
                    tree = kd_tree(outline.points)
                    planes.append(PaintedPlane(structure, origin, slice_normal(painted), tree, outline.normals))
                    pixel_sizes.append(painted.grid.spacing[:2].mean())
        return cls(
            points=np.concatenate([np.empty((0, 3)), *(outline.points for outline in outlines)]),
            normals=np.concatenate([np.empty((0, 3)), *(outline.normals for outline in outlines)]),
            structures=np.repeat([plane.structure for plane in planes], [len(outline.points) for outline in outlines]),
            planes=tuple(planes),
            scan=scan,
            noise=OUTLINE_NOISE * float(max(pixel_sizes, default=0.0)),
        )

    @cached_property
    def centre(self) -> Floats:
        """(3,) the centre of the bounding box of the points."""
        return (self.points.min(axis=0) + self.points.max(axis=0)) / 2

    def without_planes(self) -> "Drawing":
        """Return the drawing without what its slices say about where the surface is not."""
        return replace(self, planes=())

    def turned(self, matrix: Floats) -> "Drawing":
        """Return the drawing after a rotation or a reflection by a (3, 3) matrix, which keeps its centre in place."""
        turn = Affine(matrix, self.centre - matrix @ self.centre)
        planes = [
            PaintedPlane(structure, turn(origin), matrix @ normal, kd_tree(turn(outline.data)), outward @ matrix.T)
            for structure, origin, normal, outline, outward in self.planes
        ]
        scan = None if self.scan is None else Grid(self.scan.size, self.scan.to_world.then(turn))
        return replace(self, points=turn(self.points), normals=self.normals @ matrix.T, planes=tuple(planes), scan=scan)

    def thinned(self, spacing: float, max_count: int) -> "Drawing":
        """Return the drawing with its points about `spacing` mm apart, or farther if there would be too many."""
        while True:
            # One point is kept in each cube. The two sides of a thin part, and two structures, are kept apart.
            cells = [np.floor((self.points - self.centre) / spacing), np.rint(self.normals * NORMAL_BINNING)]
            if self.structures is not None:
                cells.append(self.structures[:, None])
            keys = np.ravel_multi_index(*_as_multi_index(np.hstack(cells)))
            kept = np.sort(np.unique(keys, return_index=True)[1])
            if len(kept) <= max_count:
                structures = None if self.structures is None else self.structures[kept]
                return replace(self, points=self.points[kept], normals=self.normals[kept], structures=structures)
            spacing *= max(np.sqrt(len(kept) / max_count), MIN_THINNING_FACTOR)

    def match(self, mesh: Mesh, point_structures: Ints, spacing: float) -> DrawingMatches:
        """Match the drawing with a mesh, whose (points,) belong to these structures. `spacing` is in mm.

        The first matches are those of the drawing's points, in their order. The others are the places where the mesh
        crosses a painted plane far from its outline.
        """
        parts = [self._match_points(mesh, point_structures, spacing)]
        for plane in self.planes:
            parts.append(self._match_stray_crossings(plane, mesh, point_structures, spacing))
        return DrawingMatches._make(np.concatenate(field) for field in zip(*parts, strict=True))

    def _match_points(self, mesh: Mesh, point_structures: Ints, spacing: float) -> DrawingMatches:
        """Return the closest position on the mesh to each point, among the faces that face the same way."""
        face_features = mesh.face_centres
        features = self.points
        if self.structures is not None:
            scale = NORMAL_SCALE * spacing
            face_features = np.hstack([face_features, scale * unit_vectors(mesh.face_vectors)])
            face_features[:, 3] += STRUCTURE_SEPARATION * scale * point_structures[mesh.faces[:, 0]]
            features = np.hstack([features, scale * self.normals])
            features[:, 3] += STRUCTURE_SEPARATION * scale * self.structures

        _, candidates = kd_tree(face_features).query(features, CANDIDATE_FACES)
        corners = mesh.faces[candidates]
        weights = closest_barycentric_weights(self.points[:, None], mesh.points[corners])
        offsets = self.points[:, None] - barycentric_points(weights, mesh.points[corners])
        best = (np.arange(len(features)), lengths(offsets).argmin(axis=1))
        normals = unit_vectors(barycentric_points(weights[best], mesh.point_normals[corners[best]]))
        if self.structures is None:
            # A point beside a sharp edge has no gap along the normal, so it is approached directly.
            directions = unit_vectors(offsets[best])
            cosines = dot_products(directions, normals)
            is_beside = (np.abs(cosines) < MIN_OFFSET_COSINE) & (lengths(offsets[best]) > MIN_OFFSET * spacing)
            normals[is_beside] = directions[is_beside]
        return DrawingMatches(corners[best], weights[best], normals, dot_products(offsets[best], normals))

    def _match_stray_crossings(
        self, plane: PaintedPlane, mesh: Mesh, point_structures: Ints, spacing: float
    ) -> DrawingMatches:
        """Return the places where the mesh crosses the plane far from the outline, matched with the outline."""
        heights = (mesh.points - plane.origin) @ plane.normal
        is_above = heights > 0
        starts, ends = mesh.faces[:, 0], mesh.faces[:, 1]
        crosses = is_above[starts] & ~is_above[ends] & (point_structures[starts] == plane.structure)
        corners = mesh.faces[crosses]
        fractions = heights[corners[:, 0]] / (heights[corners[:, 0]] - heights[corners[:, 1]])
        weights = np.column_stack([1 - fractions, fractions, np.zeros(len(corners))])
        positions = barycentric_points(weights, mesh.points[corners])

        distances, nearest = plane.outline.query(positions)
        is_stray = distances > MIN_STRAY_DISTANCE * spacing
        if self.scan is not None and is_stray.any():
            is_stray &= self.scan.border_distances(positions).min(axis=(1, 2)) > 0
        corners = corners[is_stray]
        weights = weights[is_stray]
        normals = unit_vectors(barycentric_points(weights, mesh.point_normals[corners]))
        offsets = plane.outline.data[nearest[is_stray]] - positions[is_stray]
        # A crossing inside the paint must move outward, and one outside it inward. The offset along the normal alone
        # does not say so where the surface is nearly parallel to the plane, as a lung's base is to an axial slice.
        signs = np.sign(dot_products(offsets, plane.outward[nearest[is_stray]]))
        min_gaps = np.minimum(STRAY_GAP_SHARE * distances[is_stray], MAX_STRAY_GAP * spacing)
        gaps = signs * np.maximum(signs * dot_products(offsets, normals), min_gaps)
        return DrawingMatches(corners, weights, normals, gaps)


def _as_multi_index(cells: Floats) -> tuple[tuple[Ints, ...], tuple[int, ...]]:
    """Return (n, d) whole numbers as indices from 0, and the shape of an array that holds them."""
    indices = (cells - cells.min(axis=0)).astype(np.int64)
    return tuple(indices.T), tuple((indices.max(axis=0) + 1).tolist())
