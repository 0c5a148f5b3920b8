"""The base class of the panel's sections, with the methods that lay out widgets and bind them to the settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ShapeMCLib.nodes.scene import Node, NodeObserver
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.context import Action, PanelContext
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.remedies import Remedies

# A node selector sends this signal only when the user chooses a node, and not when the program does.
NODE_CHOSEN_SIGNAL = "nodeActivated(vtkMRMLNode*)"

# For each class of widget: the property that holds its value, and the signal that it sends when the value changes.
VALUE_PROPERTY_AND_SIGNAL = {
    "QCheckBox": ("checked", "toggled(bool)"),
    "QComboBox": ("currentText", "currentTextChanged(QString)"),
    "QDoubleSpinBox": ("value", "valueChanged(double)"),
    "QLineEdit": ("text", "textChanged(QString)"),
    "QSpinBox": ("value", "valueChanged(int)"),
}


class Section:
    """A box of a tab that can be folded. To add one, subclass this and list the subclass in `panel.TABS`.

    Attributes:
        title: The text at the top of the box.
        collapsed: Whether the box is folded at the start.
        remedies: The table of `remedies` that names this section's controls in the library's messages.
        panel: The chosen model, the jobs and the message, which all sections share.
        box: The widget that holds the section.
        form: The layout inside the box.

    Example:
        class VolumeSection(Section):
            title = "Volume"

            def setup(self):
                self.measure_button = self.make_button("Measure", "Show the volume of the shape.", self._measure)
                self.add_row(self.measure_button)

            def refresh(self):
                self.measure_button.enabled = self.panel.model is not None

            def _measure(self):
                self.panel.status.show_message(f"{self.panel.require_model().litres:.2f} litres")
    """

    title = ""
    collapsed = False
    remedies: Remedies | None = None

    def __init__(self, panel: PanelContext) -> None:
        self.panel = panel
        self.logic = panel.logic
        self.settings = panel.logic.settings
        self.box, self.form = self.make_box()
        self._bound_widgets: dict[str, _BoundWidget] = {}
        self._bound_selectors: dict[str, Widget] = {}
        self._selectors_of_user_nodes: list[Widget] = []
        self._node_observer = NodeObserver(self._on_node_modified)
        self._is_refresh_suppressed = False
        self.setup()

    def make_box(self) -> tuple[Widget, Widget]:
        """Return the widget that holds the section, and the form layout inside it."""
        return desktop.make_collapsible_box(self.title, collapsed=self.collapsed)

    def setup(self) -> None:
        """Make the widgets and add them to the form. A subclass overrides this."""

    def refresh(self) -> None:
        """Make the widgets show the scene. No action runs meanwhile. A subclass overrides this."""

    # Making widgets

    def add_row(self, *widgets: Widget, label: str = "") -> None:
        """Add the widgets side by side, as one row of the form."""
        row = desktop.make_row(*widgets)
        if label:
            self.form.addRow(label, row)
        else:
            self.form.addRow(row)

    def make_button(self, text: str, tooltip: str, action: Action) -> Widget:
        """Return a button that removes the message of the previous action, and then runs the action."""
        button = desktop.make_button(text, tooltip)
        self.connect(button, "clicked()", self.panel.status.clear_message)
        self.connect(button, "clicked()", action)
        return button

    def make_node_selector(self, node_classes: Sequence[str], tooltip: str, role: str = "") -> Widget:
        """Return a selector that offers the nodes with a role, or else all but the internal nodes of ShapeMC."""
        selector = desktop.make_node_selector(node_classes, role, allow_none=True)
        desktop.set_tooltip(selector, tooltip)
        if not role:
            self._selectors_of_user_nodes.append(selector)
        return selector

    def connect(self, widget: Widget, signal: str, action: Action) -> None:
        """Run the action when the user causes the signal. An `InputError` from the action becomes the message."""
        is_connected = widget.connect(signal, lambda *_: self.panel.run_action(action, self.remedies))
        if not is_connected:  # PythonQt raises nothing for a misspelt signal.
            raise ValueError(f"{widget.className()} has no signal {signal}.")

    # Binding widgets to settings

    def bind(self, setting: str, widget: Widget, tooltip: str, choices: Mapping[str, Any] | None = None) -> Widget:
        """Keep a widget and an attribute of `Settings` equal, and return the widget.

        Args:
            setting: The name of the attribute.
            widget: A check box, a combo box, a spin box or a line edit.
            tooltip: What the setting means.
            choices: For a combo box, the texts to add to it, and the value of the setting that each stands for.
        """
        value_property, signal = VALUE_PROPERTY_AND_SIGNAL[widget.className()]
        if choices:
            widget.addItems(list(choices))
        desktop.set_tooltip(widget, tooltip)
        bound_widget = _BoundWidget(widget, value_property, choices or {})
        self._bound_widgets[setting] = bound_widget
        self.connect(widget, signal, lambda: setattr(self.settings, setting, bound_widget.read()))
        return widget

    def bind_node_selector(self, setting: str, node_classes: Sequence[str], tooltip: str, role: str = "") -> Widget:
        """Return a new node selector that is kept equal to a node reference of `Settings`."""
        selector = self.make_node_selector(node_classes, tooltip, role)
        self._bound_selectors[setting] = selector
        self.connect(selector, NODE_CHOSEN_SIGNAL, lambda: setattr(self.settings, setting, selector.currentNode()))
        return selector

    def show_settings(self) -> None:
        """Make each bound widget show its setting. The panel calls this before `refresh`."""
        for selector in self._selectors_of_user_nodes:
            desktop.hide_internal_nodes(selector)
        for setting, selector in self._bound_selectors.items():
            selector.setCurrentNode(getattr(self.settings, setting))
        for setting, bound_widget in self._bound_widgets.items():
            bound_widget.write(getattr(self.settings, setting))

    # Following a node

    def refresh_when_modified(self, node: Node | None) -> None:
        """Refresh the panel whenever this node is modified, for example from the console.

        A section observes one node at a time, so this replaces any earlier node.
        """
        self._node_observer.follow(node)

    @contextmanager
    def without_refresh(self) -> Iterator[None]:
        """Let the section modify its observed node with no refresh, which would make a slider slow."""
        self._is_refresh_suppressed = True
        try:
            yield
        finally:
            self._is_refresh_suppressed = False

    def _on_node_modified(self) -> None:
        if not self._is_refresh_suppressed:
            self.panel.refresh_soon()


@dataclass(frozen=True)
class _BoundWidget:
    """A widget that shows one setting. `choices` maps the texts of a combo box to values of the setting."""

    widget: Widget
    value_property: str
    choices: Mapping[str, Any]

    def read(self) -> Any:
        """Return the value of the setting that the widget shows."""
        widget_value = getattr(self.widget, self.value_property)
        return self.choices.get(widget_value, widget_value)

    def write(self, value: Any) -> None:
        """Make the widget show this value of the setting."""
        texts_by_value = {choice: text for text, choice in self.choices.items()}
        widget_value = texts_by_value.get(value, value)
        # Setting the same text again would move the cursor while the user types.
        if getattr(self.widget, self.value_property) != widget_value:
            setattr(self.widget, self.value_property, widget_value)
