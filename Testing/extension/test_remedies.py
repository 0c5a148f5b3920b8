"""The library's messages name keywords. In the panel they must name controls that exist."""

import ast
from pathlib import Path

import pytest
from PySide6.QtWidgets import QAbstractButton, QLabel, QLineEdit

import shapemc
from ShapeMCLib.panel import controls, remedies

# The panel gives these keywords only valid values or none at all, so it never meets a message about them.
# The one left for `space` is about points that state no coordinate system, and the panel always states it.
UNREACHABLE_KEYWORDS = {
    *("anonymize", "apply", "coefficients", "continuous", "count", "deviations", "fit", "format", "indices", "modes"),
    *("on", "paper", "permutations", "points", "reach", "screenshot", "seed", "sensitivity", "size", "skip_bad"),
    *("start", "space", "views"),
}
MODULES_THAT_THE_PANEL_DOES_NOT_CALL = ("cli/", "workflows/edit.py")


def library_texts():
    """Yield the strings of the library, except its docstrings."""
    root = Path(shapemc.__file__).parent
    for path in root.rglob("*.py"):
        if not path.relative_to(root).as_posix().startswith(MODULES_THAT_THE_PANEL_DOES_NOT_CALL):
            nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
            yield from (node.value for node in constants if isinstance(node.value, str))


def test_every_keyword_in_a_message_is_reworded():
    left = {keyword for text in library_texts() for keyword in remedies.reword(text).split("`")[1:-1:2]}
    assert left == UNREACHABLE_KEYWORDS


def test_every_remedy_matches_a_message_and_names_a_control(user):
    all_text = "\n".join(library_texts()) + "`tidal_volume` `diaphragm` `error`"  # One message is made for all three.
    names = {child.text().rstrip(":") for kind in (QAbstractButton, QLabel) for child in user.window.findChildren(kind)}
    names |= {field.placeholderText() for field in user.window.findChildren(QLineEdit)}
    names |= {*user.panel.sections, "right lung", "left lung", "Complete slices"}  # The last is in the effect.
    for table in (remedies.COMMON, remedies.BUILD, remedies.EDIT, remedies.EFFECT, remedies.MOTION):
        for library_words, panel_words in table.items():
            assert library_words in all_text
            assert {part.partition("”")[0] for part in panel_words.split("“")[1:]} <= names


def test_a_slash_separates_the_labels_of_two_structures():
    assert controls.parse_labels(" ") is None
    assert controls.parse_labels("4, 5;6") == [4, 5, 6]
    assert controls.parse_labels("4 5 6 / 7,8") == [[4, 5, 6], [7, 8]]
    with pytest.raises(shapemc.InputError, match="whole numbers"):
        controls.parse_labels("4 /")
