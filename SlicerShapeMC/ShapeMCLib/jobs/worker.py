"""A worker process that runs library calls for Slicer. `Worker` is Slicer's side, and `serve` is the worker's side.

The two sides exchange lines of text through the worker's standard input and output:

1. Slicer pickles a call to the file `request`, and sends RUN.
2. The worker runs the call. It sends PROGRESS with each report of its progress.
3. The worker pickles the value to the file `reply`, sends DONE, and waits for the next call.
4. Slicer sends STOP when the job is cancelled or the worker is not needed. The worker then exits at once.

If Slicer crashes, the operating system closes the pipe. The worker then removes the workspace and exits.

These constraints shape the design:

- Python threads stall in Slicer, so Slicer's side never waits on a pipe. A call or a value can be hundreds of
  megabytes, and writing it to a pipe would wait for the reader. That is why they go through files.
- The worker is started by `PythonSlicer`, a launcher that passes its standard streams on to the real interpreter.
  Killing the launcher may leave that interpreter running, so the worker must end itself.
  For the same reason `multiprocessing` and `concurrent.futures`, which manage only a direct child, are not used.
- On Windows, importing NumPy or SciPy hangs while another thread waits on standard input (NumPy issue 24290).
  So the worker does not wait on its pipe either. Pipes that do not block need Python 3.12 there, which Slicer has.
"""

import inspect
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import shapemc
from shapemc import InputError
from ShapeMCLib.jobs.workspace import is_abandoned, remove_workspace

# The messages. Slicer ignores any other line, such as one that the launcher prints.
RUN = "ShapeMC run"
STOP = "ShapeMC stop"
PROGRESS = "ShapeMC progress "  # followed by [stage, done, total] as JSON
DONE = "ShapeMC done"

# The files in a worker's folder.
REQUEST_FILE = "request"
REPLY_FILE = "reply"
LOG_FILE = "log"

POLL_INTERVAL = 0.01  # seconds between the worker's reads of its input; too short for a user to notice
EXIT_TIMEOUT = 1.0  # seconds for which one side waits for the other to finish exiting
READ_SIZE = 65536  # bytes, the usual capacity of a pipe on Linux

PRELOADED_FUNCTIONS = ("fit", "correct")  # the library's functions that tasks call directly, and not through `calls`


class LineReader:
    """Reads lines of text from a pipe, without ever waiting.

    Attributes:
        is_closed: Whether the other side has closed the pipe, or has ended.
    """

    def __init__(self, file_descriptor: int) -> None:
        os.set_blocking(file_descriptor, False)
        self.is_closed = False
        self._file_descriptor = file_descriptor
        self._incomplete_line = b""

    def read_lines(self) -> list[str]:
        """Return the complete lines that have arrived since the last call."""
        received = self._incomplete_line
        with suppress(BlockingIOError):  # The pipe is empty for now.
            while not self.is_closed:
                chunk = os.read(self._file_descriptor, READ_SIZE)
                received += chunk
                self.is_closed = not chunk
        *lines, self._incomplete_line = received.split(b"\n")
        return [line.decode("ascii", errors="replace").strip() for line in lines]


# Slicer's side


class Worker:
    """A process that loads the library once, and then runs one call after another until it is stopped.

    Attributes:
        process: The launcher's process.
        is_busy: Whether a call was submitted whose result has not been taken.
        progress: The stage of that call, the number of its steps that are done, and their total.
    """

    def __init__(self, workspace: Path) -> None:
        self.is_busy = False
        self.progress = ("", 0, 0)
        self._has_replied = False
        self._folder = Path(tempfile.mkdtemp(prefix="worker-", dir=workspace))

        python = shutil.which("PythonSlicer") or sys.executable
        # The launcher may corrupt an argument that is not ASCII, so the folder is percent-encoded.
        command = [python, "-m", "ShapeMCLib.jobs.worker", quote(str(self._folder))]
        # The launcher does not know Slicer's module paths. `python -m` finds the packages in its working directory.
        module_folder = Path(__file__).parents[2]
        with (self._folder / LOG_FILE).open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=module_folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        assert self.process.stdout is not None
        self._output = LineReader(self.process.stdout.fileno())
        # This runs once: at `stop`, when this object is deleted, or when Python exits.
        self._stop_process = weakref.finalize(self, _stop_process, self.process, self._folder)

    @property
    def is_alive(self) -> bool:
        """Whether the worker can take a call."""
        return self._stop_process.alive and self.process.poll() is None and self._folder.exists()

    def submit(self, call: Callable[..., Any], title: str) -> None:
        """Start a call in the worker. `title` is its stage until it reports one."""
        self.is_busy = True
        self.progress = (title, 0, 0)
        self._has_replied = False
        with (self._folder / REQUEST_FILE).open("wb") as file:
            pickle.dump(call, file, protocol=5)
        _send_to_worker(self.process, RUN)

    def poll(self) -> bool:
        """Update `progress`, and return whether the call has ended, with a reply or by the death of the worker."""
        if not self._stop_process.alive:
            return True
        # Look at the process first, so that the last messages of one that has just ended are still read.
        is_alive = self.is_alive
        for line in self._output.read_lines():
            if line.startswith(PROGRESS):
                self.progress = tuple(json.loads(line.removeprefix(PROGRESS)))
            elif line == DONE:
                self._has_replied = True
        return self._has_replied or not is_alive

    def result(self) -> Any:
        """Return the value of the call that has ended. Raise InputError if it failed, or if the worker died."""
        if not self._has_replied:
            raise InputError(f"The work stopped unexpectedly at “{self.progress[0]}”. {self._cause_of_death()}")
        with (self._folder / REPLY_FILE).open("rb") as file:
            reply = pickle.load(file)
        (self._folder / REPLY_FILE).unlink()
        (self._folder / REQUEST_FILE).unlink()
        self.is_busy = False
        if isinstance(reply, InputError):
            raise reply
        return reply

    def stop(self) -> None:
        """End the process, even in the middle of a call, and remove its folder."""
        self._stop_process()

    def _cause_of_death(self) -> str:
        """Copy the worker's log to Slicer's error log, and return a sentence for the user."""
        log = (self._folder / LOG_FILE).read_text(encoding="utf-8", errors="replace").strip()
        logging.error("ShapeMC's worker ended with code %s:\n%s", self.process.returncode, log)
        if "Traceback" in log:
            return log.splitlines()[-1]
        return "It may have run out of memory."


def _send_to_worker(process: subprocess.Popen[bytes], message: str) -> None:
    assert process.stdin is not None
    with suppress(OSError):  # The worker has died, which `poll` reports.
        process.stdin.write(f"{message}\n".encode("ascii"))


def _stop_process(process: subprocess.Popen[bytes], folder: Path) -> None:
    assert process.stdin is not None and process.stdout is not None
    _send_to_worker(process, STOP)
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # It is inside a long native function, and exits when that returns.
        process.wait(EXIT_TIMEOUT)
    process.stdout.close()
    shutil.rmtree(folder, ignore_errors=True)


# The worker's side


def serve(folder: Path) -> None:
    """Run the calls that Slicer submits. This never returns: the thread that reads the input ends the process."""
    send = _open_message_output()
    has_request = threading.Event()
    threading.Thread(target=_read_input, args=[folder.parent, has_request], daemon=True).start()
    _preload_library()
    while True:
        has_request.wait()
        has_request.clear()
        _run_request(folder, send)
        send(DONE)


def _open_message_output() -> Callable[[str], object]:
    """Reserve the standard output for messages, and return a function that sends one.

    Whatever else is printed in this process goes to the log. The messages are written by a thread of their own,
    so that a call continues when Slicer is too busy to read them and the pipe is full.
    """
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="ascii")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    writer_thread = ThreadPoolExecutor(max_workers=1)
    return lambda message: writer_thread.submit(print, message, file=pipe, flush=True)


def _read_input(workspace: Path, has_request: threading.Event) -> None:
    """Pass each request on to the main thread, and end the process when it is stopped or Slicer is gone."""
    reader = LineReader(sys.stdin.fileno())
    while not reader.is_closed:
        lines = reader.read_lines()
        if STOP in lines:
            os._exit(0)
        if RUN in lines:
            has_request.set()
        time.sleep(POLL_INTERVAL)

    # The pipe was closed without STOP, so Slicer has crashed. The workspace holds patients' data.
    if is_abandoned(workspace, timeout=EXIT_TIMEOUT):
        remove_workspace(workspace)
    os._exit(1)


def _preload_library() -> None:
    """Import the library while the worker waits for its first call."""
    vtk_core = import_module("vtkmodules.vtkCommonCore")
    # On Windows, VTK would otherwise open a window for its warnings.
    vtk_core.vtkOutputWindow.SetInstance(vtk_core.vtkStringOutputWindow())
    import_module("ShapeMCLib.jobs.calls")
    import_module("ShapeMCLib.jobs.motion_calls")
    for name in PRELOADED_FUNCTIONS:
        getattr(shapemc, name)  # The first use of a public name imports its module.


def _run_request(folder: Path, send: Callable[[str], object]) -> None:
    """Run the call in the request file, and write its value or its InputError to the reply file.

    Any other exception is a fault of the program. It ends the worker, and its traceback goes to the log.
    """

    def report_progress(stage: str, done: int, total: int) -> None:
        send(PROGRESS + json.dumps([stage, int(done), int(total)]))

    with (folder / REQUEST_FILE).open("rb") as file:
        call = pickle.load(file)
    try:
        reply = call(progress=report_progress) if _takes_progress(call) else call()
    except (InputError, OSError) as error:
        reply = InputError(str(error))
    with (folder / REPLY_FILE).open("wb") as reply_file:
        pickle.dump(reply, reply_file, protocol=5)


def _takes_progress(call: Callable[..., Any]) -> bool:
    parameters = inspect.signature(call).parameters.values()
    return any(parameter.name == "progress" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


if __name__ == "__main__":
    serve(Path(unquote(sys.argv[1])))
