"""Nodes, and parts of them, as files that the library reads."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import SimpleITK as sitk
import slicer

from shapemc.errors import InputError, error_context
from shapemc.io.meshes import write_mesh
from shapemc.io.points import write_points
from ShapeMCLib.nodes.images import segment_id, segmentation_to_image, volume_to_image, write_voxels
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.nodes.surfaces import node_to_mesh

FILE_ENDINGS = {
    "vtkMRMLScalarVolumeNode": ".nrrd",
    "vtkMRMLSegmentationNode": ".seg.nrrd",
    "vtkMRMLModelNode": ".vtp",
    "vtkMRMLMarkupsNode": ".mrk.json",
}


@dataclass(frozen=True, eq=False)
class Extract:
    """A job's argument that is not a whole node, such as one segment or one frame. `make` gives it as an image."""

    node: Node
    make: Callable[[], sitk.Image]
    ending: str = ".nrrd"


def segment_of(node: Node, segment: str = "") -> Node | Extract:
    """That segment alone, given by its ID or its name; with none, the whole node."""
    if not segment:
        return node
    found = segment_id(node, segment)
    return Extract(node, lambda: segmentation_to_image(node, found), ".seg.nrrd")


def frames_of(sequence: Node) -> list[Extract]:
    """Each volume or segmentation of a sequence."""
    frames = [sequence.GetNthDataNode(number) for number in range(sequence.GetNumberOfDataNodes())]
    if len(frames) < 2 or not any(map(frames[0].IsA, ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode"))):
        raise InputError(f"{sequence.GetName()} is not a sequence of scans. Give a 4D CT, or its segmentations.")
    return [Extract(sequence, partial(voxels_of, frame), file_ending_for(frame)) for frame in frames]


def voxels_of(node: Node) -> sitk.Image:
    return segmentation_to_image(node) if node.IsA("vtkMRMLSegmentationNode") else volume_to_image(node)


def file_ending_for(node: Node | Extract) -> str:
    if isinstance(node, Extract):
        return node.ending
    for kind, ending in FILE_ENDINGS.items():
        if node.IsA(kind):
            return ending
    raise InputError(f"{node.GetName()} cannot be used here. Give a volume, a segmentation, a model or a point list.")


def write_node(node: Node | Extract, path: Path) -> None:
    """Write it in world coordinates. An unchanged node gives the same bytes, so a build does not redo its case."""
    ending = file_ending_for(node)
    if ending == ".vtp":
        write_mesh(node_to_mesh(node), path)
    elif ending == ".mrk.json":
        write_points(node_to_mesh(node).points, path)
    else:
        write_voxels(node.make() if isinstance(node, Extract) else voxels_of(node), path)


class Copies:
    """`call` has a path in each node's place, and `nodes` are those nodes. The files exist from `write` to `remove`."""

    def __init__(self, call: Callable[..., Any], workspace: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="job-", dir=workspace))
        self._files: dict[Node | Extract, Path] = {}
        self.call = self._with_paths(call)
        self.nodes = [given.node if isinstance(given, Extract) else given for given in self._files]

    def write(self) -> Iterator[int]:
        """Write one file at a time, and give the count so far."""
        for count, (node, (given, path)) in enumerate(zip(self.nodes, self._files.items(), strict=True), 1):
            with error_context(node.GetName()):
                write_node(given, path)
            yield count

    @contextmanager
    def naming_nodes(self) -> Iterator[None]:
        """Make an InputError name the nodes, and not their files."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for node, path in zip(self.nodes, self._files.values(), strict=True):
                message = message.replace(str(path), node.GetName())
            raise InputError(message) from None

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _with_paths(self, value: Any) -> Any:
        if isinstance(value, slicer.vtkMRMLNode | Extract):
            return self._files.setdefault(value, self._folder / f"{len(self._files)}{file_ending_for(value)}")
        if isinstance(value, partial):
            return partial(value.func, *self._with_paths(value.args), **self._with_paths(value.keywords))
        if isinstance(value, dict):
            return {key: self._with_paths(inner) for key, inner in value.items()}
        return type(value)(map(self._with_paths, value)) if type(value) in (list, tuple) else value
