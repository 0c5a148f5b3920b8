"""Structures as blurred images, which is the input that the compared image registration programs need."""

import numpy as np
import SimpleITK as sitk

from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import image_from_array
from shapemc.imaging.masks import Mask

PADDING_VOXELS = 6  # empty space on each side, into which a registration can move the structure


def soft_mask(structure: Mask | Mesh, voxel: float = 2.0) -> sitk.Image:
    """Return the structure as an image from 0 to 1, with cubic voxels of `voxel` mm and a blur of one voxel."""
    if isinstance(structure, Mesh):
        fine_grid = Grid.around(structure.points, spacing=voxel / 2, margin=voxel / 2)
        structure = Mask.from_mesh(structure, fine_grid)
    values, grid = structure.blur_and_resample(sigmas=np.full(3, voxel), spacing=voxel)
    padding = [PADDING_VOXELS] * 3
    return sitk.ConstantPad(image_from_array(grid, values), padding, padding)
