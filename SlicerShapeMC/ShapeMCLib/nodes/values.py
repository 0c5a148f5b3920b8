"""Nodes, and parts of them, as files that the library reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import SimpleITK as sitk

from shapemc.errors import InputError
from shapemc.io.meshes import write_mesh
from shapemc.io.points import write_points
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.nodes.segmentations import labels_of, segment_id
from ShapeMCLib.nodes.surfaces import mesh_of
from ShapeMCLib.nodes.volumes import image_of, write_voxels

ENDINGS = {
    "vtkMRMLScalarVolumeNode": ".nrrd",
    "vtkMRMLSegmentationNode": ".seg.nrrd",
    "vtkMRMLModelNode": ".vtp",
    "vtkMRMLMarkupsNode": ".mrk.json",
}


@dataclass(frozen=True, eq=False)
class Extract:
    """A job's argument that is not a whole node, such as one segment or one frame. `make` gives it as an image."""

    node: Node
    make: Callable[[], sitk.Image]
    ending: str = ".nrrd"


def segment_of(node: Node, segment: str = "") -> Node | Extract:
    """That segment alone, given by its ID or its name; with none, the whole node."""
    if not segment:
        return node
    found = segment_id(node, segment)
    return Extract(node, lambda: labels_of(node, found), ".seg.nrrd")


def frames_of(sequence: Node) -> list[Extract]:
    """Each volume or segmentation of a sequence."""
    frames = [sequence.GetNthDataNode(number) for number in range(sequence.GetNumberOfDataNodes())]
    if len(frames) < 2 or not any(map(frames[0].IsA, ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode"))):
        raise InputError(f"{sequence.GetName()} is not a sequence of scans. Give a 4D CT, or its segmentations.")
    return [Extract(sequence, partial(voxels_of, frame), ending_for(frame)) for frame in frames]


def voxels_of(node: Node) -> sitk.Image:
    return labels_of(node) if node.IsA("vtkMRMLSegmentationNode") else image_of(node)


def ending_for(node: Node | Extract) -> str:
    if isinstance(node, Extract):
        return node.ending
    for kind, ending in ENDINGS.items():
        if node.IsA(kind):
            return ending
    raise InputError(f"{node.GetName()} cannot be used here. Give a volume, a segmentation, a model or a point list.")


def write_node(node: Node | Extract, path: Path) -> None:
    """Write it in world coordinates. An unchanged node gives the same bytes, so a build does not redo its case."""
    ending = ending_for(node)
    if ending == ".vtp":
        write_mesh(mesh_of(node), path)
    elif ending == ".mrk.json":
        write_points(mesh_of(node).points, path)
    else:
        write_voxels(node.make() if isinstance(node, Extract) else voxels_of(node), path)
