"""Loading a case's file to look at it, and making its segmentation to mend it."""

from functools import partial
from pathlib import Path

import SimpleITK as sitk
import slicer

from shapemc.errors import InputError
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.images import is_image, read_image
from ShapeMCLib.calls.shapes import segments_to_mend
from ShapeMCLib.cases import Case, cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.scene import Node, folder_of, nodes_of, remove
from ShapeMCLib.nodes.segmentations import add_segmentation
from ShapeMCLib.nodes.volumes import add_volume


def can_preview(case: Case) -> bool:
    """Whether the case is an image file that has yet to be loaded."""
    return case.scan is None and case.path is not None and Path(case.path).exists() and is_image(case.path)


def previewing(case: Case) -> Task[Node]:
    """Load the case's file. Only one such volume is kept, apart from those that are in use."""

    def finish(image: sitk.Image) -> Node:
        remove(*(other.preview for other in cases() if other.preview and not _is_in_use(other)))
        if image.GetNumberOfComponentsPerPixel() > 1:  # layers of segments
            image = image_from_array(grid_of(image), sitk.GetArrayViewFromImage(image).max(axis=-1))
        case.preview = add_volume(image, case.name)
        return case.preview

    return Task(f"Loading {case.name}", partial(read_image, Path(case.path)), finish, [case.node])


def _is_in_use(case: Case) -> bool:
    """Whether its loaded file is chosen in the panel, or lies behind a segmentation or a correction."""
    users = (node for kind in ("ScriptedModule", "Segmentation", "Model") for node in nodes_of(kind))
    return any(node is not case.node and node.HasNodeReferenceID(None, case.preview.GetID()) for node in users)


def mending(case: Case) -> Task[Node]:
    """Make the segmentation that a build would find, as a node that later builds use instead."""
    data: Node = case.data
    if not (is_image(data) if isinstance(data, Path) else isinstance(data, slicer.vtkMRMLVolumeNode)):
        raise InputError(f"{case.name} is a surface or a set of points, so it has no segmentation to mend.")

    def finish(labels: sitk.Image) -> Node:
        folder = folder_of(case.scan) if case.scan else 0
        case.mended = add_segmentation(labels, f"{case.name} segmentation", folder, case.scan)
        return case.mended

    return Task(f"Segmenting {case.name}", partial(segments_to_mend, data), finish, [case.node])
