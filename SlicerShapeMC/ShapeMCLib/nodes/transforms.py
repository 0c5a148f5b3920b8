"""Parent transforms, and deformations as transform nodes."""

from typing import Any

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonTransforms import vtkGeneralTransform

from shapemc.arrays import Floats
from shapemc.geometry.deformation import AtlasToCase
from shapemc.geometry.spaces import RAS_TO_LPS
from shapemc.io.transforms import write_transform
from ShapeMCLib.nodes.scene import Node, add_node, passing_file, read_into


def to_world(transform: Node | None) -> Any:
    """The VTK transform that moves, in RAS, whatever is placed under the transform node."""
    move = vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(transform, None, move)
    return move


def moved(points: Floats, transform: Node | None) -> Floats:
    """Where (n, 3) LPS points end up if they are placed under the transform node. NaN stays NaN."""
    if transform is None:
        return points
    before, after = vtkPoints(), vtkPoints()
    before.SetData(numpy_to_vtk(RAS_TO_LPS(np.nan_to_num(points)), deep=True))
    after.SetDataTypeToDouble()
    to_world(transform).TransformPoints(before, after)
    return np.where(np.isnan(points), np.nan, RAS_TO_LPS(vtk_to_numpy(after.GetData())))


def add_transform(deformation: AtlasToCase, name: str, folder: int = 0) -> Node:
    """A transform node that carries the atlas, placed under it, onto the case."""
    node = add_node("Transform", name, folder)
    with passing_file(".h5") as path:
        write_transform(deformation, path)
        read_into(node, slicer.vtkMRMLTransformStorageNode(), path)
    node.Inverse()  # Slicer takes a file's TransformPoint for the way from the parent
    return node
