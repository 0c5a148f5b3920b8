"""A stand-in for `slicer.ScriptedLoadableModule`, with only the behaviour that the extension depends on."""

import unittest


class ScriptedLoadableModule:
    """The base of the class that gives a module's title, category and help text."""

    def __init__(self, parent):
        self.parent = parent


class ScriptedLoadableModuleWidget:
    """The base of the class that fills a module's panel."""

    def __init__(self, parent):
        self.parent = parent
        self.layout = parent.layout()

    def setup(self):
        """Do nothing. The desktop adds its Reload and Test buttons here."""


class ScriptedLoadableModuleTest(unittest.TestCase):
    """The base of a module's self test."""

    def delayDisplay(self, message):
        """Do nothing. The desktop shows the message for a moment."""
