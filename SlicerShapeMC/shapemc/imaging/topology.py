"""Telling a structure's true holes from the handles that vessels and noise leave in a mask."""

import numpy as np
from scipy import ndimage

from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.masks import Mask, contour
from shapemc.imaging.morphology import closed
from shapemc.imaging.outline import main_pieces, radius

# Balls of these shares of the structure's radius are tried. The largest is 19 mm in a lung, and 5 mm in a vertebra.
_CLOSINGS = (0.05, 0.1, 0.15, 0.22)


def without_false_handles(mesh: Mesh) -> Mesh:
    """A closed manifold surface with as few handles as closing the mesh leaves, by the least closing that does."""
    if mesh.is_sphere:
        return mesh
    size = radius(mesh.volume)
    grid = Grid.around(mesh.points, size / 25, 0.25 * size)
    inside, tried = Mask.of_mesh(mesh, grid).inside, []
    for share in _CLOSINGS:
        solid = closed(inside, share * size, grid.spacing)
        # The blur also breaks the thin bridges that a closing cannot fill behind.
        soft = ndimage.gaussian_filter(solid.astype(np.float32), 0.7 + 4 * share)
        tried.append(main_pieces(contour(soft, grid))[0])
        if not tried[-1].handles:
            break
    return min(tried, key=lambda surface: surface.handles)
