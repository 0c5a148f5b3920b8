"""`shapemc correct`."""

from typing import Any

from shapemc.cli.arguments import Commands, add_command
from shapemc.cli.bars import progress_bars
from shapemc.cli.fit import add_model_and_case, check_outputs, volume, write_outputs


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "correct", run)
    add_model_and_case(parser, "a label map, CT, mesh, or points in the model's order")
    parser.add_argument("--suspicion", metavar="FILE.vtp", help="also write the input's surface with its suspicion")


def run(model: str, source: str, out: list[str], suspicion: str | None = None, **options: Any) -> None:
    """Fill a segmentation's dents and remove its leaks, leaving the rest as it is."""
    from shapemc.io.files import checked_ending
    from shapemc.workflows.correct import correct

    maps = [] if suspicion is None else [suspicion]
    for path in maps:
        checked_ending(path, (".vtp", ".vtk"))
    check_outputs(out + maps, model, source)
    with progress_bars() as progress:
        result = correct(model, source, progress=progress, **options)
    write_outputs(out, result.mesh, {"suspicion": result.suspicion, "uncertainty": result.uncertainty}, result.labels)
    write_outputs(maps, result.original, {"suspicion": result.original_suspicion}, None)
    for fault in result.faults:
        verb, place = "Removed" if fault.kind == "leak" else "Filled", ", ".join(f"{x:.0f}" for x in fault.centre)
        print(f"{verb} a {fault.kind} of {fault.millilitres:.3g} mL, {fault.depth:.0f} mm deep, at LPS ({place}).")
    if result.faults:
        print(f"Added {result.added_ml:.1f} mL and removed {result.removed_ml:.1f} mL; now {volume(result.volume)}.")
        print("A resection or a collapse looks like a fault. Check the result against the scan.")
    elif not result.uncertainty.any():
        print("Found no fault, and changed nothing.")
    print(*result.notes, f"Wrote {', '.join(out + maps)}", sep="\n")
