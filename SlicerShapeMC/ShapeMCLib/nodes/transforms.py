"""Parent transforms, and deformations as transform nodes."""

from functools import partial
from typing import Any

import numpy as np
import SimpleITK as sitk
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkCommonMath import vtkMatrix4x4
from vtkmodules.vtkCommonTransforms import vtkGeneralTransform

from shapemc.arrays import Floats
from shapemc.geometry.affine import RAS_TO_LPS
from shapemc.geometry.deformation import AtlasToCase
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import image_from_array
from shapemc.io.transforms import write_transform
from ShapeMCLib.nodes.scene import Node, add_node, read_into, temporary_file


def to_world(transform: Node | None) -> Any:
    """The VTK transform that moves, in RAS, whatever is placed under the transform node."""
    move = vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(transform, None, move)
    return move


def moved(points: Floats, transform: Node | None) -> Floats:
    """Where (n, 3) LPS points end up if they are placed under the transform node. NaN stays NaN."""
    return points if transform is None else _through(to_world(transform), points)


def resamples(transform: Node) -> bool:
    """Whether the node holds the way from its parent outright. Slicer finds the other way by iteration."""
    return not transform.IsAbstractTransformComputedFromInverse(transform.GetTransformFromParent())


def field_over(node: Node, transform: Node, *, inverse: bool) -> sitk.Image:
    """The LPS vectors by which the transform, or its inverse, moves the space about a node."""
    bounds = [0.0] * 6
    node.GetRASBounds(bounds)
    grid, move = Grid.around(RAS_TO_LPS(np.reshape(bounds, (3, 2)).T), 4.0, 40.0), to_world(transform)
    if inverse:
        move.Inverse()
    return image_from_array(grid, DisplacementField.from_map(partial(_through, move), grid).vectors)


def set_resampling(transform: Node, field: DisplacementField) -> None:
    """Make the field the node's way from its parent, which is what Slicer resamples volumes and segments by."""
    grid, vectors = field.grid, vtkImageData()
    to_ras, axes, direction = grid.to_world.then(RAS_TO_LPS), np.eye(4), vtkMatrix4x4()
    axes[:3, :3] = to_ras.matrix / grid.spacing
    direction.DeepCopy(axes.ravel().tolist())
    vectors.SetDimensions(grid.size)
    vectors.SetOrigin(to_ras.offset.tolist())
    vectors.SetSpacing(grid.spacing.tolist())
    in_ras = RAS_TO_LPS(field.vectors.reshape(-1, 3)).astype(float)
    vectors.GetPointData().SetScalars(numpy_to_vtk(in_ras, deep=True))
    move = slicer.vtkOrientedGridTransform()
    move.SetGridDirectionMatrix(direction)
    move.SetDisplacementGridData(vectors)
    transform.SetAndObserveTransformFromParent(move)


def add_transform(deformation: AtlasToCase, name: str, folder: int = 0) -> Node:
    """A transform node that carries the atlas, placed under it, onto the case."""
    node = add_node("Transform", name, folder)
    with temporary_file(".h5") as path:
        write_transform(deformation, path)
        read_into(node, slicer.vtkMRMLTransformStorageNode(), path)
    node.Inverse()  # Slicer takes a file's TransformPoint for the way from the parent
    return node


def _through(move: Any, points: Floats) -> Floats:
    before, after = vtkPoints(), vtkPoints()
    before.SetData(numpy_to_vtk(RAS_TO_LPS(np.nan_to_num(points)), deep=True))
    after.SetDataTypeToDouble()
    move.TransformPoints(before, after)
    return np.where(np.isnan(points), np.nan, RAS_TO_LPS(vtk_to_numpy(after.GetData())))
