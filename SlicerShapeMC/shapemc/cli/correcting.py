"""The command `correct`."""

from argparse import ArgumentTypeError
from typing import Any

import shapemc
from shapemc.cli.arguments import Commands, add_command, whole_numbers
from shapemc.cli.bars import progress_bars
from shapemc.cli.fitting import UNUSUAL_LUNG_HELP, add_model_and_case, format_volume


def add_to(commands: Commands) -> None:
    """Add the parser of this module's command."""
    parser = add_command(commands, "correct", run_correct)
    add_model_and_case(parser, "a label map, a CT, a mesh, or points in the model's order")
    add = parser.add_argument
    add("--ct", metavar="CT", help="the CT that INPUT was made from, as evidence of where the lungs are")
    add("--sensitivity", type=float, metavar="S", help="above 1 changes more, and below 1 less (default: 1)")
    add(
        "--apply",
        type=_region_choice,
        metavar="1,3",
        help="the numbers of the regions to apply, or all, or none (default: those that are clearly faults)",
    )
    add("--allow-unusual", action="store_true", help=UNUSUAL_LUNG_HELP)
    add("--pictures", metavar="DIR", help="also write a picture of each region, before and after its change")
    add("--suspicion", metavar="FILE.vtp", help="also write the input's surface, with the fault score of each point")


def run_correct(
    model: str, source: str, out: list[str], suspicion: str | None = None, pictures: str | None = None, **options: Any
) -> None:
    """Fill the dents of a segmentation and remove its leaks. The rest of it does not change."""
    paths = list(out)
    if suspicion is not None:
        if not suspicion.lower().endswith((".vtp", ".vtk")):
            raise shapemc.InputError(f"{suspicion}: Only .vtp and .vtk files hold scores. End the name in one of them.")
        paths.append(suspicion)
    ct = options.get("ct")
    # DICOM contours refer to a series, which the CT supplies if there is one.
    on_ct = [path for path in paths if ct is not None and path.lower().endswith(".dcm")]
    shapemc.check_outputs([path for path in paths if path not in on_ct], [model, ct], case=source)
    if on_ct:
        shapemc.check_outputs(on_ct, [model, source], case=ct)

    with progress_bars() as progress:
        result = shapemc.correct(model, source, progress=progress, **options)
    for path in out:
        result.save(path)
    if suspicion is not None:
        result.save_suspicion(suspicion)
    if pictures is not None:
        paths += map(str, result.save_pictures(pictures))
    _print_correction(result)
    print(f"Wrote {', '.join(paths)}")


def _region_choice(text: str) -> list[int] | str:
    if text in ("all", "none"):
        return text
    try:
        return whole_numbers(text)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is not all, none, or a list of region numbers such as 1,3") from None


def _print_correction(result: "shapemc.Correction") -> None:
    for region in result.regions:
        centre = ", ".join(f"{coordinate:.0f}" for coordinate in region.centre)
        print(f"Region {region.describe()}, at LPS ({centre}).")
    if result.faults:
        print(f"Added {result.added_ml:.1f} mL and removed {result.removed_ml:.1f} mL.")
        print(f"The volume is now {format_volume(result.volume)}.")
        print("A resection or a collapse looks like a fault. Check the result against the scan.")
    elif result.regions:
        print("Changed nothing.")
    elif not result.uncertainty.any():
        print("Found no fault, and changed nothing.")
    if result.regions:
        print("See the regions with --pictures, and choose among them with --apply.")
    for note in result.notes:
        print(note)
