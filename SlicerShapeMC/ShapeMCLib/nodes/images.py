"""Conversions between SimpleITK images and Slicer's volume and segmentation nodes.

For the library, a segmentation is a label image whose header names the segments, as in a `.seg.nrrd` file.
Segments that overlap lie in different layers, which are the components of that image.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
import SimpleITK as sitk
import slicer
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from shapemc import Grid, InputError, Mesh
from shapemc.interop import (
    grid_from_ijk_to_ras,
    grid_of,
    ijk_to_ras_matrix,
    image_from_array,
    to_ras_polydata,
    write_uncompressed_image,
)
from ShapeMCLib.nodes.scene import Node, add_node, load_into_node, require_kind, temporary_file
from ShapeMCLib.nodes.transforms import to_vtk_matrix, transform_to_world

# A usual lung window for CT.
LUNG_WINDOW_WIDTH = 1500  # HU
LUNG_WINDOW_LEVEL = -500  # HU
MAX_AIR_VALUE = -500  # HU, midway between air and water. An image with lower values is displayed as a CT.

LABEL_MAP = "Binary labelmap"  # Slicer's name for the voxel representation of a segmentation
EMPTY_BORDER = 4  # voxels around a segmentation that has no scan; set by trial during development


# Volumes


def volume_to_image(volume: Node) -> sitk.Image:
    """Return a volume node as an image in world coordinates. Under a transform that is not linear, it is resampled."""
    require_kind(volume, "Volume", "a volume")
    image_data = volume.GetImageData()
    if image_data is None or not image_data.GetNumberOfPoints():
        raise InputError("The volume is empty. Load it again, or leave it out.")

    ijk_to_ras = vtkMatrix4x4()
    volume.GetIJKToRASMatrix(ijk_to_ras)
    oriented_image = slicer.vtkOrientedImageData()
    oriented_image.ShallowCopy(image_data)
    oriented_image.SetGeometryFromImageToWorldMatrix(ijk_to_ras)

    is_label_map = volume.IsA("vtkMRMLLabelMapVolumeNode")
    grid, voxels = _voxels_in_world(oriented_image, volume.GetParentTransformNode(), interpolate=not is_label_map)
    return image_from_array(grid, voxels)


def add_volume(image: sitk.Image, name: str, folder: int = 0, *, derived: bool = True) -> Node:
    """Add an image to the scene as a scalar volume node, and return the node. A CT is shown in a lung window."""
    voxels = sitk.GetArrayViewFromImage(image)
    image_data = vtkImageData()
    image_data.SetDimensions(image.GetSize())
    image_data.GetPointData().SetScalars(numpy_to_vtk(voxels.ravel(), deep=True))

    node = add_node("ScalarVolume", name, folder, derived=derived)
    node.SetIJKToRASMatrix(to_vtk_matrix(ijk_to_ras_matrix(grid_of(image))))
    node.CreateDefaultDisplayNodes()
    if voxels.min() < MAX_AIR_VALUE:
        node.GetDisplayNode().AutoWindowLevelOff()
        node.GetDisplayNode().SetWindowLevel(LUNG_WINDOW_WIDTH, LUNG_WINDOW_LEVEL)
    # The voxels are set last. Otherwise Slicer would compute their histogram to choose a window.
    node.SetAndObserveImageData(image_data)
    return node


def is_scan(node: Node | None) -> TypeGuard[Node]:
    """Return whether the node is a volume with voxels, and not a label map node."""
    is_volume = isinstance(node, slicer.vtkMRMLScalarVolumeNode) and node.GetImageData() is not None
    return is_volume and not isinstance(node, slicer.vtkMRMLLabelMapVolumeNode)


def is_ct(node: Node | None) -> bool:
    """Return whether the node is a scan that holds the values of air in a CT. A mask or an MRI does not."""
    return is_scan(node) and node.GetImageData().GetScalarRange()[0] < MAX_AIR_VALUE


def _voxels_in_world(oriented_image: Any, parent: Node | None, *, interpolate: bool) -> tuple[Grid, NDArray[Any]]:
    """Apply a parent transform to a `vtkOrientedImageData`, in place. Return its grid and its [k, j, i] voxels.

    If it must be resampled, `interpolate` chooses linear interpolation instead of the nearest voxel.
    """
    if parent is not None:
        background = oriented_image.GetScalarRange()[0] if interpolate else 0.0
        geometry_only = False
        always_resample = False
        slicer.vtkOrientedImageDataResample.TransformOrientedImage(
            oriented_image, transform_to_world(parent), geometry_only, always_resample, interpolate, [background] * 4
        )

    ijk_to_ras = vtkMatrix4x4()
    oriented_image.GetImageToWorldMatrix(ijk_to_ras)
    size = oriented_image.GetDimensions()
    grid = grid_from_ijk_to_ras(np.reshape(ijk_to_ras.GetData(), (4, 4)), size)
    # The indices of a VTK image need not start at 0.
    first_index = np.array(oriented_image.GetExtent()[::2], float)
    grid = grid.subgrid(first_index, size)

    voxels = vtk_to_numpy(oriented_image.GetPointData().GetScalars())
    return grid, voxels.reshape(*grid.shape, *voxels.shape[1:])


# Reading segmentations


def segmentation_to_image(node: Node, segment_id: str = "") -> sitk.Image:
    """Return a segmentation node as a label image in world coordinates, on the whole grid of its scan.

    If a segment's ID is given, the image holds that segment alone.
    """
    segmentation = node.GetSegmentation()
    was_painted = segmentation.GetSourceRepresentationName() == LABEL_MAP
    if not segmentation.ContainsRepresentation(LABEL_MAP):
        # Convert a copy, so that the user's node is not changed.
        segmentation = slicer.vtkSegmentation()
        segmentation.DeepCopy(node.GetSegmentation())
        segmentation.CreateRepresentation(LABEL_MAP)
    geometry = _common_geometry(segmentation, was_painted=was_painted)

    layers: list[NDArray[Any]] = []
    segments_and_layers = []
    for layer_index in range(segmentation.GetNumberOfLayers(LABEL_MAP)):
        layer = segmentation.GetLayerDataObject(layer_index, LABEL_MAP)
        layer_ids = segmentation.GetSegmentIDsForLayer(layer_index, LABEL_MAP)
        segments = [segmentation.GetSegment(layer_id) for layer_id in layer_ids if segment_id in ("", layer_id)]
        if layer.IsEmpty() or not segments:
            continue
        grid, voxels = _voxels_in_world(
            resample_layer(layer, geometry), node.GetParentTransformNode(), interpolate=False
        )
        if segment_id:
            voxels = voxels * (voxels == segments[0].GetLabelValue())
        segments_and_layers += [(segment, len(layers)) for segment in segments]
        layers.append(voxels.astype(np.min_scalar_type(int(voxels.max()))))
    if not any(layer.any() for layer in layers):
        raise InputError("The segment is empty. Paint it, or choose another.")

    image = image_from_array(grid, np.stack(layers, axis=-1) if len(layers) > 1 else layers[0])
    _describe_segments(image, segments_and_layers)
    return image


def _common_geometry(segmentation: Any, *, was_painted: bool) -> Any:
    """Return an empty `vtkOrientedImageData` whose grid holds all segments.

    The library takes a structure that touches the border of its image to be cut off by the scan.
    So the grid is that of the scan if the segments were painted on one, and otherwise it has an empty border.
    """
    segments_extent = segmentation.EXTENT_UNION_OF_EFFECTIVE_SEGMENTS
    description = segmentation.DetermineCommonLabelmapGeometry(segments_extent, None)
    if not description:
        raise InputError("The segmentation is empty. Segment the structure, or leave the case out.")

    has_scan = was_painted and bool(segmentation.GetConversionParameter("Reference image geometry"))
    if has_scan:
        scan_extent = segmentation.EXTENT_UNION_OF_EFFECTIVE_SEGMENTS_AND_REFERENCE_GEOMETRY
        description = segmentation.DetermineCommonLabelmapGeometry(scan_extent, None)

    geometry = slicer.vtkOrientedImageData()
    allocate_voxels = False
    slicer.vtkSegmentationConverter.DeserializeImageGeometry(description, geometry, allocate_voxels)
    if not has_scan:
        extent = np.add(geometry.GetExtent(), [-EMPTY_BORDER, EMPTY_BORDER] * 3)
        geometry.SetExtent(*extent.tolist())
    return geometry


def resample_layer(layer: Any, geometry: Any) -> Any:
    """Return a copy of a segmentation's layer on the grid of `geometry`. All three are `vtkOrientedImageData`."""
    resampled = slicer.vtkOrientedImageData()
    resampler = slicer.vtkOrientedImageDataResample
    if not resampler.ResampleOrientedImageToReferenceOrientedImage(layer, geometry, resampled):
        raise InputError("Slicer cannot bring the segments onto one grid. Open them in Segment Editor first.")
    return resampled


def _describe_segments(image: sitk.Image, segments_and_layers: list[tuple[Any, int]]) -> None:
    """Write each `vtkSegment` and its layer into the header. With fewer fields, Slicer would see a plain label map."""
    image.SetMetaData("Segmentation_ReferenceImageExtentOffset", "0 0 0")
    extent = " ".join(f"0 {size - 1}" for size in image.GetSize())
    for index, (segment, layer) in enumerate(segments_and_layers):
        fields = {
            "ID": f"Segment_{index + 1}",
            "Name": segment.GetName(),
            "Color": " ".join(map(str, segment.GetColor())),
            "LabelValue": segment.GetLabelValue(),
            "Layer": layer,
            "Extent": extent,
        }
        for key, value in fields.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))


def segment_names(node: Node | None) -> dict[str, str]:
    """Return the names of a node's segments by their IDs. Anything but a segmentation has none."""
    if not isinstance(node, slicer.vtkMRMLSegmentationNode):
        return {}
    segmentation = node.GetSegmentation()
    return {segment_id: segmentation.GetSegment(segment_id).GetName() for segment_id in segmentation.GetSegmentIDs()}


def find_segment_id(node: Node, id_or_name: str) -> str:
    """Return the ID of the one segment that has this ID or name."""
    require_kind(node, "Segmentation", "a segmentation, so it has no segments")
    names = segment_names(node)
    if id_or_name in names:
        return id_or_name
    matches = [segment_id for segment_id, name in names.items() if name == id_or_name]
    if len(matches) != 1:
        raise InputError(
            f"{node.GetName()} has {len(matches)} segments named {id_or_name!r}. Choose one by its ID: {names}."
        )
    return matches[0]


def scan_of(node: Node | None) -> Node | None:
    """Return the volume that belongs to a node: the node itself, or the one that a segmentation was drawn on."""
    if isinstance(node, slicer.vtkMRMLVolumeNode):
        return node
    if isinstance(node, slicer.vtkMRMLSegmentationNode):
        return node.GetNodeReference(node.GetReferenceImageGeometryReferenceRole())
    return None


# Adding segmentations


def add_segmentation(
    labels: sitk.Image, name: str, folder: int = 0, scan: Node | None = None, *, derived: bool = False
) -> Node:
    """Add a label image whose header names its segments as a segmentation node. `scan` becomes its reference volume."""
    node = add_node("Segmentation", name, folder, derived=derived)
    load_segments(node, labels)
    node.CreateDefaultDisplayNodes()
    if scan is not None:
        node.SetReferenceImageGeometryParameterFromVolumeNode(scan)
    return node


def load_segments(node: Node, labels: sitk.Image) -> None:
    """Fill a new segmentation node from a label image whose header names its segments."""
    with temporary_file(".seg.nrrd") as path:
        write_uncompressed_image(labels, path)
        load_into_node(node, slicer.vtkMRMLSegmentationStorageNode(), path)


def add_segmentation_from_meshes(
    meshes: Mapping[str, Mesh], name: str, folder: int = 0, scan: Node | None = None
) -> Node:
    """Add a segmentation node with one segment for each named, closed mesh. Segment Editor can edit its voxels.

    With a `scan`, these voxels lie on its grid, which is extended where a mesh goes beyond it.
    """
    node = add_node("Segmentation", name, folder)
    node.CreateDefaultDisplayNodes()
    if scan is not None:
        node.SetReferenceImageGeometryParameterFromVolumeNode(scan)
    node.SetSourceRepresentationToClosedSurface()
    for segment_name, mesh in meshes.items():
        node.AddSegmentFromClosedSurfaceRepresentation(to_ras_polydata(mesh), segment_name)
    if not node.CreateBinaryLabelmapRepresentation():
        raise InputError(f"Slicer cannot fill {name} with voxels. Export it as a model instead.")
    node.SetSourceRepresentationToBinaryLabelmap()
    return node
