"""Nodes with known geometry, made with Slicer's and VTK's own calls and none of the extension's."""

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

CENTRE = np.array([60.0, -35.0, 20.0])  # RAS


def depth(points, seed):
    """About how many mm (n, 3) RAS points lie inside a lopsided body that no mirror or half turn maps to itself."""
    x = (points - CENTRE) / np.random.default_rng(seed).uniform(0.9, 1.15, 3)
    lumps = [((0, 0, 0), 24), ((26, 0, 0), 16), ((0, 23, 0), 12), ((-6, -4, 24), 9)]
    return 4 * np.logaddexp.reduce([(r - np.linalg.norm(x - at, axis=-1)) / 4 for at, r in lumps])


def pose(degrees, shift):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), shift
    return matrix


def applied(matrix, points):
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def transform_node(matrix):
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    node.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(matrix))
    return node


def label_volume(seed, parent=None):
    """The body on an oblique grid with unequal spacing. With a `parent` matrix, it is in place only under that."""
    size, to_world = np.array([70, 60, 48]), pose([20 + seed, -15, 35], 0) @ np.diag([1.8, 2.0, 2.5, 1])
    to_world[:3, 3] = CENTRE + 5 - to_world[:3, :3] @ (size / 2)
    inside = depth(applied(to_world, np.moveaxis(np.indices(size[::-1])[::-1], 0, -1)), seed) > 0
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode", f"Body {seed}")
    slicer.util.updateVolumeFromArray(node, inside.astype(np.uint8))
    own = to_world if parent is None else np.linalg.inv(parent) @ to_world
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(own))
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetAndObserveColorNodeID("vtkMRMLColorTableNodeLabels")
    if parent is not None:
        node.SetAndObserveTransformNodeID(transform_node(parent).GetID())
    return node


def segmentation(seed, parent=None):
    volume = label_volume(seed, parent)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", f"Segmented {seed}")
    node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    node.CreateDefaultDisplayNodes()
    assert slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(volume, node)
    slicer.mrmlScene.RemoveNode(volume)
    return node


def surface(seed, parent=None):
    volume = segmentation(seed, parent)
    volume.CreateClosedSurfaceRepresentation()
    data = volume.GetClosedSurfaceInternalRepresentation(volume.GetSegmentation().GetNthSegmentID(0))
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLModelNode", f"Surface {seed}")
    node.SetAndObservePolyData(data)
    node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    slicer.mrmlScene.RemoveNode(volume)
    return node


def points_of(model):
    """(n, 3) in the node's own RAS coordinates."""
    return np.array(vtk_to_numpy(model.GetPolyData().GetPoints().GetData()), float)


def egg_model(seed=0, resolution=14):
    """A library model of six eggs, off the origin."""
    sphere = vtkSphereSource(radius=1, theta_resolution=resolution, phi_resolution=resolution)
    mesh, draws = from_polydata(sphere()), np.random.default_rng(seed)
    shapes = [(mesh.points + 0.1 * draws.normal() * mesh.points**2) * draws.uniform(50, 80, 3) for _ in range(6)]
    return shapemc.learn(np.add(shapes, [40, -25, 10]), faces=mesh.faces)


def volume_from(image, name, parent=None):
    """A SimpleITK image with its axes along LPS. With a `parent` matrix, it is in place only under that."""
    to_world = np.diag([*image.GetSpacing(), 1.0])
    to_world[:3, 3] = image.GetOrigin()
    own = np.linalg.inv(np.eye(4) if parent is None else parent) @ np.diag([-1, -1, 1, 1]) @ to_world
    kind = "LabelMap" if image.GetPixelID() == sitk.sitkUInt8 else "Scalar"
    node = slicer.mrmlScene.AddNewNodeByClass(f"vtkMRML{kind}VolumeNode", name)
    slicer.util.updateVolumeFromArray(node, sitk.GetArrayFromImage(image))
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(own))
    node.CreateDefaultDisplayNodes()
    if kind == "LabelMap":
        node.GetDisplayNode().SetAndObserveColorNodeID("vtkMRMLColorTableNodeLabels")
    else:
        node.GetDisplayNode().AutoWindowLevelOff()
        node.GetDisplayNode().SetWindowLevel(1500, -500)
    if parent is not None:
        node.SetAndObserveTransformNodeID(transform_node(parent).GetID())
    return node


def segmentation_from(labels, name, segments, parent=None):
    volume = volume_from(labels, name, parent)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", name)
    node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    node.CreateDefaultDisplayNodes()
    node.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    assert slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(volume, node)
    for number, segment in enumerate(segments):
        node.GetSegmentation().GetNthSegment(number).SetName(segment)
    slicer.mrmlScene.RemoveNode(volume)
    return node


def ball(image, centre, radius):
    """[k, j, i] the voxels near an RAS place."""
    return np.linalg.norm(grid_of(image).points() * [-1, -1, 1] - centre, axis=-1) < radius


def like(image, voxels):
    made = sitk.GetImageFromArray(voxels.astype(np.uint8))
    made.CopyInformation(image)
    return made


def voxels_on(volume, node, number=0):
    """[k, j, i] a segment on a volume's grid, as Slicer itself resamples it."""
    made, ids = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode"), vtkStringArray()
    ids.InsertNextValue(node.GetSegmentation().GetNthSegmentID(number))
    assert slicer.vtkSlicerSegmentationsModuleLogic.ExportSegmentsToLabelmapNode(node, ids, made, volume, 0)
    voxels = slicer.util.arrayFromVolume(made) > 0
    slicer.mrmlScene.RemoveNode(made)
    return voxels
