"""SimpleITK images as arrays on grids, and back."""

from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.geometry.alignment import Affine
from shapemc.geometry.grid import Grid


def grid_of(image: sitk.Image) -> Grid:
    """The grid of a 3D image."""
    matrix = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Grid(image.GetSize(), Affine(matrix, np.array(image.GetOrigin())))


def image_on(grid: Grid, voxels: NDArray[Any]) -> sitk.Image:
    """An image of [k, j, i] values or [k, j, i, component] vectors."""
    image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    image.SetOrigin(grid.to_world.offset.tolist())
    image.SetSpacing(grid.spacing.tolist())
    image.SetDirection((grid.to_world.matrix / grid.spacing).ravel().tolist())
    return image


def copy_of(image: sitk.Image) -> sitk.Image:
    """A copy with its metadata. SimpleITK's own shares the voxels, and loses the metadata when it stops sharing."""
    copy = sitk.Image(image)
    copy.MakeUnique()
    for key in image.GetMetaDataKeys():
        copy.SetMetaData(key, image.GetMetaData(key))
    return copy


def squared(image: sitk.Image) -> sitk.Image:
    """The image on perpendicular axes. One whose slices are sheared, as by a tilted gantry, is resampled in plane."""
    grid = grid_of(image)
    axes, triangle = np.linalg.qr(grid.to_world.matrix)
    if np.abs(np.triu(triangle / grid.spacing, 1)).max() < 1e-3:
        return image
    square = Grid(grid.size, Affine(axes * np.diag(triangle), grid.to_world.offset))
    corners = square.indices(grid.corners())
    start = np.floor(corners.min(axis=0) + 1e-6)
    size = np.ceil(corners.max(axis=0) - 1e-6 - start).astype(int) + 1
    # The nearest voxel keeps labels labels, and moves an edge by half a voxel at most.
    return resampled(image, square.part(start, tuple(size.tolist())), sitk.GetArrayViewFromImage(image).min())


def resampled(
    image: sitk.Image, grid: Grid, outside: float = 0, interpolator: int = sitk.sitkNearestNeighbor
) -> sitk.Image:
    """The image on another grid."""
    origin, direction = grid.to_world.offset.tolist(), (grid.to_world.matrix / grid.spacing).ravel().tolist()
    spacing = grid.spacing.tolist()
    return sitk.Resample(image, grid.size, sitk.Transform(), interpolator, origin, spacing, direction, float(outside))
