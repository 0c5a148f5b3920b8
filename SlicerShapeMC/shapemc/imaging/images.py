"""Telling label maps from scans."""

from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid

# SimpleITK images as arrays on grids, and back.


def grid_of(image: sitk.Image) -> Grid:
    """The grid of a 3D image."""
    matrix = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Grid(image.GetSize(), Affine(matrix, np.array(image.GetOrigin())))


def image_from_array(grid: Grid, voxels: NDArray[Any]) -> sitk.Image:
    """An image of [k, j, i] values or [k, j, i, component] vectors."""
    image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    image.SetOrigin(grid.to_world.offset.tolist())
    image.SetSpacing(grid.spacing.tolist())
    image.SetDirection((grid.to_world.matrix / grid.spacing).ravel().tolist())
    return image


def copy_image(image: sitk.Image) -> sitk.Image:
    """A copy with its metadata. SimpleITK's own shares the voxels, and loses the metadata when it stops sharing."""
    copy = sitk.Image(image)
    copy.MakeUnique()
    for key in image.GetMetaDataKeys():
        copy.SetMetaData(key, image.GetMetaData(key))
    return copy


def remove_shear(image: sitk.Image) -> sitk.Image:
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
    return resample(image, square.subgrid(start, tuple(size.tolist())), sitk.GetArrayViewFromImage(image).min())


def resample(
    image: sitk.Image, grid: Grid, outside: float = 0, interpolator: int = sitk.sitkNearestNeighbor
) -> sitk.Image:
    """The image on another grid."""
    origin, direction = grid.to_world.offset.tolist(), (grid.to_world.matrix / grid.spacing).ravel().tolist()
    spacing = grid.spacing.tolist()
    return sitk.Resample(image, grid.size, sitk.Transform(), interpolator, origin, spacing, direction, float(outside))


# Telling label maps from scans.


_MOST_LABELS = 300


def as_labels(voxels: NDArray[Any]) -> NDArray[Any] | None:
    """The [k, j, i] voxels as whole-numbered labels; None if they are a scan's intensities.

    A mask that was saved as probabilities, or blurred by interpolation, is cut at half its height.
    """
    sample = np.nan_to_num(voxels[:: len(voxels) // 24 + 1, ::2, ::2])
    if sample.min() < -200:  # air
        return None
    if voxels.dtype.kind == "f":
        voxels = np.nan_to_num(voxels)
    top = float(voxels.max()) if voxels.dtype.kind == "f" or voxels.dtype.itemsize == 1 else float(sample.max())
    values = np.unique(sample[sample != 0])
    whole = (np.abs(values - np.round(values)) < 1e-3).all()
    flat = np.count_nonzero(np.diff(sample)) <= 0.5 * np.count_nonzero(sample) or len(values) < 20
    full = 1.0 if top < 1.5 else 255.0
    mostly_full = top < 1.3 * full and np.sum(sample > 0.85 * full) > 0.4 * np.sum(sample > 0.15 * full)
    if (not whole and (top < 1.5 or mostly_full)) or (len(values) > 20 and mostly_full):
        return (voxels > min(top, full) / 2).view(np.uint8)
    if whole and flat and len(values) <= _MOST_LABELS:
        return np.round(voxels).astype(np.int32) if voxels.dtype.kind == "f" else voxels
    return None


def labels_in_use(voxels: NDArray[Any]) -> list[int]:
    """The positive values in use."""
    return sorted({int(value) for layer in voxels for value in np.unique(layer[layer > 0])})
