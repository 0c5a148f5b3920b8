"""Using the panel as a person does."""

from PySide6.QtCore import QEvent, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QPushButton

from slicer_host import pythonqt


class User:
    def __init__(self, application):
        self.application = application
        self.widget = application.open_module()
        self.panel, self.logic = self.widget.panel, self.widget.logic
        self.window = pythonqt.unwrap(self.widget.parent)
        self.window.resize(520, 900)
        self.window.show()
        self.cases, self.build, self.explore = (self.panel.sections[name] for name in ("Cases", "Build", "Explore"))
        self.table = pythonqt.unwrap(self.cases.table.widget)

    def unfold(self, title):
        section = self.panel.sections[title]
        section.box.collapsed = False
        return section

    def reopen(self, path):
        """Save the scene as a bundle, close it, and read it into a scene in which its IDs are taken."""
        scene = self.application.scene
        assert scene.WriteToMRB(str(path))
        self.application.close_scene()
        self.wait()
        for kind in ("Model", "Text", "Transform", "Table"):
            scene.AddNewNodeByClass(f"vtkMRML{kind}Node")
        assert scene.ReadFromMRB(str(path))
        self.wait()

    def leave(self):
        self.widget.cleanup()
        self.window.deleteLater()
        self.application.qt.sendPostedEvents(None, QEvent.DeferredDelete)

    def wait(self):
        return self.application.run_until(lambda: not self.panel.is_busy)

    def button(self, text):
        (found,) = (button for button in self.window.findChildren(QPushButton) if button.text() == text)
        return found

    def press(self, text, *, wait=True):
        self.application.run_until(lambda: True)
        assert self.button(text).isEnabled() and self.button(text).isVisible()
        self.button(text).click()
        return self.wait() if wait else None

    @property
    def message(self):
        return self.panel.status.message.text

    @property
    def rows(self):
        self.application.run_until(lambda: True)
        table = self.table
        return [[table.item(r, c).text() for c in range(table.columnCount())] for r in range(table.rowCount())]

    def _item(self, name):
        return self.table.item([row[0] for row in self.rows].index(name), 0)

    def select(self, name):
        QTest.mouseClick(self.table.viewport(), Qt.LeftButton, pos=self.table.visualItemRect(self._item(name)).center())
        self.wait()

    def untick(self, name):
        self._item(name).setCheckState(Qt.Unchecked)

    def choose(self, selector, node):
        selector.setCurrentNode(node)
        assert selector.currentNode() is node, "The selector does not offer this node."
        pythonqt.unwrap(selector).nodeActivated.emit(node)
        self.application.run_until(lambda: True)

    def slide(self, mode, value):
        self.explore.modes.sliders[mode].value = value
