"""A completion or a repair in Segment Editor, from its preview until it is applied.

A session belongs to one model, one selection of segments and one scan. It never changes the segments before `apply`.
Its preview is a node that no selector offers and that is not saved with the scene.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import SimpleITK as sitk
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkCommand
from vtkmodules.vtkCommonDataModel import vtkPolyData
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from shapemc import InputError, Mesh
from shapemc.interop import join_meshes, to_ras_polydata
from ShapeMCLib import views
from ShapeMCLib.effect import calls
from ShapeMCLib.effect.scan_checks import ScanSample
from ShapeMCLib.effect.segments import EditedSegments, Editor, Outcome, choose_segments
from ShapeMCLib.effect.voxels import SegmentVoxels
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.images import scan_of, volume_to_image
from ShapeMCLib.nodes.scene import DERIVED, INTERNAL, Node, find_nodes, is_in_scene, observe, remove_nodes
from ShapeMCLib.nodes.surfaces import OUTLINE_THICKNESS
from ShapeMCLib.regions import RegionRecord, region_records
from ShapeMCLib.shape_model import ShapeModel, format_volume

# The appearance of the previews, chosen by eye.
OUTLINE_COLOUR = (0.2, 0.8, 1.0)  # RGB, light blue
SURFACE_OPACITY = 0.5  # in the 3D view
REGION_COLOURS = {"dent": OUTLINE_COLOUR, "leak": (1.0, 0.3, 0.2)}
UNTICKED_COLOUR = (1.0, 0.85, 0.2)  # yellow
MAX_SHIFT_IN_VIEW = 0.1  # of the preview's diagonal; after a larger change, the 3D view is centred on it again

ROW_ARRAY = "row"  # the point array that says to which region each point of a repair's preview belongs


class Session:
    """What a completion and a repair have in common.

    Args:
        editor: The effect's link to the editor.
        shape_model: The model of the structure.
        on_change: A bound method that is called when something has changed on which the session depends.

    Attributes:
        segments: The segments that `apply` changes.
        scan: The editor's source volume.
        preview: The node that shows what `apply` would do.
        warnings: Sentences that the user should read before applying.
    """

    def __init__(self, editor: Editor, shape_model: ShapeModel, on_change: Callable[[], object]) -> None:
        self.shape_model = shape_model
        self.segments = EditedSegments(editor, shape_model.model)
        self.scan = _require_scan(editor)
        self.warnings: Sequence[str] = ()
        self._editor = editor
        self._scan_sample = ScanSample.of_image(volume_to_image(self.scan))
        self._placement = self._placement_stamp()
        self._voxels = self.segments.read()
        self._voxels_stamp = self.segments.modification_stamp()
        self.preview = _add_preview(self.scan)

        segmentation = slicer.vtkSegmentation
        segment_events = [
            segmentation.SourceRepresentationModified,
            segmentation.SegmentModified,
            segmentation.SegmentAdded,
            segmentation.SegmentRemoved,
        ]
        modified = vtkCommand.ModifiedEvent
        moved = self.scan.TransformModifiedEvent
        self._observer_removers = [
            observe(editor.parameterSetNode(), [modified], on_change),
            observe(self.segments.node, [*segment_events, modified, moved], on_change),
            observe(self.scan, [self.scan.ImageDataModifiedEvent, modified, moved], on_change),
            observe(self.preview.GetDisplayNode(), [modified], on_change),
        ]

    def close(self) -> None:
        """Remove the preview, and stop calling `on_change`."""
        for remove_observer in self._observer_removers:
            remove_observer()
        remove_nodes(self.preview)

    def reason_to_close(self) -> str:
        """Return why the session does not describe what the editor shows, as a clause. Return "" if it still does."""
        editor_node = self._editor.parameterSetNode()
        if not is_in_scene(self.shape_model.node):
            return "the model was deleted"
        if editor_node is None or editor_node.GetSegmentationNode() is not self.segments.node:
            return "the editor shows another segmentation"
        if editor_node.GetSourceVolumeNode() is not self.scan:
            return "the editor has another source volume"
        if not is_in_scene(self.preview) or not is_visible(self.preview):
            return "the views show another scan"
        if self._placement_stamp() != self._placement:
            return "the scan or the segmentation was moved or replaced"
        if not self._has_same_segments():
            return "another segment was selected, or the segment was renamed or removed"
        return ""

    def current_voxels(self) -> SegmentVoxels:
        """Return the voxels of the segments. They are read again only after a modification."""
        stamp = self.segments.modification_stamp()
        if stamp != self._voxels_stamp:
            self._voxels = self.segments.read()
            self._voxels_stamp = stamp
        return self._voxels

    def empty_segments(self) -> list[str]:
        """Return the names of the segments that have no voxel."""
        masks = self.current_voxels().masks
        return [name for name, mask in zip(self.segments.names, masks, strict=True) if not mask.inside.size]

    def _has_same_segments(self) -> bool:
        try:
            return choose_segments(self._editor, self.shape_model.model) == self.segments.ids
        except InputError:
            return False

    def _placement_stamp(self) -> object:
        """Return a value that changes if the scan gets other voxels, or if it or the segmentation moves."""
        image_data = self.scan.GetImageData()
        ijk_to_ras = vtkMatrix4x4()
        self.scan.GetIJKToRASMatrix(ijk_to_ras)
        stamp = [image_data, image_data and image_data.GetMTime(), ijk_to_ras.GetData()]
        for node in (self.scan, self.segments.node):
            parent = node.GetParentTransformNode()
            stamp += [parent, parent and parent.GetTransformToWorldMTime()]
        return stamp

    def _write(self, before: SegmentVoxels, after: sitk.Image, *, may_remove: bool) -> Outcome:
        """Change the segments from `before` to `after`, unless the user has changed them since `before` was read."""
        reason = self.reason_to_close()
        if not reason and not self.segments.read().equals(before):
            reason = "the segment was edited after the preview was computed"
        if reason:
            raise InputError(f"Nothing was applied, because {reason}.")
        return self.segments.write(before, sitk.GetArrayViewFromImage(after), may_remove=may_remove)


class CompletionSession(Session):
    """Shows the whole structure that the painted slices imply, and follows each further stroke.

    Attributes:
        completion: The last result. It may be older than the last stroke.
    """

    def __init__(self, editor: Editor, shape_model: ShapeModel, on_change: Callable[[], object]) -> None:
        super().__init__(editor, shape_model, on_change)
        self.completion = calls.Completion()
        self._fitted_voxels: SegmentVoxels | None = None
        self._bounds_in_view = np.full(6, np.inf)

    @property
    def is_current(self) -> bool:
        """Whether `completion` is the result for what is painted at this moment."""
        return self.current_voxels().equals(self._fitted_voxels)

    @property
    def summary(self) -> str:
        """The volume with its interval and the next slice to paint, or "" without a fit."""
        fit = self.completion.fit
        if fit is None:
            return ""
        low, high = map(format_volume, fit.volume_interval)
        volume = f"Volume: {format_volume(fit.volume)} (90% interval {low} to {high})."
        return f"{volume} {self.completion.next_slice or ''}".strip()

    def next_task(self) -> Task[None] | None:
        """Return the task that brings the preview up to date, or None if there is no need for one."""
        if self.is_current:
            return None
        voxels = self.current_voxels()
        if self.empty_segments():
            self._show(voxels, calls.Completion())
            return None
        call = partial(calls.complete, self.shape_model.model, voxels, self._scan_sample)
        return Task("Fitting", call, partial(self._show, voxels))

    def apply(self) -> Outcome:
        """Add the completed structure to the segments. All that was painted stays."""
        fit = self.completion.fit
        if fit is None or self._fitted_voxels is None:
            raise InputError("There is no preview to apply. Paint a few slices of the structure.")
        return self._write(self._fitted_voxels, fit.labels, may_remove=False)

    def _show(self, voxels: SegmentVoxels, completion: calls.Completion) -> None:
        self._fitted_voxels = voxels
        self.completion = completion
        self.warnings = completion.warnings
        fit = completion.fit
        surface = vtkPolyData() if fit is None else to_ras_polydata(fit.surface, with_normals=True)
        self.preview.SetAndObservePolyData(surface)
        if fit is not None:
            self._keep_in_view(surface)

    def _keep_in_view(self, surface: vtkPolyData) -> None:
        """Centre the 3D view on the first preview. A small change leaves the user's camera as it is."""
        bounds = np.array(surface.GetBounds())
        if np.abs(bounds - self._bounds_in_view).max() > MAX_SHIFT_IN_VIEW * surface.GetLength():
            views.look_at(self.preview)
            self._bounds_in_view = bounds


class RepairSession(Session):
    """Shows the regions in which the segments may be wrong, and applies those that the user ticks.

    Attributes:
        regions: The regions. "applied" says whether each is ticked. It is None until the search has ended.
    """

    def __init__(self, editor: Editor, shape_model: ShapeModel, on_change: Callable[[], object]) -> None:
        super().__init__(editor, shape_model, on_change)
        self.regions: list[RegionRecord] | None = None
        self._search: calls.Search | None = None
        self._searched_voxels = self.current_voxels()
        # With RGB point values in place of a colour table, Slicer logs errors about their range.
        self._colours = slicer.vtkMRMLColorTableNode()
        self._colours.SetTypeToUser()
        _add_temporary(self._colours)

    def close(self) -> None:
        super().close()
        remove_nodes(self._colours)

    @property
    def ticked_numbers(self) -> list[int]:
        """The numbers of the regions that `apply` changes."""
        return [region["number"] for region in self.regions or () if region["applied"]]

    def reason_to_close(self) -> str:
        reason = super().reason_to_close()
        if not reason and not self.current_voxels().equals(self._searched_voxels):
            return "the segment was edited"
        return reason

    def search_task(self, *, allow_unusual: bool) -> Task[None]:
        """Return the task that finds the regions. The source volume is its evidence if it is a CT.

        Args:
            allow_unusual: Whether a lung is admitted that does not look whole.
        """
        empty_names = self.empty_segments()
        if empty_names:
            raise InputError(f"{empty_names[0]} is empty. Segment the whole structure first.")
        ct = self.scan if self._scan_sample.is_air.any() else None
        model = self.shape_model.model
        call = partial(calls.find_faults, model, self._searched_voxels, self._scan_sample, ct, allow_unusual)
        return Task("Looking for faults", call, self._show)

    def tick(self, numbers: Sequence[int]) -> None:
        """Choose the regions to apply. They get the colour of their kind, and the others are yellow."""
        for row, region in enumerate(self.regions or ()):
            region["applied"] = region["number"] in numbers
            colour = REGION_COLOURS[region["kind"]] if region["applied"] else UNTICKED_COLOUR
            self._colours.SetColor(row, *colour, 1.0)  # A new row has the opacity 0.
        self.preview.GetDisplayNode().Modified()

    def apply(self) -> Outcome:
        """Fill the ticked dents, and remove the ticked leaks."""
        if self._search is None or not self.ticked_numbers:
            raise InputError("No region is ticked. Tick those that should change.")
        labels = self._search.correction.apply(self.ticked_numbers).labels
        return self._write(self._searched_voxels, labels, may_remove=True)

    def _show(self, search: calls.Search) -> None:
        self._search = search
        warnings = list(search.warnings)
        drawn_on = scan_of(self.segments.node)
        if drawn_on is not None and drawn_on is not self.scan:
            warnings.append(f"The segment was drawn on {drawn_on.GetName()}, but compared with {self.scan.GetName()}.")
        self.warnings = warnings
        self.regions = region_records(search.correction)
        if self.regions:
            self._show_surfaces(search.surfaces)
            self.tick(self.ticked_numbers)
            views.look_at(self.preview)

    def _show_surfaces(self, surfaces: Sequence[Mesh]) -> None:
        """Put the surfaces of all regions into the preview. Each takes its colour from one row of the colour table."""
        point_counts = [len(surface.points) for surface in surfaces]
        rows = numpy_to_vtk(np.repeat(np.arange(len(surfaces)) + 0.5, point_counts), deep=True)  # the rows' middles
        rows.SetName(ROW_ARRAY)
        polydata = to_ras_polydata(join_meshes(surfaces), with_normals=True)
        polydata.GetPointData().SetScalars(rows)
        self.preview.SetAndObservePolyData(polydata)

        self._colours.SetNumberOfColors(len(surfaces))
        display = self.preview.GetDisplayNode()
        display.SetScalarRangeFlag(display.UseManualScalarRange)
        display.SetScalarRange(0, len(surfaces))
        display.SetAndObserveColorNodeID(self._colours.GetID())
        display.SetActiveScalarName(ROW_ARRAY)
        display.SetScalarVisibility(True)


def _require_scan(editor: Editor) -> Node:
    """Return the editor's source volume, unless the slice views show another scan in its place."""
    scan = editor.parameterSetNode().GetSourceVolumeNode()
    if scan is None:
        raise InputError("The editor has no source volume. Choose the patient's scan above.")
    for layers in find_nodes("SliceComposite"):
        background = layers.GetNodeReference("backgroundVolume")
        if background is not None and scan not in (background, layers.GetNodeReference("foregroundVolume")):
            raise InputError(
                f"A slice view shows {background.GetName()}, but the source volume is {scan.GetName()}. "
                "Show the source volume, or choose the other one as the source volume."
            )
    return scan


def _add_preview(scan: Node) -> Node:
    """Add an empty model node, which `views` hides when another scan is shown.

    The regions of a repair are a model too. The desktop logs errors for a segmentation that is hidden from selectors.
    """
    display = slicer.vtkMRMLModelDisplayNode()
    display.SetColor(OUTLINE_COLOUR)
    display.SetOpacity(SURFACE_OPACITY)
    display.SetVisibility2D(True)
    display.SetSliceIntersectionThickness(OUTLINE_THICKNESS)
    node = slicer.vtkMRMLModelNode()
    node.SetName(slicer.mrmlScene.GetUniqueNameByString("ShapeMC preview"))
    node.SetAttribute(DERIVED, INTERNAL)
    node.SetAndObservePolyData(vtkPolyData())
    node.SetSelectable(False)  # A click in the 3D view must reach the segment behind it.
    _add_temporary(display)
    _add_temporary(node)
    node.SetAndObserveDisplayNodeID(display.GetID())
    node.SetNodeReferenceID(views.SHOWN_OVER_REFERENCE, scan.GetID())
    return node


def _add_temporary(node: Node) -> None:
    """Add a node that no selector offers, and that is not saved with the scene."""
    node.SetHideFromEditors(True)
    node.SetSaveWithScene(False)
    slicer.mrmlScene.AddNode(node)
