"""Telling a structure's true holes from the handles that vessels and noise leave in a mask."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, dot_products
from shapemc.errors import InputError
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import repair_mesh
from shapemc.imaging.masks import Mask, contour
from shapemc.imaging.morphology import closed

# The surface of one structure in one case: what the atlas is registered to.


_BLUR = 2.0  # mm: hides voxel steps and small vessels
_BLUR_SHARE = 0.06  # of the radius, for small structures
_ISLAND = 0.1  # pieces below this share of the largest one's volume are debris


@dataclass(frozen=True, eq=False)
class StructureSurface:
    """A dense surface in LPS mm.

    Attributes:
        mesh: faces outward.
        on_border: (points,) true where it follows the scan's border, and so is not anatomy.
        scan: the grid of the scan, if that cuts the structure.
        dropped: the share of the volume that lay in islands, which were left out.
    """

    mesh: Mesh
    on_border: Bools
    scan: Grid | None = None
    dropped: float = 0.0

    @classmethod
    def from_mask(cls, mask: Mask, scan: Grid | None) -> "StructureSurface":
        """The smooth outer surface of a mask that lies in `scan`; None says that nothing cuts it."""
        blur = min(_BLUR, _BLUR_SHARE * equivalent_radius(mask.volume))
        blurs = np.maximum(blur, 0.55 * mask.grid.spacing)  # thick slices need more
        mesh, dropped = main_pieces(contour(*mask.blurred(blurs, max(blur, blurs.min()))))
        if mesh.volume < 0.3 * mask.volume:
            raise InputError("The structure is too thin or scattered to have a surface. Check its labels.")
        if scan is not None:
            touched = scan.border_distances(mask.grid.corners()).min(axis=0) < scan.spacing
            # A file that was cropped to the structure touches it on every side, and cuts nothing off.
            if touched.any() and not touched.all():
                cut = ((scan.border_distances(mesh.points) < np.maximum(blur, 0.55 * scan.spacing)) & touched).any(
                    axis=(1, 2)
                )
                return cls(mesh, cut, scan if cut.any() else None, dropped)
        return cls(mesh, np.zeros(len(mesh.points), bool), None, dropped)

    @classmethod
    def from_mesh(cls, given: Mesh) -> "StructureSurface":
        """The outer surface of a user's mesh. Its holes get lids, which count as cut."""
        closed, own = repair_mesh(given)
        if not closed.volume > 1e-6 * closed.area**1.5:
            raise InputError("The mesh encloses no volume. Give a surface that goes round the structure.")
        mesh, dropped = main_pieces(closed)
        lids = closed.points[own:]
        cut = kd_tree(lids).query(mesh.points)[0] == 0 if len(lids) else np.zeros(len(mesh.points), bool)
        return cls(mesh, cut, None, dropped)

    @property
    def cut_share(self) -> float:
        """The share of the area that lies on the scan's border."""
        return float(self.mesh.face_areas[self.on_border[self.mesh.faces].any(axis=1)].sum() / self.mesh.area)


def equivalent_radius(volume: float) -> float:
    """Of the ball with this volume."""
    return float(np.cbrt(3 * abs(volume) / (4 * np.pi)))


def main_pieces(mesh: Mesh, least: float = _ISLAND) -> tuple[Mesh, float]:
    """The mesh without its cavities and islands, and the share of the volume that the islands held."""
    if not len(mesh.faces):
        return mesh, 0.0
    piece = mesh.pieces[mesh.faces[:, 0]]
    offsets = mesh.face_centres - mesh.points.mean(axis=0)
    volumes = np.bincount(piece, dot_products(offsets, mesh.face_vectors)).clip(0)
    kept = volumes >= least * volumes.max()
    return mesh.submesh(kept[piece]), float(volumes[~kept].sum() / volumes.sum())


# Telling a structure's true holes from the handles that vessels and noise leave in a mask.


# Balls of these shares of the structure's radius are tried. The largest is 19 mm in a lung, and 5 mm in a vertebra.
_CLOSINGS = (0.05, 0.1, 0.15, 0.22)


def remove_false_handles(mesh: Mesh) -> Mesh:
    """A closed manifold surface with as few handles as closing the mesh leaves, by the least closing that does."""
    if mesh.is_sphere:
        return mesh
    size = equivalent_radius(mesh.volume)
    grid = Grid.around(mesh.points, size / 25, 0.25 * size)
    inside, tried = Mask.from_mesh(mesh, grid).inside, []
    for share in _CLOSINGS:
        solid = closed(inside, share * size, grid.spacing)
        # The blur also breaks the thin bridges that a closing cannot fill behind.
        soft = ndimage.gaussian_filter(solid.astype(np.float32), 0.7 + 4 * share)
        tried.append(main_pieces(contour(soft, grid))[0])
        if not tried[-1].handles:
            break
    return min(tried, key=lambda surface: surface.handles)


_FLAT_END = 0.3  # of the widest slice: anatomy tapers to less than this in its last one


_LEAST_SLICES = 20


def segmented_region(mask: Mask, scan: Grid) -> Grid:
    """The scan, ended where the mask stops abruptly: a segmentation that was cropped or left unfinished."""
    corners = np.round(scan.indices(mask.grid.corners()))
    start, stop = np.zeros(3), np.array(scan.size, float)
    if not np.allclose(mask.grid.to_world.matrix, scan.to_world.matrix, atol=1e-4):
        return scan
    if (corners.min(axis=0) <= start).all() and (corners.max(axis=0) + 1 >= stop).all():  # cropped to the structure
        start, stop = start - 3, stop + 3
    for axis, layers in enumerate(np.moveaxis(mask.inside, 2 - axis, 0) for axis in range(3)):
        if len(layers) >= _LEAST_SLICES:
            widest = max(map(np.count_nonzero, layers[:: len(layers) // 10]))
            for end, inner, bounds, place in (
                (0, 1, start, corners.min(axis=0)),
                (-1, -2, stop, corners.max(axis=0) + 1),
            ):
                if np.count_nonzero(layers[end]) > max(_FLAT_END * widest, 0.85 * np.count_nonzero(layers[inner])):
                    bounds[axis] = place[axis]
    return scan.subgrid(start, tuple((stop - start).astype(int).tolist()))
