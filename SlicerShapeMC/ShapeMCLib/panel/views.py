"""One thing in view at a time, as models, cases and results would hide one another."""

from ShapeMCLib import editing, playback
from ShapeMCLib.cases import show_only
from ShapeMCLib.motion import breathing
from ShapeMCLib.motion.breathing import BreathingView
from ShapeMCLib.nodes.colours import set_visible
from ShapeMCLib.nodes.scene import nodes_of
from ShapeMCLib.reviewing import Review
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ROLE, ModelView


def clear_views() -> None:
    """Hide all that the panel has shown."""
    show_only(None)
    for view in map(ModelView, nodes_of("Model", ROLE)):
        playback.stop(view)
        set_visible(view.node, False)
        set_visible(view.sphere, False)
    for node in nodes_of("Model", editing.ROLE):
        set_visible(node, False)
        set_visible(node.GetNodeReference(editing.POINTS), False)
    for breath in map(BreathingView, nodes_of("Model", breathing.ROLE)):
        breath.stop()
        breath.set_visible(False)
    if review := Settings().review:
        Review(review).hide()
