"""The manual's examples run, its links lead somewhere, and its generated pages are up to date."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import shapemc
from manual import CODE_BLOCK, GUIDES, ROOT, commands_in, run_examples
from shapemc.cli.main import parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These guides need a Slicer, a damaged case or a breath. They are run beside the tests that make those.
RUN_ELSEWHERE = {GUIDES / name for name in ("console.md", "correct.md", "motion.md", "slices.md")}


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def has_examples(page):
    blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
    return any(language == "python" or (language == "sh" and commands_in(code)) for language, code in blocks)


def links(page):
    """Return the file and the anchor of each link and picture that points into the repository."""
    text = re.sub(r"`.*?`", "", CODE_BLOCK.sub("", page.read_text("utf-8")))
    targets = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in targets]


def anchors(page):
    """Return the anchors that GitHub gives to the headings of a page."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if has_examples(page) and page not in RUN_ELSEWHERE], ids=page_name
)
def test_every_example_runs(page, example_files):
    example_files()
    Path("patients.csv").write_text("case,age\n" + "".join(f"synthetic_chest_0{n},6{n}\n" for n in range(1, 5)))
    # A guide must define every name that it uses. Other pages may take these for granted.
    variables = {} if page.parent == GUIDES else {"np": np, "shapemc": shapemc, "model": shapemc.load("out")}
    run_examples(page.read_text("utf-8"), **variables)


def test_the_commands_that_are_not_run_have_valid_options():
    blocks = [block for page in PAGES for block in CODE_BLOCK.findall(page.read_text("utf-8"))]
    commands = [arguments for language, code in blocks if language != "sh" for arguments in commands_in(code)]
    assert commands
    for arguments in commands:
        parser().parse_args(arguments)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_every_page_and_picture_is_linked():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    files = {path.resolve() for path in (ROOT / "docs").rglob("*") if path.suffix in (".md", ".png")}
    assert files - linked == set()


def test_the_generated_pages_are_up_to_date():
    script = runpy.run_path(ROOT / "Resources" / "write_reference.py")
    for name, text in script["pages"]().items():
        assert (script["FOLDER"] / name).read_text("utf-8") == text, "Run python Resources/write_reference.py"
