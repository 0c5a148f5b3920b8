"""The Build section."""

import re
from typing import Any

import qt

from shapemc.cases.correspondence import POINT_LIMITS
from shapemc.cases.quality import Quality
from shapemc.errors import InputError
from ShapeMCLib.building import build_task
from ShapeMCLib.cases import cases_by_name, included_cases, show_only_case
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.section import Section, spin_box
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ShapeModel

STRUCTURES = {"Right lung": "right-lung", "Left lung": "left-lung", "Both lungs": "lungs", "The only segment": None}
METHODS = {"Local (recommended)": "local", "Patch-based (PIMC)": "pimc", "Classical (PCA)": "pca", "FEM-PCA": "fem"}
_TIPS = {
    "structure": "What to model. Lungs are found in CTs by themselves. For another organ, type its segment's name.",
    "method": "How variation is learned. Local gets the most from few cases. Classical needs many, and gives at most "
    "one mode fewer than there are cases.",
    "rank": "The most ways of varying that the model keeps. More fit new patients more closely, in a larger file.",
    "points": "How finely each surface is described. 2,000 suits a lung; more take longer.",
    "part_count": "How many regions the patch-based method cuts the surface into, to vary one by one. The parts "
    "that Explore shows follow this too.",
    "sparsity": "The share of the surface that the patch-based method takes from the cases for each made-up shape.",
    "seed": "Fixes the random choices. The same cases and seed always give the same model.",
    "labels": "For label maps: the values that together make up the structure, such as 4, 5, 6 for three lobes.",
    "mirror": "Reflect cases of the other side, such as left lungs among right ones, instead of leaving them out.",
    "transforms": "Also add, for each case, the transform that carries the atlas onto it.",
}


class Build(Section):
    title = "Build"

    def setup(self) -> None:
        structure, rank = qt.QComboBox(), spin_box(0, 2000)
        structure.editable = True
        structure.addItems(list(STRUCTURES))
        rank.specialValueText = "Automatic"
        self.form.addRow("Structure:", self.bind("structure", structure, _TIPS["structure"]))
        self.labels = self.bind("labels", qt.QLineEdit(), _TIPS["labels"])
        self.labels.placeholderText = "Only for label maps, such as 4, 5, 6"
        self.form.addRow("Labels:", self.labels)
        self.advanced, form = desktop.collapsible("Advanced", collapsed=True)
        form.addRow("Method:", self.bind("method", qt.QComboBox(), _TIPS["method"], METHODS))
        self.fields = {
            "rank": ("Modes (rank):", rank),
            "points": ("Points:", spin_box(*POINT_LIMITS, 500)),
            "part_count": ("Parts:", spin_box(1, 100)),
            "sparsity": ("Sparsity:", spin_box(0.05, 1.0, 0.05)),
            "seed": ("Seed:", spin_box(0, 10**6)),
            "mirror": ("Mirror:", qt.QCheckBox()),
            "transforms": ("Keep transforms:", qt.QCheckBox()),
        }
        for name, (label, widget) in self.fields.items():
            form.addRow(label, self.bind(name, widget, _TIPS[name]))
        self.row(self.advanced)
        self.start = self.button("Build model", "Learn a model from the ticked cases.", self._build)
        self.row(self.start)

    def refresh(self) -> None:
        self.start.enabled = not self.panel.is_busy
        self.fields["sparsity"][1].enabled = self.settings.method == "pimc"

    def _build(self) -> None:
        task = build_task(
            cases_by_name(included_cases()), self.logic.jobs.folder, skip_bad=True, **options(self.settings)
        )
        self.panel.start(task, lambda made: self._report(*made))

    def _report(self, shown: ShapeModel, quality: list[Quality]) -> None:
        failed = [f"{row.case} was left out. {row.notes}" for row in quality if row.status == "skipped"]
        doubtful = sum(row.status == "check" for row in quality)
        text = f"Built {shown.node.GetName()} from {len(quality) - len(failed)} cases."
        if doubtful:
            text += f" Look at the {doubtful} marked Check: click a row to see its fit."
        self.panel.status.say("\n".join([text, *failed]), fault=bool(failed))
        show_only_case(None)
        self.panel.choose(shown.node)


def options(settings: Settings) -> dict[str, Any]:
    """The keywords for a build."""
    labels = re.findall(r"[^\s,;]+", settings.labels)
    if not all(label.isdecimal() for label in labels):
        raise InputError(f"Labels must be whole numbers, such as 4, 5, 6, not “{settings.labels}”.")
    plain = ("method", "points", "part_count", "sparsity", "seed", "mirror", "transforms")
    return {name: getattr(settings, name) for name in plain} | {
        "structure": STRUCTURES.get(settings.structure, settings.structure.strip() or None),
        "labels": list(map(int, labels)) or None,
        "rank": settings.rank or None,
    }
