"""The measured motion of one patient in the scene: a transform for each phase, the ITV, and the tables of paths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import slicer

from shapemc import motion
from shapemc.interop import FilePath
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.files import frame_arguments, segment_argument
from ShapeMCLib.nodes.images import add_segmentation
from ShapeMCLib.nodes.scene import Node, add_folder, add_node
from ShapeMCLib.nodes.tables import add_table
from ShapeMCLib.nodes.transforms import set_resampling_field


@dataclass(frozen=True)
class MeasuredMotionNodes:
    """One patient's measured motion.

    Attributes:
        motion: The library's result, in LPS mm.
        transforms: By the name of a phase, the transform that lays it on the phase with the fullest lungs.
        itv: The segmentation of the internal target volume, if there is a tumour.
        tables: The table nodes "tumour" and "points", if these were given. Positions are in LPS.
    """

    motion: motion.MeasuredMotion
    transforms: dict[str, Node]
    itv: Node | None
    tables: dict[str, Node]


def measurement_task(scans: Node | Sequence[Node] | FilePath, **options: Any) -> Task[MeasuredMotionNodes]:
    """Return the task that measures the motion. `options` are the keywords of `shapemc.motion.measure`."""
    if isinstance(options.get("tumour"), slicer.vtkMRMLSegmentationNode):
        options["tumour"] = segment_argument(options["tumour"], options.pop("segment", ""))
    point_names = []
    if isinstance(points := options.get("points"), slicer.vtkMRMLMarkupsNode):
        point_names = [points.GetNthControlPointLabel(index) for index in range(points.GetNumberOfControlPoints())]
    call = partial(motion.measure, _scan_arguments(scans), **options)
    return Task("Measuring the motion", call, partial(_add_results, point_names))


def _scan_arguments(scans: Any) -> Any:
    """Return the scans with the names of their phases: the index values of a sequence, or the names of the nodes."""
    if isinstance(scans, slicer.vtkMRMLSequenceNode):
        frames = frame_arguments(scans)
        return {f"phase_{scans.GetNthIndexValue(index)}": frame for index, frame in enumerate(frames)}
    if isinstance(scans, list | tuple) and all(isinstance(scan, slicer.vtkMRMLNode) for scan in scans):
        scans_by_name = {scan.GetName(): scan for scan in scans}
        if len(scans_by_name) == len(scans) > 2:
            return scans_by_name
    return scans


def _add_results(point_names: list[str], measured: motion.MeasuredMotion) -> MeasuredMotionNodes:
    if len(point_names) == len(measured.point_names):
        measured = replace(measured, point_names=point_names)
    folder = add_folder("Measured motion")
    transforms = {}
    for phase, breath in measured.breaths.items():
        transforms[phase] = add_node("Transform", f"{phase} onto {measured.start}", folder)
        set_resampling_field(transforms[phase], breath.to_exhale)
    itv = None if measured.tumour is None else add_segmentation(measured.tumour.itv, "ITV", folder)

    tables = {}
    for subject, rows in (("tumour", measured.path_rows(of_tumour=True)), ("points", measured.path_rows())):
        if rows:
            columns = {title: [row[title] for row in rows] for title in rows[0]}
            tables[subject] = add_table(columns, f"Path of the {subject}", folder)
    return MeasuredMotionNodes(measured, transforms, itv, tables)
