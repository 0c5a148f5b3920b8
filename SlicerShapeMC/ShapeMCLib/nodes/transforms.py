"""Conversions between the library's deformations and Slicer's transform nodes.

A transform node has two directions, which are inverse to each other:

- "To parent" moves the points of the nodes that are placed under it. It is the modelling direction.
- "From parent" tells each displayed position where to fetch its voxel. It is the resampling direction.

A node that is not linear stores one direction, and Slicer computes the other by iteration.
"""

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

from shapemc import Grid
from shapemc.interop import (
    AtlasToCase,
    Floats,
    ijk_to_ras_matrix,
    image_from_array,
    lps_to_ras,
    ras_to_lps,
    write_transform,
)
from shapemc.motion import DisplacementField
from ShapeMCLib.nodes.scene import Node, add_node, load_into_node, temporary_file

# The grid on which a user's transform is sampled. Both values were set by trial during development.
FIELD_SPACING = 4.0  # mm
FIELD_MARGIN = 40.0  # mm around the scan


# From nodes to the library


def transform_to_world(transform: Node | None) -> Any:
    """Return the VTK transform that moves RAS points under the transform node to the world, through all parents."""
    vtk_transform = vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(transform, None, vtk_transform)
    return vtk_transform


def transform_points(points: Floats, transform: Node | None) -> Floats:
    """Return where (n, 3) LPS points are shown if they are placed under the transform node. NaN stays NaN."""
    if transform is None:
        return points
    return _apply_vtk_transform(transform_to_world(transform), points)


def stores_resampling_direction(transform: Node) -> bool:
    """Return whether the node stores its direction "from parent", so that this direction needs no iteration."""
    return not transform.IsAbstractTransformComputedFromInverse(transform.GetTransformFromParent())


def sample_displacements(transform: Node, around: Node, *, inverse: bool) -> sitk.Image:
    """Return the displacements of a transform node, or of its inverse, as an image of LPS vectors in mm.

    The image covers the node `around`, with a margin.
    """
    bounds = [0.0] * 6
    around.GetRASBounds(bounds)
    opposite_corners = ras_to_lps(np.reshape(bounds, (3, 2)).T)
    grid = Grid.around(opposite_corners, FIELD_SPACING, FIELD_MARGIN)

    vtk_transform = transform_to_world(transform)
    if inverse:
        vtk_transform.Inverse()
    field = DisplacementField.from_map(partial(_apply_vtk_transform, vtk_transform), grid)
    return image_from_array(grid, field.vectors)


def _apply_vtk_transform(vtk_transform: Any, points: Floats) -> Floats:
    """Return (n, 3) LPS points after a VTK transform that works in RAS. NaN stays NaN."""
    ras_points = vtkPoints()
    ras_points.SetData(numpy_to_vtk(lps_to_ras(np.nan_to_num(points)), deep=True))
    moved_ras_points = vtkPoints()
    moved_ras_points.SetDataTypeToDouble()
    vtk_transform.TransformPoints(ras_points, moved_ras_points)
    moved_points = ras_to_lps(vtk_to_numpy(moved_ras_points.GetData()))
    return np.where(np.isnan(points), np.nan, moved_points)


# From the library to nodes


def add_transform(deformation: AtlasToCase, name: str, folder: int = 0) -> Node:
    """Add a transform node that moves the atlas onto the case when the atlas is placed under it."""
    node = add_node("Transform", name, folder)
    with temporary_file(".h5") as path:
        write_transform(deformation, path)
        load_into_node(node, slicer.vtkMRMLTransformStorageNode(), path)
    node.Inverse()  # Slicer reads an ITK transform as the direction "from parent", but this one is "to parent".
    return node


def set_resampling_field(transform: Node, field: DisplacementField) -> None:
    """Make the field the node's direction "from parent", by which Slicer resamples volumes and segments."""
    grid = field.grid
    ijk_to_ras = ijk_to_ras_matrix(grid)
    directions = np.eye(4)
    directions[:3, :3] = ijk_to_ras[:3, :3] / grid.spacing

    displacements = vtkImageData()
    displacements.SetDimensions(grid.size)
    displacements.SetOrigin(ijk_to_ras[:3, 3].tolist())
    displacements.SetSpacing(grid.spacing.tolist())
    ras_vectors = lps_to_ras(field.vectors.reshape(-1, 3))
    displacements.GetPointData().SetScalars(numpy_to_vtk(ras_vectors, deep=True))

    grid_transform = slicer.vtkOrientedGridTransform()
    grid_transform.SetGridDirectionMatrix(to_vtk_matrix(directions))
    grid_transform.SetDisplacementGridData(displacements)
    transform.SetAndObserveTransformFromParent(grid_transform)


def to_vtk_matrix(matrix: Floats) -> Any:
    """Return a (4, 4) array as a `vtkMatrix4x4`."""
    vtk_matrix = vtkMatrix4x4()
    vtk_matrix.DeepCopy(matrix.ravel().tolist())
    return vtk_matrix
