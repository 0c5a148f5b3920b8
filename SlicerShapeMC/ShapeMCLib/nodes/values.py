"""Any node that can be a case, as a file that the library reads."""

from pathlib import Path

import SimpleITK as sitk

from shapemc.errors import InputError
from shapemc.io.images import itk_writing
from shapemc.io.meshes import write_mesh
from shapemc.io.points import write_points
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.nodes.segmentations import labels_of
from ShapeMCLib.nodes.surfaces import mesh_of
from ShapeMCLib.nodes.volumes import image_of

ENDINGS = {
    "vtkMRMLScalarVolumeNode": ".nrrd",
    "vtkMRMLSegmentationNode": ".seg.nrrd",
    "vtkMRMLModelNode": ".vtp",
    "vtkMRMLMarkupsNode": ".mrk.json",
}


def ending_for(node: Node) -> str:
    for kind, ending in ENDINGS.items():
        if node.IsA(kind):
            return ending
    raise InputError(f"{node.GetName()} cannot be used here. Give a volume, a segmentation, a model or a point list.")


def write_node(node: Node, path: Path) -> None:
    """Write it in world coordinates. An unchanged node gives the same bytes, so a build does not redo its case."""
    ending = ending_for(node)
    if ending == ".vtp":
        write_mesh(mesh_of(node), path)
    elif ending == ".mrk.json":
        write_points(mesh_of(node).points, path)
    else:
        image = image_of(node) if ending == ".nrrd" else labels_of(node)
        with itk_writing(path):
            sitk.WriteImage(image, str(path), useCompression=False)  # Slicer waits for this
