"""SimpleITK images as arrays on a `Grid`, their resampling, and the recognition of label maps."""

from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid

# All the settings below were set by trial during development.

MAX_SHEAR = 1e-3  # about the cosine between two axes; below it, the axes count as perpendicular
INDEX_TOLERANCE = 1e-6  # voxels; keeps a rounding error from adding a row of voxels

# Telling a label map from a scan
SAMPLED_SLICES = 24  # at most; the decision is made on every second row and column of these slices
MIN_LABEL_MAP_VALUE = -200  # lower values are the air of a CT
INTEGER_TOLERANCE = 1e-3
FEW_VALUES = 20  # an image with fewer distinct integers is a label map, however noisy it is
MAX_LABELS = 300
MAX_CHANGE_RATIO = 0.5  # in a label map, changes of value along a row are this rare, relative to the nonzero voxels

# Recognizing a soft mask, which runs from 0 to a full scale of 1 or 255
MAX_PROBABILITY = 1.5  # an image with a lower maximum has the full scale 1
MAX_OVERSHOOT = 1.3  # times the full scale; higher-order interpolation overshoots
FOREGROUND_LEVEL = 0.15  # of the full scale
PLATEAU_LEVEL = 0.85  # of the full scale
MIN_PLATEAU_FRACTION = 0.4  # of the foreground voxels


def grid_of(image: sitk.Image) -> Grid:
    """Return the grid of a 3D image."""
    matrix = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Grid(image.GetSize(), Affine(matrix, np.array(image.GetOrigin())))


def image_from_array(grid: Grid, voxels: NDArray[Any]) -> sitk.Image:
    """Return an image on the grid, from [k, j, i] scalars or [k, j, i, component] vectors."""
    image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    image.SetOrigin(grid.to_world.offset.tolist())
    image.SetSpacing(grid.spacing.tolist())
    image.SetDirection(_itk_direction(grid))
    return image


def copy_image(image: sitk.Image) -> sitk.Image:
    """Return an independent copy of the image, with its metadata and its Python attributes.

    SimpleITK's own copy shares the voxels with the original, and loses the metadata when it is first written to.
    """
    copy = sitk.Image(image)
    copy.MakeUnique()
    vars(copy).update({name: value for name, value in vars(image).items() if name != "this"})  # `this` is ITK's image
    for key in image.GetMetaDataKeys():
        copy.SetMetaData(key, image.GetMetaData(key))
    return copy


def remove_shear(image: sitk.Image) -> sitk.Image:
    """Return the image on perpendicular axes.

    An image whose slices are shifted against one another, as by a tilted gantry, is resampled within its slices.
    Nearest-neighbour interpolation keeps labels intact, and moves an edge by at most half a voxel. Any other image is
    returned as it is.
    """
    grid = grid_of(image)
    axes, upper_triangle = np.linalg.qr(grid.to_world.matrix)
    shear = np.triu(upper_triangle / grid.spacing, 1)
    if np.abs(shear).max() < MAX_SHEAR:
        return image
    perpendicular = Grid(grid.size, Affine(axes * np.diag(upper_triangle), grid.to_world.offset))
    corners = perpendicular.indices(grid.corners())
    start = np.floor(corners.min(axis=0) + INDEX_TOLERANCE)
    size = np.ceil(corners.max(axis=0) - INDEX_TOLERANCE - start).astype(int) + 1
    background = sitk.GetArrayViewFromImage(image).min()
    return resample_nearest(image, perpendicular.subgrid(start, tuple(size.tolist())), background)


def resample_nearest(image: sitk.Image, grid: Grid, background: float) -> sitk.Image:
    """Return the image on another grid, with the value `background` where that grid extends beyond the image."""
    return sitk.Resample(
        image,
        size=grid.size,
        transform=sitk.Transform(),
        interpolator=sitk.sitkNearestNeighbor,
        outputOrigin=grid.to_world.offset.tolist(),
        outputSpacing=grid.spacing.tolist(),
        outputDirection=_itk_direction(grid),
        defaultPixelValue=float(background),
    )


def _itk_direction(grid: Grid) -> list[float]:
    """Return the grid's matrix of direction cosines, row by row."""
    return (grid.to_world.matrix / grid.spacing).ravel().tolist()


def as_labels(voxels: NDArray[Any]) -> NDArray[Any] | None:
    """Return the [k, j, i] voxels as integer labels, or None if they are the intensities of a scan.

    A soft mask, which was saved as probabilities or blurred by interpolation, is thresholded at half its height.
    """
    slice_step = len(voxels) // SAMPLED_SLICES + 1
    sample = np.nan_to_num(voxels[::slice_step, ::2, ::2])
    if sample.min() < MIN_LABEL_MAP_VALUE:
        return None
    is_float = voxels.dtype.kind == "f"
    if is_float:
        voxels = np.nan_to_num(voxels)
    values = np.unique(sample[sample != 0])
    are_integers = (np.abs(values - np.round(values)) < INTEGER_TOLERANCE).all()

    # Soft masks are usually stored as floats or bytes. For other types the maximum of the sample is enough.
    maximum = float(voxels.max() if is_float or voxels.dtype.itemsize == 1 else sample.max())
    full_scale = 1.0 if maximum < MAX_PROBABILITY else 255.0
    is_probability_map = not are_integers and maximum < MAX_PROBABILITY
    is_graded = not are_integers or len(values) > FEW_VALUES
    if is_probability_map or (is_graded and _has_plateau(sample, maximum, full_scale)):
        return (voxels > min(maximum, full_scale) / 2).view(np.uint8)

    is_piecewise_constant = np.count_nonzero(np.diff(sample)) <= MAX_CHANGE_RATIO * np.count_nonzero(sample)
    if are_integers and len(values) <= MAX_LABELS and (is_piecewise_constant or len(values) < FEW_VALUES):
        return np.round(voxels).astype(np.int32) if is_float else voxels
    return None


def _has_plateau(sample: NDArray[Any], maximum: float, full_scale: float) -> bool:
    """Return whether much of the foreground is near the full scale, as the interior of a blurred mask is."""
    if maximum >= MAX_OVERSHOOT * full_scale:
        return False
    plateau_count = np.count_nonzero(sample > PLATEAU_LEVEL * full_scale)
    foreground_count = np.count_nonzero(sample > FOREGROUND_LEVEL * full_scale)
    return bool(plateau_count > MIN_PLATEAU_FRACTION * foreground_count)
