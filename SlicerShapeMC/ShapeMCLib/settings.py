"""The panel's settings, in the module's parameter node."""

import json
from typing import Any

import slicer

from ShapeMCLib.nodes.scene import Node

_TAG = "ShapeMC"


def parameter_node() -> Node:
    node = slicer.mrmlScene.GetSingletonNode(_TAG, "vtkMRMLScriptedModuleNode")
    if node is None:
        node = slicer.vtkMRMLScriptedModuleNode()
        node.SetSingletonTag(_TAG)
        node.SetName(_TAG)
        node.SetModuleName(_TAG)
        node = slicer.mrmlScene.AddNode(node)
    return node


class Stored:
    """An attribute that is a JSON value in the parameters of its owner's `node`."""

    def __init__(self, default: Any = None) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        text = owner.node.GetParameter(self.name)
        return json.loads(text) if text else self.default

    def __set__(self, owner: Any, value: Any) -> None:
        owner.node.SetParameter(self.name, json.dumps(value))


class Noted(Stored):
    """The same, in the attributes of any node."""

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        text = owner.node.GetAttribute(f"ShapeMC.{self.name}")
        return json.loads(text) if text else self.default

    def __set__(self, owner: Any, value: Any) -> None:
        owner.node.SetAttribute(f"ShapeMC.{self.name}", json.dumps(value))


class Linked:
    """An attribute that is a node reference of its owner's `node`. It is None once that node is deleted."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.role = f"ShapeMC.{name}"

    def __get__(self, owner: Any, kind: type | None = None) -> Node:
        return owner.node.GetNodeReference(self.role)

    def __set__(self, owner: Any, value: Node | None) -> None:
        owner.node.SetNodeReferenceID(self.role, value and value.GetID())


class Settings:
    """What the panel remembers. It is saved with the scene, and closing the scene restores the defaults."""

    structure = Stored("Right lung")
    method = Stored("local")
    rank = Stored(0)  # the method chooses
    points = Stored(2000)
    part_count = Stored(10)
    sparsity = Stored(0.3)
    seed = Stored(0)
    labels = Stored("")
    mirror = Stored(False)
    transforms = Stored(False)
    modes_shown = Stored(5)
    model = Linked()

    compare_local, compare_pca, compare_prior = Stored(True), Stored(True), Stored(True)
    compare_pimc, compare_fem = Stored(False), Stored(False)
    evaluation = Linked()

    patient, patient_segment = Linked(), Stored("")
    review = Linked()
    edit = Linked()

    inhale, exhale = Linked(), Linked()
    moves = Stored("exhale")
    motion_model = Linked()
    scan, scan_phase = Linked(), Stored("inhale")
    tidal_volume, diaphragm = Stored(0.0), Stored(0.0)  # not known
    tumour, tumour_segment = Linked(), Stored("")
    breathing = Linked()

    @property
    def node(self) -> Node:
        return parameter_node()
