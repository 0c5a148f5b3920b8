"""Volume nodes as SimpleITK images, and back."""

from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import slicer
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS, Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.itk import itk_writing
from ShapeMCLib.nodes.scene import Node, add_node, require
from ShapeMCLib.nodes.transforms import to_world

_LUNG_WINDOW = (1500, -500)  # width and level, HU


def image_of(volume: Node) -> sitk.Image:
    """The volume where it is shown. Under a transform that bends, it is resampled."""
    data = require(volume, "Volume", "a volume").GetImageData()
    if data is None or not data.GetNumberOfPoints():
        raise InputError("The volume is empty. Load it again, or leave it out.")
    oriented, matrix = slicer.vtkOrientedImageData(), vtkMatrix4x4()
    oriented.ShallowCopy(data)
    volume.GetIJKToRASMatrix(matrix)
    oriented.SetGeometryFromImageToWorldMatrix(matrix)
    return image_from_array(*placed(oriented, volume, smooth=not volume.IsA("vtkMRMLLabelMapVolumeNode")))


def placed(oriented: Any, owner: Node, *, smooth: bool = False) -> tuple[Grid, NDArray[Any]]:
    """The world grid and [k, j, i] voxels of a vtkOrientedImageData that is in its owner's coordinates."""
    if parent := owner.GetParentTransformNode():
        outside = [oriented.GetScalarRange()[0] if smooth else 0.0] * 4
        resample = slicer.vtkOrientedImageDataResample.TransformOrientedImage
        resample(oriented, to_world(parent), False, False, smooth, outside)
    matrix = vtkMatrix4x4()
    oriented.GetImageToWorldMatrix(matrix)
    ijk_to_ras = np.reshape(matrix.GetData(), (4, 4))
    grid = Grid((1, 1, 1), Affine(ijk_to_ras[:3, :3], ijk_to_ras[:3, 3]).then(RAS_TO_LPS))
    grid = grid.subgrid(np.array(oriented.GetExtent()[::2], float), oriented.GetDimensions())
    voxels = vtk_to_numpy(oriented.GetPointData().GetScalars())
    return grid, voxels.reshape(*grid.shape, *voxels.shape[1:])


def add_volume(image: sitk.Image, name: str, folder: int = 0, *, derived: bool = True) -> Node:
    """A scalar volume node. A CT gets a lung window."""
    voxels, data = sitk.GetArrayViewFromImage(image), vtkImageData()
    data.SetDimensions(image.GetSize())
    data.GetPointData().SetScalars(numpy_to_vtk(voxels.ravel(), deep=True))
    to_ras, matrix = grid_of(image).to_world.then(RAS_TO_LPS), vtkMatrix4x4()
    matrix.DeepCopy([*np.c_[to_ras.matrix, to_ras.offset].ravel(), 0, 0, 0, 1])
    node = add_node("ScalarVolume", name, folder, derived=derived)
    node.SetIJKToRASMatrix(matrix)
    node.CreateDefaultDisplayNodes()
    if voxels.min() < -500:
        node.GetDisplayNode().AutoWindowLevelOff()
        node.GetDisplayNode().SetWindowLevel(*_LUNG_WINDOW)
    node.SetAndObserveImageData(data)  # last, or Slicer would first make a histogram to choose a window
    return node


def write_voxels(image: sitk.Image, path: Path) -> None:
    """Without compression, as Slicer waits for this."""
    with itk_writing(path):
        sitk.WriteImage(image, str(path), useCompression=False)
