"""The point lists and curves that the user has drawn on a scan, to which a model is then fitted."""

from ShapeMCLib import views
from ShapeMCLib.nodes.scene import DERIVED, Node, NodeReference, add_node, find_nodes, folder_of

MARKUP_COLOUR = (1.0, 0.9, 0.1)  # RGB, a yellow that stands out on a CT and on the surfaces; chosen by eye


class Markup:
    """A point list or a curve.

    Attributes:
        drawn_on: The scan in whose fits it is used, or None if it is used in none.
    """

    drawn_on = NodeReference()

    def __init__(self, node: Node) -> None:
        self.node = node


def add_markup(scan: Node, *, is_curve: bool) -> Node:
    """Add an empty closed curve or point list that is used in the fits on this scan."""
    kind, name = ("MarkupsClosedCurve", "curve") if is_curve else ("MarkupsFiducial", "points")
    node = add_node(kind, f"{scan.GetName()} {name}", folder_of(scan), derived=False)
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    display.SetSelectedColor(MARKUP_COLOUR)
    display.SetPointLabelsVisibility(False)
    display.SetPropertiesLabelVisibility(False)
    Markup(node).drawn_on = scan
    views.assign_to_scan(node, scan)
    return node


def available_markups(scan: Node) -> list[Node]:
    """Return the user's point lists and curves, except those that belong to another scan."""
    nodes = [*find_nodes("MarkupsFiducial"), *find_nodes("MarkupsCurve")]
    return [node for node in nodes if not node.GetAttribute(DERIVED) and views.patient_scan(node) in (scan, None)]


def used_markups(scan: Node) -> list[Node]:
    """Return the point lists and curves that are used in the fits on this scan."""
    return [node for node in available_markups(scan) if Markup(node).drawn_on is scan]
