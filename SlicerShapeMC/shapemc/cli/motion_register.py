"""The command `shapemc motion register`, and the options that the other motion commands share with it.

The library is imported inside the command, so that `--help` does not wait for it.
"""

from argparse import ArgumentParser
from typing import Any

from shapemc.cli.arguments import whole_numbers
from shapemc.cli.bars import progress_bars

LANDMARK_TABLE = "a CSV with the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p, exhale_s"


def register(scans: list[str], out: str, **options: Any) -> None:
    """Find the field that moves the lungs from inhale to exhale, or to each phase of a 4D CT."""
    from shapemc import motion

    with progress_bars() as progress:
        inhale, breaths = motion.write_registration(scans, out, progress=progress, **options)
    if len(scans) == 2:
        end_scans = [scans[1]]
    else:
        end_scans = scans
        print(f"The lungs are fullest in {scans[inhale]}, so the fields start there.")
    for scan, (path, breath) in zip(end_scans, breaths.items(), strict=True):
        print(f"To {scan}: {breath.tidal_volume:.2f} L out, surfaces {breath.surface_gap:.1f} mm apart, in {path}")


def add_register_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("scans", nargs="+", metavar="SCAN", help="INHALE EXHALE as CTs or lung masks, or all the phases of a 4D CT")
    add("-o", "--out", required=True, metavar="FILE", help="such as field.nrrd; a 4D CT gives field-1.nrrd and so on")
    add("--mask", metavar="FILE", help="the lungs at inhale (default: found in the CT)")
    add("--exhale-mask", metavar="FILE", help="the lungs at exhale")
    add("--landmarks", metavar="FILE", help=f"pairs of points that the field should follow: {LANDMARK_TABLE}")
    add_structure_argument(parser)
    add_reading_arguments(parser)


def add_structure_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--structure", metavar="NAME", help="lungs (the default), right-lung or left-lung")


def add_reading_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", action="append", type=whole_numbers, metavar="4,5,6", help="a mask's labels; once for each lung")
    add("--space", type=str.upper, choices=("LPS", "RAS"), help="the space of points that state none (default: LPS)")
