"""The parts of `slicer.ScriptedLoadableModule` that a module can observe."""

import unittest


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent = parent


class ScriptedLoadableModuleWidget:
    def __init__(self, parent):
        self.parent, self.layout = parent, parent.layout()

    def setup(self):
        """The desktop adds its Reload and Test buttons here."""


class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message):
        """The desktop shows the message for a moment."""
