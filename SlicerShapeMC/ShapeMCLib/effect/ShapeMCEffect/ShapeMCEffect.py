"""The class through which Segment Editor calls the effect.

Slicer loads this file at every start, so it imports nothing of ShapeMC until the effect is first chosen.
Slicer finds the class by the name of the file, and registers the file as a top-level module with the name of its
folder. That is why both are named after the class.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import qt
import slicer

if TYPE_CHECKING:
    from ShapeMCLib.effect.options import EffectOptions

ICON = Path(__file__).parents[3] / "Resources" / "Icons" / "ShapeMCEffect.png"

# The editor shows the text before the first line break, and folds the rest.
HELP = """<html>Complete or repair with a model<br>.
<p><b>Complete slices:</b> fill the structure on a few slices with Paint or Draw. A blue outline shows the whole
structure, and follows each further stroke. Slices in different directions help most.</p>
<p><b>Find faults:</b> list the dents (blue) and leaks (red) of a whole segment. Click a row to see its region, and
tick the regions to change. The others are yellow.</p>
<p>Nothing changes until you press <b>Apply</b>. Build a model in the ShapeMC module.
ShapeMC is for research. It is not a medical device.</p></html>"""


class ShapeMCEffect:
    """The effect of one editor. Slicer chooses the names of the methods.

    Attributes:
        scriptedEffect: Slicer's side of the effect.
        options: The widgets and their state, or None until the effect is first chosen.
    """

    def __init__(self, scriptedEffect: Any) -> None:
        self.scriptedEffect = scriptedEffect
        self.options: EffectOptions | None = None
        scriptedEffect.name = "ShapeMC"
        scriptedEffect.title = "ShapeMC"
        scriptedEffect.perSegment = True
        scriptedEffect.requireSegments = True
        # A click in a view does nothing in this effect, so the views keep their usual cursor.
        scriptedEffect.showEffectCursorInSliceView = False
        scriptedEffect.showEffectCursorInThreeDView = False

    def clone(self) -> Any:
        """Return a new effect. Each editor has its own."""
        effect = slicer.qSlicerSegmentEditorScriptedEffect(None)
        effect.setPythonSource(Path(__file__).as_posix())
        return effect

    def icon(self) -> Any:
        return qt.QIcon(str(ICON))

    def helpText(self) -> str:
        return HELP

    def activate(self) -> None:
        if self.options is None:
            from ShapeMCLib.panel.desktop import wait_cursor

            with wait_cursor():
                from ShapeMCLib.effect.options import EffectOptions

                self.options = EffectOptions(self.scriptedEffect)
            self.scriptedEffect.addOptionsWidget(self.options.widget)
        self.options.set_active(True)

    def deactivate(self) -> None:
        if self.options is not None:
            self.options.set_active(False)

    def cleanup(self) -> None:
        if self.options is not None:
            self.options.close()
            self.options = None
