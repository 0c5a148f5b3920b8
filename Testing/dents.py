"""Faults in the labels of phantoms with 3 mm voxels."""

import numpy as np
import SimpleITK as sitk

from shapemc.cases.reader import ReadSettings, read_surfaces
from shapemc.cases.structures import Selection

voxels = sitk.GetArrayFromImage
ML = 3**3 / 1e3


def ball(labels, centre, radius):
    return np.linalg.norm(np.moveaxis(np.indices(labels.shape), 0, -1) - centre, axis=-1) < radius


def wall_ball(labels):
    k, j, _ = np.argwhere(labels == 1).mean(axis=0).astype(int)
    return ball(labels, (k + 8, j, np.argmax(labels[k + 8, j] == 1)), 8) & (labels == 1)


def surface(labels):
    return read_surfaces(labels, ReadSettings(Selection.parse(labels=[1]))).outlines[0].mesh


def wrong(image, healthy):
    return np.count_nonzero(voxels(image) != voxels(healthy))
