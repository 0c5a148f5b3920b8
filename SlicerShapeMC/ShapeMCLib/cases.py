"""The scene's cases. Each is a small hidden node, so that they are saved, merged and closed with the scene."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import slicer

from shapemc.cases.sources import cases_in, find_cases
from shapemc.errors import InputError
from shapemc.io.files import FilePath, existing_path, file_ending
from shapemc.io.images import is_image
from shapemc.io.meshes import is_mesh
from shapemc.io.points import POINT_FORMATS
from ShapeMCLib.nodes.colours import set_visible
from ShapeMCLib.nodes.scene import DERIVED, Node, add_node, nodes_of, remove, require
from ShapeMCLib.nodes.segmentations import scan_of
from ShapeMCLib.nodes.values import ending_for
from ShapeMCLib.settings import Linked, Stored

_ROLE = "ShapeMC.Case"


@dataclass(unsafe_hash=True)
class Case:
    node: Node

    name = Stored("")
    path = Stored()  # for a case that stays in its file
    included = Stored(True)
    quality = Stored({})  # the row of the last build that used it
    place = Stored(-1)  # in that build's order, worst first
    source = Linked()
    preview = Linked()  # its file, loaded to be looked at
    mended = Linked()  # the segmentation that builds use in place of the source
    fit = Linked()
    model = Linked()  # the last one that learned from it

    @property
    def data(self) -> Node | Path | None:
        """What a build reads; None if that was deleted."""
        return self.mended or self.source or (self.path and Path(self.path))

    @property
    def segmentation(self) -> Node | None:
        return self.data if isinstance(self.data, slicer.vtkMRMLSegmentationNode) else None

    @property
    def scan(self) -> Node | None:
        """The volume to show behind the case."""
        if isinstance(self.source, slicer.vtkMRMLVolumeNode):
            return self.source
        return self.preview or (self.segmentation and scan_of(self.segmentation))

    @property
    def holdings(self) -> list[Node | Path]:
        """All that stands for this patient."""
        return [held for held in (self.source, self.mended, self.scan, self.path and Path(self.path)) if held]


def cases() -> list[Case]:
    """Those that no build has seen come first, then the others, worst first, and last those that were left out."""
    found = [case for case in map(Case, nodes_of("ScriptedModule", _ROLE)) if case.data is not None]
    return sorted(found, key=lambda case: case.place)


def add_cases(given: Iterable[Node | FilePath]) -> tuple[list[Case], list[str]]:
    """The cases for these nodes, files and folders, and notes for the user. None is added twice."""
    given = listed(given)
    files, notes = find_cases([one for one in given if isinstance(one, str | PathLike)])
    for source in files:
        _check_kind(existing_path(source.data))
    nodes = [require(one, "", "a node") for one in given if not isinstance(one, str | PathLike)]
    for node in nodes:
        ending_for(node)
    known = {held: case for case in cases() for held in case.holdings}
    names, added = {case.name for case in known.values()}, []
    for name, data in [*((node.GetName(), node) for node in nodes), *((s.name, s.data.absolute()) for s in files)]:
        case, scan = known.get(data), scan_of(data) if isinstance(data, slicer.vtkMRMLSegmentationNode) else None
        if not case and scan in known and known[scan].segmentation is None:
            case = known[scan]
            case.mended = data  # one patient, not two
            notes.append(f"{case.name} now uses {name}.")
        if not case:
            case = Case(add_node("ScriptedModule", "ShapeMC case", role=_ROLE))
            case.name = free_name(name, names)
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


def listed(given: Any) -> list[Any]:
    """One node or path stands for a list of one."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def usable_nodes() -> list[Node]:
    """The scene's volumes, segmentations and models, less results and scans that a segmentation stands for."""
    found = [node for kind in ("ScalarVolume", "Segmentation", "Model") for node in nodes_of(kind)]
    found = [node for node in found if not node.GetHideFromEditors() and not node.GetAttribute(DERIVED)]
    segmented = [scan_of(node) for node in found if node.IsA("vtkMRMLSegmentationNode")]
    return [node for node in found if node not in segmented]


def remove_case(case: Case) -> None:
    """Forget the case. Its data stays in the scene."""
    remove(None if case.mended else case.preview, case.node)


def forget_deleted() -> None:
    """Remove the cases whose data was deleted, or their names would stay hidden in the saved scene."""
    remove(*(node for node in nodes_of("ScriptedModule", _ROLE) if Case(node).data is None))


def show_only(chosen: Case | None) -> None:
    """Hide the fits, segmentations and surfaces of all other cases."""
    for case in cases():
        drawn = None if isinstance(case.source, slicer.vtkMRMLVolumeNode) else case.source
        for node in (case.fit, case.mended, drawn):
            set_visible(node, case == chosen)


def ticked() -> list[Case]:
    return [case for case in cases() if case.included]


def named(chosen: Iterable[Case]) -> dict[str, Case]:
    """The cases for a model, under distinct names: two merged scenes may have used the same one."""
    found: dict[str, Case] = {}
    for case in sorted(chosen, key=lambda case: case.name):
        found[free_name(case.name, found)] = case
    if len(found) < 2:
        raise InputError("A model needs at least two cases. Add more, or tick them in the table.")
    return found


def free_name(name: str, taken: Iterable[str]) -> str:
    """The name as the library would write it, numbered if it is taken."""
    used = {other.casefold() for other in taken}
    tries = (find_cases({name if number == 1 else f"{name}_{number}": None})[0][0].name for number in count(1))
    return next(tried for tried in tries if tried.casefold() not in used)
