"""The commands that analyse the cases of a build: `compare` and `propagate`."""

from typing import Any

import shapemc
from shapemc.cli.arguments import Commands, add_command, with_flags
from shapemc.cli.bars import progress_bars


def add_to(commands: Commands) -> None:
    """Add the parsers of this module's commands."""
    _add_compare(commands)
    _add_propagate(commands)


def _add_compare(commands: Commands) -> None:
    add = add_command(commands, "compare", run_compare).add_argument
    add("build", metavar="BUILD", help="the folder of a shape or motion build")
    add("table", metavar="CSV", help="your own table, with a column named case")
    add("--by", required=True, metavar="COLUMN", help="the column to test; a:b tests the interaction of two columns")
    add("--adjust", action="extend", type=_names, metavar="age,sex", help="the columns to adjust for")
    add("--paired", metavar="COLUMN", help="the column that names the patient, if each has several cases")
    add("--groups", type=_names, metavar="A,B", help="the groups to use, with the reference first (default: all)")
    add("--continuous", type=_names, metavar="COLUMN", help="columns of a few whole numbers that are not groups")
    add("--size", choices=("remove", "keep"), help="whether size counts as shape (default: remove)")
    add("--exclude", action="extend", nargs="+", metavar="CASE", help="leave these cases out")
    add("--permutations", type=int, metavar="N", help="the number of permutations (default: 2000)")
    add("--seed", type=int, metavar="S", help="the seed of the permutations (default: 0)")
    add("-o", "--out", metavar="DIR", help="the folder for the results (default: study, in the build's folder)")


def run_compare(build: str, table: str, out: str | None = None, **options: Any) -> None:
    """Test whether groups of cases differ in shape or motion, and find where."""
    with progress_bars() as progress:
        study = shapemc.compare(build, table, progress=progress, **options)
    folder = study.save(out or build)
    for sentence in (*study.notes, *study.summary):
        print(with_flags(sentence))
    print(f"The results are in {folder}. Start with report.html.")


def _add_propagate(commands: Commands) -> None:
    add = add_command(commands, "propagate", run_propagate).add_argument
    add("build", metavar="BUILD", help="the folder of a shape build")
    add("landmarks", metavar="POINTS", help="a Slicer point list, or another point file")
    add("--on", metavar="CASE", help="the case on which they were placed (default: the model's mean shape)")
    add("--space", type=str.upper, choices=("LPS", "RAS"), help="if the file does not state it (default: LPS)")
    add("-o", "--out", metavar="DIR", help="the folder for the results (default: landmarks, in the build's folder)")


def run_propagate(build: str, landmarks: str, out: str | None = None, **options: Any) -> None:
    """Carry landmarks that were placed once to every case of a build, and measure the distances between them."""
    result = shapemc.transfer_landmarks(build, landmarks, **options)
    folder = result.save(out or build)
    print(f"Carried {len(result.names)} landmarks to {len(result.cases)} cases.")
    for note in result.notes:
        print(note)
    print(f"The results are in {folder}. Start with landmarks.csv.")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
