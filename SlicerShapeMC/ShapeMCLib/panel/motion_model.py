"""The Motion model section: patients' breaths, and the model that is learned from them."""

import qt

from shapemc.errors import InputError
from shapemc.motion import MotionQuality
from ShapeMCLib.motion_model import add_motion_case, motion_build_task, motion_cases
from ShapeMCLib.nodes.scene import Node, remove_nodes
from ShapeMCLib.panel.files import report_buttons
from ShapeMCLib.panel.section import Section

SCANS = ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode")
_MOVES = {"Exhale onto inhale": "exhale", "Inhale onto exhale": "inhale"}
_TIPS = {
    "inhale": "A CT or a lung segmentation at inhale, or the sequence of a 4D CT, whose two ends are found for you.",
    "exhale": "The same patient at exhale, or a transform between the two phases from your own registration.",
    "moves": "What the transform does when you apply it in Slicer. Registering with inhale fixed gives the first.",
}


class MotionModel(Section):
    title = "Motion model"
    collapsed = True

    def setup(self) -> None:
        self.inhale = self.select("inhale", [*SCANS, "vtkMRMLSequenceNode"], _TIPS["inhale"])
        self.exhale = self.select("exhale", [*SCANS, "vtkMRMLTransformNode"], _TIPS["exhale"])
        self.moves, self.cases = self.bind("moves", qt.QComboBox(), _TIPS["moves"], _MOVES), qt.QListWidget()
        self.cases.maximumHeight = 100
        self.row(self.inhale, label="Inhale, or 4D CT:")
        self.row(self.exhale, label="Exhale, or transform:")
        self.row(self.moves, label="The transform lays:")
        self.row(
            self.button("Add patient", "Add this breath to the list.", self._add),
            self.button("Remove patient", "Take the chosen row off the list. Its data stays.", self._remove),
        )
        self.row(self.cases)
        tip = "Learn how both lungs move. The method, modes and seed are those under Build."
        self.start = self.button("Build motion model", tip, self._build)
        self.row(self.start)
        self._reports = report_buttons(self, "motion", lambda: self.settings.motion_model)
        self.row(*self._reports)

    def refresh(self) -> None:
        inhale, exhale, titles = self.settings.inhale, self.settings.exhale, [breath.title for breath in motion_cases()]
        self.exhale.enabled = not (inhale and inhale.IsA("vtkMRMLSequenceNode"))
        self.moves.enabled = bool(exhale and exhale.IsA("vtkMRMLTransformNode"))
        self.start.enabled = not self.panel.is_busy
        for button in self._reports:
            button.enabled = self.settings.motion_model is not None
        if titles != [self.cases.item(row).text() for row in range(self.cases.count)]:
            self.cases.clear()
            self.cases.addItems(titles)

    def _add(self) -> None:
        if self.settings.inhale is None:
            raise InputError("Choose an inhale scan or a 4D CT first.")
        add_motion_case(self.settings.inhale, self.settings.exhale, moves=self.settings.moves)
        self.settings.inhale = self.settings.exhale = None

    def _remove(self) -> None:
        if self.cases.currentRow < 0:
            raise InputError("Click a patient in the list first.")
        remove_nodes(motion_cases()[self.cases.currentRow].node)

    def _build(self) -> None:
        options = {"method": self.settings.method, "rank": self.settings.rank or None, "seed": self.settings.seed}
        task = motion_build_task(motion_cases(), self.logic.jobs.folder, skip_bad=True, **options)
        self.panel.start(task, lambda made: self._report(*made))

    def _report(self, node: Node, quality: list[MotionQuality]) -> None:
        failed = [f"{row.case} was left out. {row.notes}" for row in quality if row.status == "skipped"]
        doubts = [f"Check {row.case}. {row.notes}" for row in quality if row.status == "check"]
        text = f"Built {node.GetName()} from {len(quality) - len(failed)} patients."
        self.panel.status.say("\n".join([text, *failed, *doubts]), fault=bool(failed))
