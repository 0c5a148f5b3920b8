"""A `PythonSlicer` like Slicer's: a launcher whose child sees the bundled libraries and no module path.

As some versions do on Windows, it garbles the characters of its arguments that are not ASCII.
"""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

BUNDLED = ("numpy", "scipy", "vtkmodules", "SimpleITK", "pydicom")


def write_launcher(folder):
    libraries = Path(folder) / "libraries"
    libraries.mkdir()
    for name in BUNDLED:
        package = Path(find_spec(name).origin).parent
        for path in (package, *package.parent.glob(f"{name}-*.dist-info")):
            (libraries / path.name).symlink_to(path)
    launcher = Path(folder) / "PythonSlicer"
    python = f"PYTHONPATH={shlex.quote(str(libraries))} {shlex.quote(sys.executable)} -S"
    garbling = 'for one; do shift; set -- "$@" "$(printf %s "$one" | LC_ALL=C tr -c " -~" "?")"; done'
    launcher.write_text(f'#!/bin/sh\n{garbling}\n{python} "$@"\nexit $?\n')  # no exec: the launcher stays in between
    launcher.chmod(0o755)
