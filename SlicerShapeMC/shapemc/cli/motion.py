"""The command `shapemc motion`, and its subcommands `build` and `predict`.

The library is imported inside the commands, so that `--help` does not wait for it.
"""

from argparse import ArgumentParser
from typing import Any

from shapemc.cli.arguments import Commands, add_admission_options, add_command
from shapemc.cli.bars import progress_bars
from shapemc.cli.motion_register import (
    LANDMARK_TABLE,
    add_reading_arguments,
    add_register_arguments,
    add_structure_argument,
    register,
)


def add_to(commands: Commands) -> None:
    """Add the command `motion`, with its three subcommands."""
    summary = "Measure, learn and predict breathing motion."
    parser = commands.add_parser("motion", help=summary, description=summary)
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_register_arguments(add_command(subcommands, "register", register))
    _add_build_arguments(add_command(subcommands, "build", build))
    _add_predict_arguments(add_command(subcommands, "predict", predict))


def build(**options: Any) -> None:
    """Build a population's motion model from a table of cases."""
    from shapemc import motion

    with progress_bars() as progress:
        result = motion.build(progress=progress, **options)
    for note in result.notes:
        print(note)
    for row in result.quality:
        if row.status != "ok":
            print(f"{row.status.title()} {row.case}: {row.notes}")
    size = f"{len(result.model.mean)} vectors, {result.model.rank} modes"
    print(f"Modelled inhale to exhale from {len(result.cohort)} cases: {size}.")
    print(f"The results are in {result.folder}")


def predict(model: str | None = None, **options: Any) -> None:
    """Predict a new patient's breathing from one CT or mask, and whatever was measured."""
    from shapemc import motion

    with progress_bars() as progress:
        prediction, envelope, paths = motion.write_prediction(model, progress=progress, **options)
    print(f"Predicted a breath of {prediction.tidal_volume:.2f} L from {prediction.phase}:")
    for path in paths:
        print(f"  {path}")
    share = prediction.training_share
    print(f"Its pattern comes {share:.0%} from training breaths of a similar depth,", end=" ")
    print(f"and {1 - share:.0%} from the physical prior for quiet breathing.")
    if prediction.shift.any():
        shift = ", ".join(f"{component:.0f}" for component in prediction.shift)
        print(f"The landmarks show a shift of the whole patient by ({shift}) mm in LPS. The results include it.")
    if envelope is not None:
        left, posterior, superior = envelope.margin_mm
        total_ml = envelope.swept_ml + envelope.margin_ml
        print(f"The tumour of {envelope.segment_ml:.1f} mL sweeps {envelope.swept_ml:.1f} mL.")
        print(
            f"The {100 * envelope.confidence:g}% margin adds {envelope.margin_ml:.1f} mL, to {total_ml:.1f} mL in all."
        )
        print(f"It is up to {left:.1f} mm left-right, {posterior:.1f} mm front-back and {superior:.1f} mm head-feet.")
    print("This is a population prediction, not a measurement of this patient.")


def _add_build_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "cases",
        metavar="TABLE",
        help="a CSV with the columns case, inhale, exhale, and perhaps mask, field, landmarks; "
        "for a 4D CT, the column phases names a folder or a pattern of all its phases",
    )
    add("-o", "--out", required=True, metavar="DIR", help="the folder for the results")
    add("--method", choices=("local", "pimc", "pca"), help="the learning method (default: local)")
    add("--rank", type=int, metavar="K", help="the largest number of modes to keep (default: chosen from the cases)")
    add("--seed", type=int, metavar="S", help="for the methods that draw at random (default: 0)")
    add("--spacing", type=float, metavar="MM", help="the distance between the model's vectors (default: 8)")
    add("--keep-shift", action="store_true", help="learn a shift of the patient between two scans as motion")
    add("--exclude", action="extend", nargs="+", metavar="CASE", help="leave these cases out")
    add("--skip-bad", action="store_true", help="go on without the cases that cannot be used, and list them")
    add_admission_options(add)
    add("--anonymize", action="store_true", help="number the cases instead of naming them")
    add("--jobs", type=int, metavar="J", help="the number of cases at a time (default: one for each core, up to 4)")
    add_structure_argument(parser)
    add_reading_arguments(parser)


def _add_predict_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="what `shapemc motion build` wrote (default: a physical prior)")
    add("scan", metavar="CT", help="the new patient's CT or lung mask")
    add("-o", "--out", required=True, metavar="FILE", help="the field to the other end of the breath: field.nrrd")
    add("--phase", choices=("inhale", "exhale"), help="the phase at which the CT was taken (default: inhale)")
    add_structure_argument(parser)
    add_reading_arguments(parser)
    add("--spacing", type=float, metavar="MM", help="the distance between the predicted vectors (default: 8)")

    add = parser.add_argument_group("what is known of the breath").add_argument
    add("--tidal-volume", type=float, metavar="LITRES", help="the volume of air in one breath")
    add("--diaphragm", type=float, metavar="MM", help="how far the top of the right diaphragm moves")
    add("--landmarks", metavar="FILE", help=f"tracked points: {LANDMARK_TABLE}")
    add("--error", type=float, metavar="MM", help="the standard deviation of a measured coordinate (default: 1)")

    add = parser.add_argument_group("more results, written beside the field").add_argument
    add("--maps", action="store_true", help="the uncertainty in mm, and the Jacobian (ventilation)")
    add("--points", metavar="FILE", help="the trajectories of these points of the CT")
    add("--tumour", metavar="FILE", help="the envelope that this label map, segmentation or RTSTRUCT sweeps")
    add("--confidence", type=float, metavar="P", help="the confidence level of its margin (default: 0.95)")
    add("--segment", metavar="NAME", help="the tumour's name or label, if that file holds several segments")
    add("--envelope", metavar="FILE", help="the envelope's file; envelope.dcm is an RTSTRUCT, and .seg.dcm a SEG")
