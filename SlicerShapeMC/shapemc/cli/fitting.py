"""The commands that apply a model to one case: `fit` and `edit`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

import shapemc
from shapemc.cli.arguments import MODEL_HELP, Commands, add_command, add_structure_options, whole_numbers
from shapemc.cli.bars import progress_bars

MIN_LITRES_SHOWN = 0.5  # A smaller volume is printed in mL.
UNUSUAL_LUNG_HELP = "admit a lung that does not look whole, as after a lobectomy"


def add_to(commands: Commands) -> None:
    """Add the parsers of this module's commands."""
    _add_fit(commands)
    _add_edit(commands)


def _add_fit(commands: Commands) -> None:
    parser = add_command(commands, "fit", run_fit)
    add_model_and_case(parser, "a CT, a label map (whole, or painted on a few slices), a mesh, curves or points")
    parser.add_argument("curves", nargs="*", metavar="CURVE", help="further files of curves or points on the same case")
    parser.add_argument(
        "--reference", metavar="CT", help="the image on whose grid a label map is written (default: the input)"
    )
    parser.add_argument(
        "--indices", type=whole_numbers, metavar="3,17,80", help="the number of the model's point for each landmark"
    )
    parser.add_argument("--allow-unusual", action="store_true", help=UNUSUAL_LUNG_HELP)


def run_fit(model: str, source: str, out: list[str], curves: Sequence[str] = (), **options: Any) -> None:
    """Fit a model to a new case or to a few painted slices, and predict the part that was not observed."""
    # The reference, if there is one, decides which formats can be written.
    shapemc.check_outputs(out, [model, source, *curves], case=options.get("reference") or source)
    with progress_bars() as progress:
        result = shapemc.fit(model, [source, *curves] if curves else source, progress=progress, **options)
    for path in out:
        result.save(path)
    for note in result.notes:
        print(note)
    if len(result.mesh.faces):
        low, high = map(format_volume, result.volume_interval)
        print(f"Volume {format_volume(result.volume)} (90% interval {low} to {high}).")
    if not result.observed.all():
        deviations = result.uncertainty[~result.observed]
        print(
            f"Predicted {len(deviations)} of {len(result.observed)} points, to ±{deviations.mean():.2g} mm on average."
        )
    if result.next_slice is not None:
        print(result.next_slice)
    print(f"Wrote {', '.join(out)}")


def _add_edit(commands: Commands) -> None:
    parser = add_command(commands, "edit", run_edit)
    add_model_and_case(parser, "a shape with the model's points, or any input that fit takes")
    parser.add_argument("--to", dest="targets", required=True, metavar="POINTS", help="where the control points go")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--from", dest="starts", metavar="POINTS", help="where they start (default: the points nearest to --to)")
    add("--indices", type=whole_numbers, metavar="3,17,80", help="the number of the model's point for each of them")
    parser.add_argument(
        "--reach",
        type=float,
        metavar="MM",
        help="how far from a control point the shape follows it; inf moves the whole shape "
        "(default: five times the distance moved)",
    )


def run_edit(model: str, source: str, out: list[str], targets: str, **options: Any) -> None:
    """Move control points of a shape. The model moves the rest of the shape with them."""
    shapemc.check_outputs(out, [model, targets, options.get("starts")], case=source)
    result = shapemc.edit_case(model, source, targets, **options)
    for path in out:
        result.save(path)
    for note in result.notes:
        print(note)
    print(result.note or f"Met every control point, and moved the shape by up to {result.moved.max():.3g} mm.")
    if len(result.mesh.faces):
        print(f"The volume went from {format_volume(result.original_volume)} to {format_volume(result.volume)}.")
    print(f"Wrote {', '.join(out)}")


def add_model_and_case(parser: ArgumentParser, case_help: str) -> None:
    """Add the arguments of a command that applies a model to one case and writes the result."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("source", metavar="INPUT", help=case_help)
    parser.add_argument(
        "-o",
        "--out",
        required=True,
        action="append",
        metavar="FILE",
        help="the mesh, label map, point file, RTSTRUCT (.dcm) or SEG (.seg.dcm) to write; repeat it for several",
    )
    add_structure_options(parser)


def format_volume(litres: float) -> str:
    """Return the volume with its unit."""
    if litres >= MIN_LITRES_SHOWN:
        return f"{litres:.4g} L"
    return f"{1000 * litres:.4g} mL"
