"""The Cases section: gathering cases, looking at them, and mending their segmentations."""

from collections.abc import Sequence
from typing import Any

from shapemc.errors import InputError
from ShapeMCLib.cases import (
    SceneCase,
    add_cases,
    can_preview,
    preview_task,
    remove_case,
    sample_cases_task,
    scene_cases,
    segmentation_task,
    show_only_case,
    usable_nodes,
)
from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.files import FILE_ENDINGS
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.case_table import CaseTable
from ShapeMCLib.panel.section import Section, plain_label
from ShapeMCLib.panel.views import clear_views, look_at, show_slices

SAMPLE_COUNT = 6


class Cases(Section):
    title = "Cases"

    def setup(self) -> None:
        self._loading: Job[Any] | None = None
        self.selector, self.table = desktop.node_selector(list(FILE_ENDINGS)), CaseTable()
        self.row(
            self.selector,
            self.button("Add", "Add the chosen volume, segmentation or model.", self._add_chosen),
            self.button("Add all", "Add the scene's volumes, segmentations and models.", self._add_all),
        )
        self.samples = self.button("Make sample cases", "Six synthetic chest CTs to try things on.", self._make_samples)
        self.row(
            self.button("Add files…", "Add CTs, label maps or meshes without loading them.", self._add_files),
            self.button("Add folder…", "Add the files and DICOM series in a folder.", self._add_folder),
            self.samples,
        )
        self.row(self.table.widget)
        self.notes = plain_label()  # in full, as their column is narrow
        self.row(self.notes)
        self.mend = self.button("Mend segmentation", "Open it in Segment Editor. The next build uses it.", self._mend)
        self.remove = self.button("Remove case", "Take the case off the list. Its data stays.", self._remove)
        self.row(self.mend, self.remove)
        self.on(self.table.widget, "cellChanged(int,int)", self._tick)
        self.on(self.table.widget, "itemSelectionChanged()", self._select)
        self.on(self.table.widget, "cellClicked(int,int)", self._select)

    def refresh(self) -> None:
        self.table.show(scene_cases())
        self.notes.text, self.notes.visible = self.table.selected_notes, bool(self.table.selected_notes)
        self.samples.enabled = not self.panel.is_busy
        self.remove.enabled = self.table.selected is not None
        self.mend.enabled = self.table.selected is not None and not self.panel.is_busy

    def _add(self, given: Sequence[Any]) -> None:
        before = len(scene_cases())
        notes = add_cases(given)[1]
        count = len(scene_cases()) - before
        self.panel.status.say(" ".join([f"Added {count} case{'' if count == 1 else 's'}.", *notes]))
        self.panel.refresh_soon()

    def _add_chosen(self) -> None:
        if self.selector.currentNode() is None:
            raise InputError("The scene has nothing to add. Load a CT first, or add files.")
        self._add([self.selector.currentNode()])

    def _add_all(self) -> None:
        self._add(usable_nodes())

    def _add_files(self) -> None:
        if paths := desktop.ask_files("Add cases"):
            self._add(paths)

    def _add_folder(self) -> None:
        if folder := desktop.ask_folder("Add a folder of cases"):
            self._add([folder])

    def _make_samples(self) -> None:
        self.panel.start(sample_cases_task(SAMPLE_COUNT), lambda made: self._show(made[0]))

    def _tick(self) -> None:
        for case, ticked in self.table.ticks().items():
            case.included = ticked
        self.panel.refresh_soon()

    def _remove(self) -> None:
        if case := self.table.selected:
            set_visible(case.fit, False)
            remove_case(case)

    def _select(self) -> None:
        self.panel.refresh_soon()
        if not (case := self.table.selected):
            return
        self._show(case)
        if can_preview(case) and (self._loading is None or self._loading.is_finished):
            self._loading = self.panel.start(
                preview_task(case), lambda _: self._select()
            )  # which may be another by then

    def _show(self, chosen: SceneCase) -> None:
        """The case alone: its scan, its segmentation or surface, and the outline that was fitted to it."""
        clear_views()
        show_only_case(chosen)
        show_slices(chosen.scan, drawn := chosen.fit or chosen.segmentation or chosen.source)
        look_at(drawn)

    def _mend(self) -> None:
        if case := self.table.selected:
            if case.segmentation is not None:
                self._edit(case)
            else:
                self.panel.start(segmentation_task(case), lambda _: self._edit(case))

    def _edit(self, case: SceneCase) -> None:
        self._show(case)
        desktop.edit_segments(case.segmentation, case.scan)
