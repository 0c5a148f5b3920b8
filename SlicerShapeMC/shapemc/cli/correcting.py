"""The command `correct`."""

from typing import Any

import shapemc
from shapemc.cli.arguments import Commands, add_command
from shapemc.cli.bars import progress_bars
from shapemc.cli.fitting import add_model_and_case, format_volume


def add_to(commands: Commands) -> None:
    """Add the parser of this module's command."""
    parser = add_command(commands, "correct", run_correct)
    add_model_and_case(parser, "a label map, a CT, a mesh, or points in the model's order")
    parser.add_argument(
        "--suspicion", metavar="FILE.vtp", help="also write the input's surface, with the fault score of each point"
    )


def run_correct(model: str, source: str, out: list[str], suspicion: str | None = None, **options: Any) -> None:
    """Fill the dents of a segmentation and remove its leaks. The rest of it does not change."""
    paths = list(out)
    if suspicion is not None:
        if not suspicion.lower().endswith((".vtp", ".vtk")):
            raise shapemc.InputError(f"{suspicion}: Only .vtp and .vtk files hold scores. End the name in one of them.")
        paths.append(suspicion)
    shapemc.check_outputs(paths, [model], case=source)
    with progress_bars() as progress:
        result = shapemc.correct(model, source, progress=progress, **options)
    for path in out:
        result.save(path)
    if suspicion is not None:
        result.save_suspicion(suspicion)
    _print_correction(result)
    print(f"Wrote {', '.join(paths)}")


def _print_correction(result: "shapemc.Correction") -> None:
    for fault in result.faults:
        verb = "Removed" if fault.kind == "leak" else "Filled"
        centre = ", ".join(f"{coordinate:.0f}" for coordinate in fault.centre)
        print(f"{verb} a {fault.kind} of {fault.millilitres:.3g} mL, {fault.depth:.0f} mm deep, at LPS ({centre}).")
    if result.faults:
        print(f"Added {result.added_ml:.1f} mL and removed {result.removed_ml:.1f} mL.")
        print(f"The volume is now {format_volume(result.volume)}.")
        print("A resection or a collapse looks like a fault. Check the result against the scan.")
    elif not result.uncertainty.any():
        print("Found no fault, and changed nothing.")
    for note in result.notes:
        print(note)
