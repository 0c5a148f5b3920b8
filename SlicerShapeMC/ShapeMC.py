"""The entry file of the Slicer module.

Slicer imports this file at every start. The rest of ShapeMC is imported only when it is first used, so that the start
is not delayed. The logic is in `ShapeMCLib.logic`, and the widgets are in `ShapeMCLib.panel`.
"""

import time
from pathlib import Path
from typing import Any

import slicer
from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleTest,
    ScriptedLoadableModuleWidget,
)

EFFECT_FILE = Path(__file__).parent / "ShapeMCLib" / "effect" / "ShapeMCEffect" / "ShapeMCEffect.py"

HELP = """
<p>ShapeMC learns how a lung, or any segmented structure, varies in shape, from as few as five cases.</p>
<ol>
<li>In the tab <b>Build</b>, add chest CTs, segmentations or surface models, or press <b>Sample cases</b>.</li>
<li>Choose the structure, and press <b>Build model</b>.</li>
<li>The table lists the worst cases first. Click a row to see the fitted outline over its CT.</li>
<li>In the tab <b>Explore</b>, move the sliders.</li>
</ol>
<p><b>Compare</b> tests whether groups of cases differ. <b>Correct</b> completes and repairs a patient's segmentation,
as the effect <b>ShapeMC</b> does in Segment Editor. <b>Motion</b> measures, learns and predicts breathing.</p>
<p>ShapeMC is for research. It is not a medical device.</p>
"""


class ShapeMC(ScriptedLoadableModule):
    """The description of the module in Slicer's list of modules."""

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        parent.title = "ShapeMC"
        parent.categories = ["Shape Analysis"]
        parent.dependencies = [
            "Colors",
            "Markups",
            "Models",
            "Plots",
            "Segmentations",
            "Sequences",
            "Tables",
            "Transforms",
        ]
        parent.contributors = ["The ShapeMC project"]
        parent.helpText = HELP
        parent.acknowledgementText = "Built on NumPy, SciPy, VTK, SimpleITK and pydicom."

    def setup(self) -> None:
        """Register the Segment Editor effect. Slicer calls this after it has set up the modules that this one needs."""
        effect = slicer.qSlicerSegmentEditorScriptedEffect(None)
        effect.setPythonSource(EFFECT_FILE.as_posix())
        slicer.qSlicerSegmentEditorEffectFactory.instance().registerEffect(effect)
        slicer.mrmlScene.AddObserver(slicer.mrmlScene.EndImportEvent, _prepare_opened_scene)


def _prepare_opened_scene(*_: object) -> None:
    """Make the models of an opened scene safe to save again, even if the user never opens this module."""
    if any(node.GetAttribute("ShapeMC.Derived") for node in slicer.util.getNodesByClass("vtkMRMLStorableNode")):
        from ShapeMCLib.model_files import prepare_opened_attachments

        prepare_opened_attachments()


class ShapeMCWidget(ScriptedLoadableModuleWidget):
    """The module's widget. It passes Slicer's calls on to the panel."""

    def setup(self) -> None:
        from ShapeMCLib.logic import ShapeMCLogic
        from ShapeMCLib.panel.panel import Panel

        super().setup()
        self.logic = ShapeMCLogic()
        self.panel = Panel(self.logic, self.layout)

    def enter(self) -> None:
        self.panel.enter()

    def exit(self) -> None:
        self.panel.exit()

    def cleanup(self) -> None:
        self.panel.close()
        self.logic.close()


class ShapeMCTest(ScriptedLoadableModuleTest):
    """The check of an installation that Slicer's Self Tests module runs."""

    def runTest(self) -> None:
        self.test_sample_cases_make_a_model()

    def test_sample_cases_make_a_model(self) -> None:
        """Build a model of three synthetic chests in a worker process, and move its first mode.

        The model stays in the scene. The user's own nodes are not changed.
        """
        import numpy as np

        from ShapeMCLib.building import build_task
        from ShapeMCLib.cases import add_cases, cases_by_name
        from ShapeMCLib.logic import ShapeMCLogic
        from ShapeMCLib.nodes.scene import remove_nodes
        from ShapeMCLib.nodes.surfaces import node_to_mesh

        self.delayDisplay("Building a model from three synthetic chests")
        logic = ShapeMCLogic()
        scans = []
        try:
            scans = logic.sample_cases(3)
            cases, _ = add_cases(scans)
            job = logic.jobs.start(build_task(cases_by_name(cases), logic.jobs.folder, points=300))
            while not job.poll():
                time.sleep(0.02)
            shape_model, _ = job.result()

            mean = node_to_mesh(shape_model.node)
            litres = mean.volume / 1e6
            assert 0.5 < litres < 6, "The volume of the mean lung is not plausible."
            assert mean.points[:, 0].mean() < 0, "The right lung is not on the patient's right side."

            logic.show(shape_model.node, [2.0])
            shown_points = node_to_mesh(shape_model.node).points
            expected_points = shape_model.model.instance([2.0])
            assert np.allclose(shown_points, expected_points, atol=1e-3), "The node does not follow the first mode."
        finally:
            remove_nodes(*scans)  # Otherwise the synthetic chests would be cases of the user's next build.
            logic.close()
        self.delayDisplay("Passed")


def __getattr__(name: str) -> Any:
    """Import `ShapeMCLogic` when it is first asked for, as by `from ShapeMC import ShapeMCLogic`."""
    if name != "ShapeMCLogic":
        raise AttributeError(f"module 'ShapeMC' has no attribute {name!r}")
    from ShapeMCLib.logic import ShapeMCLogic

    return ShapeMCLogic
