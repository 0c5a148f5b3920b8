"""Write the reference pages of the Python API and of the commands from the source.

Run `python Resources/write_reference.py` after changing a public docstring or an option.
A test fails if the pages are out of date.
"""

import argparse
import doctest
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import shapemc
from shapemc.cli.main import parser

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "This page is generated from the source by `python Resources/write_reference.py`."
LIST_SECTIONS = ("Args", "Attributes", "Raises")


def pages() -> dict[str, str]:
    """Return the text of each page, by its file name."""
    return {
        "python.md": "\n\n".join(module_page(shapemc, "The Python API")) + "\n",
        "python-motion.md": "\n\n".join(module_page(shapemc.motion, "The Python API for motion")) + "\n",
        "commands.md": "\n\n".join(commands_page()) + "\n",
    }


# The Python API


def module_page(module: ModuleType, title: str) -> Iterator[str]:
    """Yield the paragraphs that describe a module's public functions, and then its classes."""
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.casefold)}
    functions = {name: member for name, member in members.items() if inspect.isfunction(member)}
    classes = {name: member for name, member in members.items() if inspect.isclass(member)}
    yield f"# {title}"
    yield f"These are the public names of `{module.__name__}`. Lengths are in LPS millimetres. {NOTICE}"
    index = [f"| [`{name}`](#{anchor(name, module)}) | {summary(member)} |" for name, member in functions.items()]
    yield "\n".join(["| function | what it does |", "|---|---|", *index])

    yield "## Functions"
    for name, function in functions.items():
        yield f"### {module.__name__}.{name}"
        yield f"`{name}{signature(function)}`"
        yield from docstring_paragraphs(function)
    yield "## Classes"
    for name, public_class in classes.items():
        yield f"### The class {name}"
        yield from docstring_paragraphs(public_class)
        methods = list(method_lines(public_class))
        if methods:
            yield "Methods and properties:"
            yield "\n".join(methods)


def anchor(name: str, module: ModuleType) -> str:
    return f"{module.__name__}{name}".replace(".", "").lower()


def summary(member: Any) -> str:
    """Return the first paragraph of a docstring, on one line."""
    return " ".join((inspect.getdoc(member) or "").split("\n\n")[0].split())


def signature(function: Any) -> str:
    """Return a function's parameters with their defaults, without types and without `self`."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def method_lines(public_class: type) -> Iterator[str]:
    """Yield a list item for each public method and property that has a docstring."""
    for name, member in vars(public_class).items():
        if name.startswith("_"):
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            method = getattr(public_class, name)
            if method.__doc__:
                yield f"- `{name}{signature(method)}`: {summary(method)}"
        elif isinstance(member, property | cached_property) and member.__doc__:
            yield f"- `{name}`: {summary(member)}"


def docstring_paragraphs(member: Any) -> Iterator[str]:
    """Yield a docstring in Google's style as Markdown."""
    text = inspect.getdoc(member) or ""
    introduction, *sections = re.split(r"^(Args|Attributes|Raises|Returns|Example):\n", text, flags=re.MULTILINE)
    yield introduction.strip()
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(section).strip()
        if title in LIST_SECTIONS:
            entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
            yield "Arguments:" if title == "Args" else f"{title}:"
            yield "\n".join(re.sub(r"^([\w, ]+):", r"- `\1`:", entry) for entry in entries)
        elif title == "Returns":
            yield f"Returns: {' '.join(body.split())}"
        elif doctest.DocTestParser().get_examples(body):
            yield f"```pycon\n{body}\n```"


# The commands


def commands_page() -> Iterator[str]:
    """Yield the paragraphs that describe every command and its options."""
    commands = list(all_commands(parser()))
    yield "# The commands"
    yield f"`python -m shapemc` is the same program as `shapemc`, and so is `./run` in a checkout. {NOTICE}"
    yield (
        "The exit status is 0 for success, 2 for a fault in the input, 1 for a fault of the computer such as a full "
        "disk, and 130 after Ctrl-C. Progress is written to standard error."
    )
    index = [
        f"| [`{command.prog}`](#{command.prog.replace(' ', '-')}) | {command.description} |" for command in commands
    ]
    yield "\n".join(["| command | what it does |", "|---|---|", *index])
    for command in commands:
        yield f"## {command.prog}"
        yield str(command.description)
        options = [action for action in command._actions if not isinstance(action, argparse._HelpAction)]
        rows = [f"| `{option_text(action)}` | {option_help(action)} |" for action in options]
        yield "\n".join(["| argument | meaning |", "|---|---|", *rows])


def all_commands(command: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """Yield the commands that do something, which are those without commands of their own."""
    groups = [action for action in command._actions if isinstance(action, argparse._SubParsersAction)]
    if not groups:
        yield command
    for group in groups:
        for subcommand in group.choices.values():
            yield from all_commands(subcommand)


def option_text(action: argparse.Action) -> str:
    """Return an option as it is typed, such as "--points N"."""
    value = r"\|".join(action.choices) if action.choices else str(action.metavar or action.dest.upper())
    if action.nargs == "+":
        value += " ..."
    flags = ", ".join(action.option_strings)
    return flags if action.nargs == 0 else f"{flags} {value}".strip()


def option_help(action: argparse.Action) -> str:
    text = (action.help or "").replace("%%", "%")
    return f"{text} (required)" if action.required and action.option_strings else text


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
