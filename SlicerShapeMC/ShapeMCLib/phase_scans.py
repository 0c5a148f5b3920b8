"""The scans of one patient's phases in the scene: opening a 4D CT, naming its phases, and playing them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import slicer

from shapemc import InputError
from shapemc.interop import FilePath, file_ending
from ShapeMCLib.dicom import record_dicom_files
from ShapeMCLib.jobs.motion_calls import PhaseImages, read_4d_ct
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.images import add_volume, scan_of, volume_to_image
from ShapeMCLib.nodes.parts import add_parts
from ShapeMCLib.nodes.scene import Node, remove_nodes
from ShapeMCLib.nodes.sequences import add_browser, add_phase_sequence, browser_of, index_values, sequence_shown_by

SCAN_NODE_CLASSES = ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode")
PAIR_NAMES = ["inhale", "exhale"]  # as the library names the phases of two scans


def open_4d_ct_task(path: FilePath) -> Task[tuple[Node, tuple[str, ...]]]:
    """Return the task that loads a 4D CT. Its result is the sequence, and sentences on what was left out."""
    name = Path(path).expanduser().absolute().name.removesuffix(file_ending(path))

    def finish(phases: PhaseImages) -> tuple[Node, tuple[str, ...]]:
        sequence = add_phase_sequence({}, name, derived=False)
        for phase, image in phases.images.items():
            frame = add_volume(image, phase, derived=False)
            record_dicom_files(frame, phases.dicom_files.get(phase, []))
            sequence.SetDataNodeAtValue(frame, phase)
            remove_nodes(frame)
        first_image = next(iter(phases.images.values()))
        add_browser(sequence, add_volume(first_image, f"{name} phase", derived=False), derived=False)
        return sequence, phases.notes

    return Task("Opening the 4D CT", partial(read_4d_ct, path), finish)


def chosen_scans(first: Node, second: Node | None) -> list[Node]:
    """Return the sequence or the pair that the user means. A volume that shows a 4D CT stands for its sequence."""
    if first.IsA("vtkMRMLSequenceNode"):
        return [first]
    if second is not None:
        return [first, second]
    return [sequence_shown_by(first) or first]


def phase_names(scans: Sequence[Node]) -> list[str]:
    """Return a name for each phase of one sequence, of a pair of scans, or of a longer list of scans."""
    if scans[0].IsA("vtkMRMLSequenceNode"):
        return [f"phase_{value}" if value[:1].isdecimal() else value for value in index_values(scans[0])]
    if len(scans) <= len(PAIR_NAMES):
        return PAIR_NAMES
    names = [scan.GetName() for scan in scans]
    if len(set(names)) == len(names):
        return names
    return [f"frame_{number}" for number in range(1, len(scans) + 1)]


def require_untransformed(sequence: Node) -> None:
    """Refuse a sequence that is shown under a transform. Its frames do not lie where the tumour was drawn."""
    browser = browser_of(sequence)
    proxy = None if browser is None else browser.GetProxyNode(sequence)
    if isinstance(proxy, slicer.vtkMRMLTransformableNode) and proxy.GetParentTransformNode() is not None:
        raise InputError(
            f"{proxy.GetName()} is under a transform, but the phases of {sequence.GetName()} are not. "
            "Take it out of that transform, together with anything that was drawn on it."
        )


def browser_for(scans: Sequence[Node], phases: list[str], owner: Node, folder: int) -> Node:
    """Return a browser that plays the scans. What has to be added for that becomes a part of `owner`.

    A sequence keeps its own browser, so that Slicer's toolbar moves the 4D CT and the results together.
    Single scans are copied into a new sequence. Without any volumes, the browser only counts the phases.
    """
    if scans and scans[0].IsA("vtkMRMLSequenceNode"):
        return browser_of(scans[0]) or add_browser(scans[0], derived=False)

    name = f"{owner.GetName()} scan"
    volumes = [scan_of(scan) for scan in scans]
    if volumes and None not in volumes:
        frames = [add_volume(volume_to_image(volume), name, folder) for volume in volumes]
        proxy, *spare_nodes = frames
    else:
        frames = [slicer.vtkMRMLScriptedModuleNode()] * len(phases)
        proxy = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScriptedModuleNode", name)
        spare_nodes = []
    sequence = add_phase_sequence(dict(zip(phases, frames, strict=True)), f"{name} phases", folder)
    remove_nodes(*spare_nodes)
    browser = add_browser(sequence, proxy)
    add_parts(owner, proxy)
    add_parts(proxy, sequence, browser)
    return browser
