"""The nodes that show the motion of a tumour and of points, whether it was measured or predicted."""

import SimpleITK as sitk
import slicer

from ShapeMCLib.nodes.images import add_segmentation
from ShapeMCLib.nodes.scene import Node, mark_as_result

# The appearance of the nodes, chosen by eye.
TUMOUR_COLOUR = (1.0, 0.6, 0.1)  # RGB, an orange
TARGET_COLOURS = ((0.1, 0.85, 1.0), (1.0, 0.35, 0.75))  # RGB: cyan for the swept space, and pink for a margin
TUMOUR_FILL_OPACITY = 0.25
TARGET_FILL_OPACITY = 0.1
TARGET_OPACITY_3D = 0.3
OUTLINE_THICKNESS = 2  # pixels
POINT_COLOUR = (0.3, 1.0, 0.3)  # RGB, a green
POINT_SIZE_PERCENT = 1.5  # of the view's size, which is half of Slicer's default
MAX_LABELLED_POINTS = 10  # More labels would cover the anatomy.


def add_moving_tumour(labels: sitk.Image, transform: Node, name: str, folder: int) -> Node:
    """Add a copy of the tumour's segment, under the transform that moves it."""
    tumour = add_segmentation(labels, name, folder, derived=True)
    tumour.GetSegmentation().GetNthSegment(0).SetColor(*TUMOUR_COLOUR)
    tumour.GetDisplayNode().SetOpacity2DFill(TUMOUR_FILL_OPACITY)
    tumour.CreateClosedSurfaceRepresentation()
    tumour.SetAndObserveTransformNodeID(transform.GetID())
    return tumour


def add_target_volume(labels: sitk.Image, name: str, folder: int, scan: Node | None) -> Node:
    """Add an ITV or an envelope as a translucent segmentation of the scan, which the user can edit and save."""
    node = mark_as_result(add_segmentation(labels, name, folder, scan))
    segmentation = node.GetSegmentation()
    for segment_id, colour in zip(segmentation.GetSegmentIDs(), TARGET_COLOURS, strict=False):
        segmentation.GetSegment(segment_id).SetColor(*colour)
    display = node.GetDisplayNode()
    display.SetOpacity2DFill(TARGET_FILL_OPACITY)
    display.SetOpacity3D(TARGET_OPACITY_3D)
    display.SetSliceIntersectionThickness(OUTLINE_THICKNESS)
    node.CreateClosedSurfaceRepresentation()
    return node


def point_names(points: Node | None) -> list[str]:
    """Return the label of each point of a markups node. Anything else, such as an array or a path, has none."""
    if not isinstance(points, slicer.vtkMRMLMarkupsNode):
        return []
    return [points.GetNthControlPointLabel(index) for index in range(points.GetNumberOfControlPoints())]


def style_moving_points(points: Node) -> None:
    """Lock a copy of the user's points, and give it a colour of its own."""
    points.SetLocked(True)
    display = points.GetDisplayNode()
    display.SetSelectedColor(*POINT_COLOUR)
    display.SetGlyphScale(POINT_SIZE_PERCENT)
    display.SetPointLabelsVisibility(points.GetNumberOfControlPoints() <= MAX_LABELLED_POINTS)
