"""The scans of one patient's phases in the scene: opening a 4D CT, naming its phases, and playing them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import slicer

from shapemc import InputError
from shapemc.interop import FilePath, file_ending, find_phases
from ShapeMCLib.dicom import dicom_files_of, record_dicom_files
from ShapeMCLib.jobs.motion_calls import PhaseImages, read_4d_ct
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import proxy_of
from ShapeMCLib.nodes.images import add_volume, scan_of, volume_to_image
from ShapeMCLib.nodes.parts import add_parts
from ShapeMCLib.nodes.scene import Node, find_nodes, remove_nodes
from ShapeMCLib.nodes.sequences import add_browser, add_phase_sequence, browser_of, index_values, sequence_shown_by
from ShapeMCLib.same_patient import require_one_subject

SCAN_NODE_CLASSES = ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode")
PAIR_NAMES = ["inhale", "exhale"]  # as the library names the phases of two scans

# The texts of a combo box, and the `structure` of the library for each.
LUNG_CHOICES = {"Both lungs": "lungs", "Right lung": "right-lung", "Left lung": "left-lung"}


def open_4d_ct_task(path: FilePath) -> Task[tuple[Node, tuple[str, ...]]]:
    """Return the task that loads a 4D CT. Its result is the sequence, and sentences on what was left out."""
    absolute_path = Path(path).expanduser().absolute()  # The worker has another working directory than Slicer.
    name = absolute_path.name.removesuffix(file_ending(path))

    def finish(phases: PhaseImages) -> tuple[Node, tuple[str, ...]]:
        return add_4d_ct(phases, name), phases.notes

    return Task("Opening the 4D CT", partial(read_4d_ct, absolute_path), finish)


def join_phases(volumes: Sequence[Node]) -> Node:
    """Add a 4D CT with a copy of each of these volumes of one patient, in this order. Return its sequence."""
    if len(volumes) < 2:
        raise InputError("A 4D CT has at least two phases. Choose all of them.")
    require_one_subject(volumes)
    volumes_by_phase = dict(zip(_usable_names([volume.GetName() for volume in volumes]), volumes, strict=True))
    images = {phase: volume_to_image(volume) for phase, volume in volumes_by_phase.items()}
    dicom_files = {phase: dicom_files_of(volume) for phase, volume in volumes_by_phase.items()}
    return add_4d_ct(PhaseImages(images, dicom_files, ()), "4D CT")


def add_4d_ct(phases: PhaseImages, name: str) -> Node:
    """Add a sequence of the phases, with a browser and a volume that show the first one. Return the sequence."""
    sequence = add_phase_sequence({}, f"{name} phases", derived=False)
    for phase, image in phases.images.items():
        frame = add_volume(image, phase, derived=False)
        record_dicom_files(frame, phases.dicom_files.get(phase, []))
        sequence.SetDataNodeAtValue(frame, phase)
        remove_nodes(frame)
    first_image = next(iter(phases.images.values()))
    add_browser(sequence, add_volume(first_image, name, derived=False), derived=False)
    return sequence


def shown_scan(scans: Node) -> Node | None:
    """Return the volume that shows a sequence, or else the volume that belongs to a scan."""
    return scan_of(proxy_of(browser_of(scans)) if scans.IsA("vtkMRMLSequenceNode") else scans)


def pause_at_shown_phase(scan: Node | None) -> str:
    """If a node shows the phases of a sequence, stop playing them, and return the name of the phase. Else return ""."""
    for browser in find_nodes("SequenceBrowser"):
        if scan is not None and browser.GetSequenceNode(scan) is not None and browser.GetNumberOfItems():
            browser.SetPlaybackActive(False)
            return phase_names([browser.GetMasterSequenceNode()])[max(browser.GetSelectedItemNumber(), 0)]
    return ""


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
        return _usable_names([f"phase_{value}" if value[:1].isdecimal() else value for value in index_values(scans[0])])
    if len(scans) <= len(PAIR_NAMES):
        return PAIR_NAMES
    return _usable_names([scan.GetName() for scan in scans])


def _usable_names(names: list[str]) -> list[str]:
    """Return the names as the library will report them. If any is repeated, the phases are numbered instead."""
    if len(set(names)) < max(len(names), 2):
        return [f"frame_{number}" for number in range(1, len(names) + 1)]
    return find_phases(dict.fromkeys(names)).names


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
