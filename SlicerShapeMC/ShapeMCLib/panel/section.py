"""What every section of the panel is made of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import qt

from ShapeMCLib.nodes.scene import Node, observe
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.desktop import Widget

if TYPE_CHECKING:
    from ShapeMCLib.panel.panel import Panel

Action = Callable[[], object]

# The property that holds each kind of widget's value, and the signal of its change.
_VALUES = {
    "QCheckBox": ("checked", "toggled(bool)"),
    "QComboBox": ("currentText", "currentTextChanged(QString)"),
    "QDoubleSpinBox": ("value", "valueChanged(double)"),
    "QLineEdit": ("text", "textChanged(QString)"),
    "QSpinBox": ("value", "valueChanged(int)"),
}


class Section:
    """A folding box of the panel. To add one, subclass this and list it in `panel.SECTIONS`.

    Example:
        >>> class Volume(Section):
        ...     title = "Volume"
        ...     def setup(self):
        ...         self.measure = self.button("Measure", "What the tooltip says.", lambda: self.panel.start(task()))
        ...         self.row(self.measure)
        ...     def refresh(self):
        ...         self.measure.enabled = self.panel.model is not None
    """

    title = ""
    collapsed = False

    def __init__(self, panel: "Panel") -> None:
        self.panel, self.logic, self.settings = panel, panel.logic, panel.logic.settings
        self.box, self.form = desktop.collapsible(self.title, collapsed=self.collapsed)
        self._bound: dict[str, tuple[Widget, str, Mapping[str, Any]]] = {}
        self._selectors: dict[str, Widget] = {}
        self._unwatch: Callable[[], object] = lambda: None
        self._followed, self._quiet = None, False
        self.setup()

    def setup(self) -> None:
        """Make the widgets, in `self.form`."""

    def refresh(self) -> None:
        """Make the widgets show the scene. Actions do not fire meanwhile."""

    def close(self) -> None:
        """Let go of any nodes that are being watched."""
        self.follow(None)

    def follow(self, node: Node | None) -> None:
        """Refresh whenever this node, and no earlier one, is modified, as by the console."""
        if node is not self._followed:
            self._unwatch()
            self._followed = node
            self._unwatch = observe(node, ["ModifiedEvent"], self._on_modified) if node else lambda: None

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Change the followed node without a refresh, as a slider must."""
        self._quiet = True
        try:
            yield
        finally:
            self._quiet = False

    def _on_modified(self) -> None:
        if not self._quiet:
            self.panel.refresh_soon()

    def on(self, widget: Widget, signal: str, action: Action) -> None:
        """Run the action when the user causes the signal. An InputError from it becomes the panel's message."""
        if not widget.connect(signal, lambda *_: self.panel.attempt(action, self)):
            raise ValueError(f"{widget.className()} has no signal {signal}.")

    def button(self, text: str, tip: str, action: Action) -> Widget:
        button = qt.QPushButton(text)
        button.toolTip = tip
        self.on(button, "clicked()", self.panel.status.forget_fault)
        self.on(button, "clicked()", action)
        return button

    def row(self, *widgets: Widget, label: str = "") -> None:
        """Add the widgets side by side."""
        line = qt.QHBoxLayout()
        for widget in widgets:
            line.addWidget(widget)
        self.form.addRow(*([label] if label else []), line)

    def bind(self, name: str, widget: Widget, tip: str, choices: Mapping[str, Any] | None = None) -> Widget:
        """Tie the widget to the attribute `name` of `Settings`. A combo box's `choices` map its texts to values."""
        value, signal = _VALUES[widget.className()]
        choices = choices or {}
        for text in choices:
            widget.addItem(text)
        widget.toolTip = f"<p>{tip}</p>"  # as rich text, it wraps
        self._bound[name] = widget, value, choices
        self.on(widget, signal, lambda: setattr(self.settings, name, choices.get(now := getattr(widget, value), now)))
        return widget

    def select(self, name: str, kinds: Sequence[str], tip: str, role: str = "") -> Widget:
        """A node selector that is tied to the `Linked` attribute `name` of `Settings`."""
        selector = self._selectors[name] = desktop.node_selector(kinds, role, optional=True)
        selector.toolTip = f"<p>{tip}</p>"
        self.on(selector, "nodeActivated(vtkMRMLNode*)", lambda: setattr(self.settings, name, selector.currentNode()))
        return selector

    def show_settings(self) -> None:
        for name, selector in self._selectors.items():
            selector.setCurrentNode(getattr(self.settings, name))
        for name, (widget, value, choices) in self._bound.items():
            stored = getattr(self.settings, name)
            wanted = next((text for text, meant in choices.items() if meant == stored), stored)
            if getattr(widget, value) != wanted:  # or the cursor would jump while the user types
                setattr(widget, value, wanted)


def spin_box(least: float, most: float, step: float = 1) -> Widget:
    """For whole numbers, or for fractions if `step` is one."""
    box = qt.QSpinBox() if isinstance(step, int) else qt.QDoubleSpinBox()
    box.minimum, box.maximum, box.singleStep = least, most, step
    box.keyboardTracking = False
    return box


def plain_label() -> Widget:
    """A label that wraps, and takes nobody's file names for markup."""
    label = qt.QLabel()
    label.setTextFormat(qt.Qt.PlainText)
    label.wordWrap = True
    return label
