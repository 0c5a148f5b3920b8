"""A stand-in for `PythonSlicer`, the program with which the extension starts its worker processes.

It has three properties of the real program that can break a worker:

1. It is a launcher, and Python is its child. Killing the launcher does not end Python.
2. Python sees the libraries that Slicer bundles, and neither the extension nor any other installed package.
3. It replaces the characters of its arguments that are not ASCII, as some versions do on Windows.
"""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

BUNDLED_PACKAGES = ("numpy", "scipy", "vtkmodules", "SimpleITK", "pydicom", "PIL")

# The script does not use `exec`, so the shell stays alive as the parent of Python.
# The option -S hides the installed packages.
LAUNCHER_SCRIPT = """\
#!/bin/sh
for argument; do
    shift
    set -- "$@" "$(printf %s "$argument" | LC_ALL=C tr -c " -~" "?")"
done
PYTHONPATH={libraries} {python} -S "$@"
exit $?
"""


def write_launcher(folder):
    """Write the program `PythonSlicer` into the folder, beside links to the bundled packages."""
    libraries = Path(folder) / "libraries"
    libraries.mkdir()
    for name in BUNDLED_PACKAGES:
        package = Path(find_spec(name).origin).parent
        metadata_folders = package.parent.glob(f"{name}-*.dist-info")
        for path in (package, *metadata_folders):
            (libraries / path.name).symlink_to(path)

    script = LAUNCHER_SCRIPT.format(libraries=shlex.quote(str(libraries)), python=shlex.quote(sys.executable))
    launcher = Path(folder) / "PythonSlicer"
    launcher.write_text(script)
    launcher.chmod(0o755)
