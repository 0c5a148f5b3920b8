"""The buttons that open and save models and reports."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import mkdtemp

from shapemc.errors import InputError
from ShapeMCLib.cases import unique_name
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import Section
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE

_OWN, _STATISMO = "ShapeMC models (*.shapemc)", "Statismo and Scalismo models (*.h5)"


def open_models(section: Section) -> None:
    for path in desktop.ask_files("Open a model", "ShapeMC, Statismo and Scalismo models (*.shapemc *.h5 *.h5.json)"):
        if (node := section.logic.open_model(path)).GetAttribute(SHAPE_MODEL_ROLE):
            section.panel.choose(node)
        else:
            section.panel.status.say(f"Opened {node.GetName()}, which is a motion model. Use it under Motion.")


def save_model(section: Section, node: Node) -> None:
    patterns, endings = (
        (f"{_OWN};;{_STATISMO}", [".shapemc", ".h5"]) if node.GetAttribute(SHAPE_MODEL_ROLE) else (_OWN, [".shapemc"])
    )
    _save(section, section.logic.save_model, node, patterns, endings)


def report_buttons(section: Section, whose: str, owner: Callable[[], Node]) -> tuple[Widget, Widget]:
    def show() -> None:
        path = Path(mkdtemp(dir=section.logic.jobs.folder)) / "report.html"
        section.logic.save_report(owner(), path)
        if not desktop.open_in_browser(path):
            raise InputError("No web browser could be started. Save the report, and open it yourself.")

    def save() -> None:
        _save(section, section.logic.save_report, owner(), "Web pages (*.html)", [".html"])

    return (
        section.button(f"Open {whose} report", "Show it in the web browser. It works offline.", show),
        section.button(f"Save {whose} report…", "Write it as one web page, which holds the cases' names.", save),
    )


def _save(
    section: Section, write: Callable[[Node, str], None], node: Node, patterns: str, endings: Sequence[str]
) -> None:
    proposed = unique_name(node.GetName(), ()) + endings[0]  # with a colon in it, Windows would not open the dialog
    if path := desktop.ask_new_file(f"Save {node.GetName()}", proposed, patterns):
        named = path if path.lower().endswith(tuple(endings)) else f"{path}{endings[0]}"
        if named != path and Path(named).exists():  # the dialog did not ask about this one
            raise InputError(f"{named} exists already. To replace it, choose it by its full name.")
        write(node, named)
        section.panel.status.say(f"Saved {named}.")
