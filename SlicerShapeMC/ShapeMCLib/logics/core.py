"""What all of the logic shares: settings, jobs, the objects behind nodes, and files."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import slicer

import shapemc
from shapemc.errors import InputError
from shapemc.io.files import FilePath, ending, existing, replacing
from ShapeMCLib.jobs.runner import Runner
from ShapeMCLib.motion.building import add_motion_model, is_motion
from ShapeMCLib.nodes.model_data import attached_model, attached_report, has_model
from ShapeMCLib.nodes.scene import Node, is_present, require
from ShapeMCLib.nodes.watching import watch
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ShapeModel

Behind = TypeVar("Behind")
_ALIVE: WeakValueDictionary[tuple[Node, Any], Any] = WeakValueDictionary()  # the panel's logic and the console's share


class Core:
    def __init__(self) -> None:
        self.settings = Settings()
        self.jobs = Runner()
        self._held: dict[tuple[Node, Any], Any] = {}
        self._watches = [watch(slicer.mrmlScene, [slicer.mrmlScene.StartCloseEvent], self._forget)]

    def close(self) -> None:
        """Stop all work and remove its temporary files, as closing the scene or leaving Slicer does."""
        for stop in self._watches:
            stop()
        self._forget()

    def open_model(self, path: FilePath) -> Node:
        """A shape or motion model from a `.shapemc` file, a build's folder, or a Statismo or Scalismo file."""
        _offer_h5py(existing(path))
        model, name = shapemc.load(path), Path(path).name[: -len(ending(path)) or None]
        return add_motion_model(model, name) if is_motion(model) else self._chosen(ShapeModel.add(model, name))

    def save_model(self, model: Node, path: FilePath) -> None:
        """Write a `.shapemc` file or, if the name ends in `.h5`, a Statismo file."""
        _offer_h5py(path)
        found = attached_model(require(model, "Model", "a model"))
        if ending(path) == ".h5":
            shapemc.export(found, path)
        else:
            found.save(path)

    def save_report(self, node: Node, path: FilePath) -> None:
        """Write the web page of a built model or of an evaluation's table. It holds the cases' names."""
        page = attached_report(require(node, "", "a model or an evaluation"))
        with replacing(path) as draft:
            draft.write_bytes(page)

    def shape_model(self, model: Node) -> ShapeModel:
        """What stands behind a shape model's node. Its `.model` is the library's `Model`, in LPS."""
        if not has_model(require(model, "Model", "a shape model")):
            attached_model(model)  # which says what is wrong
        return self._behind(model, ShapeModel)

    def _behind(self, node: Node, kind: Callable[[Node], Behind]) -> Behind:
        """The one `kind(node)`, kept for as long as the node is in the scene."""
        self._held = {key: held for key, held in self._held.items() if is_present(key[0])}
        found = self._held[node, kind] = _ALIVE[node, kind] = _ALIVE.get((node, kind)) or kind(node)
        return found

    def _chosen(self, shown: ShapeModel) -> Node:
        self._held[shown.node, ShapeModel] = _ALIVE[shown.node, ShapeModel] = shown
        self.settings.model = shown.node
        return shown.node

    def _forget(self) -> None:
        self.jobs.clear()
        self._held.clear()


def _offer_h5py(path: FilePath) -> None:
    """Statismo's files need the one package that Slicer lacks. Slicer asks the user before it installs that."""
    if ending(path) == ".h5" and find_spec("h5py") is None:
        with suppress(RuntimeError, CalledProcessError):  # declined, or pip failed
            import_module("slicer.packaging").pip_ensure("h5py", requester="ShapeMC")
        invalidate_caches()
        if find_spec("h5py") is None:
            raise InputError("Statismo files need the h5py package, which was not installed. Try again, and allow it.")
