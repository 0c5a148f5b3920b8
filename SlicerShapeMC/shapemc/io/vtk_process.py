"""VTK's readers of PLY and legacy `.vtk` files, run in a child process.

Both readers crash on files that are damaged or cut short, and a crash inside Slicer would lose the user's scene.
A child process therefore reads the file and saves its surface as VTP, which the parent process then reads.

Starting the child takes about 0.2 s, most of it to import VTK, so one child converts all the files of a program.
It ends when its standard input closes, which happens at the latest when the parent ends.

The parent writes one JSON line, `[source, target]`, for each file, and the child answers with one word on a line.
The child runs this file by its path, because Slicer's `PythonSlicer` does not know where extensions are.
So this file must not import anything from ShapeMC.
"""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

# The answers of the child process.
READY = "ready"
CONVERTED = "converted"
FAILED = "failed"

# The child is kept only after these answers. A damaged file may have corrupted its memory, and an interruption leaves
# an answer unread.
ANSWERS_THAT_KEEP_CHILD: tuple[str, ...] = (CONVERTED,)

# The running child, by the process ID of its parent. A forked copy of the parent must not share the child's pipes.
_children: dict[int, "subprocess.Popen[str]"] = {}
_lock = Lock()


def convert_to_vtp(source: Path, target: Path) -> bool:
    """Save the surface in a PLY or legacy VTK file as VTP. Return False if VTK reported an error or crashed."""
    request = json.dumps([str(source.absolute()), str(target.absolute())])
    with _lock:
        answer = None
        try:
            child = _running_child()
            print(request, file=child.stdin, flush=True)
            answer = _read_answer(child)
        finally:
            if answer not in ANSWERS_THAT_KEEP_CHILD:
                _stop_child()
    return answer == CONVERTED


def _running_child() -> "subprocess.Popen[str]":
    """Return this process's child, and start one first if none is running."""
    child = _children.get(os.getpid())
    if child is not None and child.poll() is None:
        return child
    _stop_child()
    child = subprocess.Popen(
        [sys.executable, __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=Path(__file__).parent,  # Windows could not delete the user's working folder while the child is in it.
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # VTK imports NumPy, whose idle threads would cost CPU time.
        encoding="utf-8",
        errors="replace",
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # Windows would show a console.
    )
    _children[os.getpid()] = child
    if _read_answer(child) != READY:
        raise OSError(f"Cannot read PLY or .vtk files, because {sys.executable} did not start or cannot import VTK.")
    return child


def _read_answer(child: "subprocess.Popen[str]") -> str | None:
    """Return the child's next answer, or None if it has ended. Other lines, which VTK may print, are skipped."""
    for line in child.stdout or ():
        if line.strip() in (READY, CONVERTED, FAILED):
            return line.strip()
    return None


@atexit.register
def _stop_child() -> None:
    """End this process's child, if it has one."""
    child = _children.pop(os.getpid(), None)
    if child is None:
        return
    # Leaving the block closes the pipes and waits. Closing a pipe to a child that has crashed raises OSError.
    with suppress(OSError), child:
        child.kill()


# The functions below run in the child process.


def _serve_requests() -> None:
    """Convert each file that standard input names."""
    from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringOutputWindow
    from vtkmodules.vtkIOXML import vtkXMLPolyDataWriter

    print(READY, flush=True)
    for request in sys.stdin:
        source, target = json.loads(request)

        # The legacy reader reports missing data only by a warning in VTK's output window: "Error reading ...".
        messages = vtkStringOutputWindow()
        vtkOutputWindow.SetInstance(messages)
        data = _read_ply(source) if source.endswith(".ply") else _read_legacy(source)
        if data is None or "error" in messages.GetOutput().lower() or not has_valid_cells(data):
            print(f"\n{FAILED}", flush=True)
            continue

        writer = vtkXMLPolyDataWriter()
        writer.SetFileName(target)
        writer.SetInputData(_bare_surface(data))
        writer.SetCompressorTypeToNone()
        writer.EncodeAppendedDataOff()
        print(f"\n{CONVERTED if writer.Write() else FAILED}", flush=True)


def _read_ply(path: str) -> Any:
    from vtkmodules.vtkIOPLY import vtkPLYReader

    reader = vtkPLYReader()
    reader.SetFileName(path)
    reader.SetDuplicatePointsForFaceTexture(False)  # Corresponding points must keep their number and their order.
    reader.Update()
    return reader.GetOutput()


def _read_legacy(path: str) -> Any:
    from vtkmodules.vtkIOLegacy import vtkDataSetReader

    reader = vtkDataSetReader()
    reader.SetFileName(path)
    reader.Update()
    return reader.GetOutput()


def has_valid_cells(data: Any) -> bool:
    """Return whether all cells of polydata or of an unstructured grid consist of points that exist."""
    is_polydata = data.IsA("vtkPolyData")
    cell_arrays = [data.GetPolys(), data.GetStrips(), data.GetLines()] if is_polydata else [data.GetCells()]
    for cells in cell_arrays:
        # The range of an empty array is (a huge number, its negative), which passes.
        lowest_index, highest_index = cells.GetConnectivityArray().GetRange()
        if not cells.IsValid() or lowest_index < 0 or highest_index >= data.GetNumberOfPoints():
            return False
    return True


def _bare_surface(data: Any) -> Any:
    """Return polydata without values at its points and cells. A volume mesh gives its boundary."""
    data.GetPointData().Initialize()
    data.GetCellData().Initialize()
    if data.IsA("vtkPolyData"):
        return data

    from vtkmodules.vtkFiltersGeometry import vtkGeometryFilter

    boundary = vtkGeometryFilter()
    boundary.SetInputData(data)
    boundary.Update()
    return boundary.GetOutput()


if __name__ == "__main__":
    _serve_requests()
