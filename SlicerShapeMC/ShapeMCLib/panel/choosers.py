"""Widgets that choose among the scene's things."""

from collections.abc import Sequence

import qt

from ShapeMCLib.nodes.images import segment_names
from ShapeMCLib.panel.desktop import Widget, narrow
from ShapeMCLib.panel.section import Section


class SegmentChooser:
    """A node for the setting `name`, and the ID of one of its segments for `name`_segment.

    With a text for `whole`, the first choice is no segment in particular.
    """

    def __init__(self, section: Section, name: str, kinds: Sequence[str], tip: str, whole: str = "") -> None:
        self._settings, self._name, self._whole = section.settings, name, whole
        self.nodes, self.segments = section.select(name, kinds, tip), narrow(qt.QComboBox())
        section.on(self.segments, "currentIndexChanged(int)", self._choose)

    @property
    def segment(self) -> str:
        stored, choices = getattr(self._settings, f"{self._name}_segment"), self._choices()
        return stored if stored in choices else next(iter(choices), "")

    def refresh(self) -> None:
        choices = self._choices()
        set_items(self.segments, list(choices.values()))
        self.segments.currentIndex = list(choices).index(self.segment) if choices else -1
        self.segments.enabled = len(choices) > 1

    def _choices(self) -> dict[str, str]:
        return ({"": self._whole} if self._whole else {}) | segment_names(getattr(self._settings, self._name))

    def _choose(self) -> None:
        setattr(self._settings, f"{self._name}_segment", list(self._choices())[self.segments.currentIndex])


def set_items(box: Widget, texts: Sequence[str]) -> None:
    """Fill a combo box. Its choice stays in place, but moves to the end if the list has grown."""
    before = [box.itemText(index) for index in range(box.count)]
    if before != list(texts):
        index = box.currentIndex if 0 <= box.currentIndex < len(texts) <= len(before) else len(texts) - 1
        box.clear()
        box.addItems(list(texts))
        box.currentIndex = index
