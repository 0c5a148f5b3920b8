"""`shapemc build`."""

from typing import TYPE_CHECKING, Any

from shapemc.cli.arguments import Commands, add_cases, add_command, add_learning, with_flags
from shapemc.cli.bars import progress_bars

if TYPE_CHECKING:
    from shapemc.workflows.build import Build

_MOST_LISTED = 10


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "build", run)
    parser.add_argument("-o", "--out", required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--save-transforms", action="store_true", help="also write each case's deformation")
    add_cases(parser)
    add_learning(parser)


def run(**options: Any) -> None:
    """Build a shape model from CTs, segmentations, meshes or point sets."""
    from shapemc.workflows.build import build

    with progress_bars() as progress:
        result = build(progress=progress, **options)
    summarize(result)


def summarize(result: "Build") -> None:
    for note in result.notes:
        print(note)
    for row in result.quality:
        if row.status == "skipped":
            print(f"Skipped {row.case}: {with_flags(row.notes)}")
    doubtful = [row for row in result.quality if row.status == "check"]
    for row in doubtful[:_MOST_LISTED]:
        print(f"Check {row.case}: {row.notes}")
    if len(doubtful) > _MOST_LISTED:
        print(f"Check {len(doubtful) - _MOST_LISTED} more, in cases.csv")
    model = result.model
    names = " and ".join(structure.name for structure in model.domain.structures) or "the points"
    print(f"Modelled {names} from {len(result.cohort)} cases: {len(model.mean)} points, {model.rank} modes.")
    print(f"The results are in {result.folder}. Start with report.html.")
