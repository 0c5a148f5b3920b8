"""Passing nodes to the library as files.

The library knows nothing of Slicer, and may run in another process. So each node among the arguments of a call is
written to a temporary file in world coordinates, and the call receives the path of that file.
"""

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

from shapemc import InputError, write_points
from shapemc.interop import error_context, write_uncompressed_image
from ShapeMCLib.nodes.images import find_segment_id, segmentation_to_image, volume_to_image
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.nodes.surfaces import node_to_mesh

# The classes of nodes that the library can take, and the format in which each is written.
FILE_ENDINGS = {
    "vtkMRMLScalarVolumeNode": ".nrrd",
    "vtkMRMLSegmentationNode": ".seg.nrrd",
    "vtkMRMLModelNode": ".vtp",
    "vtkMRMLMarkupsNode": ".mrk.json",
}


@dataclass(frozen=True, eq=False)
class ImageArgument:
    """An argument that is an image made from a node, such as one of its segments or one frame of a sequence.

    Attributes:
        node: The node that it comes from. Error messages name this node, and deleting it cancels the job.
        make: Returns the image. It is called when the file is written.
        ending: The ending of that file.
    """

    node: Node
    make: Callable[[], sitk.Image]
    ending: str = ".nrrd"


def segment_argument(node: Node, id_or_name: str = "") -> Node | ImageArgument:
    """Return the argument for one segment of a node. If no segment is named, that is the node itself."""
    if not id_or_name:
        return node
    segment_id = find_segment_id(node, id_or_name)
    return ImageArgument(node, partial(segmentation_to_image, node, segment_id), ".seg.nrrd")


def frame_arguments(sequence: Node) -> list[ImageArgument]:
    """Return one argument for each frame of a sequence of volumes or segmentations."""
    frames = [sequence.GetNthDataNode(index) for index in range(sequence.GetNumberOfDataNodes())]
    if len(frames) < 2 or not isinstance(frames[0], slicer.vtkMRMLScalarVolumeNode | slicer.vtkMRMLSegmentationNode):
        raise InputError(f"{sequence.GetName()} is not a sequence of scans. Give a 4D CT, or its segmentations.")
    return [ImageArgument(sequence, partial(_node_to_image, frame), file_ending_for(frame)) for frame in frames]


class ArgumentFiles:
    """The temporary files for the nodes among the arguments of one call. They exist from `write` until `remove`.

    Attributes:
        call: The call, with a path in the place of each node and each `ImageArgument`.
        nodes: The node that each file comes from.
    """

    def __init__(self, call: Callable[..., Any], workspace: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="job-", dir=workspace))
        self._paths: dict[Node | ImageArgument, Path] = {}
        self.call = self._replace_nodes(call)
        self.nodes = [_source_node(argument) for argument in self._paths]

    def write(self) -> Iterator[int]:
        """Write the files one at a time. After each, yield the number that have been written."""
        for count, (argument, path) in enumerate(self._paths.items(), start=1):
            with error_context(_source_node(argument).GetName()):
                write_node(argument, path)
            yield count

    @contextmanager
    def node_names_in_errors(self) -> Iterator[None]:
        """Replace the temporary paths by the names of their nodes in any InputError that the block raises."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for argument, path in self._paths.items():
                message = message.replace(str(path), _source_node(argument).GetName())
            raise InputError(message) from None

    def remove(self) -> None:
        """Remove the files."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _replace_nodes(self, value: Any) -> Any:
        """Return the value with paths in place of nodes, also inside partial calls, dicts, lists and tuples."""
        if isinstance(value, slicer.vtkMRMLNode | ImageArgument):
            new_path = self._folder / f"{len(self._paths)}{file_ending_for(value)}"
            return self._paths.setdefault(value, new_path)
        if isinstance(value, partial):
            return partial(value.func, *self._replace_nodes(value.args), **self._replace_nodes(value.keywords))
        if isinstance(value, dict):
            return {key: self._replace_nodes(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._replace_nodes(item) for item in value)
        return value


def file_ending_for(argument: Node | ImageArgument) -> str:
    """Return the ending of the file for an argument. Raise InputError for a node that the library cannot take."""
    if isinstance(argument, ImageArgument):
        return argument.ending
    for class_name, ending in FILE_ENDINGS.items():
        if argument.IsA(class_name):
            return ending
    raise InputError(
        f"{argument.GetName()} cannot be used here. Give a volume, a segmentation, a model or a point list."
    )


def write_node(argument: Node | ImageArgument, path: Path) -> None:
    """Write an argument in world coordinates.

    An unchanged node always gives the same bytes, so a build recognises the cases that it has processed before.
    """
    if isinstance(argument, ImageArgument):
        write_uncompressed_image(argument.make(), path)
    elif argument.IsA("vtkMRMLModelNode"):
        node_to_mesh(argument).save(path)
    elif argument.IsA("vtkMRMLMarkupsNode"):
        write_points(node_to_mesh(argument).points, path)
    else:
        write_uncompressed_image(_node_to_image(argument), path)


def _source_node(argument: Node | ImageArgument) -> Node:
    return argument.node if isinstance(argument, ImageArgument) else argument


def _node_to_image(node: Node) -> sitk.Image:
    if node.IsA("vtkMRMLSegmentationNode"):
        return segmentation_to_image(node)
    return volume_to_image(node)
