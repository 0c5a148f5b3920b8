"""Nodes and models of known geometry, to use as input.

The nodes are made with the calls of Slicer and VTK, and with none of the extension's. So a test that compares a
result with them does not depend on the code that it checks. Points are in RAS millimetres unless LPS is stated.

The *test body* is a smooth union of four balls. No reflection or rotation maps it onto itself, so any mistake in
coordinates moves its surface. Each seed stretches it a little differently.

Many functions take a 4 × 4 matrix `parent`. The node is then put under a transform with that matrix, and its own
coordinates are changed so that it lies in the same place in the world as without the transform.
"""

import numpy as np
import SimpleITK as sitk
import slicer
from scipy.spatial.transform import Rotation
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkStringArray
from vtkmodules.vtkFiltersSources import vtkSphereSource

import shapemc
from shapemc.geometry.polydata import from_polydata
from shapemc.imaging.images import grid_of

# Multiplying a point by this converts it from LPS to RAS, and also from RAS to LPS.
FLIP_LPS_RAS = np.array([-1, -1, 1])
FLIP_LPS_RAS_MATRIX = np.diag([-1, -1, 1, 1])

# The test body and its grid. The values are arbitrary, but they avoid every symmetry and the origin.
BODY_CENTRE = np.array([60.0, -35.0, 20.0])
BODY_BALLS = (  # the centre relative to BODY_CENTRE, and the radius, in mm
    ((0, 0, 0), 24),
    ((26, 0, 0), 16),
    ((0, 23, 0), 12),
    ((-6, -4, 24), 9),
)
BODY_BLEND_MM = 4  # the width over which the balls merge into each other
BODY_STRETCH_RANGE = (0.9, 1.15)  # of the random factor along each axis
BODY_GRID_SIZE = np.array([70, 60, 48])  # voxels along i, j and k
BODY_GRID_SPACING_MM = (1.8, 2.0, 2.5)
BODY_GRID_OFFSET_MM = 5  # from the centre of the body to the centre of the grid, along each axis

EGG_COUNT = 6
EGG_RADIUS_RANGE_MM = (50, 80)
EGG_ASYMMETRY = 0.1  # the standard deviation of the quadratic term that makes an ellipsoid an egg
EGG_CENTRE_LPS = (40, -25, 10)

LUNG_WINDOW_HU = 1500
LUNG_LEVEL_HU = -500


# Transforms


def rigid_matrix(degrees, translation):
    """Return the 4 × 4 matrix that rotates about x, y and z by these angles, and then translates."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    matrix[:3, 3] = translation
    return matrix


def transform_points(matrix, points):
    """Return (..., 3) points after a 4 × 4 matrix is applied to them."""
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def add_linear_transform(matrix):
    """Add a transform node that applies the 4 × 4 matrix to the nodes under it."""
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    node.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(matrix))
    return node


def put_under_transform(node, matrix):
    """Put the node under a new linear transform, which moves it in the world."""
    node.SetAndObserveTransformNodeID(add_linear_transform(matrix).GetID())


# The test body


def depth_in_body(points, seed):
    """Return about how many mm each of the (..., 3) points lies inside the test body. It is negative outside."""
    stretch = np.random.default_rng(seed).uniform(*BODY_STRETCH_RANGE, 3)
    local_points = (points - BODY_CENTRE) / stretch
    depths = np.array([radius - np.linalg.norm(local_points - centre, axis=-1) for centre, radius in BODY_BALLS])
    # The logarithm of a sum of exponentials is a smooth maximum.
    return BODY_BLEND_MM * np.logaddexp.reduce(depths / BODY_BLEND_MM)


def add_body_label_map(seed, parent=None):
    """Add the test body as a label map named "Body <seed>", on an oblique grid with unequal spacing."""
    ijk_to_world = rigid_matrix([20 + seed, -15, 35], 0) @ np.diag([*BODY_GRID_SPACING_MM, 1])
    ijk_to_world[:3, 3] = BODY_CENTRE + BODY_GRID_OFFSET_MM - ijk_to_world[:3, :3] @ (BODY_GRID_SIZE / 2)
    k, j, i = np.indices(BODY_GRID_SIZE[::-1])
    voxel_centres = transform_points(ijk_to_world, np.stack([i, j, k], axis=-1))
    is_inside = depth_in_body(voxel_centres, seed) > 0
    return _add_volume(is_inside.astype(np.uint8), ijk_to_world, f"Body {seed}", parent)


def add_body_segmentation(seed, parent=None):
    """Add the test body as a segmentation named "Segmented <seed>"."""
    label_map = add_body_label_map(seed, parent)
    node = _add_empty_segmentation(f"Segmented {seed}", label_map)
    assert slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(label_map, node)
    slicer.mrmlScene.RemoveNode(label_map)
    return node


def add_body_surface(seed, parent=None):
    """Add the test body as a model named "Surface <seed>"."""
    segmentation = add_body_segmentation(seed, parent)
    segmentation.CreateClosedSurfaceRepresentation()
    segment_id = segmentation.GetSegmentation().GetNthSegmentID(0)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLModelNode", f"Surface {seed}")
    node.SetAndObservePolyData(segmentation.GetClosedSurfaceInternalRepresentation(segment_id))
    node.SetAndObserveTransformNodeID(segmentation.GetTransformNodeID())
    slicer.mrmlScene.RemoveNode(segmentation)
    return node


# Models


def egg_model(seed=0):
    """Return a `shapemc.Model` that is learned from six random eggs, which lie away from the origin."""
    sphere_source = vtkSphereSource(radius=1, theta_resolution=14, phi_resolution=14)
    sphere = from_polydata(sphere_source())
    rng = np.random.default_rng(seed)
    eggs = []
    for _ in range(EGG_COUNT):
        unit_egg = sphere.points + EGG_ASYMMETRY * rng.normal() * sphere.points**2
        radii = rng.uniform(*EGG_RADIUS_RANGE_MM, 3)
        eggs.append(unit_egg * radii + EGG_CENTRE_LPS)
    return shapemc.learn(np.array(eggs), faces=sphere.faces)


def model_points(model_node):
    """Return a copy of the (n, 3) points of a model node, without its parent transform."""
    return np.array(vtk_to_numpy(model_node.GetPolyData().GetPoints().GetData()), float)


# Images


def volume_from(image, name, parent=None):
    """Add a SimpleITK image, whose axes must lie along LPS, as a volume. An image of bytes becomes a label map."""
    ijk_to_lps = np.diag([*image.GetSpacing(), 1.0])
    ijk_to_lps[:3, 3] = image.GetOrigin()
    return _add_volume(sitk.GetArrayFromImage(image), FLIP_LPS_RAS_MATRIX @ ijk_to_lps, name, parent)


def segmentation_from(labels, name, segment_names, parent=None):
    """Add a SimpleITK label image as a segmentation. The segment names are in the order of the label values."""
    label_map = volume_from(labels, name, parent)
    node = _add_empty_segmentation(name, label_map)
    node.SetReferenceImageGeometryParameterFromVolumeNode(label_map)
    assert slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(label_map, node)
    for index, segment_name in enumerate(segment_names):
        node.GetSegmentation().GetNthSegment(index).SetName(segment_name)
    slicer.mrmlScene.RemoveNode(label_map)
    return node


def add_points(positions, name):
    """Add a point list with these (n, 3) RAS positions."""
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", name)
    slicer.util.updateMarkupsControlPointsFromArray(node, np.array(positions, float))
    return node


def voxel_centres(image):
    """Return the (k, j, i, 3) positions of the voxels of a SimpleITK image."""
    return grid_of(image).points() * FLIP_LPS_RAS


def ball_mask(image, centre, radius):
    """Return the (k, j, i) mask of the image's voxels that lie within `radius` mm of a point."""
    return np.linalg.norm(voxel_centres(image) - centre, axis=-1) < radius


def label_image_like(image, voxels):
    """Return (k, j, i) labels as a SimpleITK image on the grid of another image."""
    labels = sitk.GetImageFromArray(voxels.astype(np.uint8))
    labels.CopyInformation(image)
    return labels


def segment_mask(segmentation, reference_volume, segment_index=0):
    """Return the (k, j, i) mask of a segment on the grid of a volume node, as Slicer itself resamples it."""
    label_map = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
    segment_ids = vtkStringArray()
    segment_ids.InsertNextValue(segmentation.GetSegmentation().GetNthSegmentID(segment_index))
    assert slicer.vtkSlicerSegmentationsModuleLogic.ExportSegmentsToLabelmapNode(
        segmentation, segment_ids, label_map, reference_volume, slicer.vtkSegmentation.EXTENT_REFERENCE_GEOMETRY
    )
    mask = slicer.util.arrayFromVolume(label_map) > 0
    slicer.mrmlScene.RemoveNode(label_map)
    return mask


def _add_volume(voxels, ijk_to_world, name, parent):
    """Add (k, j, i) voxels as a label map if they are bytes, and otherwise as a CT."""
    is_label_map = voxels.dtype == np.uint8
    node_class = "vtkMRMLLabelMapVolumeNode" if is_label_map else "vtkMRMLScalarVolumeNode"
    node = slicer.mrmlScene.AddNewNodeByClass(node_class, name)
    slicer.util.updateVolumeFromArray(node, voxels)
    ijk_to_ras = ijk_to_world if parent is None else np.linalg.inv(parent) @ ijk_to_world
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(ijk_to_ras))

    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    if is_label_map:
        display.SetAndObserveColorNodeID("vtkMRMLColorTableNodeLabels")
    else:
        display.AutoWindowLevelOff()
        display.SetWindowLevel(LUNG_WINDOW_HU, LUNG_LEVEL_HU)

    if parent is not None:
        put_under_transform(node, parent)
    return node


def _add_empty_segmentation(name, label_map):
    """Add a segmentation with no segments, under the same transform as the label map."""
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", name)
    node.SetAndObserveTransformNodeID(label_map.GetTransformNodeID())
    node.CreateDefaultDisplayNodes()
    return node


def save_as_stl_and_read_again(model_node, folder):
    """Give a model node the surface that it has in a reopened scene, if the user chose STL in the Save dialog."""
    storage = slicer.vtkMRMLModelStorageNode()
    storage.SetFileName(str(folder / "surface.stl"))
    assert storage.WriteData(model_node)
    assert storage.ReadData(model_node)
