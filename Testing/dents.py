"""Helpers that make and measure faults in the labels of chest phantoms with 3 mm voxels."""

import numpy as np
import SimpleITK as sitk

from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Selection

VOXEL_ML = 3**3 / 1e3


def voxels(image):
    """Return a copy of the image's [k, j, i] array."""
    return sitk.GetArrayFromImage(image)


def ball(labels, centre, radius):
    """Return the mask of a ball in an array shaped like `labels`. Its [k, j, i] centre and its radius are in voxels."""
    indices = np.moveaxis(np.indices(labels.shape), 0, -1)
    return np.linalg.norm(indices - centre, axis=-1) < radius


def right_lung_centre(labels):
    """Return the [k, j, i] index of the centroid of label 1."""
    return np.argwhere(labels == 1).mean(axis=0).astype(int)


def chest_wall_tumour(labels):
    """Return the voxels of the right lung within 24 mm of a point on its lateral wall."""
    k, j, _ = right_lung_centre(labels)
    wall = np.argmax(labels[k + 8, j] == 1)
    return ball(labels, (k + 8, j, wall), 8) & (labels == 1)


def right_lung_surface(image):
    """Return the mesh of label 1."""
    return read_case(image, ReadSettings(Selection.parse(labels=[1]))).surfaces[0].mesh


def count_differences(image, other):
    """Return the number of voxels in which two images differ."""
    return np.count_nonzero(voxels(image) != voxels(other))
