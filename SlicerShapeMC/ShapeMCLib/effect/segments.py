"""The segments that the effect edits: choosing them, reading their voxels, and changing them through the editor.

All voxels are on the editor's own grid, so nothing is resampled between a stroke and the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import slicer
from numpy.typing import NDArray
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from shapemc import Grid, InputError, Model
from shapemc.interop import grid_from_ijk_to_ras, lobe_from_name, lung_from_name
from ShapeMCLib.effect.voxels import CroppedMask, SegmentVoxels
from ShapeMCLib.nodes.images import LABEL_MAP, resample_layer, segment_names
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.regions import format_millilitres
from ShapeMCLib.shape_model import format_volume

Editor: TypeAlias = Any
"""A `qSlicerSegmentEditorScriptedEffect`, through which an effect reaches the editor's selection, undo and masking."""


def choose_segments(editor: Editor, model: Model) -> list[str]:
    """Return the ID of the segment of each of the model's structures.

    For a model of one structure, that is the selected segment. Several structures are found by the segments' names.
    """
    if model.domain.faces is None or model.mean.shape[1] != 3:
        raise InputError("This model has points but no surface, so it cannot describe a segment. Choose another model.")
    editor_node = editor.parameterSetNode()
    names = segment_names(editor_node.GetSegmentationNode())
    selected_id = editor_node.GetSelectedSegmentID()
    if selected_id not in names:
        raise InputError("No segment is selected. Add one, or select one in the list above.")

    structures = [structure.name for structure in model.domain.structures]
    if len(structures) > 1:
        return _find_by_name(structures, names, selected_id)
    model_part = _lung_or_lobe(structures[0]) if structures else None
    segment_part = _lung_or_lobe(names[selected_id])
    if model_part and segment_part and model_part != segment_part:
        raise InputError(
            f"The segment is named {names[selected_id]}, but the model describes the {describe_structures(model)}. "
            "Select another segment, or choose another model."
        )
    return [selected_id]


def describe_structures(model: Model) -> str:
    """Return what a model describes, such as "right lung and left lung"."""
    return " and ".join(structure.name.replace("-", " ") for structure in model.domain.structures) or "structure"


def _find_by_name(structures: Sequence[str], names: dict[str, str], selected_id: str) -> list[str]:
    segment_ids = []
    for structure in structures:
        matches = [segment_id for segment_id, name in names.items() if _standard(name) == _standard(structure)]
        if len(matches) != 1:
            raise InputError(
                f"The model describes {len(structures)} structures, and needs exactly one segment for each. "
                f'{len(matches)} segments are named "{structure.replace("-", " ")}". Add or rename a segment.'
            )
        segment_ids += matches
    if selected_id not in segment_ids:
        raise InputError(f"The model does not describe {names[selected_id]}. Select one of the model's structures.")
    return segment_ids


def _lung_or_lobe(name: str) -> str | None:
    return lobe_from_name(name) or lung_from_name(name)


def _standard(name: str) -> str:
    """Return one spelling for all names of a structure."""
    return _lung_or_lobe(name) or name.replace("-", " ").casefold()


@dataclass(frozen=True)
class Outcome:
    """What a change has done, as `text` for the user. It has a warning if it differs from what the preview showed."""

    text: str
    has_warning: bool


class EditedSegments:
    """The segments of a model's structures, in the segmentation that the editor shows.

    Attributes:
        node: The segmentation node.
        ids: The ID of each structure's segment.
    """

    def __init__(self, editor: Editor, model: Model) -> None:
        self.ids = choose_segments(editor, model)
        self.node: Node = editor.parameterSetNode().GetSegmentationNode()
        self._editor = editor
        parent = self.node.GetParentTransformNode()
        if parent is not None and not parent.IsTransformToWorldLinear():
            raise InputError(
                f"{self.node.GetName()} is under a transform that warps it, so its slices are not flat. "
                "Harden the transform in the Data module, or remove it."
            )

    @property
    def names(self) -> list[str]:
        """The name of each segment."""
        names = segment_names(self.node)
        return [names[segment_id] for segment_id in self.ids]

    def modification_stamp(self) -> object:
        """Return a value that changes whenever the result of `read` may have changed. This reads no voxel."""
        segmentation = self.node.GetSegmentation()
        stamp = [segmentation.GetConversionParameter("Reference image geometry")]
        for segment_id in self.ids:
            segment = segmentation.GetSegment(segment_id)
            layer = segment.GetRepresentation(LABEL_MAP)
            stamp += [segment.GetLabelValue(), layer and layer.GetMTime()]
        return stamp

    def read(self) -> SegmentVoxels:
        """Return a copy of the segments' voxels."""
        geometry = self._editor.referenceGeometryImage()
        masks = [self._read_mask(segment_id, geometry) for segment_id in self.ids]
        return SegmentVoxels(self._grid_in_world(geometry), tuple(masks))

    def write(self, before: SegmentVoxels, after: NDArray[Any], *, may_remove: bool) -> Outcome:
        """Change the segments as one step of the editor's undo, as far as its masking allows.

        Only the voxels that differ are written. So other segments keep what they share with the unchanged part.

        Args:
            before: The result of `read`, which must still be true.
            after: The new [k, j, i] labels on the same grid, in which the segments are numbered from 1.
            may_remove: Whether voxels are also removed, or only added.
        """
        old_labels = before.labels()
        new_labels = after if may_remove else np.where(old_labels, old_labels, after)
        is_changed = old_labels != new_labels
        old_counts = self._voxel_counts()

        editor = self._editor
        editor.saveStateForUndo()
        for labels, mode in ((old_labels, editor.ModificationModeRemove), (new_labels, editor.ModificationModeAdd)):
            for label, segment_id in enumerate(self.ids, start=1):
                voxels = is_changed & (labels == label)
                if voxels.any():
                    modifier = editor.defaultModifierLabelmap()
                    _voxels_of(modifier)[:] = voxels
                    modifier.Modified()
                    editor.modifySegmentByLabelmap(self.node, segment_id, modifier, mode)

        masked_count = int(np.count_nonzero(self.read().labels() != new_labels))
        return self._describe_outcome(old_counts, masked_count, before.grid.voxel_volume / 1e3)

    def _describe_outcome(self, old_counts: dict[str, int], masked_count: int, voxel_millilitres: float) -> Outcome:
        counts = self._voxel_counts()
        names = segment_names(self.node)
        volumes = [f"{names[key]} holds {format_volume(counts[key] * voxel_millilitres / 1e3)}." for key in self.ids]

        warnings = []
        if masked_count:
            warnings.append(f"Masking left out {format_millilitres(masked_count * voxel_millilitres)} of the change.")
        overwritten = [key for key in names if key not in self.ids and counts[key] < old_counts[key]]
        for key in overwritten:
            lost_millilitres = (old_counts[key] - counts[key]) * voxel_millilitres
            warnings.append(f"{names[key]} lost {format_millilitres(lost_millilitres)}.")
        if overwritten:
            warnings.append("To keep other segments, press Undo, and choose Allow overlap under Masking.")
        return Outcome(" ".join([*volumes, *warnings]), has_warning=bool(warnings))

    def _voxel_counts(self) -> dict[str, int]:
        geometry = self._editor.referenceGeometryImage()
        segmentation = self.node.GetSegmentation()
        counts = {}
        for layer_index in range(segmentation.GetNumberOfLayers(LABEL_MAP)):
            layer = _on_geometry(segmentation.GetLayerDataObject(layer_index, LABEL_MAP), geometry)
            voxels = np.zeros(0, int) if layer is None else _voxels_of(layer)
            histogram = np.bincount(voxels[voxels > 0].astype(int))
            for segment_id in segmentation.GetSegmentIDsForLayer(layer_index, LABEL_MAP):
                label = segmentation.GetSegment(segment_id).GetLabelValue()
                counts[segment_id] = int(histogram[label]) if label < len(histogram) else 0
        return counts

    def _read_mask(self, segment_id: str, geometry: Any) -> CroppedMask:
        segment = self.node.GetSegmentation().GetSegment(segment_id)
        layer = _on_geometry(segment.GetRepresentation(LABEL_MAP), geometry)
        if layer is None:
            return CroppedMask.empty()
        # A layer has an extent of its own, and can hold other segments too.
        first = np.maximum(_first_index(layer), _first_index(geometry))
        stop = np.minimum(_stop_index(layer), _stop_index(geometry)).clip(first)
        voxels = _voxels_of(layer)[tuple(map(slice, first - _first_index(layer), stop - _first_index(layer)))]
        return CroppedMask.of_label(voxels, segment.GetLabelValue(), first - _first_index(geometry))

    def _grid_in_world(self, geometry: Any) -> Grid:
        ijk_to_node = vtkMatrix4x4()
        geometry.GetImageToWorldMatrix(ijk_to_node)
        node_to_world = vtkMatrix4x4()
        slicer.vtkMRMLTransformNode.GetMatrixTransformBetweenNodes(
            self.node.GetParentTransformNode(), None, node_to_world
        )
        ijk_to_world = np.reshape(node_to_world.GetData(), (4, 4)) @ np.reshape(ijk_to_node.GetData(), (4, 4))
        size = geometry.GetDimensions()
        return grid_from_ijk_to_ras(ijk_to_world, size).subgrid(_first_index(geometry)[::-1].astype(float), size)


# The functions below take Slicer's `vtkOrientedImageData`, whose indices need not start at 0.


def _on_geometry(layer: Any, geometry: Any) -> Any:
    """Return a layer whose indices are those of `geometry`, or None if it is empty. It is resampled if necessary."""
    if layer is None or layer.IsEmpty() or layer.GetPointData().GetScalars() is None:
        return None
    if slicer.vtkOrientedImageDataResample.DoGeometriesMatch(layer, geometry):
        return layer
    return resample_layer(layer, geometry)


def _voxels_of(image: Any) -> NDArray[Any]:
    """Return a writable [k, j, i] view of the voxels."""
    return vtk_to_numpy(image.GetPointData().GetScalars()).reshape(image.GetDimensions()[::-1])


def _first_index(image: Any) -> NDArray[Any]:
    """Return the index [k, j, i] of the first voxel."""
    return np.array(image.GetExtent()[::2][::-1])


def _stop_index(image: Any) -> NDArray[Any]:
    """Return the index [k, j, i] after the last voxel."""
    return np.array(image.GetExtent()[1::2][::-1]) + 1
