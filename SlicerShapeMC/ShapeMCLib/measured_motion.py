"""The measured motion of one patient in the scene: the ITV, and a tumour and points that move with the phases.

A table of the phases stands for the measurement, and refers to its other nodes. The tumour and the points are played
by the browser that plays the patient's scans, so they move in any module, and in a Slicer without ShapeMC.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import SimpleITK as sitk
import slicer

from shapemc import Grid, motion
from shapemc.interop import FilePath, grid_of
from ShapeMCLib import views
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.column_titles import ColumnTitle
from ShapeMCLib.nodes.display import is_playing, is_visible, proxy_of
from ShapeMCLib.nodes.files import frame_arguments, segment_argument
from ShapeMCLib.nodes.images import find_segment_id, scan_of, segmentation_to_image
from ShapeMCLib.nodes.parts import add_parts
from ShapeMCLib.nodes.scene import JsonAttribute, Node, NodeReference, add_folder, add_node, remove_nodes
from ShapeMCLib.nodes.sequences import play_along
from ShapeMCLib.nodes.surfaces import add_point_list
from ShapeMCLib.nodes.tables import add_table, add_table_of_rows
from ShapeMCLib.nodes.transforms import set_resampling_field
from ShapeMCLib.phase_scans import browser_for, phase_names, require_untransformed
from ShapeMCLib.same_patient import require_one_subject, require_same_patient
from ShapeMCLib.settings import Settings
from ShapeMCLib.tumours import add_moving_tumour, add_target_volume, point_names, style_moving_points

MEASUREMENT_ROLE = "ShapeMC.MeasuredMotion"

SECONDS_PER_BREATH = 4  # the length of a breath at rest

# The grid of the fields that move the tumour's copy. It covers the ITV. Both were set by trial during development.
TUMOUR_FIELD_SPACING = 4.0  # mm
TUMOUR_FIELD_MARGIN = 8.0  # mm

# The displacements come first, because a small screen shows only the first columns.
PATH_LENGTH_COLUMNS = ("distance_mm", "superior_mm", "posterior_mm", "left_mm", "l", "p", "s")

PHASE_TITLES = {
    "exhaled_litres": ColumnTitle("Volume breathed out", "litres", "Since the phase with the fullest lungs."),
}


class MeasuredMotionNodes:
    """One patient's measured motion. `node` is its table of the phases. All but `motion` is saved with the scene.

    Attributes:
        motion: The library's result, in LPS mm. In a reopened scene it is None.
        phases: The name of each phase.
        drawn_on: The name of the phase to which the tumour, the points and the ITV belong.
        summary: Sentences on the size of the motion.
        notes: The library's sentences on the choices that it made.
        browser: The sequence browser that plays the phases.
        itv: The segmentation of the internal target volume, if there is a tumour.
        tumour: The copy of the tumour that moves with the phases.
        points: The copy of the points that moves with the phases.
    """

    phases = JsonAttribute([])
    drawn_on = JsonAttribute("")
    summary = JsonAttribute([])
    notes = JsonAttribute([])
    browser = NodeReference()
    itv = NodeReference()
    tumour = NodeReference()
    points = NodeReference()
    tumour_table = NodeReference()
    points_table = NodeReference()

    def __init__(self, node: Node, measured: motion.MeasuredMotion | None = None) -> None:
        self.node = node
        self.motion = measured

    @property
    def transforms(self) -> dict[str, Node]:
        """By the name of a phase, the transform that lays it on the phase with the fullest lungs."""
        nodes = [self.node.GetNodeReference(_transform_reference(index)) for index in range(len(self.phases))]
        return {phase: node for phase, node in zip(self.phases, nodes, strict=True) if node is not None}

    @property
    def tables(self) -> dict[str, Node]:
        """The tables of the paths, under "tumour" and "points" if these were given. Positions are in LPS."""
        tables = {"tumour": self.tumour_table, "points": self.points_table}
        return {subject: table for subject, table in tables.items() if table is not None}

    @property
    def scan(self) -> Node | None:
        """The volume that shows the phases, or None if the motion was not measured on volumes of the scene."""
        return scan_of(proxy_of(self.browser))

    @property
    def can_play(self) -> bool:
        """Whether the browser still has the phases."""
        return self.browser is not None and self.browser.GetNumberOfItems() == len(self.phases)

    @property
    def phase(self) -> str:
        """The name of the phase that is shown."""
        return self.phases[max(self.browser.GetSelectedItemNumber(), 0)] if self.can_play else self.drawn_on

    @property
    def is_shown(self) -> bool:
        """Whether the views show this measurement."""
        nodes = [node for node in (self.itv, self.tumour, self.points) if node is not None]
        are_nodes_shown = not nodes or any(map(is_visible, nodes))
        return are_nodes_shown and (self.scan is None or views.is_scan_shown(self.scan))

    def show(self) -> None:
        """Show only this measurement, over the patient's scan, with the slices through the ITV or the first point."""
        focus = views.centre_of(self.itv)
        if focus is None and self.points is not None and self.points.GetNumberOfDefinedControlPoints():
            focus = list(self.points.GetNthControlPointPositionWorld(0))
        views.show(self.itv, self.tumour, self.points, scan=self.scan, focus=focus)

    def select_phase(self, phase: str) -> None:
        """Stop playing, and show the scan, the tumour and the points at the phase with this name."""
        if self.can_play:
            self.browser.SetPlaybackActive(False)
            self.browser.SetSelectedItemNumber(self.phases.index(phase))

    def play_or_pause(self) -> None:
        """Play the phases in a loop at the pace of a breath, or pause at the phase that is shown."""
        self.browser.SetPlaybackRateFps(max(len(self.phases) / SECONDS_PER_BREATH, 1))
        self.browser.SetPlaybackLooped(True)
        self.browser.SetPlaybackActive(not is_playing(self.browser))


def measurement_task(scans: Node | Sequence[Node] | FilePath, **options: Any) -> Task[MeasuredMotionNodes]:
    """Return the task that measures the motion. `options` are the keywords of `shapemc.motion.measure`."""
    given = list(scans) if isinstance(scans, list | tuple) else [scans]
    scan_nodes = given if all(isinstance(scan, slicer.vtkMRMLNode) for scan in given) else []
    if scan_nodes:
        require_one_subject(scan_nodes)
        require_same_patient(options.get("tumour"), scan_nodes)
        require_same_patient(options.get("points"), scan_nodes)

    read_tumour = None
    if isinstance(tumour := options.get("tumour"), slicer.vtkMRMLSegmentationNode):
        segment = options.pop("segment", "")
        segment_id = find_segment_id(tumour, segment) if segment else ""
        options["tumour"] = segment_argument(tumour, segment_id)
        read_tumour = partial(segmentation_to_image, tumour, segment_id)
    names = point_names(options.get("points"))

    def finish(measured: motion.MeasuredMotion) -> MeasuredMotionNodes:
        if len(names) == len(measured.point_names):
            measured = replace(measured, point_names=names)
        return _add_measurement(measured, scan_nodes, None if read_tumour is None else read_tumour())

    call = partial(motion.measure, _scan_arguments(scan_nodes) if scan_nodes else scans, **options)
    return Task("Measuring the motion", call, finish)


def _scan_arguments(scans: list[Node]) -> Any:
    """Return the scans as the library takes them: a pair as it is, and a 4D CT by the names of its phases."""
    if scans[0].IsA("vtkMRMLSequenceNode"):
        require_untransformed(scans[0])
        return dict(zip(phase_names(scans), frame_arguments(scans[0]), strict=True))
    return scans if len(scans) <= 2 else dict(zip(phase_names(scans), scans, strict=True))


def _add_measurement(
    measured: motion.MeasuredMotion, scans: list[Node], tumour_labels: sitk.Image | None
) -> MeasuredMotionNodes:
    """Add a new folder with all the nodes of a measurement, and make it the panel's current one."""
    name = scans[0].GetName().removesuffix(" phases") if scans else "4D CT"
    folder = add_folder(f"{name} motion (measured)")
    rows = [
        {
            "phase": phase,
            "exhaled_litres": round(breath.tidal_volume, 3),
            "surface_gap_mm": round(breath.surface_gap, 2),
        }
        for phase, breath in measured.breaths.items()
    ]
    table = add_table_of_rows(rows, f"{name} motion", folder, titles=PHASE_TITLES, role=MEASUREMENT_ROLE)

    result = MeasuredMotionNodes(table, measured)
    result.phases = measured.phases
    result.drawn_on = measured.drawn_on
    result.summary = _summary(measured)
    result.notes = measured.notes
    result.browser = browser_for(scans, measured.phases, table, folder)
    result.select_phase(measured.drawn_on)

    for phase, breath in measured.breaths.items():
        transform = add_node("Transform", f"{phase} onto {measured.start}", folder)
        set_resampling_field(transform, breath.to_exhale)
        table.SetNodeReferenceID(_transform_reference(measured.phases.index(phase)), transform.GetID())
    if measured.tumour is not None:
        # A single scan may have come from DICOM, to which an export of the ITV refers. Its copy has not.
        own_scan = scan_of(scans[measured.phases.index(measured.drawn_on)]) if len(scans) > 1 else result.scan
        result.itv = add_target_volume(measured.tumour.itv, f"{name} ITV", folder, own_scan)
        result.tumour_table = _add_path_table(measured.path_rows(of_tumour=True), f"{name} tumour path", folder)
    if tumour_labels is not None:
        result.tumour = _add_tumour(measured, tumour_labels, result.browser, f"{name} moving tumour", folder)
    if measured.paths is not None:
        result.points = _add_points(measured, result.browser, f"{name} moving points", folder)
        result.points_table = _add_path_table(measured.path_rows(), f"{name} paths of the points", folder)

    # The ITV is the user's to keep, so it is not among the parts.
    add_parts(table, result.tumour, result.points, *result.tables.values(), *result.transforms.values())
    Settings().measurement = table
    return result


def _add_path_table(rows: list[dict[str, Any]], name: str, folder: int) -> Node:
    """Add the rows of `MeasuredMotion.path_rows` as a table, with lengths rounded to 0.1 mm."""
    texts = {column: [row[column] for row in rows] for column in ("point", "phase")}
    lengths = {column: np.round([row[column] for row in rows], 1) for column in PATH_LENGTH_COLUMNS}
    return add_table(texts | lengths, name, folder)


def _add_tumour(measured: motion.MeasuredMotion, labels: sitk.Image, browser: Node, name: str, folder: int) -> Node:
    """Add a copy of the tumour, under a transform that takes it from its own phase to the phase that is shown."""
    assert measured.tumour is not None
    grid = Grid.around(grid_of(measured.tumour.itv).corners(), TUMOUR_FIELD_SPACING, TUMOUR_FIELD_MARGIN)
    frames = []
    for phase in measured.phases:
        to_own_phase = partial(measured.move, start=phase, end=measured.drawn_on)
        frame = slicer.vtkMRMLTransformNode()
        set_resampling_field(frame, motion.DisplacementField.from_map(to_own_phase, grid).without_folds())
        frames.append(frame)

    transform = add_node("Transform", f"{name} transform", folder)
    play_along(browser, frames, transform)
    tumour = add_moving_tumour(labels, transform, name, folder)
    add_parts(tumour, transform)
    add_parts(transform, tumour)
    return tumour


def _add_points(measured: motion.MeasuredMotion, browser: Node, name: str, folder: int) -> Node:
    """Add a locked point list that has the points' positions in the phase that is shown."""
    assert measured.paths is not None
    frames = [add_point_list(positions, measured.point_names, name, folder) for positions in measured.paths]
    for frame in frames:
        frame.SetLocked(True)
    points, *spare_nodes = frames
    play_along(browser, frames, points)
    remove_nodes(*spare_nodes)
    style_moving_points(points)
    return points


def _summary(measured: motion.MeasuredMotion) -> list[str]:
    sentences = [f"The registered lungs breathe {measured.tidal_volume:.2f} litres, from {measured.start}."]
    if (tumour := measured.tumour) is not None:
        left, posterior, superior = tumour.amplitude
        sentences += [
            f"The tumour moves {tumour.excursion:.1f} mm (L–R {left:.1f}, A–P {posterior:.1f}, S–I {superior:.1f}).",
            f"Its {tumour.volume_ml:.1f} mL sweep an ITV of {tumour.itv_ml:.1f} mL, with no margin.",
        ]
    if measured.paths is not None:
        placed = measured.paths[:, np.isfinite(measured.paths).all(axis=(0, 2))]
        excursions = np.linalg.norm(placed[:, None] - placed, axis=-1).max(axis=(0, 1))
        if len(excursions) == 1:
            sentences.append(f"The point moves {excursions[0]:.1f} mm.")
        else:
            sentences.append(
                f"The points move {excursions.mean():.1f} mm on average, at most {excursions.max():.1f} mm."
            )
    return sentences


def _transform_reference(phase_index: int) -> str:
    return f"ShapeMC.transform{phase_index}"
