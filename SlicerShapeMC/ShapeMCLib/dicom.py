"""Exporting a segmentation as an RTSTRUCT or a SEG that refers to the DICOM series of its scan.

The series is known for a scan that ShapeMC or Slicer's DICOM module has loaded. For any other, the user gives it.
In each case the library compares the series with the scan before it writes the file.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

import slicer

from shapemc import InputError
from shapemc.interop import FilePath, export_contours
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.images import is_scan, scan_of
from ShapeMCLib.nodes.scene import JsonAttribute, Node, require_kind
from ShapeMCLib.views import patient_scan

INSTANCE_UIDS_ATTRIBUTE = "DICOM.instanceUIDs"  # Slicer's DICOM module lists the slices of a volume in it.


class _ScanSource:
    """What ShapeMC stores in a volume that it has read from DICOM: the paths of its files."""

    dicom_files = JsonAttribute([])

    def __init__(self, node: Node) -> None:
        self.node = node


def record_dicom_files(scan: Node, files: Iterable[FilePath]) -> None:
    """Record in a volume node the DICOM files from which it was read."""
    _ScanSource(scan).dicom_files = [str(Path(file).absolute()) for file in files]


def dicom_files_of(scan: Node) -> list[Path]:
    """Return the DICOM files of a volume node. The list is empty if they are not known, or if any of them is gone."""
    names = _ScanSource(scan).dicom_files or _files_in_database(scan)
    files = [Path(name) for name in dict.fromkeys(names)]
    return files if all(file.is_file() for file in files) else []


def _files_in_database(scan: Node) -> list[str]:
    """Return the file of each slice according to Slicer's DICOM database. It gives "" for a slice that it lacks."""
    database = getattr(slicer, "dicomDatabase", None)  # Slicer can be built without its DICOM module.
    if database is None or not database.isOpen:
        return []
    uids = (scan.GetAttribute(INSTANCE_UIDS_ATTRIBUTE) or "").split()
    return [database.fileForInstance(uid) for uid in uids]


def scan_for_export(segmentation: Node) -> Node:
    """Return the scan on which a segmentation was made, or else the one over which ShapeMC has shown it."""
    require_kind(segmentation, "Segmentation", "a segmentation")
    for scan in (scan_of(segmentation), patient_scan(segmentation)):
        if is_scan(scan):
            return scan
    raise InputError(
        f"{segmentation.GetName()} belongs to no CT, and DICOM contours must refer to one. "
        "Load the patient's CT, choose it, and make the result again."
    )


def export_task(
    segmentation: Node, path: FilePath, series: FilePath | Sequence[FilePath] | None = None
) -> Task[list[str]]:
    """Return the task that writes all segments to a file, and returns sentences for the user.

    Args:
        segmentation: The segmentation node.
        path: A name that ends in .seg.dcm gives a SEG, and one that ends in .dcm an RTSTRUCT.
        series: The folder or the files of its scan's DICOM series. By default, those that `dicom_files_of` knows.
    """
    scan = scan_for_export(segmentation)
    series = series or dicom_files_of(scan)
    if not series:
        raise InputError(f"The DICOM files of {scan.GetName()} are not known. Give their folder as `series`.")
    # The worker has another working directory than Slicer.
    absolute_series = _absolute(series) if isinstance(series, str | PathLike) else list(map(_absolute, series))
    call = partial(export_contours, segmentation, _absolute(path), scan, absolute_series)
    return Task("Writing DICOM", call, list)


def _absolute(path: FilePath) -> Path:
    return Path(path).expanduser().absolute()
