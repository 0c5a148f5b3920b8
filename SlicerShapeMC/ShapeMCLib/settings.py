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


class JsonParameter:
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


class JsonAttribute(JsonParameter):
    """The same, in the attributes of any node."""

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        text = owner.node.GetAttribute(f"ShapeMC.{self.name}")
        return json.loads(text) if text else self.default

    def __set__(self, owner: Any, value: Any) -> None:
        owner.node.SetAttribute(f"ShapeMC.{self.name}", json.dumps(value))


class NodeReference:
    """An attribute that is a node reference of its owner's `node`. It is None once that node is deleted."""

    def __init__(self, key: str = "") -> None:
        self.key = key

    def __set_name__(self, owner: type, name: str) -> None:
        self.role = f"ShapeMC.{self.key or name}"

    def __get__(self, owner: Any, kind: type | None = None) -> Node:
        return owner.node.GetNodeReference(self.role)

    def __set__(self, owner: Any, value: Node | None) -> None:
        owner.node.SetNodeReferenceID(self.role, value and value.GetID())


class Settings:
    """What the panel remembers. It is saved with the scene, and closing the scene restores the defaults."""

    structure = JsonParameter("Right lung")
    method = JsonParameter("local")
    rank = JsonParameter(0)  # the method chooses
    points = JsonParameter(2000)
    part_count = JsonParameter(10)
    sparsity = JsonParameter(0.3)
    seed = JsonParameter(0)
    labels = JsonParameter("")
    mirror = JsonParameter(False)
    transforms = JsonParameter(False)
    modes_shown = JsonParameter(5)
    model = NodeReference()

    compare_local, compare_pca, compare_prior = JsonParameter(True), JsonParameter(True), JsonParameter(True)
    compare_pimc, compare_fem = JsonParameter(False), JsonParameter(False)
    evaluation = NodeReference()

    patient, patient_segment = NodeReference(), JsonParameter("")
    review = NodeReference()
    edit = NodeReference()

    inhale, exhale = NodeReference(), NodeReference()
    moves = JsonParameter("exhale")
    motion_model = NodeReference()
    scan, scan_phase = NodeReference(), JsonParameter("inhale")
    tidal_volume, diaphragm = JsonParameter(0.0), JsonParameter(0.0)  # not known
    tumour, tumour_segment = NodeReference(), JsonParameter("")
    breathing = NodeReference()

    @property
    def node(self) -> Node:
        return parameter_node()
