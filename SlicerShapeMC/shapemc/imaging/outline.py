"""The surface of one structure in one case: what the atlas is registered to."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, dots
from shapemc.errors import InputError
from shapemc.geometry.closest import tree_of
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.repair import repaired
from shapemc.imaging.masks import Mask, contour

_BLUR = 2.0  # mm: hides voxel steps and small vessels
_BLUR_SHARE = 0.06  # of the radius, for small structures
_ISLAND = 0.1  # pieces below this share of the largest one's volume are debris


@dataclass(frozen=True, eq=False)
class Outline:
    """A dense surface in LPS mm.

    Attributes:
        mesh: faces outward.
        cut: (points,) true where it follows the scan's border, and so is not anatomy.
        scan: the grid of the scan, if that cuts the structure.
        dropped: the share of the volume that lay in islands, which were left out.
    """

    mesh: Mesh
    cut: Bools
    scan: Grid | None = None
    dropped: float = 0.0

    @classmethod
    def of_mask(cls, mask: Mask, scan: Grid | None) -> "Outline":
        """The smooth outer surface of a mask that lies in `scan`; None says that nothing cuts it."""
        blur = min(_BLUR, _BLUR_SHARE * radius(mask.volume))
        blurs = np.maximum(blur, 0.55 * mask.grid.spacing)  # thick slices need more
        mesh, dropped = main_pieces(contour(*mask.blurred(blurs, max(blur, blurs.min()))))
        if mesh.volume < 0.3 * mask.volume:
            raise InputError("The structure is too thin or scattered to have a surface. Check its labels.")
        if scan is not None:
            touched = scan.depths(mask.grid.corners()).min(axis=0) < scan.spacing
            # A file that was cropped to the structure touches it on every side, and cuts nothing off.
            if touched.any() and not touched.all():
                cut = ((scan.depths(mesh.points) < np.maximum(blur, 0.55 * scan.spacing)) & touched).any(axis=(1, 2))
                return cls(mesh, cut, scan if cut.any() else None, dropped)
        return cls(mesh, np.zeros(len(mesh.points), bool), None, dropped)

    @classmethod
    def of_mesh(cls, given: Mesh) -> "Outline":
        """The outer surface of a user's mesh. Its holes get lids, which count as cut."""
        closed, own = repaired(given)
        if not closed.volume > 1e-6 * closed.area**1.5:
            raise InputError("The mesh encloses no volume. Give a surface that goes round the structure.")
        mesh, dropped = main_pieces(closed)
        lids = closed.points[own:]
        cut = tree_of(lids).query(mesh.points)[0] == 0 if len(lids) else np.zeros(len(mesh.points), bool)
        return cls(mesh, cut, None, dropped)

    @property
    def cut_share(self) -> float:
        """The share of the area that lies on the scan's border."""
        return float(self.mesh.face_areas[self.cut[self.mesh.faces].any(axis=1)].sum() / self.mesh.area)


def radius(volume: float) -> float:
    """Of the ball with this volume."""
    return float(np.cbrt(3 * abs(volume) / (4 * np.pi)))


def main_pieces(mesh: Mesh, least: float = _ISLAND) -> tuple[Mesh, float]:
    """The mesh without its cavities and islands, and the share of the volume that the islands held."""
    if not len(mesh.faces):
        return mesh, 0.0
    piece = mesh.pieces[mesh.faces[:, 0]]
    offsets = mesh.face_centres - mesh.points.mean(axis=0)
    volumes = np.bincount(piece, dots(offsets, mesh.face_vectors)).clip(0)
    kept = volumes >= least * volumes.max()
    return mesh.only(kept[piece]), float(volumes[~kept].sum() / volumes.sum())
