"""A simulated user, who opens the module, presses its buttons and reads what it shows."""

from typing import NamedTuple

from PySide6.QtCore import QEvent, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QPushButton

from slicer_host import pythonqt

WINDOW_WIDTH_PIXELS = 391  # the default width of the module panel on the desktop
WINDOW_HEIGHT_PIXELS = 420  # what is left of its height on a screen of 1366 by 768 pixels


class CaseRow(NamedTuple):
    """The texts in one row of the table of cases."""

    name: str
    state: str
    fit_mm: str
    notes: str


class User:
    """Operates the real panel.

    Attributes:
        widget: The module's widget, which holds `panel` and `logic`.
        window: The PySide6 window that shows the panel.
        cases, build, explore: The three sections that are unfolded at the start.
    """

    def __init__(self, application):
        self.application = application
        self.widget = application.open_module()
        self.panel = self.widget.panel
        self.logic = self.widget.logic
        self.window = pythonqt.unwrap(self.widget.parent)
        self.window.resize(WINDOW_WIDTH_PIXELS, WINDOW_HEIGHT_PIXELS)
        self.window.show()
        self.cases = self.panel.sections["Cases"]
        self.build = self.panel.sections["Build"]
        self.explore = self.panel.sections["Explore"]
        self._tabs = pythonqt.unwrap(self.panel.tabs)
        self._table = pythonqt.unwrap(self.cases.table.widget)

    def close(self):
        """Close the module, as Slicer does when it exits."""
        self.widget.cleanup()
        self.window.deleteLater()
        self.application.qt.sendPostedEvents(None, QEvent.DeferredDelete)

    def wait(self):
        """Run the event loop until the panel has no job."""
        self.application.run_until(lambda: not self.panel.is_busy)

    @property
    def message(self):
        """The message that the panel shows."""
        return self.panel.status.message.text

    def unfold(self, title):
        """Open the tab of the section with this title, unfold the section, and return it."""
        section = self.panel.sections[title]
        self._open_tab_of(pythonqt.unwrap(section.box))
        section.box.collapsed = False
        return section

    def open_tab(self, title):
        titles = [self._tabs.tabText(index) for index in range(self._tabs.count())]
        self._tabs.setCurrentIndex(titles.index(title))

    def button(self, text):
        """Return the only button with this text in the open tab, or else the only one in the panel."""
        buttons = [child for child in self.window.findChildren(QPushButton) if child.text() == text]
        open_page = self._tabs.currentWidget()
        (button,) = [button for button in buttons if open_page.isAncestorOf(button)] or buttons
        return button

    def press(self, text, *, wait=True):
        """Open a button's tab and press it. It must be enabled and visible. By default, wait for any job."""
        self.application.process_events()
        button = self.button(text)
        self._open_tab_of(button)
        assert button.isEnabled(), f"The button {text} is disabled."
        assert button.isVisible(), f"The button {text} is hidden."
        button.click()
        if wait:
            self.wait()

    def pick(self, button_text, item_text):
        """Choose an item in the menu of a button, and wait for any job."""
        self.application.process_events()
        button = self.button(button_text)
        self._open_tab_of(button)
        assert button.isEnabled(), f"The button {button_text} is disabled."
        (item,) = (item for item in button.menu().actions() if item_text in item.text())
        item.trigger()
        self.wait()

    def _open_tab_of(self, widget):
        for index in range(self._tabs.count()):
            if self._tabs.widget(index).isAncestorOf(widget):
                self._tabs.setCurrentIndex(index)
        self.application.process_events()

    def choose(self, selector, node):
        """Choose a node in a node selector."""
        self.application.process_events()
        selector.setCurrentNode(node)
        assert selector.currentNode() is node, "The selector does not offer this node."
        pythonqt.unwrap(selector).nodeActivated.emit(node)
        self.application.process_events()

    def slide(self, mode, standard_deviations):
        """Move a slider under Explore. The first mode is 0."""
        self.explore.mode_sliders.sliders[mode].value = standard_deviations

    @property
    def rows(self):
        """The rows of the table of cases, from the top."""
        self.application.process_events()
        rows = []
        for row in range(self._table.rowCount()):
            texts = [self._table.item(row, column).text() for column in range(self._table.columnCount())]
            rows.append(CaseRow(*texts))
        return rows

    @property
    def case_names(self):
        """The names in the table of cases, from the top."""
        return [row.name for row in self.rows]

    def click_case(self, name):
        """Click the row of a case, and wait until the case is shown."""
        self._open_tab_of(self._table)
        self._table.scrollToItem(self._name_item(name))
        cell = self._table.visualItemRect(self._name_item(name))
        QTest.mouseClick(self._table.viewport(), Qt.LeftButton, pos=cell.center())
        self.wait()

    def untick_case(self, name):
        self._name_item(name).setCheckState(Qt.Unchecked)

    def save_and_reopen_scene(self, path):
        """Save the scene as a .mrb bundle, close it, and read it again.

        Other nodes take the first IDs before the bundle is read. So Slicer must give the saved nodes new IDs, and
        code that remembers a node by anything but a node reference fails.
        """
        scene = self.application.scene
        assert scene.WriteToMRB(str(path))
        self.application.close_scene()
        self.wait()
        for node_class in ("vtkMRMLModelNode", "vtkMRMLTextNode", "vtkMRMLTransformNode", "vtkMRMLTableNode"):
            scene.AddNewNodeByClass(node_class)
        assert scene.ReadFromMRB(str(path))
        self.wait()

    def _name_item(self, name):
        return self._table.item(self.case_names.index(name), 0)
