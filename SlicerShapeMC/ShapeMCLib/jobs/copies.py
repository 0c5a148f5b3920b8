"""The nodes among a call's arguments, as files that the library reads."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import slicer

from shapemc.errors import InputError, error_context
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.nodes.values import Extract, ending_for, write_node


class Copies:
    """`call` has a path in each node's place, and `nodes` are those nodes. The files exist from `write` to `remove`."""

    def __init__(self, call: Callable[..., Any], workspace: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="job-", dir=workspace))
        self._files: dict[Node | Extract, Path] = {}
        self.call = self._with_paths(call)
        self.nodes = [given.node if isinstance(given, Extract) else given for given in self._files]

    def write(self) -> Iterator[int]:
        """Write one file at a time, and give the count so far."""
        for count, (node, (given, path)) in enumerate(zip(self.nodes, self._files.items(), strict=True), 1):
            with error_context(node.GetName()):
                write_node(given, path)
            yield count

    @contextmanager
    def naming_nodes(self) -> Iterator[None]:
        """Make an InputError name the nodes, and not their files."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for node, path in zip(self.nodes, self._files.values(), strict=True):
                message = message.replace(str(path), node.GetName())
            raise InputError(message) from None

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _with_paths(self, value: Any) -> Any:
        if isinstance(value, slicer.vtkMRMLNode | Extract):
            return self._files.setdefault(value, self._folder / f"{len(self._files)}{ending_for(value)}")
        if isinstance(value, partial):
            return partial(value.func, *self._with_paths(value.args), **self._with_paths(value.keywords))
        if isinstance(value, dict):
            return {key: self._with_paths(inner) for key, inner in value.items()}
        return type(value)(map(self._with_paths, value)) if type(value) in (list, tuple) else value
