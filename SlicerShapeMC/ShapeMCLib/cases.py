"""The cases from which a shape model is built.

Each case is a small hidden node that refers to the patient's data: a node of the scene, or a file that is not loaded.
Because they are nodes, cases are saved, merged and closed together with the scene.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import SimpleITK as sitk
import slicer

from shapemc import InputError, find_cases, read_image
from shapemc.interop import (
    FilePath,
    can_read_case,
    file_ending,
    grid_of,
    image_from_array,
    is_image,
    read_as_segmentation,
)
from ShapeMCLib.dicom import record_dicom_files
from ShapeMCLib.jobs.calls import read_patient, sample_scans
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.files import file_ending_for
from ShapeMCLib.nodes.images import add_segmentation, add_volume, scan_of
from ShapeMCLib.nodes.scene import (
    DERIVED,
    JsonParameter,
    Node,
    NodeReference,
    add_folder,
    add_node,
    find_nodes,
    folder_of,
    mark_as_result,
    remove_nodes,
    require_kind,
)

CASE_ROLE = "ShapeMC.Case"
MIN_CASES = 2  # for any variation to be learned


@dataclass(unsafe_hash=True)
class SceneCase:
    """One patient, as the hidden `node` records it. It has either a `source` or a `path`.

    Attributes:
        name: Its name in tables and reports.
        source: The volume, segmentation, model or point list that it was added as.
        path: The file or DICOM folder that it was added as.
        included: Whether it is ticked in the table, so that builds use it.
        quality: Its row of the quality table of the last build that used it.
        sort_position: Its position in that table, which lists the worst case first; -1 before any build.
        preview: Its file, loaded as a volume to be looked at.
        edited_segmentation: The segmentation that builds use in place of the source or the file.
        fit: The atlas as the last build fitted it to this case.
        model: The last shape model that learned from it.
    """

    node: Node

    name = JsonParameter("")
    source = NodeReference()
    path = JsonParameter()
    included = JsonParameter(True)
    quality = JsonParameter({})
    sort_position = JsonParameter(-1, key="place")
    preview = NodeReference()
    edited_segmentation = NodeReference(key="mended")
    fit = NodeReference()
    model = NodeReference()

    @property
    def data(self) -> Node | Path | None:
        """What a build reads for this case, or None if that was deleted."""
        return self.edited_segmentation or self.source or self._file

    @property
    def segmentation(self) -> Node | None:
        """The segmentation node that a build reads, if it reads one."""
        data = self.data
        return data if isinstance(data, slicer.vtkMRMLSegmentationNode) else None

    @property
    def scan(self) -> Node | None:
        """The volume to show behind the case."""
        if isinstance(self.source, slicer.vtkMRMLVolumeNode):
            return self.source
        return self.preview or scan_of(self.segmentation)

    @property
    def all_data(self) -> list[Node | Path]:
        """All nodes and files that belong to this patient."""
        candidates = (self.source, self.edited_segmentation, self.scan, self._file)
        return [data for data in candidates if data is not None]

    @property
    def _file(self) -> Path | None:
        return Path(self.path) if self.path else None


# Listing cases


def scene_cases() -> list[SceneCase]:
    """Return the cases: first the new ones, then those of the last build, worst first, then those that it left out."""
    cases = [case for case in _recorded_cases() if case.data is not None]
    return sorted(cases, key=lambda case: case.sort_position)


def included_cases() -> list[SceneCase]:
    """Return the cases that are ticked in the table."""
    return [case for case in scene_cases() if case.included]


def cases_by_name(cases: Iterable[SceneCase]) -> dict[str, SceneCase]:
    """Return the cases for a build under distinct names. Two merged scenes may have used the same name."""
    by_name: dict[str, SceneCase] = {}
    for case in sorted(cases, key=lambda case: case.name):
        by_name[unique_name(case.name, by_name)] = case
    if len(by_name) < MIN_CASES:
        raise InputError("A model needs at least two cases. Add more, or tick them in the table.")
    return by_name


def unique_name(name: str, used_names: Iterable[str]) -> str:
    """Return the name in a form that is safe as a file name, with a number if it is already used in any letter case."""
    used = {used_name.casefold() for used_name in used_names}
    candidate = _library_name(name)
    number = 1
    while candidate.casefold() in used:
        number += 1
        candidate = _library_name(f"{name}_{number}")
    return candidate


def _library_name(name: str) -> str:
    """Return the name that the library's tables will use for a case of this name."""
    sources, _ = find_cases({name: None})
    return sources[0].name


def _recorded_cases() -> list[SceneCase]:
    return [SceneCase(node) for node in find_nodes("ScriptedModule", CASE_ROLE)]


# Adding cases


def add_cases(inputs: Iterable[Node | FilePath]) -> tuple[list[SceneCase], list[str]]:
    """Add nodes, files and folders as cases. Return their cases, and notes for the user.

    No patient is added twice. Data that already belong to a case give that case.
    A segmentation whose scan is a case becomes the segmentation of that case.
    """
    named_data, notes = _checked_inputs(as_list(inputs))

    case_by_data = {}
    for case in scene_cases():
        case_by_data.update(dict.fromkeys(case.all_data, case))
    used_names = {case.name for case in case_by_data.values()}

    cases = []
    for name, data in named_data:
        case_of_scan = case_by_data.get(scan_of(data))
        if data in case_by_data:
            case = case_by_data[data]
        elif case_of_scan is not None and case_of_scan.segmentation is None:
            case = case_of_scan
            case.edited_segmentation = data
            notes.append(f"{case.name} now uses {name}.")
        else:
            case = _add_case(unique_name(name, used_names), data)
            used_names.add(case.name)
        case_by_data.update(dict.fromkeys(case.all_data, case))
        cases.append(case)
    return list(dict.fromkeys(cases)), notes


def as_list(inputs: Any) -> list[Any]:
    """Return the inputs as a list. A single node or path gives a list of one."""
    if isinstance(inputs, Iterable) and not isinstance(inputs, str):
        return list(inputs)
    return [inputs]


def _checked_inputs(inputs: list[Any]) -> tuple[list[tuple[str, Node | Path]], list[str]]:
    """Return the name and the data of each case among the inputs, and notes on files that were passed over.

    All inputs are checked here, before any case is added.
    """
    paths = [item for item in inputs if isinstance(item, str | PathLike)]
    sources, notes = find_cases(paths)
    for source in sources:
        _check_case_path(source.data)

    nodes = [item for item in inputs if not isinstance(item, str | PathLike)]
    for node in nodes:
        require_kind(node, "", "a node")
        file_ending_for(node)  # This refuses the kinds of node that the library cannot take.

    named_nodes = [(node.GetName(), node) for node in nodes]
    named_paths = [(source.name, source.data.absolute()) for source in sources]
    return named_nodes + named_paths, notes


def _check_case_path(path: Path) -> None:
    if can_read_case(path):
        return
    if path.is_dir():
        raise InputError(f"{path} holds no DICOM series, images, meshes or points. Choose another folder.")
    is_model = file_ending(path) == ".shapemc"
    remedy = "Open it under Explore." if is_model else "Load it in Slicer, and add its node."
    raise InputError(f"{path} is no image, mesh or point file that ShapeMC reads. {remedy}")


def _add_case(name: str, data: Node | Path) -> SceneCase:
    case = SceneCase(add_node("ScriptedModule", "ShapeMC case", role=CASE_ROLE))
    case.name = name
    if isinstance(data, Path):
        case.path = str(data)
    else:
        case.source = data
    return case


def usable_nodes() -> list[Node]:
    """Return the volumes, segmentations and models that "Add all" adds.

    It leaves out hidden nodes, the results of ShapeMC, and each scan that has a segmentation.
    """
    nodes = [*find_nodes("ScalarVolume"), *find_nodes("Segmentation"), *find_nodes("Model")]
    nodes = [node for node in nodes if not node.GetHideFromEditors() and not node.GetAttribute(DERIVED)]
    segmented_scans = [scan_of(node) for node in nodes if node.IsA("vtkMRMLSegmentationNode")]
    return [node for node in nodes if node not in segmented_scans]


def sample_cases_task(count: int) -> Task[list[SceneCase]]:
    """Return the task that adds `count` synthetic chest CTs as cases. They differ from any that the scene has."""
    used_names = {case.name for case in scene_cases()}
    seeds: dict[str, int] = {}
    seed = 0
    while len(seeds) < count:
        seed += 1
        name = f"Synthetic chest {seed}"
        if name not in used_names:
            seeds[name] = seed

    def finish(scans: dict[str, sitk.Image]) -> list[SceneCase]:
        folder = add_folder("Synthetic chests", expanded=False)
        volumes = [add_volume(scan, name, folder, derived=False) for name, scan in scans.items()]
        cases, _ = add_cases(volumes)
        return cases

    return Task("Making synthetic CTs", partial(sample_scans, seeds), finish)


# Removing cases


def remove_case(case: SceneCase) -> None:
    """Take the case off the list. Its data stay in the scene, but its preview is removed unless it was segmented."""
    if case.edited_segmentation is None:
        remove_nodes(case.preview)
    remove_nodes(case.node)


def remove_deleted_cases() -> None:
    """Remove the cases whose data were deleted. Otherwise patients' names would stay hidden in the saved scene."""
    for case in _recorded_cases():
        if case.data is None:
            remove_nodes(case.node)


# Looking at a case, and preparing its segmentation for editing


def can_preview(case: SceneCase) -> bool:
    """Return whether the case is an image file that has not been loaded yet."""
    if case.scan is not None or case.path is None:
        return False
    return Path(case.path).exists() and is_image(case.path)


def preview_task(case: SceneCase) -> Task[Node]:
    """Return the task that loads the case's file as a volume. To save memory, unused previews are removed."""

    def finish(image: sitk.Image) -> Node:
        for other_case in scene_cases():
            if other_case.preview is not None and not _is_preview_in_use(other_case):
                remove_nodes(other_case.preview)
        if image.GetNumberOfComponentsPerPixel() > 1:  # A segmentation with several layers is shown as one.
            merged_layers = sitk.GetArrayViewFromImage(image).max(axis=-1)
            image = image_from_array(grid_of(image), merged_layers)
        case.preview = mark_as_result(add_volume(image, case.name))
        return case.preview

    return Task(f"Loading {case.name}", partial(read_image, Path(case.path)), finish, needs=[case.node])


def _is_preview_in_use(case: SceneCase) -> bool:
    """Return whether another node refers to the preview: the panel's settings, a segmentation or a correction."""
    preview_id = case.preview.GetID()
    nodes = [*find_nodes("ScriptedModule"), *find_nodes("Segmentation"), *find_nodes("Model")]
    return any(node not in (case.node, case.fit) and node.HasNodeReferenceID(None, preview_id) for node in nodes)


def as_node(case: Node | FilePath, segment: str = "") -> Node:
    """Return a node as it is. Load a path, such as that of DICOM contours, as a segmentation node with its CT."""
    if not isinstance(case, str | PathLike) or not Path(case).expanduser().exists():
        return case  # The caller refuses any other string, which may be the name of a node.
    path = Path(case).expanduser()
    return _add_patient(path, read_patient(path, segment))


def opening_task(path: FilePath) -> Task[Node]:
    """Return the task that loads a path as `as_node` does."""
    return Task("Loading", partial(read_patient, Path(path)), partial(_add_patient, Path(path)))


def _add_patient(path: Path, loaded: tuple[sitk.Image, sitk.Image | None, list[Path]]) -> Node:
    labels, ct, dicom_files = loaded
    name = _library_name(path.name.removesuffix(file_ending(path)))
    scan = None
    if ct is not None:
        scan = add_volume(ct, f"{name} CT", derived=False)
        record_dicom_files(scan, dicom_files)
    return add_segmentation(labels, name, scan=scan)


def segmentation_task(case: SceneCase) -> Task[Node]:
    """Return the task that adds the segmentation of an image case as a node, which later builds use instead."""
    data: Node = case.data
    has_voxels = is_image(data) if isinstance(data, Path) else isinstance(data, slicer.vtkMRMLVolumeNode)
    if not has_voxels:
        raise InputError(f"{case.name} is a surface or a set of points, so it has no segmentation to mend.")

    def finish(labels: sitk.Image) -> Node:
        folder = 0 if case.scan is None else folder_of(case.scan)
        case.edited_segmentation = add_segmentation(labels, f"{case.name} segmentation", folder, case.scan)
        return case.edited_segmentation

    return Task(f"Segmenting {case.name}", partial(read_as_segmentation, data), finish, needs=[case.node])
