"""Removing the parts of a result when the user deletes the node that stands for it.

A prediction, for example, is a surface, a transform, a copy of the scan and a sequence that plays them. Without the
surface the panel cannot reach the others, and they would stay in the views. A deleted node cannot be asked for its
parts, so a small hidden node records them.
"""

import slicer

from ShapeMCLib.nodes.scene import Node, add_node, find_nodes, folder_of, remove_nodes

PARTS_ROLE = "ShapeMC.Parts"
OWNER_REFERENCE = "ShapeMC.Owner"
PART_REFERENCE = "ShapeMC.Part"


def add_parts(owner: Node, *parts: Node | None) -> None:
    """Record that the parts are of no use without the owner. None is ignored. A part may own further parts."""
    record = _record_of(owner)
    if record is None:
        record = add_node("ScriptedModule", "ShapeMC parts", role=PARTS_ROLE)
        record.SetNodeReferenceID(OWNER_REFERENCE, owner.GetID())
    for part in parts:
        if part is not None and not record.HasNodeReferenceID(PART_REFERENCE, part.GetID()):
            record.AddNodeReferenceID(PART_REFERENCE, part.GetID())


def remove_orphan_parts() -> None:
    """Remove the parts whose owners were deleted, and the folders that are empty without them."""
    while (record := _record_of(None)) is not None:
        count = record.GetNumberOfNodeReferences(PART_REFERENCE)
        parts = [record.GetNthNodeReference(PART_REFERENCE, index) for index in range(count)]
        parts = [part for part in parts if part is not None]
        folders = {folder_of(part) for part in parts}

        # Slicer replaces a deleted proxy node for as long as its sequence is played, so the sequences go first.
        for part in parts:
            if part.IsA("vtkMRMLSequenceNode"):
                _remove_from_browsers(part)
        remove_nodes(record, *parts)
        for folder in folders:
            _remove_if_empty(folder)


def _record_of(owner: Node | None) -> Node | None:
    """Return the record of an owner. For None, return any record whose owner was deleted."""
    records = find_nodes("ScriptedModule", PARTS_ROLE)
    return next((record for record in records if record.GetNodeReference(OWNER_REFERENCE) is owner), None)


def _remove_from_browsers(sequence: Node) -> None:
    """Stop playing a sequence. Its proxy is removed too, because it may be one that Slicer has just added."""
    including_master = True
    for browser in find_nodes("SequenceBrowser"):
        if browser.IsSynchronizedSequenceNode(sequence, including_master):
            proxy = browser.GetProxyNode(sequence)
            browser.RemoveSynchronizedSequenceNode(sequence.GetID())
            remove_nodes(proxy)


def _remove_if_empty(folder: int) -> None:
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    if folder and hierarchy.IsItemLevel(folder, "Folder") and not hierarchy.GetNumberOfItemChildren(folder):
        hierarchy.RemoveItem(folder)
