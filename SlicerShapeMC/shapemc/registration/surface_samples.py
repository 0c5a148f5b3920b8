"""The two sides of a surface registration.

The fixed side, or target, is a case's surface as evenly spread points with normals: `SurfaceSamples`.
The moving side is a triangle mesh for each structure: `Template`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from shapemc.arrays import Bools, Floats, Ints, unit_vectors
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.deformation import repeat_on_diagonal
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.geometry.remesh import remesh
from shapemc.imaging.surfaces import StructureSurface
from shapemc.parallel import threaded_map
from shapemc.registration.thin_parts import intersecting_faces_in_thin_parts

# Numbers of samples on each structure, set by trial during development.
DEFAULT_SAMPLES = 24_000  # of a target
TEMPLATE_SAMPLES = 4000  # of a template
POSE_SAMPLES = 400  # the subset of either side that is enough to find a pose

# The coarse copy of a template. Both numbers were set by trial during development.
COARSE_POINTS = 500  # of each structure
MIN_COARSE_POINTS_PER_PART = 50  # for each connected piece and each handle

# The steps of the R2 low-discrepancy sequence in the unit square: 1/ρ and 1/ρ², where ρ is the plastic number.
R2_STEPS = np.array([0.7548776662466927, 0.5698402909980532])


@dataclass(frozen=True, eq=False)
class SurfaceSamples:
    """Points with normals on the surfaces of a case's structures.

    Each sample stands for the same fraction of its structure's area. The samples are sorted by structure and then by
    position, so that every n-th sample is again an even sampling.

    Attributes:
        points: (n, 3) positions in LPS mm.
        normals: (n, 3) outward unit normals.
        structures: (n,) the number of the structure that each sample lies on, from 0.
        on_border: (n,) true for the samples on the scan's border, where the surface is a cut and not anatomy.
        scan: the grid of the scan if it cuts a structure off, and otherwise None.
    """

    points: Floats
    normals: Floats
    structures: Ints
    on_border: Bools
    scan: Grid | None

    @classmethod
    def from_surfaces(cls, surfaces: Sequence[StructureSurface], count: int = DEFAULT_SAMPLES) -> "SurfaceSamples":
        """Return `count` samples of each surface. They are stored in single precision, to save memory."""
        points, normals, on_border = zip(*(_sample_surface(surface, count) for surface in surfaces), strict=True)
        scans = [surface.scan for surface in surfaces if surface.scan is not None]
        return cls(
            points=np.concatenate(points).astype(np.float32),
            normals=np.concatenate(normals).astype(np.float32),
            structures=np.repeat(np.arange(len(surfaces), dtype=np.int16), count),
            on_border=np.concatenate(on_border),
            scan=scans[0] if scans else None,
        )

    @cached_property
    def size(self) -> float:
        """The root mean square distance of the samples from their centroid, in mm."""
        return rms_radius(self.points)

    def subsampled(self, count: int) -> "SurfaceSamples":
        """Return about `count` samples of each structure, in double precision."""
        structure_count = int(self.structures[-1]) + 1
        stride = max(1, len(self.points) // (count * structure_count))
        return SurfaceSamples(
            points=self.points[::stride].astype(float),
            normals=self.normals[::stride].astype(float),
            structures=self.structures[::stride].copy(),
            on_border=self.on_border[::stride].copy(),
            scan=self.scan,
        )

    def of_structure(self, number: int) -> "SurfaceSamples":
        """Return the samples of one structure, which then has the number 0."""
        selected = self.structures == number
        return SurfaceSamples(
            points=self.points[selected],
            normals=self.normals[selected],
            structures=np.zeros_like(self.structures[selected]),
            on_border=self.on_border[selected],
            scan=self.scan,
        )

    def rotated(self, rotation: Affine) -> "SurfaceSamples":
        """Return the samples, and the scan with them, after a rotation or a reflection."""
        return SurfaceSamples(
            points=rotation(self.points).astype(np.float32),
            normals=(self.normals @ rotation.matrix.T).astype(np.float32),
            structures=self.structures,
            on_border=self.on_border,
            scan=None if self.scan is None else self.scan.moved(rotation),
        )

    def inside_scan(self, points: Floats) -> Bools:
        """Return which of the (n, 3) points lie inside the scan. If the scan cuts nothing off, all count as inside."""
        if self.scan is None:
            return np.ones(len(points), bool)
        return self.scan.border_distances(points).min(axis=(1, 2)) >= 0


@dataclass(frozen=True, eq=False)
class Template:
    """One triangle mesh for each structure. A registration moves all of them with the same deformation."""

    meshes: tuple[Mesh, ...]

    @cached_property
    def mesh(self) -> Mesh:
        """All structures in one mesh, in their order."""
        return join_meshes(self.meshes)

    @cached_property
    def structures(self) -> Ints:
        """(points,) the number of the structure that each point of `mesh` belongs to."""
        return np.repeat(np.arange(len(self.meshes)), [len(mesh.points) for mesh in self.meshes])

    @cached_property
    def dense_samples(self) -> SurfaceSamples:
        """The template's surface as `TEMPLATE_SAMPLES` samples of each structure."""
        surfaces = [StructureSurface(mesh, np.zeros(len(mesh.points), bool)) for mesh in self.meshes]
        return SurfaceSamples.from_surfaces(surfaces, TEMPLATE_SAMPLES)

    @cached_property
    def samples(self) -> SurfaceSamples:
        """The few samples that are needed to find the template's pose."""
        return self.dense_samples.subsampled(POSE_SAMPLES)

    @cached_property
    def laplacian(self) -> sparse.csr_array:
        """The graph Laplacian L, once for each axis. dᵀ L d measures how much displacements d stretch the surface.

        The vector d holds the x components of all points, then the y components, and then the z components.
        """
        laplacian = sparse.csgraph.laplacian(self.mesh.adjacency / 2)
        return repeat_on_diagonal(sparse.csr_array(laplacian, dtype=np.float32), 3)

    @cached_property
    def coarse(self) -> "Template":
        """The same surfaces with `COARSE_POINTS` points each. A mesh that cannot be reduced so far stays as it is."""
        return Template(tuple(threaded_map(_coarse_copy, self.meshes)))

    @cached_property
    def intersects_itself(self) -> bool:
        """Whether any structure has triangles that cut each other."""
        return bool(self.self_intersecting_points(self.mesh.points).any())

    def with_points(self, points: Floats) -> "Template":
        """Return the same meshes with their points moved to the (points, 3) positions."""
        meshes = [mesh.with_points(points[self.structures == number]) for number, mesh in enumerate(self.meshes)]
        return Template(tuple(meshes))

    def self_intersecting_points(self, points: Floats, *, only_thin_parts: bool = False) -> Bools:
        """Return which points would lie on a triangle that cuts its own structure, if moved to these positions.

        `only_thin_parts` is quicker. It is enough if an invertible deformation has moved a mesh without intersections.
        """
        search = intersecting_faces_in_thin_parts if only_thin_parts else self_intersecting_faces
        is_cut = np.concatenate([search(mesh) for mesh in self.with_points(points).meshes])
        return np.bincount(self.mesh.faces[is_cut].ravel(), minlength=len(points)) > 0


def _coarse_copy(mesh: Mesh) -> Mesh:
    return remesh(mesh, COARSE_POINTS) if _can_be_coarsened(mesh) else mesh


def _can_be_coarsened(mesh: Mesh) -> bool:
    """Return whether the mesh is closed and much finer than its coarse copy, and that could still show its topology."""
    if len(mesh.points) < 2 * COARSE_POINTS or not mesh.is_closed:
        return False
    smallest_piece = np.bincount(mesh.pieces, mesh.point_areas).min() / mesh.area
    return min(smallest_piece, 1 / (abs(mesh.handles) + 1)) * COARSE_POINTS >= MIN_COARSE_POINTS_PER_PART


def rms_radius(points: Floats) -> float:
    """Return the root mean square distance of (n, dims) points from their centroid."""
    return float(np.sqrt(points.var(axis=0).sum()))


def _sample_surface(surface: StructureSurface, count: int) -> tuple[Floats, Floats, Bools]:
    """Return the (count, 3) points, the (count, 3) normals and the (count,) border flags of one surface's samples."""
    mesh = surface.mesh

    # Equal steps along the cumulative area choose each triangle in proportion to its area.
    areas = (np.arange(count) + 0.5) * mesh.area / count
    faces = mesh.faces.take(np.searchsorted(np.cumsum(mesh.face_areas), areas), axis=0)
    entries = (_even_barycentric_weights(count).ravel(), faces.ravel(), np.arange(0, faces.size + 1, 3))
    interpolation = sparse.csr_array(entries, shape=(count, len(mesh.points)))
    points = interpolation @ mesh.points
    normals = unit_vectors(interpolation @ mesh.point_normals)
    on_border = np.logical_or.reduce(surface.on_border.take(faces.T))

    # In the order of a k-d tree's leaves, neighbours in the array are neighbours in space.
    order = kd_tree(points).indices
    return points.take(order, axis=0), normals.take(order, axis=0), on_border[order]


@lru_cache(maxsize=8)
def _even_barycentric_weights(count: int) -> Floats:
    """Return (count, 3) barycentric weights that cover a triangle evenly. All callers share the array."""
    # Two uniform numbers cut the interval from 0 to 1 into three parts, which are uniform barycentric weights.
    first_cut, second_cut = np.sort((np.arange(count)[:, None] + 0.5) * R2_STEPS % 1, axis=1).T
    return np.column_stack([first_cut, second_cut - first_cut, 1 - second_cut])
