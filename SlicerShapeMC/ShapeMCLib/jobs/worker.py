"""The child process: `PythonSlicer worker.py FOLDER` makes the call in FOLDER/request and writes FOLDER/reply.

PythonSlicer is a launcher, and killing it may spare this process. So this one ends itself, as soon as its request is
withdrawn or Slicer is gone.
"""

import inspect
import json
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from typing import Any


class _Request(pickle.Unpickler):
    """Where the call had a node, it gets the path of the file that the node was written to."""

    def persistent_load(self, path: str) -> Path:
        return Path(path)


def watch(folder: Path) -> None:
    from ShapeMCLib.jobs.workspace import is_abandoned, wipe

    while (folder / "wanted").exists():
        if is_abandoned(folder.parent):
            wipe(folder.parent)
            break
        time.sleep(0.05)
    os._exit(1)


def serve(folder: Path) -> None:
    from shapemc.errors import InputError

    def progress(stage: str, done: int, total: int) -> None:
        with (folder / "progress").open("a", encoding="ascii") as lines:
            print(json.dumps([stage, int(done), int(total)]), file=lines)

    with (folder / "request").open("rb") as file:
        call = _Request(file).load()
    parameters = inspect.signature(call).parameters.values()
    reports = any(one.name == "progress" or one.kind is one.VAR_KEYWORD for one in parameters)
    try:
        reply: Any = call(progress=progress) if reports else call()
    except (InputError, OSError) as error:
        reply = InputError(str(error))
    with (folder / "reply").open("wb") as answer:
        pickle.dump(reply, answer, protocol=5)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])  # the launcher knows nothing of Slicer's module paths
    threading.Thread(target=watch, args=[Path(sys.argv[1])], daemon=True).start()
    serve(Path(sys.argv[1]))
