"""Reading the manual's pages, and running their examples."""

import re
import shlex
from pathlib import Path

from shapemc.cli.main import main

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs" / "guide"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def guide_text(name):
    return (GUIDES / name).read_text("utf-8")


def split_at_section(text, title):
    """Return the section that has this second-level heading, and the text without that section."""
    section = re.search(rf"^## {re.escape(title)}\n.*?(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)[0]
    return section, text.replace(section, "")


def commands_in(code):
    """Return the arguments of each line that runs `shapemc`."""
    return [shlex.split(line, comments=True) for line in re.findall(r"^shapemc (.*)", code, re.MULTILINE)]


def run_examples(text, **variables):
    """Run the `python` blocks and the commands of the `sh` blocks in order, and return Python's variables."""
    count = 0
    for language, code in CODE_BLOCK.findall(text):
        if language == "python":
            exec(code, variables)
            count += 1
        elif language == "sh":
            for arguments in commands_in(code):
                assert main(arguments) == 0, arguments
                count += 1
    assert count > 0, "The text has no example."
    return variables
