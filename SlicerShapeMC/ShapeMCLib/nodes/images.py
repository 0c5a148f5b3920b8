"""Volume nodes as SimpleITK images, and back."""

from collections.abc import Mapping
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
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.itk import itk_writing
from ShapeMCLib.nodes.scene import Node, add_node, read_into, require, temporary_file
from ShapeMCLib.nodes.surfaces import ras_polydata
from ShapeMCLib.nodes.transforms import to_world

_LUNG_WINDOW = (1500, -500)  # width and level, HU


def volume_to_image(volume: Node) -> sitk.Image:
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


_LABELS = "Binary labelmap"


def segmentation_to_image(node: Node, only: str = "") -> sitk.Image:
    """The segments, or `only` that ID, where they are shown: on their scan's whole grid, in layers if they overlap."""
    segments = node.GetSegmentation()
    if not segments.ContainsRepresentation(_LABELS):
        segments = slicer.vtkSegmentation()
        segments.DeepCopy(node.GetSegmentation())
        segments.CreateRepresentation(_LABELS)
    geometry = _geometry(segments, has_scan=node.GetSegmentation().GetSourceRepresentationName() == _LABELS)
    layers: list[NDArray[Any]] = []
    tags: list[dict[str, Any]] = []
    for layer in range(segments.GetNumberOfLayers(_LABELS)):
        own, whole = segments.GetLayerDataObject(layer, _LABELS), slicer.vtkOrientedImageData()
        ids = [one for one in segments.GetSegmentIDsForLayer(layer, _LABELS) if only in ("", one)]
        if own.IsEmpty() or not ids:
            continue
        if not slicer.vtkOrientedImageDataResample.ResampleOrientedImageToReferenceOrientedImage(own, geometry, whole):
            raise InputError("Slicer cannot bring the segments onto one grid. Open them in Segment Editor first.")
        grid, voxels = placed(whole, node)
        for segment in map(segments.GetSegment, ids):
            tags.append(_tags(segment, len(tags), len(layers), grid))
        if only:
            voxels = voxels * (voxels == tags[0]["LabelValue"])
        layers.append(voxels.astype(np.min_scalar_type(int(voxels.max()))))
    if not any(layer.any() for layer in layers):
        raise InputError("The segment is empty. Paint it, or choose another.")
    image = image_from_array(grid, np.stack(layers, axis=-1) if len(layers) > 1 else layers[0])
    image.SetMetaData("Segmentation_ReferenceImageExtentOffset", "0 0 0")
    for number, tag in enumerate(tags):
        for key, value in tag.items():
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    return image


def segment_names(node: Node | None) -> dict[str, str]:
    """By ID. Anything but a segmentation has none."""
    if not isinstance(node, slicer.vtkMRMLSegmentationNode):
        return {}
    segments = node.GetSegmentation()
    return {one: segments.GetSegment(one).GetName() for one in segments.GetSegmentIDs()}


def segment_id(node: Node, segment: str) -> str:
    """From a segment's ID or name."""
    names = segment_names(require(node, "Segmentation", "a segmentation, so it has no segments"))
    found = [segment] if segment in names else [one for one, name in names.items() if name == segment]
    if len(found) != 1:
        raise InputError(
            f"{node.GetName()} has {len(found)} segments named {segment!r}. Choose one by its ID: {names}."
        )
    return found[0]


def reference_volume(node: Node) -> Node | None:
    """The volume that a segmentation was drawn on."""
    return node.GetNodeReference(slicer.vtkMRMLSegmentationNode.GetReferenceImageGeometryReferenceRole())


def add_segmentation(
    labels: sitk.Image, name: str, folder: int = 0, scan: Node | None = None, *, derived: bool = False
) -> Node:
    """A segmentation node, from an image in world coordinates whose header names its segments."""
    node = add_node("Segmentation", name, folder, derived=derived)
    with temporary_file(".seg.nrrd") as path:
        write_voxels(labels, path)
        read_into(node, slicer.vtkMRMLSegmentationStorageNode(), path)
    node.CreateDefaultDisplayNodes()
    if scan is not None:
        node.SetReferenceImageGeometryParameterFromVolumeNode(scan)
    return node


def add_filled(meshes: Mapping[str, Mesh], name: str, folder: int = 0) -> Node:
    """A segmentation node with one editable segment for each closed mesh."""
    node = add_node("Segmentation", name, folder)
    node.CreateDefaultDisplayNodes()
    node.SetSourceRepresentationToClosedSurface()
    for segment, mesh in meshes.items():
        node.AddSegmentFromClosedSurfaceRepresentation(ras_polydata(mesh), segment)
    if not node.CreateBinaryLabelmapRepresentation():
        raise InputError(f"Slicer cannot fill {name} with voxels. Export it as a model instead.")
    node.SetSourceRepresentationToBinaryLabelmap()
    return node


def _tags(segment: Any, number: int, layer: int, grid: Grid) -> dict[str, Any]:
    """All that Slicer needs to read it back as this segment, and not as a plain label map."""
    return {
        "ID": f"Segment_{number + 1}",
        "Name": segment.GetName(),
        "Color": " ".join(map(str, segment.GetColor())),
        "LabelValue": segment.GetLabelValue(),
        "Layer": layer,
        "Extent": " ".join(f"0 {size - 1}" for size in grid.size),
    }


def _geometry(segments: Any, *, has_scan: bool) -> Any:
    """The grid for all layers. The library takes its rim for the edge of the scan, so without a scan it is wider."""
    if not (text := segments.DetermineCommonLabelmapGeometry(segments.EXTENT_UNION_OF_EFFECTIVE_SEGMENTS, None)):
        raise InputError("The segmentation is empty. Segment the structure, or leave the case out.")
    if has_scan := has_scan and bool(segments.GetConversionParameter("Reference image geometry")):
        extent = segments.EXTENT_UNION_OF_EFFECTIVE_SEGMENTS_AND_REFERENCE_GEOMETRY
        text = segments.DetermineCommonLabelmapGeometry(extent, None)
    geometry = slicer.vtkOrientedImageData()
    slicer.vtkSegmentationConverter.DeserializeImageGeometry(text, geometry, False)
    if not has_scan:
        geometry.SetExtent(*np.add(geometry.GetExtent(), [-4, 4] * 3).tolist())
    return geometry
