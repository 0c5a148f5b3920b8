"""Structures as the peers take them."""

import numpy as np
import SimpleITK as sitk

from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import image_from_array
from shapemc.imaging.masks import Mask


def soft_mask(structure: Mask | Mesh, voxel: float = 2.0) -> sitk.Image:
    """The structure on cubes of `voxel` mm, blurred by one of them, with room around it."""
    if isinstance(structure, Mesh):
        structure = Mask.from_mesh(structure, Grid.around(structure.points, voxel / 2, voxel / 2))
    values, grid = structure.blurred(np.full(3, voxel), voxel)
    return sitk.ConstantPad(image_from_array(grid, values), [6] * 3, [6] * 3)
