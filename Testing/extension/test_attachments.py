"""How models, predictions and reports are kept in the scene."""

import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest
import slicer

from ShapeMCLib.model_files import ATTACHMENT_ROLE, DATA_REFERENCE, REPORT_REFERENCE, attach, attached_bytes
from ShapeMCLib.nodes.scene import add_node, find_nodes, folder_of
from ShapeMCLib.nodes.surfaces import node_to_mesh
from ShapeMCLib.nodes.tables import add_table
from ShapeMCLib.shape_model import ShapeModel
from slicer_host.specimens import egg_model, save_as_stl_and_read_again

TESTING_FOLDER = Path(__file__).parents[1]
FIXTURES = TESTING_FOLDER / "io" / "fixtures"

# It has every byte value, and starts with those that a reader of text would skip.
CONTENT = b"\n \r\n\0" + np.random.default_rng(0).bytes(100_000)

# Starts the module as Slicer does, opens a scene, and prints the number of its text nodes.
OPEN_WITHOUT_PANEL_SCRIPT = """
import sys
from types import SimpleNamespace
from unittest.mock import Mock

from slicer_host.application import application

scene = application().scene
import ShapeMC
import slicer

# The wheel has no Segment Editor, with which the module registers its effect.
slicer.qSlicerSegmentEditorScriptedEffect = slicer.qSlicerSegmentEditorEffectFactory = Mock()
ShapeMC.ShapeMC(SimpleNamespace()).setup()
assert scene.ReadFromMRB(sys.argv[1])
print(scene.GetNumberOfNodesByClass("vtkMRMLTextNode"))
"""


def save_as_the_save_dialog_does(scene, path):
    """Write a file for each modified node that is not hidden, in its default format, and then the .mrml file."""
    for node in find_nodes("Storable"):
        if node.GetSaveWithScene() and not node.GetHideFromEditors() and node.GetModifiedSinceRead():
            node.AddDefaultStorageNode()
            storage = node.GetStorageNode()
            storage.SetFileName(str(path.parent / f"{node.GetName()}.{storage.GetDefaultWriteFileExtension()}"))
            assert storage.WriteData(node)
    assert scene.Commit(str(path))


def add_text_attachment(owners, reference, text):
    """Add an attachment as release 0.2.0 did."""
    node = add_node("Text", "old attachment")
    node.SetText(text)
    for owner in owners:
        owner.SetNodeReferenceID(reference, node.GetID())
    return node


def test_attachment_is_no_text_and_is_whole_after_reopening_a_bundle(user, tmp_path):
    attach(add_table({"a": [1]}, "Owner"), REPORT_REFERENCE, CONTENT)
    assert not find_nodes("Text")
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    assert attached_bytes(slicer.util.getNode("Owner"), REPORT_REFERENCE) == CONTENT


def test_attachment_is_whole_after_the_save_dialog_even_if_models_are_saved_as_stl(host, tmp_path):
    default_storage = slicer.vtkMRMLModelStorageNode()
    default_storage.SetDefaultWriteFileExtension("stl")
    host.scene.AddDefaultNode(default_storage)
    try:
        attach(add_table({"a": [1]}, "Owner"), DATA_REFERENCE, CONTENT)
        save_as_the_save_dialog_does(host.scene, tmp_path / "scene.mrml")
    finally:
        default_storage.SetDefaultWriteFileExtension("vtk")
    (path,) = tmp_path.glob("Owner data *.vtk")
    assert path.stat().st_size < len(CONTENT) + 1000

    host.close_scene()
    host.scene.SetURL(str(tmp_path / "scene.mrml"))
    assert host.scene.Import()
    owner = slicer.util.getNode("Owner")
    assert attached_bytes(owner, DATA_REFERENCE) == CONTENT
    assert not owner.GetNodeReference(DATA_REFERENCE).GetModifiedSinceRead()  # so the next save need not write it


def test_attachment_is_offered_in_no_format_that_would_lose_it(user, tmp_path):
    def formats():
        (attachment,) = find_nodes("Model", ATTACHMENT_ROLE)
        file_types = attachment.GetStorageNode().GetSupportedWriteFileTypes()
        return [file_types.GetValue(index) for index in range(file_types.GetNumberOfValues())]

    attach(add_table({"a": [1]}, "Owner"), DATA_REFERENCE, CONTENT)
    assert formats() == ["ShapeMC data (.vtk)"]
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    assert formats() == ["ShapeMC data (.vtk)"]


def test_two_scenes_in_one_folder_keep_their_own_models_of_the_same_name(host, tmp_path):
    contents = {"first.mrml": CONTENT, "second.mrml": CONTENT[::-1]}
    for name, content in contents.items():
        attach(add_table({"a": [1]}, "Owner"), DATA_REFERENCE, content)
        save_as_the_save_dialog_does(host.scene, tmp_path / name)
        host.close_scene()
    host.scene.SetURL(str(tmp_path / "first.mrml"))
    assert host.scene.Import()
    assert attached_bytes(slicer.util.getNode("Owner"), DATA_REFERENCE) == CONTENT


def test_a_model_whose_surface_was_saved_as_stl_opens_whole(host, logic, tmp_path):
    model = egg_model()
    ShapeModel.add(model, "eggs").show([2.0])
    save_as_stl_and_read_again(slicer.util.getNode("eggs"), tmp_path)
    shape_model = logic.shape_model(slicer.util.getNode("eggs"))
    surface = node_to_mesh(shape_model.node)
    assert np.array_equal(surface.faces, model.domain.faces)
    assert surface.points == pytest.approx(model.instance([2.0]), abs=1e-3)


def test_attachment_is_unlisted_and_is_removed_with_its_last_owner_in_any_module(host, user):
    model = ShapeModel.add(egg_model(), "eggs").node
    (attachment,) = find_nodes("Model", ATTACHMENT_ROLE)
    assert attachment.GetAttribute("SubjectHierarchy.ExcludeFromPotentialNodesList")
    assert attachment.GetDisplayNode() is None

    unrelated_node = host.scene.AddNewNodeByClass("vtkMRMLTextNode")
    edit = user.logic.edit(model)
    user.widget.exit()
    host.scene.RemoveNode(model)
    user.wait()
    assert find_nodes("Model", ATTACHMENT_ROLE) == [attachment]
    host.scene.RemoveNode(edit.node)
    user.wait()
    assert not find_nodes("Model", ATTACHMENT_ROLE)
    assert find_nodes("Text") == [unrelated_node]


def test_text_nodes_of_a_released_scene_are_converted_and_saved_again(host, user, tmp_path):
    assert host.scene.ReadFromMRB(str(FIXTURES / "scene_v1.mrb"))
    user.wait()
    assert not find_nodes("Text")
    assert not find_nodes("TextStorage")
    model = slicer.util.getNode("shape_v1")
    content = attached_bytes(model, DATA_REFERENCE)
    assert content.startswith(b"PK")  # A model is a zip file.
    assert folder_of(slicer.util.getNode("shape_v1 data *")) == folder_of(model)

    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    assert attached_bytes(slicer.util.getNode("shape_v1"), DATA_REFERENCE) == content


def test_a_released_scene_is_converted_before_the_module_was_ever_opened():
    command = [sys.executable, "-c", OPEN_WITHOUT_PANEL_SCRIPT, FIXTURES / "scene_v1.mrb"]
    assert subprocess.check_output(command, cwd=TESTING_FOLDER, text=True).split() == ["0"]


def test_a_shared_text_attachment_stays_shared(host, request):
    owners = [add_node("Model", name) for name in ("model", "edit")]
    add_text_attachment(owners, DATA_REFERENCE, b64encode(CONTENT).decode())
    request.getfixturevalue("logic")
    assert len(find_nodes("Model", ATTACHMENT_ROLE)) == 1
    assert [attached_bytes(owner, DATA_REFERENCE) for owner in owners] == [CONTENT, CONTENT]


@pytest.mark.parametrize("text", ["", "abcde"])
def test_a_damaged_text_attachment_is_left_as_it_is(host, request, text):
    owner = add_node("Model", "model")
    node = add_text_attachment([owner], DATA_REFERENCE, text)
    request.getfixturevalue("logic")
    assert owner.GetNodeReference(DATA_REFERENCE) is node
    assert attached_bytes(owner, DATA_REFERENCE) == b""
