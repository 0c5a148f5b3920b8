"""Controls that several sections use: choosers, mode sliders, and opening and saving models and reports."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp

import qt

from shapemc import InputError
from shapemc.interop import Floats
from ShapeMCLib.cases import unique_name
from ShapeMCLib.nodes.images import segment_names
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.context import Action, PanelContext
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.panel.status import ERROR_STYLE_SHEET
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE
from ShapeMCLib.study_inputs import ResultInputs

NO_CHOICE_TEXT = "Choose a segment"
LABELS_TOOLTIP = (
    "For label maps, the values that together form the structure, such as 4, 5, 6 for three lobes. "
    "For both lungs, give the right one first, and put a slash between them: 4, 5, 6 / 7, 8."
)

MAX_COEFFICIENT_SD = 3.0  # the usual limit in shape modelling, which holds 99.7% of a normal distribution
COEFFICIENT_STEP_SD = 0.05  # set by trial
COEFFICIENT_DECIMALS = 2

OPEN_MODEL_FILTER = "ShapeMC, Statismo and Scalismo models (*.shapemc *.h5 *.h5.json)"

# The formats that a save dialog offers: each file ending, and its description. The first one is the default.
MOTION_MODEL_FORMATS = {".shapemc": "ShapeMC models"}
SHAPE_MODEL_FORMATS = {".shapemc": "ShapeMC models", ".h5": "Statismo and Scalismo models"}
REPORT_FORMATS = {".html": "Web pages"}


class ModelChooser:
    """The row in which the user chooses or opens the shape model. All such rows show the same model.

    Args:
        section: The section to which the row is added. Call `refresh` from its own `refresh`.
        buttons: More buttons for the row.
    """

    def __init__(self, section: Section, *buttons: Widget) -> None:
        self._panel = section.panel
        self.selector = desktop.make_node_selector(["vtkMRMLModelNode"], SHAPE_MODEL_ROLE)
        section.connect(self.selector, NODE_CHOSEN_SIGNAL, self._choose_model)
        tooltip = "Open a ShapeMC, Statismo or Scalismo model."
        open_button = section.make_button("Open…", tooltip, lambda: open_models(self._panel))
        section.add_row(self.selector, open_button, *buttons, label="Model:")

    def refresh(self) -> None:
        """Show the panel's model."""
        if self._panel.model is not None:
            self.selector.setCurrentNode(self._panel.model.node)

    def _choose_model(self) -> None:
        node = self.selector.currentNode()
        if node is not None:
            self._panel.choose_model(node)


class ModeSliders:
    """One slider for each of a model's leading modes. Add `widget` to a section.

    When the user moves a slider, this calls `on_move(mode, coefficient)`. Modes are counted from 0, and coefficients
    are in standard deviations.
    """

    def __init__(self, section: Section, on_move: Callable[[int, float], object]) -> None:
        self.widget = qt.QWidget()
        self.sliders: list[Widget] = []
        self._labels: list[Widget] = []
        self._section = section
        self._on_move = on_move
        self._grid = qt.QGridLayout(self.widget)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self.caption = desktop.make_label()
        self._grid.addWidget(self.caption, 0, 0, 1, 2)

    def show(self, count: int, shares: Floats, total_name: str, coefficients: Floats) -> None:
        """Show sliders for up to `count` modes, with their (rank,) coefficients and shares of a named total."""
        count = min(count, len(shares))
        while len(self.sliders) < count:
            self._add_slider()

        self.caption.text = f"Percentages are shares of {total_name}."
        for mode, (label, slider) in enumerate(zip(self._labels, self.sliders, strict=True)):
            is_shown = mode < count
            label.visible = is_shown
            slider.visible = is_shown
            if is_shown:
                label.text = f"Mode {mode + 1} ({shares[mode]:.1%})"
                slider.value = float(coefficients[mode])

    def _add_slider(self) -> None:
        mode = len(self.sliders)
        label = qt.QLabel()
        slider = desktop.make_slider(
            -MAX_COEFFICIENT_SD, MAX_COEFFICIENT_SD, COEFFICIENT_STEP_SD, suffix=" SD", decimals=COEFFICIENT_DECIMALS
        )
        desktop.set_tooltip(slider, "Standard deviations from the mean. Most people lie between −2 and 2.")
        self._section.connect(slider, "valueChanged(double)", lambda: self._on_move(mode, slider.value))
        self._grid.addWidget(label, mode + 1, 0)
        self._grid.addWidget(slider, mode + 1, 1)
        self._labels.append(label)
        self.sliders.append(slider)


class SegmentChooser:
    """A node selector, and a combo box for the segments of the chosen node. Give each a row of its own.

    Args:
        section: The section that holds the widgets.
        setting: The setting that holds the node. The segment's ID is in the setting `<setting>_segment`.
        node_classes: The classes of node to offer.
        tooltip: The tooltip of the node selector.
        no_segment_text: If given, the combo box starts with this choice, which stands for no particular segment.
            Otherwise the user must choose if the node has several segments.
    """

    def __init__(
        self, section: Section, setting: str, node_classes: Sequence[str], tooltip: str, no_segment_text: str = ""
    ) -> None:
        self._settings = section.settings
        self._node_setting = setting
        self._segment_setting = f"{setting}_segment"
        self._no_segment_text = no_segment_text
        self.node_selector = section.bind_node_selector(setting, node_classes, tooltip)
        # Different segmentations use the same IDs, such as Segment_1, for different things.
        section.connect(self.node_selector, NODE_CHOSEN_SIGNAL, self._forget_segment)
        self.segment_box = desktop.make_name_combo_box()
        section.connect(self.segment_box, "currentIndexChanged(int)", self._store_segment)

    @property
    def segment_id(self) -> str:
        """The ID of the chosen segment, or "" for none. This raises `InputError` if the user must still choose."""
        segment_id = self._shown_id()
        if self._names_by_id().get(segment_id) == NO_CHOICE_TEXT:
            name = getattr(self._settings, self._node_setting).GetName()
            raise InputError(f"{name} has several segments. Choose one of them.")
        return segment_id

    def refresh(self) -> None:
        """List the segments of the chosen node."""
        choices = self._names_by_id()
        desktop.set_combo_box_items(self.segment_box, list(choices.values()))
        self.segment_box.currentIndex = list(choices).index(self._shown_id()) if choices else -1
        self.segment_box.enabled = len(choices) > 1

    def _shown_id(self) -> str:
        """Return the stored ID if the node has that segment, and otherwise the first choice."""
        stored_id = getattr(self._settings, self._segment_setting)
        choices = self._names_by_id()
        return stored_id if stored_id in choices else next(iter(choices), "")

    def _names_by_id(self) -> dict[str, str]:
        names = segment_names(getattr(self._settings, self._node_setting))
        if self._no_segment_text or len(names) > 1:
            return {"": self._no_segment_text or NO_CHOICE_TEXT} | names
        return names

    def _forget_segment(self) -> None:
        setattr(self._settings, self._segment_setting, "")

    def _store_segment(self) -> None:
        segment_ids = list(self._names_by_id())
        setattr(self._settings, self._segment_setting, segment_ids[self.segment_box.currentIndex])


class OutdatedNotice:
    """A row that is visible only while a result is out of date, and says why. `remedy` is a sentence."""

    def __init__(self, section: Section, remedy: str) -> None:
        self._remedy = remedy
        self.label = desktop.make_label()
        self.label.styleSheet = ERROR_STYLE_SHEET
        section.add_row(self.label)

    def refresh(self, result: Node | None) -> bool:
        """Show the notice for the node of a result, and return whether that result is out of date."""
        change = "" if result is None else ResultInputs(result).change
        self.label.text = f"This result is out of date, because {change}. {self._remedy}" if change else ""
        self.label.visible = bool(change)
        return bool(change)


def parse_labels(text: str) -> list[int] | list[list[int]] | None:
    """Return the library's `labels` for a text. A slash separates the labels of one structure from the next."""
    if not text.strip():
        return None
    groups = [re.findall(r"[^\s,;]+", part) for part in text.split("/")]
    if not all(group and all(word.isdecimal() for word in group) for group in groups):
        raise InputError(f"Labels must be whole numbers, such as 4, 5, 6, not “{text}”.")
    labels = [[int(word) for word in group] for group in groups]
    return labels if len(labels) > 1 else labels[0]


def make_menu_button(section: Section, text: str, tooltip: str, actions: Mapping[str, Action]) -> Widget:
    """Return a button that opens a menu. `actions` holds the text of each item, and what it does."""
    button = desktop.make_button(text, tooltip)
    menu = qt.QMenu(button)
    for item_text, action in actions.items():
        item = menu.addAction(item_text)
        section.connect(item, "triggered()", section.panel.status.clear_message)
        section.connect(item, "triggered()", action)
    button.setMenu(menu)
    return button


def open_models(panel: PanelContext) -> None:
    """Ask for model files, and add each to the scene. A shape model also becomes the chosen model."""
    for path in desktop.ask_for_files("Open a model", OPEN_MODEL_FILTER):
        node = panel.logic.open_model(path)
        if node.GetAttribute(SHAPE_MODEL_ROLE):
            panel.choose_model(node)
        else:
            panel.status.show_message(f"Opened {node.GetName()}, which is a motion model. Use it under Motion.")


def save_model(panel: PanelContext, node: Node) -> None:
    """Ask for a path, and save a shape model or a motion model there."""
    formats = SHAPE_MODEL_FORMATS if node.GetAttribute(SHAPE_MODEL_ROLE) else MOTION_MODEL_FORMATS
    ask_and_save(panel, node, formats, panel.logic.save_model)


def make_report_buttons(section: Section, report_name: str, get_node: Callable[[], Node]) -> tuple[Widget, Widget]:
    """Return one button that opens a report in the web browser, and one that saves it.

    Args:
        section: The section that holds the buttons.
        report_name: The word before "report" on the buttons.
        get_node: Returns the model or the evaluation to which the report belongs, when a button is pressed.
    """
    logic = section.logic

    def open_report() -> None:
        # The report holds patient data. The folder is private, and is removed when the scene closes.
        path = Path(mkdtemp(dir=logic.jobs.browser_folder)) / "report.html"
        logic.save_report(get_node(), path)
        if not desktop.open_in_browser(path):
            raise InputError("No web browser could be started. Save the report, and open it yourself.")

    def save_report() -> None:
        ask_and_save(section.panel, get_node(), REPORT_FORMATS, logic.save_report)

    open_button = section.make_button(
        f"Open {report_name} report", "Show the report in the web browser. It needs no network.", open_report
    )
    save_button = section.make_button(
        f"Save {report_name} report…",
        "Save the report as one web page. It contains the cases' names, shapes and any CT slices.",
        save_report,
    )
    return open_button, save_button


def ask_and_save(panel: PanelContext, node: Node, formats: dict[str, str], save: Callable[[Node, str], None]) -> None:
    """Ask for a path, and call `save` unless the user cancels."""
    path = ask_where_to_save(node.GetName(), formats)
    if path:
        save(node, path)
        panel.status.show_message(f"Saved {path}.")


def ask_where_to_save(name: str, formats: Mapping[str, str]) -> str:
    """Return the path that the user chooses, or "". A path with none of the formats' endings gets the first one."""
    endings = tuple(formats)
    file_filter = ";;".join(f"{description} (*{ending})" for ending, description in formats.items())
    # This replaces characters such as the colon, with which Windows would not open the dialog.
    proposed_name = unique_name(name, ()) + endings[0]
    path = desktop.ask_for_save_path(f"Save {name}", proposed_name, file_filter)
    if path and not path.lower().endswith(endings):
        path += endings[0]
        if Path(path).exists():  # The dialog has not asked the user whether to replace this file.
            raise InputError(f"{path} exists already. To replace it, choose it by its full name.")
    return path
