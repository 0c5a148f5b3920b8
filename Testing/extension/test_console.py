import re
from pathlib import Path

import pytest

from shapemc import InputError
from slicer_host import specimens


def test_the_examples_of_the_console_page_run():
    page = (Path(__file__).parents[2] / "docs" / "console.md").read_text(encoding="utf-8")
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert len(examples) >= 8
    for example in examples:
        exec(example, names)
    names["logic"].close()


def test_the_wrong_kind_of_node_is_named(logic):
    volume, surface = specimens.label_volume(1), specimens.surface(2)
    with pytest.raises(InputError, match="Surface 2 is not a volume"):
        logic.segment(surface)
    with pytest.raises(InputError, match="Body 1 is not a model"):
        logic.partition(volume)
    with pytest.raises(InputError, match="Surface 2 has no model data"):
        logic.instance(surface)
    with pytest.raises(InputError, match="same number of points"):
        logic.learn([surface, specimens.surface(3)])
