"""A worker's own side: it makes each call that it finds in its folder, one after another.

The two sides talk by files, which pass any launcher. A file is complete once its mark exists: `request` and `asked`,
`reply` and `answered`. Marks are folders, which nobody holds open, so Windows never refuses to remove one.

PythonSlicer is a launcher, and killing it may spare this process. So this one ends itself, as soon as the mark `wanted`
is withdrawn or Slicer is gone.
"""

import inspect
import json
import os
import pickle
import sys
import threading
import time
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from shapemc.errors import InputError
from ShapeMCLib.jobs.workspace import is_abandoned, wipe

_AHEAD = ("ShapeMCLib.jobs.calls", "shapemc.workflows.correct")


def watch(folder: Path) -> None:
    for tick in count():
        if tick % 10 == 0 and is_abandoned(folder.parent):
            wipe(folder.parent)
            os._exit(1)
        if not (folder / "wanted").exists():
            os._exit(1)
        time.sleep(0.05)


def answer(folder: Path) -> None:
    def progress(stage: str, done: int, total: int) -> None:
        with (folder / "progress").open("a", encoding="ascii") as lines:
            print(json.dumps([stage, int(done), int(total)]), file=lines)

    with (folder / "request").open("rb") as file:
        call = pickle.load(file)
    parameters = inspect.signature(call).parameters.values()
    reports = any(one.name == "progress" or one.kind is one.VAR_KEYWORD for one in parameters)
    try:
        reply: Any = call(progress=progress) if reports else call()
    except (InputError, OSError) as error:
        reply = InputError(str(error))
    with (folder / "reply").open("wb") as out:
        pickle.dump(reply, out, protocol=5)
    (folder / "asked").rename(folder / "answered")


def serve(folder: Path) -> None:
    threading.Thread(target=watch, args=[folder], daemon=True).start()
    core = import_module("vtkmodules.vtkCommonCore")
    core.vtkOutputWindow.SetInstance(core.vtkStringOutputWindow())  # on Windows, VTK's warnings would open a window
    for name in _AHEAD:
        import_module(name)
    while True:
        if (folder / "asked").exists():
            answer(folder)
        time.sleep(0.01)


if __name__ == "__main__":
    serve(Path(unquote(sys.argv[1])))
