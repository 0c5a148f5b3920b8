"""Refusing the scans of two patients as one breath, and a tumour or points that were drawn on another patient.

The scans of different patients lie in about the same place, so the position of a tumour says little about whose it is.
The scene holds better evidence. The first of these that is known decides:

1. The subjects under which the Data module lists the drawing and the scan. The DICOM module makes one for each patient.
2. The scan on which it was drawn. Slicer records that for a segmentation, and for each point that was clicked.
3. The voxel grid of a segmentation that was loaded from a file, and so has no record of its scan.
"""

from collections.abc import Sequence

import numpy as np
import slicer
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from shapemc import InputError
from shapemc.interop import Floats
from ShapeMCLib.nodes.images import LABEL_MAP, scan_of
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.nodes.sequences import browser_of, frames_of
from ShapeMCLib.views import patient_scan

MAX_MASK_VALUE = 255  # A volume whose values lie between 0 and this is a mask, and not a CT.

# These allow for the rounding of a grid in a file's header. They were set by trial during development.
MAX_AXIS_ERROR = 0.001  # voxels for each step along an axis
MAX_OFFSET_ERROR = 0.05  # voxels

REMEDY = "If both are of the same patient, put them under one subject in the Data module."


def require_same_patient(drawing: Node | None, scans: Sequence[Node], *, compare_grids: bool = False) -> None:
    """Raise InputError if the scene shows that the drawing belongs to none of the scans.

    Args:
        drawing: A segmentation or a point list. Anything else, such as None or an array, is accepted.
        scans: The volumes, the segmentations or the sequence of one patient.
        compare_grids: Whether to refuse a segmentation without a scan if it lies on other voxels than the scans.
    """
    if not isinstance(drawing, slicer.vtkMRMLSegmentationNode | slicer.vtkMRMLMarkupsNode) or drawing in scans:
        return
    name = drawing.GetName()
    scan_name = scans[0].GetName()
    sources = _scans_drawn_on(drawing)
    images = [image for scan in scans for image in _images_of(scan)]
    if any(source in images for source in sources) and len(sources) == 1:
        return

    own_subjects = _subjects_of([drawing]) or _subjects_of(sources)
    scan_subjects = _subjects_of([*scans, *images])
    if own_subjects and scan_subjects:
        if own_subjects <= scan_subjects:
            return
        raise InputError(f"{name} and {scan_name} are under different subjects. Choose this patient's own. {REMEDY}")

    for source in sources:
        if not any(_shows_same_scan(source, image) for image in images):
            raise InputError(
                f"{name} was drawn on {source.GetName()}, and not on {scan_name}. Choose this patient's own. {REMEDY}"
            )
    if compare_grids and not sources and not any(_share_voxels(drawing, image) for image in images):
        raise InputError(
            f"{name} does not lie on the voxels of {scan_name}, so it was drawn on another scan. "
            f"Choose this patient's own. {REMEDY}"
        )


def require_one_subject(scans: Sequence[Node]) -> None:
    """Raise InputError if the Data module lists the scans under different subjects."""
    subjects = {scan: _subjects_of([scan]) or _subjects_of(_images_of(scan)) for scan in scans}
    known = [scan for scan in scans if subjects[scan]]
    for scan in known[1:]:
        if subjects[scan] != subjects[known[0]]:
            raise InputError(
                f"{known[0].GetName()} and {scan.GetName()} are under different subjects. "
                f"Choose the scans of one patient. {REMEDY}"
            )


def _scans_drawn_on(drawing: Node) -> list[Node]:
    """Return the volumes on which a segmentation was painted or the points were clicked, as far as they are known."""
    if drawing.IsA("vtkMRMLSegmentationNode"):
        nodes = [scan_of(drawing)]
    elif drawing.GetStorageNode() is not None and drawing.GetStorageNode().GetFileName():
        nodes = []  # A file holds the IDs that the volumes had in the scene from which it was saved.
    else:
        indices = range(drawing.GetNumberOfControlPoints())
        node_ids = {drawing.GetNthControlPointAssociatedNodeID(index) for index in indices}
        nodes = [scan_of(slicer.mrmlScene.GetNodeByID(node_id)) for node_id in sorted(node_ids) if node_id]
    volumes = [node for node in nodes if node is not None] or [patient_scan(drawing)]
    return [volume for volume in volumes if volume is not None and volume.GetImageData() is not None]


def _images_of(scan: Node) -> list[Node]:
    """Return the volumes and segmentations that stand for a scan, or for the phases of a sequence."""
    if not scan.IsA("vtkMRMLSequenceNode"):
        return [scan_of(scan) or scan]
    browser = browser_of(scan)
    proxy = None if browser is None else browser.GetProxyNode(scan)
    return frames_of(scan) + ([] if proxy is None else [proxy])


def _subjects_of(nodes: Sequence[Node]) -> set[int]:
    """Return the items of the subject hierarchy at the level of a patient that hold any of the nodes."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    level = slicer.vtkMRMLSubjectHierarchyConstants.GetDICOMLevelPatient()
    items = [hierarchy.GetItemByDataNode(node) for node in nodes]
    return {hierarchy.GetItemAncestorAtLevel(item, level) for item in items if item} - {0}


def _shows_same_scan(volume: Node, image: Node) -> bool:
    """Return whether two CTs have the same values. A mask and its CT have only their voxels' positions in common."""
    if _is_ct(volume) and _is_ct(image):
        return np.array_equal(slicer.util.arrayFromVolume(volume), slicer.util.arrayFromVolume(image))
    return _share_voxels(volume, image)


def _is_ct(node: Node) -> bool:
    if not node.IsA("vtkMRMLScalarVolumeNode") or node.GetImageData() is None:
        return False
    lowest, highest = node.GetImageData().GetScalarRange()
    return lowest < 0 or highest > MAX_MASK_VALUE


def _share_voxels(first: Node, second: Node) -> bool:
    """Return whether the voxels of two nodes have the same centres, apart from cropping and the order of the axes.

    That is also assumed if either has no voxels, or if the user has placed it with a transform.
    """
    first_to_ras = _voxels_to_ras(first)
    second_to_ras = _voxels_to_ras(second)
    if first_to_ras is None or second_to_ras is None:
        return True
    first_to_second = np.linalg.solve(second_to_ras, first_to_ras)
    errors = np.abs(first_to_second - first_to_second.round())
    return bool(errors[:3, :3].max() < MAX_AXIS_ERROR and errors[:3, 3].max() < MAX_OFFSET_ERROR)


def _voxels_to_ras(node: Node) -> Floats | None:
    """Return the (4, 4) matrix of a volume's or a painted segmentation's grid, unless it is under a transform."""
    if node.GetParentTransformNode() is not None:
        return None
    matrix = vtkMatrix4x4()
    if node.IsA("vtkMRMLVolumeNode"):
        node.GetIJKToRASMatrix(matrix)
    elif node.IsA("vtkMRMLSegmentationNode") and _is_painted(node.GetSegmentation()):
        node.GetSegmentation().GetLayerDataObject(0, LABEL_MAP).GetImageToWorldMatrix(matrix)
    else:
        return None
    return slicer.util.arrayFromVTKMatrix(matrix)


def _is_painted(segmentation: Node) -> bool:
    return segmentation.GetSourceRepresentationName() == LABEL_MAP and segmentation.GetNumberOfLayers(LABEL_MAP) > 0
