"""`shapemc motion register`, `build` and `predict`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from shapemc.cli.arguments import Commands, add_command, whole_numbers
from shapemc.cli.bars import progress_bars
from shapemc.errors import InputError

_PAIRS = "a CSV with the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p, exhale_s"


def add_to(commands: Commands) -> None:
    summary = "Measure, learn and predict breathing motion."
    parser = commands.add_parser("motion", help=summary, description=summary)
    steps = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_register(add_command(steps, "register", register))
    _add_build(add_command(steps, "build", build))
    _add_predict(add_command(steps, "predict", predict))


def _add_register(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("scans", nargs="+", metavar="SCAN", help="INHALE EXHALE as CTs or lung masks, or all the phases of a 4D CT")
    add("-o", "--out", required=True, metavar="FILE", help="such as field.nrrd; a 4D CT gives field-1.nrrd and so on")
    add("--mask", metavar="FILE", help="the lungs at inhale (default: found in the CT)")
    add("--exhale-mask", metavar="FILE", help="the lungs at exhale")
    add("--landmarks", metavar="FILE", help=f"pairs to follow too: {_PAIRS}")
    _add_lungs(parser)


def _add_build(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "cases", metavar="TABLE", help="a CSV with the columns case, inhale, exhale, and perhaps mask, field, landmarks"
    )
    add("-o", "--out", required=True, metavar="DIR", help="the folder for the results")
    add("--method", choices=("local", "pimc", "pca"), help="how to learn (default: local)")
    add("--rank", type=int, metavar="K", help="the most modes to keep (default: chosen from the cases)")
    add("--seed", type=int, metavar="S", help="for the methods that draw at random (default: 0)")
    add("--spacing", type=float, metavar="MM", help="between the model's vectors (default: 8)")
    add("--exclude", action="extend", nargs="+", metavar="CASE", help="leave these out")
    add("--skip-bad", action="store_true", help="go on without the cases that cannot be used, and list them")
    add("--anonymize", action="store_true", help="number the cases instead of naming them")
    add("--jobs", type=int, metavar="J", help="cases at a time (default: one a core, up to 4)")
    _add_lungs(parser)


def _add_predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="from `shapemc motion build`")
    add("scan", metavar="CT", help="the new patient's CT or lung mask")
    add("-o", "--out", required=True, metavar="FILE", help="the field to the other end of the breath: field.nrrd")
    add("--phase", choices=("inhale", "exhale"), help="at which the CT was taken (default: inhale)")
    _add_labels(parser)
    add("--spacing", type=float, metavar="MM", help="between the predicted vectors (default: 8)")
    add = parser.add_argument_group("what is known of the breath").add_argument
    add("--tidal-volume", type=float, metavar="LITRES", help="the air that it moves")
    add("--diaphragm", type=float, metavar="MM", help="how far the top of the right diaphragm moves")
    add("--landmarks", metavar="FILE", help=f"tracked points: {_PAIRS}")
    add("--error", type=float, metavar="MM", help="the standard deviation of a measured coordinate (default: 1)")
    add = parser.add_argument_group("more results, written beside the field").add_argument
    add("--maps", action="store_true", help="the uncertainty in mm, and the Jacobian (ventilation)")
    add("--points", metavar="FILE", help="the trajectories of these points of the CT")
    add("--tumour", metavar="FILE", help="the envelope that this label map or segmentation sweeps")
    add("--segment", metavar="NAME", help="the tumour's name or label, where that file holds several")


def _add_lungs(parser: ArgumentParser) -> None:
    parser.add_argument("--structure", metavar="NAME", help="lungs (the default), right-lung or left-lung")
    _add_labels(parser)


def _add_labels(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", action="append", type=whole_numbers, metavar="4,5,6", help="a mask's labels; once for each lung")
    add("--space", type=str.upper, choices=("LPS", "RAS"), help="of points that state none (default: LPS)")


def register(scans: list[str], out: str, **options: Any) -> None:
    """Find the field that moves the lungs from inhale to exhale, or to each phase of a 4D CT."""
    from shapemc import motion

    if len(scans) > 2 and options.keys() & {"mask", "exhale_mask", "landmarks"}:
        raise InputError("Masks and landmarks belong to one pair of phases. Give two scans, or leave them out.")
    paths = [Path(out)] if len(scans) == 2 else [_beside(out, str(number + 1)) for number in range(len(scans))]
    _check_outputs(paths, [*scans, *options.values()])
    with progress_bars() as progress:
        if len(scans) == 2:
            breaths = [motion.register(*scans, progress=progress, **options)]
        else:
            inhale, breaths = motion.register_phases(scans, progress=progress, **options)
    if len(scans) > 2:
        print(f"The lungs are fullest in {scans[inhale]}, so the fields start there.")
    for scan, breath, path in zip(scans[-len(paths) :], breaths, paths, strict=True):
        breath.save(path)
        print(f"To {scan}: {breath.tidal_volume:.2f} L out, surfaces {breath.surface_gap:.1f} mm apart, in {path}")


def build(**options: Any) -> None:
    """Build a population's motion model from a table of cases."""
    from shapemc import motion

    with progress_bars() as progress:
        result = motion.build(progress=progress, **options)
    doubts = [f"{row.status.title()} {row.case}: {row.notes}" for row in result.quality if row.status != "ok"]
    size = f"{len(result.model.mean)} vectors, {result.model.rank} modes"
    print(*result.notes, *doubts, f"Modelled inhale to exhale from {len(result.cohort)} cases: {size}.", sep="\n")
    print(f"The results are in {result.folder}")


def predict(
    out: str,
    maps: bool = False,
    points: str | None = None,
    tumour: str | None = None,
    segment: str = "",
    **options: Any,
) -> None:
    """Predict a new patient's breathing from one CT or mask, and whatever was measured."""
    from shapemc import motion
    from shapemc.io.images import write_image

    if segment and not tumour:
        raise InputError("A segment is chosen, but not its file. Give `tumour` too.")
    uncertainty, jacobian = _beside(out, "uncertainty"), _beside(out, "jacobian")
    trajectories, envelope = _beside(out, "trajectories", ".csv"), _beside(out, "envelope", ".seg.nrrd")
    paths = [Path(out), *[uncertainty, jacobian] * maps, *[trajectories] * bool(points), *[envelope] * bool(tumour)]
    _check_outputs(paths, [points, tumour, *options.values()])
    with progress_bars() as progress:
        prediction = motion.predict(progress=progress, **options)
    if tumour:
        choice: dict[str, Any] = {"labels": int(segment)} if segment.isdecimal() else {"structure": segment or None}
        write_image(prediction.envelope(tumour, **choice), envelope)
    if points:
        prediction.save_trajectories(points, trajectories, space=options.get("space"))
    if maps:
        write_image(prediction.uncertainty(), uncertainty)
        write_image(prediction.jacobian(), jacobian)
    prediction.save(out)
    print(f"Predicted a breath of {prediction.tidal_volume:.2f} L from {prediction.phase}:", *paths, sep="\n  ")
    print("This is a population prediction, not a measurement of this patient.")


def _beside(out: str, name: str, kind: str = "") -> Path:
    from shapemc.io.files import file_ending

    return Path(f"{out[: len(out) - len(file_ending(out))]}-{name}{kind or file_ending(out)}")


def _check_outputs(paths: list[Path], inputs: list[Any]) -> None:
    """Before the long work."""
    from shapemc.io.files import check_distinct, checked_ending

    checked_ending(paths[0], (".nrrd", ".nii", ".nii.gz", ".mha"))
    for path in paths:
        check_distinct(path, *inputs)
