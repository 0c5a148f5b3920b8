"""The module that Slicer finds. It imports the rest on first use, so that it adds nothing to Slicer's start."""

from typing import Any

from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleTest,
    ScriptedLoadableModuleWidget,
)

HELP = """
<p>Learns how a lung, or any segmented structure, varies in shape, from as few as five cases.</p>
<ol>
<li>Under <b>Cases</b>, add chest CTs, segmentations or surface models, or make sample cases.</li>
<li>Under <b>Build</b>, choose the structure and press <b>Build model</b>.</li>
<li>Click the rows at the top of the table, which need a look most, to see each fit over its CT.</li>
<li>Under <b>Explore</b>, move the sliders.</li>
</ol>
<p><b>Evaluate</b> compares methods on your cases. <b>Correct</b> and <b>Edit</b> mend a patient's segmentation with the
model. <b>Motion model</b> and <b>Motion</b> learn and predict breathing.</p>
<p>For research. This is not a medical device.</p>
"""


class ShapeMC(ScriptedLoadableModule):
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


class ShapeMCWidget(ScriptedLoadableModuleWidget):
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
    def runTest(self) -> None:
        self.test_sample_cases_make_a_model()

    def test_sample_cases_make_a_model(self) -> None:
        from ShapeMCLib.self_test import build_from_samples

        self.delayDisplay("Building a model from three synthetic chests")
        build_from_samples()
        self.delayDisplay("Passed")


def __getattr__(name: str) -> Any:
    if name != "ShapeMCLogic":
        raise AttributeError(f"module 'ShapeMC' has no attribute {name!r}")
    from ShapeMCLib.logic import ShapeMCLogic

    return ShapeMCLogic
