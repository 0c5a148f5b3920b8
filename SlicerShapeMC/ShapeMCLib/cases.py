"""The scene's cases. Each is a small hidden node, so that they are saved, merged and closed with the scene."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import SimpleITK as sitk
import slicer

from shapemc.cases.sources import cases_in, find_cases
from shapemc.errors import InputError
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.files import FilePath, existing_path, file_ending
from shapemc.io.images import is_image, read_image
from shapemc.io.meshes import is_mesh
from shapemc.io.points import POINT_FORMATS
from ShapeMCLib.jobs.calls import sample_scans, segments_to_mend
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.files import file_ending_for
from ShapeMCLib.nodes.images import add_segmentation, add_volume, reference_volume
from ShapeMCLib.nodes.scene import DERIVED, Node, add_folder, add_node, find_nodes, folder_of, remove_nodes, require
from ShapeMCLib.settings import JsonParameter, NodeReference

_ROLE = "ShapeMC.Case"


@dataclass(unsafe_hash=True)
class SceneCase:
    node: Node

    name = JsonParameter("")
    path = JsonParameter()  # for a case that stays in its file
    included = JsonParameter(True)
    quality = JsonParameter({})  # the row of the last build that used it
    place = JsonParameter(-1)  # in that build's order, worst first
    source = NodeReference()
    preview = NodeReference()  # its file, loaded to be looked at
    edited_segmentation = NodeReference("mended")  # the segmentation that builds use in place of the source
    fit = NodeReference()
    model = NodeReference()  # the last one that learned from it

    @property
    def data(self) -> Node | Path | None:
        """What a build reads; None if that was deleted."""
        return self.edited_segmentation or self.source or (self.path and Path(self.path))

    @property
    def segmentation(self) -> Node | None:
        return self.data if isinstance(self.data, slicer.vtkMRMLSegmentationNode) else None

    @property
    def scan(self) -> Node | None:
        """The volume to show behind the case."""
        if isinstance(self.source, slicer.vtkMRMLVolumeNode):
            return self.source
        return self.preview or (self.segmentation and reference_volume(self.segmentation))

    @property
    def holdings(self) -> list[Node | Path]:
        """All that stands for this patient."""
        return [
            held for held in (self.source, self.edited_segmentation, self.scan, self.path and Path(self.path)) if held
        ]


def scene_cases() -> list[SceneCase]:
    """Those that no build has seen come first, then the others, worst first, and last those that were left out."""
    found = [case for case in map(SceneCase, find_nodes("ScriptedModule", _ROLE)) if case.data is not None]
    return sorted(found, key=lambda case: case.place)


def add_cases(given: Iterable[Node | FilePath]) -> tuple[list[SceneCase], list[str]]:
    """The cases for these nodes, files and folders, and notes for the user. None is added twice."""
    given = as_list(given)
    files, notes = find_cases([one for one in given if isinstance(one, str | PathLike)])
    for source in files:
        _check_kind(existing_path(source.data))
    nodes = [require(one, "", "a node") for one in given if not isinstance(one, str | PathLike)]
    for node in nodes:
        file_ending_for(node)
    known = {held: case for case in scene_cases() for held in case.holdings}
    names, added = {case.name for case in known.values()}, []
    for name, data in [*((node.GetName(), node) for node in nodes), *((s.name, s.data.absolute()) for s in files)]:
        case, scan = (
            known.get(data),
            reference_volume(data) if isinstance(data, slicer.vtkMRMLSegmentationNode) else None,
        )
        if not case and scan in known and known[scan].segmentation is None:
            case = known[scan]
            case.edited_segmentation = data  # one patient, not two
            notes.append(f"{case.name} now uses {name}.")
        if not case:
            case = SceneCase(add_node("ScriptedModule", "ShapeMC case", role=_ROLE))
            case.name = unique_name(name, names)
            case.path, case.source = (str(data), None) if isinstance(data, Path) else (None, data)
            names.add(case.name)
        known |= dict.fromkeys(case.holdings, case)
        added.append(case)
    return list(dict.fromkeys(added)), notes


def _check_kind(path: Path) -> None:
    if path.is_dir() and not cases_in(path):
        raise InputError(f"{path} holds no DICOM series, images, meshes or points. Choose another folder.")
    if not (is_image(path) or is_mesh(path) or file_ending(path) in POINT_FORMATS):
        remedy = "Open it under Explore" if file_ending(path) == ".shapemc" else "Load it in Slicer, and add its node"
        raise InputError(f"{path} is no image, mesh or point file that ShapeMC reads. {remedy}.")


def as_list(given: Any) -> list[Any]:
    """One node or path stands for a list of one."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def usable_nodes() -> list[Node]:
    """The scene's volumes, segmentations and models, less results and scans that a segmentation stands for."""
    found = [node for kind in ("ScalarVolume", "Segmentation", "Model") for node in find_nodes(kind)]
    found = [node for node in found if not node.GetHideFromEditors() and not node.GetAttribute(DERIVED)]
    segmented = [reference_volume(node) for node in found if node.IsA("vtkMRMLSegmentationNode")]
    return [node for node in found if node not in segmented]


def remove_case(case: SceneCase) -> None:
    """Forget the case. Its data stays in the scene."""
    remove_nodes(None if case.edited_segmentation else case.preview, case.node)


def remove_deleted_cases() -> None:
    """Remove the cases whose data was deleted, or their names would stay hidden in the saved scene."""
    remove_nodes(*(node for node in find_nodes("ScriptedModule", _ROLE) if SceneCase(node).data is None))


def show_only_case(chosen: SceneCase | None) -> None:
    """Hide the fits, segmentations and surfaces of all other cases."""
    for case in scene_cases():
        drawn = None if isinstance(case.source, slicer.vtkMRMLVolumeNode) else case.source
        for node in (case.fit, case.edited_segmentation, drawn):
            set_visible(node, case == chosen)


def included_cases() -> list[SceneCase]:
    return [case for case in scene_cases() if case.included]


def cases_by_name(chosen: Iterable[SceneCase]) -> dict[str, SceneCase]:
    """The cases for a model, under distinct names: two merged scenes may have used the same one."""
    found: dict[str, SceneCase] = {}
    for case in sorted(chosen, key=lambda case: case.name):
        found[unique_name(case.name, found)] = case
    if len(found) < 2:
        raise InputError("A model needs at least two cases. Add more, or tick them in the table.")
    return found


def unique_name(name: str, taken: Iterable[str]) -> str:
    """The name as the library would write it, numbered if it is taken."""
    used = {other.casefold() for other in taken}
    tries = (find_cases({name if number == 1 else f"{name}_{number}": None})[0][0].name for number in count(1))
    return next(tried for tried in tries if tried.casefold() not in used)


def can_preview(case: SceneCase) -> bool:
    """Whether the case is an image file that has yet to be loaded."""
    return case.scan is None and case.path is not None and Path(case.path).exists() and is_image(case.path)


def preview_task(case: SceneCase) -> Task[Node]:
    """Load the case's file. Only one such volume is kept, apart from those that are in use."""

    def finish(image: sitk.Image) -> Node:
        remove_nodes(*(other.preview for other in scene_cases() if other.preview and not _is_in_use(other)))
        if image.GetNumberOfComponentsPerPixel() > 1:  # layers of segments
            image = image_from_array(grid_of(image), sitk.GetArrayViewFromImage(image).max(axis=-1))
        case.preview = add_volume(image, case.name)
        return case.preview

    return Task(f"Loading {case.name}", partial(read_image, Path(case.path)), finish, [case.node])


def _is_in_use(case: SceneCase) -> bool:
    """Whether its loaded file is chosen in the panel, or lies behind a segmentation or a correction."""
    users = (node for kind in ("ScriptedModule", "Segmentation", "Model") for node in find_nodes(kind))
    return any(node is not case.node and node.HasNodeReferenceID(None, case.preview.GetID()) for node in users)


def segmentation_task(case: SceneCase) -> Task[Node]:
    """Make the segmentation that a build would find, as a node that later builds use instead."""
    data: Node = case.data
    if not (is_image(data) if isinstance(data, Path) else isinstance(data, slicer.vtkMRMLVolumeNode)):
        raise InputError(f"{case.name} is a surface or a set of points, so it has no segmentation to mend.")

    def finish(labels: sitk.Image) -> Node:
        folder = folder_of(case.scan) if case.scan else 0
        case.edited_segmentation = add_segmentation(labels, f"{case.name} segmentation", folder, case.scan)
        return case.edited_segmentation

    return Task(f"Segmenting {case.name}", partial(segments_to_mend, data), finish, [case.node])


def sample_cases_task(count: int) -> Task[list[SceneCase]]:
    """Make synthetic chest CTs and add them as cases. They go on from any that the scene has, so none repeats."""

    def finish(scans: dict[str, sitk.Image]) -> list[SceneCase]:
        folder = add_folder("Synthetic chests", expanded=False)
        return add_cases(add_volume(scan, name, folder, derived=False) for name, scan in scans.items())[0]

    taken = {case.name for case in scene_cases()}
    names = {f"Synthetic chest {seed}": seed for seed in range(1, len(taken) + count + 1)}
    seeds = dict([(name, seed) for name, seed in names.items() if name not in taken][:count])
    return Task("Making synthetic CTs", partial(sample_scans, seeds), finish)
