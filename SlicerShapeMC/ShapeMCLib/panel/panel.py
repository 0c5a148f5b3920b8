"""The whole panel. It makes a tab of sections for each task, and refreshes them whenever the scene changes."""

import qt
import slicer

from ShapeMCLib.cases import remove_deleted_cases
from ShapeMCLib.exploring import remove_orphan_playbacks
from ShapeMCLib.landmarks import hide_outdated_landmarks
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.model_files import remove_orphan_attachments
from ShapeMCLib.nodes.parts import remove_orphan_parts
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.build import BuildSection, EvaluateSection
from ShapeMCLib.panel.cases import CasesSection
from ShapeMCLib.panel.compare import GroupsSection, StudySection
from ShapeMCLib.panel.context import PanelContext
from ShapeMCLib.panel.correct import CorrectSection, MarkupsSection
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.edit import EditSection
from ShapeMCLib.panel.explore import ExploreSection
from ShapeMCLib.panel.landmarks import LandmarksSection
from ShapeMCLib.panel.motion_measure import MeasuredMotionSection, MeasureSection
from ShapeMCLib.panel.motion_model import MotionModelSection
from ShapeMCLib.panel.motion_predict import PredictedBreathSection, PredictSection
from ShapeMCLib.panel.section import Section
from ShapeMCLib.studies import hide_outdated_studies

# The title of each tab, and its sections from the top to the bottom.
TABS: dict[str, tuple[type[Section], ...]] = {
    "Build": (CasesSection, BuildSection, EvaluateSection),
    "Explore": (ExploreSection,),
    "Compare": (GroupsSection, StudySection, LandmarksSection),
    "Correct": (CorrectSection, MarkupsSection, EditSection),
    "Motion": (MeasureSection, MeasuredMotionSection, PredictSection, PredictedBreathSection, MotionModelSection),
}

MIN_TABS_WIDTH_PIXELS = 337  # Slicer adds 54 pixels, which gives the dock's usual width of 391.
MIN_TABS_HEIGHT_PIXELS = 150  # about five rows


class Panel(PanelContext):
    """Fills the module's layout. The module's widget calls `enter`, `exit` and `close`.

    Attributes:
        sections: The sections, by their titles.
        tabs: The widget that holds the tabs.
    """

    def __init__(self, logic: ShapeMCLogic, layout: Widget) -> None:
        super().__init__(logic)
        self.sections: dict[str, Section] = {}
        self.tabs = qt.QTabWidget()
        with self.setting_widgets():
            for title, section_classes in TABS.items():
                self.tabs.addTab(self._make_page(section_classes), title)

        # The tabs take the room that the dock has, and never ask for more. So the dock neither grows nor scrolls.
        self.tabs.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Ignored)
        # Until the user drags its edge, Slicer makes the dock as narrow as this minimum allows.
        self.tabs.minimumWidth = max(MIN_TABS_WIDTH_PIXELS, self.tabs.tabBar().sizeHint.width())
        self.tabs.minimumHeight = MIN_TABS_HEIGHT_PIXELS
        layout.addWidget(self.tabs, 1)
        layout.addWidget(self.status.widget)

        self.observe_scene()
        self.refresh()

    def _make_page(self, section_classes: tuple[type[Section], ...]) -> Widget:
        page = qt.QWidget()
        column = qt.QVBoxLayout(page)
        column.setContentsMargins(0, 0, 0, 0)
        for section_class in section_classes:
            section = section_class(self)
            self.sections[section.title] = section
            column.addWidget(section.box)
        column.addStretch(1)
        return desktop.make_scroll_area(page)

    def unfold_only(self, title: str) -> None:
        for index, section_classes in enumerate(TABS.values()):
            titles = [section_class.title for section_class in section_classes]
            if title in titles:
                for other_title in titles:
                    self.sections[other_title].box.collapsed = other_title != title
                self._scroll_to(self.sections[title].box, self.tabs.widget(index))

    def _scroll_to(self, box: Widget, page: Widget) -> None:
        """Scroll a tab so that the box is at its top, as far as the tab is long enough."""
        self.refresh()  # This shows a section that was hidden while it had no result.
        page.widget().layout().activate()
        qt.QApplication.sendPostedEvents(None, qt.QEvent.LayoutRequest)
        page.verticalScrollBar().value = box.y

    def enter(self) -> None:
        """Bring the panel up to date when the user opens the module."""
        self._is_module_open = True
        self._idle_worker_timer.start()
        self.refresh()

    def exit(self) -> None:
        """Stop refreshing the widgets while the user is in another module. Running jobs continue."""
        self._is_module_open = False
        self._idle_worker_timer.start()

    def refresh(self) -> None:
        """Make `model` and all widgets agree with the scene."""
        if slicer.mrmlScene.IsBatchProcessing():
            return

        # These run in any module, because the user may delete or edit a node there and then save the scene.
        remove_deleted_cases()
        remove_orphan_attachments()
        remove_orphan_playbacks()
        remove_orphan_parts()
        hide_outdated_studies()
        hide_outdated_landmarks()
        if not self._is_module_open:
            return

        with self.setting_widgets():
            self.model = self.load_chosen_model()
            for section in self.sections.values():
                section.show_settings()
                section.refresh()

    def release_scene(self) -> None:
        super().release_scene()
        for section in self.sections.values():
            section.refresh_when_modified(None)
