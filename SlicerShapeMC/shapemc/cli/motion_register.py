"""The command `shapemc motion register`, and the options that the other motion commands share with it.

The library is imported inside the command, so that `--help` does not wait for it.
"""

from argparse import ArgumentParser
from typing import Any

from shapemc.cli.arguments import whole_numbers, with_flags
from shapemc.cli.bars import progress_bars

LANDMARK_TABLE = "a CSV with the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p, exhale_s"


def register(scans: list[str], out: str, **options: Any) -> None:
    """Measure the motion from inhale to exhale, or through a 4D CT, and follow a tumour or points."""
    from shapemc import motion

    with progress_bars() as progress:
        measured, paths = motion.write_registration(scans, out, progress=progress, **options)
    if len(measured.breaths) > 1:
        print(f"Of {len(measured.phases)} phases, the lungs are fullest in {measured.start}. The fields start there.")
    for (phase, breath), path in zip(measured.breaths.items(), paths, strict=False):
        print(f"To {phase}: {breath.tidal_volume:.2f} L out, surfaces {breath.surface_gap:.1f} mm apart, in {path}")
    for note in measured.notes:
        print(with_flags(note))
    if measured.tumour is not None:
        tumour = measured.tumour
        sideways, forward, vertical = tumour.amplitude
        print(f"The tumour has {tumour.volume_ml:.1f} mL. Its measured ITV has {tumour.itv_ml:.1f} mL, with no margin.")
        print(
            f"Its amplitude is {sideways:.1f} mm left-right, {forward:.1f} mm anterior-posterior and "
            f"{vertical:.1f} mm superior-inferior, and {tumour.excursion:.1f} mm in 3D."
        )
    for path in paths[len(measured.breaths) :]:
        print(f"Wrote {path}")


def add_register_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "scans",
        nargs="+",
        metavar="SCAN",
        help="INHALE EXHALE as CTs or lung masks; or a 4D CT: its DICOM folder, its 4D file, or a file for each phase",
    )
    add("-o", "--out", required=True, metavar="FILE", help="such as field.nrrd; a 4D CT gives field-phase_00.nrrd etc.")
    add("--mask", metavar="FILE", help="the lungs at inhale (default: found in the CT)")
    add("--exhale-mask", metavar="FILE", help="the lungs at exhale")
    add("--landmarks", metavar="FILE", help=f"pairs of points that the field should follow: {LANDMARK_TABLE}")
    add_structure_argument(parser)
    add_reading_arguments(parser)

    add = parser.add_argument_group("more results, written beside the field").add_argument
    add("--tumour", metavar="FILE", help="the ITV, path and amplitude of this label map, segmentation or RTSTRUCT")
    add("--segment", metavar="NAME", help="the tumour's name or label, if that file holds several segments")
    add("--points", metavar="FILE", help="the positions of these points in every phase")
    add("--drawn-on", metavar="PHASE", help="the phase of the tumour and the points, such as 50 (default: found)")
    add("--itv", metavar="FILE", help="the ITV's file; itv.dcm is an RTSTRUCT (default: field-itv.seg.nrrd)")


def add_structure_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--structure", metavar="NAME", help="lungs (the default), right-lung or left-lung")


def add_reading_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", action="append", type=whole_numbers, metavar="4,5,6", help="a mask's labels; once for each lung")
    add("--space", type=str.upper, choices=("LPS", "RAS"), help="the space of points that state none (default: LPS)")
